// The kernel's exchanges and nothing else, each waiting on the last. exchanges.py runs it, after the kernel's
// constants and its stream.
#include "decode.cuh"

namespace monolane {

struct Mail : CommonMail {
  VectorBox<HIDDEN> other;
};

constexpr u32 WHOLE_RING_BYTES = RING_END - SCRATCH_OFFSET;

template <class Visit>
DEVICE void for_each_row(Visit visit) {
  ROLLED for (u32 local = thread_index(); local < LOCAL_ROWS; local += CONSUMERS) {
    if (holds_row(local)) visit(residual_row(local), shared().residual[0][local]);
  }
}

// Each value becomes its mean over the shards.
DEVICE void reduce(const Launch& launch, u32 round) {
  const Outputs outputs{launch, round};
  ROLLED for (u32 first = warp_index() * LANES; first < LOCAL_ROWS; first += CONSUMERS) {
    const u32 local = first + thread_index() % LANES;
    const u32 row = residual_row(local);
    const bool exists = holds_row(local);
    const float value = exists ? shared().residual[0][local] : 0;
    if (exists) outputs.post(0, row, value);
    const Pack<float, 2> sums = outputs.sum(exists, 0, row & ~1, {value, value});
    if (exists) shared().residual[0][local] = (row % 2 == 0 ? sums.at[0] : sums.at[1]) / SHARDS;
  }
}

// Every SM sends its rows of a vector, and reads all of it. A word that holds something else spoils the SM's values.
DEVICE void broadcast(VectorBox<HIDDEN>& box, u32 round) {
  if (!holds_row(0)) return;  // it sends nothing, so the others could not know when it had read the box
  for_each_row([&](u32 row, float&) {
    if (row % 2 == 0) send<1>(box, 0, row, ~round, round);
  });
  Pack<u32, 2> pairs[ceil_div(HIDDEN / 4, CONSUMERS)];
  const auto own_word = [](int i) { return 2 * (i * CONSUMERS + thread_index()); };
  receive(Wait::VECTOR, round, pairs,
          [&](int i) { return Poll{own_word(i) < HIDDEN / 2, box.nearest<1>() + own_word(i)}; });
  if (own_word(0) < HIDDEN / 2 && pairs[0].at[0] != ~round) shared().residual[0][0] = -1;
}

// The kernel's own producer at its usual pace, with this thread also standing in for the consumers of its chunks.
DEVICE void stream_until_done(const Launch& launch) {
  constexpr u32 CHUNK_BYTES = 16 << 10;
  constexpr u32 AHEAD = WHOLE_RING_BYTES / CHUNK_BYTES - 2;
  RingState& ring = shared().ring;
  Producer producer(launch, WHOLE_RING_BYTES);
  u32 started = 0;
  for (u32 landed = 0; landed < started || !peek_shared(&shared().consumers_done); ++landed) {
    for (; started == landed || (started < landed + AHEAD && !peek_shared(&shared().consumers_done)); ++started) {
      const u32 chunk = (started * LOCAL_SHARDS * SMS + block_index()) % (STREAM_BYTES / CHUNK_BYTES);
      whole_chunk(producer, launch.weights + u64(chunk) * CHUNK_BYTES, CHUNK_BYTES);
    }
    wait_for_chunk(Wait::CHUNK, ring.landed, landed);
    barrier_arrive(ring.released[landed % RING_SLOTS]);
  }
}

// A value starts as its row plus its shard's number.
DEVICE void exchange_again_and_again(const Launch& launch) {
  if (launch.job_count == 0) return report_sizes(launch, sizeof(Mail));
  Shared& s = shared();
  Mail& mail = *reinterpret_cast<Mail*>(launch.mail);
  if (thread_index() == 0) {
    for (Barrier& barrier : s.ring.landed) barrier_init(barrier, 1);
    for (Barrier& barrier : s.ring.released) barrier_init(barrier, 1);
    s.pass.number = s.consumers_done = s.producer_done = 0;
    publish_barriers();
  }
  sync_block<CONSUMERS>();
  const bool exchanges = warp_index() < WARPS;
  if (thread_index() == WATCHDOG_THREAD) keep_watch(launch);
  if (thread_index() == CONSUMERS) {
    if (launch.weights) stream_until_done(launch);
    poke_shared(&s.producer_done, 1u);
  }
  if (!exchanges) return;

  for_each_row([&](u32 row, float& value) { value = row + shard_index(launch); });
  ROLLED for (u32 round = 1; round <= launch.jobs[0].max_tokens; ++round) {
    if (SHARDS > 1) {
      reduce(launch, round);
    } else {
      broadcast(round % 2 == 0 ? mail.residual : mail.other, round);
    }
    sync_consumers();  // as every product has one. It keeps a sender from getting two rounds ahead of a reader
  }
  for_each_row([&](u32 row, float& value) { launch.jobs[0].logits[local_shard() * HIDDEN + row] = value; });
  poke_shared(&s.consumers_done, 1u);
}

}  // namespace monolane

KERNEL(monolane::Launch, monolane::THREADS, monolane::exchange_again_and_again)
