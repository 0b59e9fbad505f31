// The online softmax that every attention kernel uses, on fragments in the layout of `mma`.
#pragma once
#include "common.cuh"

// THREAD_COUNT threads of the block meet at a barrier other than number zero.
template <int THREAD_COUNT> __device__ inline void sync_named(int barrier) {
  asm volatile("bar.sync %0, %1;" :: "r"(barrier), "n"(THREAD_COUNT) : "memory");
}

// One instruction: exp2f would add three more for results too small to matter here.
__device__ inline float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// A peak that is safe to subtract, even when every token so far was masked.
__device__ inline float finite(float peak) { return peak == MINUS_INFINITY ? 0.f : peak; }

// From products of queries and keys to scores in base 2. A soft cap of zero is none.
struct ScoreScale {
  float to_cap, to_base_2;

  __device__ ScoreScale(float scale, float soft_cap)
      : to_cap(__fdividef(scale, soft_cap)), to_base_2((soft_cap ? soft_cap : scale) * LOG2_E) {}

  // Where some products are already HIDDEN, as minus infinity, they stay so.
  template <bool HIDDEN, int COUNT> __device__ void cap(float (&products)[COUNT][4]) const {
#pragma unroll
    for (int f = 0; f < COUNT; f++) {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        float &product = products[f][i], capped;
        asm("tanh.approx.f32 %0, %1;" : "=f"(capped) : "f"(product * to_cap));
        product = HIDDEN && product == MINUS_INFINITY ? product : capped;
      }
    }
  }
};

// Turns scores into weights, for a row that LANES lanes share, and moves its peak and this lane's share of
// its total along. The lane's scores are pair `h` of each four. The result must scale the row's sums
// before these weights are added. Rounding is spelled out, so that all kernels get the same bits.
template <int LANES, int COUNT>
__device__ inline float weigh_scores(float (&scores)[COUNT][4], int h, float scale, float& peak, float& total) {
  float top = MINUS_INFINITY;
#pragma unroll
  for (int f = 0; f < COUNT; f++) top = fmaxf(top, fmaxf(scores[f][2 * h], scores[f][2 * h + 1]));
  top = fmaxf(peak, scale * warp_reduce<LANES>(top, Max()));
  const float base = finite(top), shrink = power_of_two(peak - base);
  peak = top;
#pragma unroll
  for (int f = 0; f < COUNT; f++) {
    float &a = scores[f][2 * h], &b = scores[f][2 * h + 1];
    a = power_of_two(fmaf(a, scale, -base));
    b = power_of_two(fmaf(b, scale, -base));
    total = f ? total + (a + b) : fmaf(total, shrink, a + b);
  }
  return shrink;
}

// A warp's 16 rows. A lane has a share of row lane / 4 + 8 * h, for h of 0 and 1: the largest score
// in base 2, the total of 2^(score - peak), and the values summed with those weights.
template <int FRAGMENTS> struct OnlineSoftmax {
  float sums[FRAGMENTS][4] = {};
  float peak[2] = {MINUS_INFINITY, MINUS_INFINITY}, total[2] = {};

  template <int COUNT> __device__ float weigh_row(int h, float (&scores)[COUNT][4], float scale) {
    return weigh_scores<4>(scores, h, scale, peak[h], total[h]);
  }

  __device__ void rescale(int h, float shrink) {
#pragma unroll
    for (int f = 0; f < FRAGMENTS; f++) sums[f][2 * h] *= shrink, sums[f][2 * h + 1] *= shrink;
  }

  template <int COUNT> __device__ void weigh(float (&scores)[COUNT][4], float scale) {
#pragma unroll
    for (int h = 0; h < 2; h++) rescale(h, weigh_row(h, scores, scale));
  }

  // Writes the first SIZE dims of a finished row, unless `row` is null. All lanes must call it.
  template <int SIZE> __device__ void store_row(int h, bf16* row) const {
    const float scale = __fdividef(1.f, warp_reduce<4>(total[h], Sum()));
    if (!row) return;
#pragma unroll
    for (int f = 0; f < FRAGMENTS; f++) {
      const int dim = 8 * f + threadIdx.x % 4 * 2;
      const u32 pair = narrow_pair(sums[f][2 * h] * scale, sums[f][2 * h + 1] * scale);
      if (dim >= SIZE) continue;
      if constexpr (SIZE % 2 == 0) {
        *reinterpret_cast<u32*>(row + dim) = pair;
      } else {
        row[dim] = bf16(pair);
        if (dim + 1 < SIZE) row[dim + 1] = bf16(pair >> 16);
      }
    }
  }
};

// The weights of 16 tokens, as the left operand of a product with their values.
__device__ inline void narrow_weights(u32 (&to)[4], const float (&low)[4], const float (&high)[4]) {
  to[0] = narrow_pair(low[0], low[1]), to[1] = narrow_pair(low[2], low[3]);
  to[2] = narrow_pair(high[0], high[1]), to[3] = narrow_pair(high[2], high[3]);
}
