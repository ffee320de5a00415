// An MTP head's latent attention. In a draft it is the model's. To remember, it makes only the entries, and stores
// them.
#pragma once

#include "blocks/latent_attention.cuh"

namespace monolane {

using DraftLatentAttentionSpec = LatentAttentionSpec;

template <DraftLatentAttentionSpec S>
class DraftLatentAttention : public LatentAttention<S> {
  using Base = LatentAttention<S>;

 public:
  template <class Reader>
  static DEVICE void stream_remembered(Reader& reader, const u8* weights) {
    Tiling<S.down>::stream(reader, weights, deal_entries());
  }

  static DEVICE void remember(Consumer& self, const u8* weights) {
    ++self.round;
    const auto finish = [&](Output output) { Base::send_entry(self, output); };
    const auto no_bias = [](u32) { return 0.0f; };
    Matvec<S.down, COLUMNS>::run(self, Phase::DRAFTER, weights, self.mail<CommonMail>().residual, self.context_round,
                                 finish, no_bias, deal_entries());
    ROLLED for (int job = SMS - 1 - sm_index(); job < self.launch.job_count; job += SMS) {
      Base::Entries::template receive_span<COLUMNS>(self, weights, self.mail<typename Base::Mail>().entries,
                                                    Base::Range::template of<COLUMNS>(job),
                                                    scratch<typename Base::Scratch>().fresh, [](u32) { return true; });
    }
    self.memory.next_layer<S.block.memory>();
    sync_all(self);  // no output shows when the entries have been read
  }

 private:
  static DEVICE Deal deal_entries() { return Tiling<S.down>::deal_rows(Base::FIRST_ENTRY_ROW); }
};

}  // namespace monolane
