"""Has a served model call tools for real, greedily, through OpenAI's and Anthropic's SDKs on all three APIs.

monolane serve HuggingFaceTB/SmolLM2-1.7B-Instruct --chat-template qwen2_5.jinja
python benchmarks/tool_calls.py http://127.0.0.1:8000 > benchmarks/results/quality/tool_calls.jsonl

A task needs one call, whose result holds a fact that the model cannot know. Each line of JSON has a task's call and
the answer that followed, and says whether the call was the right one and whether the answer has that fact.
"""

import argparse
import json
import os
import sys
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anthropic import Anthropic
from openai import OpenAI

from monolane.bench.recording import Recorder

_ANSWER_TOKENS = 96


def _tool(name: str, description: str, **types: str) -> dict[str, Any]:
    properties = {parameter: {"type": kind} for parameter, kind in types.items()}
    schema = {"type": "object", "properties": properties, "required": list(types)}
    return {"name": name, "description": description, "parameters": schema}


TOOLS = [
    _tool("read_file", "Returns the text of a file.", path="string"),
    _tool("run_command", "Runs a shell command, and returns its output.", command="string"),
    _tool("get_issue", "Returns the title and the state of an issue.", number="integer"),
]

Call = tuple[str, dict[str, Any]]
# Gives the calls of the first reply, takes the result of the first call, and gives the text of the second reply.
Loop = Generator[Any, str, None]


@dataclass(frozen=True)
class Task:
    request: str
    call: Call
    result: str
    fact: str


TASKS = [
    Task("Read VERSION.txt and tell me the version.", ("read_file", {"path": "VERSION.txt"}), "4.17.2", "4.17.2"),
    Task("Which port does conf/app.ini set?", ("read_file", {"path": "conf/app.ini"}), "port = 5821", "5821"),
    Task("Run `whoami` and tell me the user.", ("run_command", {"command": "whoami"}), "marisol", "marisol"),
    Task("Run `nproc`. How many cores are there?", ("run_command", {"command": "nproc"}), "46", "46"),
    Task("What is issue 318 about?", ("get_issue", {"number": 318}), '{"title": "Slow checkout"}', "slow checkout"),
    Task("Is issue 77 still open?", ("get_issue", {"number": 77}), '{"state": "closed"}', "closed"),
]


class Clients:
    """Each method is a tool loop on one API, with streamed replies."""

    def __init__(self, url: str) -> None:
        key = os.environ.get("MONOLANE_API_KEY", "none")
        self._openai: Any = OpenAI(base_url=f"{url}/v1", api_key=key)
        self._anthropic: Any = Anthropic(base_url=url, api_key=key)
        self.model: str = self._openai.models.list().data[0].id

    def chat(self, request: str) -> Loop:
        messages: list[Any] = [{"role": "user", "content": request}]
        tools = [{"type": "function", "function": tool} for tool in TOOLS]

        def reply() -> Any:
            fields = {"model": self.model, "tools": tools, "temperature": 0, "max_tokens": _ANSWER_TOKENS}
            with self._openai.chat.completions.stream(messages=messages, **fields) as stream:
                return stream.until_done().current_completion_snapshot.choices[0].message

        calls = (message := reply()).tool_calls or []
        result = yield [(call.function.name, json.loads(call.function.arguments)) for call in calls]
        messages += [message, {"role": "tool", "tool_call_id": calls[0].id, "content": result}]
        yield reply().content or ""

    def responses(self, request: str) -> Loop:
        items: list[Any] = [{"role": "user", "content": request}]
        tools = [{"type": "function", **tool} for tool in TOOLS]

        def reply() -> Any:
            fields = {"model": self.model, "tools": tools, "temperature": 0, "max_output_tokens": _ANSWER_TOKENS}
            *_, last = self._openai.responses.create(input=items, stream=True, **fields)
            return last.response

        items += (output := reply().output)
        calls = [item for item in output if item.type == "function_call"]
        result = yield [(call.name, json.loads(call.arguments)) for call in calls]
        items.append({"type": "function_call_output", "call_id": calls[0].call_id, "output": result})
        yield reply().output_text

    def messages(self, request: str) -> Loop:
        messages: list[Any] = [{"role": "user", "content": request}]
        tools = [{"name": t["name"], "description": t["description"], "input_schema": t["parameters"]} for t in TOOLS]

        def reply() -> Any:
            fields = {"model": self.model, "tools": tools, "max_tokens": _ANSWER_TOKENS}
            with self._anthropic.messages.stream(messages=messages, extra_body={"temperature": 0}, **fields) as stream:
                return stream.get_final_message().content

        messages.append({"role": "assistant", "content": (blocks := reply())})
        calls = [block for block in blocks if block.type == "tool_use"]
        result = yield [(call.name, call.input) for call in calls]
        block = {"type": "tool_result", "tool_use_id": calls[0].id, "content": result}
        messages.append({"role": "user", "content": [block]})
        yield "".join(block.text for block in reply() if block.type == "text")


def attempt(task: Task, loop: Loop) -> dict[str, Any]:
    """Only the right call gets a result."""
    calls = next(loop)
    answer = loop.send(task.result) if calls == [task.call] else None
    verdicts = {"right_call": answer is not None, "used_result": answer is not None and task.fact in answer.lower()}
    return {"request": task.request, **verdicts, "calls": calls, "answer": answer}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", help="of a server on this machine, since the records name this machine's device")
    parser.add_argument("--commit", help="to record, where the tree is no git checkout")
    given = parser.parse_args(arguments)
    clients, recorder = Clients(given.url), Recorder(None, Path(__file__).parent, given.commit)
    for api in (clients.chat, clients.responses, clients.messages):
        for task in TASKS:
            recorder.add({"model": clients.model, "api": api.__name__, **attempt(task, api(task.request))})


if __name__ == "__main__":
    main(sys.argv[1:])
