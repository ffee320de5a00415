"""A grouped product that reads FP8 experts where they lie, in the tiles of `weights.tiles`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from monolane.fused import is_hopper

_PAIRS = 128  # the rows of `x` that one program takes: as a rule, all that an expert has
_ROWS = 128  # of the expert's
_WARPS = 8
_STAGES = 3


def runs_on(device: torch.device) -> bool:
    """It needs Hopper's FP8 conversions, and its shared memory. Off a GPU, only the interpreter gets this far."""
    return device.type != "cuda" or is_hopper(device)


def multiply(x: Tensor, ends: Tensor, memory: Tensor, height: int, tile_rows: int, group: int) -> Tensor:
    """See `Matrix.multiply_grouped`. Of `memory` only the address counts, and its rows are whole groups."""
    pairs, columns = x.shape
    # Column 8j + e of a run is its byte 2e + j. It is cheaper to put `x` in that order than the weights in the other.
    x = x.view(pairs, -1, 2, 8).transpose(2, 3).contiguous()
    # Each expert's run is cut into pieces. The host does not know how many, so it launches the most there can be.
    counts = ends.diff(prepend=ends.new_zeros(1))
    piece_ends = ((counts + (_PAIRS - 1)) // _PAIRS).cumsum(dim=0)
    pieces = torch.arange(pairs // _PAIRS + min(pairs, len(ends)), device=x.device)
    owners = torch.searchsorted(piece_ends, pieces, right=True)
    out = x.new_empty((pairs, height))
    constants = (len(ends), height, columns, tile_rows, group, _PAIRS, _ROWS)
    grid = (-(-height // _ROWS), len(pieces))
    _multiply[grid](x, memory, ends, piece_ends, owners, out, *constants, num_warps=_WARPS, num_stages=_STAGES)
    return out


@triton.jit
def _multiply(
    x: tl.tensor,
    memory: tl.tensor,
    ends: tl.tensor,
    piece_ends: tl.tensor,
    owners: tl.tensor,
    out: tl.tensor,
    EXPERTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    RECORD: tl.constexpr = TILE_ROWS * (GROUP + 4)
    TILE: tl.constexpr = COLUMNS // GROUP * RECORD
    expert = tl.load(owners + tl.program_id(1))
    if expert == EXPERTS:
        return
    piece = tl.program_id(1) - tl.load(piece_ends + expert - 1, expert > 0, other=0)
    pair = tl.load(ends + expert - 1, expert > 0, other=0) + piece * PAIRS + tl.arange(0, PAIRS)
    present = pair < tl.load(ends + expert)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, GROUP)

    # Rows beyond the expert's read its first ones again, and are not stored.
    tile, in_tile = row % HEIGHT // TILE_ROWS * TILE, row % TILE_ROWS
    first = memory + expert * (HEIGHT // TILE_ROWS * TILE)
    in_row = tl.max_contiguous(tl.multiple_of(column // 16 * (TILE_ROWS * 16) + column % 16, 16), 16)
    codes = first + ((tile // 16 + in_tile) * 16)[:, None] + in_row[None, :]
    scales = first.to(tl.pointer_type(tl.float32)) + (tile + TILE_ROWS * GROUP) // 4 + in_tile
    inputs = x + pair[None, :] * COLUMNS + column[:, None]
    total = tl.full((ROWS, PAIRS), 0.0, tl.float32)
    for group in range(COLUMNS // GROUP):
        steps = tl.load(codes + group * RECORD).to(tl.float8e4nv, bitcast=True).to(tl.float32)
        weights = (steps * tl.load(scales + group * (RECORD // 4))[:, None]).to(x.dtype.element_ty)
        total = tl.dot(weights, tl.load(inputs + group * GROUP, present[None, :], other=0.0), total)
    tl.store(out + pair[None, :] * HEIGHT + row[:, None], total, present[None, :] & (row < HEIGHT)[:, None])
