"""The tiles of each GEMM kernel, and the splits of K that fill the GPU with them."""

from typing import NamedTuple

from mir_graph.graph.expr import Expr, ceil_div
from mir_graph.planner.context import Context
from mir_graph.planner.launch import Argument, Scalar, TensorMap, read
from mir_graph.planner.lowering.epilogue import TOKEN_TILES, Projections
from mir_graph.planner.lowering.prefetches import pace_of
from mir_graph.planner.lowering.warp_tiles import (
    SPAN,
    matrix_arguments,
    numbered,
    scale_spans,
    warp_tile_bytes,
    warp_tile_constants,
)
from mir_graph.planner.tuning import PACKED_TILINGS

DEPTH = 64
_WIDE_RING_BYTES = 224 * 1024


class Groups(NamedTuple):
    """Runs of the input's rows, each with a matrix of its own. Their tables are on the device."""

    matrices: int
    rows: str
    offsets: str
    most_rows: int  # in one group
    usual_rows: int
    sources: str | None = None  # for each sorted row, the input's row; for packed matrices only
    targets: str | None = None  # and the output's; with these, a last group gets zeros


class Tiling(NamedTuple):
    kernel: str
    tokens: int
    rows: int
    threads: int
    shared_bytes: int
    blocks_per_sm: float  # splits of K fill the GPU to this
    constants: dict[str, int]
    operands: dict[str, Argument]
    paired: bool = False  # neighbouring row tiles form a cluster, and share x
    joins_in_cluster: bool = False  # a tile's splits form one


def shape_arguments(
    context: Context, p: Projections, rows: int | Expr, groups: Groups | None
) -> dict[str, Argument]:
    """Those from which a GEMM finds its tiles."""
    return {
        "group_rows": read(groups.rows if groups else None),
        "group_offsets": read(groups.offsets if groups else None),
        "targets": read(groups.targets if groups else None),
        "most_rows": Scalar(groups.most_rows if groups else 0),
        **context.count(rows),
        **{name: Scalar(size or 0) for name, size in numbered("n", p.sizes)},
    }


def _sums_bytes(tokens: int, rows: int) -> int:
    return tokens * (rows + 4) * 4


def row_tiles_of(p: Projections, rows: int) -> int:
    return (
        ceil_div(2 * p.sizes[0], rows)
        if p.epilogue.gate
        else sum(ceil_div(n, rows) for n in p.sizes)
    )


def splits_of(context: Context, p: Projections, rows: int, blocks_per_sm: float) -> int:
    """For one tile of tokens. In an invariant plan they follow from the matrices alone."""
    sms = context.device.multiprocessors
    if not context.options.invariant:
        fitting = min(
            int(blocks_per_sm * sms) // row_tiles_of(p, rows), context.tuning.gemm_most_splits
        )
    elif context.device.tma:  # they form a cluster, and only those of two fit on every SM
        tiles = row_tiles_of(p, 64)
        fitting = max(min(sms // tiles, 2), min(sms * 3 // 4 // tiles, 4))
    else:
        fitting = 1
    return max(1, min(fitting, p.k // SPAN))


def _bf16_rows(context: Context, p: Projections, tokens: int, token_tiles: int) -> int:
    """The tallest tile reads the least from L2 for its work, but its last wave may be emptier."""
    sms, tuning = context.device.multiprocessors, context.tuning
    if context.options.invariant and (
        row_tiles_of(p, 128) * token_tiles * splits_of(context, p, 128, 1) <= sms // 2
    ):
        return 64  # since the splits cannot grow to fill the GPU
    if tokens < TOKEN_TILES[-1]:
        return 128 if tokens >= tuning.gemm_wide_from or row_tiles_of(p, 64) > sms else 64

    def work(rows: int) -> int:
        return rows * ceil_div(row_tiles_of(p, rows) * token_tiles, sms)

    return 192 if work(192) * tuning.gemm_tall_cost < work(128) else 128


def _pairs_up(context: Context, p: Projections, rows: int, splits: int) -> bool:
    if not context.options.invariant or p.epilogue.gate:
        is_even = row_tiles_of(p, rows) % 2 == 0
    else:  # a pair must start at one step of K, which is staggered by matrix
        is_even = all(ceil_div(n, rows) % 2 == 0 for n in p.sizes)
    return is_even and (splits == 1 or not context.options.invariant)


def _hopper_tiling(
    context: Context,
    p: Projections,
    tokens: int,
    most: int,
    grouped: bool,
    token_scales: str | None,
    in_parts: bool,
) -> Tiling:
    """With `token_scales`, x and the weights are FP8, whose pairs are copied as bf16 is."""
    tuning, sms = context.tuning, context.device.multiprocessors
    k, rows = p.k, _bf16_rows(context, p, tokens, ceil_div(most, tokens))
    if token_scales:  # a step's own sums take the registers of a third warpgroup
        k, rows = k // 2, min(rows, 128)
    is_narrow, is_widest = tokens < 128, tokens == TOKEN_TILES[-1]
    per_sm = tuning.gemm_cluster_blocks_per_sm if is_narrow else 1
    if is_narrow and in_parts and 2 * k * sum(p.sizes) > tuning.parts_large_bytes:
        per_sm = tuning.gemm_blocks_per_sm
    splits = 1 if grouped else splits_of(context, p, rows, per_sm)
    paired = is_widest and most >= tuning.gemm_pairs_from and _pairs_up(context, p, rows, splits)
    blocks = min(row_tiles_of(p, rows) * splits, (1 + is_narrow) * sms)  # that run at once
    stage_bytes = (rows + tokens) * DEPTH * 2
    if not is_narrow:
        stages = min(_WIDE_RING_BYTES // stage_bytes, tuning.gemm_wide_stages)
    elif not grouped and splits <= 2 and sms // 2 < blocks <= sms:
        stages = tuning.gemm_alone_ring_bytes // stage_bytes
    else:
        stages = tuning.gemm_ring_bytes // stage_bytes
    constants = {
        "STAGES": stages,
        "FP8_OPERANDS": token_scales is not None,
        "SCALE_ROWS": p.scale_rows,
        # A short ring that is bound by memory does better to hand each stage back at once.
        "LAGS": not is_narrow or stages >= tuning.gemm_lag_stages,
        "STAGGERED": not is_widest or context.options.invariant,
        "PAIRED": paired,
    }
    operands: dict[str, Argument] = {"x": TensorMap(p.x, k, tokens // (1 + paired))}
    box_rows = rows // 2 if p.epilogue.gate else rows
    for i in range(3):
        operands[f"w{i}"] = TensorMap(p.weights[i % len(p.weights)], k, box_rows, early=True)
    scales = [op.scales for op in p.ops] if token_scales else []
    operands |= {name: read(tensor, early=True) for name, tensor in numbered("scales", scales)}
    operands |= {
        "token_scales": read(token_scales),
        "pace": pace_of(context, blocks * rows * DEPTH * 2, tuning.gemm_pace),
        "k": Scalar(k),
    }
    copiers = 128 * (rows == 128) if token_scales and is_widest else 32 * (rows <= 128)
    copiers += 32 * (is_narrow and blocks <= tuning.gemm_input_warp_blocks * sms)
    threads, shared = 2 * rows + copiers, stages * stage_bytes + 1024
    return Tiling(
        "gemm_hopper", tokens, rows, threads, shared, per_sm, constants, operands, paired, is_narrow
    )


def _portable_tiling(context: Context, p: Projections, tokens: int, rows: int) -> Tiling:
    per_sm = context.tuning.gemm_blocks_per_sm if tokens < 128 else 1
    stage_bytes = (rows + tokens) * (DEPTH * 2 + 16)
    stages = max(2, min(4, 80 * 1024 // stage_bytes))
    shared = max(stages * stage_bytes, _sums_bytes(tokens, rows))
    constants = {"STAGES": stages, "ALIGNED": int(p.k % 8 == 0)}
    operands: dict[str, Argument] = {"x": read(p.x)}
    operands |= {name: read(weight) for name, weight in numbered("w", p.weights)}
    operands["k"] = Scalar(p.k)
    return Tiling("gemm_portable", tokens, rows, 128, shared, per_sm, constants, operands)


def _packed_tiling(context: Context, p: Projections, tokens: int, sources: str | None) -> Tiling:
    rows, steps, ahead, per_sm = PACKED_TILINGS[tokens]
    wgmma, room = context.device.wgmma, context.device.shared_bytes
    if tokens > 64 and not wgmma:  # `mma.sync` also holds the inputs in registers
        per_sm = 1
    # A lag takes one more stage and operand: too much for stages of a span, or two wide blocks.
    lags = wgmma and steps * DEPTH < SPAN and (tokens <= 64 or per_sm == 1)

    def shared_bytes(spans: int) -> int:
        stages = ahead + 1 + lags
        warp_tiles = 1 + ceil_div(ahead * steps * DEPTH, SPAN)
        warp_tile, run = warp_tile_bytes(p.format, p.k, spans)
        per_warp = warp_tiles * warp_tile + (1 + ceil_div(warp_tiles - 1, spans)) * run
        rings = stages * steps * tokens * DEPTH * 2 + rows // 16 * per_warp
        return max(rings, _sums_bytes(tokens, rows)) + 1024

    while shared_bytes(1) > room and (rows, ahead) != (64, 1):
        rows, ahead = (rows, ahead - 1) if ahead > 2 or rows == 64 else (rows // 2, ahead)
    resident = max(1, min(per_sm, room // shared_bytes(1)))
    spans = scale_spans(
        p.format, context.tuning.packed_scale_run_bytes
    )  # or fewer, to keep those blocks
    while spans > 1 and resident * (shared_bytes(spans) + 1024) > room + 1024:
        spans //= 2
    constants = {
        **warp_tile_constants(context, p.format, p.k, p.ops, spans),
        "WHOLE_TILES": all(n % 16 == 0 for n in p.sizes),
        "WGMMA": wgmma,
        "LAGS": lags,
        "STEPS": steps,
        "AHEAD": ahead,
        "MIN_BLOCKS": resident,
    }
    operands = {"x": read(p.x), "sources": read(sources), **matrix_arguments(p.ops)}
    return Tiling(
        "gemm_packed", tokens, rows, 2 * rows, shared_bytes(spans), per_sm, constants, operands
    )


def tiling_for(
    context: Context,
    p: Projections,
    most: int,
    groups: Groups | None,
    token_scales: str | None,
    in_parts: bool,
) -> Tiling:
    """For an input of at most so many rows."""
    hopper = context.device.wgmma and p.k % 8 == 0
    widths, wanted = (
        TOKEN_TILES if hopper else TOKEN_TILES[:-1],
        groups.usual_rows if groups else most,
    )
    tokens = next((width for width in widths if width >= wanted), widths[-1])
    if p.format.packed and not token_scales:
        return _packed_tiling(context, p, tokens, groups.sources if groups else None)
    if hopper:
        return _hopper_tiling(context, p, tokens, most, groups is not None, token_scales, in_parts)
    return _portable_tiling(
        context, p, tokens, _bf16_rows(context, p, tokens, ceil_div(most, tokens))
    )
