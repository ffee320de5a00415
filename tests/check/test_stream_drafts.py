"""The draft layers of Qwen4 and DeepSeek-V4 against their oracles, and faults that the comparison must catch."""

import copy
import json
import random
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import modeling_layers
from typer.testing import CliRunner

from monolane.check import deepseek_v4, stream_drafts
from monolane.check.compare_drafts import Dictation, check_drafts, two_turns
from monolane.check.drafts import Round
from monolane.check.reference import load_model
from monolane.checkpoint.drafter import DraftCheckpoint
from monolane.checkpoint.folder import Checkpoint
from monolane.cli import app
from monolane.engine import Engine
from tests.support.checkpoints import write_checkpoint
from tests.support.drafters import write_drafter, write_with_streams
from tests.support.kernel import BACKENDS, MACHINES, open_kernel

TOKENS = random.Random(0).choices(range(320), k=400)
POSITIONS = 12
SHORT = [Dictation(TOKENS[:44], 6, 2.5)]  # beyond the window, and beyond the indexer's budget


@contextmanager
def engine_of(folder, machine, ranks=1, draft=None):
    checkpoint = Checkpoint.open(folder)
    with closing(Engine(open_kernel(checkpoint, machine, drafter=draft or "mtp", ranks=ranks))) as engine:
        yield checkpoint, engine


def assert_both_turns_pass(checkpoint, draft, engine):
    """The prefix cache shares 128 tokens at a time, and on a GPU it keeps no state of a short prompt."""
    tokens = TOKENS[:160] if engine.backend.info.name == "sim" else TOKENS
    most = engine.backend.network.model.drafter.most_drafts or 7
    cold, cached = check_drafts(checkpoint, draft, engine, two_turns(tokens, POSITIONS, most))
    assert cold.passed, cold
    assert cached.passed, cached
    assert cold.cached_tokens == 0 < cached.cached_tokens
    assert cold.drafts > POSITIONS > cached.drafts / 2


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("name", ["qwen4", "v4_mtp", "v4_dspark"])
@pytest.mark.parametrize(
    ("packed", "ranks"),
    [
        pytest.param(False, 1, id="plain", marks=pytest.mark.slow),
        pytest.param(True, 2, id="as_released_on_two_ranks", marks=pytest.mark.more_builds),
    ],
)
def test_drafts_are_within_the_bound_after_rejections_and_after_a_cache_hit(tmp_path, name, packed, ranks, machine):
    with engine_of(write_with_streams(tmp_path, name, packed=packed), machine, ranks) as (checkpoint, engine):
        assert_both_turns_pass(checkpoint, None, engine)


@pytest.mark.more_builds
@pytest.mark.parametrize("machine", MACHINES)
def test_a_separate_drafter_taps_what_qwen4s_connections_give(tmp_path, machine):
    """The last tap is the head's input."""
    draft = DraftCheckpoint.open(write_drafter(write_checkpoint(tmp_path, "qwen4_exp"), "dflash2", taps=(1, 2, 3)))
    with engine_of(tmp_path, machine, draft=draft) as (checkpoint, engine):
        assert_both_turns_pass(checkpoint, draft, engine)
        (wrong,) = check_drafts(checkpoint, replace(draft, taps=(0, 2, 3)), engine, SHORT)
    assert wrong.ratio > 5


@pytest.fixture(params=BACKENDS)
def machine(request):
    return request.param


def with_each_streams_own_norm(monkeypatch):
    def by_stream(rows, shape, gains, eps):
        return torch.rms_norm(rows.unflatten(1, (-1, 64)), (64,), eps=eps).flatten(1) * gains

    monkeypatch.setattr(stream_drafts, "rms_norm", by_stream)


def swap(folder, first, second):
    tensors = {name: values.clone() for name, values in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {first: tensors[second], second: tensors[first]}, folder / "model.safetensors")


def with_settings(checkpoint, **settings):
    config = copy.deepcopy(checkpoint.config)
    config.update(settings)
    return replace(checkpoint, config=config)


@pytest.mark.slow
def test_the_other_norm_fails(tmp_path, machine, monkeypatch):
    """The two norms differ only as far as the streams' sizes do, so the model's layers write to them unevenly."""
    path = write_with_streams(tmp_path, "qwen4") / "model.safetensors"
    tensors = load_file(path).items()
    save_file({name: each * (4 if "inject" in name and "mtp" not in name else 1) for name, each in tensors}, path)
    with engine_of(tmp_path, machine) as (checkpoint, engine):
        assert check_drafts(checkpoint, None, engine, SHORT)[0].passed
        with_each_streams_own_norm(monkeypatch)
        assert check_drafts(checkpoint, None, engine, SHORT)[0].ratio > 5


@pytest.mark.slow
def test_stale_keys_in_the_indexer_fail(tmp_path, machine, monkeypatch):
    with engine_of(write_with_streams(tmp_path, "qwen4"), machine) as (checkpoint, engine):
        network, prefill = engine.backend.network, engine.backend.prefill
        table, kind = next((at, kind) for at, kind in enumerate(network.paged) if kind.drafter and kind.stride > 1)

        def prefill_with_stale_keys(chunks):
            (chunk,) = chunks
            keys = network.pools[kind][0, chunk.pages[table][0]]
            prefill([replace(chunk, tokens=chunk.tokens[::-1])])
            stale = keys.clone()
            prefill(chunks)
            keys.copy_(stale)

        monkeypatch.setattr(engine.backend, "prefill", prefill_with_stale_keys)
        (wrong,) = check_drafts(checkpoint, None, engine, SHORT)
    assert (wrong.ratio < 1.5, wrong.misrouted > 0, wrong.passed) == (True, True, False)


@pytest.mark.slow
def test_swapped_norms_fail(tmp_path, machine):
    with engine_of(write_with_streams(tmp_path, "v4_mtp"), machine) as (checkpoint, engine):
        swap(tmp_path, "mtp.0.enorm.weight", "mtp.0.hnorm.weight")
        assert check_drafts(checkpoint, None, engine, SHORT)[0].ratio > 5


@pytest.mark.slow
def test_a_wrong_tap_a_causal_block_and_a_window_short_of_one_entry_fail(tmp_path, machine, monkeypatch):
    """The engine runs the drafter as it was written, and the oracle is told another story."""
    attend = deepseek_v4.eager_attention_forward

    def ratio_with(hidden):
        def masked(module, query, key, value, _, **more):
            order = torch.arange(key.shape[2], device=key.device)
            return attend(module, query, key, value, -1e4 * hidden(order[:, None], order).to(query.dtype), **more)

        monkeypatch.setattr(deepseek_v4, "_attend_unmasked", masked)
        return check_drafts(checkpoint, None, engine, SHORT)[0].ratio

    with engine_of(write_with_streams(tmp_path, "v4_dspark"), machine) as (checkpoint, engine):
        assert check_drafts(with_settings(checkpoint, dspark_target_layer_ids=[1, 2]), None, engine, SHORT)[0].ratio > 5
        assert ratio_with(lambda query, key: key > query) > 5
        assert ratio_with(lambda query, key: key == 0) > 2


@pytest.mark.slow
def test_the_command_finds_and_checks_dspark(tmp_path, machine):
    arguments = f"check {write_with_streams(tmp_path, 'v4_dspark')} --backend {machine} --context 130 --positions 16"
    arguments += " --kv-cache-gb 0.05"  # the default would take the card from tests that run beside this one
    report = json.loads(CliRunner().invoke(app, [*arguments.split(), "--json"], catch_exceptions=False).stdout)
    assert (report["drafter"], report["passed"], len(report["drafts"])) == ("dspark", True, 2)


@pytest.mark.skipif(not hasattr(modeling_layers, "MtpLayerHC"), reason="an older transformers has no such layer")
def test_qwen4s_oracle_differs_from_transformers_layer_only_by_the_norm(tmp_path, monkeypatch):
    checkpoint = Checkpoint.open(write_with_streams(tmp_path, "qwen4"))
    model = load_model(checkpoint, torch.float32, torch.device("cpu"))
    decoder, block = model.model, model.model.layers[1]
    kinds = (type(block), type(block.self_attn.q_norm), type(decoder.hyper_connection_mixer))
    layer = modeling_layers.MtpLayerHC(model.config, *kinds, layer_idx=1).eval()
    names = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "mtp_block": "layers.0"}
    names |= {"e_proj": "fc_embedding", "h_proj": "fc_hidden"}
    for name, module in layer.named_modules():
        outer, dot, rest = name.partition(".")
        stream_drafts.fill(module, f"mtp.{names.get(outer, outer)}{dot}{rest}", checkpoint, torch.device("cpu"))

    given = {}
    block.register_forward_pre_hook(lambda _, args, kwargs: given.update(kwargs), with_kwargs=True)
    states = torch.randn(20, 4, 64).mul(torch.tensor([0.5, 1, 2, 3])[:, None]).flatten(1)
    with torch.no_grad():
        decoder(torch.tensor([TOKENS[:20]]), use_cache=False)  # for the mask and the angles of twenty positions
        embedded = decoder.embed_tokens(torch.tensor([TOKENS[1:21]]))
        mixed = layer(embedded, states[None], given["position_embeddings"], given["attention_mask"], None, None)
        expected = model.lm_head(mixed[0, -1:])

    def ours():
        return stream_drafts.streams_mtp_drafts(checkpoint, TOKENS, states, [Round(20, [0])]).logits

    assert (ours() - expected).std() > expected.std() / 10
    with_each_streams_own_norm(monkeypatch)
    torch.testing.assert_close(ours(), expected, atol=1e-4, rtol=0)
