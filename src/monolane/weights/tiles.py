"""A matrix laid out for the kernel. It is the only copy: prefill reads it in place, or unpacks it piece by piece."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial

import torch
from torch import Tensor

from monolane import fused
from monolane.fused import gemm, products
from monolane.fused.blocking import Layout
from monolane.weights.codes import FP8, Codes, Slab, mxfp4_weights, nvfp4_weights, weights_of
from monolane.weights.formats import NVFP4, NVFP4_FACTOR_ROWS, SYMMETRIC_ZERO, TILE_ROWS, Format
from monolane.weights.matrix import Matrix, grouped_product

_VEC_BYTES = 16  # of one row, which is what a lane hands to the tensor core's loader
_VEC_VALUES = 8  # at 16 bits
_UNPACKED_BYTES = 380 << 20  # the most scratch that a product unpacks weights into
LONG_TOKENS = 3072  # from here on, an H200 gains by `fused.gemm`, even if the matrix must first be unpacked for it
_GROUPED_ROWS = 128  # of each expert, a piece has a multiple: the grouped product's tiles are so wide
# What PyTorch needs to unpack a weight, beside the result.
_WORKING_BYTES = {"fp8": 0, "int8": 1, "int4": 2, "mxfp4": 8, "nvfp4": 8}
_LOW_NIBBLES = 0x000F_000F_000F_000F
# Where each bit of four E2M1 codes goes in their 16, so that the kernel needs the fewest instructions to unpack them.
_MXFP4_PLACES = (6, 7, 8, 15, 3, 4, 5, 12, 0, 1, 2, 9, 13, 14, 10, 11)
_MXFP4_ORIGINS = tuple(_MXFP4_PLACES.index(place) for place in range(16))


def tiled(memory: Tensor, rows: int, columns: int, tile_rows: int, format: Format | None, dtype: torch.dtype) -> Matrix:
    """`memory` is flat, zeroed uint8, and starts with room for the matrix in whole tiles."""
    row_bytes = format.row_bytes(columns) if format else columns * dtype.itemsize
    tiles = -(-rows // tile_rows)
    memory = memory[: tiles * tile_rows * row_bytes]
    if format is None:
        return TiledMatrix(rows, tile_rows, memory.view(dtype).view(tiles, -1, tile_rows, _VEC_VALUES))
    records = memory.view(tiles, -(-columns // format.group), -1)
    code_bytes = tile_rows * format.group * format.bits // 8
    vecs = records[..., :code_bytes].unflatten(2, (-1, tile_rows, _VEC_BYTES)).permute(0, 3, 1, 2, 4)
    assert tile_rows == TILE_ROWS or not format.needs_full_tiles
    if format == NVFP4:
        scales = records[..., code_bytes:-_VEC_BYTES].view(torch.int64).transpose(1, 2)
        factors = records[..., -_VEC_BYTES:].view(torch.float32).transpose(1, 2)
        return PackedMatrix(rows, tile_rows, vecs, scales, columns, format, dtype, factors)
    scales = records[..., code_bytes:].view(torch.bfloat16 if format.symmetric else torch.int32).transpose(1, 2)
    return PackedMatrix(rows, tile_rows, vecs, scales, columns, format, dtype)


@dataclass(frozen=True)
class _Tiled(ABC):
    """The products on a matrix in tiles. Those that unpack it do so a piece at a time, to bound their scratch."""

    rows: int
    tile_rows: int

    @property
    @abstractmethod
    def in_place(self) -> products.Tiles | None: ...

    def unpacked(self, dtype: torch.dtype) -> Tensor:
        return self._unpack(lambda tiles: tiles, dtype)[: self.rows].to(dtype)

    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.in_place:
            return self._on_hopper(self.in_place, x, bias, gated=False)
        return self._by_pieces(x, bias, partial(torch.nn.functional.linear, x))

    def multiply_gated(self, x: Tensor, bias: Tensor | None) -> Tensor | None:
        return self._on_hopper(self.in_place, x, bias, gated=True) if self.in_place else None

    def _on_hopper(self, tiles: products.Tiles, x: Tensor, bias: Tensor | None, *, gated: bool) -> Tensor:
        layout = tiles.layout
        if len(x) < LONG_TOKENS or layout.fp8_inputs or not (self._fuses(x) and gemm.suits(self.rows, layout.columns)):
            return products.multiply(x, tiles, bias, products.Gate() if gated else None)
        if layout.coding == "plain" and self.tile_rows in gemm.TILE_ROWS:
            return gemm.multiply(x, tiles.memory, self.rows, self.tile_rows, bias, gated)
        return self._by_pieces(x, bias, lambda piece, own: gemm.multiply(x, piece, len(piece), 0, own, gated))

    def _by_pieces(self, x: Tensor, bias: Tensor | None, multiply: Callable[[Tensor, Tensor | None], Tensor]) -> Tensor:
        """Unpacks one piece after another, and gives it to `multiply` with its part of the bias."""

        def product(first: int, end: int) -> Tensor:
            if self._fuses(x):
                piece = self._unpack_fused(first, end, x)
            else:
                piece = self._unpack(lambda tiles: tiles[self._tiles(first, end)], x.dtype)[: end - first]
            return multiply(piece, None if bias is None else bias[first:end])

        step = _piece_rows(math.lcm(self.tile_rows, TILE_ROWS), x.shape[1] * self._scratch_bytes(x, grouped=False))
        pieces = [product(first, min(first + step, self.rows)) for first in range(0, self.rows, step)]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=1)

    def multiply_grouped(self, x: Tensor, ends: Tensor) -> Tensor:
        """A piece is the same rows of every expert. Were it some of the experts, the host would need their runs."""
        count, height = len(ends), self.rows // len(ends)
        assert height % self.tile_rows == 0, "no tile is shared by two experts"
        experts: Tensor | slice = slice(None)
        if not x.is_cuda and not self._fuses(x):  # here the host knows at no cost which experts were chosen
            experts = ends.diff(prepend=ends.new_zeros(1)).nonzero()[:, 0]
            ends = ends[experts]

        def product(first: int, end: int) -> Tensor:
            if self._fuses(x):
                piece = self._unpack_fused(first, end, x, (ends, height))
            else:
                piece = self._unpack(lambda tiles: _of_each(tiles, count, experts, self._tiles(first, end)), x.dtype)
            return grouped_product(x, piece, ends)

        row_bytes = len(ends) * x.shape[1] * self._scratch_bytes(x, grouped=True)
        step = _piece_rows(math.lcm(self.tile_rows, _GROUPED_ROWS), row_bytes)
        if height <= step:
            return product(0, height)
        out = x.new_empty((len(x), height))
        for first in range(0, height, step):
            end = min(first + step, height)
            out[:, first:end] = product(first, end)
        return out

    def _fuses(self, x: Tensor) -> bool:
        """Whether Triton unpacks the weights for a product with `x`."""
        return fused.takes(x)

    def _tiles(self, first_row: int, end_row: int) -> slice:
        return slice(first_row // self.tile_rows, -(-end_row // self.tile_rows))

    @abstractmethod
    def _scratch_bytes(self, x: Tensor, *, grouped: bool) -> int:
        """For each weight of a piece."""

    @abstractmethod
    def _unpack(self, select: Callable[[Tensor], Tensor], dtype: torch.dtype) -> Tensor:
        """[row, column], in PyTorch. `select` picks the wanted tiles from a tensor whose first axis is the tile."""

    @abstractmethod
    def _unpack_fused(self, first: int, end: int, x: Tensor, stack: tuple[Tensor, int] | None = None) -> Tensor:
        """See `fused.tiles.unpack`."""


@dataclass(frozen=True)
class TiledMatrix(_Tiled):
    """16-bit rows in tiles, each tile contiguous so that it streams in long copies."""

    tiles: Tensor  # [tile, columns / 8, row in tile, 8]; the last tile is padded with rows of zeros

    @cached_property
    def in_place(self) -> products.Tiles | None:
        layout = Layout(self.rows, self.tiles.shape[1] * _VEC_VALUES, self.tile_rows)
        return (
            products.Tiles(self.tiles, layout, self.tiles.nbytes)
            if layout.suits and fused.takes_in_place(self.tiles)
            else None
        )

    def write(self, rows: Tensor, values: Slab) -> None:
        vecs = weights_of(values).to(self.tiles.dtype).unflatten(1, (-1, _VEC_VALUES))
        self.tiles[rows // self.tile_rows, :, rows % self.tile_rows] = vecs

    def read(self, rows: Tensor) -> Tensor:
        return self.tiles[rows // self.tile_rows, :, rows % self.tile_rows].flatten(1)

    def _scratch_bytes(self, x: Tensor, *, grouped: bool) -> int:
        return x.itemsize * (2 if grouped and not fused.takes(x) else 1)  # to select experts' tiles is to copy them

    def _unpack(self, select: Callable[[Tensor], Tensor], dtype: torch.dtype) -> Tensor:
        # As 16-byte elements, a vec moves in one load and one store.
        vecs = select(self.tiles).view(torch.complex128).transpose(1, 2).contiguous()
        return vecs.view(self.tiles.dtype).flatten(2).flatten(0, 1)

    def _unpack_fused(self, first: int, end: int, x: Tensor, stack: tuple[Tensor, int] | None = None) -> Tensor:
        return fused.tiles.unpack(self.tiles, self.tile_rows, 16, _VEC_VALUES, first, end, x, stack)


@dataclass(frozen=True)
class PackedMatrix(_Tiled):
    """Quantised rows in tiles.

    A tile is one record for each group of columns: the codes as [vec][row][16 bytes], then each row's FP32 scale, whose
    last four or eight bits hold an integer format's zero point. Column 8j + 2t + h of a vec lies in its 32-bit word t
    at bit 16h + bits * j, so that one shift and one mask give a lane the pair of columns that the tensor core wants.

    Symmetric INT4 has a BF16 in place of that scale.

    MXFP4's codes lie as INT4's do but for `_MXFP4_PLACES`, and its scale is the group's four E8M0 bytes, the first
    columns' lowest.

    NVFP4's codes lie as MXFP4's do. Then each of the 16 rows has eight bytes: the scales of its blocks of 16 columns in
    order, each an FP16's bits 7 to 14. An E2M1 value times such a scale is exact in either 16-bit type. The record ends
    with an FP32 factor for each four rows, which is the same in all of a tile's records.
    """

    vecs: Tensor  # a view of the records: uint8 [tile, row in tile, group, vec, 16]
    scales: Tensor  # another: int32 [tile, row in tile, group], or int64 for NVFP4 and BF16 for symmetric INT4
    columns: int
    format: Format
    dtype: torch.dtype  # of what `read` gives
    factors: Tensor | None = None  # a third view, for NVFP4: FP32 [tile, four rows, group]
    fp8_inputs: bool = False  # where the format allows it

    def write(self, rows: Tensor, values: Slab) -> None:
        assert isinstance(values, Codes)
        assert values.format == self.format
        if self.format.bits == 8:
            halves = values.codes.unflatten(2, (-1, 2, 8))
        else:
            low, high = values.codes.unflatten(2, (-1, 2, 2, 8)).unbind(4)
            halves = low.add(high, alpha=16)
        place = rows // self.tile_rows, rows % self.tile_rows
        vecs = halves.transpose(3, 4).flatten(3)
        vecs = _move_bits(vecs, _MXFP4_PLACES) if self.format.block else vecs
        self.vecs.view(torch.int64)[place] = vecs.view(torch.int64)  # a GPU moves one element at a time
        if self.format.symmetric:
            self.scales[place] = values.scales.to(self.scales.dtype)
        else:
            scales = values.scales.view(self.scales.dtype).flatten(1)
            self.scales[place] = scales if values.zeros is None else scales | values.zeros
        if self.factors is not None and values.factors is not None:
            factors = values.factors.reciprocal() if values.divides else values.factors
            self.factors[place[0], place[1] // NVFP4_FACTOR_ROWS] = factors[:, None]

    def read(self, rows: Tensor) -> Tensor:
        return self._unpack(lambda tiles: tiles[rows // self.tile_rows, rows % self.tile_rows][None], self.dtype)

    @cached_property
    def in_place(self) -> products.Tiles | None:
        layout = Layout(self.rows, self.columns, self.tile_rows, self.format.coding, self.format.group)
        layout = layout._replace(fp8_inputs=self.fp8_inputs and layout.takes_fp8)
        taken = layout.suits and fused.takes_in_place(self.vecs.new_empty(0, dtype=self.dtype))
        return products.Tiles(self.vecs, layout, len(self.vecs) * self.vecs.stride(0)) if taken else None

    def _fuses(self, x: Tensor) -> bool:
        return fused.takes(x) and self.format.kind not in ("int8", "nvfp4")

    def _scratch_bytes(self, x: Tensor, *, grouped: bool) -> int:
        return x.itemsize + (0 if self._fuses(x) else _WORKING_BYTES[self.format.kind])

    def unpacked(self, dtype: torch.dtype) -> Tensor:
        like = self.vecs.new_empty((0, self.columns), dtype=dtype)
        return self._unpack_fused(0, self.rows, like) if self._fuses(like) else super().unpacked(dtype)

    def _unpack_fused(self, first: int, end: int, x: Tensor, stack: tuple[Tensor, int] | None = None) -> Tensor:
        layout = (self.tile_rows, self.format.bits, self.format.group)
        return fused.tiles.unpack(self.vecs, *layout, first, end, x, stack, self.format.coding)

    def _unpack(self, select: Callable[[Tensor], Tensor], dtype: torch.dtype) -> Tensor:
        """Each weight is worked out in FP32 and rounded once, as a dequantised checkpoint's would be."""
        vecs, scales = select(self.vecs), select(self.scales)
        plain = vecs.new_empty((*scales.shape, self.format.group), dtype=dtype)
        scales = scales[..., None]
        if self.format.kind == "fp8":
            plain.view(*vecs.shape[:4], 2, 8).copy_(vecs.view(FP8).unflatten(4, (8, 2)).transpose(4, 5))
            plain.mul_(scales.view(torch.float32))
        elif self.format.symmetric:
            torch.mul(_nibbles(vecs).sub_(SYMMETRIC_ZERO), scales.float(), out=plain)
        elif self.format.has_zero_points:
            codes = vecs.unflatten(4, (8, 2)).transpose(4, 5).flatten(3) if self.format.bits == 8 else _nibbles(vecs)
            zero_mask = (1 << self.format.bits) - 1
            steps = (scales & ~zero_mask).view(torch.float32)
            torch.addcmul((scales & zero_mask).neg_() * steps, codes, steps, out=plain)  # exact: 24 bits in all
        else:
            codes = _nibbles(_move_bits(vecs, _MXFP4_ORIGINS))
            blocks = scales.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
            blocks = blocks.view(*codes.shape[:3], -1)
            if self.factors is None:
                plain.copy_(mxfp4_weights(codes, blocks))
            else:
                factors = select(self.factors[:, :, 0].repeat_interleave(NVFP4_FACTOR_ROWS, dim=1))
                plain.copy_(nvfp4_weights(codes, blocks, factors[..., None, None]))
        return plain.flatten(2).flatten(0, 1)[:, : self.columns]


def _nibbles(vecs: Tensor) -> Tensor:
    """int16 [tile, row, group, column in group], from the vecs of 4-bit codes."""
    # A vec shifted by 4j, taken as 16-bit numbers, has columns 8j to 8j + 7 in order in its low nibbles.
    codes = vecs.new_empty((*vecs.shape[:4], 4, 2), dtype=torch.int64)
    torch.bitwise_right_shift(vecs.view(torch.int64)[..., None, :], _shifts(vecs.device), out=codes)
    return codes.bitwise_and_(_LOW_NIBBLES).view(torch.int16).flatten(3)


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


def _piece_rows(multiple: int, row_bytes: int) -> int:
    """How many rows to unpack at a time, if each needs so much scratch."""
    return max(1, _UNPACKED_BYTES // (multiple * row_bytes)) * multiple


def _of_each(tiles: Tensor, count: int, experts: Tensor | slice, which: slice) -> Tensor:
    """The same tiles of some of `count` matrices that lie one below another."""
    return tiles.view(count, -1, *tiles.shape[1:])[experts, which].flatten(0, 1)
