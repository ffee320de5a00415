"""A model that the engine runs. Its bytes, its shards and its memory follow the engine's own rules."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Self

import torch

from monolane.backends.capacity import GPU_WORKING_BYTES, extra_rope_bytes, useful_cache_bytes
from monolane.blocks import Attention, DeltaNet, Embedding, Experts, Head, Mlp
from monolane.blocks.block import Phase
from monolane.checkpoint.folder import Checkpoint
from monolane.checkpoint.schemes import Schemes
from monolane.estimate.storage import stored_bits
from monolane.estimate.timing import WINDOW_COLUMNS, Arithmetic, SizedPhase
from monolane.memory.sizes import LEAST_SLOTS
from monolane.models import describe
from monolane.models.model import Model, Stage, Stored
from monolane.models.sharding import split

_DTYPE = torch.bfloat16  # the kernel holds whatever is not quantised in 16 bits
_FITTED_BLOCKS = (Embedding, Attention, DeltaNet, Mlp, Experts, Head)


@dataclass(frozen=True, eq=False)
class Described:
    name: str
    gpus: int  # how many share it. If they cannot, `phases` and `memory_bytes` raise a `MonolaneError`
    model: Model
    stored_dtype: torch.dtype
    schemes: Schemes | None
    runnable = True  # the other commands take it

    @classmethod
    def of(cls, name: str, gpus: int, checkpoint: Checkpoint) -> Self:
        return cls(name, gpus, describe(checkpoint), checkpoint.stored_dtype, checkpoint.schemes)

    @property
    def caveat(self) -> str | None:
        """Why its speed is a projection even on the card that the costs are fitted to."""
        fitted = all(type(stage.block) in _FITTED_BLOCKS for stage in self.model.stages)
        return None if fitted else "the costs are fitted to models without its kind of attention or residual"

    @property
    def max_positions(self) -> int:
        return self.model.max_positions

    @cached_property
    def weight_bytes_per_token(self) -> int:
        """The rows that `Model.bytes_per_token` counts, each at its size on disk."""
        parameters = ((stage, *each) for stage in self.model.stages for each in stage.parameters.items())
        return round(sum(each.rows_read * self._stored_row_bytes(stage, role) for stage, role, each in parameters))

    def bytes_per_token(self, position: int) -> int:
        """The whole model's weights as the engine holds them, its cache, and its state both ways."""
        return self.model.bytes_per_token(_DTYPE, position)

    def phases(self, position: int) -> Sequence[SizedPhase]:
        """Those of one token on each GPU."""
        local, phases = self._shard.shards // self.gpus, []  # a GPU's lanes run side by side, and share its stream
        *_, head = stages = self._shard.stages
        reduced = True  # the shards agree on the token
        for stage in stages:
            reduced |= stage is head and self._shard.head.merge is not None
            first, *others = (_sized(stage, phase, position) for phase in stage.phases(position))
            phases += [replace(first, reduced=self.gpus > 1 and reduced), *others]
            reduced = stage.shard_sum.now  # a delayed exchange has layers of time, so nobody waits for it
        return [replace(each, size_bytes={kind: n * local for kind, n in each.size_bytes.items()}) for each in phases]

    def memory_bytes(self, context: int) -> int:
        """What each GPU needs at the least to run with this `max_model_len`."""
        cache = self._shard.cache_sizes(_DTYPE, context, self.gpus)
        pages = cache.context_pages if context else 1
        working_bytes = GPU_WORKING_BYTES + extra_rope_bytes(self._shard, context)
        return self._weight_bytes + cache.size_bytes(pages, LEAST_SLOTS) + working_bytes

    @property
    def table_bytes(self) -> int:
        """Of its offloadable parameters, which `memory_bytes` leaves out. The GPUs divide them."""
        return self.model.local_offloadable_bytes(_DTYPE, 1)

    def holds_table(self, free_bytes: int) -> bool:
        """Whether GPUs with so much memory would, if no option said otherwise."""
        cache_bytes = useful_cache_bytes(self._shard.cache_sizes(_DTYPE, None, self.gpus))
        return self.memory_bytes(0) + self._shard.local_offloadable_bytes(_DTYPE, self.gpus) + cache_bytes <= free_bytes

    @cached_property
    def _shard(self) -> Model:
        return split(self.model, self.gpus)

    @cached_property
    def _weight_bytes(self) -> int:
        """On each GPU."""
        return self._shard.local_weight_bytes(_DTYPE, self.gpus)

    def _stored_row_bytes(self, stage: Stage, role: str) -> float:
        """The mean over the parameter's tensors, which may differ in format."""
        schemes, columns, tensors = self.schemes, stage.parameters[role].columns, stage.stored(role)
        if schemes is None or columns is None:  # plain, or quantised by us and so stored nowhere else
            return stage.row_bytes(role, tensors[0].dtype or self.stored_dtype)

        def bits(stored: Stored) -> float:
            quantised = stored_bits(schemes, stored.name.removesuffix(".weight"), columns) if stored.format else None
            return quantised or 8 * self.stored_dtype.itemsize

        return fmean(map(bits, tensors), [each.shape[0] for each in tensors]) * columns / 8


def _sized(stage: Stage, phase: Phase, position: int) -> SizedPhase:
    sizes = Counter[Arithmetic]()
    for role in (role for role in phase.reads if role not in stage.block.unread(position)):
        sizes[stage.formats[role].kind if role in stage.formats else "plain"] += stage.read_bytes(role, _DTYPE)
    if memory := stage.block.memory():
        sizes["plain"] += phase.memory_values * memory.stored_as(_DTYPE).itemsize
    columns = phase.parts * (stage.parameters[phase.reads[0]].columns or 1) if phase.reads else 1
    return SizedPhase(+sizes, routed=phase.routed, recurrent=phase.recurrent, windows=-(-columns // WINDOW_COLUMNS))
