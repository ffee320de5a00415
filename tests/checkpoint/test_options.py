"""Overrides give the model that a config edited by hand gives."""

import json
import pickle

import pytest
import torch
from safetensors.torch import save_file

from monolane.checkpoint.files import INDEX_FILE
from monolane.checkpoint.folder import Checkpoint
from monolane.checkpoint.options import CheckpointOptions
from monolane.errors import MonolaneError
from monolane.models import describe
from monolane.sampling import SamplingParams, resolve
from tests.support.checkpoints import DEFAULTS, FAMILY_DEFAULTS

YARN = {"factor": 4.0, "original_max_position_embeddings": 2048}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | {
    "original_max_position_embeddings": 512
}
QWEN3 = DEFAULTS | {"model_type": "qwen3", "head_dim": 16}
OLD, NEW = {"rope_theta": 1e6, "rope_scaling": None}, {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}


@pytest.fixture
def opened(tmp_path):
    def open_with(settings, **options):
        (tmp_path / "config.json").write_text(json.dumps(settings))
        return Checkpoint.open(tmp_path, CheckpointOptions(**options), random_weights=True)

    return open_with


@pytest.mark.parametrize("stored", [OLD, NEW, OLD | {"rope_scaling": LLAMA3}])
@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("kind", ["type", "rope_type"])
def test_yarn_takes_effect_in_any_spelling_and_keeps_the_base(opened, stored, key, kind):
    by_hand = describe(opened(QWEN3 | {"rope_parameters": YARN | {"rope_type": "yarn", "rope_theta": 1e6}}))
    overridden = describe(opened(QWEN3 | stored, hf_overrides={key: YARN | {kind: "yarn"}}))
    assert (overridden, overridden.max_positions) == (by_hand, 8192)


@pytest.mark.parametrize(
    ("stored", "overrides"),
    [
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}}, {"rope_theta": 1e6}),
        ({"rope_parameters": LLAMA3 | {"rope_theta": 1e6}}, {"rope_scaling": None}),
    ],
)
def test_the_base_can_be_changed_and_scaling_turned_off(opened, stored, overrides):
    assert describe(opened(QWEN3 | stored, hf_overrides=overrides)) == describe(opened(QWEN3 | NEW))


@pytest.mark.parametrize("wrap", [lambda inner: inner, lambda inner: {"text_config": inner}])
def test_an_override_reaches_the_language_model_beside_a_vision_tower(opened, wrap):
    settings = {"model_type": "qwen3_5", "text_config": DEFAULTS | FAMILY_DEFAULTS["qwen3_5"]}
    model = describe(opened(settings, hf_overrides=wrap({"max_position_embeddings": 5000})))
    assert (model.max_positions, model.vocab) == (5000, 320)


def test_a_temperature_counts_though_the_checkpoint_says_not_to_sample(opened, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"do_sample": false, "top_k": 7, "top_p": 0.5}')
    checkpoint = opened(QWEN3, generation_overrides={"temperature": 0.5, "top_p": None, "eos_token_id": [3]})
    sampling = resolve(SamplingParams(), checkpoint.generation, 320)
    assert (sampling.temperature, sampling.top_k, sampling.top_p, checkpoint.eos_ids) == (0.5, 7, 1, {3})


def test_a_copy_for_another_process_has_the_overrides_and_reads_no_settings(opened, tmp_path):
    checkpoint = opened(QWEN3, hf_overrides={"num_hidden_layers": 1}).quantized("fp8")
    (tmp_path / "config.json").unlink()
    assert describe(pickle.loads(pickle.dumps(checkpoint.for_another_process()))) == describe(checkpoint)


def test_the_tokenizer_may_come_from_another_folder(opened, tmp_path):
    (other := tmp_path / "other").mkdir()
    with pytest.raises(MonolaneError, match="other has none"):
        opened(QWEN3, tokenizer=other)
    (other / "tokenizer.json").touch()
    assert (opened(QWEN3, tokenizer=other).tokenizer_folder, opened(QWEN3).tokenizer_folder) == (other, tmp_path)


def test_asking_for_fp8_of_a_checkpoint_in_fp8_changes_nothing(opened):
    checkpoint = opened(QWEN3 | {"quantization_config": {"quant_method": "fp8"}})
    assert describe(checkpoint.quantized("fp8")) == describe(checkpoint)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"revision": "v2"}, "has no revision v2"),
        ({"revision": 2}, "revision must be"),
        ({"download_dir": ""}, "download_dir must be"),
        ({"hf_overrides": "{}"}, "must be a dictionary"),
        ({"hf_overrides": {"rope_scaling": "yarn"}}, "not a valid qwen3 config"),
        ({"generation_overrides": {"num_beams": 4}}, "'num_beams' has no effect"),
        ({"generation_overrides": {"temperature": -1}}, "overrides of the generation config, temperature"),
        ({"generation_overrides": {"max_new_tokens": 0}}, "max_new_tokens must be"),
    ],
)
def test_a_bad_option_is_named(opened, options, cause):
    with pytest.raises(MonolaneError, match=cause):
        opened(QWEN3, **options)


@pytest.mark.parametrize(("indexed", "value"), [("a", 1), ("b", 2), ("c", None), (None, None)])
def test_the_index_decides_between_shards_that_hold_one_name(tmp_path, indexed, value):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3))
    save_file({"twice": torch.full((2,), 1.0), "a": torch.ones(1)}, tmp_path / "a.safetensors")
    save_file({"twice": torch.full((2,), 2.0), "b": torch.ones(1)}, tmp_path / "b.safetensors")
    save_file({"c": torch.ones(1)}, tmp_path / "c.safetensors")
    index = {name: f"{name}.safetensors" for name in "abc"} | ({"twice": f"{indexed}.safetensors"} if indexed else {})
    (tmp_path / INDEX_FILE).write_text(json.dumps({"weight_map": index}))
    files = Checkpoint.open(tmp_path).files
    files.check("a", (1,))  # a doubt about one tensor does not stop a model that needs only the others
    if value:
        assert files.read("twice", (), torch.device("cpu")).tolist() == [value, value]
    else:
        with pytest.raises(MonolaneError, match=r"twice is in both .*a.safetensors and .*b.safetensors"):
            files.check("twice", (2,))
