"""Qwen4 in the kernel: four streams, indexed attention and the n-gram layer."""

from functools import partial

import pytest
import torch

from monolane.backends.startup_check import StartupCheck
from monolane.checkpoint.folder import Checkpoint
from tests.support.checkpoints import write_checkpoint
from tests.support.kernel import (
    MACHINES,
    assert_within_the_bound,
    decode,
    finish_all,
    forced,
    free_pages,
    new_job,
    open_kernel,
    prefilled,
    random_tokens,
)
from tests.support.qwen4 import write_release

pytestmark = pytest.mark.slow
SLOTS = (1, 0)
BUDGET = 128  # with the unfinished group, a query's keys are up to three splits


@pytest.fixture(scope="module", params=MACHINES)
def machine(request):
    return request.param


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return Checkpoint.open(write_checkpoint(folder, "qwen4_exp", indexer_budget=BUDGET, head_dim=64))


@pytest.fixture(scope="module")
def backend(checkpoint, machine):
    return open_kernel(checkpoint, machine)


@pytest.mark.parametrize("context", [1, BUDGET - 6, 1100])
def test_the_logits_are_within_the_bound(context, checkpoint, backend):
    assert_within_the_bound(checkpoint, backend, context, 20 if backend.info.name == "sim" else 300, slots=SLOTS)


def test_it_passes_the_start_up_check_that_several_gpus_get(backend):
    launch = partial(backend.kernel.launch, backend._weights)
    assert StartupCheck(backend.network, backend.dtype, launch).fault() is None


def test_concurrent_jobs_have_the_bits_of_lone_ones(backend):
    texts, free = [random_tokens(backend, length, length) for length in (7, 70, BUDGET + 6, 300)], free_pages(backend)
    texts[1][-5] = texts[0][1] = 7  # which ends an n-gram
    slots = [(2 * job, 2 * job + 1) for job in range(len(texts))]

    def ready():
        own = {pool: list(pages) for pool, pages in free.items()}
        return zip(
            texts,
            [prefilled(backend, text[:-6], 6, own, each) for text, each in zip(texts, slots, strict=True)],
            slots,
            strict=True,
        )

    alone = [forced(backend, text, pages, 6, slots=own) for text, pages, own in ready()]
    jobs = [new_job(backend, text[:-6], pages, 6, forced=text[-6:], slots=own) for text, pages, own in ready()]
    finish_all(backend.decode(jobs))
    assert all(torch.equal(job.logits, logits) for job, logits in zip(jobs, alone, strict=True))


@pytest.mark.parametrize("period", [48, 90])
def test_drafts_change_no_bit(period, backend):
    """Some are rejected. The shorter text crosses the indexer's budget."""
    tokens = random_tokens(backend, period) * 3
    tokens[-11] = 7

    def run(speculate):
        pages = prefilled(backend, tokens[:-24], 24, slots=SLOTS)
        return decode(backend, tokens[:-24], pages, 24, forced=tokens[-24:], speculate=speculate, slots=SLOTS)

    (made, drafted), (_, plain) = run(True), run(False)
    assert 8 < sum(token.accepted for token in made) < 22
    assert torch.equal(drafted, plain)


@pytest.mark.parametrize(
    ("coding", "ranks", "settings"),
    [
        ("fp8", 2, {"ple_layer_ids": [1], "num_attention_heads": 24, "head_dim": 48, "partial_rotary_factor": 1 / 3}),
        pytest.param(
            "nvfp4",
            1,
            {"num_attention_heads": 40, "indexer_n_heads": 16, "indexer_head_dim": 256, "indexer_compress_ratio": 2},
            marks=pytest.mark.more_builds,
        ),
    ],
)
def test_quantised_releases_and_ranks_are_within_the_bound(machine, tmp_path, coding, ranks, settings):
    """The first has Flash-Next's 12 heads to a KV head, and the second more than a tile has rows."""
    checkpoint = Checkpoint.open(write_release(tmp_path, coding, **settings))
    backend = open_kernel(checkpoint, machine, ranks=ranks)
    assert_within_the_bound(checkpoint, backend, 20, 16, slots=SLOTS)
    tokens = random_tokens(backend, 30) * 2
    runs = [
        forced(backend, tokens, prefilled(backend, tokens[:-8], 8, slots=SLOTS), 8, slots=SLOTS, speculate=drafts)
        for drafts in (True, False)
    ]
    assert torch.equal(*runs)
