// An indexer chooses the entries that a query attends to. An entry's score is a weighted sum, over a few heads, of the
// positive parts of its key's products with them.
//
// The keys' pages are dealt to the SMs in turn and ride in the stream, once for each column. While there are no more
// entries than it would choose, only its compressor runs.
#pragma once

#include "compressor.cuh"
#include "stream.cuh"
#include "top_k.cuh"

namespace monolane {

struct IndexerSpec {
  CompressorSpec keys;
  int heads;
  int chosen;
  int most_entries;
  bool weighted;            // otherwise all heads count alike
  long long norm = ABSENT;  // of each head of the query
};

template <IndexerSpec S>
class Indexer {
  static constexpr EntriesSpec KEYS = S.keys.entries;
  static constexpr int DIM = KEYS.dim;
  static constexpr int VECS = DIM / 8;
  static constexpr int EIGHTS = ceil_div(S.heads, 8);
  static constexpr int BLOCK_BYTES = 2 * TILE_ROWS * DIM;
  static constexpr int PAGE_BLOCKS = KEYS.page_entries / TILE_ROWS;
  // A block for each warp, unless the ring is so short that a chunk must stay within 16 KB.
  static constexpr int CHUNK_BLOCKS = SMALL_SHARED ? smaller((16 << 10) / BLOCK_BYTES, WARPS) : WARPS;
  static constexpr int CHUNK_PAGES = larger(CHUNK_BLOCKS / PAGE_BLOCKS, 1);
  static constexpr int MOST_FRESH = ceil_div(COLUMNS, S.keys.stride);
  static constexpr int HEAD_LANES = smaller(DIM / 4, LANES);
  static constexpr int LANE_FOURS = DIM / 4 / HEAD_LANES;  // of a head's values, for each of its lanes
  static_assert(KEYS.block_entries == TILE_ROWS && PAGE_BLOCKS <= WARPS && LANES % HEAD_LANES == 0);

  using Selection = TopK<S.chosen, larger(S.most_entries, S.chosen + 1)>;

 public:
  using Keys = Compressor<S.keys>;

  // This may overlap the products' scratch, since `choose` has a barrier before and after each use.
  union Scratch {
    struct {
      Vec queries[8 * EIGHTS][VECS + 1];  // the spare vec spreads the rows over the banks
      Vec fresh[MOST_FRESH][VECS];
      float head_weights[8 * EIGHTS];
    } scoring;
    typename Selection::Scratch selecting;
    typename Keys::Scratch compressing;
  };

  struct Mail {
    typename Keys::Fresh fresh;
    typename Selection::Mail selection;
  };

  // Whether a query at this position sees too many entries to attend to all.
  static DEVICE bool chooses(u32 position) { return Keys::entries_at(position) > S.chosen; }

  // If it does, its choices arrive here in this round: one entry a word, in rising order.
  static DEVICE const u64* chosen(const Mail& mail, int column) { return mail.selection.chosen[column]; }

  // Once the pass has been announced.
  template <class Reader>
  static DEVICE void stream(Reader& producer) {
    Reader::template require_room<CHUNK_PAGES * PAGE_BLOCKS * BLOCK_BYTES>();
    ROLLED for (int index = 0; index < COLUMNS; ++index) {
      const Column column = column_at<COLUMNS>(producer.launch, index);
      for_each_chunk(scored(column), [&](u32 first, u32 pages) {
        producer.chunk_in_parts(pages * PAGE_BLOCKS * BLOCK_BYTES, [&](auto copy) {
          ROLLED for (u32 i = 0; i < pages; ++i) {
            const u8* page = entry_address<KEYS>(producer, column.job, (first + i * SMS) * KEYS.page_entries);
            copy(i * PAGE_BLOCKS * BLOCK_BYTES, page, PAGE_BLOCKS * BLOCK_BYTES);
          }
        });
      });
    }
  }

  // After `Keys::run`. `queries_of(column)` and `weights_of(column)` are where a column's queries, not yet normalised
  // or rotated, and its heads' weights arrive in this round, two to a word.
  template <int WIDTH>
  static DEVICE void choose(Consumer& self, const u8* weights, auto queries_of, auto weights_of, Mail& mail,
                            Scratch& room) {
    const auto count_of = [&](int column) { return uniform(scored(column_at<WIDTH>(self.launch, column))); };
    ROLLED for (int column = 0; column < WIDTH; ++column) {
      const u32 count = count_of(column);
      if (sm_index() * KEYS.page_entries >= count) continue;
      const Column owner = column_at<WIDTH>(self.launch, column);
      self.spare_registers();
      sync_consumers();
      receive_queries(self, weights, owner.position, queries_of(column), room);
      if (S.weighted) receive_weights(self, weights_of(column), room);
      receive_fresh(self, owner, column, mail, room);
      sync_consumers();
      self.mark_wait(Phase::INDEXER);
      score_pages(self, Keys::first_fresh(shared().pass.spans[owner.job]), count, column, mail, room);
      sync_consumers();
      self.mark_work(Phase::INDEXER);
    }
    Selection::template select<WIDTH>(self, mail.selection, room.selecting, count_of,
                                      [&](int column, u32 place, u32 entry) {
                                        if (self.launch.routes && local_shard() == 0)
                                          reported_choices<WIDTH>(self, column)[place] = entry;
                                      });
  }

 private:
  // How many entries get a score.
  static DEVICE u32 scored(Column column) {
    return column.live && chooses(column.position) ? Keys::entries_at(column.position) : 0;
  }

  // Calls `visit(first page, pages)` for this SM's chunks. The pages of one lie SMS apart.
  template <class Visit>
  static DEVICE void for_each_chunk(u32 entries, Visit visit) {
    const u32 end = (entries + KEYS.page_entries - 1) / KEYS.page_entries;
    ROLLED for (u32 first = sm_index(); first < end; first += CHUNK_PAGES * SMS) {
      visit(first, min(u32(CHUNK_PAGES), (end - first + SMS - 1) / SMS));
    }
  }

  // A team of lanes takes a head. The heads are padded with zeros to a multiple of eight.
  static DEVICE void receive_queries(Consumer& self, const u8* weights, u32 position, const u64* words, Scratch& room) {
    constexpr int TEAMS = CONSUMERS / HEAD_LANES;
    constexpr int TURNS = ceil_div(8 * EIGHTS, TEAMS);
    constexpr TailRope ROPE = S.keys.rope;
    const auto dimension_at = [&](int four) { return (four * HEAD_LANES + self.lane % HEAD_LANES) * 4; };
    const auto head_at = [&](int turn) { return turn * TEAMS + self.thread() / HEAD_LANES; };
    Four turns[LANE_FOURS];
    Four gains[LANE_FOURS] = {};
    UNROLL for (int four = 0; four < LANE_FOURS; ++four) {
      turns[four] = ROPE.turns(self.launch, position, DIM, dimension_at(four));
      if (S.norm != ABSENT) gains[four] = widen(load_constant<Pack<u32, 2>>(weights + S.norm + 2 * dimension_at(four)));
    }
    Pack<u32, 2> heads[TURNS * LANE_FOURS];
    receive(Wait::QKV, self.round, heads, [&](int i) {
      const int head = head_at(i / LANE_FOURS);
      return Poll{head < S.heads, words + (head * DIM + dimension_at(i % LANE_FOURS)) / 2};
    });
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
      float squares = 0;
      UNROLL for (int four = 0; four < LANE_FOURS; ++four) squares =
          add_squares(squares, heads[turn * LANE_FOURS + four]);
      const float factor =
          S.norm == ABSENT ? 1 : inverse_root(fmaf(lanes_sum<1, HEAD_LANES>(squares), 1.0f / DIM, S.keys.eps));
      UNROLL for (int four = 0; four < LANE_FOURS && head_at(turn) < 8 * EIGHTS; ++four) {
        Four query = widen(heads[turn * LANE_FOURS + four]);
        UNROLL for (int i = 0; i < 4 && S.norm != ABSENT; ++i) query.at[i] *= factor * gains[four].at[i];
        reinterpret_cast<Pack<u32, 2>*>(room.scoring.queries[head_at(turn)])[dimension_at(four) / 4] =
            narrowed(turned(query, turns[four]));
      }
    }
  }

  static DEVICE void receive_weights(Consumer& self, const u64* words, Scratch& room) {
    static_assert(!S.weighted || S.heads % 4 == 0);
    const int head = 4 * self.thread();
    Pack<u32, 2> four[1];
    receive(Wait::QKV, self.round, four, [&](int) { return Poll{head < S.heads, words + head / 2}; });
    UNROLL for (int i = 0; i < 4; ++i) {
      if (head < 8 * EIGHTS) room.scoring.head_weights[head + i] = widen(four[0]).at[i];
    }
  }

  // The keys that this pass has completed, if they belong in one of this SM's pages. A warp takes each.
  static DEVICE void receive_fresh(Consumer& self, Column owner, int column, const Mail& mail, Scratch& room) {
    const Span span = shared().pass.spans[owner.job];
    const u32 entry = Keys::first_fresh(span) + self.warp;
    const bool wanted = entry < Keys::entries_at(owner.position) && entry / KEYS.page_entries % SMS == sm_index() &&
                        self.lane < HEAD_LANES;
    const u32 source = wanted ? column - owner.index + Keys::index_of(span, entry) : 0;
    Pack<u32, 2> fours[LANE_FOURS];
    receive(Wait::ENTRIES, self.round, fours,
            [&](int i) { return Poll{wanted, mail.fresh.words[source] + 2 * (i * HEAD_LANES + self.lane)}; });
    UNROLL for (int i = 0; i < LANE_FOURS && wanted; ++i) {
      reinterpret_cast<Pack<u32, 2>*>(room.scoring.fresh[self.warp])[i * HEAD_LANES + self.lane] = fours[i];
    }
  }

  static DEVICE void score_pages(Consumer& self, u32 first_fresh, u32 count, int column, Mail& mail, Scratch& room) {
    for_each_chunk(count, [&](u32 first_page, u32 pages) {
      const u8* block = take_chunk(self, pages * PAGE_BLOCKS * BLOCK_BYTES) + self.warp * BLOCK_BYTES;
      const u32 first =
          (first_page + self.warp / PAGE_BLOCKS * SMS) * KEYS.page_entries + self.warp % PAGE_BLOCKS * TILE_ROWS;
      if (self.warp >= CHUNK_PAGES * PAGE_BLOCKS || first >= count) return release_chunk(self);
      Tile keys[DIM / STEP_COLUMNS];
      UNROLL for (int step = 0; step < DIM / STEP_COLUMNS; ++step) {
        keys[step] = load_tile(self.lane, [&](int row, int which) {
          const u32 fresh = first + row - first_fresh;
          const int vec = 2 * step + which;
          return fresh < MOST_FRESH ? reinterpret_cast<const u8*>(&room.scoring.fresh[fresh][vec])
                                    : block + (vec * TILE_ROWS + row) * VEC_BYTES;
        });
      }
      release_chunk(self);
      const Pack<float, LANE_ROWS> scores = score(self, keys, room);
      UNROLL for (int i = 0; i < LANE_ROWS; ++i) {
        const u32 entry = first + self.lane / 4 + 8 * i;
        if (self.lane % 4 == 0 && entry < count)
          Selection::send_score(self, mail.selection, column, entry, scores.at[i]);
      }
    });
  }

  // Keys are the tensor core's 16 rows, and heads its columns.
  static DEVICE Pack<float, LANE_ROWS> score(const Consumer& self, const auto& keys, const Scratch& room) {
    Pack<float, LANE_ROWS> scores = {};
    UNROLL for (int eight = 0; eight < EIGHTS; ++eight) {
      const Vec* head = room.scoring.queries[8 * eight + self.operand_lane() / 4];
      Sums products = {};
      UNROLL for (int step = 0; step < DIM / STEP_COLUMNS; ++step) {
        Half::accumulate(products, keys[step],
                         {head[2 * step].at[self.lane % 4], head[2 * step + 1].at[self.lane % 4]});
      }
      UNROLL for (int i = 0; i < LANE_SUMS; ++i) {
        const float weight = S.weighted ? room.scoring.head_weights[8 * eight + self.lane % 4 * 2 + i % 2] : 1;
        scores.at[i / 2] = fmaf(weight, fmaxf(products.at[i], 0), scores.at[i / 2]);
      }
    }
    UNROLL for (float& score : scores.at) score = lanes_sum<1, 4>(score);
    return scores;
  }
};

}  // namespace monolane
