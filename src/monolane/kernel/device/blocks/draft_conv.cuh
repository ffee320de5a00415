// DFlash 2 puts a causal convolution over the rows of a draft before each block, and another after it. A channel's
// kernel is a fixed part, plus one that a projection makes from the row's normalised input.
//
// ConvIn sets the residual aside and sends the convolved input in its place. So the block between runs as any other,
// and adds its output to zeros. ConvOut then restores the residual. A warp does each column.
#pragma once

#include "reduce.cuh"
#include "residual.cuh"

namespace monolane {

struct RowConvolution {
  long long base;  // [in or out][tap][channel]
  int taps;
  int group;  // the channels that share a value of the projection, which is [in or out][tap][group]
};

// Convolves this SM's rows of the residual over the columns, with kernel WHICH. Calls `take(local, row, pair)`.
template <RowConvolution C, int WHICH, class Take>
DEVICE void convolve_rows(Consumer& self, const u8* weights, u32 tag, Take take) {
  const Column column = column_at<COLUMNS>(self.launch, self.warp);
  ROLLED for (u32 first = 0; first < LOCAL_ROWS; first += 2 * LANES) {
    const u32 local = first + 2 * self.lane;
    const u32 row = residual_row(local);
    const bool exists = column.live && holds_row(local);
    const auto value_of = [&](int tap) { return (WHICH * C.taps + tap) * (HIDDEN / C.group) + row / C.group; };
    Pack<u32, 2> projected[C.taps];
    receive(Wait::VECTOR, tag, projected,
            [&](int tap) { return Poll{exists, self.mail<CommonMail>().held[self.warp] + (value_of(tap) & ~1)}; });
    Pack<float, 2> sums = {};
    UNROLL for (int tap = 0; tap < C.taps; ++tap) {
      const float dynamic = as_float(value_of(tap) % 2 == 0 ? projected[tap].at[0] : projected[tap].at[1]);
      UNROLL for (int i = 0; i < 2 && exists && tap <= column.index; ++i) {
        const float factor = dynamic + load_value<C.base>(weights, (WHICH * C.taps + tap) * HIDDEN + row + i);
        sums.at[i] = fmaf(factor, shared().residual[self.warp - tap][local + i], sums.at[i]);
      }
    }
    if (exists) take(local, row, sums);
  }
}

struct ConvInSpec {
  BlockSpec block;
  RowConvolution conv;
  Projection kernel;
};

template <ConvInSpec S>
struct ConvIn {
  static constexpr long long BYTES = S.block.bytes;
  using Scratch = Products;
  using Mail = CommonMail;

  template <class Reader>
  static DEVICE bool stream(Reader& reader, const u8* weights) {
    Tiling<S.kernel>::stream(reader, weights);
    return true;
  }

  template <int WIDTH>
  static DEVICE void run(Consumer& self, const u8* weights) {
    static_assert(WIDTH == COLUMNS);
    Mail& mail = self.mail<Mail>();
    const u32 before = self.round++;
    Matvec<S.kernel, WIDTH>::run(self, Phase::DRAFTER, weights, mail.residual, before, [&](Output output) {
      if (output.exists) send(&mail.held[output.column][output.row], as_bits(output.value), self.round);
    });
    sync_consumers();
    if (self.is_live<WIDTH>(self.warp)) normalise(self, weights);
    sync_consumers();
    convolve_rows<S.conv, 0>(self, weights, self.round, [&](u32, u32 row, Pack<float, 2> pair) {
      send_residual<WIDTH>(self, self.warp, row, Half::pack(pair.at[0], pair.at[1]));
    });
    sync_consumers();
    ROLLED for (int local = self.lane; local < LOCAL_ROWS; local += LANES) shared().residual[self.warp][local] = 0;
  }

 private:
  // Its reduction also shows that every SM has read the residual's box.
  static DEVICE void normalise(Consumer& self, const u8* weights) {
    float* residual = shared().residual[self.warp];
    const float factor = norm_factor(self, residual, S.kernel.eps, Phase::DRAFTER);
    for_own_pairs(self, [&](u32 local, u32 row) {
      UNROLL for (int i = 0; i < 2; ++i) {
        drafter().held[self.warp][local + i] = residual[local + i];
        residual[local + i] *= factor * load_value<S.kernel.norm>(weights, row + i);
      }
    });
  }
};

struct ConvOutSpec {
  BlockSpec block;
  RowConvolution conv;
};

template <ConvOutSpec S>
struct ConvOut {
  static constexpr long long BYTES = S.block.bytes;
  using Scratch = Products;
  using Mail = CommonMail;

  template <class Reader>
  static DEVICE bool stream(Reader&, const u8*) {
    return true;
  }

  template <int WIDTH>
  static DEVICE void run(Consumer& self, const u8* weights) {
    const u32 conv_in_round = ++self.round - 2;
    float* held = drafter().held[self.warp];
    sync_consumers();  // the block's output is all there
    convolve_rows<S.conv, 1>(self, weights, conv_in_round, [&](u32 local, u32 row, Pack<float, 2> pair) {
      UNROLL for (int i = 0; i < 2; ++i) held[local + i] += pair.at[i];
      send_residual<WIDTH>(self, self.warp, row, Half::pack(held[local], held[local + 1]));
    });
    sync_consumers();
    ROLLED for (int local = self.lane; local < LOCAL_ROWS; local += LANES) shared().residual[self.warp][local] =
        held[local];
  }
};

}  // namespace monolane
