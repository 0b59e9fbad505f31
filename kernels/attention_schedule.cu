// Lists the work items of a ragged batch, for every attention node with these lengths and this
// window. One block. Sequence s owns query tokens [query_starts[s], query_starts[s + 1]), or token
// s alone without `query_starts`, and row table_rows[s] of the page table, or row s.
//
// Sequences of up to FEW_QUERIES get decode tiles of ROWS, in `schedule`. Tiles of WIDE_ROWS go in any
// `wide_schedule`: those of the other sequences or, if SHARES, those of the prefixes of at least
// `shared_tokens` that sequences have in common. Their decode tiles then start after the prefix.
//
// With SEES_AHEAD, a tile also reads the `ahead[token]` tokens after its last query.
constexpr int SCHEDULED = true;
#include "attention_prefixes.cuh"
#include "attention_work.cuh"

// Sequence s has the queries from start(s), and tile_of(s, queries, first_row) is one of its tiles.
template <int TILE_ROWS, class Start, class TileOf>
__device__ inline void list_items(Schedule* schedule, int sequences, bool ragged, const SplitPolicy& policy,
                                  Start start, TileOf tile_of) {
  // Numbering tiles from here leaves each sequence enough numbers, with no scan.
  const auto first_tile = [&](int s) {
    return ragged ? start(s) * GROUP / TILE_ROWS + s : s * ceil_div(GROUP, TILE_ROWS);
  };
  const int tiles = first_tile(sequences);
  // In reverse, so that the long last tiles of a prompt start first. Unused numbers have no rows.
  const auto tile = [&](int index) {
    if (index >= tiles) return Item{};
    const int number = tiles - 1 - index, s = last_at_most(number, sequences, first_tile);
    const int first_row = (number - first_tile(s)) * TILE_ROWS, queries = start(s + 1) - start(s);
    return in_range(first_row, max(0, queries * GROUP)) ? tile_of(s, queries, first_row) : Item{};
  };

  const Item first = tile(threadIdx.x);
  u64 total = first.end - first.begin;
  for (int index = threadIdx.x + THREADS; index < tiles; index += THREADS) {
    const Item item = tile(index);
    total += item.end - item.begin;
  }
  total = block_reduce<THREADS>(total, Sum());

  u64 listed = 0;  // items in the low half, partial results in the high half
  for (int base = 0; base < tiles; base += THREADS) {
    const Item item = base ? tile(base + threadIdx.x) : first;
    const int parts = item.rows ? count_parts(item.end - item.begin, total, policy) : 0;
    u64 added;
    const u64 before = listed + block_prefix<THREADS>(parts | (u64(parts > 1 ? parts : 0) << 32), added);
    for (int part = 0; part < parts; part++)
      schedule->items[u32(before) + part] = partition(item, part, parts, before >> 32, policy);
    listed += added;
  }
  if (threadIdx.x == 0) schedule->count = u32(listed);
}

extern "C" __global__ __launch_bounds__(THREADS) void attention_schedule(
    const int* lengths, const int* query_starts, const int* table_rows, const int* page_table,
    Schedule* schedule, Schedule* wide_schedule, int sequences, int tokens, int table_height,
    int table_width, int window, int shared_tokens, int partition_tokens, int threshold_tokens,
    int budget, int wide_partition_tokens, int wide_threshold_tokens, int wide_budget,
    const int* ahead) {
  let_next_kernel_start();
  wait_for_inputs();
  const SplitPolicy policy{partition_tokens, threshold_tokens, budget};
  const SplitPolicy wide_policy{wide_partition_tokens, wide_threshold_tokens, wide_budget};
  const auto start = [&](int s) { return query_starts ? max(0, min(tokens, query_starts[s])) : s; };
  const auto row = [&](int s) { return table_rows ? table_rows[s] : s; };
  const auto length = [&](int s) {
    return in_range(row(s), table_height) ? max(0, min(table_width * PAGE_SLOTS, lengths[s])) : 0;
  };
  const auto extended = [&](Item item, int s) {
    if constexpr (SEES_AHEAD) item.end += max(0, min(length(s) - item.end, ahead[item.token(item.rows - 1)]));
    return item;
  };

  __shared__ Prefixes prefixes;
  const bool shares = SHARES && shared_tokens > 0;
  if (shares)
    prefixes.find(sequences, ceil_div(shared_tokens, PAGE_SLOTS),
                  [&](int s) { return page_table + size_t(row(s)) * table_width; },
                  [&](int s) { return (length(s) - 1) / PAGE_SLOTS; });

  list_items<ROWS>(schedule, sequences, query_starts, policy, start, [&](int s, int queries, int first_row) {
    if (queries > FEW_QUERIES) return Item{};
    Item item = extended(whole_tile<ROWS>(row(s), start(s), queries, length(s), first_row, window), s);
    if (shares && prefixes.member[s] >= 0) {
      item.begin = prefixes.pages[prefixes.leader[s]] * PAGE_SLOTS;
      item.member = prefixes.member[s];
    }
    return item;
  });
  if (shares) {
    const auto first_member = [&](int s) { return prefixes.first_member[s]; };
    list_items<WIDE_ROWS>(wide_schedule, sequences, true, wide_policy, first_member, [&](int s, int members, int first_row) {
      const int end = prefixes.pages[s] * PAGE_SLOTS;  // and every member's query lies past it
      return Item{row(s), first_member(s), end, first_row, min(WIDE_ROWS, members * GROUP - first_row), 0, end};
    });
  } else if (!SHARES && wide_schedule) {
    list_items<WIDE_ROWS>(wide_schedule, sequences, true, wide_policy, start, [&](int s, int queries, int first_row) {
      if (queries <= FEW_QUERIES) return Item{};
      return extended(whole_tile<WIDE_ROWS>(row(s), start(s), queries, length(s), first_row, window), s);
    });
  }
}
