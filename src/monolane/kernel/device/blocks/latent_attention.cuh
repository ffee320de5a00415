// Multi-head latent attention. The cache has one entry for each position, from which every head's key and value follow
// by a product. Those products are moved to the other side: a head's query is taken into the latent space, attends to
// the entries as they are, and its result is taken back.
#pragma once

#include "grouped_product.cuh"
#include "latent_entries.cuh"

namespace monolane {

template <LatentAttentionSpec S>
class LatentAttention {
 protected:
  static constexpr LatentShape L = S.shape;
  using Range = LatentRange<L>;
  using Entries = LatentEntries<S>;
  static constexpr int KEY_DIM = Range::KEY_DIM;
  static constexpr int PLAIN_DIM = S.keys.columns;
  static constexpr bool COMPRESSES_QUERIES = S.queries.rows > 0;
  static constexpr int FIRST_ENTRY_ROW = S.down.rows - KEY_DIM;

 public:
  static constexpr long long BYTES = S.block.bytes;

  struct Scratch {
    LatentScratch softmax;
    typename Entries::Fresh fresh;
    u32 attended[L.rank / 2];  // in a narrow pass, the result of the head whose values this SM makes
  };

  struct Mail : CommonMail {
    VectorBox<COMPRESSES_QUERIES ? FIRST_ENTRY_ROW : 4> compressed;
    typename Entries::Box entries;
    GroupedBox<L.heads, PLAIN_DIM> plain_queries;
    LatentQueries<L.heads, KEY_DIM> queries;
    GroupedBox<L.heads, L.rank> attended;
    VectorBox<S.out.columns> values;
    LatentPartials<L.heads, L.rank, Range::SPLITS> partials;
  };

  template <class Reader>
  static DEVICE bool stream(Reader& reader, const u8* weights) {
    Tiling<S.down>::stream(reader, weights);
    if constexpr (COMPRESSES_QUERIES) Tiling<S.queries>::stream(reader, weights);
    Keys::stream(reader, weights);
    if (!reader.await_pass()) return false;
    if constexpr (Reader::COPIES) stream_entries(reader);
    Values::stream(reader, weights);
    Tiling<S.out>::stream(reader, weights);
    return true;
  }

  template <int WIDTH>
  static DEVICE void run(Consumer& self, const u8* weights) {
    ++self.round;
    Entries::template prefetch<WIDTH>(self, weights);
    make_queries<WIDTH>(self, weights);
    Range::template for_each_tile<WIDTH>(
        self.launch, [&](Range range, LatentTile tile) { attend<WIDTH>(self, weights, range, tile); });
    self.memory.next_layer<S.block.memory>();
    self.forget_addresses();
    make_values<WIDTH>(self, weights);
    self.forget_addresses();
    Matvec<S.out, WIDTH>::run(self, Phase::OUT, weights, self.mail<Mail>().values, self.round, [&](Output output) {
      add_to_residual<WIDTH, S.block.shard_sum>(self, Phase::OUT, output);
    });
  }

 protected:
  // Takes a row of the first projection.
  static DEVICE void send_entry(const Consumer& self, Output output) {
    const u32 pair = output.pair();
    if (output.sends() && output.row >= FIRST_ENTRY_ROW)
      send(&self.mail<Mail>().entries.words[output.column][u32(output.row - FIRST_ENTRY_ROW) / 2], pair, self.round);
  }

 private:
  using Keys = GroupedProduct<S.keys, L.heads>;
  using Values = GroupedProduct<S.values, L.heads>;
  using LeadMerge = LatentMerge<L.heads, L.rank, Range::LEAD_SPLITS>;
  using FullMerge = LatentMerge<L.heads, L.rank, Range::SPLITS>;

  // The pace holds the whole GPU to the memory's bandwidth, so it counts only one reader of each split.
  template <class Reader>
  static DEVICE void stream_entries(Reader& producer) {
    constexpr u32 BLOCK_BYTES = Range::BLOCK_BYTES;
    Reader::template require_room<BLOCK_BYTES>();
    Range::template for_each_tile<COLUMNS>(producer.launch, [&](Range range, LatentTile tile) {
      const u32 unpaced_bytes = BLOCK_BYTES / SMS * (SMS - min(range.splits() * producer.launch.job_count, u32(SMS)));
      u32 block = Range::block_of(tile.split, 0);
      u32 page = range.template page_of<S.block.memory>(producer, block);
      ROLLED for (u32 ordinal = 1; block < range.blocks(); ++ordinal) {
        const u8* from = Range::template address<S.block.memory>(producer, page, block);
        block = Range::block_of(tile.split, ordinal);
        page = range.template page_of<S.block.memory>(producer, min(block, range.blocks() - 1));  // a copy ahead
        producer.chunk_in_parts(BLOCK_BYTES, [&](auto copy) { copy(0, from, BLOCK_BYTES); }, unpaced_bytes);
      }
    });
    producer.memory.template next_layer<S.block.memory>();
  }

  template <int WIDTH>
  static DEVICE void make_queries(Consumer& self, const u8* weights) {
    read_residual<S.down, WIDTH, S.block.shard_sum>(self, Phase::QKV, weights, [&](Output output) {
      send_entry(self, output);
      output.exists &= output.row < FIRST_ENTRY_ROW;
      if constexpr (COMPRESSES_QUERIES) {
        const u32 pair = output.pair();
        if (output.sends()) send<WIDTH>(self.mail<Mail>().compressed, output.column, output.row, pair, self.round);
      } else {
        send_query<WIDTH>(self, output);
      }
    });
    self.forget_addresses();
    if constexpr (COMPRESSES_QUERIES) {
      Matvec<S.queries, WIDTH>::run(self, Phase::QUERIES, weights, self.mail<Mail>().compressed, self.round,
                                    [&](Output output) { send_query<WIDTH>(self, output); });
      self.forget_addresses();
    }
    const auto input_of = [&](u32 head) { return self.mail<Mail>().plain_queries.template input_of<WIDTH>(head); };
    Keys::template run<WIDTH>(self, Phase::ABSORB, weights, input_of, [&](Output output) {
      const u32 pair = output.pair();
      const u32 row = output.row;
      if (output.sends()) self.mail<Mail>().queries.send(output.column, row / L.rank, row % L.rank, pair, self.round);
    });
  }

  // A query's plain dimensions have yet to go through `keys`. Once rotated, the others are ready.
  template <int WIDTH>
  static DEVICE void send_query(const Consumer& self, Output output) {
    const float odd = shuffle_xor(output.value, 1);
    if (!output.sends()) return;
    const u32 head = u32(output.row) / (PLAIN_DIM + L.rope_dim);
    const u32 dimension = u32(output.row) % (PLAIN_DIM + L.rope_dim);
    Mail& mail = self.mail<Mail>();
    if (dimension < PLAIN_DIM) {
      mail.plain_queries.template send<WIDTH>(output.column, head, dimension, Half::pack(output.value, odd),
                                              self.round);
    } else {
      const float* turns = Entries::turns_at(self, column_at<WIDTH>(self.launch, output.column).position);
      const u32 pair = Turn<L.rope_dim>::at(turns + (dimension - PLAIN_DIM) / 2).of(output.value, odd);
      mail.queries.send(output.column, head, dimension - PLAIN_DIM + L.rank, pair, self.round);
    }
  }

  template <int WIDTH>
  static DEVICE void attend(Consumer& self, const u8* weights, Range range, LatentTile tile) {
    const Span span = range.span;
    auto& fresh = scratch<Scratch>().fresh;
    self.forget_addresses();
    if (range.has_fresh(tile.split)) {
      const auto stores = [&](u32 position) { return tile.first == 0 && Range::split_of(position) == tile.split; };
      Entries::template receive_span<WIDTH>(self, weights, self.mail<Mail>().entries, range, fresh, stores);
    }
    sync_consumers();

    constexpr int MOST_QUERIES = smaller(WIDTH, S.longest_span) * L.heads;
    LatentSoftmax<KEY_DIM, L.rank, smaller(ceil_div(MOST_QUERIES, 8), LATENT_EIGHTS)> softmax;
    const u32 first_column = WIDTH == 1 ? 0 : range.job << self.launch.column_bits;
    softmax.template start<WIDTH>(self, self.mail<Mail>().queries, first_column * L.heads + tile.first, tile.count);
    self.mark_wait(Phase::ATTENTION);
    ROLLED for (u32 ordinal = 0; Range::block_of(tile.split, ordinal) < range.blocks(); ++ordinal) {
      self.spare_registers();
      const u32 start = Range::block_of(tile.split, ordinal) * BLOCK_TOKENS;
      const u8* block = take_chunk(self, Range::BLOCK_BYTES);
      const auto vecs = [&](int row, int vec) { return Entries::find_vec(block, fresh, span, start + row, vec); };
      const auto sees = [&](u32 query, u32 row) {
        return start + row <= span.position + (WIDTH == 1 ? 0 : (tile.first + query) / L.heads);
      };
      softmax.add(self, S.scale, vecs, [&] { release_chunk(self); }, sees);
    }
    self.forget_addresses();
    softmax.send(self, self.mail<Mail>().partials, tile.split);
    self.mark_work(Phase::ATTENTION);
  }

  template <int WIDTH>
  static DEVICE void make_values(Consumer& self, const u8* weights) {
    u32 splits = 0;  // the most of any job
    ROLLED for (int job = 0; job < (WIDTH == 1 ? 1 : self.launch.job_count); ++job) {
      splits = max(splits, Range::template of<WIDTH>(job).splits());
    }
    if (Range::SPLITS > Range::LEAD_SPLITS && splits > Range::LEAD_SPLITS) {
      merge_on_all_sms<FullMerge, WIDTH>(self);
    } else if constexpr (WIDTH > 1) {
      merge_on_all_sms<LeadMerge, WIDTH>(self);
    }
    const auto input_of = [&](u32 head) {
      if constexpr (WIDTH == 1) {
        return attended_here(self, head, splits);
      } else {
        return self.mail<Mail>().attended.template input_of<WIDTH>(head);
      }
    };
    self.forget_addresses();
    Values::template run<WIDTH>(self, Phase::VALUES, weights, input_of, [&](Output output) {
      const u32 pair = output.pair();
      if (output.sends()) send<WIDTH>(self.mail<Mail>().values, output.column, output.row, pair, self.round);
    });
  }

  template <class Merge, int WIDTH>
  static DEVICE void merge_on_all_sms(Consumer& self) {
    const auto splits_of = [&](int column) {
      return Range::template of<WIDTH>(column_at<WIDTH>(self.launch, column).job).splits();
    };
    const auto finish = [&](int column, u32 head, u32 dimension, Partial sums) {
      self.mail<Mail>().attended.template send<WIDTH>(column, head, dimension, sums.normalised(-INFINITE), self.round);
    };
    Merge::template on_all_sms<WIDTH>(self, self.mail<Mail>().partials, splits_of, finish);
  }

  // In a narrow pass with few splits, each SM that needs a head's result merges it for itself, which saves an exchange.
  static DEVICE LocalInput attended_here(Consumer& self, u32 head, u32 splits) {
    u32* pairs = scratch<Scratch>().attended;
    if (splits <= Range::LEAD_SPLITS) {
      LeadMerge::on_this_sm(self, self.mail<Mail>().partials, head, splits,
                            [&](u32 dimension, Partial sums) { pairs[dimension / 2] = sums.normalised(-INFINITE); });
    } else {
      const u64* words = self.mail<Mail>().attended.template input_of<1>(head).words;
      ROLLED for (u32 first = 2 * LANES * self.warp; first < L.rank / 2; first += 2 * CONSUMERS) {
        const u32 word = first + 2 * self.lane;
        Pack<u32, 2> two[1];
        receive(Wait::VECTOR, self.round, two, [&](int) { return Poll{word < L.rank / 2, words + word}; });
        UNROLL for (int i = 0; i < 2 && word < L.rank / 2; ++i) pairs[word / 8 * 8 + word % 8 / 2 + 4 * i] =
            two[0].at[i];
      }
    }
    sync_consumers();
    return {pairs};
  }
};

}  // namespace monolane
