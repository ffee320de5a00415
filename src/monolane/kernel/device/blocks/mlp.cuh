// The SiLU-gated MLP.
#pragma once

#include "residual.cuh"

namespace monolane {

struct MlpSpec {
  BlockSpec block;
  Projection gate_up;  // each tile is 8 rows of the gate, then the same 8 of up
  Projection down;
};

// Sends `combine(gate, up)` for each row of a tile's gate. The tile's values start at `first`.
template <int WIDTH, class Box, class Combine>
DEVICE void send_gated(Consumer& self, Box& box, Output output, u32 first, Combine combine) {
  output.value = combine(output.value, shuffle_xor(output.value, 8));
  const u32 pair = output.pair();
  const u32 row = u32(output.row) % TILE_ROWS;
  if (output.sends() && row < 8) send<WIDTH>(box, output.column, first + row, pair, self.round);
}

template <MlpSpec S>
struct Mlp {
  static constexpr long long BYTES = S.block.bytes;
  using Scratch = Products;

  struct Mail : CommonMail {
    VectorBox<S.down.columns> gated;
  };

  template <class Reader>
  static DEVICE bool stream(Reader& reader, const u8* weights) {
    Tiling<S.gate_up>::stream(reader, weights);
    Tiling<S.down>::stream(reader, weights);
    return true;
  }

  template <int WIDTH>
  static DEVICE void run(Consumer& self, const u8* weights) {
    Mail& mail = self.mail<Mail>();
    ++self.round;
    read_residual<S.gate_up, WIDTH, S.block.shard_sum>(self, Phase::GATE_UP, weights, [&](Output output) {
      send_gated<WIDTH>(self, mail.gated, output, u32(output.row) / TILE_ROWS * 8,
                        [](float gate, float up) { return swish(gate) * up; });
    });
    Matvec<S.down, WIDTH>::run(self, Phase::DOWN, weights, mail.gated, self.round, [&](Output output) {
      add_to_residual<WIDTH, S.block.shard_sum>(self, Phase::DOWN, output);
    });
  }
};

}  // namespace monolane
