// Grouped-query attention. Past keys and values are known before the query is, so their pages ride in the stream.
#pragma once

#include "residual.cuh"
#include "softmax.cuh"

namespace monolane {

struct AttentionSpec {
  long long bytes;
  Projection qkv;
  Projection out;
  long long q_norm = ABSENT;
  long long k_norm = ABSENT;
  long long sinks = ABSENT;
  int window = NO_WINDOW;
  u64 unwindowed = 0;  // a bit for each layer that sees everything all the same
  float scale;         // of the scores, for a softmax in base 2
  Mix mix;
};

template <AttentionSpec S>
class Attention {
 public:
  static constexpr long long BYTES = S.bytes;

  template <class Reader>
  static DEVICE bool stream(Reader& reader, const u8* weights) {
    Tiling<S.qkv>::stream(reader, weights);
    if (!reader.begin_cache()) return false;
    if constexpr (Reader::COPIES) stream_pages(reader);
    Tiling<S.out>::stream(reader, weights);
    return true;
  }

  template <int WIDTH>
  static DEVICE void run(Consumer& self, const u8* weights) {
    Mail& mail = self.mail();
    ++self.round;
    read_residual<S.qkv, WIDTH, S.mix>(self, Phase::QKV, weights, [&](Output output) {
      const u32 pair = output.pair();
      if (output.sends()) send(&mail.qkv[output.column][output.row / 2], pair, self.round);
    });

    const u32 window = window_of(self.cache_layer);
    ROLLED for (int job = 0; job < (WIDTH == 1 ? 1 : self.launch.job_count); ++job) {
      const Reach reach = reach_of<WIDTH>(job, window);
      reach.for_each_sweep([&](int head, int split, u32 first) {
        const u32 count = min(u32(SWEEP_QUERIES), reach.stretch.count * GROUP - first);
        attend<WIDTH>(self, weights, {reach, head, split, first, count, job << self.launch.column_bits});
      });
    }
    if (!Reach{.window = window}.is_short()) merge_splits<WIDTH, S.sinks>(self, weights, window);
    ++self.cache_layer;

    Matvec<S.out, WIDTH>::run(self, Phase::OUT, weights, mail.mixed, self.round,
                              [&](Output output) { add_to_residual<WIDTH, S.mix>(self, Phase::OUT, output); });
  }

 private:
  // One split of one KV head, for `count` of the stretch's queries. Those are numbered by position, then by head.
  struct Sweep {
    Reach reach;
    int head;
    int split;
    u32 first;
    u32 count;
    int first_column;
  };

  static DEVICE u32 window_of(int layer) {
    return S.unwindowed != 0 && S.unwindowed >> layer & 1 ? NO_WINDOW : S.window;
  }

  static DEVICE void stream_pages(Producer& producer) {
    ROLLED for (int job = 0; job < producer.launch.job_count; ++job) {
      const Reach reach = reach_of<COLUMNS>(job, window_of(producer.cache_layer));
      reach.for_each_sweep([&](int head, int split, u32) {
        reach.for_each_chunk(split, [&](u32 first, u32 blocks) {
          producer.chunk_in_parts(blocks * BLOCK_BYTES, [&](auto copy) {
            ROLLED for (u32 done = 0; done < blocks; done += PAGE_BLOCKS) {
              const u32 page = reach.page_of(split, (first + done) / PAGE_BLOCKS);
              const u8* from = page_address(producer.launch, job, producer.cache_layer, page, head);
              copy(done * BLOCK_BYTES, from, min(u32(PAGE_BLOCKS), blocks - done) * BLOCK_BYTES);
            }
          });
        });
      });
    }
    ++producer.cache_layer;
  }

  template <int WIDTH>
  static DEVICE void attend(Consumer& self, const u8* weights, const Sweep& sweep) {
    constexpr int EIGHTS = ceil_div(smaller(WIDTH * GROUP, SWEEP_QUERIES), 8);
    const Reach& reach = sweep.reach;
    self.spare_registers();
    if (S.sinks != ABSENT) prefetch_to_l1(weights + S.sinks + 2 * sweep.head * GROUP);
    receive_heads<WIDTH>(self, weights, sweep);
    sync_consumers();
    self.mark_wait(Phase::ATTENTION);

    Mixture mixtures[EIGHTS];
    reach.for_each_chunk(sweep.split, [&](u32 first, u32 blocks) {
      self.spare_registers();
      const u32 block = (self.warp - first) % WARPS;  // the split's blocks go to the warps in turn
      const u8* mine = take_chunk(self, blocks * BLOCK_BYTES) + block * BLOCK_BYTES;
      UNROLL for (int i = 0; i < EIGHTS; ++i) {
        if (block >= blocks || 8 * i >= sweep.count) break;
        const u32 start = reach.start_of(sweep.split, first + block);
        mixtures[i].add(self, mine, start, reach, 8 * i, sweep.first + 8 * i, S.scale);
      }
      release_chunk(self);
    });

    UNROLL for (int i = 0; i < EIGHTS; ++i) {
      ROLLED for (u32 done = 8 * i; done < min(8u * i + 8, sweep.count); done += MERGED_QUERIES) {
        const u32 count = min(u32(MERGED_QUERIES), sweep.count - done);
        self.spare_registers();
        mixtures[i].store(self, done % 8, count);
        sync_consumers();
        send_results<WIDTH>(self, weights, sweep, sweep.first + done, count);
        if (i == 0 && sweep.first + done == 0) store_fresh(self, sweep);
        sync_consumers();
      }
    }
    self.mark_work(Phase::ATTENTION);
  }

  template <int WIDTH>
  static DEVICE void send_results(Consumer& self, const u8* weights, const Sweep& sweep, u32 first, u32 count) {
    ROLLED for (u32 index = 2 * self.thread(); index < count * HEAD_DIM; index += 2 * CONSUMERS) {
      const u32 query = first + index / HEAD_DIM;
      const int column = WIDTH == 1 ? 0 : sweep.first_column + query / GROUP;
      const int head = sweep.head * GROUP + query % GROUP;
      Piece piece = merge_warps(index / HEAD_DIM, index % HEAD_DIM);
      if (GATED_ATTENTION) {  // a factor commutes with the merge of the splits, which then need not know of it
        const u32 gates = shared().attention.gates[query - sweep.first][index % HEAD_DIM / 8].at[index / 2 % 4];
        piece.low *= sigmoid(Half::low(gates));
        piece.high *= sigmoid(Half::high(gates));
      }
      if (sweep.reach.is_split()) {
        send_partial(self, column, head, sweep.split, index % HEAD_DIM, piece);
      } else {
        send<WIDTH>(self.mail().mixed, column, head * HEAD_DIM + index % HEAD_DIM,
                    piece.normalised(load_sink<S.sinks>(weights, head)), self.round);
      }
    }
  }

  // One head of the projection, on its way to shared memory.
  struct HeadRow {
    int head;   // counting the queries', then the keys', then the values', then the gates'
    u32 index;  // of its column within the stretch
    Run* to;
  };

  static constexpr int HEAD_LANES = next_power_of_two(HEAD_RUNS);

  // The sweep's queries, then their gates if the model has them, then the stretch's keys and values in turn.
  static DEVICE HeadRow head_row(const Sweep& sweep, u32 row) {
    AttentionState& state = shared().attention;
    const bool is_gate = GATED_ATTENTION && row >= sweep.count;
    if (is_gate) row -= sweep.count;
    if (row >= sweep.count) {
      const u32 fresh = row - sweep.count;
      return {int(HEADS + fresh % 2 * KV_HEADS + sweep.head), fresh / 2, state.fresh[fresh / 2][fresh % 2]};
    }
    const u32 query = sweep.first + row;
    const int head = sweep.head * GROUP + query % GROUP + (is_gate ? HEADS + 2 * KV_HEADS : 0);
    return {head, query / GROUP, is_gate ? state.gates[row] : state.queries[row]};
  }

  // The keys and values are needed only if they fall in this split.
  template <int WIDTH>
  static DEVICE void receive_heads(Consumer& self, const u8* weights, const Sweep& sweep) {
    const u32 fresh = sweep.reach.has_fresh(sweep.split) ? 2 * sweep.reach.stretch.count : 0;
    const u32 rows = (GATED_ATTENTION ? 2 : 1) * sweep.count + fresh;
    ROLLED for (u32 first = self.warp * (LANES / HEAD_LANES); first < rows; first += CONSUMERS / HEAD_LANES) {
      const u32 row = min(first + self.lane / HEAD_LANES, rows - 1);  // spare teams repeat the last one's work
      receive_head<WIDTH>(self, weights, sweep, head_row(sweep, row));
    }
  }

  // A team of lanes waits for one head. A query or key it normalises, if the model does, and rotates. Each lane takes
  // four dimensions of the first half, and their partners in the second.
  template <int WIDTH>
  static DEVICE void receive_head(Consumer& self, const u8* weights, const Sweep& sweep, HeadRow source) {
    constexpr int HALF = HEAD_DIM / 2;
    const bool active = self.lane % HEAD_LANES < HEAD_RUNS;
    const int dimension = active ? 4 * (self.lane % HEAD_LANES) : 0;
    const float* rope = self.launch.rope + u64(sweep.reach.stretch.position + source.index) * HEAD_DIM + dimension;
    const u8* norm = weights + (source.head < HEADS ? S.q_norm : S.k_norm) + 2 * dimension;
    Pack<float, 4> turns[2];  // cosines, then sines
    Pack<u32, 2> gains[2] = {};
    UNROLL for (int half = 0; half < 2; ++half) {
      turns[half] = load_constant<Pack<float, 4>>(rope + half * HALF);
      if (S.q_norm != ABSENT) gains[half] = load_constant<Pack<u32, 2>>(norm + 2 * half * HALF);
    }
    Pack<u32, 2> pairs[2];
    const u64* words = self.mail().qkv[sweep.first_column + source.index] + (source.head * HEAD_DIM + dimension) / 2;
    receive(Wait::QKV, self.round, pairs, [&](int half) { return Poll{active, words + half * HALF / 2}; });

    float factor = 1;
    if (S.q_norm != ABSENT) {
      const float squares = lanes_sum<1, HEAD_LANES>(add_squares(add_squares(0, pairs[0]), pairs[1]));
      factor = inverse_root(fmaf(squares, 1.0f / HEAD_DIM, S.qkv.eps));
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
      if (source.head < HEADS + KV_HEADS) {
        pairs[half] = {Half::pack(turned[half][0], turned[half][1]), Half::pack(turned[half][2], turned[half][3])};
      } else if (WIDTH > 1 && !(add_squares(0, pairs[half]) < INFINITE)) {
        // The queries before a draft give its values no weight, but zero times infinity is NaN. So such values count
        // as zeros, and their column fails on its own.
        pairs[half] = {};
        shared().logits_invalid[sweep.first_column + source.index] = true;
      }
      reinterpret_cast<Pack<u32, 2>*>(source.to)[(half * HALF + dimension) / 4] = pairs[half];
    }
  }

  // Adds the stretch to the cache. A rejected draft stays there unread until its position comes again. The producer
  // fences once a pass, before it copies these pages.
  static DEVICE void store_fresh(Consumer& self, const Sweep& sweep) {
    const Stretch stretch = sweep.reach.stretch;
    ROLLED for (u32 i = CONSUMERS - 1 - self.thread(); i < stretch.count * 2 * HEAD_RUNS; i += CONSUMERS) {
      const u32 index = i / (2 * HEAD_RUNS);
      const u32 run = i % (2 * HEAD_RUNS);
      const u32 position = stretch.position + index;
      if (sweep.reach.split_of(position) != sweep.split) continue;
      u8* page = page_address(self.launch, sweep.reach.job, self.cache_layer, position / PAGE_TOKENS, sweep.head);
      Run* block = reinterpret_cast<Run*>(page + position % PAGE_TOKENS / BLOCK_TOKENS * BLOCK_BYTES);
      block[run * BLOCK_TOKENS + position % BLOCK_TOKENS] =
          shared().attention.fresh[index][run / HEAD_RUNS][run % HEAD_RUNS];
    }
  }
};

}  // namespace monolane
