// The input of an MTP head on several streams. Each stream goes through one matrix, and the next token's embedding
// through another. That result is left as a block's output, so the first connection adds it to every stream.
#pragma once

#include "streams.cuh"

namespace monolane {

struct StreamsInputSpec {
  BlockSpec block;
  Projection embedding_fc;  // both have a norm
  Projection fc;
  bool one_norm;  // over all streams together, with gains for each. Otherwise each is normalised with the same gains
};

template <StreamsInputSpec S>
class StreamsInput {
 public:
  static constexpr long long BYTES = S.block.bytes;

  struct Scratch {
    Products products;
    float factors[COLUMNS][STREAMS];  // of each stream's own norm
  };

  struct Mail : CommonMail {
    VectorBox<HIDDEN> embedding;
    VectorBox<HIDDEN> states[STREAMS];
  };

  template <class Reader>
  static DEVICE bool stream(Reader& reader, const u8* weights) {
    Tiling<S.embedding_fc>::stream(reader, weights);
    ROLLED for (int stream = 0; stream < STREAMS; ++stream) Tiling<S.fc>::stream(reader, weights);
    return true;
  }

  // It finds the embedding in the residual, and the streams in the rows that were set aside.
  template <int WIDTH>
  static DEVICE void run(Consumer& self, const u8* weights) {
    Mail& mail = self.mail<Mail>();
    ++self.round;
    send_inputs<WIDTH>(self);
    if (self.lane < STREAMS * STREAMS) (&streams().carry[self.warp][0][0])[self.lane] = self.lane % (STREAMS + 1) == 0;
    Matvec<S.embedding_fc, WIDTH>::run(self, Phase::DRAFTER, weights, mail.embedding, self.round, [](Output output) {
      if (output.exists) shared().residual[output.column][output.local] = output.value;
    });
    ROLLED for (int stream = 0; stream < STREAMS; ++stream) {
      self.forget_addresses();
      const u8* gains = weights + (S.one_norm ? 2 * stream * HIDDEN : 0);  // the product finds its norm from here
      Matvec<S.fc, WIDTH>::run(self, Phase::DRAFTER, gains, mail.states[stream], self.round, [&](Output output) {
        if (!output.exists) return;
        streams().rows[output.column][stream][output.local] = output.value;
        if (S.one_norm && output.local == 0) scratch<Scratch>().factors[output.column][stream] = output.norm_factor;
      });
    }
    if constexpr (S.one_norm) join_norms<WIDTH>(self);
  }

 private:
  // The same threads have looked these rows of the embedding up.
  template <int WIDTH>
  static DEVICE void send_inputs(const Consumer& self) {
    Mail& mail = self.mail<Mail>();
    for_each_pair<WIDTH>(self, [&](bool exists, u32 column, u32 local) {
      if (!exists) return;
      const auto send_pair = [&](VectorBox<HIDDEN>& box, const float* rows) {
        send<WIDTH>(box, column, residual_row(local), Half::pack(rows[local], rows[local + 1]), self.round);
      };
      const bool drafts = shared().pass.kind == PassKind::DRAFT;
      const float* held = drafter().held[drafts ? drafter().jobs[column >> self.launch.column_bits].newest : column];
      send_pair(mail.embedding, shared().residual[column]);
      UNROLL for (int stream = 0; stream < STREAMS; ++stream)
          send_pair(mail.states[stream], held + stream * LOCAL_ROWS);
    });
  }

  // Each product has divided by its own stream's root mean square. That of all streams follows from those.
  template <int WIDTH>
  static DEVICE void join_norms(const Consumer& self) {
    sync_consumers();
    for_each_pair<WIDTH>(self, [&](bool exists, u32 column, u32 local) {
      if (!exists) return;
      float roots[STREAMS];
      float squares = 0;
      UNROLL for (int stream = 0; stream < STREAMS; ++stream) {
        roots[stream] = fast_divide(1, scratch<Scratch>().factors[column][stream]);
        squares = fmaf(roots[stream], roots[stream], squares);
      }
      const float factor = inverse_root(squares * (1.0f / STREAMS));
      UNROLL for (int i = 0; i < 2 * STREAMS; ++i) streams().rows[column][i / 2][local + i % 2] *=
          roots[i / 2] * factor;
    });
  }
};

}  // namespace monolane
