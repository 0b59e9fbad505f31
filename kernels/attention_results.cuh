// What becomes of an item's softmax: a row of out[tokens, KV_HEADS * GROUP, VALUE_DIM] or, where its
// tile is split, a partial result. If GATED, each result is scaled by the sigmoid of its gate,
// which may be a slice of a wider tensor.
//
// Each partition of a split tile draws a ticket, and the one with the last joins them all.
// It knows that the others are running and wait for nothing, so it can poll for their results with
// no fence between. Mailboxes start and end as zeros, and no word is posted as zero. While all blocks
// can run at once, the holders of the last few tickets may share a join. Pooled tiles then draw none,
// and go by the numbers of their partitions.
//
// This is the tail of a node that has one warp for each scheduler, so it avoids branches.
//
// Where sequences share a prefix, a decode kernel that HANDS_OVER leaves their queries and their
// results over their own tokens to a kernel that TAKES_OVER, whose queries are those members.
#pragma once
#include "attention_softmax.cuh"
#include "attention_work.cuh"

constexpr int KV_SLICES = KV_HEADS * SLICES;  // a head of the output is SLICES runs of VALUE_DIM
constexpr int QUADS = round_up(VALUE_DIM, 16) / 4;

constexpr u32 MOST_POLLS = 1 << 23;  // seconds of them, after which a fault is better than a hang

// A row's index among all [token, head] pairs.
__device__ inline size_t flat_row(const Item& item, int row, int kv_head) {
  return size_t(item.token(row)) * (KV_HEADS * GROUP) + item.head(row, kv_head);
}

// One row's softmax over some tokens: its largest score in base 2, the total of 2^(score - peak),
// and the values summed with those weights.
struct alignas(16) Partial {
  float sums[4 * QUADS];
  float peak, total;
};

// One head of a sequence that shares a prefix.
struct alignas(16) Handover {
  Partial own;
  bf16 query[VALUE_DIM];
  int token;
};

// Four dims of a Partial.
struct Quad {
  float4 sums = {};
  float peak = MINUS_INFINITY, total = 0;

  Quad() = default;
  __device__ Quad(float peak, float total) : peak(peak), total(total) {}
  __device__ Quad(const Partial& of, int quad)
      : sums(reinterpret_cast<const float4*>(of.sums)[quad]), peak(of.peak), total(of.total) {}

  // That of the lane whose number differs by the bits of `lanes`.
  __device__ Quad across(int lanes) const {
    const auto theirs = [&](float value) { return __shfl_xor_sync(ALL_LANES, value, lanes); };
    Quad other(theirs(peak), theirs(total));
    other.sums = {theirs(sums.x), theirs(sums.y), theirs(sums.z), theirs(sums.w)};
    return other;
  }

  template <int COUNT> __device__ void merge(const Quad (&others)[COUNT]) {
    float top = peak;
#pragma unroll
    for (const Quad& other : others) top = fmaxf(top, other.peak);
    const float a = power_of_two(peak - finite(top));
    sums = {a * sums.x, a * sums.y, a * sums.z, a * sums.w};
    total *= a;
    peak = top;
#pragma unroll
    for (const Quad& other : others) {
      const float b = power_of_two(other.peak - finite(top));
      sums = {sums.x + b * other.sums.x, sums.y + b * other.sums.y, sums.z + b * other.sums.z, sums.w + b * other.sums.w};
      total += b * other.total;
    }
  }
};

// Neighbouring lanes trade halves of two fragments, so that each has one quad of every 16 dims.
__device__ inline int own_quad(int i) { return 4 * i + threadIdx.x % 2 * 2 + threadIdx.x % 4 / 2; }

template <int FRAGMENTS> __device__ inline float4 own_sums(const float (&sums)[FRAGMENTS][4], int h, int i) {
  const bool odd = threadIdx.x % 2;
  const float *a = sums[2 * i] + 2 * h, *b = sums[2 * i + 1] + 2 * h;
  const float x = __shfl_xor_sync(ALL_LANES, odd ? a[0] : b[0], 1);
  const float y = __shfl_xor_sync(ALL_LANES, odd ? a[1] : b[1], 1);
  return odd ? float4{x, y, b[0], b[1]} : float4{a[0], a[1], x, y};
}

// A Quad in 16 bytes. Each word has the top of one sum, divided by the total, then a one, and then
// a byte of the peak that goes with a total of one.
struct alignas(16) Mail {
  u32 words[4];

  Mail() = default;
  __device__ Mail(const Quad& quad) {
    const float factor = quad.total == 0.f ? 0.f : __fdividef(1.f, quad.total);
    const float means[4] = {quad.sums.x * factor, quad.sums.y * factor, quad.sums.z * factor, quad.sums.w * factor};
    const u32 peak = __float_as_uint(quad.peak + __log2f(quad.total));
#pragma unroll
    for (int i = 0; i < 4; i++) words[i] = __byte_perm(__float_as_uint(means[i]), peak, 0x3214 + i) | 0x100;
  }

  // Makes it the result of no tokens. NVRTC 13.5 drops a member's initializer in arrays of arrays.
  __device__ void reset() {
    words[0] = words[1] = 0x100;
    words[2] = 0x180;
    words[3] = 0x1ff;
  }

  __device__ Quad open() const {
    const u32 low = __byte_perm(words[0], words[1], 0x40), high = __byte_perm(words[2], words[3], 0x40);
    Quad quad(__uint_as_float(__byte_perm(low, high, 0x5410)), 1.f);
    quad.sums = {__uint_as_float(words[0]), __uint_as_float(words[1]), __uint_as_float(words[2]), __uint_as_float(words[3])};
    return quad;
  }

  __device__ u32 is_whole() const { return words[0] & words[1] & words[2] & words[3] & 0x100; }

  __device__ void post_if(bool wanted, Mail* box) const {
    asm volatile("{.reg .pred p; setp.ne.s32 p, %5, 0; @p st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};}"
                 :: "l"(box), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(int(wanted)));
  }

  __device__ void fetch_if(bool wanted, const Mail* box) {
    asm volatile("{.reg .pred p; setp.ne.s32 p, %5, 0; @p ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];}"
                 : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3]) : "l"(box), "r"(int(wanted)));
  }

  __device__ static void clear_if(bool wanted, Mail* box) {
    asm volatile("{.reg .pred p; setp.ne.s32 p, %1, 0; @p st.relaxed.gpu.global.v4.u32 [%0], {0, 0, 0, 0};}"
                 :: "l"(box), "r"(int(wanted)));
  }
};

// Where a finished row goes. Its sink and gates can be asked for before its sums are known.
struct OutputRow {
  bf16* out;
  const bf16* gates;
  float sink, value_scale;
  Partial* handed;  // takes the result instead, unless null

  __device__ Packed<4> gates_of(int quad) const {
    Packed<4> found = {};
#pragma unroll
    for (int i = 0; i < 4 && GATED; i++) found.at[i] = gates[min(4 * quad + i, VALUE_DIM - 1)];
    return found;
  }

  __device__ void write_if(bool wanted, int quad, const Quad& result, Packed<4> gate) const {
    if (HANDS_OVER && handed) {
      if (!wanted) return;
      reinterpret_cast<float4*>(handed->sums)[quad] = result.sums;
      if (quad == 0) reinterpret_cast<float2&>(handed->peak) = {result.peak, result.total};
      return;
    }
    const float total = result.total + (SINKS ? power_of_two(sink * LOG2_E - finite(result.peak)) : 0.f);
    const float factor = result.peak == MINUS_INFINITY ? 0.f : __fdividef(value_scale, total);
    float values[4] = {result.sums.x * factor, result.sums.y * factor, result.sums.z * factor, result.sums.w * factor};
#pragma unroll
    for (int i = 0; i < 4 && GATED; i++) values[i] = __fdividef(values[i], 1.f + __expf(-widen(gate.at[i])));
    if constexpr (VALUE_DIM % 4 == 0) {
      wanted &= 4 * QUADS == VALUE_DIM || 4 * quad < VALUE_DIM;
      asm volatile("{.reg .pred p; setp.ne.s32 p, %3, 0; @p st.global.v2.u32 [%0], {%1, %2};}"
                   :: "l"(out + 4 * quad), "r"(narrow_pair(values[0], values[1])),
                      "r"(narrow_pair(values[2], values[3])), "r"(int(wanted)));
    } else {
#pragma unroll
      for (int i = 0; i < 4; i++)
        if (wanted && 4 * quad + i < VALUE_DIM) out[4 * quad + i] = narrow(values[i]);
    }
  }
};

struct Results {
  const float* sinks;
  const bf16* gates;
  bf16* out;
  Mail* mailboxes;
  u32* tickets;
  Handover* handovers;
  float value_scale;
  const Item& item;
  int slice;

  __device__ Handover& handover(int row) const {
    const int member = TAKES_OVER ? item.token(row) : item.member;
    return handovers[member * (KV_HEADS * GROUP) + item.head(row, slice)];
  }

  __device__ OutputRow output(int row) const {
    const int head = item.head(row, u32(slice) / SLICES), first_dim = u32(slice) % SLICES * VALUE_DIM;
    const size_t token = TAKES_OVER ? handover(row).token : item.token(row);
    return {out + (token * (KV_HEADS * GROUP) + head) * (SLICES * VALUE_DIM) + first_dim,
            gates + GATE_FIRST + token * GATE_TOKEN_STRIDE + head * GATE_HEAD_STRIDE + first_dim,
            SINKS ? sinks[head] : 0.f, value_scale, HANDS_OVER && item.member >= 0 ? &handover(row).own : nullptr};
  }

  // A row's QUADS mailboxes for its first partition. Those of the next are PART_BOXES further on.
  static constexpr int PART_BOXES = KV_SLICES * ROWS * QUADS;
  __device__ Mail* boxes(int row) const {
    return mailboxes + u32((item.first_partial * KV_SLICES + slice) * ROWS + row) * QUADS;
  }

  // One thread draws for the rows from `first_row`, a multiple of 16. The last ticket wraps to zero.
  __device__ u32 draw_ticket(int first_row) const {
    return atomicInc(tickets + (item.first_partial * KV_SLICES + slice) * ceil_div(ROWS, 16) + first_row / 16, item.parts - 1);
  }

  // Joins `rows` rows from `first_row`. Where even MOST_ROWS have too few quads for the team, adjacent
  // lanes share out a quad's partitions.
  template <int TEAM, int MOST_ROWS, int MOST_QUADS, int AT_ONCE>
  __device__ void join(int first_row, int rows, int thread) const {
    constexpr int ALL = MOST_ROWS * QUADS, LANES = 4 * ALL <= TEAM ? 4 : 2 * ALL <= TEAM ? 2 : 1;
    join_quads<TEAM, LANES, ALL, MOST_QUADS, AT_ONCE>(first_row, 0, rows * QUADS, thread);
  }

  // Joins up to ALL quads, from `begin` to `end` as counted from `first_row`, as number `thread` of TEAM
  // threads. At a time, LANES of them take up to MOST_QUADS quads, of AT_ONCE partitions each.
  template <int TEAM, int LANES, int ALL, int MOST_QUADS, int AT_ONCE>
  __device__ void join_quads(int first_row, int begin, int end, int thread) const {
    constexpr int STRIDE = TEAM / LANES, EACH = ceil_div(ALL, STRIDE) < MOST_QUADS ? ceil_div(ALL, STRIDE) : MOST_QUADS;
    const int share = u32(thread) % LANES;
#pragma unroll 1
    for (int base = begin; base < (ALL > EACH * STRIDE ? end : begin + 1); base += EACH * STRIDE) {
      const auto index = [&](int e) -> u32 { return base + e * STRIDE + u32(thread) / LANES; };
      const auto is_own = [&](int e) { return index(e) < end; };
      OutputRow finished[EACH];
      Packed<4> gate[EACH];
      Quad results[EACH];
#pragma unroll
      for (int e = 0; e < EACH; e++) {
        finished[e] = output(first_row + min(index(e), end - 1) / QUADS);
        gate[e] = finished[e].gates_of(index(e) % QUADS);
      }
#pragma unroll 1
      for (int first = share; first < item.parts; first += AT_ONCE * LANES) {
        Mail* box = boxes(first_row) + first * PART_BOXES + index(0);
        const auto at = [&](int e, int j) { return box + (e * STRIDE + j * LANES * PART_BOXES); };
        const auto exists = [&](int e, int j) { return is_own(e) && first + j * LANES < item.parts; };
        Mail mail[EACH][AT_ONCE];
#pragma unroll
        for (int i = 0; i < EACH * AT_ONCE; i++) mail[i % EACH][i / EACH].reset();
#pragma unroll 1
        for (u32 whole = 0, polls = 0; !whole; polls++) {
          Mail::clear_if(polls == MOST_POLLS, nullptr);  // a fault; `trap` would make ptxas spill
          whole = ~0u;
#pragma unroll
          for (int i = 0; i < EACH * AT_ONCE; i++) mail[i % EACH][i / EACH].fetch_if(exists(i % EACH, i / EACH), at(i % EACH, i / EACH));
#pragma unroll
          for (int i = 0; i < EACH * AT_ONCE; i++) whole &= mail[i % EACH][i / EACH].is_whole();
        }
#pragma unroll
        for (int e = 0; e < EACH; e++) {
          Quad quads[AT_ONCE];
#pragma unroll
          for (int j = 0; j < AT_ONCE; j++) {
            Mail::clear_if(exists(e, j), at(e, j));
            quads[j] = mail[e][j].open();
          }
          results[e].merge(quads);
        }
      }
#pragma unroll
      for (int e = 0; e < EACH; e++) {
#pragma unroll
        for (int lanes = 1; lanes < LANES; lanes *= 2) results[e].merge({results[e].across(lanes)});
        finished[e].write_if(is_own(e) && share == 0, index(e) % QUADS, results[e], gate[e]);
      }
    }
  }
};
