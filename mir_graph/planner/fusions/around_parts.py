"""Kernels that add up the parts of the product before them.

That spares the product a wait for its own splits of K, or a node that sums its routes. An invariant
plan has none of these, since the order of a row's sums follows the regime.
"""

from collections.abc import Iterator

from mir_graph.graph.expr import bounds
from mir_graph.graph.op import Use
from mir_graph.ops.columns import Slice
from mir_graph.ops.elementwise import Add
from mir_graph.ops.experts import Experts
from mir_graph.ops.kv import KVScatter
from mir_graph.ops.norm import RMSNorm
from mir_graph.ops.projection import Linear, Projection
from mir_graph.ops.rotary import Rotary
from mir_graph.planner.context import Context, Group
from mir_graph.planner.fusions.proposal import Groups, Proposal, whole_group
from mir_graph.planner.lowering.epilogue import projections
from mir_graph.planner.lowering.gemm import parts_of
from mir_graph.planner.lowering.heads import head_inputs
from mir_graph.planner.lowering.product_method import Method, method_for
from mir_graph.planner.regime import ROW_TOPS, cut_spans

_WIDEST = 16384  # rows whose parts a block can take


class _Products:
    """Which groups have parts to leave. Layers ask the same, so the answers are kept."""

    def __init__(self, context: Context) -> None:
        self._context, self._split = context, dict[object, bool]()

    def has_parts(self, group: Group) -> bool:
        context, flow = self._context, self._context.flow
        op, t = flow.ops[group.anchor], flow.operands[group.anchor]
        if context.options.invariant or context.members(group, RMSNorm):
            return False
        if isinstance(op, Experts):
            return bool(op.routing) and method_for(context, op, t) is not Method.RING
        is_plain = all(isinstance(flow.ops[i], Linear | Add) for i in group.ops)
        if not (isinstance(op, Linear) and is_plain and op.scale == 1):
            return False
        shapes = tuple(flow.tensors[each.weight].shape for each in context.members(group, Linear))
        key = t.x.shape, shapes, op.format(t, t.weight), op.encoding, len(flow.readers[op.x])
        if key not in self._split:
            self._split[key] = self._splits_k(group)
        return self._split[key]

    def _splits_k(self, group: Group) -> bool:
        context = self._context
        op, t = context.anchor(group, Linear)
        return (
            len(cut_spans(*bounds(t.x.rows, context.ranges), ROW_TOPS)) == 1
            and method_for(context, op, t, in_parts=True) is Method.TILES
            and not op.rounds_x(context.most(t.x.rows))
            and parts_of(context, projections(context, group), t.x.rows) > 1
        )


def _phased(
    context: Context, groups: Groups, product: Group, following: Group, given: list[str]
) -> Proposal | None:
    """If `following` runs next, has no product, and reads each `given` tensor once."""
    between = range(product.anchor + 1, following.anchor)
    uses = [use for i in following.ops for use in context.flow.uses[i]]
    if (
        any(groups[i].anchor == i for i in between)
        or context.members(following, Projection)
        or any(uses.count((name, Use.READ)) != 1 for name in given)
    ):
        return None
    inner = {name for name, use in uses if use is Use.RESULT and (name, Use.READ) in uses}
    kept = tuple(inner - following.hidden)
    return Proposal([product.anchor, following.anchor], [], kept=kept, phased=True)


def parts_in_norm(context: Context, groups: Groups) -> Iterator[Proposal]:
    """Those of one product, and its residual, in the norm of their sum."""
    flow, products = context.flow, _Products(context)
    for index, norm in enumerate(flow.ops):
        if not isinstance(norm, RMSNorm) or groups[index].anchor != index:
            continue
        t, made = flow.operands[index], flow.writers[norm.x]
        if len(made) != 1 or len(t.x.shape) != 2 or t.rows is not None or t.x.width > _WIDEST:
            continue
        product = groups[made[0]]
        if (
            products.has_parts(product)
            and len(context.members(product, Projection)) == 1
            and (proposal := _phased(context, groups, product, groups[index], [norm.x]))
        ):
            yield proposal._replace(kept=(norm.x, *proposal.kept))


def parts_in_heads(context: Context, groups: Groups) -> Iterator[Proposal]:
    """Those of queries, keys and values, in the kernel that rotates and stores them."""
    products = _Products(context)
    for index, store in enumerate(context.flow.ops):
        if not isinstance(store, KVScatter):
            continue
        heads = groups[index]
        if not context.members(heads, Rotary) or context.members(heads, Slice):
            continue
        given = [name or "" for name in head_inputs(context, heads)]
        ops = whole_group(context, groups, given)
        if (
            ops
            and products.has_parts(groups[ops[0]])
            and (proposal := _phased(context, groups, groups[ops[0]], heads, given))
        ):
            yield proposal._replace(hidden=given)
