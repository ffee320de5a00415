// What the host and the kernel tell each other. kernel/abi.py is the host's side, and the generated source checks
// that the two agree.
#pragma once

namespace monolane {

// Why a job makes the kernel leave. Any SM may raise these, and an election brings them to all.
enum Leave : u32 { ASKED = 1, MASK_LATE = 2, LOGITS_INVALID = 4, NOTHING_ALLOWED = 8, ANSWER_ENDED = 16 };

// What a thread can wait for.
enum class Wait : u8 {
  NOTHING,
  VECTOR,
  QKV,
  PARTIALS,
  BALLOTS,
  CHUNK,
  RING_ROOM,
  NEXT_PASS,
  PRODUCER,
  PACE,
  MASK,
  ROUTER,
  ROUTES,
  OUTPUTS,
  SHARD_BALLOTS
};

// The parts of a pass that a profile tells apart.
enum class Phase : int {
  EMBEDDING,
  QKV,
  ATTENTION,
  MERGE,
  RECURRENCE,
  OUT,
  ROUTER,
  GATE_UP,
  DOWN,
  HEAD,
  SAMPLER,
  LOOKUP,
  SHARDS,
  COUNT
};

// The words of host memory that are not tokens or masks. LEAVE_SIGNAL has a byte for each job. ABORT_SIGNAL
// says that another rank has died.
enum Signal : int { STOP_SIGNAL, LEAVE_SIGNAL, STUCK_SIGNAL, ABORT_SIGNAL };

constexpr int COLUMNS = 8;  // of a tensor-core product: the most tokens in a pass, and the most jobs in a launch
constexpr int MAX_RANKS = 8;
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

// One sequence. The kernel starts with `token` at `position`, and all earlier positions are in the cache.
struct Job {
  Sampling sampling;
  const int* pages;
  float* states[2];   // a model with recurrent state has it after n tokens in states[n % 2]
  int* history;       // the sequence so far, with room for the answer. Null unless the job speculates
  const int* forced;  // the first `forced_count` new tokens
  const u64* mask;    // in host memory, or null: [shard][SM][the SM's tile of the head], 16 bits a word
  u64* records;       // in host memory: a token's id, and with logprobs its own and the likeliest's (id, logprob)
  float* logits;      // [new token][vocab], or null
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
};

struct Inbox;
struct Mail;

// The weights, the cache, the state and the mail are those of the launch's shards, one after another.
struct Launch {
  const u8* weights;
  u8* cache;
  u64 cache_layer_bytes;
  const float* rope;  // [position][cos or sin][HEAD_DIM / 2]
  Mail* mail;         // zeroed for each launch
  float* candidates;  // the sampler's, -infinity where no token stands
  u64* signals;       // in host memory
  u64* profile;       // [block][phase][wait or work], in ns
  u16* routes;        // [position][layer][choice], or null: the chosen experts, for the check
  u64 timeout_ns;     // for one pass
  u64 mask_patience_ns;
  u32 record_tag;  // differs from that of earlier launches, so the host need not clear the records
  Pace pace;
  int job_count;
  int column_bits;  // job j has the columns whose index, shifted right by this, is j
  Job jobs[COLUMNS];
  Inbox* inboxes[MAX_RANKS];  // each rank's, zeroed for each launch
  int first_shard;
};

}  // namespace monolane
