"""A layer of DeepSeek-V4's experts in its published names and formats, packed from their description."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from monolane.checkpoint.folder import Checkpoint
from monolane.checkpoint.methods import read_schemes
from monolane.errors import MonolaneError
from monolane.models import with_formats
from monolane.models.deepseek_experts import deepseek_experts
from monolane.weights.codes import weights_of
from monolane.weights.formats import MXFP4, Format

SIZES = {"hidden_size": 256, "moe_intermediate_size": 128, "n_routed_experts": 4, "num_experts_per_tok": 2}
FP8 = Format("fp8", 128)
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FFN = "layers.0.ffn"


def packed(module, shape, fp4):
    """The module's tensors, and the weights that they stand for."""
    block = (1, 32) if fp4 else (128, 128)
    exponents = torch.randint(115, 130, (shape[0] // block[0], shape[1] // block[1]), dtype=torch.uint8)
    if fp4:
        codes = torch.randint(16, shape)
        stored, values = (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(torch.int8), E2M1[codes]
    else:
        stored = values = (40 * torch.randn(shape)).to(torch.float8_e4m3fn)
    tensors = {f"{module}.weight": stored, f"{module}.scale": exponents.view(torch.float8_e8m0fnu)}
    return tensors, values.float() * torch.kron(2.0 ** (exponents - 127.0), torch.ones(block))


def layer(fp4=True):
    torch.manual_seed(0)
    tensors = {"layers.0.ffn_norm.weight": torch.randn(256), f"{FFN}.gate.weight": torch.randn(4, 256).bfloat16()}
    tensors |= {f"{FFN}.gate.bias": 20 + torch.randn(4), f"{FFN}.gate.tid2eid": torch.rand(50, 4).topk(2).indices}
    plain = dict(tensors)
    for part, shape in (("w1", (128, 256)), ("w3", (128, 256)), ("w2", (256, 128))):
        own, plain[f"{FFN}.shared_experts.{part}.weight"] = packed(f"{FFN}.shared_experts.{part}", shape, False)
        experts = [packed(f"{FFN}.experts.{expert}.{part}", shape, fp4) for expert in range(4)]
        tensors |= own | {name: values for each, _ in experts for name, values in each.items()}
        plain[f"{FFN}.experts.*.{part}.weight"] = torch.cat([weights for _, weights in experts])
    return tensors, plain


def opened(folder, tensors, **settings):
    """With random weights if there are no tensors."""
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    save_file(tensors, folder / "model.safetensors")
    settings |= {"quantization_config": {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}}
    schemes = read_schemes({"model_type": "deepseek_v4", **settings}, folder / "config.json")
    config = AutoConfig.for_model("deepseek_v4", vocab_size=50, **SIZES)
    return replace(Checkpoint.open(folder, random_weights=not tensors), config=config, schemes=schemes)


def stage_of(checkpoint, hashed=True):
    return with_formats(deepseek_experts(checkpoint, "layers.0.", hashed=hashed, published=True), checkpoint.format_of)


def read(checkpoint, stage):
    stored = [each for role in stage.parameters for each in stage.stored(role)]
    slabs = {each.name: checkpoint.tensors.slabs(each.name, each.shape, torch.device("cpu")) for each in stored}
    return {name: torch.cat([weights_of(slab) for slab in own]) for name, own in slabs.items()}


@pytest.mark.parametrize(("expert_dtype", "hashed"), [("fp4", True), (None, False), ("fp8", False)])
def test_every_tensor_is_read_exactly_and_random_ones_get_the_same_formats(tmp_path, expert_dtype, hashed):
    tensors, plain = layer(fp4=expert_dtype != "fp8")
    checkpoint = opened(tmp_path, tensors, expert_dtype=expert_dtype)
    stage = stage_of(checkpoint, hashed)
    del plain[f"{FFN}.gate.{'bias' if hashed else 'tid2eid'}"]
    torch.testing.assert_close(read(checkpoint, stage), plain, rtol=0, atol=0)
    apart = {"gate_up": MXFP4, "down": MXFP4, "shared_gate_up": FP8, "shared_down": FP8}
    assert stage.formats == ({"gate_up": FP8, "down": FP8} if expert_dtype == "fp8" else apart)

    random = opened(tmp_path, {}, expert_dtype=expert_dtype)
    assert stage_of(random, hashed) == stage
    assert {name: each.shape for name, each in read(random, stage).items()} == {n: t.shape for n, t in plain.items()}


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("layers.2.attn.wkv.weight", FP8),
        ("layers.2.attn.indexer.wq_b.weight", FP8),
        ("model.layers.2.self_attn.compressor.indexer.q_b_proj.weight", FP8),
        ("layers.2.attn.compressor.wkv.weight", None),
        ("layers.2.attn.indexer.compressor.wgate.weight", None),
        ("layers.2.attn.indexer.weights_proj.weight", None),
        ("model.layers.2.self_attn.compressor.indexer.gate_proj.weight", None),
        ("layers.2.hc_attn_fn", None),
        ("head.weight", None),
    ],
)
def test_random_weights_leave_alone_what_the_published_ones_do(tmp_path, name, format):
    assert opened(tmp_path, {}).format_of(name, (256, 256)) == format


FAULTS = {
    "NaN in FP8": ("shared_experts.w2.scale", lambda t: t.view(torch.uint8)[1].fill_(255), "w2.scale .* not finite"),
    "NaN in FP4": ("experts.3.w1.scale", lambda t: t.view(torch.uint8)[5].fill_(255), "w1.scale .* NaN"),
    "no such expert": ("gate.tid2eid", lambda t: t[49, 1].fill_(4), "tid2eid lists an expert"),
    "an expert twice": ("gate.tid2eid", lambda t: t[7].fill_(2), "tid2eid .* twice"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_tensor_is_named(tmp_path, fault):
    (name, spoil, message), (tensors, _) = FAULTS[fault], layer()
    spoil(tensors[f"{FFN}.{name}"])
    checkpoint = opened(tmp_path, tensors)
    with pytest.raises(MonolaneError, match=message):
        read(checkpoint, stage_of(checkpoint))


@pytest.mark.parametrize(("expert_dtype", "message"), [("fp8", "stored as I8"), ("int4", "expert_dtype='int4'")])
def test_a_wrong_word_on_the_experts_is_refused(tmp_path, expert_dtype, message):
    def load():
        checkpoint = opened(tmp_path, layer()[0], expert_dtype=expert_dtype)
        read(checkpoint, stage_of(checkpoint))

    with pytest.raises(MonolaneError, match=message):
        load()
