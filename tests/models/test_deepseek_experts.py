"""Experts of DeepSeek's kind in the PyTorch forward, against transformers' own, as `check` judges them."""

import random
from dataclasses import replace

import pytest
import torch

from monolane.backends import BackendOptions
from monolane.backends.pytorch import TorchBackend
from monolane.blocks import Experts
from monolane.check.compare import Reference
from monolane.errors import MonolaneError
from monolane.fused.products import Gate
from monolane.progress import silent
from tests.backends.torch_rig import pages_of
from tests.support.deepseek_experts import CASES, mixture

TOKENS = random.Random(2).choices(range(320), k=104)
pytestmark = pytest.mark.filterwarnings("ignore:Initializing zero-element")  # transformers' shared expert of no width


def judge(built, dtype, change=lambda block: block, spoil=lambda vectors: None):
    options = BackendOptions(max_model_len=128, kv_cache_gb=0.01)
    network = TorchBackend(built.model, built.checkpoint.tensors, dtype, options, silent).network
    stages = [replace(s, block=change(s.block)) if isinstance(s.block, Experts) else s for s in network.model.stages]
    network.model = replace(network.model, stages=tuple(stages))
    spoil(network.weights[0][-2].vectors)
    with network.recording_routes() as routes:
        logits = network.logits(network.advance(TOKENS[:-1], 0, pages_of(network)))[-64:]
    return Reference.compute(built.checkpoint, TOKENS, 64, torch.bfloat16, network.device, routes).compare(logits)


def with_router(**changes):
    return lambda block: replace(block, router=replace(block.router, **changes))


@pytest.mark.parametrize("case", [case for case in CASES if case != "long rows"])
def test_in_fp32_the_choices_and_logits_are_those_of_transformers(tmp_path, monkeypatch, case):
    result = judge(mixture(tmp_path, monkeypatch, case), torch.float32)
    assert (result.near_ties, result.misrouted) == (0, 0)
    assert result.error < 1e-4


@pytest.mark.parametrize("case", ["kimi", "groups", "v4"])
def test_in_16_bits_near_ties_are_counted_and_pass(tmp_path, monkeypatch, case):
    result = judge(mixture(tmp_path, monkeypatch, case), torch.bfloat16)
    assert result.passed
    assert result.near_ties > 0


def test_a_rounded_bias_chooses_wrong_experts(tmp_path, monkeypatch):
    def spoil(vectors):
        vectors["selection_bias"] = vectors["selection_bias"].bfloat16().float()

    assert judge(mixture(tmp_path, monkeypatch, "kimi"), torch.float32, spoil=spoil).misrouted > 0


@pytest.mark.parametrize("fault", [{"groups": 1}, {"chosen_groups": 1}, {"groups": 3, "chosen_groups": 1}], ids=str)
def test_experts_from_the_wrong_groups_fail_though_their_arithmetic_is_exact(tmp_path, monkeypatch, fault):
    result = judge(mixture(tmp_path, monkeypatch, "groups"), torch.float32, with_router(**fault))
    assert result.ratio < 0.01
    assert result.misrouted > 0


@pytest.mark.parametrize(
    "fault",
    [lambda block: replace(block, gate=Gate()), with_router(scale=1.0), with_router(scoring="sigmoid")],
    ids=["no clamp", "no scale", "other scores"],
)
def test_a_fault_in_the_arithmetic_fails(tmp_path, monkeypatch, fault):
    assert not judge(mixture(tmp_path, monkeypatch, "v4 apart"), torch.bfloat16, fault).passed


@pytest.mark.parametrize(
    ("case", "settings", "message"),
    [
        ("groups", {"n_group": 5}, "n_group"),
        ("groups", {"topk_group": 7}, "topk_group"),
        ("groups", {"n_group": 24, "topk_group": 1}, "fewer experts"),
        ("glm", {"scoring_func": "softmax"}, "scoring_func"),
        ("glm", {"topk_method": "greedy"}, "topk_method"),
        ("glm", {"n_shared_experts": -1}, "n_shared_experts"),
        ("v4", {"scoring_func": "softmax"}, "scoring_func"),
        ("v4", {"n_shared_experts": 2}, "n_shared_experts"),
    ],
)
def test_a_config_that_cannot_run_is_refused(tmp_path, monkeypatch, case, settings, message):
    with pytest.raises(MonolaneError, match=message):
        mixture(tmp_path, monkeypatch, case, **settings)
