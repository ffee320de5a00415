// The exchange between shards, be they on other GPUs or other groups of this one's SMs. It is that of exchange.cuh: a
// sender writes tagged words straight into every rank's inbox, and readers poll their own. There is no barrier.
#pragma once

#include "exchange.cuh"

namespace monolane {

// A block's outputs go to the slot of its round. A shard that sends those of round r has just received those of round
// r - D from all others, where D is the delay or else 1, and they sent these after reading round r - 2 D. So 2 D slots
// suffice. The head's merge follows no such receipt, and has a slot of its own. A reduction stands between two passes.
//
// A drafter may have up to two blocks in a row that send nothing, so it needs four slots for two sends to differ. With
// streams there may be three such blocks: a connection, and before it the two of the n-gram layer. That layer's lookup
// does send, but only from a few SMs, so it does not show that the other SMs have read the slot before.
constexpr u32 OUTPUT_SLOTS = DELAY > 0 ? 2 * DELAY : STREAMS > 1 ? 8 : HAS_DRAFTER ? 4 : 2;
constexpr u32 MERGE_SLOT = OUTPUT_SLOTS;

struct Inbox {
  alignas(128) u64 outputs[OUTPUT_SLOTS + 1][COLUMNS][SHARDS][HIDDEN];  // FP32
  alignas(128) u64 reductions[WARPS][2][SHARDS][REDUCE_WORDS];
};

DEVICE const Inbox& own_inbox(const Launch& launch) {
  return *launch.inboxes[u32(shard_index(launch)) / (SHARDS / RANKS)];
}

// Sends to every rank. `place(inbox)` gives the word.
template <class Place>
DEVICE void post(const Launch& launch, u32 payload, u32 tag, Place place) {
  UNROLL for (int rank = 0; rank < RANKS; ++rank) {
    u64* word = place(*launch.inboxes[rank]);
    RANKS == 1 ? poke(word, tagged(payload, tag)) : poke_system(word, tagged(payload, tag));
  }
}

struct InboxPoll {
  bool wanted;
  const u64* words;

  DEVICE Pack<u64, 2> peek() const { return RANKS == 1 ? peek_two(words) : peek_two_system(words); }
};

// One row of one column of what the shards send in a round.
struct Outputs {
  const Launch& launch;
  u32 round;
  u32 slot = round % OUTPUT_SLOTS;

  DEVICE void post(int column, u32 row, float value) const {
    const int shard = shard_index(launch);
    monolane::post(launch, as_bits(value), round,
                   [&](Inbox& inbox) { return &inbox.outputs[slot][column][shard][row]; });
  }

  // For the other shards' `row`, which is even, and the next.
  DEVICE auto polls(bool wanted, int column, u32 row) const {
    const int mine = shard_index(launch);
    const u64* words = &own_inbox(launch).outputs[slot][column][0][0] + row;
    return [=](int shard) { return InboxPoll{wanted && shard != mine, words + shard * HIDDEN}; };
  }

  // Waits for those. All shards add in the same order, with `own` in its place, and so get the same bits.
  DEVICE Pack<float, 2> sum(bool wanted, int column, u32 row, Pack<float, 2> own, Peeked<SHARDS> early = {}) const {
    const int mine = shard_index(launch);
    Pack<u32, 2> theirs[SHARDS];
    receive(Wait::OUTPUTS, round, theirs, polls(wanted, column, row), early);
    Pack<float, 2> sums = {};
    UNROLL for (int shard = 0; shard < SHARDS; ++shard) {
      UNROLL for (int i = 0; i < 2; ++i) sums.at[i] += shard == mine ? own.at[i] : as_float(theirs[shard].at[i]);
    }
    return sums;
  }

  // Both steps, for two rows in 16 bits.
  DEVICE u32 sum_of_pairs(bool wanted, int column, u32 row, u32 own) const {
    if (wanted) post(column, row, Half::low(own));
    if (wanted) post(column, row + 1, Half::high(own));
    const Pack<float, 2> sums = sum(wanted, column, row, {Half::low(own), Half::high(own)});
    return Half::pack(sums.at[0], sums.at[1]);
  }
};

}  // namespace monolane
