"""The kernel's sampler against its twin on the host, given the very logits that the kernel saw."""

import time
from dataclasses import replace

import pytest
import torch

from monolane.jobs import JobError
from monolane.sampling import Sampling
from tests.support.checkpoints import write_checkpoint
from tests.support.kernel import (
    MACHINES,
    decode,
    finish,
    mask_of,
    new_job,
    open_kernel,
    poison,
    prefilled,
    random_tokens,
    twin,
)

STEPS = 40
SETTINGS = {
    "greedy": Sampling(),
    "temperature": Sampling(temperature=1.3, seed=1),
    "top_k": Sampling(temperature=2.0, top_k=7, seed=2),
    "top_k_of_one": Sampling(temperature=5.0, top_k=1, seed=3),
    "top_k_of_most": Sampling(temperature=9.0, top_k=700, seed=3),
    "top_p": Sampling(temperature=1.5, top_p=0.5, seed=2**64 - 1),
    "min_p": Sampling(temperature=2.0, min_p=0.3, seed=5),
    "all_three": Sampling(temperature=3.0, min_p=0.2, top_k=20, top_p=0.6, seed=6),
    "nearly_greedy": Sampling(temperature=1e-5, top_k=3, top_p=0.9, seed=7),
    "repetition": Sampling(repetition_penalty=0.4),
    "frequency_and_presence": Sampling(temperature=0.5, frequency_penalty=-2.0, presence_penalty=1.5, seed=8),
    "bias_before_penalties": Sampling(logit_bias={3: 30.0, 1002: 28.0}, repetition_penalty=2.0, frequency_penalty=2.0),
}


@pytest.fixture(scope="module", params=MACHINES)
def backend(request, tmp_path_factory):
    vocab = 1003 if request.param.startswith("sim") else 50_003
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), vocab_size=vocab, num_hidden_layers=1)
    return open_kernel(folder, request.param, sms=3)


@pytest.fixture
def prompt(backend):
    return random_tokens(backend, 20)


@pytest.fixture
def pages(backend, prompt):
    return prefilled(backend, prompt, 1000)


@pytest.mark.parametrize("name", SETTINGS)
def test_the_kernel_picks_its_twins_token(name, backend, prompt, pages):
    made, logits = decode(backend, prompt, pages, STEPS, SETTINGS[name])
    assert len(made) == STEPS
    assert [token.id for token in made] == twin(prompt, made, logits, SETTINGS[name])


def test_ids_past_the_tokenizer_are_never_chosen(backend, prompt, pages):
    sampling = Sampling(temperature=50.0, logit_bias={900: 100.0}, vocab_limit=301, seed=1)
    made, logits = decode(backend, prompt, pages, STEPS, sampling)
    assert 250 < max(token.id for token in made) < 301
    assert [token.id for token in made] == twin(prompt, made, logits, sampling)


def test_tied_scores_stay_or_go_together(backend, prompt, pages):
    """A huge bias rounds the logits of these tokens to a few values, so the cuts fall among ties."""
    sampling = Sampling(temperature=4.0, top_k=5, top_p=0.8, logit_bias=dict.fromkeys(range(0, 900, 9), 2.0**24))
    for each in (sampling, replace(sampling, temperature=0.0)):
        made, logits = decode(backend, prompt, pages, STEPS, each)
        assert [token.id for token in made] == twin(prompt, made, logits, each)


@pytest.mark.parametrize("top", [0, 1, 20])
def test_logprobs_are_of_the_raw_logits(top, backend, prompt, pages):
    sampling = Sampling(temperature=3.0, logit_bias={5: 4.0}, logprobs=top)
    made, logits = decode(backend, prompt, pages, 6, sampling, forced=[17])
    assert made[0].id == 17
    for token, row in zip(made, logits.double().log_softmax(dim=1), strict=True):
        ids = list(dict.fromkeys([token.id, *row.topk(top).indices.tolist()]))
        assert list(token.logprobs) == ids
        assert list(token.logprobs.values()) == pytest.approx(row[ids].tolist(), abs=2e-5)


def test_a_stop_id_ends_the_launch(backend, prompt, pages):
    stop_ids = frozenset(range(100, 164))
    made, _ = decode(backend, prompt, pages, 9, forced=[1, 2, 163, 4], stop_ids=stop_ids)
    assert [token.id for token in made] == [1, 2, 163]


def test_each_token_obeys_its_own_mask_however_late_that_is(backend, prompt, pages):
    sampling = Sampling(temperature=1.0, top_p=0.9, seed=4)
    masks = [mask_of(backend, random_tokens(backend, 30, seed)) for seed in range(12)]
    made, rows, launches = [], [], backend.kernel.launches
    while len(made) < len(masks):
        tokens = prompt + [token.id for token in made]
        job = new_job(backend, tokens, pages, len(masks) - len(made), sampling, prompt_tokens=len(prompt), masked=True)
        run, before = backend.decode([job]), len(made)
        run.send_mask(0, masks[before])
        while not run.over:
            if fresh := run.read()[0]:
                made += fresh
                if len(made) not in (5, len(masks)):  # the sixth mask comes only once the kernel has given up on it
                    run.send_mask(0, masks[len(made)])
        rows += job.logits[: len(made) - before]
    assert backend.kernel.launches - launches >= 2
    assert [token.id for token in made] == twin(prompt, made, rows, sampling, masks)


def test_a_mask_that_allows_nothing_is_an_error(backend, prompt, pages):
    with pytest.raises(JobError, match="no token is allowed"):
        for _ in range(100):  # on a busy machine even the first mask can be late
            run = backend.decode([new_job(backend, prompt, pages, 4, masked=True)])
            run.send_mask(0, mask_of(backend, []))
            finish(run)


def test_nan_logits_are_an_error_and_the_next_request_is_served(backend, prompt, pages):
    _, expected = decode(backend, prompt, pages, 3)
    poison(backend)
    with pytest.raises(JobError, match="NaN"):
        decode(backend, prompt, pages, 3)
    assert torch.equal(decode(backend, prompt, prefilled(backend, prompt, 1000), 3)[1], expected)


def test_tokens_arrive_while_the_kernel_runs_and_the_host_can_stop_it(backend, prompt):
    run = backend.decode([new_job(backend, prompt, prefilled(backend, prompt, 2000), 2000)])
    deadline_s = time.monotonic() + 30
    while not (first := run.read()[0]):
        assert time.monotonic() < deadline_s
    run.stop()
    assert len(first + finish(run)) < 2000
