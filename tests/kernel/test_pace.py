import pytest
import torch

from monolane import LLM, SamplingParams
from monolane.jobs import Job
from monolane.kernel import abi
from monolane.kernel.pace import choose_pace, pace_launch
from monolane.kernel.plan import Plan
from monolane.kernel.target import Target
from monolane.sampling import Sampling
from tests.support.checkpoints import write_checkpoint
from tests.support.kernel import BACKENDS
from tests.support.shapes import model_of

H200, H100 = 4.8e12, 3.35e12


def plan_of(shape, quantization=None):
    return Plan.of(model_of(shape, quantization), torch.bfloat16, Target(132, 227 << 10))


def share(plan, bandwidth, *positions):
    """Of the bandwidth, that all SMs together may ask for."""
    return plan.grid * 2**20 / (choose_pace(plan, bandwidth, positions).ns_per_mb * 1e-9) / bandwidth


def test_only_layers_that_stream_quickly_leave_slack_for_their_exchanges():
    assert share(plan_of("Laneformer-2B"), H200, 128) == pytest.approx(0.975, abs=1e-3)
    assert share(plan_of("Laneformer-2B", "int4"), H200, 128) == pytest.approx(0.875, abs=0.01)
    assert share(plan_of("Qwen3-Coder-30B-A3B-FP8"), H200, 128) == pytest.approx(0.8, abs=1e-3)


def test_slower_memory_a_long_context_or_neighbours_take_the_slack_away():
    plan = plan_of("Qwen3-Coder-30B-A3B-FP8")
    assert share(plan, H200, 128) < share(plan, H100, 128) < share(plan, H200, 32_768)
    assert share(plan, H200, 16_384) < share(plan, H200, 16_384, 16_384)


def test_neighbours_share_the_weights_but_not_their_experts():
    dense, sparse = plan_of("Llama-3.2-1B"), plan_of("Qwen3-Coder-30B-A3B")
    assert dense.paced_bytes([100] * 8) - dense.paced_bytes([100]) == 7 * 100 * 16 * 2 * 8 * 64 * 2
    assert sparse.paced_bytes([0] * 8) - sparse.paced_bytes([0]) == 7 * 48 * 8 * 768 * 2048 * 2
    assert share(plan_of("Qwen3-Coder-30B-A3B-FP8"), H200, *[256] * 8) == pytest.approx(0.975, abs=1e-3)


def test_a_card_of_unknown_bandwidth_has_no_limit():
    assert choose_pace(plan_of("Llama-3.2-1B"), None, [128]).ns_per_mb == 0


def launches_of(plan, max_tokens, context=128):
    """Of one answer: each one's first position, tokens and pace."""
    end = context + max_tokens
    while context < end:
        job = Job(tokens=range(context), prompt_tokens=1, pages=[], max_tokens=end - context, sampling=Sampling())
        pace, tokens = pace_launch(plan, H200, [job])
        yield context, tokens, pace.ns_per_mb
        context += tokens


@pytest.mark.parametrize(
    ("shape", "quantization"), [("Laneformer-2B", "int4"), ("Qwen3-0.6B", None), ("Qwen3-Coder-30B-A3B-FP8", None)]
)
def test_a_long_answer_keeps_near_the_right_pace_in_a_few_launches(shape, quantization):
    plan = plan_of(shape, quantization)
    launches = list(launches_of(plan, 100_000))
    assert 1 < len(launches) <= 12
    for start, tokens, ns_per_mb in launches:
        for position in (start, start + tokens):
            assert ns_per_mb == pytest.approx(choose_pace(plan, H200, [position]).ns_per_mb, rel=0.04)


def test_an_answer_whose_pace_stays_right_is_one_launch():
    plain_loads = Plan.of(model_of("Qwen3-0.6B"), torch.bfloat16, Target(128, 99 << 10, "sm_89", bulk_copies=False))
    for plan, tokens in (
        (plan_of("Qwen3-8B"), 100_000),
        (plan_of("Laneformer-2B", "int4"), 256),
        (plain_loads, 30_000),
    ):
        assert len(list(launches_of(plan, tokens))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_an_answer_goes_on_with_the_same_tokens_when_its_pace_runs_out(tmp_path, monkeypatch, backend):
    params = SamplingParams(temperature=1, seed=3, max_tokens=300, ignore_eos=True)
    with LLM(write_checkpoint(tmp_path), backend, speculate="off", max_model_len=320, kv_cache_gb=0.05) as llm:
        kernel = llm._pipeline.engine.backend
        expected = llm.generate([1, 2, 3], params).token_ids
        assert kernel.kernel.launches == 1
        monkeypatch.setattr("monolane.kernel.launch.pace_launch", lambda *_: (abi.Pace(), 5))
        assert llm.generate([1, 2, 3], params).token_ids == expected
        assert kernel.kernel.launches > 2
