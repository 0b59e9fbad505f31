// What the kernels for one token or a few share: which rows a block takes, and how their products are finished.
//
// x[K] goes through up to three matrices w_i[N_i, K]:
//   optional RMS norm of x -> products -> optional biases -> one of
//   PLAIN   out_i = ungated(product_i * scale + an optional residual); bf16 or, with WIDE_OUTPUT, float32
//   GATED   out0 = activation(product0) * product1
//   ROTARY  out0 = rope(product0); rope(product1) and product2 go to a slot of pools out1 and out2
// A block takes PAIRS pairs of rows, paired as the epilogue needs them.
#pragma once
#include "kv.cuh"

enum Epilogue { PLAIN, GATED, ROTARY };

__device__ constexpr int pairs_in(int rows) { return EPILOGUE == GATED ? rows : ceil_div(rows, 2); }
constexpr int FIRST_BLOCK1 = ceil_div(pairs_in(N0), PAIRS);
constexpr int FIRST_BLOCK2 = FIRST_BLOCK1 + ceil_div(pairs_in(N1), PAIRS);
constexpr int ALL_SHARES = EPILOGUE == GATED ? FIRST_BLOCK1 : FIRST_BLOCK2 + ceil_div(pairs_in(N2), PAIRS);

struct Share {
  int matrix, rows, first_pair;

  __device__ Share(int block) {
    matrix = EPILOGUE == GATED || N1 == 0 ? 0 : (block >= FIRST_BLOCK1) + (block >= FIRST_BLOCK2);
    rows = pick(matrix, N0, N1, N2);
    first_pair = (block - pick(matrix, 0, FIRST_BLOCK1, FIRST_BLOCK2)) * PAIRS;
  }

  // Of eight pairs, from this share's first to the end of its matrix.
  __device__ int tiles_left() const { return ceil_div(pairs_in(rows) - first_pair, 8); }

  // Of three things that belong to the matrices, the one for a pair's first or second row.
  template <class T> __device__ T of(int second, T a, T b, T c) const {
    return EPILOGUE == GATED && second ? b : pick(matrix, a, b, c);
  }

  __device__ int2 rows_of(int own_pair) const {
    const int pair = first_pair + own_pair;
    if constexpr (EPILOGUE == ROTARY) {
      constexpr int HALF = (HEAD_DIM + 1) / 2;
      const int first = pair / HALF * HEAD_DIM + pair % HALF;
      return make_int2(first, first + HALF);
    }
    return EPILOGUE == GATED ? make_int2(pair, pair) : make_int2(2 * pair, 2 * pair + 1);
  }
};

// One lane finishes each pair. It asks for its operands before the products.
struct Finisher {
  const Share share;
  const int2 row;
  const bool active, has_second;
  Rotation rope;
  int slot = 0;

  __device__ Finisher(const Share& share, int pair, bool chosen)
      : share(share), row(share.rows_of(pair)), active(chosen && row.x < share.rows),
        has_second(row.y < share.rows) {}

  __device__ void find_rotation(const int* positions, const float* frequencies, float factor, const int* slots) {
    if (EPILOGUE == ROTARY && active) {  // the planner puts a plain edge after their writer
      slot = *slots;
      if (share.matrix < 2) rope = rotation(*positions, frequencies[row.x % HEAD_DIM], factor);
    }
  }

  __device__ Packed<2> biases(const bf16* bias0, const bf16* bias1, const bf16* bias2, size_t expert) const {
    const bf16 *first = share.of(0, bias0, bias1, bias2), *second = share.of(1, bias0, bias1, bias2);
    Packed<2> bias = {};
    if (BIASED && active && first) bias.at[0] = first[expert * share.rows + row.x];
    if (BIASED && active && second && has_second) bias.at[1] = second[expert * share.rows + row.y];
    return bias;
  }

  // Call after the wait.
  __device__ Packed<2> residuals(const bf16* residual) const {
    Packed<2> carried = {};
    if constexpr (RESIDUAL && N0 % 2 == 0) return active ? *reinterpret_cast<const Packed<2>*>(residual + row.x) : carried;
    if (RESIDUAL && active) carried.at[0] = residual[row.x];
    if (RESIDUAL && active && has_second) carried.at[1] = residual[row.y];
    return carried;
  }

  // `a` and `b` have their biases. They go to row `out_row` of the output.
  __device__ void finish(float a, float b, Packed<2> carried, void* out, size_t out_row, float scale, float limit,
                         int slot_count = 0, float key_scale = 1, float value_scale = 1) const {
    if (!active) return;
    const size_t first = out_row * share.rows + row.x, second = out_row * share.rows + row.y;
    a = a * scale + widen(carried.at[0]);
    b = b * scale + widen(carried.at[1]);
    if constexpr (EPILOGUE == GATED) {
      static_cast<bf16*>(out)[first] = narrow(gate(ACTIVATION, a, b, limit));
      return;
    }
    a = ungated(ACTIVATION, a);
    b = ungated(ACTIVATION, b);
    if (EPILOGUE == ROTARY && share.matrix < 2) rope.apply(a, b);
    if (EPILOGUE == ROTARY && share.matrix > 0) {
      if (!in_range(slot, slot_count)) return;
      const float page_scale = share.matrix == 1 ? key_scale : value_scale;
      store_in_page<FP8>(out, size_t(slot) * share.rows + row.x, a, page_scale);
      store_in_page<FP8>(out, size_t(slot) * share.rows + row.y, b, page_scale);
    } else if (WIDE_OUTPUT) {
      static_cast<float*>(out)[first] = a;
      if (has_second) static_cast<float*>(out)[second] = b;
    } else {
      static_cast<bf16*>(out)[first] = narrow(a);
      if (has_second) static_cast<bf16*>(out)[second] = narrow(b);
    }
  }
};
