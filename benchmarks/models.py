"""Whole models through `generate`."""

from collections.abc import Iterator

import mir_graph as mg
from benchmarks.ceiling import share
from benchmarks.report import Row
from benchmarks.workloads import FEW_TOKENS, Timer, Workload, compiled
from mir_graph.ops.experts import Experts
from mir_graph.runtime import timing
from mir_graph.testing.expert_reads import counted_step_bytes


def bytes_read(model: mg.Model, workload: Workload, batch: int, context: int) -> int:
    steps = FEW_TOKENS + workload.more_tokens  # so that halfway is the middle of the timed steps
    if not any(isinstance(op, Experts) for op in model.plans["decode"].ops):
        return timing.step_bytes(model, batch, context, steps)
    return counted_step_bytes(model, timing.filled_sequences(model, batch, context), steps)


def model_rows(workload: Workload) -> Iterator[Row]:
    with compiled(
        workload.request,
        max_batch=workload.max_batch,
        max_context=workload.max_context,
        max_sequences=workload.max_batch + 8,  # Recurrent state takes memory for each.
        kv_tokens=workload.kv_tokens,
    ) as model:
        timer = Timer(
            workload, lambda prompts, n: sum(1 for _ in model.generate(prompts, max_tokens=n))
        )
        for row, shape in zip(timer.step_rows(), workload.steps, strict=True):
            size = bytes_read(model, workload, *shape)
            yield row._replace(note=f"{share(size, row.ours):.0f}%")
        yield from timer.other_rows()
