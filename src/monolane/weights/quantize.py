"""Quantising while loading, with no calibration data.

A few channels of a layer's input are far larger than the rest, so errors in their columns do most of the harm.
Training leaves its mark on those columns: their weights are unusually large or unusually small. So the 4-bit formats
try several scales for each group, and keep the one that errs least where such columns count most.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from monolane.errors import MonolaneError
from monolane.weights.codes import (
    FP8,
    SLAB_BYTES,
    Codes,
    Slab,
    in_groups,
    int_scales,
    mxfp4_codes,
    nvfp4_codes,
    symmetric_int4_codes,
    weights_of,
    widened,
)
from monolane.weights.formats import MXFP4_BLOCK, NVFP4_BLOCK, SYMMETRIC_INT4, SYMMETRIC_ZERO, Format

_PIECE_VALUES = SLAB_BYTES // 8  # the work takes a few FP32 copies of a piece
_LEAST_SCALE = 2.0**-100  # so that a group of zeros divides by something
_E2M1_MAX = 6
_FP32_EXPONENT = 0x7F80_0000
_E5M3_STEP = 1 << 20  # from one FP32 with three bits of mantissa to the next, in its bits
# Our blocks' scales have a bit of exponent more than a published one's, so one factor suits all tensors, and a row's
# codes depend on no other row. Below the least scale, an FP16 kernel would round a code times its scale.
_NVFP4_FACTOR = 2.0**-11
_NVFP4_SCALES = (2.0**-6, 61_440.0)
# The scales that are tried, the plain one first. For INT4 they are multiples of that which spans the group, and for
# NVFP4 an octave of steps from that which takes the block's largest weight to 6. These and the next two constants were
# chosen by the divergence of SmolLM2-135M's and -360M's predictions from those at 16 bits.
_INT4_STRETCHES = (1, 1.12, 1.08, 1.04, 0.96, 0.92, 0.88, 0.84)
_NVFP4_STEPS = (0, -1, 1, 2, 3, 4, 5, 6)
_IMPORTANCE_POWER = 4
_MOST_IMPORTANCE = 1000.0


def in_format(
    slabs: Iterable[Slab], format: Format | None, first_slab: Callable[[], Slab] | None = None
) -> Iterator[Slab]:
    """The same rows in this format: plain ones are quantised, and codes are only moved.

    A tensor's columns are judged by its first slab. Where `slabs` are only some of its rows, `first_slab` must read
    that, so that a row gets the same codes however the tensor is sharded.
    """
    importance = None
    for slab in slabs:
        if format is None:
            yield slab
        elif isinstance(slab, Codes):
            yield widened(slab, format)
        else:
            if importance is None and format.bits == 4:
                importance = column_importance(weights_of(first_slab()) if first_slab else slab)
            for piece in slab.split(max(1, _PIECE_VALUES // slab.shape[1])):
                yield quantize(piece, format, importance)


def column_importance(rows: Tensor) -> Tensor:
    """FP32 [column]: it grows as a column's mean square departs from the median column's, in either direction."""
    squares = torch.linalg.vector_norm(rows, dim=0, dtype=torch.float32).square_()
    ratios = (squares / squares.sort().values[len(squares) // 2]).pow_(_IMPORTANCE_POWER)
    return torch.add(ratios, ratios.reciprocal()).nan_to_num_(nan=1).clamp_(max=_MOST_IMPORTANCE)


def quantize(rows: Tensor, format: Format, importance: Tensor | None = None) -> Codes:
    """A weight that is not finite spoils its group's scale, and so shows in the logits as it would at 16 bits."""
    if importance is None:
        importance = torch.ones(rows.shape[1], dtype=torch.float32, device=rows.device)
    if format.block:
        return _nvfp4(rows, importance) if format.kind == "nvfp4" else _mxfp4(rows)
    if format.symmetric:
        return _symmetric_int4(rows)
    values = in_groups(rows, format.group).float()
    low, high = values.aminmax(dim=2, keepdim=True)
    if format.kind == "fp8":
        scales = (torch.maximum(-low, high) / torch.finfo(FP8).max).clamp_(min=_LEAST_SCALE)
        return Codes(format, rows.shape[1], (values / scales).to(FP8).view(torch.uint8), scales[..., 0])
    most, low, high = (1 << format.bits) - 1, low.clamp_(max=0), high.clamp_(min=0)
    spanning, middle = ((high - low) / most).clamp_(min=_LEAST_SCALE), (high + low) / 2

    def zeros(scales: Tensor) -> Tensor:
        return (most / 2 - middle / scales).round_().clamp_(0, most)

    def steps(scales: Tensor) -> Tensor:
        least = -zeros(scales)
        return (values / scales).round_().clamp_(least, least + most)

    tried = [int_scales(spanning * each, format.bits) for each in (_INT4_STRETCHES if format.bits == 4 else (1,))]
    scales = _best_scales(values, tried, steps, importance)
    codes = steps(scales).add_(zeros(scales)).to(torch.uint8)
    return Codes(format, rows.shape[1], codes, scales[..., 0], zeros(scales)[..., 0].to(torch.uint8))


def _best_scales(values: Tensor, tried: list[Tensor], steps: Callable[[Tensor], Tensor], importance: Tensor) -> Tensor:
    """For each group of [row, group, column], the first scale with the least weighted error. `steps` rounds to one."""
    weights = in_groups(importance[None], values.shape[2])
    errors = [steps(each).mul_(each).sub_(values).square_().mul_(weights).sum(dim=2, keepdim=True) for each in tried]
    return torch.cat(tried, dim=2).gather(2, torch.cat(errors, dim=2).argmin(dim=2, keepdim=True))


def _nvfp4(rows: Tensor, importance: Tensor) -> Codes:
    values = in_groups(rows, NVFP4_BLOCK).float() / _NVFP4_FACTOR
    sizes = values.abs()
    plain = sizes.amax(dim=2, keepdim=True) / _E2M1_MAX
    if not plain.max() <= _NVFP4_SCALES[1]:
        limit = _E2M1_MAX * _NVFP4_SCALES[1] * _NVFP4_FACTOR
        raise MonolaneError(f"nvfp4 holds weights up to {limit:g}, and the checkpoint has {float(rows.abs().max()):g}")
    nearest = plain.clamp_(min=_NVFP4_SCALES[0]).view(torch.int32) + _E5M3_STEP // 2 & -_E5M3_STEP
    tried = [(nearest + step * _E5M3_STEP).view(torch.float32).clamp_(*_NVFP4_SCALES) for step in _NVFP4_STEPS]
    scales = _best_scales(sizes, tried, lambda scales: _nearest_e2m1(sizes / scales), importance)
    factors = values.new_full((len(rows),), _NVFP4_FACTOR)
    return nvfp4_codes(_e2m1_codes(values / scales).flatten(1), scales[..., 0].half(), factors)


def _mxfp4(rows: Tensor) -> Codes:
    """Only random weights that stand in for a published checkpoint's come here."""
    values = in_groups(rows, MXFP4_BLOCK).float()
    exponents = (values.abs().amax(dim=2, keepdim=True) / _E2M1_MAX).clamp_(min=_LEAST_SCALE).log2_().ceil_()
    codes = _e2m1_codes(values / exponents.exp2()).flatten(1)
    return replace(mxfp4_codes(codes, (exponents[..., 0] + 127).to(torch.uint8)), columns=rows.shape[1])


def _symmetric_int4(rows: Tensor) -> Codes:
    """As with MXFP4, only random weights come here."""
    values = in_groups(rows, SYMMETRIC_INT4.group).float()
    scales = (values.abs().amax(dim=2) / (SYMMETRIC_ZERO - 1)).clamp_(min=_LEAST_SCALE).bfloat16()
    codes = (values / scales[..., None]).round_().add_(SYMMETRIC_ZERO).to(torch.uint8)
    return replace(symmetric_int4_codes(codes, scales), columns=rows.shape[1])


def _nearest_e2m1(sizes: Tensor) -> Tensor:
    """Rounds FP32 magnitudes in place, by adding and taking away a number whose last place is the levels' spacing."""
    powers = sizes.clamp_(max=_E2M1_MAX).clamp(min=1).view(torch.int32).bitwise_and_(_FP32_EXPONENT).view(torch.float32)
    return sizes.add_(powers, alpha=2**22).sub_(powers, alpha=2**22)


def _e2m1_codes(values: Tensor) -> Tensor:
    """The nearest codes. They are the fields of an E4M3 that is 1/64 as large."""
    bits = _nearest_e2m1(values.abs()).div_(64).to(FP8).view(torch.uint8)
    return (bits >> 2).add_(values < 0, alpha=8)
