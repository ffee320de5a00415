// The matrix-vector product behind every projection, in every format, for one column or eight.
#pragma once

#include "inputs.cuh"

namespace monolane {

// One row's result. Each 16 lanes of a warp hold one tile's.
struct Output {
  bool exists;
  int column;
  int row;
  int local;  // numbers this SM's rows, 16 to a tile
  float value;
  float norm_factor = 1;  // by which the product's norm multiplied its column

  // The value with its neighbour's, for the lanes of even rows.
  DEVICE u32 pair() const { return Half::pack(value, shuffle_xor(value, 1)); }
  DEVICE bool sends() const { return exists && row % 2 == 0; }
};

template <Projection P, int WIDTH>
class Matvec {
  using T = Tiling<P>;
  using F = Format<P.coding>;
  using Batch = TileSums<WIDTH, P.batch_turns>;

 public:
  // Multiplies what arrives in `box` with `tag`, in the order of `Tiling::stream`. Whole warps call `finish(Output)`.
  template <class Box, class Finish>
  static DEVICE void run(Consumer& self, Phase phase, const u8* weights, const Box& box, u32 tag, Finish finish) {
    run(self, phase, weights, box, tag, finish, [&](u32 row) { return load_value<P.bias>(weights, row); });
  }

  // The same, with `bias(row)` in place of the projection's own, and perhaps another deal. If `dealer` is a function,
  // it is called for the deal once the input is in the registers.
  template <class Box, class Finish, class Bias, class Dealer = Deal>
  static DEVICE void run(Consumer& self, Phase phase, const u8* weights, const Box& box, u32 tag, Finish finish,
                         Bias bias, Dealer dealer = T::deal()) {
    if constexpr (requires { dealer.count; }) {
      if (dealer.count == 0) return;
    }
    Inputs<P> x;
    const auto gather = [&](int window) {
      self.mark_work(phase);
      self.spare_registers(T::STEPS > WINDOW_STEPS);
      float squares = 0;
      if constexpr (requires { box.pairs; }) {
        x.take(self, box, window);
      } else {
        squares = x.template gather<WIDTH>(self, weights, box.template nearest<WIDTH>(), tag, window);
      }
      self.mark_wait(phase);
      return squares;
    };
    constexpr bool ONE_WINDOW = T::CHUNKS == T::WINDOW_CHUNKS;
    float squares = ONE_WINDOW ? gather(0) : 0;
    const Deal deal = deal_from(dealer);
    const int tiles = deal.count;
    ROLLED for (int first = 0; first < tiles; first += BATCH_TILES) {
      self.spare_registers(T::STEPS > WINDOW_STEPS);
      const int count = min(tiles - first, BATCH_TILES);
      Batch& batch = next_batch(self);
      Output outputs[OUTPUTS];
      UNROLL for (int i = 0; i < OUTPUTS; ++i) outputs[i] = begin_output(self, bias, deal, first, count, i);

      ROLLED for (int window = 0; window < T::CHUNKS; window += T::WINDOW_CHUNKS) {
        const float more_squares = ONE_WINDOW ? 0 : gather(window);
        if (!ONE_WINDOW && first == 0) squares += more_squares;
        ROLLED for (int tile = 0; tile < count; tile += T::TEAMS) {
          keep(self, batch, tile, window, multiply(self, x, window, T::teams_at(tile, count)));
        }
      }
      if (P.norm != ABSENT && self.lane % 4 == 0 && self.lane / 4 < WIDTH)
        batch.squares[self.lane / 4][self.warp] = squares;
      sync_consumers();

      UNROLL for (int i = 0; i < OUTPUTS; ++i) {
        if (output_tile(self, i) >= count) break;
        outputs[i].value +=
            total(batch, min(output_tile(self, i) + self.lane / TILE_ROWS, BATCH_TILES - 1), outputs[i]);
        finish(outputs[i]);
      }
      if (WIDTH > 1) sync_consumers();  // there is room for only one wide batch
    }
    self.mark_work(phase);
  }

 private:
  // A batch's rows are shared out with a warp for each few tiles, or in a wide pass with a warp for each column.
  static constexpr int WARP_TILES = LANES / TILE_ROWS;
  // Teams have one chunk a tile, so the stream does not show where their batches end.
  static constexpr int BATCH_TILES =
      smaller(P.batch_turns * T::TEAMS, WIDTH == 1 ? WARPS * WARP_TILES : larger(P.batch_turns, T::TEAMS));
  static constexpr int OUTPUTS = WIDTH == 1 ? 1 : BATCH_TILES / WARP_TILES;

  static DEVICE Batch& next_batch(Consumer& self) {
    if constexpr (WIDTH == 1) {
      return scratch<NarrowProducts<P.batch_turns>>().batches[self.batches++ % 2];
    } else {
      return scratch<Batch>();
    }
  }

  static DEVICE Deal deal_from(Deal deal) { return deal; }
  static DEVICE Deal deal_from(auto dealer) { return dealer(); }

  static DEVICE int output_tile(const Consumer& self, int output) {
    return WARP_TILES * (WIDTH == 1 ? self.warp : output);
  }

  // A row starts from its bias, which has the whole product's time to load.
  template <class Bias>
  static DEVICE Output begin_output(const Consumer& self, Bias bias, Deal deal, int first, int count, int i) {
    const int column = WIDTH == 1 ? 0 : self.warp;
    const int tile = output_tile(self, i) + self.lane / TILE_ROWS;
    const int row_in_tile = self.lane % TILE_ROWS;
    const int row = ((first + tile) * deal.stride + deal.first) * P.tile_rows + row_in_tile;
    const bool exists = tile < count && row_in_tile < P.tile_rows && row < deal.rows && self.is_live<WIDTH>(column);
    return {exists, column, row, (first + tile) * TILE_ROWS + row_in_tile, exists ? bias(row) : 0};
  }

  static DEVICE float total(const Batch& batch, int tile, Output& output) {
    float sum = 0;
    float squares = 0;
    UNROLL for (int warp = 0; warp < T::TEAM_WARPS; ++warp) {
      sum += batch.sums[tile * T::TEAM_WARPS + warp][output.column][u32(output.local) % TILE_ROWS];
      if (P.norm != ABSENT) squares += batch.squares[output.column][warp];
    }
    // The norm's factor is the same for every input, so it can wait until here, where it delays nothing.
    if (P.norm != ABSENT) output.norm_factor = inverse_root(fmaf(squares, 1.0f / P.columns, P.eps));
    return P.norm == ABSENT ? sum : sum * output.norm_factor;
  }

  static DEVICE void keep(const Consumer& self, Batch& batch, int tile, int window, Sums sums) {
    UNROLL for (int i = 0; i < LANE_SUMS; ++i) {
      const int column = self.lane % 4 * 2 + i % 2;
      if (WIDTH == 1 && (i % 2 > 0 || column > 0)) continue;
      float& kept = batch.sums[tile * T::TEAM_WARPS + self.warp][WIDTH == 1 ? 0 : column][self.lane / 4 + i / 2 * 8];
      kept = window == 0 ? sums.at[i] : kept + sums.at[i];
    }
  }

  // A warp's share of one chunk. Where the matrix has ended, it is zeros.
  struct Codes {
    Tile vecs[T::WARP_VECS / 2] = {};  // two vecs each
    u32 scales[T::WARP_GROUPS][LANE_ROWS] = {};
    Pack<u32, 2> block_scales[T::WARP_GROUPS][LANE_ROWS] = {};  // a byte for each step
  };

  static DEVICE constexpr int offset_of(int vec) {
    return vec / T::GROUP_VECS * T::GROUP_BYTES + vec % T::GROUP_VECS * T::VEC_STRIDE;
  }

  static DEVICE Codes load(const Consumer& self, const u8* mine, u32 first_column) {
    constexpr int SHORTEST_SHARE = (T::STORED_COLUMNS - 1) % T::WARP_COLUMNS + 1;
    const auto stored = [&](int vec) {
      return vec * T::VEC_COLUMNS < SHORTEST_SHARE || first_column + vec * T::VEC_COLUMNS < T::STORED_COLUMNS;
    };
    const auto clamped = [](int row) { return min(row, P.tile_rows - 1); };  // a short tile repeats its last row
    Codes codes;
    UNROLL for (int vec = 0; vec < T::WARP_VECS; vec += 2) {
      if (!stored(vec)) break;
      codes.vecs[vec / 2] = load_tile(self.lane, [&](int row, int which) {
        const bool second = which > 0 && (T::GROUP_VECS > 1 || stored(vec + 1));
        const int row_offset = (second ? offset_of(1) : 0) + clamped(row) * VEC_BYTES;
        return mine + offset_of(vec) + row_offset;
      });
    }
    UNROLL for (int group = 0; group < T::WARP_GROUPS && T::SCALED; ++group) {
      if (!stored(group * T::GROUP_VECS)) break;
      const u8* scales = mine + group * T::GROUP_BYTES + T::GROUP_VECS * T::VEC_STRIDE;
      UNROLL for (int i = 0; i < LANE_ROWS; ++i) {
        const u32 row = clamped(self.lane / 4 + 8 * i);
        if (F::BLOCK_SCALES) codes.block_scales[group][i] = reinterpret_cast<const Pack<u32, 2>*>(scales)[row];
        const auto* words = reinterpret_cast<const typename F::ScaleWord*>(scales + T::BLOCK_SCALE_BYTES);
        codes.scales[group][i] = words[row / F::SCALE_ROWS];
      }
    }
    return codes;
  }

  static DEVICE Tile unpack(const Codes& codes, int step) {
    constexpr int VEC_EIGHTS = T::VEC_COLUMNS / 8;
    Tile tile;
    UNROLL for (int i = 0; i < 2 * LANE_ROWS; ++i) {
      const int eight = F::eight_of(step, i / LANE_ROWS);  // of the warp's columns
      const int vec = eight / VEC_EIGHTS;
      const u32 word = codes.vecs[vec / 2].at[vec % 2 * LANE_ROWS + i % LANE_ROWS];
      tile.at[i] = F::unpack(word, eight % VEC_EIGHTS);
      if constexpr (F::BLOCK_SCALES) {
        const u32 scales = codes.block_scales[step / T::GROUP_STEPS][i % LANE_ROWS].at[step % T::GROUP_STEPS / 4];
        tile.at[i] = Half::multiply(tile.at[i], F::block_scale(scales, step % 4));
      }
    }
    return tile;
  }

  // The warp's share of its team's tile's product over one window. Only the first `teams` have a tile.
  static DEVICE Sums multiply(Consumer& self, const Inputs<P>& x, int window, u32 teams) {
    const u32 team = u32(self.warp) / T::TEAM_WARPS;
    const u32 share_offset = u32(self.warp) % T::TEAM_WARPS * (T::WARP_GROUPS * T::GROUP_BYTES);
    Sums chains[2] = {};  // two hide each other's latency
    Sums sums = {};
    UNROLL for (int chunk = 0; chunk < T::WINDOW_CHUNKS; ++chunk) {
      if (!T::is_stored(T::column_of(window + chunk, 0, 0))) break;
      const u32 first_column = T::column_of(window + chunk, self.warp, 0);
      const u8* mine = take_chunk(self, teams * T::bytes_of(window + chunk)) + team * T::TILE_BYTES + share_offset;
      if (team >= teams || (T::STORED_COLUMNS % T::CHUNK_COLUMNS != 0 && first_column >= T::STORED_COLUMNS)) {
        release_chunk(self);
        break;
      }
      const Codes codes = load(self, mine, first_column);
      release_chunk(self);
      UNROLL for (int step = 0; step < T::WARP_STEPS; ++step) {
        Half::accumulate(chains[step % F::CHAINS], unpack(codes, step), x[chunk * T::WARP_STEPS + step]);
        if constexpr (T::SCALED) {
          constexpr int SCALE_STEPS = T::GROUP_STEPS / F::SCALES;
          if ((step + 1) % SCALE_STEPS != 0) continue;
          const int group = step / T::GROUP_STEPS;
          UNROLL for (int i = 0; i < LANE_SUMS; ++i) {
            const float ones = x.ones(chunk * T::WARP_GROUPS + group, i % 2);
            sums.at[i] = F::total(chains[0].at[i], chains[1].at[i], ones, codes.scales[group][i / 2],
                                  step / SCALE_STEPS % F::SCALES, sums.at[i]);
          }
          chains[0] = chains[1] = {};
        }
      }
    }
    UNROLL for (int i = 0; i < LANE_SUMS; ++i) {
      if constexpr (T::SCALED) {
        sums.at[i] *= F::RESTORE;
      } else {
        sums.at[i] = chains[0].at[i] + chains[1].at[i];
      }
      sums.at[i] *= x.unscale(i % 2);
    }
    return sums;
  }
};

}  // namespace monolane
