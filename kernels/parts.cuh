// A product that has left each token's result as PARTS rows of WIDTH, for a later node to add up.
// They are either the float32 sums of the SPLITS of K, or the bf16 results of a token's routes. Unless those
// are WEIGHED already, each takes its weight in `routing`, or none if its id is not in [0, EXPERTS).
// If the product CARRIES a residual, that is added too.
#pragma once
#include "common.cuh"

struct Parts {
  const void* rows;
  const int* ids;
  const float* routing;
  const bf16* residual;

  struct alignas(4 * VECTOR) Floats { float at[VECTOR]; };

  __device__ Floats load(size_t at) const {
    if constexpr (SPLITS) return *reinterpret_cast<const Floats*>(static_cast<const float*>(rows) + at);
    Floats values;
    load_floats(values.at, static_cast<const bf16*>(rows) + at);
    return values;
  }

  // VECTOR adjacent values of a token's result.
  __device__ Packed<VECTOR> sum(size_t token, int column) const {
    float total[VECTOR] = {};
    if constexpr (CARRIES) load_floats(total, residual + token * WIDTH + column);
#pragma unroll 8
    for (int j = 0; j < PARTS; j++) {
      const size_t part = token * PARTS + j;
      const float given = WEIGHED ? 1.f : routing[part];
      const float weight = WEIGHED || in_range(ids[part], EXPERTS) ? given : 0.f;
      const Floats values = load(part * WIDTH + column);  // zeros for an id out of range
#pragma unroll
      for (int i = 0; i < VECTOR; i++) total[i] += weight * values.at[i];
    }
    Packed<VECTOR> result;
#pragma unroll
    for (int i = 0; i < VECTOR; i++) result.at[i] = narrow(total[i]);
    return result;
  }
};
