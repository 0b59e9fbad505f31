// The attention of paged_attention.cu for tiles of many queries, on wgmma. Blocks are persistent, so
// that each copies the start of one job while it finishes the one before. Jobs come longest first,
// and are dealt to the blocks back and forth.
//
// Each copying warp brings a quarter of every tile, with zeros for absent tokens, whose slots may
// hold NaN. It asks TMA for BOX_SLOTS slots at a time, unless that is zero or a box is partly absent.
// Then its lanes copy them. FP8 is widened on the way.
//
// Values too wide for the registers are cut into SLICES, each a job with scores of its own.
constexpr int VALUE_DIM = DIM / SLICES;
#include "attention_results.cuh"
#include "attention_wgmma.cuh"
#include "kv.cuh"

constexpr int COPY_WARPS = 4, WARP_TOKENS = TILE / COPY_WARPS;
constexpr int FP8_CHUNKS = ceil_div(WARP_TOKENS * DIM / 16, 32);  // of a tile, for each lane
static_assert(ROWS == 32 * COPY_WARPS && WARP_TOKENS <= 32, "one lane looks up each row");
static_assert(ALIGNED_TOKENS % 16 == 0, "tiles start where boxes do");
static_assert(DIM % 16 == 0 && !(FP8 && BOX_SLOTS), "rows are whole chunks, and TMA cannot widen");

using Staging = uint4[FP8_CHUNKS][32 * COPY_WARPS];  // a thread widens the chunks that it fetched
static_assert(SHARED_BYTES >= sizeof(Tiles) + FP8 * 2 * sizeof(Staging) + 1024, "with room to align");

template <bool PRESENT> struct MapIf { using Type = const void*; };
template <> struct MapIf<true> { using Type = TensorMap; };
using PoolMap = MapIf<(BOX_SLOTS > 0)>::Type;

// An item for one slice of a KV head. One with no rows ends the block.
struct Job {
  Item item;
  int slice;

  __device__ int kv_head() const { return u32(slice) / SLICES; }
  __device__ int steps() const { return max(1, ceil_div(item.end - item.origin<ALIGNED_TOKENS>(), TILE)); }
};

// What the copying warps tell the others, under the barriers of queries and of keys.
struct Notes {
  Job jobs[2];
  bool all_run;  // no block has a second job
  uint4 absent[STAGES];  // a bit for each token, in a word for each copying warp
};

__device__ inline int copy_warp() { return threadIdx.x / 32 % COPY_WARPS; }

// Calls visit(round, row of the tile, chunk) for this lane's share of its warp's COUNT rows.
template <int COUNT, int CHUNKS, class Visit> __device__ inline void for_chunks(Visit visit) {
#pragma unroll 4
  for (u32 round = 0; round < ceil_div(COUNT * CHUNKS, 32); round++) {
    const u32 index = 32 * round + threadIdx.x % 32;
    visit(round, copy_warp() * COUNT + index / CHUNKS, index % CHUNKS);
  }
}

// Lane r knows which row of `source` is its warp's row r, or has a negative number for zeros.
template <int COUNT, int BYTES, class Place>
__device__ inline void copy_rows(const u8* source, u32 stride, int own_row, Place place) {
  static_assert(COUNT * BYTES % 512 == 0, "all lanes copy in every round");
  for_chunks<COUNT, BYTES / 16>([&](u32 round, u32 row, u32 chunk) {
    const int from = __shfl_sync(ALL_LANES, own_row, row % COUNT);
    copy_chunk<true>(place(round, row, chunk), source + u64(u32(max(from, 0))) * stride + 16 * chunk, from >= 0);
  });
}

// The warp's copies have landed, and wgmma may read them.
__device__ inline void announce(Barrier* done) {
  publish_barriers();
  __syncwarp();
  if (threadIdx.x % 32 == 0) done->arrive();
}

// One copying warp's side of the ring of keys or of values. Each `begin` commits one group of
// copies, and `finish` follows once that has landed.
template <int DIMS, int HEADS> struct Feed {
  static constexpr int PAGE_ROW_BYTES = FP8 ? DIMS : 2 * DIMS;
  Ring<STAGES>& ring;
  Panels<DIMS, TILE>* stages;
  Staging& staging;
  uint4* absent_notes;  // for keys
  const u8* pool;
  const PoolMap* map;
  u32 use = 0, absent = 0;

  __device__ bool by_tma() const {
    constexpr u32 BOX = (1 << BOX_SLOTS) - 1, FIRST_OF_EACH = BOX_SLOTS == 8 ? 0x01010101 : 0x00010001;
    return BOX_SLOTS && absent == (absent & FIRST_OF_EACH) * BOX;
  }

  __device__ void reserve() {
    ring.reserve(use);
    if (absent_notes && threadIdx.x % 32 == 0) (&absent_notes[use % STAGES].x)[copy_warp()] = absent;
  }

  __device__ void begin(int slot, int kv_head) {
    Panels<DIMS, TILE>& tile = stages[use % STAGES];
    const int lane = threadIdx.x % 32;
    absent = __ballot_sync(ALL_LANES, slot < 0);
    if constexpr (!FP8) reserve();
    if (by_tma()) {
      if (lane == 0) ring.done(use)->arrive_expecting(sizeof(tile) / COPY_WARPS);
      __syncwarp();
      if (lane < WARP_TOKENS && lane % max(BOX_SLOTS, 1) == 0)
        load_panels(tile, copy_warp() * WARP_TOKENS + lane, reinterpret_cast<const TensorMap*>(map),
                          slot < 0 ? -BOX_SLOTS : slot, kv_head, ring.done(use));
    } else {
      copy_rows<WARP_TOKENS, PAGE_ROW_BYTES>(
          pool + kv_head * PAGE_ROW_BYTES, HEADS * PAGE_ROW_BYTES, slot, [&](u32 round, u32 row, u32 chunk) {
            return FP8 ? reinterpret_cast<u8*>(&staging[round][threadIdx.x % 128]) : chunk_in(tile, row, chunk);
          });
    }
    commit_copies();
  }

  __device__ void finish() {
    if constexpr (FP8) {
      reserve();
      for_chunks<WARP_TOKENS, DIMS / 16>([&](u32 round, u32 row, u32 chunk) {
        const uint4 bytes = staging[round][threadIdx.x % 128];
        const u32 odd = chunk / 4 % 2;  // these store their second half first, in other banks
        const uint2 low = {bytes.x, bytes.y}, high = {bytes.z, bytes.w};
        Panels<DIMS, TILE>& tile = stages[use % STAGES];
        *reinterpret_cast<uint4*>(chunk_in(tile, row, 2 * chunk + odd)) = widen_fp8(odd ? high : low);
        *reinterpret_cast<uint4*>(chunk_in(tile, row, 2 * chunk + 1 - odd)) = widen_fp8(odd ? low : high);
      });
    }
    if (!by_tma()) announce(ring.done(use));
    use++;
  }
};

using KeyFeed = Feed<DIM, KV_HEADS>;
using ValueFeed = Feed<VALUE_DIM, KV_SLICES>;

// Copies a job's queries, and then its keys a step ahead of its values, as they are used.
__device__ inline void copy_job(const Job& job, u32 turn, const PageList<PAGE_SLOTS>& pages, const bf16* query, Tiles& tiles,
                                Rings& rings, Notes& notes, KeyFeed& keys, ValueFeed& values) {
  const Item& item = job.item;
  const int steps = job.steps(), row = threadIdx.x % 128;
  const auto position = [&](int step) {
    return job.item.origin<ALIGNED_TOKENS>() + step * TILE + copy_warp() * WARP_TOKENS + int(threadIdx.x % WARP_TOKENS);
  };
  const auto page_at = [&](int step) { return position(step) < item.begin ? -1 : pages.page_at(position(step), item.end); };
  int slot = pages.slot(page_at(0), position(0)), next_page = page_at(1);
  keys.begin(slot, job.kv_head());

  rings.queries.reserve(turn);
  if (row == 0) notes.jobs[turn % 2] = job;
  copy_rows<32, 2 * DIM>(reinterpret_cast<const u8*>(query), TAKES_OVER ? sizeof(Handover) : 2 * DIM,
                         row < item.rows ? int(flat_row(item, row, job.kv_head())) : -1,
                         [&](u32, u32 row, u32 chunk) { return chunk_in(tiles.queries, row, chunk); });
  commit_copies();
  wait_for_copies<0>();
  publish_barriers();
  rings.queries.done(turn)->arrive();  // every lane, since racecheck credits a copy only to the lane that made it
  keys.finish();

#pragma unroll 1
  for (int step = 0; step < steps; step++) {
    const int next_slot = pages.slot(next_page, position(step + 1));
    next_page = page_at(step + 2);
    if (step + 1 < steps) keys.begin(next_slot, job.kv_head());
    else commit_copies();
    wait_for_copies<1>();
    if (step > 0) values.finish();
    values.begin(slot, job.slice);
    wait_for_copies<1>();
    if (step + 1 < steps) keys.finish();
    slot = next_slot;
  }
  wait_for_copies<0>();
  values.finish();
}

// Ones from bit `count` up, for any count.
__device__ inline u32 bits_from(int count) { return __funnelshift_lc(0, ~0u, max(count, 0)); }

// Hides a tile's absent tokens, those more than `further` after a row's own, and those before its
// window. The first lane knows which are absent. A row's own token is given from the tile's start.
__device__ inline void mask(Scores& scores, uint4 absent, const int (&own)[2], const int (&further)[2], int reach) {
  const u32 words[COPY_WARPS] = {absent.x, absent.y, absent.z, absent.w};
#pragma unroll
  for (int w = 0; w < COPY_WARPS; w++) {
    const u32 word = __shfl_sync(ALL_LANES, words[w], 0);
#pragma unroll
    for (int h = 0; h < 2; h++) {
      const int after = own[h] + 1 - w * WARP_TOKENS;
      const u32 hidden = (word | bits_from(after + further[h]) | ~bits_from(max(after, 0) - reach)) >> (threadIdx.x % 4 * 2);
#pragma unroll
      for (int i = 0; i < WARP_TOKENS / 4; i++) {
        float& score = scores[w * WARP_TOKENS / 8 + i / 2][2 * h + i % 2];
        if (hidden & (1u << (i / 2 * 8 + i % 2))) score = MINUS_INFINITY;
      }
    }
  }
}

__device__ inline void resume(RowSums& softmax, int h, const Partial& from) {
  softmax.peak[h] = from.peak;
  softmax.total[h] = threadIdx.x % 4 ? 0.f : from.total;
#pragma unroll
  for (int f = 0; f < VALUE_DIM / 8; f++) {
    const float2 sums = reinterpret_cast<const float2*>(from.sums)[4 * f + threadIdx.x % 4];
    softmax.sums[f][2 * h] = sums.x;
    softmax.sums[f][2 * h + 1] = sums.y;
  }
}

// A warp finishes its own 16 rows, and draws its own ticket for those of a split tile.
__device__ inline void finish_rows(const RowSums& softmax, const Results& results, bool all_run) {
  const Item& item = results.item;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  if (16 * warp >= item.rows) return;
#pragma unroll
  for (int h = 0; h < 2; h++) {
    const int row = 16 * warp + lane / 4 + 8 * h;
    Quad result(softmax.peak[h], warp_reduce<4>(softmax.total[h], Sum()));
    if (item.parts == 1) {
      const OutputRow finished = results.output(min(row, item.rows - 1));
      Packed<4> gates[VALUE_DIM / 16];
#pragma unroll
      for (int i = 0; i < VALUE_DIM / 16; i++) gates[i] = finished.gates_of(own_quad(i));
#pragma unroll
      for (int i = 0; i < VALUE_DIM / 16; i++) {
        result.sums = own_sums(softmax.sums, h, i);
        finished.write_if(row < item.rows, own_quad(i), result, gates[i]);
      }
    } else {
      Mail* boxes = results.boxes(row) + item.part * Results::PART_BOXES;
#pragma unroll
      for (int i = 0; i < VALUE_DIM / 16; i++) {
        result.sums = own_sums(softmax.sums, h, i);
        Mail(result).post_if(row < item.rows, boxes + own_quad(i));
      }
    }
  }
  if (item.parts == 1) return;
  const int place = __shfl_sync(ALL_LANES, lane ? 0 : item.parts - 1 - results.draw_ticket(16 * warp), 0);
  // Fewer than half of the blocks ever wait for one that has yet to start.
  const int share = !all_run || item.parts < 4 ? 16 : item.parts < 8 ? 8 : 4;
  const int first_row = 16 * warp + place * share, rows = min(share, min(16 * warp + 16, item.rows) - first_row);
  if (rows > 0) results.join<32, 16, 2, 8>(first_row, rows, lane);
}

extern "C" __global__ __launch_bounds__(MATH_THREADS + 128, 1) void attention_prompt_hopper(
    const __grid_constant__ PoolMap key_map, const __grid_constant__ PoolMap value_map,
    const bf16* query, const u8* key_pages, const u8* value_pages, float key_scale, float value_scale,
    const int* page_table, const float* sinks, const bf16* gates, bf16* out, const Schedule* schedule,
    Mail* mailboxes, u32* tickets, Handover* handovers,
    int page_count, int table_width, int tokens, int token_count,
    int window, float scale, float soft_cap, int partition_tokens, int threshold_tokens, int budget,
    const int* ahead) {
  let_next_kernel_start();
  extern __shared__ __align__(16) u8 dynamic[];
  Tiles& tiles = *reinterpret_cast<Tiles*>(dynamic + (-shared_address(dynamic) & 1023));
  __shared__ Rings rings;
  __shared__ Notes notes;
  if (threadIdx.x == MATH_THREADS) rings.init(32 * COPY_WARPS, COPY_WARPS);
  __syncthreads();
  wait_for_inputs();
  const int warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / 128, 0);

  if (warpgroup == WARPGROUPS) {
    share_registers<true>();
    const Work work(schedule, tokens, token_count, window, {partition_tokens, threshold_tokens, budget});
    const u32 jobs = work.count * KV_SLICES;
    if (threadIdx.x == MATH_THREADS) notes.all_run = jobs <= gridDim.x;
    Staging* staging = reinterpret_cast<Staging*>(&tiles + 1);
    KeyFeed keys{rings.keys, tiles.keys, staging[0], notes.absent, key_pages, &key_map};
    ValueFeed values{rings.values, tiles.values, staging[1], nullptr, value_pages, &value_map};
    const auto dealt = [&](u32 turn) { return turn * gridDim.x + (turn % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x); };
    u32 turn = 0;
    for (; dealt(turn) < jobs; turn++) {
      const Job job{work.item(dealt(turn) / KV_SLICES), int(dealt(turn) % KV_SLICES)};
      const PageList<PAGE_SLOTS> pages{page_table + size_t(job.item.table_row) * table_width, page_count};
      copy_job(job, turn, pages, TAKES_OVER ? handovers->query : query, tiles, rings, notes, keys, values);
    }
    rings.queries.reserve(turn);
    if (threadIdx.x == MATH_THREADS) notes.jobs[turn % 2].item.rows = 0;
    rings.queries.done(turn)->arrive();
  } else {
    share_registers<false>();
    const ScoreScale score_scale(scale * key_scale, soft_cap);
    const int reach = window ? window : 0x7fffffff;
    for (u32 turn = 0, first = 0;; turn++) {
      rings.queries.acquire(turn);
      const Job& job = notes.jobs[turn % 2];
      if (!__shfl_sync(ALL_LANES, job.item.rows, 0)) break;
      const int steps = __shfl_sync(ALL_LANES, job.steps(), 0);
      const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
      const int own[2] = {job.item.position(row) - job.item.origin<ALIGNED_TOKENS>(), job.item.position(row + 8) - job.item.origin<ALIGNED_TOKENS>()};
      const auto further_of = [&](int row) { return SEES_AHEAD ? ahead[job.item.token(min(row, job.item.rows - 1))] : 0; };
      const int further[2] = {further_of(row), further_of(row + 8)};

      RowSums softmax;
      if (TAKES_OVER && job.item.part == 0) {
#pragma unroll
        for (int h = 0; h < 2; h++)
          resume(softmax, h, handovers[flat_row(job.item, min(row + 8 * h, job.item.rows - 1), job.kv_head())].own);
      }
      bool masks;
      // Only the lane that releases a stage reads its note, since racecheck does not always credit the others.
      const auto absent_at = [&](int step) { return threadIdx.x % 32 ? uint4{} : notes.absent[(first + step) % STAGES]; };
      const auto look = [&](int step) {
        const uint4 absent = absent_at(step);
        const bool at_edge = own[0] - step * TILE < TILE - 1 || own[1] - step * TILE >= reach;
        masks = __any_sync(ALL_LANES, (absent.x | absent.y | absent.z | absent.w) || at_edge);
      };
      const auto adjust = [&](int step, Scores& scores) {
        if constexpr (SOFT_CAP) score_scale.cap<false>(scores);
        if (masks) mask(scores, absent_at(step), {own[0] - step * TILE, own[1] - step * TILE}, further, reach);
      };
      attend_tiles<TAKES_OVER>(softmax, tiles, rings, warpgroup, first, steps, score_scale.to_base_2, look, adjust);
      first += steps;
      const Job done = job;
      finish_rows(softmax, {sinks, gates, out, mailboxes, tickets, handovers, value_scale, done.item, done.slice}, notes.all_run);
    }
  }
}
