"""Qwen4 through `Network`, against transformers."""

import json
import pickle
import shutil
from contextlib import closing
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING

from monolane.backends import BackendOptions
from monolane.backends.pytorch import TorchBackend
from monolane.bench.subject import open_pipeline
from monolane.blocks import Mlp
from monolane.check import compare, reference
from monolane.check.routing import Replay
from monolane.checkpoint import older_transformers
from monolane.checkpoint.folder import Checkpoint
from monolane.errors import MonolaneError
from monolane.models import describe
from monolane.progress import silent
from tests.backends.torch_rig import TOKENS, load
from tests.support.checkpoints import reference_logits, write_checkpoint
from tests.support.quantized import PLAIN
from tests.support.qwen4 import write_release
from tests.support.shapes import model_of

CPU = torch.device("cpu")
SLOTS = (2, 1)
TEXT = [7 if position in (1, 30, 31, 76) else token for position, token in enumerate(TOKENS)]  # 7 ends an n-gram
# With so many heads, no two groups tie with a score of zero. Transformers would choose between those at random.
UNTIED = {"indexer_n_heads": 24}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 1e4}
NEWER = pytest.mark.skipif("qwen4" not in CONFIG_MAPPING, reason="this transformers cannot write or run the type")
CASES = {
    "moe": ("qwen4_moe", {"shards": 3}),
    "dense, tied": ("qwen4", {"tie_word_embeddings": True, "output_gate_type": None}),
    "exp, with switches": (
        "qwen4_exp",
        {
            "fused": True,
            "ple_layer_ids": [1, 3],
            "ngram_size": 4,
            "heads_per_ngram": 1,
            "ple_embed_dim": 48,
            "ple_conv_kernel_size": 3,
            "indexer_compress_ratio": 2,
            "attention_bias": True,
            "norm_topk_prob": False,
            "rope_parameters": YARN | {"partial_rotary_factor": 0.25},
        },
    ),
}


def logits_in_chunks(backend):
    """Of `TEXT[4:]`. Chunks end inside groups and n-grams, on both sides of the indexer's budget."""
    network, pages = backend.network, backend.info.capacity.lone_pages(len(TEXT))
    for pool in network.pools.values():
        pool.fill_(torch.nan)
    network.prefill(TEXT[:1], 0, pages, SLOTS)
    network.prefill(TEXT[1:4], 1, pages, SLOTS)
    spans = pairwise((4, 6, 21, 77, 78, 79, 100))
    return network.logits(torch.cat([network.advance(TEXT[a:b], a, pages, SLOTS) for a, b in spans])).cpu()


def assert_matches(folder, plain):
    """The oracle's indexers are hooked, and left to their own choices."""
    expected, checkpoint = reference_logits(plain, TEXT, torch.float32)[4:], Checkpoint.open(folder)
    backend = load(folder)
    with backend.network.recording_routes() as routes:
        torch.testing.assert_close(logits_in_chunks(backend), expected, atol=5e-4, rtol=0)
    hook = Replay([torch.full_like(each, -1) for each in routes.of_choosers()])
    oracle = reference.reference_logits(checkpoint, [*TEXT, 0], 96, torch.float32, CPU, hook)
    torch.testing.assert_close(oracle, expected, atol=5e-4, rtol=0)


@pytest.mark.parametrize("case", [pytest.param(case, marks=[] if "exp" in case else NEWER) for case in CASES])
def test_logits_are_those_of_transformers(tmp_path, case):
    family, settings = CASES[case]
    assert_matches(write_checkpoint(tmp_path, family, **UNTIED, **settings), tmp_path)


@pytest.mark.parametrize("coding", ["fp8", "nvfp4"])
def test_a_quantised_release_gives_the_logits_of_its_weights(tmp_path, coding):
    assert_matches(write_release(tmp_path, coding, **UNTIED), tmp_path / PLAIN)
    _, size_bytes = describe(Checkpoint.open(tmp_path)).offloadable_places(torch.bfloat16)
    assert size_bytes == 513 * {"fp8": 16, "nvfp4": 32}[coding]  # the table stays as small as it was, but for padding


@NEWER
@pytest.mark.parametrize("family", ["qwen4", "qwen4_moe"])
def test_a_transformers_that_has_only_the_first_type_reads_the_others(tmp_path, monkeypatch, family):
    expected = reference_logits(write_checkpoint(tmp_path, family, **UNTIED), TEXT, torch.float32)[4:]
    monkeypatch.setattr(older_transformers, "CONFIG_MAPPING", ("qwen4_exp", "qwen4_exp_text"))
    checkpoint = pickle.loads(pickle.dumps(Checkpoint.open(tmp_path).for_another_process()))
    assert (type(checkpoint.config).__name__, checkpoint.config.model_type) == ("Qwen4ExpTextConfig", f"{family}_text")
    torch.testing.assert_close(logits_in_chunks(load(tmp_path)), expected, atol=5e-4, rtol=0)
    oracle = reference.load_model(checkpoint, torch.float32, CPU)(torch.tensor([TEXT]), use_cache=False).logits[0, 4:]
    torch.testing.assert_close(oracle, expected, atol=5e-4, rtol=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("qwen4"), "qwen4_exp", **UNTIED)


def with_tensors(source, target, change):
    """A copy whose tensors `change(tensors, module)` has edited. The module is the n-gram layer's embedding."""
    shutil.copy(source / "config.json", target)
    tensors = load_file(source / "model.safetensors")
    change(tensors, "model.language_model.layers.2.ple.ple_embedding")
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    return target


@pytest.mark.parametrize(("family", "name"), [("qwen4_moe", "Qwen4Moe"), ("qwen4", "Qwen4")])
def test_every_type_passes_the_check_on_random_weights_whatever_the_version(folder, tmp_path, family, name):
    config = json.loads((folder / "config.json").read_text())
    text = config["text_config"] | {"model_type": f"{family}_text"}
    if family == "qwen4":
        text = {key: value for key, value in text.items() if "expert" not in key and "ple_" not in key}
    config |= {"model_type": family, "architectures": [f"{name}ForConditionalGeneration"], "text_config": text}
    config["vision_config"]["model_type"] = f"{family}_vision"
    (tmp_path / "config.json").write_text(json.dumps(config))
    with closing(open_pipeline(str(tmp_path), 64, BackendOptions(backend="torch"), random_weights=True)) as pipeline:
        assert compare.check(pipeline.checkpoint, pipeline.engine, TEXT[:48], 8).passed
        stages = pipeline.engine.backend.network.model.stages
    assert any(isinstance(stage.block, Mlp) for stage in stages) == (family == "qwen4")


def test_ranks_divide_the_table_and_give_the_same_logits(folder):
    checkpoint, options = Checkpoint.open(folder), BackendOptions(tensor_parallel_size=4)
    split = TorchBackend(describe(checkpoint), checkpoint.tensors, torch.float32, options, silent)
    torch.testing.assert_close(logits_in_chunks(split), logits_in_chunks(load(folder)), atol=5e-4, rtol=0)
    assert split.info.capacity.offloadable_bytes == 4 * (512 // 4 + 1) * 16 * 4


def test_the_hashes_follow_from_the_config_and_the_table_may_be_one_tensor(folder, tmp_path):
    def change(tensors, module):
        for buffer in ("layer_multipliers", "ngram_heads_offsets", "ngram_heads_vocab_sizes"):
            del tensors[f"{module}.{buffer}"]
        shards = [tensors.pop(f"{module}.ngram_embedding.shard_{number}.weight") for number in range(4)]
        tensors[f"{module}.ngram_embedding.weight"] = torch.cat(shards)

    assert torch.equal(logits_in_chunks(load(with_tensors(folder, tmp_path, change))), logits_in_chunks(load(folder)))


def test_an_fp8_table_may_be_one_tensor_beside_its_scale(tmp_path):
    def change(tensors, module):
        shards = [tensors.pop(f"{module}.ngram_embedding.shard_{number}.weight") for number in range(4)]
        tensors[f"{module}.ngram_embedding.weight"] = torch.cat(shards)

    (joined := tmp_path / "joined").mkdir()
    with_tensors(write_release(tmp_path, "fp8", **UNTIED), joined, change)
    assert torch.equal(logits_in_chunks(load(joined)), logits_in_chunks(load(tmp_path)))


def test_stored_multipliers_count_before_the_configs(folder, tmp_path):
    with_tensors(folder, tmp_path, lambda tensors, module: tensors[f"{module}.layer_multipliers"].sub_(2))
    assert_matches(tmp_path, tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda all, at: all.pop(f"{at}.ngram_embedding.shard_2.weight"), "have 256 rows, but the config implies 512"),
        (
            lambda all, at: all.update({f"{at}.ngram_embedding.shard_0.weight_scale": torch.ones(1)}),
            "shard_0.weight_scale, which its config gives no use for",
        ),
        (lambda all, at: all[f"{at}.ngram_heads_vocab_sizes"].add_(50), "do not deal out its 512 rows in order"),
        (lambda all, at: all[f"{at}.layer_multipliers"].fill_(2**60), "a multiplier that overflows"),
        (
            lambda all, at: all.update({k: v.to(torch.float8_e4m3fn) for k, v in all.items() if ".shard_" in k}),
            r"ngram_embedding.weight_scale is missing",
        ),
    ],
)
def test_a_damaged_table_is_refused(folder, tmp_path, change, message):
    with pytest.raises(MonolaneError, match=message):
        describe(Checkpoint.open(with_tensors(folder, tmp_path, change)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hc_count": 2}, "hc_count=2 is not supported"),
        ({"hc_lowrank": 20}, "hc_lowrank in the config must be a positive multiple of 16"),
        ({"indexer_head_dim": 48}, "indexer_head_dim=48 is not supported"),
        ({"indexer_compress_ratio": 3}, "indexer_compress_ratio=3 is not supported"),
        ({"indexer_budget": 16384, "indexer_compress_ratio": 8}, "indexer_budget in the config must be at most 8192"),
        ({"indexer_budget": 4096, "indexer_compress_ratio": 2}, "indexer_budget in the config must be at most 2048"),
        ({"indexer_n_heads": 2**40}, "indexer_n_heads in the config must be at most"),
        ({"num_attention_heads": 2**40}, "num_attention_heads in the config must be at most"),
        ({"ple_embed_dim": 128}, "ple_embed_dim in the config must be at most 64"),
        ({"ngram_vocab_size_base": 2**40}, "ngram_vocab_size_base in the config must be at most"),
    ],
)
def test_a_config_that_cannot_run_is_refused(folder, tmp_path, changes, message):
    text = json.loads((folder / "config.json").read_text())["text_config"]
    (tmp_path / "config.json").write_text(json.dumps(text | changes))
    with pytest.raises(MonolaneError, match=message):
        describe(Checkpoint.open(tmp_path, random_weights=True))


def test_the_shape_has_the_published_tables():
    sizes = (model_of(name).offloadable_places(torch.bfloat16)[1] for name in ("Qwen4-35B-A3B", "Qwen4-35B-A3B-FP8"))
    assert [round(size / 2**30, 2) for size in sizes] == [38.15, 19.07]
    formats = {role for stage in model_of("Qwen4-35B-A3B-FP8").stages for role in stage.formats}
    assert formats == {"gate_up", "down"}  # of the routed experts
