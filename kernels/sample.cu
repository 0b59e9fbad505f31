// Picks one token for each sequence from float32 logits[*, vocab]; ops/sample.py defines the result.
// The grid is (fragments of the vocabulary, sequences), and the last block of a sequence to arrive
// finishes it. Up to eight nodes run this kernel, each at one STAGE:
//   SCAN    finds the best token and the softmax's denominator. Greedy sequences end here.
//   SELECT  finds 11 more bits of the smallest logit that top-k keeps or, `by_mass`, top-p.
//           Histograms are integers, so the order of arrival cannot change the result.
//   DRAW    adds Gumbel noise to the logits that are left, and takes the best.
#include "history.cuh"
#include "logits.cuh"

enum Stage { SCAN, SELECT, DRAW };
enum Flag { MASKED = 1, OFFSET = 2 };
constexpr int BINS = 2048, BINS_PER_THREAD = BINS / THREADS;

struct Settings {
  float temperature = 0.f;
  int top_k = 0;
  float top_p = 1.f, min_p = 0.f, penalty = 1.f;
  int flags = 0;
  u64 seed = 0;
};

struct Offsets {
  float presence, frequency;
  int counted_from;  // the first position whose token those two penalize
  int bans;          // the first entries, which hold only below the length `banned_until`
  int banned_until;
  int count;
  struct {
    int token;
    float bias;
  } entries[MOST_OFFSETS];
};

// A block's best candidate. SCAN adds the largest logit and the sum of exp(logit - peak), and DRAW
// the log-weight of that candidate and the sum of all weights.
struct Part {
  u64 best;
  float peak, total;
};

// What one node tells the next about a sequence.
struct State {
  float best, log_total;
  u32 floor;   // tokens with a smaller key are out
  u32 prefix;  // the bits of the next floor that are known so far
  u64 needed;  // the count or mass still to find among the keys with that prefix
};

// In lane `i`, the word of a row's bitmap that covers the warp's tokens `token_at(i)`.
__device__ inline u32 warp_word(const u32* bitmaps, int row, int vocab) {
  const int words = ceil_div(vocab, 32);
  return bitmaps[size_t(row) * words + min(token_at(threadIdx.x % PER_THREAD) / 32, words - 1)];
}

// The bit of `token_at(i)`. The whole warp calls it.
__device__ inline bool bit_of(u32 word, int i, int vocab) {
  return (__shfl_sync(~0u, word, i) >> (threadIdx.x % 32) & 1) && token_at(i) < vocab;
}

// Adds a sequence's penalties, biases and bans to this block's logits.
__device__ inline void add_offsets(float (&values)[PER_THREAD], const Offsets& own, History history,
                                   int length, int vocab) {
  constexpr int TOKENS = PER_THREAD * THREADS;
  __shared__ float added[TOKENS];  // first the counts, whose sums are exact in any order
  const int first = blockIdx.x * TOKENS;
  for (int i = threadIdx.x; i < TOKENS; i += THREADS) added[i] = 0.f;
  __syncthreads();
  if (own.presence != 0.f || own.frequency != 0.f) {
    for (int position = own.counted_from + threadIdx.x; position < length; position += THREADS) {
      const int token = history[position];
      if (in_range(token - first, TOKENS)) atomicAdd(added + token - first, 1.f);
    }
    __syncthreads();
    for (int i = threadIdx.x; i < TOKENS; i += THREADS)
      if (added[i] != 0.f) added[i] = -(own.presence + own.frequency * added[i]);
    __syncthreads();
  }
  // A token has one bias at most, and a ban swallows it in either order.
  for (int i = (length < own.banned_until ? 0 : own.bans) + threadIdx.x; i < own.count; i += THREADS) {
    const int token = own.entries[i].token;
    if (in_range(token - first, TOKENS)) atomicAdd(added + token - first, own.entries[i].bias);
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < PER_THREAD; i++)
    if (token_at(i) < vocab) values[i] = tame(values[i] + added[token_at(i) - first]);
}

// One level of a radix selection from the top. `weights` are zero for tokens that are out.
__device__ inline void select(const float (&values)[PER_THREAD], const u32 (&weights)[PER_THREAD], int level,
                              float top_p, int top_k, State& state, u64* histogram, u32* counter) {
  // Shared memory has no native 64-bit add, so each weight goes in as two halves.
  __shared__ u32 low[BINS], high[BINS];
  for (int bin = threadIdx.x; bin < BINS; bin += THREADS) low[bin] = high[bin] = 0;
  __syncthreads();
  const int shift = level == 0 ? 21 : level == 1 ? 10 : 0;
  const u32 known = level == 0 ? 0 : level == 1 ? ~0u << 21 : ~0u << 10;
  const u32 prefix = state.prefix & known;
  const u64 still_needed = state.needed;
#pragma unroll
  for (int i = 0; i < PER_THREAD; i++) {
    const u32 key = key_of(values[i]), bin = (key & ~known) >> shift;
    if ((key & known) != prefix) continue;
    if (weights[i] & 0xffff) atomicAdd(low + bin, weights[i] & 0xffff);
    if (weights[i] >> 16) atomicAdd(high + bin, weights[i] >> 16);
  }
  __syncthreads();
  for (int bin = threadIdx.x; bin < BINS; bin += THREADS)
    if (low[bin] | high[bin]) atomicAdd(histogram + bin, low[bin] + (u64(high[bin]) << 16));
  if (!last_to_arrive(counter, gridDim.x)) return;

  const int top = BINS - 1 - threadIdx.x * BINS_PER_THREAD;
  u64 counts[BINS_PER_THREAD], own = 0, total;
#pragma unroll
  for (int i = 0; i < BINS_PER_THREAD; i++) own += counts[i] = histogram[top - i];
#pragma unroll
  for (int i = 0; i < BINS_PER_THREAD; i++) histogram[top - i] = 0;
  u64 above = block_prefix<THREADS>(own, total);
  const u64 wanted = top_k ? u64(top_k) : u64(ceil(double(top_p) * double(total)));
  const u64 needed = level ? still_needed : max(1ull, min(total, wanted));
#pragma unroll
  for (int i = 0; i < BINS_PER_THREAD; i++) {
    if (above < needed && needed <= above + counts[i]) {
      state.prefix = prefix | (u32(top - i) << shift);
      state.needed = needed - above;
      if (level == 2) state.floor = state.prefix;
    }
    above += counts[i];
  }
}

extern "C" __global__ __launch_bounds__(THREADS, PER_THREAD > 8 ? 3 : 4) void sample(
    const float* logits, const int* logit_rows, const int* state_rows, const int* lengths,
    const Settings* settings, const u32* allowed, const u32* seen, const Offsets* offsets,
    const int* slot_tokens, const int* page_table, int* out, float* log_probs,
    float* sampled_log_probs, int* last_tokens, Part* parts, State* states, u64* histograms,
    u32* counters, int vocab, int table_width, int by_mass, int level) {
  let_next_kernel_start();
  wait_for_inputs();
  const int s = blockIdx.y, row = state_rows ? state_rows[s] : s;
  logits += size_t(logit_rows ? logit_rows[s] : s) * vocab;
  const Settings own = settings ? settings[row] : Settings{};
  State& state = states[s];
  if (STAGE != SCAN && own.temperature == 0.f) return;
  if (STAGE == SELECT && (by_mass ? own.top_p >= 1.f : own.top_k == 0)) return;

  // Penalized logits. Only tokens that the mask or the vocabulary rules out are minus infinity.
  float raw[PER_THREAD], values[PER_THREAD];
  load_logits(raw, logits, vocab);
#pragma unroll
  for (int i = 0; i < PER_THREAD; i++) values[i] = raw[i];
  if (own.penalty != 1.f) {
    const u32 word = warp_word(seen, s, vocab);
#pragma unroll
    for (int i = 0; i < PER_THREAD; i++)
      if (bit_of(word, i, vocab)) values[i] = tame(raw[i] > 0 ? raw[i] / own.penalty : raw[i] * own.penalty);
  }
  if (offsets && (own.flags & OFFSET))
    add_offsets(values, offsets[row], History(slot_tokens, page_table, table_width, row), lengths[s], vocab);
  if (own.flags & MASKED) {
    const u32 word = warp_word(allowed, row, vocab);
#pragma unroll
    for (int i = 0; i < PER_THREAD; i++)
      if (!bit_of(word, i, vocab)) values[i] = MINUS_INFINITY;
  }

  Part part{};
  if constexpr (STAGE == SCAN) {
    block_softmax(raw, part.peak, part.total);
#pragma unroll
    for (int i = 0; i < PER_THREAD; i++) part.best = max(part.best, candidate(values[i], token_at(i)));
  } else {
    const float best = state.best;
    const u32 floor = state.floor;
    const auto log_weight = [&](int i) {
      return key_of(values[i]) < floor ? MINUS_INFINITY : (values[i] - best) / own.temperature;
    };
    if constexpr (STAGE == SELECT) {
      u32 weights[PER_THREAD];
#pragma unroll
      for (int i = 0; i < PER_THREAD; i++)
        weights[i] = by_mass ? __float2uint_rn(__expf(log_weight(i)) * 0x1p31f) : values[i] != MINUS_INFINITY;
      select(values, weights, level, own.top_p, by_mass ? 0 : own.top_k, state,
             histograms + size_t(s) * BINS, counters + s);
      return;
    }
    const u64 stream = random_bits(random_bits(own.seed, 0), lengths[s]);
    const float least = logf(own.min_p);
#pragma unroll
    for (int i = 0; i < PER_THREAD; i++) {
      // Near zero, where a float is finest, the uniform gives the large noise that rare tokens need.
      const float uniform = fminf((float(u32(random_bits(stream, token_at(i)) >> 32)) + 0.5f) * 0x1p-32f, 0.99999994f);
      if (log_weight(i) < least) continue;
      const u64 drawn = candidate(log_weight(i) - logf(-log1pf(-uniform)), token_at(i));
      if (drawn > part.best) part.peak = log_weight(i);
      part.best = max(part.best, drawn);
      part.total += __expf(log_weight(i));
    }
    part.total = block_reduce<THREADS>(part.total, Sum());
  }

  const u64 block_best = block_reduce<THREADS>(part.best, Max());
  parts += s * gridDim.x;
  // Candidates are distinct, so one thread has the best. Without any, all hold the same part.
  if (part.best == block_best && (block_best || threadIdx.x == 0)) parts[blockIdx.x] = part;
  if (!last_to_arrive(counters + s, gridDim.x) || threadIdx.x >= 32) return;

  Part all{0, -LARGEST, 0.f};
  Denominator denominator;
  for (int i = threadIdx.x; i < gridDim.x; i += 32) {
    const Part other = parts[i];
    if constexpr (STAGE == SCAN) {
      denominator.add(other.peak, other.total);
    } else {
      all.total += other.total;
      if (other.best > all.best) all.peak = other.peak;
    }
    all.best = max(all.best, other.best);
  }
  const u64 best = warp_reduce(all.best, Max());
  float log_total, log_chance = 0.f;
  if constexpr (STAGE == SCAN) {
    log_total = denominator.logarithm();
  } else {
    log_total = state.log_total;
    log_chance = warp_reduce(all.best == best ? all.peak : MINUS_INFINITY, Max()) - logf(warp_reduce(all.total, Sum()));
  }
  if (threadIdx.x) return;
  if constexpr (STAGE == SCAN) state = {value_of(best >> 32), log_total, 0, 0, 0};
  const int token = ~u32(best);
  out[s] = token;
  if (log_probs) log_probs[s] = tame(logits[token]) - log_total;
  if (sampled_log_probs) sampled_log_probs[s] = log_chance;
  if (last_tokens) last_tokens[2 * row + lengths[s] % 2] = token;
}
