// From a router's logits to the experts that each column goes through, and their weights.
#pragma once

#include "matvec.cuh"

namespace monolane {

// One of the experts that a column's token goes through.
struct Route {
  u32 expert;
  float weight;
};

enum class Scoring { SOFTMAX, SIGMOID, SQRT_SOFTPLUS };

// blocks/router.py explains the rule.
struct RouterSpec {
  int experts;
  int chosen;
  int stored;  // fewer than `experts` only in a benchmark
  Scoring scoring;
  bool normalised;
  float scale;
  long long selection_bias = ABSENT;  // FP32
  int groups;
  int chosen_groups;
  long long table = ABSENT;  // u32 [token, rank]
};

// A shared expert is the last, and always chosen. Its weight is 1, or if it is gated the sigmoid of one more logit.
enum class Sharing { NONE, WHOLE, GATED };

// With APART, the shared expert has a route but is not among those that a wide pass takes, since it runs on its own.
// `Room` is the scratch of the block's products.
template <RouterSpec S, Sharing SHARING, bool APART, class Room>
class Router {
  static constexpr bool SHARED = SHARING != Sharing::NONE;
  static constexpr bool GATED = SHARING == Sharing::GATED;
  static constexpr int LOGITS = S.experts + GATED;
  static constexpr int CHOSEN_EXPERTS = S.chosen + SHARED;
  static constexpr int QUADS = ceil_div(S.stored + SHARED, 4);

 public:
  static constexpr int PICKS = S.chosen;  // a shared expert's route follows theirs

  struct Scratch {
    Room products;
    Route routes[COLUMNS][CHOSEN_EXPERTS];
    // For a wide pass.
    Pack<u8, 4> places[COLUMNS][QUADS];   // by expert: 1 more than its index among the column's routes, or 0
    u16 taken[COLUMNS * CHOSEN_EXPERTS];  // the experts that any column goes through
    u32 taken_count;
  };

  struct Mail : CommonMail {
    alignas(128) u64 router[COLUMNS][ceil_div(LOGITS, 2) * 2];  // FP32 scores. For a softmax they are the logits
  };

  // Takes a row of the router's product.
  static DEVICE void send_logit(const Consumer& self, Output output) {
    u64* word = &self.mail<Mail>().router[output.column][output.row];
    const float score = GATED && output.row == ROUTED ? output.value : score_of(output.value);
    if (output.exists) send(word, as_bits(score), self.round);
    if (LOGITS % 2 != 0 && output.exists && output.row == LOGITS - 1) send(word + 1, 0, self.round);
  }

  // Waits for the logits, fills the scratch, and tells the producer.
  template <int WIDTH>
  static DEVICE void choose(Consumer& self, const u8* weights) {
    if (self.warp < WIDTH && self.is_live<WIDTH>(self.warp)) route<WIDTH>(self, weights);
    sync_consumers();
    if constexpr (WIDTH > 1) {
      if (self.warp == 0) list_taken(self);
      sync_consumers();
    }
    if (self.thread() == 0) barrier_arrive(shared().routed);
    if (self.launch.routes && block_index() == 0) report<WIDTH>(self);
    self.mark_work(Phase::ROUTER);
  }

  static DEVICE u8& place(int column, u32 expert) {
    return scratch<Scratch>().places[column][expert / 4].at[expert % 4];
  }

 private:
  static constexpr int ROUTED = S.experts;
  static constexpr int PAIRS = ceil_div(ROUTED, 2 * LANES);
  static constexpr int OWN = 2 * PAIRS;             // a lane has the scores of so many experts
  static constexpr float LEAST_TOTAL = 1e-20f;      // as in blocks/router.py
  static constexpr float LEAST_NORMAL = 0x1p-126f;  // keeps the root of zero from being zero times infinity

  static DEVICE u32 expert_of(const Consumer& self, int own) { return own / 2 * 2 * LANES + 2 * self.lane + own % 2; }

  static DEVICE float score_of(float logit) {
    if (S.scoring == Scoring::SOFTMAX) return logit;
    if (S.scoring == Scoring::SIGMOID) return sigmoid(logit);
    const float positive = softplus(logit);
    return positive * inverse_root(positive + LEAST_NORMAL);
  }

  // A score as a whole number of the same order, with its expert in place of its last bits; a tie goes to the lower.
  static constexpr u32 EXPERT_MASK = next_power_of_two(ROUTED) - 1;
  static DEVICE u32 key_of(u32 bits, u32 expert) {
    return ((bits >> 31 ? ~bits : bits | 1u << 31) | EXPERT_MASK) - expert;
  }
  static DEVICE float score_in(u32 key) { return as_float((key >> 31 ? key & ~(1u << 31) : ~key) & ~EXPERT_MASK); }

  // NaNs must not lead to an address outside the weights.
  static DEVICE u32 expert_in(u32 key) { return min(~key & EXPERT_MASK, ROUTED - 1u); }

  struct Picks {
    u32 best = 0;
    u32 mine = 0;  // lane r has the r-th best
  };

  // Of the warp's keys, in which 0 stands for none.
  static DEVICE Picks pick(const Consumer& self, const u32 (&keys)[OWN]) {
    Picks picks;
    u32 last = 0;
    UNROLL for (int rank = 0; rank < PICKS; ++rank) {
      u32 steps[2] = {};  // those down from the last pick wrap around, so the shortest of them is the largest number
      UNROLL for (int i = 0; i < OWN; ++i) steps[i % 2] = max(steps[i % 2], keys[i] - last);
      last += warp_max(max(steps[0], steps[1]));
      if (rank == 0) picks.best = last;
      if (rank == self.lane) picks.mine = last;
    }
    return picks;
  }

  // Lane r gets the route of rank r, here and in `by_scores`.
  static DEVICE Route by_softmax(const Consumer& self, const Pack<u32, 2>* logits) {
    u32 keys[OWN];
    UNROLL for (int i = 0; i < OWN; ++i) {
      keys[i] = expert_of(self, i) < ROUTED ? key_of(logits[i / 2].at[i % 2], expert_of(self, i)) : 0;
    }
    const Picks picks = pick(self, keys);
    const auto mass_of = [&](u32 key) {
      return key == 0 ? 0 : fast_exp2((score_in(key) - score_in(picks.best)) * LOG2_E);
    };
    float total = S.normalised ? mass_of(picks.mine) : 0;
    UNROLL for (int i = 0; i < OWN && !S.normalised; ++i) total += mass_of(keys[i]);
    total = lanes_sum<1, S.normalised ? next_power_of_two(PICKS) : LANES>(total);
    return {expert_in(picks.mine), fast_divide(mass_of(picks.mine), total)};
  }

  // What decides the choice beside the scores.
  struct Selection {
    float biases[OWN] = {};
    float first_bias = 0;  // expert 0's
    u32 listed = 0;        // in the table, for this lane's rank
  };

  static DEVICE Selection load_selection(const Consumer& self, const u8* weights) {
    Selection selection;
    if constexpr (S.table != ABSENT) {
      const u32 entry = shared().pass.tokens[self.warp] * PICKS + min(self.lane, PICKS - 1);
      selection.listed = load_constant<u32>(weights + S.table + 4 * entry);
    } else if constexpr (S.selection_bias != ABSENT) {
      const auto bias = [&](u32 expert) {
        return as_float(load_constant<u32>(weights + S.selection_bias + 4 * expert));
      };
      UNROLL for (int i = 0; i < OWN; ++i) selection.biases[i] = bias(min(expert_of(self, i), ROUTED - 1u));
      selection.first_bias = bias(0);
    }
    return selection;
  }

  static DEVICE Route by_scores(const Consumer& self, const Pack<u32, 2>* scores, const Selection& selection) {
    u32 expert = selection.listed;
    if constexpr (S.table == ABSENT) {
      u32 keys[OWN];
      UNROLL for (int i = 0; i < OWN; ++i) {
        // A key lacks its last bits. Biases are large and close together, so only their differences are added.
        const float biased = as_float(scores[i / 2].at[i % 2]) + (selection.biases[i] - selection.first_bias);
        keys[i] = expert_of(self, i) < ROUTED ? key_of(as_bits(biased), expert_of(self, i)) : 0;
      }
      if constexpr (S.groups > 1) keep_best_groups(self, keys);
      expert = expert_in(pick(self, keys).mine);
    }
    float score = 0;
    UNROLL for (int i = 0; i < OWN; ++i) {
      const u32 held = shuffle_xor(scores[i / 2].at[i % 2], self.lane ^ (expert / 2 % LANES));
      if (self.lane < PICKS && expert / (2 * LANES) * 2 + expert % 2 == i) score = as_float(held);
    }
    if (S.normalised) score = fast_divide(score, lanes_sum<1, next_power_of_two(PICKS)>(score) + LEAST_TOTAL);
    return {expert, S.scale * score};
  }

  // Takes away the keys of all groups but those whose two best have the highest sums.
  static DEVICE void keep_best_groups(const Consumer& self, u32 (&keys)[OWN]) {
    constexpr int SIZE = ROUTED / S.groups;
    u32 worth[S.groups];
    UNROLL for (int group = 0; group < S.groups; ++group) {
      const auto best_but = [&](u32 passed_over) {
        u32 best = 0;
        UNROLL for (int i = 0; i < OWN; ++i) {
          const bool may_be = i / 2 >= group * SIZE / (2 * LANES) && i / 2 * 2 * LANES < (group + 1) * SIZE;
          if (may_be && expert_of(self, i) / SIZE == group && keys[i] != passed_over) best = max(best, keys[i]);
        }
        return warp_max(best);
      };
      const u32 first = best_but(0);
      worth[group] = key_of(as_bits(score_in(first) + score_in(best_but(first))), group);
    }
    u32 kept = 0;  // a bit for each group
    UNROLL for (int group = 0; group < S.groups; ++group) {
      int ahead = 0;
      UNROLL for (const u32 other : worth) ahead += other > worth[group];
      kept |= u32(ahead < S.chosen_groups) << group;
    }
    UNROLL for (int i = 0; i < OWN; ++i) {
      if (!(kept >> min(expert_of(self, i) / SIZE, S.groups - 1u) & 1)) keys[i] = 0;
    }
  }

  // For the check. The warps have nothing else to do until the experts' first bytes land.
  template <int WIDTH>
  static DEVICE void report(Consumer& self) {
    if (self.warp >= WIDTH || !self.is_live<WIDTH>(self.warp) || self.lane >= PICKS) return;
    reported_choices<WIDTH>(self, self.warp)[self.lane] = scratch<Scratch>().routes[self.warp][self.lane].expert;
  }

  // A column's warp picks its experts. Every SM does so for itself, which saves an exchange.
  template <int WIDTH>
  static DEVICE void route(Consumer& self, const u8* weights) {
    const Selection selection = load_selection(self, weights);  // it arrives while the scores are on their way
    Pack<u32, 2> words[PAIRS + GATED];
    receive(Wait::ROUTER, self.round, words, [&](int pair) {
      if (pair == PAIRS) return Poll{true, self.mail<Mail>().router[self.warp] + ROUTED / 2 * 2};
      return Poll{expert_of(self, 2 * pair) < ROUTED, self.mail<Mail>().router[self.warp] + expert_of(self, 2 * pair)};
    });
    self.mark_wait(Phase::ROUTER);

    Route mine = S.scoring == Scoring::SOFTMAX ? by_softmax(self, words) : by_scores(self, words, selection);
    if constexpr (S.stored < ROUTED) mine.expert = mine.expert % (S.stored / PICKS) + self.lane * (S.stored / PICKS);
    if (self.lane < PICKS) scratch<Scratch>().routes[self.warp][self.lane] = mine;
    if constexpr (SHARED) {
      const auto weight = [&] { return GATED ? sigmoid(as_float(words[PAIRS + GATED - 1].at[ROUTED % 2])) : 1; };
      if (self.lane == PICKS) scratch<Scratch>().routes[self.warp][PICKS] = {S.stored, weight()};
    }
    if constexpr (WIDTH > 1) {
      ROLLED for (int first = 0; first < QUADS; first += LANES) {
        if (first + self.lane < QUADS) scratch<Scratch>().places[self.warp][first + self.lane] = {};
      }
      sync_warp();
      if (self.lane < CHOSEN_EXPERTS - APART)
        place(self.warp, self.lane < PICKS ? mine.expert : S.stored) = self.lane + 1;
    }
  }

  // One warp lists the experts that any column goes through, in the order of their numbers.
  static DEVICE void list_taken(const Consumer& self) {
    constexpr int LANE_QUADS = ceil_div(QUADS, LANES);
    static_assert(4 * LANE_QUADS <= 32, "`mine` has a bit for each of a lane's experts");
    Scratch& chosen = scratch<Scratch>();
    u32 mine = 0;
    u32 count = 0;
    UNROLL for (int i = 0; i < LANE_QUADS; ++i) {
      const int quad = self.lane * LANE_QUADS + i;
      u32 any = 0;
      UNROLL for (int column = 0; column < COLUMNS; ++column) {
        if (quad < QUADS && self.is_live<COLUMNS>(column)) any |= __builtin_bit_cast(u32, chosen.places[column][quad]);
      }
      UNROLL for (int k = 0; k < 4; ++k) {
        const u32 is_taken = (any >> 8 * k & 0xff) != 0;
        mine |= is_taken << (4 * i + k);
        count += is_taken;
      }
    }
    u32 before = sum_before(self.lane, count);
    UNROLL for (int i = 0; i < 4 * LANE_QUADS; ++i) {
      if (mine >> i & 1) chosen.taken[before++] = 4 * LANE_QUADS * self.lane + i;
    }
    chosen.taken_count = count;
  }
};

}  // namespace monolane
