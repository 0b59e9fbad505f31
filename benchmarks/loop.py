"""What a caller's own loop over `step` sees: drafts, long contexts, limits, and the host's part."""

import time
from collections.abc import Iterator
from statistics import median

import mir_graph as mg
from benchmarks.ceiling import share
from benchmarks.report import HOST, LOOP, Row
from benchmarks.workloads import SHORT, Workload, compiled
from mir_graph.runtime import timing

STEPS, DRAFT_TOKENS = 32, 8


def load(workload: Workload, max_batch: int, max_context: int, kv_tokens: int) -> mg.Model:
    limits = {"max_batch": max_batch, "max_context": max_context, "kv_tokens": kv_tokens}
    return compiled(workload.request, **limits)


def long_contexts(workload: Workload) -> Iterator[Row]:
    with load(workload, 1, 1 << 17, 1 << 17) as model:
        sequences = timing.filled_sequences(model, 1, 131_008)
        for context in (131_008, 32_768, 8_192):
            sequences[0].truncate(context)
            time_us = timing.time_steps(model, sequences, STEPS).step_us
            note = f"{share(timing.step_bytes(model, 1, context, STEPS), time_us):.0f}%"
            yield Row(LOOP, f"{workload.name}, context {context:,}", time_us, "µs", note=note)


def checking_drafts(model: mg.Model, name: str) -> Row:
    """Every token's logits for a few new tokens, in units of a step of one."""
    (sequence,) = timing.filled_sequences(model, 1, SHORT)
    one_us, walls = timing.time_steps(model, [sequence], STEPS).step_us, []
    for _ in range(1 + timing.RUNS):
        start = time.perf_counter()
        for step in range(STEPS):
            ids = list(range(DRAFT_TOKENS * step, DRAFT_TOKENS * (step + 1)))
            output = model.step({sequence: ids}, logits="all")
            sequence.truncate(SHORT + step + 1)
        output.tokens.numpy()
        walls.append(1e6 * (time.perf_counter() - start) / STEPS)
        sequence.truncate(SHORT)
    time_us = median(walls[1:])
    work = f"{name}, checking {DRAFT_TOKENS} tokens of one sequence"
    return Row(LOOP, work, time_us / one_us, "steps", note=f"{time_us:,.0f} µs")


def change_us(model: mg.Model, sequences: list[mg.Sequence], before: int, after: int) -> float:
    """Host time of a step of `after` sequences that follows one of `before`."""
    times, length = [], len(sequences[0])
    for _ in range(15):
        model.step({sequence: [1] for sequence in sequences[:before]}).tokens.numpy()
        inputs = {sequence: [1] for sequence in sequences[:after]}
        start = time.perf_counter()
        model.step(inputs)
        times.append(time.perf_counter() - start)
        for sequence in sequences[: max(before, after)]:
            sequence.truncate(length)
    return 1e6 * median(times)


def host(model: mg.Model, name: str) -> Iterator[Row]:
    sequences = timing.filled_sequences(model, 17, 1024)
    greedy = timing.time_steps(model, sequences[:1], STEPS)
    yield Row(HOST, f"A step of {name}, batch 1", greedy.host_us, "µs")
    for before, after in ((9, 10), (8, 9), (1, 2), (2, 1), (16, 17)):
        time_us = change_us(model, sequences, before, after)
        yield Row(HOST, f"From batch {before} to {after}", time_us, "µs")
    sequences[0].sampling = mg.Sampling(temperature=1.0, top_p=0.9)
    added = timing.time_steps(model, sequences[:1], STEPS).step_us - greedy.step_us
    yield Row(LOOP, f"{name}, what top-p adds to a step", added, "µs")


def under_each_limit(
    workload: Workload, batch: int, context: int, with_more: bool
) -> Iterator[Row]:
    """The same step with three values of `max_batch`. The last model serves for more rows."""
    times, name = {}, workload.name
    for max_batch in (batch, 8, 64):
        with load(workload, max_batch, max(4096, context + SHORT), 24_000) as model:
            sequences = timing.filled_sequences(model, batch, context)
            times[max_batch] = timing.time_steps(model, sequences, STEPS).step_us
            del sequences
            if max_batch == 64:
                yield checking_drafts(model, name)
            if max_batch == 64 and with_more:
                yield from host(model, name)
    work = f"{name}, batch {batch}, context {context:,}: how much `max_batch` changes a step"
    note = ", ".join(f"{time_us:,.0f} µs with {limit}" for limit, time_us in times.items())
    yield Row(LOOP, work, 100 * (max(times.values()) / min(times.values()) - 1), "%", note=note)


def model_rows(workload: Workload) -> Iterator[Row]:
    match workload.request.stem:
        case "llama-3.2-1b":
            yield from long_contexts(workload)
        case "llama-3.1-8b":
            yield from under_each_limit(workload, 3, 5000, with_more=True)
        case "llama-3.1-8b-4bit":
            with load(workload, 8, 4096, 8192) as model:
                yield checking_drafts(model, workload.name)
        case "qwen3-30b-a3b-4bit":
            yield from under_each_limit(workload, 2, SHORT, with_more=False)
