// What a computing thread carries through a pass, and what the pass's columns are.
//
// A pass is narrow (WIDTH 1: one job, no drafts) or wide (WIDTH 8). Both do the same arithmetic in the same order, so
// a token's bits do not depend on what shares its pass. For that the compiler may not fuse products and sums by itself.
#pragma once

#include "memory.cuh"

namespace monolane {

struct Column {
  int job;
  u32 index;  // within the job's span
  u32 position;
  bool live;
};

template <int WIDTH>
DEVICE Column column_at(const Launch& launch, int column) {
  const int job = WIDTH == 1 ? 0 : column >> launch.column_bits;
  const u32 index = WIDTH == 1 ? 0 : column - (job << launch.column_bits);
  const Span span = shared().pass.spans[job];
  return {job, index, span.position + index, WIDTH == 1 || index < span.count};
}

// A bit for each column of a wide pass that holds a token.
DEVICE u32 live_columns(const Launch& launch) {
  u32 live = 0;
  ROLLED for (int job = 0; job < launch.job_count; ++job) {
    live |= ((1 << shared().pass.spans[job].count) - 1) << (job << launch.column_bits);
  }
  return live;
}

// For the producer, from those bits. A drafter that makes all drafts at once has only wide passes.
DEVICE bool is_narrow(u32 live) { return live == 1 && (AUTOREGRESSIVE || !shared().pass.is_drafters()); }

struct Consumer {
  const Launch& launch;
  const u32 mail_bytes;  // of each shard; the program's constant
  RingCursor ring;
  int warp = warp_index();
  int lane = thread_index() % LANES;
  u32 live = 0;  // the columns that a wide product works on
  MemoryCursor memory;
  u32 round = 0;          // counts blocks since the launch, and tags what each one sends
  u32 context_round = 0;  // while a drafter remembers: the round that sent what its layers read
  u32 batches = 0;
  u32 marked_ns = PROFILED ? clock_ns() : 0;

  DEVICE int thread() const { return warp * LANES + lane; }
  DEVICE int operand_lane() const { return LANES == OPERAND_LANES ? lane : lane % OPERAND_LANES; }

  // Of the model's pass, in which the embedding is block 0.
  DEVICE u32 block() const { return HAS_DRAFTER ? round - 1 - drafter().rounds_before : (round - 1) % PASS_ROUNDS; }

  // The shard's mail, as one of the types of exchange.cuh.
  template <class Mail>
  DEVICE Mail& mail() const {
    return *reinterpret_cast<Mail*>(launch.mail + local_shard() * mail_bytes);
  }

  template <int WIDTH>
  DEVICE bool is_live(int column) const {
    return WIDTH == 1 || live >> column & 1;
  }

  // Left alone, the compiler works out every phase's addresses before the first pass, and runs out of registers.
  DEVICE void forget_addresses() {
    warp = u32(opaque_uniform(warp)) % WARPS;
    lane = u32(opaque(lane)) % LANES;
  }

  // With few registers, or where they are `crowded`, it must also be kept from doing so ahead of a block's inner loops.
  DEVICE void spare_registers(bool crowded = false) {
    if (!MANY_REGISTERS || crowded) forget_addresses();
  }

  // Books the time since the last mark.
  DEVICE void mark_wait(Phase phase) { mark(books_of(phase)[0]); }
  DEVICE void mark_work(Phase phase) { mark(books_of(phase)[1]); }

  static DEVICE u64* books_of(Phase phase) {
    return shared().phase_ns[int(PROFILED && shared().pass.is_drafters() ? Phase::DRAFTER : phase)];
  }

  // One warp keeps the books, so it must be one that waits for other shards. The first waits for outputs that are due
  // at once, and the last for delayed ones. A model with both kinds has the delayed waits in the next phase's.
  DEVICE void mark(u64& spent_ns) {
    if (!PROFILED) return;
    sync_warp();
    const u32 now_ns = clock_ns();
    if (thread_index() == (ONLY_DELAYED ? CONSUMERS - LANES : 0)) spent_ns += now_ns - marked_ns;
    marked_ns = now_ns;
  }
};

// Where the block's discrete choices for a column go, if the check has asked for them.
template <int WIDTH>
DEVICE u32* reported_choices(const Consumer& self, int column) {
  const Column owner = column_at<WIDTH>(self.launch, column);
  u32 block = self.block();
  if (shared().pass.is_drafters()) {
    // A drafter that makes all drafts at once passes its input block by, and so is a round behind.
    const u32 own = self.round - drafter().rounds_before_own - AUTOREGRESSIVE;
    block = BLOCKS + (AUTOREGRESSIVE ? drafter().step : owner.index) * DRAFTER_BLOCKS + own;
  }
  const u32* starts = self.launch.route_starts;
  return self.launch.routes + u64(owner.position) * load_constant<u32>(starts + BLOCKS + MAX_DRAFTS * DRAFTER_BLOCKS) +
         load_constant<u32>(starts + block);
}

DEVICE void sync_consumers() { sync_first<CONSUMERS>(); }

DEVICE float shuffle_xor(float value, int mask) { return as_float(shuffle_xor(as_bits(value), mask)); }

// These reduce over the lanes whose indices differ only in the bits from FIRST up to END. All get the same bits.
template <int FIRST, int END>
DEVICE float lanes_sum(float value) {
  UNROLL for (int mask = FIRST; mask < END; mask *= 2) value += shuffle_xor(value, mask);
  return value;
}

template <int FIRST, int END>
DEVICE float lanes_max(float value) {
  UNROLL for (int mask = FIRST; mask < END; mask *= 2) value = fmaxf(value, shuffle_xor(value, mask));
  return value;
}

// The sum of `value` over the lanes before this one. `value` becomes the sum over all.
DEVICE u32 sum_before(int lane, u32& value) {
  u32 before = 0;
  UNROLL for (int mask = 1; mask < LANES; mask *= 2) {
    const u32 other = shuffle_xor(value, mask);
    before += lane & mask ? other : 0;
    value += other;
  }
  return before;
}

// From one of a block's vectors. One that the model does not have is zeros.
template <long long OFFSET>
DEVICE float load_value(const u8* weights, u32 index) {
  return OFFSET == ABSENT ? 0 : Half::low(load_constant<u16>(weights + OFFSET + 2 * index));
}

DEVICE float sigmoid(float x) { return fast_divide(1, 1 + fast_exp2(-LOG2_E * x)); }
DEVICE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }
DEVICE float swish(float x, float slope = 1) { return fast_divide(x, 1 + fast_exp2(-slope * LOG2_E * x)); }

using Four = Pack<float, 4>;

DEVICE Four widen(Pack<u32, 2> pairs) {
  return {Half::low(pairs.at[0]), Half::high(pairs.at[0]), Half::low(pairs.at[1]), Half::high(pairs.at[1])};
}

DEVICE Pack<u32, 2> narrowed(Four values) {
  return {Half::pack(values.at[0], values.at[1]), Half::pack(values.at[2], values.at[3])};
}

DEVICE float add_squares(float sum, Pack<u32, 2> pairs) {
  UNROLL for (const u32 pair : pairs.at) {
    sum = fmaf(Half::low(pair), Half::low(pair), sum);
    sum = fmaf(Half::high(pair), Half::high(pair), sum);
  }
  return sum;
}

}  // namespace monolane
