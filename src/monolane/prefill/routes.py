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

    After the model's blocks comes one for each draft that an MTP head may make, with the experts of that draft.
    """

    table: Tensor  # int32, as is the next
    device_starts: Tensor  # `starts`, for the kernel
    starts: tuple[int, ...]  # each block's first column, and then the length of a row

    @classmethod
    def empty(cls, model: Model, positions: int, device: torch.device) -> "Routes":
        own, drafters = model.stages, model.all_stages[len(model.stages) :]
        last = next((count for stage in reversed(drafters) if (count := stage.block.choices())), 0)
        starts = tuple(accumulate([*(stage.block.choices() for stage in own), *[last] * MAX_DRAFTS], initial=0))
        table = torch.full((positions, starts[-1]), -1, dtype=torch.int32, device=device)
        return cls(table, torch.tensor(starts, dtype=torch.int32, device=device), starts)

    @property
    def blocks(self) -> int:
        return len(self.starts) - 1 - MAX_DRAFTS

    def of_block(self, block: int) -> Tensor:
        """[position, choice]."""
        return self.table[:, self.starts[block] : self.starts[block + 1]]

    def of_draft(self, position: int, draft: int) -> Tensor:
        return self.of_block(self.blocks + draft)[position]

    def of_choosers(self) -> list[Tensor]:
        """Those of the model's blocks that make any, in their order."""
        return [own for own in map(self.of_block, range(self.blocks)) if own.shape[1]]

    def copy(self) -> "Routes":
        return replace(self, table=self.table.clone())
