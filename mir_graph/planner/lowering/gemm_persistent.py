"""The kernel for bf16 products of many tiles, whose blocks go from tile to tile."""

from dataclasses import replace

from mir_graph.graph.expr import Expr, ceil_div, minimum
from mir_graph.planner.context import Context
from mir_graph.planner.launch import Argument, Launch, Scalar, TensorMap, kernel, real
from mir_graph.planner.lowering.epilogue import Projections
from mir_graph.planner.lowering.gemm_tilings import DEPTH, Groups, row_tiles_of, shape_arguments

_TOKENS, _THREADS = 128, 384
_BOX_ROWS = 16
_LEAST_USEFUL_ROWS = 128  # a narrower tile is bound by shared memory
_RING_BYTES = 225 * 1024
_STORING_STEPS = 8


def suits(context: Context, p: Projections, rows: int | Expr, groups: Groups | None) -> bool:
    """K is never split here, so the tiles alone must keep most SMs busy."""
    if not context.device.wgmma or context.options.invariant or p.format.packed or p.epilogue.wide:
        return False
    if p.k < _STORING_STEPS * DEPTH or any(size % 8 for size in (p.k, *p.sizes)):
        return False
    tuning, most = context.tuning, context.most(rows)
    if groups:
        is_wide = groups.usual_rows > _TOKENS
    else:  # the last regime may run far fewer tokens than its limit
        is_wide = most >= tuning.persistent_from and p.k >= tuning.persistent_least_columns
        most = min(most, tuning.persistent_usual_tokens)
    tiles = ceil_div(most, _TOKENS) * row_tiles_of(p, _LEAST_USEFUL_ROWS)
    return is_wide and tiles >= tuning.persistent_fill * context.device.multiprocessors


def tile_after_tile(
    context: Context, p: Projections, rows: int | Expr, groups: Groups | None
) -> Launch:
    variant = kernel(
        "gemm_persistent",
        shared_bytes=_RING_BYTES + 1024,
        carveout=100,
        TOKENS=_TOKENS,
        TILE_COST=context.tuning.persistent_tile_cost,
        STORING_STEPS=_STORING_STEPS,
        GATED=p.epilogue.gate is not None,
        ACTIVATION=p.epilogue.activation,
        BIASED=any(p.epilogue.biases),
        RESIDUAL=p.epilogue.residual is not None,
        GROUPS=groups.matrices if groups else 0,
    )
    arguments: dict[str, Argument] = {
        "x": TensorMap(p.x, p.k, _TOKENS // 2),
        **{f"w{i}": TensorMap(p.weights[i % len(p.weights)], p.k, _BOX_ROWS) for i in range(3)},
        "k": Scalar(p.k),
        **p.epilogue.arguments(early=False),
        "beta": real(p.epilogue.beta),
        **shape_arguments(context, p, rows, groups),
    }
    reason = (
        f"tiles of {_TOKENS} {'grouped rows' if groups else 'tokens'} "
        "on wgmma, one after another on each SM"
    )
    grid = context.device.multiprocessors // 2 * 2 * minimum(rows, 1), 1, 1
    return Launch(replace(variant, cluster=(2, 1, 1)), grid, (_THREADS, 1, 1), arguments, reason)
