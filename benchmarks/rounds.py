"""What a round of speculation costs. With random weights, how many drafts hold means nothing."""

import json
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import mir_graph as mg
from benchmarks.comparing import SUBJECT, cost_row, each_of, in_turns, random_ids, streamed_step_us
from benchmarks.report import LOOP, Row
from benchmarks.workloads import SHORT, WORKLOADS, Workload, compiled
from mir_graph.runtime import speculation
from mir_graph.runtime.drafters import Drafter, LookupDrafter

DRAFT, STEPS, ANSWER = WORKLOADS["llama-3.2-1b"], 20, 256
_PACKING = {"quantization": {"bits": 4, "group_size": 64}}


def round_cost(model: mg.Model, work: str, drafter: Drafter, count: int) -> Iterator[Row]:
    def step_us(drafter: Drafter | None) -> float:
        model._handle.drafter = drafter
        return streamed_step_us(model, STEPS)

    with patch.object(speculation, "best_count", lambda *_: count):
        plain, drafted = in_turns(2, partial(step_us, None), partial(step_us, drafter))
    work = f"{work}: a round of {count} drafts"
    yield Row(LOOP, work, drafted / plain, "steps", note=f"{drafted:,.0f} µs")


def never_matching(
    model: mg.Model, work: str, drafter: Drafter, sampling: mg.Sampling
) -> Iterator[Row]:
    def answer_ms(drafter: Drafter | None, tokens: int) -> float:
        """From its first token on."""
        model._handle.drafter = drafter
        stream = model.generate(random_ids(model, SHORT), max_tokens=tokens, sampling=sampling)
        next(stream)
        start = time.perf_counter()
        list(stream)
        return 1e3 * (time.perf_counter() - start)

    answer_ms(drafter, ANSWER // 8)
    before = model.stats.accepted_tokens
    work = f"{work}: what drafts that never match cost {ANSWER} tokens"
    row = cost_row(LOOP, work, answer_ms(None, ANSWER), answer_ms(drafter, ANSWER), "ms")
    matched = model.stats.accepted_tokens - before
    yield row._replace(note=f"{row.note}; {matched} did match") if matched else row


def rows(workload: Workload = SUBJECT, draft: Workload = DRAFT) -> Iterator[Row]:
    """One model takes each drafter in turn."""
    request = json.loads(draft.request.read_bytes())
    limits = {"max_batch": 1, "max_step_tokens": SHORT, "max_context": 4 * SHORT + ANSWER}
    with TemporaryDirectory() as folder:
        path = Path(folder) / "draft.json"
        path.write_text(json.dumps(request | {"config": request["config"] | _PACKING, "seed": 1}))
        model = compiled(workload.request, draft=path, **limits)
    with model:
        by_model = f"{workload.name} with {draft.name} in 4 bits", model._handle.drafter
        with model._handle.turn() as engine:
            lookup = LookupDrafter(engine, mg.PromptLookup())
        by_lookup = f"{workload.name} with prompt lookup", lookup
        yield from each_of(
            round_cost(model, *by_model, 4),
            round_cost(model, *by_lookup, 7),
            never_matching(model, *by_model, mg.Sampling()),
            # Greedy answers of random weights repeat themselves.
            never_matching(model, *by_lookup, mg.Sampling(temperature=2.0)),
        )
