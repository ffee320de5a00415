// How an SM is organised: its shard, its warps, and its shared memory.
#pragma once

#include "launch.cuh"

namespace monolane {

// A shard is a rank's slice of a model, or one of Laneformer's lanes. Each runs on SMS SMs of its own, much as a whole
// model would, and a launch holds LOCAL_SHARDS of them. "All SMs" means those of one shard. They take the blocks in
// turn, as MI300X's eight dies do: so a lane's exchanges stay on one die, and a whole model's tiles spread over all.
DEVICE int local_shard() { return LOCAL_SHARDS == 1 ? 0 : u32(block_index()) % LOCAL_SHARDS; }
DEVICE int sm_index() { return LOCAL_SHARDS == 1 ? block_index() : u32(block_index()) / LOCAL_SHARDS; }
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
constexpr int RUN_BYTES = 16;     // of one row: what a lane names when matrices are loaded
constexpr int RING_SLOTS = 32;    // the most chunks that the ring holds; a power of two
constexpr int BATCH_TURNS = 4;    // tiles for each warp, whose results are sent on together. More or fewer is slower
constexpr int LOCAL_ROWS = ceil_div(ceil_div(HIDDEN, RESIDUAL_TILE_ROWS), SMS) * TILE_ROWS;  // of the residual

// Cards with bulk copies also let consumers take the producer's registers, and so have 216 in place of 168.
constexpr bool MANY_REGISTERS = BULK_COPIES;
constexpr bool SMALL_SHARED = SHARED_BYTES < 128 << 10;

// How much of the input a warp holds in registers at a time.
constexpr int WINDOW_STEPS = MANY_REGISTERS ? 32 : 16;
// The queries that go through a KV head's pages together: as many eights as leave their sums room in the registers.
constexpr int FITTING_EIGHTS = (MANY_REGISTERS ? 96 : 32) / (HEAD_DIM / STEP_COLUMNS * LANE_SUMS);
constexpr int SWEEP_QUERIES = 8 * smaller(smaller(GROUP, 4), larger(FITTING_EIGHTS, 1));
// Those whose sums the warps merge at a time. More would take shared memory from the ring.
constexpr int MERGED_QUERIES = HEAD_DIM <= 64    ? 8
                               : HEAD_DIM <= 128 ? (GROUP > 4 && !SMALL_SHARED ? 8 : 4)
                                                 : (SMALL_SHARED ? 2 : 4);

constexpr int ABSENT = -1;  // in place of the offset of a vector that a model does not have
constexpr float INFINITE = __builtin_bit_cast(float, 0x7f800000);
constexpr float LOG2_E = 1.4426950408889634f;

struct RingState {
  Barrier landed[RING_SLOTS];
  Barrier released[RING_SLOTS];
  u32 chunk_end[RING_SLOTS];  // the producer's: the bytes of the ring used up to each chunk's end, since the launch
};

// One job's part in a pass: its newest token, and the drafts after it.
struct Stretch {
  u32 position;
  u32 count;
};

// The consumers announce each pass to the producer, and change it only once that has streamed it.
struct PassState {
  Barrier announced;
  Barrier streamed;
  Stretch stretches[COLUMNS];
  int tokens[COLUMNS];
  alignas(8) u8 leave[COLUMNS];  // for each job
  u32 number;                    // from 1

  DEVICE u64 leaves() const { return *reinterpret_cast<const u64*>(leave); }
};

// What the sampler made of one column.
struct Choice {
  int token;
  u32 leave;
};

// One of the experts that a column's token goes through.
struct Route {
  u32 expert;
  float weight;
};

struct AttentionState {
  Run queries[SWEEP_QUERIES][HEAD_DIM / 8 + 1];  // the spare run spreads the rows over the banks
  Run fresh[COLUMNS][2][HEAD_DIM / 8];           // the keys and values of a stretch
  Run gates[GATED_ATTENTION ? SWEEP_QUERIES : 1][HEAD_DIM / 8];
  float peaks[WARPS][MERGED_QUERIES];
  float totals[WARPS][MERGED_QUERIES];
};

constexpr int STATE_LANES = 32;  // that hold four columns each of a recurrent head. Any others repeat their work

// One warp's copy of a recurrent head's query and key, and their products with its rows of the state.
struct Recurrence {
  Pack<float, 4> query[STATE_LANES];
  Pack<float, 4> key[STATE_LANES];
  Pack<float, 4> by_query[STATE_LANES];
  Pack<float, 4> by_key[STATE_LANES];
};

// Each warp's share of the results of a batch of tiles.
template <int WIDTH>
struct Batch {
  float sums[BATCH_TURNS * WARPS][WIDTH][TILE_ROWS];  // tile by tile
  float squares[WIDTH][WARPS];
};

struct Shared {
  RingState ring;
  PassState pass;
  AttentionState attention;
  Barrier routed;
  Route routes[COLUMNS][CHOSEN_EXPERTS];
  // Attention and the recurrence have a barrier after every warp's last product, and another before the next.
  union {
    struct {
      Batch<1> batches[2];  // used in turn: between one's reading and its next writing stands the other's barrier
      Pack<Operand, 2> inputs[WARPS][WINDOW_STEPS / 2][4];
    } narrow;
    Batch<COLUMNS> wide;
    Recurrence recurrence[WARPS];
    float mixtures[WARPS][MERGED_QUERIES][HEAD_DIM + 4];
  };
  float residual[COLUMNS][LOCAL_ROWS];  // this SM's rows. They are exchanged in 16 bits, but summed here in 32
  u32 logits_invalid[COLUMNS];          // some logit of this SM's is NaN or infinite
  Choice choices[COLUMNS];
  u32 refuted_match[COLUMNS];   // for each job: the longest match whose drafts failed since any were accepted
  u32 asked;                    // by the host, to stop
  Wait waits[THREADS / LANES];  // each warp's latest
  u32 consumers_done;
  u32 producer_done;
  u64 phase_ns[int(Phase::COUNT)][2];
};

// The rest of shared memory is the ring.
constexpr u32 RING_OFFSET = ceil_div(sizeof(Shared), 128) * 128;
static_assert(RESERVED_SHARED_BYTES + RING_OFFSET < SHARED_BYTES,
              "this card has too little shared memory for the model");
constexpr u32 RING_BYTES = SHARED_BYTES - RESERVED_SHARED_BYTES - RING_OFFSET;
// A bulk copy needs its room from the start, so the ring must hold one while another is read.
constexpr u32 MAX_CHUNK_BYTES = BULK_COPIES ? RING_BYTES / 2 : RING_BYTES;

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }

// Where the next chunk lies in the ring. The producer and the consumers see the same sizes in the same order, so each
// works this out alone.
struct RingCursor {
  u32 chunks = 0;
  u32 offset = 0;

  DEVICE u8* place(u32 bytes) {
    if (offset + bytes > RING_BYTES) offset = 0;
    offset += bytes;
    return shared_memory() + RING_OFFSET + offset - bytes;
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
