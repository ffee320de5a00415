"""The SiLU-gated MLP."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor
from torch.nn.functional import silu

from monolane import fused
from monolane.blocks.block import Batch, Block, Fields, Layout, Phase, input_norm
from monolane.blocks.residual import Residual
from monolane.weights.cuts import Cut, Cuts, Partition
from monolane.weights.parameters import Parameter, Weights

GATE_ROWS = 8  # gate and up take turns by half a tile, so that the SM that computes a gate also has its up


@dataclass(frozen=True)
class Mlp(Block):
    header = "blocks/mlp.cuh"

    hidden: int
    width: int
    eps: float
    bias: bool = False
    normed: bool = True  # see `input_norm`

    def parameters(self) -> dict[str, Parameter]:
        parameters = {
            **input_norm(self.hidden, self.normed),
            "gate_up": Parameter({"gate": self.width, "up": self.width}, self.hidden, GATE_ROWS, tiling="full"),
            "down": Parameter({"down": self.hidden}, self.width, tiling="residual"),
        }
        if self.bias:
            parameters["gate_up_bias"] = Parameter({"gate_bias": self.width, "up_bias": self.width}, None, GATE_ROWS)
            parameters["down_bias"] = Parameter({"down_bias": self.hidden})
        return parameters

    def shard(self, count: int, multiple: int) -> tuple[Self, Cuts]:
        width = Partition.padded(self.width, count, multiple)
        return replace(self, width=width.each), gated_cuts(width, self.hidden)

    def phases(self, position: int) -> list[Phase]:
        return [Phase(("gate_up",)), Phase(("down",))]

    def spec(self, layout: Layout) -> Fields:
        return {"gate_up": layout.projection("gate_up", self.eps), "down": layout.projection("down")}

    def forward(self, weights: Weights, residual: Residual, batch: Batch, memory: Tensor) -> Tensor:
        x = residual.normalized(weights.vectors.get("norm"), self.eps)
        gate_up, bias = weights.matrices["gate_up"], weights.vectors.get("gate_up_bias")
        if (gated := gate_up.multiply_gated(x, bias)) is None:
            gated = _gate(gate_up.multiply(x, bias))
        return weights.matrices["down"].multiply(gated, weights.vectors.get("down_bias"))


def gated_cuts(width: Partition, hidden: int, mlps: int = 1) -> Cuts:
    """For so many MLPs, one below another."""
    gate_up = Cut((replace(width, repeats=2 * mlps),))
    down = {"down": Cut(columns=width), "down_bias": Cut.first_only(mlps * hidden)}
    return {"gate_up": gate_up, "gate_up_bias": gate_up, **down}


def _gate(gate_up: Tensor) -> Tensor:
    if fused.takes(gate_up):
        return fused.rows.gate(gate_up, GATE_ROWS)
    gate, up = gate_up.unflatten(1, (-1, 2, GATE_ROWS)).unbind(2)
    return silu(gate).mul_(up).flatten(1)
