// A pass's own latent entries: from the exchange to shared memory, normalised and rotated, and on to the cache.
#pragma once

#include "latent_pages.cuh"
#include "residual.cuh"

namespace monolane {

struct LatentAttentionSpec {
  BlockSpec block;
  LatentShape shape;
  Projection down;     // the compressed query, or the queries themselves if `queries` has no rows; and then the entry
  Projection queries;  // each head's plain dimensions, and then its rotated ones
  Projection keys;     // for each head: from the plain dimensions of its query to the latent space
  Projection values;   // and back from there
  Projection out;
  long long entry_norm;
  float entry_eps;
  int rope;                    // its index among the launch's
  float scale;                 // of the scores, for a softmax in base 2
  int longest_span = COLUMNS;  // that it attends from
};

// RoPE turns neighbouring dimensions here. `turns` points at the pair's cosine, in a position's row of the table.
template <int ROPE_DIM>
struct Turn {
  float cosine;
  float sine;

  static DEVICE Turn at(const float* turns) {
    return {load_constant<float>(turns), load_constant<float>(turns + ROPE_DIM / 2)};
  }

  DEVICE u32 of(float even, float odd) const {
    return Half::pack(fmaf(even, cosine, -odd * sine), fmaf(odd, cosine, even * sine));
  }
};

template <LatentAttentionSpec S>
class LatentEntries {
  static constexpr LatentShape L = S.shape;
  using Range = LatentRange<L>;
  static constexpr int KEY_DIM = Range::KEY_DIM;

 public:
  using Fresh = Vec[COLUMNS][KEY_DIM / 8 + 1];  // a span's. The spare vec spreads the rows over the banks

  // As the projection gives them.
  struct Box {
    alignas(128) u64 words[COLUMNS][KEY_DIM / 2];
  };

  static DEVICE const float* turns_at(const Consumer& self, u32 position) {
    return self.launch.ropes[S.rope] + u64(position) * L.rope_dim;
  }

  // What `receive_span` and the queries' rotation read would otherwise have to come from memory while they wait.
  template <int WIDTH>
  static DEVICE void prefetch(const Consumer& self, const u8* weights) {
    constexpr int LINE_BYTES = 128;
    if (self.thread() < ceil_div(2 * L.rank, LINE_BYTES))
      prefetch_to_l1(weights + S.entry_norm + self.thread() * LINE_BYTES);
    if (self.warp < WIDTH && self.is_live<WIDTH>(self.warp) && self.lane * LINE_BYTES < 4 * L.rope_dim)
      prefetch_to_l1(turns_at(self, column_at<WIDTH>(self.launch, self.warp).position) + self.lane * LINE_BYTES / 4);
  }

  // A warp for each position of the span waits for its entry and leaves it in `fresh`. If `stores(position)`, it also
  // adds it to the cache, where a rejected draft stays unread until its position comes again.
  template <int WIDTH, class Stores>
  static DEVICE void receive_span(Consumer& self, const u8* weights, const Box& box, Range range, Fresh& fresh,
                                  Stores stores) {
    if (u32(self.warp) >= range.span.count) return;
    constexpr int TURNS = ceil_div(KEY_DIM, 4 * LANES);  // a lane takes four dimensions at a time
    const auto dimension_of = [&](int turn) { return 4 * (turn * LANES + u32(self.lane)); };
    const auto is_plain = [&](int turn) { return 4 * (turn + 1) * LANES <= L.rank || dimension_of(turn) < L.rank; };
    const auto exists = [&](int turn) { return is_plain(turn) || dimension_of(turn) < KEY_DIM; };
    const int column = WIDTH == 1 ? 0 : (range.job << self.launch.column_bits) + self.warp;
    const u32 position = range.span.position + self.warp;
    const u32 page = range.template page_of<S.block.memory>(self, position / BLOCK_TOKENS);
    Pack<u32, 2> pairs[TURNS];
    receive(Wait::QKV, self.round, pairs,
            [&](int turn) { return Poll{exists(turn), box.words[column] + dimension_of(turn) / 2}; });

    float squares = 0;
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
      if (is_plain(turn)) squares = add_squares(squares, pairs[turn]);
    }
    const float factor = inverse_root(fmaf(lanes_sum<1, LANES>(squares), 1.0f / L.rank, S.entry_eps));
    bool is_finite = true;
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
      UNROLL for (int i = 0; i < 2; ++i) {
        u32& pair = pairs[turn].at[i];
        const u32 dimension = dimension_of(turn) + 2 * i;
        if (is_plain(turn)) {
          const u32 gains = load_constant<u32>(weights + S.entry_norm + 2 * dimension);
          pair = Half::pack(Half::low(pair) * factor * Half::low(gains), Half::high(pair) * factor * Half::high(gains));
        } else if (exists(turn)) {
          const float* turns = turns_at(self, position) + (dimension - L.rank) / 2;
          pair = Turn<L.rope_dim>::at(turns).of(Half::low(pair), Half::high(pair));
        }
      }
      is_finite &= add_squares(0, pairs[turn]) < INFINITE;
    }
    // The queries before a draft give its entry no weight, but zero times infinity is NaN. So such an entry counts as
    // zeros, and its column fails on its own.
    if (WIDTH > 1 && any_lane(!is_finite)) {
      UNROLL for (Pack<u32, 2>& some : pairs) some = {};
      shared().logits_invalid[column] = true;
    }

    u8* cached = Range::template address<S.block.memory>(self, page, position / BLOCK_TOKENS);
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
      if (!exists(turn)) continue;
      const u32 dimension = dimension_of(turn);
      reinterpret_cast<Pack<u32, 2>*>(fresh[self.warp])[dimension / 4] = pairs[turn];
      const u32 offset = (dimension / 8 * BLOCK_TOKENS + position % BLOCK_TOKENS) * VEC_BYTES + dimension % 8 * 2;
      if (stores(position)) *reinterpret_cast<Pack<u32, 2>*>(cached + offset) = pairs[turn];
    }
  }

  // Where a vec of a block's entries lies. The pass's own positions are not in the copied block yet, so they come from
  // `fresh`. So do those after them, which get no weight but could hold NaNs.
  static DEVICE const u8* find_vec(const u8* block, const Fresh& fresh, Span span, u32 position, int vec) {
    const bool is_fresh = position >= span.position;
    const u8* first = is_fresh ? reinterpret_cast<const u8*>(fresh[min(position - span.position, span.count - 1)])
                               : block + position % BLOCK_TOKENS * VEC_BYTES;
    return first + vec * (is_fresh ? VEC_BYTES : BLOCK_TOKENS * VEC_BYTES);
  }
};

}  // namespace monolane
