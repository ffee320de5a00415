"""The engine over the torch backend in FP32, against transformers."""

from contextlib import closing

import pytest
import torch

from monolane.backends import BackendOptions, open_backend
from monolane.checkpoint.folder import Checkpoint
from monolane.engine import Engine
from monolane.models import describe
from monolane.sampling import Sampling
from tests.engine.rig import ask
from tests.support.checkpoints import reference_logits, write_checkpoint
from tests.support.deepseek_v4 import write_deepseek_v4

PAGE_GB = 2 * 2 * 64 * 2 * 16 * 4 / 1e9  # layers, heads, positions, key and value, head size, bytes


def tokens(length, seed):
    return torch.randint(320, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), "qwen3")


@pytest.fixture
def engine(folder):
    checkpoint = Checkpoint.open(folder)
    options = BackendOptions(backend="torch", dtype="float32", kv_cache_gb=10.5 * PAGE_GB)
    return Engine(open_backend(checkpoint, describe(checkpoint), options))


def checked_turn(engine, folder, prompt, count=6):
    logits = torch.empty(count, 320, device=engine.backend.device)
    answer = ask(engine, prompt, count, logits=logits).wait()
    expected = reference_logits(folder, prompt + answer.ids[:-1], torch.float32)[-count:]
    torch.testing.assert_close(logits.cpu(), expected, atol=2e-4, rtol=0)
    return answer


def test_a_cached_turn_gives_cold_logits_also_after_an_edit_and_after_eviction(engine, folder):
    history = tokens(300, 0)
    history += checked_turn(engine, folder, history, 30).ids + tokens(20, 1)
    assert checked_turn(engine, folder, history).last.cached_tokens == 320
    edited = [*history[:150], (history[150] + 1) % 320, *history[151:]]
    assert checked_turn(engine, folder, edited).last.cached_tokens == 128
    checked_turn(engine, folder, tokens(450, 2))
    assert checked_turn(engine, folder, history).last.cached_tokens == 128


def test_a_turn_after_a_cancelled_one_gives_cold_logits(engine, folder):
    cancelled = ask(engine, tokens(128, 3)).wait_for_start()
    cancelled.ticket.cancel()
    history = tokens(128, 3) + cancelled.wait().ids[:100] + [5]
    assert checked_turn(engine, folder, history).last.cached_tokens >= 128


def test_a_seeded_answer_is_the_same_cold_warm_and_among_others_that_preempt_it(engine):
    sampling = Sampling(temperature=1.0, top_p=0.9, frequency_penalty=0.5, repetition_penalty=1.1, seed=7)
    cold, warm = (ask(engine, tokens(250, 4), 90, sampling=sampling).wait() for _ in range(2))
    crowd = [ask(engine, tokens(250, seed), 90, sampling=sampling) for seed in (4, 5, 6)]
    assert (cold.last.cached_tokens, warm.last.cached_tokens) == (0, 192)
    assert cold.ids == warm.ids == crowd[0].wait().ids != crowd[1].wait().ids
    assert len(crowd[2].wait().ids) == 90


def test_prompt_logprobs_across_chunks_are_those_of_transformers(engine, folder):
    prompt = tokens(300, 7)
    expected = reference_logits(folder, prompt, torch.float32).log_softmax(1)
    for _ in ("cold", "cached"):
        scores = ask(engine, prompt, 1, prompt_logprobs=2).last.prompt_logprobs
        for score, token, row in zip(scores, prompt[1:], expected[:-1], strict=True):
            ids = [token, *row.topk(2).indices.tolist()]
            assert score.logprobs == pytest.approx({index: row[index].item() for index in ids}, abs=2e-4)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("hybrid"), "qwen3_next")


def hybrid_engine(folder, slots):
    model = describe(checkpoint := Checkpoint.open(folder))
    size_gb = model.cache_sizes(torch.float32, 512).budget_bytes(8 * slots, slots) / 1e9
    options = BackendOptions(backend="torch", dtype="float32", max_model_len=512, kv_cache_gb=size_gb)
    return Engine(open_backend(checkpoint, model, options))


def test_a_turn_from_a_snapshot_of_recurrent_state_gives_cold_logits(hybrid):
    engine, prompt = hybrid_engine(hybrid, slots=8), tokens(340, 0)
    assert checked_turn(engine, hybrid, prompt).last.cached_tokens == 0
    assert checked_turn(engine, hybrid, prompt[:-4] + tokens(65, 1)).last.cached_tokens == 320
    chunk_end = 300 - 300 % engine.backend.info.prefill_tokens
    assert checked_turn(engine, hybrid, prompt[:300] + tokens(30, 2)).last.cached_tokens == chunk_end
    assert checked_turn(engine, hybrid, prompt[:150] + tokens(60, 3)).last.cached_tokens == 0
    assert checked_turn(engine, hybrid, prompt[:128] + tokens(1, 4)).last.cached_tokens == 128


# With so many heads, no two of Qwen4's groups tie with a score of zero.
COMPRESSING = {"v4": write_deepseek_v4, "qwen4": lambda at: write_checkpoint(at, "qwen4_exp", indexer_n_heads=24)}


@pytest.mark.slow
@pytest.mark.parametrize("family", COMPRESSING)
def test_compressors_give_cold_logits_through_forks_batches_a_cancellation_and_preemptions(tmp_path, family):
    """The prompts fork inside the compressors' groups. Each fits two pages, and its answer then needs a third."""
    model = describe(checkpoint := Checkpoint.open(COMPRESSING[family](tmp_path)))
    size_gb = model.cache_sizes(torch.float32, 264).for_batches(64).budget_bytes(11, 32) / 1e9
    options = BackendOptions(
        backend="torch", dtype="float32", max_model_len=264, kv_cache_gb=size_gb, performance_mode="throughput"
    )
    start = tokens(160, 0)
    texts = [(start[: 129 + 3 * seed] + tokens(264, seed))[:264] for seed in range(1, 11)]
    with closing(Engine(open_backend(checkpoint, model, options))) as engine:
        for pool in engine.backend.network.pools.values():
            pool.fill_(torch.nan)
        logits = torch.zeros(len(texts), 54, 320, device=engine.backend.device)
        ask(engine, start, 1).wait()
        answers = [
            ask(engine, text[:210], forced=text[210:], logits=own) for text, own in zip(texts, logits, strict=True)
        ]
        answers[0].wait_for_start().ticket.cancel()
        assert [(answer.last.error, answer.last.cached_tokens) for answer in answers] == [(None, 128)] * len(texts)
        assert engine.status().preemptions > 0 == engine.status().pages_in_use
    for text, own, answer in zip(texts, logits, answers, strict=True):
        expected = reference_logits(tmp_path, text[:-1], torch.float32)[209:][: len(answer.ids)]
        torch.testing.assert_close(own[: len(answer.ids)].cpu(), expected, atol=5e-4, rtol=0)
