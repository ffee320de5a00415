// Hopper's instructions for the prefill kernels, each behind a small function. Shared memory has 32-bit addresses.
// tests/support/hopper.h is this file's twin for a CPU, but for clusters and boxes, which only gemm.cuh uses.
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define ENTRY(THREADS, Arguments, ATTRIBUTES) \
  extern "C" __global__ __launch_bounds__(THREADS, 1) ATTRIBUTES void entry(const __grid_constant__ Arguments arguments)

#include "common.cuh"

namespace monolane {

// Threads

DEVICE u32 thread_index() { return threadIdx.x; }
DEVICE u32 block_index() { return blockIdx.x; }
DEVICE u32 block_count() { return gridDim.x; }
DEVICE void sync_warp() { __syncwarp(); }
DEVICE void sync_block() { __syncthreads(); }
DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }
DEVICE void sync_named(u32 name, u32 threads) { asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory"); }
DEVICE void arrive_named(u32 name, u32 threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// The compiler then knows that the whole warp has one value.
DEVICE u32 from_first_lane(u32 value) { return __shfl_sync(~0u, value, 0); }
DEVICE float from_lane_xor(float value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
DEVICE bool in_any_lane(bool value) { return __any_sync(~0u, value); }
DEVICE u32 warp_least(u32 value) { return __reduce_min_sync(~0u, value); }

template <int COUNT>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// A kernel may start before the one ahead of it has ended. Until this returns, it may read only what never changes.
DEVICE void wait_for_earlier_kernels() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }

// Global memory

DEVICE void fence_device() { __threadfence(); }
DEVICE int increment(int* counter) { return atomicAdd(counter, 1); }

DEVICE Four<float> load_from_l2(const Four<float>* address) {
  const float4 value = __ldcg(reinterpret_cast<const float4*>(address));
  return {value.x, value.y, value.z, value.w};
}

// Shared memory

DEVICE u8* shared_memory() {
  extern __shared__ __align__(1024) u8 memory[];
  return memory;
}

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

DEVICE u32 load_word(u32 address) {
  u32 word;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(address));
  return word;
}

DEVICE Four<u32> load_vec(u32 address) {
  Four<u32> vec;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(vec.at[0]), "=r"(vec.at[1]), "=r"(vec.at[2]), "=r"(vec.at[3])
               : "r"(address));
  return vec;
}

// Lane 8m + r gives the address of row r of matrix m, which is 16 bytes. Lane 4r + w gets word w of each row r.
template <int COUNT>
DEVICE void load_matrices(u32* words, u32 address) {
  if constexpr (COUNT == 2) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(words[0]), "=r"(words[1])
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address));
  }
}

DEVICE void store_vec(u32 address, Four<u32> vec) {
  const auto [a, b, c, d] = vec.at;
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(a), "r"(b), "r"(c), "r"(d));
}

// Lets the tensor cores see what this thread has stored.
DEVICE void fence_before_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <bool TRANSPOSED>
DEVICE void store_matrices(u32 address, Four<u32> words) {
  const auto [a, b, c, d] = words.at;
  if constexpr (TRANSPOSED) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(a),
                 "r"(b), "r"(c), "r"(d));
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(a), "r"(b),
                 "r"(c), "r"(d));
  }
}

// Barriers in shared memory. A phase ends once all its arrivals, and all the bytes that it expects, have come.

DEVICE void init_barrier(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;\nfence.mbarrier_init.release.cluster;" ::"r"(barrier), "r"(arrivals)
               : "memory");
}

DEVICE void arrive(u32 barrier) { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory"); }

// At the same barrier in the cluster's block of this rank.
DEVICE void arrive_in_block(u32 barrier, u32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(barrier) : "r"(rank));
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DEVICE void arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// The arrival comes once this thread's `copy_vec`s so far have landed.
DEVICE void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

DEVICE void wait_for_phase(u32 barrier, u32 parity) {
  asm volatile(
      "{.reg .pred over; AGAIN: mbarrier.try_wait.parity.shared.b64 over, [%0], %1; @!over bra AGAIN;}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// Copies from global to shared memory

// Sixteen bytes, which are zeros unless `present`.
DEVICE void copy_vec(u32 target, const void* source, bool present = true) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(present ? 16 : 0)
               : "memory");
}

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Ends a group of this thread's `copy_vec`s. The wait is for all groups but the last PENDING.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
DEVICE void wait_for_committed_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

DEVICE void copy_bulk(u32 target, const void* source, u32 bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(target),
               "l"(source), "r"(bytes), "r"(barrier)
               : "memory");
}

// The driver's description of a tensor, and of the boxes that are copied from it.
struct alignas(64) TensorMap {
  u8 bytes[128];
};

// The box at this place, with zeros past the tensor's ends. It goes to so many blocks of the cluster.
template <int BLOCKS>
DEVICE void copy_box(u32 target, const TensorMap& map, Four<int> place, u32 barrier) {
  const auto [a, b, c, d] = place.at;
  if constexpr (BLOCKS == 1) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(target),
        "l"(&map), "r"(a), "r"(b), "r"(c), "r"(d), "r"(barrier)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(target),
        "l"(&map), "r"(a), "r"(b), "r"(c), "r"(d), "r"(barrier), "h"(u16((1 << BLOCKS) - 1))
        : "memory");
  }
}

DEVICE void prefetch_bulk(const void* source, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
}

// Arithmetic. A pair is two 16-bit floats in a word.

DEVICE float as_float(u32 bits) { return __uint_as_float(bits); }
DEVICE float greater(float a, float b) { return fmaxf(a, b); }

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <bool BF16 = BFLOAT16>
DEVICE u32 to_pair(float low, float high) {
  u32 pair;
  if constexpr (BF16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// The first or the second two of a word's E4M3 codes, as a pair of FP16.
DEVICE u32 widen_fp8(u32 word, int which) {
  u16 low, high;
  u32 pair;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(word));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(which == 0 ? low : high));
  return pair;
}

DEVICE float fp16_to_float(u16 half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

template <bool BF16 = BFLOAT16>
DEVICE float to_float(u16 half) {
  return BF16 ? as_float(u32(half) << 16) : fp16_to_float(half);
}

DEVICE u32 multiply_pairs(u32 a, u32 b) {
  asm("mul.rn." HALF "x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEVICE u32 subtract_pairs(u32 a, u32 b) {
  asm("sub.rn." HALF "x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
  asm("fma.rn." HALF "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// Each nibble of `choice` picks a byte of `low` (0 to 3) or of `high` (4 to 7). With 8 added, it spreads the byte's
// sign.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 choice) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(choice));
  return low;
}

// The tensor cores

// Adds the product of [64, 16] and [16, COLUMNS] to a warpgroup's sums, in the background. The instruction names each
// register, so fused/hopper.py writes these out:
//   from_registers<TRANSPOSED>(sums, left, right)  `left` is four pairs; `right` describes [COLUMNS, 16], or its
//                                                  transpose
//   from_shared(sums, left, right, adds)           both are descriptors; the sums start from zero unless it `adds`
//   from_fp8(sums, left, right, adds)              for [64, 32] and [COLUMNS, 32] in E4M3, the first in four words
template <int COLUMNS>
struct Mma;

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving the use of a register across a product's start or end.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

}  // namespace monolane
