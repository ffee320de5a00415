// An online softmax over latent entries, which all heads share. An entry is a key, and its first VALUE_DIM values are
// also the value. Scores are in base 2.
//
// One query's sums would fill a warp's registers, so an SM's warps share the dimensions, in steps of 16. For each block
// of 16 entries:
//   1. every warp multiplies its dimensions of the entries and the queries;
//   2. one warp for each eight queries adds those scores, and turns them into weights;
//   3. every warp adds the weighted entries to its dimensions of the sums.
// A query's bits do not depend on the other queries, and an entry that it does not see changes none of them.
#pragma once

#include "latent_merge.cuh"

namespace monolane {

// An "eight" is eight queries, the columns of one tensor-core product. The registers have room for so many at a time.
constexpr int LATENT_EIGHTS = MANY_REGISTERS ? 4 : 2;

// The queries as they are exchanged: numbered by column and then by head, each in the order of a narrow `VectorBox`.
template <int HEADS, int KEY_DIM>
struct LatentQueries {
  alignas(128) u64 words[COLUMNS * HEADS][KEY_DIM / 2];

  DEVICE void send(int column, u32 head, u32 dimension, u32 pair, u32 tag) {
    monolane::send(words[column * HEADS + head] + word_of<1>(0, dimension), pair, tag);
  }
};

// `scores` overlaps the products' scratch, so a barrier must stand between a product and the first `add`. The next
// product needs none, since `add` has one after it has read the scores.
struct LatentScratch {
  union {
    Products products;
    Sums scores[LATENT_EIGHTS][WARPS][LANES];
  };
  Operand weights[LATENT_EIGHTS][OPERAND_LANES];
  Pack<float, 2> fades[LATENT_EIGHTS][4];    // of the sums so far, for each two queries
  Pack<float, 2> factors[LATENT_EIGHTS][4];  // that make means of the last sums
};

// All consumers call each method together.
template <int KEY_DIM, int VALUE_DIM, int EIGHTS>
class LatentSoftmax {
  static_assert(EIGHTS <= LATENT_EIGHTS);

 public:
  // Waits for `count` queries, from number `first` on.
  template <int WIDTH, int HEADS>
  DEVICE void start(Consumer& self, const LatentQueries<HEADS, KEY_DIM>& box, u32 first, u32 count) {
    first_ = first;
    count_ = count;
    const u32 own = self.operand_lane() / 4;
    const u64* words = box.words[0] + (first + own) * (KEY_DIM / 2) + self.warp * 8 + self.lane % 4 * 2;
    receive<(WIDTH > 1)>(Wait::QKV, self.round, queries_, [&](int i) {
      const int eight = i / KEY_TURNS;
      const int turn = i % KEY_TURNS;
      return Poll{8 * eight + own < count && has_step<KEY_DIM>(self, turn), words + (eight * 4 * KEY_DIM + turn * 64)};
    });
  }

  // This warp's dimensions of them, eight after eight, for a caller that has yet to normalise them.
  DEVICE auto& queries() { return queries_; }

  // Adds 16 entries. `vecs(row, vec)` is the address of 8 values of one, and all must be finite. `loaded()` is called
  // once this warp has read them. `sees(query, row)` counts the queries from the first of `start`.
  template <class Vecs, class Loaded, class Sees>
  DEVICE void add(const Consumer& self, float scale, Vecs vecs, Loaded loaded, Sees sees) {
    LatentScratch& state = scratch<LatentScratch>();
    const auto vecs_of = [&](int turn) {
      return [&, turn](int row, int which) { return vecs(row, 2 * (turn * WARPS + self.warp) + which); };
    };
    Tile keys[KEY_TURNS] = {};
    UNROLL for (int turn = 0; turn < KEY_TURNS; ++turn) {
      if (has_step<KEY_DIM>(self, turn)) keys[turn] = load_tile(self.lane, vecs_of(turn));
    }
    Sums scores[EIGHTS] = {};
    UNROLL for (int turn = 0; turn < KEY_TURNS; ++turn) {
      UNROLL for (int eight = 0; eight < EIGHTS; ++eight) {
        Half::accumulate(scores[eight], keys[turn], queries_[eight * KEY_TURNS + turn]);
      }
    }
    UNROLL for (int eight = 0; eight < EIGHTS; ++eight) {
      if (8 * eight < count_) state.scores[eight][self.warp][self.lane] = scores[eight];
    }
    sync_consumers();

    if (8 * self.warp < count_) weigh(self, scale, sees);
    Tile values[VALUE_TURNS] = {};
    UNROLL for (int turn = 0; turn < VALUE_TURNS; ++turn) {
      if (has_step<VALUE_DIM>(self, turn)) values[turn] = load_tile_transposed(self.lane, vecs_of(turn));
    }
    sync_consumers();
    loaded();

    UNROLL for (int eight = 0; eight < EIGHTS; ++eight) {
      if (eight > 0 && 8 * eight >= count_) break;
      const Operand weights = state.weights[eight][self.operand_lane()];
      const Pack<float, 2> fades = state.fades[eight][self.lane % 4];
      UNROLL for (int turn = 0; turn < VALUE_TURNS; ++turn) {
        Sums& sums = sums_[eight][turn];
        UNROLL for (int i = 0; i < LANE_SUMS; ++i) sums.at[i] *= fades.at[i % 2];
        Half::accumulate(sums, values[turn], weights);
      }
    }
  }

  template <int HEADS, int SPLITS>
  DEVICE void send(const Consumer& self, LatentPartials<HEADS, VALUE_DIM, SPLITS>& partials, u32 split) const {
    LatentScratch& state = scratch<LatentScratch>();
    if (8 * self.warp < count_) {
      Pack<float, 2> factors;
      UNROLL for (int i = 0; i < 2; ++i) {
        const float total = lanes_sum<4, LANES>(totals_[i]);
        factors.at[i] = total == 0 ? 0 : fast_divide(1, total);
        const u32 query = 8 * self.warp + self.lane % 4 * 2 + i;
        if (self.lane >= 8 || query >= count_) continue;
        u64* word = partials.weights[first_ + query][split] + self.lane / 4;
        monolane::send(word, as_bits(self.lane < 4 ? peaks_[i] : total), self.round);
      }
      if (self.lane < 4) state.factors[self.warp][self.lane] = factors;
    }
    sync_consumers();

    constexpr int QUERY_WORDS = SPLITS * VALUE_DIM / 2;
    const u32 own = self.operand_lane() / 4;
    u64* words = partials.means[0][split] + (first_ + own) * QUERY_WORDS + self.warp * 8 + self.lane % 4;
    UNROLL for (int eight = 0; eight < EIGHTS; ++eight) {
      if (eight > 0 && 8 * eight >= count_) break;
      const Pack<float, 2> factors = state.factors[eight][self.lane % 4];
      UNROLL for (int turn = 0; turn < VALUE_TURNS; ++turn) {
        if (!has_step<VALUE_DIM>(self, turn)) break;
        const Sums& sums = sums_[eight][turn];
        Pack<u32, LANE_ROWS> pairs;
        UNROLL for (int i = 0; i < LANE_ROWS; ++i) {
          pairs.at[i] = Fp16::pack(sums.at[2 * i] * factors.at[0], sums.at[2 * i + 1] * factors.at[1]);
        }
        const Operand means = to_operand(self.lane, pairs);
        if (8 * eight + own >= count_ || self.lane >= OPERAND_LANES) continue;
        UNROLL for (int half = 0; half < 2; ++half) {
          monolane::send(words + (8 * eight * QUERY_WORDS + turn * 64 + half * 4), means.at[half], self.round);
        }
      }
    }
  }

 private:
  static constexpr int TURN_VALUES = WARPS * STEP_COLUMNS;
  static constexpr int KEY_TURNS = ceil_div(KEY_DIM, TURN_VALUES);
  static constexpr int VALUE_TURNS = ceil_div(VALUE_DIM, TURN_VALUES);

  template <int DIM>
  static DEVICE bool has_step(const Consumer& self, int turn) {
    return (turn + 1) * TURN_VALUES <= DIM || turn * TURN_VALUES + self.warp * STEP_COLUMNS < DIM;
  }

  // Step 2, for the eight queries that have this warp's number.
  template <class Sees>
  DEVICE void weigh(const Consumer& self, float scale, Sees sees) {
    LatentScratch& state = scratch<LatentScratch>();
    Sums parts[WARPS];
    UNROLL for (int warp = 0; warp < WARPS; ++warp) parts[warp] = state.scores[self.warp][warp][self.lane];
    float weights[LANE_SUMS];
    UNROLL for (int i = 0; i < LANE_SUMS; ++i) {
      const auto two = [&](int warp) { return parts[warp].at[i] + parts[warp + 1].at[i]; };
      const float score = (two(0) + two(2)) + (two(4) + two(6));
      const bool seen = sees(8 * self.warp + self.lane % 4 * 2 + i % 2, self.lane / 4 + i / 2 * 8);
      weights[i] = seen ? score * scale : -INFINITE;
    }
    Pack<float, 2> fades;
    UNROLL for (int i = 0; i < 2; ++i) {
      float peak = peaks_[i];
      UNROLL for (int k = i; k < LANE_SUMS; k += 2) peak = fmaxf(peak, weights[k]);
      peak = lanes_max<4, LANES>(peak);
      fades.at[i] = fast_exp2(peaks_[i] - peak);
      peaks_[i] = peak;
      totals_[i] *= fades.at[i];
      UNROLL for (int k = i; k < LANE_SUMS; k += 2) totals_[i] += weights[k] = fast_exp2(weights[k] - peak);
    }
    Pack<u32, LANE_ROWS> pairs;
    UNROLL for (int i = 0; i < LANE_ROWS; ++i) pairs.at[i] = Half::pack(weights[2 * i], weights[2 * i + 1]);
    const Operand operand = to_operand(self.lane, pairs);
    if (self.lane < OPERAND_LANES) state.weights[self.warp][self.lane] = operand;
    if (self.lane < 4) state.fades[self.warp][self.lane] = fades;
  }

  u32 first_;
  u32 count_;
  Operand queries_[EIGHTS * KEY_TURNS];
  Sums sums_[EIGHTS][VALUE_TURNS] = {};
  float peaks_[2] = {NO_PEAK, NO_PEAK};  // these two are kept by the warps that weigh
  float totals_[2] = {};                 // of this lane's entries
};

}  // namespace monolane
