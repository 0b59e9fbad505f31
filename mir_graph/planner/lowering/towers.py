"""Kernels of vision towers."""

import math

from mir_graph.graph.expr import Expr, ceil_div
from mir_graph.graph.op import Op, Operands
from mir_graph.ops.clamp import Clamp
from mir_graph.ops.gelu import Gelu
from mir_graph.ops.layer_norm import LayerNorm
from mir_graph.ops.rotary import SpatialRope
from mir_graph.ops.rows import PoolRows, WeightedRows
from mir_graph.ops.vision_attention import VisionAttention
from mir_graph.planner.context import Context, Group
from mir_graph.planner.launch import Argument, Launch, Scalar, TensorMap, kernel, read, real, write
from mir_graph.planner.lowering.attention_tiles import WarpgroupLayout, warp_layout
from mir_graph.planner.lowering.rowwise import activation_number, spread

# For each head dim on wgmma, the warpgroups that take 64 queries each. A third hides more of the
# softmax, but leaves too few registers above dim 72, and too few blocks for a small tower at 64.
WARPGROUPS = {64: 2, 72: 3, 80: 2, 128: 2}
KEY_TILE = 128
STAGES = 2


def _tiles(t: Operands, rows: int, per_token: int = 1) -> int | Expr:
    """The most tiles that there can be: each segment may end in a ragged one."""
    ragged: int | Expr = t.segments.rows if t.segments else 0
    tokens: int | Expr = t.query.rows
    return ceil_div(tokens * per_token, rows) + ragged


def _epilogue(op: VisionAttention, t: Operands) -> dict[str, Argument]:
    return {
        "segments": read(op.segments),
        "out": write(op.out),
        "segment_count": Scalar(t.segments.rows if t.segments else 0),
        "tokens": Scalar(t.query.rows),
        "scale": real(op.scale),
    }


def _on_wgmma(op: VisionAttention, t: Operands) -> Launch:
    _, heads, dim = t.query.shape
    layout = WarpgroupLayout(
        dim, WARPGROUPS[dim], KEY_TILE, STAGES, holds_queries=WARPGROUPS[dim] == 2
    )
    kv_heads, rows = t.keys.dim(1), layout.rows
    variant = kernel(
        "attention_vision_hopper",
        shared_bytes=layout.shared_bytes,
        carveout=100,
        HEADS=heads,
        GROUP=heads // kv_heads,
        **layout.constants(),
    )
    arguments: dict[str, Argument] = {
        "query": TensorMap(op.query, t.query.width, rows, heads=heads),
        "keys": TensorMap(op.keys, t.keys.width, KEY_TILE, heads=kv_heads),
        "values": TensorMap(op.values, t.keys.width, KEY_TILE, heads=kv_heads),
        **_epilogue(op, t),
    }
    reason = f"tiles of {rows} queries by {KEY_TILE} keys on wgmma"
    return Launch(variant, (_tiles(t, rows), heads, 1), layout.block, arguments, reason)


def _on_mma(context: Context, op: VisionAttention, t: Operands) -> Launch:
    _, kv_heads, dim = t.keys.shape
    per_kv_head = t.query.dim(1) // kv_heads
    layout = warp_layout(context, (dim, dim), element=2, prompts=True)
    variant = kernel(
        "attention_vision_portable",
        shared_bytes=layout.shared_bytes,
        carveout=100,
        KV_HEADS=kv_heads,
        GROUP=per_kv_head,
        DIM=dim,
        ROW_WARPS=layout.row_warps,
        WARP_TOKENS=layout.warp_tokens,
        STAGES=layout.stages,
    )
    operands = {"query": read(op.query), "keys": read(op.keys), "values": read(op.values)}
    grid = (kv_heads, _tiles(t, layout.rows, per_kv_head), 1)
    reason = f"tiles of {layout.rows} queries by {layout.tokens} keys on mma.sync"
    block = (32 * layout.row_warps, 1, 1)
    return Launch(variant, grid, block, {**operands, **_epilogue(op, t)}, reason)


def attention(context: Context, group: Group) -> list[Launch]:
    op, t = context.anchor(group, VisionAttention)
    tuned = context.device.wgmma and t.query.dim(2) in WARPGROUPS
    return [_on_wgmma(op, t) if tuned else _on_mma(context, op, t)]


def spatial_rope(context: Context, group: Group) -> list[Launch]:
    op, t = context.anchor(group, SpatialRope)
    tokens, heads, dim = t.x.shape
    variant = kernel(
        "spatial_rope",
        THREADS=128,
        HEADS=heads,
        DIM=dim,
        VECTOR=math.gcd(dim // 4, 8),
        HALF_SPLIT=op.layout == "half_split",
    )
    arguments: dict[str, Argument] = {
        "x": read(op.x),
        "positions": read(op.positions),
        "out": write(op.out),
        "theta": real(op.theta),
    }
    return [Launch(variant, (tokens, 1, 1), (128, 1, 1), arguments, "a block rotates each token")]


def layer_norm(context: Context, group: Group) -> list[Launch]:
    op, t = context.anchor(group, LayerNorm)
    vector, threads, _ = spread(t.x.width, 512)
    arguments: dict[str, Argument] = {
        "x": read(op.x),
        "weight": read(op.weight),
        "bias": read(op.bias),
        "out": write(op.out),
        "epsilon": real(op.epsilon),
    }
    variant = kernel("layer_norm", WIDTH=t.x.width, VECTOR=vector, THREADS=threads)
    reason = "a block normalizes each row"
    return [Launch(variant, (t.x.rows, 1, 1), (threads, 1, 1), arguments, reason)]


def unary(context: Context, group: Group) -> list[Launch]:
    """GELU, or the copy that merges rows."""
    _, t = context.anchor(group, Op)
    vector, threads, blocks = spread(t.x.width, 128)
    gelu = context.member(group, Gelu)
    variant = kernel("unary", VECTOR=vector, THREADS=threads, ACTIVATION=activation_number(gelu))
    arguments: dict[str, Argument] = {
        "x": read(t.x.name),
        "out": write(t.out.name),
        "width": Scalar(t.x.width),
    }
    reason = "value by value" if gelu else "copies rows"
    return [Launch(variant, (t.x.rows, blocks, 1), (threads, 1, 1), arguments, reason)]


def weighted_rows(context: Context, group: Group) -> list[Launch]:
    op, t = context.anchor(group, WeightedRows)
    vector, threads, blocks = spread(t.out.width)
    arguments: dict[str, Argument] = {
        "table": read(op.table),
        "ids": read(op.ids),
        "weights": read(op.weights),
        "out": write(op.out),
        "rows": Scalar(t.table.rows),
        "width": Scalar(t.out.width),
    }
    variant = kernel("weighted_rows", VECTOR=vector, THREADS=threads, TERMS=t.ids.width)
    return [Launch(variant, (t.out.rows, blocks, 1), (threads, 1, 1), arguments, "sums rows")]


def pool_rows(context: Context, group: Group) -> list[Launch]:
    op, t = context.anchor(group, PoolRows)
    vector, threads, blocks = spread(t.out.width)
    arguments: dict[str, Argument] = {
        "x": read(op.x),
        "bias": read(op.bias),
        "out": write(op.out),
        "width": Scalar(t.out.width),
        "factor": real(op.scale / op.count),
    }
    variant = kernel("pool_rows", VECTOR=vector, THREADS=threads, COUNT=op.count)
    return [Launch(variant, (t.out.rows, blocks, 1), (threads, 1, 1), arguments, "averages rows")]


def clamp(context: Context, group: Group) -> list[Launch]:
    op, t = context.anchor(group, Clamp)
    vector, threads, blocks = spread(t.x.width, 128)
    arguments: dict[str, Argument] = {
        **{name: read(getattr(op, name)) for name in ("x", "low", "high")},
        "out": write(op.out),
        "width": Scalar(t.x.width),
    }
    variant = kernel("clamp", VECTOR=vector, THREADS=threads)
    return [Launch(variant, (t.x.rows, blocks, 1), (threads, 1, 1), arguments, "value by value")]
