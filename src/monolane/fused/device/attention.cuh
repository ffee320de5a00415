// Causal attention for the chunks of several sequences, over the pages of memory/kinds.py where they lie.
//
// A tile of queries goes through the keys that they see with an online softmax. As in FlashAttention 3, a warpgroup
// works out one tile's softmax while the tensor cores add the values of the tile before, and the warpgroups take turns
// at starting their products.
//
// The producer widens the codes of an FP8 cache in shared memory. That takes one instruction for two if it is to FP16,
// so the kernel is then built for that type and gets its queries in it, whatever the model's type is.
#pragma once

#include "online_softmax.cuh"
#include "query_tiles.cuh"

namespace monolane {

struct AttentionSpec {
  int kv_heads;
  int group;  // the query heads of each
  int head_dim;
  int page_tokens;
  bool fp8;       // the cache holds E4M3 codes
  bool bfloat16;  // the model's type, which is that of the output, the gates, the sinks and the scales
  bool masked;
  int consumers;  // warpgroups, with 64 queries each
  int keys;       // in a tile
  int stages;
  int producer_registers;  // the consumers get the rest
};

struct AttentionArguments {
  const u16* queries;  // [row, head, dimension]
  const u8* cache;
  const Chunk* chunks;
  const int* pages;
  const u16* sinks;
  const u16* key_scales;  // for each KV head: what its codes are multiplied by, if not by 1
  const u16* value_scales;
  const u16* gates;  // [row, head, dimension] with `gate_stride` between rows. Their sigmoid multiplies the output
  const u32* mask;   // [row, word] with `mask_stride` between rows: a bit for each position that the row may see
  u16* out;
  Four<float>* partial_sums;
  int* arrivals;
  u64 lane_bytes;  // Laneformer's lanes each have their own cache, and their own `rows` of the queries
  int lanes;
  int rows;
  int chunk_count;
  int gate_stride;
  int mask_stride;
  int window;
  int partial_units;  // how many units `partial_sums` has room for
  float scale;        // with log2(e)
};

template <AttentionSpec S>
struct Attention {
  using Team = Roles<S.consumers, S.producer_registers>;

  static constexpr int QUERIES = 64 * S.consumers;
  // A block of a page is [key or value][head_dim / 8][position][8], or in FP8 has 16 in the place of 8.
  static constexpr int BLOCKS = S.keys / BLOCK_TOKENS;
  static constexpr int PART_BYTES = BLOCK_TOKENS * S.head_dim * 2;
  static constexpr int STORED_BYTES = S.fp8 ? PART_BYTES / 2 : PART_BYTES;
  static constexpr int MATRIX_BYTES = 8 * 8 * 2;
  static constexpr int PANELS = ceil_div(S.head_dim, PANEL_COLUMNS);
  static constexpr int PANEL_BYTES = QUERIES * PANEL_ROW_BYTES;

  using Tiles = QueryTiles<S.kv_heads, S.group, QUERIES, S.keys>;
  using Unit = typename Tiles::Unit;
  using Softmax = OnlineSoftmax<S.keys, S.head_dim>;

  struct Shared {
    u8 queries[PANELS][PANEL_BYTES];
    u8 keys[S.stages][BLOCKS][PART_BYTES];    // [position / 8][head_dim / 8][position % 8][8]
    u8 values[S.stages][BLOCKS][PART_BYTES];  // as in the page
    Staging staging[Team::CONSUMER_WARPS];
    Tiles tiles;
    RingBarriers<1> query_barriers;
    RingBarriers<S.stages> key_barriers;
    RingBarriers<S.stages> value_barriers;
  };
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  static_assert(!(S.fp8 && BFLOAT16));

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
    shared().tiles.prepare(arguments);
    Team::run([&](u32 warp) { produce(warp); }, [&](u32 warp) { consume(warp); });
  }

  static DEVICE u64 offset_of(const Unit& unit, u32 query, u32 row_stride = S.kv_heads * S.group * S.head_dim) {
    return u64(unit.row_of(query)) * row_stride + unit.head_of(query) * S.head_dim;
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
    shared().tiles.for_each_unit(arguments, [&](const Unit& unit) {
      // Keys run one tile ahead of values, as the consumers use them.
      u32 blocks[WARP_BLOCKS];
      find_blocks(blocks, unit, unit.first_key, warp);
      copy_tile<false>(keys, blocks, unit, unit.first_key, warp);
      copy_queries(queries, unit);
      if (S.fp8) widen_tile<false, 0>(keys, warp);
      ROLLED for (int key = unit.first_key; key < unit.end_key; key += S.keys) {
        u32 next[WARP_BLOCKS];
        find_blocks(next, unit, key + S.keys, warp);
        if (key + S.keys < unit.end_key) copy_tile<false>(keys, next, unit, key + S.keys, warp);
        copy_tile<true>(values, blocks, unit, key, warp);
        if (S.fp8 && key + S.keys < unit.end_key) widen_tile<false, 1>(keys, warp);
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
  static constexpr int TURN_BYTES = LANES * 16;
  static constexpr int TURNS = STORED_BYTES / TURN_BYTES;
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
        copy_vec(own + offset_in_tile<VALUES>(i, turn), source + lane * 16 + turn * TURN_BYTES, seen);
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
                    {widen_fp8(low, 0), widen_fp8(low, 1), widen_fp8(high, 0), widen_fp8(high, 1)});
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
    shared().tiles.for_each_unit(arguments, [&](const Unit& unit) {
      Softmax softmax;
      float scores[S.keys / 2];
      u32 weights[S.keys / 4];
      float fades[2];
      const float scale = arguments.scale * scale_of(arguments.key_scales, unit);
      const int positions[2] = {unit.position_of(warp * 16 + lane_index() / 4),
                                unit.position_of(warp * 16 + lane_index() / 4 + 8)};
      // Every query of the warp sees all of a tile that starts between these.
      const int first_whole = from_first_lane(unit.position_of(warp * 16 + 15) + 1 - arguments.window);
      const int last_whole = from_first_lane(unit.position_of(warp * 16) + 1 - S.keys);
      u32 allowed[2][S.keys / 32];
      const auto load_mask = [&](int key) {
        UNROLLED for (int row = 0; row < 2 && S.masked; ++row) {
          const u32 first =
              (unit.chunk.first_row - unit.chunk.start + positions[row]) * arguments.mask_stride + key / 32;
          UNROLLED for (int word = 0; word < S.keys / 32; ++word) allowed[row][word] = arguments.mask[first + word];
        }
      };
      const auto weigh = [&](int key) {
        pin(scores);
        done_with(keys);
        if (S.masked) Softmax::mask(scores, allowed);
        if (key < first_whole || key > last_whole) Softmax::mask(scores, positions, key, arguments.window);
        softmax.exponentiate(scores, scale, fades);
      };

      load_mask(unit.first_key);
      queries.wait_until_full();
      keys.wait_until_full();
      start_scores(scores, keys, warpgroup);
      wait_for_products<0>();
      weigh(unit.first_key);
      Softmax::round_weights(weights, scores);
      if (unit.first_key + S.keys < unit.end_key) keys.wait_until_full();
      ROLLED for (int key = unit.first_key + S.keys; key < unit.end_key; key += S.keys) {
        load_mask(key);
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
        Softmax::round_weights(weights, scores);
        softmax.fade(fades);
      }
      done_with(queries);
      values.wait_until_full();
      start_sums(softmax.sums, weights, values);
      wait_for_products<0>();
      pin(softmax.sums);
      done_with(values);

      if (from_first_lane(!unit.has(warp * 16))) return;
      if (softmax.template join_splits<Team::CONSUMER_WARPS>(arguments, unit, warp)) store(softmax, unit, warp);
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

  DEVICE void store(const Softmax& softmax, const Unit& unit, u32 warp) const {
    const u32 lane = lane_index();
    UNROLLED for (int row = 0; row < 2; ++row) {
      const u32 query = warp * 16 + row * 8 + lane / 4;
      float total = softmax.total_of(row);
      if (arguments.sinks)
        total += fast_exp2(model_value(arguments.sinks[unit.head_of(query)]) * LOG2_E - softmax.peaks[row]);
      const float share = fast_reciprocal(total) * scale_of(arguments.value_scales, unit);
      const bool exists = unit.has(query);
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
