// What the two parts of Gated DeltaNet have in common: their sizes, their mail, and what they remember of a sequence.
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
  bool sigmoid_gate;  // on the output, in place of SiLU
};

template <DeltaNetSpec S>
struct DeltaNetMemory {
  using Four = Pack<float, 4>;

  static constexpr int KEYS = S.key_heads * S.key_dim;
  static constexpr int VALUES = S.value_heads * S.value_dim;
  static constexpr int CHANNELS = 2 * KEYS + VALUES;     // that go through the convolution
  static constexpr int RATES = (CHANNELS + VALUES) / 2;  // where `ba` goes in the mail, in FP32
  static constexpr int HEAD_VALUES = S.key_dim * S.value_dim;
  static constexpr long long LAYER_VALUES = S.value_heads * HEAD_VALUES + 4 * CHANNELS;

  struct Mail : CommonMail {
    VectorBox<S.out.columns> recalled;
    alignas(128) u64 qkv[COLUMNS][S.qkvz.rows / 2 + S.ba.rows];
  };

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

  // That of one of a job's drafts, which count from 1.
  static DEVICE Journal& journal(const Consumer& self, int job, int draft) {
    return journal(self, (job << self.launch.column_bits) + draft);
  }

  static DEVICE Journal& journal(const Consumer& self, int column) {
    return *reinterpret_cast<Journal*>(self.memory.journal<S.block.memory>(self.launch, column, S.journal_values));
  }

  // The layer's state before the pass, or with `after` 1, after it. Only the parity of `after` matters.
  static DEVICE float* slot(const auto& self, int job, int after) {
    const int number = self.launch.jobs[job].slots[(shared().pass.spans[job].position + after) % 2];
    return reinterpret_cast<float*>(
        self.memory.template address<S.block.memory>(self.launch, number, 4 * LAYER_VALUES));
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
};

}  // namespace monolane
