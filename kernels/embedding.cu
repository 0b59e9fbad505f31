// out[i] = table[ids[i]] over bf16 rows of `width`, or zeros for an id outside [0, rows).
// The grid is (ids, stretches of a row), and a thread takes VECTOR adjacent values.
#include "common.cuh"

extern "C" __global__ __launch_bounds__(THREADS) void embedding(
    const Packed<VECTOR>* table, const int* ids, Packed<VECTOR>* out, int rows, int width) {
  let_next_kernel_start();
  wait_for_inputs();
  const size_t vectors = width / VECTOR, column = blockIdx.y * THREADS + threadIdx.x;
  if (column >= vectors) return;
  const int id = ids[blockIdx.x];
  out[blockIdx.x * vectors + column] = in_range(id, rows) ? table[id * vectors + column] : Packed<VECTOR>{};
}
