"""Tensor parallelism on the torch backend, with every rank in this process, against transformers in FP32."""

import pytest
import torch

from monolane.backends import BackendOptions, pytorch
from monolane.bench.shapes import shape_folder
from monolane.checkpoint import files, published, random, stacks
from monolane.checkpoint.folder import Checkpoint
from monolane.errors import MonolaneError
from monolane.models import describe
from monolane.models.sharding import split
from monolane.progress import silent
from monolane.weights.formats import MXFP4, Format
from tests.backends.torch_rig import TOKENS, pages_of
from tests.support.checkpoints import reference_logits, write_checkpoint
from tests.support.quantized import PLAIN, write_quantized

SLOTS = (2, 1)
TEXT = TOKENS[:40]
HEADS = {"num_attention_heads": 8, "head_dim": 16}
ONE_LAYER = HEADS | {"num_hidden_layers": 1}
HYBRID = HEADS | {"linear_num_value_heads": 8, "num_hidden_layers": 3}
FAMILIES = {
    "biases, ragged vocabulary": ("llama", HEADS | {"attention_bias": True, "mlp_bias": True, "vocab_size": 301}),
    "tied, no KV head replicated": ("qwen3", HEADS | {"tie_word_embeddings": True, "num_key_value_heads": 8}),
    "fused experts": ("qwen3_moe", HEADS | {"fused": True}),
    "gpt_oss": ("gpt_oss", HEADS),
    "qwen3_next": ("qwen3_next", HYBRID | {"attention_bias": True}),
    "qwen3_5_moe": ("qwen3_5_moe", HYBRID | {"linear_num_key_heads": 4}),
}
FEW_EXPERTS = ONE_LAYER | {"num_experts": 3, "num_local_experts": 3, "head_dim": 32}
# Each with a number of ranks, and the formats in which one holds attention's `out` and the `down` after it.
FORMATS = {
    "768 over 4": ("block-fp8-128", "qwen3_moe", FEW_EXPERTS | {"moe_intermediate_size": 768}, 4, "fp8", 64, 64),
    "768 over 8": ("block-fp8-128", "qwen3_moe", FEW_EXPERTS | {"moe_intermediate_size": 768}, 8, "fp8", 32, 32),
    "a ragged block": ("awq-128", "llama", ONE_LAYER | {"intermediate_size": 208}, 4, "int4", 32, 64),
    "heads of half a group": ("w4a16-zeros-channel", "llama", ONE_LAYER, 8, "int4", None, 32),
    "a shared expert": ("block-fp8-64", "qwen3_next", HYBRID | {"num_hidden_layers": 2}, 2, "fp8", 64, 32),
}


@pytest.fixture(autouse=True)
def _small_slabs_and_packed_weights(monkeypatch):
    for module in (files, random):
        monkeypatch.setattr(module, "SLAB_BYTES", 12_000)
    monkeypatch.setattr(published, "_SLAB_CODES", 20_000)
    monkeypatch.setattr(stacks, "_SLAB_VALUES", 20_000)
    monkeypatch.setattr(pytorch, "_PACKED_ON", ("cpu", "cuda"))


def network_of(checkpoint, ranks):
    options = BackendOptions(tensor_parallel_size=ranks, max_model_len=512)
    return pytorch.TorchBackend(describe(checkpoint), checkpoint.tensors, torch.float32, options, silent).network


def logits_of(network):
    """Of `TEXT[7:]`."""
    for pool in network.pools.values():
        pool.fill_(torch.nan)
    network.prefill(TEXT[:7], 0, pages_of(network), SLOTS)
    return network.logits(network.advance(TEXT[7:], 7, pages_of(network), SLOTS)).cpu()


def assert_matches(folder, plain, sizes):
    expected = reference_logits(plain, TEXT, torch.float32)[7:]
    for ranks in sizes:
        torch.testing.assert_close(logits_of(network_of(Checkpoint.open(folder), ranks)), expected, atol=2e-4, rtol=0)


def shape(name):
    with shape_folder(name, 128) as folder:
        return describe(Checkpoint.open(folder, random_weights=True))


@pytest.mark.parametrize("case", FAMILIES)
def test_any_number_of_ranks_gives_the_logits_of_transformers(tmp_path, case):
    family, settings = FAMILIES[case]
    assert_matches(write_checkpoint(tmp_path, family, **settings), tmp_path, (2, 4, 8))


@pytest.mark.parametrize("case", FORMATS)
def test_a_cut_through_a_scale_block_loses_nothing(tmp_path, case):
    variant, family, settings, ranks, kind, out, down = FORMATS[case]
    assert_matches(write_quantized(tmp_path, variant, family, **settings), tmp_path / PLAIN, [ranks])
    attention, feed_forward = split(describe(Checkpoint.open(tmp_path)), ranks).stages[-3:-1]
    assert attention.formats.get("out") == (out and Format(kind, out))
    assert feed_forward.formats["down"] == Format(kind, down)


def test_mxfp4_is_cut_between_its_blocks(tmp_path):
    folder = write_quantized(tmp_path, "mxfp4", "gpt_oss", **FEW_EXPERTS, intermediate_size=2880)
    assert_matches(folder, tmp_path / PLAIN, (2, 4, 8))
    experts = [split(shape("gpt-oss-120b"), ranks).stages[2] for ranks in (2, 4, 8)]
    assert [(each.block.width, each.formats["down"]) for each in experts] == [(w, MXFP4) for w in (1440, 736, 384)]


@pytest.mark.parametrize("kind", ["fp8", "int4"])
def test_random_weights_quantised_while_loading_are_those_of_one_rank(tmp_path, kind):
    write_checkpoint(tmp_path, "qwen3_moe", **FEW_EXPERTS, moe_intermediate_size=128, tie_word_embeddings=True)
    checkpoint = Checkpoint.open(tmp_path, random_weights=True).quantized(kind)
    torch.testing.assert_close(*(logits_of(network_of(checkpoint, ranks)) for ranks in (4, 1)), atol=2e-4, rtol=0)


def test_a_rank_holds_its_part_and_a_tied_table_once():
    whole = shape("Llama-3.2-1B")
    assert split(whole, 1) is whole
    norm_bytes = 33 * 2048 * 2
    assert split(whole, 8).weight_bytes(torch.bfloat16) == (whole.weight_bytes(torch.bfloat16) + 7 * norm_bytes) / 8


@pytest.mark.parametrize(
    ("name", "ranks", "message"),
    [
        ("Qwen2.5-Coder-1.5B", 8, "tensor_parallel_size=8 does not divide the model's 12 attention heads"),
        ("Qwen2.5-Coder-1.5B", 3, "neither divides the model's 2 KV heads"),
        ("Qwen3-Coder-Next-FP8", 3, "32 DeltaNet value heads"),
    ],
)
def test_a_size_that_does_not_divide_the_model_is_refused(name, ranks, message):
    with pytest.raises(MonolaneError, match=message):
        split(shape(name), ranks)
