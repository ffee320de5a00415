// The exact K highest of many scores that arise on all SMs. A tie goes to the lower index.
//
// It is a tournament. One SM takes a slice of eight times K candidates, finds the K-th by radix selection, and sends
// the winners on, in the order of their indices, to a slice of the next level. The last level has a single slice.
#pragma once

#include "exchange.cuh"

namespace monolane {

// There are at most MOST scores in a column.
template <int K, int MOST>
class TopK {
  static constexpr int SLICE = next_power_of_two(8 * K);
  static constexpr int HOLDERS = smaller(SLICE, CONSUMERS);  // threads, each with a run of candidates
  static constexpr int RUN = SLICE / HOLDERS;
  static constexpr int DIGIT_BITS = 8;
  static constexpr int DIGITS = 32 / DIGIT_BITS;
  static constexpr int BINS = 1 << DIGIT_BITS;

  static DEVICE constexpr int slices_for(int count) { return ceil_div(count, SLICE); }
  static DEVICE constexpr int winners_of(int count) { return count / SLICE * K + smaller(count % SLICE, K); }
  static DEVICE constexpr int all_slices(int count) {
    return slices_for(count) == 1 ? 1 : slices_for(count) + all_slices(winners_of(count));
  }

  // A score as a whole number of the same order, and then its index.
  struct alignas(16) Candidate {
    u64 key;
    u64 index;
  };

 public:
  struct Scratch {
    alignas(16) u32 counts[DIGITS][BINS];
    u32 warp_counts[WARPS];
  };

  // `chosen` depends on every candidate, so once it has arrived, all slices have been read and may be written again.
  struct Mail {
    alignas(128) Candidate slices[COLUMNS][all_slices(MOST) * SLICE];  // level after level
    alignas(128) u64 chosen[COLUMNS][ceil_div(K, 2) * 2];              // the indices, in rising order
  };

  static DEVICE void send_score(const Consumer& self, Mail& mail, int column, u32 index, float score) {
    const u32 bits = as_bits(score + 0.0f);  // which makes minus zero plain zero
    send_candidate(self, mail.slices[column], index, bits >> 31 ? ~bits : bits | 1u << 31, index);
  }

  // Plays this SM's slices. `count_of(column)` is that column's number of scores: none, or more than K. The SM that
  // finds a column's winners also calls `found(column, place, index)`.
  template <int WIDTH>
  static DEVICE void select(Consumer& self, Mail& mail, Scratch& room, auto count_of, auto found) {
    ROLLED for (int level = 0; level < levels_for(MOST); ++level) {
      ROLLED for (int column = 0; column < WIDTH; ++column) {
        u32 count = count_of(column);
        u32 first = 0;  // of the level's slices
        ROLLED for (int lower = 0; lower < level; ++lower) {
          first += slices_for(count);
          count = slices_for(count) > 1 ? winners_of(count) : 0;
        }
        const u32 slices = uniform(slices_for(count));
        const u32 own = (SMS - 1 - sm_index() + (COLUMNS - column) * (SMS / COLUMNS)) % SMS;
        ROLLED for (u32 slice = own; slice < slices; slice += SMS) {
          Candidate* boxes = mail.slices[column] + first * SLICE;
          self.spare_registers();
          play(self, room, boxes + slice * SLICE, min(count - slice * SLICE, u32(SLICE)),
               [&](u32 place, u32 key, u32 index) {
                 if (slices > 1) return send_candidate(self, boxes + slices * SLICE, slice * K + place, key, index);
                 send(mail.chosen[column] + place, index, self.round);
                 if (K % 2 != 0 && place == K - 1) send(mail.chosen[column] + K, 0, self.round);
                 found(column, place, index);
               });
        }
      }
    }
  }

 private:
  static DEVICE constexpr int levels_for(int count) {
    int levels = 1;
    for (; slices_for(count) > 1; count = winners_of(count)) ++levels;
    return levels;
  }

  // The candidates of a thread's run lie HOLDERS apart, so that a warp polls neighbouring words.
  static DEVICE void send_candidate(const Consumer& self, Candidate* level, u32 place, u32 key, u32 index) {
    Candidate& candidate = level[place / SLICE * SLICE + place % RUN * HOLDERS + place % SLICE / RUN];
    send(&candidate.key, key, self.round);
    send(&candidate.index, index, self.round);
  }

  // The keys whose first bits are above `prefix` win, and so do the first `tied` of those that have it.
  struct Threshold {
    u32 prefix = 0;
    u32 mask = 0;
    u32 tied;
  };

  // Calls `win(place, key, index)` for each of a slice's winners.
  static DEVICE void play(Consumer& self, Scratch& room, const Candidate* slice, u32 count, auto win) {
    sync_consumers();  // everyone is done with the room
    ROLLED for (int bin = self.thread(); bin < DIGITS * BINS; bin += CONSUMERS) room.counts[bin / BINS][bin % BINS] = 0;
    sync_consumers();
    const int held = int(count) - self.thread() * RUN;
    Pack<u32, 2> run[RUN];
    receive<true>(Wait::CANDIDATES, self.round, run,
                  [&](int i) { return Poll{i < held, &slice[i * HOLDERS + self.thread()].key}; });
    self.mark_wait(Phase::TOP_K);

    Threshold threshold{.tied = min(count, u32(K))};
    ROLLED for (int digit = 0; digit < DIGITS; ++digit) {
      const int shift = 32 - DIGIT_BITS * (digit + 1);
      UNROLL for (int i = 0; i < RUN; ++i) {
        const u32 key = run[i].at[0];
        if (i < held && (key & threshold.mask) == threshold.prefix)
          count_in_shared(&room.counts[digit][(key >> shift) % BINS]);
      }
      sync_consumers();
      if (narrow_down(self, room.counts[digit], shift, threshold)) break;
    }

    constexpr u32 ABOVE = 1 << 16;  // the two kinds are counted in the halves of one word
    const auto kind_of = [&](int i) {
      const u32 prefix = run[i].at[0] & threshold.mask;
      return i >= held || prefix < threshold.prefix ? 0 : prefix > threshold.prefix ? ABOVE : 1;
    };
    u32 counts = 0;
    UNROLL for (int i = 0; i < RUN; ++i) counts += kind_of(i);
    u32 before = sum_before(self.lane, counts);
    room.warp_counts[self.warp] = counts;
    sync_consumers();
    UNROLL for (int warp = 0; warp < WARPS; ++warp) before += warp < self.warp ? room.warp_counts[warp] : 0;
    UNROLL for (int i = 0; i < RUN; ++i) {
      const bool wins = kind_of(i) == ABOVE || (kind_of(i) == 1 && before % ABOVE < threshold.tied);
      if (wins) win(before / ABOVE + min(before % ABOVE, threshold.tied), run[i].at[0], run[i].at[1]);
      before += kind_of(i);
    }
    sync_consumers();
    self.mark_work(Phase::TOP_K);
  }

  // Every warp adds the digit of the K-th key to the threshold. Returns whether all keys that have it win.
  static DEVICE bool narrow_down(const Consumer& self, const u32* counts, int shift, Threshold& threshold) {
    constexpr int LANE_BINS = BINS / LANES;
    const int first = (LANES - 1 - self.lane) * LANE_BINS;  // the first lanes take the highest bins
    const auto mine = *reinterpret_cast<const Pack<u32, LANE_BINS>*>(counts + first);
    u32 all = 0;
    UNROLL for (const u32 count : mine.at) all += count;
    u32 above = sum_before(self.lane, all);
    u32 found = 0;  // from the high bits down: how many of the bin's keys win, whether all do, and the bin
    UNROLL for (int i = LANE_BINS - 1; i >= 0; --i) {
      const u32 wanted = threshold.tied - above;
      if (wanted - 1 < mine.at[i]) found = (2 * wanted + (wanted == mine.at[i])) * BINS + first + i;
      above += mine.at[i];
    }
    found = warp_max(found);
    threshold = {threshold.prefix | found % BINS << shift, ~0u << shift, found / (2 * BINS)};
    return found / BINS % 2;
  }
};

}  // namespace monolane
