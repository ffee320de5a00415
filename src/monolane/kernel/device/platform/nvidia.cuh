// NVIDIA, from Ampere on. All inline PTX is here. The simulator and cdna3.cuh have a twin of every function.
#pragma once

namespace monolane {
constexpr int LANES = 32;
}

#include "platform/types.cuh"

#define DEVICE __device__ __forceinline__
#define INLINED __attribute__((always_inline))  // for a lambda that the compiler would find too long
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define OFFSET_OF(Struct, field) __INTADDR__(&((Struct*)0)->field)  // NVRTC has no offsetof
#define KERNEL(Arguments, threads, body) \
  extern "C" __global__ void __launch_bounds__(threads, 1) entry(const __grid_constant__ Arguments a) { body(a); }

namespace monolane {

// Threads

// A value that all lanes have. The compiler then knows that a branch on it keeps them together.
DEVICE u32 uniform(u32 value) { return __shfl_sync(~0u, value, 0); }

DEVICE int thread_index() { return threadIdx.x; }
DEVICE int warp_index() { return uniform(threadIdx.x / LANES); }
DEVICE int memory_lane() { return threadIdx.x % LANES; }  // numbered so that neighbours' loads go together
DEVICE int block_index() { return blockIdx.x; }

// The same value, but the compiler cannot tell.
DEVICE int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// For a value that a whole warp shares.
DEVICE int opaque_uniform(int value) { return opaque(value); }

constexpr int RESERVED_SHARED_BYTES = 0;  // what the platform keeps for itself

DEVICE u8* shared_memory() {
  extern __shared__ __align__(128) u8 bytes[];
  return bytes;
}

DEVICE void sync_warp() { __syncwarp(); }

// A barrier for the whole block, which comes before any `sync_first<THREADS>`.
template <int THREADS>
DEVICE void sync_block() {
  __syncthreads();
}

// A barrier for the block's first THREADS threads.
template <int THREADS>
DEVICE void sync_first() {
  asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory");
}

// Four warps in a row together change how many registers each of their threads has. From Hopper on.
template <int REGISTERS>
DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
DEVICE void yield_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

DEVICE u32 shuffle_xor(u32 value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
DEVICE u32 warp_max(u32 value) { return __reduce_max_sync(~0u, value); }
DEVICE bool any_lane(bool value) { return __any_sync(~0u, value); }

// For a wait of the whole warp. A lane that is ready stays so.
DEVICE bool all_ready(bool ready) { return __all_sync(~0u, ready); }

// Time

// It moves in steps of 32 ns from Hopper on, and of about 1,000 before.
DEVICE u64 clock_ns() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Stands between two tries of a wait. Sleeping here was measured to gain nothing.
DEVICE void relax(int what) {}
DEVICE void sleep_ns(u32 ns) { __nanosleep(ns); }

// Ends the launch with an error, once this thread's stores have reached the host.
DEVICE void trap() {
  __threadfence_system();
  __trap();
}

// Words that change while others read them. Each 8-byte word is atomic; none of these orders any other access.

DEVICE Pack<u64, 2> peek_two(const u64* words) {
  Pack<u64, 2> value;
  asm volatile("ld.relaxed.gpu.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(value.at[0]), "=l"(value.at[1])
               : "l"(words)
               : "memory");
  return value;
}

DEVICE void poke(u64* word, u64 value) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

// The same for words that the host or another GPU reads or writes.

DEVICE Pack<u64, 2> peek_two_system(const u64* words) {
  Pack<u64, 2> value;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(value.at[0]), "=l"(value.at[1])
               : "l"(words)
               : "memory");
  return value;
}

DEVICE u64 peek_system(const u64* word) {
  u64 value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

DEVICE void poke_system(u64* word, u64 value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <class T>
DEVICE T peek_shared(const T* word) {
  return *static_cast<const volatile T*>(word);
}

template <class T>
DEVICE void poke_shared(T* word, T value) {
  *static_cast<volatile T*>(word) = value;
}

// Adds one to a counter in shared memory. A barrier must stand between that and its reading.
DEVICE void count_in_shared(u32* counter) { atomicAdd(counter, 1); }

// With a tagged word between two of these, the reader's SM sees all that the sender's had stored.
DEVICE void fence_between_sms() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// Memory that nothing writes during this pass. It must stay an ordinary load, since entry_list.cuh reads pages with it
// that other SMs wrote in earlier passes.
template <class T>
DEVICE T load_constant(const void* address) {
  __builtin_assume(__isGlobal(address));
  return *static_cast<const T*>(address);
}

// Memory that is read once, so the caches are told to drop it first.
DEVICE Vec load_once(const void* address) {
  Vec vec;
  asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(vec.at[0]), "=r"(vec.at[1]), "=r"(vec.at[2]), "=r"(vec.at[3])
               : "l"(address)
               : "memory");
  return vec;
}

// Barriers in shared memory and, from Hopper on, the bulk copies that complete on them

#if __CUDA_ARCH__ >= 900
#define MBARRIER_WAIT "mbarrier.try_wait"  // it may sleep for a while
#else
#define MBARRIER_WAIT "mbarrier.test_wait"
#endif

#if __CUDA_ARCH__ >= 1000
#define COPY_TARGET "shared::cta"  // on sm_120 the other is a call, which keeps registers from changing hands
#else
#define COPY_TARGET "shared::cluster"
#endif

struct Barrier {
  u64 state;
};

DEVICE void barrier_init(Barrier& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals) : "memory");
}

DEVICE void barrier_arrive(Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

// Whether the barrier's latest phase of this parity is complete.
DEVICE bool barrier_passed(Barrier& barrier, u32 parity) {
  u32 passed;
  asm volatile("{ .reg .pred p; " MBARRIER_WAIT ".parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
               : "=r"(passed)
               : "r"(shared_address(&barrier)), "r"(parity)
               : "memory");
  return passed;
}

// Lets later bulk copies see the ordinary stores that were ordered before this call.
DEVICE void fence_before_copies() { asm volatile("fence.proxy.async;" ::: "memory"); }

// Arrives at `landed`, whose phase then ends once copies have brought it so many bytes.
DEVICE void expect_bytes(Barrier& landed, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&landed)), "r"(bytes)
               : "memory");
}

// The bytes are read once, so L2 is told to drop them first.
DEVICE void bulk_copy(void* to, const void* from, u32 bytes, Barrier& landed) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  const u32 barrier = shared_address(&landed);
  asm volatile(
      "cp.async.bulk." COPY_TARGET
      ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

DEVICE void prefetch_to_l1(const void* line) { asm volatile("prefetch.global.L1 [%0];" ::"l"(line)); }

// Tensor cores

// Reads a tile from shared memory. `vecs(row, 0)` is the address of a row's first 8 values, and `vecs(row, 1)` of the
// rest.
template <class Vecs>
DEVICE Tile load_tile(int lane, Vecs vecs) {
  const void* row = vecs(lane % 16, lane / 16);
  Tile tile;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(tile.at[0]), "=r"(tile.at[1]), "=r"(tile.at[2]), "=r"(tile.at[3])
               : "r"(shared_address(row))
               : "memory");
  return tile;
}

template <class Vecs>
DEVICE Tile load_tile_transposed(int lane, Vecs vecs) {
  const void* row = vecs(lane % 8 + lane / 16 * 8, lane / 8 % 2);
  Tile tile;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(tile.at[0]), "=r"(tile.at[1]), "=r"(tile.at[2]), "=r"(tile.at[3])
               : "r"(shared_address(row))
               : "memory");
  return tile;
}

// Makes one product's sums, packed in pairs, the next one's operand.
DEVICE Operand to_operand(int lane, Pack<u32, LANE_ROWS> pairs) {
  Operand operand;
  UNROLL for (int i = 0; i < 2; ++i) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(operand.at[i]) : "r"(pairs.at[i]));
  }
  return operand;
}

// Numbers

DEVICE float as_float(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 as_bits(float value) { return __float_as_uint(value); }

// Bytes `first` and `first + 2`, each with its sign extended to 16 bits.
DEVICE u32 widen_signed_bytes(u32 word, int first) {
  u32 pair;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(word), "r"(first == 0 ? 0xa280 : 0xb391));
  return pair;
}

// The low or the high half of a pair, twice. A product of pairs reads it so at no cost.
DEVICE u32 in_both_halves(u32 pair, int which) {
  u16 low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(which == 0 ? low : high));
  return pair;
}

DEVICE float inverse_root(float x) {
  float y;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float fast_divide(float a, float b) {
  float y;
  asm("div.approx.ftz.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}

DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// The 16-bit types work on pairs, with the first value in a register's low half.

struct Bf16 {
  static constexpr int MANTISSA_BITS = 7;

  static DEVICE u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }

  static DEVICE float low(u32 pair) { return as_float(pair << 16); }
  static DEVICE float high(u32 pair) { return as_float(pair & 0xffff0000u); }

  static DEVICE u32 multiply(u32 a, u32 b) {
    u32 pair;
#if __CUDA_ARCH__ >= 900
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
#else
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(0x80008000));  // plus minus zero
#endif
    return pair;
  }

  static DEVICE void accumulate(Sums& c, const Tile& a, const Operand& b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c.at[0]), "+f"(c.at[1]), "+f"(c.at[2]), "+f"(c.at[3])
        : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b.at[0]), "r"(b.at[1]));
  }
};

struct Fp16 {
  static constexpr int MANTISSA_BITS = 10;

  static DEVICE u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }

  static DEVICE float low(u32 pair) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(pair)));
    return value;
  }

  static DEVICE float high(u32 pair) { return low(pair >> 16); }

  static DEVICE u32 multiply(u32 a, u32 b) {
    u32 pair;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
    return pair;
  }

  static DEVICE void accumulate(Sums& c, const Tile& a, const Operand& b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c.at[0]), "+f"(c.at[1]), "+f"(c.at[2]), "+f"(c.at[3])
        : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b.at[0]), "r"(b.at[1]));
  }
};

#if __CUDA_ARCH__ >= 890

// Four values as the bytes of a word, each rounded to the nearest E4M3. Those beyond 448 in size become that.
DEVICE u32 pack_fp8(const float (&four)[4]) {
  u16 low, high;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(low) : "f"(four[1]), "f"(four[0]));
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(high) : "f"(four[3]), "f"(four[2]));
  return low | u32(high) << 16;
}

// Such a word as two pairs of FP16: its bytes 0 and 1, then 2 and 3. If they `alternate`: 0 and 2, then 1 and 3.
DEVICE Pack<u32, 2> widen_fp8(u32 word, bool alternate) {
  Pack<u32, 2> pairs;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.at[0]), "=r"(pairs.at[1])
      : "r"(alternate ? __byte_perm(word, 0, 0x3120) : word));
  return pairs;
}

#endif

}  // namespace monolane

#if __CUDA_ARCH__ < 890
#include "platform/soft_fp8.cuh"
#endif
