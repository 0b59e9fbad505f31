"""Fusions of head norms, RoPE and the KV store, and of what surrounds attention."""

from collections.abc import Iterator

from mir_graph.graph.op import Operands
from mir_graph.ops.attention import Attention, BatchedAttention
from mir_graph.ops.columns import Slice
from mir_graph.ops.elementwise import Multiply
from mir_graph.ops.kv import KVScatter
from mir_graph.ops.norm import RMSNorm
from mir_graph.ops.projection import Linear, Projection
from mir_graph.ops.rotary import Rotary
from mir_graph.planner.context import Context
from mir_graph.planner.fusions.proposal import Groups, Proposal, whole_group
from mir_graph.planner.lowering.attention_nodes import can_take_rope
from mir_graph.planner.lowering.product_method import can_rotate

_POOL_FIELDS = ("key_pages", "value_pages", "key_scale", "value_scale")


def _rotation(t: Operands) -> tuple[object, ...]:
    """What the RoPE of queries and that of keys must share, to share their angles."""
    return t.frequencies, t.factor, t.axes, t.interleaved, t.x.dim(2)


def _is_plain(t: Operands) -> bool:
    """Whether a RoPE turns whole heads by halves, at one position a token, and does no more."""
    return 2 * t.frequencies.rows == t.x.dim(2) and not (t.axes or t.interleaved or t.growth)


def _head_norms(context: Context, names: list[str]) -> list[int] | None:
    """The norms that give `names`, if each takes heads one by one and their settings agree."""
    norms = [i for name in names if (i := context.flow.producer(name, RMSNorm)) is not None]
    operands = [context.flow.operands[i] for i in norms]
    alike = len({(t.epsilon, t.offset) for t in operands}) <= 1
    by_head = all(len(t.weight.shape) == 1 for t in operands)
    return norms if len(norms) == len(names) and alike and by_head else None


def rotate_and_store(context: Context, groups: Groups) -> Iterator[Proposal]:
    """RoPE of queries and keys, any norms of their heads, and the KV store."""
    flow = context.flow
    for index, store in enumerate(flow.ops):
        if not isinstance(store, KVScatter) or (key := flow.producer(store.keys, Rotary)) is None:
            continue
        keys, t = flow.operands[key], flow.operands[index]
        twins = [
            other
            for other in flow.readers[keys.positions.name]
            if isinstance(flow.ops[other], Rotary) and other != key and len(groups[other].ops) == 1
            if _rotation(flow.operands[other]) == _rotation(keys)
        ]
        if not twins or keys.growth or t.keys.shape != t.values.shape or len(groups[key].ops) > 1:
            continue
        query = min(twins, key=lambda other: abs(other - key))
        if store.keys in (store.values, flow.operands[query].x.name):
            continue  # the kernel reads those from memory, where the rotated keys never are
        inputs = [flow.operands[query].x.name, keys.x.name, store.values]
        for normed in (inputs, inputs[:2], []):
            norms = _head_norms(context, normed)
            if norms is not None and len(groups[index].ops) == 1:
                yield Proposal([index, query, key, *norms], [store.keys, *normed])


def store_from_projection(context: Context, groups: Groups) -> Iterator[Proposal]:
    """For a few tokens: RoPE and the KV store, into the projections of queries, keys and values."""
    for index, store in enumerate(context.flow.ops):
        if isinstance(store, KVScatter) and len(groups[index].ops) == 3:
            ropes = context.members(groups[index], Rotary)
            if not all(_is_plain(rope.operands(context.flow.tensors)) for rope in ropes):
                continue
            projected = [*(rope.x for rope in ropes), store.values]
            ops = whole_group(context, groups, projected)
            dense = ops and isinstance(context.flow.ops[ops[0]], Linear)
            if ops and dense and can_rotate(context, groups[ops[0]]):
                yield Proposal([*ops, index], projected)


def store_in_attention(context: Context, groups: Groups) -> Iterator[Proposal]:
    """For one token a sequence: RoPE and the KV store, into the attention that reads them."""
    flow = context.flow
    for index, op in enumerate(flow.ops):
        if not isinstance(op, BatchedAttention) or not op.appended or op.query_starts:
            continue
        if (rope := flow.producer(op.query, Rotary)) is None:
            continue
        store, t = context.member(groups[rope], KVScatter), flow.operands[index]
        if (
            store
            and not context.members(groups[rope], Projection)
            and all(getattr(store, field) == getattr(op, field) for field in _POOL_FIELDS)
            and can_take_rope(context, t)
        ):
            yield Proposal([index, rope], [op.query])


def slice_in_heads(context: Context, groups: Groups) -> Iterator[Proposal]:
    """Slices that give queries, keys or values, into the kernel that rotates and stores them."""
    flow = context.flow
    for index, op in enumerate(flow.ops):
        if isinstance(op, Slice) and len(flow.operands[index].out.shape) == 3:
            for reader in flow.readers[op.out][:1]:
                group = groups[reader]
                if context.member(group, Rotary) and not context.member(group, Projection):
                    yield Proposal([reader, index], [op.out])


def gate_in_attention(context: Context, groups: Groups) -> Iterator[Proposal]:
    """A sigmoid gate on attention's result, and any slice that gives it, into that attention."""
    flow = context.flow
    for index, op in enumerate(flow.ops):
        if not isinstance(op, Multiply) or not op.sigmoid or op.a == op.b:
            continue
        attention, t = flow.producer(op.a, Attention), flow.operands[index]
        if attention is None or t.a.shape != t.b.shape or t.b == flow.operands[attention].query:
            continue
        if (cut := flow.producer(op.b, Slice)) is not None:
            yield Proposal([attention, index, cut], [op.a, op.b])
        if len(groups[index].ops) == 1:
            yield Proposal([attention, index], [op.a])
