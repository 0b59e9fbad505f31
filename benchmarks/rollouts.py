"""What a trainer or an evaluation pays for scores, new weights, sleep and invariance."""

import gc
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import mir_graph as mg
from benchmarks.comparing import SUBJECT, cost_row, each_of, in_turns, random_ids, seconds
from benchmarks.report import BATCHES, LOOP, PROMPTS, Row
from benchmarks.workloads import SHORT, Workload, compiled
from mir_graph.backends import open_backend
from mir_graph.backends.array import Array, Lease
from mir_graph.runtime import timing

SCORED, PROMPT, STEPS, ROUNDS = 8192, 2048, 10, 100
SHAPES = (128, 1024), (32, 1024), (1, SHORT)  # batch and context, neither of which may grow
# Each sleep copies all weights to the host, so the many rounds take a model of this size.
SMALL = {
    "num_hidden_layers": 1,
    "hidden_size": 1024,
    "intermediate_size": 1024,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 1024,
}


def free_mb() -> float:
    gc.collect()
    backend = open_backend("auto")
    with backend.active:
        return backend.free_bytes() / 1e6


def scoring(model: mg.Model, name: str) -> Iterator[Row]:
    ids = random_ids(model, 1 + SCORED)

    def run_prompt() -> None:
        with model.sequence() as sequence:
            model.step({sequence: ids[:-1]}).tokens.numpy()

    score = partial(model.score, ids[:1], [ids[1:]])
    run_prompt()
    before = free_mb()
    plain, scored = in_turns(3, partial(seconds, run_prompt), partial(seconds, score))
    work = f"{name}, scoring {SCORED:,} tokens"
    yield Row(PROMPTS, work, scored / plain, "prompts", note=f"{1e3 * scored:,.0f} ms")
    yield Row(PROMPTS, f"{work}: the memory that it takes", before - free_mb(), "MB")


def top_log_probs(model: mg.Model, name: str) -> Iterator[Row]:
    (sequence,) = timing.filled_sequences(model, 1, SHORT)

    def run(top: int) -> None:
        for _ in range(2 * STEPS):
            output = model.step({sequence: [1]}, top_log_probs=top)
        (output.top_tokens if top else output.tokens).numpy()
        sequence.truncate(SHORT)

    plain, topped = in_turns(timing.RUNS, partial(seconds, run, 0), partial(seconds, run, 20))
    added = 1e6 * (topped - plain) / (2 * STEPS)
    yield Row(LOOP, f"{name}, what 20 top log-probabilities add to a step", added, "µs")


def new_weights(model: mg.Model) -> dict[str, Array]:
    """Arrays on the device that are none of the model's own."""
    backend, tensors = model._handle.engine().backend, model.plans["decode"].tensors
    specs = {
        name: (spec.shape, "bf16")
        for name, spec in tensors.items()
        if spec.role == "weight" and name.endswith(".weight")
    }
    with backend.active:
        buffers = backend.allocate_together(specs)
        for seed, buffer in enumerate(buffers.values()):
            backend.fill_random(buffer, seed, 0.0, 0.02)
    return {name: Array(backend, buffer, None, Lease()) for name, buffer in buffers.items()}


def updating(model: mg.Model, name: str) -> Iterator[Row]:
    (taken,) = in_turns(3, partial(seconds, model.update_weights, new_weights(model)))
    yield Row(LOOP, f"{name}, all weights updated from the device", 1e3 * taken, "ms")


def sleeping(model: mg.Model, name: str, free_before_load: float) -> Iterator[Row]:
    taken = seconds(model.sleep)
    held = free_before_load - free_mb()
    note = f"{taken:.1f} s to sleep, {seconds(model.wake):.1f} s to wake"
    yield Row(LOOP, f"{name}, asleep, beyond the CUDA context", held, "MB", note=note)


def leaking(workload: Workload) -> Iterator[Row]:
    request = json.loads(workload.request.read_bytes())
    with TemporaryDirectory() as folder:
        path = Path(folder) / "small.json"
        path.write_text(json.dumps(request | {"config": request["config"] | SMALL}))
        model = compiled(path, max_batch=1, max_step_tokens=2, max_context=64)
    with model:
        weights = new_weights(model)

        def free_after(rounds: int) -> float:
            for _ in range(rounds):
                model.sleep()
                model.wake()
                model.update_weights(weights)
                list(model.generate([1, 2], max_tokens=2))
            return free_mb()

        lost = free_after(2) - free_after(ROUNDS)
    yield Row(LOOP, f"What {ROUNDS} rounds of sleep, wake and update leak, one layer", lost, "MB")


def times_us(model: mg.Model) -> list[float]:
    """Of a step of each of SHAPES, and then of a prompt."""
    sequences, times = timing.filled_sequences(model, *SHAPES[0]), []
    for batch, context in SHAPES:
        del sequences[batch:]
        for sequence in sequences:
            sequence.truncate(context)
        times.append(timing.time_steps(model, sequences, STEPS).step_us)
    return [*times, 1e3 * timing.time_prompt(model, PROMPT)]


def invariance(model: mg.Model, workload: Workload) -> Iterator[Row]:
    plain = times_us(model)
    with load(workload, invariant=True) as invariant:
        times = times_us(invariant)
    works = [(BATCHES, f"batch {batch}, context {context:,}") for batch, context in SHAPES]
    works.append((PROMPTS, f"a prompt of {PROMPT:,} tokens"))
    for (section, work), *pair in zip(works, plain, times, strict=True):
        yield cost_row(section, f"{workload.name}, {work}: what invariance costs", *pair, "µs")


def load(workload: Workload, invariant: bool = False) -> mg.Model:
    batch, context = SHAPES[0]
    return compiled(
        workload.request,
        invariant=invariant,
        max_batch=batch,
        max_context=SCORED + 2 * SHORT,
        kv_tokens=max(batch * (context + 16), SCORED + 2 * SHORT),
    )


def rows(workload: Workload = SUBJECT) -> Iterator[Row]:
    free = free_mb()
    with load(workload) as model:
        yield from each_of(
            scoring(model, workload.name),
            top_log_probs(model, workload.name),
            invariance(model, workload),
            updating(model, workload.name),
            sleeping(model, workload.name, free),
            leaking(workload),
        )
