// The stream where there are no bulk copies (Ampere, Ada, CDNA3). Three warps take the chunks in turn. Each loads its
// next one into registers before it asks for room, so the registers lengthen the ring, which may be as short as a
// chunk.
//
// All three walk the whole list and arrive at every chunk's barrier. So none falls behind the consumers, and whatever
// those may assume of one producer holds for each.
#pragma once

#include "stream.cuh"

namespace monolane {

DEVICE void become_consumer() {}
DEVICE bool become_producer() { return warp_index() < WARPS + PRODUCERS; }

class Producer : public RingWriter {
 public:
  using RingWriter::RingWriter;

  template <class Parts>
  DEVICE void chunk_in_parts(u32 bytes, Parts parts, u32 /* unpaced_bytes */ = 0) {
    u8* to = place(bytes);
    // With half of the slots, the fastest warp cannot overwrite a `chunk_end` that the slowest has yet to read.
    if (cursor_.chunks - released_ == RING_SLOTS / 2) await_release();
    if (turn_ == 0) parts([&](u32 offset, const u8* from, u32 part_bytes) { copy(to + offset, from, part_bytes); });
    turn_ = turn_ == 0 ? PRODUCERS - 1 : turn_ - 1;
    const u32 slot = cursor_.chunks++ % RING_SLOTS;
    sync_warp();
    if (memory_lane() == 0) {
      shared().ring.chunk_end[slot] = used_;
      barrier_arrive(shared().ring.landed[slot]);
    }
  }

  // What this SM's consumers stored before they announced the pass, its own plain loads see.
  DEVICE bool await_pass() {
    if (announced_) return true;
    await_announcement();
    return !shared().pass.ends_launch();
  }

  DEVICE void end_pass() {
    sync_warp();
    if (memory_lane() == 0) barrier_arrive(shared().pass.streamed);
    start_over();
  }

 private:
  static constexpr int LOADS = 17;  // of each lane at a time: just over 16 KB for a wave, or half that for a warp
  static constexpr u32 LOAD_BYTES = LANES * VEC_BYTES;

  DEVICE void copy(u8* to, const u8* from, u32 bytes) {
    ROLLED for (u32 first = 0; first < bytes; first += LOADS * LOAD_BYTES) {
      const u32 mine = first + opaque(memory_lane()) * VEC_BYTES;
      Vec vecs[LOADS] = {};
      UNROLL for (int i = 0; i < LOADS; ++i) {
        if (mine + i * LOAD_BYTES < bytes) vecs[i] = load_once(from + mine + i * LOAD_BYTES);
      }
      while (is_full() && released_ != cursor_.chunks) await_release();
      UNROLL for (int i = 0; i < LOADS; ++i) {
        if (mine + i * LOAD_BYTES < bytes) *reinterpret_cast<Vec*>(to + mine + i * LOAD_BYTES) = vecs[i];
      }
    }
  }

  int turn_ = warp_index() - WARPS;  // chunks until this warp's
};

DEVICE void publish_barriers() {}

}  // namespace monolane
