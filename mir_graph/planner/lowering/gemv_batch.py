"""The kernel for a few tokens, or a few routes to each expert, in the columns of `mma`."""

from dataclasses import replace
from itertools import count
from typing import NamedTuple

from mir_graph.graph.expr import ceil_div, minimum, round_up
from mir_graph.graph.op import Operands
from mir_graph.ops.experts import Experts
from mir_graph.ops.kv import KVScatter
from mir_graph.ops.projection import Projection
from mir_graph.planner.context import Context, Group
from mir_graph.planner.launch import Launch, Scalar, kernel, read
from mir_graph.planner.lowering import streaming
from mir_graph.planner.lowering.epilogue import Projections
from mir_graph.planner.lowering.prefetches import NO_PREFETCH, guesses_of, pace_of
from mir_graph.planner.lowering.warp_tiles import (
    SPAN,
    matrix_arguments,
    warp_tile_bytes,
    warp_tile_constants,
)

_SM_REGISTERS = 65536
_TABLES_BYTES = 10 * 1024  # the most that routes and squares take


class BatchShape(NamedTuple):
    warps: int
    per_sm: int  # blocks
    prefetches: bool  # the next span of x, which takes as many registers again


def _columns(context: Context, op: Projection, t: Operands) -> int:
    """The rows of x that one pass over the weights serves."""
    tokens, tuning = context.most(t.x.rows), context.tuning
    most = tuning.batch_dense_columns
    if isinstance(op, Experts):
        mean = tokens * t.ids.width / t.weight.rows
        most = 4 << ((mean > tuning.batch_narrow_routes) + (mean > tuning.batch_wide_routes))
    elif ceil_div(t.out.width, 16) * ceil_div(tokens, 8) <= tuning.batch_few_tiles:
        most = 8
    return next(columns for columns in (2, 4, 8, 16) if columns >= min(tokens, most))


def _shape(
    context: Context, spans: int, stage_bytes: int, columns: int, gains: int, deep: bool
) -> BatchShape:
    """A quarter of shared memory is left for sums, and `gains` bytes for a norm's weights."""
    tuning, shared_bytes = context.tuning, context.device.shared_bytes
    for_rings = min(shared_bytes * 2 // 3, shared_bytes * 3 // 4 - gains - _TABLES_BYTES)
    most = min(tuning.batch_block_warps, for_rings // stage_bytes)
    # With more columns, a loop over spans does not fit 128 registers.
    if deep or (columns > 8 and spans > most):
        most = min(most, 8)
    rounds = ceil_div(spans, most)
    warps, prefetches = ceil_div(spans, rounds), rounds > 1 and columns <= 8
    registers = round_up(4 * columns * (1 + prefetches) + tuning.batch_spare_registers, 8)
    resident = min(_SM_REGISTERS // 32 // registers // 4 * 4, shared_bytes * 2 // 3 // stage_bytes)
    return BatchShape(warps, 1 if deep else max(1, min(8, resident // warps)), prefetches)


def through_columns(context: Context, group: Group, p: Projections) -> Launch:
    op, t = context.anchor(group, Projection)
    epilogue = streaming.epilogue_part(context, group, p)
    routes = streaming.routes_part(context, group)
    device, tuning, tokens = context.device, context.tuning, context.most(t.x.rows)
    spans, stage_bytes = ceil_div(p.k, SPAN), sum(warp_tile_bytes(p.format, p.k))
    columns, stacked = _columns(context, op, t), isinstance(op, Experts)
    gains = 2 * SPAN * (spans if epilogue.constants["NORM"] else 1)
    # Sixteen warps would have room for one stage each, so fewer take a deeper ring.
    deep = (
        not (stacked or p.format.packed) and columns in (4, 8) and p.k >= tuning.batch_deep_columns
    )
    warps, resident, prefetches = _shape(context, spans, stage_bytes, columns, gains, deep)

    all_tiles, token_tiles = streaming.blocks_of(p, 8), ceil_div(tokens, columns)
    if stacked:  # whatever the routes are, they share out one wave of blocks
        per_sm = max(1, min(resident, tuning.batch_expert_warps // warps))
        share, run = 1, all_tiles
        width, height = per_sm * device.multiprocessors, 1
    else:  # each block prepares all of x, so it is worth having only for some tiles
        worthwhile = all_tiles * token_tiles // (device.multiprocessors * tuning.batch_least_tiles)
        per_sm = max(1, min(resident, tuning.batch_dense_warps // warps, worthwhile))
        wanted = max(len(p.sizes), per_sm * device.multiprocessors // max(1, token_tiles))
        share = run = next(
            tiles
            for tiles in count(ceil_div(all_tiles, wanted))
            if streaming.blocks_of(p, 8 * tiles) <= wanted
        )
        width, height = streaming.blocks_of(p, 8 * share), max(1, token_tiles)

    ropes = 8 * share if context.member(group, KVScatter) else 1
    # Squares, routes, ropes, slots and factors.
    per_column = (warps * (4 + 2) + 8 * ropes + 4 + 4) * columns
    route_count = tokens * t.ids.width if stacked else 1
    counts = 4 * round_up(routes.constants["EXPERTS"] + 1, 32)
    segments = counts + (4 * routes.constants["ROUTED"] + 2) * round_up(route_count, 32) + 32
    tables = gains + per_column + segments
    room = device.shared_bytes if deep else device.shared_bytes // per_sm - 1024
    ring = (tuning.batch_deep_ring_bytes if deep else tuning.batch_ring_bytes) // per_sm
    if stacked:
        ring = min(tuning.batch_expert_ring_bytes // per_sm, tuning.batch_expert_block_bytes)
    items, ring_stage = ceil_div(spans, warps) * run, warps * stage_bytes
    stages = max(1, min(items, ring // ring_stage))

    tile_sums = warps * 16 * columns * 4
    most_sums = min(tuning.batch_sums_bytes // per_sm, room // 4)
    spare = room - tables - ring_stage * stages
    if deep and spare >= tuning.batch_deep_pass_tiles * tile_sums:
        most_sums = min(tuning.batch_alone_sums_bytes, spare)
    elif per_sm == 1:  # a pass ends in about 0.8 µs of waiting, so it is worth a deep ring's stage
        spare = room - tables - ring_stage * (min(stages, 2) if deep else stages)
        most_sums = max(most_sums, min(tuning.batch_alone_sums_bytes, spare))
    pass_tiles = max(1, min(most_sums // tile_sums, 16 * warps // columns))
    pass_tiles = ceil_div(run, ceil_div(run, pass_tiles))
    beside = pass_tiles * tile_sums + tables
    stages = max(1, min(stages, (room - beside) // ring_stage))
    shared_bytes = stages * ring_stage + beside
    variant = kernel(
        "gemv_batch",
        shared_bytes=shared_bytes,
        carveout=100,
        THREADS=32 * warps,
        MIN_BLOCKS=per_sm,
        PAIRS=8 * share,
        PASS_TILES=pass_tiles,
        STAGES=stages,
        COLUMNS=columns,
        PREFETCHES=prefetches,
        HOLDS_ADDRESSES=items > stages
        and (columns * (1 + prefetches) <= 8 or warps * per_sm <= 12),
        MOST_TOKENS=tokens if stacked else 0,
        WEIGHED=isinstance(op, Experts) and op.routing is not None,
        **warp_tile_constants(context, p.format, p.k, p.ops),
        **epilogue.constants,
        **routes.constants,
    )
    pace = tuning.batch_deep_pace if deep else tuning.batch_pace
    early = {"pace": pace_of(context, width * stage_bytes, pace), "guesses": Scalar(0)}
    is_bound_by_memory = p.format.kind not in ("mxfp4", "nvfp4")  # and not by unpacking
    if stacked and is_bound_by_memory and route_count >= t.weight.rows * tuning.guess_routes:
        early = guesses_of(context, width)
    arguments = {
        "x": read(streaming.input_of(context, group, p)),
        **matrix_arguments(p.ops),
        **epilogue.arguments,
        **streaming.rotation_arguments(context, group),
        **routes.arguments,
        **context.count(t.x.rows),
        **early,
        **NO_PREFETCH,
    }
    served = "routes to one expert" if isinstance(op, Experts) else "tokens"
    reason = f"{warps} warps stream weights past up to {columns} {served}"
    return Launch(
        replace(variant, shared_bytes=device.padded(shared_bytes, per_sm)),
        (width * minimum(t.x.rows, 1), height, 1),
        (32 * warps, 1, 1),
        arguments,
        reason,
        releases_late=streaming.releases_late(routes),
        streams=not stacked,
    )
