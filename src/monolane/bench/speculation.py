"""The same answers with speculation and without, on one loaded model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from monolane.errors import MonolaneError
from monolane.llm.events import Stats
from monolane.llm.pipeline import Pipeline

Case = TypeVar("Case")


@dataclass(frozen=True, kw_only=True)
class Totals:
    """Over several answers."""

    tokens: int
    decode_tokens_per_s: float  # all the tokens over all the time, which a mean of the speeds would overstate
    drafted_tokens: int
    accepted_tokens: int

    @classmethod
    def of(cls, answers: Sequence[Stats]) -> "Totals":
        if not all(each.decode_tokens_per_s for each in answers):
            raise MonolaneError("all of an answer's tokens arrived at once, so it is too short to be timed")
        tokens = sum(each.generated_tokens for each in answers)
        return cls(
            tokens=tokens,
            decode_tokens_per_s=tokens / sum(each.generated_tokens / each.decode_tokens_per_s for each in answers),
            drafted_tokens=sum(each.drafted_tokens for each in answers),
            accepted_tokens=sum(each.accepted_tokens for each in answers),
        )

    @property
    def tokens_per_pass(self) -> float:
        return self.tokens / (self.tokens - self.accepted_tokens)


@dataclass(frozen=True, kw_only=True)
class Contrast:
    off: Totals
    lookup: Totals

    @property
    def speedup(self) -> float:
        return self.lookup.decode_tokens_per_s / self.off.decode_tokens_per_s


def contrast(pipeline: Pipeline, cases: Sequence[Case], answer: Callable[[Case, bool], Stats]) -> Contrast:
    """Answers each case with drafts and without in a row, so that a card that warms up slows both alike."""
    if not pipeline.info.speculates:
        raise MonolaneError(f"only the kernel speculates, and the {pipeline.info.name} backend runs no kernel")
    stats: dict[bool, list[Stats]] = {False: [], True: []}
    for number, case in enumerate(cases):
        for on in (True, False) if number % 2 else (False, True):
            stats[on].append(answer(case, on))
    return Contrast(off=Totals.of(stats[False]), lookup=Totals.of(stats[True]))
