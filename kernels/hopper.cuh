// Hopper's asynchronous units: the tensor copy engine (TMA) and wgmma.
#pragma once
#include "barriers.cuh"

struct alignas(64) TensorMap {
  u64 opaque[16];
};

__device__ inline void prefetch_map(const TensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" :: "l"(map) : "memory");
}

// Copies the map's box at (row, column) to shared memory, with zeros outside the tensor.
__device__ inline void load_box(void* to, const TensorMap* map, int row, int column, Barrier* done,
                                u64 policy) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
               ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;"
               :: "r"(shared_address(to)), "l"(map), "r"(column), "r"(row), "r"(shared_address(done)),
                  "l"(policy) : "memory");
}

// The same into both blocks of a cluster of two, each of which is told at its own barrier.
__device__ inline void load_box_twice(void* to, const TensorMap* map, int row, int column, Barrier* done) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
               ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;"
               :: "r"(shared_address(to)), "l"(map), "r"(column), "r"(row), "r"(shared_address(done)),
                  "h"(u16(3)) : "memory");
}

// A wgmma operand whose rows are 128 swizzled bytes, in groups of eight 1,024 bytes apart.
__device__ inline u64 swizzled_operand(const void* tile) {
  return u64(shared_address(tile) >> 4 & 0x3fff) | 1ull << 16 | 64ull << 32 | 1ull << 62;
}

__device__ inline void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> __device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}

// Two 8-column fragments in the layout of `mma`, as four pairs of bf16, become eight adjacent values in each
// lane: with t = lane % 4, those of fragment t / 2 in its upper row if t is even, else its lower. And back.
__device__ inline void transpose_quad(u32 (&pairs)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool high = threadIdx.x & bit;
#pragma unroll
    for (int i = 0; i < 2; i++) {
      u32 &first = pairs[i * (3 - bit)], &second = pairs[i * (3 - bit) + bit];
      const u32 got = __shfl_xor_sync(ALL_LANES, high ? first : second, bit);
      first = high ? got : first;
      second = high ? second : got;
    }
  }
}

// Keeps the compiler from moving a use of the accumulators across this point.
template <int COUNT> __device__ inline void pin(float (&d)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(d[i]) :: "memory");
}

template <int COUNT> __device__ inline void pin(u32 (&a)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+r"(a[i]) :: "memory");
}

// wgmma(d, a, b): d[64 x N] += a[64 x 16] * b[N x 16]^T. Each warp of the four holds 16 rows as
// N / 8 fragments in the layout of `mma`.
// d is overwritten unless told to add. `a` is in shared memory or in registers. Where `a` is the warp's fragment, b may be
// TRANSPOSED, as [16 x N]. Inline assembly must spell out every register.
// wgmma_fp8 takes 32 E4M3 codes in the place of 16 bf16.
#define NAMES_8 "%2,%3,%4,%5,%6,%7,%8,%9"
#define NAMES_16 NAMES_8 ",%10,%11,%12,%13,%14,%15,%16,%17"
#define NAMES_32 NAMES_16 ",%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33"
#define NAMES_36 NAMES_32 ",%34,%35,%36,%37"
#define NAMES_40 NAMES_36 ",%38,%39,%40,%41"
#define NAMES_48 NAMES_40 ",%42,%43,%44,%45,%46,%47,%48,%49"
#define NAMES_56 NAMES_48 ",%50,%51,%52,%53,%54,%55,%56,%57"
#define NAMES_64 NAMES_56 ",%58,%59,%60,%61,%62,%63,%64,%65"
#define NAMES_72 NAMES_64 ",%66,%67,%68,%69,%70,%71,%72,%73"
#define NAMES_80 NAMES_72 ",%74,%75,%76,%77,%78,%79,%80,%81"
#define NAMES_88 NAMES_80 ",%82,%83,%84,%85,%86,%87,%88,%89"
#define NAMES_96 NAMES_88 ",%90,%91,%92,%93,%94,%95,%96,%97"
#define NAMES_104 NAMES_96 ",%98,%99,%100,%101,%102,%103,%104,%105"
#define NAMES_112 NAMES_104 ",%106,%107,%108,%109,%110,%111,%112,%113"
#define NAMES_120 NAMES_112 ",%114,%115,%116,%117,%118,%119,%120,%121"
#define NAMES_128 NAMES_120 ",%122,%123,%124,%125,%126,%127,%128,%129"
#define SUMS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SUMS_8(i) SUMS_4(i), SUMS_4(i + 4)
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 8)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define SUMS_36(i) SUMS_32(i), SUMS_4(i + 32)
#define SUMS_40(i) SUMS_32(i), SUMS_8(i + 32)
#define SUMS_48(i) SUMS_32(i), SUMS_16(i + 32)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 32)
#define SUMS_72(i) SUMS_64(i), SUMS_8(i + 64)
#define SUMS_80(i) SUMS_72(i), SUMS_8(i + 72)
#define SUMS_88(i) SUMS_80(i), SUMS_8(i + 80)
#define SUMS_96(i) SUMS_88(i), SUMS_8(i + 88)
#define SUMS_104(i) SUMS_96(i), SUMS_8(i + 96)
#define SUMS_112(i) SUMS_104(i), SUMS_8(i + 104)
#define SUMS_120(i) SUMS_112(i), SUMS_8(i + 112)
#define SUMS_128(i) SUMS_64(i), SUMS_64(i + 64)
#define DEFINE_WGMMA(N, COUNT, ADDS, TRANSPOSES, FRAGMENT)                      \
  __device__ inline void wgmma(float (&d)[COUNT], u64 a, u64 b, bool add = true) { \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, " ADDS ", 0;"              \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {"   \
                 NAMES_##COUNT "}, %0, %1, add, 1, 1, 0, 0; }"                  \
                 : "+l"(a), "+l"(b), SUMS_##COUNT(0) : "r"(int(add)));          \
  }                                                                             \
  template <bool ADD>                                                           \
  __device__ inline void wgmma_fp8(float (&d)[COUNT], u64 a, u64 b) {           \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 {"   \
                 NAMES_##COUNT "}, %0, %1, " ADDS ", 1, 1;"                     \
                 : "+l"(a), "+l"(b), SUMS_##COUNT(0) : "n"(int(ADD)));          \
  }                                                                             \
  template <bool ADD = true, bool TRANSPOSED = false>                           \
  __device__ inline void wgmma(float (&d)[COUNT], const u32 (&a)[4], u64 b) {   \
    u64 unused = 0; /* keeps the sums' numbers */                               \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {"   \
                 NAMES_##COUNT "}, {" FRAGMENT "}, %1, " ADDS ", 1, 1, "         \
                 TRANSPOSES ";"                                                 \
                 : "+l"(unused), "+l"(b), SUMS_##COUNT(0)                       \
                 : "n"(int(ADD)), "n"(int(TRANSPOSED)),                         \
                   "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                 \
  }
DEFINE_WGMMA(16, 8, "%10", "%11", "%12,%13,%14,%15")
DEFINE_WGMMA(32, 16, "%18", "%19", "%20,%21,%22,%23")
DEFINE_WGMMA(64, 32, "%34", "%35", "%36,%37,%38,%39")
DEFINE_WGMMA(72, 36, "%38", "%39", "%40,%41,%42,%43")
DEFINE_WGMMA(80, 40, "%42", "%43", "%44,%45,%46,%47")
DEFINE_WGMMA(96, 48, "%50", "%51", "%52,%53,%54,%55")
DEFINE_WGMMA(128, 64, "%66", "%67", "%68,%69,%70,%71")
DEFINE_WGMMA(144, 72, "%74", "%75", "%76,%77,%78,%79")
DEFINE_WGMMA(160, 80, "%82", "%83", "%84,%85,%86,%87")
DEFINE_WGMMA(176, 88, "%90", "%91", "%92,%93,%94,%95")
DEFINE_WGMMA(192, 96, "%98", "%99", "%100,%101,%102,%103")
DEFINE_WGMMA(208, 104, "%106", "%107", "%108,%109,%110,%111")
DEFINE_WGMMA(224, 112, "%114", "%115", "%116,%117,%118,%119")
DEFINE_WGMMA(240, 120, "%122", "%123", "%124,%125,%126,%127")
DEFINE_WGMMA(256, 128, "%130", "%131", "%132,%133,%134,%135")
