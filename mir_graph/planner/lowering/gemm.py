"""Kernels for many tokens: tiles on tensor cores, over all rows or over groups of them."""

from dataclasses import replace

from mir_graph.graph.expr import Expr, ceil_div, maximum, minimum
from mir_graph.planner.context import Context
from mir_graph.planner.launch import Launch, Scalar, kernel, real, update, write
from mir_graph.planner.lowering import gemm_persistent
from mir_graph.planner.lowering.epilogue import Epilogue, Projections
from mir_graph.planner.lowering.gemm_tilings import (
    Groups,
    Tiling,
    row_tiles_of,
    shape_arguments,
    splits_of,
    tiling_for,
)
from mir_graph.planner.product_parts import Parts


def _splits(context: Context, p: Projections, rows: int | Expr, tiling: Tiling) -> int | Expr:
    """As many as fill the GPU with these rows' tiles."""
    blocks = int(context.device.multiprocessors * tiling.blocks_per_sm)
    token_tiles = maximum(1, ceil_div(rows, tiling.tokens))
    fitting = blocks // row_tiles_of(p, tiling.rows) // token_tiles
    return maximum(1, minimum(fitting, splits_of(context, p, tiling.rows, tiling.blocks_per_sm)))


def parts_of(context: Context, p: Projections, rows: int | Expr) -> int:
    """The splits of K that the product could leave for another node to add up."""
    most = context.most(rows)
    if not 0 < most <= context.tuning.parts_most_tokens or any(n % 4 for n in p.sizes):
        return 1
    if gemm_persistent.suits(context, p, rows, None):
        return 1
    tiling = tiling_for(context, p, most, None, None, in_parts=True)
    return context.most(_splits(context, p, most, tiling))


def tiled(
    context: Context,
    p: Projections,
    rows: int | Expr,
    name: str,
    groups: Groups | None = None,
    token_scales: str | None = None,
    parts: Parts | None = None,
) -> Launch:
    """The launch for an input of `rows` rows. `name` tells its scratch from that of others.

    With `token_scales`, the input is FP8 codes. With `parts`, those take the epilogue's place.
    """
    if gemm_persistent.suits(context, p, rows, groups):
        return gemm_persistent.tile_after_tile(context, p, rows, groups)
    tiling = tiling_for(context, p, context.most(rows), groups, token_scales, parts is not None)
    tokens, row_tiles = tiling.tokens, row_tiles_of(p, tiling.rows)
    token_tiles = ceil_div(rows, tokens)
    blocks = int(context.device.multiprocessors * tiling.blocks_per_sm)
    splits = 1 if groups else splits_of(context, p, tiling.rows, tiling.blocks_per_sm)
    splits = parts.per_token if parts else splits
    in_cluster = splits > 1 and not parts and (tiling.joins_in_cluster or context.options.invariant)
    grid: tuple[int | Expr, int | Expr, int | Expr] = token_tiles, row_tiles, splits
    cluster = (1, 1, splits) if in_cluster else None
    if groups:  # each group may end in a tile that is not full
        most = groups.matrices * ceil_div(groups.most_rows, tokens) + 1
        grid = row_tiles, minimum(minimum(rows, most), token_tiles + groups.matrices), 1
    elif not (in_cluster or parts):
        grid = token_tiles, row_tiles, _splits(context, p, rows, tiling)
    if tiling.paired:
        cluster = (2, 1, 1) if groups else (1, 2, 1)
    is_split = context.most(grid[2]) > 1
    in_memory = is_split and not (in_cluster or parts)
    scratch = {f"@partials{name}": blocks * tiling.rows * tokens * 4} if in_memory else {}
    if parts and parts.rows:
        scratch = {parts.rows: context.most(rows) * parts.token_bytes}
        p = p._replace(epilogue=Epilogue(p.epilogue.biases, []))

    variant = kernel(
        tiling.kernel,
        shared_bytes=tiling.shared_bytes,
        carveout=100,
        THREADS=tiling.threads,
        TOKENS=tokens,
        ROWS=tiling.rows,
        CLUSTER_SPLITS=splits * in_cluster,
        LEAVES_PARTS=parts is not None,
        SHARE_SUM=tokens >= context.tuning.join_shared_from,
        PATIENCE=context.tuning.join_patience,
        GATED=p.epilogue.gate is not None,
        ACTIVATION=p.epilogue.activation,
        GROUPS=groups.matrices if groups else 0,
        **tiling.constants,
    )
    arguments = {
        **tiling.operands,
        **p.epilogue.arguments(early=False),
        "beta": real(p.epilogue.beta),
        "partials": write(next(iter(scratch), None)),
        "counters": update("@arrivals" if in_memory else None),
        **shape_arguments(context, p, rows, groups),
        "wide_output": Scalar(int(p.epilogue.wide)),
    }
    reason = (
        f"tiles of {tiling.rows} weight rows by {tokens} {'grouped rows' if groups else 'tokens'}"
        f" on {'wgmma' if context.device.wgmma and p.k % 8 == 0 else 'mma.sync'}"
        + (", in FP8" if token_scales else ", dequantized in registers" * p.format.packed)
        + ("; pairs of them share x" if tiling.paired else "")
        + ("; K is split to fill the GPU" if is_split else "")
    )
    return Launch(
        replace(variant, cluster=cluster),
        grid,
        (tiling.threads, 1, 1),
        arguments,
        reason,
        scratch=scratch,
        counters={"@arrivals": 4 * blocks} if in_memory else {},
    )
