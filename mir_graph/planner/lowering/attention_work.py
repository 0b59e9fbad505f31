"""How paged attention is cut into work items: kinds of tile, split policies and schedules."""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple

from mir_graph.graph.expr import Expr, ceil_div, maximum, minimum
from mir_graph.graph.graph import INT32_MAX
from mir_graph.graph.op import Operands
from mir_graph.ops.attention import Attention, BatchedAttention
from mir_graph.planner.context import Context, Group
from mir_graph.planner.launch import Argument, Launch, Scalar, kernel, read, write
from mir_graph.planner.lowering.attention_tiles import (
    AttentionTuning,
    WarpgroupLayout,
    WarpLayout,
    sums_bytes,
)

_SCHEDULE_HEADER_BYTES, _WORK_ITEM_BYTES = 16, 48
_EXPLICIT_SCRATCH_BYTES = 32 << 20  # what an explicit partition size may take


class SplitPolicy(NamedTuple):
    partition_tokens: int
    threshold_tokens: int
    budget: int  # the most work items that split tiles make

    def scalars(self, prefix: str = "") -> dict[str, Argument]:
        return {prefix + field: Scalar(value) for field, value in self._asdict().items()}

    def __str__(self) -> str:
        if self.budget == 1:
            return "direct at any length"
        return (
            f"split-KV from {self.threshold_tokens} tokens, in partitions of at least "
            f"{self.partition_tokens}"
        )


@dataclass(frozen=True)
class TileKind:
    """The tiles of one node."""

    context: Context
    group: Group
    op: Attention
    t: Operands
    layout: WarpLayout | WarpgroupLayout
    most_queries: int = INT32_MAX  # of a sequence that gets these tiles
    shares: bool = False  # decode tiles hand over to wide ones where sequences share a prefix

    @property
    def kv_heads(self) -> int:
        return int(self.t.key_pages.dim(2))

    @property
    def slices(self) -> int:
        """The blocks' jobs for one work item: a KV head each, or a slice of one."""
        return self.kv_heads * (
            self.layout.slices if isinstance(self.layout, WarpgroupLayout) else 1
        )

    @property
    def per_kv_head(self) -> int:
        return int(self.t.query.dim(1)) // self.kv_heads

    @property
    def batched(self) -> bool:
        return isinstance(self.op, BatchedAttention)

    @property
    def ahead(self) -> str | None:
        return self.op.ahead if isinstance(self.op, BatchedAttention) else None

    @property
    def one_query(self) -> bool:
        """Whether every sequence has just one."""
        return self.batched and self.t.query_starts is None

    @property
    def decodes(self) -> bool:
        """Whether the tiles are those of a decode step, which reads each token about once."""
        return self.pooled or self.layout.rows == 16

    @property
    def pooled(self) -> bool:
        return isinstance(self.layout, WarpLayout) and self.layout.pooled_rows > 0

    @property
    def alone(self) -> bool:
        return self.context.most(self.t.query.rows) == 1

    @property
    def mail_bytes(self) -> int:
        """Of one work item's results, for all KV heads."""
        return self.kv_heads * self.layout.rows * sums_bytes(self.t.value_pages.dim(3))

    def policy(self) -> SplitPolicy:
        split, tuning = self.op.split, self.context.options.tuned(AttentionTuning)
        if split.direct or self.context.options.invariant:
            return SplitPolicy(1, INT32_MAX, 1)
        per_sm = 1.0
        partition, threshold = tuning.prompt_partition_tokens, tuning.prompt_threshold_tokens
        if self.pooled:  # whose join costs less than a second pass
            partition, threshold = self.layout.tokens, self.layout.tokens + 1
        elif self.decodes:
            per_sm = 1.0 if self.alone else tuning.attention_blocks_per_sm
            # What fits the ring comes before the wait, and is quicker to run through than to join.
            partition = max(tuning.attention_partition_tokens, self.layout.tokens)
            threshold = max(self.layout.stages * self.layout.tokens, partition) + 1
        budget = int(self.context.device.multiprocessors * per_sm) // self.slices
        if split.partition_tokens:
            budget = max(budget, min(_EXPLICIT_SCRATCH_BYTES // self.mail_bytes, 1024))
        return SplitPolicy(
            split.partition_tokens or partition,
            split.threshold_tokens or threshold,
            max(1, budget),
        )

    def tiles(self) -> int | Expr:
        """The most that there can be."""
        t, rows = self.t, self.layout.rows
        tokens: int | Expr = t.query.rows
        if not self.batched:
            return ceil_div(tokens * self.per_kv_head, rows)
        if self.one_query:
            return tokens * ceil_div(self.per_kv_head, rows)
        tiles: int | Expr = tokens * self.per_kv_head // rows + t.lengths.rows
        if self.most_queries == INT32_MAX:
            return tiles
        return minimum(tiles, t.lengths.rows * ceil_div(self.most_queries * self.per_kv_head, rows))

    def schedule_bytes(self) -> int:
        items = self.context.most(self.tiles()) + self.policy().budget
        return _SCHEDULE_HEADER_BYTES + _WORK_ITEM_BYTES * items

    def items(self, policy: SplitPolicy) -> int | Expr:
        """Enough blocks for the items there can be. Blocks stride, so this need not be exact."""
        op, t, tiles = self.op, self.t, self.tiles()
        longest = (t.longest or op.capacity(t)) if self.batched else t.token_count
        if op.window is not None:
            longest = minimum(longest, op.window + (0 if self.one_query else t.query.rows - 1))
        splits = minimum(longest // policy.threshold_tokens, 1)
        parts = minimum(ceil_div(longest, policy.partition_tokens), policy.budget)
        return tiles + splits * minimum(tiles * maximum(parts - 1, 0), policy.budget - 1)


def schedule(decode: TileKind, wide: TileKind | None = None) -> Launch:
    """Lists the work items of each kind, in a scratch buffer each.

    Layers that would list the same ones get equal launches, to share.
    """
    context, op, t = decode.context, decode.op, decode.t
    inputs = {name: getattr(op, name) for name in ("lengths", "query_starts", "table_rows")}
    inputs["page_table"] = op.page_table if decode.shares else None
    scalars = {
        "sequences": Scalar(t.lengths.rows),
        "tokens": Scalar(t.query.rows),
        "table_height": Scalar(t.page_table.rows),
        "table_width": Scalar(t.page_table.dim(1)),
        "window": Scalar(op.window or 0),
        "shared_tokens": Scalar(t.shared_tokens if decode.shares else 0),
        **decode.policy().scalars(),
        **(wide or decode).policy().scalars("wide_"),
    }
    variant = kernel(
        "attention_schedule",
        THREADS=256,
        ROWS=decode.layout.rows,
        GROUP=decode.per_kv_head,
        PAGE_SLOTS=t.key_pages.dim(1),
        FEW_QUERIES=decode.most_queries,
        WIDE_ROWS=(wide or decode).layout.rows,
        SHARES=decode.shares,
        SEES_AHEAD=decode.ahead is not None,
        MOST_SHARERS=context.most(t.query.rows) if decode.shares else 1,
    )
    writers = context.flow.writers
    sources = [name for name in (*inputs.values(), decode.ahead) if name]
    written = [i for name in sources for i in writers[name] if i < decode.group.anchor]
    identity = repr((variant, inputs, decode.ahead, scalars, op.when, written))
    name = f"@schedule.{hashlib.sha256(identity.encode()).hexdigest()[:8]}"
    scratch = {name: decode.schedule_bytes()}
    if wide:
        scratch[f"{name}.wide"] = wide.schedule_bytes()
    arguments: dict[str, Argument] = {
        **{field: read(tensor) for field, tensor in inputs.items()},
        "schedule": write(name),
        "wide_schedule": write(f"{name}.wide" if wide else None),
        **scalars,
        "ahead": read(decode.ahead),
    }
    reason = "cuts the batch into even work items, once for all layers with this window"
    return Launch(variant, (1, 1, 1), (256, 1, 1), arguments, reason, scratch=scratch, shared=True)
