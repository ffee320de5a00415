"""The torch backend in two processes, against one. The model has attention, recurrent state and experts."""

import json
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import pytest
import torch

from monolane import LLM
from monolane.check.compare import forced_logits
from monolane.errors import DeviceLostError
from monolane.llm.events import Started, Text
from monolane.llm.request import Completion, Turn
from monolane.server import ServerOptions, listen, serve
from tests.ranks.rig import PATIENCE_S, exactly, follower_of, reaped, shared, soon
from tests.support.checkpoints import reference_logits, write_checkpoint
from tests.support.scripted import write_tokenizer

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.device_count() == 1, reason="the torch backend would need two GPUs, or none"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, smollm2):
    folder = tmp_path_factory.mktemp("hybrid")
    return write_checkpoint(folder, "qwen3_next", vocab_size=write_tokenizer(folder, smollm2))


@pytest.fixture(scope="module")
def one(folder):
    with LLM(folder, "torch", "float32", kv_cache_gb=0.01) as llm:
        yield llm


@pytest.fixture(scope="module")
def pairs(folder):
    with shared(lambda: LLM(folder, "torch", "float32", kv_cache_gb=0.01, tensor_parallel_size=2)) as get:
        yield get


@pytest.fixture
def two(pairs):
    return pairs()


def prompt(length, seed):
    return random.Random(seed).choices(range(49_000), k=length)


def test_the_backend_names_both_devices(one, two):
    alone, both = one._pipeline.info, two._pipeline.info
    assert (alone.ranks, both.ranks, both.device_name) == (1, 2, f"2 x {alone.device_name}")
    assert (both.bandwidth_bytes_per_s or 0) == 2 * (alone.bandwidth_bytes_per_s or 0)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.3, "seed": 5}])
def test_two_ranks_give_the_tokens_and_logprobs_of_one(one, two, sampling):
    theirs, ours = (llm.generate(prompt(300, 0), exactly(12, logprobs=3, **sampling)) for llm in (one, two))
    assert ours.token_ids == theirs.token_ids
    assert ours.logprobs == [pytest.approx(row, abs=1e-3) for row in theirs.logprobs]


def test_the_leader_gets_the_logits_of_the_whole_vocabulary(folder, two):
    tokens = prompt(40, 1)
    expected = reference_logits(folder, tokens[:-1], torch.float32)[-4:]
    torch.testing.assert_close(forced_logits(two._pipeline.engine, tokens, 4).cpu(), expected, atol=1e-3, rtol=0)


def test_a_prompt_is_scored_as_by_one_rank(one, two):
    turn = Turn(input=Completion(prompt=prompt(20, 2)), params=exactly(1), prompt_logprobs=2)
    theirs, ours = (next(each for each in llm._pipeline.start(turn) if isinstance(each, Started)) for llm in (one, two))
    assert len(ours.prompt_logprobs) == 19
    for mine, other in zip(ours.prompt_logprobs, theirs.prompt_logprobs, strict=True):
        assert mine.logprobs == pytest.approx(other.logprobs, abs=1e-3)


def test_a_grammar_holds_on_both_ranks(one, two):
    schema = {"type": "array", "items": {"enum": ["red", "green", 7]}, "minItems": 3, "maxItems": 3}
    turn = Turn(input=Completion(prompt="Colours:"), params=exactly(200), json_schema=schema)
    theirs, ours = (
        "".join(event.text for event in llm._pipeline.start(turn) if isinstance(event, Text)) for llm in (one, two)
    )
    assert ours == theirs
    assert len(json.loads(ours)) == 3


def test_a_second_turn_starts_from_the_cached_pages_and_state(one, two):
    first = prompt(280, 3)
    two.generate(first, exactly(1))
    theirs, ours = (llm.generate(first + prompt(9, 4), exactly(6)) for llm in (one, two))
    assert (theirs.stats.cached_tokens, ours.stats.cached_tokens > 0) == (0, True)
    assert ours.token_ids == theirs.token_ids


def test_requests_that_join_and_leave_and_one_that_is_cancelled_keep_the_ranks_in_step(one, two):
    def answer(llm, seed):
        return llm.generate(prompt(5, seed), exactly(3 + seed, temperature=1, seed=1, presence_penalty=1)).token_ids

    endless = two.stream(prompt(5, 9), exactly(2000))
    next(endless)
    with ThreadPoolExecutor(3) as threads:
        answers = list(threads.map(lambda seed: answer(two, seed), range(3)))
    endless.close()
    assert [*answers, answer(two, 3)] == [answer(one, seed) for seed in range(4)]
    assert soon(lambda: two._pipeline.engine.status().running == 0)


def test_an_idle_server_ends_with_the_error_when_a_rank_dies(two):
    pid, options = follower_of(two), ServerOptions(port=0)

    def ask_then_kill(port):
        try:
            with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
                connection.request(
                    "POST", "/v1/completions", json.dumps({"model": "m", "prompt": "Hi", "max_tokens": 2})
                )
                return connection.getresponse().status
        finally:
            os.kill(pid, signal.SIGKILL)

    with listen(options) as listener, ThreadPoolExecutor(1) as thread:
        status = thread.submit(ask_then_kill, listener.getsockname()[1])
        with pytest.raises(DeviceLostError, match=rf"^rank 1 \(process {pid}\) was ended by signal 9"):
            serve(two._pipeline, options, listener)
    assert status.result() == 200


def test_a_rank_that_stops_fails_a_prefill(two, monkeypatch):
    monkeypatch.setattr("monolane.ranks.supervisor._STOPPED_S", 0.5)
    pid = follower_of(two)
    os.kill(pid, signal.SIGSTOP)
    start_s = time.monotonic()
    for _ in ("the request in flight", "a later one"):
        with pytest.raises(DeviceLostError, match=rf"^rank 1 \(process {pid}\) has stalled"):
            two.generate(prompt(300, 5), exactly(2))
    assert time.monotonic() - start_s < PATIENCE_S
    assert soon(lambda: reaped(pid))
