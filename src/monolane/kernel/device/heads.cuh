// The heads of attention's projection: from the exchange to shared memory, normalised and rotated, and on to the cache.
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
  long long k_scale = ABSENT;  // for each KV head: what the codes in an FP8 cache are multiplied by
  long long v_scale = ABSENT;
  int rope;                         // its index among the launch's
  float scale;                      // of the scores, for a softmax in base 2
  bool causal = true;               // this and the next are for a drafter's layers
  long long context_norm = ABSENT;  // takes the place of `qkv`'s norm while it remembers
};

template <long long OFFSET>
DEVICE float load_cache_scale(const u8* weights, u32 head) {
  return OFFSET == ABSENT ? 1 : load_value<OFFSET>(weights, head);
}

// One split of one KV head, for `count` of the span's queries. Those are numbered by position, then by head.
template <AttentionShape A>
struct QueryTile {
  KvRange<A> range;
  int head;
  int split;
  u32 first;
  u32 count;
  int first_column;

  DEVICE int column_of(u32 query) const { return first_column + query / KvRange<A>::GROUP; }
  DEVICE int head_of(u32 query) const { return head * KvRange<A>::GROUP + query % KvRange<A>::GROUP; }
};

// What a lane needs for four dimensions of a head's first half, and for their partners in the second.
struct HeadFactors {
  Four turns[2];  // cosines, then sines
  Pack<u32, 2> gains[2] = {};

  // From the addresses of the first of those dimensions.
  template <int DIM, bool NORMED>
  static DEVICE HeadFactors load(const float* rope, const u8* norm) {
    HeadFactors factors;
    UNROLL for (int half = 0; half < 2; ++half) {
      factors.turns[half] = load_constant<Four>(rope + half * DIM / 2);
      if (NORMED) factors.gains[half] = load_constant<Pack<u32, 2>>(norm + half * DIM);
    }
    return factors;
  }

  // A team of so many lanes normalises its head, if that is NORMED, and rotates it.
  template <int DIM, int TEAM_LANES, bool NORMED>
  DEVICE Pack<Four, 2> apply(Pack<u32, 2> first, Pack<u32, 2> second, float eps) const {
    float factor = 1;
    if (NORMED) {
      const float squares = lanes_sum<1, TEAM_LANES>(add_squares(add_squares(0, first), second));
      factor = inverse_root(fmaf(squares, 1.0f / DIM, eps));
    }
    Pack<Four, 2> turned;
    UNROLL for (int i = 0; i < 4; ++i) {
      const float low = NORMED ? widen(first).at[i] * factor * widen(gains[0]).at[i] : widen(first).at[i];
      const float high = NORMED ? widen(second).at[i] * factor * widen(gains[1]).at[i] : widen(second).at[i];
      turned.at[0].at[i] = fmaf(low, turns[0].at[i], -high * turns[1].at[i]);
      turned.at[1].at[i] = fmaf(high, turns[0].at[i], low * turns[1].at[i]);
    }
    return turned;
  }
};

template <AttentionSpec S>
class Heads {
  static constexpr AttentionShape A = S.shape;
  using Queries = QueryTile<A>;
  using Scratch = typename Softmax<A>::Scratch;
  using Mail = typename Softmax<A>::Mail;

 public:
  static constexpr int FIRST_GATE = A.heads + 2 * A.kv_heads;

  // Takes a row of the projection.
  static DEVICE void send_row(const Consumer& self, Output output) {
    const u32 pair = output.pair();
    if (output.sends()) send(&self.mail<Mail>().qkv[output.column][output.row / 2], pair, self.round);
  }

  // The keys and values are needed only if they fall in this split.
  template <int WIDTH, bool BY_QUERY = false>
  static DEVICE void receive_all(Consumer& self, const u8* weights, const Queries& tile) {
    const u32 fresh = tile.range.has_fresh(tile.split) ? 2 * tile.range.span.count : 0;
    const u32 rows = (A.gated && !BY_QUERY ? 2 : 1) * tile.count + fresh;
    const auto row_at = [&](u32 first) {  // spare teams repeat the last one's work
      return head_row<BY_QUERY>(tile, min(first + self.lane / HEAD_LANES, rows - 1));
    };
    const u32 start = self.warp * (LANES / HEAD_LANES);
    if constexpr (BY_QUERY) {
      ROLLED for (u32 first = start; first < rows; first += STAGED_ROWS * TEAMS) stage(self, tile, first, rows, row_at);
      sync_warp();
    }
    ROLLED for (u32 first = start; first < rows; first += TEAMS) {
      receive_head<WIDTH, BY_QUERY>(self, weights, tile, row_at(first));
    }
  }

  // Adds the span to the cache. A rejected draft stays there unread until its position comes again. The producer
  // fences once a pass, before it copies these pages.
  static DEVICE void store_fresh(Consumer& self, const Queries& tile) {
    const Span span = tile.range.span;
    ROLLED for (u32 i = CONSUMERS - 1 - self.thread(); i < span.count * 2 * CACHED_VECS; i += CONSUMERS) {
      const u32 index = i / (2 * CACHED_VECS);
      const u32 vec = i % (2 * CACHED_VECS);
      const u32 position = span.position + index;
      if (tile.range.split_of(position) != tile.split) continue;
      u8* page = tile.range.template page_address<S.block.memory>(self, position / A.page_tokens, tile.head);
      Vec* block = reinterpret_cast<Vec*>(page + position % A.page_tokens / BLOCK_TOKENS * BLOCK_BYTES);
      block[vec * BLOCK_TOKENS + position % BLOCK_TOKENS] =
          scratch<Scratch>().fresh[index][vec / CACHED_VECS][vec % CACHED_VECS];
    }
  }

 private:
  static constexpr int GROUP = KvRange<A>::GROUP;
  static constexpr int BLOCK_BYTES = KvRange<A>::BLOCK_BYTES;
  static constexpr int HEAD_VECS = Softmax<A>::HEAD_VECS;
  static constexpr int CACHED_VECS = KvRange<A>::CACHED_VECS;

  // One head of the projection, on its way to shared memory.
  struct HeadRow {
    int head;   // counting the queries', then the keys', then the values', then the gates'
    u32 index;  // of its column within the span
    Vec* to;
  };

  // A team of lanes takes a head. Each lane takes four dimensions of the first half, and their partners in the second.
  static constexpr int HEAD_LANES = next_power_of_two(HEAD_VECS);
  static constexpr int TEAMS = CONSUMERS / HEAD_LANES;
  static constexpr int HALF = A.head_dim / 2;
  static constexpr int STAGED_ROWS = 5;

  static DEVICE bool is_active(const Consumer& self) { return self.lane % HEAD_LANES < HEAD_VECS; }
  static DEVICE int dimension_of(const Consumer& self) { return is_active(self) ? 4 * (self.lane % HEAD_LANES) : 0; }

  static DEVICE const u64* words_of(const Consumer& self, const Queries& tile, HeadRow source, int half) {
    const u64* column = self.mail<Mail>().qkv[tile.first_column + source.index];
    return column + (source.head * A.head_dim + half * HALF + dimension_of(self)) / 2;
  }

  static DEVICE Pack<u32, 2>& place_of(const Consumer& self, HeadRow source, int half) {
    return reinterpret_cast<Pack<u32, 2>*>(source.to)[(half * HALF + dimension_of(self)) / 4];
  }

  static DEVICE const float* rope_of(const Consumer& self, const Queries& tile, HeadRow source) {
    return self.launch.ropes[S.rope] + u64(tile.range.span.position + source.index) * A.head_dim + dimension_of(self);
  }

  // With many heads for each team, several at a time are copied to their places as they are, in one trip to L2.
  static DEVICE void stage(const Consumer& self, const Queries& tile, u32 first, u32 rows, auto row_at) {
    const auto poll = [&](int i) {
      const bool wanted = is_active(self) && first + i / 2 * TEAMS < rows;
      return Poll{wanted, words_of(self, tile, row_at(first + i / 2 * TEAMS), i % 2)};
    };
    UNROLL for (int i = 0; i < 2 * STAGED_ROWS; ++i) {
      prefetch_to_l1(rope_of(self, tile, row_at(first + i / 2 * TEAMS)) + i % 2 * HALF);
    }
    Pack<u32, 2> pairs[2 * STAGED_ROWS];
    receive(Wait::QKV, self.round, pairs, poll);
    UNROLL for (int i = 0; i < 2 * STAGED_ROWS; ++i) {
      if (poll(i).wanted) place_of(self, row_at(first + i / 2 * TEAMS), i % 2) = pairs[i];
    }
  }

  // The tile's queries, then their gates if those are wanted now, then the span's keys and values in turn.
  template <bool BY_QUERY>
  static DEVICE HeadRow head_row(const Queries& tile, u32 row) {
    Scratch& state = scratch<Scratch>();
    const bool is_gate = A.gated && !BY_QUERY && row >= tile.count;
    if (is_gate) row -= tile.count;
    if (row >= tile.count) {
      const u32 fresh = row - tile.count;
      return {int(A.heads + fresh % 2 * A.kv_heads + tile.head), fresh / 2, state.fresh[fresh / 2][fresh % 2]};
    }
    const u32 query = tile.first + row;
    const int head = tile.head_of(query) + (is_gate ? FIRST_GATE : 0);
    return {head, query / GROUP, is_gate ? state.gates[row] : BY_QUERY ? state.all_queries[row] : state.queries[row]};
  }

  // A team waits for one head, unless that is STAGED. A query or key it normalises, if the model does, and rotates.
  // For an FP8 cache it rounds keys and values here, so that this pass sees what later ones will read.
  template <int WIDTH, bool STAGED>
  static DEVICE void receive_head(Consumer& self, const u8* weights, const Queries& tile, HeadRow source) {
    const bool active = is_active(self);
    const float* rope = rope_of(self, tile, source);
    const u8* norm = weights + (source.head < A.heads ? S.q_norm : S.k_norm) + 2 * dimension_of(self);
    const HeadFactors factors = HeadFactors::load<A.head_dim, S.q_norm != ABSENT>(rope, norm);
    const bool is_key = source.head < A.heads + A.kv_heads;  // or a query
    const float cache_scale =
        is_key ? load_cache_scale<S.k_scale>(weights, tile.head) : load_cache_scale<S.v_scale>(weights, tile.head);
    Pack<u32, 2> pairs[2];
    if constexpr (STAGED) {
      UNROLL for (int half = 0; half < 2; ++half) pairs[half] = active ? place_of(self, source, half) : Pack<u32, 2>{};
      sync_warp();  // before a spare team overwrites them
    } else {
      receive(Wait::QKV, self.round, pairs, [&](int half) { return Poll{active, words_of(self, tile, source, half)}; });
    }

    const auto halves = factors.apply<A.head_dim, HEAD_LANES, S.q_norm != ABSENT>(pairs[0], pairs[1], S.qkv.eps);
    UNROLL for (int half = 0; half < 2 && active; ++half) {
      const auto& turned = halves.at[half].at;
      if (is_key) {
        using Factor = typename Softmax<A>::Factor;
        pairs[half] = {Factor::pack(turned[0], turned[1]), Factor::pack(turned[2], turned[3])};
      } else if ((WIDTH > 1 || A.fp8) && !(add_squares(0, pairs[half]) < INFINITE)) {
        // The queries before a draft give its values no weight, but zero times infinity is NaN. So such values count
        // as zeros, and their column fails on its own. FP8 has no infinity, so there a narrow pass does the same.
        pairs[half] = {};
        shared().logits_invalid[tile.first_column + source.index] = true;
      }
      if (A.fp8 && source.head >= A.heads && source.head < FIRST_GATE) {
        const auto [first, second] = pairs[half].at;
        float four[4] = {Half::low(first), Half::high(first), Half::low(second), Half::high(second)};
        UNROLL for (int i = 0; i < 4; ++i) {
          if (is_key) four[i] = turned[i];
          if (S.k_scale != ABSENT) four[i] = fast_divide(four[i], cache_scale);
        }
        reinterpret_cast<u32*>(source.to)[(half * HALF + dimension_of(self)) / 4] = pack_fp8(four);
      } else {
        place_of(self, source, half) = pairs[half];
      }
    }
  }
};

}  // namespace monolane
