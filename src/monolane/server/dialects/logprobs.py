"""Logprobs in the two shapes that OpenAI's APIs give them."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, islice

from monolane.errors import RequestError
from monolane.jobs import Token
from monolane.llm.pipeline import Pipeline
from monolane.server.dialects.protocol import Json

COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
_LEAST_LOGPROB = -9999.0  # what OpenAI writes for minus infinity, which JSON lacks


class Speller:
    """Writes tokens out with their `top` likeliest alternatives, one by one, since a long prompt's are very many."""

    def __init__(self, pipeline: Pipeline, top: int, *, as_ids: bool = False) -> None:
        if pipeline.tokenizer is None:
            raise RequestError("logprobs need a tokenizer, and this model has none")
        self._token_bytes = pipeline.tokenizer.token_bytes
        self._top = top
        self._as_ids = as_ids

    def entries(self, tokens: Iterable[Token]) -> Iterator[Json]:
        """The shape of chat and Responses: an object for each token."""
        for token in tokens:
            logprobs = _ranked(token)
            top = [self._entry(*pair) for pair in islice(logprobs.items(), self._top)]
            yield {**self._entry(token.id, logprobs[token.id]), "top_logprobs": top}

    def columns(self, tokens: Sequence[Token], offset: int) -> tuple[dict[str, Iterable[object]], int]:
        """The shape of completions, a list for each property, and the offset in the text after these tokens."""
        *starts, end = accumulate((self._characters(token.id) for token in tokens), initial=offset)
        columns = (
            (self._spelling(token.id) for token in tokens),
            (
                _ranked(token).get(token.id) for token in tokens
            ),  # none for a prompt's first token, which nothing predicts
            map(self._alternatives, tokens),
            (max(start, 0) for start in starts),
        )
        return dict(zip(COLUMNS, columns, strict=True)), end

    def _alternatives(self, token: Token) -> dict[str, float] | None:
        # From the least likely up, so that of two tokens that are spelled alike the likelier one stays.
        top = {self._spelling(token_id): logprob for token_id, logprob in reversed(_ranked(token).items())}
        return dict(reversed(top.items())) or None

    def _characters(self, token_id: int) -> int:
        """How many start in this token."""
        return sum(byte & 0xC0 != 0x80 for byte in self._token_bytes(token_id))

    def _entry(self, token_id: int, logprob: float) -> Json:
        return {"token": self._spelling(token_id), "logprob": logprob, "bytes": list(self._token_bytes(token_id))}

    def _spelling(self, token_id: int) -> str:
        """A part of a character is written as OpenAI writes it, which keeps such tokens apart."""
        if self._as_ids:
            return f"token_id:{token_id}"
        raw = self._token_bytes(token_id)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def _ranked(token: Token) -> dict[int, float]:
    pairs = sorted((token.logprobs or {}).items(), key=lambda pair: -pair[1])
    return {token_id: max(logprob, _LEAST_LOGPROB) for token_id, logprob in pairs}
