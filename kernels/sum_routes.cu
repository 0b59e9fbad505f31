// out[token] = the sum of a token's routes, which are the parts of parts.cuh. The grid's x strides over
// tokens, its y covers a row, and a thread takes VECTOR adjacent values.
#include "parts.cuh"

extern "C" __global__ __launch_bounds__(THREADS, 1) void sum_routes(
    const void* parts, const int* ids, const float* routing, const bf16* carried, bf16* joined,
    const int* count, int tokens) {
  let_next_kernel_start();
  tokens = live_count(count, tokens);
  wait_for_inputs();
  const Parts routes{parts, ids, routing, carried};
  const int column = (blockIdx.y * THREADS + threadIdx.x) * VECTOR;
  for (size_t token = blockIdx.x; token < tokens && column < WIDTH; token += gridDim.x)
    *reinterpret_cast<Packed<VECTOR>*>(joined + token * WIDTH + column) = routes.sum(token, column);
}
