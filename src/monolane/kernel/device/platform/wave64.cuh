// The functions of nvidia.cuh that CDNA3 has no instruction for, built from those that it has. cdna3.cuh and the
// simulator both include this, after defining:
//   hardware_thread()        the thread's number in its block
//   read_lane(value, lane)   `value` in that hardware lane
//   add_shared, load_shared  atomics on shared memory, which release and acquire for the block
//   raw_shared_memory(), sync_all_waves(), sync_warp(), relax()
#pragma once

#include "platform/soft_fp8.cuh"

namespace monolane {

// Threads
//
// In a matrix instruction, hardware lane h holds line h % 16 of both operands, and part h / 16 of their common axis. It
// gets the sums of that line of the second operand with lines 4 (h / 16) to 4 (h / 16) + 3 of the first. So the Tile
// goes second, and lanes are renumbered such that the first two of those sums are the ones that types.cuh promises.

DEVICE constexpr int kernel_lane(int h) { return h >> 4 | (h & 1) << 2 | (h & 12) << 1 | (h & 2) << 4; }
DEVICE constexpr int hardware_lane(int lane) {
  return (lane & 3) << 4 | (lane & 4) >> 2 | (lane & 24) >> 1 | (lane & 32) >> 4;
}

DEVICE int memory_lane() { return hardware_thread() % LANES; }
DEVICE int thread_index() { return hardware_thread() - memory_lane() + kernel_lane(memory_lane()); }

DEVICE u32 shuffle_xor(u32 value, int mask) { return read_lane(value, memory_lane() ^ hardware_lane(mask)); }

DEVICE u32 warp_max(u32 value) {
  UNROLL for (int mask = 1; mask < LANES; mask *= 2) {
    const u32 other = shuffle_xor(value, mask);
    value = other > value ? other : value;
  }
  return value;
}

// Barriers. The hardware's one is for the whole block, so the others are counters.

struct Barrier {
  u32 state;  // phases that are complete, times PHASE, plus this one's arrivals
  u32 arrivals;
};

constexpr u32 PHASE = 1 << 16;

DEVICE void barrier_init(Barrier& barrier, int arrivals) { barrier = {0, u32(arrivals)}; }
DEVICE bool barrier_passed(Barrier& barrier, u32 parity) { return load_shared(&barrier.state) / PHASE % 2 != parity; }

DEVICE void barrier_arrive(Barrier& barrier) {
  if (add_shared(&barrier.state, 1) % PHASE + 1 == barrier.arrivals)
    add_shared(&barrier.state, PHASE - barrier.arrivals);
}

constexpr int RESERVED_SHARED_BYTES = 128;  // for the barrier of `sync_first`

DEVICE u8* shared_memory() { return raw_shared_memory() + RESERVED_SHARED_BYTES; }
DEVICE Barrier& first_waves() { return *reinterpret_cast<Barrier*>(raw_shared_memory()); }

template <int THREADS>
DEVICE void sync_block() {
  if (hardware_thread() == 0) barrier_init(first_waves(), THREADS / LANES);
  sync_all_waves();
}

template <int THREADS>
DEVICE void sync_first() {
  const u32 parity = load_shared(&first_waves().state) / PHASE % 2;  // the phase cannot end before this wave arrives
  sync_warp();
  if (memory_lane() == 0) barrier_arrive(first_waves());
  sync_warp();
  while (!barrier_passed(first_waves(), parity)) relax(0);
}

// Matrix cores

template <class Vecs>
DEVICE Tile load_tile(int lane, Vecs vecs) {
  const auto pair = [&](int vec) { return reinterpret_cast<const u32*>(vecs(lane / 4, vec))[lane % 4]; };
  return {pair(0), pair(1)};
}

template <class Vecs>
DEVICE Tile load_tile_transposed(int lane, Vecs vecs) {
  const auto value = [&](int row) -> u32 { return reinterpret_cast<const u16*>(vecs(row, lane / 32))[lane / 4 % 8]; };
  const auto pair = [&](int row) { return value(row) | value(row + 1) << 16; };
  return {pair(lane % 4 * 2), pair(lane % 4 * 2 + 8)};
}

DEVICE Operand to_operand(int lane, Pack<u32, LANE_ROWS> pairs) {
  const int column = lane / 4 % 8;
  const auto value = [&](int row) {
    return read_lane(pairs.at[0], hardware_lane(4 * row + column / 2)) >> column % 2 * 16 & 0xffff;
  };
  const auto pair = [&](int row) {
    const u32 low = value(row);
    return low | value(row + 1) << 16;
  };
  return {pair(lane % 4 * 2), pair(lane % 4 * 2 + 8)};
}

}  // namespace monolane
