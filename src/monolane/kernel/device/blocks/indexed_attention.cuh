// Gated attention in which an indexer chooses some groups of positions. A query sees those, and its unfinished group.
#pragma once

#include "chosen_keys.cuh"
#include "indexer.cuh"

namespace monolane {

struct IndexedAttentionSpec {
  BlockSpec block;
  AttentionShape shape;  // this and the next six are as in `AttentionSpec`
  Projection qkv;
  Projection out;
  long long q_norm;
  long long k_norm;
  int rope;
  float scale;
  Projection index;  // the indexer's queries, and then the input of its keys
  IndexerSpec indexer;
};

template <IndexedAttentionSpec S>
class IndexedAttention {
 protected:
  static constexpr u32 STRIDE = S.indexer.keys.stride;
  static constexpr u32 BUDGET = S.indexer.chosen * STRIDE;
  static constexpr int INDEX_QUERIES = S.indexer.heads * S.indexer.keys.entries.dim;
  using Index = Indexer<S.indexer>;
  using Keys = ChosenKeys<S, BUDGET + STRIDE - 1>;

 public:
  static constexpr long long BYTES = S.block.bytes;

  union Scratch {
    Products products;
    typename Index::Scratch indexer;
    typename Keys::Scratch attention;
  };

  struct Mail : CommonMail {
    alignas(128) u64 index[COLUMNS][S.index.rows / 2];
    typename Keys::Mail attention;
    typename Index::Mail indexer;
  };

  template <class Reader>
  static DEVICE bool stream(Reader& reader, const u8* weights) {
    Tiling<S.index>::stream(reader, weights);
    Tiling<S.qkv>::stream(reader, weights);
    if (!reader.await_pass()) return false;
    if constexpr (Reader::COPIES) {
      Index::stream(reader);
      Index::Keys::next_layer(reader.memory);
    }
    Tiling<S.out>::stream(reader, weights);
    return true;
  }

  template <int WIDTH>
  static DEVICE void run(Consumer& self, const u8* weights) {
    Mail& mail = self.mail<Mail>();
    Scratch& room = scratch<Scratch>();
    ++self.round;
    project<S.index, WIDTH>(self, weights, mail.index);
    project<S.qkv, WIDTH>(self, weights, mail.attention.qkv);

    self.forget_addresses();
    const auto from = [&](int row) { return [&mail, row](int column) { return mail.index[column] + row / 2; }; };
    Index::Keys::template run<WIDTH>(self, weights, 0, from(INDEX_QUERIES), mail.indexer.fresh,
                                     room.indexer.compressing);
    Index::template choose<WIDTH>(self, weights, from(0), from(0), mail.indexer, room.indexer);
    Index::Keys::next_layer(self.memory);

    const auto keys_at = [](u32 position) { return min(position + 1, BUDGET + (position + 1) % STRIDE); };
    Keys::template for_each_split<WIDTH>(self, keys_at, [&](const KeySplit& split) {
      self.forget_addresses();
      Keys::attend(self, weights, split, mail.attention, room.attention,
                   [&](u32 key) { return position_of(self, split, key); });
    });
    self.memory.next_layer<S.block.memory>();
    self.forget_addresses();
    Keys::template merge<WIDTH>(self, mail.attention, keys_at);

    sync_consumers();  // the product needs the scratch
    Matvec<S.out, WIDTH>::run(self, Phase::OUT, weights, mail.attention.attended, self.round, [&](Output output) {
      add_to_residual<WIDTH, S.block.shard_sum>(self, Phase::OUT, output);
    });
  }

 private:
  template <Projection P, int WIDTH>
  static DEVICE void project(Consumer& self, const u8* weights, auto& columns) {
    read_residual<P, WIDTH, S.block.shard_sum>(self, Phase::QKV, weights, [&](Output output) {
      const u32 pair = output.pair();
      if (output.sends()) send(&columns[output.column][output.row / 2], pair, self.round);
    });
  }

  // The chosen groups' positions, and then those after the last whole group. Within the budget, all groups count.
  static DEVICE u32 position_of(const Consumer& self, const KeySplit& split, u32 key) {
    const u32 own = split.owner.position;
    const u64* chosen = Index::chosen(self.mail<Mail>().indexer, split.column);
    Pack<u32, 2> two[1];
    receive(Wait::CANDIDATES, self.round, two,
            [&](int) { return Poll{Index::chooses(own) && key < BUDGET, chosen + key / STRIDE / 2 * 2}; });
    if (!Index::chooses(own)) return key;
    const u32 group = key / STRIDE % 2 == 0 ? two[0].at[0] : two[0].at[1];
    return key < BUDGET ? group * STRIDE + key % STRIDE : Index::Keys::entries_at(own) * STRIDE + key - BUDGET;
  }
};

}  // namespace monolane
