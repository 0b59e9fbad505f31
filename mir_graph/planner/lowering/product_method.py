"""How a projection runs, by its format and its rows. Fusions and lowerings both go by this."""

import enum

from mir_graph.graph.expr import ceil_div
from mir_graph.graph.op import Operands
from mir_graph.ops.encodings import FP8_ENCODINGS
from mir_graph.ops.experts import Experts
from mir_graph.ops.projection import Linear, Projection
from mir_graph.planner.context import Context, Group

_REGISTERS_MAX_K = 32768
_SMALL_MAX_K = 4096  # which a block's warps cover at once
_BATCH_MAX_ROUTES = 1024
_BATCH_NORM_MAX_K = 16384  # whose weights a block keeps in shared memory
_MOST_SIBLINGS = 4  # readers of one input that count towards a product's size


class Method(enum.Enum):
    REGISTERS = enum.auto()  # one token, with bf16 or FP8 weights held in registers
    RING = enum.auto()  # one token or route at a time, with weights streamed through shared memory
    BATCH = enum.auto()  # the same for a few at a time, in the columns of `mma`
    TILES = enum.auto()  # a GEMM


def method_for(context: Context, op: Projection, t: Operands, in_parts: bool = False) -> Method:
    """`in_parts` says that the next node could add up its splits of K."""
    tokens, tuning, flow = context.most(t.x.rows), context.tuning, context.flow
    if context.options.invariant or op.rounds_x(tokens):
        return Method.TILES
    if isinstance(op, Experts):
        routes = tokens * t.ids.width
        is_few = (
            tokens < tuning.batch_experts_from or routes <= t.weight.rows * tuning.single_routes
        )
        is_light = t.ids.width * t.weight.row_bytes <= tuning.ring_expert_bytes
        if is_few and (is_light or op.routing):  # a ring also sums the routes
            return Method.RING
        most = min(_BATCH_MAX_ROUTES, t.weight.rows * tuning.batch_expert_routes)
        return Method.BATCH if routes <= most else Method.TILES
    if op.bits is None and t.x.width % 8:
        return Method.TILES
    if tokens < tuning.batch_from and op.bits is not None:
        in_fours = op.encoding in FP8_ENCODINGS and op.format(t, t.weight).group % 64 == 0
        return (
            Method.REGISTERS if in_fours and t.x.width <= tuning.gemv_fp8_columns else Method.RING
        )
    if tokens < tuning.batch_from and t.x.width <= _REGISTERS_MAX_K:
        return Method.REGISTERS
    if tokens <= (tuning.batch_bf16_tokens if op.bits is None else tuning.batch_packed_tokens):
        return Method.BATCH
    # A small product is bound by latency, which joining a GEMM's splits adds to.
    siblings = flow.readers[op.x][:_MOST_SIBLINGS]
    weights = (flow.operands[i].weight for i in siblings if isinstance(flow.ops[i], Linear))
    read = sum(w.bytes_at({}) for w in weights) * ceil_div(tokens, tuning.batch_dense_columns)
    small_bytes = tuning.parts_small_bytes if in_parts else tuning.batch_small_bytes
    is_small = tokens <= tuning.batch_small_tokens and read <= small_bytes
    one_pass = op.bits is not None and tokens <= tuning.batch_dense_columns
    return Method.BATCH if (is_small or one_pass) and t.x.width <= _SMALL_MAX_K else Method.TILES


def streams(context: Context, group: Group, most_tokens: int) -> bool:
    """Whether the group's kernel streams its weights past so few tokens, and has room for more."""
    op, t = context.anchor(group, Projection)
    if context.most(t.x.rows) > most_tokens:
        return False
    method = method_for(context, op, t)
    return (
        op.columns(t.weight) <= _BATCH_NORM_MAX_K
        if method is Method.BATCH
        else method is not Method.TILES
    )


def can_rotate(context: Context, group: Group) -> bool:
    """Whether the group's kernel can finish with RoPE and a KV store."""
    op, t = context.anchor(group, Projection)
    method = method_for(context, op, t)
    fits = streams(context, group, context.tuning.batch_rotated_tokens)
    return method is Method.REGISTERS or (fits and t.out.dim(-1) % 16 == 0)
