// Softmax-weighted sums of values, made in parts: online by each warp, then over an SM's warps, then over the splits.
// Scores are in base 2, and a peak is the largest so far. A part with nothing in it leaves every bit of the result
// unchanged.
//
// With an FP8 cache the products are in FP16 whatever the model's type, since one instruction widens two codes to that.
// The sums are then those of the bare codes, and blocks/attention.cuh applies the scales.
#pragma once

#include "exchange.cuh"
#include "pages.cuh"
#include "projection.cuh"

namespace monolane {

constexpr float NO_PEAK = -1e30f;  // finite, so that the difference of two is not NaN

// Two neighbouring dimensions of one query's output, not yet divided by the total.
struct Partial {
  float low;
  float high;
  float peak;
  float total;

  // A sink is a score with no value: it only adds to the total.
  DEVICE u32 normalised(float sink) const {
    const float all = total + fast_exp2(sink - peak);
    return Half::pack(fast_divide(low, all), fast_divide(high, all));
  }
};

// Adds two sums that were made under different peaks.
class Merger {
 public:
  const float peak;

  DEVICE Merger(float first_peak, float second_peak)
      : peak(fmaxf(first_peak, second_peak)),
        first_fade_(fast_exp2(first_peak - peak)),
        second_fade_(fast_exp2(second_peak - peak)) {}

  DEVICE float operator()(float first, float second) const { return fmaf(second_fade_, second, first_fade_ * first); }

 private:
  const float first_fade_;
  const float second_fade_;
};

template <long long OFFSET>
DEVICE float load_sink(const u8* weights, u32 head) {
  return OFFSET == ABSENT ? -INFINITE : load_value<OFFSET>(weights, head) * LOG2_E;
}

// The 16-bit type of the queries and of the softmax's weights.
template <bool FP8>
struct ScoreType : Half {};

template <>
struct ScoreType<true> : Fp16 {};

template <AttentionShape A>
struct Softmax {
  using Range = KvRange<A>;
  static constexpr int GROUP = Range::GROUP;
  static constexpr int SPLITS = Range::SPLITS;
  static constexpr int HEAD_VECS = A.head_dim / 8;
  static constexpr int CACHED_VECS = Range::CACHED_VECS;
  // The queries whose sums the warps merge at a time. More would take shared memory from the ring.
  static constexpr int MERGED_QUERIES = A.head_dim <= 64    ? 8
                                        : A.head_dim <= 128 ? (GROUP > 4 && !SMALL_SHARED ? 8 : 4)
                                                            : (SMALL_SHARED ? 2 : 4);

  static constexpr int STAGED_QUERIES = 4;  // whose sums fit in the place of a warp's eight queries

  using Factor = ScoreType<A.fp8>;
  using Query = Vec[HEAD_VECS + (A.fp8 ? 2 : 1)];  // the spare vecs spread the rows over the banks

  // One warp's sums for some queries, in shared memory.
  template <int QUERIES>
  struct Part {
    float rows[QUERIES][A.head_dim + 4];  // each is an output, its peak and its total

    DEVICE Partial at(int slot, int dimension) const {
      const float* row = rows[slot];
      return {row[dimension], row[dimension + 1], row[A.head_dim], row[A.head_dim + 1]};
    }
  };

  struct Scratch {
    union {
      Products products;
      Part<MERGED_QUERIES> parts[WARPS];
      Query all_queries[Range::HAS_BY_QUERY ? 8 * WARPS : 1];
    };
    Query queries[Range::TILE_QUERIES];
    Vec fresh[COLUMNS][2][HEAD_VECS];  // the keys and values of a span, each starting with its CACHED_VECS
    Vec gates[A.gated ? Range::TILE_QUERIES : 1][HEAD_VECS];
  };

  static DEVICE Part<STAGED_QUERIES>& staged(const Consumer& self) {
    static_assert(sizeof(Part<STAGED_QUERIES>) <= 8 * sizeof(Query));
    return *reinterpret_cast<Part<STAGED_QUERIES>*>(scratch<Scratch>().all_queries + 8 * self.warp);
  }

  struct Mail : CommonMail {
    VectorBox<A.heads * A.head_dim> attended;
    alignas(128) u64 qkv[COLUMNS][((A.gated ? 2 : 1) * A.heads + 2 * A.kv_heads) * A.head_dim / 2];
    alignas(128) u64 partials[COLUMNS][A.heads][SPLITS][A.head_dim + 4];  // FP32: an output, its peak and its total
  };

  // A matrix load takes two vecs of each of a block's positions. Of an odd number, the last load has one twice.
  static constexpr int LOADS = ceil_div(CACHED_VECS, 2);

  // Where a vec of a block's keys (half 0) or values lies, for one of the loads. The pass's own positions are not in
  // the copied page yet, so they come from `fresh`. So do those after them, which get no weight but could hold NaNs.
  static DEVICE const u8* find_vec(const u8* block, u32 start, Span span, int half, int load, int row, int vec) {
    constexpr int VEC_STRIDE = BLOCK_TOKENS * VEC_BYTES;
    if (CACHED_VECS % 2 == 1 && load == LOADS - 1) vec = 0;
    const bool is_fresh = start + row >= span.position;
    const u32 column = min(start + row - span.position, span.count - 1);
    const u8* first = is_fresh ? reinterpret_cast<const u8*>(&scratch<Scratch>().fresh[column][half][vec])
                               : block + (half * CACHED_VECS + vec) * VEC_STRIDE + row * VEC_BYTES;
    return first + load * (2 * (is_fresh ? VEC_BYTES : VEC_STRIDE));
  }

  // One warp's running sums for eight queries. Keys and values are the tensor core's 16 rows, and queries its columns.
  class OnlineSoftmax {
   public:
    // Adds the block that starts at position `start`. The `eight` queries are those from `query` on in the span.
    // Unless it is CAUSAL, they also see the span's later positions.
    template <bool CAUSAL>
    DEVICE void add(const Consumer& self, const u8* block, u32 start, const Range& range, const Query* eight, u32 query,
                    float scale) {
      const int lane = self.lane;
      Sums chains[2] = {};
      multiply_keys(chains, lane, eight[self.operand_lane() / 4], [&](int load) {
        return load_tile(lane, [&](int row, int vec) { return find_vec(block, start, range.span, 0, load, row, vec); });
      });
      float weights[LANE_SUMS];
      UNROLL for (int i = 0; i < LANE_SUMS; ++i) {
        const u32 own = range.span.position + min((query + lane % 4 * 2 + i % 2) / GROUP, range.span.count - 1);
        const u32 key = start + lane / 4 + i / 2 * 8;
        const u32 age = !CAUSAL && key > own && key <= range.last() ? key - own : own - key;  // huge if it is unseen
        weights[i] = age < range.window ? (chains[0].at[i] + chains[1].at[i]) * scale : -INFINITE;
      }
      UNROLL for (int i = 0; i < 2; ++i) {
        float peak = weights[i];
        UNROLL for (int k = i + 2; k < LANE_SUMS; k += 2) peak = fmaxf(peak, weights[k]);
        peak = fmaxf(peaks_[i], lanes_max<4, LANES>(peak));
        const float fade = fast_exp2(peaks_[i] - peak);
        peaks_[i] = peak;
        UNROLL for (int k = i; k < LANE_SUMS; k += 2) weights[k] = fast_exp2(weights[k] - peak);
        float total = weights[i];
        UNROLL for (int k = i + 2; k < LANE_SUMS; k += 2) total += weights[k];
        totals_[i] = fmaf(totals_[i], fade, total);
        UNROLL for (Sums& sums : sums_) { UNROLL for (int k = i; k < LANE_SUMS; k += 2) sums.at[k] *= fade; }
      }
      Pack<u32, LANE_ROWS> pairs;
      UNROLL for (int i = 0; i < LANE_ROWS; ++i) pairs.at[i] = Factor::pack(weights[2 * i], weights[2 * i + 1]);
      multiply_values(to_operand(lane, pairs), [&](int load) {
        const auto values = [&](int row, int vec) { return find_vec(block, start, range.span, 1, load, row, vec); };
        return load_tile_transposed(lane, values);
      });
    }

    // Until this, each lane has only the totals of its own keys.
    DEVICE OnlineSoftmax sum_totals() const {
      OnlineSoftmax summed = *this;
      UNROLL for (float& total : summed.totals_) total = lanes_sum<4, LANES>(total);
      return summed;
    }

    // One step of `merge_warps`, for all of its values.
    DEVICE void merge(const OnlineSoftmax& other) {
      UNROLL for (int i = 0; i < 2; ++i) {
        const Merger merger(peaks_[i], other.peaks_[i]);
        peaks_[i] = merger.peak;
        totals_[i] = merger(totals_[i], other.totals_[i]);
        UNROLL for (int step = 0; step < STEPS; ++step) {
          UNROLL for (int k = i; k < LANE_SUMS; k += 2) sums_[step].at[k] =
              merger(sums_[step].at[k], other.sums_[step].at[k]);
        }
      }
    }

    // Leaves the sums of `count` queries, from `first` on, in a `Part`.
    DEVICE void store(const Consumer& self, u32 first, u32 count, auto& part) const {
      UNROLL for (int i = 0; i < 2; ++i) {
        const u32 slot = self.lane % 4 * 2 + i - first;
        if (slot >= count) continue;
        if (self.lane < 4) {
          part.rows[slot][A.head_dim] = peaks_[i];
          part.rows[slot][A.head_dim + 1] = totals_[i];
        }
        UNROLL for (int step = 0; step < STEPS; ++step) {
          UNROLL for (int row = 0; row < LANE_ROWS; ++row) {
            const int dimension = A.fp8 ? 32 * (step / 2) + 2 * (self.lane / 4 + 8 * row) + step % 2
                                        : 16 * step + self.lane / 4 + 8 * row;
            if (CACHED_VECS % 2 == 0 || dimension < A.head_dim)
              part.rows[slot][dimension] = sums_[step].at[i + 2 * row];
          }
        }
      }
    }

   private:
    static constexpr int LOAD_STEPS = A.fp8 ? 2 : 1;  // the products that one load feeds
    static constexpr int STEPS = LOADS * LOAD_STEPS;

    struct Factors {
      Tile tile;
      Operand operands[LOAD_STEPS];
    };

    // Calls `use(index, load(index))` for each load. The loads run ahead, or each product would wait for its own.
    static DEVICE void for_each_load(auto load, auto use) {
      constexpr int AHEAD = MANY_REGISTERS ? smaller(4 / LOAD_STEPS, LOADS) : 1;
      decltype(load(0)) loaded[AHEAD];
      UNROLL for (int index = 0; index < AHEAD; ++index) loaded[index] = load(index);
      UNROLL for (int index = 0; index < LOADS; ++index) {
        use(index, loaded[index % AHEAD]);
        if (index + AHEAD < LOADS) loaded[index % AHEAD] = load(index + AHEAD);
      }
    }

    // In FP8 each vec is a step, and a lane has four neighbouring dimensions of it. It takes the same of the query.
    static DEVICE void multiply_keys(Sums (&chains)[2], int lane, const Query& query, auto load_keys) {
      if constexpr (A.fp8) {
        const Operand* fours = reinterpret_cast<const Operand*>(query) + lane % 4;
        const auto load = [&](int index) {
          return Factors{load_keys(index), {fours[8 * index], fours[8 * index + 4]}};
        };
        for_each_load(load, [&](int index, const Factors& codes) {
          UNROLL for (int vec = 0; vec < 2 && 2 * index + vec < CACHED_VECS; ++vec) {
            Tile keys;
            UNROLL for (int row = 0; row < LANE_ROWS; ++row) {
              const Pack<u32, 2> pairs = widen_fp8(codes.tile.at[vec * LANE_ROWS + row], false);
              keys.at[row] = pairs.at[0];
              keys.at[LANE_ROWS + row] = pairs.at[1];
            }
            Factor::accumulate(chains[vec], keys, codes.operands[vec]);
          }
        });
      } else {
        const u32* pairs = reinterpret_cast<const u32*>(query) + lane % 4;
        const auto load = [&](int step) { return Factors{load_keys(step), {{pairs[8 * step], pairs[8 * step + 4]}}}; };
        for_each_load(load, [&](int step, const Factors& keys) {
          Factor::accumulate(chains[step % 2], keys.tile, keys.operands[0]);
        });
      }
    }

    // The load transposes 16 bits at a time. So in FP8 a word has two dimensions of two positions, and one step takes
    // the load's even dimensions and the next its odd ones.
    DEVICE void multiply_values(Operand shares, auto load_values) {
      for_each_load(load_values, [&](int index, const Tile& loaded) {
        UNROLL for (int step = 0; step < LOAD_STEPS; ++step) {
          Tile values = loaded;
          if constexpr (A.fp8) {
            UNROLL for (u32& word : values.at) word = widen_fp8(word, true).at[step];
          }
          Factor::accumulate(sums_[LOAD_STEPS * index + step], values, shares);
        }
      });
    }

    Sums sums_[STEPS] = {};
    float peaks_[2] = {NO_PEAK, NO_PEAK};
    float totals_[2] = {};
  };

  // One after another, as a single warp can do it too.
  static DEVICE Partial merge_warps(int slot, int dimension) {
    Partial all{0, 0, NO_PEAK, 0};
    UNROLL for (const auto& part : scratch<Scratch>().parts) {
      const Partial next = part.at(slot, dimension);
      const Merger merger(all.peak, next.peak);
      all = {merger(all.low, next.low), merger(all.high, next.high), merger.peak, merger(all.total, next.total)};
    }
    return all;
  }

  static DEVICE void send_partial(Consumer& self, int column, int head, int split, int dimension, Partial partial) {
    u64* words = self.mail<Mail>().partials[column][head][split];
    send(words + dimension, as_bits(partial.low), self.round);
    send(words + dimension + 1, as_bits(partial.high), self.round);
    if (dimension > 0) return;
    send(words + A.head_dim, as_bits(partial.peak), self.round);
    send(words + A.head_dim + 1, as_bits(partial.total), self.round);
  }

  // All warps of the GPU share this. A team of lanes takes four dimensions of one query, with a lane for each split.
  template <int WIDTH, long long SINKS>
  static DEVICE void merge_splits(Consumer& self, const u8* weights, u32 window) {
    constexpr int TEAM = smaller(next_power_of_two(SPLITS), LANES);
    constexpr int TURNS = ceil_div(SPLITS, TEAM);
    constexpr int WARP_VALUES = 4 * LANES / TEAM;
    constexpr u32 VALUES = A.heads * A.head_dim;
    Mail& mail = self.mail<Mail>();
    ROLLED for (u32 first = WARP_VALUES * (self.warp * SMS + sm_index()); first < WIDTH * VALUES;
                first += WARP_VALUES * WARPS * SMS) {
      const u32 column = (first + self.lane / TEAM * 4) / VALUES;
      const u32 index = (first + self.lane / TEAM * 4) % VALUES;
      const Column owner = column_at<WIDTH>(self.launch, column % WIDTH);
      const Range range = Range::template of<WIDTH>(owner.job, window);
      const bool wanted = column < WIDTH && owner.live && range.is_split();
      if (!any_lane(wanted)) continue;

      const float sink = load_sink<SINKS>(weights, index / A.head_dim);
      const auto split_at = [&](int turn) { return turn * TEAM + self.lane % TEAM; };
      bool present[TURNS];
      UNROLL for (int turn = 0; turn < TURNS; ++turn) present[turn] =
          wanted && split_at(turn) < SPLITS && range.has(split_at(turn));
      Pack<u32, 2> words[3 * TURNS];  // for each turn: two pairs of dimensions, then the peak and the total
      receive(Wait::PARTIALS, self.round, words, [&](int i) {
        const u64* sent = mail.partials[column % WIDTH][index / A.head_dim][0] + split_at(i / 3) * (A.head_dim + 4);
        return Poll{present[i / 3], sent + (i % 3 == 2 ? A.head_dim : index % A.head_dim + i % 3 * 2)};
      });
      self.mark_wait(Phase::MERGE);

      float peak = NO_PEAK;
      UNROLL for (int turn = 0; turn < TURNS; ++turn) {
        if (present[turn]) peak = fmaxf(peak, as_float(words[3 * turn + 2].at[0]));
      }
      peak = lanes_max<1, TEAM>(peak);
      float sums[4] = {};
      float total = 0;
      UNROLL for (int turn = 0; turn < TURNS; ++turn) {
        const float fade = present[turn] ? fast_exp2(as_float(words[3 * turn + 2].at[0]) - peak) : 0;
        total = fmaf(fade, as_float(words[3 * turn + 2].at[1]), total);
        UNROLL for (int i = 0; i < 4; ++i) sums[i] = fmaf(fade, as_float(words[3 * turn + i / 2].at[i % 2]), sums[i]);
      }
      total = lanes_sum<1, TEAM>(total);
      UNROLL for (float& sum : sums) sum = lanes_sum<1, TEAM>(sum);
      const int member = self.lane % TEAM;
      const Partial partial = {member == 0 ? sums[0] : sums[2], member == 0 ? sums[1] : sums[3], peak, total};
      if (wanted && member < 2)
        send<WIDTH>(mail.attended, column, index + 2 * member, partial.normalised(sink), self.round);
      self.mark_work(Phase::MERGE);
    }
  }
};

}  // namespace monolane
