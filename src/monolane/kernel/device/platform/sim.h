// The functions of nvidia.cuh, which says what each does, as far as every simulated GPU has them. sim_nvidia.h and
// sim_cdna3.h include this, and add the rest.
#pragma once

#include <bit>

#include "platform/sim_machine.h"

#define DEVICE inline
#define INLINED
#define UNROLL
#define ROLLED
#define OFFSET_OF __builtin_offsetof
#define KERNEL(Arguments, threads, body)                                                                            \
  extern "C" __attribute__((visibility("default"))) int entry(const Arguments* a, int sms, int shared_bytes,        \
                                                              monolane::u64 seed, int* activities) {                \
    return monolane::sim::Machine(                                                                                  \
               sms, threads, shared_bytes, seed, [](const void* a) { body(*static_cast<const Arguments*>(a)); }, a) \
        .run(activities);                                                                                           \
  }

namespace monolane {

using sim::machine;

// Runs `each(operands of all lanes, lane)` for every lane, once all have called it.
template <class Operands, class Each>
void across_warp(Operands& mine, Each) {
  machine().together(
      [](void* const* operands) {
        for (int lane = 0; lane < LANES; ++lane) Each{}(reinterpret_cast<Operands* const*>(operands), lane);
      },
      &mine);
}

// Threads

inline int hardware_thread() { return machine().warp->first_thread + machine().lane; }
inline int warp_index() { return hardware_thread() / LANES; }
inline int block_index() { return machine().warp->sm; }
inline u32 uniform(u32 value) { return value; }
inline int opaque(int value) { return value; }
inline int opaque_uniform(int value) { return value; }
inline void sync_all_waves() { machine().barrier(0, machine().block_threads()); }

inline void sync_warp() {
  machine().together([](void* const*) {}, nullptr);
}

struct Exchanged {
  u32 in;
  int source = 0;
  u32 out = 0;
};

inline u32 read_lane(u32 value, int source) {
  Exchanged mine{value, source};
  across_warp(mine, [](Exchanged* const* all, int lane) { all[lane]->out = all[all[lane]->source]->in; });
  return mine.out;
}

inline bool any_lane(bool value) {
  machine().together(
      [](void* const* all) {
        bool any = false;
        for (int lane = 0; lane < LANES; ++lane) any |= *static_cast<bool*>(all[lane]);
        for (int lane = 0; lane < LANES; ++lane) *static_cast<bool*>(all[lane]) = any;
      },
      &value);
  return value;
}

inline bool all_ready(bool ready) {
  if (ready) machine().together([](void* const*) {}, nullptr);
  return ready;
}

// Time

inline u64 clock_ns() { return machine().tick * sim::Machine::TICK_NS; }
inline void relax(int what) { machine().suspend(what); }
inline void sleep_ns(u32 ns) {}
inline void trap() { machine().abort(sim::TRAPPED); }

// Words that change while others read them

inline Pack<u64, 2> peek_two(const u64* words) { return {words[0], words[1]}; }
inline u64 peek_system(const u64* word) { return __atomic_load_n(word, __ATOMIC_RELAXED); }
inline Pack<u64, 2> peek_two_system(const u64* words) { return {peek_system(words), peek_system(words + 1)}; }

template <class T>
T peek_shared(const T* word) {
  return *word;
}

template <class T>
void poke_shared(T* word, T value) {
  *word = value;
}

inline void poke(u64* word, u64 value) {
  machine().later(
      {word, value, [](void* word, u64 value) { __atomic_store_n(static_cast<u64*>(word), value, __ATOMIC_RELAXED); }});
}

inline void poke_system(u64* word, u64 value) {
  poke(word, value);
  machine().maybe_fall_behind();
}

inline void count_in_shared(u32* counter) { ++*counter; }
inline void fence_between_sms() {}

template <class T>
T load_constant(const void* address) {
  return *static_cast<const T*>(address);
}

inline Vec load_once(const void* address) { return *static_cast<const Vec*>(address); }
inline void prefetch_to_l1(const void* line) {}

// Numbers. The C++ headers that declare these would add a second to every build.

template <class T>
T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
T max(T a, T b) {
  return a < b ? b : a;
}

extern "C" {
float expf(float), exp2f(float), logf(float), log1pf(float), sqrtf(float);
float fmaf(float, float, float), fmaxf(float, float), fminf(float, float);
}

inline float as_float(u32 bits) { return std::bit_cast<float>(bits); }
inline u32 as_bits(float value) { return std::bit_cast<u32>(value); }
inline float inverse_root(float x) { return 1 / sqrtf(x); }
inline float fast_divide(float a, float b) { return a / b; }
inline float fast_exp2(float x) { return exp2f(x); }

inline u32 widen_signed_bytes(u32 word, int first) {
  const auto widened = [&](int byte) { return u32(u16(static_cast<signed char>(word >> 8 * byte))); };
  return widened(first) | widened(first + 2) << 16;
}

inline u32 in_both_halves(u32 pair, int which) { return (pair >> 16 * which & 0xffff) * 0x10001; }

// The product of `rows` by `columns`, whose common axis is 16 long.
using Eight = float __attribute__((vector_size(32)));

inline void multiply_matrices(const float (&rows)[16][16], const Eight (&columns)[16], Eight (&sums)[16]) {
  for (int row = 0; row < 16; ++row) {
    Eight sum = {};
    for (int k = 0; k < 16; ++k) sum += rows[row][k] * columns[k];
    sums[row] = sum;
  }
}

struct Product {
  Sums& c;
  const Tile& a;
  const Operand& b;
};

// The platform's matrix instruction, given each lane's Product.
template <class Half>
HOT void matrix_instruction(void* const* operands);

// A 16-bit type, given how one value is rounded and widened.
template <int MANTISSA, u16 (*narrow)(float), float (*widen)(u16)>
struct Pairs {
  static constexpr int MANTISSA_BITS = MANTISSA;

  static u32 pack(float low, float high) { return narrow(low) | u32(narrow(high)) << 16; }
  static float low(u32 pair) { return widen(pair); }
  static float high(u32 pair) { return widen(pair >> 16); }
  static u32 multiply(u32 a, u32 b) { return pack(low(a) * low(b), high(a) * high(b)); }

  static void accumulate(Sums& c, const Tile& a, const Operand& b) {
    Product mine{c, a, b};
    machine().together(matrix_instruction<Pairs>, &mine);
  }
};

inline u16 to_bf16(float x) { return x != x ? 0x7fff : (as_bits(x) + 0x7fff + (as_bits(x) >> 16 & 1)) >> 16; }
inline float from_bf16(u16 bits) { return as_float(u32(bits) << 16); }
inline u16 to_fp16(float x) { return std::bit_cast<u16>(_Float16(x)); }
inline float from_fp16(u16 bits) { return std::bit_cast<_Float16>(bits); }

using Bf16 = Pairs<7, to_bf16, from_bf16>;
using Fp16 = Pairs<10, to_fp16, from_fp16>;

}  // namespace monolane
