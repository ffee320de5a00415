// Qwen4's connection. A narrow MLP on all streams gives a gate for each of their values.
//
// Each stream has a norm of its own. So the MLP's first matrix is multiplied a stream at a time, each on its own SMs,
// and every SM that holds rows of the residual adds up the parts. Of the second matrix it multiplies only those rows.
#pragma once

#include "streams.cuh"

namespace monolane {

struct GatedConnectionSpec {
  BlockSpec block;
  Projection down;  // `up.columns` rows for the gates, and then a row for each stream's factor if it `writes`
  Projection up;
  bool writes;
};

// A tile of a matrix that has all streams' columns lies in memory as one tile for each stream would.
DEVICE constexpr Projection by_stream(Projection whole) {
  whole.rows = STREAMS * ceil_div(whole.rows, whole.tile_rows) * whole.tile_rows;
  whole.columns = HIDDEN;
  return whole;
}

template <GatedConnectionSpec S>
class GatedConnection {
  static constexpr Projection DOWN = by_stream(S.down);
  using Up = OwnRows<S.up>;
  static constexpr int RANK = S.up.columns;
  static constexpr int FACTOR = ceil_div(S.down.rows, 2) * 2;  // the place of a stream's norm factor among its parts
  static constexpr int TAKERS = larger(SMS / STREAMS, 1) * STREAMS;  // of `down`'s tiles, so that each has one stream
  static_assert(HIDDEN % DOWN.group == 0 && STREAMS % 2 == 0);

 public:
  static constexpr long long BYTES = S.block.bytes;

  struct Scratch {
    Products products;
    u32 activations[COLUMNS][RANK / 2 + 4];  // the spare pairs spread the columns over the banks
    float factors[COLUMNS][STREAMS];
    float terms[COLUMNS][STREAMS][LOCAL_ROWS];
  };

  struct Mail : CommonMail {
    // FP32. As in a `VectorBox`, a narrow pass has replicas in place of columns.
    alignas(128) u64 parts[COLUMNS][STREAMS][FACTOR + 2];
  };

  template <class Reader>
  static DEVICE bool stream(Reader& reader, const u8* weights) {
    for_each_deal([&](u32, Deal deal) { Tiling<DOWN>::stream(reader, weights, deal); });
    Up::stream(reader, weights);
    return true;
  }

  template <int WIDTH>
  static DEVICE void run(Consumer& self, const u8* weights) {
    Mail& mail = self.mail<Mail>();
    Scratch& state = scratch<Scratch>();
    ++self.round;
    join_output<WIDTH, false>(self, [&](u32 column, u32 local, int stream, float low, float high) {
      send<WIDTH>(mail.streams[stream], column, residual_row(local), Half::pack(low, high), self.round);
      prefetch_to_l1(weights + S.down.norm + 2 * (stream * HIDDEN + residual_row(local)));
    });
    for_each_deal([&](u32 stream, Deal deal) {
      const auto finish = [&](Output output) { send_part<WIDTH>(self, stream, output); };
      const u8* gains = weights + 2 * stream * HIDDEN;  // the product finds its norm from here
      Matvec<DOWN, WIDTH>::run(self, Phase::STREAMS, gains, mail.streams[stream], self.round, finish, no_bias, deal);
    });
    if (sm_index() >= RESIDUAL_SMS) return;

    add_parts<WIDTH>(self);
    sync_consumers();
    self.mark_wait(Phase::STREAMS);
    const auto finish = [&](Output output) {
      const u32 stream = Up::part_of(output);
      const u32 local = Up::local_of(output);
      if (!output.exists) return;
      const float gain = load_value<S.down.norm>(weights, stream * HIDDEN + residual_row(local));
      const float normed = streams().rows[output.column][stream][local] * state.factors[output.column][stream] * gain;
      state.terms[output.column][stream][local] = sigmoid(output.value) * normed * (1.0f / STREAMS);
    };
    const LocalInput input{state.activations[0], WIDTH == 1 ? 0 : RANK / 2 + 4};
    Up::template multiply<WIDTH>(self, Phase::STREAMS, weights, input, self.round, finish);
    sync_consumers();
    send_input<WIDTH>(self, [&](u32 column, int stream, u32 local) { return state.terms[column][stream][local]; });
    sync_consumers();  // the next block may use the scratch
  }

 private:
  static DEVICE float no_bias(u32) { return 0; }

  // Calls `visit(stream, deal)` for this SM's tiles of `down`: once, unless there are fewer SMs than streams.
  template <class Visit>
  static DEVICE void for_each_deal(Visit visit) {
    ROLLED for (u32 first = opaque_uniform(sm_index()); first < TAKERS; first += SMS) {
      const int count = (DOWN.rows / DOWN.tile_rows + TAKERS - 1 - first) / TAKERS;
      visit(first % STREAMS, Deal{int(first), TAKERS, count, DOWN.rows});
      if (TAKERS <= SMS) break;
    }
  }

  template <int WIDTH>
  static DEVICE void send_part(const Consumer& self, u32 stream, Output output) {
    const u32 row = u32(output.row) / (STREAMS * DOWN.tile_rows) * DOWN.tile_rows + u32(output.row) % DOWN.tile_rows;
    UNROLL for (int replica = 0; replica < (WIDTH == 1 ? REPLICAS : 1); ++replica) {
      u64* parts = self.mail<Mail>().parts[output.column + replica][stream];
      if (output.exists && row < S.down.rows) send(parts + row, as_bits(output.value), self.round);
      if (output.exists && row < 2) send(parts + FACTOR + row, as_bits(output.norm_factor), self.round);
    }
  }

  // A thread takes two rows of a column, or its norms' factors.
  template <int WIDTH>
  static DEVICE void add_parts(Consumer& self) {
    constexpr int PAIRS = FACTOR / 2 + 1;
    constexpr int THREADS = WIDTH == 1 ? CONSUMERS : LANES;  // in a wide pass each column has a warp
    constexpr int TURNS = smaller(ceil_div(PAIRS, THREADS), MANY_REGISTERS ? 6 : 2);
    const int column = WIDTH == 1 ? 0 : self.warp;
    const int copy = WIDTH == 1 ? u32(sm_index()) % REPLICAS : column;
    Scratch& state = scratch<Scratch>();
    ROLLED for (u32 first = 0; first < PAIRS; first += TURNS * THREADS) {
      const auto pair_at = [&](int turn) { return first + turn * THREADS + (WIDTH == 1 ? self.thread() : self.lane); };
      Pack<u32, 2> parts[TURNS * STREAMS];
      receive(Wait::STREAMS, self.round, parts, [&](int i) {
        const bool wanted = self.is_live<WIDTH>(column) && pair_at(i / STREAMS) < PAIRS;
        return Poll{wanted, self.mail<Mail>().parts[copy][i % STREAMS] + 2 * pair_at(i / STREAMS)};
      });
      UNROLL for (int turn = 0; turn < TURNS; ++turn) {
        const u32 row = 2 * pair_at(turn);
        float means[2] = {};
        UNROLL for (int i = 0; i < 2 * STREAMS; ++i) {
          const float part = as_float(parts[turn * STREAMS + i / 2].at[i % 2]);
          means[i % 2] = fmaf(part, 1.0f / STREAMS, means[i % 2]);
          if (row == FACTOR) state.factors[column][i / 2] = part;
        }
        if (row < RANK) state.activations[column][row / 2] = Half::pack(swish(means[0]), swish(means[1]));
        UNROLL for (int i = 0; i < 2 && S.writes; ++i) {
          if (row >= RANK && row < FACTOR) streams().write[column][row + i - RANK] = 2 * sigmoid(means[i]);
        }
      }
    }
  }
};

}  // namespace monolane
