"""Our prompts against those of OpenAI's `openai-harmony` renderer.

It needs the o200k vocabulary, which it downloads; offline, TIKTOKEN_ENCODINGS_BASE names a folder with a copy. So the
comparison of random input runs only where that is set, and one recorded rendering stands in for it everywhere.
"""

import json
import os
import random
import re
from pathlib import Path

import pytest

from monolane.text.template import ChatTemplate
from monolane.text.tools import Tool

RECORDED = Path(__file__).with_name("rendered.txt")
EDIT = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "title": "Path", "description": "Which file.", "examples": ["a.py"]},
        "edits": {
            "type": "array",
            "items": {
                "type": "object",
                "description": "One change.",
                "properties": {"old": {"type": "string", "description": "Its text."}, "all": {"type": "boolean"}},
                "required": ["old"],
            },
        },
        "mode": {"type": "string", "enum": ["a", "b"], "default": "a"},
        "line": {"description": "Where.", "oneOf": [{"type": "integer", "default": 1}, {"type": "array"}]},
        "note": {"type": ["string", "null"], "default": "é"},
    },
    "required": ["path", "edits"],
}
TOOLS = [Tool(name="edit", description="Edits.\nCarefully.", parameters=EDIT), Tool(name="now")]
ARGUMENTS, RESULT = '{"path": "é.py", "edits": [{"old": "a\\nb"}]}', 'print("é")\n\tx = \\1\n'
CALL = {"id": "a", "function": {"name": "edit", "arguments": ARGUMENTS}}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hello."},
    {"role": "assistant", "content": "Hi."},
    {"role": "user", "content": "Go."},
    {"role": "assistant", "reasoning": "Hm.", "content": "Editing.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "content": RESULT},
]
DATE = "2026-01-01"


@pytest.fixture(scope="module")
def ours(oss):
    template = ChatTemplate(oss)
    return lambda tools: re.sub(r"\d{4}-\d\d-\d\d", DATE, template.render(MESSAGES, tools)[0], count=1)


@pytest.fixture(scope="module")
def theirs():
    if not os.environ.get("TIKTOKEN_ENCODINGS_BASE"):
        pytest.skip("set TIKTOKEN_ENCODINGS_BASE to a folder with o200k_base.tiktoken")
    import openai_harmony as harmony

    encoding = harmony.load_harmony_encoding(harmony.HarmonyEncodingName.HARMONY_GPT_OSS)
    say, role = harmony.Message.from_role_and_content, harmony.Role

    def render(tools):
        described = [harmony.ToolDescription.new(tool.name, tool.description or "", tool.parameters) for tool in tools]
        call = say(role.ASSISTANT, ARGUMENTS).with_recipient("functions.edit").with_content_type("<|constrain|>json")
        result = harmony.Message.from_author_and_content(harmony.Author.new(role.TOOL, "functions.edit"), RESULT)
        messages = [
            say(role.SYSTEM, harmony.SystemContent.new().with_conversation_start_date(DATE)),
            say(
                role.DEVELOPER,
                harmony.DeveloperContent.new().with_instructions("Be brief.").with_function_tools(described),
            ),
            say(role.USER, "Hello."),
            say(role.ASSISTANT, "Hi.").with_channel("final"),
            say(role.USER, "Go."),
            say(role.ASSISTANT, "Hm.").with_channel("analysis"),
            say(role.ASSISTANT, "Editing.").with_channel("commentary"),
            call.with_channel("commentary"),
            result.with_channel("commentary").with_recipient("assistant"),
        ]
        conversation = harmony.Conversation.from_messages(messages)
        return encoding.decode(encoding.render_conversation_for_completion(conversation, role.ASSISTANT))

    return render


def test_a_tool_loop_is_what_the_renderer_was_recorded_to_give(ours):
    assert ours(TOOLS) == RECORDED.read_text(encoding="utf-8").removesuffix("\n")


def test_the_recording_is_the_renderers(theirs):
    assert theirs(TOOLS) == RECORDED.read_text(encoding="utf-8").removesuffix("\n")


def random_schema(rng, depth, kind=None):
    remarks = {"title": "T", "description": rng.choice(["", "One.", "Two\nlines."]), "nullable": True}
    remarks |= {"default": rng.choice(['"é', 1.5, None, [1, {"a": True}]]), "examples": rng.choice([[], ["x", 1]])}
    schema = {key: value for key, value in remarks.items() if rng.random() < 0.3}
    leaves = ["string", "integer", "number", "boolean", "null", ["integer", "null"], None]
    kind = kind or rng.choice(leaves + ["object", "array", "oneOf"] * 2 * (depth > 0))
    if kind == "oneOf":
        return schema | {"oneOf": [random_schema(rng, depth - 1) for _ in range(rng.randrange(4))]}
    if kind == "object":
        schema |= {
            "properties": {key: random_schema(rng, depth - 1) for key in "zab"},
            "required": rng.sample("zab", 1),
        }
    elif kind == "array" and rng.random() < 0.9:
        schema["items"] = random_schema(rng, depth - 1)
    elif kind in ("string", "integer") and rng.random() < 0.4:
        schema["enum"] = rng.choice([["a", "b"], [1, 2], ["a", None], []])
    return schema | ({"type": kind} if kind else {})


def test_random_tools_are_described_as_the_renderer_describes_them(ours, theirs):
    rng = random.Random(0)
    for _ in range(500):
        about = rng.choice(["", "a", "a\n\nb\n", "a\r\nb"])
        tools = [Tool(name="edit", description=about, parameters=random_schema(rng, 3, "object"))]
        assert ours(tools) == theirs(tools), json.dumps(tools[0].parameters)
