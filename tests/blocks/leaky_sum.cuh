// The kernel's side of the block in test_new_kind.py. The SM that computes a row of the input also keeps its sum.
#include "residual.cuh"

namespace monolane {

struct LeakySumSpec {
  BlockSpec block;
  Projection in;
  Projection out;
  float decay;
};

template <LeakySumSpec S>
struct LeakySum {
  static constexpr long long BYTES = S.block.bytes;
  using Scratch = Products;

  struct Mail : CommonMail {
    VectorBox<S.in.rows> sums;
  };

  template <class Reader>
  static DEVICE bool stream(Reader& reader, const u8* weights) {
    Tiling<S.in>::stream(reader, weights);
    Tiling<S.out>::stream(reader, weights);
    return true;
  }

  template <int WIDTH>
  static DEVICE void run(Consumer& self, const u8* weights) {
    Mail& mail = self.mail<Mail>();
    ++self.round;
    read_residual<S.in, WIDTH, S.block.shard_sum>(self, Phase::QKV, weights, [&](Output output) {
      const Column column = column_at<WIDTH>(self.launch, output.column);
      const auto sum_after = [&](u32 tokens) -> float& {
        const int slot = self.launch.jobs[column.job].slots[tokens % 2];
        u8* state = self.memory.address<S.block.memory>(self.launch, slot, sizeof(float) * S.in.rows);
        return reinterpret_cast<float*>(state)[output.row];
      };
      if (output.exists && column.position > 0) output.value += S.decay * sum_after(column.position);
      if (output.exists) sum_after(column.position + 1) = output.value;
      const u32 pair = output.pair();
      if (output.sends()) send<WIDTH>(mail.sums, output.column, output.row, pair, self.round);
    });
    self.memory.next_layer<S.block.memory>();
    Matvec<S.out, WIDTH>::run(self, Phase::OUT, weights, mail.sums, self.round, [&](Output output) {
      add_to_residual<WIDTH, S.block.shard_sum>(self, Phase::OUT, output);
    });
  }
};

}  // namespace monolane
