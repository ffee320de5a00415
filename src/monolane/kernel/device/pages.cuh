// Which SM reads which pages of the KV cache.
//
// Each KV head's pages are dealt to SPLITS splits, and each (job, head, split) belongs to one SM. The deal depends on
// the position alone. That fixes the order of every sum, and it means that a key which the kernel wrote is read back
// only by the SM that wrote it, so no fence between SMs is ever needed.
#pragma once

#include "memory.cuh"

namespace monolane {

struct AttentionShape {
  int heads;
  int kv_heads;
  int head_dim;
  int page_tokens;
  int lead_pages;  // a context of up to so many pages is not split
  bool gated;
  bool fp8 = false;            // the cache holds E4M3 codes
  int longest_span = COLUMNS;  // that it attends from
};

// A head's page is blocks of 16 positions, each [key or value][vec][position]. A vec is 8 dimensions, or 16 in FP8.
constexpr int BLOCK_TOKENS = 16;

// The positions that one job's queries in this pass see between them.
template <AttentionShape A>
struct KvRange {
  int job;
  u32 window;
  Span span;

  static constexpr int GROUP = A.heads / A.kv_heads;
  static constexpr int SPLITS = larger(1, smaller(SMS / A.kv_heads, 64));  // of which a lane merges two at most
  static constexpr u32 OTHERS = larger(SPLITS - 1, 1);                     // than split 0
  static constexpr int PAGE_BLOCKS = A.page_tokens / BLOCK_TOKENS;
  static constexpr int CACHED_VECS = A.head_dim / (A.fp8 ? 16 : 8);  // of a key or a value
  static constexpr int BLOCK_BYTES = 2 * CACHED_VECS * BLOCK_TOKENS * VEC_BYTES;

  // Every warp must pass every chunk, even one with no block for it. So where there is room, a chunk has several pages.
  static constexpr int FITTING_BLOCKS = next_power_of_two(SHARED_BYTES / 5 / BLOCK_BYTES + 1) / 2;
  static constexpr int CHUNK_BLOCKS = larger(PAGE_BLOCKS, smaller(FITTING_BLOCKS, WARPS));

  // A query tile goes through a KV head's pages together: as many eights as leave their sums room in the registers.
  static constexpr int FITTING_EIGHTS = (MANY_REGISTERS ? 96 : 32) / (A.head_dim / STEP_COLUMNS * LANE_SUMS);
  static constexpr int TILE_QUERIES = 8 * smaller(smaller(GROUP, 4), larger(FITTING_EIGHTS, 1));
  // Going by query needs twice the sums. Without room for them, each query tile reads the pages again.
  static constexpr bool HAS_BY_QUERY = MANY_REGISTERS && A.longest_span > 1 && A.longest_span* GROUP > TILE_QUERIES;

  template <int WIDTH>
  static DEVICE KvRange of(int job, u32 window) {
    const Span span = shared().pass.spans[job];
    return {job, window, {span.position, WIDTH == 1 ? 1 : span.count}};
  }

  // For the producer or a consumer.
  template <MemorySpec M>
  DEVICE u8* page_address(const auto& self, u32 page, int head) const {
    const u64 number = load_constant<int>(self.memory.template page_table<M>(self.launch.jobs[job]) + page);
    return self.memory.template address<M>(self.launch, number * A.kv_heads + head, PAGE_BLOCKS * BLOCK_BYTES);
  }

  DEVICE u32 first_page() const {
    return window == NO_WINDOW ? 0 : max(0, int(span.position + 1 - window)) / A.page_tokens;
  }
  DEVICE u32 last() const { return span.position + span.count - 1; }

  // The first `lead_pages` all go to split 0, so that a short context is in one piece and needs no merge. Then the
  // other splits take turns until they have as many, and from there on all do. A window as short is never split.
  DEVICE bool is_short() const { return SPLITS == 1 || window <= A.lead_pages * A.page_tokens; }
  DEVICE bool is_split() const { return !is_short() && last() >= A.lead_pages * A.page_tokens; }

  DEVICE u32 page_of(u32 split, u32 ordinal) const {
    if (is_short()) return ordinal;
    if (ordinal >= A.lead_pages) return ordinal * SPLITS + split;
    return split == 0 ? ordinal : A.lead_pages + ordinal * (SPLITS - 1) + split - 1;
  }

  DEVICE u32 split_of(u32 position) const {
    const u32 page = position / A.page_tokens;
    if (is_short() || page < A.lead_pages) return 0;
    return page >= A.lead_pages * SPLITS ? page % SPLITS : 1 + (page - A.lead_pages) % OTHERS;
  }

  // How many of the split's pages lie below this one.
  DEVICE u32 pages_below(u32 split, u32 page) const {
    if (is_short()) return split == 0 ? page : 0;
    if (page >= A.lead_pages * SPLITS) return (page + SPLITS - 1 - split) / SPLITS;
    if (split == 0) return min(page, u32(A.lead_pages));
    return page < A.lead_pages ? 0 : (page - A.lead_pages + OTHERS - split) / OTHERS;
  }

  DEVICE bool has(u32 split) const {
    return pages_below(split, last() / A.page_tokens + 1) > pages_below(split, first_page());
  }

  // Whether the split has one of the pass's own positions. They lie in two pages at most.
  DEVICE bool has_fresh(u32 split) const { return split_of(span.position) == split || split_of(last()) == split; }

  // Whether each warp takes its own queries (blocks/attention.cuh).
  DEVICE bool is_by_query() const { return HAS_BY_QUERY && span.count > 1 && span.count * GROUP > TILE_QUERIES; }

  // Calls `visit(head, split)` for this SM's splits. The first job's first splits go to the last SMs, which get the
  // fewest tiles of weights, and each further job starts elsewhere.
  template <class Visit>
  DEVICE void for_each_split(Visit visit) const {
    ROLLED for (u32 share = SMS - 1 - sm_index(); share < A.kv_heads * SPLITS; share += SMS) {
      const u32 split = (share / A.kv_heads + job * ceil_div(SPLITS, COLUMNS)) % SPLITS;
      if (has(split)) visit(share % A.kv_heads, split);
      if (A.kv_heads <= SMS) break;  // so that nothing is kept in registers for another turn
    }
  }

  // Calls `visit(head, split, first query, count)` for this SM's query tiles.
  template <class Visit>
  DEVICE void for_each_tile(Visit visit) const {
    const u32 queries = span.count * GROUP;
    const u32 most = is_by_query() ? 8 * WARPS : TILE_QUERIES;
    for_each_split([&](int head, int split) {
      ROLLED for (u32 first = 0; first < queries; first += most) visit(head, split, first, min(most, queries - first));
    });
  }

  // The split's blocks are numbered from its first page on. Of those that leave this residue when divided by `stride`,
  // which is 1 or WARPS, it calls `visit(first, count)` for each chunk.
  template <class Visit>
  DEVICE void for_each_chunk(u32 split, u32 stride, u32 residue, Visit visit) const {
    const u32 in_last_page = split_of(last()) == split ? last() % A.page_tokens / BLOCK_TOKENS + 1 : 0;
    const u32 start = pages_below(split, first_page()) * PAGE_BLOCKS;
    const u32 end = pages_below(split, last() / A.page_tokens) * PAGE_BLOCKS + in_last_page;
    ROLLED for (u32 first = start + (residue - start & stride - 1); first < end; first += CHUNK_BLOCKS * stride) {
      visit(first, min(u32(CHUNK_BLOCKS), stride == 1 ? end - first : (end - first + WARPS - 1) / WARPS));
    }
  }

  DEVICE u32 start_of(u32 split, u32 block) const {
    return page_of(split, block / PAGE_BLOCKS) * A.page_tokens + block % PAGE_BLOCKS * BLOCK_TOKENS;
  }
};

}  // namespace monolane
