// Gated DeltaNet: attention replaced by a matrix of state for each value head.
//
// A sequence has two slots of state. A pass reads the one of its position's parity and writes the other, so it can be
// run again. Like a page of the cache, each part of the state is read back only by the SM that wrote it.
//
// Only a span's first token writes the state. Its drafts go on from there in registers, and each notes in a journal
// what it changed. The journals of those that are accepted are applied with the same operations in the same order, so
// the state has the bits that plain decoding would give it. A wide pass does that for the pass before it, since it
// reads the state anyway. Before a narrow pass, or the kernel's end, `commit` does.
#pragma once

#include "residual.cuh"

namespace monolane {

struct DeltaNetSpec {
  BlockSpec block;
  Projection qkvz;  // all queries, all keys, all values, all output gates
  Projection ba;    // for each head how strongly it writes, then for each how fast it forgets
  Projection out;
  long long conv;  // [channel][tap]
  long long a_log;
  long long dt_bias;
  long long out_norm;
  int key_heads;
  int value_heads;
  int key_dim;
  int value_dim;
  int taps;
  int journal_values;
};

template <DeltaNetSpec S>
class DeltaNet {
  using Four = Pack<float, 4>;
  static constexpr int STATE_LANES = 32;  // that hold four columns each of a head's state. Any others repeat their work

  // What one token brings to a head, whatever its state is.
  struct Token {
    Four query[STATE_LANES];
    Four key[STATE_LANES];
    Four value[STATE_LANES];
    float decay;
    float beta;
    float query_scale;
    float key_scale;
    float overlap;  // of the query with the normalised key
  };

  // The products of a token's query and key with one warp's rows of the state.
  struct Recalled {
    Four by_query[STATE_LANES];
    Four by_key[STATE_LANES];
  };

  struct Recurrence {
    Token tokens[WARPS];          // each warp prepares one of a span's. In a narrow pass, each has its own copy
    Recalled recalled[2][WARPS];  // used by the tokens in turn, so that each needs only one barrier
  };

 public:
  static constexpr long long BYTES = S.block.bytes;

  struct Scratch {
    union {
      Products products;
      Recurrence recurrence;
    };
    float inputs[COLUMNS][WARPS * TILE_ROWS];  // of the convolution, for a wide batch of tiles
  };

  struct Mail : CommonMail {
    VectorBox<S.out.columns> recalled;
    alignas(128) u64 qkv[COLUMNS][S.qkvz.rows / 2 + S.ba.rows];
  };

  template <class Reader>
  static DEVICE bool stream(Reader& reader, const u8* weights) {
    Tiling<S.ba>::stream(reader, weights);
    Tiling<S.qkvz>::stream(reader, weights);
    if (!reader.await_pass()) return false;
    if constexpr (Reader::COPIES) {
      Reader::template require_room<CHUNK_BYTES>();
      for_each_head(reader.launch.job_count, [&](int job, int head) {
        const int behind = live_columns(reader.launch) == 1 ? 0 : unapplied<COLUMNS>(job);
        const u8* state = reinterpret_cast<const u8*>(slot(reader, job, behind) + head * HEAD_VALUES);
        ROLLED for (int chunk = 0; chunk < CHUNKS; ++chunk)
            whole_chunk(reader, state + chunk * CHUNK_BYTES, CHUNK_BYTES);
      });
      reader.memory.template next_layer<S.block.memory>();
    }
    Tiling<S.out>::stream(reader, weights);
    return true;
  }

  template <int WIDTH>
  static DEVICE void run(Consumer& self, const u8* weights) {
    Mail& mail = self.mail<Mail>();
    const u32 before = self.round++;
    Matvec<S.ba, WIDTH>::run(self, Phase::QKV, weights, mail.residual, before, [&](Output output) {
      u64* word = &mail.qkv[output.column][RATES + output.row % S.value_heads * 2 + output.row / S.value_heads];
      if (output.exists) send(word, as_bits(output.value), self.round);
    });

    const int job = column_at<WIDTH>(self.launch, self.warp).job;
    const auto prefetch = [&](u32 row) {
      if (row >= CHANNELS) return 0.0f;
      const int behind = unapplied<WIDTH>(job);
      prefetch_to_l1(history(self, job, row, behind));
      prefetch_to_l1(weights + S.conv + 2 * S.taps * row);
      UNROLL for (int back = 0; back < S.taps - 1 && WIDTH > 1; ++back) {
        if (back < behind) prefetch_to_l1(noted_input(self, job, behind - back, row));
      }
      return 0.0f;
    };
    const auto finish = [&](Output output) {
      const bool is_channel = output.exists && output.row < CHANNELS;
      const Four before =
          is_channel && !is_first(job) ? history_after(self, job, output.row, unapplied<WIDTH>(job)) : Four{};
      if constexpr (WIDTH > 1) {  // a draft needs the inputs of the columns before it
        input_of(output.column, output.local) = output.value;
        sync_consumers();
      }
      if (is_channel) output.value = convolve<WIDTH>(self, weights, output, before);
      const u32 pair = output.pair();
      if (output.sends()) send(&mail.qkv[output.column][output.row / 2], pair, self.round);
    };
    Matvec<S.qkvz, WIDTH>::run(self, Phase::QKV, weights, mail.residual, before, finish, prefetch);

    for_each_head(WIDTH == 1 ? 1 : self.launch.job_count,
                  [&](int job, int head) { run_head<WIDTH>(self, weights, job, head); });
    self.memory.next_layer<S.block.memory>();

    Matvec<S.out, WIDTH>::run(self, Phase::OUT, weights, mail.recalled, self.round, [&](Output output) {
      add_to_residual<WIDTH, S.block.shard_sum>(self, Phase::OUT, output);
    });
  }

  // On the SMs that computed the drafts. Spans have moved on by now, so the state goes to the slot before the pass.
  static DEVICE void commit(Consumer& self) {
    for_each_head(self.launch.job_count, [&](int job, int head) {
      if (const int drafts = uniform(shared().pass.accepted[job])) commit_head(self, job, head, drafts);
    });
    ROLLED for (int job = 0; job < self.launch.job_count; ++job) commit_history(self, job);
    self.memory.next_layer<S.block.memory>();
    self.mark_work(Phase::RECURRENCE);
  }

 private:
  static constexpr int KEYS = S.key_heads * S.key_dim;
  static constexpr int VALUES = S.value_heads * S.value_dim;
  static constexpr int CHANNELS = 2 * KEYS + VALUES;     // that go through the convolution
  static constexpr int RATES = (CHANNELS + VALUES) / 2;  // where `ba` goes in the mail, in FP32
  static constexpr int HEAD_VALUES = S.key_dim * S.value_dim;
  static constexpr long long LAYER_VALUES = S.value_heads * HEAD_VALUES + 4 * CHANNELS;

  // A lane holds four columns of a head's state, for each of its warp's rows.
  static constexpr int CHUNK_ROWS = S.key_dim % 32 == 0 ? 32 : 16;
  static constexpr int CHUNKS = S.key_dim / CHUNK_ROWS;
  static constexpr int CHUNK_BYTES = CHUNK_ROWS * S.value_dim * 4;
  static constexpr int WARP_ROWS = CHUNK_ROWS / WARPS;
  static_assert(S.key_dim <= 4 * STATE_LANES && S.value_dim <= 4 * STATE_LANES && S.taps <= 4 &&
                S.block.shard_sum.delayed.end == 0);

  using State = Four[CHUNKS * WARP_ROWS];

  // What one token does to a head's state: each row is decayed, and gets its factor times `change`.
  struct Update {
    Four change[S.value_dim / 4];
    float factors[S.key_dim];
    float decay;
  };

  struct Journal {
    Update heads[S.value_heads];
    float inputs[CHANNELS];  // of the convolution
  };
  static_assert(sizeof(Journal) == 4 * S.journal_values);

  static DEVICE Journal& journal(const Consumer& self, int column) {
    return *reinterpret_cast<Journal*>(self.memory.journal<S.block.memory>(self.launch, column, S.journal_values));
  }

  static DEVICE int state_lane(const Consumer& self) {
    return LANES == STATE_LANES ? self.lane : self.lane % STATE_LANES;
  }

  // The row of a head's state that a warp holds at this index.
  static DEVICE int row_of(const Consumer& self, int i) {
    return i / WARP_ROWS * CHUNK_ROWS + self.warp * WARP_ROWS + i % WARP_ROWS;
  }

  // The layer's state before the pass, or with `after` 1, after it. Only the parity of `after` matters.
  static DEVICE float* slot(const auto& self, int job, int after) {
    const int number = self.launch.jobs[job].slots[(shared().pass.spans[job].position + after) % 2];
    return reinterpret_cast<float*>(
        self.memory.template address<S.block.memory>(self.launch, number, 4 * LAYER_VALUES));
  }

  static DEVICE Four* history(const Consumer& self, int job, u32 channel, int after) {
    return reinterpret_cast<Four*>(slot(self, job, after) + S.value_heads * HEAD_VALUES) + channel;
  }

  static DEVICE bool is_first(int job) { return shared().pass.spans[job].position == 0; }

  // How many of the last pass's drafts were accepted, and are not in the stored state yet.
  template <int WIDTH>
  static DEVICE int unapplied(int job) {
    return WIDTH == 1 ? 0 : shared().pass.accepted[job];
  }

  // Only a late mask makes a pass run again, and only then is the state that it started from wanted in its slot.
  template <int WIDTH>
  static DEVICE bool stores_start(const Consumer& self, int job) {
    return unapplied<WIDTH>(job) > 0 && self.launch.jobs[job].mask;
  }

  template <class Visit>
  static DEVICE void for_each_head(int jobs, Visit visit) {
    ROLLED for (u32 share = SMS - 1 - sm_index(); share < jobs * S.value_heads; share += SMS) {
      visit(share / S.value_heads, share % S.value_heads);
    }
  }

  // This lane's part of one of those rows in a slot.
  static DEVICE Four& stored(const Consumer& self, int job, int head, int after, int i) {
    Four* state = reinterpret_cast<Four*>(slot(self, job, after) + head * HEAD_VALUES);
    return state[row_of(self, i) * (S.value_dim / 4) + state_lane(self)];
  }

  static DEVICE float& input_of(int column, u32 local) {
    return scratch<Scratch>().inputs[column][local % (WARPS * TILE_ROWS)];
  }

  // A channel's history once it has had this input.
  static DEVICE Four pushed(Four history, float input) {
    history.at[S.taps - 1] = input;
    return {history.at[1], history.at[2], history.at[3], 0};
  }

  static DEVICE float* noted_input(const Consumer& self, int job, int draft, u32 channel) {
    return journal(self, (job << self.launch.column_bits) + draft).inputs + channel;
  }

  // A channel's history once it has had the inputs of so many of the last pass's drafts.
  static DEVICE Four history_after(const Consumer& self, int job, u32 channel, int drafts) {
    Four inputs = *history(self, job, channel, drafts);
    UNROLL for (int back = S.taps - 2; back >= 0; --back) {
      if (back < drafts) inputs = pushed(inputs, *noted_input(self, job, drafts - back, channel));
    }
    return inputs;
  }

  // The causal convolution is done by whoever made the channel's input, so that no other SM needs its history.
  template <int WIDTH>
  static DEVICE float convolve(const Consumer& self, const u8* weights, Output output, Four inputs) {
    const Column column = column_at<WIDTH>(self.launch, output.column);
    const u32 channel = output.row;
    if (column.index == 0 && stores_start<WIDTH>(self, column.job)) *history(self, column.job, channel, 0) = inputs;
    UNROLL for (int back = S.taps - 1; back > 0 && WIDTH > 1; --back) {
      if (back <= column.index) inputs = pushed(inputs, input_of(output.column - back, output.local));
    }
    inputs.at[S.taps - 1] = output.value;
    float sum = 0;
    UNROLL for (int tap = 0; tap < S.taps; ++tap) {
      sum = fmaf(inputs.at[tap], load_value<S.conv>(weights, channel * S.taps + tap), sum);
    }
    if (column.index == 0) *history(self, column.job, channel, 1) = pushed(inputs, output.value);
    if (column.index > 0) journal(self, output.column).inputs[channel] = output.value;
    return swish(sum);
  }

  // A thread for each channel of this SM's tiles.
  static DEVICE void commit_history(const Consumer& self, int job) {
    const int drafts = uniform(shared().pass.accepted[job]);
    const Deal deal = Tiling<S.qkvz>::deal();
    ROLLED for (int first = 0; first < deal.count && drafts > 0; first += CONSUMERS / TILE_ROWS) {
      const int tile = (first + self.thread() / TILE_ROWS) * deal.stride + deal.first;
      const int row = self.thread() % TILE_ROWS;
      const u32 channel = tile * S.qkvz.tile_rows + row;
      if (row >= S.qkvz.tile_rows || channel >= CHANNELS) continue;
      *history(self, job, channel, 0) = history_after(self, job, channel, drafts);
    }
  }

  static DEVICE Four widen(Pack<u32, 2> pairs) {
    return {Half::low(pairs.at[0]), Half::high(pairs.at[0]), Half::low(pairs.at[1]), Half::high(pairs.at[1])};
  }

  static DEVICE float dot(Four a, Four b) {
    float sum = 0;
    UNROLL for (int i = 0; i < 4; ++i) sum = fmaf(a.at[i], b.at[i], sum);
    return lanes_sum<1, STATE_LANES>(sum);
  }

  static DEVICE Four add_scaled(Four sum, float factor, Four term) {
    UNROLL for (int i = 0; i < 4; ++i) sum.at[i] = fmaf(factor, term.at[i], sum.at[i]);
    return sum;
  }

  static DEVICE Four updated(Four state, float decay, float factor, Four change) {
    return add_scaled(add_scaled({}, factor, change), decay, state);
  }

  static DEVICE bool has_value(const Consumer& self) { return 4 * state_lane(self) < S.value_dim; }

  static DEVICE Update& update_of(const Consumer& self, int job, int head, int draft) {
    return journal(self, (job << self.launch.column_bits) + draft).heads[head];
  }

  static DEVICE void prefetch_updates(const Consumer& self, int job, int head, int drafts) {
    if (self.warp >= drafts || 32 * self.lane >= sizeof(Update) / 4) return;
    prefetch_to_l1(reinterpret_cast<const float*>(&update_of(self, job, head, 1 + self.warp)) + 32 * self.lane);
  }

  static DEVICE void apply_updates(const Consumer& self, int job, int head, int drafts, State& state) {
    ROLLED for (int draft = 1; draft <= drafts; ++draft) {
      const Update& update = update_of(self, job, head, draft);
      const Four change = has_value(self) ? update.change[state_lane(self)] : Four{};
      UNROLL for (int i = 0; i < CHUNKS * WARP_ROWS; ++i) {
        state[i] = updated(state[i], update.decay, update.factors[row_of(self, i)], change);
      }
    }
  }

  static DEVICE void store_state(const Consumer& self, int job, int head, int after, const State& state) {
    if (!has_value(self) || self.lane >= STATE_LANES) return;
    UNROLL for (int i = 0; i < CHUNKS * WARP_ROWS; ++i) stored(self, job, head, after, i) = state[i];
  }

  // The state after the span's first token is in the slot of the parity that `drafts` gives.
  static DEVICE void commit_head(const Consumer& self, int job, int head, int drafts) {
    prefetch_updates(self, job, head, drafts);
    State state;
    UNROLL for (int i = 0; i < CHUNKS * WARP_ROWS; ++i) {
      state[i] = has_value(self) && self.lane < STATE_LANES ? stored(self, job, head, drafts, i) : Four{};
    }
    apply_updates(self, job, head, drafts, state);
    store_state(self, job, head, 0, state);
  }

  // A head's own weights.
  struct HeadWeights {
    float rate;
    float dt_bias;
    Four gains;
  };

  // With S the decayed state, a token does S += k (x) beta (v - k'S), and its output is q'S. Both products are taken of
  // the old state, so one sum over the warps gives the output, and the state is updated after that has been sent.
  //
  // Only that goes token by token. Before and after it, each of a span's tokens has a warp.
  template <int WIDTH>
  static DEVICE void run_head(Consumer& self, const u8* weights, int job, int head) {
    const int lane = state_lane(self);
    const HeadWeights own = {
        -expf(load_value<S.a_log>(weights, head)), load_value<S.dt_bias>(weights, head),
        widen(load_constant<Pack<u32, 2>>(weights + S.out_norm + (has_value(self) ? 8 * lane : 0)))};
    State state;
    take_state<WIDTH>(self, job, head, state);
    sync_consumers();  // the products are done with the memory that `recurrence` shares

    Recurrence& recurrence = scratch<Scratch>().recurrence;
    const int count = WIDTH == 1 ? 1 : uniform(shared().pass.spans[job].count);
    const int column = WIDTH == 1 ? 0 : (job << self.launch.column_bits) + self.warp;
    const Four gate = WIDTH == 1 || self.warp < count ? prepare_token(self, own, head, column) : Four{};
    WIDTH == 1 ? sync_warp() : sync_consumers();

    Four result = {};
    ROLLED for (int index = 0; index < count; ++index) {
      const Token& token = recurrence.tokens[WIDTH == 1 ? self.warp : index];
      const auto& parts = recurrence.recalled[index % 2];
      recall(self, token, state, recurrence.recalled[index % 2][self.warp]);
      sync_consumers();

      Four change = token.value[lane];
      UNROLL for (const Recalled& part : parts) change =
          add_scaled(change, -token.decay * token.key_scale, part.by_key[lane]);
      if (self.warp == index) {
        UNROLL for (const Recalled& part : parts) result =
            add_scaled(result, token.decay * token.query_scale, part.by_query[lane]);
        result = add_scaled(result, token.beta * token.overlap * token.query_scale, change);
      }
      if (index > 0 && self.warp == (index + 1) % WARPS)
        note_update(self, token, change, update_of(self, job, head, index));
      if (index + 1 == count && self.warp < count) send_result<WIDTH>(self, own, head, column, result, gate);
      if (index > 0 && index + 1 == count) break;

      UNROLL for (int i = 0; i < CHUNKS * WARP_ROWS; ++i) {
        state[i] = updated(state[i], token.decay, token.beta * token.key_scale * at_row(self, token.key, i), change);
      }
      if (index == 0) store_state(self, job, head, 1, state);
    }
    sync_consumers();
    self.mark_work(Phase::RECURRENCE);
  }

  // The state that the pass starts from.
  template <int WIDTH>
  static DEVICE void take_state(Consumer& self, int job, int head, State& state) {
    const int drafts = WIDTH == 1 ? 0 : uniform(unapplied<WIDTH>(job));
    prefetch_updates(self, job, head, drafts);
    UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      const Four* rows = reinterpret_cast<const Four*>(take_chunk(self, CHUNK_BYTES)) + state_lane(self);
      UNROLL for (int i = 0; i < WARP_ROWS; ++i) {
        state[chunk * WARP_ROWS + i] =
            has_value(self) && !is_first(job) ? rows[row_of(self, i) * (S.value_dim / 4)] : Four{};
      }
      release_chunk(self);
    }
    apply_updates(self, job, head, drafts, state);
    if (stores_start<WIDTH>(self, job)) store_state(self, job, head, 0, state);
  }

  static DEVICE float at_row(const Consumer& self, const Four* vector, int i) {
    return reinterpret_cast<const float*>(vector)[row_of(self, i)];
  }

  // Waits for a column's inputs, and fills this warp's `Token`. Returns the lane's output gates.
  static DEVICE Four prepare_token(Consumer& self, const HeadWeights& own, int head, int column) {
    const int lane = state_lane(self);
    const bool has_key = 4 * lane < S.key_dim;
    const int key = head / (S.value_heads / S.key_heads) * S.key_dim + 4 * lane;
    const int value = 2 * KEYS + head * S.value_dim + 4 * lane;
    const u64* words = self.mail<Mail>().qkv[column];
    const Poll polls[] = {{has_key, words + key / 2},
                          {has_key, words + (KEYS + key) / 2},
                          {has_value(self), words + value / 2},
                          {has_value(self), words + (VALUES + value) / 2},
                          {true, words + RATES + 2 * head}};
    Pack<u32, 2> inputs[5];
    receive(Wait::QKV, self.round, inputs, [&](int i) { return polls[i]; });
    self.mark_wait(Phase::RECURRENCE);

    constexpr float L2_EPS = 1e-6f;
    Token& token = scratch<Scratch>().recurrence.tokens[self.warp];
    const Four q = token.query[lane] = widen(inputs[0]);
    const Four k = token.key[lane] = widen(inputs[1]);
    token.value[lane] = widen(inputs[2]);
    const float time = as_float(inputs[4].at[1]) + own.dt_bias;
    const float key_scale = inverse_root(dot(k, k) + L2_EPS);
    token.query_scale = inverse_root((dot(q, q) + L2_EPS) * S.key_dim);
    token.key_scale = key_scale;
    token.overlap = dot(q, k) * key_scale;
    token.decay = expf(own.rate * softplus(time));
    token.beta = sigmoid(as_float(inputs[4].at[0]));
    return widen(inputs[3]);
  }

  static DEVICE void recall(const Consumer& self, const Token& token, const State& state, Recalled& recalled) {
    Four by_query = {};
    Four by_key = {};
    UNROLL for (int i = 0; i < CHUNKS * WARP_ROWS; ++i) {
      by_query = add_scaled(by_query, at_row(self, token.query, i), state[i]);
      by_key = add_scaled(by_key, at_row(self, token.key, i), state[i]);
    }
    recalled.by_query[state_lane(self)] = by_query;
    recalled.by_key[state_lane(self)] = by_key;
  }

  static DEVICE void note_update(const Consumer& self, const Token& token, Four change, Update& update) {
    const int lane = state_lane(self);
    if (has_value(self)) update.change[lane] = change;
    UNROLL for (int i = 0; i < 4 && 4 * lane < S.key_dim; ++i) {
      update.factors[4 * lane + i] = token.beta * token.key_scale * token.key[lane].at[i];
    }
    update.decay = token.decay;
  }

  template <int WIDTH>
  static DEVICE void send_result(const Consumer& self, const HeadWeights& own, int head, int column, Four result,
                                 Four gate) {
    const float factor = inverse_root(fmaf(dot(result, result), 1.0f / S.value_dim, S.qkvz.eps));
    UNROLL for (int i = 0; i < 4; ++i) result.at[i] *= factor * own.gains.at[i] * swish(gate.at[i]);
    UNROLL for (int i = 0; i < 4 && has_value(self); i += 2) {
      const u32 pair = Half::pack(result.at[i], result.at[i + 1]);
      send<WIDTH>(self.mail<Mail>().recalled, column, head * S.value_dim + 4 * state_lane(self) + i, pair, self.round);
    }
  }
};

}  // namespace monolane
