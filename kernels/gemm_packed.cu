// The GEMM of gemm_tile.cuh for packed matrices of formats.cuh, on WGMMA or else on mma.sync.
// Each warp streams the warp tiles of 16 of the tile's ROWS, and dequantizes them in registers into the
// left operand. All threads fill a swizzled ring of x, whose stages hold STEPS steps of DEPTH
// columns and are fetched AHEAD stages early. Sorted row i of x is row sources[i], if given.
#include "gemm_tile.cuh"
#include "hopper.cuh"
#include "warp_tile.cuh"

constexpr int SPAN_STEPS = SPAN / DEPTH, ALL_STEPS = ceil_div(K, DEPTH);
// If it LAGS, a stage may still be multiplying when the next one's weights are dequantized.
constexpr int OPERANDS = LAGS || STEPS > 1 ? 2 : 1;
constexpr int STAGES = AHEAD + 1 + LAGS, WARP_TILES = 1 + ceil_div(AHEAD * STEPS, SPAN_STEPS);
constexpr int RUNS = 1 + ceil_div(WARP_TILES - 1, SCALE_SPANS), WARP_BYTES = WARP_TILES * WARP_TILE_BYTES + RUNS * RUN_BYTES;
constexpr int STEP_BYTES = TOKENS * DEPTH * 2, STAGE_BYTES = STEPS * STEP_BYTES, RING_BYTES = STAGES * STAGE_BYTES;
constexpr int ROW_CHUNKS = STEPS * DEPTH / 8, COPIED_ROWS = THREADS / ROW_CHUNKS, COPIES = ceil_div(TOKENS, COPIED_ROWS);
static_assert(DEPTH == FRAGMENT_COLUMNS && SPAN_STEPS % STEPS == 0, "a step is a fragment; a span is whole stages");
static_assert(THREADS == 2 * ROWS && ROWS % 64 == 0, "whole warpgroups, with a warp_tile for each warp");
static_assert(SHARED_BYTES >= RING_BYTES + ROWS / 16 * WARP_BYTES + 1024, "the rings, aligned");
static_assert(SHARED_BYTES >= TOKENS * SUM_STRIDE * 4 + 1024, "the sums reuse the rings");

// Where 16-byte chunk number `chunk` of a token's row lies within a step.
__device__ inline int swizzled(int token, int chunk) { return token * DEPTH * 2 + (chunk ^ token % 8) * 16; }

// A byte offset that goes round a ring of COUNT places.
template <int COUNT, int BYTES> struct RingOffset {
  u32 at = 0;
  __device__ void advance() { at = at == (COUNT - 1) * BYTES ? 0 : at + BYTES; }
};

__device__ inline void multiply(float (&sums)[TOKENS / 2], u32 (&weights)[4][4], const u8* ring, u32 offset) {
  const u8* inputs = ring + offset;
  if constexpr (WGMMA) {
    const u64 operand = swizzled_operand(ring) + offset / 16;
    for (auto& fragment : weights) pin(fragment);
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < 4; i++) wgmma(sums, weights[i], operand + 2 * i);
    wgmma_commit();
    wgmma_wait<1>();
  } else {
    const int lane = threadIdx.x % 32;
    auto& fragments = reinterpret_cast<float (&)[TOKENS / 8][4]>(sums);
#pragma unroll
    for (int i = 0; i < 4; i++) {
#pragma unroll
      for (int j = 0; j < TOKENS / 16; j++) {
        u32 b[4];
        load_matrices(b, inputs + swizzled(16 * j + lane / 16 * 8 + lane % 8, 2 * i + lane / 8 % 2));
        mma(fragments[2 * j], weights[i], b[0], b[1]);
        mma(fragments[2 * j + 1], weights[i], b[2], b[3]);
      }
    }
  }
}

extern "C" __global__ __launch_bounds__(THREADS, MIN_BLOCKS) CLUSTER_DIMS void gemm_packed(
    const bf16* x, const int* sources, const u8* w0, const u8* w1, const u8* w2,
    const u8* scales0, const u8* scales1, const u8* scales2,
    const u8* mins0, const u8* mins1, const u8* mins2,
    const bf16* bias0, const bf16* bias1, const bf16* bias2, void* out0, void* out1, void* out2,
    const bf16* residual, float scale, float limit, float beta, float4* partials, u32* counters,
    const int* group_rows, const int* group_offsets, const int* targets, int most_rows,
    const int* count, int tokens, int n0, int n1, int n2, int wide_output) {
  let_next_kernel_start();
  extern __shared__ __align__(16) u8 dynamic[];
  u8* ring = dynamic + (-shared_address(dynamic) & 1023);  // the swizzle repeats every 1,024 bytes
  const Tile tile(n0, n1, n2, SPANS, live_count(count, tokens), {group_rows, group_offsets, targets, most_rows});
  if (GROUPS && tile.tokens == 0) return;
  const int warp = uniform_warp<THREADS>();
  const int first_span = tile.first_step, first_step = first_span * SPAN_STEPS;
  const int steps = min(tile.steps * SPAN_STEPS, ALL_STEPS - first_step);

  const bool lower = warp >= ROWS / 32;
  const int which = GATED ? lower : tile.matrix;
  const Matrix matrix = {pick(which, w0, w1, w2), pick(which, scales0, scales1, scales2),
                         pick(which, mins0, mins1, mins2)};
  const int first_row = (lower ? tile.lower_row() : tile.first_row) + warp % (ROWS / 32) * 16;
  TileCopier<1, 8, WHOLE_TILES> copier(matrix, matrix);
  if constexpr (TOKENS <= 64) copier.hold();
  const TileRows rows = {u32(tile.group * tile.n + first_row), tile.n - first_row};
  u8* own = ring + RING_BYTES + warp * WARP_BYTES;
  const auto run = [&](u32 span) { return own + WARP_TILES * WARP_TILE_BYTES + (first_span + span) / SCALE_SPANS % RUNS * RUN_BYTES; };
  const u64 policy = tile.weight_policy();
  RingOffset<WARP_TILES, WARP_TILE_BYTES> fetched_weights, used_weights;
  const auto fetch_weights = [&](u32 span) {
    if (span >= tile.steps) return;
    copier.fetch_codes(own + fetched_weights.at, rows, first_span + span, policy);
    fetched_weights.advance();
    if (span == 0 || (first_span + span) % SCALE_SPANS == 0) copier.fetch_scales(run(span), rows, (first_span + span) / SCALE_SPANS);
  };
#pragma unroll
  for (int span = 0; span * SPAN_STEPS < AHEAD * STEPS; span++) fetch_weights(span);
  wait_for_inputs();

  // Rows past the tile's tokens are not copied: whatever lies there reaches only unused sums.
  const int own_token = threadIdx.x / ROW_CHUNKS, chunk = threadIdx.x % ROW_CHUNKS;
  const int own_tokens = tile.tokens - own_token;
  u32 source[GROUPS ? COPIES : 1];  // in chunks
#pragma unroll
  for (int i = 0; i < (GROUPS ? COPIES : 1); i++) {
    const int row = tile.first_token + min(own_token + i * COPIED_ROWS, tile.tokens - 1);
    source[i] = u32(GROUPS ? sources[row] : row) * (K / 8) + chunk;
  }
  u32 place[1] = {u32(chunk / 8 * STEP_BYTES + swizzled(own_token, chunk % 8))};
  if constexpr (MIN_BLOCKS == 1 || TOKENS <= 64) {  // or they are worked out again at every step
    pin(source);
    pin(place);
  }
  RingOffset<STAGES, STAGE_BYTES> fetched_inputs, used_inputs;
  const auto fetch_inputs = [&](u32 step) {
    const u32 column = (first_step + step) * DEPTH;
    const bool present = K % (STEPS * DEPTH) == 0 || column + 8 * chunk < K;
    const uint4* from = reinterpret_cast<const uint4*>(x + column);
    if (step < steps) {
#pragma unroll
      for (int i = 0; i < COPIES; i++) {
        // Rows eight apart are swizzled alike, and those four apart differ in one bit.
        const u32 to = (place[0] ^ (i * COPIED_ROWS % 8 * 16)) + i * COPIED_ROWS * DEPTH * 2;
        const uint4* row = GROUPS ? from + source[i] : from + source[0] + i * COPIED_ROWS * (K / 8);
        if (i * COPIED_ROWS < own_tokens)
          copy_chunk<true>(ring + fetched_inputs.at + to, reinterpret_cast<const u8*>(row), present ? 16 : 0);
      }
    }
    fetched_inputs.advance();
    commit_copies();
  };
#pragma unroll 1
  for (int stage = 0; stage < AHEAD; stage++) fetch_inputs(stage * STEPS);

  float sums[TOKENS / 2] = {};
  u32 weights[OPERANDS][4][4];
  pin(sums);
#pragma unroll 1
  for (u32 span = 0; span < tile.steps; span++) {
#pragma unroll
    for (int i = 0; i < SPAN_STEPS; i++) {
      const u32 step = span * SPAN_STEPS + i;
      if (ALL_STEPS % SPAN_STEPS && i == ALL_STEPS % SPAN_STEPS && step >= steps) break;
      if (i % STEPS == 0) {
        wait_for_copies<AHEAD - 1>();
        if constexpr (WGMMA) publish_barriers();
        if constexpr (WGMMA && !LAGS) wgmma_wait<0>();
        __syncthreads();  // this stage is whole, and nobody reads the one that is fetched next
      }
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const Fragment fragment = load_fragment(own + used_weights.at, run(span), first_span + span, copier.skew(rows, half), half, i);
#pragma unroll
        for (int octet = 0; octet < 8; octet++) weights[i % OPERANDS][octet / 2][octet % 2 * 2 + half] = fragment.near_pair(octet);
      }
      multiply(sums, weights[i % OPERANDS], ring, used_inputs.at + i % STEPS * STEP_BYTES);
      if (i % STEPS == 0) {
        if ((i + AHEAD * STEPS) % SPAN_STEPS == 0) fetch_weights(span + (i + AHEAD * STEPS) / SPAN_STEPS);
        fetch_inputs(step + AHEAD * STEPS);
      }
      if (i % STEPS == STEPS - 1) used_inputs.advance();
    }
    used_weights.advance();
  }
  if constexpr (WGMMA) wgmma_wait<0>();
  pin(sums);
#pragma unroll
  for (float& sum : sums) sum *= power_of_two(LIFT);

  __syncthreads();  // every warp is done with the rings
  float* spilled = reinterpret_cast<float*>(ring);
#pragma unroll
  for (int i = 0; i < TOKENS / 8; i++) spill_fragment(spilled, 16 * warp, 8 * i, sums + 4 * i);
  const Epilogue epilogue{pick(tile.matrix, bias0, bias1, bias2), bias1, residual, pick(tile.matrix, out0, out1, out2),
                      targets, scale, limit, beta, wide_output != 0};
  finish_tile(spilled, tile, epilogue, partials, counters);
}
