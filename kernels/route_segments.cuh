// Groups a step's routes by expert within one block, with no sort. A segment is up to COLUMNS routes
// to one expert, and all blocks number the segments alike. Ids out of range count as one more expert.
// With more than eight COLUMNS, a segment of up to eight routes is NARROW, and those are numbered apart.
#pragma once
#include "route.cuh"

constexpr int MOST_ROUTES = STACKED ? MOST_TOKENS * SELECTED : 1;
constexpr int LANE_EXPERTS = ceil_div(EXPERTS + 1, 32);

constexpr bool NARROWS = COLUMNS > 8;

struct Segment {
  int expert, first_rank, size;  // its routes are those to the expert from number `first_rank` on
};

struct RouteSegments {
  int counts[32 * LANE_EXPERTS];
  float weights[ROUTED ? MOST_ROUTES : 1];
  u16 experts[round_up(MOST_ROUTES, 32)];

  // Call these two with all threads. The first reads no input.
  __device__ void clear() {
    for (int i = threadIdx.x; i < 32 * LANE_EXPERTS; i += THREADS) counts[i] = 0;
    for (int i = threadIdx.x; i < round_up(MOST_ROUTES, 32); i += THREADS) experts[i] = 0xffff;
    __syncthreads();
  }

  __device__ void fill(const int* ids, const Router& router, int tokens) {
    const auto add = [&](int route, int expert) {
      experts[route] = expert;
      atomicAdd(counts + expert, 1);
    };
    if constexpr (ROUTED) {
      const int lane = threadIdx.x % 32;
      for (int token = uniform_warp<THREADS>(); token < tokens; token += THREADS / 32) {
        const Route route = choose_route(router, token);
        if (lane >= SELECTED) continue;
        add(token * SELECTED + lane, route.expert);
        weights[token * SELECTED + lane] = route.weight;
      }
    } else {
      u32 given[ceil_div(MOST_ROUTES, THREADS)];
#pragma unroll
      for (int i = 0; i < ceil_div(MOST_ROUTES, THREADS); i++)
        given[i] = i * THREADS + threadIdx.x < tokens * SELECTED ? __ldcg(ids + i * THREADS + threadIdx.x) : 0;
#pragma unroll
      for (int i = 0; i < ceil_div(MOST_ROUTES, THREADS); i++)
        if (i * THREADS + threadIdx.x < tokens * SELECTED) add(i * THREADS + threadIdx.x, min(given[i], u32(EXPERTS)));
    }
    __syncthreads();
  }

  // Of an expert with so many routes. Only its last can be narrow.
  template <bool NARROW> __device__ static int segments_of(u32 routes) {
    if constexpr (NARROW) return (routes - 1) % COLUMNS < 8;
    return (routes + COLUMNS - 1 - 8 * NARROWS) / COLUMNS;
  }

  // Call the rest with whole warps. Each lane looks after a run of experts.
  template <bool NARROW> __device__ int own_segments() const {
    int own = 0;
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; i++) own += segments_of<NARROW>(counts[threadIdx.x % 32 * LANE_EXPERTS + i]);
    return own;
  }

  template <bool NARROW> __device__ int count() const {
    return NARROW && !NARROWS ? 0 : __reduce_add_sync(ALL_LANES, own_segments<NARROW>());
  }

  template <bool NARROW> __device__ Segment find(int number) const {
    const int own = own_segments<NARROW>();
    int left = number - (warp_prefix(own) - own);
    u32 found = 0;  // the three fields, in 11, 11 and 10 bits
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; i++) {
      const int expert = threadIdx.x % 32 * LANE_EXPERTS + i, routes = counts[expert];
      const int segments = segments_of<NARROW>(routes), first = (NARROW ? u32(routes) / COLUMNS : left) * COLUMNS;
      if (in_range(left, segments)) found = (expert << 21) | (first << 10) | min(COLUMNS, routes - first);
      left -= segments;
    }
    found = __reduce_or_sync(ALL_LANES, found);
    return {int(found >> 21), int(found >> 10 & 0x7ff), int(found & 0x3ff)};
  }

  __device__ void list(const Segment& segment, u16 (&routes)[COLUMNS]) const {
    const int lane = threadIdx.x % 32;
    int rank = -segment.first_rank;
    __syncwarp();  // lanes may still read the list before
#pragma unroll
    for (int first = 0; first < MOST_ROUTES; first += 32) {
      const bool matches = experts[first + lane] == segment.expert;
      const u32 matching = __ballot_sync(ALL_LANES, matches);
      const int own = rank + __popc(matching & ((1u << lane) - 1));
      if (matches && in_range(own, COLUMNS)) routes[own] = first + lane;
      rank += __popc(matching);
    }
    __syncwarp();
  }
};
static_assert(EXPERTS < 2048 && MOST_ROUTES < 2048, "a segment fits a word");
