"""Multi-head latent attention, as in DeepSeek-V3: the cache has one entry for each position, which all heads share.

An entry is `rank` normalised values, from which a head's key and value follow by its rows of `keys` and `values`, and
then `rope_dim` rotated ones, which are the end of every head's key.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from monolane import fused
from monolane.blocks import latent_forms
from monolane.blocks.block import Batch, Block, Fields, Layout, Phase
from monolane.blocks.residual import Residual
from monolane.blocks.rope import Rope, rotate_tail
from monolane.memory.kinds import BLOCK_TOKENS, Paged
from monolane.weights.cuts import Cut, Cuts, Partition
from monolane.weights.parameters import Parameter, Weights, rms_norm

# The kernel merges up to `LEAD_SPLITS` splits of the context without an exchange between SMs. It uses more splits only
# once each of those has `LEAD_BLOCKS` blocks of positions, since reading them then takes longer than the exchange.
LEAD_SPLITS = 16
LEAD_BLOCKS = 6


@dataclass(frozen=True)
class LatentAttention(Block):
    header = "blocks/latent_attention.cuh"

    hidden: int
    heads: int
    query_rank: int | None  # the queries are made from so many normalised values, or else from the residual itself
    rank: int
    plain_dim: int  # of a head's query and key, before the rotated dimensions
    rope_dim: int
    value_dim: int
    eps: float
    latent_eps: float  # of the two norms inside the block
    rope: Rope  # it turns neighbouring dimensions
    scale: float  # of the scores

    def parameters(self) -> dict[str, Parameter]:
        queries = self.heads * (self.plain_dim + self.rope_dim)
        parameters = {
            "norm": Parameter({"norm": self.hidden}),
            "down": Parameter({"query": self.query_rank or queries, "entry": self.rank + self.rope_dim}, self.hidden),
            "entry_norm": Parameter({"entry_norm": self.rank}),
            # These two are parts of one stored matrix. Each head of `keys` is transposed, across any groups of columns.
            "keys": Parameter({"keys": self.heads * self.rank}, self.plain_dim, tiling="full", plain=True),
            "values": Parameter({"values": self.heads * self.value_dim}, self.rank, tiling="full", plain=True),
            "out": Parameter({"out": self.hidden}, self.heads * self.value_dim, tiling="residual"),
        }
        if self.query_rank:
            parameters["query_norm"] = Parameter({"query_norm": self.query_rank})
            parameters["queries"] = Parameter({"queries": queries}, self.query_rank)
        return parameters

    def memory(self) -> Paged:
        return Paged(1, self.rank + self.rope_dim, parts=("entries",), shared=True)

    def ropes(self) -> tuple[Rope]:
        return (self.rope,)

    def shard(self, count: int, multiple: int) -> tuple[Self, Cuts]:
        """Every shard makes the entries, and keeps the whole cache."""
        heads = Partition.of_heads(self.heads, count, "attention heads")
        queries, values = heads.times(self.plain_dim + self.rope_dim), heads.times(self.value_dim)
        cuts = {"queries": Cut((queries,)), "keys": Cut((heads.times(self.rank),)), "values": Cut((values,))}
        if not self.query_rank:
            cuts["down"] = Cut((queries, Partition(1, 1, copies=count).times(self.rank + self.rope_dim)))
        return replace(self, heads=heads.each), cuts | {"out": Cut(columns=values)}

    def phases(self, position: int) -> list[Phase]:
        queries = [Phase(("queries",))] if self.query_rank else []
        entries = Phase(memory_values=position * (self.rank + self.rope_dim))
        merge = [Phase()] if position >= LEAD_SPLITS * LEAD_BLOCKS * BLOCK_TOKENS else []
        return [Phase(("down",)), *queries, Phase(("keys",)), entries, *merge, Phase(("values",)), Phase(("out",))]

    def spec(self, layout: Layout) -> Fields:
        sizes = {"heads": self.heads, "rank": self.rank, "rope_dim": self.rope_dim}
        deal = {"page_tokens": self.memory().page_tokens, "lead_splits": LEAD_SPLITS, "lead_blocks": LEAD_BLOCKS}
        queries = None
        if self.query_rank:
            queries = {**layout.projection("queries", self.latent_eps), "norm": layout.offset("query_norm")}
        return {
            "shape": {**sizes, **deal},
            "down": layout.projection("down", self.eps),
            "queries": queries,
            **{role: layout.projection(role) for role in ("keys", "values", "out")},
            "entry_norm": layout.offset("entry_norm"),
            "entry_eps": float(self.latent_eps),
            "rope": layout.rope(self.rope),
            "scale": math.log2(math.e) * self.scale,
        }

    def forward(self, weights: Weights, residual: Residual, batch: Batch, memory: Tensor) -> Tensor:
        queries = self._queries(weights, self._project(weights, residual, batch, memory), batch)
        keys, values = (
            weights.matrices[role].unpacked(queries.dtype).unflatten(0, (self.heads, -1)) for role in ("keys", "values")
        )
        rows = latent_forms.attend(queries, keys, values, memory, batch.spans[self.memory()], self.scale)
        return weights.matrices["out"].multiply(rows.flatten(1))

    def replayable(self, weights: Weights) -> bool:
        return latent_forms.reads_in_place(weights.vectors["norm"], self.rank, self.rope_dim)

    def remember(self, weights: Weights, residual: Residual, batch: Batch, memory: Tensor) -> None:
        self._project(weights, residual, batch, memory)

    def _project(self, weights: Weights, residual: Residual, batch: Batch, cache: Tensor) -> Tensor:
        """Stores the batch's entries, and returns the rest of the first product."""
        down = weights.matrices["down"].multiply(residual.normalized(weights.vectors["norm"], self.eps))
        rest, entries = down.tensor_split([-self.rank - self.rope_dim], dim=1)
        spans, rope_table = batch.spans[self.memory()], batch.rope_tables[self.rope]
        gain = weights.vectors["entry_norm"]
        if fused.takes(down):
            fused.latent.store_entries(entries, gain, self.latent_eps, rope_table, batch.positions, cache, spans.places)
            return rest
        plain, rotated = entries[:, None].tensor_split([self.rank], dim=2)
        halves = rms_norm(plain, gain, self.latent_eps), rotate_tail(rotated, rope_table[batch.positions])
        for span, own in zip(spans.each, torch.cat(halves, dim=2).split(spans.counts), strict=True):
            span.store(cache, own)
        return rest

    def _queries(self, weights: Weights, rows: Tensor, batch: Batch) -> Tensor:
        """[token, head, plain_dim + rope_dim], rotated."""
        if self.query_rank:
            rows = weights.matrices["queries"].multiply(rms_norm(rows, weights.vectors["query_norm"], self.latent_eps))
        queries, rope_table = torch.unflatten(rows, 1, (self.heads, -1)), batch.rope_tables[self.rope]
        rotated = queries[:, :, self.plain_dim :]
        if fused.takes(queries):
            fused.latent.rotate_in_place(rotated, rope_table, batch.positions)
        else:
            rotated.copy_(rotate_tail(rotated, rope_table[batch.positions]))
        return queries
