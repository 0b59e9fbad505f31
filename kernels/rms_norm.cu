// out = x / sqrt(mean(x^2) + epsilon) * (weight + OFFSET) over bf16 rows of WIDTH, ROWS_PER_TOKEN for
// each token. With RESIDUAL, `residual` is added to that, and if SCALED the sum is multiplied by *scalar.
// With NORMED_AGAIN, `second_out` gets a second norm, of `out`. With RESIDUAL_NORMED, the second norm
// is of the residual, before it is added.
//
// If there are PARTS, x is their sum as in parts.cuh, and is also written to `joined`.
//
// Blocks stride over the rows and keep one in registers, VECTOR adjacent values at a time. Where one SM
// would take long to read a row's parts, a cluster of SLICES blocks shares them.
#include "barriers.cuh"
#include "parts.cuh"

static_assert(WIDTH % VECTOR == 0, "whole vectors");
constexpr int ROUNDS = ceil_div(WIDTH / VECTOR, SLICES * THREADS);

// Adds up a value over all threads of a row. In a cluster, each warp sends its sum to every block.
// Sums take two places in turn: no warp can send the one after next before all have read this one.
struct RowSums {
  static constexpr int WARPS = SLICES * THREADS / 32;
  static_assert(WARPS <= 32, "a lane reads each warp's sum");
  struct Place { Barrier filled; float of_warp[WARPS]; };
  Place* places;
  u32 turn = 0;

  __device__ RowSums() {
    if constexpr (SLICES > 1) {
      __shared__ Place own[2];
      places = own;
      // A loop, since synccheck takes an initialization that is predicated off for one that ran.
#pragma unroll 1
      for (u32 i = threadIdx.x; i < 2; i += THREADS) own[i].filled.init(1);
      sync_cluster();
    }
  }

  __device__ float operator()(float value) {
    if constexpr (SLICES == 1) return block_reduce<THREADS>(value, Sum());
    Place& place = places[turn % 2];
    const u32 lane = threadIdx.x % 32;
    value = warp_reduce(value, Sum());
    if (threadIdx.x == 0) place.filled.arrive_expecting(sizeof(place.of_warp));
    if (lane < SLICES) place.filled.send_to(lane, place.of_warp + (blockIdx.y * THREADS + threadIdx.x) / 32, value);
    place.filled.wait(turn++ / 2);
    return warp_reduce(lane < WARPS ? place.of_warp[lane] : 0.f, Sum());
  }
};

// This thread's part of a row.
struct Row {
  Packed<VECTOR> vectors[ROUNDS] = {};

  __device__ static int column(int round) { return ((round * SLICES + (SLICES > 1 ? blockIdx.y : 0)) * THREADS + threadIdx.x) * VECTOR; }

  __device__ void load(const bf16* row) {
#pragma unroll
    for (int r = 0; r < ROUNDS; r++)
      if (column(r) < WIDTH) vectors[r] = *reinterpret_cast<const Packed<VECTOR>*>(row + column(r));
  }

  __device__ void join(const Parts& given, size_t token) {
#pragma unroll
    for (int r = 0; r < ROUNDS; r++)
      if (WIDTH % (SLICES * THREADS * VECTOR) == 0 || column(r) < WIDTH) vectors[r] = given.sum(token, column(r));
  }

  __device__ void store(bf16* row) const {
#pragma unroll
    for (int r = 0; r < ROUNDS; r++)
      if (column(r) < WIDTH) *reinterpret_cast<Packed<VECTOR>*>(row + column(r)) = vectors[r];
  }

  __device__ float at(int i) const { return widen(vectors[i / VECTOR].at[i % VECTOR]); }

  __device__ void normalize(RowSums& sum, const Row& gains, float offset, float epsilon, const Row& added, float scalar = 1.f) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < ROUNDS * VECTOR; i++) squares += at(i) * at(i);
    const float scale = rsqrtf(sum(squares) / WIDTH + epsilon);
#pragma unroll
    for (int i = 0; i < ROUNDS * VECTOR; i++)
      if (column(i / VECTOR) < WIDTH)
        vectors[i / VECTOR].at[i % VECTOR] = narrow(scalar * (at(i) * scale * (gains.at(i) + offset) + added.at(i)));
  }
};

// With no least count of blocks, ptxas would save registers by loading the parts one after another.
extern "C" __global__ __launch_bounds__(THREADS, PARTS > 0) CLUSTER_DIMS void rms_norm(
    const bf16* x, const bf16* weight, bf16* out, float epsilon, const bf16* residual, const bf16* scalar,
    const bf16* second_weight, bf16* second_out, float second_epsilon,
    const void* parts, const int* ids, const float* routing, const bf16* carried, bf16* joined,
    const int* count, int tokens) {
  let_next_kernel_start();
  const size_t rows = size_t(live_count(count, tokens)) * ROWS_PER_TOKEN;
  Row gains, second_gains;
  gains.load(weight);
  if constexpr (NORMED_AGAIN || RESIDUAL_NORMED) second_gains.load(second_weight);
  const float multiplier = SCALED ? widen(*scalar) : 1.f;
  RowSums sum;
  wait_for_inputs();

  for (size_t row = blockIdx.x; row < rows; row += gridDim.x) {
    Row values, added;
    if constexpr (!PARTS) values.load(x + row * WIDTH);
    if constexpr (RESIDUAL) added.load(residual + row * WIDTH);
    if constexpr (PARTS > 0) {
      values.join({parts, ids, routing, carried}, row);
      values.store(joined + row * WIDTH);
    }
    if constexpr (RESIDUAL_NORMED) added.normalize(sum, second_gains, SECOND_OFFSET, second_epsilon, Row());
    values.normalize(sum, gains, OFFSET, epsilon, added, multiplier);
    values.store(out + row * WIDTH);
    if constexpr (NORMED_AGAIN) {
      values.normalize(sum, second_gains, SECOND_OFFSET, second_epsilon, Row());
      values.store(second_out + row * WIDTH);
    }
  }
}
