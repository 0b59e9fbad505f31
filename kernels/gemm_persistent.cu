// x[tokens, k] through up to three bf16 matrices w_i[n_i, k], for many tokens. The epilogue and the GROUPS
// are those of gemm_tile.cuh, but k is never split and each n_i is a multiple of 8.
//
// There is one block for each SM. One warpgroup finds its tiles and keeps a ring filled, from one tile into the
// next. Two more multiply 64 of a tile's TOKENS each. They keep its results in registers, and store
// them during the first steps of the next, so neither loads nor stores leave the tensor cores idle.
//
// A tile has as many boxes of 16 weight rows as fill the last wave best, for the tokens of this launch.
// If GATED, they come from w0 and w1 in turn. The map of x has boxes of half a tile.
//
// Tiles are numbered back and forth across a band of tokens, so any two in a row have their tokens or their
// weights in common. A cluster takes two such, and each of its blocks fetches half of that for both.
#include "hopper.cuh"

constexpr int DEPTH = 64, MATH_THREADS = 256, COPY_WARPS = 4, COPY_REGISTERS = 40, MATH_REGISTERS = 232;
constexpr int BOX_ROWS = 16, FEWEST_BOXES = 4, MOST_BOXES = 16;
constexpr int BOX_BYTES = BOX_ROWS * DEPTH * 2, INPUT_BYTES = TOKENS * DEPTH * 2;
constexpr int PIECES = MOST_BOXES >> GATED;  // of a tile's results, with 16 columns each
constexpr int MOST_STAGES = STORING_STEPS;   // k has that many steps, so copies are at most one tile ahead
constexpr int BAND = 16 * TOKENS;            // whose rows of x stay in L2 while the weights pass
// A GELU is applied as the rounded results are stored, where the next tile's products hide its time.
constexpr bool ACTIVATES_LATE = !GATED && (ACTIVATION == GELU_TANH || ACTIVATION == GELU_ERF);
static_assert(TOKENS == 128 && PIECES % STORING_STEPS == 0, "two warpgroups, which store as much at each step");

__device__ constexpr bool is_width(int boxes) { return boxes % 2 == 0 || (!GATED && boxes > 8); }

// The tiles of the three matrices, one after another.
struct RowTiles {
  int outputs, first1, first2, count;

  __device__ RowTiles(int boxes, int n0, int n1, int n2)
      : outputs(boxes * BOX_ROWS >> GATED), first1(ceil_div(n0, outputs)), first2(first1 + ceil_div(n1, outputs)),
        count(GATED ? first1 : first2 + ceil_div(n2, outputs)) {}
};

// Each lane weighs one width. A tile takes the time of its rows, and of TILE_COST more for its x.
__device__ inline int choose_boxes(int tokens, int n0, int n1, int n2) {
  const int boxes = max(FEWEST_BOXES, MOST_BOXES - int(threadIdx.x % 32));
  const u32 waves = ceil_div(ceil_div(tokens, TOKENS) * RowTiles(boxes, n0, n1, n2).count, gridDim.x);
  const u32 cost = is_width(boxes) ? waves * (boxes * BOX_ROWS + TILE_COST) : ~0u;
  return MOST_BOXES - __reduce_min_sync(ALL_LANES, cost << 4 | MOST_BOXES - boxes) % 16;
}

// What the copying warps tell the others, under the barrier of a tile's first stage.
struct Tile {
  int matrix, n, first_row, group, first_token, tokens;  // one with n of zero ends the block
};

struct Barriers {
  Barrier filled[MOST_STAGES], drained[MOST_STAGES];
};

// A stage has x, and then the weights.
struct Ring {
  Barriers& barriers;
  u8* start;
  int stage_bytes, stages = min(MOST_STAGES, (SHARED_BYTES - 1024) / stage_bytes), at = 0, last = 0, phase = 0;

  __device__ u8* stage() const { return start + at * stage_bytes; }
  __device__ Barrier& done() const { return barriers.filled[at]; }
  __device__ void acquire() const { done().wait(phase); }
  __device__ void reserve() const { barriers.drained[at].wait(phase - 1); }
  // Both blocks write into each one's stages, so both are told.
  __device__ void release_last() const {
    if (threadIdx.x % 32 < 2) barriers.drained[last].arrive_in(threadIdx.x % 32);
  }
  __device__ void advance() {
    last = at;
    at = at + 1 == stages ? 0 : at + 1;
    phase ^= at == 0;
  }
};

// One lane's box of each stage. Of an operand that both blocks want, each copies every other box.
struct Box {
  const TensorMap* map;
  int row, offset;
  bool is_present, is_shared;

  __device__ void copy(const Ring& ring, int step) const {
    if (is_present && !is_shared) load_box(ring.stage() + offset, map, row, step * DEPTH, &ring.done(), l2_policy<false>());
    if (is_present && is_shared && threadIdx.x % 2 == blockIdx.x % 2)
      load_box_twice(ring.stage() + offset, map, row, step * DEPTH, &ring.done());
  }
};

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

// Where a lane's eight values of the first piece lie in the output, and how many columns there are from
// there to the tile's end. A lane past the last token has none.
struct Place {
  size_t start;
  int columns;
};

// A lane's share of a tile, as pairs of bf16.
struct Results {
  u32 pieces[PIECES][4] = {};
  bf16* to = nullptr;
  int columns = 0;

  __device__ void store(int piece) {
    u32(&own)[4] = pieces[piece];
    if constexpr (ACTIVATES_LATE) {
#pragma unroll
      for (u32& pair : own) pair = narrow_pair(ungated(ACTIVATION, widen(pair)), ungated(ACTIVATION, widen(pair >> 16)));
    }
    transpose_quad(own);
    if (16 * piece < columns) *reinterpret_cast<uint4*>(to + 16 * piece) = {own[0], own[1], own[2], own[3]};
  }

  // The next tile's residual takes the place of a piece that has been stored.
  __device__ void load(int piece, const bf16* residual, const Place& next) {
    uint4 got = {};
    if (16 * piece < next.columns) got = *reinterpret_cast<const uint4*>(residual + next.start + 16 * piece);
    u32(&own)[4] = pieces[piece];
    own[0] = got.x, own[1] = got.y, own[2] = got.z, own[3] = got.w;
  }
};

using Sums = float[MOST_BOXES * BOX_ROWS / 2];

// One step's products. Each width has an instruction of its own.
template <int FEWEST = FEWEST_BOXES, int MOST = MOST_BOXES>
__device__ inline void multiply(Sums& all_sums, int boxes, u64 inputs, u64 weights, bool adds) {
  if constexpr (FEWEST < MOST) {
    constexpr int MIDDLE = (FEWEST + MOST) / 2;
    if constexpr (!is_width(FEWEST)) multiply<FEWEST + 1, MOST>(all_sums, boxes, inputs, weights, adds);
    else if constexpr (!is_width(MOST)) multiply<FEWEST, MOST - 1>(all_sums, boxes, inputs, weights, adds);
    else if (boxes <= MIDDLE) multiply<FEWEST, MIDDLE>(all_sums, boxes, inputs, weights, adds);
    else multiply<MIDDLE + 1, MOST>(all_sums, boxes, inputs, weights, adds);
  } else {
    auto& sums = reinterpret_cast<float (&)[MOST * BOX_ROWS / 2]>(all_sums);
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < DEPTH / 16; i++) wgmma(sums, inputs + 2 * i, weights + 2 * i, i || adds);
    wgmma_commit();
  }
}

// The biases of this lane's two columns in fragment number `index` of the results.
__device__ inline float2 bias_of(const bf16* bias, const Tile& tile, int index) {
  const int column = tile.first_row + 8 * index + threadIdx.x % 4 * 2;
  const bool present = BIASED && bias && column < tile.n && (!GROUPS || tile.group < GROUPS);
  const u32 pair = present ? *reinterpret_cast<const u32*>(bias + tile.group * tile.n + column) : 0;
  return {widen(pair), widen(pair >> 16)};
}

__device__ inline void finish(Results& results, const Sums& sums, int outputs, const Tile& tile, const bf16* bias,
                              const bf16* up_bias, float scale, float limit, float beta) {
#pragma unroll
  for (int f = 0; f < 2 * PIECES; f++) {
    if (f % 8 == 0 && f && 8 * f >= outputs) break;
    const float2 biases = bias_of(bias, tile, f), up_biases = bias_of(GATED ? up_bias : nullptr, tile, f);
    const auto biased = [&](int at, float2 added) { return (BIASED ? sums[at] + (at % 2 ? added.y : added.x) : sums[at]) * scale; };
#pragma unroll
    for (int h = 0; h < 2; h++) {
      u32& pair = results.pieces[f / 2][f % 2 * 2 + h];
      float values[2];
#pragma unroll
      for (int i = 0; i < 2; i++) {
        const int at = (f / 2 << GATED) * 8 + f % 2 * 4 + 2 * h + i;
        values[i] = biased(at, biases);
        if constexpr (GATED) values[i] = gate(ACTIVATION, values[i], biased(at + 8, up_biases), limit);
        if constexpr (RESIDUAL) values[i] += beta * widen(pair >> 16 * i);
        if constexpr (!GATED && !ACTIVATES_LATE) values[i] = ungated(ACTIVATION, values[i]);
      }
      pair = narrow_pair(values[0], values[1]);
    }
  }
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
  __shared__ Barriers barriers;
  __shared__ Tile notes[2];
  if (threadIdx.x < MOST_STAGES) {
    barriers.filled[threadIdx.x].init(COPY_WARPS);
    barriers.drained[threadIdx.x].init(2 * MATH_THREADS / 32);
    publish_barriers();
  }
  if (threadIdx.x < 4) prefetch_map(threadIdx.x ? pick(threadIdx.x - 1, &w0, &w1, &w2) : &x);
  tokens = live_count(count, tokens);
  const int boxes = choose_boxes(tokens, n0, n1, n2), outputs = boxes * BOX_ROWS >> GATED;
  const int steps = ceil_div(k, DEPTH), warp = uniform_warp<MATH_THREADS + 128>(), lane = threadIdx.x % 32;
  Ring ring{barriers, dynamic + (-shared_address(dynamic) & 1023), INPUT_BYTES + boxes * BOX_BYTES};
  sync_cluster();
  wait_for_inputs();

  if (warp >= MATH_THREADS / 32) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(COPY_REGISTERS));
    // A warp starts its copies one after another, so the boxes are dealt out to all four, in twos.
    const int own = lane / 2 * 2 * COPY_WARPS + warp % COPY_WARPS * 2 + lane % 2;
    const bool leads = threadIdx.x == MATH_THREADS;
    const RowTiles row_tiles(boxes, n0, n1, n2);
    u32 turn = 0;
    const auto copy_tile = [&](int group, int first_token, int in_band, int across, int pair) {
      // The second block of an odd tile out repeats the first's, with no tokens.
      const int wanted = 2 * pair + blockIdx.x % 2, last = across * row_tiles.count - 1, number = min(wanted, last);
      const bool shares_weights = 2 * pair == last || (2 * pair + 1) % across != 0;
      const int row_tile = number / across, place = number % across;
      const int skipped = (row_tile % 2 ? across - 1 - place : place) * TOKENS;
      const int matrix = GATED ? 0 : (row_tile >= row_tiles.first1) + (row_tile >= row_tiles.first2), n = pick(matrix, n0, n1, n2);
      const int first_row = (row_tile - pick(matrix, 0, row_tiles.first1, row_tiles.first2)) * outputs;
      // The last group has no matrix. Boxes outside their tensors are zeros, which give it its zeros.
      const int token = GROUPS && group == GROUPS ? -TOKENS : first_token + skipped;
      const Box box = own < MOST_BOXES
          ? Box{pick(GATED ? own % 2 : matrix, &w0, &w1, &w2), group * n + first_row + (own >> GATED) * BOX_ROWS,
                INPUT_BYTES + own * BOX_BYTES, own < boxes, shares_weights}
          : Box{&x, token + own % 2 * TOKENS / 2, own % 2 * INPUT_BYTES / 2, own == MOST_BOXES + 4 || own == MOST_BOXES + 7, !shares_weights};
      ring.reserve();
      if (leads) notes[turn % 2] = {matrix, n, first_row, group, first_token + skipped, wanted > last ? 0 : in_band - skipped};
      turn++;
#pragma unroll 1
      for (int step = 0; step < steps; step++, ring.advance()) {
        ring.reserve();
        if (lane == 0) ring.done().arrive_expecting(leads ? ring.stage_bytes : 0);
        box.copy(ring, step);
        __syncwarp();  // no lane may fall a whole phase behind
      }
    };
    for_pairs(row_tiles.count, tokens, group_rows, group_offsets, GROUPS ? GROUPS + (targets != nullptr) : 1, most_rows, copy_tile);
    if (lane) return;
    ring.reserve();
    if (leads) notes[turn % 2].n = 0;
    ring.done().arrive();
    // The other block's last arrivals must find this one still there.
    for (int stage = 1; stage < ring.stages; stage++) {
      ring.advance();
      ring.reserve();
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(MATH_REGISTERS));
    Results results;
    Sums sums = {};
    for (u32 turn = 0;; turn++) {
      ring.acquire();
      const Tile tile = notes[turn % 2];
      __syncwarp();  // two lanes release the stage, and with it the note, for all
      if (!__shfl_sync(ALL_LANES, tile.n, 0)) break;
      const int token = warp * 16 + lane / 4 + lane % 2 * 8, column = lane % 4 / 2 * 8;
      const int out_row = GROUPS && targets && token < tile.tokens ? targets[tile.first_token + token] : tile.first_token + token;
      const Place place{size_t(out_row) * tile.n + tile.first_row + column,
                        token < tile.tokens ? min(outputs, tile.n - tile.first_row) - column : 0};
      pin(sums);
#pragma unroll 1
      for (int step = 0; step < steps; step++) {
        const u64 inputs = swizzled_operand(ring.stage() + warp / 4 * INPUT_BYTES / 2);
        const u64 weights = swizzled_operand(ring.stage() + INPUT_BYTES);
        ring.acquire();
        multiply(sums, boxes, inputs, weights, step > 0);
        wgmma_wait<1>();
        if (step > 0) ring.release_last();
        ring.advance();
        if (step >= STORING_STEPS) continue;
#pragma unroll
        for (int piece = 0; piece < PIECES; piece++)
          if (piece * STORING_STEPS / PIECES == step) results.store(piece);
#pragma unroll
        for (int piece = 0; piece < PIECES && RESIDUAL; piece++)
          if (step == STORING_STEPS - 1) results.load(piece, residual, place);
      }
      results.to = pick(tile.matrix, out0, out1, out2) + place.start;
      results.columns = place.columns;
#pragma unroll
      for (int piece = 0; piece < PIECES && RESIDUAL; piece++) {
        transpose_quad(results.pieces[piece]);
        pin(results.pieces[piece]);
      }
      const bf16* bias = pick(tile.matrix, bias0, bias1, bias2);
      if (const int at = tile.first_row + 8 * lane; BIASED && at < tile.n && (!GROUPS || tile.group < GROUPS)) {
        if (bias) prefetch_l1(bias + tile.group * tile.n + at);
        if (GATED && bias1) prefetch_l1(bias1 + tile.group * tile.n + at);
      }
      wgmma_wait<0>();
      pin(sums);
      ring.release_last();
      finish(results, sums, outputs, tile, bias, bias1, scale, limit, beta);
    }
#pragma unroll
    for (int piece = 0; piece < PIECES; piece++) results.store(piece);
  }
}
