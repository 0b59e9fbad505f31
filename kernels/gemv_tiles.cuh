// How the kernels that stream warp tiles find them: a tile is eight of a block's pairs of rows.
#pragma once
#include "gemv_epilogue.cuh"
#include "warp_tile.cuh"

constexpr int WARPS = THREADS / 32, TILES = PAIRS / 8;
static_assert(PAIRS % 8 == 0 && SCALE_SPANS == 1, "whole tiles, each with its own scales");
static_assert(EPILOGUE != ROTARY || HEAD_DIM % 16 == 0, "a tile lies within one head");

using Stage = u8[WARP_TILE_BYTES + RUN_BYTES];
constexpr bool WHOLE_TILES = (N0 | N1 | N2) % (EPILOGUE == GATED ? 8 : 16) == 0;
using PairCopier = TileCopier<EPILOGUE == PLAIN ? 2 : 1, EPILOGUE == PLAIN ? 1 : EPILOGUE == ROTARY ? HEAD_DIM / 2 : 0, WHOLE_TILES>;

struct PairTiles : PairCopier {
  const Share share;

  __device__ PairTiles(const Share& share, const Matrix& a, const Matrix& b, const Matrix& c)
      : PairCopier({share.of(0, a.codes, b.codes, c.codes), share.of(0, a.scales, b.scales, c.scales),
                    share.of(0, a.mins, b.mins, c.mins)}, b),
        share(share) {}

  __device__ TileRows rows(int expert, int tile) const {
    const int first = share.rows_of(8 * tile).x;
    return {u32(expert * share.rows + first), share.rows - first};
  }

  __device__ void fetch(Stage& stage, TileRows rows, int span) const {
    fetch_codes(stage, rows, span, l2_policy<true>());
    fetch_scales(stage + WARP_TILE_BYTES, rows, span);
  }
};

// Before the wait, a block's warps take turns at fetching, `gap` cycles apart: a burst would hold up the
// last loads of the kernel before.
struct Pace {
  u32 gap, start = clock();

  __device__ void wait_for_turn(int stage, int warp) const {
    while (u32(clock()) - start < (stage * WARPS + warp) * gap) {}
  }
};

// Memory would idle between this kernel's last load and the next one's first, so each of the last
// blocks asks L2 for a share of the next matrix.
struct NextWeights {
  static constexpr int MOST_SHARERS = 128;
  Matrix matrix;
  int code_share, scale_share;

  __device__ void prefetch() const {
#if __CUDA_ARCH__ >= 900
    const u32 own = gridDim.x - 1 - blockIdx.x;
    if (threadIdx.x != 0 || own >= MOST_SHARERS || !code_share) return;
    const auto ask = [&](const u8* part, u32 size) {
      if (part && size)
        asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;"
                     :: "l"(part + own * size), "r"(size), "l"(l2_policy<true>()));
    };
    ask(matrix.codes, code_share);
    ask(matrix.scales, scale_share);
    ask(matrix.mins, scale_share);
#endif
  }
};

// Memory would also idle while routes are worked out, and a batch will want many of the experts. So until
// its inputs come, a block asks L2 for the start of its even share of all their codes, a piece every `pace` cycles.
struct Guesses {
  static constexpr u32 PIECE_BYTES = 4096, ALL_PIECES = size_t(EXPERTS) * N0 * CODE_ROW_BYTES / PIECE_BYTES;
  u32 are_over;

  // Call with all threads, once they can see that `are_over` is zero. It waits for the inputs.
  __device__ void ask_and_wait(const Matrix& first, const Matrix& second, u32 count, u32 pace) {
#if __CUDA_ARCH__ >= 900
    constexpr u32 MATRICES = EPILOGUE == GATED ? 2 : 1;
    const size_t start = size_t(ALL_PIECES) * blockIdx.x / gridDim.x;
    if (THREADS == 32 || threadIdx.x != THREADS - 32) count = 0;  // another warp must be free to wait
    for (u32 i = 0, due = clock(); i < count && start + i / MATRICES < ALL_PIECES; i++, due += pace) {
      while (!atomicOr(&are_over, 0) && int(u32(clock()) - due) < 0) __nanosleep(40);
      if (atomicOr(&are_over, 0)) break;
      const u8* piece = (i % MATRICES ? second.codes : first.codes) + (start + i / MATRICES) * PIECE_BYTES;
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(piece), "n"(PIECE_BYTES));
    }
    __syncwarp();
#endif
    wait_for_inputs();
    if (threadIdx.x == 0) atomicOr(&are_over, 1);
  }
};
