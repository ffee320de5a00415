"""The two ends of a model: tokens to vectors, and vectors to logits. Shards divide the vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor

from monolane.blocks.block import Batch, Block, Fields, Layout, Phase, input_norm
from monolane.blocks.residual import Residual
from monolane.peers import Peers
from monolane.weights.cuts import Cut, Cuts, Partition
from monolane.weights.formats import TILE_ROWS
from monolane.weights.parameters import Parameter, Weights

Merge = Literal["mean", "sum"]


@dataclass(frozen=True)
class _Table(Block):
    header = "blocks/ends.cuh"

    vocab: int
    hidden: int

    def shard(self, count: int, multiple: int) -> tuple[Self, Cuts]:
        tokens = Partition.padded(self.vocab, count, TILE_ROWS)
        return replace(self, vocab=tokens.each), {"table": Cut((tokens,))}


@dataclass(frozen=True)
class Embedding(_Table):
    scale: float | None = None

    def parameters(self) -> dict[str, Parameter]:
        return {"table": Parameter({"table": self.vocab}, self.hidden, read=(1, self.vocab), tiling="full")}

    def phases(self, position: int) -> list[Phase]:
        return [Phase(("table",))]

    def spec(self, layout: Layout) -> Fields:
        return {"table": layout.projection("table"), "scale": self.scale}

    def forward(self, weights: Weights, residual: Residual, batch: Batch, memory: Tensor) -> Tensor:
        """The rows of this shard's own tokens, and zeros for the others."""
        own = batch.tokens // self.vocab == weights.shard
        rows = weights.matrices["table"].read(batch.tokens % self.vocab).where(own[:, None], 0)
        return rows if self.scale is None else rows.mul_(self.scale)


@dataclass(frozen=True)
class Head(_Table):
    eps: float
    # What each shard scores its slice of the vocabulary from. None: its own residual, normalised. "sum": the sum of all
    # residuals, normalised. "mean": the mean of all residuals, each normalised with its own gains.
    merge: Merge | None = None
    normed: bool = True  # see `input_norm`

    def parameters(self) -> dict[str, Parameter]:
        table = Parameter({"table": self.vocab}, self.hidden, tiling="full")
        return {**input_norm(self.hidden, self.normed), "table": table}

    def phases(self, position: int) -> list[Phase]:
        return [Phase(("table",), urgent=True)]

    def spec(self, layout: Layout) -> Fields:
        table = layout.projection("table", self.eps)
        if self.merge == "mean":
            return {"table": {**table, "norm": None}, "merge": "Merge::MEAN", "lane_norm": layout.offset("norm")}
        return {"table": table, "merge": self.merge and "Merge::SUM"}

    def forward(self, weights: Weights, residual: Residual, *_: object) -> Tensor:
        """This shard's logits, which end the model and join no residual."""
        return weights.matrices["table"].multiply(residual.normalized(weights.vectors.get("norm"), self.eps))

    def logits(self, weights: Sequence[Weights], residual: Tensor, peers: Peers) -> Tensor:
        """Those of all shards, from [tokens, hidden] or, with lanes, [tokens, local lane, hidden]."""
        if self.merge == "sum":
            residual = peers.add(residual.sum(dim=1))
        residuals = map(Residual, residual.unbind(1) if residual.ndim == 3 else [residual] * len(weights))
        shards = list(zip(weights, residuals, strict=True))
        if self.merge == "mean":
            inputs = torch.stack([each.normalized(own.vectors["norm"], self.eps) for own, each in shards])
            mean = peers.add(inputs.sum(dim=0, dtype=torch.float32)).div_(len(shards) * peers.count).to(inputs.dtype)
            local = [own.matrices["table"].multiply(mean) for own in weights]
        else:
            local = [self.forward(*each) for each in shards]
        return torch.cat(list(peers.gather(torch.cat(local, dim=1))), dim=1)
