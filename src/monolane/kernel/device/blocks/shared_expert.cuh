// A shared expert with matrices of its own, because it differs from the routed experts in format or in width.
//
// Its addresses are known before the router is done, so it fills the time in which the stream would run dry: its gate
// and up run while the router's logits travel, and its down while the chosen experts' first bytes do. Its outputs then
// wait on the SM that holds their rows of the residual, and join the routed experts' before those are added.
#pragma once

#include "blocks/mlp.cuh"

namespace monolane {

struct SharedExpertSpec {
  Projection gate_up;  // no rows, if there is no such expert
  Projection down;
};

template <SharedExpertSpec S, GateSpec GATE>
struct SharedExpert {
  static constexpr bool EXISTS = S.gate_up.rows > 0;

  using Box = VectorBox<EXISTS ? S.down.columns : 2>;
  using Outputs = float[EXISTS ? COLUMNS : 1][EXISTS ? LOCAL_ROWS : 1];

  template <class Reader>
  static DEVICE void stream(Reader& reader, const u8* weights) {
    if constexpr (EXISTS) {
      // A rank's share of it may have far fewer tiles than there are SMs, and all the others wait for those few.
      Tiling<S.gate_up>::template stream<smaller(ceil_div(S.gate_up.rows, S.gate_up.tile_rows), SMS)>(reader, weights);
      Tiling<S.down>::stream(reader, weights);
    }
  }

  // `tag` is that of the residual.
  template <int WIDTH>
  static DEVICE void run_gate_up(Consumer& self, const u8* weights, u32 tag, Box& gated) {
    if constexpr (EXISTS) {
      const auto finish = [&](Output output) {
        const auto combine = [](float gate, float up) { return activate<GATE>(gate, up); };
        apply_gate(output, combine, [&](u32 index, u32 pair) {
          send<WIDTH>(gated, output.column, u32(output.row) / TILE_ROWS * 8 + index, pair, self.round);
        });
      };
      Matvec<S.gate_up, WIDTH>::run(self, Phase::GATE_UP, weights, self.mail<CommonMail>().residual, tag, finish);
    }
  }

  // `weight_of(column)` is the router's weight for this expert. The next product's barrier makes `outputs` visible.
  template <int WIDTH, class Weight>
  static DEVICE void run_down(Consumer& self, const u8* weights, const Box& gated, Outputs& outputs, Weight weight_of) {
    if constexpr (EXISTS) {
      Matvec<S.down, WIDTH>::run(self, Phase::DOWN, weights, gated, self.round, [&](Output output) {
        if (output.exists) outputs[output.column][output.local] = weight_of(output.column) * output.value;
      });
    }
  }

  // The routed experts' output for a row of the residual, with this expert's added.
  static DEVICE Output added(Output output, const Outputs& outputs) {
    if (EXISTS && output.exists) output.value += outputs[output.column][output.local];
    return output;
  }
};

}  // namespace monolane
