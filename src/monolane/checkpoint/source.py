"""Where weights come from: a checkpoint's files, or a random generator."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from monolane.weights.codes import Slab

STACK = ".experts.*."  # in the name of a tall tensor, which has the rows of every expert in turn
AS_STORED = "stored:"  # before the name of a tensor whose own values are wanted, even if they are codes
RANDOM_CODES = "codes"  # ends the name of a random tensor that is to be drawn as bytes


@dataclass(frozen=True)
class Band:
    """The rows from `start` to `stop` of a tensor, or of each expert in a tall one. That has `height` rows."""

    start: int
    stop: int
    height: int

    @classmethod
    def around(cls, wanted: Tensor) -> "Band | None":
        """The narrowest that has the rows of bool [expert, row], if there are any."""
        rows = wanted.any(dim=0).nonzero()
        return cls(int(rows[0]), int(rows[-1]) + 1, wanted.shape[1]) if len(rows) else None

    def holds(self, first: int, end: int, device: torch.device) -> Tensor:
        """A bool for each of these rows of the tensor."""
        rows = torch.arange(first, end, device=device) % self.height
        return (rows >= self.start) & (rows < self.stop)


def row_slices(rows: int, step: int, band: Band | None = None) -> list[slice]:
    """A tensor's rows, or those of its band, at most `step` at a time."""
    start, stop = (band.start, band.stop) if band else (0, rows)
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


class TensorSource(Protocol):
    def check(self, name: str, shape: tuple[int, ...]) -> None:
        """Raises a `MonolaneError` unless the tensor is there, whole, with this shape and a type that we read."""

    def slabs(
        self, name: str, shape: tuple[int, ...], device: torch.device, band: Band | None = None
    ) -> Iterator[Slab]:
        """The tensor or a band of it, in plain values or codes as stored, in slabs of about `SLAB_BYTES`."""
