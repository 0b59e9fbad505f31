// What the GEMM kernels share: which tile a block computes, and how the tile is finished.
//
// x[tokens, k] goes through up to three matrices w_i[n_i, k]. A block computes W * X^T for
// ROWS weight rows and TOKENS tokens, so few tokens need only a narrow instruction. The grid is
// (token tiles, row tiles of all matrices, splits of k). When GATED, the upper half of a tile
// comes from w0 and the lower half from w1, and out0 = activation(upper) * lower.
//
// If it LEAVES_PARTS, `partials` gets each token's sums as a row for each split, with the matrices side by side.
// The first split's have the bias, and there is no other epilogue.
//
// With GROUPS, w_i and its bias are stacks of that many, and group g is the group_rows[g] rows of x
// from group_offsets[g]. The grid is (row tiles, token tiles of all groups), and blocks past the
// last tile have no tokens. Row i goes to row targets[i] of the output, if there are targets; the
// tables then have one more group, whose rows get zeros.
#pragma once
#include "common.cuh"

constexpr int DEPTH = 64;  // columns of k in one pipeline stage
constexpr int OUTPUTS = GATED ? ROWS / 2 : ROWS;
constexpr int SUM_STRIDE = ROWS + 4;

// Where a row lies among a token's sums. Each eight rows are cut in two fours, kept in two halves
// with a gap between, so that neither the transposing writes nor the reads conflict in a bank.
__device__ constexpr u32 place_of(u32 row) { return row % 8 / 4 * (ROWS / 2 + 4) + row / 8 * 4 + row % 4; }

struct Groups {
  const int *rows, *offsets, *targets;
  int most_rows;  // a group with more is skipped, as is one that does not lie within x
};

struct Tile {
  int matrix, n, first_row, group = 0, first_token, tokens, first_step = 0, steps;
  int rows_before, all_rows;  // in the matrices before this one, and in all

  // Call with whole warps. With GROUPS this waits for the inputs, which hold their tables.
  __device__ Tile(int n0, int n1, int n2, int all_steps, int all_tokens, const Groups& groups) {
    const int first1 = ceil_div(n0, OUTPUTS), first2 = first1 + ceil_div(n1, OUTPUTS);
    const int row_tile = GROUPS ? blockIdx.x : blockIdx.y;
    matrix = GATED ? 0 : (row_tile >= first1) + (row_tile >= first2);
    n = pick(matrix, n0, n1, n2);
    rows_before = pick(matrix, 0, n0, n0 + n1);
    all_rows = n0 + n1 + n2;
    first_row = (row_tile - pick(matrix, 0, first1, first2)) * OUTPUTS;
    if constexpr (GROUPS) {
      wait_for_inputs();
      find_group(groups, all_tokens);
      steps = group < GROUPS ? all_steps : 0;
    } else {
      first_token = blockIdx.x * TOKENS;
      tokens = min(TOKENS, all_tokens - first_token);
      first_step = all_steps * blockIdx.z / gridDim.z;
      steps = all_steps * (blockIdx.z + 1) / gridDim.z - first_step;
    }
  }

  __device__ void find_group(const Groups& groups, int all_tokens) {
    const int lane = threadIdx.x % 32, count = GROUPS + (groups.targets != nullptr);
    int index = blockIdx.y;
    first_token = tokens = 0;
    for (int base = 0; base < count; base += 32) {
      const int own = min(base + lane, count - 1), rows = groups.rows[own], offset = groups.offsets[own];
      const bool valid = base + lane < count && rows > 0 && rows <= groups.most_rows && offset >= 0 &&
                         offset <= all_tokens - rows;
      const int tiles = valid ? ceil_div(rows, TOKENS) : 0, through = warp_prefix(tiles);
      if (const u32 reached = __ballot_sync(ALL_LANES, index < through)) {
        const int owner = __ffs(reached) - 1, before = (index - (through - tiles)) * TOKENS;
        group = base + owner;
        first_token = __shfl_sync(ALL_LANES, offset + before, owner);
        tokens = __shfl_sync(ALL_LANES, min(TOKENS, rows - before), owner);
        return;
      }
      index -= __shfl_sync(ALL_LANES, through, 31);
    }
  }

  // Weights that no other tile will want leave L2 first.
  __device__ u64 weight_policy() const {
    return (GROUPS ? TOKENS < 128 : gridDim.x == 1) ? l2_policy<true>() : l2_policy<false>();
  }

  // Where the tile's lower half starts, in the matrix that it comes from.
  __device__ int lower_row() const { return GATED ? first_row : first_row + ROWS / 2; }
};

// Writes one 16 x 8 accumulator fragment into sums[token][row].
__device__ inline void spill_fragment(float* sums, int row, int token, const float* fragment) {
  const int lane = threadIdx.x % 32;
  float* at = sums + (token + lane % 4 * 2) * SUM_STRIDE + row / 2 + place_of(lane / 4);
  at[0] = fragment[0], at[SUM_STRIDE] = fragment[1];
  at[place_of(8)] = fragment[2], at[SUM_STRIDE + place_of(8)] = fragment[3];
}

// Split k, outside a cluster: every block leaves its sums in `partials`, and they are added in split order. The last block
// to arrive does that for a narrow tile. If they SHARE_SUM, each waits for the rest and adds up one slice of
// the tokens. Nothing makes the blocks run at once, so one that has waited PATIENCE cycles
// gives its slice up to the last to arrive. A tile's counter has arrivals in its first byte, departures
// in its second, and from bit 16 the slices given up. Returns this block's slices, as bits.
__device__ inline u32 meet_splits(u32* counter, u32& slices) {
  __syncthreads();  // the block's writes come before its arrival
  if (threadIdx.x == 0) {
    const u32 own = 1u << blockIdx.z;
    const auto add = [&](u32 amount) {
      u32 before;
      asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(amount) : "memory");
      return before + amount;
    };
    const auto is_whole = [](u32 state) { return (state & 0xff) == gridDim.z; };
    u32 state = add(1);
    const u32 given_up = is_whole(state) ? state >> 16 : 0;
    for (const u32 start = clock(); !is_whole(state) && u32(clock()) - start < PATIENCE;)
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(state) : "l"(counter) : "memory");
    if (!is_whole(state)) state = add(own << 16);
    slices = is_whole(state) ? own | given_up : 0;
  }
  __syncthreads();
  return slices;
}

// The last block to leave zeroes the counter for the next kernel.
__device__ inline void leave_splits(u32* counter) {
  if (threadIdx.x == 0 && (atomicAdd(counter, 0x100) >> 8 & 0xff) == gridDim.z - 1) *counter = 0;
}

constexpr int TOKEN_QUADS = ROWS / 4, TILE_QUADS = TOKENS * TOKEN_QUADS;

__device__ inline float4& quad_at(float* sums, u32 i) {
  return *reinterpret_cast<float4*>(sums + i / TOKEN_QUADS * SUM_STRIDE + place_of(i % TOKEN_QUADS * 4));
}

__device__ inline void add_splits(float* sums, int begin, int end, const float4* partials) {
  // Loads go together: BATCH places of the tile, from each of SPLITS splits.
  constexpr int BATCH = TOKENS == 32 || TOKENS > 64 ? 4 : 2, SPLITS = 16 / BATCH;
  for (int base = begin * TOKEN_QUADS + threadIdx.x; base < end * TOKEN_QUADS; base += BATCH * THREADS) {
    float4 total[BATCH] = {};
    for (int first = 0; first < gridDim.z; first += SPLITS) {
      float4 parts[SPLITS][BATCH] = {};
#pragma unroll
      for (int i = 0; i < SPLITS * BATCH; i++) {
        const int split = first + i / BATCH, at = base + i % BATCH * THREADS;
        if (split < gridDim.z && at < end * TOKEN_QUADS) parts[i / BATCH][i % BATCH] = __ldcg(partials + split * TILE_QUADS + at);
      }
#pragma unroll
      for (int i = 0; i < SPLITS * BATCH; i++) {
        const float4& part = parts[i / BATCH][i % BATCH];
        float4& sum = total[i % BATCH];
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
    }
#pragma unroll
    for (int j = 0; j < BATCH; j++)
      if (base + j * THREADS < end * TOKEN_QUADS) quad_at(sums, base + j * THREADS) = total[j];
  }
  __syncthreads();
}

// With CLUSTER_SPLITS, a tile's splits are one cluster, and each adds up its slice from their shared memory.
__device__ inline void arrive_in_cluster() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
__device__ inline void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

__device__ inline float4 load_from_split(const float4& own, int split) {
  float4 v;
  asm volatile("{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %4, %5; ld.shared::cluster.v4.f32 {%0,%1,%2,%3}, [twin]; }"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w) : "r"(u32(__cvta_generic_to_shared(&own))), "r"(split) : "memory");
  return v;
}

__device__ inline void add_cluster_splits(float* sums, int begin, int end) {
  // About eight loads go together. Two places of five splits or more would take too many registers.
  constexpr int SPLITS = CLUSTER_SPLITS ? CLUSTER_SPLITS : 1, BATCH = SPLITS < 5 ? ceil_div(8, SPLITS) : 1;
  for (int base = begin * TOKEN_QUADS + threadIdx.x; base < end * TOKEN_QUADS; base += BATCH * THREADS) {
    float4 parts[BATCH][SPLITS];
#pragma unroll
    for (int i = 0; i < BATCH * SPLITS; i++)
      if (const int at = base + i / SPLITS * THREADS; at < end * TOKEN_QUADS)
        parts[i / SPLITS][i % SPLITS] = load_from_split(quad_at(sums, at), i % SPLITS);
#pragma unroll
    for (int j = 0; j < BATCH && base + j * THREADS < end * TOKEN_QUADS; j++) {
      float4 sum = {};
#pragma unroll
      for (const float4& part : parts[j]) sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      quad_at(sums, base + j * THREADS) = sum;
    }
  }
  // The others only need to know that these reads are over.
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  __syncthreads();
}

struct Epilogue {
  const bf16 *bias, *lower_bias, *residual;
  void* out;
  const int* targets;
  float scale, limit, beta;  // of the biased product, of the activation, and of the residual
  bool wide;  // float32 output
};

template <int WIDTH> __device__ inline void add_row(float (&to)[WIDTH], const bf16* from) {
  float values[WIDTH];
  load_floats(values, from);
#pragma unroll
  for (int j = 0; j < WIDTH; j++) to[j] += values[j];
}

// Each thread finishes WIDTH adjacent outputs of one token at a time.
template <int WIDTH>
__device__ inline void write_outputs(const float* sums, const Tile& tile, const Epilogue& e) {
  constexpr int PER_TOKEN = OUTPUTS / WIDTH, BATCH = 4;
  static_assert(THREADS % PER_TOKEN == 0 || WIDTH == 1, "a thread keeps to its columns");
  constexpr int TOKEN_STEP = THREADS / PER_TOKEN;
  const int column = threadIdx.x % PER_TOKEN * WIDTH, row = tile.first_row + column, tokens = tile.tokens;
  if (row >= tile.n || threadIdx.x >= TOKEN_STEP * PER_TOKEN) return;
  float bias[WIDTH] = {}, lower_bias[WIDTH] = {};
  const bool has_matrix = !GROUPS || tile.group < GROUPS;
  if (has_matrix && e.bias) add_row(bias, e.bias + tile.group * tile.n + row);
  if (has_matrix && GATED && e.lower_bias) add_row(lower_bias, e.lower_bias + tile.group * tile.n + row);

  for (int base = threadIdx.x / PER_TOKEN; base < tokens; base += BATCH * TOKEN_STEP) {
    // Loads go together: a store between two of them would put them in series.
    int out_rows[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      out_rows[i] = tile.first_token + base + i * TOKEN_STEP;
      if (GROUPS && e.targets && base + i * TOKEN_STEP < tokens) out_rows[i] = e.targets[out_rows[i]];
    }
    const auto index = [&](int i) { return size_t(out_rows[i]) * tile.n + row; };
    Packed<WIDTH> carried[BATCH] = {};
#pragma unroll
    for (int i = 0; i < BATCH; i++)
      if (!GATED && e.residual && base + i * TOKEN_STEP < tokens)
        carried[i] = *reinterpret_cast<const Packed<WIDTH>*>(e.residual + index(i));
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      const int token = base + i * TOKEN_STEP;
      if (token >= tokens) break;
      const auto sums_from = [&](int first) {
        struct alignas(16) { float at[WIDTH]; } own;
        const float* from = sums + token * SUM_STRIDE + place_of(first);
        if constexpr (WIDTH == 1) own.at[0] = *from;
#pragma unroll
        for (int j = 0; j < WIDTH / 4; j++)
          reinterpret_cast<float4*>(own.at)[j] = *reinterpret_cast<const float4*>(from + place_of(4 * j));
        return own;
      };
      auto value = sums_from(column);
      const auto lower = sums_from(column + GATED * OUTPUTS);
#pragma unroll
      for (int j = 0; j < WIDTH; j++) {
        const float upper = (value.at[j] + bias[j]) * e.scale;
        value.at[j] = GATED ? gate(ACTIVATION, upper, (lower.at[j] + lower_bias[j]) * e.scale, e.limit)
                            : ungated(ACTIVATION, upper + e.beta * widen(carried[i].at[j]));
      }
      if (WIDTH == 1 && e.wide) static_cast<float*>(e.out)[index(i)] = value.at[0];
      else store_floats(static_cast<bf16*>(e.out) + index(i), value.at);
    }
  }
}

__device__ inline void leave_part(float* sums, const Tile& tile, const bf16* bias, float4* parts) {
  static_assert(THREADS % TOKEN_QUADS == 0 || !LEAVES_PARTS, "a thread keeps to its columns");
  const u32 quad = threadIdx.x % TOKEN_QUADS, row = tile.first_row + 4 * quad;
  if (row >= tile.n) return;
  float added[4] = {};
  if (bias && blockIdx.z == 0) load_floats(added, bias + row);
  for (int token = threadIdx.x / TOKEN_QUADS; token < tile.tokens; token += THREADS / TOKEN_QUADS) {
    const u32 part = (tile.first_token + token) * gridDim.z + blockIdx.z;
    const float4 sum = quad_at(sums, token * TOKEN_QUADS + quad);
    parts[(part * tile.all_rows + tile.rows_before + row) / 4] = {sum.x + added[0], sum.y + added[1], sum.z + added[2], sum.w + added[3]};
  }
}

// Call with all threads, once they have spilled their fragments.
__device__ inline void finish_tile(float* sums, const Tile& tile, const Epilogue& epilogue,
                                   float4* partials, u32* counters) {
  if constexpr (CLUSTER_SPLITS) {
    arrive_in_cluster();
    wait_for_cluster();
  } else {
    __syncthreads();
  }
  if constexpr (LEAVES_PARTS) return leave_part(sums, tile, epilogue.bias, partials);
  const bool is_split = CLUSTER_SPLITS || (!GROUPS && gridDim.z > 1);
  const int number = blockIdx.y * gridDim.x + blockIdx.x;
  u32 slices = CLUSTER_SPLITS ? 1u << blockIdx.z : 1;
  if (is_split && !CLUSTER_SPLITS) {
    partials += size_t(number) * gridDim.z * TILE_QUADS;
    for (int i = threadIdx.x; i < tile.tokens * TOKEN_QUADS; i += THREADS) partials[blockIdx.z * TILE_QUADS + i] = quad_at(sums, i);
    u32& spare = reinterpret_cast<u32&>(sums[ROWS / 2]);  // in the gap that `place_of` leaves
    slices = SHARE_SUM ? meet_splits(counters + number, spare) : last_to_arrive(counters + number, gridDim.z);
  }
#pragma unroll 1
  for (; slices; slices &= slices - 1) {
    Tile part = tile;
    int begin = 0;
    if (is_split) {
      const u32 slice = __ffs(slices) - 1, count = CLUSTER_SPLITS ? CLUSTER_SPLITS : SHARE_SUM ? gridDim.z : 1, end = tile.tokens * (slice + 1) / count;
      begin = tile.tokens * slice / count;
      if constexpr (CLUSTER_SPLITS) add_cluster_splits(sums, begin, end);
      else add_splits(sums, begin, end, partials);
      part.first_token += begin;
      part.tokens = end - begin;
    }
    if (tile.n % 8 == 0 && !epilogue.wide) write_outputs<8>(sums + begin * SUM_STRIDE, part, epilogue);
    else write_outputs<1>(sums + begin * SUM_STRIDE, part, epilogue);
  }
  if constexpr (CLUSTER_SPLITS) wait_for_cluster();  // shared memory must outlast the others' reads
  else if (is_split && SHARE_SUM) leave_splits(counters + number);
}
