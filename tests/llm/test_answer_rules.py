"""What a turn may ask of its answer: a least length, special tokens, a thinking budget, a cache of its own."""

import contextlib
import functools
import gc
import json
import threading
import weakref

import pytest

from monolane import MonolaneError, SamplingParams
from monolane.llm.budget import ThinkingBudget
from monolane.llm.output import output_of
from monolane.llm.request import Chat, Tool, Turn
from monolane.text.harmony.parser import HarmonyParser
from monolane.text.parser import TagParser, Thinking
from monolane.text.tokenizer import Tokenizer
from tests.llm.test_library import HELLO
from tests.support.harmony import ANALYSIS, FINAL, NEXT
from tests.support.scripted import HARMONY, write_tokenizer


def test_a_salt_gives_a_prompt_a_cache_of_its_own(saying):
    llm, prompt = saying("a"), "A secret of more than one page. " * 40
    outs = [llm.generate({"prompt": prompt, "cache_salt": salt}) for salt in ("a", "b\ud800", None, "a")]
    assert [out.stats.cached_tokens > 0 for out in outs] == [False, False, False, True]


@pytest.mark.parametrize("temperature", [0, 1e5])
def test_no_stop_id_comes_before_min_tokens_however_likely(saying, temperature):
    llm = saying(None)
    a, b = llm.get_tokenizer().convert_tokens_to_ids(["a", "b"])
    options = {"logit_bias": {a: 100, b: 50}, "stop_token_ids": [a], "temperature": temperature, "top_k": 1}
    assert llm.generate("x", SamplingParams(min_tokens=3, **options)).token_ids == [b, b, b, a]


def test_a_complete_structure_ends_the_answer_before_min_tokens(saying):
    out = saying(None).generate("x", SamplingParams(min_tokens=50, structured_outputs={"choice": ["yes"]}))
    assert (out.text, out.finish_reason) == ("yes", "stop")


@pytest.mark.parametrize(("min_tokens", "text"), [(1, "one"), (2, "one, two"), (4, "one, two, three")])
def test_a_stop_string_counts_only_after_min_tokens(saying, min_tokens, text):
    out = saying("one, two, three, four").generate("x", SamplingParams(min_tokens=min_tokens, stop=","))
    assert (out.text, out.stop_reason) == (text, ",")


def test_a_turn_whose_grammar_is_refused_leaves_nothing_behind(saying):
    turn = Turn(input=Chat(messages=HELLO), params=SamplingParams(structured_outputs={"regex": "("}))
    with contextlib.suppress(MonolaneError):
        saying(None)._pipeline.start(turn)
        pytest.fail("the regex was taken")
    for thread in threading.enumerate():
        if thread.name == "monolane-grammar":
            thread.join(60)
    kept, turn = weakref.ref(turn), None
    gc.collect()
    assert kept() is None


def test_special_tokens_are_kept_on_request(saying):
    assert saying("a<|fim_pad|>b").generate("x", SamplingParams(skip_special_tokens=False)).text == "a<|fim_pad|>b"


def think(llm, budget, **params):
    turn = Turn(input=Chat(messages=HELLO), params=SamplingParams(seed=0, **params), thinking_token_budget=budget)
    return output_of(llm._pipeline.start(turn))


def test_reasoning_is_closed_at_its_budget_and_the_answer_follows(saying, scripted_llm):
    llm = saying(scripted_llm.get_tokenizer().encode("<think>one two three four five"))
    out = think(llm, 4, structured_outputs={"json": {"enum": ["done"]}})
    assert (out.reasoning, json.loads(out.text), out.finish_reason) == ("one two three", "done", "stop")


@pytest.mark.parametrize("answer", ["<think>one</think>two three four five", "two three four five"])
def test_a_budget_leaves_short_reasoning_and_the_text_alone(saying, answer):
    assert think(saying(answer), 3).text == "two three four five"


def follow(tokenizer, parser, limit_tokens, wishes):
    """The answer of a model that goes on with its next wish whenever the budget has dictated something."""
    budget, answer = ThinkingBudget(tokenizer, parser(tokenizer.controls.ids, Thinking.OPEN), limit_tokens), []
    for wish in wishes:
        pending = tokenizer.encode_shielded(wish)
        while pending or budget.closing:
            pending = [] if budget.closing else pending
            answer.append(budget.closing[0] if budget.closing else pending.pop(0))
            budget.accept(answer[-1])
    return tokenizer.decode(answer)


def test_a_budget_waits_for_the_end_of_a_character_and_may_be_nothing(scripted_llm):
    tokenizer = scripted_llm._pipeline.tokenizer
    assert len(tokenizer.encode("𝔸")) > 1
    assert follow(tokenizer, TagParser, 1, ["𝔸𝔸"]) == "𝔸\n</think>\n\n"
    assert follow(tokenizer, TagParser, 0, ["Hm"]) == "\n</think>\n\n"


def test_harmony_may_still_call_after_its_budget_but_must_answer_if_it_reasons_again(smollm2, tmp_path):
    write_tokenizer(tmp_path, smollm2, HARMONY)
    tokenizer, call = Tokenizer.open(tmp_path), '<|channel|>analysis to=functions.read<|message|>{"a": 1}'
    parser = functools.partial(HarmonyParser, tools=[Tool(name="read")])
    assert follow(tokenizer, parser, 1, ["one two", call]) == f"one{NEXT}{call}"
    again = follow(tokenizer, parser, 1, ["one two", f"{ANALYSIS}three four", "Done."])
    assert again == f"one{NEXT}{ANALYSIS}three{NEXT}{FINAL}Done."


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"n": 0}, "n must be"),
        ({"n": 129}, "n must be"),
        ({"min_tokens": 5, "max_tokens": 4}, "more than max_tokens"),
        ({"skip_special_tokens": "no"}, "true or false"),
        ({"structured_outputs": {}}, "exactly one"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one"),
        ({"structured_outputs": {"choice": "ab"}}, "list of texts"),
        ({"structured_outputs": {"choice": []}}, "one or more"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag"),
    ],
)
def test_a_bad_option_is_refused_by_name(fields, cause):
    with pytest.raises(MonolaneError, match=cause):
        SamplingParams(**fields)
