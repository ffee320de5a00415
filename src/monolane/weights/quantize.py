"""Quantising while loading: round to nearest, with no calibration data."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from monolane.weights.codes import FP8, INT4_MAX, SLAB_BYTES, Codes, Slab, in_groups, int4_scales
from monolane.weights.formats import Format

_PIECE_VALUES = SLAB_BYTES // 8  # the work takes two FP32 copies of a piece
_LEAST_SCALE = 2.0**-100  # so that a group of zeros divides by something


def in_format(slabs: Iterable[Slab], format: Format | None) -> Iterator[Slab]:
    """The same rows, quantised if they should be and are not yet."""
    for slab in slabs:
        if format is None or isinstance(slab, Codes):
            yield slab
        else:
            yield from (quantize(piece, format) for piece in slab.split(max(1, _PIECE_VALUES // slab.shape[1])))


def quantize(rows: Tensor, format: Format) -> Codes:
    """A weight that is not finite spoils its group's scale, and so shows in the logits as it would at 16 bits."""
    values = in_groups(rows, format.group).float()
    low, high = values.aminmax(dim=2, keepdim=True)
    if format.kind == "fp8":
        scales = (torch.maximum(-low, high) / torch.finfo(FP8).max).clamp_(min=_LEAST_SCALE)
        return Codes(format, rows.shape[1], (values / scales).to(FP8).view(torch.uint8), scales[..., 0])
    # The levels span the whole group, and zero. Clipping its outliers lowers the squared error but raises perplexity.
    scales = int4_scales(((high.clamp_(min=0) - low.clamp_(max=0)) / INT4_MAX).clamp_(min=_LEAST_SCALE))
    zeros = (-low / scales).round_()
    codes = (values / scales).round_().add_(zeros).clamp_(0, INT4_MAX).to(torch.uint8)
    return Codes(format, rows.shape[1], codes, scales[..., 0], zeros[..., 0].to(torch.uint8))
