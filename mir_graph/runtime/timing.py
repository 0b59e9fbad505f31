"""Wall-clock measurements of the public step loop, and of the bandwidth that bounds it."""

import time
from statistics import median
from typing import NamedTuple

import numpy as np

from mir_graph import ops
from mir_graph.backends.base import Backend
from mir_graph.backends.instance import Instance
from mir_graph.graph.graph import Graph
from mir_graph.planner.costs import required_bytes
from mir_graph.planner.plan import make_plan
from mir_graph.runtime.model import Model
from mir_graph.runtime.sequence import Sequence

RUNS = 5  # the median is reported, after one run to warm up
_CEILING_COLUMNS = 4096


class StepTimes(NamedTuple):
    step_us: float
    host_us: float


def read_ceiling(backend: Backend) -> float:
    """Bytes a second in one matrix-vector product: of 8 GiB on a GPU, if that much is free."""
    with backend.active:
        size = min(8 << 30, backend.free_bytes() // 2) if backend.name == "cuda" else 32 << 20
        graph, shape = Graph(), (size // 2 // _CEILING_COLUMNS, _CEILING_COLUMNS)
        graph.output("y", ops.linear(graph.input("x", [1, shape[1]]), graph.weight("w", shape)))
        instance = Instance(backend, make_plan(graph, backend.device), eager=False)
        for name in ("x", "w"):
            instance.allocate(name)
            backend.fill_random(instance.bindings.buffers[name], 0, 0.0, 1.0)
        return 2 * shape[0] * shape[1] / launch_seconds(backend, instance)


def launch_seconds(backend: Backend, instance: Instance, launches: int = 4) -> float:
    """Of one launch among so many in a row."""
    times = []
    for _ in range(1 + RUNS):
        backend.synchronize()
        start = time.perf_counter()
        for _ in range(launches):
            instance.launch()
        backend.synchronize()
        times.append((time.perf_counter() - start) / launches)
    return median(times[1:])


def filled_sequences(model: Model, batch: int, context: int) -> list[Sequence]:
    """Sequences of random tokens, each on pages of its own."""
    sequences = [model.sequence() for _ in range(batch)]
    ids = np.random.default_rng(0).integers(model.vocab_size, size=(batch, context))
    model.step(dict(zip(sequences, ids, strict=True))).tokens.numpy()
    return sequences


def first_inputs(model: Model, sequences: list[Sequence]) -> dict[Sequence, list[int]]:
    """A token of its own for each sequence, since equal ones would choose equal experts."""
    ids = np.random.default_rng(1).integers(model.vocab_size, size=(len(sequences), 1))
    return dict(zip(sequences, ids.tolist(), strict=True))


def time_steps(
    model: Model, sequences: list[Sequence], steps: int, readback: bool = False
) -> StepTimes:
    """Each run adds `steps` tokens to every sequence, and is then truncated away.

    A run's first step is not timed, since it may have to restore recurrent state.
    """
    lengths = [len(sequence) for sequence in sequences]
    first, following = first_inputs(model, sequences), dict.fromkeys(sequences)
    walls, hosts = [], []
    for _ in range(1 + RUNS):
        model.step(first).tokens.numpy()
        start = time.perf_counter()
        for _ in range(steps - 1):
            before = time.perf_counter()
            output = model.step(following)
            hosts.append(time.perf_counter() - before)
            if readback:
                output.tokens.numpy()
        output.tokens.numpy()
        walls.append((time.perf_counter() - start) / (steps - 1))
        for sequence, length in zip(sequences, lengths, strict=True):
            sequence.truncate(length)
    return StepTimes(1e6 * median(walls[1:]), 1e6 * median(hosts[steps - 1 :]))


def time_prompt(model: Model, tokens: int) -> float:
    """Milliseconds from a prompt's ids to its first token on the host."""
    ids = np.random.default_rng(0).integers(model.vocab_size, size=tokens)
    times = []
    for _ in range(1 + RUNS):
        with model.sequence() as sequence:
            start = time.perf_counter()
            model.step({sequence: ids}).tokens.numpy()
            times.append(time.perf_counter() - start)
    return 1e3 * median(times[1:])


def step_bytes(model: Model, batch: int, context: int, steps: int) -> int:
    """The weights and KV that a step reads halfway through a run, if routes are uniform."""
    return required_bytes(
        model.plans["decode"], {"tokens": batch, "longest": context + (steps + 1) // 2}
    )
