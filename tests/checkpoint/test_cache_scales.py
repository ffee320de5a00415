"""An FP8 KV cache from the checkpoint to the logits, in PyTorch. tests/kernel/test_fp8_cache.py has the kernel's."""

import math
import random
import shutil
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from monolane import LLM, MonolaneError
from monolane.backends import BackendOptions
from monolane.check.compare import forced_logits
from monolane.check.reference import reference_logits
from monolane.checkpoint.folder import Checkpoint
from monolane.llm.pipeline import Pipeline
from monolane.models import describe
from tests.support.cache_scales import add_cache_scales, add_tensors
from tests.support.checkpoints import write_checkpoint
from tests.support.laneformer import write_laneformer
from tests.support.shapes import model_of

CPU = torch.device("cpu")
MODULE = "model.layers.1.self_attn"


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture
def with_tensors(clean, tmp_path):
    def write(tensors):
        named = {f"{MODULE}.{name}": torch.tensor(values) for name, values in tensors.items()}
        return Checkpoint.open(add_tensors(shutil.copytree(clean, tmp_path / "copy"), named))

    return write


def scales_of(checkpoint, module=MODULE):
    return [next(checkpoint.tensors.slabs(f"{module}.{part}_scale", (2,), CPU)).tolist() for part in "kv"]


@pytest.mark.parametrize(
    ("tensors", "expected"),
    [
        ({"k_scale": [0.5], "v_scale": [0.25]}, [[0.5, 0.5], [0.25, 0.25]]),
        ({"k_scale": [[[0.5]], [[2.0]]], "v_scale": [[[3.0]], [[4.0]]]}, [[0.5, 2], [3, 4]]),
        ({"k_proj.k_scale": 0.5, "v_proj.v_scale": 0.25}, [[0.5, 0.5], [0.25, 0.25]]),
        ({"attn.k_scale": 0.5}, [[0.5, 0.5], [1, 1]]),
        ({"k_proj.output_scale": 0.5, "v_proj.output_scale": 0.25}, [[0.5, 0.5], [0.25, 0.25]]),
        ({"kv_scale": 0.5}, [[0.5, 0.5], [0.5, 0.5]]),
    ],
)
def test_scales_are_found_under_each_tools_name_and_passed_over_by_a_16_bit_cache(
    tensors, expected, with_tensors, clean
):
    checkpoint = with_tensors(tensors)
    assert describe(checkpoint) == describe(Checkpoint.open(clean))
    checkpoint = checkpoint.with_fp8_cache()
    assert "v_scale" in describe(checkpoint).stages[1].block.parameters()
    assert scales_of(checkpoint) == expected
    assert scales_of(checkpoint, "model.layers.0.self_attn") == [[1, 1], [1, 1]]


@pytest.mark.parametrize(
    ("scale", "message"),
    [(0.0, "damaged"), (math.nan, "damaged"), ([1.0] * 32, r"shape \[32\]"), (1, "stored as I64")],
)
def test_a_scale_that_cannot_be_used_is_refused_by_its_name(scale, message, with_tensors):
    with pytest.raises(MonolaneError, match=f"{MODULE}.v_proj.v_scale .*{message}"):
        describe(with_tensors({"v_proj.v_scale": scale}).with_fp8_cache())


@pytest.mark.parametrize(
    "write",
    [
        lambda at: write_checkpoint(at, "gpt_oss"),
        lambda at: add_cache_scales(write_checkpoint(at, "qwen3_5")),
        write_laneformer,
    ],
    ids=["gpt_oss", "qwen3_5_with_scales", "laneformer"],
)
def test_in_fp32_the_logits_are_those_of_the_oracle_that_rounds_and_not_of_the_other(write, tmp_path):
    options = BackendOptions(backend="torch", dtype="float32", kv_cache_dtype="fp8_e4m3", max_model_len=128)
    tokens = random.Random(0).choices(range(256), k=80)
    with closing(Pipeline.open(write(tmp_path), options)) as pipeline:
        logits, checkpoint = forced_logits(pipeline.engine, tokens, 8), pipeline.checkpoint
    rounded, unrounded = (
        (reference_logits(each, tokens, 8, torch.float32, logits.device) - logits).norm()
        for each in (checkpoint, replace(checkpoint, fp8_cache=False))
    )
    assert rounded < unrounded / 10


def test_the_same_memory_holds_twice_the_tokens_and_a_token_reads_half_the_cache(clean):
    models = [describe(each) for each in (Checkpoint.open(clean), Checkpoint.open(clean).with_fp8_cache())]
    sizes = [model.cache_sizes(torch.bfloat16) for model in models]
    plain, fp8 = (each.capacity(*each.split(1 << 20, 1)) for each in sizes)
    assert fp8.page_count * fp8.page_tokens == 2 * plain.page_count * plain.page_tokens
    assert [model.memory_bytes_moved(torch.bfloat16, 100) for model in models] == [25_600, 12_800]


@pytest.mark.parametrize(
    ("shape", "block"), [("GLM-4.7-Flash", "LatentAttention"), ("Qwen4-35B-A3B", "IndexedAttention")]
)
def test_other_kinds_of_attention_are_refused(shape, block):
    with pytest.raises(MonolaneError, match="kv_cache_dtype=fp8 is not supported for this model"):
        model_of(shape, fp8_cache=True)
    attention = next(stage.block for stage in model_of(shape).stages if type(stage.block).__name__ == block)
    with pytest.raises(MonolaneError, match="only a 16-bit cache"):
        attention.with_fp8_cache(scaled=False)


@pytest.mark.parametrize("name", ["fp8_e5m2", "int8", "", None])
def test_another_type_is_refused(name, clean):
    with pytest.raises(MonolaneError, match="kv_cache_dtype must be auto or fp8"):
        LLM(clean, kv_cache_dtype=name)
