"""The kernel's drafters against their oracles, and faults that the comparison must catch."""

import json
import random
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from monolane.check import compare_drafts
from monolane.check.compare_drafts import Dictation, check_drafts, two_turns
from monolane.checkpoint.drafter import DraftCheckpoint
from monolane.checkpoint.folder import Checkpoint
from monolane.cli import app
from monolane.engine import Engine
from tests.support.checkpoints import write_checkpoint
from tests.support.drafters import add_mtp, write_drafter
from tests.support.kernel import BACKENDS, MACHINES, open_kernel
from tests.support.quantized import write_quantized

TOKENS = random.Random(0).choices(range(320), k=108)
LONG_TOKENS = random.Random(0).choices(range(320), k=400)  # on a GPU, a shorter prompt's state is not cached
POSITIONS = 16
DEEP = {"num_hidden_layers": 3}
SCALED = {"input_embedding_scale": 2.0, "output_multiplier": 1.5, "final_logit_softcapping": 6.0}


def slow(*values):
    return pytest.param(values, marks=pytest.mark.slow)


# The model's family and settings, its drafter's kind and settings, and the ranks.
CASES = {
    "mtp_with_experts": ("qwen3_next", {}, "mtp", {}, 1),
    "dflash2": ("qwen3_5", {}, "dflash2", {"taps": (2, 1)}, 1),
    "dspark_with_a_reduced_head": slow("llama", DEEP, "dspark", {"layout": "speculators", "draft_vocab": 96}, 1),
    "mtp_with_a_tied_head": slow("qwen3_5", {"tie_word_embeddings": True}, "mtp", {}, 1),
    "mtp_in_fp8": slow("qwen3_next", {"variant": "block-fp8-32"}, "mtp", {}, 1),
    "mtp_on_two_ranks": slow("qwen3_5_moe", {"fused": True}, "mtp", {}, 2),
    "dflash_scaled_with_biases": slow("gpt_oss", {}, "dflash", {"block_size": 16, "attention_bias": True, **SCALED}, 1),
    "dflash2_in_int4": slow("qwen3", DEEP, "dflash2", {"quantization": "int4", "conv_kernel_size": 3}, 1),
    "dflash2_both_ways_on_two_ranks": slow("qwen3_moe", DEEP, "dflash2", {"layout": "speculators"}, 2),
    "dspark_with_its_own_tables_on_two_ranks": slow("qwen3", DEEP, "dspark", {"block_size": 5}, 2),
}


def write(folder, family, settings, kind, draft_settings):
    settings, draft_settings = dict(settings), dict(draft_settings)
    variant, quantization = settings.pop("variant", None), draft_settings.pop("quantization", None)
    write_quantized(folder, variant, family) if variant else write_checkpoint(folder, family, **settings)
    if kind == "mtp":
        return Checkpoint.open(add_mtp(folder, variant=variant)), None
    draft = DraftCheckpoint.open(write_drafter(folder, kind, **draft_settings), quantization=quantization)
    return Checkpoint.open(folder), draft


@contextmanager
def engine_of(checkpoint, draft, machine, ranks=1):
    with closing(Engine(open_kernel(checkpoint, machine, drafter=draft or "mtp", ranks=ranks))) as engine:
        yield engine


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_drafts_are_within_the_bound_after_rejections_and_after_a_cache_hit(tmp_path, case, machine):
    checkpoint, draft = write(tmp_path, *case[:-1])
    with engine_of(checkpoint, draft, machine, ranks=case[-1]) as engine:
        tokens = TOKENS if machine.startswith("sim") else LONG_TOKENS
        turns = two_turns(tokens, POSITIONS, min(7, draft.max_drafts) if draft else 7)
        cold, cached = check_drafts(checkpoint, draft, engine, turns)
    assert cold.passed, cold
    assert cached.passed, cached
    assert cold.cached_tokens == 0 < cached.cached_tokens
    assert cold.drafts > POSITIONS > cached.drafts / 2


@pytest.mark.slow
@pytest.mark.parametrize("machine", BACKENDS)
@pytest.mark.parametrize("ranks", [1, 2])
def test_an_mtp_head_of_a_large_vocabulary_drafts_its_first_and_last_tokens(tmp_path, machine, ranks, monkeypatch):
    monkeypatch.setattr("monolane.models.drafters._MTP_ROWS", 112)
    monkeypatch.setattr("monolane.models.drafters._MTP_LAST_ROWS", 20)
    checkpoint, _ = write(tmp_path, "qwen3_5", {}, "mtp", {})
    with engine_of(checkpoint, None, machine, ranks) as engine:
        assert engine.backend.plan.model.drafter.token_ids == (*range(92), *range(300, 320))
        (result,) = check_drafts(checkpoint, None, engine, [Dictation(TOKENS[:40], 16, 2.5)])
    assert result.passed, result


@pytest.fixture(params=BACKENDS)
def machine(request):
    return request.param


def with_tensor(folder, name, change):
    tensors = {key: values.clone() for key, values in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {name: change(tensors[name]).contiguous()}, folder / "model.safetensors")


SHORT = [Dictation(TOKENS[:30], 8, 2.5)]


@pytest.mark.slow
def test_a_wrong_tap_and_a_wrong_selector_fail(tmp_path, machine):
    """The engine runs the drafter as it was written, and the oracle is told another story."""
    checkpoint, draft = write(tmp_path, *CASES["dflash2"][:-1])
    with engine_of(checkpoint, draft, machine) as engine:
        assert check_drafts(checkpoint, draft, engine, SHORT)[0].passed
        for taps in ((2, 0), (1, 2)):
            (wrong,) = check_drafts(checkpoint, replace(draft, taps=taps), engine, SHORT)
            assert wrong.ratio > 5
        with_tensor(draft.folder, "candidate_selector.successor_codebook", lambda values: values.flip(0))
        (wrong,) = check_drafts(checkpoint, draft, engine, SHORT)
    assert (wrong.ratio < 1.5, wrong.mispicked > 0, wrong.passed) == (True, True, False)


@pytest.mark.slow
def test_swapped_halves_fail(tmp_path, machine):
    checkpoint, _ = write(tmp_path, *CASES["mtp_with_experts"][:-1])
    with engine_of(checkpoint, None, machine) as engine:
        assert check_drafts(checkpoint, None, engine, SHORT)[0].passed
        with_tensor(tmp_path, "mtp.fc.weight", lambda values: values.roll(64, dims=1))
        (wrong,) = check_drafts(checkpoint, None, engine, SHORT)
    assert wrong.ratio > 5


def test_stale_rows_in_the_drafters_cache_fail(tmp_path, machine, monkeypatch):
    """Four of its positions keep what another text had left in their page."""
    checkpoint, _ = write(tmp_path, *CASES["mtp_with_experts"][:-1])
    with engine_of(checkpoint, None, machine) as engine:
        network, prefill = engine.backend.network, engine.backend.prefill
        table, kind = next((index, kind) for index, kind in enumerate(network.paged) if kind.drafter)

        def prefill_with_stale_rows(chunks):
            (chunk,) = chunks
            rows = network.pools[kind][0, chunk.pages[table][0], :, 0, :, :, :4]
            prefill([replace(chunk, tokens=chunk.tokens[::-1])])
            stale = rows.clone()
            prefill(chunks)
            rows.copy_(stale)

        monkeypatch.setattr(engine.backend, "prefill", prefill_with_stale_rows)
        (wrong,) = check_drafts(checkpoint, None, engine, SHORT)
    assert wrong.ratio > 3


@pytest.mark.slow
def test_the_command_checks_the_drafter_and_fails_with_it(tmp_path, machine, monkeypatch):
    _, draft = write(tmp_path, *CASES["dflash2"][:-1])
    sizes = "--context 80 --positions 16 --kv-cache-gb 0.05"
    arguments = f"check {tmp_path} --draft-model {draft.folder} --backend {machine} {sizes}".split()
    report = json.loads(CliRunner().invoke(app, [*arguments, "--json"], catch_exceptions=False).stdout)
    assert (report["drafter"], report["passed"]) == ("dflash2", True)
    cached = 64 if machine == "sim" else 320  # on a GPU the drafter's turns have a longer context
    assert [(each["cached_tokens"], each["passed"]) for each in report["drafts"]] == [(0, True), (cached, True)]

    states = compare_drafts.reference_states
    monkeypatch.setattr(compare_drafts, "reference_states", lambda *given: states(*given).roll(1, dims=0))
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert [line[:4] for line in result.stdout.splitlines()[-3:]] == ["PASS", "FAIL", "FAIL"]
    assert (result.exit_code, "the drafter differs from its reference" in result.stderr) == (1, True)
