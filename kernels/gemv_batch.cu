// The product of gemv_epilogue.cuh for a few tokens, which take the columns of `mma`. As in gemv_ring,
// a block's warps take turns along K, and each streams its warp tiles through a ring of STAGES of its
// own. They join their sums after each pass of PASS_TILES tiles, while the rings go on filling.
//
// A dense product's grid is (shares of PAIRS, runs of COLUMNS tokens). If STACKED, the tiles of all the
// segments of route_segments.cuh are dealt out evenly to the blocks, so each distinct expert is read
// once. Each route has a row of the output. If WEIGHED it also has a row of x, and its result takes the
// route's weight. If ROUTED, every block works the routes out from the router's logits. SETTLED routes
// are read before the wait, as in gemv_ring. Until others come, a block makes up to so many `guesses`.
#include "gemv_tiles.cuh"
#include "route_segments.cuh"
#include "token_columns.cuh"

constexpr int ROUNDS = ceil_div(SPANS, WARPS);
constexpr int COLUMN_PAIRS = COLUMNS / 2, PASS_PAIRS = 8 * PASS_TILES;
constexpr int RESULTS = ceil_div(COLUMN_PAIRS * PASS_PAIRS, THREADS);  // fragments that a thread finishes
constexpr bool WAITS_FIRST = STACKED && !SETTLED;
static_assert(WARPS <= SPANS && (!STACKED || (PAIRS == 8 && EPILOGUE != ROTARY)), "see through_columns");

struct Shared {
  Stage rings[WARPS][STAGES];
  float4 sums[WARPS][PASS_TILES][COLUMN_PAIRS][8];  // accumulator fragments
  uint4 gains[NORM ? SPANS : 1][32];
  float2 squares[WARPS][COLUMN_PAIRS];
  Rotation ropes[EPILOGUE == ROTARY ? PAIRS : 1][COLUMNS];
  int slots[COLUMNS];
  float factors[COLUMNS];  // of each column's results
  u16 routes[WARPS][COLUMNS];
  RouteSegments segments;
  Guesses guesses;
};
static_assert(SHARED_BYTES >= sizeof(Shared), "the planner sizes shared memory");

struct Operands {
  const bf16* x;
  Matrix matrices[3];
  const bf16* biases[3];
  void* outs[3];
  const bf16* residual;
  const float* routing;
  float scale, limit, epsilon;
  const int* positions;
  const float* frequencies;
  float factor;
  const int* slots;
  int slot_count;
  float key_scale, value_scale;
  NextWeights next_weights;
};

// A warp's place among its warp tiles. In each pass it takes its spans in turn, each for all tiles.
struct Cursor {
  int pass = 0, tile = 0, span, stage = 0;

  __device__ void advance(int tiles) {
    stage = stage + 1 == STAGES ? 0 : stage + 1;
    if (++tile < min(pass + PASS_TILES, tiles) || ROUNDS == 1 || pass >= tiles) return;
    span += WARPS;
    if (span >= SPANS) {
      span %= WARPS;
      pass += PASS_TILES;
    }
    tile = pass;
  }
};

// Two columns of a pair of rows, and what is added to them. Loads queue behind the rings', so those
// are asked for a whole pass early, if registers allow.
struct Result {
  Packed<2> bias = {}, residuals[2] = {};
};

// What follows from this is worked out again, and takes no registers while the products run.
__device__ inline u32 fresh_thread_index() {
  u32 index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// The first `tile_count` tiles of `share`, for one segment. A dense product's has adjacent rows of x.
template <int COLUMN_TILES = ceil_div(COLUMNS, 8)>
__device__ inline void multiply_run(Shared& shared, const Operands& o, const Share& share, int tile_count,
                                    const Segment& segment, u32 pace = 0) {
  using Columns = TokenColumns<COLUMN_TILES>;
  const int warp = uniform_warp<THREADS>(), lane = threadIdx.x % 32;
  const bool has_matrix = !STACKED || segment.expert < EXPERTS;
  PairTiles tiles(share, o.matrices[0], o.matrices[1], o.matrices[2]);
  if constexpr (HOLDS_ADDRESSES) tiles.hold();
  Cursor ahead{.span = warp};  // a whole ring ahead, so its stage is also the next to be used
  const auto fetch = [&] {
    if (ahead.tile < tile_count && has_matrix)
      tiles.fetch(shared.rings[warp][ahead.stage], tiles.rows(segment.expert, ahead.tile), ahead.span);
    commit_copies();
    ahead.advance(tile_count);
  };
  // These reads go first: behind the ring's, they would return only once memory had fallen idle.
#pragma unroll 1
  for (u32 i = threadIdx.x; EPILOGUE == ROTARY && i < PAIRS * COLUMNS; i += THREADS) {
    const int pair = i / COLUMNS, column = i % COLUMNS, token = segment.first_rank + min(column, segment.size - 1);
    Finisher finisher(share, pair, true);
    finisher.find_rotation(o.positions + token, o.frequencies, o.factor, o.slots + token);
    shared.ropes[pair][column] = finisher.rope;
    if (pair == 0) shared.slots[column] = finisher.slot;
  }
  // What has to come after the wait must not queue behind a whole ring.
  constexpr int EARLY_STAGES = WAITS_FIRST ? 1 : STAGES;
  const Pace turns{pace};
#pragma unroll 1
  for (int stage = 0; stage < EARLY_STAGES; stage++) {
    if constexpr (!STACKED) turns.wait_for_turn(stage, warp);
    fetch();
  }

  if constexpr (STACKED) shared.segments.list(segment, shared.routes[warp]);
  const auto out_row = [&](int column) -> int {
    column = min(column, segment.size - 1);
    return STACKED ? shared.routes[warp][column] : segment.first_rank + column;
  };
  const bf16* inputs[COLUMN_TILES];
#pragma unroll
  for (int n = 0; n < COLUMN_TILES; n++)
    inputs[n] = o.x + size_t(out_row(Columns::token(n)) / (STACKED && !WEIGHED ? SELECTED : 1)) * K;
  if constexpr (!WAITS_FIRST) wait_for_inputs();
  Columns columns, next;
  next.load(inputs, warp);
#pragma unroll 1
  for (int stage = EARLY_STAGES; stage < STAGES; stage++) fetch();
  if (WEIGHED && threadIdx.x < COLUMNS) {
    const int route = out_row(threadIdx.x);
    shared.factors[threadIdx.x] = !has_matrix ? 0.f : ROUTED ? shared.segments.weights[route] : o.routing[route];
  }

  const auto take_columns = [&](int span, bool is_first_pass) {
    columns = next;
    if constexpr (NORM) {
      wait_for_copies<STAGES>();  // the gains
      __syncwarp();
      const auto squares = columns.apply_norm(shared.gains[span]);
#pragma unroll
      for (int n = 0; n < COLUMN_TILES; n++) {
        float& kept = reinterpret_cast<float*>(shared.squares[warp])[Columns::token(n)];
        if (is_first_pass && lane % 4 == 0 && lane / 4 < COLUMNS) kept = span == warp ? squares.at[n] : kept + squares.at[n];
      }
    }
    columns.prepare();
  };
  if constexpr (ROUNDS == 1) take_columns(warp, true);

#pragma unroll 1
  for (int pass = 0; pass < tile_count; pass += PASS_TILES) {
    const int pass_end = min(pass + PASS_TILES, tile_count);
    u32 thread = fresh_thread_index();
    const auto pair_of = [&](int r) { return (r * THREADS + thread) % PASS_PAIRS; };
    const auto column_of = [&](int r) { return (r * THREADS + thread) / PASS_PAIRS * 2; };
    const auto finisher_of = [&](int r, int c) {
      return Finisher(share, 8 * pass + pair_of(r), pass + pair_of(r) / 8 < pass_end && column_of(r) + c < segment.size);
    };
    Result results[RESULTS];
    const auto load_results = [&] {
#pragma unroll
      for (int r = 0; r < RESULTS; r++) {
        if (has_matrix) results[r].bias = finisher_of(r, 0).biases(o.biases[0], o.biases[1], o.biases[2], segment.expert);
#pragma unroll
        for (int c = 0; c < 2; c++)
          results[r].residuals[c] = finisher_of(r, c).residuals(o.residual + size_t(out_row(column_of(r) + c)) * N0);
      }
    };
    constexpr bool HAS_ROOM = COLUMNS <= 8 || !RESIDUAL;
    if constexpr (HAS_ROOM) load_results();

#pragma unroll 1
    for (int span = warp; span < SPANS && has_matrix; span += WARPS) {
      if constexpr (ROUNDS > 1) {
        if (!PREFETCHES && (span != warp || pass)) next.load(inputs, span);
        take_columns(span, pass == 0);
        const bool wraps = span + WARPS >= SPANS;
        if (PREFETCHES && (!wraps || pass_end < tile_count)) next.load(inputs, wraps ? warp : span + WARPS);
      }
#pragma unroll 1
      for (int tile = pass; tile < pass_end; tile++) {
        wait_for_copies<STAGES - 1>();
        __syncwarp();  // lanes read what others copied
        if (!STACKED && tile == tile_count - 1 && span + WARPS >= SPANS && blockIdx.y == 0) o.next_weights.prefetch();
        float sums[COLUMN_TILES][4];
        const TileRows rows = tiles.rows(segment.expert, tile);
        columns.multiply(sums, shared.rings[warp][ahead.stage], tiles.skew(rows, 0), tiles.skew(rows, 1));
        __syncwarp();  // every lane is done with the stage
        fetch();
#pragma unroll
        for (int n = 0; n < COLUMN_TILES; n++) {
          if (lane % 4 >= COLUMN_PAIRS) continue;
          float4& kept = shared.sums[warp][tile - pass][4 * n + lane % 4][(lane / 4) ^ (lane % 4 * 2)];
          float4 sum = {sums[n][0], sums[n][1], sums[n][2], sums[n][3]};
          if (ROUNDS > 1 && span != warp) sum = {sum.x + kept.x, sum.y + kept.y, sum.z + kept.z, sum.w + kept.w};
          kept = sum;
        }
      }
      if (ROUNDS == 1) break;
    }
    thread = fresh_thread_index();
    if constexpr (!HAS_ROOM) load_results();
    __syncthreads();

#pragma unroll
    for (int r = 0; r < RESULTS; r++) {
      const int pair = pair_of(r), column_pair = column_of(r) / 2;
      if (!finisher_of(r, 0).active) continue;
      float upper[2] = {}, lower[2] = {}, squares[2] = {};
#pragma unroll(STACKED || TILES > PASS_TILES ? 4 : WARPS)  // a further pass keeps x in registers
      for (int w = 0; w < WARPS; w++) {
        if (!has_matrix) break;
        const float4 part = shared.sums[w][pair / 8][column_pair][(pair % 8) ^ (column_pair % 4 * 2)];
        const float2 part_squares = NORM ? shared.squares[w][column_pair] : float2{};
        upper[0] += part.x;
        upper[1] += part.y;
        lower[0] += part.z;
        lower[1] += part.w;
        squares[0] += part_squares.x;
        squares[1] += part_squares.y;
      }
#pragma unroll
      for (int c = 0; c < 2; c++) {
        const Result& result = results[r];
        const float norm = NORM && has_matrix ? rsqrtf(squares[c] / K + o.epsilon) : 1.f;
        const int column = column_of(r) + c;
        Finisher finisher = finisher_of(r, c);
        if constexpr (EPILOGUE == ROTARY) {
          finisher.rope = shared.ropes[8 * pass + pair][column];
          finisher.slot = shared.slots[column];
        }
        finisher.finish(upper[c] * norm + widen(result.bias.at[0]), lower[c] * norm + widen(result.bias.at[1]),
                        result.residuals[c], share.of(0, o.outs[0], o.outs[1], o.outs[2]), out_row(column),
                        WEIGHED ? shared.factors[column] : o.scale, o.limit, o.slot_count, o.key_scale, o.value_scale);
      }
    }
    if (!STACKED && (TILES <= PASS_TILES || pass_end == tile_count)) break;
    __syncthreads();  // the sums are written again
  }
}

// This block's tiles of one kind of segment. Blocks get equal shares of the work. The narrow segments'
// comes first. A tile of the others takes a quarter longer, or an eighth where unpacking is most of it.
template <bool NARROW> __device__ inline void multiply_segments(Shared& shared, const Operands& o) {
  constexpr u32 NARROW_WORK = 8, WIDE_WORK = !NARROWS ? 1 : FP4 ? 9 : 10;
  const RouteSegments& segments = shared.segments;
  const u32 narrow = segments.count<true>() * ALL_SHARES * NARROW_WORK;
  const u32 work = narrow + segments.count<false>() * ALL_SHARES * WIDE_WORK;
  const auto tiles_before = [&](u32 block) {
    const u32 before = block * (work / gridDim.x) + block * (work % gridDim.x) / gridDim.x;
    return NARROW ? min(before, narrow) / NARROW_WORK : (max(before, narrow) - narrow) / WIDE_WORK;
  };
  const u32 end = tiles_before(blockIdx.x + 1);
#pragma unroll 1
  for (u32 tile = tiles_before(blockIdx.x); tile < end;) {
    const Share share(tile % ALL_SHARES);
    const int tile_count = min(end - tile, share.tiles_left());
    multiply_run<NARROW ? 1 : ceil_div(COLUMNS, 8)>(shared, o, share, tile_count, segments.find<NARROW>(tile / ALL_SHARES));
    tile += tile_count;
  }
}

extern "C" __global__ __launch_bounds__(THREADS, MIN_BLOCKS) void gemv_batch(
    const bf16* x, const u8* w0, const u8* w1, const u8* w2,
    const u8* scales0, const u8* scales1, const u8* scales2,
    const u8* mins0, const u8* mins1, const u8* mins2,
    const bf16* bias0, const bf16* bias1, const bf16* bias2, void* out0, void* out1, void* out2,
    const bf16* residual, float scale, float limit, const bf16* norm_weight, float epsilon,
    const int* positions, const float* frequencies, float factor,
    const int* slots, int slot_count, float key_scale, float value_scale,
    const float* logits, const bf16* logit_bias, const float* choice_bias, const float* expert_scales, float routing_scale,
    const int* ids, const float* routing, const int* count, int tokens, int pace, int guesses,
    const u8* next_w, const u8* next_scales, const u8* next_mins, int code_share, int scale_share) {
  if constexpr (!WAITS_FIRST) let_next_kernel_start();
  extern __shared__ __align__(16) u8 dynamic[];
  Shared& shared = *reinterpret_cast<Shared*>(dynamic);
  const Operands operands{x, {{w0, scales0, mins0}, {w1, scales1, mins1}, {w2, scales2, mins2}}, {bias0, bias1, bias2},
                          {out0, out1, out2}, residual, routing, scale, limit, epsilon,
                          positions, frequencies, factor, slots, slot_count, key_scale, value_scale,
                          {{next_w, next_scales, next_mins}, code_share, scale_share}};
  for (int span = uniform_warp<THREADS>(); NORM && span < SPANS; span += WARPS) {
    const int column = span * SPAN + threadIdx.x % 32 * 8;
    copy_chunk<true>(reinterpret_cast<u8*>(&shared.gains[span][threadIdx.x % 32]),
                     reinterpret_cast<const u8*>(norm_weight + min(column, K - 8)), column < K ? 16 : 0);
  }
  commit_copies();
  tokens = live_count(count, tokens);

  if constexpr (STACKED) {
    if (threadIdx.x == 0) shared.guesses.are_over = 0;
    shared.segments.clear();
    if constexpr (WAITS_FIRST) {
      shared.guesses.ask_and_wait(operands.matrices[0], operands.matrices[1], guesses, pace);
      let_next_kernel_start();
    }
    shared.segments.fill(ids, {logits, logit_bias, choice_bias, expert_scales, routing_scale}, tokens);
    if constexpr (NARROWS) multiply_segments<true>(shared, operands);
    multiply_segments<false>(shared, operands);
  } else if (const int first = blockIdx.y * COLUMNS; first < tokens) {
    const Share share(blockIdx.x);
    multiply_run(shared, operands, share, min(TILES, share.tiles_left()), {0, first, min(COLUMNS, tokens - first)}, pace);
  }
  wait_for_copies<0>();
  wait_for_inputs();  // blocks without work wait too
}
