"""The families with latent attention through `Network`, against transformers."""

import json
from itertools import pairwise

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from monolane import LLM, SamplingParams
from monolane.blocks import latent_forms
from monolane.check import reference
from monolane.checkpoint.folder import Checkpoint
from monolane.checkpoint.options import CheckpointOptions
from monolane.errors import MonolaneError
from monolane.models import describe
from monolane.models.drafters import find_mtp, with_mtp
from monolane.peers import ALONE
from tests.backends.thread_peers import on_each, open_rank
from tests.backends.torch_rig import TOKENS, edit_config, load, pages_of
from tests.support.checkpoints import reference_logits, write_checkpoint
from tests.support.families import write_family
from tests.support.latent import YARN, YARN_SETTINGS, add_mtp_layer, plain_twin, write_kimi_k25
from tests.support.quantized import write_quantized
from tests.support.scripted import dictate

GROUPS = {"n_group": 4, "topk_group": 2}
SCALED_ROPE = {"rope_parameters": YARN_SETTINGS["rope_parameters"] | {"mscale_all_dim": 0.5}}
CASES = {
    "glm": lambda at: add_mtp_layer(write_checkpoint(at, "glm4_moe_lite", num_attention_heads=5, v_head_dim=64)),
    "deepseek in FP8": lambda at: write_quantized(at, "block-fp8-32", "deepseek_v3", **GROUPS, **YARN_SETTINGS),
    "no query rank": lambda at: write_checkpoint(at, "deepseek_v3", q_lora_rank=None, rope_interleave=False),
    "halves turned": lambda at: write_checkpoint(at, "deepseek_v3", rope_interleave=False, fused=True, **SCALED_ROPE),
    "kimi": write_kimi_k25,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("v3"), "deepseek_v3", num_attention_heads=8, **YARN_SETTINGS)


def logits_in_chunks(network):
    for pool in network.pools.values():
        pool.fill_(torch.nan)
    network.prefill(TOKENS[:4], 0, pages_of(network))
    pieces = [network.advance(TOKENS[a:b], a, pages_of(network)) for a, b in pairwise((4, 70, 71, 100))]
    return network.logits(torch.cat(pieces)).cpu()


def oracle_logits(folder):
    return reference.reference_logits(Checkpoint.open(folder), [*TOKENS, 0], 96, torch.float32, torch.device("cpu"))


def assert_matches(logits, folder):
    torch.testing.assert_close(logits, reference_logits(folder, TOKENS, torch.float32)[4:], atol=5e-4, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_both_forms_and_the_checks_oracle_give_the_logits_of_transformers(case, tmp_path, monkeypatch):
    folder = CASES[case](tmp_path)
    network = load(folder).network
    monkeypatch.setattr(latent_forms, "_MASKED_QUERIES", 50)
    monkeypatch.setattr(latent_forms, "_EXPANDED_BYTES", 200_000)  # so that the heads take turns
    for expands in (False, True):
        monkeypatch.setattr(latent_forms, "_expanding_pays", lambda *_, expands=expands: expands)
        assert_matches(logits_in_chunks(network), plain_twin(folder))
    assert_matches(oracle_logits(folder), plain_twin(folder))


def test_ranks_give_the_same_logits_whether_they_share_a_process_or_not(folder, tmp_path):
    assert_matches(logits_in_chunks(open_rank(folder, ALONE, ranks=8).network), folder)
    no_rank = CASES["no query rank"](tmp_path)
    assert_matches(on_each(2, lambda peers: logits_in_chunks(open_rank(no_rank, peers).network))[1], no_rank)
    with pytest.raises(MonolaneError, match="does not divide the model's 4 attention heads"):
        open_rank(no_rank, ALONE, ranks=8)


def test_kimi_k2_is_deepseek_v3_under_another_name(tmp_path):
    expected = describe(Checkpoint.open(write_checkpoint(tmp_path, "deepseek_v3")))
    edit_config(tmp_path, model_type="kimi_k2")
    assert describe(Checkpoint.open(tmp_path)) == expected


def test_kimi_has_the_settings_and_the_weights_that_transformers_finds_in_it(tmp_path):
    checkpoint = Checkpoint.open(write_kimi_k25(tmp_path))
    theirs = AutoConfig.from_pretrained(tmp_path).text_config
    assert checkpoint.config.rope_parameters == theirs.rope_parameters
    assert checkpoint.config.rope_parameters.items() >= YARN.items()
    formats = describe(checkpoint).stages[-2].formats
    assert {role: str(each) for role, each in formats.items()} == dict.fromkeys(
        ("gate_up", "down"), "int4 in groups of 32"
    )


@pytest.mark.parametrize("original", [True, False])
def test_kimi_loads_as_transformers_saves_it(tmp_path, original):
    text = AutoModelForCausalLM.from_pretrained(plain := write_checkpoint(tmp_path / "text", "deepseek_v3"))
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("kimi_k25", text_config=text.config, vision_config=vision, tie_word_embeddings=False)
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(tmp_path, save_original_format=original)
    assert_matches(logits_in_chunks(load(tmp_path).network), plain)
    assert_matches(oracle_logits(tmp_path), plain)


def test_an_mtp_layer_is_found_even_if_the_model_is_cut_short(tmp_path):
    assert not find_mtp(Checkpoint.open(write_checkpoint(tmp_path, "deepseek_v3", num_hidden_layers=3)))
    cut = Checkpoint.open(add_mtp_layer(tmp_path), CheckpointOptions(hf_overrides={"num_hidden_layers": 1}))
    assert with_mtp(describe(cut), cut).drafter.stages[2].tensors("out") == ("model.layers.3.self_attn.o_proj.weight",)


def test_a_second_turn_resumes_from_the_prefix_cache(folder):
    greedy = SamplingParams(temperature=0, max_tokens=6)
    with LLM(folder, backend="torch", dtype="float32") as llm:
        cold, again = (llm.generate(TOKENS, greedy) for _ in range(2))
    assert (cold.stats.cached_tokens, again.stats.cached_tokens) == (0, 64)
    assert again.token_ids == cold.token_ids


def test_an_fp8_cache_is_refused(folder):
    with pytest.raises(MonolaneError, match="kv_cache_dtype=fp8 is not supported for this model"):
        LLM(folder, backend="torch", kv_cache_dtype="fp8")


CHATS = {
    "glm4_7": (
        lambda at, **sizes: write_checkpoint(at, "glm4_moe_lite", **sizes),
        "Look.</think><tool_call>read<arg_key>path</arg_key><arg_value>a.py</arg_value></tool_call>",
    ),
    "deepseekv3_v4": (
        lambda at, **sizes: write_checkpoint(at, "deepseek_v3", **sizes),
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>read\n"
        '```json\n{"path": "a.py"}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>',
    ),
    "kimi": (
        write_kimi_k25,
        "Look.</think><|tool_calls_section_begin|><|tool_call_begin|>functions.read:0<|tool_call_argument_begin|>"
        '{"path": "a.py"}<|tool_call_end|><|tool_calls_section_end|>',
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CHATS)
def test_each_family_calls_a_tool_in_its_own_format(name, tmp_path, smollm2):
    """The answer is dictated, since the weights are random."""
    write, answer = CHATS[name]
    write(tmp_path, vocab_size=write_family(tmp_path, smollm2, name), num_hidden_layers=1)
    parameters = {"type": "object", "properties": {"path": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "read", "description": "Reads.", "parameters": parameters}}]
    with LLM(tmp_path, backend="torch", dtype="float32") as llm:
        dictate(llm._pipeline, lambda _: answer)
        out = llm.chat([{"role": "user", "content": "Open a.py"}], SamplingParams(max_tokens=100), tools=tools)
    assert [(call.name, json.loads(call.arguments)) for call in out.tool_calls] == [("read", {"path": "a.py"})]
    assert (out.reasoning or "") == ("Look." if "</think>" in answer else "")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"attention_bias": True}, "attention_bias=True is not supported"),
        ({"index_topk": 2048}, "index_topk=2048 is not supported"),
        ({"kv_lora_rank": 1024}, "kv_lora_rank in the config must be at most 512"),
        ({"qk_rope_head_dim": 8}, "qk_rope_head_dim in the config must be a positive multiple of 16"),
        ({"num_key_value_heads": 2}, r"num_key_value_heads \(2\) to be num_attention_heads \(8\)"),
        ({"first_k_dense_replace": -1}, "first_k_dense_replace in the config must be a number of layers"),
        ({"model_type": "glm4_moe_lite", "first_k_dense_replace": 2}, "disagrees with mlp_layer_types"),
        ({"model_type": "glm4_moe_lite", "mlp_layer_types": ["dense", "other"]}, "mlp_layer_types"),
        ({"model_type": "kimi_k25"}, "text_config in .* must be the settings of a kimi_k2 model"),
        ({"model_type": "kimi_k25", "architectures": ["KimiK25ForRewards"]}, "no plain kimi_k25 model"),
    ],
)
def test_a_config_that_means_another_model_is_refused(folder, tmp_path, settings, message):
    config = json.loads((folder / "config.json").read_text()) | {"architectures": None} | settings
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(MonolaneError, match=message):
        describe(Checkpoint.open(tmp_path, random_weights=True))
