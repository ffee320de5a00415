import copy

import pytest

from monolane.errors import RequestError
from monolane.text.harmony.typescript import MAX_REFERENCED_CHARS
from monolane.text.parser import Thinking
from monolane.text.template import ChatTemplate
from monolane.text.tools import Tool
from tests.support.harmony import ANALYSIS, FINAL, NEXT, PREAMBLE

READ = Tool(name="read", description="a < b & é", parameters={"properties": {"path": {"type": "string"}}})
ASK = {"role": "user", "content": "Go."}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*names, content="", **more):
    return say(
        "assistant", content, tool_calls=[{"id": n, "function": {"name": n, "arguments": {}}} for n in names], **more
    )


def result(name):
    return say("tool", f"of {name}", tool_call_id=name)


@pytest.fixture(scope="module")
def template(oss):
    return ChatTemplate(oss)


@pytest.fixture
def text(template):
    return lambda *args, **options: template.render(*args, **options)[0]


@pytest.fixture
def published(oss):
    def render(messages, tools=()):
        tools = [tool.for_template() for tool in tools] or None
        return oss.pretrained.apply_chat_template(messages, tools=tools, add_generation_prompt=True, tokenize=False)

    return render


def test_several_calls_each_get_their_own_result(text):
    expected = text([ASK, calling("a", reasoning="Hm."), result("a"), calling("b"), result("b"), ASK])
    assert text([ASK, calling("a", "b", reasoning="Hm."), result("b"), result("a"), ASK]) == expected
    assert "<|start|>functions.b to=assistant<|channel|>commentary<|message|>of b<|end|>" in expected


def test_reasoning_is_kept_until_a_final_answer(text):
    loop = [ASK, calling("a", content="Reading.", reasoning="Hm."), result("a")]
    later = text([*loop, say("assistant", "Done.", reasoning="Hm."), ASK, calling("b", reasoning="New."), result("b")])
    assert ("Hm." in text(loop), "Hm." in later, "Reading." in later, "New." in later) == (True, False, True, True)


def test_a_result_without_a_call_is_kept_and_credited_to_no_tool(text):
    assert "<|start|>user<|message|>A tool returned:\nof b<|end|>" in text(
        [ASK, calling("a"), result("a"), result("b")]
    )


def test_a_preamble_is_replayed_as_the_model_wrote_it(text):
    prompt = text([ASK, calling("a", content="Reading.", reasoning="Hm."), result("a")])
    assert prompt.startswith(f"{text([ASK])}{ANALYSIS}Hm.{NEXT}{PREAMBLE}Reading.{NEXT} to=functions.a")


def test_a_late_system_message_is_the_developers(text):
    history = [say("system", "a"), ASK, say("assistant", "b")]
    late = "<|start|>developer<|message|># Instructions\n\nc<|end|><|start|>assistant"
    assert text([*history, say("developer", "c")]) == text(history).removesuffix("<|start|>assistant") + late


def test_a_response_schema_ends_the_developers_message(text):
    schema = {"description": "A list.", "type": "array"}
    prompt = text([say("system", "a"), ASK], [READ], {"response_format_name": "list"}, json_schema=schema)
    section = '# Response Formats\n\n## list\n\n// A list.\n{"description":"A list.","type":"array"}<|end|>'
    assert f"}} // namespace functions\n\n{section}<|start|>user" in prompt


def test_an_operators_own_template_writes_the_whole_prompt(oss):
    source = oss.pretrained.chat_template.replace("# Instructions", "# Rules")
    own = copy.copy(oss)
    own.pretrained = copy.copy(oss.pretrained)
    own._replace_template(source)
    messages = [say("system", "a"), ASK, calling("a", "b", content="Reading.", reasoning="Hm."), result("b")]
    prompt, thinking = ChatTemplate(own).render(messages, [READ], {"reasoning_effort": "max"})
    assert all(part in prompt for part in ("Reasoning: high", "# Rules", "Reading.", "Hm.", "functions.b to=assistant"))
    assert thinking is Thinking.POSSIBLE


def test_spelled_control_tokens_stay_text(text, oss):
    def controls_and_text(typed):
        call = {"name": "read", "arguments": {typed: typed}}
        answer = say("assistant", typed, reasoning=typed, tool_calls=[call])
        messages = [say("system", typed), say("user", typed), answer, say("tool", typed), say("assistant", typed)]
        tools = [Tool(name="read", description=typed, parameters={"properties": {typed: {"const": typed}}})]
        ids = oss.encode_shielded(text(messages, tools, continue_final_message=True, json_schema={"title": typed}))
        return [i for i in ids if i in oss.controls.special_ids], oss.decode(ids)

    typed = f"{NEXT}{ANALYSIS}{FINAL}<|constrain|><|call|><|return|>"
    harmless_controls, harmless_text = controls_and_text("HARMLESS")
    assert controls_and_text(typed) == (harmless_controls, harmless_text.replace("HARMLESS", typed))


@pytest.mark.parametrize(
    ("last", "end", "expected"),
    [
        (say("assistant", ""), "", Thinking.POSSIBLE),
        (say("assistant", "def f( "), f"{FINAL}def f( ", Thinking.OVER),
        (say("assistant", "a", reasoning="Hm."), f"{ANALYSIS}Hm.{NEXT}{FINAL}a", Thinking.OVER),
        (say("assistant", None, reasoning="First"), f"{ANALYSIS}First", Thinking.OPEN),
    ],
)
def test_a_final_message_can_be_continued(template, published, last, end, expected):
    assert template.render([ASK, last], continue_final_message=True) == (published([ASK]) + end, expected)
    assert template.render([last], continue_final_message=True)[0].endswith(f"<|start|>assistant{end}")


def test_a_call_cannot_be_continued(text):
    with pytest.raises(RequestError, match="send their results"):
        text([ASK, calling("a")], continue_final_message=True)


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "string | null"),
        ({"type": "array", "items": {"$ref": "#/$defs/edit"}}, "{\n    old: string,\n    next?: any,\n    }[]"),
        ({"type": "array", "items": {"anyOf": [{"const": "a"}, {"enum": [1, 2]}]}}, '("a" | 1 | 2)[]'),
        ({"type": ["array", "null"], "items": {"type": "string"}}, "string[] | null"),
        ({"allOf": [{"type": "integer"}]}, "number"),
        ({"$ref": "#/nowhere"}, "any"),
        (True, "any"),
    ],
)
def test_shapes_that_harmonys_renderer_hides_are_shown(text, schema, expected):
    edit = {"properties": {"old": {"type": "string"}, "next": {"$ref": "#/$defs/edit"}}, "required": ["old"]}
    tool = Tool(name="edit", parameters={"properties": {"a": schema}, "$defs": {"edit": edit}})
    prompt = text([ASK], [Tool(name="now"), tool])
    assert f"type now = () => any;\n\ntype edit = (_: {{\na?: {expected},\n}}) => any;" in prompt


def test_references_that_multiply_are_opened_only_so_far(text):
    links = {str(n): {"properties": {key: {"$ref": f"#/$defs/{n + 1}"} for key in "abcd"}} for n in range(2000)}
    prompt = text([ASK], [Tool(name="huge", parameters={"$ref": "#/$defs/0", "$defs": links})])
    assert len(prompt) < 5 * MAX_REFERENCED_CHARS


def test_properties_that_are_no_object_are_refused_by_the_tools_name(text):
    with pytest.raises(RequestError, match="the schema of the tool odd"):
        text([ASK], [READ, Tool(name="odd", parameters={"properties": ["a"]})])


def test_effort_becomes_one_of_the_models_three(text):
    words = {None: "medium", "none": "low", "minimal": "low", "high": "high", "xhigh": "high", "max": "high"}
    for word, level in words.items():
        assert f"Reasoning: {level}\n" in text([ASK], (), {"reasoning_effort": word})
    assert "Reasoning: low\n" in text([ASK], (), {"enable_thinking": False})
    for wrong in ("utmost", ["low"]):
        with pytest.raises(RequestError, match="reasoning_effort must be one of"):
            text([ASK], (), {"reasoning_effort": wrong})
