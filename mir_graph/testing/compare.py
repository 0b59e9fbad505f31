"""Runs one launch on two executors node by node, and names the first op on which they differ."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mir_graph.backends.base import Buffer
from mir_graph.backends.executor import Executor
from mir_graph.backends.instance import Instance
from mir_graph.errors import UsageError
from mir_graph.graph.op import Use
from mir_graph.graph.tensor import HostArray, widen


@dataclass(frozen=True)
class Difference:
    """`error` is the tensor's relative L2 error, and `index` is where it is furthest off."""

    node: str
    op: str
    tensor: str
    error: float
    index: tuple[int, ...]
    actual: float
    expected: float

    def __str__(self) -> str:
        return (
            f"{self.op} in node {self.node} gives {self.tensor} with a relative error of "
            f"{self.error:.3g}: at {list(self.index)} it has {self.actual:g}, not {self.expected:g}"
        )


def measure(actual: HostArray, expected: HostArray) -> tuple[float, tuple[int, ...]]:
    """The relative L2 error, and the worst index. Integers, NaN and infinities must match."""
    if not actual.size:
        return 0.0, ()
    if expected.dtype.kind in "iu":
        gaps, size = np.where(actual == expected, 0.0, np.inf), 1.0
    else:
        ours, theirs = widen(actual).astype(np.float64), widen(expected).astype(np.float64)
        same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        with np.errstate(invalid="ignore"):
            gaps = np.nan_to_num(np.where(same, 0, abs(ours - theirs)), nan=np.inf, posinf=np.inf)
        size = float(np.linalg.norm(theirs[np.isfinite(theirs)])) or 1.0
    worst = np.unravel_index(np.argmax(gaps), gaps.shape)
    return float(np.linalg.norm(gaps)) / size, tuple(map(int, worst))


def _written(instance: Instance, regime: int, node: int) -> Iterator[tuple[str, str, Buffer]]:
    """The op, name and memory of each tensor that a node leaves in memory."""
    plan, bindings = instance.plan, instance.bindings
    launch = plan.regimes[regime].launches[node]
    for op in (plan.ops[index] for index in (launch.ops if launch else ())):
        for _, name, use in op.tensors():
            buffer = bindings.buffers.get(name) or instance.runner.internal[regime].get(name)
            if use is not Use.READ and buffer is not None:
                spec = plan.tensors[name]
                yield op.kind, name, buffer.view(0, spec.shape_at(bindings.values), spec.dtype)


def compare_instances(actual: Instance, expected: Instance, tolerance: float) -> Difference | None:
    if actual.plan != expected.plan or actual.bindings.values != expected.bindings.values:
        raise UsageError("the two executors need the same plan and the same step variables")
    for instance in (expected, actual):
        with instance.backend.active:
            regime, nodes = instance.enabled_nodes()
    launches = actual.plan.regimes[regime].launches
    stages = [launch.stage if (launch := launches[node]) else 0 for node in nodes]
    for node, next_stage in zip(nodes, [*stages[1:], 0], strict=False):
        for instance in (expected, actual):
            with instance.backend.active:
                instance.runner.run_node(regime, node)
        if next_stage:  # the op is not finished
            continue
        pairs = zip(_written(actual, regime, node), _written(expected, regime, node), strict=True)
        for (op, name, ours), (_, _, theirs) in pairs:
            with expected.backend.active:
                wanted = expected.backend.read(theirs)
            with actual.backend.active:
                got = actual.backend.read(ours)
                error, index = measure(got, wanted)
                if error > tolerance:
                    where = actual.plan.nodes[node].name
                    return Difference(
                        where, op, name, error, index, float(got[index]), float(wanted[index])
                    )
                actual.backend.write(ours, wanted)
    return None


def first_difference(
    actual: Executor, expected: Executor, *, tolerance: float = 0.01
) -> Difference | None:
    """The first op whose result differs by more than `tolerance`, or None.

    Both executors must hold the same plan, step variables and input data. This takes the place of
    one launch. After each node, `actual` is given `expected`'s result, so errors do not add up.
    """
    with actual._open() as ours, expected._open() as theirs:
        return compare_instances(ours, theirs, tolerance)
