"""Drafts and neighbours share a pass with a token, and must not change one bit of it."""

import math
import random

import pytest
import torch

from monolane.jobs import JobError
from monolane.sampling import Sampling
from tests.support.checkpoints import write_checkpoint
from tests.support.kernel import MACHINES, decode, finish_all, free_pages, new_job, open_kernel, poison, prefilled

MODELS = {
    "qwen3": {"head_dim": 128, "num_attention_heads": 5, "num_key_value_heads": 1, "hidden_size": 80},  # two sweeps
    "mistral": {"head_dim": 64, "sliding_window": 100, "intermediate_size": 4144, "num_hidden_layers": 1},
}
# A bias towards a few tokens makes a random model repeat itself, so that some drafts are right and some wrong.
FEW = dict.fromkeys((3, 77, 200), 30.0)
SETTINGS = {
    "greedy": Sampling(logit_bias=FEW),
    "seeded": Sampling(logit_bias=FEW, temperature=0.8, top_k=2, top_p=0.9, seed=5, logprobs=2),
    "repetition_rewarded": Sampling(logit_bias=FEW, frequency_penalty=-2.0),
    "repetition_punished": Sampling(logit_bias=FEW, frequency_penalty=2.0, presence_penalty=1, repetition_penalty=1.1),
}


@pytest.fixture(scope="module", params=MACHINES)
def machine(request):
    return request.param


@pytest.fixture(scope="module", params=MODELS)
def backend(request, machine, tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), request.param, **MODELS[request.param])
    return open_kernel(folder, machine, shared_kb=96)


@pytest.fixture
def embedding(backend):
    """The table, which a test may damage."""
    table = backend.network.weights[0][0].matrices["table"]
    before = table.tiles.clone()
    yield table
    table.tiles.copy_(before)


def with_and_without(backend, prompt, count, *args, **options):
    """Returns the speculated tokens, after checking that they, their logits and their keys are the plain ones."""
    results = []
    for speculate in (False, True):
        poison(backend)
        pages = prefilled(backend, prompt, count + 1)
        made, logits = decode(backend, prompt, pages, count, *args, speculate=speculate, **options)
        tokens = prompt + [token.id for token in made]
        results.append((made, logits, decode(backend, tokens, pages, 1)[1]))
    (plain, *plain_logits), (speculated, *logits) = results
    assert speculated == plain
    assert all(map(torch.equal, logits, plain_logits))
    assert not any(token.drafted or token.accepted for token in plain)
    return speculated


def lead_tokens(backend):
    """A context that is about to outgrow one split."""
    return 8 * backend.info.capacity.page_tokens - 11


@pytest.mark.parametrize("name", SETTINGS)
def test_speculation_changes_nothing(name, backend):
    prompt = random.Random(2).choices(list(FEW), k=lead_tokens(backend))
    made = with_and_without(backend, prompt, 24, SETTINGS[name])
    assert 0 < sum(token.accepted for token in made) < sum(token.drafted for token in made)


def test_a_copy_of_the_prompt_takes_a_pass_for_eight_tokens(backend):
    prompt = random.Random(0).sample(range(300), 150)
    made = with_and_without(backend, prompt, 3 + 4 * 8 + 5, forced=prompt[20:60])
    assert [token.drafted for token in made if not token.accepted] == [0, 0, 0, 7, 7, 7, 7, 4]


def test_text_with_nothing_to_copy_gets_no_drafts(backend):
    tokens = random.Random(0).sample(range(300), 40)
    assert not any(token.drafted for token in with_and_without(backend, tokens[:30], 10, forced=tokens[30:]))


def test_a_stop_among_accepted_drafts_ends_the_answer_there(backend):
    prompt = random.Random(0).sample(range(300), 50)
    stop_ids = frozenset((prompt[19], prompt[15]))
    made = with_and_without(backend, prompt, 30, forced=prompt[10:40], stop_ids=stop_ids)
    assert [token.id for token in made] == prompt[10:16]


@pytest.mark.parametrize("damage", [math.inf, math.nan])
def test_a_draft_with_a_damaged_embedding_fails_only_an_answer_that_takes_it(damage, backend, embedding):
    prompt = random.Random(0).sample(range(300), 50)
    pages = prefilled(backend, prompt, 8)
    avoiding, taking = [*prompt[10:14], 301, 302, 303], prompt[10:18]
    _, expected = decode(backend, prompt, pages, 7, forced=avoiding)
    embedding.write(torch.tensor(prompt[15:16]), torch.full_like(embedding.read(torch.tensor([0])), damage))
    made, logits = decode(backend, prompt, pages, 7, forced=avoiding, speculate=True)
    assert made[3].drafted == 3
    assert torch.equal(logits, expected)
    with pytest.raises(JobError, match="NaN"):
        decode(backend, prompt, pages, 8, forced=taking, speculate=True)


def neighbours(backend, count):
    """Jobs of different lengths and settings, each on pages of its own."""
    jobs, free = [], free_pages(backend)
    for index in range(count):
        length = (lead_tokens(backend) + 8, 5, 700, 64, 1, 300, 31, 130)[index]
        prompt = random.Random(index).choices(list(FEW), k=length)
        pages = prefilled(backend, prompt, 8, free)
        jobs.append((prompt, pages, 8, list(SETTINGS.values())[index % len(SETTINGS)]))
    return jobs


@pytest.mark.parametrize("count", [2, 3, 8])
def test_a_request_does_not_depend_on_its_neighbours(count, backend):
    jobs = neighbours(backend, count)
    alone = [decode(backend, *job) for job in jobs]
    together = [new_job(backend, *job, speculate=True) for job in jobs]
    made = finish_all(backend.decode(together))
    assert max(map(len, made)) == 8
    for job, tokens, (expected, logits) in zip(together, made, alone, strict=True):
        assert tokens
        assert tokens == expected[: len(tokens)]
        assert torch.equal(job.logits[: len(tokens)], logits[: len(tokens)])


def test_nan_in_one_request_spares_its_neighbour(backend):
    good, bad = neighbours(backend, 2)
    expected, _ = decode(backend, *good)
    (pool,) = backend.network.pools.values()
    pool[:, bad[1][0]] = math.nan
    run, made = backend.decode([new_job(backend, *good), new_job(backend, *bad)]), []
    with pytest.raises(JobError, match="NaN") as caught:
        while not run.over:
            made += run.read()[0]
    assert caught.value.job == 1
    assert made == expected[:1]
