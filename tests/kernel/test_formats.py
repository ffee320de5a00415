"""Packed weights in the kernel, against transformers on the same weights dequantised."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from monolane.check.compare import Reference
from monolane.checkpoint.folder import Checkpoint
from tests.support.checkpoints import write_checkpoint
from tests.support.kernel import MACHINES, forced, open_kernel, prefilled, random_tokens, reference
from tests.support.quantized import PLAIN, write_quantized

# The widths give groups of 128, 64 and 32, a row that needs padding, ragged chunks, and more than one window.
SIZES = {"hidden_size": 192, "intermediate_size": 4240, "num_attention_heads": 2, "head_dim": 64}


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("kind", ["fp8", "int4", "nvfp4"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)])
def test_narrow_and_wide_passes_are_within_the_bound_and_agree(kind, dtype, machine, tmp_path):
    folder = write_checkpoint(tmp_path, dtype=dtype, num_hidden_layers=1, tie_word_embeddings=True, **SIZES)
    checkpoint = Checkpoint.open(folder).quantized(kind)
    backend = open_kernel(checkpoint, machine)
    tokens = random_tokens(backend, 100)
    positions = 24 if backend.info.name == "sim" else 200
    tokens = (tokens * 3)[: 100 + positions]  # a copy, so that drafts fill the wide passes
    pages = prefilled(backend, tokens[:100], positions)
    narrow = forced(backend, tokens, pages, positions)
    assert torch.equal(forced(backend, tokens, pages, positions, speculate=True), narrow)
    comparison = Reference.compute(checkpoint, tokens, positions, dtype, backend.device).compare(narrow)
    assert comparison.passed, comparison


@pytest.mark.slow
@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("kind", ["int4", "nvfp4"])
def test_a_residual_in_a_long_window_is_within_the_bound_in_passes_of_both_widths(kind, machine, tmp_path):
    """An SM has many tiles of the head, so it holds all 5,120 inputs at once."""
    sizes = {"hidden_size": 5120, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 32}
    checkpoint = Checkpoint.open(write_checkpoint(tmp_path, **sizes)).quantized(kind)
    backend = open_kernel(checkpoint, machine)
    tokens = random_tokens(backend, 12) * 2
    pages = prefilled(backend, tokens[:12], 12)
    narrow = forced(backend, tokens, pages, 12)
    comparison = Reference.compute(checkpoint, tokens, 12, backend.dtype, backend.device).compare(narrow)
    assert comparison.passed, comparison
    assert torch.equal(forced(backend, tokens, pages, 12, speculate=True), narrow)


def with_outliers(tensors):
    """One channel of the residual is 2,000, and every norm gives it a gain of 40."""
    tensors["model.embed_tokens.weight"][:, 5] = 2000
    for name in tensors:
        if "norm" in name:
            tensors[name][5] = 40
        elif any(part in name for part in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "lm_head")):
            tensors[name][:, 5] /= 256


def with_a_faint_residual(tensors):
    """Its values times the gains are below FP16's normal numbers, until they are normalised."""
    tensors["model.embed_tokens.weight"] /= 4096
    tensors["model.layers.0.input_layernorm.weight"] /= 256
    for part in "qkv":
        tensors[f"model.layers.0.self_attn.{part}_proj.weight"] *= 256


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("change", [with_outliers, with_a_faint_residual])
def test_fp16_has_the_range_of_a_norm_that_divides_first(change, machine, tmp_path):
    folder = write_checkpoint(tmp_path, dtype=torch.float16, num_hidden_layers=1, rms_norm_eps=1e-12)
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    backend = open_kernel(folder, machine)
    tokens = random_tokens(backend, 30) * 2
    pages = prefilled(backend, tokens[:30], 30)
    narrow = forced(backend, tokens, pages, 30)
    comparison = reference(folder, backend, tokens, 30).compare(narrow)
    assert comparison.passed, comparison
    assert torch.equal(forced(backend, tokens, pages, 30, speculate=True), narrow)


@pytest.mark.slow
@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_mix_of_formats_is_within_the_bound_on_two_ranks_in_passes_of_both_widths(dtype, machine, tmp_path):
    """Gate and up have factors of their own in each tile of NVFP4, and q and v are widened to k's INT8."""
    others = {"mlp": "ct-nvfp4", "k_proj": "w8a16-64", "lm_head": "w8a16-zeros-128"}
    shape = {"hidden_size": 192, "intermediate_size": 272, "num_hidden_layers": 1}
    folder = write_quantized(tmp_path, "w4a16-zeros-128", skip=(), others=others, dtype=dtype, **shape)
    backend = open_kernel(folder, machine, ranks=2)
    tokens = random_tokens(backend, 30) * 2
    pages = prefilled(backend, tokens[:30], 30)
    narrow = forced(backend, tokens, pages, 30)
    comparison = reference(folder / PLAIN, backend, tokens, 30).compare(narrow)
    assert comparison.passed, comparison
    assert torch.equal(forced(backend, tokens, pages, 30, speculate=True), narrow)


@pytest.mark.slow
@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(
    "variant", ["block-fp8-128", "w4a16-zeros-32", "awq-128", "gptq-int8-zeros-64", "ct-mxfp4", "w4a16-32"]
)
def test_published_formats_are_within_the_bound(variant, machine, tmp_path):
    """Their head is plain, and their groups need not divide a row."""
    folder = write_quantized(tmp_path, variant, "qwen2", num_hidden_layers=1)
    backend = open_kernel(folder, machine)
    tokens = random_tokens(backend, 100)
    logits = forced(backend, tokens, prefilled(backend, tokens[:40], 60), 60)
    comparison = reference(folder / PLAIN, backend, tokens, 60).compare(logits)
    assert comparison.passed, comparison
