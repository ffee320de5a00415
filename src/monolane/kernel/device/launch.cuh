// What the host and the kernel tell each other. kernel/abi.py is the host's side, and the generated source checks
// that the two agree.
#pragma once

namespace monolane {

// Why a job makes the kernel leave. Any SM may raise these, and the sampler's first reduction brings them to all.
enum Leave : u32 { ASKED = 1, MASK_LATE = 2, LOGITS_INVALID = 4, NOTHING_ALLOWED = 8, ANSWER_ENDED = 16 };

// What a thread can wait for. A timeout's report has WAIT_BITS for each warp.
constexpr int WAIT_BITS = 5;
enum class Wait : u8 {
  NOTHING,
  VECTOR,
  QKV,
  PARTIALS,
  REDUCTION,
  CHUNK,
  RING_ROOM,
  NEXT_PASS,
  PRODUCER,
  PACE,
  MASK,
  ROUTER,
  ROUTES,
  OUTPUTS,
  SHARD_REDUCTION,
  STREAMS,
  ENTRIES,
  CANDIDATES,
  COUNT
};
static_assert(int(Wait::COUNT) <= 1 << WAIT_BITS);

// The parts of a pass that a profile tells apart.
enum class Phase : int {
  EMBEDDING,
  STREAMS,
  QKV,
  QUERIES,
  ABSORB,
  ATTENTION,
  MERGE,
  VALUES,
  RECURRENCE,
  OUT,
  ROUTER,
  GATE_UP,
  DOWN,
  COMPRESSOR,
  INDEXER,
  TOP_K,
  HEAD,
  SAMPLER,
  LOOKUP,
  SHARDS,
  DRAFTER,
  COUNT
};

// The words of host memory that are not tokens or masks.
enum class Signal : int {
  STOP,
  ABORT,       // another rank has died
  LEAVE,       // a byte for each job
  MAIL_BYTES,  // this and the next two answer a launch with no jobs: the sizes of what the host must allocate
  INBOX_BYTES,
  CANDIDATES_BYTES,
  STUCK,  // the first of a word for each SM
  COUNT
};

constexpr int COLUMNS = 8;  // of a tensor-core product: the most tokens in a pass, and the most jobs in a launch
constexpr int MAX_DRAFTS = COLUMNS - 1;
constexpr int ACCEPTANCE_MEMORY = 16;  // drafts, beyond which older ones fade from a job's rate of acceptance
constexpr int MAX_RANKS = 8;
constexpr int MAX_POOLS = 10;
constexpr int MAX_ROPES = 8;
constexpr int MAX_STOP_IDS = 64;
constexpr u32 IN_PROMPT = 1u << 30;

// A record's first word: the token, then how many drafts its pass tried, then whether it follows an accepted one.
constexpr int DRAFTED_SHIFT = 24;
constexpr int ACCEPTED_SHIFT = 28;

struct Sampling {
  u64 seed;
  const float* bias;  // [vocab], or null
  u32* seen;          // [vocab]: how often the answer has the token, plus IN_PROMPT. Null without penalties
  float repetition_penalty;
  float frequency_penalty;
  float presence_penalty;
  float temperature;  // 0 is greedy
  float log_min_p;
  float top_p;
  int top_k;        // 0 is off
  int logprobs;     // -1 is off
  int vocab_limit;  // no token from here on is chosen
};

// What a learned drafter needs to know of a job.
struct Speculation {
  float* logits;   // [new token][MAX_DRAFTS][vocab], or null: for the check, those of the drafts after each token
  int* tokens;     // [new token][MAX_DRAFTS], or null
  float worth;     // the share of a pass that an accepted draft saves. With 0, the job gets none
  float rate;      // at which its drafts were accepted before this launch
  float weight;    // how many drafts that rate stands for
  float dictated;  // if not 0, drafts stand in the answer, right or wrong, so that a pass gives this many tokens
};

// One sequence. The kernel starts with `token` at `position`, and all earlier positions are in the cache.
struct Job {
  Sampling sampling;
  Speculation speculation;
  const int* pages;   // [pool][table_length]: a page table for each pool
  int* history;       // the sequence so far, with room for the answer. Null unless drafts are looked up
  const int* forced;  // the first `forced_count` new tokens
  const u64* mask;    // in host memory, or null: [shard][SM][the SM's tile of the head], 16 bits a word
  u64* records;       // in host memory: a token's id, and with logprobs its own and the likeliest's (id, logprob)
  float* logits;      // [new token][vocab], or null
  int table_length;
  int slots[2];  // recurrent state after n tokens is in slots[n % 2]
  int token;
  int position;
  int max_tokens;
  int forced_count;
  int stop_count;
  int stop_ids[MAX_STOP_IDS];
};

// The least time between one SM's copies. It changes no result.
struct Pace {
  u32 ns_per_mb;
  u32 urgent_ns_per_mb;
  u32 drafted_ns_per_mb;  // where there is a drafter, for passes with drafts
};

// The limits count the drafts of one job in one pass. kernel/drafts.py works out the costs.
struct Drafts {
  const int* token_ids;  // for each row of the drafter's head, or null if row i is token i
  int most_looked_up;
  int most_learned;
  u32 probe_interval;    // while learned drafts do not pay, one is tried at every so many positions
  float costs[COLUMNS];  // of making and verifying so many, in passes without any
};

// One kind of memory: [layer][local shard][page or slot].
struct Pool {
  u8* start;
  u64 stride_bytes;  // of one shard's layer
  float* journals;   // for recurrent state: [layer][local shard][column], what each draft would change
};

struct Inbox;

// The weights and the mail are those of the launch's shards, one after another.
struct Launch {
  const u8* weights;
  const u8* offloadable;  // the parameters that may lie in host memory
  u64 offloadable_bytes;  // of each shard
  Pool pools[MAX_POOLS];
  const float* ropes[MAX_ROPES];  // each [position][cos or sin][half a head]
  u8* mail;                       // zeroed for each launch
  float* candidates;              // the sampler's, -infinity where no token stands
  u64* signals;                   // in host memory
  u64* profile;                   // [SM][phase][wait or work], in ns
  u32* routes;                    // for the check, or null: see `Routes` in prefill/routes.py
  const u32* route_starts;
  u64 timeout_ns;  // for one pass
  u64 mask_patience_ns;
  u32 record_tag;  // differs from that of earlier launches, so the host need not clear the records
  Pace pace;
  Drafts drafts;
  int job_count;
  int column_bits;  // job j has the columns whose index, shifted right by this, is j
  Job jobs[COLUMNS];
  Inbox* inboxes[MAX_RANKS];  // each rank's, zeroed for each launch
  int first_shard;

  DEVICE u64* signal(Signal which) const { return signals + int(which); }
};

}  // namespace monolane
