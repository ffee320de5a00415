"""Laneformer on the torch backend in FP32, against its oracle, and what its loader refuses."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from monolane.backends import pytorch
from monolane.check import reference
from monolane.check.compare import Reference
from monolane.checkpoint import lanes
from monolane.checkpoint.folder import Checkpoint
from monolane.errors import MonolaneError
from monolane.models import describe
from monolane.models.sharding import split
from tests.backends.thread_peers import on_each, open_rank
from tests.backends.torch_rig import TOKENS, edit_config, pages_of
from tests.models.test_sharding import TEXT, logits_of, network_of
from tests.support.checkpoints import reference_logits
from tests.support.laneformer import write_laneformer

CPU = torch.device("cpu")
LLAMA3 = {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
RELEASED = {"broadcast_delay": 2, "num_hidden_layers": 5, "sliding_window": 9, "swa_layers": [0, 1, 2]}
FOUR = {"num_lanes": 4, "num_key_value_heads": 4}
BY_LANE, OWN_GAINS = {"lm_head_type": "vocab_parallel"}, {"replicated_rmsn_scale": False}
CASES = {
    "as released, each lane scoring its own tokens": RELEASED | BY_LANE,
    "the mean of own gains, ragged": FOUR | OWN_GAINS | {"vocab_size": 301, "use_attention_comm": False},
    "the sum, early, FP16": FOUR | {"pre_norm_lane_agg": True, "use_early_comm": True, "dtype": torch.float16},
    "tied by lane, FP32": FOUR | BY_LANE | OWN_GAINS | {"tie_word_embeddings": True, "dtype": torch.float32},
    "early without the MLP's exchange": FOUR | {"use_early_comm": True, "use_mlp_comm": False},
    "no delay": FOUR | {"broadcast_delay": 0, "use_mlp_comm": False, "rope_scaling": LLAMA3 | {"rope_type": "llama3"}},
    "one lane": OWN_GAINS | {"num_lanes": 1, "norm_eps": 0.1, "rope_theta": 500.0},
}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return write_laneformer(tmp_path_factory.mktemp("lanes"), **RELEASED)


@pytest.fixture
def folder(tmp_path, released):
    (tmp_path / "config.json").write_bytes((released / "config.json").read_bytes())
    (tmp_path / "model.safetensors").symlink_to(released / "model.safetensors")
    return tmp_path


def checked_against(checkpoint):
    """The logits that `monolane check` takes as exact, at the positions of `logits_of`."""
    device = pytorch.default_device()  # random weights depend on it
    return reference.reference_logits(checkpoint, [*TEXT, 0], len(TEXT) - 7, torch.float32, device).cpu()


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_logits_are_those_of_the_oracle(tmp_path, monkeypatch, case):
    monkeypatch.setattr(lanes, "_SLAB_VALUES", 3000)
    checkpoint = Checkpoint.open(write_laneformer(tmp_path, **CASES[case]))
    expected = reference_logits(tmp_path, TEXT, torch.float32)[7:]
    assert_close(logits_of(network_of(checkpoint, 1)), expected)
    assert_close(checked_against(checkpoint), expected)


@pytest.mark.parametrize("case", list(CASES)[:3])
def test_lanes_on_several_ranks_agree_with_the_oracle(tmp_path, case):
    write_laneformer(tmp_path, **CASES[case])
    first, *others = on_each(4, lambda peers: logits_of(open_rank(tmp_path, peers).network))
    assert_close(first, reference_logits(tmp_path, TEXT, torch.float32)[7:])
    assert all(torch.equal(first, each) for each in others)


def test_one_16_bit_sum_for_each_output_that_arrives_is_within_the_bound(released):
    def work(peers):
        network = open_rank(released, peers, torch.bfloat16).network
        peers.added.clear()
        return network.logits(network.advance(TOKENS, 0, pages_of(network))).cpu(), peers.added

    logits, added = on_each(2, work)[0]
    shape = (len(TOKENS), 128)
    assert added == [*(1 + 2 * 3) * [(torch.bfloat16, shape)], (torch.float32, shape)]
    assert Reference.compute(Checkpoint.open(released), [*TOKENS, 0], 100, torch.bfloat16, CPU).compare(logits).passed


@pytest.mark.parametrize(("kind", "width", "random"), [("fp8", 256, False), ("int4", 192, True)])
def test_quantised_lanes_give_the_logits_of_their_weights(tmp_path, monkeypatch, kind, width, random):
    monkeypatch.setattr(pytorch, "_PACKED_ON", ("cpu", "cuda"))
    write_laneformer(tmp_path, **FOUR, **BY_LANE, **OWN_GAINS, intermediate_size=width)
    plain = Checkpoint.open(tmp_path, random_weights=random)
    ours = logits_of(network_of(plain.quantized(kind), 2))
    assert_close(ours, checked_against(plain.quantized(kind)))
    assert (ours - checked_against(plain)).abs().max() > 0.05
    assert ours.std().item() == pytest.approx(2, abs=0.3)


def test_a_config_as_transformers_5_spells_it_loads_and_its_code_is_not_run(folder, released):
    (folder / "lanes.py").write_text("raise SystemExit")
    code = {"AutoConfig": "lanes.Config", "AutoModelForCausalLM": "lanes.Model"}
    rope = {"rope_type": "default", "rope_theta": 1e4}
    edit_config(folder, ("rope_theta",), auto_map=code, rope_parameters=rope, head_dim=16, hidden_act="silu")
    assert describe(Checkpoint.open(folder)) == describe(Checkpoint.open(released))
    assert_close(checked_against(Checkpoint.open(folder)), reference_logits(released, TEXT, torch.float32)[7:])


def test_no_switch_has_a_default(folder, released):
    config = json.loads((released / "config.json").read_text())
    optional = ("architectures", "dtype", "model_type", "initializer_range", "use_cache", "transformers_version")
    required = [key for key in config if key not in (*optional, "rope_scaling") and not key.endswith("_token_id")]
    assert len(required) == 20
    for key in required:
        (folder / "config.json").write_text(json.dumps({name: config[name] for name in config if name != key}))
        with pytest.raises(MonolaneError, match=f"lacks {key},"):
            Checkpoint.open(folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lm_head_type": "lane"}, "lm_head_type must be one of replicate, vocab_parallel, not 'lane'"),
        ({"use_final_comm": True}, "use_final_comm, which we do not know"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config, which we do not know"),
        ({"use_mlp_comm": None}, "use_mlp_comm must be true or false"),
        ({"num_lanes": 8.0}, "num_lanes must be an integer"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"head_dim": 32}, "head_dim is 32"),
        ({"norm_eps": 0.0}, "norm_eps .* positive"),
        ({"rope_theta": None}, "rope_theta must be a number"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}}, "two values for rope_theta"),
        ({"rope_scaling": LLAMA3}, "must have rope_type 'llama3'"),
        ({"rope_scaling": LLAMA3 | {"rope_type": "llama3", "low_freq_factor": 4.0}}, "less than its high_freq_factor"),
        ({"swa_layers": None}, "swa_layers must list layers from 0 to 4"),
        ({"swa_layers": [-1]}, "swa_layers must list layers from 0 to 4"),
        ({"sliding_window": None}, "no sliding_window"),
        ({"intermediate_size": 192}, "intermediate_size .* multiple of 128"),
        (BY_LANE | {"vocab_size": 320}, "vocab_size .* multiple of 128"),
        (BY_LANE, r"lm_head.weight has shape \[384, 128\], but the config implies \[8, 48, 128\]"),
        ({"num_lanes": 4}, r"wq.weight has shape \[8, 16, 128\], but the config implies \[4, 32, 128\]"),
        (OWN_GAINS, "attention_norm.scale is missing"),
        ({"num_hidden_layers": 4}, r"tensor model.layers.4\..*no use"),
    ],
)
def test_a_config_that_is_not_understood_is_refused(folder, settings, message):
    edit_config(folder, **settings)
    with pytest.raises(MonolaneError, match=message):
        describe(Checkpoint.open(folder))


def test_a_stray_tensor_is_refused_wherever_it_is(folder):
    path = folder / "model.safetensors"
    tensors = {name: values.clone() for name, values in load_file(path).items()}
    path.unlink()
    save_file(tensors | {"model.lane_gate": torch.ones(8)}, path)
    with pytest.raises(MonolaneError, match=r"model\.lane_gate, which its config gives no use for"):
        describe(Checkpoint.open(folder))


def test_ranks_must_divide_the_lanes(tmp_path):
    with pytest.raises(MonolaneError, match="tensor_parallel_size=8 does not divide the model's 4 lanes"):
        split(describe(Checkpoint.open(write_laneformer(tmp_path, **FOUR))), 8)
