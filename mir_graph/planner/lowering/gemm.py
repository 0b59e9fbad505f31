"""Kernels for many tokens: tiles on tensor cores, over all rows or over groups of them."""

from dataclasses import replace

from mir_graph.graph.expr import Expr, ceil_div, maximum, minimum
from mir_graph.planner.context import Context
from mir_graph.planner.launch import Launch, Scalar, kernel, real, update, write
from mir_graph.planner.lowering import gemm_persistent
from mir_graph.planner.lowering.epilogue import Projections
from mir_graph.planner.lowering.gemm_tilings import (
    Groups,
    row_tiles_of,
    shape_arguments,
    splits_of,
    tiling_for,
)


def tiled(
    context: Context,
    p: Projections,
    rows: int | Expr,
    name: str,
    groups: Groups | None = None,
    token_scales: str | None = None,
) -> Launch:
    """The launch for an input of `rows` rows. `name` tells its scratch from that of others.

    With `token_scales`, the input is FP8 codes.
    """
    if gemm_persistent.suits(context, p, rows, groups):
        return gemm_persistent.tile_after_tile(context, p, rows, groups)
    tiling = tiling_for(context, p, context.most(rows), groups, token_scales)
    tokens, row_tiles = tiling.tokens, row_tiles_of(p, tiling.rows)
    token_tiles = ceil_div(rows, tokens)
    blocks = int(context.device.multiprocessors * tiling.blocks_per_sm)
    splits = 1 if groups else splits_of(context, p, tiling.rows, tiling.blocks_per_sm)
    in_cluster = splits > 1 and (tiling.joins_in_cluster or context.options.invariant)
    grid: tuple[int | Expr, int | Expr, int | Expr] = token_tiles, row_tiles, splits
    cluster = (1, 1, splits) if in_cluster else None
    if groups:  # each group may end in a tile that is not full
        most = groups.matrices * ceil_div(groups.most_rows, tokens) + 1
        grid = row_tiles, minimum(minimum(rows, most), token_tiles + groups.matrices), 1
    elif not in_cluster:
        fitting = blocks // row_tiles // maximum(1, token_tiles)
        grid = token_tiles, row_tiles, maximum(1, minimum(fitting, splits))
    if tiling.paired:
        cluster = (2, 1, 1) if groups else (1, 2, 1)
    is_split, partials = context.most(grid[2]) > 1, f"@partials{name}"
    in_memory = is_split and not in_cluster

    variant = kernel(
        tiling.kernel,
        shared_bytes=tiling.shared_bytes,
        carveout=100,
        THREADS=tiling.threads,
        TOKENS=tokens,
        ROWS=tiling.rows,
        CLUSTER_SPLITS=splits * in_cluster,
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
        "partials": write(partials if in_memory else None),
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
        scratch={partials: blocks * tiling.rows * tokens * 4} if in_memory else {},
        counters={"@arrivals": 4 * blocks} if in_memory else {},
    )
