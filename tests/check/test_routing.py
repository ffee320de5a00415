"""`check` on models with experts, whose routers' near-ties fall by luck."""

import dataclasses
import math
import random

import pytest
import torch

from monolane.backends import BackendOptions
from monolane.blocks import Experts
from monolane.blocks.router import Router
from monolane.check import reference
from monolane.check.compare import Reference, check
from monolane.check.routing import Choice, Ranking, Replay, count_mismatches
from monolane.checkpoint.folder import Checkpoint
from monolane.fused.products import Gate
from monolane.llm.pipeline import Pipeline
from tests.backends.torch_rig import load, pages_of
from tests.support.checkpoints import reference_logits, write_checkpoint
from tests.support.quantized import PLAIN, write_quantized

CPU = torch.device("cpu")
TOKENS = random.Random(2).choices(range(320), k=104)
PUBLISHED = {"gpt_oss": "mxfp4", "qwen3_moe": "block-fp8-32"}


@pytest.mark.parametrize("family", PUBLISHED)
def test_the_reference_equals_transformers_on_the_dequantised_files(tmp_path, monkeypatch, family):
    monkeypatch.setattr(reference, "_PIECE_QUERIES", 256)
    checkpoint = Checkpoint.open(write_quantized(tmp_path, PUBLISHED[family], family))
    expected = reference_logits(tmp_path / PLAIN, TOKENS[:-1], torch.float32)
    pieces = reference.reference_logits(checkpoint, TOKENS, len(expected), torch.float32, CPU)
    whole = reference.load_model(checkpoint, torch.float32, CPU)(torch.tensor([TOKENS[:-1]])).logits[0]
    torch.testing.assert_close([pieces, whole], [expected, expected], atol=2e-4, rtol=0)


@pytest.mark.parametrize(("family", "kind"), [("gpt_oss", None), ("gpt_oss", "fp8"), ("qwen3_moe", "int4")])
def test_random_weights_pass_in_the_configs_format_or_quantised_while_loading(tmp_path, family, kind):
    folder = write_checkpoint(tmp_path, family) if kind else write_quantized(tmp_path, PUBLISHED[family], family)
    options = BackendOptions(backend="torch", quantization=kind, max_model_len=128)
    pipeline = Pipeline.open(folder, options, random_weights=True)
    try:
        formats = {role: format.kind for role, format in pipeline.model.stages[2].formats.items()}
        assert formats == dict.fromkeys(("gate_up", "down"), kind or "mxfp4")
        assert check(pipeline.checkpoint, pipeline.engine, TOKENS, 32).passed
    finally:
        pipeline.close()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("experts"), "gpt_oss")


def judge(folder, dtype="auto", **fault):
    network = load(folder, dtype).network
    stages = [
        dataclasses.replace(stage, block=dataclasses.replace(stage.block, **fault))
        if isinstance(stage.block, Experts)
        else stage
        for stage in network.model.stages
    ]
    network.model = dataclasses.replace(network.model, stages=tuple(stages))
    with network.recording_routes() as routes:
        logits = network.logits(network.advance(TOKENS[:-1], 0, pages_of(network)))[-64:]
    return Reference.compute(Checkpoint.open(folder), TOKENS, 64, torch.bfloat16, CPU, routes).compare(logits)


def test_near_ties_are_counted_and_pass(folder):
    result = judge(folder)
    assert (result.passed, result.misrouted) == (True, 0)
    assert result.near_ties > 0


@pytest.mark.parametrize(
    "fault", [{"gate": Gate(100.0, 1.702, 1.0)}, {"router": Router(8, 2, normalised=False)}], ids=["clamp", "shares"]
)
def test_a_fault_in_the_experts_fails_the_ratio(folder, fault):
    assert judge(folder, **fault).ratio > 3


@pytest.mark.parametrize(
    ("family", "settings"),
    [("gpt_oss", {}), ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0]})],
    ids=["normalised", "not normalised"],
)
def test_a_wrong_choice_fails_though_its_arithmetic_is_exact(tmp_path, monkeypatch, family, settings):
    """One token takes the runner-up in place of its best expert, with the share that the runner-up's logit gives."""

    def route(router, logits, *_):
        ranked = logits.argsort(dim=1, descending=True)
        experts = ranked[:, : router.chosen].clone()
        experts[70] = ranked[70, 1 : router.chosen + 1]
        shares = logits.softmax(dim=1).gather(1, experts)
        return experts, shares / shares.sum(dim=1, keepdim=True) if router.normalised else shares

    monkeypatch.setattr(Router, "route", route)
    result = judge(write_checkpoint(tmp_path, family, **settings), "float32")
    assert result.ratio < 0.01
    assert result.misrouted > 0
    assert not result.passed


@pytest.mark.parametrize(
    ("experts", "rounding", "expected"),
    [
        ([1, 0], 0.1, (0, 0)),
        ([-1, -1], 0.1, (0, 0)),
        ([0, 2], 0.1, (1, 0)),
        ([0, 2], 0.05, (0, 1)),
        ([0, 3], 0.1, (0, 1)),
        ([0, 0], 0.1, (0, 1)),
        ([0, 1], math.nan, (0, 1)),
    ],
)
def test_a_tie_is_near_by_the_rounding_that_was_seen(experts, rounding, expected):
    logits, own = torch.tensor([[3.0, 2.0, 1.9, 0.0]]), torch.tensor([[0, 1]])
    exact, rounded = (Replay([torch.tensor([experts])]) for _ in range(2))
    exact(Choice(logits, own))
    rounded(Choice(logits + 5 + torch.tensor([0, 0, 0, rounding]), own))
    assert count_mismatches(exact, rounded, 1.5) == expected


@pytest.mark.parametrize(
    ("entries", "taken", "expected"),
    [
        ([0, 1], [0, 1], (0, 0)),
        ([-1, -1], [0, 1], (0, 0)),
        ([0, 2], [0, 2], (1, 0)),
        ([0, 3], [0, 3], (0, 1)),
        ([1, 1], [1, 1], (0, 1)),
        ([0, 4], [0, -1], (0, 1)),
        ([0, 99], [0, -1], (0, 1)),
    ],
    ids=["the best", "no choice", "a near-tie", "a poor entry", "one twice", "an unseen one", "no such entry"],
)
def test_an_indexer_is_held_to_our_entries_and_judges_them(entries, taken, expected):
    """The first token sees one entry, and so has no choice."""
    scores = torch.tensor([[1.0, *[-math.inf] * 4], [3.0, 2.0, 1.9, 0.0, -math.inf]])
    exact, rounded = (Replay([torch.tensor([[-1, -1], entries])]) for _ in range(2))
    assert exact(Ranking(scores)).tolist() == [[0, -1], taken]
    rounded(Ranking(scores + torch.tensor([0.1, 0, 0, 0, 0])))
    assert count_mismatches(exact, rounded, 1.5) == expected
