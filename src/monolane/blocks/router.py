"""The rule by which a token's experts are chosen and weighted. kernel/device/router.cuh is its twin."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import softplus

from monolane.blocks.block import Fields, Layout
from monolane.weights.parameters import Parameter

Scoring = Literal["softmax", "sigmoid", "sqrt_softplus"]

_LEAST_TOTAL = 1e-20  # added to the chosen scores' sum, as DeepSeek does, since all of them may be zero


@dataclass(frozen=True)
class Router:
    """It scores `count` experts from their logits and takes the best. An expert's share is its score, scaled.

    A softmax takes none of `scale`, `selection_bias`, `groups` and `table_tokens`.
    """

    count: int
    chosen: int
    scoring: Scoring = "softmax"
    normalised: bool = True  # the chosen experts' scores are divided by their sum
    scale: float = 1.0
    selection_bias: bool = False  # added to the scores for the choice, but not for the shares
    # The experts are in so many equal groups, each worth the sum of its two best. Only the best groups are chosen from.
    groups: int = 1
    chosen_groups: int = 1
    table_tokens: int | None = None  # the experts are not the best, but those that a table lists for the token's id
    folded_onto: int | None = None  # for benchmarks: only so many experts are stored, and stand in for all

    def __post_init__(self) -> None:
        plain = self.scale == 1 and not self.selection_bias and self.groups == 1 and not self.table_tokens
        assert plain or self.scoring != "softmax"

    @property
    def stored(self) -> int:
        return self.folded_onto or self.count

    def parameters(self) -> dict[str, Parameter]:
        """Those beside the matrix that gives the logits."""
        parameters = {}
        if self.selection_bias:  # trained ones are large and close together, so 16 bits would choose other experts
            parameters["selection_bias"] = Parameter({"selection_bias": self.count}, dtype=torch.float32)
        if self.table_tokens:
            entries = {"expert_table": self.table_tokens * self.chosen}
            parameters["expert_table"] = Parameter(entries, read=(1, self.table_tokens), dtype=torch.int32)
        return parameters

    def spec(self, layout: Layout) -> Fields:
        return {
            "experts": self.count,
            "chosen": self.chosen,
            "stored": self.stored,
            "scoring": f"Scoring::{self.scoring.upper()}",
            "normalised": self.normalised,
            "scale": float(self.scale),
            "selection_bias": layout.offset("selection_bias"),
            "groups": self.groups,
            "chosen_groups": self.chosen_groups,
            "table": layout.offset("expert_table"),
        }

    def route(self, logits: Tensor, vectors: Mapping[str, Tensor], tokens: Tensor) -> tuple[Tensor, Tensor]:
        """From FP32 [token, expert], each token's experts, best first, and their shares. A tie goes to the lower."""
        if self.scoring == "softmax":
            ranked, experts = logits.sort(dim=1, descending=True, stable=True)
            shares = ranked[:, : self.chosen if self.normalised else None].softmax(dim=1)[:, : self.chosen]
            return self._folded(experts[:, : self.chosen]), shares.contiguous()
        scores = logits.sigmoid() if self.scoring == "sigmoid" else softplus(logits).sqrt_()
        if self.table_tokens:
            experts = vectors["expert_table"].view(-1, self.chosen)[tokens].long()
        else:
            experts = self._best(scores + vectors["selection_bias"] if self.selection_bias else scores)
        shares = scores.gather(1, experts)
        if self.normalised:
            shares /= shares.sum(dim=1, keepdim=True) + _LEAST_TOTAL
        return self._folded(experts), shares.mul_(self.scale)

    def _best(self, scores: Tensor) -> Tensor:
        if self.groups > 1:
            grouped = scores.unflatten(1, (self.groups, -1))
            ranked = grouped.topk(2).values.sum(dim=2).argsort(dim=1, descending=True, stable=True)
            left_out = ranked.argsort(dim=1) >= self.chosen_groups
            scores = grouped.masked_fill(left_out[..., None], -torch.inf).flatten(1)
        return scores.argsort(dim=1, descending=True, stable=True)[:, : self.chosen]

    def _folded(self, experts: Tensor) -> Tensor:
        """A token's first choice, its second and so on each map to their own stored experts, so none is read twice."""
        if self.stored == self.count:
            return experts
        each = self.stored // self.chosen
        return experts % each + each * torch.arange(self.chosen, device=experts.device)
