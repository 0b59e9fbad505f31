"""A regime's nodes as plain data, in the finished plan or after any one pass."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from mir_graph.backends.replay import is_enabled
from mir_graph.graph.expr import Expr, Values, evaluate
from mir_graph.graph.op import Cost, Use
from mir_graph.planner.context import Context, Dataflow
from mir_graph.planner.costs import cost_of, node_costs
from mir_graph.planner.fuse import fuse_each
from mir_graph.planner.fusions import FUSIONS
from mir_graph.planner.launch import Argument, Launch, Message, Scalar
from mir_graph.planner.plan import Plan, Regime, graph_of, planned_ranges

Data = dict[str, Any]

GROUPING_PASSES = ("build", *(fusion.__name__ for fusion in FUSIONS))
PASSES = (*GROUPING_PASSES, "choose_kernels", "order", "place", "bind")


def _argument(argument: Argument, values: Values) -> str:
    if isinstance(argument, Message):
        return f"{argument.name}, up to {argument.words} words by value"
    if isinstance(argument, Scalar):
        value = f"{evaluate(argument.value, values):.9g}"
        return f"{argument.value} = {value}" if isinstance(argument.value, Expr) else value
    if argument.buffer is None:
        return "null"
    return f"{argument.access} {argument.buffer}{', before the wait' * argument.early}"


def _node(
    plan: Plan, index: int, name: str, ops: Sequence[int], cost: Cost, values: Values
) -> Data:
    uses = [(tensor, use) for i in ops for _, tensor, use in plan.ops[i].tensors()]
    specs = [plan.tensors[tensor] for tensor, _ in uses]
    return {
        "index": index,
        "name": name,
        "ops": [plan.ops[i].kind for i in ops],
        "tensors": {spec.name: f"{spec.dtype}{list(spec.shape_at(values))}" for spec in specs},
        "bytes": cost.resident_bytes,
        "activation_bytes": cost.activation_bytes,
        "flops": cost.flops,
        "floor_us": 1e6 * cost.resident_bytes / (plan.device.bandwidth or math.inf),
    }


def _launch(launch: Launch, values: Values) -> Data:
    return {
        "enabled": is_enabled(launch, values),
        "kernel": launch.kernel.name,
        "constants": dict(launch.kernel.constants),
        "grid": [evaluate(size, values) for size in launch.grid],
        "block": list(launch.block),
        "shared_bytes": launch.kernel.shared_bytes,
        "arguments": {name: _argument(a, values) for name, a in launch.arguments.items()},
        "reason": launch.reason,
    }


def _link(node: Data, uses: Iterable[tuple[str, bool, bool]], writers: dict[str, int]) -> Data:
    """Adds the nodes whose results this one reads, from (buffer, reads it, writes it)."""
    listed = list(uses)
    sources = {writers[name] for name, reads, _ in listed if reads and name in writers}
    if node["enabled"]:
        writers |= {name: node["index"] for name, _, writes in listed if writes}
    return node | {"reads_from": sorted(sources)}


def planned_nodes(plan: Plan, regime: Regime, values: Values, ordered: bool) -> list[Data]:
    costs, nodes = node_costs(plan, regime, values), []
    writers: dict[str, int] = {}
    for index, (slot, launch) in enumerate(zip(plan.nodes, regime.launches, strict=True)):
        if launch:
            node = _node(plan, index, slot.name, sorted(launch.own_ops), costs[index], values)
            node |= _launch(launch, values) | {"edge": slot.edge if ordered else None}
            data = (a for a in launch.buffers() if a.buffer not in plan.counters)
            uses = ((a.buffer or "", a.access != "write", a.access != "read") for a in data)
            nodes.append(_link(node, uses, writers))
    return nodes


def grouped_nodes(plan: Plan, regime: Regime, values: Values, after: str) -> list[Data]:
    """The groups of ops after a fusion pass. They have no kernels yet."""
    context = Context(
        Dataflow(graph_of(plan)), plan.device, planned_ranges(plan, regime), plan.options
    )
    nodes = []
    writers: dict[str, int] = {}
    (groups,) = fuse_each([context], FUSIONS[: GROUPING_PASSES.index(after)])
    for index, group in enumerate(groups):
        anchor = plan.ops[group.anchor]
        written = (name for _, name, use in anchor.tensors() if use is not Use.READ)
        cost = cost_of(plan, group.ops, values)
        node = _node(plan, index, next(written, anchor.kind), group.ops, cost, values)
        node |= dict.fromkeys(("kernel", "grid", "block", "shared_bytes", "edge"))
        node |= {
            "enabled": evaluate(anchor.when, values) > 0,
            "constants": {},
            "arguments": {},
            "reason": f"fused by {', '.join(group.fusions)}" if group.fusions else "",
        }
        operands = (operand for i in group.ops for operand in plan.ops[i].tensors())
        uses = ((name, use is not Use.RESULT, use is not Use.READ) for _, name, use in operands)
        nodes.append(_link(node, uses, writers))
    return nodes
