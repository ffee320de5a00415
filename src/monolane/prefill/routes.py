"""The discrete choices that a sequence's tokens make, recorded for the check: experts, and an indexer's entries."""

from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from monolane.jobs import MAX_DRAFTS
from monolane.models.model import Model


@dataclass(frozen=True)
class Routes:
    """A row for each position, in which each block has as many columns as it makes choices. -1 stands for none.

    After the model's blocks come the drafter's, once for each draft that it may make.
    """

    table: Tensor  # int32, as is the next
    device_starts: Tensor  # `starts`, for the kernel
    starts: tuple[int, ...]  # each block's first column, and then the length of a row
    blocks: int  # the model's

    @classmethod
    def empty(cls, model: Model, positions: int, device: torch.device) -> "Routes":
        stages = model.stages + model.all_stages[len(model.stages) :] * MAX_DRAFTS
        starts = tuple(accumulate((stage.block.choices() for stage in stages), initial=0))
        table = torch.full((positions, starts[-1]), -1, dtype=torch.int32, device=device)
        return cls(table, torch.tensor(starts, dtype=torch.int32, device=device), starts, len(model.stages))

    def of_block(self, block: int) -> Tensor:
        """[position, choice]."""
        return self.table[:, self.starts[block] : self.starts[block + 1]]

    def of_choosers(self) -> list[Tensor]:
        """Those of the model's blocks that make any, in their order."""
        return self._made_by(range(self.blocks))

    def of_draft(self, position: int, draft: int) -> list[Tensor]:
        """The same of the drafter's blocks, in the row at this position that gave this draft."""
        count = (len(self.starts) - 1 - self.blocks) // MAX_DRAFTS
        first = self.blocks + draft * count
        return [own[position] for own in self._made_by(range(first, first + count))]

    def _made_by(self, blocks: range) -> list[Tensor]:
        return [own for own in map(self.of_block, blocks) if own.shape[1]]

    def copy(self) -> "Routes":
        return replace(self, table=self.table.clone())
