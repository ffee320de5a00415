// The stream: weights and cached pages flow from memory into a ring in shared memory for the whole answer. It waits
// for room in the ring, and for no activation but a router's choice.
//
// Each block lists its chunks once, in a `stream` function. The producer walks that list to copy them, and at the end
// the drain walks it to throw away what was copied for a pass that never came. Both have:
//   chunk_in_parts(bytes, parts)   the next chunk
//   await_pass()                   before whatever depends on the pass's tokens; false if the kernel is leaving
//   require_room<BYTES>()          fails to compile if the ring is too small for such a chunk
// The generated source includes stream_bulk.cuh or stream_plain.cuh, whichever has the card's Producer.
#pragma once

#include "consumer.cuh"

namespace monolane {

// Waits for the phase of `barriers` that belongs to this chunk.
DEVICE void wait_for_chunk(Wait what, Barrier (&barriers)[RING_SLOTS], u32 chunk) {
  wait_until(what, [&] { return barrier_passed(barriers[chunk % RING_SLOTS], chunk / RING_SLOTS % 2); });
}

// Every consumer warp takes every chunk, and gives it back once it has read its share.
DEVICE const u8* take_chunk(Consumer& self, u32 bytes) {
  const u8* chunk = self.ring.place(bytes);
  wait_for_chunk(Wait::CHUNK, shared().ring.landed, self.ring.chunks);
  return chunk;
}

DEVICE void release_chunk(Consumer& self) {
  sync_warp();
  if (self.lane == 0) barrier_arrive(shared().ring.released[self.ring.chunks % RING_SLOTS]);
  ++self.ring.chunks;
}

// What both kinds of Producer keep track of.
class RingWriter {
 public:
  static constexpr bool COPIES = true;
  const Launch& launch;
  MemoryCursor memory;
  bool urgent = false;  // everything waits for the next chunks, and no exchange would wait behind them

  DEVICE RingWriter(const Launch& launch, u32 ring_bytes) : launch(launch), cursor_{ring_bytes} {}

  // The one place where the stream must wait for the arithmetic: only the router knows which experts come next.
  DEVICE void await_routes() {
    wait_until(Wait::ROUTES, [&] { return barrier_passed(shared().routed, routings_ % 2); });
    ++routings_;
  }

 protected:
  DEVICE u8* place(u32 bytes) {
    const u32 before = cursor_.offset;
    u8* to = cursor_.place(bytes);
    used_ += cursor_.offset == before + bytes ? bytes : cursor_.ring_bytes - before + bytes;
    return to;
  }

  // Whether the chunk that was placed last would overwrite one that may still be in use.
  DEVICE bool is_full() const { return used_ - freed_ > cursor_.ring_bytes; }

  DEVICE void await_release() {
    RingState& ring = shared().ring;
    wait_for_chunk(Wait::RING_ROOM, ring.released, released_);
    freed_ = ring.chunk_end[released_++ % RING_SLOTS];
  }

  // The first weights of a pass are copied while the last one's tokens are still being chosen. Only pages need to wait.
  DEVICE void await_announcement() {
    wait_until(Wait::NEXT_PASS, [&] { return barrier_passed(shared().pass.announced, passes_ % 2); });
    announced_ = true;
  }

  DEVICE void start_over() {
    ++passes_;
    memory = {};
    urgent = announced_ = false;
  }

  RingCursor cursor_;
  u32 released_ = 0;  // chunks; all of these counts may wrap
  u32 used_ = 0;      // bytes of the ring, with what was skipped at its end
  u32 freed_ = 0;
  u32 passes_ = 0;
  u32 routings_ = 0;
  bool announced_ = false;  // this pass
};

template <class Reader>
DEVICE void whole_chunk(Reader& reader, const u8* from, u32 bytes) {
  reader.chunk_in_parts(bytes, [&](auto copy) { copy(0, from, bytes); });
}

// Takes the chunks that the producer copied before it learnt of the end, so that none is in flight at exit.
struct Drain {
  static constexpr bool COPIES = false;
  Consumer& self;

  template <class Parts>
  DEVICE void chunk_in_parts(u32 bytes, Parts, u32 /* unpaced_bytes */ = 0) {
    take_chunk(self, bytes);
    release_chunk(self);
  }

  DEVICE bool await_pass() const { return false; }

  template <u32 BYTES>
  static DEVICE void require_room() {}
};

}  // namespace monolane
