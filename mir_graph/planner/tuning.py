"""The measured constants behind the choice of product kernels.

A plan's options may depart from them, and `benchmarks/tune.py` times such alternatives.
"""

from dataclasses import dataclass

# Many tokens through packed weights. For each width of tile: its weight rows, steps in a stage,
# stages fetched ahead, and blocks on an SM.
PACKED_TILINGS = {
    16: (128, 4, 2, 2),
    32: (128, 4, 1, 2),
    64: (128, 2, 2, 2),
    128: (128, 1, 2, 2),
    256: (128, 1, 3, 1),
}


@dataclass(frozen=True)
class ProductTuning:
    # One token through dense bf16 or FP8 weights.
    one_token_carveout: int = 50  # of L1, as shared memory; kernels overlap only under one split
    gemv_threads: int = 256  # in a block, where the row is long enough
    gemv_loads: int = 8  # of 16 bytes of weights, for each thread
    gemv_row_loads: int = 2  # the most of those in one row, before a block grows instead
    gemv_fp8_columns: int = 16384  # the most, for a thread to have one load of a row
    gemv_spare_registers: int = 24  # beyond those that hold weights and inputs
    gemv_round_columns: int = 7168  # the most in a round, of an FP8 row that takes several
    gemv_pace: float = 1.2  # the share of the bandwidth at which the first blocks ask for rows
    gemv_fp8_ahead_bytes: int = 6 << 20  # of later blocks' weights, which the first ask L2 for
    gemv_bf16_ahead_bytes: int = 0

    # One token through packed weights or experts.
    ring_block_warps: int = 16  # the most in a block
    ring_resident_warps: int = 32  # on an SM, which bounds their registers
    ring_block_bytes: int = 96 * 1024  # of weights, for a block whose ring has one stage
    ring_bytes: int = 160 * 1024  # of one kernel on an SM
    ring_pace: float = 1.5  # as `gemv_pace`, for dense matrices
    single_routes: float = 0.125  # for each expert, up to which a repeated one is read again
    ring_expert_bytes: int = 12 << 20  # the most that a token's routes take of one stack

    prefetch_bytes: int = 6 << 20  # of the next product's weights, which a streamed one asks L2 for
    batch_prefetch_bytes: int = 3 << 20  # instead, for several tokens

    guess_bytes: int = 36 << 20  # of experts, which L2 is asked for before the routes are known
    guess_pace: float = 1.2  # as `gemv_pace`
    guess_routes: float = 0.5  # for each expert, from which that is done

    # A few tokens, in the columns of `mma`.
    batch_from: int = 2
    batch_experts_from: int = 2
    batch_packed_tokens: int = 8  # the most, for a dense product of any size
    batch_bf16_tokens: int = 8
    batch_small_tokens: int = 64  # the most, for a small one
    batch_small_bytes: int = 13 << 20  # of its weights, times its passes over them
    batch_dense_columns: int = 16
    batch_few_tiles: int = 128  # up to which a dense product's runs of tokens are of 8 instead
    batch_expert_routes: float = 8  # the most for each expert, on average
    batch_narrow_routes: float = 1  # the same, up to which a pass takes 4
    batch_wide_routes: float = 4  # and above which it takes 16
    batch_fused_tokens: int = 8  # up to which every block works out the norm for itself
    batch_routed_tokens: int = 2  # and the routes
    batch_rotated_tokens: int = 8  # up to which a product ends with RoPE and the KV store
    batch_block_warps: int = 16
    batch_spare_registers: int = 56  # beyond those that hold x
    batch_dense_warps: int = 16  # on an SM
    batch_expert_warps: int = 16
    batch_ring_bytes: int = 84 * 1024  # on an SM, which leaves room for attention to start
    batch_deep_ring_bytes: int = 206 * 1024  # instead, for 3 to 8 tokens through long rows of bf16
    batch_deep_columns: int = 4096  # from which a row is that long
    batch_deep_pass_tiles: int = 4  # the fewest in a pass, before that ring gives up a stage
    batch_expert_ring_bytes: int = 140 * 1024
    batch_expert_block_bytes: int = 98 * 1024  # the most of that for one block
    batch_sums_bytes: int = 40 * 1024  # on an SM
    batch_alone_sums_bytes: int = 116 * 1024  # instead, where no other block hides their join
    batch_pace: float = 1.6  # as `ring_pace`
    batch_deep_pace: float = 1.2
    batch_least_tiles: int = 2  # for a block, before an SM gets a further one

    gemm_ring_bytes: int = 110 * 1024  # of a memory-bound tile; two blocks fit an SM
    gemm_alone_ring_bytes: int = 220 * 1024  # where there is one block for each SM
    gemm_pace: float = 0.8  # the share of the bandwidth that filling a ring before the wait takes
    gemm_lag_stages: int = 5  # from which a narrow tile's products overlap from step to step
    gemm_input_warp_blocks: int = 1  # narrow ones on an SM, up to which a second warp copies x
    gemm_wide_stages: int = 6
    gemm_blocks_per_sm: float = 2.0  # splits of K fill the GPU to this
    gemm_cluster_blocks_per_sm: float = 1.5  # or to this in clusters, which leave gaps
    gemm_tall_cost: float = 0.92  # of the same work in tiles of 192 weight rows, against 128
    gemm_pairs_from: int = 129  # tokens from which pairs of the widest tiles share x
    join_shared_from: int = 64  # tokens in a tile, from which its splits share out their sum
    join_patience: int = 12_000  # cycles that each waits for the others
    gemm_most_splits: int = 8
    gemm_wide_from: int = 64  # tokens from which a tile has 128 weight rows
    packed_scale_run_bytes: int = 32  # of one row's scales, copied at once
    group_slack_rows: int = 64  # the mean group up to which a tile has room for twice that

    # A product whose splits or routes the next node adds up.
    parts_most_tokens: int = 512  # for splits
    parts_small_bytes: int = 3 << 20  # in place of `batch_small_bytes`, as no join is waited for
    parts_large_bytes: int = 30 << 20  # of weights, above which splits fill `gemm_blocks_per_sm`
    parts_slice_bytes: int = 32 * 1024  # of a token's parts, for each block that shares them
    parts_threads: int = 512  # the most in a block

    # Many tokens through bf16 weights, with one block on each SM.
    persistent_from: int = 65
    persistent_least_columns: int = 1024  # of a dense product; shorter tiles gain nothing
    persistent_usual_tokens: int = 1536  # the most that count towards its tiles
    persistent_fill: float = 0.7  # the share of SMs that those must take
    persistent_tile_cost: int = 48  # of fetching a tile's x, in weight rows
