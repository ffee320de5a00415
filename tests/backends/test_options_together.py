"""Options that are tested one by one elsewhere, all set at once, on the simulator."""

import random

import pytest

from monolane import LLM, SamplingParams
from monolane.check import compare
from tests.support.checkpoints import write_checkpoint
from tests.support.deepseek_v4 import DSPARK, convert_to_nvfp4, write_deepseek_v4
from tests.support.drafters import add_mtp

CASES = {
    "mtp_and_an_fp8_cache_on_two_ranks": (
        lambda at: add_mtp(write_checkpoint(at, "qwen3_5")),
        {"kv_cache_dtype": "fp8", "tensor_parallel_size": 2},
    ),
    "dspark_beside_nvfp4_experts": (lambda at: convert_to_nvfp4(write_deepseek_v4(at, packed=True, **DSPARK)), {}),
}


def greedy(tokens):
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_kernel_drafts_on_from_what_a_batch_has_left_and_is_within_the_bound(tmp_path, case):
    """More requests than one pass takes are decoded as a batch. The last to end are left to the kernel."""
    write, options = CASES[case]
    prompts = [random.Random(seed).choices(range(8, 300), k=115 + seed) for seed in range(12)]
    shared = {"max_model_len": 256, "kv_cache_gb": 0.02, "performance_mode": "throughput", "speculate": "mtp"}
    with LLM(write(tmp_path), "sim", **shared, **options) as llm:
        first, *_ = llm.generate(prompts[1:], [greedy(22 + number) for number in range(11)])
        assert llm.generate([*prompts[1], *first.token_ids], greedy(8)).stats.cached_tokens > 0
        comparison = compare.check(llm._pipeline.checkpoint, llm._pipeline.engine, prompts[0][:60], 12)
    assert comparison.passed, comparison
