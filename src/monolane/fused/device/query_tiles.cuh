// How prefill's attention deals its work to the SMs. A unit of work is a tile of one KV head's queries, ordered by
// position and then by head, with the keys that they see or, where there are few queries, a split of those.
#pragma once

#include "pipeline.cuh"

namespace monolane {

struct alignas(16) Chunk {
  int first_row;
  int count;       // 0 if it is only padding
  int start;       // the position of its first token
  int first_page;  // where its page table starts
};

constexpr int MAX_CHUNKS = 128;
constexpr int BLOCK_TOKENS = 16;  // of a page: the positions whose same 8 dimensions lie together

// GROUP is the query heads of each KV head, and QUERIES and KEYS are those of a tile. It lies in shared memory.
// The kernel's `arguments` have `chunks`, `chunk_count`, `window`, `lanes`, `rows` and `partial_units`.
template <int KV_HEADS, int GROUP, int QUERIES, int KEYS>
class QueryTiles {
 public:
  struct Unit {
    Chunk chunk;
    int lane;
    int head;
    int first_query;  // of the chunk's for this head
    int first_seen;   // the positions that any of its queries sees
    int end_seen;
    int first_key;  // this split's share of them, in whole tiles
    int end_key;
    int splits;
    int split;
    int index;  // those that split one tile of queries follow one another

    // Queries past the chunk's end repeat its last token's, and are not stored.
    DEVICE bool has(u32 query) const { return first_query + query < chunk.count * GROUP; }
    DEVICE int token_of(u32 query) const { return smaller((first_query + query) / GROUP, chunk.count - 1); }
    DEVICE int row_of(u32 query) const { return chunk.first_row + token_of(query); }
    DEVICE int position_of(u32 query) const { return chunk.start + token_of(query); }
    DEVICE int head_of(u32 query) const { return head * GROUP + (first_query + query) % GROUP; }
  };

  // All of the block's threads call this first.
  DEVICE void prepare(const auto& arguments) {
    if (thread_index() < arguments.chunk_count) chunks_[thread_index()] = arguments.chunks[thread_index()];
    sync_block();
    if (thread_index() < LANES) plan(arguments);
    sync_block();
  }

  // The last queries see the most, and go first. The blocks take them in turn, forwards and then backwards.
  DEVICE void for_each_unit(const auto& arguments, auto visit) const {
    ROLLED for (u32 round = 0;; ++round) {
      const u32 splits = splits_;
      const u32 index = round * block_count() + (round % 2 ? block_count() - 1 - block_index() : block_index());
      const u32 lane_tile = index / splits / KV_HEADS;
      const int tile = tiles_before_[arguments.chunk_count] - 1 - int(lane_tile / arguments.lanes);
      if (from_first_lane(tile < 0)) return;
      int owner = 0;
      UNROLLED for (int step = MAX_CHUNKS / 2; step > 0; step /= 2) {
        if (owner + step < arguments.chunk_count && tiles_before_[owner + step] <= tile) owner += step;
      }
      Unit unit{chunks_[owner], int(lane_tile % arguments.lanes), int(index / splits % KV_HEADS),
                (tile - tiles_before_[owner]) * QUERIES};
      unit.chunk.first_row += unit.lane * arguments.rows;
      unit.first_seen = larger(unit.position_of(0) + 1 - arguments.window, 0);
      unit.end_seen = unit.position_of(QUERIES - 1) + 1;
      const int origin = unit.first_seen / BLOCK_TOKENS * BLOCK_TOKENS;
      const u32 tiles = ceil_div(unit.end_seen - origin, KEYS);
      unit.index = index;
      unit.split = index % splits;
      unit.splits = smaller(splits, tiles);
      unit.first_key = from_first_lane(origin + tiles * unit.split / unit.splits * KEYS);
      unit.end_key = from_first_lane(origin + tiles * (unit.split + 1) / unit.splits * KEYS);
      if (from_first_lane(unit.split < unit.splits)) visit(unit);
    }
  }

 private:
  // The lengths are known only here, since a CUDA graph serves many. Each lane estimates the time, in tiles of keys,
  // with another number of splits.
  DEVICE void plan(const auto& arguments) {
    constexpr int UNIT_COST = 2;
    constexpr int JOIN_COST = 1;  // for each split
    int tiles = 0;
    int longest = 0;
    ROLLED for (int index = 0; index < arguments.chunk_count; ++index) {
      const Chunk chunk = chunks_[index];
      if (lane_index() == 0) tiles_before_[index] = tiles;
      tiles += ceil_div(chunk.count * GROUP, QUERIES);
      longest = larger(longest, smaller(chunk.start, arguments.window) / KEYS);
    }
    const int splits = lane_index() + 1;
    const int units = tiles * KV_HEADS * arguments.lanes * splits;
    const int each = ceil_div(longest, splits) + UNIT_COST + (splits > 1 ? JOIN_COST : 0);
    const u32 time = ceil_div(units, block_count()) * each + (splits - 1) * JOIN_COST;
    const u32 best = warp_least(splits == 1 || units <= arguments.partial_units ? time * LANES + lane_index() : ~0u);
    if (lane_index() == 0) {
      tiles_before_[arguments.chunk_count] = tiles;
      splits_ = best % LANES + 1;
    }
  }

  Chunk chunks_[MAX_CHUNKS];
  int tiles_before_[MAX_CHUNKS + 1];  // of queries, for one KV head
  int splits_;
};

}  // namespace monolane
