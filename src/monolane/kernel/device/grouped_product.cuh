// A block-diagonal product: the matrix's rows come in equal groups, and each group has an input of its own. An SM takes
// tiles of one group only, so it gathers only that group's input.
#pragma once

#include "matvec.cuh"

namespace monolane {

// The groups' inputs, one after another, each laid out as in a `VectorBox`. Few SMs read each, so it has no replicas.
template <int GROUPS, int VALUES>
struct GroupedBox {
  alignas(128) u64 words[COLUMNS * GROUPS * VALUES / 2];

  // What a product takes in place of a box.
  struct Input {
    const u64* words;

    template <int WIDTH>
    DEVICE const u64* nearest() const {
      return words;
    }
  };

  template <int WIDTH>
  DEVICE Input input_of(u32 group) const {
    return {words + group * (WIDTH * VALUES / 2)};
  }

  template <int WIDTH>
  DEVICE void send(int column, u32 group, u32 index, u32 pair, u32 tag) {
    monolane::send(words + word_of<WIDTH>(column, group * VALUES + index), pair, tag);
  }
};

// `P` has the rows of all groups, and the columns of one.
template <Projection P, int GROUPS>
class GroupedProduct {
 public:
  template <class Reader>
  static DEVICE void stream(Reader& reader, const u8* weights) {
    for_each_group(opaque_uniform(sm_index()), [&](u32, Deal deal) { Tiling<P>::stream(reader, weights, deal); });
  }

  // All consumers call `input_of(group)`, which gives a box for `Matvec`. An `Output` counts the rows of all groups.
  template <int WIDTH, class InputOf, class Finish>
  static DEVICE void run(Consumer& self, Phase phase, const u8* weights, InputOf input_of, Finish finish) {
    const auto bias = [&](u32 row) { return load_value<P.bias>(weights, row); };
    for_each_group(opaque_uniform(sm_index()), [&](u32 group, Deal deal) {
      Matvec<P, WIDTH>::run(self, phase, weights, input_of(group), self.round, finish, bias, deal);
    });
  }

 private:
  static_assert(P.rows % (GROUPS * P.tile_rows) == 0, "no tile has rows of two groups");
  static constexpr int GROUP_TILES = P.rows / GROUPS / P.tile_rows;
  static constexpr int MOST_TILES = ceil_div(GROUP_TILES, larger(SMS / GROUPS, 1));  // of one group, on one SM
  static constexpr u32 GROUP_SMS = ceil_div(GROUP_TILES, MOST_TILES);

  template <class Visit>
  static DEVICE void for_each_group(u32 sm, Visit visit) {
    ROLLED for (u32 share = sm; share < GROUPS * GROUP_SMS; share += SMS) {
      const u32 group = share / GROUP_SMS;
      const u32 member = share % GROUP_SMS;
      const int tiles = (GROUP_TILES + GROUP_SMS - 1 - member) / GROUP_SMS;
      visit(group, Deal{int(group * GROUP_TILES + member), GROUP_SMS, tiles, P.rows});
      if (GROUPS <= SMS) break;  // so that nothing is kept in registers for another turn
    }
  }
};

}  // namespace monolane
