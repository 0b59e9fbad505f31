// One warp's share of a token's heads, numbered through its QUERY_HEADS queries, KV_HEADS keys and
// as many values. Queries and keys get an RMS norm if NORM, and values too if VALUE_NORM. Queries
// and keys then have their first TURNED_PAIRS pairs of dims rotated: i with i + TURNED_PAIRS or, if
// INTERLEAVED, 2i with 2i + 1. Queries grow with their position, unless GROWTH_PERIOD is zero. Keys
// and values go to the token's slot of the page pools. A token has AXES positions; where that is
// more than one, pair i reads the one that axes[i] names.
//
// Each input may be a slice of a wider tensor: its FIRST value, and its HEAD_ and TOKEN_STRIDE.
// If there are INPUT_PARTS, a token has that many float32 rows of PART_WIDTH, whose sum is the input.
#pragma once
#include "kv.cuh"

struct HeadOperands {
  const bf16 *query, *keys, *values;
  const int* positions;
  const float* frequencies;
  const int* axes;
  float factor, growth;
  const bf16 *query_norm, *key_norm, *value_norm;
  float epsilon, norm_offset;
  void *key_pages, *value_pages;
  const int* slots;
  int slot_count;
  float key_scale, value_scale;
};

// As predicated instructions, which the compiler would turn into branches around all that leads to them.
__device__ inline void store_if(bool wanted, bf16* to, bf16 value) {
  asm volatile("{.reg .pred p; setp.ne.s32 p, %2, 0; @p st.u16 [%0], %1;}" :: "l"(to), "h"(value), "r"(int(wanted)) : "memory");
}

__device__ inline void store_if(bool wanted, u8* to, u8 value) {
  asm volatile("{.reg .pred p; setp.ne.s32 p, %2, 0; @p st.u8 [%0], %1;}" :: "l"(to), "h"(u16(value)), "r"(int(wanted)) : "memory");
}

template <int COUNT, int DIM> struct Heads {
  static constexpr int HALF = ceil_div(DIM, 2), ROUNDS = ceil_div(HALF, 32);
  static constexpr int FIRST_VALUE = QUERY_HEADS + KV_HEADS, NONE = FIRST_VALUE + KV_HEADS;

  const HeadOperands& o;
  const size_t token;
  int slot = 0;
  int positions[ROUNDS];
  float frequencies[ROUNDS];
  Rotation rotations[ROUNDS];
  u32 query_gains[ROUNDS], key_gains[ROUNDS], value_gains[ROUNDS];
  float query_scale = 1.f;
  int numbers[COUNT];
  const u8* inputs[COUNT];
  void *pages[COUNT], *places[COUNT];

  // A lane has one pair of dims in each round. Those that do not turn are paired as neighbours.
  __device__ static bool is_own(int round) { return 32 * round + 32 <= HALF || 32 * round + threadIdx.x % 32 < HALF; }
  __device__ static int pair(int round) { return is_own(round) ? 32 * round + threadIdx.x % 32 : HALF - 1; }
  __device__ static bool turns(int round) { return TURNED_PAIRS == HALF || pair(round) < TURNED_PAIRS; }
  __device__ static int low(int round) { return turns(round) && !INTERLEAVED ? pair(round) : 2 * pair(round); }
  __device__ static int high(int round) { return low(round) + (turns(round) && !INTERLEAVED ? TURNED_PAIRS : 1); }

  __device__ Heads(const HeadOperands& o, size_t token) : o(o), token(token) {}

  // Reads nothing but early buffers.
  __device__ void read_early() {
    if constexpr (KV_HEADS > 0) slot = o.slots[token];
#pragma unroll
    for (int r = 0; r < ROUNDS; r++) {
      const auto gains = [&](const bf16* norm) { return norm[low(r)] | (u32(norm[high(r)]) << 16); };
      query_gains[r] = NORM ? gains(o.query_norm) : 0;
      key_gains[r] = NORM ? gains(o.key_norm) : 0;
      value_gains[r] = VALUE_NORM ? gains(o.value_norm) : 0;
      const int turned = turns(r) ? pair(r) : 0;
      const int axis = AXES > 1 ? max(0, min(o.axes[turned], AXES - 1)) : 0;
      positions[r] = o.positions[token * AXES + axis];
      frequencies[r] = o.frequencies[turned];
    }
  }

  __device__ void find_angles() {
#pragma unroll
    for (int r = 0; r < ROUNDS; r++)
      if (turns(r)) rotations[r] = rotation(positions[r], frequencies[r], o.factor);
    if constexpr (GROWTH_PERIOD > 0)
      query_scale = fmaf(o.growth, logf(1.f + max(positions[0], 0) / max(GROWTH_PERIOD, 1)), 1.f);
  }

  // Call after read_early. number_of(h) is NONE or more for no head. A head goes to place_of(number)
  // unless that is null: as bf16 if it is a query, and otherwise as it does to its page.
  template <class NumberOf, class PlaceOf> __device__ void prepare(NumberOf number_of, PlaceOf place_of) {
    find_angles();
#pragma unroll
    for (int h = 0; h < COUNT; h++) {
      const int number = numbers[h] = number_of(h);
      const bool is_key = number < FIRST_VALUE, is_stored = number >= QUERY_HEADS && number < NONE;
      const int kv_head = number - (is_key ? QUERY_HEADS : FIRST_VALUE);
      const bf16* tensor = !is_stored ? o.query : is_key ? o.keys : o.values;
      const size_t first = !is_stored ? QUERY_FIRST + token * QUERY_TOKEN_STRIDE + min(number, QUERY_HEADS - 1) * QUERY_HEAD_STRIDE
                           : is_key   ? KEY_FIRST + token * KEY_TOKEN_STRIDE + kv_head * KEY_HEAD_STRIDE
                                      : VALUE_FIRST + token * VALUE_TOKEN_STRIDE + kv_head * VALUE_HEAD_STRIDE;
      inputs[h] = reinterpret_cast<const u8*>(tensor) + first * (INPUT_PARTS ? sizeof(float) : sizeof(bf16));
      u8* page = static_cast<u8*>(is_key ? o.key_pages : o.value_pages) + (size_t(slot) * KV_HEADS + kv_head) * DIM * (FP8 ? 1 : 2);
      pages[h] = is_stored && in_range(slot, o.slot_count) ? page : nullptr;
      places[h] = number < NONE ? place_of(number) : nullptr;
      asm volatile("" : "+l"(inputs[h]), "+l"(pages[h]), "+l"(places[h]));  // worked out here, and not after the wait
      __builtin_assume(__isGlobal(inputs[h]));
    }
  }

  __device__ float input(int h, int dim) const {
    if constexpr (INPUT_PARTS == 0) return widen(reinterpret_cast<const bf16*>(inputs[h])[dim]);
    float sum = -0.f;
#pragma unroll
    for (int part = 0; part < INPUT_PARTS; part++) sum += reinterpret_cast<const float*>(inputs[h])[part * PART_WIDTH + dim];
    return sum;
  }

  // Call after the wait. It has no branch, so that the work on all its heads overlaps.
  __device__ void rotate() const {
    float a[COUNT][ROUNDS], b[COUNT][ROUNDS], squares[COUNT] = {};
#pragma unroll
    for (int h = 0; h < COUNT; h++) {
#pragma unroll
      for (int r = 0; r < ROUNDS; r++) {
        a[h][r] = input(h, low(r));
        b[h][r] = input(h, high(r));
        if (is_own(r)) squares[h] = fmaf(a[h][r], a[h][r], fmaf(b[h][r], b[h][r], squares[h]));
      }
    }
#pragma unroll
    for (int h = 0; h < COUNT && NORM; h++) squares[h] = warp_reduce(squares[h], Sum());
#pragma unroll
    for (int h = 0; h < COUNT; h++) {
      const bool is_query = numbers[h] < QUERY_HEADS, is_value = numbers[h] >= FIRST_VALUE;
      const float scale = rsqrtf(fmaf(squares[h], 1.f / DIM, o.epsilon));
#pragma unroll
      for (int r = 0; r < ROUNDS; r++) {
        float first = a[h][r], second = b[h][r];
        if constexpr (NORM) {
          const u32 gains = is_query ? query_gains[r] : is_value ? value_gains[r] : key_gains[r];
          const bool normed = VALUE_NORM || !is_value;
          first *= normed ? scale * (o.norm_offset + widen(gains)) : 1.f;
          second *= normed ? scale * (o.norm_offset + widen(gains >> 16)) : 1.f;
        }
        float turned_first = first, turned_second = second;
        rotations[r].apply(turned_first, turned_second);
        store(h, r, low(r), is_value ? first : turned_first);
        store(h, r, high(r), is_value ? second : turned_second);
      }
    }
  }

  __device__ void store(int h, int round, int dim, float value) const {
    const bool is_query = numbers[h] < QUERY_HEADS;
    const bf16 narrowed = narrow(is_query ? value * query_scale : value);
    if constexpr (FP8) {
      const u8 code = to_fp8(value / (numbers[h] < FIRST_VALUE ? o.key_scale : o.value_scale));
      store_if(is_own(round) && pages[h], static_cast<u8*>(pages[h]) + dim, code);
      store_if(is_own(round) && places[h] && !is_query, static_cast<u8*>(places[h]) + dim, code);
    } else {
      store_if(is_own(round) && pages[h], static_cast<bf16*>(pages[h]) + dim, narrowed);
    }
    store_if(is_own(round) && places[h] && (is_query || !FP8), static_cast<bf16*>(places[h]) + dim, narrowed);
  }
};
