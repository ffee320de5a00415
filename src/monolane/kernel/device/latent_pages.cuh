// Which SM reads which entries of a latent cache, and for which queries.
//
// Blocks of 16 positions are dealt to splits by their position alone, which fixes the order of every sum. A split's
// queries are cut into tiles, and each (job, split, tile) goes to one SM. The tiles are as small as they can be while
// no SM gets two, and those of a split share its pages through L2. So an entry is read by other SMs than the one that
// wrote it, and this kind of memory needs a fence between passes.
#pragma once

#include "latent_softmax.cuh"

namespace monolane {

struct LatentShape {
  int heads;
  int rank;      // an entry is so many normalised values,
  int rope_dim;  // and then so many that are rotated
  int page_tokens;
  int lead_splits;  // a short context has no more splits than these,
  int lead_blocks;  // until each has so many blocks
};

// Some queries of one job, numbered by position and then by head, and the split that they go through.
struct LatentTile {
  u32 split;
  u32 first;
  u32 count;
};

// The positions that one job's queries in this pass see between them.
template <LatentShape L>
struct LatentRange {
  int job;
  Span span;

  static constexpr int KEY_DIM = L.rank + L.rope_dim;
  static constexpr int BLOCK_BYTES = BLOCK_TOKENS * KEY_DIM * 2;  // [KEY_DIM / 8][position][8]
  static constexpr u32 PAGE_BLOCKS = L.page_tokens / BLOCK_TOKENS;
  static constexpr u32 SPLITS = larger(1, smaller(SMS / ceil_div(L.heads, 8 * LATENT_EIGHTS), 128));
  static constexpr u32 LEAD_SPLITS = smaller(L.lead_splits, SPLITS);
  static constexpr u32 DEPTH = L.lead_blocks;

  template <int WIDTH>
  static DEVICE LatentRange of(int job) {
    const Span span = shared().pass.spans[job];
    return {job, {span.position, WIDTH == 1 ? 1 : span.count}};
  }

  DEVICE u32 last() const { return span.position + span.count - 1; }
  DEVICE u32 blocks() const { return span.count == 0 ? 0 : last() / BLOCK_TOKENS + 1; }

  // The lead splits take turns until each has DEPTH blocks. Then one further split after another gets as many, and from
  // there on all take turns. Every split costs a partial result for each query, so they are opened no sooner.
  static DEVICE u32 block_of(u32 split, u32 ordinal) {
    if (ordinal >= DEPTH) return ordinal * SPLITS + split;
    return split < LEAD_SPLITS ? ordinal * LEAD_SPLITS + split : split * DEPTH + ordinal;
  }

  static DEVICE u32 split_of(u32 position) {
    const u32 block = position / BLOCK_TOKENS;
    if (block >= DEPTH * SPLITS) return block % SPLITS;
    return block < DEPTH * LEAD_SPLITS ? block % LEAD_SPLITS : block / DEPTH;
  }

  // How many splits have at least one block.
  DEVICE u32 splits() const { return min(max(min(blocks(), LEAD_SPLITS), (blocks() + DEPTH - 1) / DEPTH), SPLITS); }

  // Whether the split has one of the pass's own positions. They lie in two blocks at most.
  DEVICE bool has_fresh(u32 split) const { return split_of(span.position) == split || split_of(last()) == split; }

  // These two are for the producer or a consumer.
  template <MemorySpec M>
  DEVICE u32 page_of(const auto& self, u32 block) const {
    return load_constant<int>(self.memory.template page_table<M>(self.launch.jobs[job]) + block / PAGE_BLOCKS);
  }

  template <MemorySpec M>
  static DEVICE u8* address(const auto& self, u32 page, u32 block) {
    return self.memory.template address<M>(self.launch, u64(page) * PAGE_BLOCKS + block % PAGE_BLOCKS, BLOCK_BYTES);
  }

  // Calls `visit(range, tile)` for this SM's tiles. The deal starts at the last SM, which has the fewest weights.
  template <int WIDTH, class Visit>
  static DEVICE void for_each_tile(const Launch& launch, Visit visit) {
    const u32 jobs = launch.job_count;
    u32 share = SMS - 1 - opaque_uniform(sm_index());  // counted from the job's first
    ROLLED for (u32 job = 0; job < (WIDTH == 1 ? 1 : jobs); ++job) {
      const LatentRange range = of<WIDTH>(job);
      const u32 queries = range.span.count * L.heads;
      const u32 eights = (queries + 7) / 8;
      const u32 splits = range.splits();
      if (WIDTH > 1 && splits == 0) continue;  // in a drafter's pass, a job may have no span
      const u32 tiles = max(min(SMS / (splits * jobs), eights), (eights + LATENT_EIGHTS - 1) / LATENT_EIGHTS);
      ROLLED for (; share < splits * tiles; share += SMS) {
        const u32 split = share / tiles;
        const u32 tile = share - split * tiles;
        const u32 first = eights * tile / tiles * 8;
        visit(range, LatentTile{split, first, min(eights * (tile + 1) / tiles * 8, queries) - first});
        if (WIDTH == 1 && ceil_div(L.heads, 8 * LATENT_EIGHTS) <= SMS) break;
      }
      share -= splits * tiles;
    }
  }
};

}  // namespace monolane
