// The causal convolution over DeltaNet's queries, keys and values. It is done by whoever made a channel's input, so
// that no other SM needs the channel's history.
#pragma once

#include "deltanet_memory.cuh"

namespace monolane {

// `Room` is the rest of the block's scratch.
template <DeltaNetSpec S, class Room>
class Convolution {
  using Memory = DeltaNetMemory<S>;
  using Four = Pack<float, 4>;
  static constexpr int CHANNELS = Memory::CHANNELS;
  static_assert(S.taps <= 4);

 public:
  struct Scratch {
    Room room;
    float inputs[COLUMNS][WARPS * TILE_ROWS];  // for a wide batch of tiles
  };

  // Asks for what `apply` will need for this row of the projection, while the product runs.
  template <int WIDTH>
  static DEVICE void prefetch(const Consumer& self, const u8* weights, int job, u32 row) {
    if (row >= CHANNELS) return;
    const int behind = Memory::template unapplied<WIDTH>(job);
    prefetch_to_l1(history(self, job, row, behind));
    prefetch_to_l1(weights + S.conv + 2 * S.taps * row);
    UNROLL for (int back = 0; back < S.taps - 1 && WIDTH > 1; ++back) {
      if (back < behind) prefetch_to_l1(noted_input(self, job, behind - back, row));
    }
  }

  // A row's output once it has been through the convolution, if it is a channel. All warps call it together.
  template <int WIDTH>
  static DEVICE float apply(const Consumer& self, const u8* weights, int job, Output output) {
    const bool is_channel = output.exists && output.row < CHANNELS;
    const Four before = is_channel && !Memory::is_first(job)
                            ? history_after(self, job, output.row, Memory::template unapplied<WIDTH>(job))
                            : Four{};
    if constexpr (WIDTH > 1) {  // a draft needs the inputs of the columns before it
      input_of(output.column, output.local) = output.value;
      sync_consumers();
    }
    if (is_channel) output.value = convolve<WIDTH>(self, weights, output, before);
    return output.value;
  }

  // A thread for each channel of this SM's tiles.
  static DEVICE void commit(const Consumer& self, int job) {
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

 private:
  static DEVICE Four* history(const Consumer& self, int job, u32 channel, int after) {
    return reinterpret_cast<Four*>(Memory::slot(self, job, after) + S.value_heads * Memory::HEAD_VALUES) + channel;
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
    return Memory::journal(self, job, draft).inputs + channel;
  }

  // A channel's history once it has had the inputs of so many of the last pass's drafts.
  static DEVICE Four history_after(const Consumer& self, int job, u32 channel, int drafts) {
    Four inputs = *history(self, job, channel, drafts);
    UNROLL for (int back = S.taps - 2; back >= 0; --back) {
      if (back < drafts) inputs = pushed(inputs, *noted_input(self, job, drafts - back, channel));
    }
    return inputs;
  }

  template <int WIDTH>
  static DEVICE float convolve(const Consumer& self, const u8* weights, Output output, Four inputs) {
    const Column column = column_at<WIDTH>(self.launch, output.column);
    const u32 channel = output.row;
    if (column.index == 0 && Memory::template stores_start<WIDTH>(self, column.job))
      *history(self, column.job, channel, 0) = inputs;
    UNROLL for (int back = S.taps - 1; back > 0 && WIDTH > 1; --back) {
      if (back <= column.index) inputs = pushed(inputs, input_of(output.column - back, output.local));
    }
    inputs.at[S.taps - 1] = output.value;
    float sum = 0;
    UNROLL for (int tap = 0; tap < S.taps; ++tap) {
      sum = fmaf(inputs.at[tap], load_value<S.conv>(weights, channel * S.taps + tap), sum);
    }
    if (column.index == 0) *history(self, column.job, channel, 1) = pushed(inputs, output.value);
    if (column.index > 0) Memory::journal(self, output.column).inputs[channel] = output.value;
    return swish(sum);
  }
};

}  // namespace monolane
