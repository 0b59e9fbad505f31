// Finds the groups of sequences, among at most MOST_SHARERS, whose page tables start alike.
#pragma once
#include "common.cuh"

struct Prefixes {
  int leader[MOST_SHARERS];            // the first sequence of one's group
  int pages[MOST_SHARERS];             // for a leader, the pages that all its group has in common
  int member[MOST_SHARERS];            // one's number among all that share, group by group, or -1
  int first_member[MOST_SHARERS + 1];  // of the group that one leads, which may be empty

  // Groups have at least `least` pages in common. Sequence s may share the first full(s) entries
  // of table(s). The whole block calls this.
  template <class Table, class Full> __device__ void find(int sequences, int least, Table table, Full full) {
    constexpr int NO_PAGE = -1, UNSHARED = 0x7fffffff;
    int* last_page = member;
    for (int s = threadIdx.x; s < sequences; s += THREADS) {
      last_page[s] = full(s) >= least ? table(s)[least - 1] : NO_PAGE;
      pages[s] = UNSHARED;
    }
    __syncthreads();
    for (int s = threadIdx.x; s < sequences; s += THREADS) {
      int first = last_page[s] == NO_PAGE ? s : 0;
      while (last_page[first] != last_page[s]) first++;
      leader[s] = first;
    }
    __syncthreads();

    // One equal page made the groups. A team of lanes now compares each table with its leader's.
    constexpr int TEAM = 4;
    for (int base = 0; base < sequences; base += THREADS / TEAM) {
      const int s = base + threadIdx.x / TEAM, first = s < sequences ? leader[s] : s;
      int common = 0;
      if (first != s) {
        const int *ours = table(s), *theirs = table(first), both = min(full(s), full(first));
        common = both;
#pragma unroll 16
        for (int page = threadIdx.x % TEAM; page < both; page += TEAM)
          common = min(common, ours[page] == theirs[page] ? both : page);
      }
      common = -warp_reduce<TEAM>(-common, Max());
      __syncwarp();  // the team has read the leader that its first lane may replace
      if (first == s || threadIdx.x % TEAM) continue;
      if (common >= least) atomicMin(pages + first, common);
      else leader[s] = s;
    }
    __syncthreads();

    for (int s = threadIdx.x; s <= sequences; s += THREADS) {
      const int own = s < sequences ? leader[s] : 0;
      int before_group = 0, before = 0;
      for (int other = 0; other < sequences; other++) {
        const int theirs = leader[other];
        if (pages[theirs] == UNSHARED) continue;
        before_group += theirs < s;
        before += theirs < own || (theirs == own && other < s);
      }
      first_member[s] = before_group;
      if (s < sequences) member[s] = pages[own] == UNSHARED ? -1 : before;
    }
    __syncthreads();
  }
};
