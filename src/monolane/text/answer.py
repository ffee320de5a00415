"""One answer on its way from token ids to parts: decoded, cut at a stop string, and parsed."""

from collections.abc import Sequence

from monolane.text.parser import Parser
from monolane.text.parts import Part
from monolane.text.stops import Stops
from monolane.text.tokenizer import Detokenizer, Tokenizer


class Answer:
    """It goes token by token, so that how tokens are grouped in time changes nothing."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        parser: Parser,
        stop_strings: Sequence[str] = (),
        *,
        min_tokens: int = 0,
        skip_special_tokens: bool = True,
    ) -> None:
        self.parser = parser
        self.stop_string: str | None = None  # the one that ended the answer
        self.reasoning_tokens = 0
        self._until_stops = min_tokens + 1  # tokens to go until one may complete a stop string
        self._decoder = Detokenizer(tokenizer)
        self._stops = Stops(stop_strings) if stop_strings else None
        controls = tokenizer.controls
        # Within a call they always show: a file about chat templates must not lose its "<|im_start|>".
        self._hidden_ids = controls.special_ids if skip_special_tokens else frozenset()
        # A special token has no text, yet clients name such tokens as stop strings.
        self._hidden_stops = {controls.ids[text]: text for text in stop_strings if text in controls.ids}

    def feed(self, token_id: int) -> bool:
        """Whether the answer ends with this token."""
        parser = self.parser
        was_reasoning = parser.reasoning
        self._until_stops -= 1
        if (tag := parser.tags.get(token_id)) is not None:
            self._pass(self._decoder.flush())
            self._pass(tag)
        elif token_id in self._hidden_ids and (token_id in self._hidden_stops or not parser.in_call):
            self.stop_string = None if self._until_stops > 0 else self._hidden_stops.get(token_id)
        else:
            self._pass(self._decoder.feed(token_id))
        self.reasoning_tokens += was_reasoning or parser.reasoning
        return self.stop_string is not None or parser.done

    def finish(self, *, by_model: bool) -> None:
        self._pass(self._decoder.flush())
        for piece in self._stops.flush() if self._stops else ():
            self.parser.feed(piece)
        self.parser.finish(by_model=by_model)

    def take(self) -> list[Part]:
        return self.parser.take()

    def _pass(self, text: str) -> None:
        if self._stops is None:
            self.parser.feed(text)
        elif text and self.stop_string is None:
            framing = self.parser.is_framing(text)
            for piece in self._stops.skip(text) if framing else self._stops.feed(text, too_early=self._until_stops > 0):
                self.parser.feed(piece)
            self.stop_string = self._stops.found
