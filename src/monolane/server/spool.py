"""JSON that is too large to keep as objects or to encode in one call, such as the logprobs of long prompts."""

import secrets
import weakref
from collections.abc import Iterable, Iterator
from itertools import islice
from json import JSONEncoder
from tempfile import SpooledTemporaryFile

from monolane.errors import MonolaneError

_MEMORY_BYTES = 4 << 20  # of one reply; the rest goes to a temporary file
_BATCH_ITEMS = 128  # the encoder holds the GIL, and takes about 2 ms for so many tokens with 20 alternatives each


class Spool:
    """Holds the text of one reply's long lists. One thread at a time may use it."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115
        self._size = 0
        weakref.finalize(self, self._file.close)

    def append(self, text: str) -> tuple[int, int]:
        """Returns the text's offset and length."""
        start = self._size
        try:
            self._file.seek(start)
            self._size += self._file.write(text.encode())
            self._file.flush()
        except OSError as error:
            raise MonolaneError(f"a large reply could not be kept in a temporary file: {error.strerror}") from None
        return start, self._size - start

    def read(self, start: int, length: int) -> str:
        self._file.seek(start)
        return self._file.read(length).decode()


class SpooledList:
    """A list that only grows, and whose items are encoded as they come. `json_pieces` writes it out."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._spans: list[tuple[int, int]] = []

    def extend(self, items: Iterable[object]) -> None:
        items = iter(items)
        while batch := list(islice(items, _BATCH_ITEMS)):
            self._spans.append(self._spool.append(JSONEncoder(separators=(",", ":")).encode(batch)[1:-1]))

    def pieces(self) -> Iterator[str]:
        yield "["
        for number, span in enumerate(self._spans):
            yield "," * (number > 0) + self._spool.read(*span)
        yield "]"


def spooled(items: Iterable[object]) -> SpooledList:
    """A list with a spool of its own."""
    kept = SpooledList(Spool())
    kept.extend(items)
    return kept


def json_pieces(value: object) -> Iterator[str]:
    """The JSON of a value in which a `SpooledList` may stand for any list, a little at a time."""
    lists: list[SpooledList] = []
    placeholder = secrets.token_hex(16)  # random, so that no text in the value spells it

    def set_aside(kept: SpooledList) -> str:
        lists.append(kept)
        return placeholder

    first, *rest = JSONEncoder(separators=(",", ":"), default=set_aside).encode(value).split(f'"{placeholder}"')
    yield first
    for kept, following in zip(lists, rest, strict=True):
        yield from kept.pieces()
        yield following
