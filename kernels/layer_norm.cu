// out = (x - mean) / sqrt(variance + epsilon) * weight + bias over bf16 rows of WIDTH. A block keeps
// one row in registers, VECTOR adjacent values at a time. The variance is taken around the mean,
// which stays exact when that is large.
#include "common.cuh"

static_assert(WIDTH % VECTOR == 0, "whole vectors");
constexpr int ROUNDS = ceil_div(WIDTH / VECTOR, THREADS);

extern "C" __global__ __launch_bounds__(THREADS) void layer_norm(
    const bf16* x, const bf16* weight, const bf16* bias, bf16* out, float epsilon) {
  let_next_kernel_start();
  wait_for_inputs();
  const auto column = [](int round) { return (round * THREADS + threadIdx.x) * VECTOR; };
  const size_t row = size_t(blockIdx.x) * WIDTH;
  float values[ROUNDS][VECTOR] = {}, sum = 0, squares = 0;
#pragma unroll
  for (int r = 0; r < ROUNDS; r++) {
    if (column(r) < WIDTH) load_floats(values[r], x + row + column(r));
#pragma unroll
    for (float value : values[r]) sum += value;
  }
  const float mean = block_reduce<THREADS>(sum, Sum()) / WIDTH;
#pragma unroll
  for (int r = 0; r < ROUNDS; r++) {
#pragma unroll
    for (float& value : values[r]) value -= mean, squares += column(r) < WIDTH ? value * value : 0.f;
  }
  const float scale = rsqrtf(block_reduce<THREADS>(squares, Sum()) / WIDTH + epsilon);
#pragma unroll
  for (int r = 0; r < ROUNDS; r++) {
    if (column(r) >= WIDTH) break;
    float gains[VECTOR], results[VECTOR];
    load_floats(gains, weight + column(r)), load_floats(results, bias + column(r));
#pragma unroll
    for (int i = 0; i < VECTOR; i++) results[i] += values[r][i] * scale * gains[i];
    store_floats(out + row + column(r), results);
  }
}
