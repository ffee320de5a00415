"""Which rows and columns of a whole parameter each shard holds."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from monolane.errors import MonolaneError
from monolane.weights.formats import Format

ABSENT = -1


@dataclass(frozen=True)
class Partition:
    """Consecutive rows or columns, dealt to the shards in order. What a shard gets from past their end is zeros."""

    whole: int
    each: int
    copies: int = 1  # so many neighbouring shards hold the same ones
    repeats: int = 1  # so many such ranges follow one another, as experts do

    @classmethod
    def of_heads(cls, count: int, shards: int, what: str) -> Self:
        if count % shards:
            raise MonolaneError(f"tensor_parallel_size={shards} does not divide the model's {count} {what}")
        return cls(count, count // shards)

    @classmethod
    def of_shared_heads(cls, count: int, shards: int, what: str) -> Self:
        """Where there are fewer than shards, each goes to all the shards whose heads use it."""
        if count % shards and shards % count:
            raise MonolaneError(
                f"tensor_parallel_size={shards} neither divides the model's {count} {what} nor is a multiple of them"
            )
        return cls(count, max(1, count // shards), copies=max(1, shards // count))

    @classmethod
    def padded(cls, size: int, shards: int, multiple: int) -> Self:
        return cls(size, -(-size // (shards * multiple)) * multiple)

    def first(self, shard: int) -> int:
        return shard // self.copies * self.each

    def times(self, size: int) -> Self:
        """From a partition of heads, that of their values."""
        return replace(self, whole=self.whole * size, each=self.each * size)


@dataclass(frozen=True)
class Cut:
    # One after another, counted as in `Parameter.spans`; none if each shard has every row.
    rows: tuple[Partition, ...] = ()
    columns: Partition | None = None
    format: Format | None = None  # of the whole rows, which are quantised before they are cut

    @classmethod
    def first_only(cls, rows: int) -> Self:
        """For a bias, which the sum over the shards must hold once."""
        return cls((Partition(rows, rows),))

    def rows_in(self, shard: int, device: torch.device) -> Tensor:
        """For each row of the whole parameter, its number in the shard's, or `ABSENT`."""
        pieces, start = [], 0
        for partition in self.rows:
            offsets = torch.arange(partition.whole, device=device) - partition.first(shard)
            rows = start + partition.each * torch.arange(partition.repeats, device=device)[:, None] + offsets
            pieces.append(rows.where((offsets >= 0) & (offsets < partition.each), ABSENT).flatten())
            start += partition.each * partition.repeats
        return torch.cat(pieces)


Cuts = dict[str, Cut]
"""By parameter. Every shard holds all of one that has no cut, and a cut for one that the block lacks is ignored."""
