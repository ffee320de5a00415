"""Grammars on a system that cannot fork, as Windows cannot. Nothing here limits llguidance, or contains its crash."""

from concurrent.futures import Future

import numpy as np

from monolane.jobs import Mask
from monolane.text.grammar.matcher import Matcher


class InProcessConstraint:
    """As `GrammarConstraint`, but the thread that asks for a mask computes it, however long that takes."""

    def __init__(self, vocab: int) -> None:
        self.compiled: Future[None] = Future()
        self.closed = False
        self._words = -(-vocab // 32)
        self._mask: Mask | None = None

    def begin(self, matcher: Matcher) -> None:
        self._matcher = matcher
        self.mask()

    def mask(self, wait_s: float | None = None) -> Mask:
        if self._mask is None:
            padded = self._matcher.mask().ljust(4 * self._words, b"\0")
            self._mask = np.frombuffer(padded, np.int32, self._words).copy()
        return self._mask

    def accept(self, token_id: int) -> None:
        self._mask = None
        self._matcher.accept(token_id)

    def close(self) -> None:
        self.closed = True
