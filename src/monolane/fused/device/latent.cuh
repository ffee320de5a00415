// Causal attention over latent entries, in their pages where they lie. An entry is a key for all heads, and its first
// `rank` values are also the value, so one copy in shared memory serves both products.
//
// The sums of 64 queries are more than a warpgroup's registers hold, so each of two takes half the dimensions. The
// first also makes the scores, and hands the weights to the second.
#pragma once

#include "online_softmax.cuh"
#include "query_tiles.cuh"

namespace monolane {

struct LatentSpec {
  int heads;
  int rank;
  int rope_dim;
  int page_tokens;
  int consumers;  // warpgroups
};

struct LatentArguments {
  const u16* queries;  // [head, row, rank]
  const u16* rotated;  // their further dimensions: [row, head, rope_dim], with the two strides below
  const u8* cache;
  const Chunk* chunks;
  const int* pages;
  u16* out;  // as `queries`
  Four<float>* partial_sums;
  int* arrivals;
  int rows;
  int row_stride;
  int head_stride;
  int chunk_count;
  int partial_units;  // how many units `partial_sums` has room for
  float scale;        // with log2(e)

  static constexpr int lanes = 1;
  static constexpr int window = 1 << 30;
};

template <LatentSpec S>
struct Latent {
  static_assert(S.consumers == 2 && S.rank % PANEL_COLUMNS == 0 && S.rope_dim <= PANEL_COLUMNS);
  using Team = Roles<S.consumers, 40>;

  static constexpr int QUERIES = 64;
  static constexpr int KEYS = WARPGROUP_WARPS * BLOCK_TOKENS;  // each of the producer's warps copies one block
  static constexpr int STAGES = 2;
  static constexpr int KEY_DIM = S.rank + S.rope_dim;
  static constexpr int HALF_RANK = S.rank / 2;
  static constexpr int MATRIX_BYTES = 8 * 8 * 2;
  static constexpr int BLOCK_BYTES = BLOCK_TOKENS * KEY_DIM * 2;  // in a page it is [KEY_DIM / 8][position][8]
  static constexpr int RANK_PANELS = S.rank / PANEL_COLUMNS;
  static constexpr int PANEL_BYTES = QUERIES * PANEL_ROW_BYTES;

  using Tiles = QueryTiles<1, S.heads, QUERIES, KEYS>;
  using Unit = typename Tiles::Unit;
  using Softmax = OnlineSoftmax<KEYS, HALF_RANK>;

  // What a warp of the first warpgroup leaves for the same warp of the second: for each tile of keys, and at the end.
  union Handover {
    struct {
      Four<u32> weights[KEYS / 16][LANES];
      float fades[8][2];
    } tile;
    struct {
      Four<float> peaks_and_totals[LANES];
      Staging staging[S.consumers];  // for which there is no other room
    } end;
  };

  struct Shared {
    u8 queries[RANK_PANELS + 1][PANEL_BYTES];
    u8 entries[STAGES][WARPGROUP_WARPS][BLOCK_BYTES];  // [position / 8][KEY_DIM / 8][position % 8][8]
    Handover handovers[WARPGROUP_WARPS];
    Tiles tiles;
    RingBarriers<1> query_barriers;
    RingBarriers<STAGES> entry_barriers;
    RingBarriers<1> handover_barriers;
  };
  static_assert(sizeof(Shared) <= SHARED_BYTES);

  const LatentArguments& arguments;

  static DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }

  DEVICE void run() const {
    if (thread_index() == LANES) {
      shared().query_barriers.init(WARPGROUP_THREADS, WARPGROUP_WARPS);
      shared().entry_barriers.init(WARPGROUP_THREADS, Team::CONSUMER_WARPS);
      shared().handover_barriers.init(WARPGROUP_THREADS, WARPGROUP_THREADS);
    }
    let_next_kernel_start();
    wait_for_earlier_kernels();
    shared().tiles.prepare(arguments);
    Team::run([&](u32 warp) { produce(warp); }, [&](u32 warp) { warp < WARPGROUP_WARPS ? lead(warp) : follow(warp); });
  }

  DEVICE u64 offset_of(const Unit& unit, u32 query) const {
    return u64(unit.head_of(query) * arguments.rows + unit.row_of(query)) * S.rank;
  }

  // The producer

  DEVICE void produce(u32 warp) const {
    Ring queries(shared().query_barriers);
    Ring entries(shared().entry_barriers);
    shared().tiles.for_each_unit(arguments, [&](const Unit& unit) {
      copy_queries(queries, unit);
      ROLLED for (int key = unit.first_key; key < unit.end_key; key += KEYS) {
        copy_block(entries, unit, key + warp * BLOCK_TOKENS, warp);
      }
    });
  }

  DEVICE void copy_queries(Ring<1>& ring, const Unit& unit) const {
    const u32 vec = thread_index() % 8;
    ring.wait_until_empty();
    ROLLED for (u32 query = thread_index() / 8; query < QUERIES; query += WARPGROUP_THREADS / 8) {
      const u32 target = shared_address(shared().queries) + panel_offset(query, vec);
      const u16* source = arguments.queries + offset_of(unit, query) + vec * 8;
      UNROLLED for (int panel = 0; panel < RANK_PANELS; ++panel) {
        copy_vec(target + panel * PANEL_BYTES, source + panel * PANEL_COLUMNS);
      }
      const u64 rotated = u64(unit.row_of(query)) * arguments.row_stride + unit.head_of(query) * arguments.head_stride;
      if (vec * 8 < S.rope_dim) copy_vec(target + RANK_PANELS * PANEL_BYTES, arguments.rotated + rotated + vec * 8);
    }
    arrive_after_copies(ring.full());
    ring.advance();
  }

  // Positions that no query sees become zeros. They may never have been written, and a NaN would survive the mask.
  DEVICE void copy_block(Ring<STAGES>& ring, const Unit& unit, u32 first, u32 warp) const {
    constexpr int PAGE_BLOCKS = S.page_tokens / BLOCK_TOKENS;
    const u32 lane = lane_index();
    const u32 page = arguments.pages[unit.chunk.first_page + u32(smaller(first, unit.end_seen - 1)) / S.page_tokens];
    const u8* source = arguments.cache + u64(page * PAGE_BLOCKS + first / BLOCK_TOKENS % PAGE_BLOCKS) * BLOCK_BYTES;
    const u32 in_block = lane / 8 % 2 * (BLOCK_BYTES / 2) + lane / 16 * MATRIX_BYTES + lane % 8 * 16;
    const u32 target = shared_address(shared().entries[ring.stage][warp]) + in_block;
    const bool seen = first + lane % BLOCK_TOKENS < unit.end_seen;
    ring.wait_until_empty();
    UNROLLED for (int offset = 0; offset < BLOCK_BYTES; offset += LANES * 16) {
      copy_vec(target + offset / 2, source + lane * 16 + offset, seen);
    }
    arrive_after_copies(ring.full());
    ring.advance();
  }

  // The consumers

  DEVICE void lead(u32 warp) const {
    Ring queries(shared().query_barriers);
    Ring entries(shared().entry_barriers);
    Ring handovers(shared().handover_barriers);
    Handover& handover = shared().handovers[warp];
    const u32 lane = lane_index();
    const auto hand_over = [&](auto write) {
      handovers.wait_until_empty();
      write();
      arrive(handovers.full());
      handovers.advance();
    };
    shared().tiles.for_each_unit(arguments, [&](const Unit& unit) {
      Softmax softmax;
      const int positions[2] = {unit.position_of(warp * 16 + lane / 4), unit.position_of(warp * 16 + lane / 4 + 8)};
      const int last_whole = from_first_lane(unit.position_of(warp * 16) + 1 - KEYS);  // all see such a tile whole
      queries.wait_until_full();
      ROLLED for (int key = unit.first_key; key < unit.end_key; key += KEYS) {
        float scores[KEYS / 2];
        u32 weights[KEYS / 4];
        float fades[2];
        entries.wait_until_full();
        make_scores(scores, entries);
        if (key + KEYS >= unit.end_key) release(queries.empty());
        if (key > last_whole) Softmax::mask(scores, positions, key, arguments.window);
        softmax.exponentiate(scores, arguments.scale, fades);
        Softmax::round_weights(weights, scores);
        hand_over([&] {
          UNROLLED for (int i = 0; i < KEYS / 4; i += 4) {
            handover.tile.weights[i / 4][lane] = {weights[i], weights[i + 1], weights[i + 2], weights[i + 3]};
          }
          UNROLLED for (int row = 0; row < 2; ++row) handover.tile.fades[lane / 4][row] = fades[row];
        });
        add_values(softmax, fades, weights, entries, 0);
      }
      queries.advance();
      hand_over([&] {
        handover.end.peaks_and_totals[lane] = {softmax.peaks[0], softmax.peaks[1], softmax.totals[0],
                                               softmax.totals[1]};
      });
      finish(softmax, unit, warp);
    });
  }

  DEVICE void follow(u32 warp) const {
    Ring entries(shared().entry_barriers);
    Ring handovers(shared().handover_barriers);
    const Handover& handover = shared().handovers[warp % WARPGROUP_WARPS];
    const u32 lane = lane_index();
    const auto take_over = [&](auto read) {
      handovers.wait_until_full();
      read();
      arrive(handovers.empty());
      handovers.advance();
    };
    shared().tiles.for_each_unit(arguments, [&](const Unit& unit) {
      Softmax softmax;
      ROLLED for (int key = unit.first_key; key < unit.end_key; key += KEYS) {
        u32 weights[KEYS / 4];
        float fades[2];
        entries.wait_until_full();
        take_over([&] {
          UNROLLED for (int i = 0; i < KEYS / 4; i += 4) {
            const Four<u32> four = handover.tile.weights[i / 4][lane];
            UNROLLED for (int k = 0; k < 4; ++k) weights[i + k] = four.at[k];
          }
          UNROLLED for (int row = 0; row < 2; ++row) fades[row] = handover.tile.fades[lane / 4][row];
        });
        add_values(softmax, fades, weights, entries, 1);
      }
      take_over([&] {
        const Four<float> four = handover.end.peaks_and_totals[lane];
        UNROLLED for (int row = 0; row < 2; ++row) {
          softmax.peaks[row] = four.at[row];
          softmax.totals[row] = four.at[2 + row];
        }
        finish(softmax, unit, warp);
      });
    });
  }

  static DEVICE void make_scores(float (&scores)[KEYS / 2], const Ring<STAGES>& ring) {
    const u64 queries = panel_descriptor(shared_address(shared().queries));
    const u64 keys = matrices_descriptor(shared_address(shared().entries[ring.stage]), MATRIX_BYTES, BLOCK_BYTES / 2);
    begin_products();
    UNROLLED for (int column = 0; column < KEY_DIM; column += 16) {
      const u32 offset = column / PANEL_COLUMNS * PANEL_BYTES + column % PANEL_COLUMNS * 2;
      Mma<KEYS>::from_shared(scores, queries + offset / 16, keys + column / 8 * MATRIX_BYTES / 16, column > 0);
    }
    commit_products();
    wait_for_products<0>();
    pin(scores);
  }

  // Adds one `half` of the tile's values, and gives the tile back.
  static DEVICE void add_values(Softmax& softmax, const float (&fades)[2], u32 (&weights)[KEYS / 4], Ring<STAGES>& ring,
                                int half) {
    const u32 first = shared_address(shared().entries[ring.stage]) + half * HALF_RANK / 8 * MATRIX_BYTES;
    const u64 values = matrices_descriptor(first, BLOCK_BYTES / 2, MATRIX_BYTES);
    softmax.fade(fades);
    pin(weights);
    pin(softmax.sums);
    begin_products();
    UNROLLED for (int block = 0; block < KEYS / BLOCK_TOKENS; ++block) {
      Mma<HALF_RANK>::template from_registers<true>(softmax.sums, &weights[4 * block],
                                                    values + block * BLOCK_BYTES / 16);
    }
    commit_products();
    wait_for_products<0>();
    pin(softmax.sums);
    release(ring.empty());
    ring.advance();
  }

  DEVICE void finish(Softmax& softmax, const Unit& unit, u32 warp) const {
    const u32 half = warp / WARPGROUP_WARPS;
    const u32 first_query = warp % WARPGROUP_WARPS * 16;
    if (!from_first_lane(unit.has(first_query))) return;
    if (!softmax.template join_splits<Team::CONSUMER_WARPS>(arguments, unit, warp)) return;
    Staging& staging = shared().handovers[warp % WARPGROUP_WARPS].end.staging[half];
    UNROLLED for (int row = 0; row < 2; ++row) {
      const u32 query = first_query + row * 8 + lane_index() / 4;
      const float share = fast_reciprocal(softmax.total_of(row));
      u16* out = arguments.out + offset_of(unit, query) + half * HALF_RANK;
      UNROLLED for (int first = 0; first < HALF_RANK / 8; first += 4) {
        Four<u32> pairs;
        UNROLLED for (int i = 0; i < 4; ++i) {
          const float* sums = &softmax.sums[4 * (first + i) + 2 * row];
          pairs.at[i] = to_pair(sums[0] * share, sums[1] * share);
        }
        const Four<u32> vec = staging.to_rows<false>(pairs);
        if (unit.has(query)) reinterpret_cast<Four<u32>*>(out)[first + lane_index() % 4] = vec;
      }
    }
    sync_warp();  // before the next weights take the staging's place
  }
};

}  // namespace monolane
