"""Which kernels compute a product: dense, through selected experts, or over groups of rows."""

from dataclasses import replace

from mir_graph.graph.op import Operands
from mir_graph.ops.experts import Experts
from mir_graph.ops.grouped import GroupedGemm
from mir_graph.ops.lookup import Embedding
from mir_graph.ops.norm import RMSNorm
from mir_graph.ops.projection import Linear, Projection
from mir_graph.planner.context import Context, Group
from mir_graph.planner.launch import Argument, Launch, kernel, read, write
from mir_graph.planner.lowering import gemv
from mir_graph.planner.lowering.epilogue import (
    TOKEN_TILES,
    Epilogue,
    Projections,
    projections,
)
from mir_graph.planner.lowering.fp8_inputs import round_to_fp8
from mir_graph.planner.lowering.gemm import parts_of, tiled
from mir_graph.planner.lowering.gemm_tilings import Groups
from mir_graph.planner.lowering.gemv_batch import through_columns
from mir_graph.planner.lowering.product_method import Method, method_for
from mir_graph.planner.lowering.rowwise import gather, spread
from mir_graph.planner.product_parts import Parts


def leaving_parts(context: Context, group: Group) -> tuple[list[Launch], Parts]:
    """A dense product that splits K, or one that sums routes, up to where they are added up."""
    (op, t), p = context.anchor(group, Projection), projections(context, group)
    outputs = tuple(zip(p.epilogue.outputs, p.sizes, strict=True))
    parts = Parts(f"@unjoined{group.anchor}", 0, outputs, p.epilogue.residual)
    if not isinstance(op, Experts):
        parts = parts._replace(per_token=parts_of(context, p, t.x.rows))
        return [tiled(context, p, t.x.rows, str(group.anchor), parts=parts)], parts
    parts = parts._replace(per_token=t.ids.width, experts=t.weight.rows)
    if method_for(context, op, t) is not Method.BATCH:
        parts = parts._replace(ids=op.ids, routing=op.routing)
    scratch = {str(parts.rows): context.most(t.x.rows) * parts.token_bytes}
    p = p._replace(epilogue=Epilogue(p.epilogue.biases, list(scratch)))
    *before, product = _each_route(context, group, p)
    return [*before, replace(product, scratch=scratch)], parts


def linear(context: Context, group: Group) -> list[Launch]:
    op, t = context.anchor(group, Linear)
    match method_for(context, op, t):
        case Method.REGISTERS:
            return [gemv.through_registers(context, group)]
        case Method.RING:
            return [gemv.through_rings(context, group)]
        case Method.BATCH:
            return [through_columns(context, group, projections(context, group))]
    name = f"{group.anchor}.{context.narrowed_to}" if context.narrowed_to else str(group.anchor)
    p = projections(context, group)
    if not op.rounds_x(context.most(t.x.rows)):
        return [tiled(context, p, t.x.rows, name)]
    norm = context.member(group, RMSNorm)
    rounding, x, token_scales = round_to_fp8(context, t.x, p.k, name, norm=norm)
    return [rounding, tiled(context, p._replace(x=x), t.x.rows, name, None, token_scales)]


def grouped_gemm(context: Context, group: Group) -> list[Launch]:
    op, t = context.anchor(group, GroupedGemm)
    matrices, n, k = t.weight.shape
    total = context.most(t.a.rows)
    most = min(total, op.max_rows or total)
    groups = Groups(
        matrices, op.rows, op.offsets, most, _usual_rows(context, total, matrices, most)
    )
    epilogue = Epilogue([], [op.c], residual=op.c if op.beta else None, beta=op.beta)
    p = Projections(op.a, k, [op.weight], [n], epilogue)
    return [tiled(context, p, t.a.rows, str(group.anchor), groups)]


def _usual_rows(context: Context, total: int, groups: int, most: int) -> int:
    """The rows that a tile should hold. Small groups vary the most, and there an unused row costs
    nothing while a second tile reads the weights again."""
    mean = total // groups
    return min(most, mean if mean > context.tuning.group_slack_rows else min(2 * mean, 128))


def experts(context: Context, group: Group) -> list[Launch]:
    op, t = context.anchor(group, Experts)
    if method_for(context, op, t) is Method.RING:
        return [gemv.through_rings(context, group)]
    if op.routing is None:
        return _each_route(context, group, projections(context, group))
    launches, routes = leaving_parts(context, group)
    return [*launches, _sum(context, t, routes)]


def _each_route(context: Context, group: Group, p: Projections) -> list[Launch]:
    """Each route's result goes to a row of its own."""
    if method_for(context, *context.anchor(group, Experts)) is Method.BATCH:
        return [through_columns(context, group, p)]
    return _sorted_experts(context, group, p)


def _sorted_experts(context: Context, group: Group, p: Projections) -> list[Launch]:
    op, t = context.anchor(group, Experts)
    name = str(group.anchor)
    matrices, selected, most = t.weight.rows, t.ids.width, context.most(t.x.rows)
    sort = _sort(context, group, t)
    rows, offsets, routes, tokens = sort.scratch
    sources, total = routes if op.routing else tokens, most * selected
    groups = Groups(matrices, rows, offsets, total, _usual_rows(context, total, matrices, total))
    launches, token_scales = [sort], None
    if op.rounds_x(most):
        rounding, x, token_scales = round_to_fp8(context, t.x, p.k, name, sources, selected)
        p = p._replace(x=x)
        launches.append(rounding)
    elif not p.format.packed:  # TMA needs each group's rows side by side
        p = p._replace(x=f"@sorted{name}")
        lookup = Embedding(table=op.x, ids=sources, out=p.x)
        copy = gather(context, lookup, total, p.format, p.k, t.x.rows, selected)
        launches.append(replace(copy, scratch={p.x: 2 * total * p.k}))
    # Up to the widest tile, the grid is that of the regime's most tokens and never changes.
    bound = total if most <= TOKEN_TILES[-1] else t.x.rows * selected
    groups = groups._replace(sources=sources, targets=routes)
    return [*launches, tiled(context, p, bound, name, groups, token_scales)]


def _sort(context: Context, group: Group, t: Operands) -> Launch:
    """One sort serves every op that takes these ids as they stand."""
    groups, routes = t.weight.rows + 1, context.most(t.x.rows) * t.ids.width
    version = sum(writer < group.anchor for writer in context.flow.writers[t.ids.name])
    sizes = {
        "group_rows": groups,
        "group_offsets": groups,
        "sorted_routes": routes,
        "sorted_tokens": routes,
    }
    names = {part: f"@{t.ids.name}.{part}.{groups}.{version}" for part in sizes}
    arguments: dict[str, Argument] = {
        "ids": read(t.ids.name),
        **{part: write(name) for part, name in names.items()},
        **context.count(t.x.rows),
    }
    threads = 32 * min(32, 10_000 // groups, max(8, routes // 128))  # a counter a warp and group
    return Launch(
        kernel(
            "sort_routes", carveout=100, THREADS=threads, EXPERTS=groups - 1, SELECTED=t.ids.width
        ),
        (min(threads // 32, max(1, routes // 512)), 1, 1),
        (threads, 1, 1),
        arguments,
        "routes share experts, so they are sorted to read each expert once",
        shared=True,
        scratch={names[part]: 4 * size for part, size in sizes.items()},
    )


def _sum(context: Context, t: Operands, routes: Parts) -> Launch:
    vector, threads, blocks = spread(t.out.width, 128)
    variant = kernel(
        "sum_routes", THREADS=threads, VECTOR=vector, WIDTH=t.out.width, **routes.constants()
    )
    arguments = routes.arguments() | context.count(t.x.rows)
    grid = context.blocks_for(t.x.rows), blocks, 1
    return Launch(variant, grid, (threads, 1, 1), arguments, "sums each token's routes in order")
