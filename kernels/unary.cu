// out = ACTIVATION(x) over bf16 rows of `width`. The grid is (rows, fragments of a row), and a thread
// takes VECTOR adjacent values.
#include "common.cuh"

extern "C" __global__ __launch_bounds__(THREADS) void unary(
    const Packed<VECTOR>* x, Packed<VECTOR>* out, int width) {
  let_next_kernel_start();
  wait_for_inputs();
  const size_t vectors = width / VECTOR, column = blockIdx.y * THREADS + threadIdx.x;
  if (column >= vectors) return;
  Packed<VECTOR> values = x[blockIdx.x * vectors + column];
  if constexpr (ACTIVATION != IDENTITY) {
#pragma unroll
    for (bf16& value : values.at) value = narrow(activate(ACTIVATION, widen(value)));
  }
  out[blockIdx.x * vectors + column] = values;
}
