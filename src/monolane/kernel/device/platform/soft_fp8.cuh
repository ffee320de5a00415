// The FP8 conversions of nvidia.cuh, for cards that have no instruction for E4M3: Ampere, and CDNA3. They give the same
// bits as the instructions, except that the code of NaN widens to 480.
#pragma once

namespace monolane {

DEVICE u32 to_fp8(float value) {
  constexpr float LARGEST = 448;
  constexpr float SMALLEST_NORMAL = 0x1p-6f;
  constexpr float LAST_PLACE_OF_SUBNORMALS = 0x1p14f;  // a float whose last place is worth as much as theirs
  const u32 bits = as_bits(fminf(as_float(as_bits(value) & 0x7fffffff), LARGEST));
  const u32 normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3);
  const u32 subnormal = as_bits(as_float(bits) + LAST_PLACE_OF_SUBNORMALS) & 0xf;
  if (value != value) return 0x7f;
  return (as_bits(value) >> 24 & 0x80) | (as_float(bits) < SMALLEST_NORMAL ? subnormal : normal);
}

DEVICE u32 pack_fp8(const float (&four)[4]) {
  return to_fp8(four[0]) | to_fp8(four[1]) << 8 | to_fp8(four[2]) << 16 | to_fp8(four[3]) << 24;
}

// A code that is dropped into the fields of an FP16 reads as a 256th of its value, subnormals included.
DEVICE Pack<u32, 2> widen_fp8(u32 word, bool alternate) {
  constexpr u32 TWICE_256 = 0x5c005c00;
  if (!alternate) word = (word & 0xff0000ff) | (word >> 8 & 0xff00) | (word << 8 & 0xff0000);
  const auto pair = [&](int first) {
    return Fp16::multiply(widen_signed_bytes(word, first) << 7 & 0xbf80bf80, TWICE_256);
  };
  return {pair(0), pair(1)};
}

}  // namespace monolane
