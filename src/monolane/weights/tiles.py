"""A matrix laid out for the kernel. It is the only copy: prefill unpacks it piece by piece."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from monolane import fused
from monolane.weights.codes import FP8, INT4_MAX, Codes, Slab, mxfp4_weights, weights_of
from monolane.weights.formats import MXFP4, Format
from monolane.weights.matrix import Matrix, grouped_product

_VEC_BYTES = 16  # of one row, which is what a lane hands to the tensor core's loader
_VEC_VALUES = 8  # at 16 bits
_UNPACKED_BYTES = 320 << 20  # the most scratch that a product unpacks weights into
_GROUPED_ROWS = 128  # of each expert, a piece has a multiple: the grouped product's tiles are so wide
_MANY_EXPERTS = 256  # from here on, a chunk has too few tokens for each expert to repay unpacking it
_WORKING_BYTES = {"fp8": 0, "int4": 2, "mxfp4": 8}  # what PyTorch needs to unpack a weight, beside the result
_LOW_NIBBLES = 0x000F_000F_000F_000F
# Where each bit of four MXFP4 codes goes in their 16, so that the kernel needs the fewest instructions to unpack them.
_MXFP4_PLACES = (6, 7, 8, 15, 3, 4, 5, 12, 0, 1, 2, 9, 13, 14, 10, 11)
_MXFP4_ORIGINS = tuple(_MXFP4_PLACES.index(place) for place in range(16))


def tiled(memory: Tensor, rows: int, columns: int, tile_rows: int, format: Format | None, dtype: torch.dtype) -> Matrix:
    """`memory` is flat, zeroed uint8, and starts with room for the matrix in whole tiles."""
    row_bytes = format.row_bytes(columns) if format else columns * dtype.itemsize
    tiles = -(-rows // tile_rows)
    memory = memory[: tiles * tile_rows * row_bytes]
    if format is None:
        return TiledMatrix.over(memory.view(dtype), rows, columns, tile_rows)
    records = memory.view(tiles, -(-columns // format.group), -1)
    code_bytes = tile_rows * format.group * format.bits // 8
    vecs = records[..., :code_bytes].unflatten(2, (-1, tile_rows, _VEC_BYTES)).permute(0, 3, 1, 2, 4)
    return PackedMatrix(vecs, records[..., code_bytes:].view(torch.int32).transpose(1, 2), rows, columns, format, dtype)


@dataclass(frozen=True)
class TiledMatrix:
    """Rows in tiles, each tile contiguous so that it streams in long copies."""

    tiles: Tensor  # [tile, columns / 8, row in tile, 8]; the last tile is padded with rows of zeros
    rows: int

    @classmethod
    def over(cls, memory: Tensor, rows: int, columns: int, tile_rows: int) -> "TiledMatrix":
        """`memory` is flat, zeroed, and starts with room for the matrix."""
        shape = torch.Size((-(-rows // tile_rows), columns // _VEC_VALUES, tile_rows, _VEC_VALUES))
        return cls(memory[: shape.numel()].view(shape), rows)

    def write(self, rows: Tensor, values: Slab) -> None:
        tile_rows = self.tiles.shape[2]
        vecs = weights_of(values).to(self.tiles.dtype).unflatten(1, (-1, _VEC_VALUES))
        self.tiles[rows // tile_rows, :, rows % tile_rows] = vecs

    def read(self, rows: Tensor) -> Tensor:
        tile_rows = self.tiles.shape[2]
        return self.tiles[rows // tile_rows, :, rows % tile_rows].flatten(1)

    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        tile_rows = self.tiles.shape[2]

        def unpack(first: int, end: int) -> Tensor:
            if fused.takes(x):
                return fused.tiles.unpack(self.tiles, tile_rows, 16, _VEC_VALUES, first, end, like=x)
            return self._unpack(self.tiles[_tiles(first, end, tile_rows)])[: end - first]

        return _multiply_in_pieces(x, bias, unpack, self.rows, tile_rows, x.itemsize)

    def multiply_grouped(self, x: Tensor, ends: Tensor) -> Tensor:
        tile_rows, height = self.tiles.shape[2], self.rows // len(ends)

        def unpack(experts: Tensor | slice, first: int, end: int) -> Tensor:
            if fused.takes(x):
                return fused.tiles.unpack(self.tiles, tile_rows, 16, _VEC_VALUES, first, end, x, (ends, height))
            return self._unpack(_of_each(self.tiles, len(ends), experts, _tiles(first, end, tile_rows)))

        return _multiply_groups_in_pieces(x, ends, unpack, height, tile_rows, x.itemsize * (1 if fused.takes(x) else 2))

    @staticmethod
    def _unpack(tiles: Tensor) -> Tensor:
        # As 16-byte elements, a vec moves in one load and one store.
        vecs = tiles.view(torch.complex128).transpose(1, 2).contiguous()
        return vecs.view(tiles.dtype).flatten(2).flatten(0, 1)


@dataclass(frozen=True)
class PackedMatrix:
    """Quantised rows in tiles.

    A tile is one record for each group of columns: the codes as [vec][row][16 bytes], then each row's FP32 scale, whose
    last four bits hold INT4's zero point. Column 8j + 2t + h of a vec lies in its 32-bit word t at bit 16h + bits * j,
    so that one shift and one mask give a lane the pair of columns that the tensor core wants from it.
    MXFP4's codes lie as INT4's do but for `_MXFP4_PLACES`, and its scale is the group's four E8M0 bytes, the first
    columns' lowest.
    """

    vecs: Tensor  # a view of the records: uint8 [tile, row in tile, group, vec, 16]
    scales: Tensor  # another: int32 [tile, row in tile, group]
    rows: int
    columns: int
    format: Format
    dtype: torch.dtype  # of what `read` gives

    def write(self, rows: Tensor, values: Slab) -> None:
        assert isinstance(values, Codes)
        assert values.format == self.format
        scales = values.scales.view(torch.int32).flatten(1)
        if self.format.bits == 8:
            halves = values.codes.unflatten(2, (-1, 2, 8))
        else:
            low, high = values.codes.unflatten(2, (-1, 2, 2, 8)).unbind(4)
            halves, scales = low.add(high, alpha=16), scales if values.zeros is None else scales | values.zeros
        place = self._place(rows)
        vecs = halves.transpose(3, 4).flatten(3)
        self.vecs[place] = _move_bits(vecs, _MXFP4_PLACES) if self.format == MXFP4 else vecs
        self.scales[place] = scales

    def read(self, rows: Tensor) -> Tensor:
        place = self._place(rows)
        return self._unpack(self.vecs[place][None], self.scales[place][None], self.dtype)

    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        tile_rows = self.vecs.shape[1]

        def unpack(first: int, end: int) -> Tensor:
            if fused.takes(x):
                return self._unpack_fused(first, end, x)
            tiles = _tiles(first, end, tile_rows)
            return self._unpack(self.vecs[tiles], self.scales[tiles], x.dtype)[: end - first]

        return _multiply_in_pieces(x, bias, unpack, self.rows, tile_rows, self._scratch_bytes(x))

    def multiply_grouped(self, x: Tensor, ends: Tensor) -> Tensor:
        tile_rows, height = self.vecs.shape[1], self.rows // len(ends)
        whole_fp8 = self.format.kind == "fp8" and self.columns % self.format.group == 0
        if len(ends) >= _MANY_EXPERTS and whole_fp8 and fused.takes(x) and fused.grouped.runs_on(x.device):
            return fused.grouped.multiply(x, ends, self.vecs, height, tile_rows, self.format.group)

        def unpack(experts: Tensor | slice, first: int, end: int) -> Tensor:
            if fused.takes(x):
                return self._unpack_fused(first, end, x, (ends, height))
            piece = (len(ends), experts, _tiles(first, end, tile_rows))
            return self._unpack(_of_each(self.vecs, *piece), _of_each(self.scales, *piece), x.dtype)

        return _multiply_groups_in_pieces(x, ends, unpack, height, tile_rows, self._scratch_bytes(x))

    def _scratch_bytes(self, x: Tensor) -> int:
        """For each weight."""
        return x.itemsize + (0 if fused.takes(x) else _WORKING_BYTES[self.format.kind])

    def _unpack_fused(self, first: int, end: int, x: Tensor, stack: tuple[Tensor, int] | None = None) -> Tensor:
        layout = (self.vecs.shape[1], self.format.bits, self.format.group)
        return fused.tiles.unpack(self.vecs, *layout, first, end, x, stack, mxfp4=self.format == MXFP4)

    def _place(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return rows // self.vecs.shape[1], rows % self.vecs.shape[1]

    def _unpack(self, vecs: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        """[row, column]. Each weight is worked out in FP32 and rounded once, as a dequantised checkpoint's would be."""
        plain = vecs.new_empty((*scales.shape, self.format.group), dtype=dtype)
        scales = scales[..., None]
        if self.format.kind == "fp8":
            plain.view(*vecs.shape[:4], 2, 8).copy_(vecs.view(FP8).unflatten(4, (8, 2)).transpose(4, 5))
            plain.mul_(scales.view(torch.float32))
        else:
            vecs = _move_bits(vecs, _MXFP4_ORIGINS) if self.format == MXFP4 else vecs
            # A vec shifted by 4j, taken as 16-bit numbers, has columns 8j to 8j + 7 in order in its low nibbles.
            codes = vecs.new_empty((*vecs.shape[:4], 4, 2), dtype=torch.int64)
            torch.bitwise_right_shift(vecs.view(torch.int64)[..., None, :], _shifts(vecs.device), out=codes)
            codes &= _LOW_NIBBLES
            codes = codes.view(torch.int16).flatten(3)
            if self.format == MXFP4:
                plain.copy_(
                    mxfp4_weights(
                        codes,
                        scales.flatten()
                        .clone(memory_format=torch.contiguous_format)
                        .view(torch.uint8)
                        .view(*codes.shape[:3], -1),
                    )
                )
            else:
                steps = (scales & ~INT4_MAX).view(torch.float32)
                torch.addcmul((scales & INT4_MAX).neg_() * steps, codes, steps, out=plain)  # exact: 4 bits times 20
        return plain.flatten(2).flatten(0, 1)[:, : self.columns]


@cache
def _shifts(device: torch.device) -> Tensor:
    return torch.arange(0, 16, 4, device=device)[:, None]


def _move_bits(vecs: Tensor, places: tuple[int, ...]) -> Tensor:
    """Bit i of every 16 goes to `places[i]`."""
    halves = vecs.contiguous().view(torch.uint16).flatten().int()
    return _moved_bits(places, vecs.device).index_select(0, halves).view(torch.uint8).view(vecs.shape)


@cache
def _moved_bits(places: tuple[int, ...], device: torch.device) -> Tensor:
    halves = torch.arange(1 << 16, device=device)
    return torch.stack([(halves >> bit & 1) << place for bit, place in enumerate(places)]).sum(dim=0).to(torch.int16)


def _tiles(first_row: int, end_row: int, tile_rows: int) -> slice:
    return slice(first_row // tile_rows, -(-end_row // tile_rows))


def _multiply_in_pieces(
    x: Tensor, bias: Tensor | None, unpack: Callable[[int, int], Tensor], rows: int, tile_rows: int, weight_bytes: int
) -> Tensor:
    """`unpack` gives a range of plain rows that starts a tile, and needs `weight_bytes` of scratch for each weight."""
    piece_rows = max(1, _UNPACKED_BYTES // (tile_rows * x.shape[1] * weight_bytes)) * tile_rows
    if rows <= piece_rows:
        return torch.nn.functional.linear(x, unpack(0, rows), bias)
    products = []
    for first in range(0, rows, piece_rows):
        end = min(first + piece_rows, rows)
        products.append(torch.nn.functional.linear(x, unpack(first, end), None if bias is None else bias[first:end]))
    return torch.cat(products, dim=1)


def _of_each(tiles: Tensor, count: int, experts: Tensor | slice, which: slice) -> Tensor:
    """The same tiles of some of `count` matrices that lie one below another."""
    return tiles.view(count, -1, *tiles.shape[1:])[experts, which].flatten(0, 1)


def _multiply_groups_in_pieces(
    x: Tensor,
    ends: Tensor,
    unpack: Callable[[Tensor | slice, int, int], Tensor],
    height: int,
    tile_rows: int,
    weight_bytes: int,
) -> Tensor:
    """A piece is the same rows of every expert. Were it some of the experts, the host would need their runs."""
    assert height % tile_rows == 0, "no tile is shared by two experts"
    experts: Tensor | slice = slice(None)
    if not x.is_cuda and not fused.takes(x):  # here the host knows at no cost which experts were chosen
        experts = ends.diff(prepend=ends.new_zeros(1)).nonzero()[:, 0]
        ends = ends[experts]
    step = math.lcm(tile_rows, _GROUPED_ROWS)
    piece_rows = max(1, _UNPACKED_BYTES // (len(ends) * step * x.shape[1] * weight_bytes)) * step
    if height <= piece_rows:
        return grouped_product(x, unpack(experts, 0, height), ends)
    products = x.new_empty((len(x), height))
    for first in range(0, height, piece_rows):
        end = min(first + piece_rows, height)
        products[:, first:end] = grouped_product(x, unpack(experts, first, end), ends)
    return products
