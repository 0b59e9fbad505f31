// The product of gemv_epilogue.cuh for dense matrices. A block's threads lie along K and hold
// all their weights in registers, which they fill while the kernel before is still running.
// The first WAVE of blocks asks for a row every `pace` cycles: a burst would hold up that kernel's last loads.
// Weights are bf16 or, if a float32 scale serves each SCALED_COLUMNS of a row, E4M3 codes.
// The scales are then the same in each SCALE_ROWS rows.
// A row that would need a block as large as an SM is taken in ROUNDS, so that blocks overlap.
#include "branch.cuh"
#include "gemv_epilogue.cuh"
#include "mma.cuh"

constexpr bool CODES = SCALED_COLUMNS > 0;
constexpr int COLUMNS = CODES ? 16 : 8, VECTORS = COLUMNS / 8;  // in 16 bytes of a row, and x's for those
static_assert(K % COLUMNS == 0 && SCALED_COLUMNS % (4 * COLUMNS) == 0, "four lanes share a sum, and so a scale");
static_assert(32 % PAIRS == 0, "one warp finishes all the block's pairs");
static_assert(ROUNDS == 1 || !(NORM || BRANCH), "those take all of x at once");
constexpr int CHUNKS = ceil_div(K / COLUMNS, THREADS * ROUNDS), INPUTS = CHUNKS * VECTORS;
constexpr int PARTIALS = ROUNDS * THREADS / 4;
constexpr int LANES_PER_PAIR = 32 / PAIRS;

// Where this thread's vector number `i` of x starts, in units of 16 bytes.
__device__ inline int vector_at(int i) { return (i / VECTORS * THREADS + threadIdx.x) * VECTORS + i % VECTORS; }
__device__ inline bool is_within(int i) { return K == COLUMNS * THREADS * CHUNKS * ROUNDS || vector_at(i) < K / 8; }

// A row past the end of its matrix reads the last one, and reaches only unused sums.
__device__ inline int row_of(const Share& share, int pair, int second) {
  const int row = second ? share.rows_of(pair).y : share.rows_of(pair).x;
  return (N0 | N1 | N2) % (2 * PAIRS) == 0 ? row : min(row, share.rows - 1);
}

// That vector of a row like x, or zeros past its end.
__device__ inline uint4 load_vector(const bf16* row, int i) {
  uint4 v = {};
  if (is_within(i))
    asm volatile("ld.global.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(row + 8 * vector_at(i)) : "memory");
  return v;
}

// This thread's part of a row of weights, which stay out of L1.
struct WeightRow {
  uint4 chunks[CHUNKS] = {};

  __device__ void load(const uint4* matrix, int row, int round) {
    matrix += size_t(row) * (K / COLUMNS) + round * CHUNKS * THREADS + threadIdx.x;
#pragma unroll
    for (int c = 0; c < CHUNKS; c++) {
      uint4& v = chunks[c];
      if (is_within(round * INPUTS + c * VECTORS))
        asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0,%1,%2,%3}, [%4], %5;"
                     : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(matrix + c * THREADS), "l"(l2_policy<true>()) : "memory");
    }
  }

  // The weights for vector `i` of x. Moving a code's fields gives its value * 2^-120, subnormals included.
  __device__ uint4 vector(int i) const {
    const uint4& v = chunks[i / VECTORS];
    if constexpr (!CODES) return v;
    const auto pair = [](u32 word, u32 selector) {
      u32 extended;  // two bytes, each under eight copies of its sign
      asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(word), "r"(selector));
      return (extended << 4) & 0x87f087f0u;
    };
    const u32 low = i % 2 ? v.z : v.x, high = i % 2 ? v.w : v.y;
    return {pair(low, 0x9180), pair(low, 0xb3a2), pair(high, 0x9180), pair(high, 0xb3a2)};
  }
};

// The scales of one row of each pair. Four lanes need the same ones, so each holds every fourth pair's,
// unless all of a block's are ALIKE.
struct RowScales {
  static constexpr int GROUP = CODES ? SCALED_COLUMNS : 8;
  static constexpr bool ALIKE = SCALE_ROWS % (2 * PAIRS) == 0 && (EPILOGUE != ROTARY || HEAD_DIM % (2 * PAIRS) == 0);
  static constexpr int HELD = ALIKE ? 1 : ceil_div(PAIRS, 4);
  float held[HELD][CHUNKS] = {};

  __device__ void load(const Share& share, int second, const float* scales, int round) {
#pragma unroll
    for (int i = 0; i < HELD * CHUNKS && CODES; i++) {
      const int pair = ALIKE ? 0 : min(i / CHUNKS * 4 + int(threadIdx.x % 4), PAIRS - 1);
      const size_t row = row_of(share, pair, second) & -SCALE_ROWS;
      const int vector = round * INPUTS + i % CHUNKS * VECTORS;
      if (is_within(vector))
        asm volatile("ld.global.L2::cache_hint.f32 %0, [%1], %2;" : "=f"(held[i / CHUNKS][i % CHUNKS])
                     : "l"(scales + row * (K / GROUP) + u32(vector_at(vector)) / (GROUP / 8)), "l"(l2_policy<SCALE_ROWS == 1>()) : "memory");
    }
  }

  __device__ float of(int pair, int chunk) const {
    return ALIKE ? held[0][chunk] : __shfl_sync(ALL_LANES, held[pair / 4][chunk], pair % 4, 4);
  }
};

// x is lifted by 2^64, which keeps its products with codes normal.
constexpr u32 LIFT_PAIR = 0x5f805f80u;
constexpr float UNLIFT = CODES ? 0x1p56f : 1.f;

// Tensor cores as a dot-product unit. Each four lanes hold their own part of K, in one row of
// the left operand and the same column of the right one, so the sums appear on the diagonal.
// Two instructions replace 32 conversions and multiply-adds.
__device__ inline void dot(float (&sums)[4], const uint4& a, const uint4& b, const uint4& x) {
  mma(sums, {a.x, b.x, a.y, b.y}, x.x, x.y);
  mma(sums, {a.z, b.z, a.w, b.w}, x.z, x.w);
}

// Of each four lanes, the one that has their two sums, and those sums.
__device__ inline bool has_diagonal() { return threadIdx.x % 4 == threadIdx.x % 32 / 8; }

__device__ inline float2 diagonal(const float (&sums)[4]) {
  return threadIdx.x / 4 % 2 ? make_float2(sums[1], sums[3]) : make_float2(sums[0], sums[2]);
}

__device__ inline float2 add_partials(const float2* partials) {
  float2 sum = {};
#pragma unroll
  for (int i = 0; i < PARTIALS; i += LANES_PER_PAIR) {
    const int index = i + threadIdx.x % LANES_PER_PAIR;
    if (PARTIALS % LANES_PER_PAIR == 0 || index < PARTIALS)
      sum.x += partials[index].x, sum.y += partials[index].y;
  }
  return {warp_reduce<LANES_PER_PAIR>(sum.x, Sum()), warp_reduce<LANES_PER_PAIR>(sum.y, Sum())};
}

// The first WAVE of blocks multiplies all at once when the inputs are ready, and memory would idle.
// So once x has `arrived`, the first ASKING_BLOCKS ask L2 for the weights of those that will replace them.
__device__ inline void ask_ahead(const uint4* w0, const uint4* w1, const uint4* w2, u32 arrived) {
#if __CUDA_ARCH__ >= 900
  if (int(blockIdx.x) >= ASKING_BLOCKS || threadIdx.x >= 2 * PAIRS) return;
  const Share share(blockIdx.x + WAVE);
  const int second = threadIdx.x % 2;
  const size_t row = row_of(share, threadIdx.x / 2, second) + (arrived & (gridDim.z - 1));  // zero, but only after the load
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;"
               :: "l"(share.of(second, w0, w1, w2) + row * (K / COLUMNS)), "n"(K / COLUMNS * 16), "l"(l2_policy<true>()));
#endif
}

extern "C" __global__ __launch_bounds__(THREADS, MIN_BLOCKS) void gemv(
    const bf16* x, const uint4* w0, const uint4* w1, const uint4* w2,
    const float* scales0, const float* scales1, const float* scales2,
    const bf16* bias0, const bf16* bias1, const bf16* bias2, void* out0, void* out1, void* out2,
    const bf16* residual, float scale, float limit, const bf16* norm_weight, float epsilon,
    const bf16* branch, const bf16* branch_weight, float branch_epsilon, const bf16* branch_scalar, bf16* joined,
    const int* positions, const float* frequencies, float factor,
    const int* slots, int slot_count, float key_scale, float value_scale, int pace) {
  let_next_kernel_start();
  const Share share(blockIdx.x);

  WeightRow first[PAIRS], second[PAIRS];
  uint4 gain[INPUTS], branch_gain[INPUTS];
  RowScales first_scales, second_scales;
  const auto load_weights = [&](int round, u32 gap) {
    const u32 start = gap ? clock() : 0;
#pragma unroll
    for (int i = 0; i < 2 * PAIRS; i++) {
      while (i && gap && u32(clock()) - start < i * gap) {}
      (i % 2 ? second : first)[i / 2].load(share.of(i % 2, w0, w1, w2), row_of(share, i / 2, i % 2), round);
    }
    first_scales.load(share, 0, share.of(0, scales0, scales1, scales2), round);
    second_scales.load(share, 1, share.of(1, scales0, scales1, scales2), round);
  };
  load_weights(0, blockIdx.x < WAVE ? pace : 0);
#pragma unroll
  for (int c = 0; c < INPUTS && NORM; c++) gain[c] = load_vector(norm_weight, c);
#pragma unroll
  for (int c = 0; c < INPUTS && BRANCH; c++) branch_gain[c] = load_vector(branch_weight, c);
  const float scalar = BRANCH_SCALED ? widen(*branch_scalar) : 1.f;

  const int own = threadIdx.x / LANES_PER_PAIR;
  Finisher finisher(share, own, own < PAIRS && threadIdx.x % LANES_PER_PAIR == 0);
  finisher.find_rotation(positions, frequencies, factor, slots);
  const Packed<2> bias = finisher.biases(bias0, bias1, bias2, 0);

  wait_for_inputs();
  Packed<2> carried = {};  // which has no register to wait in during rounds
  if constexpr (ROUNDS == 1) carried = finisher.residuals(residual);
  else if (RESIDUAL && finisher.active) prefetch_l1(residual + finisher.row.x);
  uint4 input[INPUTS];
#pragma unroll
  for (int c = 0; c < INPUTS; c++) input[c] = load_vector(x, c);
  if constexpr (BRANCH) {
    uint4 added[INPUTS];
    float squares = 0;
#pragma unroll
    for (int c = 0; c < INPUTS; c++) added[c] = load_vector(branch, c);
#pragma unroll
    for (int c = 0; c < INPUTS; c++) squares += sum_of_squares(added[c]);
    const float norm = branch_factor(squares, branch_epsilon);
#pragma unroll
    for (int c = 0; c < INPUTS; c++) {
      const uint4 v = input[c], b = added[c], g = branch_gain[c];
      input[c] = {join_branch(v.x, b.x, g.x, norm, scalar), join_branch(v.y, b.y, g.y, norm, scalar),
                  join_branch(v.z, b.z, g.z, norm, scalar), join_branch(v.w, b.w, g.w, norm, scalar)};
      if (blockIdx.x == 0 && is_within(c)) reinterpret_cast<uint4*>(joined)[vector_at(c)] = input[c];
    }
  }

  __shared__ float2 partials[PAIRS + NORM][PARTIALS];
  if constexpr (NORM) {
    // The norm's scalar factor commutes with the product, so it is applied last.
    float squares[4] = {};
#pragma unroll
    for (int c = 0; c < INPUTS; c++) {
      uint4& v = input[c];
      dot(squares, v, v, v);
      v = {apply_gains<NORM_OFFSET>(v.x, gain[c].x), apply_gains<NORM_OFFSET>(v.y, gain[c].y),
           apply_gains<NORM_OFFSET>(v.z, gain[c].z), apply_gains<NORM_OFFSET>(v.w, gain[c].w)};
    }
    if (has_diagonal()) partials[PAIRS + NORM - 1][threadIdx.x / 4] = diagonal(squares);
  }
  if constexpr (ASKING_BLOCKS > 0) ask_ahead(w0, w1, w2, input[0].x);
#pragma unroll 1
  for (int round = 0; round < ROUNDS; round++) {
#pragma unroll
    for (int c = 0; c < INPUTS && CODES; c++) {
      const uint4 v = input[c];
      input[c] = {multiply_pairs(v.x, LIFT_PAIR), multiply_pairs(v.y, LIFT_PAIR), multiply_pairs(v.z, LIFT_PAIR),
                  multiply_pairs(v.w, LIFT_PAIR)};
    }
#pragma unroll
    for (int p = 0; p < PAIRS; p++) {
      float sums[4] = {};
      float2 scaled = {};
#pragma unroll
      for (int c = 0; c < CHUNKS; c++) {
        float unscaled[4] = {};
#pragma unroll
        for (int i = c * VECTORS; i < (c + 1) * VECTORS; i++) dot(CODES ? unscaled : sums, first[p].vector(i), second[p].vector(i), input[i]);
        if constexpr (CODES) {
          scaled.x += diagonal(unscaled).x * first_scales.of(p, c);
          scaled.y += diagonal(unscaled).y * second_scales.of(p, c);
        }
      }
      if (has_diagonal()) partials[p][round * (THREADS / 4) + threadIdx.x / 4] = CODES ? scaled : diagonal(sums);
    }
    if (round == ROUNDS - 1) break;
    load_weights(round + 1, 0);
#pragma unroll
    for (int c = 0; c < INPUTS; c++) input[c] = load_vector(x, (round + 1) * INPUTS + c);
  }
  if constexpr (ROUNDS > 1) carried = finisher.residuals(residual);
  __syncthreads();
  if (threadIdx.x >= 32) return;

  const float2 sum = add_partials(partials[own]);
  const float norm = UNLIFT * (NORM ? rsqrtf(add_partials(partials[PAIRS + NORM - 1]).x / K + epsilon) : 1.f);
  finisher.finish(sum.x * norm + widen(bias.at[0]), sum.y * norm + widen(bias.at[1]), carried,
                  share.of(0, out0, out1, out2), 0, scale, limit, slot_count, key_scale, value_scale);
}
