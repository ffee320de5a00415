// DeepSeek-V4's attention. One entry for each position is key and value to all heads. A query sees a window of those,
// and compressed entries that each stand for a few earlier positions.
//
// The indexer works before the product that makes the queries, which is the block's longest. So that product's weights
// stream while a few SMs select, and the choices are there when it ends.
#pragma once

#include "entry_list.cuh"
#include "grouped_product.cuh"
#include "latent_softmax.cuh"

namespace monolane {

// What a block without an indexer has in place of one's types.
template <CompressedAttentionSpec S, bool = (S.indexer.heads > 0)>
struct IndexerOf {
  using Scratch = u32;
  using Mail = u64;
};

template <CompressedAttentionSpec S>
struct IndexerOf<S, true> : Indexer<S.indexer> {};

template <CompressedAttentionSpec S>
class CompressedAttention {
 protected:
  static constexpr int DIM = S.window.dim;
  static constexpr int QUERY_RANK = S.down.rows - DIM;
  static constexpr bool COMPRESSED = S.compressor.stride > 0;
  static constexpr bool INDEXED = S.indexer.heads > 0;
  static constexpr int EIGHTS = ceil_div(S.heads, 8);
  static constexpr int GROUP_HEADS = S.heads / S.groups;
  static constexpr int MOST_SPLITS = 32;  // each costs a partial result for every head
  static constexpr int SPLITS = larger(1, smaller(SMS / EIGHTS, MOST_SPLITS));
  using List = EntryList<S, SPLITS>;
  using Index = IndexerOf<S>;
  using Groups = GroupedProduct<S.grouped, S.groups>;

 public:
  static constexpr long long BYTES = S.block.bytes;

  struct Scratch {
    union {
      LatentScratch softmax;
      typename Index::Scratch indexer;
    };
    typename List::Block entries;
    alignas(16) float squares[8 * LATENT_EIGHTS][WARPS];  // each warp's part of a query's
    CompressorScratch compressing;
  };

  struct Mail : CommonMail {
    VectorBox<QUERY_RANK> compressed_query;
    typename List::Mail fresh;
    alignas(128) u64 inputs[COLUMNS][larger(S.compress.rows / 2, 2)];
    alignas(128) u64 index_queries[COLUMNS][larger(S.index_queries.rows / 2, 2)];
    typename Index::Mail indexer;
    LatentQueries<S.heads, DIM> queries;
    LatentPartials<S.heads, DIM, SPLITS> partials;
    GroupedBox<S.groups, GROUP_HEADS * DIM> attended;
    VectorBox<S.out.columns> grouped;
  };

  template <class Reader>
  static DEVICE bool stream(Reader& reader, const u8* weights) {
    Tiling<S.down>::stream(reader, weights);
    if constexpr (COMPRESSED) Tiling<S.compress>::stream(reader, weights);
    if constexpr (INDEXED) {
      if (!reader.await_pass()) return false;
      if constexpr (Reader::COPIES) {
        if (any_chooses<COLUMNS>(reader.launch)) {
          Tiling<S.index_queries>::stream(reader, weights);
          Index::stream(reader);
        }
        Index::Keys::next_layer(reader.memory);
      }
    }
    Tiling<S.queries>::stream(reader, weights);
    Groups::stream(reader, weights);
    Tiling<S.out>::stream(reader, weights);
    return true;
  }

  template <int WIDTH>
  static DEVICE void run(Consumer& self, const u8* weights) {
    ++self.round;
    List::template prefetch<WIDTH>(self, weights);
    project<WIDTH>(self, weights);
    const bool chooses = INDEXED && uniform(any_chooses<WIDTH>(self.launch));
    if (chooses) choose<WIDTH>(self, weights);
    make_queries<WIDTH>(self, weights);
    compress<WIDTH>(self, weights, !chooses);
    for_each_tile<WIDTH>(
        self, [&](List list, u32 split, u32 first_head) { attend<WIDTH>(self, weights, list, split, first_head); });
    next_layer(self.memory);
    merge<WIDTH>(self, weights);
    self.forget_addresses();
    const auto input_of = [&](u32 group) { return self.mail<Mail>().attended.template input_of<WIDTH>(group); };
    Groups::template run<WIDTH>(self, Phase::VALUES, weights, input_of, [&](Output output) {
      const u32 pair = output.pair();
      if (output.sends()) send<WIDTH>(self.mail<Mail>().grouped, output.column, output.row, pair, self.round);
    });
    self.forget_addresses();
    Matvec<S.out, WIDTH>::run(self, Phase::OUT, weights, self.mail<Mail>().grouped, self.round, [&](Output output) {
      add_to_residual<WIDTH, S.block.shard_sum>(self, Phase::OUT, output);
    });
  }

 private:
  // While the indexer has nothing to choose, no SM waits for its heads' weights, so they could be written late, over
  // the next block's mail. They are therefore the first rows of `compress`. The SMs that make those also hold rows of
  // the residual, and the next block waits for these.
  static constexpr int KEY_INPUTS_ROW = S.indexer.heads;
  static constexpr int INPUTS_ROW = KEY_INPUTS_ROW + S.indexer.keys.inputs.dim;
  static_assert(RESIDUAL_SMS == SMS || S.indexer.heads <= RESIDUAL_SMS * S.compress.tile_rows);

  // A split's heads are cut into tiles, each for one SM. In a narrow pass they are as small as there are SMs for.
  template <int WIDTH>
  static constexpr int TILE_EIGHTS = smaller(WIDTH == 1 ? ceil_div(EIGHTS, SMS / SPLITS) : EIGHTS, LATENT_EIGHTS);

  template <int WIDTH>
  static DEVICE bool any_chooses(const Launch& launch) {
    u32 end = 0;
    ROLLED for (int job = 0; job < (WIDTH == 1 ? 1 : launch.job_count); ++job) {
      const Span span = shared().pass.spans[job];
      if (span.count > 0) end = max(end, span.position + span.count);
    }
    return end >= (S.indexer.chosen + 1) * S.indexer.keys.stride;
  }

  static DEVICE auto inputs_from(const Consumer& self, int row) {
    return [&self, row](int column) { return self.mail<Mail>().inputs[column] + row / 2; };
  }

  static DEVICE void next_layer(MemoryCursor& memory) {
    memory.next_layer<S.window.memory>();
    if constexpr (COMPRESSED) Compressor<S.compressor>::next_layer(memory);
    if constexpr (INDEXED) Index::Keys::next_layer(memory);
  }

  // The two products of the block's input. The second runs while the first one's results travel.
  template <int WIDTH>
  static DEVICE void project(Consumer& self, const u8* weights) {
    read_residual<S.down, WIDTH, S.block.shard_sum>(self, Phase::QKV, weights, [&](Output output) {
      Mail& mail = self.mail<Mail>();
      const u32 pair = output.pair();
      if (!output.sends()) return;
      if (output.row < QUERY_RANK)
        return send<WIDTH>(mail.compressed_query, output.column, output.row, pair, self.round);
      send(&mail.fresh.window[output.column][u32(output.row - QUERY_RANK) / 2], pair, self.round);
    });
    self.forget_addresses();
    if constexpr (COMPRESSED) {
      const auto finish = [&](Output output) {
        const u32 pair = output.pair();
        if (output.sends()) send(&self.mail<Mail>().inputs[output.column][u32(output.row) / 2], pair, self.round);
      };
      Matvec<S.compress, WIDTH>::run(self, Phase::COMPRESSOR, weights, self.mail<Mail>().residual, self.round - 1,
                                     finish);
      self.forget_addresses();
    }
  }

  template <int WIDTH>
  static DEVICE void choose(Consumer& self, const u8* weights) {
    if constexpr (INDEXED) {
      const auto queries_of = [&](int column) { return self.mail<Mail>().index_queries[column]; };
      const auto finish = [&](Output output) {
        const u32 pair = output.pair();
        if (output.sends()) send(queries_of(output.column) + u32(output.row) / 2, pair, self.round);
      };
      Matvec<S.index_queries, WIDTH>::run(self, Phase::INDEXER, weights, self.mail<Mail>().compressed_query, self.round,
                                          finish);
      make_keys<WIDTH>(self, weights);
      self.forget_addresses();
      Index::template choose<WIDTH>(self, weights, queries_of, inputs_from(self, 0), self.mail<Mail>().indexer,
                                    scratch<Scratch>().indexer);
      self.forget_addresses();
    }
  }

  template <int WIDTH>
  static DEVICE void make_keys(Consumer& self, const u8* weights) {
    self.forget_addresses();
    Index::Keys::template run<WIDTH>(self, weights, 1, inputs_from(self, KEY_INPUTS_ROW),
                                     self.mail<Mail>().indexer.fresh, scratch<Scratch>().compressing);
  }

  // The block's own compressor runs while the queries travel. So does the indexer's, unless `choose` has run it.
  template <int WIDTH>
  static DEVICE void compress(Consumer& self, const u8* weights, bool keys_too) {
    if constexpr (COMPRESSED) {
      self.forget_addresses();
      Compressor<S.compressor>::template run<WIDTH>(self, weights, 0, inputs_from(self, INPUTS_ROW),
                                                    self.mail<Mail>().fresh.compressed, scratch<Scratch>().compressing);
    }
    if constexpr (INDEXED) {
      if (keys_too) make_keys<WIDTH>(self, weights);
    }
  }

  // They are rotated here, and normalised by those who receive them whole.
  template <int WIDTH>
  static DEVICE void make_queries(Consumer& self, const u8* weights) {
    const auto finish = [&](Output output) {
      constexpr TailRope ROPE = S.rope;
      const float odd = shuffle_xor(output.value, 1);
      if (!output.sends()) return;
      const u32 dimension = u32(output.row) % DIM;
      const u32 position = column_at<WIDTH>(self.launch, output.column).position;
      const auto pair = ROPE.turned(self.launch, position, DIM, dimension, {output.value, odd});
      self.mail<Mail>().queries.send(output.column, u32(output.row) / DIM, dimension,
                                     Half::pack(pair.at[0], pair.at[1]), self.round);
    };
    Matvec<S.queries, WIDTH>::run(self, Phase::QUERIES, weights, self.mail<Mail>().compressed_query, self.round,
                                  finish);
  }

  // Calls `visit(list, split, first head)` for this SM's tiles. The deal starts at the last SM, since the compressors
  // run on the first.
  template <int WIDTH, class Visit>
  static DEVICE void for_each_tile(Consumer& self, Visit visit) {
    constexpr u32 TILES = ceil_div(EIGHTS, TILE_EIGHTS<WIDTH>);
    u32 share = SMS - 1 - opaque_uniform(sm_index());  // counted from the column's first
    ROLLED for (int column = 0; column < WIDTH; ++column) {
      if (WIDTH > 1 && !any_lane(self.is_live<WIDTH>(column))) continue;
      const List list = List::template of<WIDTH>(self, column);
      ROLLED for (; share < list.splits() * TILES; share += SMS) {
        visit(list, share / TILES, share % TILES * 8 * TILE_EIGHTS<WIDTH>);
        if (WIDTH == 1 && SPLITS * TILES <= SMS) break;
      }
      share -= list.splits() * TILES;
    }
  }

  // The first block's entries are loaded while the queries travel, and each further one's during the one before.
  template <int WIDTH>
  static DEVICE void attend(Consumer& self, const u8* weights, List list, u32 split, u32 first_head) {
    typename List::Block& entries = scratch<Scratch>().entries;
    // The loop below loads the queries under a condition. Unless they start as zeros, the compiler takes them to be
    // live from the start of the pass, and other blocks lose those registers.
    LatentSoftmax<DIM, DIM, TILE_EIGHTS<WIDTH>> softmax = {};
    self.forget_addresses();
    sync_consumers();  // everyone is done with the scratch
    ROLLED for (u32 block = split; block < list.blocks();) {
      const u64 located = list.locate(self, block, chosen_of(self, list.column));
      auto rows = List::fetch(self, located, 0);
      ROLLED for (u32 ordinal = 0; ordinal < List::LOCATED_BLOCKS && block < list.blocks();
                  ++ordinal, block += SPLITS) {
        self.spare_registers(WIDTH > 1);
        list.place(self, weights, self.mail<Mail>().fresh, located, ordinal, rows, first_head == 0, entries);
        if (block == split) {
          const u32 count = min(S.heads - first_head, 8u * TILE_EIGHTS<WIDTH>);
          softmax.template start<WIDTH>(self, self.mail<Mail>().queries, list.column * S.heads + first_head, count);
          self.mark_wait(Phase::ATTENTION);
          normalise<TILE_EIGHTS<WIDTH>>(self, softmax.queries());
        } else {
          sync_consumers();
        }
        rows = List::fetch(self, located, ordinal + 1);
        const auto vecs = [&](int row, int vec) { return reinterpret_cast<const u8*>(&entries[row][vec]); };
        softmax.add(self, S.scale, vecs, [] {}, [&](u32, u32 row) { return block * TILE_ROWS + row < list.length(); });
      }
    }
    self.forget_addresses();
    softmax.send(self, self.mail<Mail>().partials, split);
    self.mark_work(Phase::ATTENTION);
  }

  static DEVICE const u64* chosen_of(const Consumer& self, int column) {
    if constexpr (INDEXED) return Index::chosen(self.mail<Mail>().indexer, column);
    return nullptr;
  }

  // An RMSNorm without gains, of queries whose dimensions the warps share. It has a barrier.
  template <int COUNT, int N>
  static DEVICE void normalise(const Consumer& self, Operand (&queries)[N]) {
    constexpr int TURNS = N / COUNT;
    auto* squares = scratch<Scratch>().squares + self.operand_lane() / 4;
    UNROLL for (int eight = 0; eight < COUNT; ++eight) {
      float sum = 0;
      UNROLL for (int turn = 0; turn < TURNS; ++turn) sum = add_squares(sum, queries[eight * TURNS + turn]);
      squares[8 * eight][self.warp] = lanes_sum<1, 4>(sum);
    }
    sync_consumers();
    UNROLL for (int eight = 0; eight < COUNT; ++eight) {
      float sum = 0;
      UNROLL for (const float part : squares[8 * eight]) sum += part;
      const float factor = inverse_root(fmaf(sum, 1.0f / DIM, S.eps));
      UNROLL for (int turn = 0; turn < TURNS; ++turn) {
        UNROLL for (u32& pair : queries[eight * TURNS + turn].at) {
          pair = Half::pack(Half::low(pair) * factor, Half::high(pair) * factor);
        }
      }
    }
  }

  // The entries were rotated as keys. As values they are turned back here, by the query's position.
  template <int WIDTH>
  static DEVICE void merge(Consumer& self, const u8* weights) {
    const auto splits_of = [&](int column) { return List::template of<WIDTH>(self, column).splits(); };
    const auto finish = [&](int column, u32 head, u32 dimension, Partial sums) {
      constexpr TailRope ROPE = S.rope;
      const u32 position = column_at<WIDTH>(self.launch, column).position;
      const auto pair = ROPE.turned(self.launch, position, DIM, dimension, {sums.low, sums.high}, -1);
      const float sink = load_constant<float>(weights + S.sinks + 4 * head) * LOG2_E;
      const u32 values = Partial{pair.at[0], pair.at[1], sums.peak, sums.total}.normalised(sink);
      self.mail<Mail>().attended.template send<WIDTH>(column, head / GROUP_HEADS, head % GROUP_HEADS * DIM + dimension,
                                                      values, self.round);
    };
    LatentMerge<S.heads, DIM, SPLITS>::template on_all_sms<WIDTH>(self, self.mail<Mail>().partials, splits_of, finish);
  }
};

}  // namespace monolane
