import functools
import json

import jsonschema
import numpy as np
import pytest

from monolane.errors import RequestError
from monolane.sampling import StructuredOutputsParams
from monolane.text.answer import Answer
from monolane.text.grammar import Grammars
from monolane.text.hermes import Hermes
from monolane.text.parser import TagParser, Thinking
from monolane.text.parts import CallArguments, CallStarted, Text
from monolane.text.qwen_xml import QwenXml
from monolane.text.structure import Structure
from monolane.text.tools import Tool

PADDING = 45
SCHEMA = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "minLength": 2, "maxLength": 12},
        "mode": {"enum": ["read", "7", None]},
        "line": {"anyOf": [{"type": "integer", "minimum": 1, "maximum": 99}, {"type": "null"}]},
        "tag": {"type": "string", "pattern": "^v\\d{1,3}$"},
        "spans": {"type": "array", "items": {"$ref": "#/$defs/span"}, "maxItems": 2},
        "force": {"type": "boolean"},
    },
    "required": ["path", "line", "spans"],
    "additionalProperties": False,
    "$defs": {"span": {"type": "array", "items": {"$ref": "#/properties/force"}, "maxItems": 2}},
}
TOOLS = [Tool(name="open", parameters=SCHEMA), Tool(name="now")]
BOTH = pytest.mark.parametrize("form", [Hermes(), QwenXml()], ids=["hermes", "xml"])


@functools.cache
def grammars(tokenizer):
    return Grammars(tokenizer, len(tokenizer) + PADDING, tokenizer.eos_ids | {0})


def allowed(constraint):
    return np.flatnonzero(np.unpackbits(constraint.mask().view(np.uint8), bitorder="little"))


def wander(tokenizer, structure, seed):
    """The parts of an answer of random allowed tokens. Control tokens are favoured, so that reasoning ends."""
    rng, constraint = np.random.default_rng(seed), grammars(tokenizer).constraint(structure)
    answer = Answer(tokenizer, TagParser(tokenizer.controls.ids, structure.thinking, structure.call_format, TOOLS))
    for _ in range(3000):
        ids = allowed(constraint)
        assert ids[-1] < len(tokenizer)
        token_id = int(ids[-1] if rng.random() < 0.2 else rng.choice(ids))
        if token_id in tokenizer.eos_ids | {0}:
            answer.finish(by_model=True)
            assert not answer.parser.cut_off
            return answer.take()
        constraint.accept(token_id)
        answer.feed(token_id)
    raise AssertionError("the answer never ended")


def accepts(tokenizer, text, **structure):
    constraint = grammars(tokenizer).constraint(Structure(**structure))
    try:
        for token_id in tokenizer.encode_shielded(text):
            constraint.accept(token_id)
    except RequestError:
        return False
    return set(allowed(constraint)) >= tokenizer.eos_ids


@pytest.mark.parametrize("thinking", Thinking)
def test_random_tokens_under_the_mask_satisfy_the_schema(qwen, thinking):
    for seed in range(10):
        answer = wander(qwen, Structure(content=StructuredOutputsParams(json=SCHEMA), thinking=thinking), seed)[-1]
        assert isinstance(answer, Text)
        jsonschema.validate(json.loads(answer.text), SCHEMA)


def test_a_sentencepiece_model_is_held_to_the_schema_too(sentencepiece):
    for seed in range(5):
        jsonschema.validate(
            json.loads(wander(sentencepiece, Structure(content=StructuredOutputsParams(json=SCHEMA)), seed)[0].text),
            SCHEMA,
        )


@BOTH
@pytest.mark.parametrize("model", ["qwen", "tagless"])
def test_random_tokens_under_the_mask_make_valid_calls(form, model, request):
    names = set()
    for seed in range(12):
        parts = wander(request.getfixturevalue(model), Structure(call_format=form, tools=TOOLS), seed)
        assert parts
        for started, arguments in zip(parts[::2], parts[1::2], strict=True):
            assert (type(started), type(arguments)) == (CallStarted, CallArguments)
            jsonschema.validate(json.loads(arguments.text), SCHEMA if started.name == "open" else {"const": {}})
            names.add(started.name)
    assert names == {"open", "now"}


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6"])
@pytest.mark.parametrize("model", ["qwen", "tagless"])
def test_what_the_template_writes_is_allowed(name, model, with_template, request):
    tokenizer = request.getfixturevalue(model)
    template, reference = with_template(name, tokenizer)
    arguments = {"path": "a <b>\n.py", "line": 3, "tag": "v12", "spans": [[True, False], []]}
    calls = [{"name": "open", "arguments": arguments}, {"name": "now", "arguments": {}}]
    turn = {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": calls}
    rendered = reference.apply_chat_template([{"role": "user", "content": "?"}, turn], tokenize=False)
    text = rendered.rpartition("assistant\n")[2].removesuffix("<|im_end|>\n")
    structure = {"thinking": Thinking.POSSIBLE, "call_format": template.call_format, "tools": TOOLS}
    assert accepts(tokenizer, text, **structure)
    assert not accepts(tokenizer, text, **structure, single_call=True)
    assert not accepts(tokenizer, text.replace("v12", "v"), **structure)
    assert not accepts(tokenizer, "No call.", **structure)


def test_an_xml_string_cannot_pass_for_a_number_out_of_range(qwen):
    either = {"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 5}]}
    tools = [Tool(name="a", parameters={"properties": {"b": either}})]
    call = "<tool_call>\n<function=a>\n<parameter=b>\n{}\n</parameter>\n</function>\n</tool_call>"
    verdicts = [accepts(qwen, call.format(value), call_format=QwenXml(), tools=tools) for value in ("7", "3", "m 3")]
    assert verdicts == [True, False, True]


def test_a_whole_answer_allows_every_eos_and_nothing_else(qwen):
    constraint = grammars(qwen).constraint(Structure(content=StructuredOutputsParams(json={"const": 7})))
    constraint.accept(*qwen.encode("7"))
    assert set(allowed(constraint)) == {0, *qwen.eos_ids}
    assert (constraint.mask().dtype, len(constraint.mask())) == (np.int32, -(-(len(qwen) + PADDING) // 32))


def test_white_space_may_indent_but_not_run_on(qwen):
    assert accepts(qwen, json.dumps({"a": [{"b": 1}]}, indent=4), content=StructuredOutputsParams(json={}))
    assert not accepts(qwen, "[" + "\n" * 100 + "]", content=StructuredOutputsParams(json={}))


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "text"}, "used: Invalid type: text$"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "Unsatisfiable"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"$ref": "#"}, "schema cannot be followed: \\w+$"),
        ({"oneOf": [{"type": "object"}, {"required": ["a"]}]}, "oneOf constraints are not supported$"),
        ({"const": float("nan")}, "JSON data"),
        ([], "must be a JSON schema"),
        ({"description": "x" * 300_000}, "limit"),
        ({"properties": {str(i): {} for i in range(1001)}}, "1000 properties"),
        (functools.reduce(lambda inner, _: {"items": inner}, range(64), {}), "nested"),
        (functools.reduce(lambda inner, _: {"items": inner}, range(5000), {}), "nested"),
    ],
)
def test_a_bad_schema_is_refused_with_its_cause(qwen, schema, cause):
    with pytest.raises(RequestError, match=cause):
        grammars(qwen).constraint(Structure(content=StructuredOutputsParams(json=schema)))


@BOTH
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string"},
        {"properties": 5},
        {"properties": {"a": {"type": "text"}}},
        {"properties": {"a": False}, "required": ["a"]},
        {"properties": {"a": {"type": "string", "maxLength": "5"}}},
        {"properties": {"a": {"type": "string", "not": {"const": "x"}}}},
    ],
)
def test_a_tool_schema_that_cannot_be_kept_is_refused(qwen, form, schema):
    with pytest.raises(RequestError):
        grammars(qwen).constraint(Structure(call_format=form, tools=[Tool(name="a", parameters=schema)]))
