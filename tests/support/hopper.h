// The twin of fused/device/hopper.cuh for a CPU. Each thread is a fiber, and one block runs at a time.
// Shared memory starts as NaNs. A copy lands only when a thread waits on its barrier, and a product reads shared memory
// only when it is waited for, so an operand that is used too early or overwritten too soon gives a wrong result.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "platform/sim_fiber.h"

#define DEVICE inline
#define UNROLLED
#define ROLLED
// It returns 1 if the threads deadlock.
#define ENTRY(THREADS, Arguments, ATTRIBUTES)                    \
  static void body(const Arguments& arguments);                  \
  extern "C" int entry(int blocks, const Arguments* arguments) { \
    return sim::run(blocks, THREADS, [&] { body(*arguments); }); \
  }                                                              \
  static void body(const Arguments& arguments)

#include "common.cuh"

namespace monolane {
namespace sim {

using Action = std::function<void()>;

struct Meeting {
  u32 arrived = 0;
  u32 round = 0;
};

struct Barrier {
  int arrivals;
  int pending;
  int bytes = 0;
  u32 parity = 0;
  std::vector<Action> in_flight;

  void change(int arrived, int expected) {
    pending -= arrived;
    bytes += expected;
    if (pending || bytes) return;
    pending = arrivals;
    parity ^= 1;
  }
};

struct Warp {
  Meeting meeting;
  Four<u32> slots[2][LANES];
};

struct Block {
  alignas(1024) u8 memory[SHARED_BYTES];
  u32 index;
  Meeting named[16];
  Warp warps[32];
  std::map<u32, Barrier> barriers;
};

struct Thread {
  Block* block;
  u32 index;
  void* stack;
  bool done = false;
  std::vector<Action> copies;
  std::deque<std::vector<Action>> committed_copies;
  std::deque<std::vector<Action>> products{1};
};

inline Thread* self;
inline void* scheduler;
inline u32 blocks, threads;
inline u64 events;
inline Action kernel;

inline void yield() { monolane_switch(&self->stack, scheduler); }

inline void meet(Meeting& meeting, u32 count, bool waits = true) {
  const u32 round = meeting.round;
  ++events;
  if (++meeting.arrived == count) meeting = {0, round + 1};
  while (waits && meeting.round == round) yield();
}

// Every lane's value.
inline const Four<u32>* exchange(Four<u32> value) {
  Warp& warp = self->block->warps[self->index / LANES];
  Four<u32>* slots = warp.slots[warp.meeting.round % 2];
  slots[self->index % LANES] = value;
  meet(warp.meeting, LANES);
  return slots;
}

inline void start() {
  kernel();
  self->done = true;
  ++events;
  yield();
}

inline int run(u32 grid, u32 block_threads, Action body) {
  constexpr int STACK_BYTES = 64 << 10;
  blocks = grid, threads = block_threads, kernel = body;
  const std::unique_ptr<u8[]> stacks(new u8[threads * STACK_BYTES]);
  for (u32 index = 0; index < grid; ++index) {
    const auto block = std::make_unique<Block>();
    std::fill_n(block->memory, SHARED_BYTES, 0xff);
    block->index = index;
    std::vector<Thread> fibers(threads);
    for (u32 i = 0; i < threads; ++i) fibers[i] = {block.get(), i, new_fiber(&stacks[(i + 1) * STACK_BYTES], start)};
    while (!std::ranges::all_of(fibers, &Thread::done)) {
      const u64 before = events;
      for (Thread& fiber : fibers) {
        if (!fiber.done) monolane_switch(&scheduler, (self = &fiber)->stack);
      }
      if (events == before) return 1;
    }
  }
  return 0;
}

template <class T>
T& at(u32 address) {
  return *reinterpret_cast<T*>(self->block->memory + address);
}

}  // namespace sim

DEVICE u32 thread_index() { return sim::self->index; }
DEVICE u32 block_index() { return sim::self->block->index; }
DEVICE u32 block_count() { return sim::blocks; }
DEVICE void sync_warp() { sim::exchange({}); }
DEVICE void sync_named(u32 name, u32 threads) { sim::meet(sim::self->block->named[name], threads); }
DEVICE void arrive_named(u32 name, u32 threads) { sim::meet(sim::self->block->named[name], threads, false); }
DEVICE void sync_block() { sync_named(0, sim::threads); }

DEVICE float as_float(u32 bits) { return std::bit_cast<float>(bits); }
DEVICE u32 from_first_lane(u32 value) { return sim::exchange({value})->at[0]; }
DEVICE float from_lane_xor(float value, int mask) {
  return as_float(sim::exchange({std::bit_cast<u32>(value)})[thread_index() % LANES ^ mask].at[0]);
}
DEVICE u32 warp_least(u32 value) {
  const Four<u32>* values = sim::exchange({value});
  for (int lane = 0; lane < LANES; ++lane) value = std::min(value, values[lane].at[0]);
  return value;
}
DEVICE bool in_any_lane(bool value) { return !warp_least(!value); }

template <int>
DEVICE void shrink_registers() {}
template <int>
DEVICE void grow_registers() {}
DEVICE void wait_for_earlier_kernels() {}
DEVICE void let_next_kernel_start() {}
DEVICE void fence_device() {}
DEVICE int increment(int* counter) { return (*counter)++; }
DEVICE Four<float> load_from_l2(const Four<float>* address) { return *address; }

DEVICE u8* shared_memory() { return sim::self->block->memory; }
DEVICE u32 shared_address(const void* pointer) { return static_cast<const u8*>(pointer) - shared_memory(); }
DEVICE u32 load_word(u32 address) { return sim::at<u32>(address); }
DEVICE Four<u32> load_vec(u32 address) { return sim::at<Four<u32>>(address); }

DEVICE void store_vec(u32 address, Four<u32> vec) { sim::at<Four<u32>>(address) = vec; }
DEVICE void fence_before_products() {}

template <int COUNT>
DEVICE void load_matrices(u32* words, u32 address) {
  const Four<u32>* rows = sim::exchange({address});
  const u32 lane = thread_index() % LANES;
  for (int m = 0; m < COUNT; ++m) words[m] = load_word(rows[8 * m + lane / 4].at[0] + lane % 4 * 4);
}

template <bool TRANSPOSED>
DEVICE void store_matrices(u32 address, Four<u32> words) {
  const Four<u32>* all = sim::exchange(words);
  const u32 matrix = thread_index() % LANES / 8, own = thread_index() % 8;
  for (u32 other = 0; other < 8; ++other) {
    const u32 row = TRANSPOSED ? other : own, column = TRANSPOSED ? own : other;
    sim::at<u16>(address + 2 * other) = all[4 * row + column / 2].at[matrix] >> column % 2 * 16;
  }
}

DEVICE void init_barrier(u32 barrier, int arrivals) { sim::self->block->barriers[barrier] = {arrivals, arrivals}; }
DEVICE void arrive_expecting(u32 barrier, u32 bytes) {
  ++sim::events, sim::self->block->barriers.at(barrier).change(1, bytes);
}
DEVICE void arrive(u32 barrier) { arrive_expecting(barrier, 0); }

DEVICE void arrive_after_copies(u32 address) {
  sim::Barrier& barrier = sim::self->block->barriers.at(address);
  std::ranges::move(sim::self->copies, std::back_inserter(barrier.in_flight));
  sim::self->copies.clear();
  barrier.in_flight.push_back([&barrier] { barrier.change(1, 0); });
  ++sim::events;
}

DEVICE void wait_for_phase(u32 address, u32 parity) {
  sim::Barrier& barrier = sim::self->block->barriers.at(address);
  while (barrier.parity == parity) {
    if (barrier.in_flight.empty()) sim::yield();
    for (const sim::Action& land : barrier.in_flight) land(), ++sim::events;
    barrier.in_flight.clear();
  }
}

DEVICE void copy_vec(u32 target, const void* source, bool present = true) {
  const Four<u32> vec = present ? *static_cast<const Four<u32>*>(source) : Four<u32>{};
  sim::at<Four<u32>>(target) = {~0u, ~0u, ~0u, ~0u};
  sim::self->copies.push_back([=] { sim::at<Four<u32>>(target) = vec; });
}

DEVICE void wait_for_copies() {}
DEVICE void commit_copies() { sim::self->committed_copies.emplace_back().swap(sim::self->copies); }

template <int PENDING>
DEVICE void wait_for_committed_copies() {
  for (auto& groups = sim::self->committed_copies; groups.size() > PENDING; groups.pop_front()) {
    for (const sim::Action& land : groups.front()) land();
  }
}

DEVICE void prefetch_bulk(const void*, u32) {}

DEVICE void copy_bulk(u32 target, const void* source, u32 bytes, u32 address) {
  if ((target | bytes | reinterpret_cast<u64>(source)) % 16) std::abort();
  sim::Barrier& barrier = sim::self->block->barriers.at(address);
  std::fill_n(shared_memory() + target, bytes, 0xff);
  barrier.in_flight.push_back([=, &barrier] {
    std::memcpy(shared_memory() + target, source, bytes);
    barrier.change(0, -int(bytes));
  });
}

DEVICE float greater(float a, float b) { return std::fmax(a, b); }
DEVICE float fast_exp2(float x) { return std::exp2(x); }
DEVICE float fast_reciprocal(float x) { return 1 / x; }
DEVICE float fp16_to_float(u16 half) { return std::bit_cast<_Float16>(half); }

template <bool BF16 = BFLOAT16>
DEVICE float to_float(u16 half) {
  return BF16 ? as_float(u32(half) << 16) : fp16_to_float(half);
}

template <bool BF16>
DEVICE u32 to_half(float value) {
  if (!BF16) return std::bit_cast<u16>(_Float16(value));
  const u32 bits = std::bit_cast<u32>(value);
  return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <bool BF16 = BFLOAT16>
DEVICE u32 to_pair(float low, float high) {
  return to_half<BF16>(low) | to_half<BF16>(high) << 16;
}

DEVICE float fp8_to_float(u8 code) {
  return code % 128 == 127 ? NAN : 256 * fp16_to_float((code & 128) << 8 | (code & 127) << 7);
}

DEVICE u32 widen_fp8(u32 word, int which) {
  return to_pair<false>(fp8_to_float(word >> 16 * which), fp8_to_float(word >> 16 * which + 8));
}

DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
  const auto half = [&](int shift) {
    return std::fma(to_float(a >> shift), to_float(b >> shift), to_float(c >> shift));
  };
  return to_pair(half(0), half(16));
}

DEVICE u32 multiply_pairs(u32 a, u32 b) { return fma_pairs(a, b, to_pair(-0.f, -0.f)); }
DEVICE u32 subtract_pairs(u32 a, u32 b) { return fma_pairs(b, to_pair(-1, -1), a); }

DEVICE u32 pick_bytes(u32 low, u32 high, u32 choice) {
  u32 picked = 0;
  for (int i = 0; i < 4; ++i) {
    const u8 byte = (u64(high) << 32 | low) >> (choice >> 4 * i & 7) * 8;
    picked |= u32(choice >> 4 * i & 8 ? (byte & 128 ? 255 : 0) : byte) << 8 * i;
  }
  return picked;
}

namespace sim {

// Where an operand's 16-bit element lies, by the canonical layouts of the PTX manual. `inner` is the index that is
// summed over.
inline u32 address_of(u64 descriptor, u32 outer, u32 inner, bool transposed) {
  const auto field = [&](int shift) { return u32(descriptor >> shift & 0x3fff) * 16; };
  u32 address = field(0) + outer / 8 * field(32);
  if (descriptor >> 62) {
    address += outer % 8 * 128 + inner * 2;
    address ^= (address >> 7 & 7) << 4;
  } else {
    address += inner / 8 * field(16) + (transposed ? inner % 8 * 16 + outer % 8 * 2 : outer % 8 * 16 + inner % 8 * 2);
  }
  return address;
}

inline float element(auto... place) { return to_float(at<u16>(address_of(place...))); }

template <int COLUMNS>
void multiply(float* sums, const auto& left, u64 right, bool transposed, bool adds) {
  for (int i = 0; i < COLUMNS / 4; ++i) {
    float* own = sums + i / 2 * 4 + i % 2;
    if (!adds) own[0] = own[2] = 0;
    for (int k = 0; k < 16; ++k) {
      const float value = element(right, i / 2 * 8 + self->index % 4 * 2 + i % 2, k, transposed);
      own[0] += left[k] * value;
      own[2] += left[16 + k] * value;
    }
  }
}

}  // namespace sim

template <int COLUMNS>
struct Mma {
  template <bool TRANSPOSED>
  static void from_registers(float* sums, const u32* pairs, u64 right) {
    const Four<u32>* quad = sim::exchange({pairs[0], pairs[1], pairs[2], pairs[3]}) + thread_index() % LANES / 4 * 4;
    std::array<float, 32> left;
    for (int i = 0; i < 32; ++i) left[i] = to_float(quad[i % 8 / 2].at[i % 16 / 8 * 2 + i / 16] >> i % 2 * 16);
    sim::self->products.back().push_back([=] { sim::multiply<COLUMNS>(sums, left, right, TRANSPOSED, true); });
  }

  static void from_fp8(float* sums, const u32* words, u64 right, bool adds) {
    const Four<u32>* quad = sim::exchange({words[0], words[1], words[2], words[3]}) + thread_index() % LANES / 4 * 4;
    std::array<float, 64> left;
    for (int i = 0; i < 64; ++i) left[i] = fp8_to_float(quad[i % 16 / 4].at[i % 32 / 16 * 2 + i / 32] >> i % 4 * 8);
    sim::self->products.back().push_back([=] {
      for (int i = 0; i < COLUMNS / 2; ++i) {
        if (!adds) sums[i] = 0;
        for (int k = 0; k < 32; ++k) {
          const u32 address = sim::address_of(right, i / 4 * 8 + thread_index() % 4 * 2 + i % 2, k / 2, false);
          sums[i] += left[i / 2 % 2 * 32 + k] * fp8_to_float(sim::at<u8>(address + k % 2));
        }
      }
    });
  }

  static void from_shared(float* sums, u64 descriptor, u64 right, bool adds) {
    const u32 row = thread_index() % WARPGROUP_THREADS / LANES * 16 + thread_index() % LANES / 4;
    sim::self->products.back().push_back([=] {
      std::array<float, 32> left;
      for (int i = 0; i < 32; ++i) left[i] = sim::element(descriptor, row + i / 16 * 8, i % 16, false);
      sim::multiply<COLUMNS>(sums, left, right, false, adds);
    });
  }
};

DEVICE void begin_products() {}
DEVICE void commit_products() { sim::self->products.emplace_back(); }

template <int PENDING>
DEVICE void wait_for_products() {
  for (auto& groups = sim::self->products; groups.size() > PENDING + 1; groups.pop_front()) {
    for (const sim::Action& product : groups.front()) product();
  }
  sync_warp();
}

DEVICE void pin(float&) {}
DEVICE void pin(u32&) {}

}  // namespace monolane
