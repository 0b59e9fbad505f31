// Cuts the segments of vision attention into tiles of query rows. No tile spans two segments.
#pragma once
#include "common.cuh"

struct SegmentTile {
  int begin, length;  // the segment's tokens; there are none past the last tile
  int first_row;      // within the segment
};

// Tile number `index`, where a token makes PER_TOKEN rows. Whatever `lengths` holds, the segments
// cover each of the `tokens` once.
template <int TILE_ROWS, int PER_TOKEN>
__device__ inline SegmentTile find_tile(int index, const int* lengths, int count, int tokens) {
  for (int s = 0, begin = 0; begin < tokens; s++) {
    const int length = s < count ? max(0, min(lengths[s], tokens - begin)) : tokens - begin;
    const int tiles = ceil_div(length * PER_TOKEN, TILE_ROWS);
    if (index < tiles) return {begin, length, index * TILE_ROWS};
    index -= tiles, begin += length;
  }
  return {};
}
