"""The shapes of attention's tiles, on mma.sync and on wgmma, and the constants behind them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from mir_graph.planner.context import Context

PANEL_DIMS = 64
_DECODE_WARPS = 4
_BANK_PADDING, _BIAS_BYTES = 16, 4  # of a row of keys or values in a stage, and of its token


@dataclass(frozen=True)
class AttentionTuning:
    attention_ring_bytes: int = 112 * 1024  # two blocks fit an SM
    attention_partition_tokens: int = 128  # the smallest partition of a decode tile
    attention_kept_tokens: int = 1024  # below which one sequence's pages stay in L2
    attention_blocks_per_sm: float = 2.0  # for a decode batch; otherwise one
    latent_ring_bytes: int = 176 * 1024  # of a wide tile
    pooled_dim: int = 512  # of values, from which one query's warps pool their scores
    pooled_alone_dim: int = 256  # the same for a step of one token
    pooled_warps: int = 8
    pooled_tokens: int = 32
    pooled_ring_bytes: int = 176 * 1024  # one block an SM
    pooled_whole_sequences: int = 4  # from which a tile takes more than 8 query heads
    invariant_tokens: int = 64  # in a tile, for heads of 64 and 128 in an invariant plan
    prompt_partition_tokens: int = 256
    prompt_threshold_tokens: int = 512  # from which a prompt's attention splits
    prompt_step_rows: int = 64  # a step that cannot have more query rows has no wide tiles
    prompt_sequence_rows: int = 32  # nor has a sequence with no more than these


class WarpLayout(NamedTuple):
    """A tile on mma.sync, where each warp takes 16 rows, `warp_tokens` tokens and some dims.

    In a pooled tile, each warp takes all `pooled_rows`.
    """

    row_warps: int
    token_warps: int
    dim_warps: int
    warp_tokens: int
    stages: int
    shared_bytes: int
    pooled_rows: int = 0

    @property
    def rows(self) -> int:
        return self.pooled_rows or 16 * self.row_warps

    @property
    def tokens(self) -> int:
        return self.token_warps * self.warp_tokens

    @property
    def warps(self) -> int:
        return self.row_warps * self.token_warps * self.dim_warps


class WarpgroupLayout(NamedTuple):
    """A tile on wgmma, where each warpgroup takes 64 rows and all the `tokens`."""

    dim: int
    warpgroups: int
    tokens: int
    stages: int
    holds_queries: bool  # in registers
    slices: int = 1  # of the values, each of which a job of its own sums

    @property
    def rows(self) -> int:
        return 64 * self.warpgroups

    @property
    def block(self) -> tuple[int, int, int]:
        return 128 * (self.warpgroups + 1), 1, 1

    @property
    def shared_bytes(self) -> int:
        """Queries, the rings of keys and values, and room to align them."""
        key_bytes = 2 * _round_up(self.dim, PANEL_DIMS)
        token_bytes = key_bytes + key_bytes // self.slices
        return self.rows * key_bytes + self.stages * self.tokens * token_bytes + 1024

    def constants(self) -> dict[str, int]:
        return {
            "DIM": self.dim,
            "ROWS": self.rows,
            "WARPGROUPS": self.warpgroups,
            "TILE": self.tokens,
            "STAGES": self.stages,
            "HOLDS_QUERIES": self.holds_queries,
        }


def _round_up(size: int, step: int) -> int:
    return math.ceil(size / step) * step


def sums_bytes(value_dim: int) -> int:
    """Of one row's padded sums."""
    return 4 * _round_up(value_dim, 16)


def partial_bytes(value_dim: int) -> int:
    """Of those sums with their peak and their total."""
    return sums_bytes(value_dim) + 16


def _stage_bytes(dims: tuple[int, int], element: int, tokens: int, dim_warps: int) -> int:
    row_bytes = [_round_up(dim * element, 32 * dim_warps) + _BANK_PADDING for dim in dims]
    return tokens * (sum(row_bytes) + _BIAS_BYTES)


def warp_layout(
    context: Context,
    dims: tuple[int, int],
    element: int,
    prompts: bool,
    beside: int = 0,
    latent: bool = False,
) -> WarpLayout:
    """For keys and values of `dims`, at `element` bytes each, and for many queries or few.

    The ring leaves `beside` bytes of shared memory after it.
    """
    tuning, widest = context.options.tuned(AttentionTuning), max(dims)
    dim_warps = 1 if widest <= 128 else 2 if widest <= 256 else 4
    ring_bytes, most_stages = tuning.attention_ring_bytes, 2 if prompts else 4
    if not prompts:
        row_warps, token_warps = 1, _DECODE_WARPS // dim_warps
        warp_tokens = 32 if widest <= 64 or element == 1 else 16
    elif latent:
        row_warps, token_warps, warp_tokens = 2, 1, 32
        ring_bytes, most_stages = tuning.latent_ring_bytes, 4
    elif widest <= 256:
        token_warps = dim_warps = 1
        row_warps, warp_tokens = (8, 64) if widest <= 128 else (4, 32)
    else:
        row_warps, token_warps, warp_tokens = 2, 1, 16
    stage_bytes = _stage_bytes(dims, element, token_warps * warp_tokens, dim_warps)
    # Warps that share a head trade their scores through static shared memory.
    traded = 4 * 16 * warp_tokens * row_warps * token_warps * dim_warps if dim_warps > 1 else 0
    room = min(ring_bytes, context.device.shared_bytes - 1024) - beside - traded
    stages = max(1, min(most_stages, room // stage_bytes))
    results = token_warps * 16 * row_warps * partial_bytes(dims[1])
    shared = max(stages * stage_bytes + beside, results)
    return WarpLayout(row_warps, token_warps, dim_warps, warp_tokens, stages, shared)


def pooled_layout(
    context: Context,
    dims: tuple[int, int],
    element: int,
    query: tuple[int, int],
    like: WarpLayout | WarpgroupLayout | None,
    alone: bool,
) -> WarpLayout | None:
    """For a tile of `query` rows and dims, unless its warps cannot share out these values.

    It takes every sum in the same order as a wide tile that it is to be `like`.
    """
    tuning, (rows, query_dim) = context.options.tuned(AttentionTuning), query
    if like:
        tokens, dim_warps = like.tokens, like.dim_warps if isinstance(like, WarpLayout) else 1
    else:
        tokens, dim_warps = tuning.pooled_tokens, tuning.pooled_warps * 16 // tuning.pooled_tokens
    warps = tokens // 16 * dim_warps
    if warps < _DECODE_WARPS or dims[1] * element % (32 * warps) or query_dim % 8:
        return None
    stage_bytes = _stage_bytes(dims, element, tokens, dim_warps)
    query_bytes = rows * (2 * query_dim + _BANK_PADDING)
    score_bytes, weight_bytes = 4 * dim_warps * (tokens + 4), 4 * (tokens + 8)  # static, for a row
    beside = query_bytes + _round_up(rows, 8) * (score_bytes + weight_bytes)
    shares_sm = alone or warps == _DECODE_WARPS  # with the kernel before, or with a second block
    is_small = shares_sm and 2 * stage_bytes + beside <= tuning.attention_ring_bytes
    ring_bytes = tuning.attention_ring_bytes if is_small else tuning.pooled_ring_bytes
    room = min(ring_bytes, context.device.shared_bytes - 1024) - beside
    if (stages := min(5, room // stage_bytes)) < 1:
        return None
    shared = stages * stage_bytes + query_bytes
    return WarpLayout(1, tokens // 16, dim_warps, 16, stages, shared, _round_up(rows, 8))


def prompt_layout(
    context: Context, dims: tuple[int, int], element: int, latent: bool
) -> WarpLayout | WarpgroupLayout:
    dim, widens = dims[0], element == 1  # widening FP8 takes registers and a stage's room
    if context.device.wgmma and dims[1] == dim and not latent:
        if context.options.invariant and dim in (64, 128):  # what a pooled tile can match
            tokens = context.options.tuned(AttentionTuning).invariant_tokens
            return WarpgroupLayout(dim, 2, tokens, stages=4, holds_queries=not widens)
        if dim == 64:
            return WarpgroupLayout(dim, 2, tokens=128, stages=4, holds_queries=True)
        if dim in (80, 96, 128):
            return WarpgroupLayout(dim, 2, 128, 2 if widens else 3, holds_queries=not widens)
        if dim == 256:
            return WarpgroupLayout(dim, 2, tokens=64, stages=2, holds_queries=False)
        if dim == 512 and not widens:
            return WarpgroupLayout(dim, 2, tokens=32, stages=2, holds_queries=False, slices=2)
    return warp_layout(context, dims, element, prompts=True, latent=latent)
