// Unmasked attention of query[tokens, HEADS, DIM] over keys and values of
// [tokens, HEADS / GROUP, DIM], within segments, on wgmma and TMA. The grid is (tiles, HEADS), and
// blocks past the last tile do nothing. Tiles are taken last to first, so that only the first can
// be ragged.
constexpr int VALUE_DIM = DIM;
#include "attention_segments.cuh"
#include "attention_wgmma.cuh"

static_assert(SHARED_BYTES >= sizeof(Tiles) + 1024, "the tiles, and room to align them");

template <int COUNT, class Tile>
__device__ inline void fill(Ring<COUNT>& ring, int use, Tile* buffers, const TensorMap* map, int token, int head) {
  ring.reserve(use);
  ring.done(use)->arrive_expecting(sizeof(Tile));
  load_panels(buffers[use % COUNT], 0, map, token, head, ring.done(use));
}

// Hides all but the first `count` tokens of a tile. The others may hold anything, and a weight of
// zero would not cancel a NaN, so their values are cleared too.
__device__ inline void hide_after(int count, Scores& scores, Panels<DIM, TILE>& values) {
#pragma unroll
  for (int f = 0; f < TILE / 8; f++) {
#pragma unroll
    for (int i = 0; i < 4; i++)
      scores[f][i] = 8 * f + i % 2 < count - int(threadIdx.x % 4 * 2) ? scores[f][i] : MINUS_INFINITY;
  }
  for (int token = count + threadIdx.x / 8; token < TILE; token += MATH_THREADS / 8) {
#pragma unroll
    for (auto& panel : values) reinterpret_cast<uint4*>(panel[token])[threadIdx.x % 8] = {};
  }
  publish_barriers();
  sync_named<MATH_THREADS>(1);  // each reads what all cleared
}

// Writes whole sectors. An even lane has its upper `row`, an odd one its lower, and it may be null.
__device__ inline void store_rows(const RowSums& softmax, bf16* row) {
  float scales[2];
#pragma unroll
  for (int h = 0; h < 2; h++) scales[h] = __fdividef(1.f, warp_reduce<4>(softmax.total[h], Sum()));
#pragma unroll
  for (int first = 0; first < DIM; first += 16) {
    u32 pairs[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float* sums = softmax.sums[min(first / 8 + i / 2, DIM / 8 - 1)] + i % 2 * 2;
      pairs[i] = narrow_pair(sums[0] * scales[i % 2], sums[1] * scales[i % 2]);
    }
    transpose_quad(pairs);
    const int dim = first + threadIdx.x % 4 / 2 * 8;
    if (row && dim < DIM) *reinterpret_cast<uint4*>(row + dim) = {pairs[0], pairs[1], pairs[2], pairs[3]};
  }
}

extern "C" __global__ __launch_bounds__(MATH_THREADS + 128, 1) void attention_vision_hopper(
    const __grid_constant__ TensorMap query, const __grid_constant__ TensorMap keys,
    const __grid_constant__ TensorMap values, const int* segments, bf16* out,
    int segment_count, int tokens, float scale) {
  let_next_kernel_start();
  extern __shared__ __align__(16) u8 dynamic[];
  Tiles& tiles = *reinterpret_cast<Tiles*>(dynamic + (-shared_address(dynamic) & 1023));
  __shared__ Rings rings;
  if (threadIdx.x == MATH_THREADS) {
    prefetch_map(&query);
    prefetch_map(&keys);
    prefetch_map(&values);
    rings.init(1, 1);
  }
  __syncthreads();
  wait_for_inputs();
  const SegmentTile own = find_tile<ROWS, 1>(blockIdx.x, segments, segment_count, tokens);
  // The shuffles tell the compiler that a warp agrees on these.
  const int steps = __shfl_sync(ALL_LANES, ceil_div(own.length, TILE), 0);
  const int warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / 128, 0);
  if (!steps) return;

  if (warpgroup == WARPGROUPS) {
    share_registers<true>();
    if (threadIdx.x == MATH_THREADS) {
      const auto token = [&](int step) { return own.begin + (steps - 1 - step) * TILE; };
      const int kv_head = blockIdx.y / GROUP;
      fill(rings.queries, 0, &tiles.queries, &query, own.begin + own.first_row, blockIdx.y);
      for (int step = 0; step <= steps; step++) {  // keys are used a step ahead of their values
        if (step < steps) fill(rings.keys, step, tiles.keys, &keys, token(step), kv_head);
        if (step > 0) fill(rings.values, step - 1, tiles.values, &values, token(step - 1), kv_head);
      }
    }
  } else {
    share_registers<false>();
    RowSums softmax;
    rings.queries.acquire(0);
    attend_tiles<false>(softmax, tiles, rings, warpgroup, 0, steps, scale * LOG2_E, [](int) {}, [&](int step, Scores& scores) {
      if (step > 0 || own.length % TILE == 0) return;
      rings.values.acquire(0);
      hide_after(own.length % TILE, scores, tiles.values[0]);
    });
    const int row = own.first_row + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + threadIdx.x % 2 * 8;
    store_rows(softmax, row < own.length ? out + (size_t(own.begin + row) * HEADS + blockIdx.y) * DIM : nullptr);
  }
}
