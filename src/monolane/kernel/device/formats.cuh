// Weight formats. Unpacking sets the pace of a quantised model, so it is masks and shifts alone: a code, dropped into
// a 16-bit float whose other bits are zero, reads as its value times a tiny power of two, subnormals included. That
// factor, the zero point and the scale are dealt with once a group, on the FP32 sums. weights/tiles.py has the
// twins.
//
// A word holds one row's codes for the columns 2 (lane % 4) and the next of each eight in its vec. A format gives:
//   unpack(word, eight)          that pair of weights
//   eight_of(step, half)         which eights of the warp's columns a step multiplies
//   total(even, odd, ones, ...)  a group's sum, from those of its even steps, its odd steps, and its bare inputs
//   SCALES                       how many scales a group's scale word holds
//   ScaleWord                    its type
//   SCALE_ROWS                   how many rows share that word
//   ZERO_POINTS                  whether `total` needs the sum of the bare inputs
//   ONES_FACTOR                  by which it wants that sum multiplied
//   BLOCK_SCALES                 whether each step's weights are also multiplied by a scale of their own
//   CHAINS                       2, or 1 if all steps count as even
//   RESTORE                      the factor that is left over
#pragma once

#include "shared.cuh"

namespace monolane {

constexpr int EXPONENT_BIAS = (1 << (14 - Half::MANTISSA_BITS)) - 1;

// BF16's smallest numbers are also FP32's, so the inputs are raised by this power of two, or products would vanish.
constexpr int INPUT_EXPONENT = EXPONENT_BIAS == 127 ? 64 : 0;
constexpr u32 INPUT_FACTORS = (u32(EXPONENT_BIAS + INPUT_EXPONENT) << Half::MANTISSA_BITS) * 0x10001;

DEVICE constexpr float power_of_two(int exponent) { return exponent == 0 ? 1 : 2 * power_of_two(exponent - 1); }

enum class Coding { PLAIN, FP8, INT8, INT4, SYMMETRIC_INT4, MXFP4, NVFP4 };

template <Coding>
struct Format;

template <>
struct Format<Coding::PLAIN> {
  using ScaleWord = u32;
  static constexpr int BITS = 16;
  static constexpr int SCALES = 1;
  static constexpr int CHAINS = 2;
  static constexpr int SCALE_ROWS = 1;
  static constexpr bool ZERO_POINTS = false;
  static constexpr float ONES_FACTOR = 1;
  static constexpr bool BLOCK_SCALES = false;

  static DEVICE constexpr int eight_of(int step, int half) { return 2 * step + half; }
  static DEVICE u32 unpack(u32 word, int eight) { return word; }
};

// E4M3: a sign, then seven bits that go where the exponent meets the mantissa.
template <>
struct Format<Coding::FP8> : Format<Coding::PLAIN> {
  static constexpr int BITS = 8;
  static constexpr float RESTORE = power_of_two(EXPONENT_BIAS - 7 - INPUT_EXPONENT);

  static DEVICE u32 unpack(u32 word, int eight) {
    constexpr int SHIFT = Half::MANTISSA_BITS - 3;
    return widen_signed_bytes(word, eight) << SHIFT & (0x8000 | 0x7f << SHIFT) * 0x10001u;
  }

  static DEVICE float total(float even, float odd, float, u32 scale_word, int, float sum) {
    return fmaf(even + odd, as_float(scale_word), sum);
  }
};

// A byte fills BF16's mantissa and the last bit of its exponent. That is still linear, since the first normal numbers
// are as far apart as the subnormal ones. The scale carries the zero point in its lowest bits.
template <>
struct Format<Coding::INT8> : Format<Coding::PLAIN> {
  static constexpr int BITS = 8;
  static constexpr bool ZERO_POINTS = true;
  static constexpr float RESTORE = power_of_two(EXPONENT_BIAS - 1 + Half::MANTISSA_BITS - INPUT_EXPONENT);

  static DEVICE u32 unpack(u32 word, int eight) { return word >> 8 * eight & 0x00ff00ff; }

  static DEVICE float total(float even, float odd, float ones, u32 scale_word, int, float sum) {
    return add_group<BITS>(even + odd, ones, scale_word, sum);
  }

 protected:
  template <int ZERO_BITS>
  static DEVICE float add_group(float products, float ones, u32 scale_word, float sum) {
    constexpr float WHOLE = 0x1p23f;  // a float whose last place is worth 1
    const u32 scale = scale_word & ~0u << ZERO_BITS;
    const float minus_zero = WHOLE - as_float(as_bits(WHOLE) | (scale_word ^ scale));
    return fmaf(fmaf(ones, minus_zero, products), as_float(scale), sum);
  }
};

// Even steps take the low nibbles of a word's bytes and odd steps the high ones, where they are: 16 times too large.
template <>
struct Format<Coding::INT4> : Format<Coding::INT8> {
  static constexpr int BITS = 4;

  static DEVICE constexpr int eight_of(int step, int half) { return step / 2 * 4 + 2 * half + step % 2; }
  static DEVICE u32 unpack(u32 word, int eight) { return word >> eight / 2 * 8 & 0x000f000f << eight % 2 * 4; }

  static DEVICE float total(float even, float odd, float ones, u32 scale_word, int, float sum) {
    return add_group<BITS>(fmaf(odd, 1.0f / 16, even), ones, scale_word, sum);
  }
};

// The zero point is always 8, and the scale is a BF16.
template <>
struct Format<Coding::SYMMETRIC_INT4> : Format<Coding::INT4> {
  using ScaleWord = u16;
  // Taken once for all tiles. It also moves each sum out of the four registers that the tensor core gave it.
  static constexpr float ONES_FACTOR = -8;

  static DEVICE float total(float even, float odd, float ones, u32 scale_word, int, float sum) {
    return fmaf(fmaf(odd, 1.0f / 16, even) + ones, as_float(scale_word << 16), sum);
  }
};

// E2M1: a sign, then three bits that go where the exponent meets the mantissa. Three codes of each 16 bits lie as BF16
// wants them, three places apart. The fourth fills the gaps, and one product moves its bits to their places. The scale
// word is four bare exponents, for 32 columns each.
template <>
struct Format<Coding::MXFP4> : Format<Coding::PLAIN> {
  static constexpr int BITS = 4;
  static constexpr int SCALES = 4;
  static constexpr int CHAINS = 1;
  static constexpr float RESTORE = power_of_two(EXPONENT_BIAS - 1 - INPUT_EXPONENT);

  static DEVICE u32 unpack(u32 word, int eight) {
    constexpr u32 SIGNS = 0x80008000;
    constexpr u32 SIZES = 0x01c001c0;
    const u32 placed = eight < 3 ? word << 3 * eight : (word >> 10 & 0x001b001b) * (1 << 3 | 1 << 8 | 1 << 14);
    return (placed & SIGNS) | (placed & SIZES) << (Half::MANTISSA_BITS - 7);
  }

  static DEVICE float total(float even, float, float, u32 scale_word, int which, float sum) {
    return fmaf(even, as_float((scale_word >> 8 * which & 0xff) << 23), sum);
  }
};

// MXFP4's codes, with a scale for each step: a byte that is an FP16's exponent and three bits of its mantissa. A code
// times that is exact in 16 bits, so the weights are multiplied, two at a time. The scale word is the tensor's factor.
template <>
struct Format<Coding::NVFP4> : Format<Coding::MXFP4> {
  static constexpr int SCALES = 1;
  static constexpr int CHAINS = 2;
  static constexpr bool BLOCK_SCALES = true;
  static constexpr int SCALE_ROWS = 4;
  static constexpr float RESTORE = power_of_two(15 - 1) / power_of_two(INPUT_EXPONENT);  // FP16's bias less E2M1's

  // One of a word's four scales, in both halves. BF16 has three more bits of exponent. With those set, a scale is too
  // large by as much as a code is smaller there than in FP16.
  static DEVICE u32 block_scale(u32 word, int which) {
    constexpr int PLACE = Half::MANTISSA_BITS - 3;
    constexpr u32 HIGH_BITS = (0x7fff >> PLACE & ~0xff) * 0x10001u << PLACE;
    const u32 bytes = word & 0x00ff00ff << which % 2 * 8;
    return in_both_halves((which % 2 == 0 ? bytes << PLACE : bytes >> (8 - PLACE)) + HIGH_BITS, which / 2);
  }

  static DEVICE float total(float even, float odd, float, u32 scale_word, int, float sum) {
    return fmaf(even + odd, as_float(scale_word), sum);
  }
};

}  // namespace monolane
