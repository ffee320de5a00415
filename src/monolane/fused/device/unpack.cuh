// Turns the 32-bit words of weights/tiles.py into pairs of 16-bit weights, in the registers that feed the tensor cores.
//
// A word holds two neighbouring columns of each eight in its vec, which is what the tensor cores want from one lane.
// As in the decoding kernel, a code is dropped into the fields of a 16-bit float, where it reads as its value times a
// tiny power of two. Here the scale makes up for that at once, since there are far more sums than weights.
//
// An `Unpacker` serves one row, and gives:
//   load(address)              reads the row's scales for a group of columns
//   pair(word, eight, column)  those two weights. `column` is the first of the eight, counted within the group
//   RESTORE                    the factor that the sums still need
#pragma once

namespace monolane {

enum class Coding { PLAIN, FP8, INT8, INT4, SYMMETRIC_INT4, MXFP4, NVFP4 };

// In BF16, a scale that made up for all of the tiny power could overflow. So the weights stay smaller by this power.
constexpr int HEADROOM = BFLOAT16 ? 32 : 0;

// An FP32 scale as the sum of two 16-bit terms. It then loses nothing that matters, and each weight is rounded once.
struct SplitScale {
  u32 high;
  u32 low;

  DEVICE void set(float scale) {
    high = to_pair(scale, scale);
    const float rest = scale - to_float(u16(high));
    low = to_pair(rest, rest);
  }

  DEVICE u32 times(u32 steps) const { return fma_pairs(steps, high, multiply_pairs(steps, low)); }
};

// The sizes of a record's parts: of a code, of a row's scales, and of the FP32 factors that may end it.
template <int CODE_BITS, int SCALES = 4, int FACTORS = 0>
struct Sizes {
  static constexpr int BITS = CODE_BITS;
  static constexpr int ROW_SCALE_BYTES = SCALES;
  static constexpr int FACTOR_BYTES = FACTORS;
  static constexpr float RESTORE = 1;
};

template <Coding>
struct Unpacker;

template <>
struct Unpacker<Coding::PLAIN> : Sizes<16, 0> {
  DEVICE u32 pair(u32 word, int, int) const { return word; }
};

template <>
struct Unpacker<Coding::FP8> : Sizes<8> {
  static constexpr float RESTORE = power_of_two(HEADROOM);
  SplitScale scale;

  DEVICE void load(u32 address) {
    constexpr float FACTOR = power_of_two(EXPONENT_BIAS - 7 - HEADROOM);
    scale.set(as_float(load_word(address)) * FACTOR);
  }

  DEVICE u32 pair(u32 word, int eight, int) const {
    constexpr int SHIFT = MANTISSA_BITS - 3;
    const u32 widened = pick_bytes(word, 0, eight ? 0xb391 : 0xa280);
    return scale.times(widened << SHIFT & (0x8000 | 0x7f << SHIFT) * BOTH_HALVES);
  }
};

// Eight bits do not fit BF16's mantissa. So a code goes to the end of an FP32 whose last place is worth 1.
template <>
struct Unpacker<Coding::INT8> : Sizes<8> {
  static constexpr u32 WHOLE = 0x4b000000;
  float scale;
  float zero;

  DEVICE void load(u32 address) {
    const u32 scale_word = load_word(address);
    scale = as_float(scale_word & ~255u);
    zero = as_float((scale_word & 255) | WHOLE);
  }

  DEVICE u32 pair(u32 word, int eight, int) const {
    const auto weight = [&](int byte) { return (as_float(pick_bytes(word, WHOLE, 0x7440 + byte)) - zero) * scale; };
    return to_pair(weight(eight), weight(2 + eight));
  }
};

// The code and the zero point each go to the end of a float whose last place is worth 1.
template <>
struct Unpacker<Coding::INT4> : Sizes<4> {
  static constexpr u32 WHOLE = ((EXPONENT_BIAS + MANTISSA_BITS) << MANTISSA_BITS) * BOTH_HALVES;
  SplitScale scale;
  u32 zero;

  DEVICE void load(u32 address) {
    const u32 scale_word = load_word(address);
    scale.set(as_float(scale_word & ~15u));
    zero = (scale_word & 15) * BOTH_HALVES | WHOLE;
  }

  DEVICE u32 pair(u32 word, int eight, int) const {
    return scale.times(subtract_pairs((word >> 4 * eight & 15 * BOTH_HALVES) | WHOLE, zero));
  }
};

// The scale is a BF16, so in that type one product rounds a weight as a dequantised checkpoint has it.
template <>
struct Unpacker<Coding::SYMMETRIC_INT4> : Sizes<4, 2> {
  static constexpr u32 WHOLE = Unpacker<Coding::INT4>::WHOLE;
  SplitScale scale;

  DEVICE void load(u32 address) { scale.set(as_float(load_word(address & ~3u) >> address % 4 * 8 << 16)); }

  DEVICE u32 pair(u32 word, int eight, int) const {
    const u32 steps = subtract_pairs((word >> 4 * eight & 15 * BOTH_HALVES) | WHOLE, 8 * BOTH_HALVES | WHOLE);
    return BFLOAT16 ? multiply_pairs(steps, scale.high) : scale.times(steps);
  }
};

// Three E2M1 codes of each 16 bits lie as BF16 wants them, three places apart. One product moves the fourth's bits
// there.
DEVICE u32 tiny_e2m1(u32 word, int eight) {
  constexpr u32 SIGNS = 0x8000 * BOTH_HALVES;
  constexpr u32 SIZES = 0x01c0 * BOTH_HALVES;
  const u32 placed = eight < 3 ? word << 3 * eight : (word >> 10 & 0x1b * BOTH_HALVES) * (1 << 3 | 1 << 8 | 1 << 14);
  return (placed & SIGNS) | (placed & SIZES) << (MANTISSA_BITS - 7);
}

template <>
struct Unpacker<Coding::MXFP4> : Sizes<4> {
  static constexpr float RESTORE = power_of_two(HEADROOM);
  u32 exponents;

  DEVICE void load(u32 address) { exponents = load_word(address); }

  DEVICE u32 pair(u32 word, int eight, int column) const {
    const int exponent = pick_bytes(exponents, 0, 0x4440 + column / 32);
    if constexpr (BFLOAT16) {
      const int raised = smaller(exponent + (EXPONENT_BIAS - 1 - HEADROOM), 255);
      return multiply_pairs(tiny_e2m1(word, eight), raised * (BOTH_HALVES << MANTISSA_BITS));
    } else {
      const float power = as_float(exponent << 23);
      return multiply_pairs(multiply_pairs(tiny_e2m1(word, eight), to_pair(0x1p14f, 0x1p14f)), to_pair(power, power));
    }
  }
};

// A block's scale is an FP16's bits 7 to 14, and its product with a code is exact. The tensor's factor goes on the
// sums.
template <>
struct Unpacker<Coding::NVFP4> : Sizes<4, 8, 16> {
  static constexpr float RESTORE = power_of_two(HEADROOM);
  u32 scales[2];

  DEVICE void load(u32 address) {
    scales[0] = load_word(address);
    scales[1] = load_word(address + 4);
  }

  DEVICE u32 pair(u32 word, int eight, int column) const {
    const u32 scale = pick_bytes(scales[column / 64], 0, 0x4040 + column / 16 % 4 * 0x101) << 7;
    if constexpr (BFLOAT16) {
      constexpr float FACTOR = power_of_two(EXPONENT_BIAS - 1 - HEADROOM);
      const float raised = fp16_to_float(u16(scale)) * FACTOR;
      return multiply_pairs(tiny_e2m1(word, eight), to_pair(raised, raised));
    } else {
      return multiply_pairs(multiply_pairs(tiny_e2m1(word, eight), to_pair(0x1p14f, 0x1p14f)), scale);
    }
  }
};

}  // namespace monolane
