// Attention over the few keys that an indexer chose, which may lie anywhere in the cache.
//
// A query's keys are cut into splits of 64, and one SM takes a split for the heads that share a KV head. The addresses
// are known too late for the stream, so its warps load the keys and values themselves, straight into the tensor core's
// operands. For the scores each warp takes eight keys, and for the sums 32 dimensions. A column never shares this work
// with another, so its bits are the same in any pass.
#pragma once

#include "heads.cuh"

namespace monolane {

// One SM's share of one column's attention.
struct KeySplit {
  int column;
  Column owner;
  u32 kv_head;
  u32 first_head;  // of up to 16 among those of the KV head
  u32 number;
  u32 keys;  // of all the column's splits
};

// `S` has the fields of an `AttentionSpec`. A query has at most MOST_KEYS keys.
template <auto S, int MOST_KEYS>
class ChosenKeys {
  static constexpr AttentionShape A = S.shape;
  static constexpr int GROUP = A.heads / A.kv_heads;
  static constexpr int TILE_HEADS = smaller(GROUP, TILE_ROWS);
  static constexpr int GROUP_TILES = ceil_div(GROUP, TILE_ROWS);
  static constexpr int OWN_HEADS = TILE_HEADS > 8 ? LANE_ROWS : 1;  // of a lane's rows, those that can hold a head
  static constexpr int VECS = A.head_dim / 8;
  static constexpr int TURNS = ceil_div(VECS, 4);  // in which four lanes go through a key's vecs
  static constexpr int SPLIT_KEYS = 8 * WARPS;
  static constexpr int LANE_KEYS = SPLIT_KEYS / 4;  // a lane has every fourth key's weight and value
  static constexpr int SPLITS = ceil_div(MOST_KEYS, SPLIT_KEYS);
  static constexpr int PAGE_BLOCKS = A.page_tokens / BLOCK_TOKENS;
  static constexpr int BLOCK_VECS = 2 * VECS * BLOCK_TOKENS;
  static constexpr u32 FRESH = -COLUMNS;  // a place from here on is an index into the span, whose keys are in no page
  static_assert(TURNS <= WARPS && VECS <= LANES);

 public:
  // The spare values spread the rows over the banks.
  struct Scratch {
    alignas(16) u32 places[4][LANE_KEYS];  // of each key's first vec in the layer
    Vec queries[TILE_HEADS][4 * TURNS + 4];
    Vec fresh[COLUMNS][2][VECS];  // the keys and values of a span
    alignas(16) float scores[TILE_HEADS][4][LANE_KEYS + 4];
  };

  struct Mail {
    VectorBox<A.heads * A.head_dim> attended;
    alignas(128) u64 qkv[COLUMNS][(2 * A.heads + 2 * A.kv_heads) * A.head_dim / 2];
    // A split's output in 16 bits, as if it had all the keys; then its peak and its total.
    alignas(128) u64 partials[COLUMNS][A.heads][SPLITS][A.head_dim / 2 + 2];
  };

  // Calls `visit(KeySplit)` for this SM's splits. `keys_at(position)` is how many keys a query has. The deal starts at
  // the last SM, which has the fewest tiles of weights.
  template <int WIDTH>
  static DEVICE void for_each_split(const Consumer& self, auto keys_at, auto visit) {
    constexpr u32 TILES = A.kv_heads * GROUP_TILES;
    u32 share = SMS - 1 - sm_index();
    ROLLED for (int column = 0; column < WIDTH; ++column) {
      const Column owner = column_at<WIDTH>(self.launch, column);
      const u32 keys = uniform(owner.live ? keys_at(owner.position) : 0);
      const u32 shares = splits_of(keys) * TILES;
      ROLLED for (; share < shares; share += SMS) {
        const u32 tile = share % TILES;
        visit(KeySplit{column, owner, tile / GROUP_TILES, tile % GROUP_TILES * TILE_ROWS, share / TILES, keys});
      }
      share -= shares;
    }
  }

  // Whole warps call `position_of(key)`, with the numbers of the column's keys. Positions rise with those numbers, and
  // lie beyond the query's own where there is no such key.
  static DEVICE void attend(Consumer& self, const u8* weights, const KeySplit& split, Mail& mail, Scratch& room,
                            auto position_of) {
    sync_consumers();  // everyone is done with the room
    if (self.warp < SPLIT_KEYS / LANES) {
      const u32 position = position_of(split.number * SPLIT_KEYS + self.thread());
      const u32 first_fresh = split.owner.position - split.owner.index;
      room.places[self.thread() % 4][self.thread() / 4] = position < first_fresh
                                                              ? place_of(self, split, position)
                                                              : FRESH + min(position - first_fresh, split.owner.index);
    }
    sync_consumers();
    self.mark_wait(Phase::ATTENTION);

    const bool is_last = split.number + 1 == splits_of(split.keys);
    const bool has_fresh = any_lane(is_last || room.places[3][LANE_KEYS - 1] >= FRESH);
    Operands operands = load_cached(self, room);
    receive_heads(self, weights, split, has_fresh, mail, room);
    sync_consumers();
    if (has_fresh) take_fresh(self, room, operands);
    score(self, split, operands, room);
    sync_consumers();
    if (self.warp < TURNS) sum_values(self, split, operands, mail, room);
    if (is_last && split.first_head == 0) store_own(self, split, room);
    self.mark_work(Phase::ATTENTION);
  }

  // For a drafter that remembers: adds one KV head of a column to the cache, and attends to nothing.
  static DEVICE void store(Consumer& self, const u8* weights, int column, u32 kv_head, Mail& mail, Scratch& room) {
    const Column owner = column_at<COLUMNS>(self.launch, column);
    const KeySplit no_queries{column, {owner.job, 0, owner.position, true}, kv_head, GROUP};
    sync_consumers();  // everyone is done with the room
    receive_heads(self, weights, no_queries, true, mail, room);
    sync_consumers();
    store_own(self, no_queries, room);
  }

  // All warps of the GPU share this. A team of lanes takes four dimensions of one head, and a few splits a lane.
  template <int WIDTH>
  static DEVICE void merge(Consumer& self, Mail& mail, auto keys_at) {
    constexpr int TEAM = larger(next_power_of_two(ceil_div(SPLITS, 5)), 2);
    constexpr int OWN = ceil_div(SPLITS, TEAM);
    constexpr u32 WARP_VALUES = 4 * LANES / TEAM;
    constexpr u32 VALUES = A.heads * A.head_dim;
    static_assert(TEAM <= LANES);
    ROLLED for (u32 first = WARP_VALUES * (self.warp * SMS + SMS - 1 - sm_index()); first < WIDTH * VALUES;
                first += WARP_VALUES * WARPS * SMS) {
      const u32 column = (first + self.lane / TEAM * 4) / VALUES;
      const u32 index = (first + self.lane / TEAM * 4) % VALUES;
      const Column owner = column_at<WIDTH>(self.launch, column % WIDTH);
      const u32 splits = column < WIDTH && owner.live ? splits_of(keys_at(owner.position)) : 0;
      if (!any_lane(splits > 0)) continue;

      const u32 member = self.lane % TEAM;
      const auto& partials = mail.partials[column % WIDTH][index / A.head_dim];
      Pack<u32, 2> words[2 * OWN + 1];  // each split's four values and then its peak and total; and last the gates
      receive(Wait::PARTIALS, self.round, words, [&](int i) {
        if (i == 2 * OWN) return Poll{splits > 0, mail.qkv[column % WIDTH] + (FIRST_GATE * A.head_dim + index) / 2};
        const u32 split = i / 2 * TEAM + member;
        return Poll{split < splits,
                    partials[0] + split * (A.head_dim / 2 + 2) + (i % 2 == 0 ? index % A.head_dim : A.head_dim) / 2};
      });
      self.mark_wait(Phase::MERGE);

      const auto peak_of = [&](int i) {
        return i * TEAM + member < splits ? as_float(words[2 * i + 1].at[0]) : NO_PEAK;
      };
      float peak = NO_PEAK;
      UNROLL for (int i = 0; i < OWN; ++i) peak = fmaxf(peak, peak_of(i));
      peak = lanes_max<1, TEAM>(peak);
      Four sums = {};
      float total = 0;
      UNROLL for (int i = 0; i < OWN; ++i) {
        const float share = fast_exp2(peak_of(i) - peak) * as_float(words[2 * i + 1].at[1]);
        total += share;
        UNROLL for (int k = 0; k < 4; ++k) sums.at[k] = fmaf(share, widen(words[2 * i]).at[k], sums.at[k]);
      }
      total = lanes_sum<1, TEAM>(total);
      UNROLL for (int k = 0; k < 4; ++k) {
        sums.at[k] = fast_divide(lanes_sum<1, TEAM>(sums.at[k]), total) * sigmoid(widen(words[2 * OWN]).at[k]);
      }
      const Pack<u32, 2> pairs = narrowed(sums);
      if (splits > 0 && member < 2)
        send<WIDTH>(mail.attended, column, index + 2 * member, member == 0 ? pairs.at[0] : pairs.at[1], self.round);
      self.mark_work(Phase::MERGE);
    }
  }

 private:
  static constexpr int FIRST_GATE = A.heads + 2 * A.kv_heads;

  // The dimensions and the keys are in another order than the tensor core's, but in the same on both sides.
  struct Operands {
    Vec key[TURNS];                  // every fourth vec of one key
    Pack<u32, 2> values[LANE_KEYS];  // four dimensions of every fourth value
  };

  static DEVICE u32 splits_of(u32 keys) { return (keys + SPLIT_KEYS - 1) / SPLIT_KEYS; }
  static DEVICE u32 heads_of(const KeySplit& split) { return min(GROUP - split.first_head, u32(TILE_HEADS)); }
  static DEVICE u32 head_of(const KeySplit& split, u32 row) { return split.kv_head * GROUP + split.first_head + row; }

  static DEVICE Vec* layer(const Consumer& self) {
    return reinterpret_cast<Vec*>(self.memory.address<S.block.memory>(self.launch, 0, 0));
  }

  static DEVICE u32 place_of(const Consumer& self, const KeySplit& split, u32 position) {
    const int* table = self.memory.page_table<S.block.memory>(self.launch.jobs[split.owner.job]);
    const u32 page = load_constant<int>(table + position / A.page_tokens) * A.kv_heads + split.kv_head;
    return (page * PAGE_BLOCKS + position % A.page_tokens / BLOCK_TOKENS) * BLOCK_VECS + position % BLOCK_TOKENS;
  }

  // A lane beyond the head's end repeats its last vec. For the keys, that meets a query's zeros.
  static DEVICE u32 key_vec(const Consumer& self, int turn) { return min(4 * turn + self.lane % 4, VECS - 1); }
  static DEVICE u32 value_four(const Consumer& self) {
    return min(8 * self.warp + self.operand_lane() / 4, 2 * VECS - 1);
  }

  static DEVICE u32 key_place(const Consumer& self, const Scratch& room) {
    const u32 key = 8 * self.warp + self.operand_lane() / 4;
    return room.places[key % 4][key / 4];
  }

  // For a key that is not in the pages yet, this loads the layer's first key, which `take_fresh` then replaces.
  static DEVICE Operands load_cached(const Consumer& self, const Scratch& room) {
    const auto cached = [&](u32 place) { return layer(self) + (place < FRESH ? place : 0); };
    Operands operands;
    const Vec* key = cached(key_place(self, room));
    UNROLL for (int turn = 0; turn < TURNS; ++turn) { operands.key[turn] = key[key_vec(self, turn) * BLOCK_TOKENS]; }
    const u32 offset = (VECS + value_four(self) / 2) * BLOCK_TOKENS * VEC_BYTES + value_four(self) % 2 * 8;
    UNROLL for (int i = 0; i < LANE_KEYS; ++i) {
      const u8* first = reinterpret_cast<const u8*>(cached(room.places[self.lane % 4][i]));
      operands.values[i] = *reinterpret_cast<const Pack<u32, 2>*>(first + offset);
    }
    return operands;
  }

  static DEVICE void take_fresh(const Consumer& self, const Scratch& room, Operands& operands) {
    const u32 own = key_place(self, room);
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
      if (own >= FRESH) operands.key[turn] = room.fresh[own - FRESH][0][key_vec(self, turn)];
    }
    UNROLL for (int i = 0; i < LANE_KEYS; ++i) {
      const u32 place = room.places[self.lane % 4][i];
      const auto* fours = reinterpret_cast<const Pack<u32, 2>*>(room.fresh[place % COLUMNS][1]);
      if (place >= FRESH) operands.values[i] = fours[value_four(self)];
    }
  }

  // The split's queries, and then the span's keys and values in turn, up to the column's own. A warp takes each.
  static DEVICE void receive_heads(Consumer& self, const u8* weights, const KeySplit& split, bool has_fresh, Mail& mail,
                                   Scratch& room) {
    constexpr int AT_ONCE = MANY_REGISTERS ? 2 : 1;
    const u32 queries = heads_of(split);
    const u32 rows = uniform(queries + (has_fresh ? 2 * (split.owner.index + 1) : 0));
    const bool active = self.lane < VECS;
    const u32 dimension = active ? 4 * self.lane : 0;
    ROLLED for (u32 first = self.warp; first < rows; first += AT_ONCE * WARPS) {
      const auto row_at = [&](int i) { return min(first + i * WARPS, rows - 1); };
      const auto age_at = [&](int i) {
        return row_at(i) < queries ? 0 : split.owner.index - (row_at(i) - queries) / 2;
      };
      const auto head_at = [&](int i) {
        const u32 row = row_at(i);
        return row < queries ? head_of(split, row) : A.heads + (row - queries) % 2 * A.kv_heads + split.kv_head;
      };
      HeadFactors factors[AT_ONCE];
      UNROLL for (int i = 0; i < AT_ONCE; ++i) {
        const float* rope = self.launch.ropes[S.rope] + u64(split.owner.position - age_at(i)) * A.head_dim;
        const u8* norm = weights + (row_at(i) < queries ? S.q_norm : S.k_norm);
        factors[i] = HeadFactors::load<A.head_dim, true>(rope + dimension, norm + 2 * dimension);
      }
      Pack<u32, 2> pairs[2 * AT_ONCE];
      receive(Wait::QKV, self.round, pairs, [&](int i) {
        const u32 value = head_at(i / 2) * A.head_dim + i % 2 * (A.head_dim / 2) + dimension;
        return Poll{active && first + i / 2 * WARPS < rows, mail.qkv[split.column - age_at(i / 2)] + value / 2};
      });
      UNROLL for (int i = 0; i < AT_ONCE; ++i) {
        const u32 row = row_at(i);
        const auto turned =
            factors[i].template apply<A.head_dim, LANES, true>(pairs[2 * i], pairs[2 * i + 1], S.qkv.eps);
        Vec* to = row < queries ? room.queries[row] : room.fresh[(row - queries) / 2][(row - queries) % 2];
        UNROLL for (int half = 0; half < 2; ++half) {
          const Pack<u32, 2> four = head_at(i) < A.heads + A.kv_heads ? narrowed(turned.at[half]) : pairs[2 * i + half];
          if (active && first + i * WARPS < rows) reinterpret_cast<Pack<u32, 2>*>(to)[half * VECS + self.lane] = four;
        }
      }
    }
  }

  // The head in one of a lane's rows of a tile. Rows that have none repeat the last, and their results are dropped.
  static DEVICE u32 row_of(const Consumer& self, const KeySplit& split, int i) {
    return min(u32(self.lane / 4 + 8 * i), heads_of(split) - 1);
  }
  static DEVICE bool has_row(const Consumer& self, const KeySplit& split, int i) {
    return self.lane / 4 + 8 * i < heads_of(split);
  }

  // Heads are the tensor core's 16 rows, and the warp's keys its columns.
  static DEVICE void score(const Consumer& self, const KeySplit& split, const Operands& operands, Scratch& room) {
    Sums chains[2] = {};
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
      Tile tiles[2] = {};
      UNROLL for (int i = 0; i < OWN_HEADS; ++i) {
        const bool exists = VECS % 4 == 0 || 4 * turn + self.lane % 4 < VECS;
        const Vec query = exists ? room.queries[row_of(self, split, i)][4 * turn + self.lane % 4] : Vec{};
        UNROLL for (int word = 0; word < 4; ++word) tiles[word / 2].at[word % 2 * LANE_ROWS + i] = query.at[word];
      }
      const Vec& key = operands.key[turn];
      UNROLL for (int step = 0; step < 2; ++step) {
        Half::accumulate(chains[step], tiles[step], {key.at[2 * step], key.at[2 * step + 1]});
      }
    }
    UNROLL for (int i = 0; i < 2 * OWN_HEADS; ++i) {
      const u32 key = 8 * self.warp + self.lane % 4 * 2 + i % 2;
      const bool is_seen = split.number * SPLIT_KEYS + key < split.keys;
      const float score = is_seen ? (chains[0].at[i] + chains[1].at[i]) * S.scale : -INFINITE;
      if (has_row(self, split, i / 2)) room.scores[row_of(self, split, i / 2)][key % 4][key / 4] = score;
    }
  }

  // Heads are the rows again. Each of four products has every fourth of the warp's dimensions for its columns.
  static DEVICE void sum_values(const Consumer& self, const KeySplit& split, const Operands& operands, Mail& mail,
                                const Scratch& room) {
    Tile shares[LANE_KEYS / 4] = {};
    float peaks[OWN_HEADS];
    float totals[OWN_HEADS];
    UNROLL for (int i = 0; i < OWN_HEADS; ++i) {
      auto scores =
          *reinterpret_cast<const Pack<float, LANE_KEYS>*>(room.scores[row_of(self, split, i)][self.lane % 4]);
      float peak = NO_PEAK;
      UNROLL for (const float score : scores.at) peak = fmaxf(peak, score);
      peaks[i] = lanes_max<1, 4>(peak);
      float total = 0;
      UNROLL for (float& score : scores.at) total += score = fast_exp2(score - peaks[i]);
      totals[i] = lanes_sum<1, 4>(total);
      UNROLL for (int key = 0; key < LANE_KEYS; key += 2) {
        shares[key / 4].at[key / 2 % 2 * LANE_ROWS + i] = Half::pack(scores.at[key], scores.at[key + 1]);
      }
    }
    Sums sums[4] = {};
    UNROLL for (int step = 0; step < LANE_KEYS / 4; ++step) {
      UNROLL for (int dimension = 0; dimension < 4; ++dimension) {
        const auto pair = [&](int key) {
          const u32 first = operands.values[key].at[dimension / 2];
          const u32 second = operands.values[key + 1].at[dimension / 2];
          return dimension % 2 == 0 ? (first & 0xffff) | second << 16 : first >> 16 | (second & 0xffff0000);
        };
        Half::accumulate(sums[dimension], shares[step], {pair(4 * step), pair(4 * step + 2)});
      }
    }
    const u32 vec = 4 * self.warp + self.lane % 4;
    UNROLL for (int i = 0; i < OWN_HEADS; ++i) {
      u64* words = mail.partials[split.column][head_of(split, row_of(self, split, i))][split.number];
      const auto value = [&](int k) { return fast_divide(sums[k % 4].at[2 * i + k / 4], totals[i]); };
      const bool exists = has_row(self, split, i) && vec < VECS;
      UNROLL for (int k = 0; k < 4; ++k) {
        if (exists) send(words + 4 * vec + k, Half::pack(value(2 * k), value(2 * k + 1)), self.round);
      }
      if (exists && vec < 2) send(words + A.head_dim / 2 + vec, as_bits(vec == 0 ? peaks[i] : totals[i]), self.round);
    }
  }

  // Adds the column's own key and value to the cache. A rejected draft's stay there unread until they are overwritten.
  static DEVICE void store_own(const Consumer& self, const KeySplit& split, const Scratch& room) {
    const u32 vec = CONSUMERS - 1 - self.thread();
    if (vec >= 2 * VECS) return;
    layer(self)[place_of(self, split, split.owner.position) + vec * BLOCK_TOKENS] =
        room.fresh[split.owner.index][vec / VECS][vec % VECS];
  }
};

}  // namespace monolane
