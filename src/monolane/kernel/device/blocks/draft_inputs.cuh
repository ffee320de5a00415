// A drafter's input, which it makes of what the model has computed. Every shard does all of this for itself.
#pragma once

#include "reduce.cuh"
#include "residual.cuh"

namespace monolane {

// A product's row takes the place of the residual's.
template <int WIDTH>
DEVICE void replace_residual(const Consumer& self, Output output) {
  if (output.exists) shared().residual[output.column][output.local] = output.value;
  const u32 pair = output.pair();
  if (output.sends()) send_residual<WIDTH>(self, output.column, output.row, pair);
}

struct MtpInputSpec {
  BlockSpec block;
  Projection fc;  // of the normalised embedding, and then the normalised state
  long long model_norm;
  long long drafter_norm;
  long long embedding_norm;
  long long hidden_norm;
  float eps;
};

// It finds the next token's embedding in the residual, and the state in the rows that were set aside.
template <MtpInputSpec S>
class MtpInput {
 public:
  static constexpr long long BYTES = S.block.bytes;
  using Scratch = Products;

  struct Mail : CommonMail {
    VectorBox<2 * HIDDEN> halves;
  };

  template <class Reader>
  static DEVICE bool stream(Reader& reader, const u8* weights) {
    Tiling<S.fc>::stream(reader, weights);
    return true;
  }

  template <int WIDTH>
  static DEVICE void run(Consumer& self, const u8* weights) {
    const u32 newest = drafter().jobs[self.warp >> self.launch.column_bits].newest;
    join<WIDTH>(self, weights, newest, drafter().step == 0 ? S.model_norm : S.drafter_norm);
  }

  static DEVICE void remember(Consumer& self, const u8* weights) {
    join<COLUMNS>(self, weights, self.warp, S.model_norm);
  }

 private:
  // A column's state is held in column `source`, and has yet to go through the norm at `last_norm`.
  template <int WIDTH>
  static DEVICE void join(Consumer& self, const u8* weights, u32 source, long long last_norm) {
    ++self.round;
    sync_consumers();  // the embedding's rows are all there
    if (self.warp < WIDTH && self.is_live<WIDTH>(self.warp)) {
      send_halves<WIDTH>(self, weights, drafter().held[source], weights + last_norm);
    }
    Matvec<S.fc, WIDTH>::run(self, Phase::DRAFTER, weights, self.mail<Mail>().halves, self.round,
                             [&](Output output) { replace_residual<WIDTH>(self, output); });
  }

  // One reduction serves all three norms, since the second of the state's only rescales what the first gave.
  template <int WIDTH>
  static DEVICE void send_halves(Consumer& self, const u8* weights, const float* state, const u8* last_gains) {
    const float* embedding = shared().residual[self.warp];
    const auto with_gain = [&](u32 local, u32 row) { return state[local] * load_value<0>(last_gains, row); };
    Totals<float, 4> squares;
    for_own_pairs(self, [&](u32 local, u32 row) {
      UNROLL for (int i = 0; i < 2; ++i) {
        const float values[] = {embedding[local + i], state[local + i], with_gain(local + i, row + i)};
        UNROLL for (int k = 0; k < 3; ++k) squares.at[k] = fmaf(values[k], values[k], squares.at[k]);
      }
    });
    squares = shard_reduce(self, squares, Phase::DRAFTER);
    const auto factor_for = [](float sum) { return inverse_root(fmaf(sum, 1.0f / HIDDEN, S.eps)); };
    const float embedding_factor = factor_for(squares.at[0]);
    const float last_factor = factor_for(squares.at[1]);
    const float state_factor = last_factor * factor_for(squares.at[2] * last_factor * last_factor);

    for_own_pairs(self, [&](u32 local, u32 row) {
      float halves[2][2];
      UNROLL for (int i = 0; i < 2; ++i) {
        halves[0][i] = embedding[local + i] * embedding_factor * load_value<S.embedding_norm>(weights, row + i);
        halves[1][i] = with_gain(local + i, row + i) * state_factor * load_value<S.hidden_norm>(weights, row + i);
      }
      UNROLL for (int half = 0; half < 2; ++half) {
        const u32 pair = Half::pack(halves[half][0], halves[half][1]);
        send<WIDTH>(self.mail<Mail>().halves, self.warp, half * HIDDEN + row, pair, self.round);
      }
    });
  }
};

struct TapInputSpec {
  BlockSpec block;
  Projection fc;
};

// The model's blocks have sent the taps. A draft starts from embeddings alone, so it passes this block by.
template <TapInputSpec S>
struct TapInput {
  static constexpr long long BYTES = S.block.bytes;
  using Scratch = Products;
  using Mail = CommonMail;

  template <class Reader>
  static DEVICE bool stream(Reader&, const u8*) {
    return true;
  }

  template <int WIDTH>
  static DEVICE void run(Consumer&, const u8*) {}

  template <class Reader>
  static DEVICE void stream_remembered(Reader& reader, const u8* weights) {
    Tiling<S.fc>::stream(reader, weights);
  }

  static DEVICE void remember(Consumer& self, const u8* weights) {
    ++self.round;
    Matvec<S.fc, COLUMNS>::run(self, Phase::DRAFTER, weights, self.mail<Mail>().taps, drafter().taps_tag,
                               [&](Output output) { replace_residual<COLUMNS>(self, output); });
  }
};

}  // namespace monolane
