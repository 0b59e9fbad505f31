// A stable counting sort of the routes ids[tokens, SELECTED] by expert. Ids out of
// range form one more group, after the EXPERTS. Gives each group's rows and offset and, for each
// sorted row, its route and its token. Each warp counts a run of adjacent routes. Every block counts
// all the runs, and places only its share of them, since scattered stores are the slow part.
#include "common.cuh"

constexpr int WARPS = THREADS / 32, GROUPS = EXPERTS + 1;

extern "C" __global__ __launch_bounds__(THREADS) void sort_routes(
    const int* ids, int* group_rows, int* group_offsets, int* sorted_routes, int* sorted_tokens,
    const int* count, int tokens) {
  let_next_kernel_start();
  __shared__ int cursors[WARPS][GROUPS];
  for (int i = threadIdx.x; i < WARPS * GROUPS; i += THREADS) cursors[i / GROUPS][i % GROUPS] = 0;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int routes = live_count(count, tokens) * SELECTED, run = round_up(ceil_div(routes, WARPS), 32);
  const int end = min(routes, (warp + 1) * run);
  const auto group_of = [&](int route) -> int { return min(u32(ids[route]), u32(EXPERTS)); };
  wait_for_inputs();
  __syncthreads();
#pragma unroll 4
  for (int route = warp * run + lane; route < end; route += 32) atomicAdd(&cursors[warp][group_of(route)], 1);
  __syncthreads();

  for (int base = 0, placed = 0; base < GROUPS; base += THREADS) {
    const int group = base + threadIdx.x;
    int rows = 0, total;
    for (int w = 0; w < WARPS && group < GROUPS; w++) rows += cursors[w][group];
    int next = placed + block_prefix<THREADS>(rows, total);
    placed += total;
    if (group >= GROUPS) continue;
    if (blockIdx.x == 0) group_rows[group] = rows, group_offsets[group] = next;
    for (int w = 0; w < WARPS; w++) {
      const int counted = cursors[w][group];
      cursors[w][group] = next;
      next += counted;
    }
  }
  __syncthreads();

  if (warp % gridDim.x != blockIdx.x) return;
#pragma unroll 4
  for (int first = warp * run; first < end; first += 32) {
    const int route = first + lane, group = route < end ? group_of(route) : -1;
    const u32 peers = __match_any_sync(ALL_LANES, group), earlier = peers & (1u << lane) - 1;
    const int row = route < end ? cursors[warp][group] + __popc(earlier) : 0;
    __syncwarp();  // all peers read the cursor before the first of them moves it
    if (route < end) {
      sorted_routes[row] = route, sorted_tokens[row] = route / SELECTED;
      if (!earlier) cursors[warp][group] = row + __popc(peers);
    }
    __syncwarp();
  }
}
