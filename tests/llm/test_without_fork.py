"""Structured answers on a system that cannot fork. Windows is imitated by taking away what it lacks."""

import json
import os
import select
import socket

import pytest

from monolane import MonolaneError, SamplingParams
from monolane.llm.output import output_of
from monolane.llm.request import Chat, Tool, Turn
from tests.llm.test_library import HELLO


@pytest.fixture
def llm(saying, monkeypatch):
    for module, name in ((os, "fork"), (select, "poll"), (socket, "send_fds")):
        monkeypatch.delattr(module, name)
    return saying(None)


def test_random_weights_are_held_to_a_structure(llm):
    outs = llm.generate("x", SamplingParams(n=3, seed=0, structured_outputs={"regex": "[0-9]{5}"})).outputs
    assert [(len(out.text), out.text.isdigit(), out.finish_reason) for out in outs] == [(5, True, "stop")] * 3


def test_a_call_can_be_demanded(llm):
    schema = {"properties": {"n": {"const": 7}}, "required": ["n"], "additionalProperties": False}
    tool = Tool(name="pick", parameters=schema)
    chat = Chat(messages=HELLO, tools=[tool], tool_choice=tool, template_kwargs={"enable_thinking": False})
    call, *_ = output_of(llm._pipeline.start(Turn(input=chat, params=SamplingParams(temperature=0)))).tool_calls
    assert (call.name, json.loads(call.arguments)) == ("pick", {"n": 7})


def test_a_bad_schema_is_refused_in_one_line_before_the_stream(llm):
    with pytest.raises(MonolaneError, match=r"\A.*uniqueItems.*\Z"):
        llm.stream("x", SamplingParams(structured_outputs={"json": {"type": "array", "uniqueItems": True}}))
