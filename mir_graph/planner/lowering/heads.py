"""The norms, RoPE and KV store of a token's heads: operands of heads.cuh, and its own kernel."""

from mir_graph.graph.expr import ceil_div
from mir_graph.ops.columns import Slice
from mir_graph.ops.kv import KVScatter
from mir_graph.ops.norm import RMSNorm
from mir_graph.ops.rotary import Rotary
from mir_graph.planner.context import Context, Group
from mir_graph.planner.launch import Argument, Launch, Scalar, kernel, read, real, update, write

_HEADS_PER_WARP, _WARPS = 4, 4
_PREFIXES = {"query": "QUERY", "keys": "KEY", "values": "VALUE"}


def query_and_key(context: Context, group: Group) -> tuple[Rotary, Rotary]:
    """The two rotations that were fused with a KV store."""
    (store,) = context.members(group, KVScatter)
    query, key = sorted(context.members(group, Rotary), key=lambda rope: rope.out == store.keys)
    return query, key


def store_arguments(context: Context, store: KVScatter | None) -> dict[str, Argument]:
    pool = context.flow.tensors[store.key_pages] if store else None
    return {
        "slots": read(store.slots if store else None, early=True),
        "slot_count": Scalar(pool.dim(0) * pool.dim(1) if pool else 0),
        "key_scale": real(store.key_scale if store else 1),
        "value_scale": real(store.value_scale if store else 1),
    }


def _rotations(context: Context, group: Group) -> tuple[Rotary | None, Rotary | None]:
    if context.member(group, KVScatter):
        return query_and_key(context, group)
    return context.member(group, Rotary), None


def strided(
    context: Context, group: Group, name: str | None, prefix: str
) -> tuple[dict[str, int], Argument]:
    """Where the heads of `name[tokens, heads, dim]` lie: in it, its parts, or what is sliced."""
    tensors, first, head_stride, token_stride = context.flow.tensors, 0, 0, 0
    if name is not None:
        head_stride = tensors[name].dim(2)
        if cut := next((op for op in context.members(group, Slice) if op.out == name), None):
            name, first = cut.x, cut.start
            head_stride = head_stride if cut.heads else tensors[name].dim(2)
        token_stride = tensors[name].width
        if name in dict((parts := group.parts).outputs):
            first, token_stride = parts.start_of(name), parts.per_token * parts.width
            name = parts.rows
    layout = {"FIRST": first, "HEAD_STRIDE": head_stride, "TOKEN_STRIDE": token_stride}
    return {f"{prefix}_{key}": value for key, value in layout.items()}, read(name)


def head_inputs(context: Context, group: Group) -> tuple[str | None, str | None, str | None]:
    """The queries, keys and values, as they are before any norm."""
    store, (query, key) = context.member(group, KVScatter), _rotations(context, group)
    unnormed = {norm.out: norm.x for norm in context.members(group, RMSNorm)}
    names = query.x if query else None, key.x if key else None, store.values if store else None
    queries, keys, values = (name and unnormed.get(name, name) for name in names)
    return queries, keys, values


def head_operands(context: Context, group: Group) -> tuple[dict[str, int], dict[str, Argument]]:
    """Constants and arguments. They are null for whatever the group lacks."""
    store, (query, key) = context.member(group, KVScatter), _rotations(context, group)
    norms = {norm.out: norm for norm in context.members(group, RMSNorm)}
    query_norm, key_norm = (norms.get(rope.x) if rope else None for rope in (query, key))
    value_norm = norms.get(store.values) if store else None
    constants: dict[str, int] = {}
    arguments: dict[str, Argument] = {}
    inputs = head_inputs(context, group)
    for (argument, prefix), name in zip(_PREFIXES.items(), inputs, strict=True):
        layout, arguments[argument] = strided(context, group, name, prefix)
        constants |= layout
    arguments |= {
        "positions": read(query.positions if query else None, early=True),
        "frequencies": read(query.frequencies if query else None, early=True),
        "axes": read(query.axes if query else None, early=True),
        "factor": real(query.factor if query else 1),
        "growth": real(query.growth if query else 0),
        "query_norm": read(query_norm.weight if query_norm else None, early=True),
        "key_norm": read(key_norm.weight if key_norm else None, early=True),
        "value_norm": read(value_norm.weight if value_norm else None, early=True),
        "epsilon": real(query_norm.epsilon if query_norm else 0),
        "norm_offset": real(query_norm.offset if query_norm else 0),
        "key_pages": update(store.key_pages if store else None),
        "value_pages": update(store.value_pages if store else None),
        **store_arguments(context, store),
    }
    tensors = context.flow.tensors
    constants |= {
        "AXES": tensors[query.positions].width if query else 1,
        "TURNED_PAIRS": tensors[query.frequencies].dim(0) if query else 0,
        "INTERLEAVED": query is not None and query.interleaved,
        "GROWTH_PERIOD": query.growth_period if query and query.growth else 0,
        "INPUT_PARTS": group.parts.per_token,
        "PART_WIDTH": group.parts.width,
        "NORM": bool(norms),
        "VALUE_NORM": value_norm is not None,
    }
    return constants, arguments


def rope(context: Context, group: Group) -> list[Launch]:
    store, (query, _) = context.member(group, KVScatter), _rotations(context, group)
    assert query is not None
    x = context.flow.tensors[query.x]
    pool = context.flow.tensors[store.key_pages] if store else None
    kv_heads = pool.dim(2) if pool else 0
    constants, arguments = head_operands(context, group)
    variant = kernel(
        "rope",
        THREADS=32 * _WARPS,
        HEADS_PER_WARP=_HEADS_PER_WARP,
        QUERY_HEADS=x.dim(1),
        KV_HEADS=kv_heads,
        DIM=x.dim(2),
        FP8=pool is not None and pool.dtype == "fp8",
        **constants,
    )
    arguments |= {"out": write(query.out), **context.count(x.rows)}
    grid = (
        context.blocks_for(x.rows),
        ceil_div(x.dim(1) + 2 * kv_heads, _WARPS * _HEADS_PER_WARP),
        1,
    )
    reason = f"a warp rotates {_HEADS_PER_WARP} heads"
    return [Launch(variant, grid, (32 * _WARPS, 1, 1), arguments, reason)]
