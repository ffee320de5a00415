// A program is blocks in a row, with repeated layers folded into loops. A block is a class with:
//   BYTES           the size of its weights
//   Scratch, Mail   the types of the shared memory (shared.cuh) and of the mail (exchange.cuh) that it uses
//   stream          lists the chunks that it reads (stream.cuh)
//   run             computes one pass, which starts with `++self.round` and ends with `add_to_residual`
//   commit          if it has recurrent state: applies the last pass's accepted drafts, unless a wide pass follows
//   remember        if it does something other than `run` while a drafter remembers (drafter.cuh). If that reads
//                   other chunks than `stream` lists, it also has `stream_remembered`
#pragma once

#include "consumer.cuh"

namespace monolane {

template <class Block>
DEVICE const u8* step_over(const u8*& weights) {
  weights += Block::BYTES;
  return weights - Block::BYTES;
}

template <int WIDTH, class Block>
DEVICE void run_next(Consumer& self, const u8*& weights) {
  self.forget_addresses();
  Block::template run<WIDTH>(self, step_over<Block>(weights));
}

// Calls `visit<Block>(its weights)` for each block of a program, for the work that only some blocks have.
template <class Program, class Visit>
DEVICE void walk(const u8* weights, Visit visit) {
  if constexpr (requires { Program::for_each(weights, visit); }) {
    Program::for_each(weights, visit);
  } else {
    visit.template operator()<Program>(weights);
  }
}

template <class... Types>
constexpr int LARGEST_BYTES = [] {
  int most = 0;
  ((most = larger(most, sizeof(Types))), ...);
  return ceil_div(most, 128) * 128;
}();

// Blocks that run one after another need the largest one's scratch and mail.
template <class... Blocks>
struct InTurn {
  using Scratch = u8[LARGEST_BYTES<typename Blocks::Scratch...>];
  using Mail = u8[LARGEST_BYTES<typename Blocks::Mail...>];
};

// Blocks in a row, COUNT times over. Their weights lie in memory in that same order.
template <int COUNT, class... Blocks>
struct Repeat : InTurn<Blocks...> {
  static constexpr long long BYTES = COUNT * (Blocks::BYTES + ...);

  template <class Reader>
  static DEVICE bool stream(Reader& reader, const u8* weights) {
    ROLLED for (int i = 0; i < COUNT; ++i) {
      if (!(Blocks::stream(reader, step_over<Blocks>(weights)) && ...)) return false;
    }
    return true;
  }

  template <int WIDTH>
  static DEVICE void run(Consumer& self, const u8* weights) {
    ROLLED for (int i = 0; i < COUNT; ++i) { (run_next<WIDTH, Blocks>(self, weights), ...); }
  }

  template <class Visit>
  static DEVICE void for_each(const u8* weights, Visit visit) {
    ROLLED for (int i = 0; i < COUNT; ++i) { (walk<Blocks>(step_over<Blocks>(weights), visit), ...); }
  }
};

// COUNT layers, of which the last starts with another block than the rest. It holds one copy of what follows that.
template <int COUNT, class First, class OtherFirst, class Rest>
struct Hybrid : InTurn<First, OtherFirst, Rest> {
  static constexpr long long BYTES = (COUNT - 1) * First::BYTES + OtherFirst::BYTES + COUNT * Rest::BYTES;

  template <class Reader>
  static DEVICE bool stream(Reader& reader, const u8* weights) {
    ROLLED for (int i = 1; i <= COUNT; ++i) {
      const bool goes_on = i < COUNT ? First::stream(reader, step_over<First>(weights))
                                     : OtherFirst::stream(reader, step_over<OtherFirst>(weights));
      if (!goes_on || !Rest::stream(reader, step_over<Rest>(weights))) return false;
    }
    return true;
  }

  template <int WIDTH>
  static DEVICE void run(Consumer& self, const u8* weights) {
    ROLLED for (int i = 1; i <= COUNT; ++i) {
      opaque_uniform(i) < COUNT ? run_next<WIDTH, First>(self, weights) : run_next<WIDTH, OtherFirst>(self, weights);
      run_next<WIDTH, Rest>(self, weights);
    }
  }

  template <class Visit>
  static DEVICE void for_each(const u8* weights, Visit visit) {
    walk<Repeat<1, Repeat<COUNT - 1, First, Rest>, OtherFirst, Rest>>(weights, visit);
  }
};

// For each of COUNT blocks, four bits that say which kind it is.
template <int COUNT, u64... WORDS>
struct Table {
  static constexpr int BLOCKS = COUNT;

  static DEVICE constexpr int kind_at(u32 block) {
    u64 word = 0;
    u32 index = 0;
    ((word = index++ == block / 16 ? WORDS : word), ...);
    return word >> block % 16 * 4 & 15;
  }
};

// Blocks in the order of a table, for a model whose layers form no simple pattern. It holds one copy of each kind.
template <class Order, class... Kinds>
struct Tabled : InTurn<Kinds...> {
  static constexpr long long BYTES = [] {
    constexpr long long KIND_BYTES[] = {Kinds::BYTES...};
    long long bytes = 0;
    for (int block = 0; block < Order::BLOCKS; ++block) bytes += KIND_BYTES[Order::kind_at(block)];
    return bytes;
  }();

  template <class Reader>
  static DEVICE bool stream(Reader& reader, const u8* weights) {
    return go_through([&]<class Kind>() INLINED { return Kind::stream(reader, step_over<Kind>(weights)); });
  }

  template <int WIDTH>
  static DEVICE void run(Consumer& self, const u8* weights) {
    go_through([&]<class Kind>() INLINED { return run_next<WIDTH, Kind>(self, weights), true; });
  }

  template <class Visit>
  static DEVICE void for_each(const u8* weights, Visit visit) {
    go_through([&]<class Kind>() INLINED { return walk<Kind>(step_over<Kind>(weights), visit), true; });
  }

 private:
  // Calls `step<Kind>()` for each block, for as long as that returns true.
  static DEVICE bool go_through(auto step) {
    ROLLED for (int block = 0; block < Order::BLOCKS; ++block) {
      if (!dispatch<Kinds...>(Order::kind_at(opaque_uniform(block)), step)) return false;
    }
    return true;
  }

  template <class First, class... Others>
  static DEVICE bool dispatch(int kind, auto& step) {
    if constexpr (sizeof...(Others) > 0) {
      if (kind > 0) return dispatch<Others...>(kind - 1, step);
    }
    return step.template operator()<First>();
  }
};

// The model, and its drafter if it has one, whose weights follow the model's.
template <class TheModel, class TheDrafter = Repeat<0, TheModel>>
struct Programs : InTurn<TheModel, TheDrafter> {
  using Model = TheModel;
  using Drafter = TheDrafter;
  static constexpr long long BYTES = Model::BYTES + Drafter::BYTES;
};

}  // namespace monolane
