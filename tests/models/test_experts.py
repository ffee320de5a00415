"""The families with experts through the torch backend in FP32, against transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from monolane.backends import pytorch
from monolane.checkpoint import files, stacks
from monolane.checkpoint.folder import Checkpoint
from monolane.errors import MonolaneError
from monolane.models import describe
from monolane.weights import tiles
from tests.backends.torch_rig import TOKENS, edit_config, forced_logits, load
from tests.support.checkpoints import reference_logits, write_checkpoint
from tests.support.quantized import PLAIN, write_quantized

EXPERTS = "model.layers.1.mlp.experts"
CASES = {
    "qwen3_moe": ("qwen3_moe", {"shards": 3}),
    "fused, shares not normalised": ("qwen3_moe", {"fused": True, "norm_topk_prob": False}),
    "dense layers": ("qwen3_moe", {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}),
    "gpt_oss": ("gpt_oss", {}),
    "square experts, all chosen": ("gpt_oss", {"intermediate_size": 64, "num_experts_per_tok": 8}),
}


@pytest.fixture(autouse=True)
def _small_slabs(monkeypatch):
    monkeypatch.setattr(stacks, "_SLAB_VALUES", 20_000)


def assert_matches(folder, plain):
    expected = reference_logits(plain, TOKENS, torch.float32)[90:]
    torch.testing.assert_close(forced_logits(load(folder), 90), expected, atol=5e-4, rtol=0)


def edit_tensors(folder, change):
    tensors = {name: values.clone() for name, values in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("case", CASES)
def test_logits_are_those_of_transformers(tmp_path, case):
    family, settings = CASES[case]
    assert_matches(write_checkpoint(tmp_path, family, **settings), tmp_path)
    stored = files.TensorFiles(list(tmp_path.glob("*.safetensors"))).names
    assert (f"{EXPERTS}.7.up_proj.weight" in stored) == (family == "qwen3_moe" and "fused" not in settings)


@pytest.mark.parametrize("packed_on", [(), ("cpu", "cuda")], ids=["expanded", "packed"])
@pytest.mark.parametrize(
    ("variant", "family"), [("mxfp4", "gpt_oss"), ("block-fp8-32", "qwen3_moe"), ("awq-32", "qwen3_moe")]
)
def test_published_formats_give_the_logits_of_their_weights(tmp_path, monkeypatch, variant, family, packed_on):
    monkeypatch.setattr(pytorch, "_PACKED_ON", packed_on)
    monkeypatch.setattr(tiles, "_UNPACKED_BYTES", 100_000)
    assert_matches(write_quantized(tmp_path, variant, family, hidden_size=160, head_dim=16), tmp_path / PLAIN)
    assert set(describe(Checkpoint.open(tmp_path)).stages[2].formats) == {"gate_up", "down"}


def test_a_file_is_not_opened_again_for_each_expert(tmp_path, monkeypatch):
    checkpoint = Checkpoint.open(write_checkpoint(tmp_path, "qwen3_moe"))
    source, opened, open_file = checkpoint.tensors, [], files._open
    monkeypatch.setattr(files, "_open", lambda path: opened.append(path) or open_file(path))
    slabs = list(source.slabs(f"{EXPERTS}.*.up_proj.weight", (8 * 48, 64), torch.device("cpu")))
    assert [len(slab) for slab in slabs] == [6 * 48, 2 * 48]
    assert len(opened) == 2


FAULTS = {
    "NaN": ("mxfp4", lambda t: t[f"{EXPERTS}.down_proj_scales"][7, 3].fill_(255), "down_proj_scales.*NaN"),
    "no scales": ("mxfp4", lambda t: t.pop(f"{EXPERTS}.gate_up_proj_scales"), "gate_up_proj_scales is missing"),
    "no sinks": ("mxfp4", lambda t: t.pop("model.layers.0.self_attn.sinks"), "sinks is missing"),
    "no expert": ("block-fp8-32", lambda t: t.pop(f"{EXPERTS}.5.up_proj.weight"), r"5\.up_proj.weight is missing"),
    "a bias": ("block-fp8-32", lambda t: t.update({f"{EXPERTS}.5.up_proj.bias": torch.ones(48)}), "bias.*no use"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_tensor_is_named(tmp_path, fault):
    variant, change, message = FAULTS[fault]
    edit_tensors(write_quantized(tmp_path, variant, "gpt_oss" if variant == "mxfp4" else "qwen3_moe"), change)
    with pytest.raises(MonolaneError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_experts_per_tok": 9}, "num_experts_per_tok"),
        ({"swiglu_alpha": 1.0}, "swiglu_alpha"),
        ({"intermediate_size": 48}, "multiple of 32"),
        ({"num_local_experts": 4}, r"router.weight has shape \[8, 64\]"),
    ],
)
def test_a_config_that_cannot_run_is_refused(tmp_path, settings, message):
    edit_config(write_quantized(tmp_path, "mxfp4", "gpt_oss"), **settings)
    with pytest.raises(MonolaneError, match=message):
        load(tmp_path)


@pytest.mark.parametrize("family", ["kimi_linear", "kimi_vl"])
def test_a_family_to_come_says_so_whatever_else_its_config_holds(tmp_path, family):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family, "quantization_config": {"bits": 3}}))
    with pytest.raises(MonolaneError, match=f"'{family}' is not supported yet"):
        Checkpoint.open(tmp_path)
