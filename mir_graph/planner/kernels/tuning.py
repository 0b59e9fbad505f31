"""The measured constants behind kernel choice. `benchmarks/tune.py` times alternatives to them."""

# Kernels of a one-token step share one split of L1 and shared memory, so that they can overlap.
ONE_TOKEN_CARVEOUT = 50

GEMV_THREADS = 256  # in a block, where the row is long enough
GEMV_LOADS = 8  # of 16 bytes of weights, for each thread
GEMV_ROW_LOADS = 2  # the most of those in one row, before a block grows instead
GEMV_SPARE_REGISTERS = 24  # beyond those that hold weights and inputs

GEMM_RING_BYTES = 100 * 1024  # of a memory-bound tile; two blocks fit an SM
GEMM_BLOCKS_PER_SM = 2.0  # splits of K fill the GPU to this
GEMM_WIDE_FROM = 64  # tokens from which a tile has 128 weight rows

ATTENTION_RING_BYTES = 108 * 1024
ATTENTION_PARTITION_TILES = 2  # the smallest partition
ATTENTION_THRESHOLD_TOKENS = 512
ATTENTION_BLOCKS_PER_SM = 2.0
