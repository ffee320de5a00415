"""A model as the rest of the engine sees it: blocks in order, and the checkpoint's names for their tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch

from monolane.blocks import Attention, Block, DeltaNet, Embedding
from monolane.blocks.cache import CacheShape
from monolane.blocks.mixing import Mix
from monolane.blocks.rope import Rope
from monolane.blocks.state import StateShape
from monolane.checkpoint.formats import Format
from monolane.models.cuts import Cut
from monolane.models.lanes import Lanes

Identity = tuple[tuple[str, ...], Format | None]
"""A parameter's tensors and its format. Parameters with the same share their memory, as a tied table does."""


@dataclass(frozen=True)
class Stored:
    """One of the checkpoint's tensors, and where its rows go in a parameter."""

    name: str
    shape: tuple[int, ...]
    runs: tuple[range, ...]  # the place of each row in turn, counted as in `Parameter.spans`
    offset: float = 0.0  # added to each value of a vector


@dataclass(frozen=True)
class Stage:
    block: Block
    names: Mapping[str, str]  # from the block's name for each part to the checkpoint's
    formats: Mapping[str, Format] = field(default_factory=dict)  # of the parameters that are quantised
    layouts: Mapping[str, tuple[Stored, ...]] = field(default_factory=dict)  # of those not stored part by part
    mix: Mix = field(default_factory=Mix)
    cuts: Mapping[str, Cut] = field(default_factory=dict)  # of the parameters that the shards divide among them

    def stored(self, role: str) -> tuple[Stored, ...]:
        """The checkpoint's tensors behind a parameter. They, and their runs, are those of the whole model."""
        if role in self.layouts:
            return self.layouts[role]
        parameter = self.block.parameters()[role]
        spans = parameter.spans.items()
        return tuple(Stored(self.names[part], parameter.shape_of(part), (span,)) for part, span in spans)

    def tensors(self, role: str) -> tuple[str, ...]:
        return tuple(stored.name for stored in self.stored(role))

    def identity(self, role: str) -> Identity:
        return self.tensors(role), self.formats.get(role)

    def row_bytes(self, role: str, dtype: torch.dtype) -> int:
        columns = self.block.parameters()[role].columns or 1
        return self.formats[role].row_bytes(columns) if role in self.formats else columns * dtype.itemsize

    def rows_read(self, role: str) -> int:
        """By one token: one row of the embedding, and of experts the chosen."""
        return 1 if isinstance(self.block, Embedding) else self.block.parameters()[role].rows_read

    def parameter_bytes(self, dtype: torch.dtype) -> dict[Identity, int]:
        parameters = self.block.parameters().items()
        return {self.identity(role): parameter.rows * self.row_bytes(role, dtype) for role, parameter in parameters}


@dataclass(frozen=True)
class Model:
    stages: tuple[Stage, ...]  # an embedding, the layers' blocks, a head
    rope: Rope
    vocab: int
    max_positions: int
    shards: int = 1  # if more, the stages are those of each shard
    lanes: Lanes | None = None  # such a model runs only once it is split

    @property
    def cache_shape(self) -> CacheShape:
        attention = [stage.block for stage in self.stages if isinstance(stage.block, Attention)]
        return CacheShape(len(attention), attention[0].kv_heads, attention[0].head_dim)

    @cached_property
    def state_shape(self) -> StateShape | None:
        """None for a model that has only its cache to remember by."""
        blocks = [stage.block for stage in self.stages if isinstance(stage.block, DeltaNet)]
        if not blocks:
            return None
        first = blocks[0]
        return StateShape(len(blocks), first.value_heads, first.key_dim, first.value_dim, first.channels)

    @cached_property
    def last_to_remember(self) -> int:
        """The last stage that writes to the cache or the state. A prefill needs nothing after it."""
        return max(index for index, stage in enumerate(self.stages) if isinstance(stage.block, Attention | DeltaNet))

    def weight_bytes(self, dtype: torch.dtype) -> int:
        """What the weights occupy, a tied table counted once."""
        return sum({key: size for stage in self.stages for key, size in stage.parameter_bytes(dtype).items()}.values())

    def local_weight_bytes(self, dtype: torch.dtype, processes: int) -> int:
        """Those of all the shards that one of so many processes holds."""
        return self.shards // processes * self.weight_bytes(dtype)

    def bytes_per_token(self, dtype: torch.dtype, position: int) -> int:
        """What the token at this position must move: the weights that it uses, the cache, and the state both ways."""
        blocks = (stage.block for stage in self.stages)
        cached_values = sum(block.cache_values_read(position) for block in blocks if isinstance(block, Attention))
        state_bytes = 2 * self.state_shape.slot_bytes if self.state_shape else 0
        return self.weight_bytes_read(dtype) + state_bytes + cached_values * dtype.itemsize

    def weight_bytes_read(self, dtype: torch.dtype) -> int:
        """By one token."""
        packed_bytes, plain_values = self._weights_read
        return packed_bytes + plain_values * dtype.itemsize

    @cached_property
    def _weights_read(self) -> tuple[int, int]:
        """Bytes of quantised weights, and values of the others."""
        packed_bytes = plain_values = 0
        for stage in self.stages:
            for role, parameter in stage.block.parameters().items():
                rows, columns = stage.rows_read(role), parameter.columns or 1
                if role in stage.formats:
                    packed_bytes += rows * stage.formats[role].row_bytes(columns)
                else:
                    plain_values += rows * columns
        return packed_bytes, plain_values
