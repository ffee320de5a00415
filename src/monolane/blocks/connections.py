"""Connections to a residual of several streams. One stands before each block, and one before the head.

A connection adds the last block's output to the streams, makes the next block's input of them, and works out how that
block's output is to join them. So the blocks themselves need not know that there are streams.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from monolane import fused
from monolane.blocks.block import Batch, Fields, Layout, Phase, Replicated
from monolane.blocks.residual import Residual, Streams
from monolane.weights.parameters import Parameter, Weights

STREAMS = 4  # in every such model, and all that the kernel takes


@dataclass(frozen=True)
class Connection(Replicated):
    hidden: int
    eps: float
    writes: bool  # the one before the head does not

    def streams(self) -> int:
        return STREAMS


@dataclass(frozen=True)
class HyperConnection(Connection):
    """DeepSeek-V4's. A block reads a weighted sum of the streams, which a doubly stochastic matrix then mixes."""

    header = "blocks/hyper_connection.cuh"

    rounds: int  # of Sinkhorn's normalisation
    floor: float  # is added to factors and to divisors

    @property
    def outputs(self) -> int:
        """Of the mixer: the factors for reading, those for writing, and the matrix."""
        return STREAMS * (2 + STREAMS) if self.writes else STREAMS

    def parameters(self) -> dict[str, Parameter]:
        return {
            "mixer": Parameter({"mixer": self.hidden * STREAMS * self.outputs}),
            "base": Parameter({"base": self.outputs}, dtype=torch.float32),
            "scale": Parameter({"scale": 3 if self.writes else 1}, dtype=torch.float32),
        }

    def mixer_places(self) -> tuple[range, ...]:
        """For a matrix of [output, stream and row]. The mixer is [row, output / 4, stream, 4], as the SMs divide it."""
        size = STREAMS * self.outputs
        firsts = ((out // 4 * STREAMS + each) * 4 + out % 4 for out in range(self.outputs) for each in range(STREAMS))
        return tuple(range(first, self.hidden * size, size) for first in firsts)

    def phases(self, position: int) -> list[Phase]:
        return [Phase(("mixer",))]

    def spec(self, layout: Layout) -> Fields:
        offsets = {role: layout.offset(role) for role in self.parameters()}
        return {**offsets, "writes": self.writes, "rounds": self.rounds, "eps": self.eps, "floor": self.floor}

    def forward(self, weights: Weights, residual: Residual, batch: Batch, memory: Tensor) -> Residual:
        streams, base, scale = residual.streams(STREAMS), weights.vectors["base"], weights.vectors["scale"]
        mixer = weights.vectors["mixer"].view(self.hidden, -1, STREAMS, 4).permute(2, 0, 1, 3).flatten(2).flatten(0, 1)
        if self.writes and fused.takes(mixer):
            streams = streams.contiguous()
            mixed = streams.flatten(1) @ mixer.float()
            x, write, carry = fused.streams.hyper_connect(
                streams, mixed, base, scale, self.eps, self.floor, self.rounds
            )
            return Residual(x, Streams(streams, write, carry))
        mixed = rms_norm(streams.flatten(1), (STREAMS * self.hidden,), eps=self.eps) @ mixer.float()

        def logits(part: int, first: int, end: int) -> Tensor:
            return torch.addcmul(base[first:end], mixed[:, first:end], scale[part])

        read = logits(0, 0, STREAMS).sigmoid_().add_(self.floor)
        x = (read[:, None] @ streams)[:, 0]
        if not self.writes:
            return Residual(x, Streams(streams))
        write = logits(1, STREAMS, 2 * STREAMS).sigmoid_().mul_(2)
        carry = logits(2, 2 * STREAMS, self.outputs).unflatten(1, (STREAMS, STREAMS))
        return Residual(x, Streams(streams, write, self._doubly_stochastic(carry)))

    def _doubly_stochastic(self, logits: Tensor) -> Tensor:
        matrix = logits.softmax(dim=2).add_(self.floor)
        for axis in (1, *(2, 1) * (self.rounds - 1)):
            matrix /= matrix.sum(dim=axis, keepdim=True).add_(self.floor)
        return matrix


@dataclass(frozen=True)
class GatedConnection(Connection):
    """Qwen4's. A block reads the mean of the normalised streams, each value through a gate of its own."""

    header = "blocks/gated_connection.cuh"

    rank: int  # of the MLP that gives the gates

    def parameters(self) -> dict[str, Parameter]:
        values = STREAMS * self.hidden
        return {
            "norm": Parameter({"norm": values}),
            "down": Parameter({"down": self.rank} | ({"write": STREAMS} if self.writes else {}), values, plain=True),
            "up": Parameter({"up": values}, self.rank, tiling="residual", plain=True),
        }

    def phases(self, position: int) -> list[Phase]:
        return [Phase(("down",)), Phase(("up",))]

    def spec(self, layout: Layout) -> Fields:
        return {"down": layout.projection("down", self.eps), "up": layout.projection("up"), "writes": self.writes}

    def forward(self, weights: Weights, residual: Residual, batch: Batch, memory: Tensor) -> Residual:
        normed = residual.normalized_streams(STREAMS, weights.vectors["norm"], self.eps)
        inner, up = weights.matrices["down"].multiply(normed), weights.matrices["up"]
        if fused.takes(normed):
            activations, write = fused.gated_streams.activate(inner, self.rank, STREAMS)
            x = fused.gated_streams.gated_mean(up.multiply(activations), normed, STREAMS)
        else:
            activations, write = silu(inner.div_(STREAMS)[:, : self.rank]), 2 * inner[:, self.rank :].float().sigmoid()
            x = up.multiply(activations).sigmoid_().mul_(normed).unflatten(1, (STREAMS, -1)).mean(dim=1)
        return Residual(x, Streams(residual.streams(STREAMS), write if self.writes else None))
