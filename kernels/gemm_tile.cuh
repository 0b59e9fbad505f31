// What the two GEMM kernels share: which tile a block computes, and how the tile is finished.
//
// x[tokens, k] goes through up to three bf16 matrices w_i[n_i, k]. A block computes W * X^T for
// ROWS weight rows and TOKENS tokens, so few tokens need only a narrow instruction. The grid is
// (token tiles, row tiles of all matrices, splits of k). When GATED, the upper half of a tile
// comes from w0 and the lower half from w1, and out0 = activation(upper) * lower.
#pragma once
#include "common.cuh"

constexpr int DEPTH = 64;  // columns of k in one pipeline stage
constexpr int OUTPUTS = GATED ? ROWS / 2 : ROWS;
constexpr int SUM_STRIDE = ROWS + 4;  // spreads the transposing writes over all banks

struct Tile {
  int matrix, n, first_row, first_token, first_step, steps;

  __device__ Tile(int n0, int n1, int n2, int k) {
    const int first1 = ceil_div(n0, OUTPUTS), first2 = first1 + ceil_div(n1, OUTPUTS);
    matrix = GATED ? 0 : (blockIdx.y >= first1) + (blockIdx.y >= first2);
    n = pick(matrix, n0, n1, n2);
    first_row = (blockIdx.y - pick(matrix, 0, first1, first2)) * OUTPUTS;
    first_token = blockIdx.x * TOKENS;
    const int all_steps = ceil_div(k, DEPTH);
    first_step = all_steps * blockIdx.z / gridDim.z;
    steps = all_steps * (blockIdx.z + 1) / gridDim.z - first_step;
  }

  // Where the tile's lower half starts, in the matrix that it comes from.
  __device__ int lower_row() const { return GATED ? first_row : first_row + ROWS / 2; }
};

// Writes one 16 x 8 accumulator fragment into sums[token][row].
__device__ inline void spill_fragment(float* sums, int row, int token, const float* fragment) {
  const int lane = threadIdx.x % 32;
  float* at = sums + (token + lane % 4 * 2) * SUM_STRIDE + row + lane / 4;
  at[0] = fragment[0], at[SUM_STRIDE] = fragment[1];
  at[8] = fragment[2], at[SUM_STRIDE + 8] = fragment[3];
}

// Split k: every block leaves its sums in `partials`, and the last one adds them in split order,
// so the result does not depend on who came last. True in the block that holds the totals.
__device__ inline bool join_splits(float* sums, int tokens, float4* partials, u32* counters) {
  constexpr int PER_TOKEN = ROWS / 4, PER_TILE = TOKENS * PER_TOKEN;
  const int tile = blockIdx.y * gridDim.x + blockIdx.x;
  const auto own = [&](int i) -> float4& {
    return *reinterpret_cast<float4*>(sums + i / PER_TOKEN * SUM_STRIDE + i % PER_TOKEN * 4);
  };
  partials += size_t(tile) * gridDim.z * PER_TILE;
  for (int i = threadIdx.x; i < tokens * PER_TOKEN; i += THREADS)
    partials[blockIdx.z * PER_TILE + i] = own(i);
  if (!last_to_arrive(counters + tile, gridDim.z)) return false;

  constexpr int BATCH = 4;  // loads in flight for each thread
  for (int base = threadIdx.x; base < tokens * PER_TOKEN; base += BATCH * THREADS) {
    float4 total[BATCH] = {};
#pragma unroll 2
    for (int split = 0; split < gridDim.z; split++) {
#pragma unroll
      for (int j = 0; j < BATCH; j++) {
        const float4 part = partials[split * PER_TILE + min(base + j * THREADS, tokens * PER_TOKEN - 1)];
        total[j].x += part.x, total[j].y += part.y, total[j].z += part.z, total[j].w += part.w;
      }
    }
#pragma unroll
    for (int j = 0; j < BATCH; j++)
      if (base + j * THREADS < tokens * PER_TOKEN) own(base + j * THREADS) = total[j];
  }
  __syncthreads();
  return true;
}

struct Ending {
  const bf16 *bias, *lower_bias, *residual;
  void* out;
  bool wide;  // float32 output
};

template <int WIDTH> __device__ inline void add_row(float (&to)[WIDTH], const bf16* from) {
  float values[WIDTH];
  load_floats(values, from);
#pragma unroll
  for (int j = 0; j < WIDTH; j++) to[j] += values[j];
}

// Each thread finishes WIDTH adjacent outputs of one token at a time.
template <int WIDTH>
__device__ inline void write_outputs(const float* sums, const Tile& tile, int tokens, const Ending& e) {
  constexpr int PER_TOKEN = OUTPUTS / WIDTH, BATCH = 4;
  static_assert(THREADS % PER_TOKEN == 0 || WIDTH == 1, "a thread keeps to its columns");
  constexpr int TOKEN_STEP = THREADS / PER_TOKEN;
  const int column = threadIdx.x % PER_TOKEN * WIDTH, row = tile.first_row + column;
  if (row >= tile.n || threadIdx.x >= TOKEN_STEP * PER_TOKEN) return;
  float bias[WIDTH] = {}, lower_bias[WIDTH] = {};
  if (e.bias) add_row(bias, e.bias + row);
  if (GATED && e.lower_bias) add_row(lower_bias, e.lower_bias + row);

  for (int base = threadIdx.x / PER_TOKEN; base < tokens; base += BATCH * TOKEN_STEP) {
    const auto index = [&](int token) { return size_t(tile.first_token + token) * tile.n + row; };
    // The residuals are read together: a store between two loads would put them in series.
    Packed<WIDTH> carried[BATCH] = {};
#pragma unroll
    for (int i = 0; i < BATCH; i++)
      if (!GATED && e.residual && base + i * TOKEN_STEP < tokens)
        carried[i] = *reinterpret_cast<const Packed<WIDTH>*>(e.residual + index(base + i * TOKEN_STEP));
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      const int token = base + i * TOKEN_STEP;
      if (token >= tokens) break;
      struct alignas(WIDTH == 1 ? 4 : 16) Floats { float at[WIDTH]; };
      const Floats* from = reinterpret_cast<const Floats*>(sums + token * SUM_STRIDE + column);
      Floats value = from[0];
      const Floats lower = from[GATED ? PER_TOKEN : 0];
#pragma unroll
      for (int j = 0; j < WIDTH; j++) {
        const float upper = value.at[j] + bias[j];
        value.at[j] = GATED ? activate(ACTIVATION, upper) * (lower.at[j] + lower_bias[j])
                            : upper + widen(carried[i].at[j]);
      }
      if (WIDTH == 1 && e.wide) static_cast<float*>(e.out)[index(token)] = value.at[0];
      else store_floats(static_cast<bf16*>(e.out) + index(token), value.at);
    }
  }
}

// Call with all threads, once they have spilled their fragments.
__device__ inline void finish_tile(float* sums, const Tile& tile, int all_tokens, const Ending& ending,
                                   float4* partials, u32* counters) {
  const int tokens = min(TOKENS, all_tokens - tile.first_token);
  __syncthreads();
  if (gridDim.z > 1 && !join_splits(sums, tokens, partials, counters)) return;
  if (tile.n % 8 == 0 && !ending.wide) write_outputs<8>(sums, tile, tokens, ending);
  else write_outputs<1>(sums, tile, tokens, ending);
}
