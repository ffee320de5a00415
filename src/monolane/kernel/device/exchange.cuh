// The exchange between SMs. The data is its own flag: each 8-byte word holds 32 bits of payload and the tag of the
// round that sent it, so there is no fence, counter or reset. Tags start at 1 and never repeat within a launch.
#pragma once

#include "consumer.cuh"

namespace monolane {

// Vectors of 16-bit values, two a word, that every SM reads: [step][column][lane % 4][2], which is the order of the
// tensor core's operands. A narrow pass has room to spare, and fills it with replicas that spread the reads over L2.
template <int VALUES>
struct VectorBox {
  static_assert(REPLICAS <= COLUMNS);
  alignas(128) u64 words[COLUMNS * VALUES / 2];

  template <int WIDTH>
  DEVICE const u64* nearest() const {
    return words + (WIDTH == 1 ? u32(sm_index()) % REPLICAS * (VALUES / 2) : 0);
  }
};

constexpr int REDUCE_WORDS = 8;

// The mail is the global memory through which SMs pass values. Each block's `Mail` adds its own boxes to these, and the
// blocks use that further room in turn.
//
// A box may be written again only once all its readers are done. That needs no handshake: every reader's results go
// into a vector that the box's next writer has had to read whole.
struct CommonMail {
  VectorBox<HIDDEN> residual;
  alignas(128) u64 reductions[WARPS][2][SMS][REDUCE_WORDS];  // nothing stands between two of them, so they alternate
  VectorBox<larger(TAPS* HIDDEN, 4)> taps;                   // for a drafter. Always laid out as in a wide pass
  alignas(128) u64 held[COLUMNS][larger(HELD_WORDS, 2)];     // what one of its blocks leaves for a later one
  // What a connection (streams.cuh) sends first, while other SMs may still be reading the last block's boxes.
  VectorBox<(STREAMS > 1 ? HIDDEN : 4)> streams[STREAMS];
};

DEVICE u64 tagged(u32 payload, u32 tag) { return u64(tag) << 32 | payload; }
DEVICE u32 tag_of(u64 word) { return word >> 32; }

DEVICE void send(u64* word, u32 payload, u32 tag) { poke(word, tagged(payload, tag)); }

// The word that has a column's values at `index`, which is even, and `index + 1`.
template <int WIDTH>
DEVICE u32 word_of(int column, u32 index) {
  return (index / STEP_COLUMNS * WIDTH + column) * 8 + index % 8 + index / 8 % 2;
}

template <int WIDTH, int VALUES>
DEVICE void send(VectorBox<VALUES>& box, int column, u32 index, u32 pair, u32 tag) {
  UNROLL for (int replica = 0; replica < (WIDTH == 1 ? REPLICAS : 1); ++replica) {
    send(box.words + word_of<WIDTH>(column, index) + replica * (VALUES / 2), pair, tag);
  }
}

struct Poll {
  bool wanted;  // a pair that is not wanted reads as zeros
  const u64* words;

  DEVICE Pack<u64, 2> peek() const { return peek_two(words); }
};

DEVICE bool has_arrived(Pack<u64, 2> words, u32 tag) {
  return (tag_of(words.at[0]) == tag) & (tag_of(words.at[1]) == tag);
}

// What N polls found.
template <int N>
struct Peeked {
  Pack<u64, 2> words[N] = {};
};

// Polls once and does not wait, so that the answer can travel while the warp does something else.
template <int N, class Where>
DEVICE Peeked<N> peek_ahead(Where where) {
  Peeked<N> peeked;
  UNROLL for (int i = 0; i < N; ++i) {
    if (where(i).wanted) peeked.words[i] = where(i).peek();
  }
  return peeked;
}

// A whole warp waits for N pairs of neighbouring words a lane, all polled at once. `where(i)` gives the i-th pair's
// Poll. If that is so much that polling it again and again would crowd out the stream, SPARING waits for one missing
// pair between tries.
template <bool SPARING = false, int N, class Where>
DEVICE void receive(Wait what, u32 tag, Pack<u32, 2> (&payloads)[N], Where where, Peeked<N> early = {}) {
  static_assert(N <= 32, "`missing` has a bit for each");
  auto& words = early.words;
  u32 missing = 0;  // as bits. With a flag for each, the compiler runs out and waits for some loads before the others
  UNROLL for (int i = 0; i < N; ++i) {
    const bool unasked = tag_of(words[i].at[0]) == 0;  // which the compiler knows, unless there was an early poll
    missing |= u32(where(i).wanted && (unasked || !has_arrived(words[i], tag))) << i;
  }
  wait_until(what, [&] {
    UNROLL for (int i = 0; i < N; ++i) {
      if (missing >> i & 1) words[i] = where(i).peek();
    }
    UNROLL for (int i = 0; i < N; ++i) missing &= ~(u32(has_arrived(words[i], tag)) << i);
    if constexpr (!SPARING) return all_ready(missing == 0);
    if (!any_lane(missing != 0)) return true;
    int last = 0;
    UNROLL for (int i = 1; i < N; ++i) last = missing >> i & 1 ? i : last;
    wait_until(what, [&] { return all_ready(missing == 0 || has_arrived(where(last).peek(), tag)); });
    return false;
  });
  UNROLL for (int i = 0; i < N; ++i) payloads[i] = {u32(words[i].at[0]), u32(words[i].at[1])};
}

}  // namespace monolane
