// Gated DeltaNet: attention replaced by a matrix of state for each value head.
#pragma once

#include "delta_rule.cuh"
#include "deltanet_convolution.cuh"

namespace monolane {

template <DeltaNetSpec S>
class DeltaNet {
  using Rule = DeltaRule<S>;
  union Room {
    Products products;
    typename Rule::Scratch recurrence;
  };
  using Conv = Convolution<S, Room>;
  static constexpr int RATES = DeltaNetMemory<S>::RATES;
  static_assert(S.block.shard_sum.delayed.end == 0);

 public:
  static constexpr long long BYTES = S.block.bytes;
  using Scratch = typename Conv::Scratch;
  using Mail = typename DeltaNetMemory<S>::Mail;

  template <class Reader>
  static DEVICE bool stream(Reader& reader, const u8* weights) {
    Tiling<S.ba>::stream(reader, weights);
    Tiling<S.qkvz>::stream(reader, weights);
    if (!reader.await_pass()) return false;
    if constexpr (Reader::COPIES) {
      Rule::stream(reader);
      reader.memory.template next_layer<S.block.memory>();
    }
    Tiling<S.out>::stream(reader, weights);
    return true;
  }

  template <int WIDTH>
  static DEVICE void run(Consumer& self, const u8* weights) {
    Mail& mail = self.mail<Mail>();
    const u32 before = self.round++;
    Matvec<S.ba, WIDTH>::run(self, Phase::QKV, weights, mail.residual, before, [&](Output output) {
      u64* word = &mail.qkv[output.column][RATES + output.row % S.value_heads * 2 + output.row / S.value_heads];
      if (output.exists) send(word, as_bits(output.value), self.round);
    });

    const int job = column_at<WIDTH>(self.launch, self.warp).job;
    const auto prefetch = [&](u32 row) {
      Conv::template prefetch<WIDTH>(self, weights, job, row);
      return 0.0f;  // as its bias
    };
    const auto finish = [&](Output output) {
      output.value = Conv::template apply<WIDTH>(self, weights, job, output);
      const u32 pair = output.pair();
      if (output.sends()) send(&mail.qkv[output.column][output.row / 2], pair, self.round);
    };
    Matvec<S.qkvz, WIDTH>::run(self, Phase::QKV, weights, mail.residual, before, finish, prefetch);

    Rule::template run<WIDTH>(self, weights);
    self.memory.next_layer<S.block.memory>();

    Matvec<S.out, WIDTH>::run(self, Phase::OUT, weights, mail.recalled, self.round, [&](Output output) {
      add_to_residual<WIDTH, S.block.shard_sum>(self, Phase::OUT, output);
    });
  }

  // On the SMs that computed the drafts. Spans have moved on by now, so the state goes to the slot before the pass.
  static DEVICE void commit(Consumer& self) {
    Rule::commit(self);
    ROLLED for (int job = 0; job < self.launch.job_count; ++job) Conv::commit(self, job);
    self.memory.next_layer<S.block.memory>();
    self.mark_work(Phase::RECURRENCE);
  }
};

}  // namespace monolane
