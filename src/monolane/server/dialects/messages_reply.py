"""Anthropic's `/v1/messages`: the reply."""

from collections.abc import Sequence
from dataclasses import asdict

from monolane.llm.events import Event, Finished, Started
from monolane.server.dialects.parts import Outline, Part
from monolane.server.dialects.protocol import Json, named_frame, new_id
from monolane.server.failures import Failure

# Clients drop a thinking block that has no signature when they send the history back. We never check it.
_SIGNATURE = "bW9ub2xhbmU="
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply:
    def __init__(self, model: str, *, shows_reasoning: bool) -> None:
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._outline = Outline("toolu_", shows_reasoning=shows_reasoning)
        self._usage: Json = {}
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}
        self._stats: Json = {}

    def open(self) -> str:
        return ""  # `message_start` has to wait for the count of cached tokens

    def feed(self, index: int, events: Sequence[Event]) -> str:
        frames = []
        for event in events:
            step = self._outline.follow(event)
            if part := step.closed:
                if part.kind == "reasoning":
                    frames.append(_delta(part, {"type": "signature_delta", "signature": _SIGNATURE}))
                frames.append(named_frame("content_block_stop", {"index": part.index}))
            if part := step.opened:
                block = _block(part, whole=False)
                frames.append(named_frame("content_block_start", {"index": part.index, "content_block": block}))
            if part := step.extended:
                kind, key = _DELTAS[part.kind]
                frames.append(_delta(part, {"type": kind, key: part.pieces[-1]}))
            if isinstance(event, Started):
                frames.append(self._start(event))
            elif isinstance(event, Finished):
                frames.append(self._finish(event))
        return "".join(frames)

    def ping(self) -> str:
        return named_frame("ping", {})

    def close(self) -> str:
        return named_frame("message_stop", {})

    def fail(self, failure: Failure) -> str:
        return named_frame("error", failure.for_anthropic())

    def whole(self) -> Json:
        return self._message([_block(part, whole=True) for part in self._outline.parts]) | {"monolane": self._stats}

    def _message(self, content: list[Json]) -> Json:
        return {**self._head, "content": content, **self._ending, "usage": self._usage}

    def _start(self, started: Started) -> str:
        # Clients add the three input counts up to decide when to compact.
        self._usage = {
            "input_tokens": len(started.prompt_ids) - started.cached_tokens,
            "cache_read_input_tokens": started.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": 0,
        }
        return named_frame("message_start", {"message": self._message([])})

    def _finish(self, finished: Finished) -> str:
        if finished.reason == "length":
            self._ending["stop_reason"] = "max_tokens"
        elif finished.stop_string is not None:
            self._ending = {"stop_reason": "stop_sequence", "stop_sequence": finished.stop_string}
        else:
            self._ending["stop_reason"] = "tool_use" if self._outline.calls else "end_turn"
        self._usage["output_tokens"] = finished.stats.generated_tokens
        self._stats = asdict(finished.stats)
        return named_frame("message_delta", {"delta": self._ending, "usage": self._usage, "monolane": self._stats})


def _delta(part: Part, delta: Json) -> str:
    return named_frame("content_block_delta", {"index": part.index, "delta": delta})


def _block(part: Part, *, whole: bool) -> Json:
    """The block when it is whole, or else empty as it opens."""
    if part.kind == "call":
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": part.arguments if whole else {}}
    text = part.text if whole else ""
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if whole else ""}
    return {"type": "text", "text": text}
