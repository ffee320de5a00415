// A warp's share of a product's input: from the exchange into registers, as the tensor core's operands.
//
// With a norm, the values are multiplied by its gains, and their squares are summed in an order that both widths can
// follow: every eighth step in turn, then those eight sums as a tree, then the four lanes that share a step.
//
// The norm's division comes after the product. FP16 has too little range for a value times its gain, so there each
// warp first scales its values by a power of two that suits their size, and takes it out of its sums again.
#pragma once

#include "exchange.cuh"
#include "projection.cuh"

namespace monolane {

// In place of a box: an input that this SM has made itself, in shared memory.
struct LocalInput {
  const u32* pairs;
  u32 column_pairs = 0;  // from one column of a wide pass to the next
};

template <Projection P>
class Inputs {
  using T = Tiling<P>;
  using F = Format<P.coding>;

 public:
  // In the order of the format's steps.
  DEVICE Operand operator[](int step) const { return steps_[step]; }

  // What a row of ones would give for a group, in this lane's two columns. The zero point is taken off with it.
  DEVICE float ones(int group, int column) const { return ones_[group][column]; }

  // The factor that takes that power of two out of the sums in this lane's two columns.
  DEVICE float unscale(int column) const { return SCALES_VALUES ? unscale_[column] : 1; }

  // Waits for the window that starts at chunk `window`. Returns the sum of the squares in this lane's column.
  template <int WIDTH>
  DEVICE float gather(Consumer& self, const u8* weights, const u64* box, u32 tag, int window) {
    const float squares =
        WIDTH == 1 ? gather_narrow(self, weights, box, tag, window) : gather_wide(self, weights, box, tag, window);
    if (F::ZERO_POINTS) sum_groups();
    return P.norm == ABSENT ? 0 : lanes_sum<1, 4>(squares);
  }

  DEVICE void take(const Consumer& self, LocalInput input, int window) {
    static_assert(P.norm == ABSENT, "the values are used as they are");
    const u32* own = input.pairs + self.operand_lane() / 4 * input.column_pairs + self.lane % 4;
    UNROLL for (int step = 0; step < T::STEPS; ++step) {
      const u32 column = T::column_of(window, self.warp, step);
      UNROLL for (int half = 0; half < 2; ++half) {
        half_at(step, half) = T::has_column(column) ? prepared(own[column / 2 + 4 * half], 0, 1) : 0;
      }
    }
    if (F::ZERO_POINTS) sum_groups();
  }

 private:
  static constexpr bool SCALES_VALUES = P.norm != ABSENT && EXPONENT_BIAS < 127;

  // The power of two that brings the length of a column's values in this warp to between 8 and 16, so that no gain
  // below 4,096 can overflow. `squares` is this lane's part of the squared length.
  template <int WIDTH>
  DEVICE float choose_scale(const Consumer& self, float squares) {
    if (!SCALES_VALUES) return 1;
    const int exponent = 3 - ((int(as_bits(lanes_sum<1, 4>(squares)) >> 23 & 0xff) - 127) >> 1);
    const float inverse = as_float((127 - exponent) << 23);
    UNROLL for (int i = 0; i < 2; ++i) {
      const int holder = 4 * (self.lane % 4 * 2 + i);  // a lane that has the values of the sums' column
      unscale_[i] = WIDTH == 1 ? inverse : shuffle_xor(inverse, self.lane ^ holder);
    }
    return as_float((127 + exponent) << 23);
  }

  // Of the step at `column + further`. The second part is a constant, which then needs no register for its address.
  static DEVICE Operand load_gains(const Consumer& self, const u8* weights, u32 column, int further = 0) {
    if (P.norm == ABSENT || !T::has_column(column + further)) return {};
    const u8* gains = weights + P.norm + (2 * column + self.lane % 4 * 4) + 2 * further;
    return {load_constant<u32>(gains), load_constant<u32>(gains + VEC_BYTES)};
  }

  // A pair of values as the tensor core is to get them.
  static DEVICE u32 prepared(u32 values, u32 gains, float scale) {
    if (SCALES_VALUES) {
      return Half::pack(Half::low(values) * scale * Half::low(gains), Half::high(values) * scale * Half::high(gains));
    }
    if (P.norm != ABSENT) values = Half::multiply(values, gains);
    return T::SCALED && INPUT_EXPONENT > 0 ? Half::multiply(values, INPUT_FACTORS) : values;
  }

  // Where half of a step, as it arrives, belongs among the halves of the format's steps. The order only swaps halves,
  // so it is its own inverse.
  static DEVICE constexpr int place_of(int step, int half) { return F::eight_of(step, half); }

  DEVICE void sum_groups() {
    constexpr u32 ONES = 0x00010001;  // a code of 1, as unpacking leaves it
    Tile ones = {};
    ones.at[0] = ones.at[LANE_ROWS] = ONES;  // in each lane's first row
    Sums sums[GROUPS] = {};
    UNROLL for (int step = 0; step < T::STEPS; ++step) {
      Half::accumulate(sums[step / T::GROUP_STEPS], ones, steps_[step]);
    }
    UNROLL for (int i = 0; i < 2 * GROUPS; ++i) ones_[i / 2][i % 2] = F::ONES_FACTOR * sums[i / 2].at[i % 2];
  }

  // Where a wide pass has eight columns, the lanes poll eight steps. Shared memory then hands each step to all.
  DEVICE float gather_narrow(Consumer& self, const u8* weights, const u64* box, u32 tag, int window) {
    constexpr int LOADS = ceil_div(T::STEPS, 8);
    const auto step_of = [&](int load) { return u32(8 * load + self.operand_lane() / 4); };
    const auto exists = [&](int load) { return T::STEPS % 8 == 0 || step_of(load) < T::STEPS; };
    const auto column_of = [&](int load) { return T::column_of(window, self.warp, step_of(load)); };
    Operand gains[LOADS] = {};
    UNROLL for (int load = 0; load < LOADS; ++load) {
      if (exists(load)) gains[load] = load_gains(self, weights, column_of(load));
    }
    Operand values[LOADS];
    receive(Wait::VECTOR, tag, values, [&](int load) {
      return Poll{exists(load) && T::has_column(column_of(load)), box + column_of(load) / 2 + self.lane % 4 * 2};
    });

    auto& staged = scratch<NarrowProducts<P.batch_turns>>().inputs[self.warp];
    const auto squares = [&] {
      float sum = 0;
      UNROLL for (const Operand& some : values) sum = add_squares(sum, some);
      return lanes_sum<4, OPERAND_LANES>(sum);
    };
    const float early_squares = SCALES_VALUES ? squares() : 0;  // otherwise their shuffles need not delay the staging
    const float scale = choose_scale<1>(self, early_squares);
    UNROLL for (int load = 0; load < LOADS; ++load) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const int place = place_of(step_of(load) % 2, half);
        staged[step_of(load) / 2][self.lane % 4].at[place / 2].at[place % 2] =
            prepared(values[load].at[half], gains[load].at[half], scale);
      }
    }
    sync_warp();
    UNROLL for (int step = 0; step < T::STEPS; step += 2) {
      const Pack<Operand, 2> two = staged[step / 2][self.lane % 4];
      steps_[step] = two.at[0];
      steps_[step + 1] = two.at[1];
    }
    return P.norm == ABSENT || SCALES_VALUES ? early_squares : squares();
  }

  // Under a full stream every trip to L2 takes microseconds. So where the registers allow, all values are polled at
  // once, and the gains wait in L1 until those have come.
  DEVICE float gather_wide(Consumer& self, const u8* weights, const u64* box, u32 tag, int window) {
    // Polls in flight take four registers each. Values that are used as they come go on holding all four.
    constexpr bool AS_THEY_COME = P.norm == ABSENT && !T::SCALED;
    constexpr int MOST_LOADS = !MANY_REGISTERS ? 8 : T::STEPS > WINDOW_STEPS ? 12 : AS_THEY_COME ? 16 : WINDOW_STEPS;
    constexpr int LOADS = ceil_div(T::STEPS, ceil_div(T::STEPS, MOST_LOADS));
    const u32 column = T::column_of(window, self.warp, 0);
    const bool live = self.is_live<COLUMNS>(self.operand_lane() / 4);
    if (const u32 ahead = T::column_of(window, self.warp, 2 * self.lane); MANY_REGISTERS && P.norm != ABSENT) {
      if (2 * self.lane < T::STEPS && T::has_column(ahead)) prefetch_to_l1(weights + P.norm + 2 * ahead);
    }
    float squares[8] = {};
    UNROLL for (int first = 0; first < T::STEPS; first += LOADS) {
      Operand values[LOADS];
      const u64* mine = box + column * (COLUMNS / 2) + 2 * self.operand_lane();
      receive<true>(Wait::VECTOR, tag, values, [&](int load) {
        const bool wanted = live && first + load < T::STEPS && T::has_column(column + T::column_of(0, 0, first + load));
        return Poll{wanted, mine + T::column_of(0, 0, first + load) * (COLUMNS / 2)};
      });
      UNROLL for (int load = 0; load < smaller(LOADS, T::STEPS - first); ++load) {
        UNROLL for (int half = 0; half < 2; ++half) {
          const u32 pair = values[load].at[half];
          half_at(first + load, half) = P.norm == ABSENT ? prepared(pair, 0, 1) : pair;  // frees the poll's registers
        }
        squares[(first + load) % 8] = add_squares(squares[(first + load) % 8], values[load]);
      }
    }
    const float sum = ((squares[0] + squares[1]) + (squares[2] + squares[3])) +
                      ((squares[4] + squares[5]) + (squares[6] + squares[7]));
    const float scale = choose_scale<COLUMNS>(self, sum);
    UNROLL for (int step = 0; step < T::STEPS && P.norm != ABSENT; ++step) {
      const Operand gains = load_gains(self, weights, column, T::column_of(0, 0, step));
      UNROLL for (int i = 0; i < 2; ++i) half_at(step, i) = prepared(half_at(step, i), gains.at[i], scale);
    }
    return sum;
  }

  DEVICE u32& half_at(int step, int half) { return steps_[place_of(step, half) / 2].at[place_of(step, half) % 2]; }

  static constexpr int GROUPS = T::STEPS / T::GROUP_STEPS;

  Operand steps_[T::STEPS];
  float ones_[GROUPS][2] = {};
  float unscale_[2] = {};
};

}  // namespace monolane
