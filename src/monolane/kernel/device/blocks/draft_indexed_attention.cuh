// An MTP head's indexed attention. In a draft it is the model's. To remember, it makes only the keys, the values and
// the indexer's keys, and stores them.
#pragma once

#include "blocks/indexed_attention.cuh"

namespace monolane {

using DraftIndexedAttentionSpec = IndexedAttentionSpec;

template <DraftIndexedAttentionSpec S>
class DraftIndexedAttention : public IndexedAttention<S> {
  using Base = IndexedAttention<S>;

 public:
  template <class Reader>
  static DEVICE void stream_remembered(Reader& reader, const u8* weights) {
    Tiling<S.index>::stream(reader, weights, deal_index_keys());
    Tiling<S.qkv>::stream(reader, weights, deal_keys_and_values());
  }

  static DEVICE void remember(Consumer& self, const u8* weights) {
    auto& mail = self.mail<typename Base::Mail>();
    auto& room = scratch<typename Base::Scratch>();
    ++self.round;
    project<S.index>(self, weights, mail.index, deal_index_keys());
    project<S.qkv>(self, weights, mail.attention.qkv, deal_keys_and_values());

    self.forget_addresses();
    const auto inputs_of = [&](int column) { return mail.index[column] + Base::INDEX_QUERIES / 2; };
    Base::Index::Keys::template run<COLUMNS>(self, weights, 0, inputs_of, mail.indexer.fresh, room.indexer.compressing);
    ROLLED for (u32 share = SMS - 1 - sm_index(); share < COLUMNS * S.shape.kv_heads; share += SMS) {
      if (!any_lane(self.is_live<COLUMNS>(share % COLUMNS))) continue;
      Base::Keys::store(self, weights, share % COLUMNS, share / COLUMNS, mail.attention, room.attention);
    }
    Base::Index::Keys::next_layer(self.memory);
    self.memory.next_layer<S.block.memory>();
    sync_all(self);  // no output shows when the heads have been read
  }

 private:
  static DEVICE Deal deal_index_keys() { return Tiling<S.index>::deal_rows(Base::INDEX_QUERIES); }

  static DEVICE Deal deal_keys_and_values() {
    constexpr AttentionShape A = S.shape;
    return Tiling<S.qkv>::deal_rows(A.heads * A.head_dim, (A.heads + 2 * A.kv_heads) * A.head_dim);
  }

  template <Projection P>
  static DEVICE void project(Consumer& self, const u8* weights, auto& columns, Deal deal) {
    const auto finish = [&](Output output) {
      const u32 pair = output.pair();
      if (output.sends()) send(&columns[output.column][output.row / 2], pair, self.round);
    };
    const auto bias = [&](u32 row) { return load_value<P.bias>(weights, row); };
    self.forget_addresses();
    Matvec<P, COLUMNS>::run(self, Phase::DRAFTER, weights, self.mail<CommonMail>().residual, self.context_round, finish,
                            bias, deal);
  }
};

}  // namespace monolane
