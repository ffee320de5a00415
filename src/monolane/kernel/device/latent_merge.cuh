// The partial results of attention over latent entries, and their merge.
//
// Each split sends a query's weighted mean of its own entries, with the peak and the total of its weights. The means
// are FP16 whatever the model's type: entries are normalised, so they fit, and they lose less than in BF16.
//
// Splits are added as a tree that folds their list in half, again and again. A split that is absent or empty counts as
// zero. So the bits do not depend on how many splits a merge has room for, nor on how its lanes share them.
#pragma once

#include "softmax.cuh"

namespace monolane {

// Queries are numbered by column, then by head.
template <int HEADS, int VALUE_DIM, int SPLITS>
struct LatentPartials {
  alignas(128) u64 means[COLUMNS * HEADS][SPLITS][VALUE_DIM / 2];
  alignas(128) u64 weights[COLUMNS * HEADS][SPLITS][2];  // FP32: the peak and the total
};

// For up to MOST splits. A team of lanes takes four dimensions of one query, and its members take the splits in turn.
template <int HEADS, int VALUE_DIM, int MOST>
class LatentMerge {
  static constexpr int ROOM = next_power_of_two(MOST);
  static constexpr int TURNS = smaller(ROOM, ROOM > 32 && MANY_REGISTERS ? 16 : 8);
  static constexpr int TEAM = ROOM / TURNS;
  static constexpr int WARP_VALUES = 4 * LANES / TEAM;
  static constexpr u32 QUERY_WARPS = ceil_div(VALUE_DIM, WARP_VALUES);
  static constexpr int WEIGHT_TURNS = ceil_div(ROOM, LANES);  // all lanes of a warp share the splits' weights
  static_assert(TEAM <= LANES);

 public:
  // This SM's warps merge one query. A lane calls `finish(dimension, Partial)` for each pair of dimensions that it has.
  template <class Partials, class Finish>
  static DEVICE void on_this_sm(Consumer& self, const Partials& partials, u32 query, u32 splits, Finish finish) {
    ROLLED for (u32 part = self.warp; part < QUERY_WARPS; part += WARPS) {
      merge<false>(self, partials, query, splits, part * WARP_VALUES, finish);
      if (QUERY_WARPS <= WARPS) break;
    }
  }

  // All warps of the GPU share the queries of the live columns, which have `splits_of(column)` splits. They call
  // `finish(column, head, dimension, Partial)`.
  template <int WIDTH, class Partials, class SplitsOf, class Finish>
  static DEVICE void on_all_sms(Consumer& self, const Partials& partials, SplitsOf splits_of, Finish finish) {
    constexpr u32 COLUMN_WARPS = HEADS * QUERY_WARPS;
    u32 share = self.warp * SMS + sm_index();  // counted from the column's first
    ROLLED for (int column = 0; column < WIDTH; ++column) {
      if (WIDTH > 1 && !any_lane(self.is_live<WIDTH>(column))) continue;
      ROLLED for (; share < COLUMN_WARPS; share += WARPS * SMS) {
        const u32 head = share / QUERY_WARPS;
        merge<true>(self, partials, column * HEADS + head, splits_of(column), share % QUERY_WARPS * WARP_VALUES,
                    [&](u32 dimension, Partial partial) { finish(column, head, dimension, partial); });
      }
      share -= COLUMN_WARPS;
    }
  }

 private:
  // One warp merges the dimensions from `first` on.
  template <bool SPARING, class Partials, class Finish>
  static DEVICE void merge(Consumer& self, const Partials& partials, u32 query, u32 splits, u32 first, Finish finish) {
    self.forget_addresses();
    const u32 member = u32(self.lane) % TEAM;
    const u32 dimension = first + u32(self.lane) / TEAM * 4;
    const bool exists = VALUE_DIM % WARP_VALUES == 0 || dimension < VALUE_DIM;
    const u64* means = partials.means[query][0] + member * (VALUE_DIM / 2) + dimension / 2;
    const u64* weights = partials.weights[query][0] + 2 * self.lane;
    Pack<u32, 2> words[TURNS + WEIGHT_TURNS];
    receive<SPARING && (MOST > 32)>(Wait::PARTIALS, self.round, words, [&](int i) {
      if (i < TURNS) return Poll{exists && i * TEAM + member < splits, means + i * TEAM * (VALUE_DIM / 2)};
      return Poll{(i - TURNS) * LANES + u32(self.lane) < splits, weights + (i - TURNS) * LANES * 2};
    });
    self.mark_wait(Phase::MERGE);

    float peaks[WEIGHT_TURNS];
    float peak = NO_PEAK;
    UNROLL for (int i = 0; i < WEIGHT_TURNS; ++i) {
      peaks[i] = i * LANES + u32(self.lane) < splits ? as_float(words[TURNS + i].at[0]) : NO_PEAK;
      peak = fmaxf(peak, peaks[i]);
    }
    peak = lanes_max<1, LANES>(peak);
    float shares[WEIGHT_TURNS];
    UNROLL for (int i = 0; i < WEIGHT_TURNS; ++i) {
      shares[i] = fast_exp2(peaks[i] - peak) * as_float(words[TURNS + i].at[1]);
    }
    float terms[4][TURNS];
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
      const float share = shuffle_xor(shares[turn * TEAM / LANES], self.lane ^ (turn * TEAM % LANES + member));
      UNROLL for (int i = 0; i < 2; ++i) {
        terms[2 * i][turn] = share * Fp16::low(words[turn].at[i]);
        terms[2 * i + 1][turn] = share * Fp16::high(words[turn].at[i]);
      }
    }
    const float total = fold<LANES>(shares);
    float sums[4];
    UNROLL for (int i = 0; i < 4; ++i) sums[i] = fold<TEAM>(terms[i]);
    UNROLL for (int i = 0; i < 2; ++i) {
      if (exists && member == i % TEAM) finish(dimension + 2 * i, Partial{sums[2 * i], sums[2 * i + 1], peak, total});
    }
    self.mark_work(Phase::MERGE);
  }

  // The sum over the splits, of which each of MEMBERS lanes has N.
  template <int MEMBERS, int N>
  static DEVICE float fold(const float (&terms)[N]) {
    if constexpr (N > 1) {
      float halved[N / 2];
      UNROLL for (int i = 0; i < N / 2; ++i) halved[i] = terms[i] + terms[i + N / 2];
      return fold<MEMBERS>(halved);
    } else {
      float sum = terms[0];
      UNROLL for (int mask = MEMBERS / 2; mask > 0; mask /= 2) sum += shuffle_xor(sum, mask);
      return sum;
    }
  }
};

}  // namespace monolane
