// DeepSeek-V4's connection. Its factors come from a small product of all streams' values.
//
// That product is split by columns: each SM multiplies the rows of the streams that it holds, and all add up the
// parts. So the streams themselves never travel.
#pragma once

#include "streams.cuh"

namespace monolane {

struct HyperConnectionSpec {
  BlockSpec block;
  long long mixer;  // [row of the residual][quad of outputs][stream][4]
  long long base;   // FP32, as is the next
  long long scale;
  bool writes;
  int rounds;  // of Sinkhorn's normalisation
  float eps;
  float floor;  // is added to factors and to divisors
};

template <HyperConnectionSpec S>
class HyperConnection {
  static_assert(STREAMS == 4, "the outputs go four at a time");
  // The product's outputs come in fours: the factors that read the streams, those that write them, and each row of
  // `carry`. The norm's sum of squares is exchanged as one more such quad, with the index SQUARES.
  static constexpr int QUADS = S.writes ? 2 + STREAMS : 1;
  static constexpr int SQUARES = QUADS;
  static constexpr int ROW_BYTES = QUADS * STREAMS * 4 * 2;
  static constexpr int TILE_BYTES = RESIDUAL_TILE_ROWS * ROW_BYTES;

 public:
  static constexpr long long BYTES = S.block.bytes;

  struct Scratch {
    Products products;
    Four sums[COLUMNS][QUADS + 1];
  };

  using Mail = CommonMail;

  template <class Reader>
  static DEVICE bool stream(Reader& reader, const u8* weights) {
    if (sm_index() >= RESIDUAL_SMS) return true;
    Reader::template require_room<LOCAL_ROWS / TILE_ROWS * TILE_BYTES>();
    reader.chunk_in_parts(held_bytes(), [&](auto copy) {
      ROLLED for (u32 tile = 0; tile < held_tiles(); ++tile) {
        const u32 first = (tile * SMS + sm_index()) * TILE_BYTES;
        copy(tile * TILE_BYTES, weights + S.mixer + first, min(u32(TILE_BYTES), HIDDEN * ROW_BYTES - first));
      }
    });
    return true;
  }

  template <int WIDTH>
  static DEVICE void run(Consumer& self, const u8* weights) {
    ++self.round;
    if (sm_index() >= RESIDUAL_SMS) return;
    prefetch_to_l1(weights + (self.lane == 0 ? S.scale : S.base));
    join_output<WIDTH, true>(self, [](auto...) {});
    sync_consumers();

    // In a narrow pass a warp takes a quad, and in a wide one a column.
    const int column = WIDTH == 1 ? 0 : self.warp;
    const bool takes_part = WIDTH == 1 ? self.warp <= QUADS : self.is_live<WIDTH>(column);
    const u8* mixer = take_chunk(self, held_bytes());
    if (takes_part) {
      ROLLED for (int quad = WIDTH == 1 ? self.warp : 0; quad <= (WIDTH == 1 ? self.warp : QUADS); ++quad) {
        send_part(self, mixer, column, quad);
      }
    }
    release_chunk(self);
    self.mark_work(Phase::STREAMS);
    constexpr int AT_ONCE = WIDTH == 1 ? 1 : MANY_REGISTERS ? 4 : 2;
    if (takes_part) {
      ROLLED for (int quad = WIDTH == 1 ? self.warp : 0; quad <= (WIDTH == 1 ? self.warp : QUADS); quad += AT_ONCE) {
        add_parts<AT_ONCE>(self, column, quad);
      }
    }
    sync_consumers();
    self.mark_wait(Phase::STREAMS);

    send_input<WIDTH>(self, [&](u32 column, int stream, u32 local) {
      return (sigmoid(logit(weights, column, stream)) + S.floor) * streams().rows[column][stream][local];
    });
    const bool prepares = S.writes && self.warp < WIDTH && self.is_live<WIDTH>(self.warp);
    const u32 entry = self.lane % (STREAMS * STREAMS);
    const float write = prepares ? logit(weights, column, STREAMS + entry % STREAMS) : 0;
    const float carry = prepares ? logit(weights, column, 2 * STREAMS + entry) : 0;
    sync_consumers();  // the next block may use the scratch
    if (prepares) prepare_join(column, entry, write, carry);
    self.mark_work(Phase::STREAMS);
  }

 private:
  using Parts = u64[QUADS + 1][RESIDUAL_SMS][2];
  static_assert(COLUMNS * sizeof(Parts) <= sizeof(Mail::streams));

  static DEVICE Parts& parts_of(const Consumer& self, int column) {
    return reinterpret_cast<Parts*>(self.mail<Mail>().streams)[column];
  }

  static DEVICE u32 held_bytes() {
    const u32 end = ((held_tiles() - 1) * SMS + sm_index() + 1) * RESIDUAL_TILE_ROWS;
    return held_tiles() * TILE_BYTES -
           (HIDDEN % RESIDUAL_TILE_ROWS != 0 && end > HIDDEN ? (end - HIDDEN) * ROW_BYTES : 0);
  }

  // The parts travel as BF16, whatever the model's type, for its range. There are enough for the errors to average out.
  static DEVICE u32 shortened(float low, float high) {
    return (as_bits(low) + 0x8000) >> 16 | (as_bits(high) + 0x8000 & 0xffff0000);
  }

  static DEVICE void send_part(const Consumer& self, const u8* mixer, int column, int quad) {
    Four sums = {};
    ROLLED for (u32 local = self.lane; local < LOCAL_ROWS; local += LANES) {
      if (!holds_row(local)) continue;
      const u32 row = local / TILE_ROWS * RESIDUAL_TILE_ROWS + local % TILE_ROWS;
      const auto* factors =
          reinterpret_cast<const Pack<u32, 2>*>(mixer + row * ROW_BYTES) + min(quad, QUADS - 1) * STREAMS;
      UNROLL for (int stream = 0; stream < STREAMS; ++stream) {
        const float value = streams().rows[column][stream][local];
        const Four four = widen(factors[stream]);
        UNROLL for (int i = 0; i < 4; ++i) sums.at[i] = fmaf(quad == SQUARES ? value : four.at[i], value, sums.at[i]);
      }
    }
    UNROLL for (float& sum : sums.at) sum = lanes_sum<1, LANES>(sum);
    const bool second = self.lane > 0;  // spare lanes repeat it
    const u32 pair = shortened(second ? sums.at[2] : sums.at[0], second ? sums.at[3] : sums.at[1]);
    send(&parts_of(self, column)[quad][sm_index()][second], quad == SQUARES ? as_bits(sums.at[0]) : pair, self.round);
  }

  template <int COUNT>
  static DEVICE void add_parts(const Consumer& self, int column, int first) {
    constexpr int TURNS = ceil_div(RESIDUAL_SMS, LANES);
    Pack<u32, 2> parts[COUNT * TURNS];
    receive(Wait::STREAMS, self.round, parts, [&](int i) {
      const int sm = i % TURNS * LANES + self.lane;
      const u64* words = &parts_of(self, column)[0][0][0] + 2 * ((first + i / TURNS) * RESIDUAL_SMS + sm);
      return Poll{sm < RESIDUAL_SMS && first + i / TURNS <= QUADS, words};
    });
    UNROLL for (int quad = 0; quad < COUNT; ++quad) {
      const u32 high_bits = first + quad == SQUARES ? ~0u : 0xffff0000;
      Four sums = {};
      UNROLL for (int i = 0; i < 4 * TURNS; ++i) {
        const u32 pair = parts[quad * TURNS + i / 4].at[i / 2 % 2];
        sums.at[i % 4] += as_float(i % 2 == 0 ? pair << 16 : pair & high_bits);
      }
      UNROLL for (float& sum : sums.at) sum = lanes_sum<1, LANES>(sum);
      if (first + quad <= QUADS) scratch<Scratch>().sums[column][first + quad] = sums;
    }
  }

  static DEVICE float logit(const u8* weights, int column, u32 output) {
    const Four* sums = scratch<Scratch>().sums[column];
    const float factor = inverse_root(fmaf(sums[SQUARES].at[1], 1.0f / (STREAMS * HIDDEN), S.eps));
    const float scale = load_constant<float>(weights + S.scale + 4 * min(output / 4, 2u));
    return fmaf(sums[output / 4].at[output % 4] * factor, scale, load_constant<float>(weights + S.base + 4 * output));
  }

  // A column's warp does this while the block's input travels. Each lane has the logits of one entry.
  static DEVICE void prepare_join(int column, u32 entry, float write, float carry) {
    streams().write[column][entry % STREAMS] = 2 * sigmoid(write);
    carry = fast_exp2((carry - lanes_max<1, STREAMS>(carry)) * LOG2_E);
    Matrix& matrix = streams().carry[column];
    matrix[entry / STREAMS][entry % STREAMS] = fast_divide(carry, lanes_sum<1, STREAMS>(carry)) + S.floor;
    sync_warp();
    sinkhorn(matrix);
  }

  using Matrix = float[STREAMS][STREAMS];

  // What each row, or each column, has been divided by so far.
  struct Divisors {
    Four values = {1, 1, 1, 1};
    Four inverses = {1, 1, 1, 1};

    // Divides each line by its sum plus the floor. `at(line, index)` is the matrix as it was at first.
    DEVICE void normalise(auto at, const Divisors& across) {
      UNROLL for (int line = 0; line < STREAMS; ++line) {
        float& divisor = values.at[line];
        divisor *= S.floor;
        UNROLL for (int i = 0; i < STREAMS; ++i) divisor = fmaf(at(line, i), across.inverses.at[i], divisor);
        inverses.at[line] = fast_divide(1, divisor);
      }
    }
  };

  // Normalises the columns and the rows in turn. The next block's first product waits for this warp, so every lane
  // holds the whole matrix and updates only the divisors. With an entry for each lane, shuffles take twice as long.
  static DEVICE void sinkhorn(Matrix& matrix) {
    Matrix first;
    UNROLL for (int i = 0; i < STREAMS * STREAMS; ++i) first[i / STREAMS][i % STREAMS] =
        matrix[i / STREAMS][i % STREAMS];
    Divisors rows;
    Divisors columns;
    ROLLED for (int round = 1;; ++round) {
      columns.normalise([&](int column, int row) { return first[row][column]; }, rows);
      if (round == S.rounds) break;
      rows.normalise([&](int row, int column) { return first[row][column]; }, columns);
    }
    sync_warp();  // every lane has read the matrix
    UNROLL for (int row = 0; row < STREAMS; ++row) {
      UNROLL for (int column = 0; column < STREAMS; ++column) {
        matrix[row][column] = first[row][column] * rows.inverses.at[row] * columns.inverses.at[column];
      }
    }
  }
};

}  // namespace monolane
