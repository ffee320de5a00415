"""`bench --stored-experts` and `--rank-of`."""

import json
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

from monolane.backends import BackendOptions
from monolane.backends.pytorch import TorchBackend
from monolane.bench.shapes import SHAPES
from monolane.bench.subject import open_pipeline
from monolane.check.compare import forced_logits
from monolane.checkpoint.folder import Checkpoint
from monolane.cli import app
from monolane.kernel.plan import Plan
from monolane.kernel.target import Target
from monolane.models import describe
from monolane.models.model import Portion
from monolane.models.sharding import split
from monolane.progress import silent
from tests.backends.torch_rig import pages_of
from tests.support.checkpoints import DEFAULTS, FAMILY_DEFAULTS, write_checkpoint
from tests.support.deepseek_v4 import write_deepseek_v4
from tests.support.latent import write_kimi_k25
from tests.support.shapes import model_of

BF16 = torch.bfloat16
H200 = Target.nvidia(132, 227 << 10, (9, 0))
LANES = {"hidden_size": 128, "intermediate_size": 128, "vocab_size": 256, "num_attention_heads": 8}
CONFIGS = {
    "llama": DEFAULTS | {"model_type": "llama"},
    "gpt_oss": DEFAULTS
    | FAMILY_DEFAULTS["gpt_oss"]
    | {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}},
    "hybrid": DEFAULTS | FAMILY_DEFAULTS["qwen3_next"] | {"model_type": "qwen3_next", "num_nextn_predict_layers": 1},
    "lanes": SHAPES["Laneformer-2B"] | LANES | {"num_key_value_heads": 8, "num_hidden_layers": 4, "swa_layers": [0]},
}


def config_of(folder, name):
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    return str(folder / "config.json")


def bench(config, flags):
    return CliRunner().invoke(
        app, ["bench", config, "--context", "4", "--tokens", "4", *flags.split()], catch_exceptions=False
    )


@pytest.mark.parametrize(
    ("name", "spared_bytes"),
    [("gpt-oss-120b", 36 * 112 * 3 * 2880 * 23 * 68), ("Qwen3-Coder-Next-FP8", 48 * 496 * 3 * 512 * 16 * 132)],
)
def test_stored_experts_shrink_the_weights_and_not_what_a_token_reads(name, spared_bytes):
    whole = model_of(name)
    folded = split(replace(whole, portion=Portion(stored_experts=16)), 1)
    assert folded.bytes_per_token(BF16, 100) == whole.bytes_per_token(BF16, 100)
    assert whole.weight_bytes(BF16) - folded.weight_bytes(BF16) == pytest.approx(spared_bytes, rel=0.002)  # biases


@pytest.mark.parametrize(("name", "ranks"), [("Llama-3.1-8B", 8), ("gpt-oss-120b", 4), ("Qwen3.6-35B-A3B", 2)])
def test_a_lone_rank_has_the_blocks_formats_and_tiles_of_a_real_one(name, ranks):
    whole = model_of(name, mtp=name.startswith("Qwen"))
    lone, real = (
        Plan.of(replace(whole, portion=Portion(rank_of=ranks)), BF16, H200),
        Plan.of(whole, BF16, H200, ranks, ranks),
    )
    assert (lone.stages, lone.grid) == (real.stages, real.grid)
    for ours, theirs in zip(lone.model.all_stages, real.model.all_stages, strict=True):
        assert (ours.block, ours.formats, ours.shard_sum.now) == (theirs.block, theirs.formats, False)


@pytest.mark.parametrize(
    ("name", "flags", "labels"),
    [
        ("llama", "--rank-of 2", {"rank_of": 2}),
        ("lanes", "--rank-of 2", {"rank_of": 2}),
        ("lanes", "--rank-of 8", {"rank_of": 8}),
        ("hybrid", "--stored-experts 3", {"stored_experts": 3}),
        ("gpt_oss", "--stored-experts 4 --rank-of 2", {"stored_experts": 4, "rank_of": 2}),
    ],
)
def test_a_run_is_labelled_and_counts_its_own_bytes(tmp_path, name, flags, labels):
    config, usual = config_of(tmp_path, name), "--random-weights --backend torch"
    whole, part = (json.loads(bench(config, f"{usual} --json {more}").stdout) for more in ("", flags))
    assert {key: part[key] for key in part.keys() - whole.keys()} == labels
    assert 1 <= part["bytes_per_token"] * labels.get("rank_of", 1) / whole["bytes_per_token"] < 1.4
    text = bench(config, f"{usual} {flags}").stdout
    assert ("an upper bound" in text, "folded onto" in text) == ("rank_of" in labels, "stored_experts" in labels)


@pytest.mark.parametrize(
    "write",
    [write_kimi_k25, write_deepseek_v4, lambda folder: write_checkpoint(folder, "qwen4_exp")],
    ids=["kimi", "deepseek_v4", "qwen4"],
)
def test_the_families_that_need_them_take_both_at_once(tmp_path, write):
    flags = "--random-weights --backend torch --json --stored-experts 4 --rank-of 2"
    row = json.loads(bench(str(write(tmp_path) / "config.json"), flags).stdout)
    assert (row["stored_experts"], row["rank_of"], row["decode_tokens_per_s"] > 0) == (4, 2, True)


def test_real_ranks_share_the_stored_experts_as_one_holds_them(tmp_path):
    checkpoint = Checkpoint.open(config_of(tmp_path, "gpt_oss"), random_weights=True)
    model, logits = replace(describe(checkpoint), portion=Portion(stored_experts=4)), []
    for ranks in (1, 2):
        options = BackendOptions(max_model_len=1024, tensor_parallel_size=ranks)
        network = TorchBackend(model, checkpoint.tensors, torch.float32, options, silent).network
        logits.append(network.logits(network.advance(range(20), 0, pages_of(network))))
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_the_kernel_folds_as_prefill_does_and_no_token_takes_an_expert_twice(tmp_path):
    config, tokens, results = config_of(tmp_path, "hybrid"), list(range(3, 160, 7)), []
    for options in (BackendOptions(backend="sim", speculate="mtp"), BackendOptions(backend="torch")):
        pipeline = open_pipeline(config, 64, options, random_weights=True, portion=Portion(5, 2))
        with pipeline.engine.backend.network.recording_routes() as routes:
            logits = forced_logits(pipeline.engine, tokens, 16)
        results.append((logits, torch.stack(routes.of_choosers(), dim=1)[6:22]))
        pipeline.close()
    (logits, routes), (expected, expected_routes) = results
    assert [set(routes[..., rank].flatten().tolist()) for rank in range(2)] == [{0, 1}, {2, 3}]
    assert (routes == expected_routes).float().mean() > 0.9
    assert ((logits - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.05


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("gpt_oss", "--stored-experts 4", "add --random-weights"),
        ("llama", "--rank-of 2", "add --random-weights"),
        ("llama", "--random-weights --stored-experts 4", "needs a model with experts"),
        ("gpt_oss", "--random-weights --stored-experts 0", "from the 2 that a token takes to the 8 of a layer, not 0"),
        ("gpt_oss", "--random-weights --stored-experts 9", "not 9"),
        ("gpt_oss", "--random-weights --stored-experts 4 --baseline", "--baseline"),
        ("llama", "--random-weights --rank-of 3", "one of 2, 4, 8, not 3"),
        ("llama", "--random-weights --rank-of 8", "--rank-of 8 is not possible"),
        ("llama", "--random-weights --rank-of 2 --http", "whole vocabulary"),
        ("llama", "--random-weights --rank-of 2 --tensor-parallel-size 2", "drop --tensor-parallel-size"),
    ],
)
def test_what_cannot_be_timed_is_refused(tmp_path, name, flags, message):
    result = bench(config_of(tmp_path, name), flags)
    assert result.exit_code == 1
    assert message in result.stderr
