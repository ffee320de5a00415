// The end of every block: its output joins the residual, by the rule of tensor parallelism or of Laneformer if the
// model has shards. blocks/residual.py has the rules.
#pragma once

#include "matvec.cuh"
#include "reduce.cuh"

namespace monolane {

// A range of a pass's blocks, where the embedding is block 0. Ranges let layers with different rules share their code.
struct BlockRange {
  u32 first = 0;
  u32 end = 0;

  DEVICE bool has(const Consumer& self) const {
    return first < end && (end - first == PASS_ROUNDS || self.block() - first < end - first);
  }
};

struct ShardSum {
  float own = 1;  // the factor on a shard's own output, in the `scaled` blocks
  BlockRange scaled;
  BlockRange now;      // add the other shards' outputs at once
  BlockRange delayed;  // add those that they made DELAY blocks earlier
  BlockRange kept;     // are the ones that those come from
};

// What the generator says of every block. It is the first field of the block's Spec.
struct BlockSpec {
  long long bytes;  // of its weights
  MemorySpec memory;
  ShardSum shard_sum;
};

// The row of the residual at this index of the SM's own, and whether there is one.
DEVICE u32 residual_row(u32 local) {
  return (local / TILE_ROWS * SMS + sm_index()) * RESIDUAL_TILE_ROWS + local % TILE_ROWS;
}

DEVICE bool holds_row(u32 local) { return local % TILE_ROWS < RESIDUAL_TILE_ROWS && residual_row(local) < HIDDEN; }

// The last warps take the first pairs, since the first warps finish the products.
DEVICE u32 first_pair(const Consumer& self) { return 2 * (WARPS - 1 - self.warp) * LANES; }

// Whole warps call `visit(exists, column, local)` for each pair of the SM's rows in each column.
template <int WIDTH, class Visit>
DEVICE void for_each_pair(const Consumer& self, Visit visit) {
  ROLLED for (u32 first = first_pair(self); first < WIDTH * LOCAL_ROWS; first += 2 * CONSUMERS) {
    const u32 column = WIDTH == 1 ? 0 : (first + 2 * self.lane) / LOCAL_ROWS;
    const u32 local = first + 2 * self.lane - column * LOCAL_ROWS;
    visit(column < WIDTH && self.is_live<WIDTH>(column) && holds_row(local), column, local);
  }
}

// The lanes of one warp call `visit(local, row)` for each pair of the SM's rows.
template <class Visit>
DEVICE void for_own_pairs(const Consumer& self, Visit visit) {
  ROLLED for (u32 local = 2 * self.lane; local < LOCAL_ROWS; local += 2 * LANES) {
    if (holds_row(local)) visit(local, residual_row(local));
  }
}

// What an RMSNorm divides a column by, inverted. The column's warp on every SM gives its own `rows`.
DEVICE float norm_factor(Consumer& self, const float* rows, float eps, Phase phase) {
  Totals<float, 2> squares;
  for_own_pairs(self, [&](u32 local, u32) {
    UNROLL for (int i = 0; i < 2; ++i) squares.at[i] = fmaf(rows[local + i], rows[local + i], squares.at[i]);
  });
  squares = shard_reduce(self, squares, phase);
  return inverse_root(fmaf(squares.at[0] + squares.at[1], 1.0f / HIDDEN, eps));
}

// A block's first product, of the residual. After it come the other shards' delayed outputs, if there are any. Those
// were sent long ago, so where the registers allow, they are fetched while the product runs.
template <Projection P, int WIDTH, ShardSum M, class Finish>
DEVICE void read_residual(Consumer& self, Phase phase, const u8* weights, Finish finish) {
  constexpr BlockRange DELAYED = M.delayed;
  constexpr bool EARLY = WIDTH == 1 && MANY_REGISTERS && LOCAL_ROWS <= 2 * CONSUMERS;
  const Outputs outputs{self.launch, self.round - DELAY};
  Peeked<SHARDS> early;
  if (EARLY && first_pair(self) < LOCAL_ROWS && DELAYED.has(self)) {
    const u32 local = first_pair(self) + 2 * self.lane;
    early = peek_ahead<SHARDS>(outputs.polls(holds_row(local), 0, residual_row(local)));
  }
  Matvec<P, WIDTH>::run(self, phase, weights, self.mail<CommonMail>().residual, self.round - 1, finish);
  if (!DELAYED.has(self)) return;
  if (Tiling<P>::local_tiles() == 0) sync_consumers();  // in place of the product's: the last block's rows are added
  for_each_pair<WIDTH>(self, [&](bool exists, u32 column, u32 local) {
    const Pack<float, 2> others = outputs.sum(exists, column, residual_row(local), {}, early);
    UNROLL for (int k = 0; k < 2 && exists; ++k) shared().residual[column][local + k] += others.at[k];
  });
  self.mark_wait(Phase::SHARDS);
}

template <ShardSum M>
DEVICE float sum_over_shards(Consumer& self, Phase phase, Output output) {
  constexpr ShardSum RULES = M;
  const Outputs outputs{self.launch, self.round};
  if (output.exists && (RULES.now.has(self) || RULES.kept.has(self)))
    outputs.post(output.column, output.row, output.value);
  if (!RULES.now.has(self)) return RULES.scaled.has(self) ? M.own * output.value : output.value;
  self.mark_work(phase);
  const Pack<float, 2> sums = outputs.sum(output.exists, output.column, output.row & ~1, {output.value, output.value});
  self.mark_wait(Phase::SHARDS);
  return output.row % 2 == 0 ? sums.at[0] : sums.at[1];
}

// If a drafter taps the residual as this block leaves it, it gets a copy.
template <int TAP = 0>
DEVICE void send_to_taps(const Consumer& self, int column, u32 row, u32 pair) {
  if constexpr (TAP < TAPS) {
    constexpr u32 BLOCK = TAP_BLOCKS[TAP];
    if (self.block() == BLOCK) {
      send<COLUMNS>(self.mail<CommonMail>().taps, column + drafter().backlog, TAP * HIDDEN + row, pair,
                    drafter().taps_tag);
    }
    send_to_taps<TAP + 1>(self, column, row, pair);
  }
}

// Sends two rows of the residual to all SMs of the shard.
template <int WIDTH>
DEVICE void send_residual(const Consumer& self, int column, u32 row, u32 pair) {
  send<WIDTH>(self.mail<CommonMail>().residual, column, row, pair, self.round);
  send_to_taps(self, column, row, pair);
}

template <int WIDTH, ShardSum M>
DEVICE void add_to_residual(Consumer& self, Phase phase, Output output) {
  if constexpr (SHARDS > 1) output.value = sum_over_shards<M>(self, phase, output);
  if (output.exists) output.value = shared().residual[output.column][output.local] += output.value;
  const u32 pair = output.pair();
  if (output.sends() && !has_streams()) send_residual<WIDTH>(self, output.column, output.row, pair);
}

}  // namespace monolane
