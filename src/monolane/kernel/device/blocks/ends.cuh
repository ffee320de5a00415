// The two ends of a model: tokens to the residual, and the residual to the sampler's candidates.
#pragma once

#include "reduce.cuh"
#include "candidates.cuh"
#include "streams.cuh"

namespace monolane {

struct EmbeddingSpec {
  BlockSpec block;
  Projection table;
  float scale = 1;
};

// Where a table that is looked up has this column of this row. The next columns follow, up to a multiple of eight.
template <Projection P>
DEVICE const u8* entry_of(const u8* weights, u32 row, u32 column) {
  static_assert(P.coding == Coding::PLAIN && P.tile_rows == TILE_ROWS);
  const u8* tile = weights + P.weights + row / TILE_ROWS * Tiling<P>::TILE_BYTES;
  return tile + (column / 8 * TILE_ROWS + row % TILE_ROWS) * VEC_BYTES + column % 8 * 2;
}

template <EmbeddingSpec S>
struct Embedding {
  static constexpr long long BYTES = S.block.bytes;
  using Scratch = Products;
  using Mail = CommonMail;

  template <class Reader>
  static DEVICE bool stream(Reader&, const u8*) {
    return true;
  }

  // Each SM starts the rows of the residual that its tiles of the output projections will add to.
  template <int WIDTH>
  static DEVICE void run(Consumer& self, const u8* weights) {
    ++self.round;
    if (has_streams()) start_streams(self);
    for_each_pair<WIDTH>(self, [&](bool exists, u32 column, u32 local) {
      const u32 row = residual_row(local);
      u32 pair = look_up(self, weights, exists, column, row);
      if (!exists) return;
      if (S.scale != 1) pair = Half::pack(S.scale * Half::low(pair), S.scale * Half::high(pair));
      if (!has_streams()) send_residual<WIDTH>(self, column, row, pair);
      shared().residual[column][local] = Half::low(pair);
      shared().residual[column][local + 1] = Half::high(pair);
    });
    self.mark_work(Phase::EMBEDDING);
  }

  static DEVICE void remember(Consumer& self, const u8* weights) {
    if (AUTOREGRESSIVE) run<COLUMNS>(self, weights);
  }

 private:
  // One shard has the token, and the others add zeros.
  static DEVICE u32 look_up(const Consumer& self, const u8* weights, bool exists, int column, u32 row) {
    const u32 token = exists ? shared().pass.tokens[column] - first_token(self.launch) : SHARD_VOCAB;
    const u32 pair = token < SHARD_VOCAB ? load_constant<u32>(entry_of<S.table>(weights, token, row)) : 0;
    if constexpr (SHARDS == 1) return pair;
    return Outputs{self.launch, self.round}.sum_of_pairs(exists, column, row, pair);
  }
};

// How the lanes' residuals become one before the head: not at all, as their sum, or as the mean of their norms.
enum class Merge { NONE, SUM, MEAN };

struct HeadSpec {
  BlockSpec block;
  Projection table;
  Merge merge = Merge::NONE;
  long long lane_norm = ABSENT;  // for the mean. The table then has none
};

template <HeadSpec S>
struct Head {
  static constexpr long long BYTES = S.block.bytes;
  using Scratch = Products;
  using Mail = CommonMail;

  template <class Reader>
  static DEVICE bool stream(Reader& reader, const u8* weights) {
    if (!reader.await_pass()) return false;  // in case no block before has asked
    if constexpr (Reader::COPIES) reader.urgent = true;
    Tiling<S.table>::stream(reader, weights);
    return true;
  }

  template <int WIDTH>
  static DEVICE void run(Consumer& self, const u8* weights) {
    if constexpr (S.merge != Merge::NONE) {
      ++self.round;
      sync_consumers();  // the last block's rows have all been added
      if (self.warp < WIDTH && self.is_live<WIDTH>(self.warp)) merge<WIDTH>(self, weights, self.warp);
    }
    Matvec<S.table, WIDTH>::run(
        self, Phase::HEAD, weights, self.mail<CommonMail>().residual, self.round, [&](Output output) {
          const int token = first_token(self.launch) + output.row;
          if (output.exists && (SHARDS * SHARD_VOCAB == VOCAB || token < VOCAB)) {
            store_candidate<WIDTH>(self.launch, output.column, output.local, token, output.value);
          }
        });
  }

 private:
  // A column's warp does this. No SM reads the residual that the last block sent, so its box is free.
  template <int WIDTH>
  static DEVICE void merge(Consumer& self, const u8* weights, int column) {
    float* residual = shared().residual[column];
    const float factor = S.merge == Merge::MEAN ? norm_factor(self, residual, S.table.eps, Phase::HEAD) / SHARDS : 1;
    const Outputs outputs{self.launch, self.round, MERGE_SLOT};
    for_own_pairs(self, [&](u32 local, u32 row) {
      float* pair = residual + local;
      UNROLL for (int i = 0; i < 2; ++i) {
        if (S.merge == Merge::MEAN) pair[i] *= factor * load_value<S.lane_norm>(weights, row + i);
        outputs.post(column, row + i, pair[i]);
      }
    });
    ROLLED for (u32 first = 0; first < LOCAL_ROWS; first += 2 * LANES) {
      const u32 local = first + 2 * self.lane;
      const u32 row = residual_row(local);
      const bool exists = holds_row(local);
      const Pack<float, 2> own = exists ? Pack<float, 2>{residual[local], residual[local + 1]} : Pack<float, 2>{};
      const Pack<float, 2> sums = outputs.sum(exists, column, row, own);
      if (exists)
        send<WIDTH>(self.mail<CommonMail>().residual, column, row, Half::pack(sums.at[0], sums.at[1]), self.round);
    }
    self.mark_wait(Phase::SHARDS);
  }
};

}  // namespace monolane
