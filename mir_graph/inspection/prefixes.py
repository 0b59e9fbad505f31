"""Times each node by how much longer a graph of the nodes before it takes with it added.

Kernels overlap on programmatic edges, so their own durations add up to more than a step, and an
event between two of them would undo the overlap. These differences add up to the step.
"""

import timeit
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from statistics import fmean, median
from typing import TYPE_CHECKING

import numpy as np

from mir_graph.backends.base import Runner
from mir_graph.backends.instance import Instance
from mir_graph.backends.parts import counter_reset
from mir_graph.inspection.nodes import Data

if TYPE_CHECKING:
    from mir_graph.backends.cuda.stopwatch import CudaStopwatch

_FEWEST_RUNS, _MOST_RUNS = 3, 15
_FEWEST_REPEATS = 2
_LONG_STEP_US = 10_000  # beside which it matters little what the caches hold at the start


class _HostStopwatch:
    """As `CudaStopwatch`, for the reference backend, which has no caches to prepare."""

    def __init__(self, runner: Runner, regime: int) -> None:
        self._run, self._nodes = partial(runner.run_node, regime), list[int]()

    def extend(self, nodes: Sequence[int]) -> None:
        self._nodes += nodes

    def time_prefix(self, before: Callable[[], None], runs: int) -> list[float]:
        return self.time(lambda: list(map(self._run, self._nodes)), before, runs)

    def time(
        self, work: Callable[[], object], before: Callable[[], None], runs: int
    ) -> list[float]:
        return [1e6 * seconds for seconds in timeit.repeat(work, repeat=runs, number=1)]


def _stopwatch(instance: Instance) -> "_HostStopwatch | CudaStopwatch":
    regime = instance.find_regime(instance.bindings.values)
    if instance.backend.name != "cuda":
        return _HostStopwatch(instance.runner, regime)
    from mir_graph.backends.cuda.stopwatch import CudaStopwatch

    return CudaStopwatch(instance.runner, regime)  # type: ignore[arg-type]


def _shared_spans(data: Data, repeats: int) -> list[tuple[range, int]]:
    """Positions past the first `repeats` of each run, which are timed together, and the period."""
    return [
        (
            range(r["first"] + repeats * r["period"], r["first"] + r["count"] * r["period"]),
            r["period"],
        )
        for r in data["repeats"]
        if r["count"] > repeats
    ]


def _cuts(data: Data, repeats: int) -> list[int]:
    """The lengths, in the report's nodes, of the prefixes to time."""
    spans = [span for span, _ in _shared_spans(data, repeats)]
    alone = (
        at + 1
        for at, node in enumerate(data["nodes"])
        if node["enabled"] and not any(at in span for span in spans)
    )
    return sorted({0, *alone, *(span.stop for span in spans)})


def node_times(data: Data, repeats: int, prefix_us: dict[int, float]) -> list[float]:
    """Noise can make a prefix seem quicker than a shorter one, which is evened out both ways."""
    cuts = sorted(prefix_us)
    raw = np.array([prefix_us[cut] for cut in cuts])
    rising = (np.maximum.accumulate(raw) + np.minimum.accumulate(raw[::-1])[::-1]) / 2
    times = [0.0] * len(data["nodes"])
    for cut, (shorter, longer) in zip(cuts[1:], pairwise(rising), strict=True):
        times[cut - 1] = float(longer - shorter)
    for span, period in _shared_spans(data, repeats):
        timed = times[span.start - repeats * period : span.start]
        usual = [fmean(timed[at % period :: period]) for at in range(len(span))]
        if not any(usual):
            usual = [float(data["nodes"][at]["enabled"]) for at in span]
        scale = times[span.stop - 1] / (sum(usual) or 1)
        times[span.start : span.stop] = [scale * each for each in usual]
    return times


def add_times(whole: Instance, data: Data, seconds: float) -> None:
    """Adds the profile of the launch that `whole` last made to its report. That launch is made
    many times over, so it must not depend on what it writes."""
    backend, nodes = whole.backend, data["nodes"]
    watch, reset, replay = _stopwatch(whole), counter_reset(whole), whole.runner.launch
    step_us = median(watch.time(replay, replay, _FEWEST_RUNS))

    def before() -> None:
        """A whole step, which leaves the caches as they are in a decode loop."""
        reset()
        if step_us < _LONG_STEP_US:
            replay()

    def affordable_runs(repeats: int) -> int:
        lead = 1 if step_us < _LONG_STEP_US else 0
        steps = sum(lead + cut / len(nodes) for cut in _cuts(data, repeats))
        return int(1e6 * seconds / (max(1, steps * step_us))) - 1

    repeats = max((repeat["count"] for repeat in data["repeats"]), default=0)
    while repeats > _FEWEST_REPEATS and affordable_runs(repeats) < _FEWEST_RUNS:
        repeats -= 1
    runs = min(_MOST_RUNS, max(_FEWEST_RUNS, affordable_runs(repeats)))

    replay_us = median(watch.time(replay, before, runs))
    prefix_us = {0: 0.0}
    try:
        for shorter, cut in pairwise(_cuts(data, repeats)):
            watch.extend([node["index"] for node in nodes[shorter:cut] if node["enabled"]])
            # The first run also uploads the graph, so it is left out.
            prefix_us[cut] = median(watch.time_prefix(before, 1 + runs)[1:])
    finally:
        reset()
    times = node_times(data, repeats, prefix_us)
    for node, node_us in zip(nodes, times, strict=True):
        node["time_us"] = node_us
    method = f"A node's time is what it adds to the chain before it (median of {runs} runs)."
    if _shared_spans(data, repeats):
        method += f" Repeats after the first {repeats} are timed together, and share that pro rata."
    data["profile"] = {
        "device": backend.device.name if backend.name == "cuda" else "the reference backend",
        "step_us": replay_us,
        "nodes_us": sum(times),
        "method": method,
    }
