// The work of heads.cuh for query[tokens, QUERY_HEADS, DIM], into `out`. KV_HEADS may be zero.
// The grid's x strides over tokens, and its y covers the heads. A warp takes HEADS_PER_WARP heads,
// which share the angles.
#include "heads.cuh"

extern "C" __global__ __launch_bounds__(THREADS, INPUT_PARTS > 0) void rope(
    const bf16* query, const bf16* keys, const bf16* values, const int* positions,
    const float* frequencies, const int* axes, float factor, float growth, const bf16* query_norm,
    const bf16* key_norm, const bf16* value_norm, float epsilon, float norm_offset, void* key_pages, void* value_pages,
    const int* slots, int slot_count, float key_scale, float value_scale, bf16* out,
    const int* count, int tokens) {
  let_next_kernel_start();
  const HeadOperands operands{query, keys, values, positions, frequencies, axes, factor, growth, query_norm, key_norm,
                              value_norm, epsilon, norm_offset, key_pages, value_pages, slots, slot_count, key_scale, value_scale};
  tokens = live_count(count, tokens);
  const int first = (blockIdx.y * THREADS / 32 + uniform_warp<THREADS>()) * HEADS_PER_WARP;
  for (size_t token = blockIdx.x; token < tokens; token += gridDim.x) {
    Heads<HEADS_PER_WARP, DIM> heads(operands, token);
    heads.read_early();
    heads.prepare([&](int h) { return first + h; },
                  [&](int head) { return head < QUERY_HEADS ? out + (token * QUERY_HEADS + head) * DIM : nullptr; });
    wait_for_inputs();
    heads.rotate();
  }
  wait_for_inputs();  // blocks without a token wait too
}
