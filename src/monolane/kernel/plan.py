"""Where a model's weights lie and how its work is split, on a device with so many SMs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from monolane.kernel.target import Target
from monolane.models.model import Identity, Model, Stage
from monolane.models.sharding import split
from monolane.weights.formats import TILE_ROWS

_SHORT_TILE_ROWS = (12, 8)  # by fours, so that a group of scales keeps its alignment; below 8 a copy is too short
_ALIGN_BYTES = 128


@dataclass(frozen=True)
class Placement:
    # From the start of the stage, and so negative for a table that an earlier stage holds. For an offloadable
    # parameter, from the start of those.
    offset_bytes: int
    tile_rows: int


@dataclass(frozen=True)
class StagePlan:
    start_bytes: int
    size_bytes: int
    placements: Mapping[str, Placement]


@dataclass(frozen=True)
class Plan:
    """For one shard, which is the whole model unless it has lanes or there are several ranks."""

    model: Model
    dtype: torch.dtype
    target: Target  # a shard's share of the device
    ranks: int = 1
    local_shards: int = 1  # in one launch

    @classmethod
    def of(cls, whole: Model, dtype: torch.dtype, device: Target, ranks: int = 1, processes: int = 1) -> "Plan":
        model = split(whole, ranks)
        local = model.shards // processes
        return cls(model, dtype, replace(device, sms=max(1, device.sms // local)), ranks, local)

    @property
    def grid(self) -> int:
        """How many SMs a launch uses."""
        return self.local_shards * self.target.sms

    @cached_property
    def stages(self) -> tuple[StagePlan, ...]:
        """All weights lie in one allocation, in the order of the stages, so that a layer's address is a sum."""
        plans = []
        addresses: dict[Identity, int] = {}
        offloadable, end = self.model.offloadable_places(self.dtype)[0], 0
        for stage in self.model.all_stages:
            start, placements = end, {}
            for role, parameter in stage.parameters.items():
                if parameter.offloadable:
                    placements[role] = Placement(offloadable[stage.identity(role)], 1)
                    continue
                packed = stage.formats.get(role)
                if parameter.tiling == "full" or parameter.columns is None or (packed and packed.needs_full_tiles):
                    tile_rows = TILE_ROWS
                elif parameter.tiling == "residual":
                    tile_rows = self.residual_tile_rows
                else:
                    tile_rows = self.tile_rows(parameter.rows, packed=role in stage.formats)
                if stage.identity(role) not in addresses:
                    addresses[stage.identity(role)] = end
                    size_bytes = _ceil(parameter.rows, tile_rows) * tile_rows * stage.row_bytes(role, self.dtype)
                    end += _ceil(size_bytes, _ALIGN_BYTES) * _ALIGN_BYTES
                placements[role] = Placement(addresses[stage.identity(role)] - start, tile_rows)
            plans.append(StagePlan(start, end - start, placements))
        return tuple(plans)

    @property
    def weight_bytes(self) -> int:
        return self.stages[-1].start_bytes + self.stages[-1].size_bytes

    @cached_property
    def distinct_stages(self) -> list[list[tuple[Stage, int]]]:
        """The model's and its drafter's, each with the number of those that have the same block and formats."""

        def counted(stages: Sequence[Stage]) -> list[tuple[Stage, int]]:
            keys = [(stage.block, tuple(stage.formats.items())) for stage in stages]
            return [(stages[keys.index(key)], count) for key, count in Counter(keys).items()]

        return [counted(self.model.stages), counted(self.model.all_stages[len(self.model.stages) :])]

    def paced_bytes(self, positions: Sequence[int]) -> int:
        """What a shard streams in one pass of jobs at these positions, less what is urgent."""
        shared, per_token = self._paced_weight_bytes
        return shared + sum(per_token + self.model.memory_bytes_moved(self.dtype, position) for position in positions)

    @cached_property
    def _paced_weight_bytes(self) -> list[int]:
        """Those that the tokens of a pass share, and those that each reads for itself."""
        paced = [(phase, size) for phase, size in self.model.weight_phases(self.dtype) if not phase.urgent]
        return [sum(size for phase, size in paced if phase.per_token == own) for own in (False, True)]

    def tile_rows(self, rows: int, *, packed: bool = False) -> int:
        """The tallest tile that leaves the busiest SM within 5% of the fewest rows it could have.

        3,072 rows in tiles of 16 give 60 of 132 SMs twice the work of the others; tiles of 12 give 128 the same.
        A short tile takes as long to unpack as a full one, so a `packed` matrix never gets more tiles for that.
        """
        tiles = {tile: _ceil(_ceil(rows, tile), self.target.sms) for tile in (TILE_ROWS, *_SHORT_TILE_ROWS)}
        busiest = {tile: count * tile for tile, count in tiles.items() if not packed or count == tiles[TILE_ROWS]}
        return max(tile for tile, most in busiest.items() if most <= 1.05 * min(busiest.values()))

    @cached_property
    def residual_tile_rows(self) -> int:
        """An SM adds to the same rows of the residual in every block. Stacked matrices must each be whole tiles."""
        hidden, stages = self.model.head.hidden, self.model.all_stages
        if any(format.needs_full_tiles for stage in stages for format in stage.formats.values()):
            return TILE_ROWS
        rows = self.tile_rows(hidden, packed=any(stage.has_packed_output for stage in stages))
        heights = {each.rows for stage in stages for each in stage.parameters.values() if each.tiling == "residual"}
        return TILE_ROWS if heights != {hidden} and hidden % rows else rows


def _ceil(a: int, b: int) -> int:
    return -(-a // b)
