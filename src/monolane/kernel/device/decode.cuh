// The kernel: one block on each SM, running pass after pass until an answer ends or the host wants the GPU back.
//
// The generated source defines the model's constants before it includes this file, and after it a Program: a Repeat
// of the model's blocks. A block has the size of its weights, `stream` (see stream.cuh) and `run`.
#pragma once

#include "attention.cuh"
#include "deltanet.cuh"
#include "ends.cuh"
#include "experts.cuh"
#include "mlp.cuh"
#include "turnover.cuh"
#include "watchdog.cuh"

namespace monolane {

template <class Block>
DEVICE const u8* step_over(const u8*& weights) {
  weights += Block::BYTES;
  return weights - Block::BYTES;
}

template <int WIDTH, class Block>
DEVICE void run_next(Consumer& self, const u8*& weights) {
  self.forget_addresses();
  Block::template run<WIDTH>(self, step_over<Block>(weights));
}

// Blocks in a row, COUNT times over. Their weights lie in memory in that same order.
template <int COUNT, class... Blocks>
struct Repeat {
  static constexpr long long BYTES = COUNT * (Blocks::BYTES + ...);

  template <class Reader>
  static DEVICE bool stream(Reader& reader, const u8* weights) {
    ROLLED for (int i = 0; i < COUNT; ++i) {
      if (!(Blocks::stream(reader, step_over<Blocks>(weights)) && ...)) return false;
    }
    return true;
  }

  template <int WIDTH>
  static DEVICE void run(Consumer& self, const u8* weights) {
    ROLLED for (int i = 0; i < COUNT; ++i) { (run_next<WIDTH, Blocks>(self, weights), ...); }
  }
};

// COUNT layers of two blocks, of which the last layer starts with another. It holds one copy of the Second's code.
template <int COUNT, class First, class OtherFirst, class Second>
struct Hybrid {
  static constexpr long long BYTES = (COUNT - 1) * First::BYTES + OtherFirst::BYTES + COUNT * Second::BYTES;

  template <class Reader>
  static DEVICE bool stream(Reader& reader, const u8* weights) {
    ROLLED for (int i = 1; i <= COUNT; ++i) {
      const bool goes_on = i < COUNT ? First::stream(reader, step_over<First>(weights))
                                     : OtherFirst::stream(reader, step_over<OtherFirst>(weights));
      if (!goes_on || !Second::stream(reader, step_over<Second>(weights))) return false;
    }
    return true;
  }

  template <int WIDTH>
  static DEVICE void run(Consumer& self, const u8* weights) {
    ROLLED for (int i = 1; i <= COUNT; ++i) {
      opaque_uniform(i) < COUNT ? run_next<WIDTH, First>(self, weights) : run_next<WIDTH, OtherFirst>(self, weights);
      run_next<WIDTH, Second>(self, weights);
    }
  }
};

template <class Program>
DEVICE const u8* weights_of(const Launch& launch) {
  return launch.weights + local_shard() * Program::BYTES;
}

template <class Program>
DEVICE void consume(const Launch& launch) {
  PassState& pass = shared().pass;
  Consumer self{launch};
  while (true) {
    if (self.thread() == 0) {
      poke_shared(&pass.number, pass.number + 1);
      barrier_arrive(pass.announced);
    }
    if (pass.leaves()) break;
    self.cache_layer = self.state_layer = 0;
    if (launch.job_count == 1 && pass.stretches[0].count == 1) {
      Program::template run<1>(self, weights_of<Program>(launch));
    } else {
      self.live = live_columns(launch);
      Program::template run<COLUMNS>(self, weights_of<Program>(launch));
    }
    self.forget_addresses();
    turn_over(self);
  }

  Drain drain{self};
  Program::stream(drain, weights_of<Program>(launch));
  sync_consumers();
  if (self.thread() != 0) return;
  poke_shared(&shared().consumers_done, 1u);
  if (block_index() == 0) poke_system(launch.signals + LEAVE_SIGNAL, pass.leaves());
  for (int i = 0; i < 2 * int(Phase::COUNT) && PROFILED; ++i) {
    launch.profile[block_index() * 2 * int(Phase::COUNT) + i] += shared().phase_ns[i / 2][i % 2];
  }
}

DEVICE void initialise(const Launch& launch) {
  Shared& s = shared();
  for (int slot = 0; slot < RING_SLOTS; ++slot) {
    barrier_init(s.ring.landed[slot], PRODUCERS);
    barrier_init(s.ring.released[slot], WARPS);
  }
  barrier_init(s.routed, 1);
  s.pass = {};
  barrier_init(s.pass.announced, 1);
  barrier_init(s.pass.streamed, PRODUCERS);
  for (int job = 0; job < launch.job_count; ++job) {
    s.pass.stretches[job] = {u32(launch.jobs[job].position), 1};
    s.pass.tokens[job << launch.column_bits] = launch.jobs[job].token;
  }
  for (u32& invalid : s.logits_invalid) invalid = false;
  for (u32& length : s.refuted_match) length = 0;
  for (Wait& wait : s.waits) wait = Wait::NOTHING;
  for (auto& phase : s.phase_ns) phase[0] = phase[1] = 0;
  s.asked = false;
  s.consumers_done = false;
  s.producer_done = false;
  publish_barriers();
}

template <class Program>
DEVICE void decode(const Launch& launch) {
  if (thread_index() == 0) initialise(launch);
  sync_block<CONSUMERS>();
  if (warp_index() < WARPS) {
    become_consumer();
    return consume<Program>(launch);
  }
  if (become_producer()) {
    Producer producer(launch);
    while (Program::stream(producer, weights_of<Program>(launch))) producer.end_pass();
    poke_shared(&shared().producer_done, 1u);
  } else if (thread_index() == WATCHDOG_THREAD) {
    keep_watch(launch);
  }
}

}  // namespace monolane
