"""What the passes know about a graph within one regime."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from mir_graph.graph.expr import Ranges, bounds, maximum, minimum
from mir_graph.graph.graph import Graph
from mir_graph.graph.op import Op, Operands, Use
from mir_graph.ops.step import BeginStep
from mir_graph.planner.device import Device
from mir_graph.planner.launch import Argument, Scalar, read
from mir_graph.planner.plan_options import PlanOptions
from mir_graph.planner.product_parts import Parts
from mir_graph.planner.tuning import ProductTuning

_STRIDING_BLOCKS = 128

OpType = TypeVar("OpType", bound=Op)
_NO_PARTS = Parts()


class Dataflow:
    """Who writes and who reads each tensor, and the order that this sets."""

    def __init__(self, graph: Graph) -> None:
        self.ops, self.tensors = graph._ops, graph._tensors
        self.ranges = graph._ranges
        self.published = {op.tokens: op.count for op in self.ops[:1] if isinstance(op, BeginStep)}
        self.uses = [[(name, use) for _, name, use in op.tensors()] for op in self.ops]
        self.operands: list[Operands] = [op.operands(self.tensors) for op in self.ops]
        self.writers: dict[str, list[int]] = defaultdict(list)
        self.readers: dict[str, list[int]] = defaultdict(list)
        # The ops that must stay before each one, and after it, for all to see the same data.
        self.before: list[set[int]] = [set() for _ in self.ops]
        self.after: list[set[int]] = [set() for _ in self.ops]
        read_since: dict[str, list[int]] = defaultdict(list)  # the last write
        for index, uses in enumerate(self.uses):
            for name, use in uses:
                self.before[index].update(self.writers[name][-1:])
                if use is Use.READ:
                    self.readers[name].append(index)
                    read_since[name].append(index)
                else:
                    self.writers[name].append(index)
                    self.before[index].update(read_since.pop(name, ()))
            self.before[index].discard(index)
            for earlier in self.before[index]:
                self.after[earlier].add(index)

    def producer(self, name: str, op_type: type[Op]) -> int | None:
        """The op of this type whose result is `name`."""
        return next((i for i in self.writers[name] if isinstance(self.ops[i], op_type)), None)


@dataclass(frozen=True)
class Group:
    """Ops that one kernel computes. It runs where the op at `anchor` stood."""

    ops: tuple[int, ...]
    anchor: int
    fusions: tuple[str, ...] = ()
    hidden: frozenset[str] = frozenset()  # results that never reach memory
    # A product that leaves its results in parts, and the group whose kernel adds those up.
    phases: tuple[Group, ...] = ()
    parts: Parts = _NO_PARTS  # as the second is lowered


@dataclass(frozen=True)
class Context:
    flow: Dataflow
    device: Device
    ranges: Ranges
    options: PlanOptions = field(default_factory=PlanOptions)
    narrowed_to: int | None = None
    _most: dict[Any, int] = field(default_factory=dict, init=False)  # layers ask the same

    @cached_property
    def tuning(self) -> ProductTuning:
        return self.options.tuned(ProductTuning)

    def narrowed(self, rows: Any, most: int) -> Context:
        """For a launch that runs only while `rows` is at most `most`."""
        context = replace(self, narrowed_to=most)
        context._most[rows] = most
        return context

    def most(self, value: Any) -> int:
        if value not in self._most:
            self._most[value] = int(bounds(value, self.ranges)[1])
        return self._most[value]

    def count(self, rows: Any) -> dict[str, Argument]:
        """The two arguments of `live_count`. A published count is read where the step left it."""
        published = self.flow.published.get(rows)
        return {"count": read(published, early=True), "tokens": Scalar(0 if published else rows)}

    def blocks_for(self, rows: Any) -> Any:
        """The grid of a kernel whose blocks stride over rows: the same for all decode batches."""
        if rows not in self.flow.published:
            return rows
        most = bounds(rows, self.flow.ranges)[1]
        return minimum(most, _STRIDING_BLOCKS * maximum(1, rows // _STRIDING_BLOCKS - 1))

    def members(self, group: Group, op_type: type[OpType]) -> list[OpType]:
        return [op for index in group.ops if isinstance(op := self.flow.ops[index], op_type)]

    def member(self, group: Group, op_type: type[OpType]) -> OpType | None:
        return next(iter(self.members(group, op_type)), None)

    def anchor(self, group: Group, op_type: type[OpType]) -> tuple[OpType, Operands]:
        op = self.flow.ops[group.anchor]
        assert isinstance(op, op_type)
        return op, self.flow.operands[group.anchor]
