"""Runs the passes: cut regimes, fuse, choose kernels, align the chains, place, order and bind."""

from bisect import bisect_left
from dataclasses import replace
from functools import partial
from itertools import count, pairwise
from typing import Any

from mir_graph.errors import GraphError
from mir_graph.graph.expr import Expr, bounds, maximum, minimum, names_in, simplify, variable_name
from mir_graph.graph.graph import Graph
from mir_graph.graph.op import Use
from mir_graph.ops.attention import Attention
from mir_graph.ops.projection import Linear, Projection
from mir_graph.planner import layout
from mir_graph.planner.context import Context, Dataflow, Group
from mir_graph.planner.device import Device
from mir_graph.planner.fuse import fuse_each
from mir_graph.planner.invariance import check_invariance
from mir_graph.planner.launch import AXES, GRID_LIMITS, Launch, Scalar
from mir_graph.planner.likeness import Outlines, reusing
from mir_graph.planner.lowering import CHOOSERS
from mir_graph.planner.lowering.prefetches import with_prefetch
from mir_graph.planner.lowering.products import leaving_parts
from mir_graph.planner.plan_options import PlanOptions
from mir_graph.planner.regime import REGIME_TOPS, ROW_TOPS, Node, Regime, cut_spans

# A node's place in the chain, the same in every regime: (op, 0, number) for an op's own launches,
# and (op, 1, number) for shared ones that follow it.
Key = tuple[int, int, int]


def regime_variable(flow: Dataflow) -> str | None:
    """The step variable that counts the tokens of the first projection or attention."""
    for op, t in zip(flow.ops, flow.operands, strict=True):
        if isinstance(op, Projection | Attention) and (name := variable_name(t.out.rows)):
            return name
    return None


def whole_span(low: int, high: int) -> tuple[int, int]:
    """A regime is planned up to its usual top, so that a step's time does not depend on limits."""
    return low, next((top for top in REGIME_TOPS if top >= high), high)


def _lower_phases(context: Context, group: Group) -> list[Launch]:
    product, following = group.phases
    first, parts = leaving_parts(context, product)
    second = _lower(context, replace(following, parts=parts))
    return [
        launch if launch.shared else replace(launch, phase=tuple(map(group.ops.index, own)))
        for phase, launches in ((product, first), (following, second))
        for own in [dict.fromkeys((phase.anchor, *phase.ops))]
        for launch in launches
    ]


def _lower(context: Context, group: Group) -> list[Launch]:
    """A dense product whose rows the regime leaves open gets a launch for each span of them."""
    if group.phases:
        return _lower_phases(context, group)
    op, t = context.flow.ops[group.anchor], context.flow.operands[group.anchor]
    lower, rows = CHOOSERS[op.kind], t.x.rows if isinstance(op, Linear) else 0
    low, high = bounds(rows, context.ranges)
    spans = cut_spans(low, high, ROW_TOPS)
    if len(spans) == 1:
        return lower(context, group)
    launches = []
    for first, last in spans:
        (launch,) = lower(context.narrowed(rows, last), group)
        inside = minimum(maximum(minimum(rows - first, last - rows) + 1, 0), 1)
        grid = launch.grid[0] * inside, *launch.grid[1:]
        launches.append(replace(launch, grid=grid, rows=(first, last), streams=False))
    return launches


def _number(launch: Launch) -> int:
    """Among its op's nodes."""
    span = bisect_left(ROW_TOPS, launch.rows[0]) if launch.rows else 0
    return launch.stage + span


def _settled(context: Context, launch: Launch, when: int | Expr) -> Launch:
    """Folds what the regime fixes, so that a step has less to evaluate and rebind."""
    sizes = launch.grid[0] * minimum(maximum(when, 0), 1), *launch.grid[1:]
    for axis, size, limit in zip(AXES, sizes, GRID_LIMITS, strict=True):
        if not names_in(size) <= context.ranges.keys():
            raise GraphError(f"{axis} of {launch.kernel.name} uses another graph's variable")
        if (most := context.most(size)) > limit:
            raise GraphError(f"{axis} of {launch.kernel.name} can be {most}, above {limit}")
    if launch.kernel.shared_bytes > context.device.shared_bytes:
        raise GraphError(
            f"{launch.kernel.name} needs {launch.kernel.shared_bytes} bytes of shared memory, "
            f"and {context.device.name} has {context.device.shared_bytes}"
        )
    arguments = {
        name: Scalar(simplify(a.value, context.ranges), a.type)
        if isinstance(a, Scalar) and isinstance(a.value, Expr)
        else a
        for name, a in launch.arguments.items()
    }
    x, y, z = (simplify(size, context.ranges) for size in sizes)
    return replace(launch, grid=(x, y, z), arguments=arguments)


def _launches(context: Context, group: Group) -> list[Launch]:
    """The shared launches that a group needs, and then its own."""
    when = context.flow.ops[group.anchor].when
    launches = [_settled(context, launch, when) for launch in _lower(context, group)]
    fused = f"; fused by {', '.join(group.fusions)}" if group.fusions else ""
    return [launch for launch in launches if launch.shared] + [
        replace(
            launch,
            ops=group.ops,
            reason=launch.reason + fused,
            stage=launch.stage if launch.rows else stage,
        )
        for stage, launch in enumerate(launch for launch in launches if not launch.shared)
    ]


def choose_kernels(context: Context, groups: list[Group], outlines: Outlines) -> dict[Key, Launch]:
    flow, launches_of = context.flow, reusing(partial(_launches, context), outlines)
    position = {i: (group.phases or [group])[-1].anchor for group in groups for i in group.ops}
    chain: dict[Key, Launch] = {}
    shared: set[str] = set()
    for group in groups:
        for launch in launches_of(group):
            if launch.phase:  # its node is the one that it has where the phases stand apart
                anchor = launch.own_ops[0]
                chain[next(k for i in count() if (k := (anchor, 0, i)) not in chain)] = launch
            elif not launch.shared:
                chain[group.anchor, 0, _number(launch)] = launch
            elif shared.isdisjoint(launch.scratch):
                # As early as its inputs allow, where it holds up the least.
                writers = (
                    i for a in launch.buffers() for i in flow.writers.get(a.buffer or "", ())
                )
                after = max((position[i] for i in writers if i < group.anchor), default=-1)
                chain[after, 1, len(shared)] = launch
                shared.update(launch.scratch)
    return _with_prefetches(context, _with_one_carveout(chain))


def _with_one_carveout(chain: dict[Key, Launch]) -> dict[Key, Launch]:
    """Neighbours overlap only under one split of L1, so all that set one take the largest."""
    largest = max(launch.kernel.carveout or 0 for launch in chain.values())
    return {
        key: launch
        if launch.kernel.carveout in (None, largest)
        else replace(launch, kernel=replace(launch.kernel, carveout=largest))
        for key, launch in chain.items()
    }


def _with_prefetches(context: Context, chain: dict[Key, Launch]) -> dict[Key, Launch]:
    """A kernel that streams a matrix asks L2 for the first weights of one that follows it."""
    chain = dict(chain)
    order = {key: i for i, key in enumerate(sorted(chain))}
    products = [key for key in order if isinstance(context.flow.ops[key[0]], Projection)]
    for key, following in pairwise(products):
        if chain[key].streams and chain[following].streams:
            is_next = order[following] == order[key] + 1
            chain[key] = with_prefetch(context, key[0], chain[key], chain[following], is_next)
    return chain


def _node_name(flow: Dataflow, key: Key, launch: Launch) -> str:
    """A node is named after what its anchor op writes."""
    if launch.shared:
        return f"{launch.kernel.name}{key[2]}"
    written = [(name, use) for _, name, use in flow.ops[key[0]].tensors() if use is not Use.READ]
    results = [name for name, use in written if use is Use.RESULT]
    name = (results or [name for name, _ in written] or [launch.kernel.name])[0]
    return f"{name}.{key[2]}" if key[2] else name


def run_passes(graph: Graph, device: Device, options: PlanOptions) -> dict[str, Any]:
    """The fields of a plan that follow from its graph."""
    if not graph._ops:
        raise GraphError("the graph has no ops")
    if options.invariant:
        check_invariance(graph._ops)
    flow, ranges = Dataflow(graph), dict(graph._ranges)
    variable = regime_variable(flow)
    spans = cut_spans(*ranges[variable], REGIME_TOPS) if variable else [(0, 0)]
    contexts = [
        Context(flow, device, ranges | ({variable: whole_span(*span)} if variable else {}), options)
        for span in spans
    ]
    outlines = Outlines(flow)
    chosen = [
        choose_kernels(context, groups, outlines)
        for context, groups in zip(contexts, fuse_each(contexts), strict=True)
    ]

    examples = {key: launch for launches in chosen for key, launch in launches.items()}
    keys = sorted(examples)
    chains = [tuple(launches.get(key) for key in keys) for launches in chosen]
    paired = list(zip(contexts, chains, strict=True))
    plain = layout.plain_edges(paired)
    nodes = tuple(
        Node(
            _node_name(flow, key, examples[key]),
            "programmatic" if device.programmatic_edges and index not in plain else "plain",
        )
        for index, key in enumerate(keys)
    )
    regimes = tuple(
        Regime(*span, chain, placements, layout.bindings(flow.tensors, chain))
        for span, chain, placements in zip(spans, chains, layout.place(paired), strict=True)
    )
    counters: dict[str, int] = {}
    for launches in chosen:
        for name, size in (
            item for launch in launches.values() for item in launch.counters.items()
        ):
            counters[name] = max(size, counters.get(name, 0))
    ends = (p.offset + p.bytes for regime in regimes for p in regime.placements.values())
    return {
        "nodes": nodes,
        "regime_variable": variable,
        "regimes": regimes,
        "arena_bytes": max(ends, default=0),
        "counters": counters,
    }
