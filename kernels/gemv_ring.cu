// The product of gemv_epilogue.cuh for matrices of formats.cuh, dense or stacked as EXPERTS.
// A block takes tiles of eight pairs. Its warps take turns along K, and each streams its warp tiles
// through a ring of STAGES of its own, so nothing joins them until the end. The first `wave` of a dense
// product's blocks fill their rings at a `pace`.
//
// With experts, the grid's y counts routes, SELECTED a token. If SUMMED it counts tokens: a token's
// routes have an input each and lie end to end along K. If ROUTED, every block works the routes out
// from the router's logits; else it reads them.
#include "branch.cuh"
#include "gemv_tiles.cuh"
#include "route.cuh"

constexpr int ALL_SPANS = SPANS * (SUMMED ? SELECTED : 1);
constexpr int ITEMS = ceil_div(ALL_SPANS, WARPS) * TILES;
static_assert(TILES <= WARPS && WARPS <= ALL_SPANS, "a warp finishes each tile");

struct Shared {
  Stage rings[WARPS][STAGES];
  uint4 inputs[WARPS][32];
  float sums[WARPS][TILES][16];
  float squares[WARPS][32];  // these three wait here, since the loop has no registers to spare
  Rotation ropes[PAIRS];
  int slot;
  Route routes[32];
};
static_assert(SHARED_BYTES >= sizeof(Shared), "the planner sizes shared memory");

// A lane's share of one span of a vector: four of the pairs that `far_pair` gives.
struct Eighth {
  uint2 low = {}, high = {};

  __device__ static int first_column(int span) { return span * SPAN + threadIdx.x % 32 / 4 * 32 + threadIdx.x % 4 * 4; }

  __device__ void load(const bf16* vector, int span) {
    const int column = first_column(span);
    *this = {};
    if (K % SPAN == 0 || column < K) low = *reinterpret_cast<const uint2*>(vector + column);
    if (K % SPAN == 0 || column + 16 < K) high = *reinterpret_cast<const uint2*>(vector + column + 16);
  }

  __device__ void join(const bf16* branch, const bf16* weight, float factor, float scalar, bf16* joined, int span) {
    Eighth b, g;
    b.load(branch, span);
    g.load(weight, span);
    low = {join_branch(low.x, b.low.x, g.low.x, factor, scalar), join_branch(low.y, b.low.y, g.low.y, factor, scalar)};
    high = {join_branch(high.x, b.high.x, g.high.x, factor, scalar), join_branch(high.y, b.high.y, g.high.y, factor, scalar)};
    const int column = first_column(span);
    if (blockIdx.x == 0 && column < K) *reinterpret_cast<uint2*>(joined + column) = low;
    if (blockIdx.x == 0 && column + 16 < K) *reinterpret_cast<uint2*>(joined + column + 16) = high;
  }

  __device__ u32 pair(int i) const {
    return __byte_perm(i < 2 ? low.x : low.y, i < 2 ? high.x : high.y, i % 2 ? 0x7632 : 0x5410);
  }
};

// One span of x as the right operand of `mma`. With t = lane % 4, a lane holds fragment t of its
// rows. Columns 2t and 2t + 1 get the halves of that fragment of x, and zeros for the other lanes'
// fragments. So each lane receives the sums over its own values, and can apply their scales.
struct Input {
  u32 pairs[16] = {};
  float totals[2];  // of x over each half, which the mins multiply

  __device__ void prepare(const Eighth& x, const Eighth& gain, uint4* exchange, float& all_squares) {
    const int lane = threadIdx.x % 32, t = lane % 4;
    u32 own[4];
    float total = 0, squares = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      u32 pair = x.pair(i);
      if constexpr (NORM) {  // the norm's scalar factor commutes with the product, and comes last
        squares += widen(pair) * widen(pair) + widen(pair >> 16) * widen(pair >> 16);
        pair = apply_gains<NORM_OFFSET>(pair, gain.pair(i));
      }
      total += widen(pair) + widen(pair >> 16);
      const int lift = LIFT - (AFFINE ? Fragment::position(4 * t + i) : 0);
      own[i] = PACKED ? multiply_pairs(pair, powers_of_two(lift, lift)) : pair;
    }
    if constexpr (NORM) all_squares += squares;
    exchange[lane] = {own[0], own[1], own[2], own[3]};
    __syncwarp();
    if (lane / 8 == t) {
#pragma unroll
      for (int i = 0; i < 4; i++) reinterpret_cast<uint4*>(pairs)[i] = exchange[lane - t + i];
    }
    total = warp_reduce<4>(total, Sum());
    for (int half = 0; half < 2; half++) totals[half] = __shfl_sync(ALL_LANES, total, 8 * t + 4 * half);
  }

  __device__ float2 times(const Fragment& upper, const Fragment& lower) const {
    float sums[2][4] = {};
#pragma unroll
    for (int i = 0; i < 16; i += 2) {
#pragma unroll
      for (int h = 0; h < 2; h++)
        mma(sums[h], {upper.far_pair(h, i), lower.far_pair(h, i), upper.far_pair(h, i + 1), lower.far_pair(h, i + 1)},
            pairs[i], pairs[i + 1]);
    }
    const auto total = [&](const Fragment& row, float first, float second) {
      const float scaled = (row.scale[0] * first + row.scale[1] * second) * power_of_two(PACKED ? -CODE_EXPONENT - LIFT : 0);
      return AFFINE ? scaled + row.min_value[0] * totals[0] + row.min_value[1] * totals[1] : scaled;
    };
    return {total(upper, sums[0][0], sums[1][1]), total(lower, sums[0][2], sums[1][3])};
  }
};

// A block of over 512 threads keeps to 64 registers, which leaves room for one of the next kernel.
extern "C" __global__ __launch_bounds__(THREADS > 512 ? 1024 : THREADS, MIN_BLOCKS) void gemv_ring(
    const bf16* x, const u8* w0, const u8* w1, const u8* w2,
    const u8* scales0, const u8* scales1, const u8* scales2,
    const u8* mins0, const u8* mins1, const u8* mins2,
    const bf16* bias0, const bf16* bias1, const bf16* bias2, void* out0, void* out1, void* out2,
    const bf16* residual, float scale, float limit, const bf16* norm_weight, float epsilon,
    const bf16* branch, const bf16* branch_weight, float branch_epsilon, const bf16* branch_scalar, bf16* joined,
    const int* positions, const float* frequencies, float factor,
    const int* slots, int slot_count, float key_scale, float value_scale,
    const float* logits, const bf16* logit_bias, const float* choice_bias, const float* expert_scales, float routing_scale,
    const int* ids, const float* routing, const int* count, int tokens, int pace, int wave,
    const u8* next_w, const u8* next_scales, const u8* next_mins, int code_share, int scale_share) {
  extern __shared__ __align__(16) u8 dynamic[];
  Shared& shared = *reinterpret_cast<Shared*>(dynamic);
  const int warp = uniform_warp<THREADS>(), lane = threadIdx.x % 32;
  const Share share(blockIdx.x);
  const int token = !STACKED ? 0 : SUMMED ? blockIdx.y : blockIdx.y / SELECTED;
  const size_t out_row = STACKED ? blockIdx.y : 0;

  // Experts' weights cannot be fetched until the routes are known. A kernel that has to wait for
  // them lets the next one start only afterwards. Every later kernel therefore starts after their
  // writer has ended, and may read them before its own wait, past L1: they are SETTLED.
  constexpr bool WAITS_FIRST = STACKED && !SETTLED;
  if constexpr (STACKED) tokens = live_count(count, tokens);
  if constexpr (WAITS_FIRST) wait_for_inputs();
  let_next_kernel_start();
  if constexpr (STACKED) {
    if (token >= tokens) return wait_for_inputs();
    if (warp == 0) {  // one warp only: these reads all go to the same few lines of L2
      const Router router{logits, logit_bias, choice_bias, expert_scales, routing_scale};
      if constexpr (ROUTED && SUMMED) shared.routes[lane] = choose_route(router, token);
      else if constexpr (ROUTED) shared.routes[lane].expert = Ranking(router, token).choose(blockIdx.y % SELECTED + 1).expert;
      else if (lane < SELECTED) shared.routes[lane].expert = __ldcg(ids + token * SELECTED + lane);
    }
    __syncthreads();
  }
  const auto route_of = [&](int span) { return SUMMED ? min(span, ALL_SPANS - 1) / SPANS : blockIdx.y % SELECTED; };
  const auto expert_of = [&](int route) { return STACKED ? __shfl_sync(ALL_LANES, shared.routes[route].expert, 0) : 0; };
  const auto weight_of = [&](int route) {  // call after the wait
    return !SUMMED ? 1.f : ROUTED ? shared.routes[route].weight : routing[token * SELECTED + route];
  };
  const PairTiles tiles(share, {w0, scales0, mins0}, {w1, scales1, mins1}, {w2, scales2, mins2});
  const NextWeights following{{next_w, next_scales, next_mins}, code_share, scale_share};

  // A warp's items are its spans in turn, each for all tiles.
  const auto fetch = [&](u32 item) {
    const int span = item / TILES * WARPS + warp, expert = expert_of(route_of(span));
    if (span < ALL_SPANS && in_range(expert, EXPERTS))
      tiles.fetch(shared.rings[warp][item % STAGES], tiles.rows(expert, item % TILES), SUMMED ? span % SPANS : span);
    commit_copies();
  };
  const Pace turns{blockIdx.x < wave ? u32(pace) : 0};
#pragma unroll 1
  for (int item = 0; item < STAGES; item++) {
    if constexpr (!STACKED) turns.wait_for_turn(item, warp);
    fetch(item);
  }
  Eighth next, gain;
  if constexpr (NORM) gain.load(norm_weight, warp);
  if constexpr (BRANCH) prefetch_l1(branch_weight + min(Eighth::first_column(warp), K - 4));
  const float scalar = BRANCH_SCALED ? widen(*branch_scalar) : 1.f;
  Finisher finisher(share, 8 * warp + lane / 4, warp < TILES && lane % 4 == 0);
  finisher.find_rotation(positions, frequencies, factor, slots);
  if (EPILOGUE == ROTARY && finisher.active) shared.ropes[8 * warp + lane / 4] = finisher.rope;
  if (EPILOGUE == ROTARY && threadIdx.x == 0) shared.slot = finisher.slot;
  if constexpr (NORM) shared.squares[warp][lane] = 0;
  Packed<2> biases[SUMMED ? SELECTED : 1] = {};
#pragma unroll
  for (int j = 0; j < (SUMMED ? SELECTED : 1) && BIASED; j++)
    if (const int expert = expert_of(route_of(j * SPANS)); in_range(expert, EXPERTS))
      biases[j] = finisher.biases(bias0, bias1, bias2, expert);

  if constexpr (!WAITS_FIRST) wait_for_inputs();
  x += size_t(token) * (SUMMED ? SELECTED : 1) * K;
  const auto load_input = [&](int span) { next.load(x + (SUMMED ? span / SPANS * K : 0), SUMMED ? span % SPANS : span); };
  load_input(warp);
  const Packed<2> carried = finisher.residuals(residual + out_row * N0);
  float branch_norm = 0;
  if constexpr (BRANCH) {
    for (int vector = threadIdx.x; vector < K / 8; vector += THREADS)
      branch_norm += sum_of_squares(reinterpret_cast<const uint4*>(branch)[vector]);
    branch_norm = branch_factor(branch_norm, branch_epsilon);
  }

  Input input;
  u32 item = 0;
#pragma unroll 1
  for (int span = warp; span < ALL_SPANS; span += WARPS) {
    if constexpr (BRANCH) next.join(branch, branch_weight, branch_norm, scalar, joined, span);
    input.prepare(next, gain, shared.inputs[warp], shared.squares[warp][lane]);
    if (WARPS < ALL_SPANS && span + WARPS < ALL_SPANS) {
      load_input(span + WARPS);
      if constexpr (NORM) gain.load(norm_weight, span + WARPS);
    }
    const int expert = expert_of(route_of(span));
    const float weight = weight_of(route_of(span));
#pragma unroll 1
    for (int tile = 0; tile < TILES; tile++, item++) {
      float& kept = shared.sums[warp][tile][lane / 4 * 2 + lane % 2];
      float sum = 0;
      wait_for_copies<STAGES - 1>();
      __syncwarp();  // lanes read what others copied
      if (!STACKED && item == ITEMS - 1) following.prefetch();
      if (in_range(expert, EXPERTS)) {
        const auto fragment = [&](int half) {
          const u8* warp_tile = shared.rings[warp][item % STAGES];
          return load_fragment(warp_tile, warp_tile + WARP_TILE_BYTES, 0, tiles.skew(tiles.rows(expert, tile), half), half, lane % 4);
        };
        const float2 product = input.times(fragment(0), fragment(1));
        // Even lanes gather the upper row's sum, and odd ones the lower's.
        sum = (lane % 2 ? product.y : product.x) + __shfl_xor_sync(ALL_LANES, lane % 2 ? product.x : product.y, 1);
        sum = weight * (sum + __shfl_xor_sync(ALL_LANES, sum, 2));
      }
      if (lane % 4 < 2) kept = span == warp ? sum : kept + sum;
      __syncwarp();  // every lane is done with the warp tile
      if constexpr (ITEMS > STAGES) fetch(item + STAGES);
      else commit_copies();
    }
    if (WARPS == ALL_SPANS) break;
  }
  if constexpr (NORM) shared.squares[warp][lane] = warp_reduce(shared.squares[warp][lane], Sum());
  __syncthreads();
  if (warp >= TILES) return;

  if constexpr (EPILOGUE == ROTARY) finisher.rope = shared.ropes[8 * warp + lane / 4], finisher.slot = shared.slot;
  float a = 0, b = 0, squares = 0;
#pragma unroll
  for (int first = 0; first < WARPS; first += 4) {
    const int w = first + lane % 4;
    if (WARPS % 4 && w >= WARPS) break;
    a += shared.sums[w][warp][lane / 4 * 2], b += shared.sums[w][warp][lane / 4 * 2 + 1];
    if constexpr (NORM) squares += shared.squares[w][lane];
  }
  const float norm = NORM ? rsqrtf(warp_reduce<4>(squares, Sum()) / K + epsilon) : 1.f;
  a = warp_reduce<4>(a, Sum()), b = warp_reduce<4>(b, Sum());
  if (!NORM || in_range(expert_of(route_of(0)), EXPERTS)) a *= norm, b *= norm;
#pragma unroll
  for (int j = 0; j < (SUMMED ? SELECTED : 1) && BIASED; j++) {
    const float weight = in_range(expert_of(route_of(j * SPANS)), EXPERTS) ? weight_of(j) : 0.f;
    a += weight * widen(biases[j].at[0]), b += weight * widen(biases[j].at[1]);
  }
  finisher.finish(a, b, carried, share.of(0, out0, out1, out2), out_row, scale, limit, slot_count, key_scale, value_scale);
}
