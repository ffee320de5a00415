// A mixture of experts.
//
// The chosen experts run as one wide MLP: their gates and ups are one tall matrix, and their downs stand side by side,
// with the router's weights folded into the values between. Only the addresses differ from token to token, and since
// they are not known until the router is done, the stream runs dry once a layer. In a wide pass, every column has
// experts of its own, so the columns take turns.
#pragma once

#include "blocks/mlp.cuh"

namespace monolane {

struct ExpertsSpec {
  BlockSpec block;
  Projection router;
  Projection gate_up;  // of the chosen experts. In memory, all experts' rows follow one another
  Projection down;     // a part for each chosen expert
  bool normalised;     // the softmax is over the chosen experts, and not over all
  bool shared;         // the last expert is always chosen, with the sigmoid of its logit as its weight
  float clamp = 0;     // gpt-oss's activation, if set
};

// One of the experts that a column's token goes through.
struct Route {
  u32 expert;
  float weight;
};

template <ExpertsSpec S>
class Experts {
  using GateUp = Tiling<S.gate_up>;
  using Down = Tiling<S.down>;
  static constexpr int EXPERTS = S.router.rows;
  static constexpr int CHOSEN_EXPERTS = S.down.parts;

 public:
  static constexpr long long BYTES = S.block.bytes;

  struct Scratch {
    Products products;
    Route routes[COLUMNS][CHOSEN_EXPERTS];
  };

  struct Mail : CommonMail {
    VectorBox<Down::STORED_COLUMNS> gated;
    alignas(128) u64 router[COLUMNS][ceil_div(EXPERTS, 2) * 2];  // FP32
  };

  template <class Reader>
  static DEVICE bool stream(Reader& reader, const u8* weights) {
    Tiling<S.router>::stream(reader, weights);
    if (!reader.await_pass()) return false;
    if constexpr (Reader::COPIES) stream_experts(reader, weights);
    return true;
  }

  template <int WIDTH>
  static DEVICE void run(Consumer& self, const u8* weights) {
    Mail& mail = self.mail<Mail>();
    const u32 before = self.round++;
    Matvec<S.router, WIDTH>::run(self, Phase::ROUTER, weights, mail.residual, before, [&](Output output) {
      u64* word = &mail.router[output.column][output.row];
      if (output.exists) send(word, as_bits(output.value), self.round);
      if (EXPERTS % 2 != 0 && output.exists && output.row == EXPERTS - 1) send(word + 1, 0, self.round);
    });
    // An SM with no tiles sends nothing in this block, so the others could not know when it had finished reading the
    // router's logits. It skips them.
    if (!has_tiles()) return;
    if (self.warp < WIDTH && self.is_live<WIDTH>(self.warp)) route(self);
    sync_consumers();
    if (self.thread() == 0) barrier_arrive(shared().routed);
    if (self.launch.routes && block_index() == 0) report<WIDTH>(self);
    self.mark_work(Phase::ROUTER);

    for_each_column<WIDTH>(self, [&](const Route* routes) {
      const auto bias = [&](u32 row) {
        return load_value<S.gate_up.bias>(weights, routes[row / ROWS].expert * ROWS + row % ROWS);
      };
      const auto finish = [&](Output output) {
        const u32 rank = min(u32(output.row) / ROWS, CHOSEN_EXPERTS - 1u);
        const u32 first = rank * Down::PART_COLUMNS + u32(output.row) % ROWS / TILE_ROWS * 8;
        send_gated<WIDTH>(self, mail.gated, output, first,
                          [&](float gate, float up) { return routes[rank].weight * activate(gate, up); });
      };
      Matvec<S.gate_up, WIDTH>::run(self, Phase::GATE_UP, weights, mail.residual, before, finish, bias);
    });
    for_each_column<WIDTH>(self, [&](const Route* routes) {
      const auto bias = [&](u32 row) {
        float sum = 0;
        UNROLL for (int rank = 0; rank < CHOSEN_EXPERTS && S.down.bias != ABSENT; ++rank) {
          sum = fmaf(routes[rank].weight, load_value<S.down.bias>(weights, routes[rank].expert * HIDDEN + row), sum);
        }
        return sum;
      };
      const auto finish = [&](Output output) { add_to_residual<WIDTH, S.block.shard_sum>(self, Phase::DOWN, output); };
      Matvec<S.down, WIDTH>::run(self, Phase::DOWN, weights, mail.gated, self.round, finish, bias);
    });
  }

 private:
  static constexpr u32 ROWS = S.gate_up.rows / CHOSEN_EXPERTS;  // of one expert's gate and up
  static_assert(CHOSEN_EXPERTS <= LANES && HIDDEN % S.down.tile_rows == 0 && S.block.shard_sum.delayed.end == 0);

  static DEVICE bool has_tiles() { return GateUp::local_tiles() + Down::local_tiles() > 0; }

  template <int WIDTH, class Visit>
  static DEVICE void for_each_column(Consumer& self, Visit visit) {
    if (WIDTH == 1) return visit(scratch<Scratch>().routes[0]);
    ROLLED for (int column = 0; column < WIDTH; ++column) {
      self.live = 1 << column;
      self.forget_addresses();
      if (column_at<WIDTH>(self.launch, column).live) visit(scratch<Scratch>().routes[column]);
    }
    self.live = live_columns(self.launch);
  }

  static DEVICE void stream_experts(auto& producer, const u8* weights) {
    constexpr u32 EXPERT_TILES = ROWS / TILE_ROWS;
    constexpr u32 PART_BYTES = Down::TILE_BYTES / CHOSEN_EXPERTS;
    if (!has_tiles()) return;
    const u32 live = live_columns(producer.launch);
    producer.await_routes();
    producer.urgent = true;
    ROLLED for (int column = 0; live >> column != 0; ++column) {
      if (!(live >> column & 1)) continue;
      GateUp::stream_from(producer, [&](auto copy, u32 tile, u32 offset, u32 bytes) {
        const u32 stored =
            scratch<Scratch>().routes[column][tile / EXPERT_TILES].expert * EXPERT_TILES + tile % EXPERT_TILES;
        copy(offset, weights + S.gate_up.weights + stored * GateUp::TILE_BYTES + offset, bytes);
      });
    }
    producer.urgent = false;
    ROLLED for (int column = 0; live >> column != 0; ++column) {
      if (!(live >> column & 1)) continue;
      Down::stream_from(producer, [&](auto copy, u32 tile, u32 offset, u32 bytes) {
        ROLLED for (u32 at = offset; at < offset + bytes; at += PART_BYTES - at % PART_BYTES) {
          const u64 stored =
              scratch<Scratch>().routes[column][at / PART_BYTES].expert * (HIDDEN / S.down.tile_rows) + tile;
          const u32 part_bytes = min(PART_BYTES - at % PART_BYTES, offset + bytes - at);
          copy(at, weights + S.down.weights + stored * PART_BYTES + at % PART_BYTES, part_bytes);
        }
      });
    }
  }

  static DEVICE float activate(float gate, float up) {
    if (S.clamp == 0) return swish(gate) * up;
    // Written so that a NaN stays one, which fminf and fmaxf would hide.
    const float limited = up > S.clamp ? S.clamp : up < -S.clamp ? -S.clamp : up;
    return swish(gate > S.clamp ? S.clamp : gate, 1.702f) * (limited + 1);
  }

  static constexpr int ROUTED = EXPERTS - S.shared;
  static constexpr int PICKS = CHOSEN_EXPERTS - S.shared;

  // A logit as a whole number of the same order, with its expert in place of its last bits; a tie goes to the lower.
  static constexpr u32 EXPERT_MASK = next_power_of_two(ROUTED) - 1;
  static DEVICE u32 key_of(u32 bits, u32 expert) {
    return ((bits >> 31 ? ~bits : bits | 1u << 31) | EXPERT_MASK) - expert;
  }
  static DEVICE float logit_of(u32 key) { return as_float((key >> 31 ? key & ~(1u << 31) : ~key) & ~EXPERT_MASK); }

  // For the check. The warps have nothing else to do until the experts' first bytes land.
  template <int WIDTH>
  static DEVICE void report(Consumer& self) {
    if (self.warp >= WIDTH || !self.is_live<WIDTH>(self.warp) || self.lane >= PICKS) return;
    const u64 position = column_at<WIDTH>(self.launch, self.warp).position;
    self.launch.routes[(position * BLOCKS + self.block()) * CHOICES + self.lane] =
        u16(scratch<Scratch>().routes[self.warp][self.lane].expert);
  }

  // A column's warp picks its experts. Every SM does so for itself, which saves an exchange.
  static DEVICE void route(Consumer& self) {
    constexpr int PAIRS = ceil_div(ROUTED, 2 * LANES);
    const auto expert_of = [&](int i) { return u32(i / 2 * 2 * LANES + 2 * self.lane + i % 2); };
    Pack<u32, 2> logits[PAIRS + S.shared];
    receive(Wait::ROUTER, self.round, logits, [&](int pair) {
      if (pair == PAIRS) return Poll{true, self.mail<Mail>().router[self.warp] + ROUTED / 2 * 2};
      return Poll{expert_of(2 * pair) < ROUTED, self.mail<Mail>().router[self.warp] + expert_of(2 * pair)};
    });
    self.mark_wait(Phase::ROUTER);

    u32 keys[2 * PAIRS];
    UNROLL for (int i = 0; i < 2 * PAIRS; ++i) keys[i] =
        expert_of(i) < ROUTED ? key_of(logits[i / 2].at[i % 2], expert_of(i)) : 0;
    u32 best = 0;
    u32 mine = 0;  // lane r keeps the r-th best
    u32 last = 0;
    UNROLL for (int rank = 0; rank < PICKS; ++rank) {
      u32 steps[2] = {};  // those down from the last pick wrap around, so the shortest of them is the largest number
      UNROLL for (int i = 0; i < 2 * PAIRS; ++i) steps[i % 2] = max(steps[i % 2], keys[i] - last);
      last += warp_max(max(steps[0], steps[1]));
      if (rank == 0) best = last;
      if (rank == self.lane) mine = last;
    }

    const auto mass_of = [&](u32 key) { return key == 0 ? 0 : fast_exp2((logit_of(key) - logit_of(best)) * LOG2_E); };
    float total = S.normalised ? mass_of(mine) : 0;
    UNROLL for (int i = 0; i < 2 * PAIRS && !S.normalised; ++i) total += mass_of(keys[i]);
    total = lanes_sum<1, S.normalised ? next_power_of_two(PICKS) : LANES>(total);
    const u32 expert = min(~mine & EXPERT_MASK, ROUTED - 1u);  // NaNs must not lead to an address outside the weights
    if (self.lane < PICKS)
      scratch<Scratch>().routes[self.warp][self.lane] = {expert, fast_divide(mass_of(mine), total)};
    if constexpr (S.shared) {
      if (self.lane == PICKS)
        scratch<Scratch>().routes[self.warp][PICKS] = {ROUTED, sigmoid(as_float(logits[PAIRS].at[ROUTED % 2]))};
    }
  }
};

}  // namespace monolane
