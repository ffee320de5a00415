"""DeepSeek-V4's attention. One entry for each position is key and value to all heads.

A query sees a window of those. In most layers it also sees compressed entries, each of which stands for a few earlier
positions: all of them, or those that an indexer chooses. One softmax covers both kinds, and a sink for each head.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from monolane import fused
from monolane.blocks import entry_lists
from monolane.blocks.block import Batch, Block, Fields, Layout, Phase
from monolane.blocks.compressor import Compressor, entries_spec
from monolane.blocks.indexer import Indexer
from monolane.blocks.residual import Residual
from monolane.blocks.rope import Rope, rotate_tail
from monolane.fused.operands import EntryList
from monolane.memory.kinds import Paged
from monolane.weights.cuts import Cut, Cuts, Partition
from monolane.weights.parameters import Parameter, Weights, rms_norm


@dataclass(frozen=True)
class CompressedAttention(Block):
    header = "blocks/compressed_attention.cuh"

    hidden: int
    heads: int
    dim: int  # of an entry, and of a head
    query_rank: int  # the queries are made from so many normalised values
    groups: int  # of heads. Each one's results are taken down to `group_rank` values, from which the output is made
    group_rank: int
    window: int
    eps: float
    rope: Rope  # turns pairs of neighbours among the last dimensions
    compressor: Compressor | None = None
    indexer: Indexer | None = None

    def parameters(self) -> dict[str, Parameter]:
        grouped = self.groups * self.group_rank
        parameters = {
            "norm": Parameter({"norm": self.hidden}),
            "down": Parameter({"query": self.query_rank, "entry": self.dim}, self.hidden),
            "query_norm": Parameter({"query_norm": self.query_rank}),
            "entry_norm": Parameter({"entry_norm": self.dim}),
            "queries": Parameter({"queries": self.heads * self.dim}, self.query_rank),
            "sinks": Parameter({"sinks": self.heads}, dtype=torch.float32),
            "grouped": Parameter({"grouped": grouped}, self.heads // self.groups * self.dim, tiling="full"),
            "out": Parameter({"out": self.hidden}, grouped, tiling="residual"),
        }
        if self.compressor:
            inputs = {"head_weights": self.indexer.heads} if self.indexer else {}
            inputs |= {f"{each.name}_{part}": each.width for each in self._compressors for part in ("values", "gates")}
            parameters |= {"compress": Parameter(inputs, self.hidden), **self.compressor.parameters()}
        if self.indexer:
            queries = Parameter({"index_queries": self.indexer.heads * self.indexer.keys.dim}, self.query_rank)
            parameters |= {"index_queries": queries, **self.indexer.parameters()}
        return parameters

    @property
    def _compressors(self) -> list[Compressor]:
        return [each for each in (self.indexer and self.indexer.keys, self.compressor) if each]

    def memory(self) -> Paged:
        return Paged(1, self.dim, self.window, ("entries",), gathered=True, shared=True)

    def side_memories(self) -> list[Paged]:
        return [kind for each in self._compressors for kind in each.memories()]

    def ropes(self) -> list[Rope]:
        return [self.rope, *(each.rope for each in self._compressors)]

    def choices(self) -> int:
        return self.indexer.chosen if self.indexer else 0

    def shard(self, count: int, multiple: int) -> tuple[Self, Cuts]:
        """By whole groups. Every shard makes the entries and the choices, and keeps the whole cache."""
        groups = Partition.of_heads(self.groups, count, "groups of attention heads (o_groups)")
        heads, grouped = groups.times(self.heads // self.groups), groups.times(self.group_rank)
        cuts = {"queries": Cut((heads.times(self.dim),)), "sinks": Cut((heads,)), "grouped": Cut((grouped,))}
        return replace(self, heads=heads.each, groups=groups.each), cuts | {"out": Cut(columns=grouped)}

    def phases(self, position: int) -> list[Phase]:
        compressed = (position + 1) // self.compressor.stride if self.compressor else 0
        choosing = self.indexer.phases(position) if self.indexer else []
        seen = min(position, self.window - 1) + (self.choices() if choosing else compressed)
        return [
            Phase(("down", "compress") if self.compressor else ("down",)),
            Phase(("queries", "index_queries") if self.indexer else ("queries",)),
            *choosing,
            Phase(memory_values=seen * self.dim),
            Phase(),  # the merge of the splits
            Phase(("grouped",)),
            Phase(("out",)),
        ]

    def unread(self, position: int) -> tuple[str, ...]:
        return ("index_queries",) if self.indexer and not self.indexer.phases(position) else ()

    def spec(self, layout: Layout) -> Fields:
        def of_query(role: str) -> Fields:
            return {**layout.projection(role, self.eps), "norm": layout.offset("query_norm")}

        return {
            "heads": self.heads,
            "groups": self.groups,
            "down": layout.projection("down", self.eps),
            "compress": layout.projection("compress", self.eps) if self.compressor else None,
            "index_queries": of_query("index_queries") if self.indexer else None,
            "queries": {**of_query("queries"), "backwards": True},  # the first SMs run the compressors
            **{role: layout.projection(role) for role in ("grouped", "out")},
            "window": entries_spec(layout, self.memory()),
            **{role: layout.offset(role) for role in ("entry_norm", "sinks")},
            "eps": float(self.eps),
            "rope": {"table": layout.rope(self.rope), "dims": 2 * len(self.rope.frequencies)},
            "scale": math.log2(math.e) / math.sqrt(self.dim),
            "compressor": self.compressor.spec(layout) if self.compressor else None,
            "indexer": self.indexer.spec(layout) if self.indexer else None,
        }

    def forward(self, weights: Weights, residual: Residual, batch: Batch, memory: Tensor) -> Tensor:
        query, head_weights = self._project(weights, residual, batch, memory)
        query = rms_norm(query, weights.vectors["query_norm"], self.eps)
        lists = [entry_lists.window_of(self.memory(), memory, batch)]
        if self.compressor:
            lists.append(self._compressed(self.compressor, weights, query, head_weights, batch))
        rows = weights.matrices["queries"].multiply(query).unflatten(1, (self.heads, -1))
        self._rotate(rows, batch)
        entry_lists.attend_in_place(rows, lists, weights.vectors["sinks"], self.eps)
        self._rotate(rows, batch, back=True)
        matrices = weights.matrices["grouped"].unpacked(rows.dtype).unflatten(0, (self.groups, -1))
        grouped = rows.new_empty((len(rows), self.groups, self.group_rank))
        torch.bmm(rows.view(len(rows), self.groups, -1).transpose(0, 1), matrices.mT, out=grouped.transpose(0, 1))
        return weights.matrices["out"].multiply(grouped.flatten(1))

    def remember(self, weights: Weights, residual: Residual, batch: Batch, memory: Tensor) -> None:
        self._project(weights, residual, batch, memory)

    def _project(self, weights: Weights, residual: Residual, batch: Batch, window: Tensor) -> tuple[Tensor, Tensor]:
        """Stores the batch's entries. Returns the compressed queries, and the indexer's weights of heads."""
        x = residual.normalized(weights.vectors["norm"], self.eps)
        query, entries = weights.matrices["down"].multiply(x).split((self.query_rank, self.dim), dim=1)
        entries = rms_norm(entries, weights.vectors["entry_norm"], self.eps)
        self._rotate(entries[:, None], batch)
        window.view(-1, self.dim)[batch.spans[self.memory()].places] = entries
        rest = weights.matrices["compress"].multiply(x) if self.compressor else x[:, :0]
        for compressor in reversed(self._compressors):
            rest, inputs = rest.tensor_split([-2 * compressor.width], dim=1)
            compressor.remember(weights, inputs, batch)
        return query, rest

    def _compressed(
        self, compressor: Compressor, weights: Weights, query: Tensor, head_weights: Tensor, batch: Batch
    ) -> EntryList:
        chosen, kind = None, compressor.entries
        if self.indexer and any(span.end > self.indexer.chosen for span in compressor.entry_spans(batch)):
            chosen = self.indexer.choose(
                weights, weights.matrices["index_queries"].multiply(query), head_weights, batch
            )
        return entry_lists.compressed_of(kind, batch.side_layers[kind], batch, chosen)

    def _rotate(self, rows: Tensor, batch: Batch, *, back: bool = False) -> None:
        """Turns [token, head, dim] in place, by the tokens' positions."""
        table, tail = batch.rope_tables[self.rope], rows[:, :, -2 * len(self.rope.frequencies) :]
        if fused.takes(rows):
            fused.latent.rotate_in_place(tail, table, batch.positions, back=back)
            return
        turns = table[batch.positions]
        turns[:, 1] *= -1 if back else 1
        tail.copy_(rotate_tail(tail, turns))
