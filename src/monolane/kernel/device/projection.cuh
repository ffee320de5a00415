// How a matrix is stored, streamed and shared out.
//
// It is cut into tiles of up to 16 rows, dealt to the SMs in turn. A tile is a row of groups, and a group is
// [vec][row][16 bytes], then the rows' scales if it is quantised. A tile streams in chunks of 16 to 25 KB, of which
// each warp multiplies a share: so a warp needs only those inputs, and starts without a block barrier. Tiles with too
// few columns for eight warps go several to a chunk, each to a team of warps.
#pragma once

#include "formats.cuh"
#include "stream.cuh"

namespace monolane {

// Offsets count bytes from the block's weights.
struct Projection {
  int rows;
  int columns;
  int tile_rows;
  Coding coding = Coding::PLAIN;
  int group = STEP_COLUMNS;  // the columns that share a scale
  long long weights;
  long long bias = ABSENT;
  long long norm = ABSENT;  // the gains of an RMSNorm on the input
  float eps = 0;
  int parts = 1;                  // matrices of these `columns` that stand side by side, each padded to whole groups
  bool backwards = false;         // the deal starts at the last SM, which has the fewest tiles of other matrices
  int batch_turns = BATCH_TURNS;  // more need a scratch larger than `Products`
};

// Each warp's share of the results of a batch of tiles.
template <int WIDTH, int TURNS>
struct TileSums {
  float sums[TURNS * WARPS][WIDTH][TILE_ROWS];  // tile by tile
  float squares[WIDTH][WARPS];
};

template <int TURNS>
struct NarrowProducts {
  TileSums<1, TURNS> batches[2];  // used in turn: between one's reading and its next writing stands the other's barrier
  Pack<Operand, 2> inputs[WARPS][LONGEST_WINDOW_STEPS / 2][4];
};

// The scratch of a product. A block may use this memory too, between two barriers that keep it from the products.
union Products {
  NarrowProducts<BATCH_TURNS> narrow;
  TileSums<COLUMNS, BATCH_TURNS> wide;
};

DEVICE constexpr Projection with_batches_of(Projection projection, int turns) {
  projection.batch_turns = turns;
  return projection;
}

DEVICE constexpr Projection with_norm(Projection projection, long long norm) {
  projection.norm = norm;
  return projection;
}

// The tiles that one SM multiplies: `count` of them, from `first` on in steps of `stride`.
struct Deal {
  int first;
  int stride;
  int count;
  int rows;  // of the whole matrix
};

template <Projection P>
struct Tiling {
  using F = Format<P.coding>;
  static constexpr bool SCALED = P.coding != Coding::PLAIN;
  static constexpr int VEC_COLUMNS = 8 * VEC_BYTES / F::BITS;
  static constexpr int VEC_STRIDE = P.tile_rows * VEC_BYTES;
  static constexpr int GROUP_VECS = P.group / VEC_COLUMNS;
  static constexpr int GROUP_STEPS = P.group / STEP_COLUMNS;
  static constexpr int BLOCK_SCALE_BYTES = F::BLOCK_SCALES ? GROUP_STEPS * P.tile_rows : 0;
  static constexpr int SCALE_WORD_BYTES = sizeof(typename F::ScaleWord);
  static constexpr int SCALE_WORDS = SCALED ? P.tile_rows / F::SCALE_ROWS : 0;
  static constexpr int GROUP_BYTES = GROUP_VECS * VEC_STRIDE + BLOCK_SCALE_BYTES + SCALE_WORDS * SCALE_WORD_BYTES;
  static constexpr int PART_COLUMNS = ceil_div(P.columns, P.group) * P.group;
  static constexpr int STORED_COLUMNS = P.parts * PART_COLUMNS;
  static constexpr long long TILE_BYTES = STORED_COLUMNS / P.group * GROUP_BYTES;

  // Where there is room, a tile of up to a chunk and a half goes as one chunk, or half the warps would have twice the
  // work of the others.
  static constexpr int VECS_AT_A_TIME = larger(GROUP_VECS, 4);
  static constexpr int MOST_VECS = (MANY_REGISTERS && !SMALL_SHARED ? 12 : 8) / VECS_AT_A_TIME * VECS_AT_A_TIME;
  static constexpr int STORED_VECS = STORED_COLUMNS / VEC_COLUMNS;
  static constexpr int MOST_TILES = ceil_div(ceil_div(P.rows, P.tile_rows), SMS);  // on one SM
  static constexpr int NEEDED_WARPS = next_power_of_two(ceil_div(STORED_VECS, MOST_VECS));
  static constexpr int TEAMS = smaller(ceil_div(WARPS, NEEDED_WARPS), next_power_of_two(MOST_TILES));
  static constexpr int TEAM_WARPS = WARPS / TEAMS;
  static constexpr int EVEN_SHARE = ceil_div(STORED_VECS, TEAM_WARPS* VECS_AT_A_TIME) * VECS_AT_A_TIME;
  // So does a 4-bit tile of two chunks and a half. As three, its inputs would take more registers than there are.
  static constexpr bool ONE_LONG_CHUNK = MOST_VECS > 8 && F::BITS == 4 && EVEN_SHARE == 20 && MOST_TILES > BATCH_TURNS;
  static constexpr int WARP_VECS = EVEN_SHARE <= MOST_VECS || ONE_LONG_CHUNK ? EVEN_SHARE : 8;
  static constexpr int WARP_COLUMNS = WARP_VECS * VEC_COLUMNS;
  static constexpr int WARP_STEPS = WARP_COLUMNS / STEP_COLUMNS;
  static constexpr int WARP_GROUPS = WARP_COLUMNS / P.group;
  static constexpr int CHUNK_COLUMNS = TEAM_WARPS * WARP_COLUMNS;
  static constexpr int CHUNK_BYTES = TEAM_WARPS * WARP_GROUPS * GROUP_BYTES;  // of each of its tiles
  static constexpr int CHUNKS = ceil_div(STORED_COLUMNS, CHUNK_COLUMNS);
  static_assert(GROUP_BYTES % VEC_BYTES == 0);

  // A window is the chunks whose inputs fit in the registers together. With several, each batch of tiles fetches them
  // all again, so there it pays to squeeze the whole input into one.
  static constexpr bool SQUEEZED = MOST_TILES > BATCH_TURNS && CHUNKS * WARP_STEPS <= LONGEST_WINDOW_STEPS;
  static constexpr int WINDOW_CHUNKS = SQUEEZED ? CHUNKS : smaller(CHUNKS, WINDOW_STEPS / WARP_STEPS);
  static constexpr int STEPS = WINDOW_CHUNKS * WARP_STEPS;

  // This SM has that tile, and every SMS-th after it.
  static DEVICE int first_tile() { return P.backwards ? SMS - 1 - sm_index() : sm_index(); }

  static DEVICE int local_tiles(int at = first_tile()) {
    return u32(ceil_div(P.rows, P.tile_rows) + SMS - 1 - at) / SMS;
  }

  static DEVICE Deal deal(int first = first_tile()) { return {first, SMS, local_tiles(first), P.rows}; }

  // Of only the tiles that have any row from `first_row` up to `end_row`.
  static DEVICE Deal deal_rows(int first_row, int end_row = P.rows) {
    const int first = first_row / P.tile_rows + first_tile();
    return {first, SMS, int(u32(ceil_div(end_row, P.tile_rows) + SMS - 1 - first) / SMS), P.rows};
  }

  // The producer's. Without `opaque_uniform`, every projection's addresses would hold its registers throughout.
  static DEVICE Deal streamed_deal() { return deal(opaque_uniform(first_tile())); }

  // How many teams have a tile in the chunk that starts with this one.
  static DEVICE int teams_at(int tile, int tiles) { return TEAMS == 1 ? 1 : min(TEAMS, tiles - tile); }

  static DEVICE u32 bytes_of(int chunk) {
    return TILE_BYTES % CHUNK_BYTES == 0 || chunk + 1 < CHUNKS ? CHUNK_BYTES : TILE_BYTES % CHUNK_BYTES;
  }

  // The first column of one of a warp's steps in the window that starts at chunk `window`.
  static DEVICE u32 column_of(int window, int warp, u32 step) {
    const u32 share = u32(warp) % TEAM_WARPS * WARP_COLUMNS;
    return (window + step / WARP_STEPS) * CHUNK_COLUMNS + share + step % WARP_STEPS * STEP_COLUMNS;
  }

  // Whether the matrix reaches this far, and whether there is an input for it. The compiler drops both tests for a
  // width that leaves no ragged end.
  static DEVICE bool is_stored(u32 column) {
    return STORED_COLUMNS % (WINDOW_CHUNKS * CHUNK_COLUMNS) == 0 || column < STORED_COLUMNS;
  }

  static DEVICE bool has_column(u32 column) {
    return is_stored(column) && (P.columns == PART_COLUMNS || column % PART_COLUMNS < P.columns);
  }

  // Lists this SM's chunks, in the order in which they are multiplied. `fetch(copy, tile, offset, bytes)` calls
  // `copy(offset, from, bytes)` for each piece of those bytes of a tile. The pace lets `SHARERS` SMs have all of
  // the bandwidth between them.
  template <int SHARERS = SMS, class Reader, class Fetch>
  static DEVICE void stream_from(Reader& reader, Deal dealt, Fetch fetch) {
    Reader::template require_room<TEAMS * CHUNK_BYTES>();
    const int tiles = dealt.count;
    const auto list = [&](int first, int chunk) {
      const u32 bytes = bytes_of(chunk);
      const u32 offset = chunk * CHUNK_BYTES;
      const auto parts = [&](auto copy) {
        ROLLED for (int team = 0; team < teams_at(first, tiles); ++team) {
          const auto to_team = [&](u32 at, const u8* from, u32 some) { copy(team * bytes + at - offset, from, some); };
          fetch(to_team, u32((first + team) * dealt.stride + dealt.first), offset, bytes);
        }
      };
      const u32 all_bytes = teams_at(first, tiles) * bytes;
      reader.chunk_in_parts(all_bytes, parts, all_bytes * (SMS - SHARERS) / SMS);
    };
    ROLLED for (int first = 0; first < tiles; first += P.batch_turns * TEAMS) {
      ROLLED for (int window = 0; window < CHUNKS; window += WINDOW_CHUNKS) {
        ROLLED for (int tile = first; tile < min(tiles, first + P.batch_turns * TEAMS); tile += TEAMS) {
          ROLLED for (int chunk = window; chunk < min(CHUNKS, window + WINDOW_CHUNKS); ++chunk) list(tile, chunk);
        }
      }
    }
  }

  template <int SHARERS = SMS, class Reader>
  static DEVICE void stream(Reader& reader, const u8* weights, Deal dealt = streamed_deal()) {
    stream_from<SHARERS>(reader, dealt, [&](auto copy, u32 tile, u32 offset, u32 bytes) {
      copy(offset, weights + P.weights + tile * TILE_BYTES + offset, bytes);
    });
  }
};

}  // namespace monolane
