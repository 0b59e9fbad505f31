// Causal attention of query[tokens, KV_HEADS * GROUP, QUERY_DIM] over paged keys and values, into
// out[tokens, KV_HEADS * GROUP, VALUE_DIM]. The grid is (KV heads, work items), and any height
// is right: blocks stride over the items. Those come from `schedule`, or without one from
// `token_count` and `tokens`, for a single sequence.
//
// A block reads its KV head once for all ROWS of its tile. Decode spreads its warps over tokens,
// and prompts over rows. A POOLED tile is that of attention_pooled.cuh.
//
// The pages of a sequence with STREAMED_FROM tokens or more leave L2 first. Those of a shorter one
// may still be there at the next step.
//
// EARLY is an exception to the wait rule: the schedule, the page table and the KV of earlier
// steps are read before the wait. The planner sets it only if a plain edge follows every writer
// of the first two, and if the op declares that this launch stores only its queries' own tokens.
// Those tokens, and the queries, are read after the wait.
//
// With ONE_QUERY, each sequence has one token. With FUSED_ROPE too, the kernel first does the work
// of heads.cuh for it. Every partition rotates the queries, and the one that ends at the token
// stores its key and value.
//
// With SEES_AHEAD, a query also sees the `ahead[token]` tokens after its own.
//
// While there are no more blocks than MULTIPROCESSORS, each with one item, all of them run at once.
constexpr int QUERY_HEADS = KV_HEADS * GROUP, SLICES = 1;
#include "attention_pages.cuh"
#include "attention_pooled.cuh"
#include "attention_results.cuh"
#include "heads.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr bool ONE_TILE = ONE_QUERY && GROUP <= ROWS;  // for each sequence
constexpr int MOST_ROWS = ONE_TILE ? GROUP : ROWS;
constexpr int HALVES = MOST_ROWS <= 8 ? 1 : 2;  // of a warp's 16 rows that can be in use
static_assert((POOLED || ROWS == 16 * ROW_WARPS) && WARP_TOKENS % 16 == 0, "whole fragments for each warp");

static_assert(SHARED_BYTES >= STAGES * sizeof(Stage) + (FUSED_ROPE || POOLED) * MOST_ROWS * sizeof(QueryRow), "the ring, then queries");
static_assert(!POOLED || (ONE_QUERY && !SEES_AHEAD && !HANDS_OVER), "a pooled tile has no mask, and shares no prefix");
static_assert(!POOLED || (WARP_TOKENS == 16 && QUERY_DIM % 8 == 0), "one fragment of tokens, and whole chunks of queries");
static_assert(!FUSED_ROPE || (EARLY && ONE_TILE && KEY_DIM == VALUE_DIM), "see store_in_attention");
static_assert(!LATENT || !(FUSED_ROPE || HANDS_OVER), "those take queries as wide as the keys");
static_assert(POOLED || SHARED_BYTES >= TOKEN_WARPS * ROWS * sizeof(Partial), "the results reuse the ring");

struct Softmax : OnlineSoftmax<VALUE_FRAGMENTS> {
  __device__ void spill(Partial* rows, int count) const {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int h = 0; h < HALVES; h++) {
      const float whole = warp_reduce<4>(total[h], Sum());
      if (g + 8 * h >= count) continue;
      Partial& row = rows[g + 8 * h];
      if (t == 0) reinterpret_cast<float2&>(row.peak) = {peak[h], whole};
#pragma unroll
      for (int f = 0; f < VALUE_FRAGMENTS; f++) {
        if (VALUE_BYTES > 4 * QUADS * ELEMENT && value_dim(f, 0) >= 4 * QUADS) continue;
        row.sums[value_dim(f, 2 * t)] = sums[f][2 * h];
        row.sums[value_dim(f, 2 * t + 1)] = sums[f][2 * h + 1];
      }
    }
  }
};

// Hides all but the `reach` tokens up to each row's `last`. `first` is the first score's position.
__device__ inline void mask(float (&scores)[SCORE_FRAGMENTS][4], int first, const int (&last)[2], const u32 (&reach)[2]) {
#pragma unroll
  for (int f = 0; f < SCORE_FRAGMENTS; f++) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int position = first + 8 * f + threadIdx.x % 4 * 2 + i % 2;
      if (u32(last[i / 2] - position) >= reach[i / 2]) scores[f][i] = MINUS_INFINITY;
    }
  }
}

// Where one warp spans all rows and dims, it loads the very tokens that it reads.
__device__ inline void sync_stage_users() {
  if constexpr (ROW_WARPS * DIM_WARPS == 1 && !POOLED) __syncwarp(); else __syncthreads();
}

using OwnHeads = Heads<ceil_div(GROUP + 2, WARPS), KEY_DIM>;

// Waits for the inputs, and leaves the block's queries in `rotated` and the token's KV in its page.
// The result says whether that went into the ring as well, which spares reading it back.
__device__ inline bool rotate_heads(const Item& item, OwnHeads& heads, int read_slot, Stage* ring, QueryRow* rotated) {
  const int warp = uniform_warp<THREADS>(), first = blockIdx.x * GROUP, offset = item.past - item.origin<ALIGNED_TOKENS>();
  const bool stores = item.past < 0 || (item.begin <= item.past && item.past < item.end);
  const bool into_ring = KEY_BYTES == KEY_DIM * ELEMENT && in_range(offset, STAGES * TILE) && read_slot != ABSENT &&
                         read_slot == heads.slot;
  const auto number_of = [&](int h) {
    const int own = h * WARPS + warp;
    return own < GROUP ? first + own : stores ? QUERY_HEADS + (own - GROUP) * KV_HEADS + int(blockIdx.x) : OwnHeads::NONE;
  };
  Stage& stage = ring[u32(offset) / TILE % STAGES];
  const u32 row = u32(offset) % TILE;
  heads.prepare(number_of, [&](int head) -> void* {
    if (head < QUERY_HEADS) return rotated[head - first];
    return !into_ring ? nullptr : head < OwnHeads::FIRST_VALUE ? stage.keys[row] : stage.values[row];
  });
  wait_for_inputs();
  heads.rotate();
  __syncthreads();  // other warps read what this one wrote
  return into_ring;
}

// One item's walk over its tiles of tokens, through the ring.
struct Walk {
  const Item& item;
  const Pages& pages;
  Stage* const ring;
  QueryRow* const queries;  // where the block keeps them, if it does
  const int origin, tiles;
  int slots[STAGES], next_page;
  bool has_late_rows;

  __device__ int position(int tile) const { return Pages::position(origin + tile * TILE); }
  __device__ bool is_late(int s) const { return EARLY && slots[s] != ABSENT && position(s) >= item.past; }

  // Fills the ring with what is there early, and waits for the inputs.
  __device__ Walk(const Item& item, const Pages& pages, const HeadOperands& operands, u8* shared)
      : item(item), pages(pages), ring(reinterpret_cast<Stage*>(shared)), queries(reinterpret_cast<QueryRow*>(ring + STAGES)),
        origin(item.origin<ALIGNED_TOKENS>()), tiles(ceil_div(item.end - origin, TILE)) {
    // Small reads go first: behind the copies, each would take microseconds.
#pragma unroll
    for (int s = 0; s < STAGES; s++)
      slots[s] = ALIGNED_TOKENS > 1 && position(s) < item.begin ? -1 : pages.page_at(position(s), item.end);
    next_page = pages.page_at(position(STAGES), item.end);
    const int own_page = FUSED_ROPE && item.past >= 0 ? pages.page_at(item.past, item.end) : -1;
    OwnHeads heads(operands, item.first_token);
    if constexpr (FUSED_ROPE) heads.read_early();
#pragma unroll
    for (int s = 0; s < STAGES; s++) {
      slots[s] = pages.slot(slots[s], position(s));
      if (s < tiles) pages.load(ring[s], is_late(s) ? SKIPPED : slots[s], EARLY);
      if (s < STAGES - 1) commit_copies();  // the last group takes the late rows too
    }
    has_late_rows = EARLY && item.past < min(item.end, origin + STAGES * TILE);
    if constexpr (FUSED_ROPE) has_late_rows &= !rotate_heads(item, heads, pages.slot(own_page, item.past), ring, queries);
    else if constexpr (EARLY) wait_for_inputs();
  }

  __device__ void load_late_rows() const {
    if (has_late_rows) {
#pragma unroll
      for (int s = 0; s < STAGES; s++) pages.load_rows(ring[s], slots[s], is_late(s));
    }
    commit_copies();
  }

  // Call after load_late_rows. Gives each tile to add(stage, position of its first token).
  template <class Add> __device__ void run(Add add) {
    for (int tile = 0; tile < tiles; tile++) {
      Stage& stage = ring[tile % STAGES];
      if (has_late_rows && tile < STAGES && origin + (tile + 1) * TILE > item.past) wait_for_copies<0>();
      else wait_for_copies<STAGES - 1>();
      sync_stage_users();
      add(stage, origin + tile * TILE);
      if (tile + STAGES < tiles) {
        sync_stage_users();  // before the stage is overwritten
        pages.load(stage, pages.slot(next_page, position(tile + STAGES)), false);
        next_page = pages.page_at(position(tile + STAGES + 1), item.end);  // a tile ahead of its use
      }
      commit_copies();
    }
  }
};

// A split tile's partition draws one as it starts.
struct Ticket {
  const int parts;
  const bool draws;
  const u32 number;

  __device__ Ticket(const Results& results, bool wanted)
      : parts(results.item.parts), draws(wanted && parts > 1 && threadIdx.x == 0), number(draws ? results.draw_ticket(0) : 0) {}

  // How many partitions start after this one. The whole block calls this, and meets here.
  __device__ int place() const {
    __shared__ u32 drawn;
    if (draws) drawn = number;
    __syncthreads();
    return parts - 1 - drawn;
  }
};

// Leaves the queries, and the token that they belong to, for the kernel that takes over.
template <class QueryOf> __device__ inline void hand_over(const Results& results, QueryOf query_of) {
  const Item& item = results.item;
  if (!HANDS_OVER || item.member < 0 || item.part > 0) return;
#pragma unroll 1
  for (int i = threadIdx.x; i < item.rows * ceil_div(KEY_DIM, 8); i += THREADS) {
    const int row = i / ceil_div(KEY_DIM, 8), chunk = i % ceil_div(KEY_DIM, 8);
    Handover& handover = results.handover(row);
    reinterpret_cast<uint4*>(handover.query)[chunk] = reinterpret_cast<const uint4*>(query_of(row))[chunk];
    if (chunk == 0) handover.token = item.first_token;
  }
}

// Runs one item, and leaves Partial[TOKEN_WARPS][ROWS] over the ring. Returns its ticket's place.
__device__ inline int attend(const Results& results, Walk& walk, const bf16* query, const ScoreScale& scale,
                             int window, const int* ahead) {
  const Item& item = results.item;
  const int team = uniform_warp<THREADS>() / DIM_WARPS, g = threadIdx.x % 32 / 4;
  const int first_row = team / TOKEN_WARPS * 16, token = team % TOKEN_WARPS * WARP_TOKENS;
  const Ticket ticket(results, true);
  const auto query_of = [&](int row) -> const bf16* {
    return FUSED_ROPE ? walk.queries[row] : query + flat_row(item, row, blockIdx.x) * QUERY_DIM;
  };
  hand_over(results, query_of);
  u32 queries[QUERY_STEPS][4];
  int own[2], further[2];
#pragma unroll
  for (int h = 0; h < 2; h++) {
    const int row = first_row + g + 8 * h;
    own[h] = item.position(row);
    if constexpr (SEES_AHEAD) further[h] = ahead[item.token(min(row, item.rows - 1))];
    load_query(queries, h, h < HALVES && row < item.rows ? query_of(row) : nullptr);
  }
  walk.load_late_rows();
  const u32 reach = window ? window : 0x7fffffff;
  const int earliest = item.position(first_row);
  const int latest = item.position(min(first_row + 16, item.rows) - 1);

  Softmax softmax;
  walk.run([&](const Stage& stage, int start) {
    const int first = start + token;
    if (first_row >= item.rows || first >= item.end || (!SEES_AHEAD && first > latest)) return;
    float scores[SCORE_FRAGMENTS][4];
    score_tokens(scores, queries, stage, token);
    if constexpr (SOFT_CAP) scale.cap<true>(scores);
    if constexpr (SEES_AHEAD)
      mask(scores, first, {own[0] + further[0], own[1] + further[1]}, {reach + further[0], reach + further[1]});
    else if (!ONE_QUERY && (first + WARP_TOKENS - 1 > earliest || latest - first >= reach))
      mask(scores, first, own, {reach, reach});
#pragma unroll
    for (int h = 0; h < HALVES; h++) softmax.rescale(h, softmax.weigh_row(h, scores, scale.to_base_2));
    gather_tokens(softmax.sums, scores, stage, token);
  });

  __syncthreads();  // every warp is done with the ring
  softmax.spill(reinterpret_cast<Partial*>(walk.ring) + team % TOKEN_WARPS * ROWS + first_row, item.rows - first_row);
  return ticket.place();
}

// Runs one item as a pooled tile, to its end.
template <int USED_ROWS>
__device__ inline void attend_pooled(const Results& results, Walk& walk, const bf16* query, const ScoreScale& scale, bool all_run) {
  using Tile = PooledTile<USED_ROWS, VALUE_BYTES / WARPS>;
  const Item& item = results.item;
  if constexpr (FUSED_ROPE) {
    walk.load_late_rows();
  } else {
    constexpr u32 CHUNKS = QUERY_DIM / 8, ROUNDS = ceil_div(MOST_ROWS * CHUNKS, THREADS);
    const uint4* from = reinterpret_cast<const uint4*>(query + flat_row(item, 0, blockIdx.x) * QUERY_DIM);
    uint4 chunks[ROUNDS];
#pragma unroll
    for (u32 r = 0; r < ROUNDS; r++) chunks[r] = from[min(r * THREADS + threadIdx.x, item.rows * CHUNKS - 1)];
    walk.load_late_rows();
#pragma unroll
    for (u32 r = 0; r < ROUNDS; r++) {
      const u32 index = r * THREADS + threadIdx.x;
      if (index < item.rows * CHUNKS) reinterpret_cast<uint4*>(walk.queries[index / CHUNKS])[index % CHUNKS] = chunks[r];
    }
  }
  const Ticket ticket(results, !all_run);
  __shared__ typename Tile::Pool pool;
  Tile tile{pool};
  walk.run([&](const Stage& stage, int) { tile.add(stage, walk.queries, scale); });
  tile.finish(results);
  if (item.parts > 1) Tile::join(results, all_run ? item.parts - 1 - item.part : ticket.place(), all_run);
}

// Merges the warps' results, and writes or posts them.
__device__ inline void finish_item(const Results& results, const Partial* of_warps) {
  constexpr int EACH = MOST_ROWS * QUADS > THREADS ? 2 : 1;
  const Item& item = results.item;
  const u32 all = item.rows * QUADS;
#pragma unroll 1
  for (u32 base = 0; base < all; base += EACH * THREADS) {
    const auto index = [&](int e) { return min(base + e * THREADS + threadIdx.x, all - 1); };
    const auto is_own = [&](int e) { return base + e * THREADS + threadIdx.x < all; };
    Quad merged[EACH];
#pragma unroll
    for (int e = 0; e < EACH; e++) {
      Quad each[TOKEN_WARPS];
#pragma unroll
      for (int w = 0; w < TOKEN_WARPS; w++) each[w] = {of_warps[w * ROWS + index(e) / QUADS], int(index(e) % QUADS)};
      merged[e].merge(each);
    }
    if (item.parts > 1) {
#pragma unroll
      for (int e = 0; e < EACH; e++)
        Mail(merged[e]).post_if(is_own(e), results.boxes(0) + item.part * Results::PART_BOXES + index(e));
    } else {
#pragma unroll
      for (int e = 0; e < EACH; e++) {
        const OutputRow finished = results.output(index(e) / QUADS);
        finished.write_if(is_own(e), index(e) % QUADS, merged[e], finished.gates_of(index(e) % QUADS));
      }
    }
  }
}

// The block is number `place` from the last of the tile's to start. Does its share, if it has one.
__device__ inline void join(const Results& results, int place, bool all_run) {
  constexpr int FEW_PARTS = 4, SHARE = ceil_div(MOST_ROWS, 8), JOINERS = ceil_div(MOST_ROWS, SHARE);
  const Item& item = results.item;
  if (item.parts <= FEW_PARTS) {
    if (place == 0) results.join<THREADS, MOST_ROWS, 2, FEW_PARTS>(0, item.rows, threadIdx.x);
  } else if (all_run && item.parts >= JOINERS) {
    const int rows = min(SHARE, item.rows - place * SHARE);
    if (rows > 0) results.join<THREADS, SHARE, 2, 9>(place * SHARE, rows, threadIdx.x);
  } else if (place == 0) {
    results.join<THREADS, MOST_ROWS, 2, 9>(0, item.rows, threadIdx.x);
  }
}

extern "C" __global__ __launch_bounds__(THREADS, MIN_BLOCKS) void paged_attention(
    const bf16* query, const bf16* keys, const bf16* values, const int* positions,
    const float* frequencies, const int* axes, float factor, float growth, const bf16* query_norm,
    const bf16* key_norm, const bf16* value_norm, float epsilon, float norm_offset, u8* key_pages, u8* value_pages,
    const int* slots, int slot_count, float key_scale, float value_scale, const int* page_table,
    const float* sinks, const bf16* gates, bf16* out, const Schedule* schedule, Mail* mailboxes, u32* tickets,
    Handover* handovers,
    int page_count, int table_width, int tokens, int token_count, int window, float scale, float soft_cap,
    int partition_tokens, int threshold_tokens, int budget, const int* ahead) {
  let_next_kernel_start();
  if constexpr (!EARLY) wait_for_inputs();
  extern __shared__ __align__(16) u8 shared[];

  const HeadOperands operands{query, keys, values, positions, frequencies, axes, factor, growth, query_norm, key_norm,
                              value_norm, epsilon, norm_offset, key_pages, value_pages, slots, slot_count, key_scale, value_scale};
  const Work work(schedule, tokens, token_count, window, {partition_tokens, threshold_tokens, budget});

  // The schedule has room for an item at every height of the grid, so this need not wait for the count.
  Item item = work.item(blockIdx.y);
  asm volatile("" ::: "memory");
  for (int index = blockIdx.y; index < work.count;) {
    if constexpr (ONE_TILE) {
      item.first_row = 0;
      item.rows = GROUP;
    }
    const Pages pages{{page_table + size_t(item.table_row) * table_width, page_count}, key_pages, value_pages,
                      STREAMED_FROM == 0 || item.past >= STREAMED_FROM ? l2_policy<true>() : l2_policy<false>()};
    const Results results{sinks, gates, out, mailboxes, tickets, handovers, value_scale, item, int(blockIdx.x)};
    const ScoreScale score_scale(scale * key_scale, soft_cap);
    const bool all_run = work.count <= gridDim.y && work.count * KV_HEADS <= MULTIPROCESSORS;
    Walk walk(item, pages, operands, shared);
    if constexpr (POOLED) {
      attend_pooled<MOST_ROWS>(results, walk, query, score_scale, all_run);
    } else {
      const int place = attend(results, walk, query, score_scale, window, ahead);
      finish_item(results, reinterpret_cast<const Partial*>(shared));
      if (item.parts > 1) join(results, place, all_run);
    }
    index += gridDim.y;
    if (index >= work.count) break;
    item = work.item(index);
    __syncthreads();  // the item before is done with shared memory
  }
  if constexpr (EARLY) wait_for_inputs();  // blocks without an item wait too
}
