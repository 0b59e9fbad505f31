// One token through up to three bf16 matrices w[N, K] that share the input x[K]:
//   optional RMS norm of x -> products -> optional biases -> one of
//   PLAIN   out_i = product_i, plus an optional residual; bf16 or, with WIDE_OUTPUT, float32
//   GATED   out0 = activation(product0) * product1
//   ROTARY  out0 = rope(product0); rope(product1) and product2 go to a slot of pools out1 and out2
// A block takes PAIRS pairs of rows, paired as the ending needs them. Its threads lie along K and
// hold all their weights in registers, which they fill while the kernel before is still running.
#include "kv.cuh"
#include "mma.cuh"

enum Ending { PLAIN, GATED, ROTARY };

static_assert(K % 8 == 0, "rows are read 16 bytes at a time");
static_assert(32 % PAIRS == 0, "one warp finishes all the block's pairs");
constexpr int CHUNKS = ceil_div(K / 8, THREADS);
constexpr int PARTIALS = THREADS / 4;
constexpr int LANES_PER_PAIR = 32 / PAIRS;

__device__ constexpr int pairs_in(int rows) { return ENDING == GATED ? rows : ceil_div(rows, 2); }
constexpr int FIRST_BLOCK1 = ceil_div(pairs_in(N0), PAIRS);
constexpr int FIRST_BLOCK2 = FIRST_BLOCK1 + ceil_div(pairs_in(N1), PAIRS);

__device__ inline int2 rows_of(int pair) {
  if constexpr (ENDING == ROTARY) {
    constexpr int HALF = (HEAD_DIM + 1) / 2;
    const int first = pair / HALF * HEAD_DIM + pair % HALF;
    return make_int2(first, first + HALF);
  }
  return ENDING == GATED ? make_int2(pair, pair) : make_int2(2 * pair, 2 * pair + 1);
}

// This thread's 16 bytes of a row, or zeros past its end. STREAMED data stays out of L1.
template <bool STREAMED> __device__ inline uint4 load_chunk(const bf16* row, int chunk) {
  const int column = 8 * (chunk * THREADS + threadIdx.x);
  uint4 v = {};
  if (K % (8 * THREADS) != 0 && column >= K) return v;
  if constexpr (STREAMED)
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0,%1,%2,%3}, [%4], %5;"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(row + column), "l"(l2_policy<true>()) : "memory");
  else
    asm volatile("ld.global.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(row + column) : "memory");
  return v;
}

// Tensor cores as a dot-product unit. Each four lanes hold their own stretch of K, in one row of
// the left operand and the same column of the right one, so the sums appear on the diagonal.
// Two instructions replace 32 conversions and multiply-adds.
__device__ inline void dot(float (&sums)[4], const uint4& a, const uint4& b, const uint4& x) {
  mma(sums, {a.x, b.x, a.y, b.y}, x.x, x.y);
  mma(sums, {a.z, b.z, a.w, b.w}, x.z, x.w);
}

__device__ inline void keep_diagonal(float2* partials, const float (&sums)[4]) {
  const int g = threadIdx.x % 32 / 4;
  if (threadIdx.x % 4 == g / 2)
    partials[threadIdx.x / 4] = g % 2 ? make_float2(sums[1], sums[3]) : make_float2(sums[0], sums[2]);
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

extern "C" __global__ __launch_bounds__(THREADS, MIN_BLOCKS) void gemv(
    const bf16* x, const bf16* w0, const bf16* w1, const bf16* w2,
    const bf16* bias0, const bf16* bias1, const bf16* bias2, void* out0, void* out1, void* out2,
    const bf16* residual, const bf16* norm_weight, float epsilon,
    const int* positions, const float* frequencies, float factor,
    const int* slots, int slot_count, float key_scale, float value_scale) {
  let_next_kernel_start();
  const int block = blockIdx.x;
  const int matrix = ENDING == GATED || N1 == 0 ? 0 : (block >= FIRST_BLOCK1) + (block >= FIRST_BLOCK2);
  const int rows = pick(matrix, N0, N1, N2);
  const int first_pair = (block - pick(matrix, 0, FIRST_BLOCK1, FIRST_BLOCK2)) * PAIRS;
  const bf16* first_w = pick(matrix, w0, w1, w2);
  const bf16* second_w = ENDING == GATED ? w1 : first_w;

  uint4 first[PAIRS][CHUNKS], second[PAIRS][CHUNKS], gain[CHUNKS];
#pragma unroll
  for (int p = 0; p < PAIRS; p++) {
    const int2 row = rows_of(first_pair + p);
#pragma unroll
    for (int c = 0; c < CHUNKS; c++)
      first[p][c] = load_chunk<true>(first_w + size_t(min(row.x, rows - 1)) * K, c);
#pragma unroll
    for (int c = 0; c < CHUNKS; c++)
      second[p][c] = load_chunk<true>(second_w + size_t(min(row.y, rows - 1)) * K, c);
  }
  if constexpr (NORM) {
#pragma unroll
    for (int c = 0; c < CHUNKS; c++) gain[c] = load_chunk<false>(norm_weight, c);
  }

  // One lane of the first warp finishes each pair. It asks for its operands before the products.
  const int own = threadIdx.x / LANES_PER_PAIR;
  const int2 row = rows_of(first_pair + own);
  const bool finishes = own < PAIRS && threadIdx.x % LANES_PER_PAIR == 0 && row.x < rows;
  const bool has_second = row.y < rows;
  bf16 bias[2] = {}, carried[2] = {};
  Rotation turn;
  int slot = 0;
  if (finishes) {
    if constexpr (BIASED) {
      const bf16* first_bias = pick(matrix, bias0, bias1, bias2);
      const bf16* second_bias = ENDING == GATED ? bias1 : first_bias;
      if (first_bias) bias[0] = first_bias[row.x];
      if (second_bias && has_second) bias[1] = second_bias[row.y];
    }
    if constexpr (ENDING == ROTARY) {  // the planner puts a plain edge after their writer
      slot = *slots;
      if (matrix < 2) turn = rotation(*positions, frequencies[row.x % HEAD_DIM], factor);
    }
  }

  wait_for_inputs();
  if (RESIDUAL && finishes) {
    carried[0] = residual[row.x];
    if (has_second) carried[1] = residual[row.y];
  }
  uint4 input[CHUNKS];
#pragma unroll
  for (int c = 0; c < CHUNKS; c++) input[c] = load_chunk<false>(x, c);

  __shared__ float2 partials[PAIRS + NORM][PARTIALS];
  if constexpr (NORM) {
    // The norm's scalar factor commutes with the product, so it is applied last.
    float squares[4] = {};
#pragma unroll
    for (int c = 0; c < CHUNKS; c++) {
      uint4& v = input[c];
      dot(squares, v, v, v);
      v = {multiply_pairs(v.x, gain[c].x), multiply_pairs(v.y, gain[c].y),
           multiply_pairs(v.z, gain[c].z), multiply_pairs(v.w, gain[c].w)};
    }
    keep_diagonal(partials[PAIRS + NORM - 1], squares);
  }
#pragma unroll
  for (int p = 0; p < PAIRS; p++) {
    float sums[4] = {};
#pragma unroll
    for (int c = 0; c < CHUNKS; c++) dot(sums, first[p][c], second[p][c], input[c]);
    keep_diagonal(partials[p], sums);
  }
  __syncthreads();
  if (threadIdx.x >= 32) return;

  const float2 sum = add_partials(partials[own]);
  const float scale = NORM ? rsqrtf(add_partials(partials[PAIRS + NORM - 1]).x / K + epsilon) : 1.f;
  if (!finishes) return;
  float a = sum.x * scale + widen(bias[0]) + widen(carried[0]);
  float b = sum.y * scale + widen(bias[1]) + widen(carried[1]);
  void* out = pick(matrix, out0, out1, out2);
  if constexpr (ENDING == GATED) {
    static_cast<bf16*>(out)[row.x] = narrow(activate(ACTIVATION, a) * b);
    return;
  }
  if (ENDING == ROTARY && matrix < 2) turn.apply(a, b);
  if (ENDING == ROTARY && matrix > 0) {
    if (!in_range(slot, slot_count)) return;
    const float page_scale = matrix == 1 ? key_scale : value_scale;
    store_in_page<FP8>(out, size_t(slot) * rows + row.x, a, page_scale);
    store_in_page<FP8>(out, size_t(slot) * rows + row.y, b, page_scale);
  } else if (WIDE_OUTPUT) {
    static_cast<float*>(out)[row.x] = a;
    if (has_second) static_cast<float*>(out)[row.y] = b;
  } else {
    static_cast<bf16*>(out)[row.x] = narrow(a);
    if (has_second) static_cast<bf16*>(out)[row.y] = narrow(b);
  }
}
