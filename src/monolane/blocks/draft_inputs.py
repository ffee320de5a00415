"""A drafter's first block after its embedding. It makes a new residual of what the model has computed."""

from dataclasses import dataclass

import torch
from torch import Tensor

from monolane.blocks.block import Batch, Fields, Layout, Phase, Replicated
from monolane.blocks.connections import STREAMS
from monolane.blocks.residual import Residual, Streams
from monolane.weights.parameters import Parameter, Weights, rms_norm

_STREAMS_INPUTS = {"embedding_fc": "embedding_norm", "fc": "hidden_norm"}  # each matrix, and the norm before it


@dataclass(frozen=True)
class MtpInput(Replicated):
    """Joins the next token's embedding with the model's last state."""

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

    def forward(self, weights: Weights, residual: Residual, batch: Batch, memory: Tensor) -> Residual:
        gains, (tap,) = weights.vectors, batch.taps
        state = Residual(Residual(tap.float()).normalized(gains["model_norm"], self.eps).float())
        halves = (
            residual.normalized(gains["embedding_norm"], self.eps),
            state.normalized(gains["hidden_norm"], self.eps),
        )
        return Residual(weights.matrices["fc"].multiply(torch.cat(halves, dim=1)).float())


@dataclass(frozen=True)
class StreamsInput(Replicated):
    """The same for a residual of several streams. Each becomes a product of itself plus one of the embedding."""

    header = "blocks/draft_streams_input.cuh"

    hidden: int
    eps: float
    one_norm: bool  # over all streams together, with gains for each. Otherwise each is normalised with the same gains

    def parameters(self) -> dict[str, Parameter]:
        gains = {"embedding_norm": self.hidden, "hidden_norm": self.hidden * (STREAMS if self.one_norm else 1)}
        matrices = {role: Parameter({role: self.hidden}, self.hidden, tiling="residual") for role in _STREAMS_INPUTS}
        return {role: Parameter({role: count}) for role, count in gains.items()} | matrices

    def phases(self, position: int) -> list[Phase]:
        return [Phase(("embedding_fc",)), *[Phase(("fc",))] * STREAMS]

    def spec(self, layout: Layout) -> Fields:
        products = {
            role: {**layout.projection(role, self.eps), "norm": layout.offset(norm)}
            for role, norm in _STREAMS_INPUTS.items()
        }
        return {**products, "one_norm": self.one_norm}

    def forward(self, weights: Weights, residual: Residual, batch: Batch, memory: Tensor) -> Residual:
        gains, (tap,) = weights.vectors, batch.taps
        embedded = weights.matrices["embedding_fc"].multiply(residual.normalized(gains["embedding_norm"], self.eps))
        normed = rms_norm(tap.view(-1, len(gains["hidden_norm"])), gains["hidden_norm"], self.eps)
        streams = weights.matrices["fc"].multiply(normed.view(-1, self.hidden)).view(tap.shape).float()
        return Residual(embedded, Streams(streams.add_(embedded[:, None])))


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

    def forward(self, weights: Weights, residual: Residual, batch: Batch, memory: Tensor) -> Residual:
        return Residual(weights.matrices["fc"].multiply(torch.cat(batch.taps, dim=1)).float())
