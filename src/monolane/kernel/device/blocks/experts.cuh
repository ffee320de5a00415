// A mixture of experts.
//
// The chosen experts run as one wide MLP: their gates and ups are one tall matrix, and their downs stand side by side,
// with the router's weights folded into the values between. Only the addresses differ from token to token, and since
// they are not known until the router is done, the stream runs dry once a layer.
//
// In a wide pass, the tall matrix is that of all the experts that any column chose, each once. The downs cannot be
// shared without changing the order of a column's sum. So each column's are multiplied as in a narrow pass, on its own
// share of the SMs, and one more exchange brings the results to the SMs that hold those rows of the residual.
#pragma once

#include "blocks/mlp.cuh"
#include "blocks/shared_expert.cuh"
#include "router.cuh"

namespace monolane {

struct ExpertsSpec {
  BlockSpec block;
  Projection router;
  RouterSpec routing;
  Projection gate_up;  // of the chosen experts. In memory, all experts' rows follow one another
  Projection down;     // a part for each chosen expert
  GateSpec gate;
  Sharing sharing;
  SharedExpertSpec apart;
};

// In a wide pass an SM has dozens of tiles, and unpacking them sets the pace. No warp multiplies while a batch's
// results are sent on or its inputs fetched again, so these products have longer batches where there is room.
constexpr int WIDE_GATE_UP_TURNS = SMALL_SHARED || !MANY_REGISTERS ? BATCH_TURNS : 8;
constexpr int WIDE_DOWN_TURNS = SMALL_SHARED || !MANY_REGISTERS ? BATCH_TURNS : 16;

union ExpertsProducts {
  Products usual;
  TileSums<COLUMNS, WIDE_GATE_UP_TURNS> gate_up;
  NarrowProducts<WIDE_DOWN_TURNS> down;
};

template <ExpertsSpec S>
class Experts {
  using GateUp = Tiling<S.gate_up>;
  using Down = Tiling<S.down>;
  // A narrow pass's gate and up have long batches too, if each would fetch the input again.
  static constexpr int NARROW_TURNS =
      GateUp::CHUNKS > GateUp::WINDOW_CHUNKS&& GateUp::MOST_TILES > BATCH_TURNS ? WIDE_DOWN_TURNS : BATCH_TURNS;
  template <int WIDTH>
  static constexpr Projection GATE_UP = with_batches_of(S.gate_up, WIDTH == 1 ? NARROW_TURNS : WIDE_GATE_UP_TURNS);
  template <int WIDTH>
  static constexpr Projection DOWN = with_batches_of(S.down, WIDTH == 1 ? BATCH_TURNS : WIDE_DOWN_TURNS);
  static constexpr int CHOSEN_EXPERTS = S.down.parts;
  using Apart = SharedExpert<S.apart, S.gate>;
  using Routing = Router<S.routing, S.sharing, Apart::EXISTS, ExpertsProducts>;

 public:
  static constexpr long long BYTES = S.block.bytes;

  struct Scratch : Routing::Scratch {
    typename Apart::Outputs apart;
  };

  struct Mail : Routing::Mail {
    VectorBox<Down::STORED_COLUMNS> gated;      // a wide pass puts each column where a narrow one has a replica
    alignas(128) u64 outputs[COLUMNS][HIDDEN];  // FP32, of a wide pass
    typename Apart::Box apart;
  };

  template <class Reader>
  static DEVICE bool stream(Reader& reader, const u8* weights) {
    Tiling<S.router>::stream(reader, weights);
    Apart::stream(reader, weights);
    if (!reader.await_pass()) return false;
    if constexpr (Reader::COPIES) stream_experts(reader, weights);
    return true;
  }

  template <int WIDTH>
  static DEVICE void run(Consumer& self, const u8* weights) {
    Mail& mail = self.mail<Mail>();
    const u32 before = self.round++;
    Matvec<S.router, WIDTH>::run(self, Phase::ROUTER, weights, mail.residual, before,
                                 [&](Output output) { Routing::send_logit(self, output); });
    Apart::template run_gate_up<WIDTH>(self, weights, before, mail.apart);
    // An SM with no tiles sends nothing more in this block, so the others could not know when it had finished reading
    // the router's logits. It skips them.
    if (!is_active()) return;
    const auto route = [&] {
      Routing::template choose<WIDTH>(self, weights);
      const auto last_weight = [](int column) { return scratch<Scratch>().routes[column][Routing::PICKS].weight; };
      Apart::template run_down<WIDTH>(self, weights, mail.apart, scratch<Scratch>().apart, last_weight);
      return WIDTH == 1 ? GateUp::deal() : deal_taken(uniform(scratch<Scratch>().taken_count));
    };
    // A wide input takes long to fetch once the experts stream, so where it can, it comes while the router works.
    if constexpr (WIDTH > 1 && MANY_REGISTERS && !Apart::EXISTS) {
      run_gate_up<WIDTH>(self, weights, before, route);
    } else {
      run_gate_up<WIDTH>(self, weights, before, route());
    }
    if constexpr (WIDTH == 1) {
      const auto finish = [&](Output output) { add_output<1>(self, output); };
      run_down<1>(self, weights, mail.gated, 0, Down::deal(), finish);
    } else {
      run_downs_apart(self, weights);
      collect_outputs(self);
    }
  }

 private:
  static constexpr u32 ROWS = S.gate_up.rows / CHOSEN_EXPERTS;  // of one expert's gate and up
  static constexpr u32 EXPERT_TILES = ROWS / TILE_ROWS;
  static constexpr int DOWN_TILES = HIDDEN / S.down.tile_rows;
  static constexpr int ACTIVE_SMS = smaller(SMS, larger(CHOSEN_EXPERTS* EXPERT_TILES, DOWN_TILES));
  static_assert(CHOSEN_EXPERTS <= LANES && HIDDEN % S.down.tile_rows == 0 && S.block.shard_sum.delayed.end == 0);

  static DEVICE bool is_active() { return ACTIVE_SMS == SMS || sm_index() < ACTIVE_SMS; }

  // The gates and ups of a wide pass.
  static DEVICE Deal deal_taken(u32 experts) {
    const u32 count = (experts * EXPERT_TILES + ACTIVE_SMS - 1 - sm_index()) / ACTIVE_SMS;
    return {sm_index(), ACTIVE_SMS, int(count), int(experts * ROWS)};
  }

  // The downs of a wide pass: all live columns' tiles in a row, of which each SM takes a range. So it needs the inputs
  // of one column or two. Calls `visit(column, deal)` for each.
  template <class Visit>
  static DEVICE void for_each_down(u32 live, Visit visit) {
    u32 tiles = 0;
    UNROLL for (int column = 0; column < COLUMNS; ++column) tiles += (live >> column & 1) * DOWN_TILES;
    int first = sm_index() * tiles / ACTIVE_SMS;
    int end = (sm_index() + 1) * tiles / ACTIVE_SMS;
    ROLLED for (int column = 0; end > 0; ++column) {
      if (!(live >> column & 1)) continue;
      if (first < DOWN_TILES) visit(column, Deal{max(first, 0), 1, min(end, DOWN_TILES) - max(first, 0), HIDDEN});
      first -= DOWN_TILES;
      end -= DOWN_TILES;
    }
  }

  static DEVICE void stream_experts(auto& producer, const u8* weights) {
    if (!is_active()) return;
    const u32 live = live_columns(producer.launch);
    producer.await_routes();
    is_narrow(live) ? stream_chosen<1>(producer, weights, live) : stream_chosen<COLUMNS>(producer, weights, live);
  }

  template <int WIDTH>
  static DEVICE void stream_chosen(auto& producer, const u8* weights, u32 live) {
    const Scratch& chosen = scratch<Scratch>();
    const auto gate_up = [&](Deal deal, auto expert_at) {
      producer.urgent = true;
      Tiling<GATE_UP<WIDTH>>::stream_from(producer, deal, [&](auto copy, u32 tile, u32 offset, u32 bytes) {
        const u32 stored = expert_at(tile / EXPERT_TILES) * EXPERT_TILES + tile % EXPERT_TILES;
        copy(offset, weights + S.gate_up.weights + stored * GateUp::TILE_BYTES + offset, bytes);
      });
      producer.urgent = false;
    };
    const auto down = [&](int column, Deal deal) {
      constexpr u32 PART_BYTES = Down::TILE_BYTES / CHOSEN_EXPERTS;
      Tiling<DOWN<WIDTH>>::stream_from(producer, deal, [&](auto copy, u32 tile, u32 offset, u32 bytes) {
        ROLLED for (u32 at = offset; at < offset + bytes; at += PART_BYTES - at % PART_BYTES) {
          const u64 stored = chosen.routes[column][at / PART_BYTES].expert * DOWN_TILES + tile;
          const u32 part_bytes = min(PART_BYTES - at % PART_BYTES, offset + bytes - at);
          copy(at, weights + S.down.weights + stored * PART_BYTES + at % PART_BYTES, part_bytes);
        }
      });
    };
    if constexpr (WIDTH == 1) {
      gate_up(GateUp::streamed_deal(), [&](u32 index) { return chosen.routes[0][index].expert; });
      down(0, Down::streamed_deal());
    } else {
      gate_up(deal_taken(chosen.taken_count), [&](u32 index) { return u32(chosen.taken[index]); });
      for_each_down(live, down);
    }
  }

  template <int WIDTH>
  static DEVICE void run_gate_up(Consumer& self, const u8* weights, u32 tag, auto dealer) {
    Mail& mail = self.mail<Mail>();
    const Scratch& chosen = scratch<Scratch>();
    const auto expert_of = [&](u32 row) {
      return WIDTH == 1 ? chosen.routes[0][row / ROWS].expert : chosen.taken[row / ROWS];
    };
    const auto bias = [&](u32 row) { return load_value<S.gate_up.bias>(weights, expert_of(row) * ROWS + row % ROWS); };
    const auto finish = [&](Output output) {
      u32 rank = u32(output.row) / ROWS;
      if (WIDTH > 1 && output.exists) {
        rank = Routing::place(output.column, expert_of(output.row)) - 1;
        output.exists = rank < CHOSEN_EXPERTS;
      }
      rank = min(rank, CHOSEN_EXPERTS - 1u);
      const float weight = chosen.routes[output.column][rank].weight;
      const u32 first = rank * Down::PART_COLUMNS + u32(output.row) % ROWS / TILE_ROWS * 8;
      const auto weighted = [&](float gate, float up) { return weight * activate<S.gate>(gate, up); };
      apply_gate(output, weighted, [&](u32 index, u32 pair) {
        if (WIDTH == 1) return send<1>(mail.gated, 0, first + index, pair, self.round);
        send(gated_of(self, output.column).words + word_of<1>(0, first + index), pair, self.round);
      });
    };
    // Longer batches lie elsewhere in the scratch than those of the products before and after, so barriers part them.
    constexpr bool OWN_LAYOUT = WIDTH == 1 && NARROW_TURNS != BATCH_TURNS;
    if (OWN_LAYOUT) sync_consumers();
    Matvec<GATE_UP<WIDTH>, WIDTH>::run(self, Phase::GATE_UP, weights, mail.residual, tag, finish, bias, dealer);
    if (OWN_LAYOUT) sync_consumers();
  }

  // One column's gated values in a wide pass, as a box for a narrow product.
  struct ColumnBox {
    u64* words;

    template <int WIDTH>
    DEVICE const u64* nearest() const {
      return words;
    }
  };

  static DEVICE ColumnBox gated_of(const Consumer& self, int column) {
    return {self.mail<Mail>().gated.words + column * (Down::STORED_COLUMNS / 2)};
  }

  // One column's, as a narrow product whatever the WIDTH of the pass.
  template <int WIDTH>
  static DEVICE void run_down(Consumer& self, const u8* weights, const auto& box, int column, Deal deal, auto finish) {
    const Route* routes = scratch<Scratch>().routes[column];
    const auto bias = [&](u32 row) {
      float sum = 0;
      UNROLL for (int rank = 0; rank < CHOSEN_EXPERTS && S.down.bias != ABSENT; ++rank) {
        sum = fmaf(routes[rank].weight, load_value<S.down.bias>(weights, routes[rank].expert * HIDDEN + row), sum);
      }
      return sum;
    };
    Matvec<DOWN<WIDTH>, 1>::run(self, Phase::DOWN, weights, box, self.round, finish, bias, deal);
  }

  static DEVICE void run_downs_apart(Consumer& self, const u8* weights) {
    for_each_down(uniform(self.live), [&](int column, Deal deal) {
      self.forget_addresses();
      run_down<COLUMNS>(self, weights, gated_of(self, column), column, deal, [&](Output output) {
        if (output.exists) send(&self.mail<Mail>().outputs[column][output.row], as_bits(output.value), self.round);
      });
    });
  }

  // Each warp takes its column's outputs for this SM's rows of the residual.
  static DEVICE void collect_outputs(Consumer& self) {
    const int column = self.warp;
    ROLLED for (u32 first = 0; first < LOCAL_ROWS; first += LANES) {
      const u32 local = first + self.lane;
      const u32 row = residual_row(local);
      const bool exists = self.is_live<COLUMNS>(column) && holds_row(local);
      Pack<u32, 2> pair[1];
      receive(Wait::VECTOR, self.round, pair,
              [&](int) { return Poll{exists, &self.mail<Mail>().outputs[column][0] + (row & ~1)}; });
      // Only the outputs of all columns show that every SM is done with the old residual. The barrier also keeps the
      // next wide product from the narrow ones' scratch.
      sync_consumers();
      self.mark_wait(Phase::DOWN);
      const float value = as_float(row % 2 == 0 ? pair[0].at[0] : pair[0].at[1]);
      add_output<COLUMNS>(self, {exists, column, int(row), int(local), value});
    }
  }

  template <int WIDTH>
  static DEVICE void add_output(Consumer& self, Output output) {
    add_to_residual<WIDTH, S.block.shard_sum>(self, Phase::DOWN, Apart::added(output, scratch<Scratch>().apart));
  }
};

}  // namespace monolane
