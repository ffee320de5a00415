"""Guaranteed structure: a JSON schema or a demanded tool call, as a grammar that llguidance turns into token masks."""

import re
import threading
from typing import TYPE_CHECKING

import numpy as np

from monolane.backends.protocol import Mask
from monolane.errors import RequestError, one_line
from monolane.text.harmony.tokens import speaks_harmony
from monolane.text.structure import Structure
from monolane.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# Where llguidance's messages point into our grammar or at its own options, which the user has never seen.
_INTERNALS = re.compile(
    r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\n *\d+ \| (?s:.*)|<non-verbose/>|\. Enable '\w+' option.*"
)


class Grammars:
    """Makes the constraints of one model. Any thread may call it."""

    def __init__(self, tokenizer: Tokenizer, vocab: int, eos_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab = vocab
        self._eos_ids = eos_ids
        self._built: LLTokenizer | None = None
        self._lock = threading.Lock()

    def vocabulary(self) -> "LLTokenizer":
        """llguidance's view of the tokenizer. The first call builds it, which takes up to a second or two."""
        with self._lock:
            if self._built is None:
                if not self._eos_ids:
                    raise RequestError("this model names no EOS token, so a structured answer could not end")
                try:
                    from llguidance import LLTokenizer

                    size = max(self._vocab, len(self._tokenizer))
                    self._built = LLTokenizer(self._tokenizer.backend.to_str(), size, sorted(self._eos_ids))
                except (ImportError, ValueError) as error:
                    raise RequestError(f"structured answers are not available: {one_line(error)}") from error
            return self._built

    def constraint(self, structure: Structure) -> "GrammarConstraint":
        vocabulary = self.vocabulary()
        from llguidance import LLMatcher, LLParserLimits

        ids, harmony = self._tokenizer.controls.ids, speaks_harmony(self._tokenizer)
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(vocabulary, structure.source(ids, harmony=harmony), log_level=0, limits=limits)
        return GrammarConstraint(matcher, self._vocab, vocabulary.vocab_size)


class GrammarConstraint:
    """The engine's `Constraint`. The first mask is computed here, so that a bad schema fails before any work."""

    def __init__(self, matcher: "LLMatcher", vocab: int, matcher_vocab: int) -> None:
        self._matcher = matcher
        self._words, self._matcher_words = -(-vocab // 32), -(-matcher_vocab // 32)
        self._mask: Mask | None = None
        self._check("the schema cannot be used")
        self.mask()

    def mask(self, wait_s: float = 0) -> Mask:
        if self._mask is None:
            mask = np.empty(self._matcher_words, np.int32)
            self._matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
            self._check("the schema cannot be followed")
            self._mask = mask[: self._words]
        return self._mask

    def accept(self, token_id: int) -> None:
        self._mask = None
        self._matcher.consume_token(token_id)
        self._check("the answer left the schema")

    def _check(self, what: str) -> None:
        # A matcher in error allows EOS, which would pass a broken answer off as a whole one.
        if self._matcher.is_error():
            raise RequestError(f"{what}: {one_line(_INTERNALS.sub('', self._matcher.get_error()))}")
