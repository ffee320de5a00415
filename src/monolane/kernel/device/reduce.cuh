// A reduction combines one small struct from each lane of one warp on every SM. Each warp has reductions of its own.
#pragma once

#include "shards.cuh"

namespace monolane {

// A struct of 32-bit fields, and the same as words.
template <class T>
union AsWords {
  static constexpr int WORDS = sizeof(T) / 4;
  static_assert(sizeof(T) % 8 == 0 && WORDS <= REDUCE_WORDS);
  T value;
  u32 words[WORDS];
};

template <class T, int N>
struct Totals {
  T at[N] = {};
};

template <class T, int N>
DEVICE Totals<T, N> combine(Totals<T, N> a, Totals<T, N> b) {
  UNROLL for (int i = 0; i < N; ++i) a.at[i] += b.at[i];
  return a;
}

template <class T>
DEVICE T warp_reduce(T value) {
  ROLLED for (int mask = 1; mask < LANES; mask *= 2) {
    AsWords<T> other{value};
    UNROLL for (u32& word : other.words) word = shuffle_xor(word, mask);
    value = combine(value, other.value);
  }
  AsWords<T> all{value};
  UNROLL for (u32& word : all.words) word = uniform(word);
  return all.value;
}

// A whole warp counts one more reduction.
DEVICE u32 next_tag(u32& count) {
  const u32 tag = count + 1;
  sync_warp();
  count = tag;
  return tag;
}

// The order is fixed, so all get the same bits. `combine(a, b)` must equal `combine(b, a)`, and `T{}` change nothing.
template <class T>
DEVICE T shard_reduce(Consumer& self, T value, Phase phase) {
  constexpr int WORDS = AsWords<T>::WORDS;
  constexpr int PAIRS = WORDS / 2;
  constexpr int TURNS = ceil_div(SMS, LANES);
  const u32 tag = next_tag(shared().reductions[self.warp]);
  auto& reductions = self.mail<CommonMail>().reductions[self.warp][tag % 2];

  const AsWords<T> mine{warp_reduce(value)};
  // Spare lanes repeat the last word. Under a condition, ptxas would keep two registers for this store for ever.
  u32 own_word = mine.words[0];
  UNROLL for (int i = 1; i < WORDS; ++i) own_word = self.lane >= i ? mine.words[i] : own_word;
  send(&reductions[sm_index()][min(self.lane, WORDS - 1)], own_word, tag);
  self.mark_work(phase);

  Pack<u32, 2> pairs[TURNS * PAIRS];
  receive(Wait::REDUCTION, tag, pairs, [&](int i) {
    const int sm = i / PAIRS * LANES + self.lane;
    return Poll{sm < SMS, &reductions[0][0] + sm * REDUCE_WORDS + i % PAIRS * 2};
  });
  self.mark_wait(phase);
  T all{};
  UNROLL for (int turn = 0; turn < TURNS; ++turn) {
    AsWords<T> theirs{};
    UNROLL for (int i = 0; i < WORDS; ++i) theirs.words[i] = pairs[turn * PAIRS + i / 2].at[i % 2];
    if (turn * LANES + self.lane < SMS) all = combine(all, theirs.value);
  }
  return warp_reduce(all);
}

// The same over all shards. Each one's first SM passes its shard's result on.
template <class T>
DEVICE T all_reduce(Consumer& self, T value, Phase phase = Phase::SAMPLER) {
  const AsWords<T> ours{shard_reduce(self, value, phase)};
  if constexpr (SHARDS == 1) return ours.value;
  static_assert(SHARDS <= LANES);
  constexpr int WORDS = AsWords<T>::WORDS;
  const Launch& launch = self.launch;
  const u32 tag = next_tag(shared().shard_reductions[self.warp]);
  UNROLL for (int i = 0; i < WORDS; ++i) {
    if (sm_index() != 0 || self.lane != 0) continue;
    post(launch, ours.words[i], tag,
         [&](Inbox& inbox) { return &inbox.reductions[self.warp][tag % 2][shard_index(launch)][i]; });
  }

  Pack<u32, 2> pairs[WORDS / 2];
  const u64* words = own_inbox(launch).reductions[self.warp][tag % 2][self.lane % SHARDS];
  receive(Wait::SHARD_REDUCTION, tag, pairs, [&](int i) { return InboxPoll{self.lane < SHARDS, words + 2 * i}; });
  self.mark_wait(phase);
  AsWords<T> theirs{};
  UNROLL for (int i = 0; i < WORDS; ++i) theirs.words[i] = pairs[i / 2].at[i % 2];
  return warp_reduce(self.lane < SHARDS ? theirs.value : T{});
}

// Between two passes: lets every SM of the shard read the entries that the others have stored in their pages.
DEVICE void share_pages(Consumer& self) {
  if constexpr (SHARED_PAGES) {
    sync_consumers();
    if (self.warp != 0) return;
    fence_between_sms();
    shard_reduce(self, Totals<u32, 2>{}, Phase::SAMPLER);
    fence_between_sms();
  }
}

// A barrier of all shards' consumers, for where no vector shows that everyone is done with a box.
DEVICE void sync_all(Consumer& self) {
  sync_consumers();
  if (self.warp == 0) all_reduce(self, Totals<u32, 2>{});
  sync_consumers();
}

}  // namespace monolane
