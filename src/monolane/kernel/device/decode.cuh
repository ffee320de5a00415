// The kernel: one block on each SM, running pass after pass until an answer ends or the host wants the GPU back.
//
// The generated source defines the model's constants before it includes this file, and after it a Program: a Repeat
// of the model's blocks. A block is a class with:
//   BYTES           the size of its weights
//   Scratch, Mail   the types of the shared memory (shared.cuh) and of the mail (exchange.cuh) that it uses
//   stream          lists the chunks that it reads (stream.cuh)
//   run             computes one pass, which starts with `++self.round` and ends with `add_to_residual`
//   commit          if it has recurrent state: applies the drafts that the last pass accepted
#pragma once

#include "residual.cuh"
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

template <class Block>
DEVICE void commit_next(Consumer& self) {
  if constexpr (requires { Block::commit(self); }) Block::commit(self);
}

template <class... Types>
constexpr int LARGEST_BYTES = [] {
  int most = 0;
  ((most = larger(most, sizeof(Types))), ...);
  return ceil_div(most, 128) * 128;
}();

// Blocks that run one after another need the largest one's scratch and mail.
template <class... Blocks>
struct InTurn {
  using Scratch = u8[LARGEST_BYTES<typename Blocks::Scratch...>];
  using Mail = u8[LARGEST_BYTES<typename Blocks::Mail...>];
};

// Blocks in a row, COUNT times over. Their weights lie in memory in that same order.
template <int COUNT, class... Blocks>
struct Repeat : InTurn<Blocks...> {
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

  static DEVICE void commit(Consumer& self) {
    ROLLED for (int i = 0; i < COUNT; ++i) { (commit_next<Blocks>(self), ...); }
  }
};

// COUNT layers, of which the last starts with another block than the rest. It holds one copy of what follows that.
template <int COUNT, class First, class OtherFirst, class Rest>
struct Hybrid : InTurn<First, OtherFirst, Rest> {
  static constexpr long long BYTES = (COUNT - 1) * First::BYTES + OtherFirst::BYTES + COUNT * Rest::BYTES;

  template <class Reader>
  static DEVICE bool stream(Reader& reader, const u8* weights) {
    ROLLED for (int i = 1; i <= COUNT; ++i) {
      const bool goes_on = i < COUNT ? First::stream(reader, step_over<First>(weights))
                                     : OtherFirst::stream(reader, step_over<OtherFirst>(weights));
      if (!goes_on || !Rest::stream(reader, step_over<Rest>(weights))) return false;
    }
    return true;
  }

  template <int WIDTH>
  static DEVICE void run(Consumer& self, const u8* weights) {
    ROLLED for (int i = 1; i <= COUNT; ++i) {
      opaque_uniform(i) < COUNT ? run_next<WIDTH, First>(self, weights) : run_next<WIDTH, OtherFirst>(self, weights);
      run_next<WIDTH, Rest>(self, weights);
    }
  }

  static DEVICE void commit(Consumer& self) {
    Repeat<1, Repeat<COUNT - 1, First, Rest>, OtherFirst, Rest>::commit(self);
  }
};

template <class Program>
constexpr int RING_BYTES = int(RING_END - SCRATCH_OFFSET - sizeof(typename Program::Scratch));

template <class Program>
struct ProducerFor : Producer {
  DEVICE explicit ProducerFor(const Launch& launch) : Producer(launch, RING_BYTES<Program>) {}

  // A bulk copy needs its room from the start, so the ring must hold one while another is read.
  template <int BYTES>
  static DEVICE void require_room() {
    static_assert((BULK_COPIES ? 2 : 1) * BYTES <= RING_BYTES<Program>,
                  "this card has too little shared memory for the model");
  }
};

template <class Program>
DEVICE const u8* weights_of(const Launch& launch) {
  return launch.weights + local_shard() * Program::BYTES;
}

template <class Program>
DEVICE void consume(const Launch& launch) {
  PassState& pass = shared().pass;
  Consumer self{launch, sizeof(typename Program::Mail), {RING_BYTES<Program>}};
  while (true) {
    if (self.thread() == 0) {
      poke_shared(&pass.number, pass.number + 1);
      barrier_arrive(pass.announced);
    }
    if (pass.leaves()) break;
    self.memory = {};
    if (launch.job_count == 1 && pass.spans[0].count == 1) {
      Program::template run<1>(self, weights_of<Program>(launch));
    } else {
      self.live = live_columns(launch);
      Program::template run<COLUMNS>(self, weights_of<Program>(launch));
    }
    self.forget_addresses();
    turn_over(self);
    if (JOURNALS && any_lane(pass.any_accepted())) {
      self.memory = {};
      Program::commit(self);
      sync_consumers();
    }
  }

  Drain drain{self};
  Program::stream(drain, weights_of<Program>(launch));
  sync_consumers();
  if (self.thread() != 0) return;
  poke_shared(&shared().consumers_done, 1u);
  if (block_index() == 0) poke_system(launch.signal(Signal::LEAVE), pass.leaves());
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
    s.pass.spans[job] = {u32(launch.jobs[job].position), 1};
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

// What a launch with no jobs does, so that the host need not work out the sizes of this side's types.
DEVICE void report_sizes(const Launch& launch, u64 mail_bytes) {
  if (block_index() != 0 || thread_index() != 0) return;
  poke_system(launch.signal(Signal::MAIL_BYTES), LOCAL_SHARDS * mail_bytes);
  poke_system(launch.signal(Signal::INBOX_BYTES), sizeof(Inbox));
  poke_system(launch.signal(Signal::CANDIDATES_BYTES), CANDIDATES_BYTES);
}

template <class Program>
DEVICE void decode(const Launch& launch) {
  if (launch.job_count == 0) return report_sizes(launch, sizeof(typename Program::Mail));
  if (thread_index() == 0) initialise(launch);
  sync_block<CONSUMERS>();
  if (warp_index() < WARPS) {
    become_consumer();
    return consume<Program>(launch);
  }
  if (become_producer()) {
    ProducerFor<Program> producer(launch);
    while (Program::stream(producer, weights_of<Program>(launch))) producer.end_pass();
    poke_shared(&shared().producer_done, 1u);
  } else if (thread_index() == WATCHDOG_THREAD) {
    keep_watch(launch);
  }
}

}  // namespace monolane
