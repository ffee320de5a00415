// How an SM is organised: its shard, its warps, and its shared memory.
#pragma once

#include "launch.cuh"

namespace monolane {

// A shard is a rank's slice of a model, or one of Laneformer's lanes. Each runs on SMS SMs of its own, much as a whole
// model would, and a launch holds LOCAL_SHARDS of them. "All SMs" means those of one shard. They take the grid's SMs in
// turn, as MI300X's eight dies do: so a lane's exchanges stay on one die, and a whole model's tiles spread over all.
DEVICE int local_shard() { return LOCAL_SHARDS == 1 ? 0 : u32(block_index()) % LOCAL_SHARDS; }
DEVICE int sm_index() {
  // With a drafter, there are too few registers for all that the compiler would work out from this ahead of time.
  const int block = HAS_DRAFTER ? opaque_uniform(block_index()) : block_index();
  return LOCAL_SHARDS == 1 ? block : u32(block) / LOCAL_SHARDS;
}
DEVICE int shard_index(const Launch& launch) {
  return (SHARDS == LOCAL_SHARDS ? 0 : launch.first_shard) + local_shard();
}
DEVICE int global_sm(const Launch& launch) { return shard_index(launch) * SMS + sm_index(); }

// Eight consumer warps compute. The producers come next and fill the ring, and then one thread keeps watch.
constexpr int WARPS = 8;
constexpr int CONSUMERS = WARPS * LANES;
constexpr int PRODUCERS = BULK_COPIES ? 1 : 3;
constexpr int WATCHDOG_THREAD = CONSUMERS + PRODUCERS * LANES;
constexpr int THREADS = CONSUMERS + 4 * LANES;
static_assert(WARPS == COLUMNS, "where each column needs something done, a warp does it");

DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
DEVICE constexpr int smaller(int a, int b) { return a < b ? a : b; }
DEVICE constexpr int larger(int a, int b) { return a > b ? a : b; }
DEVICE constexpr int next_power_of_two(int n) { return n <= 1 ? 1 : 2 * next_power_of_two(ceil_div(n, 2)); }

constexpr int TILE_ROWS = 16;     // of a tensor-core product
constexpr int STEP_COLUMNS = 16;  // of the matrix that one such product covers
constexpr int VEC_BYTES = 16;     // of one row: what a lane names when matrices are loaded
constexpr int RING_SLOTS = 32;    // the most chunks that the ring holds; a power of two
constexpr int BATCH_TURNS = 4;    // tiles for each warp, whose results are sent on together. More or fewer is slower
constexpr int RESIDUAL_TILES = ceil_div(HIDDEN, RESIDUAL_TILE_ROWS);
constexpr int RESIDUAL_SMS = smaller(RESIDUAL_TILES, SMS);             // the first so many hold its rows
constexpr int LOCAL_ROWS = ceil_div(RESIDUAL_TILES, SMS) * TILE_ROWS;  // of the residual

// Cards with bulk copies also let consumers take the producer's registers, and so have 216 in place of 168.
constexpr bool MANY_REGISTERS = BULK_COPIES;
constexpr bool SMALL_SHARED = SHARED_BYTES < 128 << 10;

// How much of the input a warp holds in registers at a time.
constexpr int WINDOW_STEPS = MANY_REGISTERS ? 32 : 16;
constexpr int LONGEST_WINDOW_STEPS = MANY_REGISTERS ? 48 : WINDOW_STEPS;  // if that is all of it

constexpr int ABSENT = -1;  // in place of the offset of a vector that a model does not have
constexpr float INFINITE = __builtin_bit_cast(float, 0x7f800000);
constexpr float LOG2_E = 1.4426950408889634f;

struct RingState {
  Barrier landed[RING_SLOTS];
  Barrier released[RING_SLOTS];
  u32 chunk_end[RING_SLOTS];  // the producer's: the bytes of the ring used up to each chunk's end, since the launch
};

// One job's part in a pass: its newest token, and the drafts after it.
struct Span {
  u32 position;
  u32 count;
};

// The model's passes verify drafts, if there are any. The other two kinds are the drafter's (drafter.cuh).
enum class PassKind : u32 { VERIFY, REMEMBER, DRAFT };

// The consumers announce each pass to the producer, and change it only once that has streamed it.
struct PassState {
  Barrier announced;
  Barrier streamed;
  Span spans[COLUMNS];
  int tokens[COLUMNS];
  alignas(8) u8 leave[COLUMNS];     // for each job
  alignas(8) u8 accepted[COLUMNS];  // for each job: how many drafts of the last pass stand in its answer
  u32 number;                       // from 1
  PassKind kind;

  DEVICE bool is_drafters() const { return HAS_DRAFTER && kind != PassKind::VERIFY; }
  DEVICE bool ends_launch() const { return !is_drafters() && leaves(); }
  DEVICE u64 leaves() const { return *reinterpret_cast<const u64*>(leave); }
  DEVICE bool any_accepted() const { return *reinterpret_cast<const u64*>(accepted) != 0; }
};

// What the sampler made of one column.
struct Choice {
  int token;
  u32 leave;
};

// How a job's learned drafts are doing.
struct JobDrafts {
  Span span;     // in the model's next pass, or the one under way
  u32 learned;   // how many of the span's drafts are the drafter's: all or none
  u32 dictated;  // if not 0, so many of its columns will stand in the answer
  float credit;  // the tokens that a dictated acceptance still owes
  float rate;    // these two go on from those of `Speculation`
  float weight;
  u32 is_unprofitable;  // at that rate, no number of them is worth its time
  u32 newest;           // the column of the last position that the drafter has remembered
};

// An MTP head that has streams drafts from all of the model's.
constexpr int HELD_STREAMS = AUTOREGRESSIVE && DRAFTER_HAS_STREAMS ? STREAMS : 1;

// What must outlast the drafter's passes.
struct DrafterState {
  JobDrafts jobs[COLUMNS];
  int tokens[COLUMNS];     // of the model's next pass
  int following[COLUMNS];  // the token after each position that the drafter has yet to remember
  u32 backlog;             // of each job's columns, so many are taken by such positions from earlier passes
  u32 taps_tag;            // changes whenever the drafter has remembered them
  u32 is_idle;             // between these two passes of the model
  u32 step;                // which draft an autoregressive drafter is making
  u32 rounds_before;       // the model's pass
  u32 rounds_before_own;   // the drafter's latest pass
  // Rows of a residual that is set aside: the one from which MTP drafts, or the one around DFlash 2's convolutions.
  float held[COLUMNS][HELD_STREAMS * LOCAL_ROWS];
};

// Where the residual has several streams (streams.cuh): this SM's rows, and how the next output is to join them.
struct StreamState {
  float rows[COLUMNS][STREAMS][LOCAL_ROWS];
  float write[COLUMNS][STREAMS];
  float carry[COLUMNS][STREAMS][STREAMS];  // from each old stream to each new one
};

struct Shared {
  RingState ring;
  PassState pass;
  Barrier routed;                       // tells the producer that the consumers know which weights come next
  float residual[COLUMNS][LOCAL_ROWS];  // this SM's rows. They are exchanged in 16 bits, but summed here in 32
  u32 logits_invalid[COLUMNS];          // some logit of this SM's is NaN or infinite
  Choice choices[COLUMNS];
  u32 refuted_match[COLUMNS];   // for each job: the longest match whose drafts failed since any were accepted
  u32 reductions[WARPS];        // how many each warp has made within its shard,
  u32 shard_reductions[WARPS];  // and between shards
  u32 asked;                    // by the host, to stop
  Wait waits[THREADS / LANES];  // each warp's latest
  u32 consumers_done;
  u32 producer_done;
  u64 phase_ns[int(Phase::COUNT)][2];
};

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }

// These two follow, in a model that has them.
constexpr u32 STREAMS_OFFSET = sizeof(Shared) + HAS_DRAFTER * sizeof(DrafterState);

DEVICE DrafterState& drafter() { return *reinterpret_cast<DrafterState*>(&shared() + 1); }
DEVICE StreamState& streams() { return *reinterpret_cast<StreamState*>(shared_memory() + STREAMS_OFFSET); }

// Whether this pass's blocks do. A drafter may go without.
DEVICE bool has_streams() { return STREAMS > 1 && (DRAFTER_HAS_STREAMS || !shared().pass.is_drafters()); }

// Next in shared memory comes the scratch, which the blocks use in turn, and so is as large as the largest block's
// `Scratch`. That type starts with the `Products` of projection.cuh, which every block needs. A block may write the
// rest once it has received a value of its own round, since by then every warp is done with the block before.
constexpr u32 SCRATCH_OFFSET = ceil_div(STREAMS_OFFSET + (STREAMS > 1) * sizeof(StreamState), 128) * 128;

template <class Scratch>
DEVICE Scratch& scratch() {
  return *reinterpret_cast<Scratch*>(shared_memory() + SCRATCH_OFFSET);
}

// All the rest is the ring.
constexpr u32 RING_END = SHARED_BYTES - RESERVED_SHARED_BYTES;

// Where the next chunk lies in the ring. The producer and the consumers see the same sizes in the same order, so each
// works this out alone.
struct RingCursor {
  const u32 ring_bytes;  // the program's constant
  u32 chunks = 0;
  u32 offset = 0;

  DEVICE u8* place(u32 bytes) {
    if (offset + bytes > ring_bytes) offset = 0;
    offset += bytes;
    return shared_memory() + (RING_END - ring_bytes) + offset - bytes;
  }
};

// The only way to wait. The time limit is kept by the watchdog, so that these loops stay a few instructions long.
//
// A consumer's lanes must leave a wait together, and the compiler must be able to prove it. Or it lets them part, and
// from there on each shuffle may take a detour that costs a microsecond. tests/kernel/test_build.py checks this.
template <class Ready>
DEVICE void wait_until(Wait what, Ready ready) {
  while (!ready()) {
    poke_shared(&shared().waits[thread_index() / LANES], what);
    relax(int(what));
  }
}

}  // namespace monolane
