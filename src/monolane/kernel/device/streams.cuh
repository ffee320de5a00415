// A residual of several streams. Only connections know of them. One stands before each block and before the head: it
// adds the last block's output to the streams, and sends the next block's input where that expects the residual.
//
// In between, `shared().residual` holds only a block's output, which is sent nowhere.
#pragma once

#include "residual.cuh"

namespace monolane {

// The first connection then finds the embedding in every stream.
DEVICE void start_streams(const Consumer& self) {
  StreamState& state = streams();
  ROLLED for (int i = self.lane; i < STREAMS * LOCAL_ROWS; i += LANES)(&state.rows[self.warp][0][0])[i] = 0;
  if (self.lane < STREAMS) state.write[self.warp][self.lane] = 1;
  if (self.lane < STREAMS * STREAMS) state.carry[self.warp][self.lane / STREAMS][self.lane % STREAMS] = 0;
}

// Adds the last output to the streams, and calls `visit(column, local, stream, low, high)` with each new pair of rows.
// Unless the streams are MIXED, each is carried over as it is.
template <int WIDTH, bool MIXED, class Visit>
DEVICE void join_output(Consumer& self, Visit visit) {
  sync_consumers();  // the output's rows are all there
  StreamState& state = streams();
  for_each_pair<WIDTH>(self, [&](bool exists, u32 column, u32 local) {
    if (!exists) return;
    float joined[STREAMS][2];
    UNROLL for (int i = 0; i < 2; ++i) {
      UNROLL for (int to = 0; to < STREAMS; ++to) {
        float sum = MIXED ? 0 : state.rows[column][to][local + i];
        UNROLL for (int from = 0; from < STREAMS && MIXED; ++from) {
          sum = fmaf(state.carry[column][from][to], state.rows[column][from][local + i], sum);
        }
        joined[to][i] = fmaf(state.write[column][to], shared().residual[column][local + i], sum);
      }
      shared().residual[column][local + i] = 0;
    }
    UNROLL for (int to = 0; to < STREAMS; ++to) {
      visit(column, local, to, joined[to][0], joined[to][1]);
      UNROLL for (int i = 0; i < 2; ++i) state.rows[column][to][local + i] = joined[to][i];
    }
  });
}

// Of two rows, for a drafter that taps this in place of a block's input.
DEVICE u32 mean_of_streams(u32 column, u32 local) {
  float sums[2] = {};
  UNROLL for (int i = 0; i < 2 * STREAMS; ++i) sums[i % 2] += streams().rows[column][i / 2][local + i % 2];
  return Half::pack(sums[0] * (1.0f / STREAMS), sums[1] * (1.0f / STREAMS));
}

// Sends the next block's input, which is the sum of `term(column, stream, local)` over the streams.
template <int WIDTH, class Term>
DEVICE void send_input(Consumer& self, Term term) {
  for_each_pair<WIDTH>(self, [&](bool exists, u32 column, u32 local) {
    if (!exists) return;
    float sums[2] = {};
    UNROLL for (int i = 0; i < 2 * STREAMS; ++i) sums[i % 2] += term(column, i / 2, local + i % 2);
    const u32 pair = Half::pack(sums[0], sums[1]);
    send<WIDTH>(self.mail<CommonMail>().residual, column, residual_row(local), pair, self.round);
    send_to_taps(self, column, residual_row(local), TAPS_MEAN ? mean_of_streams(column, local) : pair);
  });
}

// How many tiles of the residual this SM holds.
DEVICE u32 held_tiles() { return u32(RESIDUAL_TILES + SMS - 1 - sm_index()) / SMS; }

// A matrix of parts with HIDDEN rows each, such as one for each stream. An SM multiplies its own rows of every part.
template <Projection P>
class OwnRows {
  static constexpr u32 PARTS = P.rows / HIDDEN;
  static_assert(HIDDEN % P.tile_rows == 0);

 public:
  static DEVICE void stream(auto& reader, const u8* weights) {
    Tiling<P>::stream_from(reader, deal(), [&](auto copy, u32 tile, u32 offset, u32 bytes) {
      const u32 stored = tile % PARTS * RESIDUAL_TILES + tile / PARTS * SMS + sm_index();
      copy(offset, weights + P.weights + stored * Tiling<P>::TILE_BYTES + offset, bytes);
    });
  }

  template <int WIDTH>
  static DEVICE void multiply(Consumer& self, Phase phase, const u8* weights, const auto& input, u32 tag, auto finish) {
    Matvec<P, WIDTH>::run(self, phase, weights, input, tag, finish, [](u32) { return 0.0f; }, deal());
  }

  static DEVICE u32 part_of(Output output) { return u32(output.local) / TILE_ROWS % PARTS; }

  // As `residual_row` counts.
  static DEVICE u32 local_of(Output output) {
    return u32(output.local) / (PARTS * TILE_ROWS) * TILE_ROWS + u32(output.local) % TILE_ROWS;
  }

 private:
  // The tiles are numbered by tile of the residual, and then by part.
  static DEVICE Deal deal() { return {0, 1, int(PARTS * held_tiles()), P.rows}; }
};

}  // namespace monolane
