// Hopper's transaction barriers, within a block and across a cluster.
#pragma once
#include "mma.cuh"

struct Barrier {
  u64 state;

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                 :: "r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(shared_address(this)) : "memory");
  }

  // At this barrier's twin in block number `rank` of the cluster.
  __device__ void arrive_in(u32 rank) {
    asm volatile("{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
                 "  mbarrier.arrive.shared::cluster.b64 _, [twin]; }"
                 :: "r"(shared_address(this)), "r"(rank) : "memory");
  }

  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :: "r"(shared_address(this)), "r"(bytes) : "memory");
  }

  // Writes `value` to the twin of `place` in that block, and counts its bytes at this barrier's twin.
  __device__ void send_to(u32 rank, float* place, float value) {
    asm volatile("{ .reg .b32 to, twin; mapa.shared::cluster.u32 to, %0, %3; mapa.shared::cluster.u32 twin, %1, %3;"
                 "  st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [to], %2, [twin]; }"
                 :: "r"(shared_address(place)), "r"(shared_address(this)), "f"(value), "r"(rank) : "memory");
  }

  // Returns once use number `phase` of the barrier, counted from zero, is complete.
  __device__ void wait(int phase) {
    for (u32 done = 0; !done;)
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
                   "  selp.u32 %0, 1, 0, p; }"
                   : "=r"(done) : "r"(shared_address(this)), "r"(phase & 1) : "memory");
  }
};

// Makes this thread's writes to shared memory, new barriers included, visible to TMA and wgmma.
__device__ inline void publish_barriers() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// All threads of the cluster meet, and then see each other's new barriers.
__device__ inline void sync_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned;"
               "barrier.cluster.wait.aligned;" ::: "memory");
}
