"""Mixtures of experts in the kernel, from checkpoints in their published names and packing."""

import random

import pytest
import torch

from monolane.checkpoint.folder import Checkpoint
from tests.support.checkpoints import write_checkpoint
from tests.support.kernel import (
    MACHINES,
    assert_within_the_bound,
    decode,
    finish_all,
    free_pages,
    new_job,
    open_kernel,
    prefilled,
)
from tests.support.quantized import write_quantized

# Widths that fill no whole group or chunk, so that a chunk of `down` is made of several experts' parts.
CASES = {
    "qwen3_moe": lambda folder: write_checkpoint(
        folder, "qwen3_moe", num_experts=67, num_experts_per_tok=5, moe_intermediate_size=208, norm_topk_prob=False
    ),
    "qwen3_moe_fp8": lambda folder: write_quantized(
        folder, "block-fp8-128", "qwen3_moe", hidden_size=128, num_experts_per_tok=3, moe_intermediate_size=384
    ),
    "gpt_oss": lambda folder: write_quantized(
        folder, "mxfp4", "gpt_oss", hidden_size=96, head_dim=64, num_experts_per_tok=4, intermediate_size=160
    ),
}


@pytest.fixture(scope="module", params=MACHINES)
def machine(request):
    return request.param


@pytest.fixture(scope="module", params=CASES)
def checkpoint(request, tmp_path_factory):
    return Checkpoint.open(CASES[request.param](tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def backend(checkpoint, machine):
    return open_kernel(checkpoint, machine)


def test_the_logits_are_within_the_bound(checkpoint, backend):
    """The positions go from one split to several."""
    positions = 60 if backend.info.name == "sim" else 300
    assert_within_the_bound(checkpoint, backend, 512 - positions // 2, positions)


def test_drafts_report_the_experts_of_single_tokens(backend):
    prompt = random.Random(0).choices(range(300), k=30)
    prompt += prompt[:20]
    pages, reports = prefilled(backend, prompt, 9), []
    for speculate in (True, False):
        with backend.network.recording_routes() as routes:
            made, _ = decode(backend, prompt, pages, 9, forced=prompt[20:29], speculate=speculate)
        assert any(token.accepted for token in made) == speculate
        reports.append(routes.table)
    assert torch.equal(*reports)
    assert (routes.table >= 0).all(dim=1).nonzero().flatten().tolist() == list(range(49, 58))


def test_drafts_and_neighbours_change_no_bit(backend):
    free, jobs = free_pages(backend), []
    for length in (520, 40):
        prompt = random.Random(length).choices(range(300), k=length)
        prompt += prompt[:20]  # what follows is a copy, so it is drafted
        jobs.append(((backend, prompt, prefilled(backend, prompt, 9, free), 9), {"forced": prompt[20:29]}))
    alone = [decode(*job, **options)[1] for job, options in jobs]
    together = [new_job(*job, **options, speculate=True) for job, options in jobs]
    made = finish_all(backend.decode(together))
    for job, tokens, logits in zip(together, made, alone, strict=True):
        assert sum(token.accepted for token in tokens) == 6
        assert torch.equal(job.logits, logits)
