// x @ matrix.T + bias, for one matrix or for experts, read where they lie in the tiles of weights/tiles.py.
//
// The tensor cores take only their left operand from registers, where weights can be unpacked. So a block computes the
// transposed product: some of the matrix's rows on the left, and on the right a piece, which is a run of tokens.
#pragma once

#include "pipeline.cuh"
#include "unpack.cuh"

namespace monolane {

enum class Gate { NONE, SILU, CLAMPED };  // gates and ups take turns in the matrix, eight rows at a time

struct ProductSpec {
  Coding coding;
  int group;  // the columns of a tile that lie together with their scales
  int tile_rows;
  Gate gate;
  bool fp32;         // the type of the output
  bool vectorised;   // the output's rows are whole 16-bit vecs
  bool routed;       // the matrix is experts, and the pieces come from a list
  int consumers;     // warpgroups
  int row_tiles;     // of 16 rows, for each consumer warp
  int piece_tokens;  // the most
  int step;          // the columns in one stage of the ring
  bool fp8_inputs;   // `x` is E4M3 like the weights, in their order within each vec, with a scale for each token
};

struct alignas(16) Piece {
  int expert;
  int first;         // its first row of the output
  int count;         // 0 after the last piece
  int first_member;  // where its tokens are listed
};

struct ProductArguments {
  const u8* x;
  const float* x_scales;
  const u8* matrix;
  const u16* bias;
  void* out;
  const Piece* pieces;
  const int* members;  // rows of `x`. Without them, `x` has the rows of the output
  Four<float>* partial_sums;
  int* arrivals;
  u64 expert_bytes;  // from one expert's matrix to the next, or from one lane's
  int lanes;         // Laneformer's. Each multiplies its own tokens, which follow those of the lane before
  int tokens;
  int piece_count;   // of a lane. With experts, the most that there can be
  int piece_tokens;  // without experts
  int splits;        // of the columns
  int rows;          // of one expert
  int columns;
  float clamp;
  float slope;
  float offset;  // added to a clamped up
};

template <ProductSpec S>
struct Product {
  using Team = Roles<S.consumers, S.fp8_inputs ? 40 : 56>;
  using Codes = Unpacker<S.coding>;

  static constexpr bool SCALED = S.coding != Coding::PLAIN;
  static constexpr float RESTORE = S.fp8_inputs ? 1 : Codes::RESTORE;
  static constexpr int WARP_ROWS = 16 * S.row_tiles;
  static constexpr int ROWS = Team::CONSUMER_WARPS * WARP_ROWS;
  // A piece costs what the next multiple of this does. Storing value by value takes too much code to have many widths.
  static constexpr int TOKEN_STEP = S.vectorised && !S.fp8_inputs ? 16 : 64;

  static constexpr int SLICE = 32;  // the columns that are unpacked while the tensor cores multiply those before
  static constexpr int BAND = 8;    // so many pieces go through all rows before the next ones, and stay in L2 meanwhile
  static constexpr int PREFETCH_BYTES = 128 << 10;  // a few microseconds of one SM's share of the bandwidth

  static constexpr int VEC_COLUMNS = 128 / Codes::BITS;
  static constexpr int VECS_BYTES = S.tile_rows * 16;  // one vec of each row
  static constexpr int CODE_BYTES = S.group / VEC_COLUMNS * VECS_BYTES;
  static constexpr int RECORD_BYTES = CODE_BYTES + S.tile_rows * Codes::ROW_SCALE_BYTES + Codes::FACTOR_BYTES;
  static constexpr int TILE_BYTES = S.step / S.group * RECORD_BYTES;  // in a stage
  static constexpr int TILES = ROWS % S.tile_rows ? ceil_div(ROWS + S.tile_rows - 4, S.tile_rows) : ROWS / S.tile_rows;
  static constexpr int INPUT_BYTES = S.fp8_inputs ? 1 : 2;
  static constexpr int PANELS = S.step * INPUT_BYTES / PANEL_ROW_BYTES;
  static constexpr int PANEL_BYTES = S.piece_tokens * PANEL_ROW_BYTES;

  struct alignas(1024) Stage {
    u8 panels[PANELS][PANEL_BYTES];
    u8 tiles[TILES][TILE_BYTES];
  };

  static constexpr int STAGES =
      smaller((SHARED_BYTES - 1024 - Team::CONSUMER_WARPS * sizeof(Staging)) / sizeof(Stage), 12);

  struct Shared {
    Stage stages[STAGES];
    Staging staging[Team::CONSUMER_WARPS];
    RingBarriers<STAGES> barriers;
  };
  static_assert(sizeof(Shared) <= SHARED_BYTES);

  struct Unit {
    Piece piece;
    int first_row;
    int first_step;
    int end_step;
    int index;  // those that split one sum follow one another
  };

  const ProductArguments& arguments;

  static DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }

  DEVICE void run() const {
    if (thread_index() == 0) shared().barriers.init(WARPGROUP_THREADS + 1, Team::CONSUMER_WARPS);
    sync_block();
    let_next_kernel_start();
    Team::run([&](u32 warp) { produce(warp); }, [&](u32 warp) { consume(warp); });
  }

  DEVICE int steps() const { return ceil_div(arguments.columns, S.step); }

  // It has no tokens if it lies past the end.
  DEVICE Unit unit_at(u32 index) const {
    const u32 row_blocks = ceil_div(arguments.rows, ROWS);
    if constexpr (S.routed) {
      const u32 piece = index / row_blocks;
      const Piece listed = piece < arguments.piece_count ? arguments.pieces[piece] : Piece{};
      return {listed, int(index % row_blocks * ROWS), 0, steps()};
    } else {
      const u32 pieces = arguments.piece_count;
      const u32 splits = arguments.splits;
      const u32 split = index % splits;
      const u32 sum = index / splits % (pieces * row_blocks);
      const int lane = index / splits / (pieces * row_blocks);
      if (lane >= arguments.lanes) return {};
      const u32 band_start = sum / (BAND * row_blocks) * BAND;
      const u32 band = smaller(BAND, pieces - band_start);
      const u32 in_band = sum - band_start * row_blocks;
      const int first = (band_start + in_band % band) * arguments.piece_tokens;
      const Piece piece{lane, lane * arguments.tokens + first,
                        smaller(arguments.piece_tokens, arguments.tokens - first)};
      return {piece, int(in_band / band * ROWS), int(steps() * split / splits), int(steps() * (split + 1) / splits),
              int(index)};
    }
  }

  DEVICE void produce(u32 warp) const {
    constexpr int TURN_TOKENS = WARPGROUP_THREADS / 8;  // eight threads copy a token's row of a panel
    constexpr int TURNS = S.piece_tokens / TURN_TOKENS;
    const int token = thread_index() / 8;
    const int vec = thread_index() % 8;
    const int tile = lane_index() * WARPGROUP_WARPS + warp;
    const u32 stored_tile_bytes = steps() * TILE_BYTES;
    const u32 row_vecs = arguments.columns * INPUT_BYTES / 16;
    Ring ring(shared().barriers);
    if (S.routed) wait_for_earlier_kernels();
    ROLLED for (u32 index = block_index();; index += block_count()) {
      const Unit unit = unit_at(index);
      const Piece& piece = unit.piece;
      if (piece.count == 0) return;
      const int first_tile = unit.first_row / S.tile_rows;
      const int tiles = ceil_div(smaller(unit.first_row + ROWS, arguments.rows), S.tile_rows) - first_tile;
      const u8* weights = arguments.matrix + piece.expert * arguments.expert_bytes +
                          u64(first_tile + tile) * stored_tile_bytes + unit.first_step * TILE_BYTES;
      if (!S.routed && index == block_index()) {  // the weights can be on their way while the last kernel ends
        const int ahead = smaller(unit.end_step - unit.first_step, PREFETCH_BYTES / (TILES * TILE_BYTES));
        if (tile < tiles && ahead > 0) prefetch_bulk(weights, ahead * TILE_BYTES);
        wait_for_earlier_kernels();
      }
      u32 sources[TURNS];  // in vecs from the start of `x`
      UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
        const int own = smaller(turn * TURN_TOKENS + token, piece.count - 1);
        const bool listed = S.routed && arguments.members;
        sources[turn] = (listed ? arguments.members[piece.first_member + own] : piece.first + own) * row_vecs + vec;
      }

      ROLLED for (int step = unit.first_step; step < unit.end_step; ++step, weights += TILE_BYTES) {
        Stage& stage = shared().stages[ring.stage];
        ring.wait_until_empty();
        if (thread_index() == 0) arrive_expecting(ring.full(), tiles * TILE_BYTES);
        if (tile < tiles) copy_bulk(shared_address(stage.tiles[tile]), weights, TILE_BYTES, ring.full());
        const u32 target = shared_address(stage.panels) + panel_offset(token, vec);
        const auto* x = reinterpret_cast<const Four<u32>*>(arguments.x + step * S.step * INPUT_BYTES);
        UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
          if (turn * TURN_TOKENS >= piece.count) break;
          UNROLLED for (int panel = 0; panel < PANELS; ++panel) {
            const bool present = !SCALED || (step * PANELS + panel) * 8 + vec < row_vecs;
            const u32 offset = panel * PANEL_BYTES + turn * TURN_TOKENS * PANEL_ROW_BYTES;
            copy_vec(target + offset, x + sources[turn] + panel * 8, present);
          }
        }
        arrive_after_copies(ring.full());
        ring.advance();
      }
    }
  }

  DEVICE void consume(u32 warp) const {
    Ring ring(shared().barriers);
    wait_for_earlier_kernels();
    Unit next = unit_at(block_index());
    ROLLED for (u32 index = block_index(); from_first_lane(next.piece.count);) {
      const Unit unit = next;
      next = unit_at(index += block_count());  // a listed piece then arrives in time
      const int first_row = unit.first_row + warp * WARP_ROWS;
      if (unit.first_row + warp / WARPGROUP_WARPS * WARPGROUP_WARPS * WARP_ROWS >= arguments.rows) {
        skip(ring, unit);
        continue;
      }
      u16 biases[S.row_tiles * 2] = {};
      UNROLLED for (int eight = 0; eight < S.row_tiles * 2; ++eight) {
        const int row = first_row + eight * 8 + lane_index() / 4;
        if (arguments.bias && row < arguments.rows)
          biases[eight] = arguments.bias[unit.piece.expert * arguments.rows + row];
      }
      with_width<TOKEN_STEP>(from_first_lane(unit.piece.count), [&]<int TOKENS>() {
        // Sum 4j + 2h + i of a row tile is that of row 8h + lane / 4 and token 8j + 2 (lane % 4) + i.
        float sums[S.row_tiles][TOKENS / 2] = {};
        const RowOffsets offsets(unit.first_row % S.tile_rows + warp * WARP_ROWS);
        if constexpr (S.fp8_inputs) {
          accumulate_fp8(sums, ring, unit, offsets);
        } else {
          accumulate(sums, ring, unit, offsets);
        }
        if (!S.routed && arguments.splits > 1 && !join_splits(sums, unit.index, warp)) return;
        store(sums, biases, unit.piece, first_row, warp);
      });
    }
  }

  // Calls `body` with the narrowest width of product that holds so many tokens.
  template <int TOKENS>
  static DEVICE void with_width(int count, auto body) {
    if constexpr (TOKENS < S.piece_tokens) {
      if (count > TOKENS) return with_width<TOKENS + TOKEN_STEP>(count, body);
    }
    body.template operator()<TOKENS>();
  }

  // For a warpgroup whose rows lie past the matrix's end.
  static DEVICE void skip(Ring<STAGES>& ring, const Unit& unit) {
    ROLLED for (int step = unit.first_step; step < unit.end_step; ++step, ring.advance()) {
      ring.wait_until_full();
      sync_warp();
      release(ring.empty());
    }
  }

  // Where a lane finds what it loads of each of its row tiles, from the start of a stage.
  struct RowOffsets {
    u32 codes[S.row_tiles];
    u32 scales[S.row_tiles][2];
    u32 factors;  // of the first tile's first half. Each record ends with the same ones, one for every four rows

    // `first_row` is the warp's, counted from the stage's first tile.
    DEVICE explicit RowOffsets(u32 first_row) {
      const auto offset = [&](u32 row, u32 row_bytes) {
        return PANELS * PANEL_BYTES + (first_row + row) / S.tile_rows * TILE_BYTES +
               (first_row + row) % S.tile_rows * row_bytes;
      };
      const u32 lane = lane_index();
      UNROLLED for (int tile = 0; tile < S.row_tiles; ++tile) {
        codes[tile] = offset(tile * 16 + lane % 16, 16) + lane / 16 * VECS_BYTES;
        UNROLLED for (int half = 0; half < 2; ++half) {
          scales[tile][half] = offset(tile * 16 + half * 8 + lane / 4, Codes::ROW_SCALE_BYTES) + CODE_BYTES;
        }
      }
      factors = offset(0, 0) + RECORD_BYTES - Codes::FACTOR_BYTES + lane / 16 * 4;
    }
  };

  template <int COUNT>
  static DEVICE void accumulate(float (&sums)[S.row_tiles][COUNT], Ring<STAGES>& ring, const Unit& unit,
                                const RowOffsets& offsets) {
    Codes codes[S.row_tiles][2];
    u32 weights[2][S.row_tiles][SLICE / 4];  // slices take turns at these
    const auto unpack = [&](int column) {
      if (column == 0) ring.wait_until_full();
      const u32 record = shared_address(&shared().stages[ring.stage]) + column / S.group * RECORD_BYTES;
      UNROLLED for (int tile = 0; tile < S.row_tiles; ++tile) {
        if constexpr (SCALED) {
          UNROLLED for (int half = 0; half < 2 && column % S.group == 0; ++half) {
            codes[tile][half].load(record + offsets.scales[tile][half]);
          }
        }
        unpack_slice(weights[column / SLICE % 2][tile], codes[tile], record + offsets.codes[tile], column % S.group);
      }
    };

    // No product is left running at the loop's end. If one were, the assembler would reserve its registers for the
    // whole kernel, once for each width, and run out.
    unpack(0);
    float factors[S.row_tiles][2];
    UNROLLED for (int i = 0; i < 2 * S.row_tiles && Codes::FACTOR_BYTES > 0; ++i) {
      const u32 first = shared_address(&shared().stages[ring.stage]) + offsets.factors;
      factors[i / 2][i % 2] = as_float(load_word(first + i / 2 * TILE_BYTES + i % 2 * 8));
    }
    pin(sums);
    int steps_left = unit.end_step - unit.first_step;
    ROLLED do {
      const u64 tokens = panel_descriptor(shared_address(&shared().stages[ring.stage]));
      UNROLLED for (int column = 0; column < S.step; column += SLICE) {
        if (column > 0) unpack(column);
        auto& slice = weights[column / SLICE % 2];
        pin(slice);
        begin_products();
        UNROLLED for (int own = 0; own < SLICE; own += 16) {
          const u32 offset = (column + own) / PANEL_COLUMNS * PANEL_BYTES + (column + own) % PANEL_COLUMNS * 2;
          UNROLLED for (int tile = 0; tile < S.row_tiles; ++tile) {
            Mma<2 * COUNT>::template from_registers<false>(sums[tile], &slice[tile][own / 4], tokens + offset / 16);
          }
        }
        commit_products();
        if (column > 0) wait_for_products<1>();
      }
      const u32 empty = ring.empty();
      ring.advance();
      if (--steps_left > 0) unpack(0);
      wait_for_products<0>();
      release(empty);
    }
    while (steps_left > 0);
    pin(sums);
    if constexpr (Codes::FACTOR_BYTES > 0) {
      UNROLLED for (int i = 0; i < S.row_tiles * COUNT; ++i) sums[i / COUNT][i % COUNT] *=
          factors[i / COUNT][i / 2 % 2];
    }
  }

  // Pair 2e + h is that of the slice's eight columns number e, in the row tile's half h.
  static DEVICE void unpack_slice(u32 (&pairs)[SLICE / 4], const Codes (&codes)[2], u32 address, int column) {
    constexpr int VECS = SLICE / VEC_COLUMNS;
    constexpr int EIGHTS = VEC_COLUMNS / 8;
    u32 words[VECS * 2];
    UNROLLED for (int vec = 0; vec < VECS; vec += 2) {
      load_matrices<smaller(2 * VECS, 4)>(&words[2 * vec], address + (column / VEC_COLUMNS + vec) * VECS_BYTES);
    }
    UNROLLED for (int pair = 0; pair < SLICE / 4; ++pair) {
      const int eight = pair / 2;
      pairs[pair] = codes[pair % 2].pair(words[eight / EIGHTS * 2 + pair % 2], eight % EIGHTS, column + eight * 8);
    }
  }

  // The tensor cores take both operands as they are. A stage is one group, whose sums are scaled as they are added up.
  template <int COUNT>
  DEVICE void accumulate_fp8(float (&sums)[S.row_tiles][COUNT], Ring<STAGES>& ring, const Unit& unit,
                             const RowOffsets& offsets) const {
    constexpr int PRODUCTS = S.step / 32;
    float group_sums[COUNT] = {};
    float scales[2] = {};
    const auto add_group = [&](int tile) {
      UNROLLED for (int i = 0; i < COUNT; ++i) sums[tile][i] += group_sums[i] * scales[i / 2 % 2];
    };
    ROLLED for (int step = unit.first_step; step < unit.end_step; ++step, ring.advance()) {
      const u32 stage = shared_address(&shared().stages[ring.stage]);
      ring.wait_until_full();
      UNROLLED for (int tile = 0; tile < S.row_tiles; ++tile) {
        u32 codes[PRODUCTS][4];
        UNROLLED for (int i = 0; i < PRODUCTS; ++i)
            load_matrices<4>(codes[i], stage + offsets.codes[tile] + 2 * i * VECS_BYTES);
        add_group((tile + S.row_tiles - 1) % S.row_tiles);  // the one before, while the codes arrive
        UNROLLED for (int half = 0; half < 2; ++half) scales[half] =
            as_float(load_word(stage + offsets.scales[tile][half]));
        pin(codes);
        pin(group_sums);
        begin_products();
        UNROLLED for (int i = 0; i < PRODUCTS; ++i) {
          Mma<2 * COUNT>::from_fp8(group_sums, codes[i], panel_descriptor(stage) + 2 * i, i > 0);
        }
        commit_products();
        wait_for_products<0>();
        pin(group_sums);
        pin(scales);
      }
      release(ring.empty());
    }
    add_group(S.row_tiles - 1);
    UNROLLED for (int i = 0; i < COUNT / 2; ++i) {
      const int token = smaller(i / 2 * 8 + lane_index() % 4 * 2 + i % 2, unit.piece.count - 1);
      const float scale = arguments.x_scales[unit.piece.first + token];
      UNROLLED for (int row = 0; row < 2 * S.row_tiles; ++row) sums[row / 2][i / 2 * 4 + row % 2 * 2 + i % 2] *= scale;
    }
  }

  // Whether this warp is the one that gets the whole sums.
  template <int COUNT>
  DEVICE bool join_splits(float (&sums)[S.row_tiles][COUNT], u32 index, u32 warp) const {
    constexpr int FOURS = S.row_tiles * COUNT / 4;
    constexpr int UNIT_FOURS = ROWS * S.piece_tokens / 4;
    const u32 first = index - index % arguments.splits;
    Four<float>* partial = arguments.partial_sums + warp * FOURS * LANES + lane_index();
    const auto sum = [&](int four, int i) -> float& { return sums[four / (COUNT / 4)][four % (COUNT / 4) * 4 + i]; };
    UNROLLED for (int four = 0; four < FOURS; ++four) {
      partial[index * UNIT_FOURS + four * LANES] = {sum(four, 0), sum(four, 1), sum(four, 2), sum(four, 3)};
      UNROLLED for (int i = 0; i < 4; ++i) sum(four, i) = 0;
    }
    if (!is_last_split(arguments.arrivals + first * Team::CONSUMER_WARPS + warp, arguments.splits)) return false;
    ROLLED for (u32 split = first; split < first + arguments.splits; ++split) {
      UNROLLED for (int four = 0; four < FOURS; ++four) {
        const Four<float> values = load_from_l2(partial + split * UNIT_FOURS + four * LANES);
        UNROLLED for (int i = 0; i < 4; ++i) sum(four, i) += values.at[i];
      }
    }
    return true;
  }

  DEVICE float gated(float gate, float up) const {
    if constexpr (S.gate == Gate::SILU) return gate * sigmoid(gate) * up;
    const float limit = arguments.clamp;
    gate = gate > limit ? limit : gate;  // unlike a minimum, this keeps a NaN
    up = up > limit ? limit : up < -limit ? -limit : up;
    return gate * sigmoid(arguments.slope * gate) * (up + arguments.offset);
  }

  template <int COUNT>
  DEVICE void store(const float (&sums)[S.row_tiles][COUNT], const u16* biases, Piece piece, int first_row,
                    u32 warp) const {
    constexpr int HALVING = S.gate == Gate::NONE ? 1 : 2;
    constexpr int EIGHTS = 2 * S.row_tiles / HALVING;  // of the output's columns
    constexpr int MATRICES = EIGHTS * COUNT / 4;       // each is eight columns of eight tokens
    const int width = arguments.rows / HALVING;
    const int lane = lane_index();
    const auto output = [&](int matrix, int i) {
      const auto biased = [&](int eight) {
        return sums[eight / 2][matrix / EIGHTS * 4 + eight % 2 * 2 + i] * RESTORE + to_float(biases[eight]);
      };
      const int eight = matrix % EIGHTS;
      return S.gate == Gate::NONE ? biased(eight) : gated(biased(2 * eight), biased(2 * eight + 1));
    };

    if constexpr (S.vectorised) {
      const int column = first_row / HALVING + lane % EIGHTS * 8;
      const int token = lane % 4 / EIGHTS * 8 + lane / 4;
      const int tokens = column < width ? piece.count - token : 0;
      u16* target = static_cast<u16*>(arguments.out) + u64(piece.first + token) * width + column;
      UNROLLED for (int first = 0; first < MATRICES; first += 4) {
        Four<u32> pairs = {};
        UNROLLED for (int matrix = first; matrix < smaller(first + 4, MATRICES); ++matrix) {
          pairs.at[matrix % 4] = to_pair(output(matrix, 0), output(matrix, 1));
        }
        const Four<u32> vec = shared().staging[warp].template to_rows<true>(pairs);
        if (first / EIGHTS * 8 < tokens) *reinterpret_cast<Four<u32>*>(target + first / EIGHTS * 8 * width) = vec;
      }
    } else {
      UNROLLED for (int each = 0; each < 2 * MATRICES; ++each) {
        const int column = first_row / HALVING + each / 2 % EIGHTS * 8 + lane / 4;
        const int token = each / 2 / EIGHTS * 8 + lane % 4 * 2 + each % 2;
        const bool exists = (column < width) & (token < piece.count);
        const u64 place = u64(piece.first + token) * width + column;
        const float value = output(each / 2, each % 2);
        if constexpr (S.fp32) {
          if (exists) static_cast<float*>(arguments.out)[place] = value;
        } else {
          if (exists) static_cast<u16*>(arguments.out)[place] = u16(to_pair(value, value));
        }
      }
    }
  }
};

}  // namespace monolane
