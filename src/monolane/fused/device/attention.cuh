// Causal attention for the chunks of several sequences, over the pages of memory/kinds.py where they lie.
//
// A unit of work is a tile of one KV head's queries, ordered by position and then by head. It goes through the keys
// that they see with an online softmax. As in FlashAttention 3, a warpgroup works out one tile's softmax while the
// tensor cores add the values of the tile before, and the warpgroups take turns at starting their products.
//
// The producer widens the codes of an FP8 cache in shared memory. That takes one instruction for two if it is to FP16,
// so the kernel is then built for that type and gets its queries in it, whatever the model's type is.
#pragma once

#include "pipeline.cuh"

namespace monolane {

struct AttentionSpec {
  int kv_heads;
  int group;  // the query heads of each
  int head_dim;
  int page_tokens;
  bool fp8;       // the cache holds E4M3 codes
  bool bfloat16;  // the model's type, which is that of the output, the gates, the sinks and the scales
  int consumers;  // warpgroups, with 64 queries each
  int keys;       // in a tile
  int stages;
  int producer_registers;  // the consumers get the rest
};

struct alignas(16) Chunk {
  int first_row;
  int count;       // 0 if it is only padding
  int start;       // the position of its first token
  int first_page;  // where its page table starts
};

constexpr int MAX_CHUNKS = 128;

struct AttentionArguments {
  const u16* queries;  // [row, head, dimension]
  const u8* cache;
  const Chunk* chunks;
  const int* pages;
  const u16* sinks;
  const u16* key_scales;  // for each KV head: what its codes are multiplied by, if not by 1
  const u16* value_scales;
  const u16* gates;  // [row, head, dimension] with `gate_stride` between rows. Their sigmoid multiplies the output
  u16* out;
  Four<float>* partial_sums;
  int* arrivals;
  u64 lane_bytes;  // Laneformer's lanes each have their own cache, and their own `rows` of the queries
  int lanes;
  int rows;
  int chunk_count;
  int gate_stride;
  int window;
  int partial_units;  // how many units `partial_sums` has room for
  float scale;        // with log2(e)
};

template <AttentionSpec S>
struct Attention {
  using Team = Roles<S.consumers, S.producer_registers>;

  static constexpr int QUERIES = 64 * S.consumers;
  static constexpr int BLOCK_TOKENS = 16;  // a block of a page is [key or value][head_dim / 8][position][8]
  static constexpr int BLOCKS = S.keys / BLOCK_TOKENS;
  static constexpr int PART_BYTES = BLOCK_TOKENS * S.head_dim * 2;
  static constexpr int STORED_BYTES =
      S.fp8 ? PART_BYTES / 2 : PART_BYTES;  // in FP8 it is [head_dim / 16][position][16]
  static constexpr int MATRIX_BYTES = 8 * 8 * 2;
  static constexpr int PANELS = ceil_div(S.head_dim, PANEL_COLUMNS);
  static constexpr int PANEL_BYTES = QUERIES * PANEL_ROW_BYTES;
  static constexpr int PARTIAL_FOURS = S.head_dim / 8 + 1;  // a thread's sums, then its peaks and totals
  static constexpr float NO_PEAK = -1e30f;                  // finite, so that a row which has seen nothing gives no NaN

  struct Shared {
    u8 queries[PANELS][PANEL_BYTES];
    u8 keys[S.stages][BLOCKS][PART_BYTES];    // [position / 8][head_dim / 8][position % 8][8]
    u8 values[S.stages][BLOCKS][PART_BYTES];  // as in the page
    Staging staging[Team::CONSUMER_WARPS];
    Chunk chunks[MAX_CHUNKS];
    int tiles_before[MAX_CHUNKS + 1];  // of queries, for one KV head
    int splits;
    RingBarriers<1> query_barriers;
    RingBarriers<S.stages> key_barriers;
    RingBarriers<S.stages> value_barriers;
  };
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  static_assert(!(S.fp8 && BFLOAT16));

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
  };

  // Of the rows lane / 4 and lane / 4 + 8 of a warp. Value 4j + 2h + i is of row h, and column 8j + 2 (lane % 4) + i.
  struct Softmax {
    float sums[S.head_dim / 2] = {};
    float peaks[2] = {NO_PEAK, NO_PEAK};
    float totals[2] = {};  // of this lane's columns
  };

  const AttentionArguments& arguments;

  static DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }

  DEVICE void run() const {
    if (thread_index() == LANES) {
      shared().query_barriers.init(WARPGROUP_THREADS, Team::CONSUMER_WARPS);
      shared().key_barriers.init(WARPGROUP_THREADS, Team::CONSUMER_WARPS);
      shared().value_barriers.init(WARPGROUP_THREADS, Team::CONSUMER_WARPS);
    }
    let_next_kernel_start();
    wait_for_earlier_kernels();
    if (thread_index() < arguments.chunk_count) shared().chunks[thread_index()] = arguments.chunks[thread_index()];
    sync_block();
    if (thread_index() < LANES) plan();
    sync_block();
    Team::run([&](u32 warp) { produce(warp); }, [&](u32 warp) { consume(warp); });
  }

  // The lengths are known only here, since a CUDA graph serves many. Each lane estimates the time, in tiles of keys,
  // with another number of splits.
  DEVICE void plan() const {
    constexpr int UNIT_COST = 2;
    constexpr int JOIN_COST = 1;  // for each split
    int tiles = 0;
    int longest = 0;
    ROLLED for (int index = 0; index < arguments.chunk_count; ++index) {
      const Chunk chunk = shared().chunks[index];
      if (lane_index() == 0) shared().tiles_before[index] = tiles;
      tiles += ceil_div(chunk.count * S.group, QUERIES);
      longest = larger(longest, smaller(chunk.start, arguments.window) / S.keys);
    }
    const int splits = lane_index() + 1;
    const int units = tiles * S.kv_heads * arguments.lanes * splits;
    const int each = ceil_div(longest, splits) + UNIT_COST + (splits > 1 ? JOIN_COST : 0);
    const u32 time = ceil_div(units, block_count()) * each + (splits - 1) * JOIN_COST;
    const u32 best = warp_least(splits == 1 || units <= arguments.partial_units ? time * LANES + lane_index() : ~0u);
    if (lane_index() == 0) {
      shared().tiles_before[arguments.chunk_count] = tiles;
      shared().splits = best % LANES + 1;
    }
  }

  // The last queries see the most, and go first. The blocks take them in turn, forwards and then backwards.
  DEVICE void for_each_unit(auto visit) const {
    ROLLED for (u32 round = 0;; ++round) {
      const u32 splits = shared().splits;
      const u32 index = round * block_count() + (round % 2 ? block_count() - 1 - block_index() : block_index());
      const u32 lane_tile = index / splits / S.kv_heads;
      const int tile = shared().tiles_before[arguments.chunk_count] - 1 - int(lane_tile / arguments.lanes);
      if (from_first_lane(tile < 0)) return;
      int owner = 0;
      UNROLLED for (int step = MAX_CHUNKS / 2; step > 0; step /= 2) {
        if (owner + step < arguments.chunk_count && shared().tiles_before[owner + step] <= tile) owner += step;
      }
      Unit unit{shared().chunks[owner], int(lane_tile % arguments.lanes), int(index / splits % S.kv_heads),
                (tile - shared().tiles_before[owner]) * QUERIES};
      unit.chunk.first_row += unit.lane * arguments.rows;
      unit.first_seen = larger(position_of(unit, 0) + 1 - arguments.window, 0);
      unit.end_seen = position_of(unit, QUERIES - 1) + 1;
      const int origin = unit.first_seen / BLOCK_TOKENS * BLOCK_TOKENS;
      const u32 tiles = ceil_div(unit.end_seen - origin, S.keys);
      unit.index = index;
      unit.split = index % splits;
      unit.splits = smaller(splits, tiles);
      unit.first_key = from_first_lane(origin + tiles * unit.split / unit.splits * S.keys);
      unit.end_key = from_first_lane(origin + tiles * (unit.split + 1) / unit.splits * S.keys);
      if (from_first_lane(unit.split < unit.splits)) visit(unit);
    }
  }

  // Queries past the chunk's end repeat its last token's, and are not stored.
  static DEVICE int token_of(const Unit& unit, u32 query) {
    return smaller((unit.first_query + query) / S.group, unit.chunk.count - 1);
  }
  static DEVICE int position_of(const Unit& unit, u32 query) { return unit.chunk.start + token_of(unit, query); }
  static DEVICE int head_of(const Unit& unit, u32 query) {
    return unit.head * S.group + (unit.first_query + query) % S.group;
  }

  static DEVICE u64 offset_of(const Unit& unit, u32 query, u32 row_stride = S.kv_heads * S.group * S.head_dim) {
    return u64(unit.chunk.first_row + token_of(unit, query)) * row_stride + head_of(unit, query) * S.head_dim;
  }

  static DEVICE float model_value(u16 bits) { return to_float<S.bfloat16>(bits); }
  static DEVICE float scale_of(const u16* scales, const Unit& unit) {
    return S.fp8 && scales ? model_value(scales[unit.head]) : 1;
  }

  // The producer

  static constexpr int WARP_BLOCKS = ceil_div(BLOCKS, WARPGROUP_WARPS);

  DEVICE void produce(u32 warp) const {
    Ring queries(shared().query_barriers);
    Ring keys(shared().key_barriers);
    Ring values(shared().value_barriers);
    for_each_unit([&](const Unit& unit) {
      // Keys run one tile ahead of values, as the consumers use them.
      u32 blocks[WARP_BLOCKS];
      find_blocks(blocks, unit, unit.first_key, warp);
      copy_tile<false>(keys, blocks, unit, unit.first_key, warp);
      copy_queries(queries, unit);
      if (S.fp8) widen_tile<false, 0>(keys, warp);
      ROLLED for (int key = unit.first_key; key < unit.end_key; key += S.keys) {
        u32 next[WARP_BLOCKS];
        find_blocks(next, unit, key + S.keys, warp);
        const bool has_next = key + S.keys < unit.end_key;
        if (has_next) copy_tile<false>(keys, next, unit, key + S.keys, warp);
        copy_tile<true>(values, blocks, unit, key, warp);
        if (S.fp8 && has_next) widen_tile<false, 1>(keys, warp);
        if (S.fp8) widen_tile<true, 0>(values, warp);
        UNROLLED for (int i = 0; i < WARP_BLOCKS; ++i) blocks[i] = next[i];
      }
    });
  }

  DEVICE void copy_queries(Ring<1>& ring, const Unit& unit) const {
    const u32 vec = thread_index() % 8;
    ring.wait_until_empty();
    ROLLED for (u32 query = thread_index() / 8; query < QUERIES; query += WARPGROUP_THREADS / 8) {
      const u16* source = arguments.queries + offset_of(unit, query) + vec * 8;
      UNROLLED for (int panel = 0; panel < PANELS; ++panel) {
        if (panel * PANEL_COLUMNS + vec * 8 >= S.head_dim) break;
        copy_vec(shared_address(shared().queries[panel]) + panel_offset(query, vec), source + panel * PANEL_COLUMNS);
      }
    }
    arrive_after_copies(ring.full());
    ring.advance();
  }

  // The pages of those blocks of a tile that this warp copies.
  DEVICE void find_blocks(u32 (&pages)[WARP_BLOCKS], const Unit& unit, int first_key, u32 warp) const {
    UNROLLED for (int i = 0; i < WARP_BLOCKS; ++i) {
      const u32 position = smaller(first_key + (i * WARPGROUP_WARPS + warp) * BLOCK_TOKENS, unit.end_seen - 1);
      pages[i] = arguments.pages[unit.chunk.first_page + position / S.page_tokens];
    }
  }

  // A warp copies a block in turns, each lane 16 bytes of position lane % 16. In FP8 those are widened to two vecs.
  static constexpr int TURNS = STORED_BYTES / (LANES * 16);
  static constexpr int WIDENED_VECS = S.fp8 ? 2 : 1;

  // In shared memory, from a position's 8 dimensions to its next 8.
  template <bool VALUES>
  static constexpr int VEC_STRIDE = VALUES ? 2 * MATRIX_BYTES : MATRIX_BYTES;

  // Where the lane's first copy of a tile goes.
  template <bool VALUES>
  static DEVICE u32 first_place(const Ring<S.stages>& ring, u32 warp) {
    const u32 lane = lane_index();
    const u32 block = shared_address(VALUES ? shared().values[ring.stage][warp] : shared().keys[ring.stage][warp]);
    const u32 position = lane / 8 % 2 * (VALUES ? MATRIX_BYTES : PART_BYTES / 2) + lane % 8 * 16;
    return block + position + lane / 16 * WIDENED_VECS * VEC_STRIDE<VALUES>;
  }

  // And how much further on that of a turn in another of the warp's blocks goes.
  template <bool VALUES>
  static DEVICE constexpr u32 offset_in_tile(int block, int turn) {
    return block * WARPGROUP_WARPS * PART_BYTES + 2 * turn * WIDENED_VECS * VEC_STRIDE<VALUES>;
  }

  // Positions that no query sees become zeros. They may never have been written, and a NaN would survive the mask.
  template <bool VALUES>
  DEVICE void copy_tile(Ring<S.stages>& ring, const u32 (&pages)[WARP_BLOCKS], const Unit& unit, int first_key,
                        u32 warp) const {
    constexpr int PAGE_BLOCKS = S.page_tokens / BLOCK_TOKENS;
    const u32 lane = lane_index();
    const u32 own = first_place<VALUES>(ring, warp);
    ring.wait_until_empty();
    UNROLLED for (int i = 0; i < WARP_BLOCKS; ++i) {
      const u32 block = i * WARPGROUP_WARPS + warp;
      if (block >= BLOCKS) break;
      const int first = first_key + block * BLOCK_TOKENS;
      const u32 stored = (pages[i] * S.kv_heads + unit.head) * PAGE_BLOCKS + u32(first) / BLOCK_TOKENS % PAGE_BLOCKS;
      const u8* source =
          arguments.cache + unit.lane * arguments.lane_bytes + u64(stored) * (2 * STORED_BYTES) + VALUES * STORED_BYTES;
      const int position = first + lane % BLOCK_TOKENS;
      const bool seen = position >= unit.first_seen && position < unit.end_seen;
      UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
        copy_vec(own + offset_in_tile<VALUES>(i, turn), source + (turn * LANES + lane) * 16, seen);
      }
    }
    if (S.fp8) return commit_copies();
    arrive_after_copies(ring.full());
    ring.advance();
  }

  // Once the tile's codes have landed, each lane widens those that it copied, so no lane waits for another.
  template <bool VALUES, int LATER_TILES>
  static DEVICE void widen_tile(Ring<S.stages>& ring, u32 warp) {
    constexpr int AHEAD = smaller(TURNS, 4);
    const u32 own = first_place<VALUES>(ring, warp);
    wait_for_committed_copies<LATER_TILES>();
    UNROLLED for (int i = 0; i < WARP_BLOCKS; ++i) {
      if (i * WARPGROUP_WARPS + warp >= BLOCKS) break;
      UNROLLED for (int first = 0; first < TURNS; first += AHEAD) {
        Four<u32> codes[AHEAD];
        UNROLLED for (int j = 0; j < AHEAD; ++j) codes[j] = load_vec(own + offset_in_tile<VALUES>(i, first + j));
        UNROLLED for (int j = 0; j < 2 * AHEAD; ++j) {
          const u32 low = codes[j / 2].at[j % 2 * 2];
          const u32 high = codes[j / 2].at[j % 2 * 2 + 1];
          store_vec(own + offset_in_tile<VALUES>(i, first + j / 2) + j % 2 * VEC_STRIDE<VALUES>,
                    {widen_fp8(low), widen_fp8(low >> 16), widen_fp8(high), widen_fp8(high >> 16)});
        }
      }
    }
    fence_before_products();
    arrive(ring.full());
    ring.advance();
  }

  // The consumers

  DEVICE void consume(u32 warp) const {
    const u32 warpgroup = warp / WARPGROUP_WARPS;
    const auto take_turn = [&] { sync_named(1 + warpgroup, 2 * WARPGROUP_THREADS); };
    const auto pass_turn = [&] { arrive_named(1 + (warpgroup + 1) % S.consumers, 2 * WARPGROUP_THREADS); };
    if (warpgroup == S.consumers - 1) pass_turn();
    Ring queries(shared().query_barriers);
    Ring keys(shared().key_barriers);
    Ring values(shared().value_barriers);
    const auto done_with = [](auto& ring) {
      release(ring.empty());
      ring.advance();
    };
    for_each_unit([&](const Unit& unit) {
      Softmax softmax;
      float scores[S.keys / 2];
      u32 weights[S.keys / 4];
      float fades[2];
      const float scale = arguments.scale * scale_of(arguments.key_scales, unit);
      const int positions[2] = {position_of(unit, warp * 16 + lane_index() / 4),
                                position_of(unit, warp * 16 + lane_index() / 4 + 8)};
      // Every query of the warp sees all of a tile that starts between these.
      const int first_whole = from_first_lane(position_of(unit, warp * 16 + 15) + 1 - arguments.window);
      const int last_whole = from_first_lane(position_of(unit, warp * 16) + 1 - S.keys);
      const auto weigh = [&](int key) {
        pin(scores);
        done_with(keys);
        if (key < first_whole || key > last_whole) mask(scores, positions, key);
        exponentiate(scores, scale, softmax, fades);
      };

      queries.wait_until_full();
      keys.wait_until_full();
      start_scores(scores, keys, warpgroup);
      wait_for_products<0>();
      weigh(unit.first_key);
      round_weights(weights, scores);
      if (unit.first_key + S.keys < unit.end_key) keys.wait_until_full();
      ROLLED for (int key = unit.first_key + S.keys; key < unit.end_key; key += S.keys) {
        take_turn();
        start_scores(scores, keys, warpgroup);
        values.wait_until_full();
        start_sums(softmax.sums, weights, values);
        pass_turn();
        wait_for_products<1>();
        weigh(key);
        // The assembler would move the next wait above the softmax, but it moves nothing across this loop.
        if (key + S.keys < unit.end_key) keys.wait_until_full();
        wait_for_products<0>();
        pin(softmax.sums);
        done_with(values);
        round_weights(weights, scores);
        if (in_any_lane(fades[0] != 1 || fades[1] != 1)) fade(softmax.sums, fades);
      }
      done_with(queries);
      values.wait_until_full();
      start_sums(softmax.sums, weights, values);
      wait_for_products<0>();
      pin(softmax.sums);
      done_with(values);

      if (from_first_lane(unit.first_query + warp * 16 >= unit.chunk.count * S.group)) return;
      if (from_first_lane(unit.splits) == 1 || join_splits(softmax, unit, warp)) store(softmax, unit, warp);
    });
  }

  static DEVICE void start_scores(float (&scores)[S.keys / 2], const Ring<S.stages>& ring, u32 warpgroup) {
    const u64 queries = panel_descriptor(shared_address(shared().queries) + warpgroup * 64 * PANEL_ROW_BYTES);
    const u64 keys = matrices_descriptor(shared_address(shared().keys[ring.stage]), MATRIX_BYTES, PART_BYTES / 2);
    begin_products();
    UNROLLED for (int column = 0; column < S.head_dim; column += 16) {
      const u32 offset = column / PANEL_COLUMNS * PANEL_BYTES + column % PANEL_COLUMNS * 2;
      Mma<S.keys>::from_shared(scores, queries + offset / 16, keys + column / 8 * MATRIX_BYTES / 16, column > 0);
    }
    commit_products();
  }

  static DEVICE void start_sums(float (&sums)[S.head_dim / 2], u32 (&weights)[S.keys / 4], const Ring<S.stages>& ring) {
    const u64 values = matrices_descriptor(shared_address(shared().values[ring.stage]), MATRIX_BYTES, 2 * MATRIX_BYTES);
    pin(weights);
    pin(sums);
    begin_products();
    UNROLLED for (int block = 0; block < BLOCKS; ++block) {
      Mma<S.head_dim>::template from_registers<true>(sums, &weights[4 * block], values + block * PART_BYTES / 16);
    }
    commit_products();
  }

  DEVICE void mask(float (&scores)[S.keys / 2], const int (&positions)[2], int first_key) const {
    const int own_first = first_key + lane_index() % 4 * 2;
    UNROLLED for (int i = 0; i < S.keys / 2; ++i) {
      const u32 age = positions[i / 2 % 2] - own_first - (i / 4 * 8 + i % 2);  // huge for a key in the future
      if (age >= u32(arguments.window)) scores[i] = as_float(0xff800000);
    }
  }

  // Turns the scores into weights. What has been summed before must then be multiplied by `fades`.
  static DEVICE void exponentiate(float (&scores)[S.keys / 2], float scale, Softmax& softmax, float (&fades)[2]) {
    UNROLLED for (int row = 0; row < 2; ++row) {
      float tops[2] = {scores[2 * row], scores[2 * row + 1]};
      UNROLLED for (int i = 2; i < S.keys / 4; ++i) tops[i % 2] =
          greater(tops[i % 2], scores[i / 2 * 4 + 2 * row + i % 2]);
      float top = greater(tops[0], tops[1]);
      top = greater(top, from_lane_xor(top, 1));
      top = greater(top, from_lane_xor(top, 2));
      const float peak = greater(softmax.peaks[row], top * scale);
      fades[row] = fast_exp2(softmax.peaks[row] - peak);
      softmax.peaks[row] = peak;
      softmax.totals[row] *= fades[row];
    }
    UNROLLED for (int i = 0; i < S.keys / 2; ++i) {
      scores[i] = fast_exp2(scores[i] * scale - softmax.peaks[i / 2 % 2]);
      softmax.totals[i / 2 % 2] += scores[i];
    }
    pin(scores);
  }

  static DEVICE void round_weights(u32 (&weights)[S.keys / 4], const float (&scores)[S.keys / 2]) {
    UNROLLED for (int i = 0; i < S.keys / 4; ++i) weights[i] = to_pair(scores[2 * i], scores[2 * i + 1]);
  }

  static DEVICE void fade(float (&sums)[S.head_dim / 2], const float (&fades)[2]) {
    UNROLLED for (int i = 0; i < S.head_dim / 2; ++i) sums[i] *= fades[i / 2 % 2];
  }

  // Whether this warp is the one that gets the whole softmax.
  DEVICE bool join_splits(Softmax& softmax, const Unit& unit, u32 warp) const {
    constexpr int UNIT_FOURS = Team::CONSUMER_WARPS * PARTIAL_FOURS * LANES;
    constexpr int LAST = (PARTIAL_FOURS - 1) * LANES;
    auto& [sums, peaks, totals] = softmax;
    const int first = unit.index - unit.split;
    Four<float>* partial = arguments.partial_sums + first * UNIT_FOURS + warp * PARTIAL_FOURS * LANES + lane_index();
    Four<float>* own = partial + unit.split * UNIT_FOURS;
    UNROLLED for (int i = 0; i < S.head_dim / 2; i += 4)
        own[i / 4 * LANES] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
    own[LAST] = {peaks[0], peaks[1], totals[0], totals[1]};
    if (!is_last_split(arguments.arrivals + first * Team::CONSUMER_WARPS + warp, unit.splits)) return false;

    softmax = {};
    ROLLED for (int split = 0; split < unit.splits; ++split, partial += UNIT_FOURS) {
      const Four<float> theirs = load_from_l2(partial + LAST);
      float fades[2];
      float shares[2];
      UNROLLED for (int row = 0; row < 2; ++row) {
        const float peak = greater(peaks[row], theirs.at[row]);
        fades[row] = fast_exp2(peaks[row] - peak);
        shares[row] = fast_exp2(theirs.at[row] - peak);
        totals[row] = totals[row] * fades[row] + theirs.at[2 + row] * shares[row];
        peaks[row] = peak;
      }
      UNROLLED for (int i = 0; i < S.head_dim / 2; i += 4) {
        const Four<float> values = load_from_l2(partial + i / 4 * LANES);
        UNROLLED for (int j = 0; j < 4; ++j) sums[i + j] = sums[i + j] * fades[j / 2] + values.at[j] * shares[j / 2];
      }
    }
    return true;
  }

  DEVICE void store(const Softmax& softmax, const Unit& unit, u32 warp) const {
    const u32 lane = lane_index();
    UNROLLED for (int row = 0; row < 2; ++row) {
      const u32 query = warp * 16 + row * 8 + lane / 4;
      float total = softmax.totals[row];
      total += from_lane_xor(total, 1);
      total += from_lane_xor(total, 2);
      if (arguments.sinks)
        total += fast_exp2(model_value(arguments.sinks[head_of(unit, query)]) * LOG2_E - softmax.peaks[row]);
      const float share = fast_reciprocal(total) * scale_of(arguments.value_scales, unit);
      const bool exists = unit.first_query + query < unit.chunk.count * S.group;
      auto* target = reinterpret_cast<Four<u32>*>(arguments.out + offset_of(unit, query)) + lane % 4;
      const auto* gates =
          reinterpret_cast<const Four<u32>*>(arguments.gates + offset_of(unit, query, arguments.gate_stride)) +
          lane % 4;
      Four<u32> opened[2];
      UNROLLED for (int first = 0; first < S.head_dim / 8; first += 4) {
        if (arguments.gates && first % 8 == 0) {
          opened[0] = gates[first];
          if (first + 4 < S.head_dim / 8) opened[1] = gates[first + 4];
        }
        Four<u32> pairs;
        UNROLLED for (int i = 0; i < 4; ++i) {
          const float* sums = &softmax.sums[4 * (first + i) + 2 * row];
          pairs.at[i] = to_pair<S.bfloat16>(sums[0] * share, sums[1] * share);
        }
        Four<u32> vec = shared().staging[warp].template to_rows<false>(pairs);
        if (arguments.gates) {
          UNROLLED for (int i = 0; i < 4; ++i) vec.at[i] = gated(vec.at[i], opened[first / 4 % 2].at[i]);
        }
        if (exists) target[first] = vec;
      }
    }
  }

  static DEVICE u32 gated(u32 pair, u32 gates) {
    const auto half = [&](int shift) { return model_value(pair >> shift) * sigmoid(model_value(gates >> shift)); };
    return to_pair<S.bfloat16>(half(0), half(16));
  }
};

}  // namespace monolane
