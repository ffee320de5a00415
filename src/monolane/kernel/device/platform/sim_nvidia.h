// The simulator as an NVIDIA GPU.
#pragma once

namespace monolane {
constexpr int LANES = 32;
}

#include "platform/sim.h"

namespace monolane {

// Threads

constexpr int RESERVED_SHARED_BYTES = 0;

inline int thread_index() { return hardware_thread(); }
inline int memory_lane() { return machine().lane; }
inline u8* shared_memory() { return machine().shared_memory(); }

template <int THREADS>
void sync_block() {
  sync_all_waves();
}

template <int THREADS>
void sync_first() {
  machine().barrier(1, THREADS);
}

template <int REGISTERS>
void claim_registers() {}

template <int REGISTERS>
void yield_registers() {}

inline u32 shuffle_xor(u32 value, int mask) { return read_lane(value, machine().lane ^ mask); }

inline u32 warp_max(u32 value) {
  Exchanged mine{value};
  across_warp(mine, [](Exchanged* const* all, int lane) {
    for (int other = 0; other < LANES; ++other) all[lane]->out = max(all[lane]->out, all[other]->in);
  });
  return mine.out;
}

// FP8, by its definition. soft_fp8.cuh must agree with it.

inline float from_fp8(u8 code) {
  const int exponent = code >> 3 & 15;
  const float size = float((exponent > 0) * 8 + code % 8) * float(1 << max(exponent, 1)) / 1024;
  return code % 128 == 127 ? as_float(~0u) : code < 128 ? size : -size;
}

inline u32 pack_fp8(const float (&four)[4]) {
  u32 word = 0;
  for (int i = 0; i < 4; ++i) {
    const float size = as_float(as_bits(four[i]) & 0x7fffffff);
    u32 code = 0;
    for (; code < 126; ++code) {
      const float halfway = (from_fp8(code) + from_fp8(code + 1)) / 2;
      if (size < halfway || (size == halfway && code % 2 == 0)) break;
    }
    word |= (size != size ? 127 : code | (as_bits(four[i]) >> 24 & 128)) << 8 * i;
  }
  return word;
}

inline Pack<u32, 2> widen_fp8(u32 word, bool alternate) {
  const auto at = [&](int byte) { return from_fp8(word >> 8 * byte); };
  return {Fp16::pack(at(0), at(alternate ? 2 : 1)), Fp16::pack(at(alternate ? 1 : 2), at(3))};
}

// Bulk copies, and the barriers that they complete on

struct Barrier {
  u8 arrivals;
  u8 pending;
  u16 phase;
  int expected_bytes;
};

inline void barrier_init(Barrier& barrier, int arrivals) { barrier = {u8(arrivals), u8(arrivals), 0, 0}; }
inline bool barrier_passed(Barrier& barrier, u32 parity) { return barrier.phase % 2 != parity; }
inline void fence_before_copies() {}

inline void update(Barrier& barrier, int arrivals, int bytes) {
  barrier.pending -= arrivals;
  barrier.expected_bytes += bytes;
  if (barrier.pending > 0 || barrier.expected_bytes != 0) return;
  barrier.pending = barrier.arrivals;
  ++barrier.phase;
}

inline void barrier_arrive(Barrier& barrier) { update(barrier, 1, 0); }
inline void expect_bytes(Barrier& landed, u32 bytes) { update(landed, 1, bytes); }

struct Copy {
  Barrier& landed;
  u32 bytes;
  u8* data;
};

// The source is read at once, as early as it could be, and the target holds NaNs until the copy lands.
inline void bulk_copy(void* to, const void* from, u32 bytes, Barrier& landed) {
  const auto land = [](void* to, u64 address) {
    const Copy* copy = reinterpret_cast<Copy*>(address);
    std::memcpy(to, copy->data, copy->bytes);
    --machine().copies_in_flight;
    update(copy->landed, 0, -int(copy->bytes));
    delete[] copy->data;
    delete copy;
  };
  Copy* copy = new Copy{landed, bytes, new u8[bytes]};
  std::memcpy(copy->data, from, bytes);
  std::memset(to, 0xff, bytes);
  ++machine().copies_in_flight;
  machine().later({to, reinterpret_cast<u64>(copy), land});
}

// Tensor cores. A lane reads its own part of a tile, which spares the warp a meeting that the kernel never counts on.

template <class Vecs>
Tile load_tile(int lane, Vecs vecs) {
  Tile tile;
  for (int i = 0; i < 4; ++i) tile.at[i] = reinterpret_cast<const u32*>(vecs(lane / 4 + i % 2 * 8, i / 2))[lane % 4];
  return tile;
}

template <class Vecs>
Tile load_tile_transposed(int lane, Vecs vecs) {
  Tile tile = {};
  for (int i = 0; i < 8; ++i) {
    const auto* vec = reinterpret_cast<const u16*>(vecs(lane % 4 * 2 + i % 2 + i / 4 * 8, i / 2 % 2));
    tile.at[i / 2] |= u32(vec[lane / 4]) << i % 2 * 16;
  }
  return tile;
}

inline Operand to_operand(int, Pack<u32, LANE_ROWS> pairs) {
  struct Turned {
    Operand in;
    Operand out;
  } mine{pairs};
  across_warp(mine, [](Turned* const* all, int lane) {
    const int column = lane / 4;
    for (int i = 0; i < 2; ++i) {
      const auto at = [&](int row) { return all[4 * row + column / 2]->in.at[i] >> column % 2 * 16 & 0xffff; };
      all[lane]->out.at[i] = at(lane % 4 * 2) | at(lane % 4 * 2 + 1) << 16;
    }
  });
  return mine.out;
}

template <class Half>
void matrix_instruction(void* const* operands) {
  Product* const* all = reinterpret_cast<Product* const*>(operands);
  float a[16][16];
  Eight b[16];
  Eight sums[16];
  for (int lane = 0; lane < LANES; ++lane) {
    for (int i = 0; i < 4; ++i) {
      float* pair = &a[lane / 4 + i % 2 * 8][lane % 4 * 2 + i / 2 * 8];
      pair[0] = Half::low(all[lane]->a.at[i]);
      pair[1] = Half::high(all[lane]->a.at[i]);
    }
    for (int i = 0; i < 2; ++i) {
      b[lane % 4 * 2 + i * 8][lane / 4] = Half::low(all[lane]->b.at[i]);
      b[lane % 4 * 2 + i * 8 + 1][lane / 4] = Half::high(all[lane]->b.at[i]);
    }
  }
  multiply_matrices(a, b, sums);
  for (int lane = 0; lane < LANES; ++lane) {
    for (int i = 0; i < 4; ++i) all[lane]->c.at[i] += sums[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
  }
}

}  // namespace monolane
