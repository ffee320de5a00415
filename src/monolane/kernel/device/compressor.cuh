// A compressor pools the inputs of a few positions into one entry, which it normalises, rotates and stores.
//
// One SM does all of that for a job, and each of its threads always takes the same four channels. So the inputs that it
// keeps for the rest of their group need no fence. A rejected draft's are overwritten when its position comes again.
#pragma once

#include "exchange.cuh"

namespace monolane {

// Paged memory with one head: see `Paged` in memory/kinds.py.
struct EntriesSpec {
  MemorySpec memory;
  int dim;  // of all its parts
  int page_entries;
  int block_entries;
};

// For the producer or a consumer. The values up to the next multiple of eight follow this one.
template <EntriesSpec E>
DEVICE u8* entry_address(const auto& self, int job, u32 entry, u32 dimension = 0) {
  const int* table = self.memory.template page_table<E.memory>(self.launch.jobs[job]);
  const u64 number = load_constant<int>(table + entry / E.page_entries);
  const u32 block = entry % E.page_entries / E.block_entries;
  const u32 vec = (block * (E.dim / 8) + dimension / 8) * E.block_entries + entry % E.block_entries;
  u8* page = self.memory.template address<E.memory>(self.launch, number, 2 * E.page_entries * E.dim);
  return page + vec * VEC_BYTES + dimension % 8 * 2;
}

// RoPE that turns the pairs of neighbours among a vector's last `dims` dimensions.
struct TailRope {
  int table;  // its index among the launch's
  int dims;

  // The angles for four values of a vector of `dim`: two cosines, and then two sines.
  DEVICE Four turns(const Launch& launch, u32 position, int dim, int dimension) const {
    const int pair = (dimension - (dim - dims)) / 2;
    if (dimension < dim - dims) return {1, 1, 0, 0};
    const float* row = launch.ropes[table] + u64(position) * dims + pair;
    const auto cosines = load_constant<Pack<float, 2>>(row);
    const auto sines = load_constant<Pack<float, 2>>(row + dims / 2);
    return {cosines.at[0], cosines.at[1], sines.at[0], sines.at[1]};
  }

  // Turns two values of such a vector, or with a `direction` of -1 turns them back.
  DEVICE Pack<float, 2> turned(const Launch& launch, u32 position, int dim, int dimension, Pack<float, 2> pair,
                               float direction = 1) const {
    if (dimension < dim - dims) return pair;
    const float* row = launch.ropes[table] + u64(position) * dims + (dimension - (dim - dims)) / 2;
    const float cosine = load_constant<float>(row);
    const float sine = direction * load_constant<float>(row + dims / 2);
    return {fmaf(pair.at[0], cosine, -pair.at[1] * sine), fmaf(pair.at[1], cosine, pair.at[0] * sine)};
  }
};

DEVICE Four turned(Four values, Four turns) {
  Four result;
  UNROLL for (int i = 0; i < 2; ++i) {
    result.at[2 * i] = fmaf(values.at[2 * i], turns.at[i], -values.at[2 * i + 1] * turns.at[2 + i]);
    result.at[2 * i + 1] = fmaf(values.at[2 * i + 1], turns.at[i], values.at[2 * i] * turns.at[2 + i]);
  }
  return result;
}

struct CompressorSpec {
  EntriesSpec inputs;  // for each position its values, and then as many gates if there is a `bias`
  EntriesSpec entries;
  int stride;
  bool overlaps;            // inputs have two halves: the first for the next group's entry, the second for their own
  long long bias = ABSENT;  // FP32, on the gates: [position in the group][channel]
  long long norm;
  float eps;
  TailRope rope;
};

struct CompressorScratch {
  float squares[WARPS];
};

// The entries that a pass completes, each in the column that does so. Pages may not have them until the next pass.
template <int DIM>
struct FreshEntries {
  alignas(16) u64 words[COLUMNS][DIM / 2];
};

template <CompressorSpec S>
class Compressor {
  static constexpr int DIM = S.entries.dim;
  static constexpr int HALVES = S.overlaps ? 2 : 1;
  static constexpr int TERMS = HALVES * S.stride;
  static constexpr bool GATED = S.bias != ABSENT;
  static_assert(DIM <= 4 * CONSUMERS);

 public:
  using Scratch = CompressorScratch;
  using Fresh = FreshEntries<DIM>;

  // How many entries a query at this position sees.
  static DEVICE u32 entries_at(u32 position) { return (position + 1) / S.stride; }

  // The first entry that this pass completes, if it completes any; and where in the span it completes one.
  static DEVICE u32 first_fresh(Span span) { return span.position / S.stride; }
  static DEVICE u32 index_of(Span span, u32 entry) { return (entry + 1) * S.stride - 1 - span.position; }

  // `inputs_of(column)` is where that column's inputs arrive in this round, two to a word. A block with two
  // compressors gives them the `number` 0 and 1, so that they run on different SMs. Those all hold rows of the
  // residual, so the block's output shows when they have read their inputs.
  template <int WIDTH>
  static DEVICE void run(Consumer& self, const u8* weights, int number, auto inputs_of, Fresh& fresh, Scratch& room) {
    ROLLED for (int job = 0; job < (WIDTH == 1 ? 1 : self.launch.job_count); ++job) {
      if (sm_index() != u32(2 * job + number) % RESIDUAL_SMS) continue;
      const Span span = shared().pass.spans[job];
      const u32 count = WIDTH == 1 ? 1 : uniform(span.count);
      ROLLED for (u32 index = 0; index < count; ++index) {
        const int column = WIDTH == 1 ? 0 : (job << self.launch.column_bits) + index;
        const u32 position = uniform(span.position + index);
        keep_inputs(self, job, position, inputs_of(column));
        if ((position + 1) % S.stride == 0) complete(self, weights, job, position, fresh.words[column], room);
      }
      self.mark_work(Phase::COMPRESSOR);
    }
  }

  // For the consumers and the producer alike, once they are done with this layer's entries.
  static DEVICE void next_layer(MemoryCursor& memory) {
    memory.next_layer<S.inputs.memory>();
    memory.next_layer<S.entries.memory>();
  }

 private:
  static DEVICE bool is_active(const Consumer& self) { return 4 * self.thread() < DIM; }
  static DEVICE u32 channel_of(const Consumer& self) { return is_active(self) ? 4 * self.thread() : 0; }

  // A position's inputs are pieces of DIM channels each.
  static DEVICE Pack<u32, 2>& kept(const Consumer& self, int job, u32 position, int piece) {
    return *reinterpret_cast<Pack<u32, 2>*>(
        entry_address<S.inputs>(self, job, position, piece * DIM + channel_of(self)));
  }

  static DEVICE void keep_inputs(Consumer& self, int job, u32 position, const u64* words) {
    Pack<u32, 2> pieces[S.inputs.dim / DIM];
    receive(Wait::QKV, self.round, pieces,
            [&](int piece) { return Poll{is_active(self), words + (piece * DIM + channel_of(self)) / 2}; });
    self.mark_wait(Phase::COMPRESSOR);
    UNROLL for (int piece = 0; piece < S.inputs.dim / DIM; ++piece) {
      if (is_active(self)) kept(self, job, position, piece) = pieces[piece];
    }
  }

  // The mean of the group that ends here or, with gates, its softmax-weighted sum for each channel.
  static DEVICE Four pool(const Consumer& self, const u8* weights, int job, u32 last) {
    constexpr int AT_ONCE = smaller(TERMS, MANY_REGISTERS ? 8 : 4);
    Four sums = {};
    Four totals = {};
    Four peaks = {-INFINITE, -INFINITE, -INFINITE, -INFINITE};
    ROLLED for (int first = 0; first < TERMS; first += AT_ONCE) {
      Pack<u32, 2> values[AT_ONCE];
      Four gates[AT_ONCE] = {};
      UNROLL for (int i = 0; i < AT_ONCE; ++i) {
        const u32 age = first + i;  // the newest come first, so that the peak is finite from the start
        const u32 position = last - min(age, last);
        const int half = S.overlaps && age < S.stride;
        values[i] = kept(self, job, position, half);
        if constexpr (GATED) {
          const u32 channel = (position % S.stride * HALVES + half) * DIM + channel_of(self);
          const Four bias = load_constant<Four>(weights + S.bias + 4 * channel);
          const Four gate = widen(kept(self, job, position, HALVES + half));
          UNROLL for (int k = 0; k < 4; ++k) gates[i].at[k] = (gate.at[k] + bias.at[k]) * LOG2_E;
        }
        if (age > last) gates[i] = {-INFINITE, -INFINITE, -INFINITE, -INFINITE};
      }
      UNROLL for (int k = 0; k < 4; ++k) {
        float peak = peaks.at[k];
        UNROLL for (const Four& gate : gates) peak = fmaxf(peak, gate.at[k]);
        const float fade = fast_exp2(peaks.at[k] - peak);
        peaks.at[k] = peak;
        sums.at[k] *= fade;
        totals.at[k] *= fade;
        UNROLL for (int i = 0; i < AT_ONCE; ++i) {
          const float weight = fast_exp2(gates[i].at[k] - peak);
          sums.at[k] = fmaf(weight, widen(values[i]).at[k], sums.at[k]);
          totals.at[k] += weight;
        }
      }
    }
    UNROLL for (int k = 0; k < 4; ++k) sums.at[k] = fast_divide(sums.at[k], totals.at[k]);
    return sums;
  }

  static DEVICE void complete(Consumer& self, const u8* weights, int job, u32 last, u64* words, Scratch& room) {
    constexpr TailRope ROPE = S.rope;
    const u32 channel = channel_of(self);
    const Four gains = widen(load_constant<Pack<u32, 2>>(weights + S.norm + 2 * channel));
    const Four turns = ROPE.turns(self.launch, last + 1 - S.stride, DIM, channel);
    u8* stored = entry_address<S.entries>(self, job, last / S.stride, channel);
    Four entry = is_active(self) ? pool(self, weights, job, last) : Four{};

    float squares = 0;
    UNROLL for (const float value : entry.at) squares = fmaf(value, value, squares);
    squares = lanes_sum<1, LANES>(squares);
    sync_consumers();  // everyone is done with the room
    room.squares[self.warp] = squares;
    sync_consumers();
    squares = 0;
    UNROLL for (const float part : room.squares) squares += part;
    const float factor = inverse_root(fmaf(squares, 1.0f / DIM, S.eps));
    UNROLL for (int k = 0; k < 4; ++k) entry.at[k] *= factor * gains.at[k];
    const Pack<u32, 2> pairs = narrowed(turned(entry, turns));
    if (is_active(self)) {
      UNROLL for (int i = 0; i < 2; ++i) send(words + channel / 2 + i, pairs.at[i], self.round);
      *reinterpret_cast<Pack<u32, 2>*>(stored) = pairs;
    }
    sync_consumers();
  }
};

}  // namespace monolane
