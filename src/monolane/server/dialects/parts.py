"""An answer as a row of parts (reasoning, text, calls), each opened, extended and closed before the next."""

from dataclasses import dataclass, field
from typing import Literal

from pydantic_core import from_json

from monolane.llm.events import CallArguments, CallStarted, Event, Finished, Reasoning, Text
from monolane.server.dialects.protocol import Json, new_id
from monolane.text.messages import INVALID_ARGUMENTS

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Part:
    index: int
    kind: Kind
    id: str
    name: str  # of the tool that a call is for
    pieces: list[str] = field(default_factory=list)
    cut_off: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def arguments(self) -> Json:
        """A call's arguments. Of a call that was cut off, those that are complete."""
        try:
            arguments = from_json(self.text, allow_partial=self.cut_off, allow_inf_nan=False)
        except ValueError:  # no arguments at all would run the tool on its defaults, and hide the model's mistake
            return {INVALID_ARGUMENTS: self.text} if self.text else {}
        return arguments if isinstance(arguments, dict) else {}


@dataclass(frozen=True)
class Step:
    """What one event did, in this order."""

    closed: Part | None = None
    opened: Part | None = None
    extended: Part | None = None  # by the last of its pieces


class Outline:
    def __init__(self, id_prefix: str, *, shows_reasoning: bool = True) -> None:
        self.parts: list[Part] = []
        self._id_prefix = id_prefix
        self._shows_reasoning = shows_reasoning

    @property
    def calls(self) -> list[Part]:
        return [part for part in self.parts if part.kind == "call"]

    def joined(self, kind: Kind) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)

    def follow(self, event: Event) -> Step:
        last = self.parts[-1] if self.parts else None
        match event:
            case Reasoning() if not self._shows_reasoning:
                pass
            case Text(text) | Reasoning(text) if text:
                kind: Kind = "text" if isinstance(event, Text) else "reasoning"
                part = last if last and last.kind == kind else self._open(kind)
                part.pieces.append(text)
                return Step(extended=part) if part is last else Step(last, part, part)
            case CallStarted(name=name):
                return Step(last, self._open("call", name))
            case CallArguments(text=text) if last:
                last.pieces.append(text)
                return Step(extended=last)
            case Finished(reason=reason) if last:
                last.cut_off = reason == "length"
                return Step(closed=last)
        return Step()

    def _open(self, kind: Kind, name: str = "") -> Part:
        self.parts.append(Part(len(self.parts), kind, new_id(self._id_prefix), name))
        return self.parts[-1]
