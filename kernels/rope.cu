// Rotates query[tokens, QUERY_HEADS, DIM] into `out`, pairing dim i with i + DIM / 2. With KV_HEADS
// above zero it also rotates `keys`, and stores them and `values` in slots[token] of the page
// pools. With NORM, queries and keys first get an RMS norm over each head. A token has AXES
// positions; where that is more than one, frequency i reads the one that axes[i] names.
// The grid's x strides over tokens, and its y covers the heads. A warp takes HEADS_PER_WARP heads,
// which share the angles. Positions and slots are read before the wait: the planner puts a plain
// edge after their writer.
#include "kv.cuh"

constexpr int HALF = DIM / 2, ROUNDS = ceil_div(HALF, 32);

extern "C" __global__ __launch_bounds__(THREADS) void rope(
    const bf16* query, bf16* out, const int* positions, const float* frequencies, const int* axes,
    float factor, const bf16* query_norm, const bf16* key_norm, float epsilon, const bf16* keys,
    const bf16* values, void* key_pages, void* value_pages, const int* slots, int slot_count,
    float key_scale, float value_scale, const int* count, int tokens) {
  let_next_kernel_start();
  tokens = live_count(count, tokens);
  const int lane = threadIdx.x % 32;
  const int first_head = (blockIdx.y * THREADS + threadIdx.x) / 32 * HEADS_PER_WARP;
  for (size_t token = blockIdx.x; token < tokens; token += gridDim.x) {
    const int slot = KV_HEADS ? slots[token] : 0;
    Rotation rotations[ROUNDS];
#pragma unroll
    for (int r = 0; r < ROUNDS; r++) {
      const int i = min(32 * r + lane, HALF - 1), axis = AXES > 1 ? max(0, min(axes[i], AXES - 1)) : 0;
      rotations[r] = rotation(positions[token * AXES + axis], frequencies[i], factor);
    }
    wait_for_inputs();

    // Heads are numbered through the queries, the keys and the values.
    constexpr int FIRST_VALUE = QUERY_HEADS + KV_HEADS, HEADS = FIRST_VALUE + KV_HEADS;
    float a[HEADS_PER_WARP][ROUNDS] = {}, b[HEADS_PER_WARP][ROUNDS] = {};
#pragma unroll
    for (int h = 0; h < HEADS_PER_WARP; h++) {
      const int head = first_head + h;
      const bf16* from = head < QUERY_HEADS ? query + (token * QUERY_HEADS + head) * DIM
                         : head < FIRST_VALUE ? keys + (token * KV_HEADS + head - QUERY_HEADS) * DIM
                                              : values + (token * KV_HEADS + head - FIRST_VALUE) * DIM;
#pragma unroll
      for (int r = 0, i = lane; r < ROUNDS; r++, i += 32)
        if (head < HEADS && i < HALF) a[h][r] = widen(from[i]), b[h][r] = widen(from[i + HALF]);
    }

#pragma unroll
    for (int h = 0; h < HEADS_PER_WARP; h++) {
      const int head = first_head + h;
      if (head >= HEADS) break;
      const bool is_query = head < QUERY_HEADS, is_value = head >= FIRST_VALUE;
      float squares = 0;
#pragma unroll
      for (int r = 0; r < ROUNDS; r++) squares += a[h][r] * a[h][r] + b[h][r] * b[h][r];
      const float scale = NORM ? rsqrtf(warp_reduce(squares, Sum()) / DIM + epsilon) : 1.f;
#pragma unroll
      for (int r = 0, i = lane; r < ROUNDS; r++, i += 32) {
        if (i >= HALF) break;
        float first = a[h][r], second = b[h][r];
        if (NORM && !is_value) {
          const bf16* gain = is_query ? query_norm : key_norm;
          first *= scale * widen(gain[i]), second *= scale * widen(gain[i + HALF]);
        }
        if (!is_value) rotations[r].apply(first, second);
        if (is_query) {
          bf16* to = out + (token * QUERY_HEADS + head) * DIM + i;
          to[0] = narrow(first), to[HALF] = narrow(second);
        } else if (in_range(slot, slot_count)) {
          void* pages = is_value ? value_pages : key_pages;
          const float page_scale = is_value ? value_scale : key_scale;
          const size_t at = (size_t(slot) * KV_HEADS + head - (is_value ? FIRST_VALUE : QUERY_HEADS)) * DIM + i;
          store_in_page<FP8>(pages, at, first, page_scale);
          store_in_page<FP8>(pages, at + HALF, second, page_scale);
        }
      }
    }
  }
  wait_for_inputs();  // blocks without a token wait too
}
