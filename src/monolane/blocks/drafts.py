"""The blocks that only drafters have, but for their heads.

A drafter does two things. It remembers: from what the model computed at a position, it makes keys and values of its
own, in prefill and in the kernel alike. And it drafts, which only the kernel does.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from monolane.blocks.attention import Attention
from monolane.blocks.block import Batch, Block, Fields, Layout, Phase, Replicated
from monolane.blocks.latent_attention import LatentAttention
from monolane.blocks.residual import Residual
from monolane.memory.kinds import Paged
from monolane.weights.parameters import Parameter, Weights


class DraftsOnly(Block):
    """It has no part in remembering, and so none in prefill."""

    def forward(self, weights: Weights, residual: Residual, batch: Batch, memory: Tensor) -> Tensor:
        raise TypeError(f"{type(self).__name__} runs only in the kernel")


@dataclass(frozen=True)
class MtpInput(Replicated):
    """Joins the next token's embedding with the model's last state. Its output takes the place of the residual."""

    header = "blocks/draft_inputs.cuh"

    hidden: int
    eps: float

    def parameters(self) -> dict[str, Parameter]:
        """A state is first normalised as it would be for a head: the model's, or for a further draft the drafter's."""
        norms = ("model_norm", "drafter_norm", "embedding_norm", "hidden_norm")
        fc = Parameter({"fc": self.hidden}, 2 * self.hidden, tiling="residual")
        return {role: Parameter({role: self.hidden}) for role in norms} | {"fc": fc}

    def phases(self, position: int) -> list[Phase]:
        return [Phase(), Phase(("fc",))]

    def spec(self, layout: Layout) -> Fields:
        norms = {role: layout.offset(role) for role in self.parameters() if role != "fc"}
        return {"fc": layout.projection("fc"), **norms, "eps": float(self.eps)}

    def forward(self, weights: Weights, residual: Residual, batch: Batch, memory: Tensor) -> Tensor:
        gains, (tap,) = weights.vectors, batch.taps
        state = Residual(Residual(tap.float()).normalized(gains["model_norm"], self.eps).float())
        halves = (
            residual.normalized(gains["embedding_norm"], self.eps),
            state.normalized(gains["hidden_norm"], self.eps),
        )
        return weights.matrices["fc"].multiply(torch.cat(halves, dim=1))


@dataclass(frozen=True)
class TapInput(Replicated):
    """Makes a DFlash drafter's context from the model's residual at several depths. In a draft it does nothing."""

    header = "blocks/draft_inputs.cuh"

    hidden: int
    taps: int

    def parameters(self) -> dict[str, Parameter]:
        return {"fc": Parameter({"fc": self.hidden}, self.taps * self.hidden, tiling="residual")}

    def phases(self, position: int) -> list[Phase]:
        return [Phase(("fc",))]

    def spec(self, layout: Layout) -> Fields:
        return {"fc": layout.projection("fc")}

    def forward(self, weights: Weights, residual: Residual, batch: Batch, memory: Tensor) -> Tensor:
        return weights.matrices["fc"].multiply(torch.cat(batch.taps, dim=1))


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
        vectors = weights.vectors | {"norm": weights.vectors["context_norm"]}
        super().remember(replace(weights, vectors=vectors), residual, batch, memory)


@dataclass(frozen=True)
class DraftLatentAttention(LatentAttention):
    """An MTP head's. It remembers the output of the head's input block, and a position's row is of the next token."""

    header = "blocks/draft_latent_attention.cuh"

    def memory(self) -> Paged:
        return replace(super().memory(), drafter=True, lookahead=1)

    def spec(self, layout: Layout) -> Fields:
        return {**super().spec(layout), "longest_span": 1}


@dataclass(frozen=True)
class ConvOut(Replicated, DraftsOnly):
    """DFlash 2 convolves a block's output over the rows of the draft, before that joins the residual."""

    header = "blocks/draft_conv.cuh"

    hidden: int
    taps: int
    group: int  # the channels that share the part of the kernel that depends on the input

    def parameters(self) -> dict[str, Parameter]:
        """The fixed part of the kernel is [in or out, tap, channel]."""
        return {"base": Parameter({"base": 2 * self.taps * self.hidden})}

    def phases(self, position: int) -> list[Phase]:
        return [Phase()]

    def spec(self, layout: Layout) -> Fields:
        return {"conv": {"base": layout.offset("base"), "taps": self.taps, "group": self.group}}


@dataclass(frozen=True)
class ConvIn(ConvOut):
    """It convolves the block's normalised input too, from which it first makes the rest of both kernels."""

    eps: float

    def held_words(self) -> int:
        return 2 * self.taps * self.hidden // self.group

    def parameters(self) -> dict[str, Parameter]:
        kernel = Parameter({"kernel": self.held_words()}, self.hidden)
        return super().parameters() | {"norm": Parameter({"norm": self.hidden}), "kernel": kernel}

    def phases(self, position: int) -> list[Phase]:
        return [Phase(("kernel",)), Phase()]

    def spec(self, layout: Layout) -> Fields:
        return {**super().spec(layout), "kernel": layout.projection("kernel", self.eps)}
