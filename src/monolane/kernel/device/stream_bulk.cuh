// The stream where there are bulk copies (Hopper, Blackwell): one thread starts them, at an even pace.
#pragma once

#include "stream.cuh"

namespace monolane {

// Registers change hands between groups of four warps, which is all that two of the last four are there for.
constexpr int CONSUMER_REGISTERS = 216;
constexpr int PRODUCER_REGISTERS = 72;

DEVICE void become_consumer() { claim_registers<CONSUMER_REGISTERS>(); }

// Whether this thread, which is no consumer, fills the ring.
DEVICE bool become_producer() {
  yield_registers<PRODUCER_REGISTERS>();
  return thread_index() == CONSUMERS;
}

class Producer : public RingWriter {
 public:
  using RingWriter::RingWriter;

  // `parts(copy)` calls `copy(offset, from, bytes)` for each part of the chunk. The pace does not count its
  // `unpaced_bytes`: they stand for what L2 has already, or for bandwidth that other SMs leave unused.
  template <class Parts>
  DEVICE void chunk_in_parts(u32 bytes, Parts parts, u32 unpaced_bytes = 0) {
    u8* to = place(bytes);
    while (is_full() || cursor_.chunks - released_ == RING_SLOTS) await_release();
    keep_pace(bytes - unpaced_bytes);
    const u32 slot = cursor_.chunks++ % RING_SLOTS;
    Barrier& landed = shared().ring.landed[slot];
    expect_bytes(landed, bytes);
    parts([&](u32 offset, const u8* from, u32 part_bytes) { bulk_copy(to + offset, from, part_bytes, landed); });
    shared().ring.chunk_end[slot] = used_;
  }

  DEVICE bool await_pass() {
    if (announced_) return true;
    await_announcement();
    fence_before_copies();  // the last pass's keys, values and state, which this SM's consumers stored
    return !shared().pass.ends_launch();
  }

  DEVICE void end_pass() {
    barrier_arrive(shared().pass.streamed);
    start_over();
  }

 private:
  // Spaces copies evenly: bursts fill the memory's queues, and exchanges then wait behind them. It goes by time, since
  // under this kernel an H200's SMs run a tenth below the clock that it reports.
  DEVICE void keep_pace(u32 bytes) {
    u32 now_ns;
    wait_until(Wait::PACE, [&] { return (now_ns = clock_ns()) - last_ns_ >= gap_ns_; });
    last_ns_ = now_ns - min(now_ns - last_ns_ - gap_ns_, gap_ns_);  // at most one late copy is made up for
    const Pace& pace = launch.pace;
    const bool drafted = HAS_DRAFTER && shared().pass.spans[0].count > 1;
    gap_ns_ = u64(bytes) * (urgent ? pace.urgent_ns_per_mb : drafted ? pace.drafted_ns_per_mb : pace.ns_per_mb) >> 20;
  }

  u32 last_ns_ = 0;
  u32 gap_ns_ = 0;
};

DEVICE void publish_barriers() { fence_before_copies(); }

}  // namespace monolane
