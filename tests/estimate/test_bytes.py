"""Bytes and memory, against published checkpoints' sizes, files on disk and the engine's own plan."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from monolane.backends import BackendOptions, capacity
from monolane.checkpoint import hub
from monolane.checkpoint.folder import Checkpoint
from monolane.errors import MonolaneError
from monolane.estimate.forecast import forecast
from monolane.estimate.opening import open_workload
from monolane.kernel.cards import CARDS
from monolane.models import describe
from monolane.models.sharding import split
from tests.support.quantized import write_quantized

# From the tensors of the published files: the weights that a token reads, and GB of cache and state after 32,768.
PUBLISHED = {
    "Llama-3.2-1B": (2_471_632_896, 1.07),
    "Qwen2.5-Coder-1.5B": (3_087_431_680, 0.94),
    "Qwen3-8B": (15_136_819_200, 4.83),
    "Qwen3-Coder-30B-A3B-FP8": (3_366_162_432, 3.22),
    "Qwen3-Coder-Next-FP8": (3_931_863_552, 0.96),
    "Qwen3.6-35B-A3B": (5_892_863_232, 0.80),
    "gpt-oss-120b": (5_002_907_904, 1.21),
    "DeepSeek-V4-Flash": (11_217_580_396, 0.07),
    "GLM-4.7-Flash": (7_159_153_664, 1.77),
    "Kimi-K2.6": (32_986_531_072, 2.30),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_token_reads_what_the_published_files_say(name):
    workload, (weight_bytes, cache_gb) = open_workload(name), PUBLISHED[name]
    assert workload.weight_bytes_per_token == pytest.approx(weight_bytes, rel=1e-4)
    # DeepSeek-V4's indexer reads no weights for its queries until it has to choose, at 2,052 tokens.
    unread_bytes = 21 * 8192 * 1024 * 33 // 32 if name.startswith("DeepSeek") else 0
    first_bytes = workload.bytes_per_token(0) + unread_bytes
    assert 1 <= first_bytes / workload.weight_bytes_per_token < 1.07  # our scales, and any state
    state_bytes = (
        2 * workload.model.cache_sizes(torch.bfloat16).slot_bytes if name.endswith(("Next-FP8", "35B-A3B")) else 0
    )
    cache_bytes = workload.bytes_per_token(32_768) - first_bytes
    assert (cache_bytes + state_bytes) / 1e9 == pytest.approx(cache_gb, abs=0.006)
    assert sum(sum(phase.size_bytes.values()) for phase in workload.phases(32_768)) == pytest.approx(
        workload.bytes_per_token(32_768), abs=1
    )


@pytest.mark.parametrize(
    ("variant", "key", "entry"),
    [
        ("block-fp8-32", "modules_to_not_convert", "model.layers.*.self_attn"),
        ("awq-32", "modules_to_not_convert", "self_attn"),
        ("w4a16-32", "ignore", r"re:model\.language_model\..*self_attn"),
        ("ct-fp8-channel", "ignore", "re:.*self_attn"),
        ("gptq-zeros-32", "modules_to_not_convert", "self_attn"),
        ("modelopt-nvfp4", "exclude_modules", "model.language_model.layers.*.self_attn*"),
    ],
)
def test_the_config_alone_gives_the_bytes_of_the_files_and_of_bench(tmp_path, variant, key, entry):
    folder = write_quantized(tmp_path, variant, skip=("lm_head", "self_attn"))
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"][key] = ["lm_head", "mlp.gate", entry]  # a router's name, which gate_proj is not
    (folder / "config.json").write_text(json.dumps(config))
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"][0]
    trifles = ("_shape", "input_scale", "k_scale", "scale_2", "g_idx")
    on_disk = sum(each.nbytes for name, each in tensors.items() if not name.endswith(trifles))
    loaded = describe(Checkpoint.open(folder)).bytes_per_token(torch.bfloat16, 100)
    (folder / "model.safetensors").unlink()
    workload = open_workload(str(folder))
    assert (workload.weight_bytes_per_token, workload.bytes_per_token(100)) == (on_disk, loaded)


def test_weights_quantised_while_loading_count_as_they_are_held():
    workload, matrices = open_workload("Dense-2B", quantization="int4"), 2_320_069_632 - 32_000 * 3072 - 31 * 3072
    assert workload.weight_bytes_per_token == workload.bytes_per_token(0) == matrices * 68 // 128 + 2 * 32 * 3072


def test_of_a_model_on_the_hub_only_the_config_is_fetched(monkeypatch, smollm2):
    asked = []
    monkeypatch.setattr(hub, "hf_hub_download", lambda repo, name, **_: asked.append(name) or smollm2 / name)
    monkeypatch.setattr(hub, "snapshot_download", lambda *_, allow_patterns, **__: asked.extend(allow_patterns))
    monkeypatch.setattr(hub.HfApi, "list_repo_files", lambda *_, **__: ["config.json", "model.safetensors"])
    monkeypatch.setattr(hub, "get_hf_file_metadata", lambda *_, **__: None)
    assert open_workload("someone/small").weight_bytes_per_token == 2 * (134_515_008 + 576)
    assert all(name.endswith("config.json") for name in asked)


@pytest.mark.parametrize(
    ("name", "free_gb"), [("Qwen3-Coder-30B-A3B", 83.7), ("Qwen3-Coder-Next-FP8", 86), ("Laneformer-2B", 6.9)]
)
def test_the_longest_context_is_the_longest_that_the_engine_accepts(monkeypatch, name, free_gb):
    workload, card = open_workload(name), replace(CARDS["h100"], free_bytes=round(free_gb * 1e9))
    longest, model = forecast(workload, card).max_context, split(workload.model, 1)
    monkeypatch.setattr(capacity, "free_bytes", lambda device: card.free_bytes)

    def plan(length):
        weight_bytes = model.shards * model.weight_bytes(torch.bfloat16)
        options = BackendOptions(max_model_len=length)
        return capacity.plan_capacity(model, torch.bfloat16, options, torch.device("cuda"), weight_bytes)

    assert plan(longest).max_positions == longest
    with pytest.raises(MonolaneError, match="does not fit"):
        plan(longest + 1)
    assert [forecast(workload, card, length).fits for length in (longest, longest + 1)] == [True, False]


@pytest.mark.parametrize(
    ("name", "weight_gib", "token_bytes", "gpus"),
    [("DeepSeek-V4-Flash", 145.30 + 0.17 - 0.07, 6880 + 192_512 // 32, 2), ("Kimi-K2.6", 553.40, 70_272, 8)],
)
def test_a_large_model_has_the_size_of_its_files_and_needs_several_cards(name, weight_gib, token_bytes, gpus):
    """V4 gains FP8's scales for each row, and loses half of its connections' mixers and of its tables of experts.

    The prefix cache has room for its windows and its compressors' inputs at one position in 32.
    """
    whole = open_workload(name)
    assert whole.model.weight_bytes(torch.bfloat16) / 2**30 == pytest.approx(weight_gib, abs=0.01)
    assert whole.memory_bytes(65_536) - whole.memory_bytes(32_768) == 32_768 * token_bytes
    fewer, enough = (forecast(open_workload(name, count), CARDS["h200"]) for count in (gpus // 2, gpus))
    assert (fewer.fits, fewer.max_context, enough.fits) == (False, 0, True)
