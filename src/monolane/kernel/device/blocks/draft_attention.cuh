// A drafter's attention. In a draft it is the model's. To remember, it makes only keys and values, and stores them.
#pragma once

#include "blocks/attention.cuh"

namespace monolane {

using DraftAttentionSpec = AttentionSpec;

template <DraftAttentionSpec S>
class DraftAttention : public Attention<S> {
  using Range = KvRange<S.shape>;
  static constexpr Projection CONTEXT = with_norm(S.qkv, S.context_norm);

 public:
  template <class Reader>
  static DEVICE void stream_remembered(Reader& reader, const u8* weights) {
    Tiling<CONTEXT>::stream(reader, weights, deal_keys_and_values());
  }

  static DEVICE void remember(Consumer& self, const u8* weights) {
    ++self.round;
    const auto finish = [&](Output output) { Heads<S>::send_row(self, output); };
    const auto bias = [&](u32 row) { return load_value<S.qkv.bias>(weights, row); };
    Matvec<CONTEXT, COLUMNS>::run(self, Phase::DRAFTER, weights, self.mail<CommonMail>().residual, self.context_round,
                                  finish, bias, deal_keys_and_values());
    ROLLED for (int job = 0; job < self.launch.job_count; ++job) {
      const Range range = Range::template of<COLUMNS>(job, self.memory.window<S.block.memory>());
      range.for_each_split([&](int head, int split) {
        if (!range.has_fresh(split)) return;
        const QueryTile<S.shape> no_queries{range, head, split, 0, 0, job << self.launch.column_bits};
        Heads<S>::template receive_all<COLUMNS>(self, weights, no_queries);
        sync_consumers();
        Heads<S>::store_fresh(self, no_queries);
        sync_consumers();
      });
    }
    self.memory.next_layer<S.block.memory>();
    sync_all(self);  // no output shows when the heads have been read
  }

 private:
  static DEVICE Deal deal_keys_and_values() {
    return Tiling<CONTEXT>::deal_rows(S.shape.heads * S.shape.head_dim, Heads<S>::FIRST_GATE * S.shape.head_dim);
  }
};

}  // namespace monolane
