// A warp's running softmax for 16 queries, in the registers in which the tensor cores leave their sums.
#pragma once

#include "pipeline.cuh"

namespace monolane {

// A lane has the rows lane / 4 and lane / 4 + 8. Of its scores, as of its sums, value 4j + 2h + i is of row h, and of
// column 8j + 2 (lane % 4) + i.
template <int KEYS, int VALUE_DIM>
struct OnlineSoftmax {
  static constexpr float NO_PEAK = -1e30f;  // finite, so that a row which has seen nothing gives no NaN

  float sums[VALUE_DIM / 2] = {};
  float peaks[2] = {NO_PEAK, NO_PEAK};
  float totals[2] = {};  // of this lane's columns

  // `positions` are those of the lane's two queries.
  static DEVICE void mask(float (&scores)[KEYS / 2], const int (&positions)[2], int first_key, u32 window) {
    const int own_first = first_key + lane_index() % 4 * 2;
    UNROLLED for (int i = 0; i < KEYS / 2; ++i) {
      const u32 age = positions[i / 2 % 2] - own_first - (i / 4 * 8 + i % 2);  // huge for a key in the future
      if (age >= window) scores[i] = as_float(0xff800000);
    }
  }

  // The same for a bit for each key of the tile.
  static DEVICE void mask(float (&scores)[KEYS / 2], const u32 (&allowed)[2][KEYS / 32]) {
    UNROLLED for (int i = 0; i < KEYS / 2; ++i) {
      const u32 own = allowed[i / 2 % 2][i / 16] >> lane_index() % 4 * 2;
      if (!(own >> (i / 4 % 4 * 8 + i % 2) & 1)) scores[i] = as_float(0xff800000);
    }
  }

  // Turns the scores into weights. The sums so far must then `fade`.
  DEVICE void exponentiate(float (&scores)[KEYS / 2], float scale, float (&fades)[2]) {
    UNROLLED for (int row = 0; row < 2; ++row) {
      float tops[2] = {scores[2 * row], scores[2 * row + 1]};
      UNROLLED for (int i = 2; i < KEYS / 4; ++i) tops[i % 2] =
          greater(tops[i % 2], scores[i / 2 * 4 + 2 * row + i % 2]);
      float top = greater(tops[0], tops[1]);
      top = greater(top, from_lane_xor(top, 1));
      top = greater(top, from_lane_xor(top, 2));
      const float peak = greater(peaks[row], top * scale);
      fades[row] = fast_exp2(peaks[row] - peak);
      peaks[row] = peak;
      totals[row] *= fades[row];
    }
    UNROLLED for (int i = 0; i < KEYS / 2; ++i) {
      scores[i] = fast_exp2(scores[i] * scale - peaks[i / 2 % 2]);
      totals[i / 2 % 2] += scores[i];
    }
    pin(scores);
  }

  static DEVICE void round_weights(u32 (&weights)[KEYS / 4], const float (&scores)[KEYS / 2]) {
    UNROLLED for (int i = 0; i < KEYS / 4; ++i) weights[i] = to_pair(scores[2 * i], scores[2 * i + 1]);
  }

  DEVICE void fade(const float (&fades)[2]) {
    if (!in_any_lane(fades[0] != 1 || fades[1] != 1)) return;
    UNROLLED for (int i = 0; i < VALUE_DIM / 2; ++i) sums[i] *= fades[i / 2 % 2];
  }

  DEVICE float total_of(int row) const {
    const float half = totals[row] + from_lane_xor(totals[row], 1);
    return half + from_lane_xor(half, 2);
  }

  // Whether this warp, one of a block's WARPS, is the one that gets the whole softmax of a unit of `QueryTiles`.
  template <int WARPS>
  DEVICE bool join_splits(const auto& arguments, const auto& unit, u32 warp) {
    if (from_first_lane(unit.splits) == 1) return true;
    constexpr int FOURS = VALUE_DIM / 8 + 1;  // a thread's sums, then its peaks and totals
    constexpr int UNIT_FOURS = WARPS * FOURS * LANES;
    constexpr int LAST = (FOURS - 1) * LANES;
    const int first = unit.index - unit.split;
    Four<float>* partial = arguments.partial_sums + first * UNIT_FOURS + warp * FOURS * LANES + lane_index();
    Four<float>* own = partial + unit.split * UNIT_FOURS;
    UNROLLED for (int i = 0; i < VALUE_DIM / 2; i += 4)
        own[i / 4 * LANES] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
    own[LAST] = {peaks[0], peaks[1], totals[0], totals[1]};
    if (!is_last_split(arguments.arrivals + first * WARPS + warp, unit.splits)) return false;

    *this = {};
    ROLLED for (int split = 0; split < unit.splits; ++split, partial += UNIT_FOURS) {
      const Four<float> theirs = load_from_l2(partial + LAST);
      float fades[2];
      float shares[2];
      UNROLLED for (int row = 0; row < 2; ++row) {
        const float peak = greater(peaks[row], theirs.at[row]);
        fades[row] = fast_exp2(peaks[row] - peak);
        shares[row] = fast_exp2(theirs.at[row] - peak);
        totals[row] = totals[row] * fades[row] + theirs.at[2 + row] * shares[row];
        peaks[row] = peak;
      }
      UNROLLED for (int i = 0; i < VALUE_DIM / 2; i += 4) {
        const Four<float> values = load_from_l2(partial + i / 4 * LANES);
        UNROLLED for (int j = 0; j < 4; ++j) sums[i + j] = sums[i + j] * fades[j / 2] + values.at[j] * shares[j / 2];
      }
    }
    return true;
  }
};

}  // namespace monolane
