"""Routers and indexers in the check.

Rounding decides a near-tie, and another expert or entry moves the logits far more than rounding does. So transformers
takes the ones that we chose, and the choices are judged apart from the arithmetic.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad


@dataclass(frozen=True)
class Choice:
    """A router's, for each token."""

    scores: Tensor  # FP32 [token, expert], of which the highest are to be taken
    experts: Tensor  # [token, choice]
    groups: int = 1  # these two are as in `Router`
    chosen_groups: int = 1


@dataclass(frozen=True)
class Ranking:
    """An indexer's, for each token."""

    scores: Tensor  # FP32 [token, entry], and minus infinity for an entry that the token does not see


@dataclass(frozen=True)
class _Selection:
    """What the judging needs of a `Ranking`, which is too large to keep, for the tokens that had a choice."""

    scores: Tensor  # [token, choice]: of the entries that were taken
    margins: Tensor  # the most by which one of those falls short of the one that the token should have at that rank


RouterHook = Callable[[Choice | Ranking], Tensor]
"""Gets the choice of each of transformers' routers and indexers in turn, and gives what is to be taken.

For a `Ranking`, that is int64 [token, choice], with -1 where a token sees fewer entries than would be chosen.
"""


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
    """Holds one run of transformers to our choices, and keeps its scores."""

    def __init__(self, routes: Sequence[Tensor]) -> None:
        """`routes` has [position, choice] for each router and indexer, with -1 where we made none."""
        self._routes = routes
        self.layers: list[Choice | _Selection] = []  # with what was taken, on the host

    def __call__(self, choice: Choice | Ranking) -> Tensor:
        ours = self._routes[len(self.layers)][: len(choice.scores)].to(choice.scores.device, torch.int64)
        if isinstance(choice, Ranking):
            return self._select(choice.scores, ours)
        experts = torch.where(ours < 0, choice.experts, ours)
        self.layers.append(replace(choice, scores=choice.scores.cpu(), experts=experts.cpu()))
        return experts

    def _select(self, scores: Tensor, ours: Tensor) -> Tensor:
        (_, entries), count, chose = scores.shape, ours.shape[1], ours[:, 0] >= 0
        scores = pad(scores, (0, count), value=-torch.inf)  # for a short text, and for an entry that does not exist
        best = scores.topk(count)
        ours = ours.where((ours >= 0) & (ours < entries), entries)
        taken = scores.gather(1, ours)
        margins = (best.values - taken.sort(dim=1, descending=True).values).abs().amax(dim=1)
        margins[(ours.sort(dim=1).values.diff(dim=1) == 0).any(dim=1)] = torch.inf
        self.layers.append(_Selection(taken[chose].cpu(), margins[chose].cpu()))
        chosen = ours.where(chose[:, None], best.indices)
        return chosen.where(scores.gather(1, chosen) > -torch.inf, -1)


class DraftReplay:
    """The same for a drafter, whose layers run many times. Only the last rows of a run give drafts."""

    def __init__(self, runs: Sequence[tuple[int, Tensor]]) -> None:
        """For each call in turn: which of the drafter's routers and indexers makes it, and [draft, choice]."""
        self._runs = runs
        self._replay = Replay([routes for _, routes in runs])

    def __call__(self, choice: Choice | Ranking) -> Tensor:
        """Earlier rows have no bearing on the drafts, so they take the first draft's choices."""
        rows = len(self._runs[len(self._replay.layers)][1])
        taken = self._replay(replace(choice, **{name: each[-rows:] for name, each in _tensors_of(choice).items()}))
        return torch.cat((taken[:1].expand(len(choice.scores) - rows, -1), taken))

    def merged(self) -> Replay:
        """With one layer for each router and indexer, whose tokens are the drafts."""
        by_chooser = defaultdict(list)
        for (chooser, _), run in zip(self._runs, self._replay.layers, strict=True):
            by_chooser[chooser].append(run)
        merged = Replay(())
        for runs in by_chooser.values():
            joined: dict[str, Any] = {
                name: torch.cat([getattr(run, name) for run in runs]) for name in _tensors_of(runs[0])
            }
            merged.layers.append(replace(runs[0], **joined))
        return merged


def _tensors_of(choice: Choice | Ranking | _Selection) -> dict[str, Any]:
    """Those of its fields that have a row for each token."""
    return {name: value for name, value in vars(choice).items() if isinstance(value, Tensor)}


def count_mismatches(exact: Replay, rounded: Replay, allowance: float) -> tuple[int, int]:
    """How often a token's experts or entries in a layer were not FP32's: by a near-tie, and by more.

    A near-tie is within `allowance` times the most that 16-bit rounding moved any margin between that layer's experts,
    or between a token's chosen entries.
    """
    near_ties = misrouted = 0
    for choice, other in zip(exact.layers, rounded.layers, strict=True):
        if not len(choice.scores):
            continue
        least, most = (other.scores - choice.scores).aminmax(dim=1)
        tolerance = allowance * (most - least).max()
        near = _margins(choice, tolerance) <= tolerance
        near_ties += int((near & (_margins(choice, 0.0) > 0)).sum())
        misrouted += int((~near).sum())
    return near_ties, misrouted


def _margins(choice: Choice | _Selection, tolerance: Tensor | float) -> Tensor:
    """For each token, the most by which one of its experts falls short of the one that it should have at that rank.

    Groups whose worth is within the `tolerance` of a tie may have been kept or not, whichever suits the experts. If
    those are from groups that cannot have been kept together, the margin is infinite.
    """
    if isinstance(choice, _Selection):
        return choice.margins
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
