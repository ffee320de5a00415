// The SiLU-gated MLP.
#pragma once

#include "residual.cuh"

namespace monolane {

struct MlpSpec {
  BlockSpec block;
  Projection gate_up;  // each tile is 8 rows of the gate, then the same 8 of up
  Projection down;
};

// SiLU of the gate times the up, unless there is a clamp. `Gate` in fused/products.py is its twin.
struct GateSpec {
  float clamp = 0;
  float slope = 1;
  float offset = 0;
};

template <GateSpec G>
DEVICE float activate(float gate, float up) {
  if (G.clamp == 0) return swish(gate) * up;
  // Written so that a NaN stays one, which fminf and fmaxf would hide.
  const float limited = up > G.clamp ? G.clamp : up < -G.clamp ? -G.clamp : up;
  return swish(gate > G.clamp ? G.clamp : gate, G.slope) * (G.offset == 0 ? limited : limited + G.offset);
}

// Calls `send(index, pair)` with `combine(gate, up)` for each two rows of a tile's gate, counted from the tile's first.
template <class Combine, class Send>
DEVICE void apply_gate(Output output, Combine combine, Send send) {
  output.value = combine(output.value, shuffle_xor(output.value, 8));
  const u32 pair = output.pair();
  const u32 row = u32(output.row) % TILE_ROWS;
  if (output.sends() && row < 8) send(row, pair);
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
      const auto combine = [](float gate, float up) { return activate<GateSpec{}>(gate, up); };
      apply_gate(output, combine, [&](u32 index, u32 pair) {
        send<WIDTH>(mail.gated, output.column, u32(output.row) / TILE_ROWS * 8 + index, pair, self.round);
      });
    });
    Matvec<S.down, WIDTH>::run(self, Phase::DOWN, weights, mail.gated, self.round, [&](Output output) {
      add_to_residual<WIDTH, S.block.shard_sum>(self, Phase::DOWN, output);
    });
  }
};

}  // namespace monolane
