// One span of up to COLUMNS rows of x as right operands of `mma`, and their product with a warp tile.
// With g = lane / 4 and t = lane % 4, a lane holds octet t of each 32 values of rows g, g + 8 and so on.
// Fewer than eight rows are folded: each takes several columns, which share its span between them.
// Codes are multiplied as they are. A group's scale then applies to its sum, and its min to the total of x.
#pragma once
#include "warp_tile.cuh"

constexpr int CHUNKS = SPAN / 32;
constexpr int OWN_CHUNKS = COLUMNS < 8 ? COLUMNS : CHUNKS;  // in one column
static_assert(COLUMNS == 2 || COLUMNS == 4 || COLUMNS % 8 == 0, "whole folds or whole tiles");

// A float32 as two TF32 operands, since `mma` ignores the low 13 bits of each.
struct SplitFloat {
  u32 high, low;

  __device__ SplitFloat(float value) : high(__float_as_uint(value) & 0xffffe000u) {
    low = __float_as_uint(value - __uint_as_float(high));
  }
};

// For the first COLUMN_TILES eights of the columns.
template <int COLUMN_TILES> struct TokenColumns {
  static constexpr int PARTS = GROUP == 32 ? 2 : 1;  // the groups that two chunks lie in
  u32 pairs[COLUMN_TILES][OWN_CHUNKS][4];
  float totals[COLUMN_TILES][PARTS];  // of chunks 2t and 2t + 1

  // The row of x in this lane's column of tile n, and the first chunk of a column's part of the span.
  __device__ static int token(int n) { return (8 * n + threadIdx.x % 32 / 4) % COLUMNS; }
  __device__ static int first_chunk(u32 column) { return column / OWN_CHUNKS * OWN_CHUNKS; }

  __device__ void load(const bf16* (&rows)[COLUMN_TILES], int span) {
#pragma unroll
    for (int n = 0; n < COLUMN_TILES; n++) {
#pragma unroll
      for (int c = 0; c < OWN_CHUNKS; c++) {
        const int column = span * SPAN + 32 * (first_chunk(threadIdx.x % 32 / 4) + c) + threadIdx.x % 4 * 8;
        const uint4 v = K % SPAN == 0 || column < K ? *reinterpret_cast<const uint4*>(rows[n] + column) : uint4{};
        reinterpret_cast<uint4&>(pairs[n][c]) = v;
      }
    }
  }

  struct Squares { float at[COLUMN_TILES]; };

  // Takes in a norm's weights, and gives the sum of each row's squares: that factor commutes with the product.
  __device__ Squares apply_norm(const uint4 (&gains)[32]) {
    Squares squares;
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int n = 0; n < COLUMN_TILES; n++) {
      float even[4] = {}, odd[4] = {};  // x times its own transpose, whose diagonal is wanted
#pragma unroll
      for (int c = 0; c < OWN_CHUNKS; c++) {
        u32(&p)[4] = pairs[n][c];
        mma(even, {p[0], p[2], p[1], p[3]}, p[0], p[1]);
        mma(odd, {p[0], p[2], p[1], p[3]}, p[2], p[3]);
        const uint4 gain = gains[4 * (first_chunk(g) + c) + t];
        p[0] = apply_gains<NORM_OFFSET>(p[0], gain.x);
        p[1] = apply_gains<NORM_OFFSET>(p[1], gain.y);
        p[2] = apply_gains<NORM_OFFSET>(p[2], gain.z);
        p[3] = apply_gains<NORM_OFFSET>(p[3], gain.w);
      }
      const float own = g % 2 ? even[1] + odd[3] : even[0] + odd[2];
      squares.at[n] = __shfl_sync(ALL_LANES, own, 4 * g + g / 2);
      for (int step = 4 * OWN_CHUNKS; step < 32; step *= 2) squares.at[n] += __shfl_xor_sync(ALL_LANES, squares.at[n], step);
    }
    return squares;
  }

  // Pairs the values as `Octet` does, and lifts them so that their products with codes stay normal.
  __device__ void prepare() {
    if constexpr (!PACKED) return;
    constexpr int ODD_LIFT = LIFT - (AFFINE ? Octet::ODD_POSITION : 0);
#pragma unroll
    for (int n = 0; n < COLUMN_TILES; n++) {
      float sums[4] = {};
#pragma unroll
      for (int c = 0; c < OWN_CHUNKS; c++) {
        u32(&p)[4] = pairs[n][c];
        const u32 far[4] = {__byte_perm(p[0], p[2], 0x5410), __byte_perm(p[0], p[2], 0x7632),
                            __byte_perm(p[1], p[3], 0x5410), __byte_perm(p[1], p[3], 0x7632)};
        const u32 ones = threadIdx.x % 32 / 4 % OWN_CHUNKS == c ? powers_of_two(0, 0) : 0;
        if constexpr (AFFINE) mma(sums, far, ones, ones);
#pragma unroll
        for (int i = 0; i < 4; i++)
          p[i] = multiply_pairs(far[i], i % 2 ? powers_of_two(ODD_LIFT, ODD_LIFT) : powers_of_two(LIFT, LIFT));
      }
      const bool is_own = first_chunk(threadIdx.x % 32 / 4) == first_chunk(threadIdx.x % 4 * 2);
      const float chunk_totals[2] = {is_own ? sums[0] + sums[2] : 0.f, is_own ? sums[1] + sums[3] : 0.f};
#pragma unroll
      for (int part = 0; part < PARTS; part++)
        totals[n][part] = PARTS == 2 ? chunk_totals[part] : chunk_totals[0] + chunk_totals[1];
    }
  }

  // `stage` is a warp tile and then its scales. A lane gets the fragment of rows 2t and 2t + 1 of x.
  __device__ void multiply(float (&sums)[COLUMN_TILES][4], const u8* stage, int upper_skew, int lower_skew) const {
    constexpr int WHOLE_GROUP = PACKED && !FINE ? GROUP / 32 : 4, GROUP_CHUNKS = WHOLE_GROUP < OWN_CHUNKS ? WHOLE_GROUP : OWN_CHUNKS;
    const int own_first = first_chunk(threadIdx.x % 4 * 2);
    const RowScales upper(stage + WARP_TILE_BYTES, upper_skew, 0), lower(stage + WARP_TILE_BYTES, lower_skew, 1);
    float scaled[COLUMN_TILES][4] = {}, group[COLUMN_TILES][4];
    float scales[OWN_CHUNKS / GROUP_CHUNKS][2];
#pragma unroll
    for (int i = 0; i < OWN_CHUNKS / GROUP_CHUNKS; i++) {
      const int index = (own_first + i * GROUP_CHUNKS) / WHOLE_GROUP;
      scales[i][0] = upper.scale<OWN_CHUNKS == CHUNKS>(index);
      scales[i][1] = lower.scale<OWN_CHUNKS == CHUNKS>(index);
    }
    Octet octets[4];
#pragma unroll
    for (int c = 0; c < CHUNKS; c++) {
      if (c % 2 == 0) load_octets(octets, stage, c);
      Octet &a = octets[c % 2 * 2], &b = octets[c % 2 * 2 + 1];
      if constexpr (FINE) {
        a.levels = upper.levels(c);
        b.levels = lower.levels(c);
      }
#pragma unroll
      for (int n = 0; n < COLUMN_TILES; n++) {
        for (int i = 0; i < 4 && c % GROUP_CHUNKS == 0; i++) group[n][i] = 0;
#pragma unroll
        for (int i = 0; i < 4; i += 2)
          mma(group[n], {a.pair(i), b.pair(i), a.pair(i + 1), b.pair(i + 1)}, pairs[n][c % OWN_CHUNKS][i],
              pairs[n][c % OWN_CHUNKS][i + 1]);
        for (int i = 0; i < 4 && (c + 1) % GROUP_CHUNKS == 0; i++)
          if (first_chunk(c) == own_first) scaled[n][i] += group[n][i] * scales[c % OWN_CHUNKS / GROUP_CHUNKS][i / 2];
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * COLUMN_TILES; i++) sums[i / 4][i % 4] = scaled[i / 4][i % 4] * power_of_two(PACKED ? -CODE_EXPONENT - LIFT : 0);
#pragma unroll
    for (int part = 0; part < PARTS && AFFINE; part++) {
      const int index = (threadIdx.x % 4 * 2 + part) * 32 / GROUP;
      const float mins[2] = {upper.min_value(index), lower.min_value(index)};
      const u32 a = __float_as_uint(mins[0]), b = __float_as_uint(mins[1]);
#pragma unroll
      for (int n = 0; n < COLUMN_TILES; n++) {
        const SplitFloat total = totals[n][part];
        if constexpr (WIDE_LEVELS) {
          const SplitFloat wide_a = mins[0], wide_b = mins[1];
          mma_tf32(sums[n], {wide_a.high, wide_b.high, wide_a.high, wide_b.high}, total.high, total.low);
          mma_tf32(sums[n], {wide_a.low, wide_b.low, wide_a.low, wide_b.low}, total.high, total.low);
        } else {
          mma_tf32(sums[n], {a, b, a, b}, total.high, total.low);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * COLUMN_TILES; i++) {
      float& sum = sums[i / 4][i % 4];
      for (int step = OWN_CHUNKS / 2; step < 4; step *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, step);
    }
  }
};
