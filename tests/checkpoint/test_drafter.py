"""Published drafters and MTP heads: what is read from them, and which are refused."""

import json
import pickle
import shutil
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import HfApi
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from monolane.checkpoint import hub
from monolane.checkpoint.drafter import DraftCheckpoint
from monolane.checkpoint.folder import Checkpoint
from monolane.errors import MonolaneError
from monolane.models import describe
from monolane.models.drafters import find_mtp, with_draft_model
from monolane.weights.codes import weights_of
from monolane.weights.formats import Format
from tests.support.checkpoints import write_checkpoint
from tests.support.drafters import PUBLISHED, add_mtp, write_drafter
from tests.support.quantized import PLAIN, write_quantized

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return Checkpoint.open(write_checkpoint(tmp_path_factory.mktemp("target"), num_hidden_layers=4))


def edit(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def read(source, name, shape):
    return torch.cat([weights_of(slab).float() for slab in source.slabs(name, tuple(shape), CPU)])


@pytest.mark.parametrize(("kind", "layout"), PUBLISHED)
def test_every_layout_gives_the_same_description(target, tmp_path, kind, layout):
    folder = write_drafter(target.folder, kind, layout, folder=tmp_path, taps=(3, 1), block_size=6)
    draft = pickle.loads(pickle.dumps(DraftCheckpoint.open(folder).for_another_process()))
    draft.check_against(target)
    assert (draft.kind, draft.taps, draft.block_size, draft.mask_token) == (kind, (3, 1), 6, 317)
    assert (draft.config.sliding_window, draft.config.rope_parameters["rope_theta"]) == (24, 1e5)
    assert draft.causal == ((kind, layout) != ("dflash2", "speculators"), False)
    assert draft.max_drafts == (6 if kind == "dspark" else 5)
    assert draft.has_embedding == draft.has_head == (layout == "deepseek")
    assert draft.token_ids is None
    assert (draft.selector_rank, draft.markov_rank) == (32 * (kind == "dflash2"), 32 * (kind == "dspark"))
    stored = load_file(folder / "model.safetensors")
    for name, shape in draft.shapes().items():
        assert read(draft.tensors, name, shape).equal(stored[name].float())


def test_settings_are_looked_for_in_dflash_config_and_then_beside_it(target, tmp_path):
    folder = write_drafter(target.folder, folder=tmp_path, causal=True, output_multiplier=0.5)
    draft = DraftCheckpoint.open(
        edit(folder, output_multiplier=3, final_logit_softcapping=30, use_sliding_window=False)
    )
    assert (draft.causal, draft.logit_scale, draft.logit_cap, draft.embedding_scale) == ((True, True), 0.5, 30, 1)
    assert draft.config.sliding_window == 24
    assert DraftCheckpoint.open(edit(folder, is_causal=False)).causal == (False, False)
    unnamed = edit(folder, dflash_config={"mask_token_id": 1}, num_target_layers=36)
    assert DraftCheckpoint.open(unnamed).taps == (2, 34)


def test_a_reduced_head_names_the_targets_tokens(target, tmp_path):
    folder = write_drafter(target.folder, "dspark", "speculators", folder=tmp_path, draft_vocab=96)
    draft = DraftCheckpoint.open(folder)
    draft.check_against(target)
    tensors = {name: values.clone() for name, values in load_file(folder / "model.safetensors").items()}
    assert draft.has_head
    assert draft.token_ids.equal(tensors["t2d"].nonzero()[:, 0])
    save_file(tensors | {"d2t": tensors["d2t"] + 300}, folder / "model.safetensors")
    with pytest.raises(MonolaneError, match=r"d2t .* below 320"):
        _ = DraftCheckpoint.open(folder).token_ids


def test_tables_that_are_looked_up_are_never_quantised(target):
    for kind in ("dflash2", "dspark"):
        draft = DraftCheckpoint.open(write_drafter(target.folder, kind), quantization="int4")
        shapes = draft.shapes() | {"embed_tokens.weight": (320, 64)}
        plain = {name for name, shape in shapes.items() if len(shape) == 2 and not draft.format_of(name, shape)}
        assert plain == {name for name in shapes if "codebook" in name or "w1" in name or "embed" in name}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama"}, "is an EAGLE-3 drafter"),
        ({"speculators_model_type": "eagle3"}, "is an EAGLE-3 drafter"),
        ({"speculators_model_type": "peagle"}, "of the kind 'peagle'"),
        ({"architectures": ["DSpineDraftModel"]}, "of the kind 'DSpineDraftModel'"),
        ({"architectures": ["Qwen3ForCausalLM"]}, r"an ordinary model \(Qwen3ForCausalLM\)"),
        ({"markov_head_type": "rnn"}, "markov_head_type='rnn'"),
        ({"mask_token_id": None}, "mask_token_id in .* must be an integer"),
        ({"target_layer_ids": "1,2"}, "target_layer_ids in .* must be a list"),
        ({"target_layer_ids": [1, 1]}, "different layers"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types in"),
        ({"dflash_config": 3}, "dflash_config in .* a JSON object"),
        ({"target_hidden_size": 128}, "target_hidden_size"),
    ],
)
def test_other_kinds_and_broken_configs_are_refused_by_name(target, tmp_path, config, message):
    with pytest.raises(MonolaneError, match=message):
        DraftCheckpoint.open(edit(write_drafter(target.folder, "dspark", folder=tmp_path), **config))


@pytest.fixture
def on_the_hub(tmp_path, monkeypatch):
    """Publishes a folder. The cache gets its config, the Hub gives headers, and a download fails the test."""

    def publish(folder):
        cached = tmp_path / "cached"
        cached.mkdir()
        shutil.copy(folder / "config.json", cached)

        def header(api, repo, name, revision):
            with safe_open(folder / name, "pt") as file:
                slices = {each: file.get_slice(each) for each in list(file.keys())}
                tensors = {key: SimpleNamespace(dtype=s.get_dtype(), shape=s.get_shape()) for key, s in slices.items()}
            return SimpleNamespace(tensors=tensors)

        monkeypatch.setattr(
            "monolane.checkpoint.location.fetch_description", lambda repo, **_: hub.Snapshot(repo, cached)
        )
        monkeypatch.setattr(HfApi, "parse_safetensors_file_metadata", header)
        monkeypatch.setattr(hub, "hf_hub_download", lambda *_, **__: pytest.fail("weights were downloaded"))
        return "some/name"

    return publish


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"hidden_size": 128}, {}, "its width .* is 128, and the model's is 64"),
        ({"vocab_size": 400}, {}, "its vocabulary .* is 400, and the model's is 320"),
        ({"taps": (1, 4)}, {}, "taps the input of layer 4"),
        ({"num_target_layers": 36}, {}, "its taps are for 36 layers"),
        ({"mask_token_id": 320}, {}, "its mask token"),
        ({}, {"layers.1.mlp_conv.base_kernel": None}, r"tensor layers\.1\.mlp_conv\.base_kernel is missing"),
        ({}, {"fc.weight": torch.ones(64, 128)}, r"fc\.weight has shape \[64, 128\]"),
        ({}, {"layers.0.self_attn.g_proj.weight": torch.ones(4, 64)}, r"g_proj\.weight, which .* has no use for"),
        ({"draft_vocab": 96}, {"d2t": None}, "tensor d2t is missing"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused_before_its_weights_download(
    target, tmp_path, on_the_hub, settings, tensors, message
):
    folder = write_drafter(target.folder, "dflash2", folder=tmp_path / "drafter", **settings)
    stored = {name: values.clone() for name, values in load_file(folder / "model.safetensors").items()} | tensors
    save_file({name: values for name, values in stored.items() if values is not None}, folder / "model.safetensors")
    draft = DraftCheckpoint.open(on_the_hub(folder))
    with pytest.raises(MonolaneError, match=f"the drafter some/name .*{message}"):
        with_draft_model(describe(target), target, draft)


def test_a_config_alone_gives_a_random_drafter(target):
    path = write_drafter(target.folder, "dspark", "speculators", draft_vocab=96) / "config.json"
    draft = DraftCheckpoint.open(path, random_weights=True)
    draft.check_against(target)
    assert (draft.has_head, draft.has_embedding, len(draft.token_ids.unique())) == (True, False, 96)
    with pytest.raises(MonolaneError, match="is a file"):
        DraftCheckpoint.open(path)


def test_an_mtp_head_is_known_before_the_weights_download(tmp_path, on_the_hub):
    folder = write_checkpoint(tmp_path / "model", "qwen3_5", mtp_num_hidden_layers=1)
    assert not find_mtp(Checkpoint.open(folder))
    assert find_mtp(Checkpoint.open(folder, random_weights=True))
    assert find_mtp(Checkpoint.open(on_the_hub(add_mtp(folder))))


@pytest.mark.parametrize(
    ("family", "variant", "fused"), [("qwen3_next", "block-fp8-32", False), ("qwen3_5_moe", None, True)]
)
def test_an_mtp_heads_experts_are_read_as_the_models_are(tmp_path, family, variant, fused):
    folder = write_quantized(tmp_path, variant, family) if variant else write_checkpoint(tmp_path, family, fused=fused)
    checkpoint = Checkpoint.open(add_mtp(folder, variant=variant))
    plain = load_file((folder / PLAIN if variant else folder) / "model.safetensors")
    experts, shape = "mtp.layers.0.mlp.experts.", (8 * 48, 64)
    if fused:
        expected = plain[f"{experts}gate_up_proj"][:, 48:].flatten(0, 1)
    else:
        expected = torch.cat([plain[f"{experts}{index}.up_proj.weight"] for index in range(8)])
    assert find_mtp(checkpoint)
    assert read(checkpoint.tensors, f"{experts}*.up_proj.weight", shape).equal(expected.float())
    assert checkpoint.format_of(f"{experts}*.up_proj.weight", shape) == (variant and Format("fp8", 32))
    assert checkpoint.format_of("mtp.fc.weight", (64, 128)) is None
    assert abs(plain["mtp.pre_fc_norm_hidden.weight"].mean()) < 0.1  # a gain near one, stored less one
