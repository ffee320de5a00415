"""Routers in the check. Rounding decides a near-tie, and another expert moves the logits far more than rounding does.

So transformers runs the experts that we chose, and the choices are judged apart from the arithmetic.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear


@dataclass(frozen=True)
class Choice:
    """A router's, for each token."""

    scores: Tensor  # FP32 [token, expert], of which the highest are to be taken
    experts: Tensor  # [token, choice]
    groups: int = 1  # these two are as in `Router`
    chosen_groups: int = 1


RouterHook = Callable[[Choice], Tensor]
"""Gets the choice of each of transformers' routers in turn, and gives the experts that are to run."""


def reroute(hook: RouterHook, router: Any, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> Any:
    """A forward hook. A share goes with its expert's score, so where no expert changes, transformers' own stand."""
    *rest, shares, experts = outputs
    if hasattr(router, "routed_scaling_factor"):  # it is of DeepSeek's kind
        scores = getattr(router, "score_fn", torch.sigmoid)(rest[0]).float()
        if hasattr(router, "tid2eid"):
            selection = torch.zeros_like(scores).scatter_(1, experts, 1.0)
        else:
            selection = scores + router.e_score_correction_bias
        others = hook(Choice(selection, experts, getattr(router, "num_group", 1), getattr(router, "topk_group", 1)))
        logs = scores.clamp(min=torch.finfo(scores.dtype).tiny).log()
    else:
        logs = linear(inputs[0].flatten(0, -2), router.weight, getattr(router, "bias", None)).float()
        others = hook(Choice(logs, experts))
    moved = shares * (logs.gather(1, others) - logs.gather(1, experts)).exp()
    if getattr(router, "norm_topk_prob", True):
        moved *= shares.float().sum(dim=1, keepdim=True) / moved.sum(dim=1, keepdim=True)
    return (*rest, moved.to(shares.dtype), others)


class Replay:
    """Holds one run of transformers to our experts, and keeps its routers' scores."""

    def __init__(self, routes: Tensor) -> None:
        """`routes` is [position, router, choice], with -1 where we made none."""
        self._routes = routes
        self.layers: list[Choice] = []  # with the experts that ran, on the host

    def __call__(self, choice: Choice) -> Tensor:
        ours = self._routes[: len(choice.experts), len(self.layers)].to(choice.experts)
        experts = torch.where(ours < 0, choice.experts, ours)
        self.layers.append(replace(choice, scores=choice.scores.cpu(), experts=experts.cpu()))
        return experts


class DraftReplay:
    """The same for an MTP layer, which runs once for each draft. Only the last row of each run has any bearing."""

    def __init__(self, routes: Tensor) -> None:
        """`routes` is [draft, choice]."""
        self._replay = Replay(routes[None])

    def __call__(self, choice: Choice) -> Tensor:
        last = replace(choice, scores=choice.scores[-1:], experts=choice.experts[-1:])
        return torch.cat([choice.experts[:-1], self._replay(last)])

    def as_one_layer(self) -> Replay:
        """Whose tokens are the drafts."""
        merged = copy.copy(self._replay)
        if rows := merged.layers:
            scores, experts = torch.cat([row.scores for row in rows]), torch.cat([row.experts for row in rows])
            merged.layers = [replace(rows[0], scores=scores, experts=experts)]
        return merged


def chosen_routes(routes: Tensor) -> Tensor:
    """Of [position, block, choice], the blocks that chose."""
    return routes[:, (routes >= 0).any(dim=(0, 2))]


def upsets(exact: Replay, rounded: Replay, allowance: float) -> tuple[int, int]:
    """How often a token's experts in a layer were not FP32's: by a near-tie, and by more.

    A near-tie is within `allowance` times the most that 16-bit rounding moved any margin between that layer's experts.
    """
    near_ties = misrouted = 0
    for choice, other in zip(exact.layers, rounded.layers, strict=True):
        least, most = (other.scores - choice.scores).aminmax(dim=1)
        tolerance = allowance * (most - least).max()
        near = _margins(choice, tolerance) <= tolerance
        near_ties += int((near & (_margins(choice, 0.0) > 0)).sum())
        misrouted += int((~near).sum())
    return near_ties, misrouted


def _margins(choice: Choice, tolerance: Tensor | float) -> Tensor:
    """For each token, the most by which one of its experts falls short of the one that it should have at that rank.

    Groups whose worth is within the `tolerance` of a tie may have been kept or not, whichever suits the experts. If
    those are from groups that cannot have been kept together, the margin is infinite.
    """
    scores, experts, kept = choice.scores, choice.experts, choice.chosen_groups
    taken = scores.gather(1, experts).sort(dim=1, descending=True).values
    if kept < choice.groups:
        grouped = scores.unflatten(1, (choice.groups, -1))
        worth = grouped.topk(2).values.sum(dim=2)
        last_in, first_out = worth.topk(kept + 1).values[:, -2:, None].unbind(1)
        used = torch.zeros_like(worth, dtype=torch.bool).scatter_(1, experts // grouped.shape[2], True)
        present = used | (worth > first_out + 2 * tolerance)  # a worth is the sum of two scores
        impossible = (used & (worth < last_in - 2 * tolerance)).any(dim=1) | (present.sum(dim=1) > kept)
        scores = grouped.masked_fill(~present[..., None], -torch.inf).flatten(1)
        taken[impossible] = -torch.inf
    return (scores.topk(experts.shape[1]).values - taken).abs().amax(dim=1)
