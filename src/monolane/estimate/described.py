"""A model that the engine runs. Its bytes, its shards and its memory follow the engine's own rules."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch

from monolane.backends.capacity import GPU_WORKING_BYTES, LEAST_SLOTS, CacheSizes
from monolane.blocks import Attention, DeltaNet, Embedding, Experts, Head, Mlp
from monolane.checkpoint.folder import Checkpoint
from monolane.estimate.storage import Published, Storage
from monolane.estimate.timing import WINDOW_COLUMNS, Arithmetic, Phase
from monolane.kernel.plan import LEAD_PAGES
from monolane.models import describe
from monolane.models.model import Model, Stage
from monolane.models.sharding import split

_DTYPE = torch.bfloat16  # the kernel holds whatever is not quantised in 16 bits


@dataclass(frozen=True, eq=False)
class Described:
    """A `Workload`."""

    name: str
    gpus: int
    model: Model
    stored_dtype: torch.dtype
    published: Published | None
    runnable = True
    caveat = None

    @classmethod
    def of(cls, name: str, gpus: int, checkpoint: Checkpoint, published: Published | None) -> Self:
        model = describe(checkpoint)
        if published:
            model = replace(model, stages=tuple(_without_skipped(stage, published) for stage in model.stages))
        return cls(name, gpus, model, checkpoint.stored_dtype, published)

    @property
    def max_positions(self) -> int:
        return self.model.max_positions

    @cached_property
    def weight_bytes_per_token(self) -> int:
        """The rows that `Model.bytes_per_token` counts, each at its size on disk."""
        parameters = ((stage, role) for stage in self.model.stages for role in stage.block.parameters())
        return round(sum(stage.rows_read(role) * self._stored_row_bytes(stage, role) for stage, role in parameters))

    def bytes_per_token(self, position: int) -> int:
        return self.model.bytes_per_token(_DTYPE, position)

    def phases(self, position: int) -> Sequence[Phase]:
        local, phases = self._shard.shards // self.gpus, []  # a GPU's lanes run side by side, and share its stream
        reduced = True  # the shards agree on the token
        for stage in self._shard.stages:
            merges = isinstance(stage.block, Head) and stage.block.merge is not None
            first, *others = _phases_of(stage, self._shard, position)
            phases += [replace(first, reduced=self.gpus > 1 and (reduced or merges)), *others]
            reduced = stage.mix.now  # a delayed exchange has layers of time, so nobody waits for it
        return [replace(each, size_bytes={kind: n * local for kind, n in each.size_bytes.items()}) for each in phases]

    def memory_bytes(self, context: int) -> int:
        cache = CacheSizes(self._shard, _DTYPE, context, self.gpus)
        return self._weight_bytes + cache.size_bytes(cache.least_pages, LEAST_SLOTS) + GPU_WORKING_BYTES

    @cached_property
    def _shard(self) -> Model:
        return split(self.model, self.gpus)

    @cached_property
    def _weight_bytes(self) -> int:
        """On each GPU."""
        return self._shard.local_weight_bytes(_DTYPE, self.gpus)

    def _stored_row_bytes(self, stage: Stage, role: str) -> float:
        if role not in stage.formats or self.published is None:  # plain, or quantised by us and so stored nowhere else
            return stage.row_bytes(role, self.stored_dtype)
        storage = _storage(stage, role, self.published)
        assert storage is not None
        return (stage.block.parameters()[role].columns or 1) * storage.bits / 8


def _storage(stage: Stage, role: str, published: Published) -> Storage | None:
    module = stage.tensors(role)[0].removesuffix(".weight")
    return published.storage(module, stage.block.parameters()[role].columns or 1)


def _without_skipped(stage: Stage, published: Published) -> Stage:
    formats = {role: format for role, format in stage.formats.items() if _storage(stage, role, published)}
    return replace(stage, formats=formats)


def _phases_of(stage: Stage, model: Model, position: int) -> Iterator[Phase]:
    """The kernel's exchanges, in its order. The block's vectors count with its first phase."""
    block = stage.block
    vectors = [role for role, parameter in block.parameters().items() if parameter.columns is None]

    def reading(*roles: str, routed: bool = False) -> Phase:
        sizes = Counter[Arithmetic]()
        for role in roles:
            kind: Arithmetic = stage.formats[role].kind if role in stage.formats else "plain"
            sizes[kind] += stage.rows_read(role) * stage.row_bytes(role, _DTYPE)
        parts = block.taken if isinstance(block, Experts) and roles[0] == "down" else 1
        columns = parts * (block.parameters()[roles[0]].columns or 1)
        return Phase(sizes, routed=routed, windows=-(-columns // WINDOW_COLUMNS))

    match block:
        case Embedding() | Head():
            yield reading("table", *vectors)
        case Attention():
            yield reading("qkv", *vectors)
            yield Phase({"plain": block.cache_values_read(position) * _DTYPE.itemsize})
            if position + 1 - block.first_visible(position) > LEAD_PAGES * model.cache_shape.page_tokens:
                yield Phase()  # the merge of the splits
            yield reading("out")
        case DeltaNet():
            assert model.state_shape is not None
            yield reading("qkvz", "ba", *vectors)
            yield Phase({"plain": 2 * model.state_shape.slot_bytes // model.state_shape.layers}, recurrent=True)
            yield reading("out")
        case Mlp():
            yield reading("gate_up", *vectors)
            yield reading("down")
        case Experts():
            yield reading("router", *vectors)
            yield reading("gate_up", routed=True)
            yield reading("down")
