"""What every kind of block says of itself. Nothing else asks which kind a block is."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Protocol, Self

from torch import Tensor

from monolane.blocks.residual import Residual
from monolane.blocks.rope import Rope
from monolane.errors import MonolaneError
from monolane.fused.operands import PagedLayer
from monolane.memory.kinds import Memory, Paged, Spans, States
from monolane.weights.cuts import Cuts
from monolane.weights.parameters import Parameter, Weights

Fields = Mapping[str, "int | float | str | Fields | None"]
"""A C++ struct's fields, in their order. Text is C++ as it stands, and None leaves a field its default."""


@dataclass(frozen=True)
class Phase:
    """Work in the kernel that cannot start before the phase ahead of it has ended on every SM."""

    reads: tuple[str, ...] = ()  # parameters, the same at every position. Those that no phase names go with the first
    memory_values: int = 0  # of the block's memory, that it reads or writes
    parts: int = 1  # so many matrices like the first that it reads stand side by side, each with an input of its own
    per_token: bool = False  # the tokens of a pass do not share what it reads
    routed: bool = False  # its addresses depend on its input, so nothing of it can be fetched ahead
    urgent: bool = False  # everything waits for it, so it is streamed at the full pace
    recurrent: bool = False  # it runs on one SM for each head, while all others wait


@dataclass(frozen=True)
class Batch:
    """The tokens on their way through the PyTorch forward: the chunks of some sequences, and then any padding."""

    tokens: Tensor  # int32, as are the next three
    following: Tensor  # the token after each
    positions: Tensor  # negative for padding
    last_rows: Tensor  # of the chunks
    spans: Mapping[Paged, Spans]
    states: States
    rope_tables: Mapping[Rope, Tensor]
    choices: Tensor | None = None  # [token, choice], if the block's choices are to be recorded
    taps: tuple[Tensor, ...] = ()  # for a drafter: what `Residual.tap` gave at each of its taps
    side_layers: Mapping[Memory, Tensor] = field(default_factory=dict)  # the block's, of its `side_memories`

    def paged_layer(self, kind: Paged) -> PagedLayer:
        """One of `side_layers`, as prefill's kernels take it."""
        return PagedLayer(self.side_layers[kind], self.spans[kind], kind.page_entries, kind.block_entries)


class Layout(Protocol):
    """Where the kernel finds what belongs to one block."""

    def offset(self, role: str) -> int | None:
        """Of a parameter, in bytes from the block's weights. None if the block does not have it."""

    def projection(self, role: str, eps: float | None = None) -> Fields:
        """A matrix as a `Projection`, with the bias `role_bias` if there is one. With `eps`, `norm` goes before it."""

    def rope(self, rope: Rope) -> int:
        """The index of its table in `Launch::ropes`."""

    def pool(self, kind: Memory) -> Fields:
        """One of its `side_memories`, as a `MemorySpec`."""


def input_norm(hidden: int, normed: bool) -> dict[str, Parameter]:
    """The gains of the norm through which a block reads the residual, unless the block before has done that."""
    return {"norm": Parameter({"norm": hidden})} if normed else {}


class Block(ABC):
    """A frozen dataclass that reads the residual and adds to it.

    A class `Name` has a C++ template `Name<NameSpec>` in its header; decode.cuh says what that must have.
    """

    header: ClassVar[str | Path]  # a name under kernel/device, or the path of a file outside the package

    @abstractmethod
    def parameters(self) -> Mapping[str, Parameter]:
        """By their roles."""

    def memory(self) -> Memory | None:
        """What it remembers of a sequence."""
        return None

    def side_memories(self) -> Sequence[Memory]:
        """What parts of it remember besides, as an indexer does its keys. No two are equal."""
        return ()

    def streams(self) -> int:
        """If it connects the other blocks to a residual of several streams: how many."""
        return 1

    def with_fp8_cache(self, *, scaled: bool) -> Self:
        """The same block with its pages in FP8. If they are `scaled`, the checkpoint has the scales."""
        if any(isinstance(kind, Paged) for kind in (self.memory(), *self.side_memories())):
            raise MonolaneError(
                "kv_cache_dtype=fp8 is not supported for this model, so leave it unset: latent, compressed and sparse "
                "attention have only a 16-bit cache"
            )
        return self

    def ropes(self) -> Sequence[Rope]:
        """Those whose tables it reads."""
        return ()

    def choices(self) -> int:
        """How many discrete choices it makes for a token. The check judges those apart from the arithmetic."""
        return 0

    def held_words(self) -> int:
        """In a drafter: the mail that it needs for each column, and that the blocks after it must leave alone."""
        return 0

    @abstractmethod
    def shard(self, count: int, multiple: int) -> tuple[Self, Cuts]:
        """The block of each of `count` shards, whose outputs sum to this one's. A width is padded to `multiple`."""

    @abstractmethod
    def forward(self, weights: Weights, residual: Residual, batch: Batch, memory: Tensor) -> Tensor | Residual:
        """What it adds to the residual. `memory` is its layer of the pool of pages, or of recurrent state.

        A block that works on the residual's streams returns a new residual instead, the same on every shard.
        """

    def replayable(self, weights: Weights) -> bool:
        """Whether a CUDA graph of `forward` serves any batch: it reads only its tensors, and waits for nothing."""
        return self.memory() is None

    def remember(self, weights: Weights, residual: Residual, batch: Batch, memory: Tensor) -> None:
        """As much of `forward` as writes to the memory. A prefill ends with this."""
        self.forward(weights, residual, batch, memory)

    @abstractmethod
    def phases(self, position: int) -> Sequence[Phase]:
        """Those of the token at this position. MBU, the pace and `estimate` all follow from them."""

    def unread(self, position: int) -> Sequence[str]:
        """Parameters that the token at this position does without, though a phase names them. MBU leaves them out."""
        return ()

    @abstractmethod
    def spec(self, layout: Layout) -> Fields:
        """The fields of its C++ Spec, after the `BlockSpec` that comes first in all."""


class Replicated(Block):
    """Every shard holds all of it, and computes the same."""

    def shard(self, count: int, multiple: int) -> tuple[Self, Cuts]:
        return self, {}


class DraftsOnly(Block):
    """A drafter's block that has no part in remembering, and so none in prefill."""

    def forward(self, weights: Weights, residual: Residual, batch: Batch, memory: Tensor) -> Tensor:
        raise TypeError(f"{type(self).__name__} runs only in the kernel")
