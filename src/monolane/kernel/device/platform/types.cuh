// The plain types that every platform shares, once it has defined LANES. NVRTC has no standard headers.
#pragma once

namespace monolane {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// N values that move together, in one instruction where the hardware has one.
template <class T, int N>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack {
  T at[N];
};

// One lane's share of a tensor-core product's operands, with row = lane / 4 and pair = lane % 4. A register holds
// two 16-bit values. A lane has LANE_ROWS rows of a tile: its own and, in a warp of 32, the one 8 further on.
//   Tile (16 x 16): columns 2 pair and 2 pair + 1 of each of its rows; then the same, 8 columns on.
//   Operand (16 x 8): rows 2 pair, 2 pair + 1 of column `row`; then the same, 8 rows on. Only OPERAND_LANES have one.
//   Sums (16 x 8): columns 2 pair and 2 pair + 1 of each of its rows.
constexpr int LANE_ROWS = 64 / LANES;
constexpr int LANE_SUMS = 2 * LANE_ROWS;
constexpr int OPERAND_LANES = 32;

using Tile = Pack<u32, 2 * LANE_ROWS>;
using Operand = Pack<u32, 2>;
using Sums = Pack<float, LANE_SUMS>;
using Vec = Pack<u32, 4>;  // 16 bytes: the widest load or store, and one row of what a matrix load fetches

}  // namespace monolane
