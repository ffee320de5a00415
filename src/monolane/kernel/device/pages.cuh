// Which SM reads which pages of the KV cache.
//
// Each KV head's pages are dealt to SPLITS splits, and each (job, head, split) belongs to one SM. The deal depends on
// the position alone. That fixes the order of every sum, and it means that a key which the kernel wrote is read back
// only by the SM that wrote it, so no fence between SMs is ever needed.
#pragma once

#include "shared.cuh"

namespace monolane {

// A page is blocks of 16 positions, each [key or value][HEAD_DIM / 8][position][8].
constexpr int BLOCK_TOKENS = 16;
constexpr int PAGE_BLOCKS = PAGE_TOKENS / BLOCK_TOKENS;
constexpr int HEAD_RUNS = HEAD_DIM / 8;
constexpr int BLOCK_BYTES = 2 * HEAD_RUNS * BLOCK_TOKENS * RUN_BYTES;
static_assert(PAGE_BLOCKS * BLOCK_BYTES <= MAX_CHUNK_BYTES, "this card has too little shared memory for the model");

// Every warp must pass every chunk, even one with no block for it. So where there is room, a chunk has several pages.
constexpr int CHUNK_BLOCKS = [] {
  int blocks = PAGE_BLOCKS;
  while (blocks < WARPS && 2 * blocks * BLOCK_BYTES <= RING_BYTES / 4) blocks *= 2;
  return blocks;
}();

constexpr int NO_WINDOW = 1 << 30;

DEVICE u8* page_address(const Launch& launch, int job, int layer, u32 page, int head) {
  const u64 number = load_constant<int>(launch.jobs[job].pages + page);
  layer += local_shard() * CACHE_LAYERS;
  return launch.cache + layer * launch.cache_layer_bytes + (number * KV_HEADS + head) * (PAGE_BLOCKS * BLOCK_BYTES);
}

// The positions that one job's queries in this pass see between them.
struct Reach {
  int job;
  u32 window;
  Stretch stretch;

  static constexpr u32 OTHERS = larger(SPLITS - 1, 1);  // than split 0

  DEVICE u32 first_page() const {
    return window == NO_WINDOW ? 0 : max(0, int(stretch.position + 1 - window)) / PAGE_TOKENS;
  }
  DEVICE u32 last() const { return stretch.position + stretch.count - 1; }

  // The first LEAD_PAGES all go to split 0, so that a short context is in one piece and needs no merge. Then the other
  // splits take turns until they have as many, and from there on all do. A window as short is never split.
  DEVICE bool is_short() const { return SPLITS == 1 || window <= LEAD_PAGES * PAGE_TOKENS; }
  DEVICE bool is_split() const { return !is_short() && last() >= LEAD_PAGES * PAGE_TOKENS; }

  DEVICE u32 page_of(u32 split, u32 ordinal) const {
    if (is_short()) return ordinal;
    if (ordinal >= LEAD_PAGES) return ordinal * SPLITS + split;
    return split == 0 ? ordinal : LEAD_PAGES + ordinal * (SPLITS - 1) + split - 1;
  }

  DEVICE u32 split_of(u32 position) const {
    const u32 page = position / PAGE_TOKENS;
    if (is_short() || page < LEAD_PAGES) return 0;
    return page >= LEAD_PAGES * SPLITS ? page % SPLITS : 1 + (page - LEAD_PAGES) % OTHERS;
  }

  // How many of the split's pages lie below this one.
  DEVICE u32 pages_below(u32 split, u32 page) const {
    if (is_short()) return split == 0 ? page : 0;
    if (page >= LEAD_PAGES * SPLITS) return (page + SPLITS - 1 - split) / SPLITS;
    if (split == 0) return min(page, u32(LEAD_PAGES));
    return page < LEAD_PAGES ? 0 : (page - LEAD_PAGES + OTHERS - split) / OTHERS;
  }

  DEVICE bool has(u32 split) const {
    return pages_below(split, last() / PAGE_TOKENS + 1) > pages_below(split, first_page());
  }

  // Whether the split has one of the pass's own positions. They lie in two pages at most.
  DEVICE bool has_fresh(u32 split) const { return split_of(stretch.position) == split || split_of(last()) == split; }

  // Calls `visit(head, split, first query)` for this SM's sweeps. The first job's first splits go to the last SMs,
  // which get the fewest tiles, and each further job starts elsewhere.
  template <class Visit>
  DEVICE void for_each_sweep(Visit visit) const {
    ROLLED for (u32 share = SMS - 1 - sm_index(); share < KV_HEADS * SPLITS; share += SMS) {
      const u32 split = (share / KV_HEADS + job * ceil_div(SPLITS, COLUMNS)) % SPLITS;
      if (!has(split)) continue;
      ROLLED for (u32 first = 0; first < stretch.count * GROUP; first += SWEEP_QUERIES)
          visit(share % KV_HEADS, split, first);
    }
  }

  // Calls `visit(first, count)` for each chunk of the split's blocks, which are numbered from its first page on.
  template <class Visit>
  DEVICE void for_each_chunk(u32 split, Visit visit) const {
    const u32 in_last_page = split_of(last()) == split ? last() % PAGE_TOKENS / BLOCK_TOKENS + 1 : 0;
    const u32 end = pages_below(split, last() / PAGE_TOKENS) * PAGE_BLOCKS + in_last_page;
    ROLLED for (u32 first = pages_below(split, first_page()) * PAGE_BLOCKS; first < end; first += CHUNK_BLOCKS) {
      visit(first, min(u32(CHUNK_BLOCKS), end - first));
    }
  }

  DEVICE u32 start_of(u32 split, u32 block) const {
    return page_of(split, block / PAGE_BLOCKS) * PAGE_TOKENS + block % PAGE_BLOCKS * BLOCK_TOKENS;
  }
};

template <int WIDTH>
DEVICE Reach reach_of(int job, u32 window) {
  const Stretch stretch = shared().pass.stretches[job];
  return {job, window, {stretch.position, WIDTH == 1 ? 1 : stretch.count}};
}

}  // namespace monolane
