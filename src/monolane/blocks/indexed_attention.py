"""Qwen4's sparse attention: a query sees the groups of positions that an indexer chooses, and its unfinished group."""

from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from monolane import fused
from monolane.blocks.attention import Attention
from monolane.blocks.block import Batch, Block, Fields, Layout, Phase
from monolane.blocks.indexer import NONE, Indexer
from monolane.blocks.residual import Residual
from monolane.blocks.rope import Rope
from monolane.memory.kinds import Paged, Span
from monolane.weights.parameters import Parameter, Weights

MAX_BUDGET = 8192  # positions that are chosen: the kernel merges their splits in one warp
_MASK_VALUES = 1 << 24  # of queries times keys, for which PyTorch's attention gets a mask at a time


@dataclass(frozen=True)
class IndexedAttention(Attention):
    """It is gated, and normalises its queries and keys. Every shard holds the whole indexer, and chooses the same."""

    header = "blocks/indexed_attention.cuh"

    indexer: Indexer = field(kw_only=True)

    @property
    def _budget(self) -> int:
        return self.indexer.chosen * self.indexer.keys.stride

    def parameters(self) -> dict[str, Parameter]:
        index = Parameter({"index": (self.indexer.heads + 1) * self.indexer.keys.dim}, self.hidden, plain=True)
        return {"index": index, **super().parameters(), **self.indexer.parameters()}

    def memory(self) -> Paged:
        return replace(super().memory(), shared=True)

    def side_memories(self) -> tuple[Paged, Paged]:
        return self.indexer.keys.memories()

    def with_fp8_cache(self, *, scaled: bool) -> Self:
        """It refuses, since chosen keys are gathered in 16 bits only."""
        return Block.with_fp8_cache(self, scaled=scaled)

    def ropes(self) -> tuple[Rope, ...]:
        return self.rope, self.indexer.keys.rope

    def choices(self) -> int:
        return self.indexer.chosen

    def phases(self, position: int) -> list[Phase]:
        past = min(position, self._budget + (position + 1) % self.indexer.keys.stride)
        pages = Phase(memory_values=past * 2 * self.kv_heads * self.head_dim)
        return [Phase(("qkv", "index")), *self.indexer.phases(position), pages, Phase(), Phase(("out",))]

    def spec(self, layout: Layout) -> Fields:
        index = {**layout.projection("index", self.eps), "backwards": True}
        return {**super().spec(layout), "index": index, "indexer": self.indexer.spec(layout)}

    def replayable(self, weights: Weights) -> bool:
        return fused.takes(weights.vectors["q_norm"])

    def remember(self, weights: Weights, residual: Residual, batch: Batch, memory: Tensor) -> None:
        super().remember(weights, residual, batch, memory)
        self._index(weights, residual, batch)

    def forward(self, weights: Weights, residual: Residual, batch: Batch, memory: Tensor) -> Tensor:
        queries, gates = self._project(weights, residual, batch, memory)
        chosen = self.indexer.choose(weights, self._index(weights, residual, batch), None, batch)
        assert gates is not None
        spans = batch.spans[self.memory()]
        if self.replayable(weights):
            rows = fused.chosen_keys.attend(
                queries,
                gates,
                chosen,
                self.indexer.keys.stride,
                memory,
                spans,
                batch.positions,
                super().replayable(weights),
            )
        else:
            chunks = zip(spans.each, queries.split(spans.counts), chosen.split(spans.counts), strict=True)
            rows = torch.cat([self._attend_to_chosen(memory, *chunk) for chunk in chunks]).flatten(1)
            rows = gates.float().sigmoid_().mul_(rows).to(rows.dtype)
        return weights.matrices["out"].multiply(rows, weights.vectors.get("out_bias"))

    def _index(self, weights: Weights, residual: Residual, batch: Batch) -> Tensor:
        """Remembers the indexer's keys, and returns its queries."""
        rows = weights.matrices["index"].multiply(residual.normalized(weights.vectors.get("norm"), self.eps))
        self.indexer.keys.remember(weights, rows[:, -self.indexer.keys.dim :], batch)
        return rows[:, : -self.indexer.keys.dim]

    def _attend_to_chosen(self, memory: Tensor, span: Span, queries: Tensor, chosen: Tensor) -> Tensor:
        """In PyTorch, which goes through all keys and masks the others."""
        keys, values = (each.transpose(1, 2) for each in span.load(memory, 0))
        stride, step, pieces = self.indexer.keys.stride, max(1, _MASK_VALUES // span.end), []
        positions = torch.arange(span.end, device=queries.device)
        rows = (queries, chosen.long(), positions[span.start :, None])
        for some, groups, own in zip(*(each.split(step) for each in rows), strict=True):
            unfinished = (own + 1) // stride
            seen = torch.zeros((len(own), span.end // stride + 1), dtype=torch.bool, device=queries.device)
            seen.scatter_(1, torch.cat((groups.where(groups != NONE, unfinished), unfinished), dim=1), True)
            mask = seen[:, positions // stride] & (positions <= own)
            attended = scaled_dot_product_attention(some.transpose(0, 1)[None], keys, values, mask, enable_gqa=True)
            pieces.append(attended[0].transpose(0, 1))
        return torch.cat(pieces)
