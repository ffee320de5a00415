"""Decoding by the batched forward, in FP32, against the same requests one at a time."""

import math
import random

import pytest
import torch

from monolane import LLM, MonolaneError, SamplingParams
from monolane.backends.protocol import Backend
from monolane.engine.pacing import Pacer
from monolane.jobs import Chunk, Job, JobError
from monolane.sampling import Sampling
from tests.backends.torch_rig import load
from tests.prefill.test_sampler import mask_of
from tests.support.checkpoints import reference_logits, write_checkpoint
from tests.support.kernel import BACKENDS, finish_all

SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.9, "top_p": 0.8, "logprobs": 3},
    {"temperature": 1.2, "top_k": 9, "repetition_penalty": 1.4, "frequency_penalty": 0.6, "logprobs": 0},
    {"temperature": 0, "presence_penalty": 1.0, "logit_bias": {5: 3.0}, "stop_token_ids": [5], "min_tokens": 4},
]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("hybrid"), "qwen3_next")


@pytest.fixture
def batch_sizes(monkeypatch):
    """Of the batched runs, which are made however slow they are here."""
    sizes, decode_batch = [], Backend.decode_batch
    monkeypatch.setattr(Backend, "decode_batch", lambda self, jobs: sizes.append(len(jobs)) or decode_batch(self, jobs))
    monkeypatch.setattr(Pacer, "_batch_is_faster", lambda *_: True)
    monkeypatch.setattr("monolane.engine.pacing._STREAM_SHARE", 0.0)  # so that none ends before the last has joined
    return sizes


def prompts(count):
    return [random.Random(seed).choices(range(320), k=5 + 6 * seed) for seed in range(count)]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_crowd_gets_the_tokens_and_logprobs_of_requests_that_run_alone(hybrid, batch_sizes, ranks):
    if ranks > torch.cuda.device_count() > 0:
        pytest.skip("the torch backend would need two GPUs, or none")
    params = [SamplingParams(max_tokens=36, ignore_eos=True, seed=seed, **SETTINGS[seed % 4]) for seed in range(12)]
    options = {"kv_cache_gb": 0.02, "prefix_cache": False, "tensor_parallel_size": ranks}
    with LLM(hybrid, "torch", "float32", 256, performance_mode="throughput", **options) as llm:
        alone = [llm.generate(*pair) for pair in zip(prompts(12), params, strict=True)]
        assert batch_sizes == []
        together = llm.generate(prompts(12), params)
    assert min(batch_sizes) > 8
    for ours, theirs in zip(together, alone, strict=True):
        assert (ours.token_ids, ours.finish_reason) == (theirs.token_ids, theirs.finish_reason)
        assert (ours.logprobs or []) == [pytest.approx(row, abs=1e-3) for row in theirs.logprobs or []]


@pytest.mark.parametrize("mode", ["balanced", "interactivity"])
def test_no_other_mode_makes_batches(hybrid, batch_sizes, mode):
    with LLM(hybrid, "torch", "float32", 256, kv_cache_gb=0.02, performance_mode=mode) as llm:
        outputs = llm.generate([[1]] * 10, SamplingParams(max_tokens=3, ignore_eos=True))
    assert ([len(output.token_ids) for output in outputs], batch_sizes) == ([3] * 10, [])


def test_an_unknown_mode_is_refused(hybrid):
    with pytest.raises(MonolaneError, match="performance_mode must be one of balanced, interactivity, throughput"):
        LLM(hybrid, performance_mode="fast")


def jobs_for(backend, *fields, max_tokens=4):
    """A prefilled job for each set of fields, with a page and slots of its own."""
    jobs = [
        Job(
            tokens=prompt,
            prompt_tokens=len(prompt),
            pages=[[2 * row, 2 * row + 1]],
            slots=(2 * row, 2 * row + 1),
            max_tokens=max_tokens,
            **{"sampling": Sampling()} | fields[row],
        )
        for row, prompt in enumerate(prompts(len(fields)))
    ]
    backend.prefill([Chunk(job.tokens[:-1], 0, job.pages, job.slots) for job in jobs])
    return jobs


def after(job, tokens, **changes):
    return Job(**vars(job) | {"tokens": [*job.tokens, *(token.id for token in tokens)]} | changes)


def test_a_job_whose_mask_is_late_ends_the_run_and_takes_its_step_again(hybrid):
    backend = load(hybrid, max_model_len=256, kv_cache_gb=0.02)
    logits = torch.empty(2, 320, device=backend.device)
    free, masked = jobs_for(backend, {}, {"masked": True})
    run = backend.decode_batch([free, masked])
    run.send_mask(1, mask_of([77], 320))
    made = finish_all(run)
    assert (len(made[0]), [token.id for token in made[1]]) == (2, [77])
    resumed = after(masked, made[1], masked=False, forced=[9, 10], max_tokens=2, logits=logits)
    assert [token.id for token in finish_all(backend.decode_batch([after(free, made[0]), resumed]))[1]] == [9, 10]
    expected = reference_logits(hybrid, [*resumed.tokens, 9], torch.float32)[-2:]
    torch.testing.assert_close(logits.cpu(), expected, atol=2e-4, rtol=0)


def test_a_step_that_was_queued_behind_a_stop_token_leaves_no_trace(hybrid):
    backend = load(hybrid, max_model_len=256, kv_cache_gb=0.02)
    penalised = {"sampling": Sampling(frequency_penalty=5.0)}
    watched = jobs_for(backend, penalised, {"sampling": Sampling(logprobs=0)}, max_tokens=8)  # it waits for each step
    whole = [[token.id for token in tokens] for tokens in finish_all(backend.decode_batch(watched))]
    stopping, other = jobs_for(backend, penalised | {"stop_ids": [whole[0][2]]}, {}, max_tokens=8)
    first = finish_all(backend.decode_batch([stopping, other]))
    (rest,) = finish_all(backend.decode_batch([after(other, first[1], max_tokens=5)]))
    assert [[token.id for token in tokens] for tokens in (first[0], first[1] + rest)] == [whole[0][:3], whole[1]]


def test_a_job_that_fails_is_named_once_the_others_have_their_tokens(hybrid):
    backend = load(hybrid, max_model_len=256, kv_cache_gb=0.02)
    jobs = jobs_for(backend, {}, {"forced": [3]}, {})
    backend.network.states[0][:, list(jobs[1].slots)] = math.nan
    run = backend.decode_batch(jobs)
    assert (list(map(len, run.read())), run.over) == ([1, 0, 1], False)
    with pytest.raises(JobError, match="NaN") as failure:
        run.read()
    assert (failure.value.job, run.over) == (1, True)


@pytest.mark.parametrize("name", BACKENDS)
def test_sequences_move_between_the_kernel_and_the_batch(hybrid, name):
    with LLM(hybrid, name, max_model_len=256, kv_cache_gb=0.02, speculate="off") as llm:
        backend = llm._pipeline.engine.backend
        jobs, logits = jobs_for(backend, {}, {}, max_tokens=2), torch.empty(6, 320, device=backend.device)
        for step, decode in enumerate((backend.decode, backend.decode_batch, backend.decode)):
            made = finish_all(decode([jobs[0], after(jobs[1], [], logits=logits[2 * step :])]))
            jobs = [after(*pair) for pair in zip(jobs, made, strict=True)]
    exact, rounded = (
        reference_logits(hybrid, jobs[1].tokens[:-1], dtype)[-6:] for dtype in (torch.float32, torch.bfloat16)
    )
    assert (logits.cpu() - exact).norm() <= 1.5 * (rounded - exact).norm()
