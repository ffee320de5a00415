// DeltaNet's recurrence, with each value head's state on one SM.
#pragma once

#include "deltanet_memory.cuh"

namespace monolane {

template <DeltaNetSpec S>
class DeltaRule {
  using Memory = DeltaNetMemory<S>;
  using Mail = typename Memory::Mail;
  using Update = typename Memory::Update;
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

 public:
  struct Scratch {
    Token tokens[WARPS];          // each warp prepares one of a span's. In a narrow pass, each has its own copy
    Recalled recalled[2][WARPS];  // used by the tokens in turn, so that each needs only one barrier
  };

  template <class Producer>
  static DEVICE void stream(Producer& producer) {
    Producer::template require_room<CHUNK_BYTES>();
    for_each_head(producer.launch.job_count, [&](int job, int head) {
      const int behind = live_columns(producer.launch) == 1 ? 0 : Memory::template unapplied<COLUMNS>(job);
      const u8* state = reinterpret_cast<const u8*>(Memory::slot(producer, job, behind) + head * HEAD_VALUES);
      ROLLED for (int chunk = 0; chunk < CHUNKS; ++chunk)
          whole_chunk(producer, state + chunk * CHUNK_BYTES, CHUNK_BYTES);
    });
  }

  template <int WIDTH>
  static DEVICE void run(Consumer& self, const u8* weights) {
    for_each_head(WIDTH == 1 ? 1 : self.launch.job_count,
                  [&](int job, int head) { run_head<WIDTH>(self, weights, job, head); });
  }

  static DEVICE void commit(const Consumer& self) {
    for_each_head(self.launch.job_count, [&](int job, int head) {
      if (const int drafts = uniform(shared().pass.accepted[job])) commit_head(self, job, head, drafts);
    });
  }

 private:
  static constexpr int KEYS = Memory::KEYS;
  static constexpr int HEAD_VALUES = Memory::HEAD_VALUES;

  // A lane holds four columns of a head's state, for each of its warp's rows.
  static constexpr int CHUNK_ROWS = S.key_dim % 32 == 0 ? 32 : 16;
  static constexpr int CHUNKS = S.key_dim / CHUNK_ROWS;
  static constexpr int CHUNK_BYTES = CHUNK_ROWS * S.value_dim * 4;
  static constexpr int WARP_ROWS = CHUNK_ROWS / WARPS;
  static_assert(S.key_dim <= 4 * STATE_LANES && S.value_dim <= 4 * STATE_LANES);

  using State = Four[CHUNKS * WARP_ROWS];

  static DEVICE int state_lane(const Consumer& self) {
    return LANES == STATE_LANES ? self.lane : self.lane % STATE_LANES;
  }

  // The row of a head's state that a warp holds at this index.
  static DEVICE int row_of(const Consumer& self, int i) {
    return i / WARP_ROWS * CHUNK_ROWS + self.warp * WARP_ROWS + i % WARP_ROWS;
  }

  template <class Visit>
  static DEVICE void for_each_head(int jobs, Visit visit) {
    ROLLED for (u32 share = SMS - 1 - sm_index(); share < jobs * S.value_heads; share += SMS) {
      visit(share / S.value_heads, share % S.value_heads);
    }
  }

  // This lane's part of one of those rows in a slot.
  static DEVICE Four& stored(const Consumer& self, int job, int head, int after, int i) {
    Four* state = reinterpret_cast<Four*>(Memory::slot(self, job, after) + head * HEAD_VALUES);
    return state[row_of(self, i) * (S.value_dim / 4) + state_lane(self)];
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
    return Memory::journal(self, job, draft).heads[head];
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

    Scratch& recurrence = scratch<Scratch>();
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
    const int drafts = WIDTH == 1 ? 0 : uniform(Memory::template unapplied<WIDTH>(job));
    prefetch_updates(self, job, head, drafts);
    UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      const Four* rows = reinterpret_cast<const Four*>(take_chunk(self, CHUNK_BYTES)) + state_lane(self);
      UNROLL for (int i = 0; i < WARP_ROWS; ++i) {
        state[chunk * WARP_ROWS + i] =
            has_value(self) && !Memory::is_first(job) ? rows[row_of(self, i) * (S.value_dim / 4)] : Four{};
      }
      release_chunk(self);
    }
    apply_updates(self, job, head, drafts, state);
    if (Memory::template stores_start<WIDTH>(self, job)) store_state(self, job, head, 0, state);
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
                          {has_value(self), words + (Memory::VALUES + value) / 2},
                          {true, words + Memory::RATES + 2 * head}};
    Pack<u32, 2> inputs[5];
    receive(Wait::QKV, self.round, inputs, [&](int i) { return polls[i]; });
    self.mark_wait(Phase::RECURRENCE);

    constexpr float L2_EPS = 1e-6f;
    Token& token = scratch<Scratch>().tokens[self.warp];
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
    const auto opened = [](float gate) { return S.sigmoid_gate ? sigmoid(gate) : swish(gate); };
    UNROLL for (int i = 0; i < 4; ++i) result.at[i] *= factor * own.gains.at[i] * opened(gate.at[i]);
    UNROLL for (int i = 0; i < 4 && has_value(self); i += 2) {
      const u32 pair = Half::pack(result.at[i], result.at[i + 1]);
      send<WIDTH>(self.mail<Mail>().recalled, column, head * S.value_dim + 4 * state_lane(self) + i, pair, self.round);
    }
  }
};

}  // namespace monolane
