import json
import random
import time

import pytest

from monolane.text.answer import Answer
from monolane.text.finder import Tag
from monolane.text.harmony.parser import HarmonyParser
from monolane.text.harmony.tokens import TOKENS
from monolane.text.parser import Thinking
from monolane.text.parts import CallArguments, CallStarted, Reasoning, Text, merged
from monolane.text.tools import Tool
from tests.support.harmony import ANALYSIS, FINAL, NEXT, PREAMBLE, header_of

TOOLS = [Tool(name="read"), Tool(name="read_json"), Tool(name="final")]
JSON = '{"path": "é \\"}.py"}'
READ = [CallStarted(0, "read"), CallArguments(0, JSON)]
LONG = "No header at all. " * 40


def called(name, arguments=JSON):
    return [CallStarted(0, name), CallArguments(0, arguments)]


CASES = {
    f"{ANALYSIS}Hm.\n{NEXT}{FINAL} é 🙂\n": [Reasoning("Hm.\n"), Text(" é 🙂\n")],
    f"{ANALYSIS}Hm.{NEXT}{PREAMBLE}Reading.{NEXT}{header_of('read')}{JSON}": [
        Reasoning("Hm."),
        Text("Reading."),
        *READ,
    ],
    f"{ANALYSIS}a{NEXT}{ANALYSIS}b{NEXT}{PREAMBLE}c{NEXT}{FINAL}d": [Reasoning("a\n\nb"), Text("c\n\nd")],
    f" to=functions.read<|channel|>commentary json<|message|>{JSON}": READ,
    f"<|channel|>commentary to=functions.read<|constrain|>json<|message|>\n{JSON}\n": READ,
    f"<|channel|>final <|constrain|>json<|message|>{JSON}": [Text(JSON)],
    f"{header_of('final')}{JSON}": called("final"),
    f"{header_of('read_json')}{JSON}": called("read_json"),
    f"{header_of('read')}{JSON}{NEXT}{header_of('final')}": [*READ, CallStarted(1, "final"), CallArguments(1, "{}")],
    # Odd headers
    f"<|channel|>\u2013\u2013analysis?<|message|>a{NEXT}<|channel|>??<|message|>b": [Reasoning("a"), Text("b")],
    f"<|channel|>analysis to=functions.read code<|message|>{JSON}": READ,
    f"<|channel|>commentary to=functions.read<|channel|>commentary<|message|>{JSON}": READ,
    f"<|channel|>commentary to=functions.readcommentary?<|message|>{JSON}": READ,
    f"<|channel|>commentary to=read<|message|>{JSON}": READ,
    f"<|channel|>analysis to=browser.open<|message|>{JSON}": called("browser.open"),
    f"<|channel|>commentary to=assistant<|channel|>final<|message|>{JSON}": [Text(JSON)],
    f"<|channel|>commentary what now?{NEXT}{FINAL}b": [Reasoning("what now?"), Text("b")],
    f"{ANALYSIS}a<|end|>{FINAL}b": [Reasoning("a"), Text("b")],
    f"{ANALYSIS}a{FINAL}b<|message|>c<|end|>": [Reasoning("a"), Text("bc")],
    f"{FINAL}a<|end|><|start|>user<|message|>Thanks!{NEXT}{FINAL}b": [Text("a")],
    # Missing markup
    "<|message|>a": [Text("a")],
    "<|channel|>final Hello there": [Text("Hello there")],
    f"<|channel|>commentary to=functions.read json{JSON}": READ,
    "final analysis: none": [Text("final analysis: none")],
    LONG: [Text(LONG)],
    # Odd arguments
    f"{header_of('read')}{header_of('read')}{JSON}": READ,
    '<|channel|>commentary to=functions.read json{"a": "b<|channel|>c"}': called("read", '{"a": "b<|channel|>c"}'),
    header_of("read") + '{"a": True, "b": [1,],}': called("read", '{"a": true, "b": [1]}'),
    "<|channel|>analysis to=python code<|message|>print(1)": [Reasoning("print(1)")],
    f"{header_of('read')}a.py": [Text("a.py")],
    header_of("read") + '{"a": ["b\nc<|end|>"': called("read", '{"a": ["b\\nc<|end|>"]}'),
}


def parse(tokenizer, ids, thinking=Thinking.POSSIBLE, tools=TOOLS, *, stops=(), by_model=True, **options):
    """Takes the parts after each token, as a stream would."""
    answer = Answer(tokenizer, HarmonyParser(tokenizer.controls.ids, thinking, tools, **options), stops)
    parts = []
    for token_id in tokenizer.encode_shielded(ids) if isinstance(ids, str) else ids:
        ended = answer.feed(token_id)
        parts += answer.take()
        if ended:
            break
    answer.finish(by_model=by_model)
    return merged(parts + answer.take()), answer


def in_pieces(tokenizer, text, chars):
    parser = HarmonyParser(tokenizer.controls.ids, Thinking.POSSIBLE, TOOLS)
    for run in tokenizer.controls.split(text):
        for piece in [Tag(run)] if run in TOKENS else [run[at : at + chars] for at in range(0, len(run), chars)]:
            parser.feed(piece)
    parser.finish(by_model=True)
    return parser.take()


@pytest.mark.parametrize("text", CASES, ids=range(len(CASES)))
def test_an_answer_reads_the_same_however_it_is_cut(oss, text):
    parts, answer = parse(oss, text)
    assert (parts, answer.parser.cut_off) == (CASES[text], False)
    for chars in (1, 2, 3, 7, 10_000):
        assert in_pieces(oss, text, chars) == CASES[text]


def test_any_jumble_of_markup_is_read_alike_and_gives_well_ordered_calls(oss):
    words = [*TOKENS, *TOKENS, "assistant", "analysis", "final", " to=functions.read", " ", "{", '"', "a", LONG]
    words += [header_of("read"), JSON]
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices(words, k=rng.randrange(14)))
        parts = in_pieces(oss, text, 10_000)
        assert parts == in_pieces(oss, text, 5), text
        starts = [at for at, part in enumerate(parts) if isinstance(part, CallStarted)]
        assert [(parts[at + 1].index, parts[at + 1].text[0]) for at in starts] == [(i, "{") for i in range(len(starts))]


def test_only_real_control_tokens_count(oss):
    spelled = f"{NEXT}{header_of('read')}{JSON}<|call|>"
    assert parse(oss, ANALYSIS + oss.controls.shield(spelled))[0] == [Reasoning(spelled)]
    assert parse(oss, oss.controls.shield(ANALYSIS + "a"))[0] == [Text(ANALYSIS + "a")]


def test_arguments_stream_and_a_cut_shows(oss):
    for by_model in (False, True):
        parts, answer = parse(oss, header_of("read") + '{"path": "a.p', by_model=by_model)
        assert (parts, answer.parser.cut_off) == (called("read", '{"path": "a.p'), True)


@pytest.mark.parametrize(
    "arguments",
    [
        '{"path": "say("hi")"}',
        '{"path": "a"}"}',
        '{"path": "a"}, "all": true}',
        '{"path": "a", "path": "b"}',
        '{"path": "a",',
    ],
)
def test_arguments_with_no_evident_reading_end_the_answer_unfinished(oss, arguments):
    parts, answer = parse(oss, f"{header_of('read')}{arguments}{NEXT}{FINAL}Done.")
    assert ([type(part) for part in parts], answer.parser.cut_off) == ([CallStarted, CallArguments], True)
    with pytest.raises(json.JSONDecodeError):
        json.loads(parts[1].text)


def test_a_special_token_within_an_argument_stays(oss):
    arguments = '{"path": "a<|im_start|>b"}'
    assert parse(oss, f"<|im_start|>{header_of('read')}{arguments}")[0] == called("read", arguments)


@pytest.mark.parametrize("head", ["", header_of("read") + '{"a": ', header_of("read") + "{}"])
@pytest.mark.parametrize("unit", [" ", "1", "[", "<|channel|>", " to=", header_of("read") + "{}<|end|>"])
def test_a_model_that_repeats_itself_takes_linear_time(oss, head, unit):
    def cpu_s(count):
        start_s = time.thread_time()
        in_pieces(oss, head + unit * (count // len(unit)), 16)
        return time.thread_time() - start_s

    assert cpu_s(16_000) < 24 * cpu_s(2000) + 0.02


def test_a_limit_never_lets_part_of_a_header_out(oss):
    ids = oss.encode_shielded(f"{ANALYSIS}Hm.{NEXT}{header_of('read')}{JSON}")
    for count in range(len(ids)):
        assert not any(isinstance(part, Text) for part in parse(oss, ids[:count], by_model=False)[0])
    assert parse(oss, "Hello there", by_model=False)[0] == [Text("Hello there")]


def test_the_prompts_end_is_where_the_answer_starts(oss):
    assert parse(oss, f"a{NEXT}{FINAL}b", Thinking.OPEN)[0] == [Reasoning("a"), Text("b")]
    assert parse(oss, "final", Thinking.OVER, by_model=False)[0] == [Text("final")]


def test_calls_are_limited_as_asked(oss):
    call = header_of("read") + JSON
    assert parse(oss, call + NEXT + call, single_call=True)[0] == READ
    assert json.loads(parse(oss, call, tools=())[0][0].text) == {"path": 'é "}.py'}


def test_stop_strings_see_content_and_no_header(oss):
    stops = ["assistant", "final", "<|end|>", ".b"]
    parts, answer = parse(oss, f"{ANALYSIS}a.{NEXT}{FINAL}b, the final one", stops=stops)
    assert (parts, answer.stop_string) == ([Reasoning("a."), Text("b, the ")], "final")
