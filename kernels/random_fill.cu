// Fills `count` bf16 values with center + spread * u, for u uniform in [-1, 1) and fixed by the
// seed and the index. Threads stride over the buffer.
#include "common.cuh"

extern "C" __global__ __launch_bounds__(THREADS) void random_fill(
    bf16* out, u64 count, u64 seed, float center, float spread) {
  for (u64 i = u64(blockIdx.x) * THREADS + threadIdx.x; i < count; i += u64(gridDim.x) * THREADS) {
    const float uniform = float(u32(random_bits(seed, i) >> 48)) * 0x1p-15f - 1.f;
    out[i] = narrow(__fadd_rn(center, __fmul_rn(spread, uniform)));
  }
}
