// The entries that one query of compressed attention sees, and how they reach shared memory.
//
// The list is the window, newest first, and then the compressed entries: all of them, or those that the indexer chose.
// It is cut into blocks of 16, which are dealt to the splits in turn. So it depends on the query's position and choices
// alone, whatever else is in the pass. Chosen entries lie anywhere, so they do not ride the stream: each warp loads two
// of every block. The pass's own entries are not in the pages yet, and come from the exchange.
#pragma once

#include "indexer.cuh"
#include "residual.cuh"

namespace monolane {

struct CompressedAttentionSpec {
  BlockSpec block;
  int heads;
  int groups;
  Projection down;      // the compressed query, and then the position's entry
  Projection compress;  // the indexer's weights of heads and its compressor's inputs, and then this compressor's
  Projection index_queries;
  Projection queries;
  Projection grouped;  // for each group of heads: from their results to a few values
  Projection out;
  EntriesSpec window;
  long long entry_norm;
  long long sinks;  // FP32
  float eps;
  TailRope rope;
  float scale;                // of the scores, for a softmax in base 2
  CompressorSpec compressor;  // without one, its stride is 0 and `compress` has no rows
  IndexerSpec indexer;        // without one, it has no heads and `index_queries` no rows
  // For a drafter's layers. With `sees_span`, every query sees all of its span, and a whole window before that.
  bool sees_span = false;
  long long context_norm = ABSENT;  // takes the place of `down`'s norm while it remembers
};

template <CompressedAttentionSpec S, int SPLITS>
class EntryList {
  static constexpr int DIM = S.window.dim;
  static constexpr int VECS = DIM / 8;
  static constexpr int VEC_TURNS = ceil_div(VECS, LANES);
  static constexpr int WARP_ROWS = TILE_ROWS / WARPS;
  static constexpr bool COMPRESSED = S.compressor.stride > 0;
  static constexpr bool INDEXED = S.indexer.heads > 0;
  static_assert(S.window.block_entries == 1 && S.compressor.entries.block_entries <= 1);

 public:
  using Block = Vec[TILE_ROWS][VECS + 1];  // the spare vec spreads the rows over the banks

  // What the pass's columns add, two values to a word.
  struct Mail {
    alignas(128) u64 window[COLUMNS][DIM / 2];  // as the projection gives them
    FreshEntries<DIM> compressed;
  };

  // Where an entry comes from: an address in the pages, or one of these.
  enum Source : u64 {
    NOWHERE,
    FRESH_WINDOW,
    FRESH_COMPRESSED = FRESH_WINDOW + COLUMNS,
    PAGES = FRESH_COMPRESSED + COLUMNS
  };

  // A warp's lanes hold the sources of its rows in so many of a split's blocks.
  static constexpr int LOCATED_BLOCKS = LANES / WARP_ROWS;

  // A warp's rows of one block, on their way from the pages.
  struct Rows {
    Vec vecs[WARP_ROWS][VEC_TURNS] = {};
  };

  const int column;
  const Column owner;

  template <int WIDTH>
  static DEVICE EntryList of(const Consumer& self, int column) {
    Column owner = column_at<WIDTH>(self.launch, column);
    owner.position = uniform(owner.position);
    return {column, owner};
  }

  // How many positions after its own the query sees.
  DEVICE u32 ahead() const { return S.sees_span ? uniform(shared().pass.spans[owner.job].count - 1 - owner.index) : 0; }
  DEVICE u32 in_window() const {
    const u32 most = S.block.memory.usual.window + (S.sees_span ? uniform(owner.index) + 1 : 0);
    return min(owner.position + 1, most) + ahead();
  }
  DEVICE u32 compressed() const { return COMPRESSED ? (owner.position + 1) / larger(S.compressor.stride, 1) : 0; }
  DEVICE u32 length() const {
    return in_window() + (INDEXED ? min(compressed(), u32(S.indexer.chosen)) : compressed());
  }
  DEVICE u32 blocks() const { return (length() + TILE_ROWS - 1) / TILE_ROWS; }
  DEVICE u32 splits() const { return min(blocks(), u32(SPLITS)); }

  // This lane's source, for a split's blocks from `first` on. Each lookup in a page table is a trip to L2, so all are
  // made at once. `chosen` is where the indexer's choices arrive.
  DEVICE u64 locate(Consumer& self, u32 first, const u64* chosen) const {
    const u32 block = first + self.lane / WARP_ROWS * SPLITS;
    const u32 index = block * TILE_ROWS + self.lane % WARP_ROWS * WARPS + self.warp;
    u64 source = NOWHERE;
    if (const u32 after = ahead(); index < in_window()) {
      source = index <= owner.index + after
                   ? FRESH_WINDOW + column + after - index
                   : u64(entry_address<S.window>(self, owner.job, owner.position + after - index));
    }
    if constexpr (COMPRESSED) {
      using Entries = Compressor<S.compressor>;
      const bool exists = index >= in_window() && index < length();
      u32 entry = index - in_window();
      if (INDEXED && compressed() > S.indexer.chosen) {
        Pack<u32, 2> two[1];
        receive(Wait::CANDIDATES, self.round, two, [&](int) { return Poll{exists, chosen + (entry & ~1u)}; });
        entry = entry % 2 == 0 ? two[0].at[0] : two[0].at[1];
      }
      const Span span = shared().pass.spans[owner.job];
      if (exists) {
        source = entry >= Entries::first_fresh(span)
                     ? FRESH_COMPRESSED + column - owner.index + Entries::index_of(span, entry)
                     : u64(entry_address<S.compressor.entries>(self, owner.job, entry));
      }
    }
    UNROLL for (int line = 0; line < 2 * DIM; line += LINE_BYTES) {
      if (source >= PAGES && self.lane >= WARP_ROWS) prefetch_to_l1(reinterpret_cast<const u8*>(source) + line);
    }
    return source;
  }

  // Starts to load the rows of one of the blocks that were located. Earlier passes wrote them, so they do not change.
  static DEVICE Rows fetch(const Consumer& self, u64 located, u32 ordinal) {
    Rows rows;
    UNROLL for (int row = 0; row < WARP_ROWS; ++row) {
      const u64 source = ordinal < LOCATED_BLOCKS ? source_of(self, located, ordinal, row) : NOWHERE;
      UNROLL for (int turn = 0; turn < VEC_TURNS; ++turn) {
        const u32 vec = turn * LANES + self.lane;
        if (source >= PAGES && (VECS % LANES == 0 || vec < VECS))
          rows.vecs[row][turn] = load_constant<Vec>(reinterpret_cast<const Vec*>(source) + vec);
      }
    }
    return rows;
  }

  // Writes them to `block`, with the pass's own entries in their places. If it `stores`, the warp that has the column's
  // own entry also adds that to the window, where a rejected draft stays unread until its position comes again.
  DEVICE void place(Consumer& self, const u8* weights, const Mail& mail, u64 located, u32 ordinal, const Rows& rows,
                    bool stores, Block& block) const {
    UNROLL for (int row = 0; row < WARP_ROWS; ++row) {
      UNROLL for (int turn = 0; turn < VEC_TURNS; ++turn) {
        const u32 vec = turn * LANES + self.lane;
        if (VECS % LANES == 0 || vec < VECS) block[row * WARPS + self.warp][vec] = rows.vecs[row][turn];
      }
    }
    ROLLED for (int row = 0; row < WARP_ROWS; ++row) {
      const u64 source = source_of(self, located, ordinal, row);
      const u32 fresh = uniform(source < PAGES ? u32(source) : u32(NOWHERE));
      if (fresh == NOWHERE) continue;
      const bool in_window = fresh < FRESH_COMPRESSED;
      const u64* words =
          in_window ? mail.window[fresh - FRESH_WINDOW] : mail.compressed.words[fresh - FRESH_COMPRESSED];
      Pack<u32, 2> entry[TURNS];
      receive(Wait::ENTRIES, self.round, entry,
              [&](int turn) { return Poll{has_turn(self, turn), words + dimension_of(self, turn) / 2}; });
      if (in_window) finish(self, weights, owner.position - (FRESH_WINDOW + column - fresh), entry);
      sync_warp();  // the zeros above are written
      write(self, entry, block[row * WARPS + self.warp]);
      if (stores && fresh == FRESH_WINDOW + column)
        write(self, entry, entry_address<S.window>(self, owner.job, owner.position));
    }
  }

  // For a drafter that remembers: one warp adds the column's entry to the window.
  DEVICE void store(Consumer& self, const u8* weights, const Mail& mail) const {
    Pack<u32, 2> entry[TURNS];
    receive(Wait::ENTRIES, self.round, entry,
            [&](int turn) { return Poll{has_turn(self, turn), mail.window[column] + dimension_of(self, turn) / 2}; });
    finish(self, weights, owner.position, entry);
    write(self, entry, entry_address<S.window>(self, owner.job, owner.position));
  }

  // Brings the norm's gains, the sinks, the RoPE row and the page table into L1. They are read between two exchanges,
  // where every SM would wait for a miss.
  template <int WIDTH>
  static DEVICE void prefetch(const Consumer& self, const u8* weights) {
    const u32 offset = self.lane * LINE_BYTES;
    if (self.warp == WARPS - 1 && offset < 2 * DIM) prefetch_to_l1(weights + S.entry_norm + offset);
    if (self.warp == WARPS - 2 && offset < 4 * S.heads) prefetch_to_l1(weights + S.sinks + offset);
    if (self.warp >= WIDTH || !self.is_live<WIDTH>(self.warp)) return;
    const Column own = column_at<WIDTH>(self.launch, self.warp);
    const float* turns = self.launch.ropes[S.rope.table] + u64(own.position) * S.rope.dims;
    if (offset < 4 * S.rope.dims) prefetch_to_l1(turns + offset / 4);
    const int* pages = self.memory.page_table<S.window.memory>(self.launch.jobs[own.job]);
    const u32 age = self.lane == 0 ? 0 : min(own.position, S.block.memory.usual.window - 1u);
    if (self.lane < 2) prefetch_to_l1(pages + (own.position - age) / S.window.page_entries);
  }

 private:
  static constexpr int LINE_BYTES = 128;
  static constexpr int TURNS = ceil_div(DIM, 4 * LANES);  // of a fresh entry, a lane takes four dimensions at a time

  static DEVICE u32 dimension_of(const Consumer& self, int turn) { return 4 * (turn * LANES + self.lane); }
  static DEVICE bool has_turn(const Consumer& self, int turn) {
    return DIM % (4 * LANES) == 0 || dimension_of(self, turn) < DIM;
  }

  static DEVICE u64 source_of(const Consumer& self, u64 located, u32 ordinal, int row) {
    const int mask = self.lane ^ (ordinal * WARP_ROWS + row) % LANES;
    return u64(shuffle_xor(u32(located >> 32), mask)) << 32 | shuffle_xor(u32(located), mask);
  }

  // Normalises and rotates an entry of the window.
  static DEVICE void finish(const Consumer& self, const u8* weights, u32 position, Pack<u32, 2> (&entry)[TURNS]) {
    constexpr TailRope ROPE = S.rope;
    float squares = 0;
    UNROLL for (const Pack<u32, 2>& some : entry) squares = add_squares(squares, some);
    const float factor = inverse_root(fmaf(lanes_sum<1, LANES>(squares), 1.0f / DIM, S.eps));
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
      const u32 dimension = has_turn(self, turn) ? dimension_of(self, turn) : 0;
      const Four gains = widen(load_constant<Pack<u32, 2>>(weights + S.entry_norm + 2 * dimension));
      Four values = widen(entry[turn]);
      UNROLL for (int i = 0; i < 4; ++i) values.at[i] *= factor * gains.at[i];
      if (4 * (turn + 1) * LANES > DIM - ROPE.dims)
        values = turned(values, ROPE.turns(self.launch, position, DIM, dimension));
      entry[turn] = narrowed(values);
    }
  }

  static DEVICE void write(const Consumer& self, const Pack<u32, 2> (&entry)[TURNS], void* row) {
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
      if (has_turn(self, turn)) static_cast<Pack<u32, 2>*>(row)[dimension_of(self, turn) / 4] = entry[turn];
    }
  }
};

}  // namespace monolane
