"""Stop strings. No part of one gets out, and a false start is released as soon as it is known to be one."""

from collections import deque
from collections.abc import Sequence

from monolane.text.finder import Finder, Tag


class Stops:
    def __init__(self, strings: Sequence[str]) -> None:
        self.found: str | None = None
        self._finder = Finder(*strings)
        self._held: deque[str] = deque()  # as pieces, so that a `Tag` is still one when it is released
        self._cleared_chars = 0  # how much of them lies before any stop string

    def feed(self, piece: str, *, too_early: bool = False) -> Sequence[str]:
        """The pieces that may go on. A stop string that ends in a piece that is `too_early` is plain text."""
        before, self.found, after = self._finder.feed(piece)
        while too_early and self.found:  # another may have begun within it
            before += self.found[0]
            more, self.found, after = self._finder.feed(self.found[1:] + after)
            before += more
        held = self._held
        if not held and len(before) == len(piece):
            return (piece,)
        held.append(piece)
        self._cleared_chars += len(before)
        released = []
        while held and len(held[0]) <= self._cleared_chars:
            released.append(held.popleft())
            self._cleared_chars -= len(released[-1])
        if self._cleared_chars and (self.found or not isinstance(held[0], Tag)):
            released.append(held[0][: self._cleared_chars])
            held[0], self._cleared_chars = held[0][self._cleared_chars :], 0
        return released

    def skip(self, piece: str) -> Sequence[str]:
        """Lets `piece` go on unseen, after all that is held: no stop string reaches across it."""
        released = (*self._held, piece)
        self._finder.flush()
        self._held.clear()
        self._cleared_chars = 0
        return released

    def flush(self) -> Sequence[str]:
        """What is still held when the answer ends."""
        return () if self.found else tuple(self._held)
