// The GEMM of gemm_tile.cuh on mma.sync, for any GPU from sm_80 up and any k.
// Each of four warps multiplies a quarter of the tile's ROWS by all its TOKENS, from a ring of
// STAGES that all threads fill. ALIGNED says that k is a multiple of 8.
#include "gemm_tile.cuh"
#include "mma.cuh"

constexpr int ROW_BYTES = DEPTH * 2 + 16;  // the padding spreads ldmatrix over all banks
constexpr int STAGE_BYTES = (ROWS + TOKENS) * ROW_BYTES;
constexpr int FRAGMENTS = ROWS / 64;
static_assert(THREADS == 128 && ROWS % 64 == 0 && TOKENS % 16 == 0, "whole fragments for four warps");
static_assert(SHARED_BYTES >= STAGES * STAGE_BYTES, "the ring");
static_assert(SHARED_BYTES >= TOKENS * SUM_STRIDE * 4, "the sums reuse the ring");

// Copies COUNT rows of a [rows, k] matrix from (first_row, column), with zeros outside it.
template <int COUNT>
__device__ inline void copy_rows(u8* to, const bf16* matrix, int rows, int k, int first_row, int column) {
  const int chunk = threadIdx.x % 8, at = column + 8 * chunk;
#pragma unroll
  for (int i = 0; i < COUNT; i += THREADS / 8) {
    const int row = i + threadIdx.x / 8;
    const int bytes = first_row + row < rows ? max(0, min(16, 2 * (k - at))) : 0;
    const bf16* from = matrix + (bytes ? size_t(first_row + row) * k + at : 0);
    copy_chunk<ALIGNED>(to + row * ROW_BYTES + 16 * chunk, reinterpret_cast<const u8*>(from), bytes);
  }
}

extern "C" __global__ __launch_bounds__(THREADS, 1) CLUSTER_DIMS void gemm_portable(
    const bf16* x, const bf16* w0, const bf16* w1, const bf16* w2, int k,
    const bf16* bias0, const bf16* bias1, const bf16* bias2, void* out0, void* out1, void* out2,
    const bf16* residual, float scale, float limit, float beta, float4* partials, u32* counters,
    const int* group_rows, const int* group_offsets, const int* targets, int most_rows,
    const int* count, int tokens, int n0, int n1, int n2, int wide_output) {
  let_next_kernel_start();
  wait_for_inputs();
  extern __shared__ __align__(16) u8 ring[];
  const Tile tile(n0, n1, n2, ceil_div(k, DEPTH), live_count(count, tokens),
                  {group_rows, group_offsets, targets, most_rows});
  if (GROUPS && tile.tokens == 0) return;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const size_t above = size_t(tile.group) * tile.n * k;
  const bf16* upper = pick(tile.matrix, w0, w1, w2) + above;
  const auto fill = [&](int step) {
    if (step < tile.steps) {
      u8* stage = ring + step % STAGES * STAGE_BYTES;
      const int column = (tile.first_step + step) * DEPTH;
      copy_rows<ROWS / 2>(stage, upper, tile.n, k, tile.first_row, column);
      copy_rows<ROWS / 2>(stage + ROWS / 2 * ROW_BYTES, GATED ? w1 + above : upper, tile.n, k,
                          tile.lower_row(), column);
      copy_rows<TOKENS>(stage + ROWS * ROW_BYTES, x, tile.first_token + tile.tokens, k, tile.first_token, column);
    }
    commit_copies();
  };

  float sums[FRAGMENTS][TOKENS / 8][4] = {};
  for (int step = 0; step < STAGES - 1; step++) fill(step);
  for (int step = 0; step < tile.steps; step++) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();  // this step's stage is whole, and nobody reads the one before
    fill(step + STAGES - 1);
    const u8* stage = ring + step % STAGES * STAGE_BYTES;
    const u8* weights = stage + (warp * ROWS / 4 + lane % 16) * ROW_BYTES + lane / 16 * 16;
    const u8* inputs = stage + (ROWS + lane / 16 * 8 + lane % 8) * ROW_BYTES + lane / 8 % 2 * 16;
#pragma unroll
    for (int column = 0; column < DEPTH; column += 16) {
      u32 a[FRAGMENTS][4], b[4];
#pragma unroll
      for (int f = 0; f < FRAGMENTS; f++) load_matrices(a[f], weights + 16 * f * ROW_BYTES + 2 * column);
#pragma unroll
      for (int i = 0; i < TOKENS / 16; i++) {
        load_matrices(b, inputs + 16 * i * ROW_BYTES + 2 * column);
#pragma unroll
        for (int f = 0; f < FRAGMENTS; f++) {
          mma(sums[f][2 * i], a[f], b[0], b[1]);
          mma(sums[f][2 * i + 1], a[f], b[2], b[3]);
        }
      }
    }
  }

  __syncthreads();  // every warp is done with the ring
  float* spilled = reinterpret_cast<float*>(ring);
#pragma unroll
  for (int f = 0; f < FRAGMENTS; f++) {
#pragma unroll
    for (int i = 0; i < TOKENS / 8; i++) spill_fragment(spilled, warp * ROWS / 4 + 16 * f, 8 * i, sums[f][i]);
  }
  const Epilogue epilogue{pick(tile.matrix, bias0, bias1, bias2), bias1, residual,
                      pick(tile.matrix, out0, out1, out2), targets, scale, limit, beta, wide_output != 0};
  finish_tile(spilled, tile, epilogue, partials, counters);
}
