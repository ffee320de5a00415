"""Which draft layers a checkpoint is found to have, and those that are refused."""

import pytest
import torch

from monolane.backends import BackendOptions, with_drafter
from monolane.bench.shapes import shape_folder
from monolane.checkpoint.drafter import DraftCheckpoint
from monolane.checkpoint.folder import Checkpoint
from monolane.checkpoint.options import CheckpointOptions
from monolane.errors import MonolaneError
from monolane.models import describe
from monolane.models.drafters import with_draft_model, with_mtp
from tests.support.deepseek_v4 import write_deepseek_v4
from tests.support.drafters import write_drafter, write_with_streams
from tests.support.shapes import model_of


def found(checkpoint):
    return with_drafter(checkpoint, describe(checkpoint), BackendOptions(backend="sim")).drafter


@pytest.mark.parametrize(("name", "kind"), [("qwen4", "mtp"), ("v4_mtp", "mtp"), ("v4_dspark", "dspark")])
def test_a_checkpoints_own_draft_layers_are_found_and_all_used(tmp_path, name, kind):
    checkpoint = Checkpoint.open(write_with_streams(tmp_path, name, packed=True))
    drafter = found(checkpoint)
    used = {name for stage in drafter.stages for role in stage.parameters for name in stage.tensors(role)}
    unused = {name for name in checkpoint.files.names - used if name.startswith("mtp.")}
    assert (drafter.kind, unused) == (kind, {"mtp.2.confidence_head.proj.weight"} if kind == "dspark" else set())


def test_a_checkpoint_whose_draft_layers_were_dropped_goes_without(tmp_path):
    options = CheckpointOptions(hf_overrides={"num_nextn_predict_layers": 1})
    assert found(Checkpoint.open(write_deepseek_v4(tmp_path), options)) is None


def test_random_draft_layers_are_as_large_as_the_published_ones():
    """DeepSeek's files have 166.88 GB with DSpark, and the model alone has 156.02. We add a copy of the head."""
    model = model_of("DeepSeek-V4-Flash-0731", mtp=True)
    own = sum(sum(stage.parameter_bytes(torch.bfloat16).values()) for stage in model.drafter.stages[1:-1])
    markov = 2 * 129_280 * 256 * 2
    assert own + markov == pytest.approx(166_878_536_440 - 156_015_698_140, rel=0.01)


def test_a_model_that_is_cut_short_keeps_its_dspark():
    with shape_folder("DeepSeek-V4-Flash-0731", 128, max_layers=4) as folder:
        checkpoint = Checkpoint.open(folder, random_weights=True)
    model = with_mtp(describe(checkpoint), checkpoint)
    mixers = [model.stages[tap].tensors("mixer") for tap in model.drafter.taps]
    assert mixers == [("layers.2.hc_attn_fn",), ("layers.3.hc_attn_fn",), ("hc_head_fn",)]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("v4_dspark", {"dspark_target_layer_ids": [1, 3]}),
        ("v4_dspark", {"dspark_target_layer_ids": 2}),
        ("v4_dspark", {"dspark_noise_token_id": 320}),
        ("v4_dspark", {"dspark_markov_rank": 0}),
        ("v4_dspark", {"dspark_block_size": "5"}),
        ("qwen4", {"mtp": {"mtp_use_hidden_state_from_layer": 1}}),
        ("qwen4", {"mtp": "hybrid"}),
        ("qwen4", {"mtp_use_dedicated_embeddings": True}),
    ],
)
def test_a_setting_that_does_not_fit_is_named_and_the_model_runs_without_them(tmp_path, name, settings):
    overrides = {"text_config": settings} if name == "qwen4" else settings
    checkpoint = Checkpoint.open(write_with_streams(tmp_path, name), CheckpointOptions(hf_overrides=overrides))
    with pytest.raises(MonolaneError, match=next(iter(settings))):
        with_mtp(describe(checkpoint), checkpoint)
    assert found(checkpoint) is None


def test_deepseek_v4_takes_no_separate_drafter(tmp_path):
    checkpoint = Checkpoint.open(write_deepseek_v4(tmp_path))
    with pytest.raises(MonolaneError, match="reads one residual stream"):
        with_draft_model(describe(checkpoint), checkpoint, DraftCheckpoint.open(write_drafter(tmp_path)))
