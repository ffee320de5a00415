// The loop of read_loop.cuh for cards without bulk copies: every thread keeps a few plain loads in flight.
#pragma once

namespace monolane {

constexpr int THREADS = 1024;
constexpr int LOADS = 4;
constexpr u32 CHUNK_BYTES = LOADS * THREADS * sizeof(Vec);

struct Range {
  const u8* start;
  u64 bytes;  // whole chunks
  int sms;
  u32* digests;  // one for each thread. Without a result, the compiler would drop the loads
};

DEVICE void read_range(const Range& range) {
  const int thread = warp_index() * LANES + memory_lane();
  u32 digest = 0;
  ROLLED for (u64 at = u64(block_index()) * CHUNK_BYTES; at < range.bytes; at += u64(range.sms) * CHUNK_BYTES) {
    Vec vecs[LOADS];
    UNROLL for (int i = 0; i < LOADS; ++i) vecs[i] = load_once(range.start + at + (i * THREADS + thread) * sizeof(Vec));
    UNROLL for (const Vec& vec : vecs) digest ^= vec.at[0] ^ vec.at[1] ^ vec.at[2] ^ vec.at[3];
  }
  range.digests[block_index() * THREADS + thread] = digest;
}

}  // namespace monolane

KERNEL(monolane::Range, monolane::THREADS, monolane::read_range)
