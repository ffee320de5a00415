// Grouped-query attention. Past keys and values are known before the query is, so their pages ride in the stream.
#pragma once

#include "residual.cuh"
#include "softmax.cuh"

namespace monolane {

struct AttentionSpec {
  BlockSpec block;
  AttentionShape shape;
  Projection qkv;
  Projection out;
  long long q_norm = ABSENT;
  long long k_norm = ABSENT;
  long long sinks = ABSENT;
  int rope;     // its index among the launch's
  float scale;  // of the scores, for a softmax in base 2
};

template <AttentionSpec S>
class Attention {
  static constexpr AttentionShape A = S.shape;
  using Range = KvRange<A>;
  using Parts = Softmax<A>;

 public:
  static constexpr long long BYTES = S.block.bytes;
  using Scratch = typename Parts::Scratch;
  using Mail = typename Parts::Mail;

  template <class Reader>
  static DEVICE bool stream(Reader& reader, const u8* weights) {
    Tiling<S.qkv>::stream(reader, weights);
    if (!reader.await_pass()) return false;
    if constexpr (Reader::COPIES) stream_pages(reader);
    Tiling<S.out>::stream(reader, weights);
    return true;
  }

  template <int WIDTH>
  static DEVICE void run(Consumer& self, const u8* weights) {
    Mail& mail = self.mail<Mail>();
    ++self.round;
    read_residual<S.qkv, WIDTH, S.block.shard_sum>(self, Phase::QKV, weights, [&](Output output) {
      const u32 pair = output.pair();
      if (output.sends()) send(&mail.qkv[output.column][output.row / 2], pair, self.round);
    });

    const u32 window = self.memory.window<S.block.memory>();
    ROLLED for (int job = 0; job < (WIDTH == 1 ? 1 : self.launch.job_count); ++job) {
      const Range range = Range::template of<WIDTH>(job, window);
      range.for_each_tile([&](int head, int split, u32 first) {
        const u32 count = min(u32(Range::TILE_QUERIES), range.span.count * GROUP - first);
        attend<WIDTH>(self, weights, {range, head, split, first, count, job << self.launch.column_bits});
      });
    }
    if (!Range{.window = window}.is_short()) Parts::template merge_splits<WIDTH, S.sinks>(self, weights, window);
    self.memory.next_layer<S.block.memory>();

    Matvec<S.out, WIDTH>::run(self, Phase::OUT, weights, mail.attended, self.round, [&](Output output) {
      add_to_residual<WIDTH, S.block.shard_sum>(self, Phase::OUT, output);
    });
  }

 private:
  // One split of one KV head, for `count` of the span's queries. Those are numbered by position, then by head.
  struct QueryTile {
    Range range;
    int head;
    int split;
    u32 first;
    u32 count;
    int first_column;
  };

  static constexpr int GROUP = Range::GROUP;
  static constexpr int BLOCK_BYTES = Range::BLOCK_BYTES;
  static constexpr int HEAD_VECS = Parts::HEAD_VECS;

  template <class Reader>
  static DEVICE void stream_pages(Reader& producer) {
    Reader::template require_room<Range::CHUNK_BLOCKS * BLOCK_BYTES>();
    ROLLED for (int job = 0; job < producer.launch.job_count; ++job) {
      const Range range = Range::template of<COLUMNS>(job, producer.memory.template window<S.block.memory>());
      range.for_each_tile([&](int head, int split, u32) {
        range.for_each_chunk(split, [&](u32 first, u32 blocks) {
          producer.chunk_in_parts(blocks * BLOCK_BYTES, [&](auto copy) {
            ROLLED for (u32 done = 0; done < blocks; done += Range::PAGE_BLOCKS) {
              const u32 page = range.page_of(split, (first + done) / Range::PAGE_BLOCKS);
              const u8* from = range.template page_address<S.block.memory>(producer, page, head);
              copy(done * BLOCK_BYTES, from, min(u32(Range::PAGE_BLOCKS), blocks - done) * BLOCK_BYTES);
            }
          });
        });
      });
    }
    producer.memory.template next_layer<S.block.memory>();
  }

  template <int WIDTH>
  static DEVICE void attend(Consumer& self, const u8* weights, const QueryTile& tile) {
    constexpr int EIGHTS = ceil_div(smaller(WIDTH * GROUP, Range::TILE_QUERIES), 8);
    const Range& range = tile.range;
    self.spare_registers();
    if (S.sinks != ABSENT) prefetch_to_l1(weights + S.sinks + 2 * tile.head * GROUP);
    receive_heads<WIDTH>(self, weights, tile);
    sync_consumers();
    self.mark_wait(Phase::ATTENTION);

    typename Parts::OnlineSoftmax softmaxes[EIGHTS];
    range.for_each_chunk(tile.split, [&](u32 first, u32 blocks) {
      self.spare_registers();
      const u32 block = (self.warp - first) % WARPS;  // the split's blocks go to the warps in turn
      const u8* mine = take_chunk(self, blocks * BLOCK_BYTES) + block * BLOCK_BYTES;
      UNROLL for (int i = 0; i < EIGHTS; ++i) {
        if (block >= blocks || 8 * i >= tile.count) break;
        const u32 start = range.start_of(tile.split, first + block);
        softmaxes[i].add(self, mine, start, range, 8 * i, tile.first + 8 * i, S.scale);
      }
      release_chunk(self);
    });

    UNROLL for (int i = 0; i < EIGHTS; ++i) {
      ROLLED for (u32 done = 8 * i; done < min(8u * i + 8, tile.count); done += Parts::MERGED_QUERIES) {
        const u32 count = min(u32(Parts::MERGED_QUERIES), tile.count - done);
        self.spare_registers();
        softmaxes[i].store(self, done % 8, count);
        sync_consumers();
        send_results<WIDTH>(self, weights, tile, tile.first + done, count);
        if (i == 0 && tile.first + done == 0) store_fresh(self, tile);
        sync_consumers();
      }
    }
    self.mark_work(Phase::ATTENTION);
  }

  template <int WIDTH>
  static DEVICE void send_results(Consumer& self, const u8* weights, const QueryTile& tile, u32 first, u32 count) {
    ROLLED for (u32 index = 2 * self.thread(); index < count * A.head_dim; index += 2 * CONSUMERS) {
      const u32 query = first + index / A.head_dim;
      const int column = WIDTH == 1 ? 0 : tile.first_column + query / GROUP;
      const int head = tile.head * GROUP + query % GROUP;
      Partial partial = Parts::merge_warps(index / A.head_dim, index % A.head_dim);
      if (A.gated) {  // a factor commutes with the merge of the splits, which then need not know of it
        const u32 gates = scratch<Scratch>().gates[query - tile.first][index % A.head_dim / 8].at[index / 2 % 4];
        partial.low *= sigmoid(Half::low(gates));
        partial.high *= sigmoid(Half::high(gates));
      }
      if (tile.range.is_split()) {
        Parts::send_partial(self, column, head, tile.split, index % A.head_dim, partial);
      } else {
        send<WIDTH>(self.mail<Mail>().attended, column, head * A.head_dim + index % A.head_dim,
                    partial.normalised(load_sink<S.sinks>(weights, head)), self.round);
      }
    }
  }

  // One head of the projection, on its way to shared memory.
  struct HeadRow {
    int head;   // counting the queries', then the keys', then the values', then the gates'
    u32 index;  // of its column within the span
    Vec* to;
  };

  static constexpr int HEAD_LANES = next_power_of_two(HEAD_VECS);

  // The tile's queries, then their gates if the model has them, then the span's keys and values in turn.
  static DEVICE HeadRow head_row(const QueryTile& tile, u32 row) {
    Scratch& state = scratch<Scratch>();
    const bool is_gate = A.gated && row >= tile.count;
    if (is_gate) row -= tile.count;
    if (row >= tile.count) {
      const u32 fresh = row - tile.count;
      return {int(A.heads + fresh % 2 * A.kv_heads + tile.head), fresh / 2, state.fresh[fresh / 2][fresh % 2]};
    }
    const u32 query = tile.first + row;
    const int head = tile.head * GROUP + query % GROUP + (is_gate ? A.heads + 2 * A.kv_heads : 0);
    return {head, query / GROUP, is_gate ? state.gates[row] : state.queries[row]};
  }

  // The keys and values are needed only if they fall in this split.
  template <int WIDTH>
  static DEVICE void receive_heads(Consumer& self, const u8* weights, const QueryTile& tile) {
    const u32 fresh = tile.range.has_fresh(tile.split) ? 2 * tile.range.span.count : 0;
    const u32 rows = (A.gated ? 2 : 1) * tile.count + fresh;
    ROLLED for (u32 first = self.warp * (LANES / HEAD_LANES); first < rows; first += CONSUMERS / HEAD_LANES) {
      const u32 row = min(first + self.lane / HEAD_LANES, rows - 1);  // spare teams repeat the last one's work
      receive_head<WIDTH>(self, weights, tile, head_row(tile, row));
    }
  }

  // A team of lanes waits for one head. A query or key it normalises, if the model does, and rotates. Each lane takes
  // four dimensions of the first half, and their partners in the second.
  template <int WIDTH>
  static DEVICE void receive_head(Consumer& self, const u8* weights, const QueryTile& tile, HeadRow source) {
    constexpr int HALF = A.head_dim / 2;
    const bool active = self.lane % HEAD_LANES < HEAD_VECS;
    const int dimension = active ? 4 * (self.lane % HEAD_LANES) : 0;
    const float* rope =
        self.launch.ropes[S.rope] + u64(tile.range.span.position + source.index) * A.head_dim + dimension;
    const u8* norm = weights + (source.head < A.heads ? S.q_norm : S.k_norm) + 2 * dimension;
    Pack<float, 4> turns[2];  // cosines, then sines
    Pack<u32, 2> gains[2] = {};
    UNROLL for (int half = 0; half < 2; ++half) {
      turns[half] = load_constant<Pack<float, 4>>(rope + half * HALF);
      if (S.q_norm != ABSENT) gains[half] = load_constant<Pack<u32, 2>>(norm + 2 * half * HALF);
    }
    Pack<u32, 2> pairs[2];
    const u64* words =
        self.mail<Mail>().qkv[tile.first_column + source.index] + (source.head * A.head_dim + dimension) / 2;
    receive(Wait::QKV, self.round, pairs, [&](int half) { return Poll{active, words + half * HALF / 2}; });

    float factor = 1;
    if (S.q_norm != ABSENT) {
      const float squares = lanes_sum<1, HEAD_LANES>(add_squares(add_squares(0, pairs[0]), pairs[1]));
      factor = inverse_root(fmaf(squares, 1.0f / A.head_dim, S.qkv.eps));
    }
    float turned[2][4];
    UNROLL for (int i = 0; i < 4; ++i) {
      const auto pick = [&](Pack<u32, 2> from) {
        return i % 2 == 0 ? Half::low(from.at[i / 2]) : Half::high(from.at[i / 2]);
      };
      const float low = S.q_norm == ABSENT ? pick(pairs[0]) : pick(pairs[0]) * factor * pick(gains[0]);
      const float high = S.q_norm == ABSENT ? pick(pairs[1]) : pick(pairs[1]) * factor * pick(gains[1]);
      turned[0][i] = fmaf(low, turns[0].at[i], -high * turns[1].at[i]);
      turned[1][i] = fmaf(high, turns[0].at[i], low * turns[1].at[i]);
    }
    UNROLL for (int half = 0; half < 2 && active; ++half) {
      if (source.head < A.heads + A.kv_heads) {
        pairs[half] = {Half::pack(turned[half][0], turned[half][1]), Half::pack(turned[half][2], turned[half][3])};
      } else if (WIDTH > 1 && !(add_squares(0, pairs[half]) < INFINITE)) {
        // The queries before a draft give its values no weight, but zero times infinity is NaN. So such values count
        // as zeros, and their column fails on its own.
        pairs[half] = {};
        shared().logits_invalid[tile.first_column + source.index] = true;
      }
      reinterpret_cast<Pack<u32, 2>*>(source.to)[(half * HALF + dimension) / 4] = pairs[half];
    }
  }

  // Adds the span to the cache. A rejected draft stays there unread until its position comes again. The producer
  // fences once a pass, before it copies these pages.
  static DEVICE void store_fresh(Consumer& self, const QueryTile& tile) {
    const Span span = tile.range.span;
    ROLLED for (u32 i = CONSUMERS - 1 - self.thread(); i < span.count * 2 * HEAD_VECS; i += CONSUMERS) {
      const u32 index = i / (2 * HEAD_VECS);
      const u32 vec = i % (2 * HEAD_VECS);
      const u32 position = span.position + index;
      if (tile.range.split_of(position) != tile.split) continue;
      u8* page = tile.range.template page_address<S.block.memory>(self, position / A.page_tokens, tile.head);
      Vec* block = reinterpret_cast<Vec*>(page + position % A.page_tokens / BLOCK_TOKENS * BLOCK_BYTES);
      block[vec * BLOCK_TOKENS + position % BLOCK_TOKENS] =
          scratch<Scratch>().fresh[index][vec / HEAD_VECS][vec % HEAD_VECS];
    }
  }
};

}  // namespace monolane
