// x[tokens, k] through up to three bf16 matrices w_i[n_i, k], for many tiles of TOKENS by ROWS. The epilogue
// and the GROUPS are those of gemm_tile.cuh, but k is never split and each n_i is a multiple of 8.
//
// There is one block for each SM. One thread finds its tiles and keeps a ring of STAGES filled, from one
// tile into the next. Two warpgroups multiply 64 tokens each. They keep a tile's results in registers, and
// store them during the first steps of the next, so neither loads nor stores leave the tensor cores idle.
//
// Tiles are numbered back and forth across a band of tokens, so any two in a row have their tokens or their
// weights in common. A cluster takes two such, and each of its blocks fetches half of that for both.
// All maps have boxes of half a tile.
#include "hopper.cuh"

constexpr int DEPTH = 64, MATH_THREADS = 256;
constexpr int OUTPUTS = GATED ? ROWS / 2 : ROWS, PIECES = OUTPUTS / 16;
constexpr int BAND = 16 * TOKENS;  // whose rows of x stay in L2 while the weights pass
constexpr int COPY_REGISTERS = 40, MATH_REGISTERS = 232;
static_assert(TOKENS == 128 && OUTPUTS % 16 == 0, "two warpgroups, and whole pieces");
static_assert(STORING_STEPS >= STAGES, "k has that many steps, so the copies are at most one tile ahead");

struct Stage {
  u8 inputs[2][TOKENS / 2 * DEPTH * 2], weights[2][ROWS / 2 * DEPTH * 2];
};
static_assert(SHARED_BYTES >= STAGES * sizeof(Stage) + 1024 && sizeof(Stage) % 1024 == 0, "the ring, and room to align it");

// What the copying thread tells the others, under the barrier of a tile's first stage.
struct Tile {
  int matrix, n, first_row, group, first_token, tokens;  // one with n of zero ends the block
};

struct Ring {
  Stage* stages;
  Barrier *filled, *drained;
  u32 use = 0;

  __device__ Stage& stage() const { return stages[use % STAGES]; }
  __device__ Barrier& done() const { return filled[use % STAGES]; }
  __device__ void acquire() const { done().wait(use / STAGES); }
  __device__ void reserve() const { drained[use % STAGES].wait(use / STAGES - 1); }
  // Both blocks write into each one's stages, so both are told.
  __device__ void release_last() const {
    if (threadIdx.x % 32 < 2) drained[(use - 1) % STAGES].arrive_in(threadIdx.x % 32);
  }
};

// Copies both halves of an operand, or only this block's if the other block wants the same.
__device__ inline void load_halves(void* upper, void* lower, const TensorMap* upper_map, const TensorMap* lower_map,
                                   int upper_row, int lower_row, int column, bool is_shared, Barrier* done) {
  const bool second = blockIdx.x % 2;
  if (is_shared) {
    load_box_twice(second ? lower : upper, second ? lower_map : upper_map, second ? lower_row : upper_row, column, done);
  } else {
    load_box(upper, upper_map, upper_row, column, done, l2_policy<false>());
    load_box(lower, lower_map, lower_row, column, done, l2_policy<false>());
  }
}

// Calls visit(group, first token, tokens, tiles across them, pair) for this cluster's pairs of tiles.
template <class Visit>
__device__ inline void for_pairs(int row_tiles, int tokens, const int* group_rows, const int* group_offsets,
                                 int groups, int most_rows, Visit visit) {
  int pair = blockIdx.x / 2;
  for (int group = 0; group < groups; group++) {
    const int rows = GROUPS ? group_rows[group] : tokens, offset = GROUPS ? group_offsets[group] : 0;
    if (GROUPS && (rows <= 0 || rows > most_rows || offset < 0 || offset > tokens - rows)) continue;
    for (int first = 0; first < rows; first += BAND) {
      const int in_band = min(BAND, rows - first), across = ceil_div(in_band, TOKENS), pairs = ceil_div(across * row_tiles, 2);
      for (; pair < pairs; pair += gridDim.x / 2) visit(group, offset + first, in_band, across, pair);
      pair -= pairs;
    }
  }
}

// A lane's share of a tile, as pairs of bf16. A piece is 16 columns of the warp's 16 tokens.
struct Results {
  u32 pieces[PIECES][4] = {};
  bf16* to = nullptr;  // this lane's eight values of the first piece
  int columns = 0;     // from there to the end of the row, or none

  __device__ void store(int piece) {
    u32(&own)[4] = pieces[piece];
    transpose_quad(own);
    if (16 * piece < columns) *reinterpret_cast<uint4*>(to + 16 * piece) = {own[0], own[1], own[2], own[3]};
  }

  // The residual takes the place of a piece that has been stored.
  __device__ void load(int piece, const bf16* from, int from_columns) {
    uint4 got = {};
    if (16 * piece < from_columns) got = *reinterpret_cast<const uint4*>(from + 16 * piece);
    u32(&own)[4] = pieces[piece];
    own[0] = got.x, own[1] = got.y, own[2] = got.z, own[3] = got.w;
  }
};

// The biases of this lane's two columns in fragment number `index`.
__device__ inline float2 bias_of(const bf16* bias, const Tile& tile, int index) {
  const int column = tile.first_row + 8 * index + threadIdx.x % 4 * 2;
  const bool present = BIASED && bias && column < tile.n && (!GROUPS || tile.group < GROUPS);
  const u32 pair = present ? *reinterpret_cast<const u32*>(bias + tile.group * tile.n + column) : 0;
  return {widen(pair), widen(pair >> 16)};
}

__device__ inline void finish(Results& results, const float (&sums)[ROWS / 2], const Tile& tile, const bf16* bias,
                              const bf16* lower_bias, float scale, float limit, float beta) {
#pragma unroll
  for (int f = 0; f < OUTPUTS / 8; f++) {
    const float2 biases = bias_of(bias, tile, f), lower_biases = bias_of(GATED ? lower_bias : nullptr, tile, f);
    const auto biased = [&](int at, float2 added) { return (BIASED ? sums[at] + (at % 2 ? added.y : added.x) : sums[at]) * scale; };
#pragma unroll
    for (int h = 0; h < 2; h++) {
      u32& pair = results.pieces[f / 2][f % 2 * 2 + h];
      float values[2];
#pragma unroll
      for (int i = 0; i < 2; i++) {
        const int at = 4 * f + 2 * h + i;
        values[i] = biased(at, biases);
        if constexpr (GATED) values[i] = gate(ACTIVATION, values[i], biased(at + OUTPUTS / 2, lower_biases), limit);
        if constexpr (RESIDUAL) values[i] += beta * widen(pair >> 16 * i);
        if constexpr (!GATED && ACTIVATION == RELU) values[i] *= activate(RELU, values[i]);  // it gates itself
      }
      pair = narrow_pair(values[0], values[1]);
    }
  }
}

template <bool FIRST> __device__ inline void multiply_step(float (&sums)[ROWS / 2], Ring& ring, int warpgroup) {
  const u64 inputs = swizzled_operand(ring.stage().inputs[warpgroup]), weights = swizzled_operand(ring.stage().weights);
  if constexpr (!FIRST) ring.acquire();
  wgmma_begin();
  wgmma<!FIRST>(sums, inputs, weights);
#pragma unroll
  for (int i = 1; i < DEPTH / 16; i++) wgmma(sums, inputs + 2 * i, weights + 2 * i);
  wgmma_commit();
  if constexpr (!FIRST) {
    wgmma_wait<1>();
    ring.release_last();
  }
  ring.use++;
}

extern "C" __global__ __launch_bounds__(MATH_THREADS + 128, 1) CLUSTER_DIMS void gemm_persistent(
    const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap w0,
    const __grid_constant__ TensorMap w1, const __grid_constant__ TensorMap w2, int k,
    const bf16* bias0, const bf16* bias1, const bf16* bias2, bf16* out0, bf16* out1, bf16* out2,
    const bf16* residual, float scale, float limit, float beta,
    const int* group_rows, const int* group_offsets, const int* targets, int most_rows,
    const int* count, int tokens, int n0, int n1, int n2) {
  let_next_kernel_start();
  extern __shared__ __align__(16) u8 dynamic[];
  __shared__ Barrier filled[STAGES], drained[STAGES];
  __shared__ Tile notes[2];
  Ring ring{reinterpret_cast<Stage*>(dynamic + (-shared_address(dynamic) & 1023)), filled, drained};
  if (threadIdx.x < STAGES) {
    filled[threadIdx.x].init(1);
    drained[threadIdx.x].init(2 * MATH_THREADS / 32);
    publish_barriers();
    prefetch_map(threadIdx.x ? pick(threadIdx.x - 1, &w0, &w1, &w2) : &x);
  }
  sync_cluster();
  wait_for_inputs();
  const int steps = ceil_div(k, DEPTH), warpgroup = uniform_warp<MATH_THREADS + 128>() / 4;

  if (warpgroup == 2) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(COPY_REGISTERS));
    const int first1 = ceil_div(n0, OUTPUTS), first2 = first1 + ceil_div(n1, OUTPUTS);
    const int row_tiles = GATED ? first1 : first2 + ceil_div(n2, OUTPUTS);
    u32 turn = 0;
    const auto copy_tile = [&](int group, int first_token, int in_band, int across, int pair) {
      // The second block of an odd tile out repeats the first's, with no tokens.
      const int wanted = 2 * pair + blockIdx.x % 2, last = across * row_tiles - 1, number = min(wanted, last);
      const bool shares_weights = 2 * pair == last || (2 * pair + 1) % across != 0;
      const int row_tile = number / across, place = number % across;
      const int skipped = (row_tile % 2 ? across - 1 - place : place) * TOKENS;
      const int matrix = GATED ? 0 : (row_tile >= first1) + (row_tile >= first2), n = pick(matrix, n0, n1, n2);
      const int first_row = (row_tile - pick(matrix, 0, first1, first2)) * OUTPUTS;
      const TensorMap* upper = pick(matrix, &w0, &w1, &w2);
      // The last group has no matrix. Boxes outside their tensors are zeros, which give it its zeros.
      const int token = GROUPS && group == GROUPS ? -TOKENS : first_token + skipped, row = group * n + first_row;
      ring.reserve();
      notes[turn++ % 2] = {matrix, n, first_row, group, first_token + skipped, wanted > last ? 0 : in_band - skipped};
#pragma unroll 1
      for (int step = 0; step < steps; step++, ring.use++) {
        Stage& stage = ring.stage();
        ring.reserve();
        ring.done().arrive_expecting(sizeof(Stage));
        load_halves(stage.weights[0], stage.weights[1], upper, GATED ? &w1 : upper, row, GATED ? row : row + ROWS / 2,
                    step * DEPTH, shares_weights, &ring.done());
        load_halves(stage.inputs[0], stage.inputs[1], &x, &x, token, token + TOKENS / 2, step * DEPTH, !shares_weights, &ring.done());
      }
    };
    if (threadIdx.x == MATH_THREADS) {
      const int groups = GROUPS ? GROUPS + (targets != nullptr) : 1;
      for_pairs(row_tiles, live_count(count, tokens), group_rows, group_offsets, groups, most_rows, copy_tile);
      ring.reserve();
      notes[turn % 2].n = 0;
      ring.done().arrive();
      // The other block's last arrivals must find this one still there.
      for (int stage = 1; stage < STAGES; stage++) {
        ring.use++;
        ring.reserve();
      }
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(MATH_REGISTERS));
    Results results;
    for (u32 turn = 0;; turn++) {
      ring.acquire();
      const Tile tile = notes[turn % 2];
      if (!__shfl_sync(ALL_LANES, tile.n, 0)) break;
      float sums[ROWS / 2];
      multiply_step<true>(sums, ring, warpgroup);

      const int lane = threadIdx.x % 32, token = threadIdx.x / 32 * 16 + lane / 4 + lane % 2 * 8;
      const int column = tile.first_row + lane % 4 / 2 * 8, columns = token < tile.tokens ? tile.n - column : 0;
      const int out_row = GROUPS && targets && token < tile.tokens ? targets[tile.first_token + token] : tile.first_token + token;
      const size_t start = size_t(out_row) * tile.n + column;
      const bf16* bias = pick(tile.matrix, bias0, bias1, bias2);
#pragma unroll
      for (int step = 0; step < STORING_STEPS; step++) {
        if (step) multiply_step<false>(sums, ring, warpgroup);
#pragma unroll
        for (int piece = PIECES * step / STORING_STEPS; piece < PIECES * (step + 1) / STORING_STEPS; piece++) {
          results.store(piece);
          if constexpr (RESIDUAL) results.load(piece, residual + start, columns);
        }
      }
      results.to = pick(tile.matrix, out0, out1, out2) + start;
      results.columns = columns;
#pragma unroll 1
      for (int step = STORING_STEPS; step < steps; step++) multiply_step<false>(sums, ring, warpgroup);
#pragma unroll
      for (int piece = 0; piece < PIECES && RESIDUAL; piece++) {
        transpose_quad(results.pieces[piece]);
        pin(results.pieces[piece]);
      }
      if (const int at = tile.first_row + 8 * lane; BIASED && at < tile.n && (!GROUPS || tile.group < GROUPS)) {
        if (bias) prefetch_l1(bias + tile.group * tile.n + at);
        if (GATED && bias1) prefetch_l1(bias1 + tile.group * tile.n + at);
      }
      wgmma_wait<0>();
      pin(sums);
      ring.release_last();
      finish(results, sums, tile, bias, bias1, scale, limit, beta);
    }
#pragma unroll
    for (int piece = 0; piece < PIECES; piece++) results.store(piece);
  }
}
