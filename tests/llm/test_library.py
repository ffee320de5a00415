import contextlib
import gc
import json
import os
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from monolane import LLM, MonolaneError, SamplingParams
from monolane.llm.bars import bars
from tests.support.checkpoints import write_checkpoint

HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = SamplingParams(ignore_eos=True)  # 65,000 tokens, which would take a minute


def assert_idle(llm):
    deadline_s = time.monotonic() + 5
    while (status := llm._pipeline.engine.status()).running or status.waiting:
        assert time.monotonic() < deadline_s
        time.sleep(0.002)


def test_smollm2_chats_as_in_transformers(smollm2):
    tokenizer = AutoTokenizer.from_pretrained(smollm2)
    inputs = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    expected = model.generate(**inputs, max_new_tokens=24, output_logits=True, return_dict_in_generate=True)
    ids = expected.sequences[0, inputs["input_ids"].shape[1] :].tolist()
    with LLM(smollm2, backend="torch", dtype="float32", max_model_len=128) as llm:
        out = llm.chat(HELLO, SamplingParams(temperature=0, max_tokens=24, logprobs=3))
        with pytest.raises(MonolaneError, match="cannot take tools"):
            llm.chat(HELLO, tools=[{"name": "read"}])
        with pytest.raises(MonolaneError, match="context holds 128"):
            llm.generate("word " * 200)
    assert (out.token_ids, out.finish_reason) == (ids, "stop")
    assert out.text == tokenizer.decode(ids, skip_special_tokens=True)
    for ours, logits in zip(out.logprobs, expected.logits, strict=True):
        values, top = logits[0].log_softmax(-1).topk(3)
        assert ours == pytest.approx(dict(zip(top.tolist(), values.tolist(), strict=True)), abs=1e-3)


def test_a_stream_joins_to_the_whole_answer(saying):
    llm = saying("  é 日本 🙂 <think> done\n")
    deltas, out = list(llm.stream("a")), llm.generate("a")
    assert "".join(delta.text for delta in deltas) == out.text == "  é 日本 🙂 <think> done\n"
    assert [i for delta in deltas for i in delta.token_ids] == out.token_ids
    assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + ["stop"]
    assert (deltas[-1].stats.generated_tokens, out.logprobs) == (len(out.token_ids), None)


def test_a_chat_gives_reasoning_and_calls_with_distinct_ids(saying):
    calls = [f'<tool_call>\n{{"name": "read", "arguments": {{"path": "{path}"}}}}\n</tool_call>' for path in "ab"]
    llm = saying("<think>\nBoth.\n</think>\n\nReading.\n" + "\n".join(calls))
    out = llm.chat(HELLO, tools=[{"type": "function", "function": {"name": "read"}}])
    assert (out.reasoning, out.text, out.finish_reason) == ("Both.", "Reading.", "stop")
    assert [(call.name, json.loads(call.arguments)["path"]) for call in out.tool_calls] == [
        ("read", "a"),
        ("read", "b"),
    ]
    assert out.tool_calls[0].id != out.tool_calls[1].id


def test_template_kwargs_reach_the_template(saying):
    outs = [saying("a").chat(HELLO, chat_template_kwargs=more) for more in (None, {"enable_thinking": False})]
    assert outs[1].stats.prompt_tokens > outs[0].stats.prompt_tokens


def test_a_seed_repeats_cold_warm_and_beside_other_requests(saying):
    llm, prompt = saying(None), "A prompt of more than one page. " * 20

    def answer(seed):
        return llm.generate(prompt, SamplingParams(seed=seed, max_tokens=12))

    cold = answer(1)
    with ThreadPoolExecutor(3) as pool:
        warm, other, again = pool.map(answer, [1, 2, 1])
    assert cold.token_ids == warm.token_ids == again.token_ids != other.token_ids
    assert cold.stats.cached_tokens == 0 < warm.stats.cached_tokens


def test_leaving_a_stream_cancels_the_work(saying):
    llm = saying(None)
    for _ in llm.stream("a", ENDLESS):
        break
    assert_idle(llm)
    never_read = llm.stream("a", ENDLESS)
    never_read.close()
    assert_idle(llm)
    llm.stream("a", ENDLESS)
    assert_idle(llm)


def test_ctrl_c_cancels_the_work(saying):
    llm = saying(None)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    threading.Timer(0.1, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate("a", ENDLESS)
    signal.signal(signal.SIGINT, previous)
    assert_idle(llm)


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("", "empty"),
        ([], "empty"),
        ([10**6], "out of range"),
        ([-1], "out of range"),
        ([1] * 65_536, "context"),
        (range(10**30), "context"),
        (np.broadcast_to(1, 10**12), "context"),
        *[(prompt, "one text or one list") for prompt in (None, b"a", ["a", "b"], [1.0], [True], [[1]])],
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_prompt_is_refused_at_once_and_the_next_is_served(saying, prompt, cause):
    llm = saying("fine")
    with pytest.raises(MonolaneError, match=cause):
        llm.stream(prompt)
    assert llm.generate("a").text == "fine"


def test_without_a_tokenizer_token_ids_work_and_text_is_refused(tmp_path):
    with LLM(write_checkpoint(tmp_path), backend="torch") as llm:
        params = SamplingParams(temperature=0, max_tokens=4)
        outs = [llm.generate(kind([1, 2, 3]), params) for kind in (list, np.array, torch.tensor)]
        assert [(out.text, out.token_ids) for out in outs] == [("", outs[0].token_ids)] * 3
        assert (len(outs[0].token_ids), outs[0].finish_reason) == (4, "length")
        stop = SamplingParams(stop="a")
        for use in (lambda: llm.generate("a"), lambda: llm.chat(HELLO), lambda: llm.generate([1], stop)):
            with pytest.raises(MonolaneError, match="no tokenizer"):
                use()


def test_closing_ends_a_stream_with_an_error_and_refuses_more(tmp_path):
    llm = LLM(write_checkpoint(tmp_path, max_position_embeddings=65_536), backend="torch")
    stream = llm.stream([1])
    llm.close()
    llm.close()
    for use in (lambda: list(stream), lambda: llm.generate([1])):
        with pytest.raises(MonolaneError, match="closed"):
            use()


def test_a_forked_process_is_refused_rather_than_left_waiting(scripted_llm):
    if (child := os.fork()) == 0:
        try:
            scripted_llm.stream([1])
        except MonolaneError as error:
            os._exit("forked process" not in str(error))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_closing_frees_the_weights_also_after_a_failed_request(tmp_path):
    llm = LLM(write_checkpoint(tmp_path), backend="torch")
    network = weakref.ref(llm._pipeline.engine.backend.network)
    network().logits = lambda residual: torch.full((1, 320), torch.nan)
    gc.disable()
    try:
        with contextlib.suppress(MonolaneError):
            llm.generate([1])
            pytest.fail("NaN logits gave an answer")
        llm.close()
        assert network() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("terminal", [False, True])
def test_bars_draw_on_standard_error_and_only_on_a_terminal(terminal, capsys, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("rich.console.Console.is_terminal", terminal)
    with bars("Loading [a]", 100) as advance:
        advance(50)
    out, err = capsys.readouterr()
    assert out == ""
    assert ("Loading [a]" in err and "50/100" in err) if terminal else err == ""
