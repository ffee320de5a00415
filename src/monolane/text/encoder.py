"""Text to token ids, without tokenising again what an earlier turn already held.

The tokenizer never merges across a control token, nor, in most vocabularies, across the space between two words. So
a prompt is cut at such places and each piece is looked up in a cache; the result is that of encoding it whole.
"""

import re
import secrets
import threading
from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence

import tokenizers

from monolane.errors import ContextOverflowError, RequestError
from monolane.text.controls import SHIELD, Controls, valid_text

CACHE_CHARS = 16_000_000  # some thirty histories of 128K tokens, in 30 to 80 MB
ENTRY_CHARS = 128  # what an entry costs beside its text
PIECE_CHARS = 2048  # about as much as is tokenised again when a long message grows
SUSPECT_BYTES_PER_TOKEN = 6  # prose and code have 3 to 5, so a longer prompt is unlikely to fit
# Tokenising takes about a second and 80 MB for each million bytes. With tokens of a hundred spaces, the context's
# length alone would not bound that. So a prompt may have this many bytes, and this many more for each token.
MAX_BASE_BYTES, MAX_BYTES_PER_TOKEN = 1_000_000, 8
SLICE_CHARS = 16_384
SAMPLE_PLACES = 8  # places at which a prompt over that limit is read, to estimate its tokens

_BETWEEN_WORDS = re.compile(r"(?<=[a-z]) [a-z]")
_ANCHOR = secrets.token_hex(16)  # stands in for the control token before a piece; random, so that no text spells it


class Encoder:
    """Any thread may call it."""

    def __init__(self, backend: tokenizers.Tokenizer, controls: Controls, token_bytes: Sequence[bytes]) -> None:
        self._backend = backend
        self._controls = controls
        self._cache: OrderedDict[str, array[int]] = OrderedDict()
        self._cached_chars = 0
        self._lock = threading.Lock()
        self._longest_token_bytes = max(map(len, token_bytes))

        # The same model, knowing no control token. It numbers added tokens in its own way.
        self._plain = tokenizers.Tokenizer(backend.model)
        self._plain.normalizer, self._plain.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        words = {i: t for i, t in backend.get_added_tokens_decoder().items() if t.content not in controls.ids}
        self._plain.add_tokens([tokenizers.AddedToken(_ANCHOR, normalized=False), *words.values()])
        self._from_plain = {self._plain.token_to_id(token.content): i for i, token in words.items()}

        whole, left, right = self._encode(["one two", "one", " two"])
        self._cuts_words = whole == left + right and not re.search(rb"[a-z] ", b"\0".join(token_bytes))

    def encode(self, text: str, limit_tokens: int | None = None) -> "array[int]":
        """The ids of `text`, in which control tokens count as such unless they are shielded.

        A text far beyond `limit_tokens` is refused, with an estimate of its length, before all of it is read.
        """
        if limit_tokens is not None:
            self._refuse_if_oversized(text, limit_tokens)
            if _size_bytes(text) > SUSPECT_BYTES_PER_TOKEN * limit_tokens:
                self._refuse_if_hopeless(text, limit_tokens)
        pieces = list(self._pieces(text))
        with self._lock:
            known = {piece: self._cache[piece] for piece in pieces if piece in self._cache}
        new = [piece for piece in dict.fromkeys(pieces) if piece not in known]
        ordinary = [piece for piece in new if SHIELD not in piece]
        known.update((piece, array("I", ids)) for piece, ids in zip(ordinary, self._encode(ordinary), strict=True))
        known.update((piece, array("I", self._encode_shielded(piece))) for piece in new if SHIELD in piece)
        self._remember(known)
        joined = array("I")
        for piece in pieces:
            joined.extend(known[piece])
        return joined

    def _refuse_if_oversized(self, text: str, limit_tokens: int) -> None:
        """As a rule such a text overflows the context too, and then that is the error, since agents act on it."""
        size_bytes, limit_bytes = _size_bytes(text), MAX_BASE_BYTES + MAX_BYTES_PER_TOKEN * limit_tokens
        if size_bytes <= limit_bytes:
            return
        chars = SLICE_CHARS // SAMPLE_PLACES
        sample = [text[start : start + chars] for start in range(0, len(text), len(text) // SAMPLE_PLACES)]
        estimate = sum(map(self._count, sample)) * len(text) // sum(map(len, sample))
        if estimate > limit_tokens:
            raise ContextOverflowError(estimate, limit_tokens)
        raise RequestError(f"the prompt has {size_bytes} bytes, but the limit for this context is {limit_bytes}")

    def _count(self, text: str) -> int:
        return len(self._encode([valid_text(text.replace(SHIELD, ""))])[0])

    def _pieces(self, text: str) -> Iterator[str]:
        """A piece keeps the control token before it, which decides how its first space is read."""
        parts = ["", *self._controls.split(text), ""]
        for control, body, following in zip(parts[:-1:2], parts[1::2], parts[2::2], strict=True):
            piece = control + (body.rstrip() if following in self._controls.strip_left else body)
            start = 0
            while self._cuts_words and (cut := _BETWEEN_WORDS.search(piece, start + PIECE_CHARS)):
                yield piece[start : cut.start()]
                start = cut.start()
            yield piece[start:]

    def _encode(self, texts: list[str]) -> list[list[int]]:
        # The batch call, unlike the single one, lets other threads run.
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def _encode_shielded(self, piece: str) -> list[int]:
        *opening, body = self._controls.split(piece)
        body = body.replace(SHIELD, "")
        if opening:
            body = _ANCHOR + (body.lstrip() if opening[1] in self._controls.strip_right else body)
        [encoding] = self._plain.encode_batch_fast([body], add_special_tokens=False)
        ids = [self._from_plain.get(i, i) for i in encoding.ids]
        return [self._controls.ids[opening[1]], *ids[1:]] if opening else ids

    def _remember(self, used: dict[str, "array[int]"]) -> None:
        with self._lock:
            for piece, ids in used.items():
                if piece in self._cache:
                    self._cache.move_to_end(piece)
                else:
                    self._cache[piece] = ids
                    self._cached_chars += len(piece) + ENTRY_CHARS
            while self._cached_chars > CACHE_CHARS:
                self._cached_chars -= len(self._cache.popitem(last=False)[0]) + ENTRY_CHARS

    def _refuse_if_hopeless(self, text: str, limit_tokens: int) -> None:
        """Counts blind slices. A cut adds a token or two, which a margin of a tenth covers many times over.

        No token holds more characters than the longest has bytes, which tells the least that the unread rest needs.
        """
        tokens = 0
        for end in range(SLICE_CHARS, len(text), SLICE_CHARS):
            tokens += self._count(text[end - SLICE_CHARS : end])
            least = tokens + (len(text) - end) // self._longest_token_bytes
            if least > 1.1 * limit_tokens:
                raise ContextOverflowError(max(least, tokens * len(text) // end), limit_tokens)


def _size_bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))
