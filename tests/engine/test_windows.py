"""The engine on a model with window layers. The ledger fails any request that misses a page of its window."""

import random

import pytest
import torch

from monolane import LLM, SamplingParams
from monolane.engine import Engine
from monolane.memory.sizes import TableShape
from tests.engine.rig import Ledger, ask, assert_mixed_requests_end_right, expected_answer, text
from tests.engine.test_states import cached_tokens
from tests.support.checkpoints import reference_logits, write_checkpoint
from tests.support.kernel import BACKENDS


def windowed(page_count=256, window_pages=24, *, shared, window=7, **settings):
    """`shared` puts the window's pages in the pool of the others."""
    pool_pages = page_count + window_pages if shared else window_pages
    table = TableShape(page_tokens=4, window=window, pool=0 if shared else 1, pool_pages=pool_pages)
    full_pages = pool_pages if shared else page_count
    return Ledger(page_count=full_pages, max_positions=4 * page_count, windows=(table,), **settings)


@pytest.fixture(params=[False, True], ids=["a pool of its own", "one pool"])
def shared(request):
    return request.param


def test_a_text_that_fills_the_context_needs_only_a_few_pages_of_window(shared):
    engine = Engine(windowed(window_pages=8, shared=shared))
    assert ask(engine, text(600)).wait().ids == expected_answer(text(600), 1024 - 600)
    assert (engine.status().pages_in_use, engine.status().preemptions) == (0, 0)


@pytest.mark.parametrize("rewritten", [False, True])
def test_each_turn_resumes_where_the_last_one_ended_or_where_its_prompt_did(shared, rewritten):
    engine, prompt = Engine(windowed(shared=shared)), text(300)
    assert cached_tokens(engine, prompt, 30) == 0
    for turn in range(1, 8):
        history = prompt[:-4] + text(9, 50) if rewritten else prompt + expected_answer(prompt, 30)
        common = len(prompt) - 4 if rewritten else len(history) - 1
        prompt = history + text(60 + turn, turn)
        assert cached_tokens(engine, prompt, 30) == common // 4 * 4


def test_the_second_conversation_has_all_of_a_system_prompt_while_there_is_room():
    engine = Engine(windowed(shared=True))
    assert [cached_tokens(engine, text(90) + text(200, first)) for first in (1, 2, 3)] == [0, 88, 88]


def test_with_no_room_the_second_has_most_of_it_and_the_third_all():
    engine = Engine(windowed(1000, shared=False))
    assert [cached_tokens(engine, text(250) + text(300, first)) for first in (1, 2, 3)] == [0, 224, 248]


def test_a_long_prefill_spares_the_windows_of_other_conversations():
    engine = Engine(windowed(1000, 40, shared=False))
    for prompt in (text(50, 1), text(50, 2), text(1500)):
        cached_tokens(engine, prompt)
    assert [cached_tokens(engine, text(50, first)) for first in (1, 2)] == [48, 48]


def test_a_conversation_that_has_lost_its_end_resumes_from_an_earlier_window():
    engine = Engine(windowed(shared=True))
    for prompt in (text(700, 1), text(500, 2)):
        cached_tokens(engine, prompt)
    assert cached_tokens(engine, text(700, 1)) == 2 * 224


@pytest.mark.parametrize("seed", range(16))
def test_mixed_requests_on_small_pools_all_end_right_and_leak_no_page(seed, shared):
    rng = random.Random(seed)
    settings = {"max_jobs": rng.choice([1, 3, 8]), "drafts": rng.choice([0, 3]), "prefill_tokens": 16 - seed % 2}
    ledger = windowed(40, rng.choice([12, 30]), shared=shared, window=rng.choice([1, 4, 5, 22]), **settings)
    engine = Engine(ledger, prefix_cache=seed % 5 != 4)
    assert_mixed_requests_end_right(engine, rng, lambda _: [{}, {}, {"prompt_logprobs": 0}])
    assert engine.status().pages_in_use == 0


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch", *BACKENDS])
@pytest.mark.parametrize(("family", "settings"), [("gpt_oss", {}), ("mistral", {"sliding_window": 20})])
def test_a_turn_that_resumes_among_freed_pages_has_the_logprobs_of_transformers(tmp_path, backend, family, settings):
    sizes = {"num_experts_per_tok": 8, "max_position_embeddings": 131072} if family == "gpt_oss" else {}
    folder = write_checkpoint(tmp_path, family, **settings, **sizes)
    prompt = random.Random(0).choices(range(320), k=1900)
    params = SamplingParams(temperature=0, max_tokens=8, logprobs=0)
    with LLM(folder, backend, max_model_len=2048, kv_cache_gb=1e-3) as llm:
        llm.generate(prompt[:1000], params)
        output = llm.generate(prompt, params)
    assert output.stats.cached_tokens == 960
    exact, rounded = (
        reference_logits(folder, prompt + output.token_ids[:-1], dtype)[-8:].log_softmax(1)
        for dtype in (torch.float32, torch.bfloat16)
    )
    ours = torch.tensor([each[token] for each, token in zip(output.logprobs, output.token_ids, strict=True)])
    assert (ours - exact[range(8), output.token_ids]).abs().max() <= 1.5 * (rounded - exact).abs().max()
