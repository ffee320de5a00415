"""The kernel that unpacks the matrices of `weights.tiles` into plain rows."""

import triton
import triton.language as tl
from torch import Tensor

_COLUMNS = 256  # of one tile, for each program: it writes 512 bytes to each row


def unpack(
    memory: Tensor,
    tile_rows: int,
    bits: int,
    group: int,
    first: int,
    end: int,
    like: Tensor,
    stack: tuple[Tensor, int] | None = None,
    coding: str = "plain",
) -> Tensor:
    """The rows from `first`, where a tile starts, to `end`, with the columns and the type of `like`.

    Of `memory` only the address counts. A 16-bit matrix is one whose groups are single runs, without scales.
    A `stack` is the ends of the experts' runs and an expert's height: it gives those rows of each expert in turn, and
    leaves them unwritten where the run is empty.
    """
    assert tile_rows in (4, 8, 12, 16)
    rows, columns = end - first, like.shape[1]
    ends, height = stack or (memory, 0)  # not read without a stack
    experts = len(ends) if stack else 1
    out = like.new_empty((experts * rows, columns))
    grid = (-(-rows // tile_rows), -(-columns // _COLUMNS), experts)
    sizes = (first // tile_rows, height // tile_rows, rows, tile_rows // 4, columns)
    _unpack[grid](memory, ends, out, *sizes, bits, group, coding, stack is not None, _COLUMNS)
    return out


@triton.jit(do_not_specialize=["first_tile", "expert_tiles", "rows", "tile_fours"])
def _unpack(
    memory: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    first_tile: tl.tensor,
    expert_tiles: tl.tensor,
    rows: tl.tensor,
    tile_fours: tl.tensor,
    columns: tl.tensor,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    CODING: tl.constexpr,
    STACKED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    expert = tl.program_id(2).to(tl.int64)
    if STACKED:  # noqa: SIM102 (the outer test is made while compiling)
        if tl.load(ends + expert) == tl.load(ends + expert - 1, expert > 0, other=0):
            return
    # A run is taken as eight 16-bit halves: half e holds column 8j + e at bit BITS * j.
    CODES: tl.constexpr = 16 // BITS
    RUNS: tl.constexpr = COLUMNS // (8 * CODES)
    GROUP_RUNS: tl.constexpr = GROUP // (8 * CODES)
    SCALE_HALVES: tl.constexpr = 0 if BITS == 16 else 1 if CODING == "symmetric_int4" else 2
    tile_rows = tile_fours * 4  # so the compiler sees that records are aligned, and one build serves every height
    groups = (columns + GROUP - 1) // GROUP
    record_halves = tile_rows * (8 * GROUP_RUNS + SCALE_HALVES)
    tile = tl.program_id(0).to(tl.int64)
    run = tl.program_id(1) * RUNS + tl.arange(0, RUNS)
    present = run < groups * GROUP_RUNS
    stored_tile = expert * expert_tiles + first_tile + tile
    record = memory.to(tl.pointer_type(tl.uint16)) + (stored_tile * groups + run // GROUP_RUNS) * record_halves
    row = tl.arange(0, 16)[:, None]

    half = tl.arange(0, 16 * 8)[None, :]
    source = (record + run % GROUP_RUNS * (tile_rows * 8))[:, None] + half
    halves = tl.load(source, present[:, None] & (half < tile_rows * 8), other=0)
    halves = tl.permute(tl.reshape(halves, (RUNS, 16, 8)), (1, 0, 2))
    if BITS == 16:
        weights = halves.to(out.dtype.element_ty, bitcast=True)
    else:
        scales = record + tile_rows * (8 * GROUP_RUNS)
        if SCALE_HALVES == 2:
            scales = scales.to(tl.pointer_type(tl.int32))
        scale = tl.load(scales[None, :] + row, present[None, :] & (row < tile_rows), other=0)[:, :, None, None]
        if SCALE_HALVES == 1:  # as the word of an INT4 whose zero point is 8
            scale = scale.to(tl.int32) << 16 | 8
        words, eight = halves.to(tl.int32)[:, :, None, :], tl.arange(0, CODES)[None, None, :, None]
        codes = words >> eight * BITS
        if BITS == 8:
            # E4M3's bits in the same fields of an FP16 mean 1/256 as much, which needs no FP8 hardware.
            small = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).to(tl.uint16).to(tl.float16, bitcast=True)
            steps = tl.where(codes & 0x7F == 0x7F, float("nan"), small.to(tl.float32) * 256.0)
            exact = steps * scale.to(tl.float32, bitcast=True)
        elif CODING == "mxfp4":
            # E2M1's bits go to the same fields of an FP32, as in formats.cuh, and there mean 2 ** -126 as much.
            kept = words >> eight // 3 * 10 & tl.where(eight < 3, 0xFFFF, 0x1B)
            small = kept * tl.where(eight < 3, 0x1_0000 << 3 * eight, 0x4108_0000) & (-1 << 31 | 7 << 22)
            # A run is one block of 32, and its scale is an FP32's exponent.
            exponent = scale >> (run % GROUP_RUNS * 8)[None, :, None, None] & 255
            power = tl.maximum(exponent << 23, 1 << 22).to(tl.float32, bitcast=True)
            exact = small.to(tl.float32, bitcast=True) * 2.0**126 * power
        else:
            exact = ((codes & 15) - (scale & 15)).to(tl.float32) * (scale & -16).to(tl.float32, bitcast=True)
        weights = exact.to(out.dtype.element_ty)

    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    out_row = tile * tile_rows + row
    inside = (row < tile_rows) & (out_row < rows) & (column < columns)
    tl.store(out + (expert * rows + out_row) * columns + column, tl.reshape(weights, (16, COLUMNS)), inside)
