"""What follows an answer's reasoning: text and tool calls."""

from collections.abc import Sequence

from monolane.text.calls import CALL_CLOSE, CALL_OPEN, CallFormat, CallReader
from monolane.text.finder import Finder, is_tag
from monolane.text.parts import CallArguments, CallStarted, Part, Text
from monolane.text.tools import Tool


class Body:
    """A call that turns out to be none is given back as text, so nothing that the model wrote is lost.

    One that has begun to stream and then cannot be read ends the answer, with its arguments unfinished.
    """

    def __init__(self, call_format: CallFormat | None, tools: Sequence[Tool], single_call: bool) -> None:
        self.parts: list[Part] = []
        self.calls = 0
        self.cut_off = False
        self.done = False
        self._format, self._tools, self._single_call = call_format, tools, single_call
        self._bare = Finder(*call_format.bare_openings(tools) if call_format else ())
        self._reader: CallReader | None = None
        self._unnamed: list[str] | None = None  # a call's text until it has a name, in case it never gets one
        self._gap: list[str] = []  # white space, which is markup if a call follows
        self._after_call = False
        self._has_text = False

    @property
    def has_text(self) -> bool:
        """Other than white space, and outside the calls."""
        return self._has_text or (self._reader is not None and self._reader.overrun)

    @property
    def in_call(self) -> bool:
        return self._reader is not None and self._reader.takes_tags

    def feed(self, piece: str) -> None:
        if self._format is None:
            if piece:
                self.parts.append(Text(str(piece)))
            return
        pending = [piece]  # the next comes last
        while pending and not self.cut_off:
            if piece := pending.pop():
                pending += reversed(self._step(self._format, piece))

    def finish(self, by_model: bool) -> None:
        while self._reader:
            for piece in self._close(self._reader, by_model):
                self.feed(piece)
        self._add_text(self._bare.flush())
        if any(self._gap) and not self._after_call:
            self.parts.append(Text("".join(self._gap)))

    def _step(self, call_format: CallFormat, piece: str) -> list[str]:
        """Takes the piece up to where a call starts or ends, and gives back the pieces that remain."""
        if reader := self._reader:
            if not reader.takes_tags and is_tag(piece, CALL_OPEN):
                return [*self._close(reader), piece]
            if self._unnamed is not None:
                self._unnamed.append(piece)
            if not reader.takes_tags and is_tag(piece, CALL_CLOSE):
                return self._close(reader)
            self._pass_on(reader, reader.feed(piece))
            return self._close(reader) if reader.ended else []
        if is_tag(piece, CALL_OPEN):
            self._add_text(self._bare.flush())
            self._reader, self._unnamed = call_format.reader(self._tools), [piece]
        elif not (self._after_call and is_tag(piece, CALL_CLOSE)):
            text, opening, after = self._bare.feed(piece)
            self._add_text(text)
            if opening:
                self._reader, self._unnamed = call_format.reader(self._tools), []
                return [opening + after]
        return []

    def _close(self, reader: CallReader, by_model: bool = True) -> list[str]:
        self._pass_on(reader, reader.close(by_model))
        self._reader = None
        self.cut_off = not (reader.complete or reader.rejected or self.done)
        self.done = self.cut_off or (self._single_call and self.calls > 0)
        return reader.rest

    def _pass_on(self, reader: CallReader, arguments: str) -> None:
        if self.done:
            return
        if self._unnamed is not None:
            if reader.rejected:
                self._add_text("".join(self._unnamed))
                self._reader = None
            elif reader.name is not None:
                self.parts.append(CallStarted(self.calls, reader.name))
                self.calls += 1
                self._unnamed, self._gap, self._after_call = None, [], True
        if arguments:
            self.parts.append(CallArguments(self.calls - 1, arguments))

    def _add_text(self, text: str) -> None:
        if kept := text.rstrip():
            self._has_text = True
            if not self.done:
                self.parts.append(Text("".join(self._gap) + kept))
            self._gap, self._after_call = [], False
        self._gap.append(text[len(kept) :])
