"""OpenAI's `/v1/responses`: the reply."""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from monolane.llm.events import Event, Finished, Tokens
from monolane.server.dialects.logprobs import Speller
from monolane.server.dialects.parts import Outline, Part
from monolane.server.dialects.protocol import Json, named_frame, new_id
from monolane.server.dialects.responses_tools import CUSTOM_ARGUMENT, Offer
from monolane.server.failures import Failure


class ResponsesReply:
    def __init__(self, model: str, settings: Json, offers: Sequence[Offer], speller: Speller | None) -> None:
        self._output: list[Json] = []  # the items that are done
        self._response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": self._output,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            **settings,
        }
        self._offers = {offer.function.name: offer for offer in offers}
        self._speller = speller
        self._outline = Outline("")
        self._sequence = itertools.count()
        self._fresh_logprobs: list[Json] = []  # not sent yet
        self._logprobs: list[Json] = []  # of the open part

    def open(self) -> str:
        return self._frame("response.created", response=self._response) + self.ping()

    def feed(self, index: int, events: Sequence[Event]) -> str:
        frames: list[str] = []
        for event in events:
            step = self._outline.follow(event)
            if step.closed:
                frames += self._close_part(step.closed)
            if step.opened:
                frames += self._open_part(step.opened)
            if step.extended:
                frames += self._extend_part(step.extended)
            if isinstance(event, Tokens) and self._speller:
                self._fresh_logprobs += self._speller.entries(event.tokens)
            elif isinstance(event, Finished):
                self._finish(event)
        return "".join(frames)

    def ping(self) -> str:
        # An event, because Codex's idle timer does not see comments.
        return self._frame("response.in_progress", response=self._response)

    def close(self) -> str:
        return self._frame(f"response.{self._response['status']}", response=self._response)

    def fail(self, failure: Failure) -> str:
        # Codex retries a failure whose code it does not know, which is right unless the request is at fault.
        error = {"code": failure.code or "invalid_prompt", "message": failure.message}
        self._response |= {"status": "failed", "error": error}
        return self.close()

    def whole(self) -> Json:
        return self._response

    def _finish(self, finished: Finished) -> None:
        stats = finished.stats
        usage = {
            "input_tokens": stats.prompt_tokens,
            "input_tokens_details": {"cached_tokens": stats.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": stats.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": finished.reasoning_tokens},
            "total_tokens": stats.prompt_tokens + stats.generated_tokens,
        }
        self._response |= {"status": "completed", "usage": usage, "monolane": asdict(stats)}
        if finished.reason == "length":
            self._response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}

    def _open_part(self, part: Part) -> Iterator[str]:
        self._logprobs = []
        yield self._frame("response.output_item.added", output_index=part.index, item=self._item(part, done=False))
        if part.kind != "call":
            yield self._part_frame("content_part.added", part, part=self._content(part, ""))

    def _extend_part(self, part: Part) -> Iterator[str]:
        delta = part.pieces[-1]
        if part.kind == "text":
            yield self._part_frame("output_text.delta", part, delta=delta, logprobs=self._take_logprobs())
        elif part.kind == "reasoning":
            yield self._part_frame("reasoning_text.delta", part, delta=delta)
        elif not self._is_custom(part):  # whose text is known only once the JSON around it is whole
            yield self._part_frame("function_call_arguments.delta", part, delta=delta)

    def _close_part(self, part: Part) -> Iterator[str]:
        if part.kind == "text":
            self._take_logprobs()
        item = self._item(part, done=True)
        self._output.append(item)
        if part.kind == "text":
            yield self._part_frame("output_text.done", part, text=part.text, logprobs=self._logprobs)
        elif part.kind == "reasoning":
            yield self._part_frame("reasoning_text.done", part, text=part.text)
        elif self._is_custom(part):
            yield self._part_frame("custom_tool_call_input.delta", part, delta=item["input"])
            yield self._part_frame("custom_tool_call_input.done", part, input=item["input"])
        else:
            yield self._part_frame("function_call_arguments.done", part, name=item["name"], arguments=part.text)
        if part.kind != "call":
            yield self._part_frame("content_part.done", part, part=item["content"][0])
        yield self._frame("response.output_item.done", output_index=part.index, item=item)

    def _take_logprobs(self) -> list[Json]:
        """Only text can carry them, so those of reasoning and markup go with the text beside them."""
        fresh, self._fresh_logprobs = self._fresh_logprobs, []
        self._logprobs += fresh
        return fresh

    def _item(self, part: Part, *, done: bool) -> Json:
        """The output item when it is done, or else empty as it opens."""
        status = "in_progress" if not done else "incomplete" if part.cut_off else "completed"
        item: Json = {"id": _item_id(part), "status": status}
        if part.kind != "call":
            item["content"] = [self._content(part, part.text)] if done else []
            if part.kind == "reasoning":
                return item | {"type": "reasoning", "summary": []}
            return item | {"type": "message", "role": "assistant"}
        offer = self._offers.get(part.name)  # the model can make a name up, and the client will tell it so
        item |= {"call_id": f"call_{part.id}", "name": offer.name if offer else part.name}
        if offer and offer.namespace:
            item["namespace"] = offer.namespace
        if self._is_custom(part):
            return item | {"type": "custom_tool_call", "input": _custom_input(part) if done else ""}
        return item | {"type": "function_call", "arguments": part.text if done else ""}

    def _content(self, part: Part, text: str) -> Json:
        if part.kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs}

    def _is_custom(self, part: Part) -> bool:
        return part.name in self._offers and self._offers[part.name].custom

    def _part_frame(self, kind: str, part: Part, /, **fields: object) -> str:
        if part.kind != "call":
            fields["content_index"] = 0
        return self._frame(f"response.{kind}", item_id=_item_id(part), output_index=part.index, **fields)

    def _frame(self, kind: str, /, **fields: object) -> str:
        return named_frame(kind, {"sequence_number": next(self._sequence), **fields})


def _item_id(part: Part) -> str:
    return {"reasoning": "rs_", "text": "msg_", "call": "fc_"}[part.kind] + part.id


def _custom_input(call: Part) -> str:
    """Arguments of any other shape go as they are, so that the tool's complaint tells the model what it wrote."""
    text = call.arguments.get(CUSTOM_ARGUMENT)
    return text if isinstance(text, str) else call.text
