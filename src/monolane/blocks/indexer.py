"""A part of some attention blocks, which chooses the few entries of a long context that a query attends to."""

from dataclasses import dataclass

import torch
from torch import Tensor

from monolane import fused
from monolane.blocks.block import Batch, Fields, Layout, Phase
from monolane.blocks.compressor import Compressor
from monolane.blocks.rope import rotate_tail
from monolane.weights.parameters import Parameter, Weights, rms_norm

NONE = -1  # in place of an entry, where a query sees fewer than would be chosen
MAX_CHOSEN = 1024  # each of the kernel's threads holds a few candidates of the top-k
_PRODUCTS = 1 << 25  # of queries' heads with keys, that PyTorch holds at a time
_SLICE_FAN = 8  # each level of the kernel's selection leaves one candidate in so many


@dataclass(frozen=True)
class Indexer:
    """An entry's score is a sum over the heads of the positive parts of their products with its key.

    The block makes the queries, the heads' weights and the inputs of `keys`. A tie goes to the earlier entry.
    """

    keys: Compressor
    heads: int
    chosen: int
    max_positions: int  # the model's
    weighted: bool = False  # each head's part is multiplied by a weight
    normed: bool = False  # each head of the query goes through a norm

    def parameters(self) -> dict[str, Parameter]:
        norm = {"index_query_norm": Parameter({"index_query_norm": self.keys.dim})} if self.normed else {}
        return self.keys.parameters() | norm

    def phases(self, position: int) -> list[Phase]:
        """The scoring, and then each level of the selection."""
        count = (position + 1) // self.keys.stride
        phases = [Phase(memory_values=count * self.keys.dim, per_token=True)] if count > self.chosen else []
        while count > self.chosen:
            phases.append(Phase())
            count = -(-count // _SLICE_FAN)
        return phases

    def spec(self, layout: Layout) -> Fields:
        return {
            "keys": self.keys.spec(layout),
            "heads": self.heads,
            "chosen": self.chosen,
            "most_entries": self.max_positions // self.keys.stride,
            "weighted": self.weighted,
            "norm": layout.offset("index_query_norm"),
        }

    def choose(self, weights: Weights, queries: Tensor, head_weights: Tensor | None, batch: Batch) -> Tensor:
        """int32 [token, chosen]: each token's entries in rising order, and then `NONE`. The keys must be remembered.

        `queries` is [token, heads * dim], not yet normalised or rotated, and `head_weights` [token, heads].
        """
        keys, queries = self.keys, queries.unflatten(1, (self.heads, -1))
        gains, turns = weights.vectors.get("index_query_norm"), batch.rope_tables[keys.rope]
        if fused.takes(queries):
            queries = fused.compressor.prepare_queries(queries, gains, keys.eps, turns, batch.positions)
            # A graph is for any chunks, and so has room for the longest context.
            longest = max((span.end for span in batch.spans[keys.entries].each), default=len(turns))
            chosen = fused.indexer.choose(
                queries,
                head_weights,
                batch.positions,
                batch.paged_layer(keys.entries),
                keys.stride,
                self.chosen,
                longest,
            )
        else:
            queries = queries if gains is None else rms_norm(queries, gains, keys.eps)
            chosen = self._choose(rotate_tail(queries, turns[batch.positions]), head_weights, batch)
        if batch.choices is not None:  # as in the kernel, only where there was a choice
            batch.choices.copy_(chosen.where((batch.positions[:, None] + 1) // keys.stride > self.chosen, NONE))
        return chosen

    def _choose(self, queries: Tensor, head_weights: Tensor | None, batch: Batch) -> Tensor:
        keys = self.keys
        factors = torch.ones_like(queries[:, :, 0]) if head_weights is None else head_weights
        rows = (queries, factors, (batch.positions + 1) // keys.stride)
        chunks = zip(*(each.split(batch.spans[keys.entries].counts) for each in rows), strict=True)
        pieces = []
        for span, chunk in zip(keys.entry_spans(batch), chunks, strict=True):
            if span.end <= self.chosen:
                pieces.append(self._visible(torch.arange(self.chosen, device=queries.device), chunk[2]))
                continue
            (stored,) = span.load(batch.side_layers[keys.entries], 0)
            all_keys, step = stored[0, :, 0].float(), max(1, _PRODUCTS // (self.heads * span.end))
            pieces += [self._best(all_keys, *some) for some in zip(*(each.split(step) for each in chunk), strict=True)]
        return torch.cat(pieces).int()

    def _best(self, keys: Tensor, queries: Tensor, factors: Tensor, counts: Tensor) -> Tensor:
        scores = (factors.float()[:, None] @ (queries.float() @ keys.mT).relu_())[:, 0]
        unseen = torch.arange(len(keys), device=keys.device) >= counts[:, None]
        scores = scores.nan_to_num_(0, 0, 0).masked_fill_(unseen, -torch.inf)
        lowest = scores.topk(self.chosen, sorted=False).values.amin(dim=1, keepdim=True)
        above, tied = scores > lowest, scores == lowest
        wins = above | tied & (tied.cumsum(dim=1, dtype=torch.int32) <= self.chosen - above.sum(dim=1, keepdim=True))
        places = torch.arange(1, self.chosen + 1, dtype=torch.int32, device=keys.device).repeat(len(scores), 1)
        return self._visible(torch.searchsorted(wins.cumsum(dim=1, dtype=torch.int32), places), counts)

    @staticmethod
    def _visible(entries: Tensor, counts: Tensor) -> Tensor:
        return entries.where(entries < counts[:, None], NONE)
