// Attention of ROWS queries over tiles of TILE keys and values, of DIM and VALUE_DIM, on wgmma.
// Each of WARPGROUPS takes 64 queries, and a further warpgroup keeps rings of STAGES tiles filled. A tile
// in shared memory is a run of panels, each with 64 dims of all its tokens as swizzled rows of 128
// bytes.
#pragma once
#include "attention_softmax.cuh"
#include "hopper.cuh"

constexpr int PANEL_DIMS = 64, PANEL_ROW_BYTES = 2 * PANEL_DIMS;
constexpr int MATH_THREADS = 128 * WARPGROUPS;
static_assert(ROWS == 64 * WARPGROUPS && (WARPGROUPS == 2 || WARPGROUPS == 3), "see share_registers");

// The copying warpgroup hands most of its registers to the others.
template <bool COPIES> __device__ inline void share_registers() {
  constexpr int MATH = WARPGROUPS == 3 ? 160 : DIM > 256 ? 208 : HOLDS_QUERIES && DIM > 96 ? 224 : 216;
  constexpr int COPY = WARPGROUPS == 3 ? 32 : 504 - 2 * MATH;
  if constexpr (COPIES) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(COPY));
  else asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(MATH));
}

template <int DIMS, int TOKENS> using Panels = u8[ceil_div(DIMS, PANEL_DIMS)][TOKENS][PANEL_ROW_BYTES];
using RowSums = OnlineSoftmax<VALUE_DIM / 8>;
using Scores = float[TILE / 8][4];
using Weights = u32[TILE / 16][4];

struct Tiles {
  Panels<DIM, ROWS> queries;
  Panels<DIM, TILE> keys[STAGES];
  Panels<VALUE_DIM, TILE> values[STAGES];
};

// Copies tokens from a map of [tokens, heads, dim], with zeros past the end of the head.
template <class Tile>
__device__ inline void load_panels(Tile& to, int row, const TensorMap* map, int token, int head, Barrier* done) {
#pragma unroll
  for (int p = 0; p < sizeof(to) / sizeof(to[0]); p++)
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4}], [%5];"
                 :: "r"(shared_address(to[p][row])), "l"(map), "r"(p * PANEL_DIMS), "r"(head), "r"(token),
                    "r"(shared_address(done)) : "memory");
}

// Guards COUNT buffers that are used in rotation. Uses are numbered from the kernel's start.
template <int COUNT> struct Ring {
  Barrier filled[COUNT], drained[COUNT];

  __device__ void init(int fillers) {
    for (int s = 0; s < COUNT; s++) {
      filled[s].init(fillers);
      drained[s].init(MATH_THREADS / 32);
    }
  }
  __device__ void reserve(u32 use) {
    if (use >= COUNT) drained[use % COUNT].wait(use / COUNT - 1);
  }
  __device__ Barrier* done(u32 use) { return filled + use % COUNT; }
  __device__ void acquire(u32 use) { done(use)->wait(use / COUNT); }
  __device__ void release(u32 use) {
    __syncwarp();  // one lane speaks for the reads of all
    if (threadIdx.x % 32 == 0) drained[use % COUNT].arrive();
  }
};

struct Rings {
  Ring<1> queries;
  Ring<STAGES> keys, values;

  __device__ void init(int query_fillers, int fillers) {
    queries.init(query_fillers);
    keys.init(fillers);
    values.init(fillers);
    publish_barriers();
  }
};

template <class T, int COUNT> __device__ inline void pin_fragments(T (&fragments)[COUNT][4]) {
#pragma unroll
  for (auto& fragment : fragments) pin(fragment);
}

// Fragments as the one run of sums that wgmma takes.
template <int COUNT> __device__ inline auto& flat(float (&fragments)[COUNT][4]) {
  return reinterpret_cast<float (&)[4 * COUNT]>(fragments);
}

// Where 16-byte chunk number `chunk` of a row lies.
template <class Tile> __device__ inline u8* chunk_in(Tile& tile, u32 row, u32 chunk) {
  return tile[chunk / 8][row] + ((chunk ^ row) % 8) * 16;
}

// A warpgroup's queries. Where it HOLDS_QUERIES in registers, wgmma reads less shared memory.
struct Queries {
  static constexpr int STEPS = ceil_div(DIM, 16);
  u64 operand;
  u32 held[STEPS][4];

  __device__ Queries(Panels<DIM, ROWS>& tile, int warpgroup) : operand(swizzled_operand(tile[0][64 * warpgroup])) {
    const int row = threadIdx.x / 32 * 16 + threadIdx.x % 16;
#pragma unroll
    for (int step = 0; step < STEPS && HOLDS_QUERIES; step++)
      load_matrices(held[step], chunk_in(tile, row, 2 * step + threadIdx.x % 32 / 16));
  }

  __device__ void start_scores(Scores& scores, const Panels<DIM, TILE>& tile) const {
    const u64 keys = swizzled_operand(tile);
    wgmma_begin();
    multiply<false>(scores, keys, 0);
#pragma unroll
    for (int step = 1; step < STEPS; step++) multiply<true>(scores, keys, step);
    wgmma_commit();
  }

  template <bool ADD> __device__ void multiply(Scores& scores, u64 keys, int step) const {
    // Operands count in 16 bytes, and a panel has four steps of 16 dims.
    const auto offset = [&](int tokens) { return step / 4 * tokens * PANEL_ROW_BYTES / 16 + step % 4 * 2; };
    if constexpr (HOLDS_QUERIES) wgmma<ADD>(flat(scores), held[step], keys + offset(TILE));
    else wgmma(flat(scores), operand + offset(ROWS), keys + offset(TILE), ADD);
  }
};

__device__ inline void start_sums(float (&sums)[VALUE_DIM / 8][4], Weights& weights, const Panels<VALUE_DIM, TILE>& tile) {
  // Values are read transposed, so their operand also says how far apart the panels are.
  const u64 values = (swizzled_operand(tile) & ~(0x3fffull << 16)) | (u64(sizeof(tile[0]) / 16) << 16);
  pin_fragments(sums);
  pin_fragments(weights);
  wgmma_begin();
#pragma unroll
  for (int step = 0; step < TILE / 16; step++)
    wgmma<true, true>(flat(sums), weights[step], values + step * PANEL_ROW_BYTES);
  wgmma_commit();
}

// Runs a warpgroup's queries, which it has acquired, over `steps` tiles, one or more, from use
// `first` of the rings. look(step) runs while a tile's products are in flight,
// and adjust(step, scores) then caps and masks them. The softmax starts empty, unless it RESUMES.
//
// The softmax of one tile is worked out while the product with the values before is in flight.
template <bool RESUMES, class Look, class Adjust>
__device__ inline void attend_tiles(RowSums& softmax, Tiles& tiles, Rings& rings, int warpgroup,
                                    u32 first, int steps, float scale, Look look, Adjust adjust) {
  const Queries queries(tiles.queries, warpgroup);
  Scores scores;
  Weights weights;
  float shrink[2];
  const auto weigh = [&](int step) {
    pin_fragments(scores);
    adjust(step, scores);
    rings.keys.release(first + step);
    if (step == (HOLDS_QUERIES ? 0 : steps - 1)) rings.queries.release(0);
#pragma unroll
    for (int h = 0; h < 2; h++) shrink[h] = softmax.weigh_row(h, scores, scale);
    pin_fragments(scores);
    // Here, since its loop stops ptxas from lifting the next wait for products above the softmax.
    rings.values.acquire(first + step);
  };
  const auto rescale = [&] {
    softmax.rescale(0, shrink[0]);
    softmax.rescale(1, shrink[1]);
  };
  const auto keep_weights = [&] {
#pragma unroll
    for (int i = 0; i < TILE / 16; i++) narrow_weights(weights[i], scores[2 * i], scores[2 * i + 1]);
  };
  const auto finish_sums = [&](int step) {
    wgmma_wait<0>();
    pin_fragments(softmax.sums);
    pin_fragments(weights);
    rings.values.release(first + step);
  };

  rings.keys.acquire(first);
  queries.start_scores(scores, tiles.keys[first % STAGES]);
  look(0);
  wgmma_wait<0>();
  weigh(0);
  if constexpr (RESUMES) rescale();
  keep_weights();
#pragma unroll 1
  for (int step = 1; step < steps; step++) {
    rings.keys.acquire(first + step);
    queries.start_scores(scores, tiles.keys[(first + step) % STAGES]);
    start_sums(softmax.sums, weights, tiles.values[(first + step - 1) % STAGES]);
    look(step);
    wgmma_wait<1>();
    weigh(step);
    finish_sums(step - 1);
    rescale();
    keep_weights();
  }
  start_sums(softmax.sums, weights, tiles.values[(first + steps - 1) % STAGES]);
  finish_sums(steps - 1);
}
