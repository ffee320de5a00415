// One thread on each SM that puts a time limit on every wait, so that a fault is an error and never a hung GPU.
#pragma once

#include "shared.cuh"

namespace monolane {

// Says what each warp of this SM last waited for, and ends the launch. The top bit marks the report.
DEVICE void report_stuck(const Launch& launch) {
  static_assert(THREADS / LANES * WAIT_BITS < 64);
  u64 waits = 1ull << 63;
  for (int warp = 0; warp < THREADS / LANES; ++warp)
    waits |= u64(peek_shared(&shared().waits[warp])) << WAIT_BITS * warp;
  poke_system(launch.signal(Signal::STUCK) + block_index(), waits);
  trap();
}

// It also fetches the host's request to stop, since a read of host memory takes microseconds that no one else has.
DEVICE void keep_watch(const Launch& launch) {
  constexpr u32 ROUND_NS = 10000;  // how much later than the others it may leave
  Shared& s = shared();
  u32 pass = 0;
  u64 deadline_ns = clock_ns() + launch.timeout_ns;
  wait_until(Wait::NOTHING, [&] {
    sleep_ns(ROUND_NS);
    if (block_index() == 0) poke_shared(&s.asked, u32(peek_system(launch.signal(Signal::STOP))));
    if (RANKS > 1 && block_index() == 0 && peek_system(launch.signal(Signal::ABORT))) trap();
    if (const u32 latest = peek_shared(&s.pass.number); latest != pass) {
      pass = latest;
      deadline_ns = clock_ns() + launch.timeout_ns;
    }
    if (clock_ns() > deadline_ns) report_stuck(launch);
    return peek_shared(&s.consumers_done) && peek_shared(&s.producer_done);
  });
}

}  // namespace monolane
