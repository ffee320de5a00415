"""Quantised rows in plain order, as they pass from a reader or from the quantiser to a matrix."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from monolane.weights.formats import MXFP4, MXFP4_BLOCK, Format

SLAB_BYTES = 64 << 20  # a load holds this much beside the weights, however large a tensor is
FP8 = torch.float8_e4m3fn
INT4_MAX = 15  # also the mask of a code, and of the bits that a zero point takes from its scale
MXFP4_NAN = 255  # as a scale


@dataclass(frozen=True)
class Codes:
    format: Format
    columns: int  # without the padding
    codes: Tensor  # uint8 [row, group, column in group], padded with codes that mean zero
    scales: Tensor  # FP32 [row, group]; for INT4, as `int4_scales` leaves them; for MXFP4, uint8 [row, group, 4]
    zeros: Tensor | None = None  # uint8 [row, group], for INT4

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Tensor) -> "Codes":
        zeros = None if self.zeros is None else self.zeros[rows]
        return Codes(self.format, self.columns, self.codes[rows], self.scales[rows], zeros)

    def weights(self) -> Tensor:
        """FP32 [row, column]: what the codes mean."""
        if self.format == MXFP4:
            return mxfp4_weights(self.codes, self.scales).flatten(1)[:, : self.columns]
        steps = self.codes.view(FP8).float() if self.zeros is None else self.codes.float().sub_(self.zeros[..., None])
        return steps.mul_(self.scales[..., None]).flatten(1)[:, : self.columns]


Slab = Tensor | Codes
"""Consecutive rows of a tensor."""


def weights_of(slab: Slab) -> Tensor:
    return slab if isinstance(slab, Tensor) else slab.weights()


def joined(slabs: Sequence[Slab]) -> Slab:
    """One slab from several of one format."""
    codes = [slab for slab in slabs if isinstance(slab, Codes)]
    if not codes:
        return torch.cat([weights_of(slab) for slab in slabs])
    zeros = [slab.zeros for slab in codes if slab.zeros is not None]
    values, scales = torch.cat([slab.codes for slab in codes]), torch.cat([slab.scales for slab in codes])
    return Codes(codes[0].format, codes[0].columns, values, scales, torch.cat(zeros) if zeros else None)


def columns_of(slab: Slab, first: int, count: int, format: Format | None) -> Slab:
    """So many columns, with zeros past the last. `format` is what `Format.cut_every` gives for `count`."""
    if format is None or isinstance(slab, Tensor):
        return _window(weights_of(slab), first, count)
    codes = _window(slab.codes.flatten(1), first, count)
    if format == MXFP4:
        return mxfp4_codes(codes, _window(slab.scales.flatten(1), first // MXFP4_BLOCK, count // MXFP4_BLOCK))

    def regrouped(values: Tensor) -> Tensor:
        repeated = values.repeat_interleave(slab.format.group // format.group, dim=1)
        return _window(repeated, first // format.group, count // format.group)

    zeros = None if slab.zeros is None else regrouped(slab.zeros)
    return Codes(format, count, in_groups(codes, format.group), regrouped(slab.scales), zeros)


def _window(values: Tensor, first: int, count: int) -> Tensor:
    window, present = values.new_zeros((len(values), count)), values[:, first : first + count]
    window[:, : present.shape[1]] = present
    return window


def nibbles(packed: Tensor) -> Tensor:
    """uint8 [row, code] from rows of any type, the lowest bits first."""
    pairs = packed.flatten().contiguous().view(torch.uint8)
    return torch.stack((pairs & INT4_MAX, pairs >> 4), dim=1).view(len(packed), -1)


def mxfp4_codes(codes: Tensor, scales: Tensor) -> Codes:
    """From uint8 [row, column] and [row, block]."""
    blocks = MXFP4.group // MXFP4_BLOCK
    return Codes(MXFP4, codes.shape[1], in_groups(codes, MXFP4.group), in_groups(scales.contiguous(), blocks))


def mxfp4_weights(codes: Tensor, scales: Tensor) -> Tensor:
    """FP32 [..., 128] from codes of that shape and their uint8 scales [..., 4]."""
    # E2M1's bits in the same fields of an E4M3 mean 1/64 as much, and a scale is an FP32's exponent, or half the least.
    steps = ((codes & 8) << 4 | (codes & 7) << 2).to(torch.uint8).view(FP8).float().mul_(64)
    powers = (scales.int() << 23).clamp_(min=1 << 22).view(torch.float32)
    return steps.view(*scales.shape, MXFP4_BLOCK).mul_(powers[..., None]).flatten(-2)


def int4_scales(scales: Tensor) -> Tensor:
    """FP32 with the last four bits cleared for the zero point. A scale of 16 bits loses nothing."""
    return (scales.float().view(torch.int32) & ~INT4_MAX).view(torch.float32)


def in_groups(values: Tensor, group: int) -> Tensor:
    """[row, column] as [row, group, column in group], padded with zeros."""
    padding = -values.shape[1] % group
    return (torch.nn.functional.pad(values, (0, padding)) if padding else values).view(len(values), -1, group)
