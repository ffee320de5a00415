// The attention of DeepSeek-V4's draft layers, which has only the window. In a draft it is the model's. To remember, it
// makes only the entries, and stores them.
#pragma once

#include "blocks/compressed_attention.cuh"

namespace monolane {

using DraftCompressedAttentionSpec = CompressedAttentionSpec;

template <DraftCompressedAttentionSpec S>
class DraftCompressedAttention : public CompressedAttention<S> {
  using Base = CompressedAttention<S>;
  static constexpr Projection CONTEXT = with_norm(S.down, S.context_norm);
  static_assert(!Base::COMPRESSED);

 public:
  template <class Reader>
  static DEVICE void stream_remembered(Reader& reader, const u8* weights) {
    Tiling<CONTEXT>::stream(reader, weights, deal_entries());
  }

  static DEVICE void remember(Consumer& self, const u8* weights) {
    auto& mail = self.mail<typename Base::Mail>();
    ++self.round;
    const auto finish = [&](Output output) {
      const u32 pair = output.pair();
      const int dimension = output.row - Base::QUERY_RANK;
      if (output.sends() && dimension >= 0) send(&mail.fresh.window[output.column][dimension / 2], pair, self.round);
    };
    const auto no_bias = [](u32) { return 0.0f; };
    Matvec<CONTEXT, COLUMNS>::run(self, Phase::DRAFTER, weights, mail.residual, self.context_round, finish, no_bias,
                                  deal_entries());
    if (sm_index() == SMS - 1 && any_lane(self.is_live<COLUMNS>(self.warp)))
      Base::List::template of<COLUMNS>(self, self.warp).store(self, weights, mail.fresh);
    self.memory.next_layer<S.window.memory>();
    sync_all(self);  // no output shows when the entries have been read
  }

 private:
  static DEVICE Deal deal_entries() { return Tiling<CONTEXT>::deal_rows(Base::QUERY_RANK); }
};

}  // namespace monolane
