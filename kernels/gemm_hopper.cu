// The GEMM of gemm_tile.cuh on wgmma and TMA, for k a multiple of 8.
// Each warpgroup multiplies 64 of the tile's ROWS; one thread of a further warp keeps a ring of
// STAGES filled. The weights of the first STAGES are on their way before the inputs are ready.
// The weight maps have boxes of ROWS / 2 x DEPTH, and the map of x has one of TOKENS x DEPTH.
#include "gemm_tile.cuh"
#include "hopper.cuh"

constexpr int MATH_WARPS = ROWS / 16;
constexpr int WEIGHT_BYTES = ROWS * DEPTH * 2, STAGE_BYTES = WEIGHT_BYTES + TOKENS * DEPTH * 2;
static_assert(THREADS == 32 * MATH_WARPS + 32, "one warp copies, the others multiply");
static_assert(SHARED_BYTES >= STAGES * STAGE_BYTES + 1024, "the ring, and room to align it");
static_assert(STAGES * STAGE_BYTES >= TOKENS * SUM_STRIDE * 4, "the sums reuse the ring");

extern "C" __global__ __launch_bounds__(THREADS) void gemm_hopper(
    const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap w0,
    const __grid_constant__ TensorMap w1, const __grid_constant__ TensorMap w2,
    const bf16* bias0, const bf16* bias1, const bf16* bias2, void* out0, void* out1, void* out2,
    const bf16* residual, float4* partials, u32* counters,
    const int* count, int tokens, int k, int n0, int n1, int n2, int wide_output) {
  let_next_kernel_start();
  extern __shared__ __align__(16) u8 dynamic[];
  u8* ring = dynamic + (-shared_address(dynamic) & 1023);  // the swizzle repeats every 1,024 bytes
  __shared__ Barrier filled[STAGES], drained[STAGES];
  const Tile tile(n0, n1, n2, k);
  const int warp = threadIdx.x / 32;
  tokens = live_count(count, tokens);
  if (threadIdx.x < STAGES) {
    filled[threadIdx.x].init(1);
    drained[threadIdx.x].init(MATH_WARPS);
    publish_barriers();
  }
  __syncthreads();

  float sums[TOKENS / 2] = {};
  if (warp == MATH_WARPS) {
    if (threadIdx.x % 32 == 0) {
      const TensorMap* upper = pick(tile.matrix, &w0, &w1, &w2);
      const u64 policy = gridDim.x == 1 ? l2_policy<true>() : l2_policy<false>();
      const auto load_weights = [&](int step) {
        u8* stage = ring + step % STAGES * STAGE_BYTES;
        Barrier* done = filled + step % STAGES;
        const int column = (tile.first_step + step) * DEPTH;
        done->arrive_expecting(STAGE_BYTES);
        load_box(stage, upper, tile.first_row, column, done, policy);
        load_box(stage + WEIGHT_BYTES / 2, GATED ? &w1 : upper, tile.lower_row(), column, done, policy);
      };
      prefetch_map(&x);
      for (int step = 0; step < min(STAGES, tile.steps); step++) load_weights(step);
      wait_for_inputs();
      for (int step = 0; step < tile.steps; step++) {
        if (step >= STAGES) {
          drained[step % STAGES].wait(step / STAGES - 1);
          load_weights(step);
        }
        load_box(ring + step % STAGES * STAGE_BYTES + WEIGHT_BYTES, &x, tile.first_token,
                 (tile.first_step + step) * DEPTH, filled + step % STAGES, l2_policy<false>());
      }
    }
    __syncwarp();
  } else {
    pin(sums);
    for (int step = 0; step < tile.steps; step++) {
      const u8* stage = ring + step % STAGES * STAGE_BYTES;
      const u64 weights = swizzled_operand(stage + warp / 4 * 64 * DEPTH * 2);
      const u64 inputs = swizzled_operand(stage + WEIGHT_BYTES);
      filled[step % STAGES].wait(step / STAGES);
      wgmma_begin();
#pragma unroll
      for (int i = 0; i < DEPTH / 16; i++) wgmma(sums, weights + 2 * i, inputs + 2 * i);
      wgmma_commit();
      // Wide tiles keep the tensor cores busy by leaving one step in flight. Narrow ones are
      // bound by memory, and do better to hand the stage back at once.
      constexpr int LAG = TOKENS >= 128;
      wgmma_wait<LAG>();
      if (step >= LAG && threadIdx.x % 32 == 0) drained[(step - LAG) % STAGES].arrive();
    }
    wgmma_wait<0>();
    pin(sums);
  }
  wait_for_inputs();

  __syncthreads();  // every warp is done with the ring
  float* spilled = reinterpret_cast<float*>(ring);
  if (warp < MATH_WARPS) {
#pragma unroll
    for (int i = 0; i < TOKENS / 8; i++) spill_fragment(spilled, 16 * warp, 8 * i, sums + 4 * i);
  }
  const Ending ending{pick(tile.matrix, bias0, bias1, bias2), bias1, residual,
                      pick(tile.matrix, out0, out1, out2), wide_output != 0};
  finish_tile(spilled, tile, tokens, ending, partials, counters);
}
