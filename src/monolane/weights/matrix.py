"""A weight matrix in memory, as the blocks' PyTorch forward sees it."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from monolane.fused.products import Tiles
from monolane.weights.codes import Slab, weights_of


class Matrix(Protocol):
    @property
    def in_place(self) -> Tiles | None:
        """What `fused.products` needs, if that can multiply by the matrix where it lies."""

    def write(self, rows: Tensor, values: Slab) -> None:
        """Stores `values` as the rows with these indices. A packed matrix takes codes in its own format."""

    def read(self, rows: Tensor) -> Tensor:
        """The rows with these indices."""

    def unpacked(self, dtype: torch.dtype) -> Tensor:
        """All rows, which must not be written to."""

    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """`x @ matrix.T + bias`, for `x` of [tokens, columns]."""

    def multiply_gated(self, x: Tensor, bias: Tensor | None) -> Tensor | None:
        """SiLU of the product's gates times its ups, if one kernel can do it all. See `fused.products.Gate`."""

    def multiply_grouped(self, x: Tensor, ends: Tensor) -> Tensor:
        """For `len(ends)` matrices, one below another. Each multiplies its own run of `x`, which has that int32 end."""


@dataclass(frozen=True)
class PlainMatrix:
    """Row after row, as checkpoints store it."""

    values: Tensor

    @property
    def in_place(self) -> None:
        return None

    def write(self, rows: Tensor, values: Slab) -> None:
        self.values[rows] = weights_of(values).to(self.values.dtype)

    def read(self, rows: Tensor) -> Tensor:
        return self.values[rows]

    def unpacked(self, dtype: torch.dtype) -> Tensor:
        return self.values.to(dtype)

    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return torch.nn.functional.linear(x, self.values, bias)

    def multiply_gated(self, x: Tensor, bias: Tensor | None) -> None:
        return None

    def multiply_grouped(self, x: Tensor, ends: Tensor) -> Tensor:
        return grouped_product(x, self.values, ends)


def grouped_product(x: Tensor, stacked: Tensor, ends: Tensor) -> Tensor:
    """A matrix whose run is empty is not read. It is one launch in BF16 on Hopper and B200; elsewhere PyTorch loops."""
    return torch._grouped_mm(x, stacked.unflatten(0, (len(ends), -1)).mT, ends)
