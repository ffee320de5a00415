// Grouped-query attention. Past keys and values are known before the query is, so their pages ride in the stream.
//
// An SM shares its work among its warps in one of two ways. With few queries it goes by block: each warp takes every
// eighth block of positions, for all queries. With drafts there are too many for one warp's registers, so it goes by
// query: each warp takes eight, for all blocks. Either way each key is read once, and the sums have the same order.
#pragma once

#include "heads.cuh"

namespace monolane {

template <AttentionSpec S>
class Attention {
  static constexpr AttentionShape A = S.shape;
  using Range = KvRange<A>;
  using Parts = Softmax<A>;
  using Queries = QueryTile<A>;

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
    ++self.round;
    read_residual<S.qkv, WIDTH, S.block.shard_sum>(self, Phase::QKV, weights,
                                                   [&](Output output) { Heads<S>::send_row(self, output); });

    const u32 window = self.memory.window<S.block.memory>();
    ROLLED for (int job = 0; job < (WIDTH == 1 ? 1 : self.launch.job_count); ++job) {
      const Range range = Range::template of<WIDTH>(job, window);
      range.for_each_tile([&](int head, int split, u32 first, u32 count) {
        const Queries tile{range, head, split, first, count, WIDTH == 1 ? 0 : job << self.launch.column_bits};
        WIDTH == 1 ? self.spare_registers() : self.forget_addresses();
        if (S.sinks != ABSENT) prefetch_to_l1(weights + S.sinks + 2 * head * GROUP);
        if (S.v_scale != ABSENT) prefetch_to_l1(weights + S.v_scale + 2 * head);
        if constexpr (WIDTH > 1 && Range::HAS_BY_QUERY) {
          if (range.is_by_query()) return attend_by_query(self, weights, tile);
        }
        attend_by_block<WIDTH>(self, weights, tile);
      });
    }
    if (WIDTH > 1) self.forget_addresses();
    if (!Range{.window = window}.is_short()) Parts::template merge_splits<WIDTH, S.sinks>(self, weights, window);
    self.memory.next_layer<S.block.memory>();

    Matvec<S.out, WIDTH>::run(self, Phase::OUT, weights, self.mail<Mail>().attended, self.round, [&](Output output) {
      add_to_residual<WIDTH, S.block.shard_sum>(self, Phase::OUT, output);
    });
  }

 private:
  static constexpr int GROUP = Range::GROUP;
  static constexpr int BLOCK_BYTES = Range::BLOCK_BYTES;

  template <class Reader>
  static DEVICE void stream_pages(Reader& producer) {
    Reader::template require_room<Range::CHUNK_BLOCKS * BLOCK_BYTES>();
    ROLLED for (int job = 0; job < producer.launch.job_count; ++job) {
      const Range range = Range::template of<COLUMNS>(job, producer.memory.template window<S.block.memory>());
      const u32 stride = range.is_by_query() ? WARPS : 1;
      const u32 together = range.is_by_query() ? 1 : Range::PAGE_BLOCKS;  // blocks in one copy
      range.for_each_tile([&](int head, int split, u32, u32) {
        ROLLED for (u32 residue = 0; residue < stride; ++residue) {
          range.for_each_chunk(split, stride, residue, [&](u32 first, u32 blocks) {
            producer.chunk_in_parts(blocks * BLOCK_BYTES, [&](auto copy) {
              ROLLED for (u32 done = 0; done < blocks; done += together) {
                const u32 block = first + done * stride;
                const u32 page = range.page_of(split, block / Range::PAGE_BLOCKS);
                const u8* from = range.template page_address<S.block.memory>(producer, page, head);
                from += block % Range::PAGE_BLOCKS * BLOCK_BYTES;
                copy(done * BLOCK_BYTES, from, min(together, blocks - done) * BLOCK_BYTES);
              }
            });
          });
        }
      });
    }
    producer.memory.template next_layer<S.block.memory>();
  }

  template <int WIDTH>
  static DEVICE void attend_by_block(Consumer& self, const u8* weights, const Queries& tile) {
    constexpr int EIGHTS = ceil_div(smaller(smaller(WIDTH, A.longest_span) * GROUP, Range::TILE_QUERIES), 8);
    const Range& range = tile.range;
    const float scale = S.scale * load_cache_scale<S.k_scale>(weights, tile.head);
    Heads<S>::template receive_all<WIDTH>(self, weights, tile);
    sync_consumers();
    self.mark_wait(Phase::ATTENTION);

    typename Parts::OnlineSoftmax softmaxes[EIGHTS];
    range.for_each_chunk(tile.split, 1, 0, [&](u32 first, u32 blocks) {
      self.spare_registers();
      const u32 block = (self.warp - first) % WARPS;  // the split's blocks go to the warps in turn
      const u8* mine = take_chunk(self, blocks * BLOCK_BYTES) + block * BLOCK_BYTES;
      UNROLL for (int i = 0; i < EIGHTS; ++i) {
        if (block >= blocks || 8 * i >= tile.count) break;
        softmaxes[i].template add<S.causal>(self, mine, range.start_of(tile.split, first + block), range,
                                            scratch<Scratch>().queries + 8 * i, tile.first + 8 * i, scale);
      }
      release_chunk(self);
    });

    UNROLL for (int i = 0; i < EIGHTS; ++i) {
      ROLLED for (u32 done = 8 * i; done < min(8u * i + 8, tile.count); done += Parts::MERGED_QUERIES) {
        const u32 count = min(u32(Parts::MERGED_QUERIES), tile.count - done);
        self.spare_registers();
        softmaxes[i].sum_totals().store(self, done % 8, count, scratch<Scratch>().parts[self.warp]);
        sync_consumers();
        send_merged<WIDTH>(self, weights, tile, tile.first + done, count);
        if (i == 0 && tile.first + done == 0) Heads<S>::store_fresh(self, tile);
        sync_consumers();
      }
    }
    self.mark_work(Phase::ATTENTION);
  }

  template <int WIDTH>
  static DEVICE void send_merged(Consumer& self, const u8* weights, const Queries& tile, u32 first, u32 count) {
    ROLLED for (u32 index = 2 * self.thread(); index < count * A.head_dim; index += 2 * CONSUMERS) {
      const u32 query = first + index / A.head_dim;
      const u32 dimension = index % A.head_dim;
      const u32 gates = A.gated ? scratch<Scratch>().gates[query - tile.first][dimension / 8].at[index / 2 % 4] : 0;
      send_result<WIDTH>(self, weights, tile, query, dimension, Parts::merge_warps(index / A.head_dim, dimension),
                         gates);
    }
  }

  // The blocks come in the order of the warps that would have had them, and each such share is summed apart.
  static DEVICE void attend_by_query(Consumer& self, const u8* weights, const Queries& tile) {
    const Range& range = tile.range;
    const float scale = S.scale * load_cache_scale<S.k_scale>(weights, tile.head);
    Heads<S>::template receive_all<COLUMNS, true>(self, weights, tile);
    sync_consumers();
    self.mark_wait(Phase::ATTENTION);
    self.forget_addresses();
    const u32 own = 8 * self.warp;  // the first of this warp's queries in the tile

    typename Parts::OnlineSoftmax merged;
    ROLLED for (u32 residue = 0; residue < WARPS; ++residue) {
      typename Parts::OnlineSoftmax share;
      range.for_each_chunk(tile.split, WARPS, residue, [&](u32 first, u32 blocks) {
        const u8* chunk = take_chunk(self, blocks * BLOCK_BYTES);
        ROLLED for (u32 i = 0; i < blocks && own < tile.count; ++i) {
          share.template add<S.causal>(self, chunk + i * BLOCK_BYTES, range.start_of(tile.split, first + i * WARPS),
                                       range, scratch<Scratch>().all_queries + own, tile.first + own, scale);
        }
        release_chunk(self);
      });
      merged.merge(share.sum_totals());
    }

    ROLLED for (u32 done = own; done < min(own + 8, tile.count); done += Parts::STAGED_QUERIES) {
      const u32 count = min(u32(Parts::STAGED_QUERIES), tile.count - done);
      self.forget_addresses();
      sync_warp();
      merged.store(self, done % 8, count, Parts::staged(self));
      sync_warp();
      send_staged(self, weights, tile, tile.first + done, count);
    }
    if (tile.first == 0) Heads<S>::store_fresh(self, tile);
    sync_consumers();
    self.mark_work(Phase::ATTENTION);
  }

  // A lane takes four dimensions at a time. Shared memory has no room for so many queries' gates, so it fetches them.
  static DEVICE void send_staged(Consumer& self, const u8* weights, const Queries& tile, u32 first, u32 count) {
    constexpr int TURNS = ceil_div(Parts::STAGED_QUERIES * A.head_dim, 4 * LANES);
    const auto index_of = [&](int turn) { return u32(4 * (turn * LANES + self.lane)); };
    Pack<u32, 2> gates[TURNS] = {};
    if constexpr (A.gated) {
      receive(Wait::QKV, self.round, gates, [&](int turn) {
        const u32 query = first + min(index_of(turn) / A.head_dim, count - 1);
        const u32 row = (Heads<S>::FIRST_GATE + tile.head_of(query)) * A.head_dim + index_of(turn) % A.head_dim;
        return Poll{true, self.mail<Mail>().qkv[tile.column_of(query)] + row / 2};
      });
    }
    UNROLL for (int i = 0; i < 2 * TURNS; ++i) {
      const u32 slot = index_of(i / 2) / A.head_dim;
      const u32 dimension = index_of(i / 2) % A.head_dim + i % 2 * 2;
      if (slot >= count) continue;
      send_result<COLUMNS>(self, weights, tile, first + slot, dimension, Parts::staged(self).at(slot, dimension),
                           gates[i / 2].at[i % 2]);
    }
  }

  template <int WIDTH>
  static DEVICE void send_result(Consumer& self, const u8* weights, const Queries& tile, u32 query, u32 dimension,
                                 Partial partial, u32 gates) {
    const int column = WIDTH == 1 ? 0 : tile.column_of(query);
    const int head = tile.head_of(query);
    if (A.gated) {  // a factor commutes with the merge of the splits, which then need not know of it
      partial.low *= sigmoid(Half::low(gates));
      partial.high *= sigmoid(Half::high(gates));
    }
    if (S.v_scale != ABSENT) {
      partial.low *= load_cache_scale<S.v_scale>(weights, tile.head);
      partial.high *= load_cache_scale<S.v_scale>(weights, tile.head);
    }
    if (tile.range.is_split()) {
      Parts::send_partial(self, column, head, tile.split, dimension, partial);
    } else {
      send<WIDTH>(self.mail<Mail>().attended, column, head * A.head_dim + dimension,
                  partial.normalised(load_sink<S.sinks>(weights, head)), self.round);
    }
  }
};

}  // namespace monolane
