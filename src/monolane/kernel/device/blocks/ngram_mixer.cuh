// Adds an n-gram embedding to the streams. It gives one value and, for each stream, a key. The stream gets as much of
// the value as its own direction agrees with that key, and a dilated convolution over what it got at earlier positions.
//
// An SM computes only its own rows of all these, so the history in its pages needs no fence.
#pragma once

#include "compressor.cuh"
#include "streams.cuh"

namespace monolane {

struct NgramMixerSpec {
  BlockSpec block;
  EntriesSpec history;
  Projection kv;  // each stream's key, and then the value
  long long key_norm;
  long long query_norm;
  long long conv_norm;
  long long conv;  // [stream][row][tap], the oldest first
  int taps;
  int dilation;
  float eps;
};

template <NgramMixerSpec S>
class NgramMixer {
  using Rows = OwnRows<S.kv>;
  static constexpr int VALUE = STREAMS;

 public:
  static constexpr long long BYTES = S.block.bytes;
  using Mail = CommonMail;

  struct Scratch {
    Products products;
    float parts[COLUMNS][STREAMS + 1][LOCAL_ROWS];
  };

  template <class Reader>
  static DEVICE bool stream(Reader& reader, const u8* weights) {
    Rows::stream(reader, weights);
    return true;
  }

  template <int WIDTH>
  static DEVICE void run(Consumer& self, const u8* weights) {
    const u32 before = self.round++;
    join_output<WIDTH, false>(self, [&](u32, u32 local, int stream, float, float) {
      const u32 channel = stream * HIDDEN + residual_row(local);
      prefetch_to_l1(weights + S.key_norm + 2 * channel);
      prefetch_to_l1(weights + S.query_norm + 2 * channel);
      prefetch_to_l1(weights + S.conv_norm + 2 * channel);
      prefetch_to_l1(weights + S.conv + 2 * channel * S.taps);
    });
    const auto finish = [&](Output output) {
      if (output.exists)
        scratch<Scratch>().parts[output.column][Rows::part_of(output)][Rows::local_of(output)] = output.value;
    };
    Rows::template multiply<WIDTH>(self, Phase::EMBEDDING, weights, self.mail<Mail>().residual, before, finish);
    sync_consumers();

    const bool has_column = self.warp < WIDTH && any_lane(self.is_live<WIDTH>(self.warp));
    const Column column = column_at<WIDTH>(self.launch, self.warp);
    ROLLED for (int first = 0; first < STREAMS && has_column; first += 2) add_gated(self, weights, column, first);
    sync_consumers();  // a draft's history is in the columns before it
    if (has_column) add_convolved(self, weights, column);
    self.memory.next_layer<S.history.memory>();
    self.mark_work(Phase::EMBEDDING);
  }

 private:
  static DEVICE u32& kept(const Consumer& self, Column column, u32 age, u32 channel) {
    return *reinterpret_cast<u32*>(entry_address<S.history>(self, column.job, column.position - age, channel));
  }

  // A column's warp does this for two streams at a time, whose sums fill one reduction.
  static DEVICE void add_gated(Consumer& self, const u8* weights, Column column, int first) {
    enum { KEY_SQUARES, QUERY_SQUARES, PRODUCT, VALUE_SQUARES, SUMS };
    const auto& parts = scratch<Scratch>().parts[self.warp];
    auto& rows = streams().rows[self.warp];
    Totals<float, 2 * SUMS> totals;
    for_own_pairs(self, [&](u32 pair, u32 row) {
      UNROLL for (int i = 0; i < 4; ++i) {
        const u32 stream = first + i / 2;
        const u32 local = pair + i % 2;
        const u32 channel = stream * HIDDEN + row + i % 2;
        const float key = parts[stream][local];
        const float query = rows[stream][local];
        const float gains = load_value<S.key_norm>(weights, channel) * load_value<S.query_norm>(weights, channel);
        float* sums = totals.at + i / 2 * SUMS;
        sums[KEY_SQUARES] = fmaf(key, key, sums[KEY_SQUARES]);
        sums[QUERY_SQUARES] = fmaf(query, query, sums[QUERY_SQUARES]);
        sums[PRODUCT] = fmaf(key * query, gains, sums[PRODUCT]);
        sums[VALUE_SQUARES] = fmaf(parts[VALUE][local], parts[VALUE][local], sums[VALUE_SQUARES]);
      }
    });
    totals = shard_reduce(self, totals, Phase::EMBEDDING);

    const auto norm_factor = [](float squares) { return inverse_root(fmaf(squares, 1.0f / HIDDEN, S.eps)); };
    UNROLL for (int i = 0; i < 2; ++i) {
      const float* sums = totals.at + i * SUMS;
      const float agreement =
          sums[PRODUCT] * norm_factor(sums[KEY_SQUARES]) * norm_factor(sums[QUERY_SQUARES]) * inverse_root(HIDDEN);
      const float size = fmaxf(fmaxf(agreement, -agreement), 1e-6f);
      const float gate = sigmoid(size * inverse_root(size) * ((agreement > 0) - (agreement < 0)));
      const float factor = gate * norm_factor(gate * gate * sums[VALUE_SQUARES]);
      for_own_pairs(self, [&](u32 local, u32 row) {
        const u32 channel = (first + i) * HIDDEN + row;
        float normed[2];
        UNROLL for (int k = 0; k < 2; ++k) {
          rows[first + i][local + k] = fmaf(gate, parts[VALUE][local + k], rows[first + i][local + k]);
          normed[k] = parts[VALUE][local + k] * factor * load_value<S.conv_norm>(weights, channel + k);
        }
        kept(self, column, 0, channel) = Half::pack(normed[0], normed[1]);
      });
    }
  }

  // A lane takes a pair of one stream's rows.
  static DEVICE void add_convolved(const Consumer& self, const u8* weights, Column column) {
    ROLLED for (u32 first = 0; first < STREAMS * LOCAL_ROWS; first += 2 * LANES) {
      const u32 stream = (first + 2 * self.lane) / LOCAL_ROWS;
      const u32 local = (first + 2 * self.lane) % LOCAL_ROWS;
      if (stream >= STREAMS || !holds_row(local)) continue;
      const u32 channel = stream * HIDDEN + residual_row(local);
      float sums[2] = {};
      UNROLL for (int tap = 0; tap < S.taps; ++tap) {
        const u32 age = (S.taps - 1 - tap) * S.dilation;
        const u32 stored = kept(self, column, min(age, column.position), channel);
        const u32 pair = age <= column.position ? stored : 0;
        sums[0] = fmaf(Half::low(pair), load_value<S.conv>(weights, channel * S.taps + tap), sums[0]);
        sums[1] = fmaf(Half::high(pair), load_value<S.conv>(weights, (channel + 1) * S.taps + tap), sums[1]);
      }
      UNROLL for (int k = 0; k < 2; ++k) streams().rows[self.warp][stream][local + k] += swish(sums[k]);
    }
  }
};

}  // namespace monolane
