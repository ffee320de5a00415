import pytest
import torch

from monolane.backends.pace import choose_pace, middle_position
from monolane.backends.protocol import Job
from monolane.kernel.plan import Plan
from monolane.kernel.target import Target
from monolane.sampling import Sampling
from tests.support.shapes import model_of

H200, H100 = 4.8e12, 3.35e12


def plan_of(shape, quantization=None):
    return Plan.of(model_of(shape, quantization), torch.bfloat16, Target(132, 227 << 10))


def share(plan, bandwidth, *positions):
    """Of the bandwidth, that all SMs together may ask for."""
    return plan.blocks * 2**20 / (choose_pace(plan, bandwidth, positions).ns_per_mb * 1e-9) / bandwidth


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


@pytest.mark.parametrize(("max_tokens", "position"), [(256, 228), (10**6, 16_484)])
def test_a_launch_is_paced_for_the_middle_of_its_answer(max_tokens, position):
    job = Job(tokens=[1] * 100, prompt_tokens=100, pages=[], max_tokens=max_tokens, sampling=Sampling())
    assert middle_position(job) == position
