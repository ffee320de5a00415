// Where a block keeps what it remembers of a sequence: in its own layer of one of the launch's pools.
#pragma once

#include "shared.cuh"

namespace monolane {

constexpr int NO_WINDOW = 1 << 30;

struct PoolSpec {
  int index = 0;
  int window = NO_WINDOW;  // how many positions a query sees, its own included
};

// Layers that differ only in their pool, as with a window and without, share one copy of their code.
struct MemorySpec {
  PoolSpec usual;
  PoolSpec other;
  u64 in_other = 0;  // a bit for each layer of the two pools, in the order of the pass
};

// Blocks run in loops, so the consumers and the producer each count the layers that a pass has used of every pool.
class MemoryCursor {
 public:
  template <MemorySpec M>
  DEVICE u32 window() const {
    return is_other<M>() ? M.other.window : M.usual.window;
  }

  template <MemorySpec M>
  DEVICE const int* page_table(const Job& job) const {
    return job.pages + index<M>() * job.table_length;
  }

  // The address of one of the layer's pages or slots, which have this size.
  template <MemorySpec M>
  DEVICE u8* address(const Launch& launch, u64 number, u64 bytes) const {
    const Pool& pool = launch.pools[index<M>()];
    return pool.start + shard_layer<M>() * pool.stride_bytes + number * bytes;
  }

  // The layer's journal for one column, which has so many values.
  template <MemorySpec M>
  DEVICE float* journal(const Launch& launch, int column, u64 values) const {
    return launch.pools[index<M>()].journals + (shard_layer<M>() * COLUMNS + column) * values;
  }

  template <MemorySpec M>
  DEVICE void next_layer() {
    const bool other = is_other<M>();
    counts_[M.other.index / 2] += u32(other) << M.other.index % 2 * 16;
    counts_[M.usual.index / 2] += u32(!other) << M.usual.index % 2 * 16;
  }

 private:
  template <MemorySpec M>
  DEVICE bool is_other() const {
    return M.in_other != 0 && M.in_other >> (done(M.usual.index) + done(M.other.index)) & 1;
  }

  template <MemorySpec M>
  DEVICE int index() const {
    return is_other<M>() ? M.other.index : M.usual.index;
  }

  template <MemorySpec M>
  DEVICE int shard_layer() const {
    return (is_other<M>() ? done(M.other.index) : done(M.usual.index)) * LOCAL_SHARDS + local_shard();
  }

  DEVICE u32 done(int pool) const { return counts_[pool / 2] >> pool % 2 * 16 & 0xffff; }

  u32 counts_[MAX_POOLS / 2] = {};  // two to a register, which are scarce
};

}  // namespace monolane
