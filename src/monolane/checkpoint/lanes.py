"""Laneformer's matrices, stored as [lane, out, in], as the ordinary ones that tensor parallelism would cut so."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from monolane.checkpoint.files import TensorFiles
from monolane.checkpoint.source import Band, row_slices
from monolane.weights.codes import SLAB_BYTES

_BY_ROWS = (".wq.weight", ".wk.weight", ".wv.weight", ".w1.weight", ".w3.weight")
BY_COLUMNS = (".wo.weight", ".w2.weight")
_SLAB_VALUES = SLAB_BYTES // 4


class LaneFiles:
    """A `TensorSource`. The lanes lie one below another, or side by side in a matrix that gives a block's output."""

    def __init__(self, files: TensorFiles, lanes: int, *, head_by_lane: bool) -> None:
        self._files = files
        self._lanes = lanes
        self._by_rows = (*_BY_ROWS, "lm_head.weight") if head_by_lane else _BY_ROWS
        self.names, self.dtype, self.equal = files.names, files.dtype, files.equal

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        if name.endswith(self._by_rows):
            shape = (self._lanes, shape[0] // self._lanes, shape[1])
        elif name.endswith(BY_COLUMNS):
            shape = (self._lanes, shape[0], shape[1] // self._lanes)
        self._files.check(name, shape)

    def slabs(
        self, name: str, shape: tuple[int, ...], device: torch.device, band: Band | None = None
    ) -> Iterator[Tensor]:
        self.check(name, shape)
        step = max(1, _SLAB_VALUES // math.prod(shape[1:]))
        if name.endswith(self._by_rows):
            height = shape[0] // self._lanes
            start, stop = (band.start, band.stop) if band else (0, shape[0])
            for lane in range(self._lanes):
                own = Band(max(start - lane * height, 0), min(stop - lane * height, height), height)
                for rows in row_slices(height, step, own):
                    yield self._files.read(name, (slice(lane, lane + 1), rows), device)[0]
        elif name.endswith(BY_COLUMNS):
            for rows in row_slices(shape[0], step, band):
                yield self._files.read(name, (slice(None), rows), device).transpose(0, 1).flatten(1)
        else:
            yield from self._files.slabs(name, shape, device, band)
