// The GEMM of gemm_tile.cuh on wgmma and TMA, for k a multiple of 8.
// Each warpgroup multiplies 64 of the tile's ROWS, and one thread keeps a ring of STAGES filled. It
// has a warp of its own. Where the tile's sums leave no registers for that, it has a warpgroup that
// lends its registers to the others, or it multiplies too. A warp starts its copies one after another, and
// they can outlast a narrow tile's step. So x may have a second warp.
// Until the inputs are ready the ring takes only weights, a stage every `pace` cycles: a burst would hold up
// the last loads of the kernels before.
// If STAGGERED, each STAGGER_ROWS rows start at another step, which spreads loads over the memory's channels.
// A step's products are still in flight when the next step starts, if the ring LAGS.
// The weight maps have boxes of OUTPUTS x DEPTH, and the map of x has one of TOKENS / CLUSTER x DEPTH.
// If PAIRED in a cluster, neighbouring row tiles each fetch half of x for both, which spares L2.
// With FP8_OPERANDS both hold E4M3 codes, and k and DEPTH count pairs of them. A row of a matrix has a
// float32 scale for each step, which is the same in each SCALE_ROWS rows, and a token has one.
#include "gemm_tile.cuh"
#include "hopper.cuh"

constexpr int CLUSTER = 1 + PAIRED;
constexpr int MATH_WARPS = ROWS / 16;
constexpr int WEIGHT_BYTES = ROWS * DEPTH * 2, STAGE_BYTES = WEIGHT_BYTES + TOKENS * DEPTH * 2;
constexpr bool WIDEST = TOKENS == 256;
constexpr bool COPY_WARP = THREADS > 32 * MATH_WARPS;
constexpr bool INPUT_WARP = THREADS == 32 * MATH_WARPS + 64, LENDS = THREADS == 32 * MATH_WARPS + 128;
static_assert(LENDS || THREADS == 32 * (MATH_WARPS + COPY_WARP + INPUT_WARP), "the rest multiply");
static_assert(SHARED_BYTES >= STAGES * STAGE_BYTES + 1024, "the ring, and room to align it");
static_assert(STAGES * STAGE_BYTES >= TOKENS * SUM_STRIDE * 4, "the sums reuse the ring");

// The splits of narrow tiles count on two blocks for each SM, and tall ones could take too many registers for that.
constexpr int MIN_BLOCKS = CLUSTER_SPLITS && TOKENS < 128 && ROWS > 64 ? 2 : LENDS;
constexpr int STAGGER_ROWS = 768;  // whole tiles, and whole pairs of them
constexpr int EVEN_REGISTERS = 168, COPY_REGISTERS = 40, MATH_REGISTERS = 232;
static_assert(!LENDS || THREADS == 384, "those counts are for three warpgroups");

// As __syncthreads, for warps that are in different branches.
__device__ inline void meet(int barrier) {
  asm volatile("barrier.sync %0, %1;" :: "r"(barrier), "n"(THREADS) : "memory");
}

template <int FROM, int TO> __device__ inline void change_registers() {
  if constexpr (LENDS && TO < FROM) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(TO));
  if constexpr (LENDS && TO > FROM) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(TO));
}

// A step, and its place in the ring. A narrow tile's step takes only as long as its chain of instructions,
// so this counts where it might divide.
struct Turn {
  int step = 0;
  u32 stage = 0, phase = 0;

  __device__ void advance() {
    step++;
    phase ^= stage == STAGES - 1;
    stage = stage == STAGES - 1 ? 0 : stage + 1;
  }
};

struct Barriers {
  Barrier filled[STAGES], drained[STAGES];
};

// An operand's place in each stage. The shuffle keeps it from being worked out again at every step.
struct StageOperand {
  u32 low, high;

  __device__ StageOperand(const u8* first) : low(__shfl_sync(ALL_LANES, u32(swizzled_operand(first)), 0)), high(swizzled_operand(first) >> 32) {}
  __device__ u64 operator()(Turn turn) const { return (u64(high) << 32) | (low + turn.stage * (STAGE_BYTES / 16)); }
};

// Tensor cores keep only about 14 bits of an FP8 sum, so each step's starts at zero, and is scaled as it
// is added to the rest. A wide tile does that in two parts, to fit its registers.
struct ScaledSums {
  static constexpr int PARTS = TOKENS > 128 ? 2 : 1, COUNT = TOKENS / PARTS / 2;
  float own[COUNT] = {};

  __device__ void start(int part, u64 weights, u64 inputs) {
    inputs += part * (TOKENS / PARTS) * DEPTH * 2 / 16;
    pin(own);
    wgmma_begin();
    wgmma_fp8<false>(own, weights, inputs);
#pragma unroll
    for (int i = 1; i < DEPTH / 16; i++) wgmma_fp8<true>(own, weights + 2 * i, inputs + 2 * i);
    wgmma_commit();
  }

  __device__ void finish() {
    wgmma_wait<0>();
    pin(own);
  }

  __device__ void add_to(float (&sums)[TOKENS / 2], int part, float2 scales) const {
#pragma unroll
    for (int i = 0; i < COUNT; i++) sums[part * COUNT + i] += own[i] * (i % 4 < 2 ? scales.x : scales.y);
  }
};

// For the tile's first COUNT tokens: a wide one that is far from full takes a narrower instruction.
template <int COUNT, class PassOn>
__device__ inline void multiply_bf16(float (&all_sums)[TOKENS / 2], StageOperand weights_of, StageOperand inputs_of,
                                     Barrier* filled, int steps, PassOn pass_on) {
  auto& sums = reinterpret_cast<float (&)[(COUNT < TOKENS ? COUNT : TOKENS) / 2]>(all_sums);
  pin(sums);
#pragma unroll 1
  for (Turn turn, before{-1}; turn.step < steps; before = turn, turn.advance()) {
    const u64 weights = weights_of(turn), inputs = inputs_of(turn);
    filled[turn.stage].wait(turn.phase);
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < DEPTH / 16; i++) wgmma(sums, weights + 2 * i, inputs + 2 * i);
    wgmma_commit();
    wgmma_wait<LAGS>();
    pass_on(LAGS ? before : turn);
  }
  wgmma_wait<0>();
  pin(sums);
}

extern "C" __global__ __launch_bounds__(THREADS, MIN_BLOCKS) CLUSTER_DIMS void gemm_hopper(
    const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap w0,
    const __grid_constant__ TensorMap w1, const __grid_constant__ TensorMap w2,
    const float* scales0, const float* scales1, const float* scales2, const float* token_scales, int pace, int k,
    const bf16* bias0, const bf16* bias1, const bf16* bias2, void* out0, void* out1, void* out2,
    const bf16* residual, float scale, float limit, float beta, float4* partials, u32* counters,
    const int* group_rows, const int* group_offsets, const int* targets, int most_rows,
    const int* count, int tokens, int n0, int n1, int n2, int wide_output) {
  let_next_kernel_start();
  extern __shared__ __align__(16) u8 dynamic[];
  u8* ring = dynamic + (-shared_address(dynamic) & 1023);  // the swizzle repeats every 1,024 bytes
  __shared__ Barriers barriers;
  // As in StageOperand, for their address.
  auto& [filled, drained] = *static_cast<Barriers*>(__cvta_shared_to_generic(__shfl_sync(ALL_LANES, shared_address(&barriers), 0)));
  __shared__ u32 has_inputs;
  const Tile tile(n0, n1, n2, ceil_div(k, DEPTH), live_count(count, tokens),
                  {group_rows, group_offsets, targets, most_rows});
  if (GROUPS && tile.tokens == 0) return;
  const int warp = uniform_warp<THREADS>();
  if (threadIdx.x == 0) has_inputs = 0;
  if (threadIdx.x < STAGES) {
    filled[threadIdx.x].init(1);
    drained[threadIdx.x].init(CLUSTER * MATH_WARPS);
    publish_barriers();
  }
  if constexpr (CLUSTER > 1) sync_cluster(); else __syncthreads();

  const TensorMap* upper = pick(tile.matrix, &w0, &w1, &w2);
  const int above = tile.group * tile.n;
  const int turned = STAGGERED ? u32(tile.first_row / STAGGER_ROWS * 11 + tile.matrix * 19) % max(1, tile.steps) : 0;
  const auto step_of_k = [&](int step) {
    return tile.first_step + step + turned - (STAGGERED && step + turned >= tile.steps ? tile.steps : 0);
  };
  const auto load_weights = [&](Turn turn) {
    u8* stage = ring + turn.stage * STAGE_BYTES;
    Barrier* done = filled + turn.stage;
    const int column = step_of_k(turn.step) * DEPTH;
    const u64 policy = tile.weight_policy();
    done->arrive_expecting(STAGE_BYTES);
    load_box(stage, upper, above + tile.first_row, column, done, policy);
    if constexpr (GATED) load_box(stage + WEIGHT_BYTES / 2, &w1, above + tile.first_row, column, done, policy);
  };
  const auto load_inputs = [&](Turn turn) {
    const int first = (GROUPS ? blockIdx.x : blockIdx.y) % CLUSTER * (TOKENS / CLUSTER), column = step_of_k(turn.step) * DEPTH;
    u8* to = ring + turn.stage * STAGE_BYTES + WEIGHT_BYTES + first * DEPTH * 2;
    if constexpr (CLUSTER > 1) load_box_twice(to, &x, tile.first_token + first, column, filled + turn.stage);
    else load_box(to, &x, tile.first_token, column, filled + turn.stage, l2_policy<false>());
  };
  const auto refill = [&](Turn turn) {
    drained[turn.stage].wait(turn.phase ^ 1);
    load_weights(turn);
    if constexpr (!INPUT_WARP) load_inputs(turn);
  };
  // Its bytes may come before the barrier is told to expect them, which cannot end the phase.
  const auto copy_inputs = [&] {
    prefetch_map(&x);
    wait_for_inputs();
#pragma unroll 1
    for (Turn turn; turn.step < tile.steps; turn.advance()) {
      if (turn.step >= STAGES) drained[turn.stage].wait(turn.phase ^ 1);
      load_inputs(turn);
    }
  };
  const bool copies = threadIdx.x == THREADS - 32;
  const auto start_copies = [&] {
    if constexpr (!INPUT_WARP) prefetch_map(&x);
    // Most wide tiles start after the inputs are ready, and want their first stage whole.
    const int first = min(STAGES, tile.steps), most = WIDEST ? min(1, first) : first;
    const auto is_ready = [&] { return !WIDEST && atomicOr(&has_inputs, 0); };
    int early = 0;
    for (u32 due = clock(); early < most; early++, due += pace) {
      while (!is_ready() && int(u32(clock()) - due) < 0) __nanosleep(20);
      if (is_ready()) break;
      load_weights({early, u32(early)});
    }
    wait_for_inputs();
    for (int step = 0; step < first; step++) {
      if (step >= early) load_weights({step, u32(step)});
      if constexpr (!INPUT_WARP) load_inputs({step, u32(step)});
    }
  };

  const StageOperand weights_of(ring + warp / 4 * 64 * DEPTH * 2), inputs_of(ring + WEIGHT_BYTES);
  const auto hand_back = [&](Turn turn) {
    if (turn.step < 0 || threadIdx.x % 32 >= CLUSTER) return;
    if constexpr (CLUSTER == 1) drained[turn.stage].arrive();
    // Only for a stage that is filled again: by the last ones, the other block may have ended.
    else if (turn.step + STAGES < tile.steps) drained[turn.stage].arrive_in(threadIdx.x % 32);
  };
  const auto refill_after = [&](Turn turn) {
    if constexpr (COPY_WARP) return;
    if (copies && turn.step >= 0 && turn.step + STAGES < tile.steps) refill({turn.step + STAGES, turn.stage, turn.phase ^ 1});
    __syncwarp();
  };

  const auto announce_inputs = [&] {
    wait_for_inputs();
    if (!WIDEST && threadIdx.x == 0) atomicOr(&has_inputs, 1);
  };
  __shared__ __align__(8) float scales_of_tokens[TOKENS];
  const auto multiply_fp8 = [&](float (&sums)[TOKENS / 2]) {
    const bool lower = warp >= MATH_WARPS / 2;
    const int row = (lower ? tile.lower_row() : tile.first_row) + warp % (MATH_WARPS / 2) * 16 + threadIdx.x % 32 / 4;
    const float* scales = pick(GATED ? lower : tile.matrix, scales0, scales1, scales2) + size_t(above) * (k / DEPTH);
    const float* upper_scales = scales + (min(row, tile.n - 1) & -SCALE_ROWS) * (k / DEPTH);
    const float* lower_scales = scales + (min(row + 8, tile.n - 1) & -SCALE_ROWS) * (k / DEPTH);
    float2 next = tile.steps > 0 ? float2{upper_scales[step_of_k(0)], lower_scales[step_of_k(0)]} : float2{};
    announce_inputs();
    for (int token = threadIdx.x; token < TOKENS; token += 32 * MATH_WARPS)
      scales_of_tokens[token] = token_scales[tile.first_token + min(tile.tokens - 1, token)];
    ScaledSums scaled;
#pragma unroll 1
    for (Turn turn, before{-1}; turn.step < tile.steps; before = turn, turn.advance()) {
      const float2 own_scales = next;
      const int step = turn.step;
      filled[turn.stage].wait(turn.phase);
#pragma unroll
      for (int part = 0; part < ScaledSums::PARTS; part++) {
        const bool is_last = part == ScaledSums::PARTS - 1;
        scaled.start(part, weights_of(turn), inputs_of(turn));
        if (part == 0 && step + 1 < tile.steps) next = {upper_scales[step_of_k(step + 1)], lower_scales[step_of_k(step + 1)]};
        if (is_last) refill_after(before);  // which the other warpgroup has done with by now
        scaled.finish();
        if (is_last) hand_back(turn);
        scaled.add_to(sums, part, own_scales);
      }
    }
  };
  const auto pass_on = [&](Turn turn) {
    hand_back(turn);
    refill_after(turn);
  };
  const auto multiply = [&](float (&sums)[TOKENS / 2]) {
    if constexpr (FP8_OPERANDS) return multiply_fp8(sums);
    announce_inputs();
    if (WIDEST && tile.tokens <= 64) multiply_bf16<64>(sums, weights_of, inputs_of, filled, tile.steps, pass_on);
    else if (WIDEST && tile.tokens <= 128) multiply_bf16<128>(sums, weights_of, inputs_of, filled, tile.steps, pass_on);
    else multiply_bf16<TOKENS>(sums, weights_of, inputs_of, filled, tile.steps, pass_on);
  };

  float* spilled = reinterpret_cast<float*>(ring);
  if (warp >= MATH_WARPS) {
    change_registers<EVEN_REGISTERS, COPY_REGISTERS>();
    if (copies) {
      start_copies();
#pragma unroll 1
      for (Turn turn{STAGES, 0, 1}; turn.step < tile.steps; turn.advance()) refill(turn);
    }
    if (INPUT_WARP && threadIdx.x == 32 * MATH_WARPS) copy_inputs();
    __syncwarp();
    meet(1);  // racecheck misjudges a warp that has skipped a barrier
    if constexpr (LENDS) meet(2);  // or it might take its registers back before they were borrowed
    change_registers<COPY_REGISTERS, EVEN_REGISTERS>();
  } else {
    change_registers<EVEN_REGISTERS, MATH_REGISTERS>();
    if (!COPY_WARP && copies) start_copies();
    __syncwarp();
    float sums[TOKENS / 2] = {};
    multiply(sums);
    meet(1);  // every warp is done with the ring
#pragma unroll
    for (int i = 0; i < TOKENS / 2 && FP8_OPERANDS; i++) sums[i] *= scales_of_tokens[i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2];
#pragma unroll
    for (int i = 0; i < TOKENS / 8; i++) spill_fragment(spilled, 16 * warp, 8 * i, sums + 4 * i);
    change_registers<MATH_REGISTERS, EVEN_REGISTERS>();
    if constexpr (LENDS) meet(2);
  }
  wait_for_inputs();
  const Epilogue epilogue{pick(tile.matrix, bias0, bias1, bias2), bias1, residual,
                      pick(tile.matrix, out0, out1, out2), targets, scale, limit, beta, wide_output != 0};
  finish_tile(spilled, tile, epilogue, partials, counters);
}
