"""Learned drafters in the kernel change no bit of an answer. tests/check holds their own logits to the oracles."""

import math
import random

import pytest
import torch

from monolane.jobs import Acceptance
from monolane.kernel.drafts import DraftCosts
from monolane.sampling import Sampling
from tests.support.checkpoints import write_checkpoint
from tests.support.drafters import add_mtp, write_drafter, write_with_streams
from tests.support.kernel import (
    MACHINES,
    decode,
    finish_all,
    free_pages,
    mask_of,
    new_job,
    open_kernel,
    poison,
    prefilled,
    random_tokens,
)

# A model, its drafter unless that goes with its streams, and the ranks.
CASES = {
    "mtp": ("qwen3_next", "mtp", 1),
    "dflash2": ("qwen3", "dflash2", 1),
    "dspark_on_two_ranks": pytest.param(("llama", "dspark", 2), marks=pytest.mark.slow),
    "mtp_on_two_ranks": pytest.param(("qwen3_5", "mtp", 2), marks=pytest.mark.slow),
    "dflash2_on_two_ranks": pytest.param(("qwen3_moe", "dflash2", 2), marks=pytest.mark.slow),
    "qwen4": pytest.param(("qwen4", None, 1), marks=pytest.mark.slow),
    "v4_mtp": pytest.param(("v4_mtp", None, 1), marks=pytest.mark.more_builds),
    "v4_dspark": pytest.param(("v4_dspark", None, 1), marks=pytest.mark.more_builds),
}
SLOTS = (1, 0)
# Among a few tokens, and with the same noise, even a random drafter is often right.
FEW = dict.fromkeys((3, 77, 200), 300.0)
SETTINGS = {
    "greedy": Sampling(logit_bias=FEW),
    "seeded": Sampling(logit_bias=FEW, temperature=5.0, top_k=3, top_p=0.9, seed=5, logprobs=2, presence_penalty=0.5),
}


@pytest.fixture(scope="module", params=MACHINES)
def machine(request):
    return request.param


@pytest.fixture(scope="module", params=CASES.values(), ids=CASES)
def backend(request, machine, tmp_path_factory):
    family, kind, ranks = request.param
    if kind is None:
        return open_kernel(write_with_streams(tmp_path_factory.mktemp("model"), family), machine, drafter="mtp")
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), family)
    drafter = kind if kind == "mtp" and add_mtp(folder) else write_drafter(folder, kind)
    return open_kernel(folder, machine, drafter=drafter, ranks=ranks)


@pytest.fixture
def cheap_drafts(monkeypatch):
    """Beside a tiny model a drafter is too dear ever to be used."""
    monkeypatch.setattr(DraftCosts, "relative", lambda costs: [1 + 0.02 * count for count in range(costs.most + 1)])
    monkeypatch.setattr(DraftCosts, "worth", lambda costs, job: float(job.speculate))


def answer(backend, prompt, count, *args, **options):
    """The tokens, their logits, and the logits that the memory which they leave gives for one more."""
    poison(backend)
    pages = prefilled(backend, prompt, count + 1, slots=SLOTS)
    made, logits = decode(backend, prompt, pages, count, *args, slots=SLOTS, **options)
    _, after = decode(backend, prompt + [token.id for token in made], pages, 1, slots=SLOTS)
    return made, torch.cat((logits, after))


def drafts_of_each_pass(made):
    return [token.drafted for token in made if not token.accepted]


@pytest.mark.parametrize("name", SETTINGS)
def test_drafts_change_nothing(name, backend, cheap_drafts):
    prompt = random_tokens(backend, 57)
    plain, plain_logits = answer(backend, prompt, 14, SETTINGS[name])
    made, logits = answer(backend, prompt, 14, SETTINGS[name], speculate=True)
    assert made == plain
    assert torch.equal(logits, plain_logits)
    drafted, accepted = sum(token.drafted for token in made), sum(token.accepted for token in made)
    assert accepted < drafted if name == "greedy" else accepted > 0
    assert not any(token.drafted for token in plain)


def test_a_dictated_acceptance_gives_so_many_tokens_a_pass_and_the_logits_of_plain_decoding(backend):
    prompt = random_tokens(backend, 5)
    made, logits = answer(backend, prompt, 15, speculate=True, dictated_acceptance=2.5)
    assert len(drafts_of_each_pass(made)) == 15 / 2.5
    _, plain_logits = answer(backend, prompt, 15, forced=[token.id for token in made])
    assert torch.equal(logits, plain_logits)


def test_what_the_drafter_remembers_does_not_depend_on_what_was_drafted(backend):
    """An idle drafter lets positions wait, and one that drafts leaves rows of rejected drafts behind."""
    tokens, drafted = random_tokens(backend, 20), []
    for options in ({}, {"speculate": True, "dictated_acceptance": 3}):
        poison(backend)
        pages = prefilled(backend, tokens[:9], 20, slots=SLOTS)
        decode(backend, tokens[:9], pages, 11, forced=tokens[9:], slots=SLOTS, **options)
        logits = torch.full((4, 7, backend.info.vocab), math.nan, device=backend.device)
        decode(backend, tokens, pages, 4, slots=SLOTS, speculate=True, dictated_acceptance=4, draft_logits=logits)
        drafted.append(logits[0, :2])
    assert drafted[0].isfinite().all()
    assert torch.equal(*drafted)


def test_a_request_does_not_depend_on_its_neighbours(backend, cheap_drafts):
    def start(speculating):
        free, jobs = free_pages(backend), []
        for length, slots, speculate in zip((70, 3), (SLOTS, (2, 3)), speculating, strict=True):
            prompt = random_tokens(backend, length, length)
            pages = prefilled(backend, prompt, 8, free, slots)
            jobs.append(new_job(backend, prompt, pages, 8, SETTINGS["seeded"], slots=slots, speculate=speculate))
        return jobs

    alone = start((False, False))
    expected = [finish_all(backend.decode([job]))[0] for job in alone]
    for speculating in ((True, True), (False, True)):
        together = start(speculating)
        made = finish_all(backend.decode(together))
        assert [any(token.drafted for token in tokens) for tokens in made] == list(speculating)
        for tokens, job, plain, plain_job in zip(made, together, expected, alone, strict=True):
            assert tokens == plain[: len(tokens)]
            assert torch.equal(job.logits[: len(tokens)], plain_job.logits[: len(tokens)])


def test_each_draft_waits_for_its_own_mask(backend, cheap_drafts, monkeypatch):
    monkeypatch.setattr("monolane.kernel.launch._MASK_PATIENCE_NS", 5 * 10**9)
    prompt, count = random_tokens(backend, 9), 12
    masks = [mask_of(backend, random.Random(seed).sample(sorted(FEW), 2)) for seed in range(count)]

    def masked(speculate):
        made, pages = [], prefilled(backend, prompt, count, slots=SLOTS)
        while len(made) < count:
            tokens, options = prompt + [token.id for token in made], {"masked": True, "speculate": speculate}
            job = new_job(
                backend, tokens, pages, count - len(made), SETTINGS["seeded"], prompt_tokens=9, **options, slots=SLOTS
            )
            run = backend.decode([job])
            run.send_mask(0, masks[len(made)])
            while not run.over:
                if fresh := run.read()[0]:
                    made += fresh
                    if len(made) < count:
                        run.send_mask(0, masks[len(made)])
        return made

    made = masked(speculate=True)
    assert made == masked(speculate=False)
    assert any(token.accepted for token in made)


def test_drafts_stop_while_they_fail_but_for_a_probe(backend, monkeypatch):
    monkeypatch.setattr(DraftCosts, "relative", lambda costs: [1 + 0.3 * count for count in range(costs.most + 1)])
    tokens = random.Random(0).sample(range(300), 40)
    made, _ = answer(backend, tokens[:20], 20, forced=tokens[20:], speculate=True, acceptance=Acceptance(0.9, 2))
    counts = drafts_of_each_pass(made)
    assert counts[1] > 2
    assert counts[1:8] == sorted(counts[1:8], reverse=True)
    assert sum(counts[8:]) == 1


def test_a_long_match_is_looked_up_in_place_of_learned_drafts(backend):
    prompt = random.Random(0).sample(range(300), 40)
    made, _ = answer(backend, prompt + prompt[:20], 17, forced=prompt[20:], speculate=True)
    assert drafts_of_each_pass(made) == [0, 7, 7]


def test_a_short_match_is_looked_up_only_while_learned_drafts_do_not_pay(backend, monkeypatch):
    if backend.network.states or any(stage.block.choices() for stage in backend.plan.model.stages):
        pytest.skip("its wide passes cost too much for any short match")
    monkeypatch.setattr(DraftCosts, "relative", lambda costs: [1 + 0.3 * count for count in range(costs.most + 1)])
    prompt = random.Random(0).sample(range(300), 40)

    def accepted(rate):
        made, _ = answer(backend, prompt, 10, forced=prompt[10:20], speculate=True, acceptance=Acceptance(rate, 16))
        return sum(token.accepted for token in made)

    assert (accepted(0.0), accepted(1.0)) == (6, 0)


def test_a_damaged_drafter_changes_only_the_speed(backend, cheap_drafts):
    prompt = random_tokens(backend, 9)
    plain, _ = answer(backend, prompt, 6)
    gains = backend.network.weights[0][len(backend.plan.model.stages) + 3].vectors
    role, before = next((role, values.clone()) for role, values in gains.items())
    gains[role].fill_(math.nan)
    try:
        made, _ = answer(backend, prompt, 6, speculate=True)
    finally:
        gains[role].copy_(before)
    assert made == plain
    assert any(token.drafted for token in made)
