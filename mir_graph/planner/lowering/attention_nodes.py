"""The nodes of paged attention.

Decode tiles have 16 query rows, and wide tiles more. A ragged batch gets a node for each kind, and
a sequence's count of queries decides which takes it. A decode batch gets a node of wide tiles too,
which runs only while sequences share a prefix.

Where each sequence has one query and values are wide, as latents are, pooled tiles replace both.

An invariant plan has only wide tiles, or pooled ones that match them. They are never split, and
meet keys in tiles at fixed positions. A query's sums then take the same order in any step.
"""

import math
from dataclasses import replace

from mir_graph.graph.expr import Expr, maximum, minimum
from mir_graph.graph.graph import INT32_MAX
from mir_graph.graph.op import Operands
from mir_graph.graph.tensor import ITEM_BYTES
from mir_graph.ops.attention import Attention
from mir_graph.ops.elementwise import Multiply
from mir_graph.ops.kv import KVScatter
from mir_graph.planner.context import Context, Group
from mir_graph.planner.launch import (
    GRID_LIMITS,
    Argument,
    Launch,
    Scalar,
    TensorMap,
    kernel,
    read,
    real,
    update,
    write,
)
from mir_graph.planner.lowering.attention_tiles import (
    AttentionTuning,
    WarpgroupLayout,
    WarpLayout,
    partial_bytes,
    pooled_layout,
    prompt_layout,
    warp_layout,
)
from mir_graph.planner.lowering.attention_work import TileKind, schedule
from mir_graph.planner.lowering.heads import head_operands, strided

_SHARERS = range(17, 2049)  # the sizes of batch in which shared prefixes are looked for


def _on_mma(
    kind: TileKind, layout: WarpLayout, items: int | Expr, constants: dict[str, int]
) -> Launch:
    context, op, t = kind.context, kind.op, kind.t
    fused_rope = context.member(kind.group, KVScatter) is not None
    head_constants, arguments = head_operands(context, kind.group)
    if not fused_rope:
        arguments |= {
            name: read(getattr(op, name)) for name in ("query", "key_pages", "value_pages")
        }
    tuning = context.options.tuned(AttentionTuning)
    streamed_from = tuning.attention_kept_tokens if kind.alone else 0
    is_small = kind.decodes and layout.shared_bytes <= tuning.attention_ring_bytes
    key_dim, value_dim = t.key_pages.dim(3), t.value_pages.dim(3)
    variant = kernel(
        "paged_attention",
        shared_bytes=layout.shared_bytes,
        carveout=context.tuning.one_token_carveout if kind.alone and is_small else 100,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        LATENT=op.latent,
        ROWS=layout.rows,
        ROW_WARPS=layout.row_warps,
        TOKEN_WARPS=layout.token_warps,
        DIM_WARPS=layout.dim_warps,
        WARP_TOKENS=layout.warp_tokens,
        STAGES=layout.stages,
        POOLED=kind.pooled,
        MIN_BLOCKS=2 if kind.decodes and layout.warps <= 4 else 1,
        EARLY=kind.batched and t.appended,
        ONE_QUERY=kind.one_query and kind.decodes,
        ALIGNED_TOKENS=layout.tokens if context.options.invariant else 1,
        FUSED_ROPE=fused_rope,
        MULTIPROCESSORS=context.device.multiprocessors,
        STREAMED_FROM=streamed_from if kind.decodes else INT32_MAX,
        **constants,
        **head_constants,
    )
    grid = kind.kv_heads, minimum(items, GRID_LIMITS[1]), 1
    block = 32 * layout.warps, 1, 1
    reason = f"warps spread over {'tokens' if kind.decodes else 'query rows'}"
    return Launch(variant, grid, block, arguments, reason)


def _on_wgmma(
    kind: TileKind, layout: WarpgroupLayout, items: int | Expr, constants: dict[str, int]
) -> Launch:
    context, op, pool = kind.context, kind.op, kind.t.key_pages
    widens = pool.dtype == "fp8"
    # A box must stay within a page, and be whole groups of the swizzle's eight rows.
    box_slots = 0 if widens or pool.dim(1) % 8 else math.gcd(pool.dim(1), 16, layout.tokens // 4)
    staging_bytes = 2 * layout.tokens * layout.dim if widens else 0
    variant = kernel(
        "attention_prompt_hopper",
        shared_bytes=layout.shared_bytes + staging_bytes,
        carveout=100,
        BOX_SLOTS=box_slots,
        SLICES=layout.slices,
        ALIGNED_TOKENS=layout.tokens if context.options.invariant else 16,
        **layout.constants(),
        **constants,
    )

    def tensor_map(pages: str, heads: int) -> Argument:
        if not box_slots:
            return read(None)
        return TensorMap(pages, kind.kv_heads * layout.dim, box_slots, heads=heads)

    arguments: dict[str, Argument] = {
        "key_map": tensor_map(op.key_pages, kind.kv_heads),
        "value_map": tensor_map(op.value_pages, kind.slices),
        **{name: read(getattr(op, name)) for name in ("query", "key_pages", "value_pages")},
    }
    blocks: int | Expr = context.device.multiprocessors
    if not kind.batched:
        blocks = minimum(blocks, items * kind.slices)
    elif not kind.shares:  # other SMs are left to the next kernel
        blocks = minimum(blocks, context.most(items) * kind.slices)
    if kind.shares:
        blocks *= minimum(maximum(kind.t.shared_tokens, 0), 1)
    reason = f"tiles of {layout.rows} query rows by {layout.tokens} tokens on wgmma"
    return Launch(variant, (blocks, 1, 1), layout.block, arguments, reason)


def _node(kind: TileKind, listed: str | None = None) -> Launch:
    """The items are `listed` by a schedule, or are one sequence's.

    Both kernels end with the same arguments.
    """
    context, op, t, policy = kind.context, kind.op, kind.t, kind.policy()
    gating = context.member(kind.group, Multiply)
    constants, gates = strided(context, kind.group, gating.b if gating else None, "GATE")
    constants |= {
        "KV_HEADS": kind.kv_heads,
        "GROUP": kind.per_kv_head,
        "PAGE_SLOTS": t.key_pages.dim(1),
        "FP8": t.key_pages.dtype == "fp8",
        "SCHEDULED": kind.batched,
        "SOFT_CAP": op.soft_cap is not None,
        "SINKS": op.sinks is not None,
        "HANDS_OVER": kind.shares and kind.decodes,
        "TAKES_OVER": kind.shares and not kind.decodes,
        "GATED": gating is not None,
        "SEES_AHEAD": kind.ahead is not None,
    }
    if isinstance(kind.layout, WarpLayout):
        launch = _on_mma(kind, kind.layout, kind.items(policy), constants)
        early = kind.batched and t.appended
    else:
        launch, early = _on_wgmma(kind, kind.layout, kind.items(policy), constants), False

    scratch, counters = {}, {}
    if kind.shares:
        dim = t.key_pages.dim(3)
        head_bytes = partial_bytes(dim) + 2 * dim + 16
        heads = context.most(t.query.rows) * t.query.dim(1)
        scratch[f"@handovers{kind.group.anchor}"] = heads * head_bytes
    if policy.budget > 1:
        counters["@mailboxes"] = policy.budget * kind.mail_bytes
        counters["@tickets"] = 4 * policy.budget * kind.slices * math.ceil(kind.layout.rows / 16)
    arguments = launch.arguments | {
        "key_scale": real(op.key_scale),
        "value_scale": real(op.value_scale),
        "page_table": read(op.page_table, early),
        "sinks": read(op.sinks),
        "gates": gates,
        "out": write((gating or op).out),
        "schedule": read(listed, early),
        "mailboxes": update("@mailboxes" if counters else None),
        "tickets": update("@tickets" if counters else None),
        "handovers": (write if kind.decodes else read)(next(iter(scratch), None)),
        "page_count": Scalar(t.key_pages.rows),
        "table_width": Scalar(t.page_table.dim(-1)),
        "tokens": Scalar(0 if kind.batched else t.query.rows),
        "token_count": Scalar(0 if kind.batched else t.token_count),
        "window": Scalar(op.window or 0),
        "scale": real(op.scale),
        "soft_cap": real(op.soft_cap or 0),
        **policy.scalars(),
        "ahead": read(kind.ahead),
    }
    reason = f"{launch.reason}; {policy}"
    return replace(launch, arguments=arguments, reason=reason, scratch=scratch, counters=counters)


def _pooled(decode: TileKind, wide: TileKind) -> TileKind | None:
    """Pooled tiles in place of both kinds, where they are quicker and have a layout."""
    context, t = decode.context, decode.t
    tuning, invariant = context.options.tuned(AttentionTuning), context.options.invariant
    dims, element = (t.key_pages.dim(3), t.value_pages.dim(3)), ITEM_BYTES[t.key_pages.dtype]
    least_dim = tuning.pooled_alone_dim if decode.alone else tuning.pooled_dim
    if not decode.one_query or decode.ahead or not (invariant or dims[1] >= least_dim):
        return None
    # Small tiles spread a few sequences over more SMs, and large ones read the pages less often.
    many = context.most(t.query.rows) >= tuning.pooled_whole_sequences
    whole = many or context.member(decode.group, KVScatter) is not None
    most_rows = 8 if not whole else 32 if decode.op.latent else 16
    query = min(decode.per_kv_head, most_rows), t.query.dim(2)
    like = wide.layout if invariant else None
    layout = pooled_layout(context, dims, element, query, like, decode.alone)
    return replace(decode, layout=layout) if layout else None


def can_take_rope(context: Context, t: Operands) -> bool:
    """Whether one decode tile holds a KV head's queries. Of an invariant plan's, only pooled do."""
    per_kv_head: int = t.query.dim(1) // t.key_pages.dim(2)
    if per_kv_head > 16 or not context.options.invariant:
        return per_kv_head <= 16
    dims, element = (t.key_pages.dim(3), t.value_pages.dim(3)), ITEM_BYTES[t.key_pages.dtype]
    like = prompt_layout(context, dims, element, latent=False)
    layout = pooled_layout(context, dims, element, (per_kv_head, dims[0]), like, alone=False)
    return layout is not None and t.ahead is None


def choose(context: Context, group: Group) -> list[Launch]:
    op, t = context.anchor(group, Attention)
    tuning = context.options.tuned(AttentionTuning)
    dims, element = (t.key_pages.dim(3), t.value_pages.dim(3)), ITEM_BYTES[t.key_pages.dtype]
    per_kv_head = t.query.dim(1) // t.key_pages.dim(2)
    rotated_bytes = per_kv_head * (dims[0] + 8) * 2 if context.member(group, KVScatter) else 0
    decode = TileKind(
        context, group, op, t, warp_layout(context, dims, element, False, rotated_bytes)
    )
    wide = replace(decode, layout=prompt_layout(context, dims, element, op.latent))
    most = context.most(t.query.rows)
    has_prompts = not decode.one_query and most * per_kv_head > tuning.prompt_step_rows
    invariant = context.options.invariant
    if not decode.batched:
        return [_node(wide if has_prompts or invariant else decode)]
    if pooled := _pooled(decode, wide):
        lister = schedule(pooled)
        return [lister, _node(pooled, *lister.scratch)]
    if invariant:
        lister = schedule(replace(decode, most_queries=0), wide)
        _, listed = lister.scratch
        return [lister, _node(wide, listed)]
    if has_prompts:
        few = max(1, tuning.prompt_sequence_rows // per_kv_head)
        kinds = [replace(decode, most_queries=few), wide]
    elif (
        decode.one_query
        and op.window is None
        and most in _SHARERS
        and context.most(t.shared_tokens) > 0
        and isinstance(wide.layout, WarpgroupLayout)
        and wide.layout.slices == 1
    ):
        layout = wide.layout._replace(holds_queries=False)  # which would spill
        kinds = [replace(decode, shares=True), replace(wide, layout=layout, shares=True)]
    else:
        kinds = [decode]
    lister = schedule(*kinds)
    return [lister, *map(_node, kinds, lister.scratch)]
