// The two products of attention on wgmma. A tile in shared memory is a run of panels, each with 64
// dims of all its tokens as swizzled rows of 128 bytes.
#pragma once
#include "hopper.cuh"

constexpr int PANEL_DIMS = 64, PANEL_ROW_BYTES = 2 * PANEL_DIMS;

// Copies one panel from a map of [tokens, heads, dim], with zeros past the end of the head.
__device__ inline void load_panel(void* to, const TensorMap* map, int token, int head, int panel, Barrier* done) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4}], [%5];"
               :: "r"(shared_address(to)), "l"(map), "r"(panel * PANEL_DIMS), "r"(head), "r"(token),
                  "r"(shared_address(done)) : "memory");
}

// scores[64 x 128] = queries[64 x 16] * keys[128 x 16]^T, plus what they held if ADD.
template <int ADD> __device__ inline void wgmma_scores(float (&scores)[16][4], u64 queries, u64 keys) {
  float* d = scores[0];
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" NAMES_64 "}, %0, %1, %66, 1, 1, 0, 0;"
               : "+l"(queries), "+l"(keys), SUMS_64(0) : "n"(ADD));
}

// Values are read transposed, so their operand also says how far apart the panels are.
__device__ inline u64 values_operand(const void* tile, int panel_bytes) {
  return swizzled_operand(tile) & ~(0x3fffull << 16) | u64(panel_bytes / 16) << 16;
}

// wgmma_values(sums, weights, values): sums[64 x N] += weights[64 x 16] * values[16 x N].
#define NAMES_36 NAMES_32 ",%34,%35,%36,%37"
#define NAMES_40 NAMES_36 ",%38,%39,%40,%41"
#define SUMS_36(i) SUMS_32(i), SUMS_4(i + 32)
#define SUMS_40(i) SUMS_32(i), SUMS_8(i + 32)
#define DEFINE_WGMMA_VALUES(N, COUNT, WEIGHTS)                                                    \
  __device__ inline void wgmma_values(float (&sums)[N / 8][4], const u32 (&a)[4], u64 values) {   \
    float* d = sums[0];                                                                           \
    u64 unused = 0; /* the names of the sums start at %2 */                                       \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {"                     \
                 NAMES_##COUNT "}, {" WEIGHTS "}, %1, 1, 1, 1, 1;"                                \
                 : "+l"(unused), "+l"(values), SUMS_##COUNT(0)                                    \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                                   \
  }
DEFINE_WGMMA_VALUES(64, 32, "%34,%35,%36,%37")
DEFINE_WGMMA_VALUES(72, 36, "%38,%39,%40,%41")
DEFINE_WGMMA_VALUES(80, 40, "%42,%43,%44,%45")
DEFINE_WGMMA_VALUES(128, 64, "%66,%67,%68,%69")

template <int COUNT> __device__ inline void pin_fragments(float (&fragments)[COUNT][4]) {
#pragma unroll
  for (int f = 0; f < COUNT; f++) pin(fragments[f]);
}

template <int COUNT> __device__ inline void pin_fragments(u32 (&fragments)[COUNT][4]) {
#pragma unroll
  for (auto& a : fragments) asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]) :: "memory");
}
