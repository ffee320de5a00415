"""A model as the rest of the engine sees it: blocks in order, and the checkpoint's names for their tensors."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from monolane.blocks import Block, Head
from monolane.blocks.block import Phase
from monolane.blocks.residual import ShardSum, Tapped
from monolane.blocks.rope import Rope
from monolane.memory.kinds import Memory, Paged
from monolane.memory.sizes import CacheSizes
from monolane.models.lanes import Lanes
from monolane.weights.cuts import Cut
from monolane.weights.formats import Format
from monolane.weights.parameters import Parameter

Identity = tuple[tuple[str, ...], Format | None]
"""A parameter's tensors and its format. Parameters with the same share their memory, as a tied table does."""


@dataclass(frozen=True)
class Excerpt:
    """The same rows of each head of a matrix. They take the matrix's place, in 16 bits."""

    heads: int
    rows: range
    transposed: bool = False  # head by head

    def of(self, matrix: Tensor) -> Tensor:
        by_head = torch.unflatten(matrix, 0, (self.heads, -1))[:, self.rows.start : self.rows.stop]
        return (by_head.mT if self.transposed else by_head).flatten(0, 1)


@dataclass(frozen=True)
class Stored:
    """One of the checkpoint's tensors, and where its rows go in a parameter."""

    name: str
    shape: tuple[int, ...]
    places: tuple[range, ...]  # the place of each row in turn, counted as in `Parameter.spans`
    offset: float = 0.0  # added to each value of a vector
    stacked: int = 1  # so many equal tensors of the checkpoint, one below another, as experts are
    skipped: range = range(0)  # rows that the parameter goes without, and that have no place
    format: Format | None = None  # its own. The parameter's is wider if it has tensors in other formats too
    excerpt: Excerpt | None = None  # if so, `places` are those of its rows
    copy: int = 0  # layers that each hold a copy of a small tensor are laid out alike, and so share their code
    dtype: torch.dtype | None = None  # of a vector as it is published, if the engine holds fewer bits of it


@dataclass(frozen=True)
class Stage:
    block: Block
    names: Mapping[str, str]  # from the block's name for each part to the checkpoint's
    formats: Mapping[str, Format] = field(default_factory=dict)  # of the parameters that are quantised
    layouts: Mapping[str, tuple[Stored, ...]] = field(default_factory=dict)  # of those not stored part by part
    shard_sum: ShardSum = field(default_factory=ShardSum)
    cuts: Mapping[str, Cut] = field(default_factory=dict)  # of the parameters that the shards divide among them
    constants: tuple[str, ...] = ()  # the checkpoint's tensors whose values are fields of the block, and no parameters

    @cached_property
    def parameters(self) -> Mapping[str, Parameter]:
        """The block's, cached: a block builds them anew at each call, and every launch asks for their sizes."""
        return self.block.parameters()

    @property
    def has_packed_output(self) -> bool:
        """Whether the matrix that writes to the residual is quantised."""
        return any(self.parameters[role].tiling == "residual" for role in self.formats)

    def stored(self, role: str) -> tuple[Stored, ...]:
        """The checkpoint's tensors behind a parameter. They, and their places, are those of the whole model."""
        if role in self.layouts:
            return self.layouts[role]
        parameter = self.parameters[role]
        return tuple(
            Stored(self.names[part], parameter.shape_of(part), (span,), stacked=parameter.read[1])
            for part, span in parameter.spans.items()
        )

    def tensors(self, role: str) -> tuple[str, ...]:
        return tuple(stored.name for stored in self.stored(role))

    def identity(self, role: str) -> Identity:
        names = (
            f"{each.name} {each.excerpt} without {each.skipped}, copy {each.copy}"
            if each.skipped or each.excerpt or each.copy
            else each.name
            for each in self.stored(role)
        )
        return tuple(names), self.formats.get(role)

    def row_bytes(self, role: str, dtype: torch.dtype) -> int:
        parameter = self.parameters[role]
        columns, dtype = parameter.columns or 1, parameter.dtype or dtype
        return self.formats[role].row_bytes(columns) if role in self.formats else columns * dtype.itemsize

    def read_bytes(self, role: str, dtype: torch.dtype) -> int:
        """By one token: one row of the embedding, and of experts the chosen."""
        return self.parameters[role].rows_read * self.row_bytes(role, dtype)

    def phases(self, position: int) -> list[Phase]:
        """The block's, with every parameter in one of them."""
        first, *others = phases = self.block.phases(position)
        unnamed = [role for role in self.parameters if not any(role in phase.reads for phase in phases)]
        return [replace(first, reads=(*first.reads, *unnamed)), *others]

    def parameter_bytes(self, dtype: torch.dtype) -> dict[Identity, int]:
        """Of those that are not offloadable."""
        parameters = ((role, each) for role, each in self.parameters.items() if not each.offloadable)
        return {self.identity(role): parameter.rows * self.row_bytes(role, dtype) for role, parameter in parameters}


@dataclass(frozen=True, kw_only=True)
class Drafter:
    """A short second model, which guesses the next tokens from what the first has computed."""

    kind: str
    stages: tuple[Stage, ...]  # an embedding, an input block, the layers' blocks, a head
    taps: tuple[int, ...]  # it reads the model's residual as these stages leave it
    tapped: Tapped = "input"
    context_stages: int = 2  # the first so many make the context, from which the others make their keys and values
    # Without a mask token, it makes one draft after another, each from the last. With one, it makes all at once, from
    # a block of rows: the newest token, and then masks.
    mask_token: int | None = None
    most_drafts: int | None = None
    first_row: int = 0  # of the block, that gives a draft
    token_ids: tuple[int, ...] | None = field(default=None, repr=False)  # of its head's rows, if it lacks some tokens

    @property
    def autoregressive(self) -> bool:
        return self.mask_token is None


@dataclass(frozen=True)
class Portion:
    """How much of a model is loaded. Only a benchmark on random weights takes less than all: see portion.py."""

    stored_experts: int | None = None  # of each layer
    rank_of: int | None = None  # only the first of so many ranks


WHOLE = Portion()


@dataclass(frozen=True)
class Model:
    stages: tuple[Stage, ...]  # an embedding, the layers' blocks, a head
    vocab: int
    max_positions: int
    shards: int = 1  # if more, the stages are those of each shard
    lanes: Lanes | None = None  # such a model runs only once it is split
    drafter: Drafter | None = None
    layer_inputs: tuple[int, ...] = ()  # the stage that gives each layer its input, if a separate drafter can tap that
    portion: Portion = WHOLE  # what is left of it once it is split

    @property
    def all_stages(self) -> tuple[Stage, ...]:
        """Its own, and then its drafter's."""
        return self.stages + (self.drafter.stages if self.drafter else ())

    @property
    def head(self) -> Head:
        block = self.stages[-1].block
        assert isinstance(block, Head), "a model ends with its head"
        return block

    @cached_property
    def memories(self) -> dict[Memory, int]:
        """Each kind and how many blocks have it, the paged ones first. That is the order of the pools."""
        blocks = [stage.block for stage in self.all_stages]
        counts = Counter(kind for block in blocks for kind in (block.memory(), *block.side_memories()) if kind)
        return {kind: counts[kind] for kind in sorted(counts, key=lambda kind: not isinstance(kind, Paged))}

    @cached_property
    def ropes(self) -> list[Rope]:
        return list(dict.fromkeys(rope for stage in self.all_stages for rope in stage.block.ropes()))

    def cache_sizes(self, dtype: torch.dtype, max_model_len: int | None = None, processes: int = 1) -> CacheSizes:
        """For the shards that one of so many processes holds."""
        layers = {kind: count * self.shards // processes for kind, count in self.memories.items()}
        return CacheSizes(layers, dtype, max_model_len or self.max_positions)

    def weight_bytes(self, dtype: torch.dtype) -> int:
        """What the weights occupy, a tied table counted once and offloadable ones not at all."""
        sizes = {key: size for stage in self.all_stages for key, size in stage.parameter_bytes(dtype).items()}
        return sum(sizes.values())

    def offloadable_places(self, dtype: torch.dtype) -> tuple[dict[Identity, int], int]:
        """Where each offloadable parameter starts in the bytes that they share, and how many those are."""
        starts, end = {}, 0
        for stage in self.stages:
            for role, parameter in stage.parameters.items():
                if parameter.offloadable:
                    starts[stage.identity(role)] = end
                    end += parameter.rows * parameter.padded_row_bytes(dtype)
        return starts, end

    def local_offloadable_bytes(self, dtype: torch.dtype, processes: int) -> int:
        return self.shards // processes * self.offloadable_places(dtype)[1]

    def local_weight_bytes(self, dtype: torch.dtype, processes: int) -> int:
        """Those of all the shards that one of so many processes holds."""
        return self.shards // processes * self.weight_bytes(dtype)

    def bytes_per_token(self, dtype: torch.dtype, position: int) -> int:
        """What the token at this position must move: the weights that it uses, the cache, and the state both ways."""
        unread = sum(
            stage.read_bytes(role, dtype) for stage in self._with_unread for role in stage.block.unread(position)
        )
        return self._weight_bytes_read[dtype.itemsize] - unread + self.memory_bytes_moved(dtype, position)

    def memory_bytes_moved(self, dtype: torch.dtype, position: int) -> int:
        return sum(
            count * kind.stored_as(dtype).itemsize * phase.memory_values
            for (block, kind), count in self._remembering
            for phase in block.phases(position)
        )

    def weight_phases(self, dtype: torch.dtype) -> Iterator[tuple[Phase, int]]:
        """Each phase of a token, and the bytes of weights that it reads."""
        for stage in self.stages:
            for phase in stage.phases(0):
                yield phase, sum(stage.read_bytes(role, dtype) for role in phase.reads)

    @cached_property
    def _weight_bytes_read(self) -> dict[int, int]:
        """By the size of an unquantised weight."""
        dtypes = (torch.bfloat16, torch.float32)
        return {dtype.itemsize: sum(size for _, size in self.weight_phases(dtype)) for dtype in dtypes}

    @cached_property
    def _with_unread(self) -> list[Stage]:
        """The stages that leave some of their weights unread while the context is short."""
        return [stage for stage in self.stages if stage.block.unread(0)]

    @cached_property
    def _remembering(self) -> list[tuple[tuple[Block, Memory], int]]:
        """The distinct blocks with memory, and how many there are of each."""
        return list(Counter((stage.block, kind) for stage in self.stages if (kind := stage.block.memory())).items())
