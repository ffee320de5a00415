"""Races pass tolerance tests, so these compare bits."""

from unittest.mock import Mock

import pytest
import torch

from monolane.kernel.abi import Pace
from monolane.sampling import Sampling
from tests.support.checkpoints import write_checkpoint
from tests.support.kernel import MACHINES, decode, finish, new_job, open_kernel, prefilled, random_tokens

SAMPLING = Sampling(temperature=0.9, top_k=40, top_p=0.9, repetition_penalty=1.2, frequency_penalty=0.3, seed=3)
CONTEXT = 509  # the answer crosses into a new page and a second split
PACES = (Pace(0, 0), Pace(30_000, 10_000), Pace(1_000_000, 1_000_000))


@pytest.fixture(scope="module", params=MACHINES)
def backend(request, tmp_path_factory):
    """On the GPU the model is wide enough to give every SM work in every phase."""
    wide = {"hidden_size": 2112, "intermediate_size": 4224, "num_attention_heads": 32, "vocab_size": 4300}
    settings = wide if request.param == "cuda" else {}
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), head_dim=64, **settings)
    return open_kernel(folder, request.param, shared_kb=80)


@pytest.mark.slow
def test_a_hundred_runs_give_the_same_bits_wherever_they_stop_and_however_they_are_paced(backend, monkeypatch):
    """In the simulator each launch has a schedule of its own."""
    prompt, steps = random_tokens(backend, CONTEXT), 6 if backend.info.name == "sim" else 40
    pages = prefilled(backend, prompt, steps)
    expected, expected_logits = decode(backend, prompt, pages, steps, SAMPLING)
    for attempt in range(100):
        pace = PACES[attempt % len(PACES)]
        monkeypatch.setattr("monolane.kernel.launch.pace_launch", Mock(return_value=(pace, steps)))
        first, logits = decode(backend, prompt, pages, attempt % steps + 1, SAMPLING)
        rest = []
        if len(first) < steps:
            tokens = prompt + [token.id for token in first]
            rest, more = decode(backend, tokens, pages, steps - len(first), SAMPLING, prompt_tokens=CONTEXT)
            logits = torch.cat((logits, more))
        assert first + rest == expected
        assert torch.equal(logits, expected_logits)


def test_an_answer_that_the_host_interrupts_goes_on_with_the_same_bits(backend):
    prompt, steps = random_tokens(backend, CONTEXT), 24
    pages = prefilled(backend, prompt, steps)
    expected, expected_logits = decode(backend, prompt, pages, steps, SAMPLING)
    made, rows, launches = [], [], backend.kernel.launches
    while len(made) < steps:
        tokens = prompt + [token.id for token in made]
        job = new_job(backend, tokens, pages, steps - len(made), SAMPLING, prompt_tokens=CONTEXT)
        run = backend.decode([job])
        run.stop()
        fresh = finish(run)
        made += fresh
        rows += job.logits[: len(fresh)]
    assert backend.kernel.launches - launches > 1
    assert made == expected
    assert torch.equal(torch.stack(rows), expected_logits)


def test_a_profile_covers_every_phase_and_changes_no_bit(backend):
    prompt = random_tokens(backend, CONTEXT)
    pages = prefilled(backend, prompt, 8)
    _, expected = decode(backend, prompt, pages, 8)
    with backend.profile() as profile:
        _, logits = decode(backend, prompt, pages, 8)
    assert torch.equal(logits, expected)
    assert [phase.name for phase in profile.phases if phase.wait_us + phase.work_us > 0] == [
        *("embedding", "qkv", "attention", "merge", "out", "gate_up", "down", "head", "sampler")
    ]
