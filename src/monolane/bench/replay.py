"""Speculation's worth on real text, with any weights.

Random weights fall into loops that any drafter guesses. So the answer is dictated: the text decides which drafts are
accepted, and the kernel decides the time.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pydoc_data.topics import topics
from statistics import median_low
from typing import TypeVar

from monolane.bench.edits import Edit
from monolane.bench.measure import fixed_length, generate
from monolane.errors import MonolaneError
from monolane.llm.events import Stats
from monolane.llm.pipeline import Pipeline
from monolane.sampling import SamplingParams
from monolane.text.tokenizer import Tokenizer

Case = TypeVar("Case")

_CONTROL_ANSWERS = 4
_WARM_UP_TOKENS = 16
_EDIT_REQUEST = (
    "Here is {path}:\n\n```\n{before}```\n\nMake the change that we discussed, and give the whole file.\n\n```\n"
)
_PROSE_REQUEST = "Write a page for the manual of a programming language.\n\n"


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


@dataclass(frozen=True)
class Script:
    prompt: Sequence[int]
    answer: Sequence[int]

    def __len__(self) -> int:
        return len(self.prompt) + len(self.answer)

    def renumbered(self, vocab: int) -> "Script":
        """One to one into another vocabulary, so that just the same tokens are equal."""
        used = dict.fromkeys([*self.prompt, *self.answer])
        if len(used) > vocab:
            raise MonolaneError(f"a text of the replay has {len(used)} different tokens, and the model only {vocab}")
        new = dict(zip(used, random.Random(0).sample(range(vocab), len(used)), strict=True))
        return Script([new[token] for token in self.prompt], [new[token] for token in self.answer])


def write_scripts(edits: Sequence[Edit], tokenizer: Tokenizer) -> dict[str, list[Script]]:
    """The edits, and two controls of their median length with nothing to copy: prose, and ids that never repeat."""

    def encode(text: str) -> list[int]:
        return tokenizer.encode_shielded(tokenizer.controls.shield(text))

    scripts = [Script(encode(_EDIT_REQUEST.format_map(vars(edit))), encode(edit.after)) for edit in edits]
    request, prose = encode(_PROSE_REQUEST), encode("\n\n".join(_paragraphs()))
    length = min(median_low(len(script.answer) for script in scripts), len(prose) // _CONTROL_ANSWERS)
    unique = range(len(request) + length)
    return {
        "edits": scripts,
        "prose": [Script(request, prose[n * length : (n + 1) * length]) for n in range(_CONTROL_ANSWERS)],
        "unique ids": [Script(unique[: len(request)], unique[len(request) :])] * _CONTROL_ANSWERS,
    }


def measure_replay(pipeline: Pipeline, scripts: Sequence[Script], params: SamplingParams | None = None) -> Contrast:
    """`pipeline` needs room for the longest script."""
    scripts = [script.renumbered(pipeline.info.vocab) for script in scripts]
    for speculate in (True, False):
        dictate(pipeline, Script(scripts[0].prompt, scripts[0].answer[:_WARM_UP_TOKENS]), params, speculate)
    return contrast(pipeline, scripts, lambda script, speculate: dictate(pipeline, script, params, speculate))


def dictate(pipeline: Pipeline, script: Script, params: SamplingParams | None = None, speculate: bool = True) -> Stats:
    params = fixed_length(params, len(script.answer))
    output = generate(pipeline, script.prompt, params, forced=script.answer, speculate=speculate)
    if output.token_ids != list(script.answer):
        raise MonolaneError(f"the answer is not the {len(script.answer)} tokens that were dictated")
    return output.stats


def _paragraphs() -> Iterator[str]:
    """The running text of Python's manual. Its headings, code and tables repeat themselves, as do whole sections."""
    paragraphs = (paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    for paragraph in dict.fromkeys(paragraphs):
        if all(line[:1].isalpha() for line in paragraph.splitlines()) and paragraph.endswith("."):
            yield " ".join(paragraph.split())
