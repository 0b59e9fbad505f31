"""Kernels around the expert projections."""

from mir_graph.graph.op import Op, Use
from mir_graph.planner.context import Context, Group
from mir_graph.planner.launch import Argument, Launch, Pointer, Scalar, kernel


def by_definition(context: Context, group: Group) -> list[Launch]:
    """A node that only the reference backend runs: the CUDA backend refuses its kernel by name."""
    arguments: dict[str, Argument] = {
        name: Pointer(name, "read" if use is Use.READ else "write")
        for op in context.members(group, Op)
        for _, name, use in op.tensors()
        if name not in group.hidden
    }
    op, _ = context.anchor(group, Op)
    arguments["@rows"] = Scalar(context.flow.tensors[list(op.tensors())[-1][1]].rows)
    return [Launch(kernel(op.kind), (1, 1, 1), (32, 1, 1), arguments, "by its definition")]
