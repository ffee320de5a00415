"""Experts of DeepSeek's kind in the kernel, against transformers' own."""

import random

import pytest
import torch

from monolane.backends import BackendOptions
from monolane.backends.kernel import KernelBackend
from tests.support.deepseek_experts import mixture
from tests.support.kernel import MACHINES, assert_within_the_bound, decode, open_machine, poison, prefilled


@pytest.mark.slow
@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(
    ("case", "ranks", "sms"), [("kimi", 1, 4), ("long rows", 1, 4), ("groups", 1, 4), ("v4 apart", 2, 22)]
)
def test_the_logits_are_within_the_bound_and_drafts_change_no_bit(tmp_path, monkeypatch, machine, case, ranks, sms):
    """With 11 SMs to a rank, the last have tiles of the shared expert and none of the routed ones."""
    built = mixture(tmp_path, monkeypatch, case)
    options = BackendOptions(kv_cache_gb=0.02, tensor_parallel_size=ranks)
    backend = KernelBackend(open_machine(machine, sms), built.model, built.checkpoint.tensors, torch.bfloat16, options)
    poison(backend)
    assert_within_the_bound(built.checkpoint, backend, 20, 4 if case == "long rows" else 24)

    prompt = random.Random(0).choices(range(300), k=30)
    prompt += prompt[:20]  # what follows is a copy, so it is drafted
    pages = prefilled(backend, prompt, 9)
    (_, alone), (made, drafted) = (
        decode(backend, prompt, pages, 9, forced=prompt[20:29], speculate=speculate) for speculate in (False, True)
    )
    assert any(token.accepted for token in made)
    assert torch.equal(alone, drafted)
