// AMD's CDNA3 (gfx942: MI300X). With wave64.cuh it has the functions of nvidia.cuh, which says what each does, but for
// bulk copies. Scopes are left to the compiler's atomics, which follow the memory model in LLVM's AMDGPU guide.
#pragma once

namespace monolane {
constexpr int LANES = 64;
}

#include "platform/types.cuh"

// Constants are worked out by these functions too, and clang takes that for work on the host.
#define DEVICE __host__ __device__ inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
// The argument is read where the launch put it. Taken by its name, it would be copied to scratch memory.
#define OFFSET_OF __builtin_offsetof
#define KERNEL(Arguments, threads, body)                                                       \
  extern "C" __global__ void __launch_bounds__(threads) entry(const Arguments) {               \
    body(*static_cast<const Arguments*>((const void*)__builtin_amdgcn_kernarg_segment_ptr())); \
  }

namespace monolane {

// Threads

DEVICE int opaque(int value) {
  asm volatile("" : "+v"(value));
  return value;
}

// It stays in a scalar register, so branches on it skip a matrix instruction, which a mask of lanes would not.
DEVICE int opaque_uniform(int value) { return __builtin_amdgcn_readfirstlane(opaque(value)); }

// Opaque, or every shuffle's lane would be worked out once and hold a register for good.
DEVICE int hardware_thread() { return u32(opaque(__builtin_amdgcn_workitem_id_x())) % 1024; }
DEVICE u32 uniform(u32 value) { return __builtin_amdgcn_readfirstlane(value); }
DEVICE int warp_index() { return uniform(hardware_thread() / LANES); }
DEVICE int block_index() { return __builtin_amdgcn_workgroup_id_x(); }

DEVICE u8* raw_shared_memory() {
  extern __shared__ __attribute__((aligned(128))) u8 bytes[];
  return bytes;
}

DEVICE void sync_all_waves() { __syncthreads(); }

// A wave's lanes run in step, so only the compiler needs telling.
DEVICE void sync_warp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

DEVICE u32 read_lane(u32 value, int lane) { return __builtin_amdgcn_ds_bpermute(4 * lane, value); }
DEVICE bool any_lane(bool value) { return __builtin_amdgcn_ballot_w64(value) != 0; }
DEVICE bool all_ready(bool ready) { return !any_lane(!ready); }

// Time

DEVICE u64 clock_ns() { return 10 * __builtin_amdgcn_s_memrealtime(); }  // it counts at 100 MHz

// Three waves share a SIMD, and one that spins would take the others' turns.
DEVICE void relax(int what) { __builtin_amdgcn_s_sleep(1); }

DEVICE void sleep_ns(u32 ns) {
  const u64 end_ns = clock_ns() + ns;
  while (clock_ns() < end_ns) __builtin_amdgcn_s_sleep(32);
}

DEVICE void trap() {
  __threadfence_system();
  __builtin_trap();
}

// Words that change while others read them. Each of the eight dies has an L2 of its own. The agent's scope (the sc1
// bit) makes an access coherent between them, and the system's (sc0 and sc1) with the host and other GPUs too.

template <class T>
using Global = __attribute__((address_space(1))) T;

template <int SCOPE>
DEVICE u64 load_word(const u64* word) {
  return __hip_atomic_load((Global<const u64>*)word, __ATOMIC_RELAXED, SCOPE);
}

template <int SCOPE>
DEVICE void store_word(u64* word, u64 value) {
  __hip_atomic_store((Global<u64>*)word, value, __ATOMIC_RELAXED, SCOPE);
}

DEVICE Pack<u64, 2> peek_two(const u64* words) {
  return {load_word<__HIP_MEMORY_SCOPE_AGENT>(words), load_word<__HIP_MEMORY_SCOPE_AGENT>(words + 1)};
}

DEVICE void poke(u64* word, u64 value) { store_word<__HIP_MEMORY_SCOPE_AGENT>(word, value); }
DEVICE u64 peek_system(const u64* word) { return load_word<__HIP_MEMORY_SCOPE_SYSTEM>(word); }
DEVICE Pack<u64, 2> peek_two_system(const u64* words) { return {peek_system(words), peek_system(words + 1)}; }
DEVICE void poke_system(u64* word, u64 value) { store_word<__HIP_MEMORY_SCOPE_SYSTEM>(word, value); }

template <class T>
DEVICE T peek_shared(const T* word) {
  T value;
  __scoped_atomic_load(word, &value, __ATOMIC_RELAXED, __MEMORY_SCOPE_WRKGRP);
  return value;
}

template <class T>
DEVICE void poke_shared(T* word, T value) {
  __scoped_atomic_store(word, &value, __ATOMIC_RELAXED, __MEMORY_SCOPE_WRKGRP);
}

DEVICE u32 load_shared(const u32* word) {
  return __hip_atomic_load(word, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_WORKGROUP);
}

DEVICE u32 add_shared(u32* word, u32 value) {
  return __hip_atomic_fetch_add(word, value, __ATOMIC_ACQ_REL, __HIP_MEMORY_SCOPE_WORKGROUP);
}

DEVICE void count_in_shared(u32* counter) {
  __hip_atomic_fetch_add(counter, 1, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
}

DEVICE void fence_between_sms() { __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "agent"); }

template <class T, int N>
using Vector = T __attribute__((ext_vector_type(N)));

template <class T>
DEVICE T load_constant(const void* address) {
  return *static_cast<const T*>(address);
}

DEVICE Vec load_once(const void* address) {
  return __builtin_bit_cast(Vec, __builtin_nontemporal_load((Global<const Vector<u32, 4>>*)address));
}

DEVICE void prefetch_to_l1(const void* line) {}  // it has no such instruction

// Numbers. No instruction for 8-bit floats is used: CDNA3's are for the FNUZ variant, and checkpoints hold OCP's.

DEVICE float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
DEVICE u32 as_bits(float value) { return __builtin_bit_cast(u32, value); }

DEVICE u32 widen_signed_bytes(u32 word, int first) {
  const auto halves = __builtin_bit_cast(Vector<short, 2>, first == 0 ? word << 8 : word);
  return __builtin_bit_cast(u32, halves >> short(8));
}

DEVICE u32 in_both_halves(u32 pair, int which) { return (pair >> 16 * which & 0xffff) * 0x10001; }

DEVICE float inverse_root(float x) { return __builtin_amdgcn_rsqf(x); }
DEVICE float fast_divide(float a, float b) { return a * __builtin_amdgcn_rcpf(b); }
DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }

// The matrix cores keep subnormal inputs, which formats.cuh counts on. CDNA2's flush them.
template <class Value, class Instruction>
DEVICE void multiply_matrices(Sums& c, const Tile& a, const Operand& b, Instruction instruction) {
  using Four = Vector<Value, 4>;
  const auto wanted = __builtin_bit_cast(Vector<float, 2>, c);
  const auto sums = __builtin_shufflevector(wanted, wanted, 0, 1, -1, -1);  // the other two are of no column
  const auto more = instruction(__builtin_bit_cast(Four, b), __builtin_bit_cast(Four, a), sums);
  c = {more[0], more[1]};
}

struct Bf16 {
  static constexpr int MANTISSA_BITS = 7;

  static DEVICE u32 pack(float low, float high) {
    return __builtin_bit_cast(u16, __bf16(low)) | u32(__builtin_bit_cast(u16, __bf16(high))) << 16;
  }

  static DEVICE float low(u32 pair) { return as_float(pair << 16); }
  static DEVICE float high(u32 pair) { return as_float(pair & 0xffff0000u); }
  static DEVICE u32 multiply(u32 a, u32 b) { return pack(low(a) * low(b), high(a) * high(b)); }

  static DEVICE void accumulate(Sums& c, const Tile& a, const Operand& b) {
    multiply_matrices<short>(c, a, b, [](auto first, auto second, auto sums) {
      return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(first, second, sums, 0, 0, 0);
    });
  }
};

struct Fp16 {
  static constexpr int MANTISSA_BITS = 10;
  using Pair = Vector<_Float16, 2>;

  static DEVICE u32 pack(float low, float high) { return __builtin_bit_cast(u32, Pair{_Float16(low), _Float16(high)}); }
  static DEVICE float low(u32 pair) { return __builtin_bit_cast(Pair, pair).x; }
  static DEVICE float high(u32 pair) { return __builtin_bit_cast(Pair, pair).y; }

  static DEVICE u32 multiply(u32 a, u32 b) {
    return __builtin_bit_cast(u32, __builtin_bit_cast(Pair, a) * __builtin_bit_cast(Pair, b));
  }

  static DEVICE void accumulate(Sums& c, const Tile& a, const Operand& b) {
    multiply_matrices<_Float16>(c, a, b, [](auto first, auto second, auto sums) {
      return __builtin_amdgcn_mfma_f32_16x16x16f16(first, second, sums, 0, 0, 0);
    });
  }
};

}  // namespace monolane

#include "platform/wave64.cuh"
