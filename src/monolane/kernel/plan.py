"""Where a model's weights lie and how its work is split, on a device with so many SMs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from monolane.blocks import Attention, DeltaNet, Experts, Head, Mlp
from monolane.kernel.abi import COLUMNS
from monolane.kernel.target import Target
from monolane.models.model import Identity, Model
from monolane.models.sharding import split

TILE_ROWS = 16  # of a tensor-core product
_SHORT_TILE_ROWS = (12, 8)  # by fours, so that a group of scales keeps its alignment; below 8 a copy is too short
_FULL_TILES = {"table", "gate_up"}  # the sampler and the gating count on 16 rows, and these have tiles enough to deal
_RESIDUAL_TILES = {"out", "down"}  # an SM adds to the same rows of the residual in every block
_ALIGN_BYTES = 128
_MAX_SPLITS = 64  # a lane merges two
_MEASURES = 3  # that the sampler keeps of each token

# A context of up to this many pages stays on one SM for each head. That SM falls behind the stream by as many chunks,
# but no exchange is needed to merge splits.
LEAD_PAGES = 8
# Copies of each vector that all SMs read, so that they do not all ask the same few slices of L2.
REPLICAS = 4


@dataclass(frozen=True)
class Placement:
    offset_bytes: int  # from the start of the stage; negative for a table that an earlier stage holds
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
    def blocks(self) -> int:
        """Of the launch: one for each SM in use."""
        return self.local_shards * self.target.sms

    @cached_property
    def stages(self) -> tuple[StagePlan, ...]:
        """All weights lie in one allocation, in the order of the stages, so that a layer's address is a sum."""
        plans = []
        addresses: dict[Identity, int] = {}
        end = 0
        for stage in self.model.stages:
            start, placements = end, {}
            for role, parameter in stage.block.parameters().items():
                if role in _FULL_TILES or parameter.columns is None:
                    tile_rows = TILE_ROWS
                elif role in _RESIDUAL_TILES:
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

    def paced_bytes(self, positions: Sequence[int]) -> int:
        """What a shard streams in one pass of jobs at these positions, less what the kernel marks `urgent`.

        The head is urgent, as are the chosen experts' gates and ups. Each job has its own cache, state and experts.
        """
        weights = self.model.weight_bytes_read(self.dtype)
        head, gates_and_ups, downs = self._head_and_expert_bytes
        own = sum(self.model.bytes_per_token(self.dtype, position) - weights + downs for position in positions)
        return weights - head - gates_and_ups - downs + own

    @cached_property
    def _head_and_expert_bytes(self) -> tuple[int, int, int]:
        def read_bytes(kind: type, role: str) -> int:
            stages = (stage for stage in self.model.stages if isinstance(stage.block, kind))
            return sum(stage.rows_read(role) * stage.row_bytes(role, self.dtype) for stage in stages)

        return read_bytes(Head, "table"), read_bytes(Experts, "gate_up"), read_bytes(Experts, "down")

    def tile_rows(self, rows: int, *, packed: bool = False) -> int:
        """The tallest tile that leaves the busiest SM within 5% of the fewest rows it could have.

        3,072 rows in tiles of 16 give 60 of 132 SMs twice the work of the others; tiles of 12 give 128 the same.
        A short tile takes as long to unpack as a full one, so a `packed` matrix never gets more tiles for that.
        """
        tiles = {tile: _ceil(_ceil(rows, tile), self.target.sms) for tile in (TILE_ROWS, *_SHORT_TILE_ROWS)}
        busiest = {tile: count * tile for tile, count in tiles.items() if not packed or count == tiles[TILE_ROWS]}
        return max(tile for tile, most in busiest.items() if most <= 1.05 * min(busiest.values()))

    @property
    def attention(self) -> Attention:
        """The first attention block. The others have its heads."""
        return next(stage.block for stage in self.model.stages if isinstance(stage.block, Attention))

    @cached_property
    def experts(self) -> Experts | None:
        """The first block of experts. The others have as many."""
        return next((stage.block for stage in self.model.stages if isinstance(stage.block, Experts)), None)

    @cached_property
    def residual_tile_rows(self) -> int:
        """Experts lie one after another, so each must be whole tiles."""
        rows = self.tile_rows(self.attention.hidden, packed=any("down" in stage.formats for stage in self.model.stages))
        return TILE_ROWS if self.experts and self.attention.hidden % rows else rows

    @cached_property
    def qkv_words(self) -> int:
        """The most that attention or a recurrence takes in: two 16-bit values a word, or one of `ba` in FP32."""
        blocks = {stage.block for stage in self.model.stages if isinstance(stage.block, DeltaNet)}
        recurrent = (block.parameters()["qkvz"].rows // 2 + block.parameters()["ba"].rows for block in blocks)
        return max([self.attention.parameters()["qkv"].rows // 2, *recurrent])

    @cached_property
    def mixed_values(self) -> int:
        """The most that any `out` takes in."""
        blocks = {stage.block for stage in self.model.stages if isinstance(stage.block, Attention | DeltaNet)}
        return max(block.parameters()["out"].columns or 0 for block in blocks)

    @property
    def gated_values(self) -> int:
        """The most that any `down` takes in. Each expert's share is padded to whole groups."""
        widths = []
        for stage in self.model.stages:
            group = stage.formats["down"].group if "down" in stage.formats else 1
            if isinstance(stage.block, Mlp):
                widths.append(stage.block.width)
            elif isinstance(stage.block, Experts):
                widths.append(stage.block.taken * _ceil(stage.block.width, group) * group)
        return max(widths)

    @property
    def splits(self) -> int:
        """How many SMs share one KV head's positions."""
        return max(1, min(self.target.sms // self.attention.kv_heads, _MAX_SPLITS))

    @property
    def head(self) -> Head:
        block = self.model.stages[-1].block
        assert isinstance(block, Head)
        return block

    @property
    def head_tiles_per_sm(self) -> int:
        return _ceil(_ceil(self.head.vocab, TILE_ROWS), self.target.sms)

    @property
    def candidate_values(self) -> int:
        return COLUMNS * self.blocks * _MEASURES * self.head_tiles_per_sm * TILE_ROWS

    @property
    def mail_bytes(self) -> int:
        """Enough for the `Mail` of device/exchange.cuh, which checks it."""
        a = self.attention
        values = a.hidden + self.gated_values + self.mixed_values + 2 * self.qkv_words
        words = values // 2 + a.heads * self.splits * (a.head_dim + 4) + 16 * self.target.sms
        words += self.experts.held + 1 if self.experts else 2
        return COLUMNS * 8 * words + 8 * _ALIGN_BYTES

    @property
    def delay(self) -> int:
        """How many blocks pass before a lane gets the others' outputs; 0 if none come late."""
        return max(stage.mix.delay for stage in self.model.stages)

    @property
    def only_delayed(self) -> bool:
        """Whether the layers and the head take the other shards' outputs late or never."""
        mixes = (stage.mix for stage in self.model.stages[1:-1])
        return self.delay > 0 and self.head.merge is None and not any(mix.now for mix in mixes)

    @property
    def inbox_bytes(self) -> int:
        """Enough for the `Inbox` of device/shards.cuh, which checks it."""
        slots = 2 * max(self.delay, 1) + 1
        return COLUMNS * 8 * self.model.shards * (slots * self.attention.hidden + 16)


def _ceil(a: int, b: int) -> int:
    return -(-a // b)
