"""Kernels for one token at a time, which are bound by how fast they stream their weights."""

from mir_graph.graph.expr import ceil_div, minimum, round_up
from mir_graph.ops.experts import Experts
from mir_graph.ops.projection import Projection
from mir_graph.planner.context import Context, Group
from mir_graph.planner.launch import Launch, Scalar, kernel, read
from mir_graph.planner.lowering import streaming
from mir_graph.planner.lowering.epilogue import projections
from mir_graph.planner.lowering.prefetches import NO_PREFETCH, pace_of
from mir_graph.planner.lowering.warp_tiles import (
    SPAN,
    matrix_arguments,
    numbered,
    warp_tile_bytes,
    warp_tile_constants,
)

_STATIC_BYTES = 128  # of shared memory, for a sum over the block
_LANE_REGISTERS = 512  # in each quarter of an SM, handed to warps in eights


def through_registers(context: Context, group: Group) -> Launch:
    """Dense matrices of bf16 or FP8."""
    p, (_, t) = projections(context, group), context.anchor(group, Projection)
    epilogue, tuning = streaming.epilogue_part(context, group, p), context.tuning
    branch, codes = streaming.branch_part(context, group), p.format.packed
    inputs = 1 + codes  # vectors of x, for one of weights
    is_plain = not (epilogue.constants["NORM"] or branch.constants["BRANCH"])
    rounds = ceil_div(p.k, tuning.gemv_round_columns) if codes and is_plain else 1
    vectors = ceil_div(p.k // (8 * inputs), rounds)
    most_loads = max(tuning.gemv_row_loads // inputs, ceil_div(vectors, 1024))
    row_loads = min(ceil_div(vectors, tuning.gemv_threads), most_loads)
    threads = round_up(ceil_div(vectors, row_loads), 32)
    pairs = 1 << (max(1, tuning.gemv_loads // (2 * row_loads)).bit_length() - 1)
    like_x = 1 + epilogue.constants["NORM"] + 3 * branch.constants["BRANCH"]
    held = row_loads * (2 * pairs * (4 + codes) + 4 * inputs * like_x)
    registers = round_up(held + tuning.gemv_spare_registers, 8)
    resident = min(4 * (_LANE_REGISTERS // registers), 48) * 32 // threads
    per_sm, blocks = max(1, min(resident, 16)), streaming.blocks_of(p, pairs)
    wave = per_sm * context.device.multiprocessors
    ahead = tuning.gemv_fp8_ahead_bytes if codes else tuning.gemv_bf16_ahead_bytes
    asking = min(ahead // (2 * pairs * vectors * 16), wave, blocks - wave)
    variant = kernel(
        "gemv",
        carveout=tuning.one_token_carveout,
        K=p.k,
        SCALED_COLUMNS=p.format.group if codes else 0,
        SCALE_ROWS=p.scale_rows,
        THREADS=threads,
        PAIRS=pairs,
        ROUNDS=rounds,
        MIN_BLOCKS=per_sm,
        WAVE=wave,
        ASKING_BLOCKS=max(0, asking) if rounds == 1 and context.device.tma else 0,
        **epilogue.constants,
        **branch.constants,
    )
    scales = [op.scales for op in p.ops]
    arguments = {
        "x": read(streaming.input_of(context, group, p)),
        **{name: read(weight, early=True) for name, weight in numbered("w", p.weights)},
        **{name: read(part, early=True) for name, part in numbered("scales", scales)},
        **epilogue.arguments,
        **branch.arguments,
        **streaming.rotation_arguments(context, group),
        "pace": pace_of(context, min(blocks, wave) * vectors * 16, tuning.gemv_pace),
    }
    reason = f"one token: a block streams {2 * pairs} weight rows through registers"
    grid = blocks * minimum(t.x.rows, 1), 1, 1
    return Launch(variant, grid, (threads, 1, 1), arguments, reason)


def _bytes_beside_rings(warps: int, tiles: int) -> int:
    """The rest of the kernel's `Shared`."""
    inputs, sums, squares = warps * 32 * 16, warps * tiles * 16 * 4, warps * 32 * 4
    rotations, slot, routes = tiles * 8 * 8, 16, 32 * 8
    return inputs + sums + squares + rotations + slot + routes


def through_rings(context: Context, group: Group) -> Launch:
    """Packed matrices, and experts of any format."""
    p, (op, t) = projections(context, group), context.anchor(group, Projection)
    epilogue, routes = (
        streaming.epilogue_part(context, group, p),
        streaming.routes_part(context, group),
    )
    branch, device, tuning = streaming.branch_part(context, group), context.device, context.tuning
    stacked = op if isinstance(op, Experts) else None
    selected, summed = routes.constants["SELECTED"], bool(stacked and stacked.routing)
    # The grid is that of the regime's most tokens, so that the batch size changes no node.
    products = max(1, context.most(t.x.rows)) * (1 if summed else selected)

    # Only some cards overlap kernels, and the variants with more to hold need the registers.
    decodes_more = p.format.encoding not in (None, "zeros") and p.format.bits in (2, 6, 8)
    holds_more = p.format.bits > 8 or decodes_more or (stacked and epilogue.constants["BIASED"])
    resident = tuning.ring_resident_warps if device.programmatic_edges and not holds_more else 16
    stage_bytes = sum(warp_tile_bytes(p.format, p.k))
    spans = ceil_div(p.k, SPAN) * (selected if summed else 1)
    room = min(tuning.ring_bytes, device.shared_bytes * 3 // 4)
    all_tiles = streaming.blocks_of(p, 8) * products
    # These fetch all their weights before their wait, if they fit one round.
    is_short = summed or all_tiles <= device.multiprocessors
    most_warps = resident if is_short and spans <= resident else tuning.ring_block_warps
    rounds = ceil_div(spans, min(most_warps, room // stage_bytes))
    warps = ceil_div(spans, rounds)
    per_sm = max(1, min(resident // warps, room // (warps * stage_bytes)))
    depth = room // (per_sm * warps * stage_bytes)
    # With no second stage, only short blocks keep loads in flight: one starts as another ends.
    short = max(1, tuning.ring_block_bytes // (spans * stage_bytes))
    most_tiles = min(warps, tuning.ring_block_warps if depth > 1 else short)
    wanted = per_sm * device.multiprocessors
    waves = ceil_div(all_tiles, wanted * most_tiles)
    tiles = ceil_div(all_tiles, wanted * waves)
    beside = _bytes_beside_rings(warps, tiles)
    depth = min(depth, (device.shared_bytes - _STATIC_BYTES - beside) // (warps * stage_bytes))
    stages = max(1, min(rounds * tiles // 2, depth))  # fetching all at once measures slower
    asking = min(wanted, all_tiles // tiles)
    variant = kernel(
        "gemv_ring",
        shared_bytes=warps * stages * stage_bytes + beside,
        carveout=100,
        THREADS=32 * warps,
        MIN_BLOCKS=max(1, min(8, resident // round_up(warps, 4))),
        PAIRS=8 * tiles,
        STAGES=stages,
        SUMMED=summed,
        **warp_tile_constants(context, p.format, p.k, p.ops),
        **epilogue.constants,
        **branch.constants,
        **routes.constants,
    )
    arguments = {
        "x": read(streaming.input_of(context, group, p)),
        **matrix_arguments(p.ops),
        **epilogue.arguments,
        **branch.arguments,
        **streaming.rotation_arguments(context, group),
        **routes.arguments,
        **context.count(t.x.rows if stacked else 1),
        "pace": pace_of(context, asking * stage_bytes, tuning.ring_pace),
        "wave": Scalar(wanted),
        **NO_PREFETCH,
    }
    grid = (
        streaming.blocks_of(p, 8 * tiles) * (1 if stacked else minimum(t.x.rows, 1)),
        products,
        1,
    )
    reason = (
        f"{'few routes, each on its own' if stacked else 'one token'}: {warps} warps stream "
        f"{16 * tiles} weight rows through shared memory"
    )
    return Launch(
        variant,
        grid,
        (32 * warps, 1, 1),
        arguments,
        reason,
        releases_late=streaming.releases_late(routes),
        streams=not stacked,
    )
