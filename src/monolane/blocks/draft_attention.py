"""A drafter's attention, for each kind that a model may have.

A drafter does two things. It remembers: from what the model computed at a position, it makes keys and values of its
own, in prefill and in the kernel alike. And it drafts, which only the kernel does.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from monolane.blocks.attention import Attention
from monolane.blocks.block import Batch, Fields, Layout
from monolane.blocks.compressed_attention import CompressedAttention
from monolane.blocks.indexed_attention import IndexedAttention
from monolane.blocks.latent_attention import LatentAttention
from monolane.blocks.residual import Residual
from monolane.memory.kinds import Paged
from monolane.weights.parameters import Parameter, Weights


@dataclass(frozen=True)
class DraftAttention(Attention):
    """It remembers the output of the drafter's input block, which it reads through `context_norm`."""

    header = "blocks/draft_attention.cuh"

    autoregressive: bool = False  # it drafts one row at a time, and a position's row is made from the next token
    causal: bool = True  # otherwise the rows of a draft also see those after them

    def parameters(self) -> dict[str, Parameter]:
        return super().parameters() | {"context_norm": Parameter({"context_norm": self.hidden})}

    def memory(self) -> Paged:
        return replace(super().memory(), drafter=True, lookahead=int(self.autoregressive))

    def spec(self, layout: Layout) -> Fields:
        usual = super().spec(layout)
        assert isinstance(usual["shape"], Mapping)
        shape = {**usual["shape"], "longest_span": 1 if self.autoregressive else None}
        return {**usual, "shape": shape, "causal": self.causal, "context_norm": layout.offset("context_norm")}

    def remember(self, weights: Weights, residual: Residual, batch: Batch, memory: Tensor) -> None:
        super().remember(_with_context_norm(weights), residual, batch, memory)


@dataclass(frozen=True)
class DraftLatentAttention(LatentAttention):
    """An MTP head's. It remembers the output of the head's input block, and a position's row is of the next token."""

    header = "blocks/draft_latent_attention.cuh"

    def memory(self) -> Paged:
        return replace(super().memory(), drafter=True, lookahead=1)

    def spec(self, layout: Layout) -> Fields:
        return {**super().spec(layout), "longest_span": 1}


@dataclass(frozen=True)
class DraftIndexedAttention(IndexedAttention):
    """An MTP head's too. Its indexer's compressor must be marked as a drafter's."""

    header = "blocks/draft_indexed_attention.cuh"

    def memory(self) -> Paged:
        return replace(super().memory(), drafter=True, lookahead=1)


@dataclass(frozen=True)
class DraftCompressedAttention(CompressedAttention):
    """It has only the window, and reads what it remembers through `context_norm`."""

    header = "blocks/draft_compressed_attention.cuh"

    autoregressive: bool = False  # otherwise each row of a draft sees all the others, and a whole window before them

    def parameters(self) -> dict[str, Parameter]:
        return super().parameters() | {"context_norm": Parameter({"context_norm": self.hidden})}

    def memory(self) -> Paged:
        return replace(super().memory(), drafter=True, lookahead=int(self.autoregressive))

    def spec(self, layout: Layout) -> Fields:
        own = {"sees_span": not self.autoregressive, "context_norm": layout.offset("context_norm")}
        return {**super().spec(layout), **own}

    def remember(self, weights: Weights, residual: Residual, batch: Batch, memory: Tensor) -> None:
        super().remember(_with_context_norm(weights), residual, batch, memory)


def _with_context_norm(weights: Weights) -> Weights:
    return replace(weights, vectors=weights.vectors | {"norm": weights.vectors["context_norm"]})
