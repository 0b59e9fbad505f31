// A tile for one query a sequence, whose warps pool their scores in shared memory. They share out
// the tokens and dims of the scores, then the rows of the softmax, and then the dims of the values.
// So a stage is read once for each product however many rows there are, and each sum ends in the
// registers of one lane, with nothing to merge.
//
// With ALIGNED_TOKENS, and no DIM_WARPS to add up, every sum takes the order that it has in a wide
// tile of as many tokens. mma.sync and wgmma round alike, so the results have the same bits.
#pragma once
#include "attention_pages.cuh"
#include "attention_results.cuh"

using QueryRow = bf16[QUERY_DIM + 8];  // the padding spreads rows over the banks

// Each warp sums OWN_BYTES of the values.
template <int USED_ROWS, int OWN_BYTES> struct PooledTile {
  static constexpr int ROW_TILES = ceil_div(USED_ROWS, 16), ROW_LANES = ALIGNED_TOKENS > 1 ? 4 : TILE / 4;
  static constexpr int FRAGMENTS = OWN_BYTES / ELEMENT / 8;
  static constexpr int THREADS = 32 * WARPS, AT_ONCE = 8;  // partitions that a lane joins
  static constexpr int EIGHTS = ceil_div(USED_ROWS, 8);  // a lane has one row of each
  static_assert(OWN_BYTES % 32 == 0, "whole fragments for each warp");
  static_assert(ROW_LANES <= 32 && USED_ROWS * ROW_LANES <= THREADS, "a thread weighs some tokens of one row");

  // The padding spreads rows over the banks.
  struct alignas(16) Pool {
    float scores[DIM_WARPS][8 * EIGHTS][TILE + 4];
    bf16 weights[USED_ROWS][TILE + 8];
    float totals[USED_ROWS][ROW_LANES];
    float shrinks[USED_ROWS], peaks[USED_ROWS];
  };

  Pool& pool;
  u32 queries[EIGHTS][QUERY_STEPS][2];
  float sums[ROW_TILES][FRAGMENTS][4] = {};
  float peak = MINUS_INFINITY, total = 0;  // of the row that this thread weighs
  bool is_empty = true;

  __device__ static int own_row(int eight) { return 8 * eight + threadIdx.x % 32 / 4; }
  __device__ static int used_row(int eight) { return min(own_row(eight), USED_ROWS - 1); }

  // Rows past the item's own may hold anything, which stays in those rows.
  __device__ void load_queries(const QueryRow* rows) {
#pragma unroll
    for (int e = 0; e < EIGHTS; e++) {
      const bf16* row = rows[used_row(e)];
      __builtin_assume(row != nullptr);
#pragma unroll
      for (int i = 0; i < 2 * QUERY_STEPS; i++) queries[e][i / 2][i % 2] = query_pair(row, i / 2, i % 2);
    }
  }

  // Adds 16 `rows` of a stage times the queries, from step FIRST on. Tokens are on the left of this
  // product, so that queries are padded only to eight.
  template <int FIRST, int PADDED> __device__ void multiply(float (&scores)[EIGHTS][4], const u8 (*rows)[PADDED]) const {
    constexpr int WARP_BYTES = (PADDED - 16) / DIM_WARPS;
    const int lane = threadIdx.x % 32;
    const auto add = [&](int step, const u32 (&keys)[4]) {
#pragma unroll
      for (int e = 0; e < EIGHTS; e++) mma(scores[e], keys, queries[e][FIRST + step][0], queries[e][FIRST + step][1]);
    };
#pragma unroll
    for (int c = 0; c < WARP_BYTES / 32; c++) {
      u32 k[4];
      load_matrices(k, rows[lane % 16] + dim_warp() * WARP_BYTES + 32 * c + lane / 16 * 16);
      if constexpr (FP8) {
#pragma unroll
        for (int i = 0; i < 4; i += 2)
          add(2 * c + i / 2, {even_fp8_pair(k[i]), even_fp8_pair(k[i + 1]), odd_fp8_pair(k[i]), odd_fp8_pair(k[i + 1])});
      } else {
        add(c, k);
      }
    }
  }

  __device__ void score(const Stage& stage) const {
    const int token = threadIdx.x / 32 / DIM_WARPS * 16, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    float scores[EIGHTS][4] = {};
    multiply<0>(scores, stage.keys + token);
    if constexpr (LATENT) multiply<KEY_STEPS>(scores, stage.values + token);
#pragma unroll
    for (int e = 0; e < EIGHTS; e++) {
#pragma unroll
      for (int i = 0; i < 4; i++) pool.scores[dim_warp()][8 * e + 2 * t + i % 2][token + g + i / 2 * 8] = scores[e][i];
    }
  }

  __device__ void weigh(const Stage& stage, const ScoreScale& scale) {
    if (threadIdx.x >= round_up(USED_ROWS * ROW_LANES, 32)) return;
    constexpr int PAIRS = TILE / ROW_LANES / 2;
    const int row = min(threadIdx.x / ROW_LANES, USED_ROWS - 1), share = threadIdx.x % ROW_LANES;
    const auto token = [&](int f) { return 2 * (f * ROW_LANES + share); };
    float scores[PAIRS][4] = {};
#pragma unroll
    for (int f = 0; f < PAIRS; f++) {
      const float2 bias = reinterpret_cast<const float2&>(stage.bias[token(f)]);
      scores[f][0] = bias.x;
      scores[f][1] = bias.y;
#pragma unroll
      for (int w = 0; w < DIM_WARPS; w++) {
        const float2 term = reinterpret_cast<const float2&>(pool.scores[w][row][token(f)]);
        scores[f][0] += term.x;
        scores[f][1] += term.y;
      }
    }
    if constexpr (SOFT_CAP) scale.cap<true>(scores);
    const float shrink = weigh_scores<ROW_LANES>(scores, 0, scale.to_base_2, peak, total);
    if (threadIdx.x >= USED_ROWS * ROW_LANES) return;
#pragma unroll
    for (int f = 0; f < PAIRS; f++) reinterpret_cast<u32&>(pool.weights[row][token(f)]) = narrow_pair(scores[f][0], scores[f][1]);
    pool.totals[row][share] = total;
    if (share) return;
    pool.shrinks[row] = shrink;
    pool.peaks[row] = peak;
  }

  __device__ void gather(const Stage& stage) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int e = 0; e < EIGHTS; e++) {
      const float shrink = pool.shrinks[used_row(e)];
#pragma unroll
      for (int i = 0; i < 2 * FRAGMENTS; i++) sums[e / 2][i / 2][e % 2 * 2 + i % 2] *= shrink;
    }
#pragma unroll
    for (int token = 0; token < TILE; token += 16) {
      u32 weights[ROW_TILES][4];
#pragma unroll
      for (int r = 0; r < ROW_TILES; r++)
        load_matrices(weights[r], pool.weights[min(16 * r + lane % 16, USED_ROWS - 1)] + token + lane / 16 * 8);
      for_value_fragments<OWN_BYTES>(stage, token, threadIdx.x / 32, [&](int f, u32 low, u32 high) {
#pragma unroll
        for (int r = 0; r < ROW_TILES; r++) mma(sums[r][f], weights[r], low, high);
      });
    }
  }

  // The whole block calls this, once the stage has landed.
  __device__ void add(const Stage& stage, const QueryRow* rows, const ScoreScale& scale) {
    if (is_empty || EIGHTS == 1) load_queries(rows);  // a few are not worth their registers
    is_empty = false;
    score(stage);
    __syncthreads();
    weigh(stage, scale);
    __syncthreads();
    gather(stage);
  }

  // Writes the results, or posts those of a split tile.
  __device__ void finish(const Results& results) const {
    const Item& item = results.item;
    Quad rows[EIGHTS];
#pragma unroll
    for (int e = 0; e < EIGHTS; e++) {
      const float* totals = pool.totals[used_row(e)] + threadIdx.x % 4 * (ROW_LANES / 4);
      float some = totals[0];
#pragma unroll
      for (int i = 1; i < ROW_LANES / 4; i++) some += totals[i];
      some = warp_reduce<4>(some, Sum());
      rows[e] = Quad(is_empty ? MINUS_INFINITY : pool.peaks[used_row(e)], is_empty ? 0.f : some);
    }
    const auto quad = [&](int i) { return threadIdx.x / 32 * 2 * FRAGMENTS + (FP8 ? 4 * i + threadIdx.x % 4 : own_quad(i)); };
    const auto result = [&](int e, int i) {
      const float *even = sums[e / 2][2 * i] + e % 2 * 2, *odd = sums[e / 2][2 * i + 1] + e % 2 * 2;
      Quad found = rows[e];
      found.sums = FP8 ? float4{even[0], odd[0], even[1], odd[1]} : own_sums(sums[e / 2], e % 2, i);
      return found;
    };
    if (item.parts > 1) {
#pragma unroll
      for (int e = 0; e < EIGHTS; e++) {
        Mail* boxes = results.boxes(own_row(e)) + item.part * Results::PART_BOXES;
#pragma unroll
        for (int i = 0; i < FRAGMENTS / 2; i++) Mail(result(e, i)).post_if(own_row(e) < item.rows, boxes + quad(i));
      }
      return;
    }
#pragma unroll
    for (int e = 0; e < EIGHTS; e++) {
      const OutputRow finished = results.output(min(own_row(e), item.rows - 1));
#pragma unroll
      for (int i = 0; i < FRAGMENTS / 2; i++)
        finished.write_if(own_row(e) < item.rows, quad(i), result(e, i), finished.gates_of(quad(i)));
    }
  }

  // Joins run number `run` of the quads, if there is one, in a single pass with LANES on each quad.
  template <int LANES> __device__ static void join_run(const Results& results, int run) {
    constexpr int RUN = THREADS / LANES;
    const int quads = results.item.rows * QUADS;
    if (run * RUN < quads) results.join_quads<THREADS, LANES, RUN, 1, AT_ONCE>(0, run * RUN, quads, threadIdx.x);
  }

  // The block is number `place` from the last of the tile's partitions. While all blocks run at once, the
  // last ones join a share each, with as many lanes on a quad as that leaves. Otherwise one joins it all.
  __device__ static void join(const Results& results, int place, bool all_run) {
    constexpr int MOST_JOINERS = ceil_div(MULTIPROCESSORS / 2, KV_HEADS);  // so that waiting blocks leave SMs free
    const int parts = results.item.parts, quads = results.item.rows * QUADS;
    const int joiners = all_run ? min(parts, MOST_JOINERS) : 1;
    const auto suits = [&](int lanes) { return 2 * parts > AT_ONCE * lanes && joiners * THREADS >= quads * lanes; };
    if (suits(8)) return join_run<8>(results, place);
    if (suits(4)) return join_run<4>(results, place);
    if (suits(2)) return join_run<2>(results, place);
    if (joiners * THREADS >= quads) return join_run<1>(results, place);
    const int share = ceil_div(quads, joiners), begin = place * share, end = min(begin + share, quads);
    if (parts == 2) results.join_quads<THREADS, 1, USED_ROWS * QUADS, USED_ROWS <= 8 ? 2 : 5, 2>(0, begin, end, threadIdx.x);
    else results.join_quads<THREADS, 1, USED_ROWS * QUADS, USED_ROWS <= 8 ? 1 : 2, AT_ONCE>(0, begin, end, threadIdx.x);
  }
};
