// How keys and values are rotated, written to pages of bf16 or FP8 E4M3, and found there.
#pragma once
#include "common.cuh"

// Rounds to nearest even and saturates at 448. In software, since sm_80 has no such instruction.
__device__ inline u8 to_fp8(float x) {
  if (x != x) return 0x7f;
  const float size = fminf(fabsf(x), 448.f);
  const u32 bits = __float_as_uint(size);
  const u32 code = size < 0x1p-6f ? __float2uint_rn(size * 512.f)
                                  : ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
  return code | (__float_as_uint(x) >> 24 & 0x80);
}

// Bytes 1 and 3 of `word` as two bf16. Moving the bits gives value * 2^-120, subnormals included.
__device__ inline u32 odd_fp8_pair(u32 word) {
  return multiply_pairs((word & 0x80008000u) | (word >> 4 & 0x07f007f0u), 0x7b807b80u);
}

__device__ inline u32 even_fp8_pair(u32 word) { return odd_fp8_pair(word << 8); }

// Eight bytes as eight bf16, in order.
__device__ inline uint4 widen_fp8(uint2 bytes) {
  const auto pair = [](u32 word, u32 selector) {
    u32 extended;  // two bytes, each under eight copies of its sign
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(word), "r"(selector));
    return multiply_pairs((extended << 4) & 0x87f087f0u, 0x7b807b80u);
  };
  return {pair(bytes.x, 0x9180), pair(bytes.x, 0xb3a2), pair(bytes.y, 0x9180), pair(bytes.y, 0xb3a2)};
}

constexpr int ABSENT = -1;  // a slot that reads as zeros, so that unused pages may hold NaN

// One sequence's row of the page table, over a pool of `count` pages.
template <int SLOTS> struct PageList {
  const int* table;
  int count;

  __device__ int page_at(int position, int end) const { return position < end ? table[position / SLOTS] : -1; }

  __device__ int slot(int page, int position) const {
    return in_range(page, count) ? page * SLOTS + position % SLOTS : ABSENT;
  }
};

template <bool IS_FP8>
__device__ inline void store_in_page(void* pages, size_t index, float value, float scale) {
  if constexpr (IS_FP8) static_cast<u8*>(pages)[index] = to_fp8(value / scale);
  else static_cast<bf16*>(pages)[index] = narrow(value);
}

struct Rotation {
  float cos = 1.f, sin = 0.f;

  // Rounding is spelled out, so that all kernels get the same bits.
  __device__ void apply(float& a, float& b) const {
    const float first = fmaf(a, cos, -__fmul_rn(b, sin));
    b = fmaf(b, cos, __fmul_rn(a, sin));
    a = first;
  }
};

// The angle is a float32 product, as in the models' training code. Reducing it in double keeps
// long contexts exact without the local memory that sincosf needs.
__device__ inline Rotation rotation(float position, float frequency, float factor) {
  const double turns = double(position * frequency) * 0.15915494309189535;
  float sin, cos;
  sincospif(2.f * float(turns - rint(turns)), &sin, &cos);
  return {cos * factor, sin * factor};
}
