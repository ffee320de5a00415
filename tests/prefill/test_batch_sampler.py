"""Against the host's sampler, which `test_sampler.py` checks against the definitions."""

import math
import random

import pytest
import torch

from monolane.jobs import Job
from monolane.prefill.batch_sampler import INVALID_LOGITS, NOTHING_ALLOWED, BatchSampler
from monolane.prefill.sampler import sample
from monolane.sampling import BAN, Sampling
from tests.prefill.test_sampler import mask_of

VOCAB = 203
CHOICES = {
    "temperature": [0.7, 1.5, 1e-5],
    "top_k": [1, 5],
    "top_p": [0.9, 0.3, 1e-3],
    "min_p": [0.1, 1.0],
    "repetition_penalty": [1.8, 0.5],
    "frequency_penalty": [0.7],
    "presence_penalty": [-1.5],
    "logit_bias": [{3: 4.0, 8: BAN}],
    "vocab_limit": [100],
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


def job_of(sampling, tokens=(1,), prompt_tokens=1):
    return Job(tokens=tokens, prompt_tokens=prompt_tokens, pages=(), max_tokens=99, sampling=sampling)


@pytest.mark.parametrize("seed", range(12))
def test_each_row_gets_the_token_that_the_host_would_pick(device, seed):
    rng, jobs = random.Random(seed), []
    names = rng.sample(list(CHOICES), min(seed, len(CHOICES)))
    for _ in range(16):
        settings = {name: rng.choice(CHOICES[name]) for name in names if rng.random() < 0.6}
        tokens = rng.choices(range(VOCAB), k=rng.randint(20, 60))
        jobs.append(job_of(Sampling(seed=rng.getrandbits(64), **settings), tokens, 20))
    sampler, generator = BatchSampler(jobs, VOCAB, device), torch.Generator().manual_seed(seed)
    favourites = 2 * torch.randn(16, VOCAB, generator=generator)  # so that tokens repeat
    for step in range(20):
        logits = (favourites + torch.randn(16, VOCAB, generator=generator)).bfloat16().float()  # with ties
        masks = {row: mask_of(rng.sample(range(VOCAB), 30), VOCAB) for row in rng.sample(range(16), step % 3)}
        expected = [sample(logits[row], job.sampling, job.tokens, 20, masks.get(row)) for row, job in enumerate(jobs)]
        given = logits.to(device, copy=True)
        assert sampler.sample(given, [len(job.tokens) for job in jobs], masks).tolist() == expected
        assert torch.equal(given.cpu(), logits)
        sampler.accept(torch.tensor(expected, device=device))
        for job, token in zip(jobs, expected, strict=True):
            job.tokens.append(token)


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(temperature=1e-5, top_p=0.5)])
def test_a_row_that_has_no_token_says_why_and_the_others_are_untouched(device, sampling):
    logits = torch.zeros(5, VOCAB, device=device)
    logits[0, 7], logits[1, 7], logits[3, 9], logits[4, 11] = math.nan, math.inf, 50, 1e38
    sampler = BatchSampler([job_of(sampling)] * 5, VOCAB, device)
    tokens = sampler.sample(logits, [1] * 5, {0: mask_of([1], VOCAB), 2: mask_of([], VOCAB)})
    assert tokens.tolist() == [INVALID_LOGITS, INVALID_LOGITS, NOTHING_ALLOWED, 9, 11]
