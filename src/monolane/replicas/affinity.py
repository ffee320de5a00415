"""Which replica has a conversation's cache. Nothing here knows of Ray, the tokenizer or the chat template.

A client sends its whole history with every turn, so a turn's messages begin with those of the turn before. A request is
therefore known by a fingerprint of each prefix of its messages. What comes before the first answer counts as one piece,
because agents share their system prompt, and often a first user message about the repository too.
"""

import hashlib
import json
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Generic, TypeVar

R = TypeVar("R", bound=Hashable)

BUSY_REQUESTS = 8  # a replica decodes this many at once, and more must wait
BUSY_RATIO = 1.5  # to the least busy replica; below it, the wait saved is not worth a cold prefill

_HISTORY_FIELDS = {
    "/v1/chat/completions": "messages",
    "/v1/messages": "messages",
    "/v1/responses": "input",
    "/v1/completions": "prompt",
}
# Only these are read, since clients move cache marks, drop old reasoning, and turn a string into a list of blocks.
_TEXT_FIELDS = ("content", "text", "output", "arguments", "tool_calls", "function")
_PROMPT_PIECE_CHARS = 1024  # a plain prompt has no messages, so it is cut into pieces
_MAX_PIECES = 4096  # a longer history is known by its beginning
_MAX_BRACKETS = 500_000  # parsing more lists and objects would stall other streams; such a body goes to any replica
_REMEMBERED_PREFIXES = 8  # of each request, so that a client may edit or take back its last few messages
_MAX_REMEMBERED = 200_000  # some 30 MB, and far more conversations than any cache holds


def fingerprints(route: str, body: bytes) -> list[bytes]:
    """One for each prefix of the request's history, shortest first. Faults in the body are the replica's to report."""
    if route not in _HISTORY_FIELDS or body.count(b"[") + body.count(b"{") > _MAX_BRACKETS:
        return []
    try:
        fields = json.loads(body)
        history = fields.get(_HISTORY_FIELDS[route]) if isinstance(fields, dict) else None
        pieces = list(_prompt_pieces(history) if route == "/v1/completions" else _chat_pieces(history))
    except (ValueError, RecursionError):
        return []
    digest, prints = hashlib.blake2b(digest_size=12), []
    for piece in pieces:
        digest.update(piece.encode(errors="surrogatepass") + b"\0")
        prints.append(digest.digest())
    return prints


def _prompt_pieces(prompt: object) -> Iterator[str]:
    if isinstance(prompt, str):
        for start in range(0, len(prompt), _PROMPT_PIECE_CHARS)[:_MAX_PIECES]:
            yield prompt[start : start + _PROMPT_PIECE_CHARS]


def _chat_pieces(history: object) -> Iterator[str]:
    if isinstance(history, str):
        yield history
    elif isinstance(history, list):
        items = [item for item in history[:_MAX_PIECES] if isinstance(item, dict) and item.get("type") != "reasoning"]
        answers = (at for at, item in enumerate(items) if item.get("role") not in ("system", "developer", "user"))
        opening = next(answers, len(items))
        yield _text(items[:opening])
        yield from map(_text, items[opening:])


def _text(value: object) -> str:
    if isinstance(value, dict):
        return "".join(_text(value[name]) for name in _TEXT_FIELDS if name in value)
    if isinstance(value, list):
        return "".join(_text(part) for part in value[:_MAX_PIECES])
    return value if isinstance(value, str) else ""


class Affinity(Generic[R]):
    """Remembers where conversations went, and ranks the replicas for a request."""

    def __init__(self) -> None:
        self._homes: OrderedDict[bytes, R] = OrderedDict()  # by fingerprint, the least recently used first
        self._turns: list[R] = []  # the replica that has waited longest for a new conversation comes first

    def rank(self, prints: Sequence[bytes], loads: Mapping[R, int]) -> list[R]:
        """The best replica first. `loads` has the requests in flight on each replica that is up."""
        self._turns = [r for r in loads if r not in self._turns] + [r for r in self._turns if r in loads]
        ranking = sorted(self._turns, key=loads.__getitem__)
        home = self._home(reversed(prints), loads)
        if home is not None and loads[home] < max(BUSY_REQUESTS, BUSY_RATIO * loads[ranking[0]]):
            ranking.sort(key=lambda replica: replica != home)
        elif prints:
            self._turns.sort(key=lambda replica: replica == ranking[0])
        return ranking

    def remember(self, prints: Sequence[bytes], replica: R) -> None:
        for fingerprint in (*prints[:1], *prints[-_REMEMBERED_PREFIXES:]):
            self._homes[fingerprint] = replica
            self._homes.move_to_end(fingerprint)
        while len(self._homes) > _MAX_REMEMBERED:
            self._homes.popitem(last=False)

    def _home(self, prints: Iterable[bytes], alive: Mapping[R, int]) -> R | None:
        return next((home for home in map(self._homes.get, prints) if home in alive), None)
