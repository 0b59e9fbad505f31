"""Fusions into dense and expert projections."""

from collections import defaultdict
from collections.abc import Iterator

from mir_graph.graph.expr import bounds
from mir_graph.ops.elementwise import Add, GatedActivation
from mir_graph.ops.experts import Experts
from mir_graph.ops.gelu import Gelu
from mir_graph.ops.norm import RMSNorm
from mir_graph.ops.projection import Linear, Projection
from mir_graph.ops.router import Route
from mir_graph.planner.context import Context
from mir_graph.planner.fusions.proposal import Groups, Proposal, whole_group
from mir_graph.planner.lowering.fp8_inputs import WIDEST_NORMED
from mir_graph.planner.lowering.product_method import streams


def shared_input(context: Context, groups: Groups) -> Iterator[Proposal]:
    """Up to three projections of one input, whose weights are stored alike."""
    alike: dict[tuple[object, ...], list[int]] = defaultdict(list)
    for index, (op, t) in enumerate(zip(context.flow.ops, context.flow.operands, strict=True)):
        if isinstance(op, Linear):
            alike[op.x, op.format(t, t.weight), op.dtype, op.scale].append(index)
        elif isinstance(op, Experts) and op.routing is None:
            alike[op.x, op.format(t, t.weight), op.ids, t.weight.rows].append(index)
    for ops in alike.values():
        for first in range(0, len(ops) - 1, 3):
            yield Proposal(ops[first : first + 3], [])


def gating(context: Context, groups: Groups) -> Iterator[Proposal]:
    """A gated activation, into the two projections that feed it."""
    for index, op in enumerate(context.flow.ops):
        if isinstance(op, GatedActivation) and (
            pair := whole_group(context, groups, [op.gate, op.up])
        ):
            yield Proposal([*pair, index], [op.gate, op.up])


def ungated_activation(context: Context, groups: Groups) -> Iterator[Proposal]:
    """A GELU, or a ReLU that gates its own input, into the projection that gives that input."""
    for index, op in enumerate(context.flow.ops):
        if isinstance(op, Gelu):
            given = op.x
        elif isinstance(op, GatedActivation) and (op.activation, op.gate) == ("relu", op.up):
            given = op.up
        else:
            continue
        for made in whole_group(context, groups, [given]) or []:
            product = context.flow.ops[made]
            if not (isinstance(product, Experts) and product.routing):  # which sums routes
                yield Proposal([made, index], [given])


def residual(context: Context, groups: Groups) -> Iterator[Proposal]:
    """An add, into the projection that gives one of its terms."""
    for index, op in enumerate(context.flow.ops):
        if isinstance(op, Add) and op.a != op.b:
            for term in (op.a, op.b):
                if len(groups[index].ops) == 1 and (alone := whole_group(context, groups, [term])):
                    yield Proposal([*alone, index], [term])


def norm_in_projection(context: Context, groups: Groups) -> Iterator[Proposal]:
    """For a few tokens: the norm before projections, which every block works out for itself."""
    flow = context.flow
    for index, norm in enumerate(flow.ops):
        if isinstance(norm, RMSNorm) and len(flow.operands[index].x.shape) == 2:
            readers = flow.readers[norm.out]
            if readers and all(
                isinstance(op := flow.ops[i], Projection)
                and norm.out not in (op.weight, op.bias)
                and streams(context, groups[i], context.tuning.batch_fused_tokens)
                for i in readers
            ):
                yield Proposal([index, *readers], [norm.out], repeated=True)


def norm_in_rounding(context: Context, groups: Groups) -> Iterator[Proposal]:
    """The norm before dense projections, into the node that rounds their input to FP8."""
    flow = context.flow
    for index, norm in enumerate(flow.ops):
        if not isinstance(norm, RMSNorm) or not (readers := flow.readers[norm.out]):
            continue
        normed = flow.tensors[norm.out]
        if (
            len(normed.shape) == 2
            and normed.width <= WIDEST_NORMED
            and all(
                isinstance(op := flow.ops[i], Linear)
                and op.rounds_x(int(bounds(normed.rows, context.ranges)[0]))
                for i in readers
            )
        ):
            yield Proposal([index, *readers], [norm.out], repeated=True)


def route_in_experts(context: Context, groups: Groups) -> Iterator[Proposal]:
    """For a few tokens: the choice of experts, which every block then makes for itself."""
    flow = context.flow
    for index, route in enumerate(flow.ops):
        if isinstance(route, Route):
            readers = [*flow.readers[route.ids], *flow.readers[route.routing]]
            if readers and all(
                isinstance(op := flow.ops[i], Experts)
                and (op.ids, op.routing or route.routing) == (route.ids, route.routing)
                and flow.operands[i].weight.rows == route.experts(flow.operands[index])
                and streams(context, groups[i], context.tuning.batch_routed_tokens)
                for i in readers
            ):
                yield Proposal([index, *readers], [route.ids, route.routing], repeated=True)
