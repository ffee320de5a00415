import math
import random
from collections import Counter

import numpy as np
import pytest
import torch

from monolane.prefill.sampler import SamplingError, gumbel_noise, sample
from monolane.sampling import Sampling


def probabilities(logits, sampling, tokens, prompt_tokens, allowed):
    """vLLM's order, token by token in double precision: each filter sees the distribution that the last one left."""
    scores, answer = {}, Counter(tokens[prompt_tokens:])
    for token in allowed:
        score = logits[token] + sampling.logit_bias.get(token, 0)
        if token in tokens:
            score *= 1 / sampling.repetition_penalty if score > 0 else sampling.repetition_penalty
        scores[token] = (
            score - sampling.frequency_penalty * answer[token] - sampling.presence_penalty * (token in answer)
        )
    if sampling.temperature == 0:
        return {max(scores, key=scores.get): 1.0}

    def normalised(weights):
        return {token: weight / sum(weights.values()) for token, weight in weights.items()}

    shares = normalised({token: math.exp(score / sampling.temperature) for token, score in scores.items()})
    shares = {token: share for token, share in shares.items() if share >= sampling.min_p * max(shares.values())}
    shares = normalised({t: shares[t] for t in sorted(shares, key=shares.get, reverse=True)[: sampling.top_k or None]})
    nucleus = {}
    for token, share in shares.items():
        if sampling.top_p == 1 or sum(nucleus.values()) < sampling.top_p:
            nucleus[token] = share
    return normalised(nucleus)


def noise(seed, position, token):
    """The generator in Python's own integers."""

    def mix(z):
        z %= 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    golden = 0x9E3779B97F4A7C15
    assert mix(golden) == 0xE220A8397B1DCDAF  # SplitMix64's first output from the seed 0
    bits = mix(mix(mix(seed) + golden * position) + golden * (token + 1))
    return -math.log(-math.log1p(-min(float(np.float32(bits >> 24 | 1)) / 2**40, 1 - 2**-24)))


def mask_of(allowed, vocab):
    words = [sum(1 << token % 32 for token in allowed if token // 32 == word) for word in range(-(-vocab // 32))]
    return np.array(words, dtype=np.uint32).view(np.int32)


@pytest.mark.parametrize(("seed", "position"), [(0, 0), (1, 150_000), (2**64 - 1, 7)])
def test_noise_follows_the_kernels_formula(seed, position):
    ids = np.array([*range(200), 151_935])
    assert gumbel_noise(seed, position, ids) == pytest.approx([noise(seed, position, int(i)) for i in ids], abs=2e-6)


def test_every_mix_of_options_picks_the_token_that_vllms_order_implies():
    rng = random.Random(0)
    for _ in range(1000):
        logits = torch.tensor([rng.gauss(0, 2) for _ in range(70)])
        tokens = rng.choices(range(70), k=60)
        allowed = rng.choice([range(70), rng.sample(range(70), 20)])
        sampling = Sampling(
            logit_bias=rng.choice([{}, {token: rng.uniform(-4, 4) for token in rng.sample(range(70), 30)}]),
            repetition_penalty=rng.choice([1.0, 0.6, 1.8]),
            frequency_penalty=rng.choice([0.0, -2.0, 2.0]),
            presence_penalty=rng.choice([0.0, -1.0, 1.5]),
            temperature=rng.choice([0.0, 0.5, 1.0, 3.0]),
            min_p=rng.choice([0.0, 0.2, 1.0]),
            top_k=rng.choice([0, 1, 5, 30, 500]),
            top_p=rng.choice([1.0, 0.9, 0.5, 1e-9]),
            seed=rng.getrandbits(64),
        )
        shares = probabilities(logits.tolist(), sampling, tokens, 25, allowed)
        expected = max(shares, key=lambda token: math.log(shares[token]) + noise(sampling.seed, 60, token))
        before = logits.clone()
        assert sample(logits, sampling, tokens, 25, None if len(allowed) == 70 else mask_of(allowed, 70)) == expected
        assert torch.equal(logits, before)


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_tokens_come_as_often_as_their_probabilities_say(varied):
    logits, draws = torch.linspace(2, -2, 12), 6000
    settings = {"temperature": 1.3, "top_k": 10, "top_p": 0.93}
    shares = probabilities(logits.tolist(), Sampling(**settings), [], 0, range(12))
    cases = [(draw, 1) if varied == "seed" else (1, draw) for draw in range(draws)]
    counts = Counter(sample(logits, Sampling(**settings, seed=seed), range(end), 0, None) for seed, end in cases)
    assert counts.keys() == shares.keys()
    assert len(shares) == 8
    chi_squared = sum((counts[token] - draws * share) ** 2 / (draws * share) for token, share in shares.items())
    assert chi_squared < 24.3  # the 99.9th percentile at seven degrees of freedom


@pytest.mark.parametrize("limit", [{"top_k": 1}, {"top_p": 0.01}, {"min_p": 1.0}])
def test_ties_are_kept_together_and_greedy_takes_the_lowest_id(limit):
    logits = torch.tensor([0.0, 3.0, 1.0, 3.0])
    assert {sample(logits, Sampling(temperature=1.0, seed=seed, **limit), [0], 1, None) for seed in range(30)} == {1, 3}
    assert sample(logits, Sampling(**limit), [0], 1, None) == 1


@pytest.mark.parametrize("temperature", [0.0, 1e-5, 1.0])
def test_logits_that_allow_no_choice_are_an_error(temperature):
    sampling = Sampling(temperature=temperature, top_p=0.5)
    for value in (math.nan, math.inf):
        with pytest.raises(SamplingError, match="NaN"):
            sample(torch.tensor([1.0, value]), sampling, [0], 1, mask_of([0], 2))
    with pytest.raises(SamplingError, match="no token"):
        sample(torch.tensor([1.0, -math.inf]), sampling, [0], 1, mask_of([1], 2))
    assert sample(torch.tensor([-math.inf, -30.0]), sampling, [0], 1, None) == 1
