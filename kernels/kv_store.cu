// Copies rows of bf16 keys[*, KEY_WIDTH] and values[*, VALUE_WIDTH] to slots of two page pools.
// Block i takes row local_start + i. It goes to slots[i] or, without `slots`, to slot
// page_start + i of `page`. A slot outside the pools is skipped.
#include "kv.cuh"

template <int WIDTH>
__device__ inline void store_row(void* pages, size_t slot, const bf16* rows, size_t row, float scale) {
  for (int i = threadIdx.x; i < WIDTH; i += THREADS)
    store_in_page<FP8>(pages, slot * WIDTH + i, widen(rows[row * WIDTH + i]), scale);
}

extern "C" __global__ __launch_bounds__(THREADS) void kv_store(
    const bf16* keys, const bf16* values, void* key_pages, void* value_pages, const int* slots,
    int local_start, int token_count, int page, int page_start, int slot_count,
    float key_scale, float value_scale) {
  let_next_kernel_start();
  wait_for_inputs();
  if (blockIdx.x >= token_count) return;
  const int slot = slots ? slots[blockIdx.x] : page * PAGE_SLOTS + page_start + blockIdx.x;
  if (!in_range(slot, slot_count)) return;
  store_row<KEY_WIDTH>(key_pages, slot, keys, local_start + blockIdx.x, key_scale);
  store_row<VALUE_WIDTH>(value_pages, slot, values, local_start + blockIdx.x, value_scale);
}
