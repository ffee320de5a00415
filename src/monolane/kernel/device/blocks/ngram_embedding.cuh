// Looks up a row of a large table for each of some hashes of the last few tokens, and sends the rows side by side
// where the next block expects the residual. The streams stay as they are.
//
// The table may lie in host memory. So its rows ride in the stream, which asks for them while the last block still
// runs. The hashes are dealt to SMs that hold rows of the residual. Once such an SM has its rows of the last block's
// output, every SM has read that block's input, so the residual's box may be written again.
#pragma once

#include "compressor.cuh"
#include "residual.cuh"

namespace monolane {

constexpr int MAX_NGRAM = 8;
constexpr int MAX_HASHES = 64;

struct NgramEmbeddingSpec {
  BlockSpec block;
  EntriesSpec tokens;  // each position's, as its first word
  int size;            // of the longest n-gram
  int heads;           // hashes for each length from two up
  int dim;             // of a row
  u32 end_token;       // no n-gram reaches back over one, and it stands for what came before
  u64 multipliers[MAX_NGRAM];
  u32 ends[MAX_HASHES];  // of each hash's rows, which follow those of the hash before
  u32 shard_rows;        // a row of zeros follows them
  Coding coding = Coding::PLAIN;
  float factor;     // on every value
  long long table;  // this and the next count bytes from the shard's `Launch::offloadable`
  long long scales = ABSENT;
};

// A float with a sign and no infinity, of so many bits.
template <int EXPONENT_BITS, int MANTISSA_BITS>
DEVICE float small_float(u32 bits) {
  constexpr int BIAS = (1 << (EXPONENT_BITS - 1)) - 1;
  const int exponent = bits >> MANTISSA_BITS & ((1 << EXPONENT_BITS) - 1);
  const int mantissa = (bits & ((1 << MANTISSA_BITS) - 1)) + (exponent > 0 ? 1 << MANTISSA_BITS : 0);
  const float size = float(mantissa) * as_float((127 + max(exponent, 1) - BIAS - MANTISSA_BITS) << 23);
  return bits >> (EXPONENT_BITS + MANTISSA_BITS) & 1 ? -size : size;
}

template <NgramEmbeddingSpec S>
class NgramEmbedding {
  static constexpr int HASHES = (S.size - 1) * S.heads;
  static constexpr int SCALE_VALUES = 16;  // that share one of NVFP4's scales
  static constexpr u32 CODE_BYTES = ceil_div(S.dim * Format<S.coding>::BITS / 8, VEC_BYTES) * VEC_BYTES;
  static constexpr u32 SCALE_BYTES = S.scales == ABSENT ? 0 : ceil_div(S.dim / SCALE_VALUES, VEC_BYTES) * VEC_BYTES;
  static constexpr u32 ROW_BYTES = CODE_BYTES + SCALE_BYTES;
  static_assert(HASHES * S.dim <= HIDDEN);

 public:
  static constexpr long long BYTES = S.block.bytes;
  using Scratch = Products;
  using Mail = CommonMail;

  // A chunk has one hash's row for each live column.
  template <class Reader>
  static DEVICE bool stream(Reader& reader, const u8*) {
    if (!reader.await_pass()) return false;
    if constexpr (Reader::COPIES) {
      const Launch& launch = reader.launch;
      const u32 live = live_columns(launch);
      const u8* start = launch.offloadable + local_shard() * launch.offloadable_bytes;
      for_each_hash([&](u32 hash) {
        reader.chunk_in_parts(live_before(live, COLUMNS) * ROW_BYTES, [&](auto copy) {
          u32 offset = 0;
          ROLLED for (int column = 0; column < COLUMNS; ++column) {
            if (!(live >> column & 1)) continue;
            const u64 row = min(row_of(reader, column, hash) - shard_index(launch) * S.shard_rows, S.shard_rows);
            copy(offset, start + S.table + row * CODE_BYTES, CODE_BYTES);
            if (S.scales != ABSENT) copy(offset + CODE_BYTES, start + S.scales + row * SCALE_BYTES, SCALE_BYTES);
            offset += ROW_BYTES;
          }
        });
      });
      reader.memory.template next_layer<S.tokens.memory>();
    }
    return true;
  }

  template <int WIDTH>
  static DEVICE void run(Consumer& self, const u8*) {
    ++self.round;
    sync_consumers();  // this SM's rows of the last block's output are all there
    const u32 live = WIDTH == 1 ? 1 : uniform(self.live);
    const bool has_column = live >> self.warp & 1;
    for_each_hash([&](u32 hash) {
      const u8* rows = take_chunk(self, live_before(live, COLUMNS) * ROW_BYTES);
      if (has_column) send_row<WIDTH>(self, hash, rows + live_before(live, self.warp) * ROW_BYTES);
      release_chunk(self);
    });
    if (has_column && sm_index() == SMS - 1 && self.lane == 0) {
      const Column column = column_at<WIDTH>(self.launch, self.warp);
      *reinterpret_cast<int*>(entry_address<S.tokens>(self, column.job, column.position)) =
          shared().pass.tokens[self.warp];
    }
    self.memory.next_layer<S.tokens.memory>();
    self.mark_work(Phase::EMBEDDING);
  }

 private:
  static DEVICE void for_each_hash(auto visit) {
    if (sm_index() >= RESIDUAL_SMS) return;
    ROLLED for (u32 hash = opaque_uniform(sm_index()); hash < HASHES; hash += RESIDUAL_SMS) visit(hash);
  }

  static DEVICE u32 live_before(u32 live, int column) {
    u32 count = 0;
    UNROLL for (int i = 0; i < COLUMNS; ++i) count += i < column && live >> i & 1;
    return count;
  }

  // The row that a column's hash selects, counted in the whole table and not in this shard's part.
  static DEVICE u32 row_of(const auto& producer, int index, u32 hash) {
    constexpr NgramEmbeddingSpec SPEC = S;
    const Column column = column_at<COLUMNS>(producer.launch, index);
    u64 mixed = 0;
    bool ended = false;
    UNROLL for (u32 age = 0; age < S.size; ++age) {
      u32 token = S.end_token;
      if (age <= column.index) {
        token = shared().pass.tokens[index - age];
      } else if (age <= column.position) {
        const u8* entry = entry_address<S.tokens>(producer, column.job, column.position - age);
        token = peek_two(reinterpret_cast<const u64*>(entry)).at[0];
      }
      if (age < 2 + hash / S.heads) mixed ^= (ended ? S.end_token : token) * SPEC.multipliers[age];
      ended |= age > 0 && token == S.end_token;
    }
    u32 first = 0;
    u32 end = 0;
    UNROLL for (int i = 0; i < HASHES; ++i) {
      if (i < hash) first = SPEC.ends[i];
      if (i <= hash) end = SPEC.ends[i];
    }
    u32 rest = 0;  // mixed % (end - first), by long division, since the compiler would call a routine for 64 bits
    ROLLED for (int bit = 63; bit >= 0; --bit) {
      rest = 2 * rest + (mixed >> bit & 1);
      rest = min(rest, rest - (end - first));
    }
    return first + rest;
  }

  static DEVICE u32 pair_at(const u8* row, u32 index) {
    if constexpr (S.coding == Coding::PLAIN) {
      return reinterpret_cast<const u32*>(row)[index / 2];
    } else if constexpr (S.coding == Coding::FP8) {
      return Half::pack(small_float<4, 3>(row[index]) * S.factor, small_float<4, 3>(row[index + 1]) * S.factor);
    } else {
      const float scale = small_float<4, 3>(row[CODE_BYTES + index / SCALE_VALUES]) * S.factor;
      return Half::pack(small_float<2, 1>(row[index / 2]) * scale, small_float<2, 1>(row[index / 2] >> 4) * scale);
    }
  }

  // One shard has the row, and the others add zeros.
  template <int WIDTH>
  static DEVICE void send_row(const Consumer& self, u32 hash, const u8* row) {
    ROLLED for (u32 first = 0; first < S.dim; first += 2 * LANES) {
      const bool exists = first + 2 * self.lane < S.dim;
      const u32 index = hash * S.dim + first + 2 * self.lane;
      u32 pair = exists ? pair_at(row, first + 2 * self.lane) : 0;
      if constexpr (SHARDS > 1) pair = Outputs{self.launch, self.round}.sum_of_pairs(exists, self.warp, index, pair);
      if (exists) send<WIDTH>(self.mail<CommonMail>().residual, self.warp, index, pair, self.round);
    }
  }
};

}  // namespace monolane
