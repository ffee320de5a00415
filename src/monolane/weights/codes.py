"""Quantised rows in plain order, as they pass from a reader or from the quantiser to a matrix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from monolane.weights.formats import (
    MXFP4,
    MXFP4_BLOCK,
    NVFP4,
    NVFP4_BLOCK,
    SYMMETRIC_INT4,
    SYMMETRIC_ZERO,
    Format,
    common_format,
)

SLAB_BYTES = 64 << 20  # a load holds this much beside the weights, however large a tensor is
FP8 = torch.float8_e4m3fn
INT4_MAX = 15
MXFP4_NAN = 255  # as a scale
E5M3_SHIFT = 7  # an NVFP4 block's scale is held as the bits of a positive FP16 from this one up


@dataclass(frozen=True)
class Codes:
    format: Format
    columns: int  # without the padding
    codes: Tensor  # uint8 [row, group, column in group], padded with codes that mean zero
    # FP32 [row, group], which for integers has been through `int_scales`. MXFP4's and NVFP4's are uint8 [row, group,
    # block]: E8M0 and unsigned E5M3.
    scales: Tensor
    zeros: Tensor | None = None  # uint8 [row, group], for integers
    factors: Tensor | None = None  # FP32 [row], for NVFP4: the second scale, which is the same throughout a tensor
    divides: bool = False  # the factors are divisors. Their reciprocals would round some weights the other way

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Tensor) -> "Codes":
        return _combined([self], lambda tensors: tensors[0][rows])

    def weights(self) -> Tensor:
        """FP32 [row, column]: what the codes mean."""
        if self.factors is not None:
            blocks, factors = e5m3_values(self.scales), self.factors[:, None, None]
            values = e2m1_weights(self.codes, blocks / factors if self.divides else blocks * factors)
        elif self.format == MXFP4:
            values = mxfp4_weights(self.codes, self.scales)
        elif self.zeros is not None:
            values = self.codes.float().sub_(self.zeros[..., None]).mul_(self.scales[..., None])
        else:
            values = self.codes.view(FP8).float().mul_(self.scales[..., None])
        return values.flatten(1)[:, : self.columns]


Slab = Tensor | Codes
"""Consecutive rows of a tensor."""


def weights_of(slab: Slab) -> Tensor:
    return slab if isinstance(slab, Tensor) else slab.weights()


def joined(slabs: Sequence[Slab]) -> Slab:
    """One slab from several, in their `common_format`."""
    format = common_format(slab.format if isinstance(slab, Codes) else None for slab in slabs)
    if format is None:
        return torch.cat([weights_of(slab) for slab in slabs])
    return _combined([widened(slab, format) for slab in slabs if isinstance(slab, Codes)], torch.cat)


def _combined(slabs: Sequence[Codes], combine: Callable[[list[Tensor]], Tensor]) -> Codes:
    """Calls `combine` once for each of the tensors that the format has, with that tensor of every slab."""
    names = [name for name in ("codes", "scales", "zeros", "factors") if getattr(slabs[0], name) is not None]
    tensors: dict[str, Any] = {name: combine([getattr(slab, name) for slab in slabs]) for name in names}
    return replace(slabs[0], **tensors)


def widened(slab: Codes, format: Format) -> Codes:
    """The same weights in a format that `common_format` gave for this one and others."""
    assert common_format((slab.format, format)) == format
    return slab if slab.format == format else _regrouped(slab, 0, slab.columns, format)


def columns_of(slab: Slab, first: int, count: int, format: Format | None) -> Slab:
    """So many columns, with zeros past the last. `format` is what `Format.cut_every` gives for `count`."""
    if format is None or isinstance(slab, Tensor):
        return _window(weights_of(slab), first, count)
    if not format.block:
        return _regrouped(slab, first, count, format)
    codes = in_groups(_window(slab.codes.flatten(1), first, count), format.group)
    scales = _window(slab.scales.flatten(1), first // format.block, count // format.block)
    return replace(slab, columns=count, codes=codes, scales=in_groups(scales, format.group // format.block))


def _regrouped(slab: Codes, first: int, count: int, format: Format) -> Codes:
    """Some columns, in groups that divide the slab's. An INT4 code and its zero point are INT8's as they stand."""
    groups = -(-count // format.group)

    def repeated(values: Tensor) -> Tensor:
        each = values.repeat_interleave(slab.format.group // format.group, dim=1)
        return _window(each, first // format.group, groups)

    codes = in_groups(_window(slab.codes.flatten(1), first, groups * format.group), format.group)
    if slab.zeros is None:
        return Codes(format, count, codes, repeated(slab.scales))
    return Codes(format, count, codes, int_scales(repeated(slab.scales), format.bits), repeated(slab.zeros))


def _window(values: Tensor, first: int, count: int) -> Tensor:
    window, present = values.new_zeros((len(values), count)), values[:, first : first + count]
    window[:, : present.shape[1]] = present
    return window


def nibbles(packed: Tensor) -> Tensor:
    """uint8 [row, code] from rows of any type, the lowest bits first."""
    pairs = packed.flatten().contiguous().view(torch.uint8)
    return torch.stack((pairs & INT4_MAX, pairs >> 4), dim=1).view(len(packed), -1)


def symmetric_int4_codes(codes: Tensor, scales: Tensor) -> Codes:
    """From uint8 [row, group, column in group] and BF16 [row, group]."""
    zeros = torch.full_like(scales, SYMMETRIC_ZERO, dtype=torch.uint8)
    return Codes(SYMMETRIC_INT4, codes.shape[1] * codes.shape[2], codes, scales.float(), zeros)


def mxfp4_codes(codes: Tensor, scales: Tensor) -> Codes:
    """From uint8 [row, column] and [row, block]."""
    blocks = MXFP4.group // MXFP4_BLOCK
    return Codes(MXFP4, codes.shape[1], in_groups(codes, MXFP4.group), in_groups(scales.contiguous(), blocks))


def mxfp4_weights(codes: Tensor, scales: Tensor) -> Tensor:
    """FP32 [..., 128] from codes of that shape and their uint8 scales [..., 4]."""
    return e2m1_weights(codes, e8m0_values(scales))


def e8m0_values(scales: Tensor) -> Tensor:
    """FP32 from uint8. Each is an FP32's exponent, and the least is half of the least normal number."""
    return (scales.int() << 23).clamp_(min=1 << 22).view(torch.float32)


def nvfp4_codes(codes: Tensor, scales: Tensor, factors: Tensor, *, divides: bool = False) -> Codes:
    """From uint8 [row, column], the blocks' scales as FP16 [row, block] with three bits of mantissa, and FP32 [row].

    The kernel takes every scale for a normal number, so a block whose scale is zero gets codes of zero.
    """
    codes = (codes.unflatten(1, (-1, NVFP4_BLOCK)) * (scales != 0)[..., None]).flatten(1)
    held = in_groups((scales.view(torch.int16) >> E5M3_SHIFT).to(torch.uint8), NVFP4.group // NVFP4_BLOCK)
    return Codes(NVFP4, codes.shape[1], in_groups(codes, NVFP4.group), held, factors=factors, divides=divides)


def nvfp4_weights(codes: Tensor, scales: Tensor, factors: Tensor) -> Tensor:
    """FP32 [..., 128] from codes of that shape, their uint8 scales [..., 8], and factors that broadcast with those."""
    return e2m1_weights(codes, e5m3_values(scales).mul_(factors))


def e5m3_values(scales: Tensor) -> Tensor:
    return (scales.to(torch.int16) << E5M3_SHIFT).view(torch.float16).float()


def e2m1_weights(codes: Tensor, scales: Tensor) -> Tensor:
    """From [..., column] and FP32 [..., block]. E2M1's bits in the same fields of an E4M3 mean 1/64 as much."""
    steps = ((codes & 8) << 4 | (codes & 7) << 2).to(torch.uint8).view(FP8).float().mul_(64)
    return steps.view(*scales.shape, -1).mul_(scales[..., None]).flatten(-2)


def int_scales(scales: Tensor, bits: int) -> Tensor:
    """FP32 with the last `bits` bits cleared for the zero point. A scale of 16 bits loses nothing."""
    return (scales.float().view(torch.int32) & -1 << bits).view(torch.float32)


def in_groups(values: Tensor, group: int) -> Tensor:
    """[row, column] as [row, group, column in group], padded with zeros."""
    padding = -values.shape[1] % group
    return (torch.nn.functional.pad(values, (0, padding)) if padding else values).view(len(values), -1, group)
