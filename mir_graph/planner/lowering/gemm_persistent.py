"""The kernel for bf16 products of several waves of tiles, whose blocks go from tile to tile."""

from dataclasses import replace

from mir_graph.graph.expr import Expr, bounds, ceil_div, minimum
from mir_graph.planner.context import Context
from mir_graph.planner.launch import Argument, Launch, Scalar, TensorMap, kernel, real
from mir_graph.planner.lowering.epilogue import Projections
from mir_graph.planner.lowering.gemm_tilings import DEPTH, Groups, row_tiles_of, shape_arguments

_TOKENS, _THREADS = 128, 384
_ROWS = (256, 240, 224, 192)
_STORING_STEPS = 8


def suits(context: Context, p: Projections, rows: int | Expr, groups: Groups | None) -> bool:
    """K is never split here, so even the regime's fewest rows must keep most SMs busy."""
    if not context.device.wgmma or context.options.invariant or p.format.packed or p.epilogue.wide:
        return False
    if p.k < _STORING_STEPS * DEPTH or any(size % 8 for size in (p.k, *p.sizes)):
        return False
    most = context.most(rows)
    fewest = most if groups else min(int(bounds(rows, context.ranges)[0]), most)
    tiles = ceil_div(fewest, _TOKENS) * row_tiles_of(p, _ROWS[0])
    is_wide = (groups.usual_rows if groups else most) >= context.tuning.persistent_from
    return is_wide and 2 * tiles > context.device.multiprocessors


def _tile_rows(context: Context, p: Projections, most: int) -> int:
    """A narrower tile may fill its last wave, or a matrix's last tile, better."""

    def cost(rows: int) -> int:
        tiles = ceil_div(most, _TOKENS) * row_tiles_of(p, rows)
        waves = ceil_div(tiles, context.device.multiprocessors)
        return waves * (rows + context.tuning.persistent_tile_cost)

    if context.tuning.persistent_rows and not (
        p.epilogue.gate and context.tuning.persistent_rows % 32
    ):
        return context.tuning.persistent_rows
    return min((rows for rows in _ROWS if rows % 32 == 0 or not p.epilogue.gate), key=cost)


def tile_after_tile(
    context: Context, p: Projections, rows: int | Expr, groups: Groups | None
) -> Launch:
    tile_rows = _tile_rows(context, p, context.most(rows))
    stage_bytes = (tile_rows + _TOKENS) * DEPTH * 2
    stages = (context.device.shared_bytes - 2048) // stage_bytes
    variant = kernel(
        "gemm_persistent",
        shared_bytes=stages * stage_bytes + 1024,
        carveout=100,
        TOKENS=_TOKENS,
        ROWS=tile_rows,
        STAGES=stages,
        STORING_STEPS=_STORING_STEPS,
        GATED=p.epilogue.gate is not None,
        ACTIVATION=p.epilogue.activation,
        BIASED=any(p.epilogue.biases),
        RESIDUAL=p.epilogue.residual is not None,
        GROUPS=groups.matrices if groups else 0,
    )
    arguments: dict[str, Argument] = {
        "x": TensorMap(p.x, p.k, _TOKENS // 2),
        **{
            f"w{i}": TensorMap(p.weights[i % len(p.weights)], p.k, tile_rows // 2) for i in range(3)
        },
        "k": Scalar(p.k),
        **p.epilogue.arguments(early=False),
        "beta": real(p.epilogue.beta),
        **shape_arguments(context, p, rows, groups),
    }
    reason = (
        f"tiles of {tile_rows} weight rows by {_TOKENS} {'grouped rows' if groups else 'tokens'} "
        "on wgmma, one after another on each SM"
    )
    grid = context.device.multiprocessors // 2 * 2 * minimum(rows, 1), 1, 1
    return Launch(replace(variant, cluster=(2, 1, 1)), grid, (_THREADS, 1, 1), arguments, reason)
