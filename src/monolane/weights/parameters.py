"""What a block says of its weights, and what it gets once they are loaded."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal

import torch
from torch import Tensor

from monolane.weights.matrix import Matrix

_COPY_BYTES = 16  # a bulk copy's address and size are multiples


@dataclass(frozen=True)
class Parameter:
    """One of a block's matrices or vectors, made of the rows of one or more of the checkpoint's tensors."""

    parts: Mapping[str, int]  # the block's name for each tensor, and its rows
    columns: int | None = None  # None for a vector
    interleave: int | None = None  # the parts take turns, this many rows each; otherwise one follows another
    read: tuple[int, int] = (1, 1)  # a token reads so many rows out of every so many
    # The height of a matrix's tiles: whichever deals them evenly to the SMs; 16 rows; or that of the residual's tiles,
    # which a matrix needs if its output is added to the residual.
    tiling: Literal["even", "full", "residual"] = "even"
    # For a vector that must not be rounded to the model's type: FP32 or int32. A small table is such a vector, row
    # after row, whose `Stored` has the table's shape and a place for each value.
    dtype: torch.dtype | None = None
    # A large table of which a token reads few rows. It is held row after row, in `dtype` if it has one, and apart from
    # the other weights, so that it can stay in host memory. Its block finds it among the vectors.
    offloadable: bool = False
    # A matrix that stays in 16 bits in a quantised model. Small gates do, since a coarser router would choose other
    # experts and a coarser decay would add up.
    plain: bool = False

    @property
    def rows(self) -> int:
        return sum(self.parts.values())

    @property
    def rows_read(self) -> int:
        return self.rows * self.read[0] // self.read[1]

    @property
    def values(self) -> int:
        return self.rows * (self.columns or 1)

    @property
    def spans(self) -> dict[str, range]:
        """Each part's rows, counted as if one part followed another."""
        ends = accumulate(self.parts.values())
        return {part: range(end - rows, end) for (part, rows), end in zip(self.parts.items(), ends, strict=True)}

    def padded_row_bytes(self, dtype: torch.dtype) -> int:
        """Of an offloadable table, whose rows are copied one by one."""
        return -(-(self.columns or 1) * (self.dtype or dtype).itemsize // _COPY_BYTES) * _COPY_BYTES

    def shape_of(self, part: str) -> tuple[int, ...]:
        return (self.parts[part],) if self.columns is None else (self.parts[part], self.columns)

    def places(self, rows: Tensor) -> Tensor:
        """Where rows go that are counted as in `spans`."""
        if self.interleave is None:
            return rows
        part_rows = self.rows // len(self.parts)
        turn = rows % part_rows // self.interleave * len(self.parts) + rows // part_rows
        return turn * self.interleave + rows % self.interleave


@dataclass(frozen=True)
class Weights:
    """A block's loaded parameters, by the names that `parameters()` gave them."""

    matrices: dict[str, Matrix] = field(default_factory=dict)
    vectors: dict[str, Tensor] = field(default_factory=dict)
    shard: int = 0  # whose they are


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """Normalises the last axis, and rounds to the weights' type."""
    return torch.nn.functional.rms_norm(x, gain.shape, gain.to(x.dtype), eps).to(gain.dtype)
