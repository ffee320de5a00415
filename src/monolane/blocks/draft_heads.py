"""A drafter's last block, which turns each row into a draft. Shards divide the rows of its table."""

from dataclasses import dataclass, replace
from typing import Self

from monolane.blocks.block import DraftsOnly, Fields, Layout, Phase, input_norm
from monolane.weights.cuts import Cut, Cuts, Partition
from monolane.weights.formats import TILE_ROWS
from monolane.weights.parameters import Parameter


@dataclass(frozen=True, kw_only=True)
class DraftHead(DraftsOnly):
    """Samples each row as the model's head would, and with the same noise."""

    header = "blocks/draft_heads.cuh"

    rows: int  # of this shard's table
    all_rows: int
    hidden: int
    eps: float
    scale: float = 1.0  # of the logits
    cap: float | None = None  # they then become cap * tanh(logit / cap)
    normed: bool = True  # see `input_norm`

    def parameters(self) -> dict[str, Parameter]:
        table = Parameter({"table": self.rows}, self.hidden, tiling="full")
        return {**input_norm(self.hidden, self.normed), "table": table}

    def shard(self, count: int, multiple: int) -> tuple[Self, Cuts]:
        rows = Partition.padded(self.rows, count, TILE_ROWS)
        return replace(self, rows=rows.each), {"table": Cut((rows,)), "markov": Cut((rows,))}

    def phases(self, position: int) -> list[Phase]:
        return [Phase(("table",), urgent=True), Phase()]

    def spec(self, layout: Layout) -> Fields:
        logits = {"all_rows": self.all_rows, "scale": float(self.scale), "cap": self.cap and float(self.cap)}
        return {"head": {"table": layout.projection("table", self.eps), **logits}}


@dataclass(frozen=True, kw_only=True)
class _Chained(DraftHead):
    """Picks from left to right, and lets each pick bear on the next through a vector of `rank` values."""

    vocab: int  # the model's
    rank: int

    def _codebook(self, part: str) -> Parameter:
        return Parameter({part: self.vocab}, self.rank, read=(1, self.vocab), tiling="full", plain=True)


@dataclass(frozen=True, kw_only=True)
class SelectorHead(_Chained):
    """DFlash 2's: scores each of a row's `top_k` likeliest tokens by how well it follows the one before."""

    top_k: int

    def parameters(self) -> dict[str, Parameter]:
        codebooks = {role: self._codebook(role) for role in ("predecessors", "successors")}
        return super().parameters() | codebooks | {"selector": Parameter({"selector": self.rank}, self.hidden)}

    def phases(self, position: int) -> list[Phase]:
        return [*super().phases(position), Phase(("predecessors", "successors"), per_token=True)]

    def spec(self, layout: Layout) -> Fields:
        codebooks = {role: layout.projection(role) for role in ("predecessors", "successors")}
        selector = layout.projection("selector", self.eps)
        return {**super().spec(layout), "selector": selector, **codebooks, "top_k": self.top_k}


@dataclass(frozen=True, kw_only=True)
class MarkovHead(_Chained):
    """DSpark's: adds logits that depend only on the token before."""

    def parameters(self) -> dict[str, Parameter]:
        markov = Parameter({"markov": self.rows}, self.rank, tiling="full")
        return super().parameters() | {"predecessors": self._codebook("predecessors"), "markov": markov}

    def phases(self, position: int) -> list[Phase]:
        return [*super().phases(position), Phase(("predecessors", "markov"), per_token=True), Phase(per_token=True)]

    def spec(self, layout: Layout) -> Fields:
        return {**super().spec(layout), **{role: layout.projection(role) for role in ("predecessors", "markov")}}
