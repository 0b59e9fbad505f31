// Warp-level tensor-core and asynchronous-copy instructions, available from sm_80 up.
#pragma once
#include "common.cuh"

__device__ inline u32 shared_address(const void* pointer) {
  return u32(__cvta_generic_to_shared(pointer));
}

// d[16 x 8] += a[16 x 16] * b[16 x 8]. With g = lane / 4 and t = lane % 4, a lane holds
// d[g][2t, 2t + 1] and then d[g + 8][2t, 2t + 1].
__device__ inline void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// d[16 x 8] += a[16 x 8] * b[8 x 8] in TF32. A lane holds a[g][t], a[g + 8][t] and the same at t + 4.
__device__ inline void mma_tf32(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Four 8 x 16-byte matrices; lane l points at row l % 8 of matrix l / 8.
__device__ inline void load_matrices(u32 (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row)) : "memory");
}

__device__ inline void load_matrices_transposed(u32 (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row)) : "memory");
}

// Fills 16 bytes of shared memory: `bytes` of them from global memory, the rest with zeros.
// ALIGNED sources give all 16 or none. Others go byte by byte, and at once.
template <bool ALIGNED> __device__ inline void copy_chunk(u8* to, const u8* from, int bytes) {
  if constexpr (ALIGNED) {
    asm volatile("{.reg .pred none; setp.eq.s32 none, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, none;}"
                 :: "r"(shared_address(to)), "l"(from), "r"(bytes) : "memory");
  } else {
#pragma unroll 1
    for (int i = 0; i < 16; i++) to[i] = i < bytes ? from[i] : 0;
  }
}

// A shared address for a copy with a cache policy. The mask changes nothing, but keeps ptxas from
// folding a uniform register into the address, which it then encodes as an illegal instruction.
__device__ inline u32 policy_address(const void* pointer) { return shared_address(pointer) & 0x7fffffff; }

// As an aligned `copy_chunk`, for data that comes from memory: L2 fetches the 128 or 256 bytes AROUND it too.
template <int AROUND> __device__ inline void stream_chunk(u8* to, const u8* from, bool present, u64 policy) {
  asm volatile("{.reg .pred none; setp.eq.s32 none, %2, 0;"
               " cp.async.cg.shared.global.L2::cache_hint.L2::%4B [%0], [%1], 16, none, %3;}"
               :: "r"(policy_address(to)), "l"(from), "r"(int(present)), "l"(policy), "n"(AROUND) : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING> __device__ inline void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
}
