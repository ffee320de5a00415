"""OpenAI's `/v1/responses`: the reply."""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from monolane.jobs import Token
from monolane.llm.events import Event, Finished, Tokens
from monolane.server.dialects.logprobs import Speller
from monolane.server.dialects.parts import Outline, Part
from monolane.server.dialects.protocol import Json, named_frame, new_id
from monolane.server.dialects.responses_tools import CUSTOM_ARGUMENT, Offer
from monolane.server.failures import Failure
from monolane.server.spool import Spool, SpooledList, json_pieces, spooled


class ResponsesReply:
    def __init__(
        self,
        model: str,
        settings: Json,
        offers: Sequence[Offer],
        speller: Speller | None,
        *,
        streamed: bool,
        shows_reasoning: bool,
    ) -> None:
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
        self._outline = Outline("", shows_reasoning=shows_reasoning)
        self._streamed = streamed
        self._sequence = itertools.count()
        self._unsent: list[Token] = []  # whose logprobs no text has carried yet
        self._spool = Spool()
        self._logprobs = SpooledList(self._spool)  # of the open part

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
                self._unsent += event.tokens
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
        self._logprobs = SpooledList(self._spool)
        yield self._frame("response.output_item.added", output_index=part.index, item=self._item(part, done=False))
        if part.kind != "call":
            yield self._part_frame("content_part.added", part, part=self._content(part, ""))

    def _extend_part(self, part: Part) -> Iterator[str]:
        delta = part.pieces[-1]
        if part.kind == "text":
            yield self._part_frame("output_text.delta", part, delta=delta, logprobs=self._take_logprobs())
        elif part.kind == "reasoning":
            yield self._part_frame("reasoning_text.delta", part, delta=delta)
        elif self._kind(part) == "function":  # the input of any other is known only once its JSON is whole
            yield self._part_frame("function_call_arguments.delta", part, delta=delta)

    def _close_part(self, part: Part) -> Iterator[str]:
        if part.kind == "text":
            self._take_logprobs()
        item = self._item(part, done=True)
        self._output.append(item)
        if part.kind == "text":
            yield self._part_frame("output_text.done", part, text=part.text, logprobs=self._logprobs_so_far)
        elif part.kind == "reasoning":
            yield self._part_frame("reasoning_text.done", part, text=part.text)
        elif self._kind(part) == "custom":
            yield self._part_frame("custom_tool_call_input.delta", part, delta=item["input"])
            yield self._part_frame("custom_tool_call_input.done", part, input=item["input"])
        elif self._kind(part) == "function":
            yield self._part_frame("function_call_arguments.done", part, name=item["name"], arguments=part.text)
        if part.kind != "call":
            yield self._part_frame("content_part.done", part, part=item["content"][0])
        yield self._frame("response.output_item.done", output_index=part.index, item=item)

    def _take_logprobs(self) -> Sequence[Json] | SpooledList:
        """Only text can carry them, so those of reasoning and markup go with the text beside them."""
        if self._speller is None:
            return []
        tokens, self._unsent = self._unsent, []
        self._logprobs.extend(self._speller.entries(tokens))
        return spooled(self._speller.entries(tokens)) if self._streamed else []

    @property
    def _logprobs_so_far(self) -> Sequence[Json] | SpooledList:
        return self._logprobs if self._speller else []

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
        item["call_id"] = f"call_{part.id}"
        if self._kind(part) == "tool_search":
            return item | {
                "type": "tool_search_call",
                "execution": "client",
                "arguments": part.arguments if done else {},
            }
        item["name"] = offer.name if offer else part.name
        if offer and offer.namespace:
            item["namespace"] = offer.namespace
        if self._kind(part) == "custom":
            return item | {"type": "custom_tool_call", "input": _custom_input(part) if done else ""}
        return item | {"type": "function_call", "arguments": part.text if done else ""}

    def _content(self, part: Part, text: str) -> Json:
        if part.kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs_so_far}

    def _kind(self, call: Part) -> str:
        return self._offers[call.name].kind if call.name in self._offers else "function"

    def _part_frame(self, kind: str, part: Part, /, **fields: object) -> str:
        if part.kind != "call":
            fields["content_index"] = 0
        return self._frame(f"response.{kind}", item_id=_item_id(part), output_index=part.index, **fields)

    def _frame(self, kind: str, /, **fields: object) -> str:
        if not self._streamed:
            return ""
        fields = {"sequence_number": next(self._sequence), **fields}
        if self._speller:
            return f"event: {kind}\ndata: {''.join(json_pieces({'type': kind, **fields}))}\n\n"
        return named_frame(kind, fields)


def _item_id(part: Part) -> str:
    return {"reasoning": "rs_", "text": "msg_", "call": "fc_"}[part.kind] + part.id


def _custom_input(call: Part) -> str:
    """Arguments of any other shape go as they are, so that the tool's complaint tells the model what it wrote."""
    text = call.arguments.get(CUSTOM_ARGUMENT)
    return text if isinstance(text, str) else call.text
