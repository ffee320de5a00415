"""Lists of prompts, several answers to one, and the streams."""

import asyncio
import enum
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from monolane import LLM, MonolaneError, SamplingParams, StructuredOutputsParams
from monolane.engine.engine import MAX_QUEUE
from monolane.errors import BusyError
from monolane.llm.request import Completion, Turn
from tests.llm.test_library import ENDLESS, HELLO, assert_idle
from tests.support.scripted import dictate
from tests.text.grammar import rig

TOOLS = [{"type": "function", "function": {"name": "read"}}]
CALLS = [f'<tool_call>\n{{"name": "read", "arguments": {{"path": "{path}"}}}}\n</tool_call>' for path in "ab"]


@pytest.fixture
def echo(scripted_llm):
    """The tiny model, which answers with the digits of its prompt."""
    dictate(scripted_llm._pipeline, lambda prompt: "".join(filter(str.isdigit, prompt)))
    return scripted_llm


def test_a_list_longer_than_the_queue_comes_back_in_order(echo):
    prompts = [str(number) for number in range(MAX_QUEUE + 4)]
    outs = echo.generate(prompts, SamplingParams(max_tokens=3))
    assert (
        [out.outputs[0].text for out in outs] == [out.text for out in outs] == [out.prompt for out in outs] == prompts
    )


def test_a_list_takes_every_form_of_prompt_and_options_for_each(echo):
    ids = echo.get_tokenizer().encode("123")
    prompts = ["123", ids, {"prompt": "123"}, {"prompt_token_ids": ids}, np.array(ids)]
    outs = echo.generate(prompts, [SamplingParams(max_tokens=1 + i % 3) for i in range(5)])
    assert [out.text for out in outs] == ["1", "12", "123", "1", "12"]
    assert [out.prompt_token_ids for out in outs] == [ids] * 5
    assert [out.text for out in echo.generate(np.array([ids, ids[::-1]]))] == ["123", "321"]
    assert echo.generate(ids).text == echo.generate(["123"])[0].text == "123"


def test_a_list_of_chats_gives_a_list(echo):
    chats = [[{"role": "user", "content": number}] for number in ("7", "8")]
    assert [out.outputs[0].text for out in echo.chat(chats)] == ["7", "8"]


@pytest.mark.parametrize(
    ("last", "params", "cause"),
    [
        ("", None, "at index 40 of the list: the prompt is empty"),
        ([10**6], None, "at index 40 .* out of range"),
        ("1", SamplingParams(structured_outputs={"regex": "("}), "at index 40 .* unclosed group"),
        ({"prompt": "1", "multi_modal_data": {}}, None, "multi_modal_data"),
    ],
)
def test_a_bad_prompt_late_in_a_list_is_refused_before_any_work(scripted_llm, last, params, cause):
    started = []
    dictate(scripted_llm._pipeline, started.append)
    with pytest.raises(MonolaneError, match=cause):
        scripted_llm.generate(["1"] * 40 + [last], [SamplingParams()] * 40 + [params])
    assert started == []


@pytest.mark.parametrize("structure", [None, {"regex": r"\d"}])
def test_a_list_makes_do_with_what_other_threads_leave_of_the_queue(echo, monkeypatch, structure):
    params = SamplingParams(structured_outputs=structure)
    monkeypatch.setattr(echo._pipeline.engine, "_max_queue", 2)
    assert [out.text for out in echo.generate(list("123456"), params)] == list("123456")
    monkeypatch.setattr(echo._pipeline.engine, "_max_queue", 0)
    with pytest.raises(BusyError):
        echo.generate(["1", "2"], params)


def test_n_answers_are_those_of_consecutive_seeds_whole_or_streamed(saying):
    llm, params = saying(None), SamplingParams(n=3, seed=5, max_tokens=4, logprobs=0)
    alone = [llm.generate("a", SamplingParams(seed=seed, max_tokens=4)).token_ids for seed in (5, 6, 7)]
    out, deltas = llm.generate("a", params), list(llm.stream("a", params))
    assert [(each.index, each.token_ids) for each in out.outputs] == list(enumerate(alone))
    assert [[i for delta in deltas if delta.index == index for i in delta.token_ids] for index in range(3)] == alone
    assert out.token_ids == alone[0] != alone[1]
    assert out.cumulative_logprob == sum(value for each in out.logprobs for value in each.values()) < 0


def test_a_streamed_chat_gives_reasoning_text_and_whole_calls(saying):
    llm = saying("<think>\nBoth.\n</think>\n\nReading.\n" + "\n".join(CALLS))

    async def read():
        return [delta async for delta in llm.astream_chat(HELLO, tools=TOOLS)]

    for deltas in (list(llm.stream_chat(HELLO, tools=TOOLS)), asyncio.run(read())):
        assert ("".join(d.reasoning for d in deltas), "".join(d.text for d in deltas)) == ("Both.", "Reading.")
        assert [call.arguments for d in deltas for call in d.tool_calls] == ['{"path": "a"}', '{"path": "b"}']
        assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + ["stop"]


def test_closing_a_stream_cancels_it_while_another_thread_waits_for_it(saying, monkeypatch):
    llm, entered, proceed = saying(None), threading.Event(), threading.Event()
    backend = llm._pipeline.engine.backend
    decode = backend.decode
    monkeypatch.setattr(backend, "decode", lambda jobs: (proceed.wait(60), decode(jobs))[1])
    stream = llm.stream("a", ENDLESS)
    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(lambda: (entered.set(), list(stream))[1])
        entered.wait(60)
        try:
            assert not proceed.wait(0.05)  # time for the reader to get into `next`
            stream.close()
            assert reader.result(10) == []
        finally:
            proceed.set()
    assert_idle(llm)


def test_asyncio_streams_run_side_by_side_and_stop_with_their_tasks(echo):
    async def text(prompt, params=None):
        return "".join([delta.text async for delta in echo.astream(prompt, params)])

    async def main():
        endless = asyncio.create_task(text("1", ENDLESS))
        assert await asyncio.gather(text("12"), text("3", SamplingParams(n=20))) == ["12", "3" * 20]
        endless.cancel()
        await asyncio.wait([endless])
        await asyncio.to_thread(assert_idle, echo)
        async for _ in echo.astream("1", ENDLESS):
            break
        await asyncio.to_thread(assert_idle, echo)
        with pytest.raises(MonolaneError, match="unclosed group"):
            await text("1", SamplingParams(structured_outputs={"regex": "("}))

    asyncio.run(main())


def test_a_grammar_that_is_still_compiling_holds_up_nobody_and_stops_when_cancelled(echo):
    pipeline = echo._pipeline
    slow = pipeline.submit(Turn(input=Completion(prompt="a"), json_schema=rig.ENDLESS))
    assert echo.generate("1").text == "1"
    assert (slow.compiled.done(), pipeline.engine.status().pages_in_use) == (False, 0)
    slow.cancel()
    assert "cancelled" in str(slow.compiled.exception(60))


def test_random_weights_pick_among_the_users_own_enum(saying):
    colours = enum.StrEnum("Colour", ["red", "green"])
    params = SamplingParams(n=8, seed=0, structured_outputs=StructuredOutputsParams(choice=list(colours)))
    assert {each.text for each in saying(None).generate("a", params).outputs} == {"red", "green"}


def test_what_the_user_does_with_the_tokenizer_changes_no_prompt(echo):
    assert len(echo.get_tokenizer()("12345", truncation=True, max_length=2).input_ids) == 2
    assert echo.generate("98765").text == "98765"


def test_vllms_options_reach_the_model(scripted_folder, smollm2):
    with LLM(
        scripted_folder,
        backend="torch",
        tokenizer=smollm2,
        hf_overrides={"max_position_embeddings": 512},
        override_generation_config={"max_new_tokens": 3},
        chat_template="{{ opening }}{{ messages[0].content }}",
        default_chat_template_kwargs={"opening": "Say "},
        max_num_seqs=1,
        enable_prefix_caching=False,
        gpu_memory_utilization=0.5,
        trust_remote_code=True,
    ) as llm:
        out = llm.chat(HELLO, ENDLESS)
        assert (llm.get_tokenizer().decode(out.prompt_token_ids), len(out.token_ids)) == ("Say Hello", 3)
        assert len(llm.get_tokenizer()) == 49152
        assert [out.stats.cached_tokens for out in llm.generate([[5] * 300] * 2)] == [0, 0]
        with pytest.raises(MonolaneError, match="context holds 512"):
            llm.generate([5] * 512)
    with pytest.raises(MonolaneError, match="no revision"):
        LLM(scripted_folder, revision="v2")
