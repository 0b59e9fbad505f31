// Brings tiles of paged keys and values into shared memory, and turns them into mma operands.
// A stage holds TILE tokens as stored, bf16 or FP8, with rows padded by zeros to 32 bytes a warp.
//
// A block's warps form ROW_WARPS x TOKEN_WARPS x DIM_WARPS. The last share out a wide head, which
// would not fit one warp's registers.
//
// If LATENT, a token's key is its row of keys followed by its row of values.
#pragma once
#include "attention_softmax.cuh"
#include "kv.cuh"
#include "mma.cuh"

constexpr int WARPS = ROW_WARPS * TOKEN_WARPS * DIM_WARPS, TILE = TOKEN_WARPS * WARP_TOKENS;
constexpr int ELEMENT = FP8 ? 1 : 2;
constexpr int KEY_BYTES = round_up(KEY_DIM * ELEMENT, 32 * DIM_WARPS), WARP_KEY_BYTES = KEY_BYTES / DIM_WARPS;
constexpr int VALUE_BYTES = round_up(VALUE_DIM * ELEMENT, 32 * DIM_WARPS), WARP_VALUE_BYTES = VALUE_BYTES / DIM_WARPS;
constexpr int KEY_STEPS = WARP_KEY_BYTES / ELEMENT / 16, VALUE_FRAGMENTS = WARP_VALUE_BYTES / ELEMENT / 8;
constexpr int QUERY_DIM = KEY_DIM + LATENT * VALUE_DIM, QUERY_STEPS = KEY_STEPS + LATENT * VALUE_FRAGMENTS / 2;
constexpr int SCORE_FRAGMENTS = WARP_TOKENS / 8;
constexpr int LOADED_ROWS = TILE / WARPS;  // by each warp
static_assert(LOADED_ROWS * WARPS == TILE && LOADED_ROWS <= 32, "one lane looks up each row");

__device__ inline int dim_warp() { return threadIdx.x / 32 % DIM_WARPS; }

// The 16 extra bytes of a row spread ldmatrix over all banks.
struct Stage {
  u8 keys[TILE][KEY_BYTES + 16];
  u8 values[TILE][VALUE_BYTES + 16];
  float bias[TILE];  // minus infinity for an absent token; the scores start from it
};

constexpr int SKIPPED = -2;  // a slot that `load_rows` brings later

struct Pages : PageList<PAGE_SLOTS> {
  const u8 *keys, *values;
  u64 cache_policy;

  // The position of the token that this lane looks up, in the tile that starts at `first`.
  __device__ static int position(int first) {
    return first + threadIdx.x / 32 * LOADED_ROWS + threadIdx.x % 32 % LOADED_ROWS;
  }

  // The 16 bytes from `at` of this block's head in one slot.
  template <int DIM> __device__ void copy(u8* row, const u8* pool, int slot, u32 at) const {
    constexpr u32 BYTES = DIM * ELEMENT;
    const int bytes = BYTES % (32 * DIM_WARPS) ? max(0, min(16, int(BYTES - at))) : 16;
    const u8* first = pool + (blockIdx.x * BYTES + (bytes ? at : 0));
    const u8* from = first + u64(u32(max(slot, 0))) * (KV_HEADS * BYTES);
    if constexpr (BYTES % 16) copy_chunk<false>(row + at, from, slot < 0 ? 0 : bytes);
    else stream_chunk<(FP8 && BYTES <= 128 ? 128 : 256)>(row + at, from, slot >= 0 && bytes, cache_policy);
  }

  template <int DIM, int PADDED>
  __device__ void copy_all(u8 (*rows)[PADDED], const u8* pool, int own_slot, bool skips) const {
    constexpr u32 CHUNKS = PADDED / 16 - 1, ALL = LOADED_ROWS * CHUNKS;
    const u32 lane = threadIdx.x % 32;
    rows += threadIdx.x / 32 * LOADED_ROWS;
#pragma unroll
    for (u32 base = 0; base < ALL; base += 32) {
      const u32 index = base % CHUNKS + lane, row = base / CHUNKS + index / CHUNKS;
      const int slot = __shfl_sync(ALL_LANES, own_slot, row);
      if ((base + 32 <= ALL || row < LOADED_ROWS) && !(skips && slot == SKIPPED))
        copy<DIM>(rows[row], pool, slot, index % CHUNKS * 16);
    }
  }

  __device__ void load(Stage& stage, int own_slot, bool skips) const {
    copy_all<KEY_DIM>(stage.keys, keys, own_slot, skips);
    copy_all<VALUE_DIM>(stage.values, values, own_slot, skips);
    if (threadIdx.x % 32 < LOADED_ROWS) stage.bias[position(0)] = own_slot == ABSENT ? MINUS_INFINITY : 0.f;
  }

  // The `wanted` rows, one at a time: a decode step has one, and waits for every instruction here.
  __device__ void load_rows(Stage& stage, int own_slot, bool wanted) const {
    for (u32 left = __ballot_sync(ALL_LANES, wanted && threadIdx.x % 32 < LOADED_ROWS); left; left &= left - 1) {
      const int lane = __ffs(left) - 1, slot = __shfl_sync(ALL_LANES, own_slot, lane);
      const u32 row = threadIdx.x / 32 * LOADED_ROWS + lane;
#pragma unroll
      for (u32 base = 0; base < KEY_BYTES || base < VALUE_BYTES; base += 512) {
        const u32 at = base + threadIdx.x % 32 * 16;
        if (at < KEY_BYTES) copy<KEY_DIM>(stage.keys[row], keys, slot, at);
        if (at < VALUE_BYTES) copy<VALUE_DIM>(stage.values[row], values, slot, at);
      }
    }
  }
};

// This lane's part of one query row, for half `half` of a 16-dim step. With FP8 pages a lane gets
// four adjacent dims of a key and splits them even from odd, so the query is ordered to match.
template <int DIM, int STEPS> __device__ inline u32 query_pair(const bf16* row, int step, int half) {
  const int t = threadIdx.x % 4;
  const int first = 16 * (dim_warp() * STEPS + step) + (FP8 ? 4 * t + half : 8 * half + 2 * t), second = first + 1 + FP8;
  if (!row || first >= DIM) return 0;
  if constexpr (!FP8 && DIM % 2 == 0) return *reinterpret_cast<const u32*>(row + first);
  else return row[first] | (second < DIM ? u32(row[second]) << 16 : 0);
}

// The same, with the steps of a latent query numbered through its keys and then its values.
__device__ inline u32 query_pair(const bf16* row, int step, int half) {
  if (step < KEY_STEPS) return query_pair<KEY_DIM, KEY_STEPS>(row, step, half);
  return query_pair<VALUE_DIM, VALUE_FRAGMENTS / 2>(row ? row + KEY_DIM : row, step - KEY_STEPS, half);
}

// Row lane / 4 + 8 * h of a warp's queries, or zeros for a null `row`.
__device__ inline void load_query(u32 (&queries)[QUERY_STEPS][4], int h, const bf16* row) {
#pragma unroll
  for (int step = 0; step < QUERY_STEPS; step++) {
#pragma unroll
    for (int half = 0; half < 2; half++) queries[step][h + 2 * half] = query_pair(row, step, half);
  }
}

// Adds the query, from step FIRST on, times 16 `rows` of a stage to two score fragments.
template <int FIRST, int PADDED>
__device__ inline void score(float (&low)[4], float (&high)[4], const u32 (&query)[QUERY_STEPS][4],
                             const u8 (*rows)[PADDED]) {
  constexpr int WARP_BYTES = (PADDED - 16) / DIM_WARPS;
  const int lane = threadIdx.x % 32;
  const u8* row = rows[lane / 16 * 8 + lane % 8] + dim_warp() * WARP_BYTES;
#pragma unroll
  for (int c = 0; c < WARP_BYTES / 32; c++) {
    u32 k[4];
    load_matrices(k, row + 32 * c + lane / 8 % 2 * 16);
    if constexpr (FP8) {
#pragma unroll
      for (int i = 0; i < 4; i++)
        mma(i < 2 ? low : high, query[FIRST + 2 * c + i % 2], even_fp8_pair(k[i]), odd_fp8_pair(k[i]));
    } else {
      mma(low, query[FIRST + c], k[0], k[1]);
      mma(high, query[FIRST + c], k[2], k[3]);
    }
  }
}

// Adds up the scores of the warps that share a head. All get the same bits. The block must
// synchronize between calls.
__device__ inline void sum_over_dims(float (&scores)[SCORE_FRAGMENTS][4]) {
  __shared__ float4 shares[WARPS / DIM_WARPS][DIM_WARPS][SCORE_FRAGMENTS][32];
  const int team = threadIdx.x / 32 / DIM_WARPS, lane = threadIdx.x % 32;
#pragma unroll
  for (int f = 0; f < SCORE_FRAGMENTS; f++)
    shares[team][dim_warp()][f][lane] = {scores[f][0], scores[f][1], scores[f][2], scores[f][3]};
  sync_named<32 * DIM_WARPS>(1 + team);
#pragma unroll
  for (int f = 0; f < SCORE_FRAGMENTS; f++) {
#pragma unroll
    for (int w = 0; w < DIM_WARPS; w++) {
      const float4 share = shares[team][w][f][lane];
      const float terms[4] = {share.x, share.y, share.z, share.w};
#pragma unroll
      for (int i = 0; i < 4; i++) scores[f][i] = w ? scores[f][i] + terms[i] : terms[i];
    }
  }
}

// The scores of the WARP_TOKENS tokens from `token`.
__device__ inline void score_tokens(float (&scores)[SCORE_FRAGMENTS][4], const u32 (&query)[QUERY_STEPS][4],
                                    const Stage& stage, int token) {
#pragma unroll
  for (int f = 0; f < SCORE_FRAGMENTS; f++) {
    const float* bias = stage.bias + token + 8 * f + threadIdx.x % 4 * 2;
    scores[f][0] = scores[f][2] = bias[0], scores[f][1] = scores[f][3] = bias[1];
  }
#pragma unroll
  for (int f = 0; f < SCORE_FRAGMENTS; f += 2) {
    score<0>(scores[f], scores[f + 1], query, stage.keys + token + 8 * f);
    if constexpr (LATENT) score<KEY_STEPS>(scores[f], scores[f + 1], query, stage.values + token + 8 * f);
  }
  if constexpr (DIM_WARPS > 1) sum_over_dims(scores);
}

// Calls visit(fragment, low, high) with run number `run` of BYTES in the values of the 16 tokens from
// `token`, as the right operands of their sums.
template <int BYTES, class Visit>
__device__ inline void for_value_fragments(const Stage& stage, int token, int run, Visit visit) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int c = 0; c < BYTES / 32; c++) {
    u32 v[4];
    load_matrices_transposed(v, stage.values[token + lane % 16] + run * BYTES + 32 * c + lane / 16 * 16);
#pragma unroll
    for (int i = 0; i < 2; i++) {
      if constexpr (FP8) {
        visit(4 * c + 2 * i, even_fp8_pair(v[2 * i]), even_fp8_pair(v[2 * i + 1]));
        visit(4 * c + 2 * i + 1, odd_fp8_pair(v[2 * i]), odd_fp8_pair(v[2 * i + 1]));
      } else {
        visit(2 * c + i, v[2 * i], v[2 * i + 1]);
      }
    }
  }
}

// Adds weights * value for the WARP_TOKENS tokens from `token`.
__device__ inline void gather_tokens(float (&sums)[VALUE_FRAGMENTS][4], const float (&weights)[SCORE_FRAGMENTS][4],
                                     const Stage& stage, int token) {
#pragma unroll
  for (int f = 0; f < SCORE_FRAGMENTS; f += 2) {
    u32 narrowed[4];
    narrow_weights(narrowed, weights[f], weights[f + 1]);
    for_value_fragments<WARP_VALUE_BYTES>(stage, token + 8 * f, dim_warp(),
                                          [&](int i, u32 low, u32 high) { mma(sums[i], narrowed, low, high); });
  }
}

// The value dim in column `column` of fragment `fragment` of those sums.
__device__ inline int value_dim(int fragment, int column) {
  const int own = FP8 ? fragment / 2 * 16 + 2 * column + fragment % 2 : fragment * 8 + column;
  return dim_warp() * 8 * VALUE_FRAGMENTS + own;
}
