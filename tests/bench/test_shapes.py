import json
import math
from types import SimpleNamespace

import pytest
import torch

from monolane.backends import BackendOptions
from monolane.bench import subject
from monolane.bench.baseline import Transformers
from monolane.bench.measure import extra_memory_bytes
from monolane.bench.shapes import SHAPES, drafter_folder, shape_folder
from monolane.bench.subject import open_pipeline
from monolane.checkpoint.drafter import DraftCheckpoint
from monolane.checkpoint.folder import Checkpoint
from monolane.errors import MonolaneError
from monolane.models import describe
from monolane.models.sharding import split
from tests.support.checkpoints import write_checkpoint

BILLIONS = {
    "Llama-3.2-1B": 1.24,
    "Llama-3.1-8B": 8.03,
    "Dense-2B": 2.32,
    "Laneformer-2B": 2.32,
    "Qwen2.5-Coder-1.5B": 1.54,
    "Qwen3-0.6B": 0.60,
    "Qwen3-1.7B": 1.72,
    "Qwen3-8B": 8.19,
    "Qwen3.8-27B": 26.90,  # without its vision tower and its draft layer
    "GLM-4.7-Flash": 29.94,  # without its draft layer
    "Qwen4-35B-A3B": 35.04,  # as transformers counts them, without its n-gram table and its draft layer
}
# The bytes that a token reads in the published files, and what our scale words and padding add.
# Recurrent state goes both ways, with four FP32 values of history for each channel.
_STATE_BYTES = 2 * 4 * (32 * 128 * 128 + 8192 * 4)
_NEXT_FP8_WEIGHTS = 36 * 33_554_432 + 12 * 27_262_976 + 48 * 11 * 3_145_728
TRAFFIC = {
    "Qwen3-Coder-Next-FP8": (3_931_863_552, 36 * _STATE_BYTES, _NEXT_FP8_WEIGHTS * (4 * 128 - 2) // 128**2),
    "Qwen3.6-35B-A3B": (5_892_863_232, 30 * _STATE_BYTES),
    "Qwen3-Coder-30B-A3B": (6_083_739_648, 0),
    "Qwen3-Coder-30B-A3B-FP8": (3_366_162_432, 48 * (18_874_368 + 8 * 4_718_592) * (4 * 128 - 2) // 128**2),
    "Kimi-K2.6": (32_986_531_072, -60 * 8 * 3 * 8),  # we do not read the tensors of the experts' shapes
    "gpt-oss-20b": (3_708_089_088, 24 * 4 * 3 * 2880 * 34),
    "gpt-oss-120b": (5_002_907_904, 36 * 4 * 3 * 2880 * 34),
}


def model_of(*arguments):
    with shape_folder(*arguments) as folder:
        return describe(Checkpoint.open(folder, random_weights=True))


@pytest.mark.parametrize(
    "name", [name for name in SHAPES if name not in TRAFFIC and not name.endswith("FP8") and "V4" not in name]
)
def test_a_shape_has_its_known_number_of_parameters(name):
    """The tests of `estimate` compare DeepSeek-V4 with its files."""
    assert model_of(name, 128).weight_bytes(torch.bfloat16) / 2e9 == pytest.approx(BILLIONS[name], abs=0.005)


@pytest.mark.parametrize("name", TRAFFIC)
def test_a_token_reads_only_its_chosen_experts(name):
    assert model_of(name, 128).bytes_per_token(torch.bfloat16, 0) == sum(TRAFFIC[name])


def test_the_drafters_shape_has_its_published_number_of_parameters_and_fits_its_target_whole_or_cut():
    for layers, taps in ((None, (6, 20, 34, 48, 62)), (4, (0, 1, 2, 3))):
        with (
            shape_folder("Qwen3.8-27B", 128, layers) as target,
            drafter_folder("Qwen3.8-27B-DFlash2", layers) as folder,
        ):
            draft = DraftCheckpoint.open(folder, random_weights=True)
            draft.check_against(Checkpoint.open(target, random_weights=True))
        assert draft.taps == taps
        assert layers or sum(map(math.prod, draft.shapes().values())) == 1_924_404_480


def test_a_pool_has_room_for_an_mtp_heads_layer(monkeypatch):
    monkeypatch.setattr(subject.Pipeline, "open", lambda source, options, **more: options.kv_cache_gb)
    options = (BackendOptions(backend="sim", speculate=mode) for mode in ("off", "mtp"))
    plain_gb, drafted_gb = (open_pipeline("Qwen3.8-27B", 2**17, each, random_weights=True) for each in options)
    assert (drafted_gb - plain_gb) * 1e9 == pytest.approx(2**17 * 2 * 4 * 256 * 2, rel=0.01)


def test_a_config_file_keeps_its_quantisation():
    with shape_folder("gpt-oss-20b", 128) as folder:
        assert model_of(str(folder / "config.json"), 128, 2).stages[2].formats["down"].kind == "mxfp4"


def test_a_cut_shape_keeps_both_kinds_of_layer_and_gains_the_context(tmp_path):
    windows = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 5}
    model = model_of(str(write_checkpoint(tmp_path, "qwen2", num_hidden_layers=7, **windows) / "config.json"), 5000, 4)
    assert [stage.block.window for stage in model.stages[1:-1:2]] == [None, None, 8, 8]
    assert model.max_positions == 5000


@pytest.mark.parametrize("layers", [6, 8])
def test_a_cut_hybrid_keeps_both_kinds_of_layer(tmp_path, layers):
    config = {"model_type": "qwen3_5", "text_config": {"num_hidden_layers": layers}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = model_of(str(tmp_path / "config.json"), 128, 4)
    assert {type(kind).__name__: layers for kind, layers in model.memories.items()} == {"Recurrent": 3, "Paged": 1}


def test_laneformer_has_its_published_count_and_26_exchanges():
    model = model_of("Laneformer-2B", 128)
    assert model.weight_bytes(torch.bfloat16) == 2 * 2_320_069_632
    assert sum(stage.shard_sum.kept for stage in split(model, 1).stages) == 26


@pytest.mark.parametrize("delay", [2, 6])
def test_a_cut_laneformer_keeps_both_kinds_of_layer_and_a_delayed_exchange(tmp_path, delay):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["Laneformer-2B"] | {"broadcast_delay": delay}))
    attention = split(model_of(str(tmp_path / "config.json"), 128, 4), 1).stages[1:-1:2]
    assert [(each.block.window, each.shard_sum.delay) for each in attention] == [
        (2048, 0),
        (2048, 0),
        (None, 4),
        (None, 4),
    ]


@pytest.mark.parametrize(
    ("name", "ranks", "token_bytes"),
    [("Laneformer-2B", 1, 92_160), ("Laneformer-2B", 4, 92_160 // 4), ("Qwen3-Coder-30B-A3B", 8, 48 * 2 * 128 * 2)],
)
def test_a_pool_is_sized_for_the_shards_of_one_rank(monkeypatch, name, ranks, token_bytes):
    monkeypatch.setattr(subject.Pipeline, "open", lambda source, options, **more: options)
    options = open_pipeline(name, 4096, BackendOptions(tensor_parallel_size=ranks), random_weights=True)
    assert 4096 < options.kv_cache_gb * 1e9 / token_bytes <= 4096 + 4 * 64


def test_lanes_have_a_baseline_and_count_as_weights_and_pool(tmp_path, monkeypatch):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "vocab_size": 128, "num_attention_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["Laneformer-2B"] | sizes | {"num_key_value_heads": 8}))
    options = BackendOptions(backend="torch")
    pipeline = open_pipeline(str(tmp_path / "config.json"), 64, options, random_weights=True, max_layers=2)
    assert Transformers(pipeline).decode_tokens_per_s([1, 2, 3], 3) > 0
    pipeline.close()

    backend = pipeline.engine.backend
    pool_bytes = sum(pool.nbytes for pool in set(backend.network.pools.values()))
    held_bytes = 2 * (2 * 7 + 2) * 128 * 128 + 2 * 8 * 5 * 128 + pool_bytes  # each lane has the gains
    monkeypatch.setattr(backend, "device", SimpleNamespace(type="cuda"))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, held_bytes + 1000))
    for name in ("memory_reserved", "max_memory_reserved"):
        monkeypatch.setattr(torch.cuda, name, lambda device: held_bytes)
    assert extra_memory_bytes(pipeline) == 1000


def test_a_shape_without_random_weights_is_not_looked_for_on_the_hub():
    with pytest.raises(MonolaneError, match="add --random-weights"):
        open_pipeline("Dense-2B", 128)
