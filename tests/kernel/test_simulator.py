"""The simulator is only worth having if it catches races, so each of these plants one in a copy of the kernel."""

import shutil

import pytest
import torch

from monolane import MonolaneError
from monolane.jobs import JobError
from monolane.kernel import HEADERS
from monolane.sampling import Sampling
from tests.support.checkpoints import write_checkpoint
from tests.support.kernel import decode, forced, open_kernel, prefilled, random_tokens

# (header, what it says, what it is made to say)
RACES = {
    "a_chunk_is_read_before_it_lands": (
        "stream.cuh",
        "wait_for_chunk(Wait::CHUNK, shared().ring.landed, self.ring.chunks);",
        "",
    ),
    "the_ring_is_refilled_before_it_is_read": (
        "stream.cuh",
        "freed_ > cursor_.ring_bytes;",
        "freed_ > cursor_.ring_bytes + 8192;",
    ),
    "only_one_tag_of_a_pair_is_checked": ("exchange.cuh", " & (tag_of(words.at[1]) == tag)", ""),
    "reductions_share_one_box": ("reduce.cuh", "().reductions[self.warp][tag % 2]", "().reductions[self.warp][0]"),
    "batches_share_one_buffer": ("matvec.cuh", "self.batches++ % 2", "0"),
    "a_barrier_is_missing": ("blocks/attention.cuh", "warp]);\n        sync_consumers();", "warp]);"),
}
RANKS = {"ranks": 2, "sms": 4}
# These also name the simulator that has the code.
OTHER_RACES = {
    "ranks_share_one_slot": (("shards.cuh", "slot = round % OUTPUT_SLOTS", "slot = 0"), RANKS),
    "plain_loads_do_not_wait_for_room": (
        ("stream_plain.cuh", "is_full() && released_ != cursor_.chunks", "false"),
        {"machine": "sim_as_rtx4090"},
    ),
}
SEEDS = 20


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"hidden_size": 384, "intermediate_size": 256, "num_attention_heads": 2, "head_dim": 32}
    return write_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=1, num_key_value_heads=1, **sizes)


def planted(tmp_path, header, right, wrong):
    headers = shutil.copytree(HEADERS, tmp_path / "device")
    text = (headers / header).read_text()
    assert text.count(right) == 1
    (headers / header).write_text(text.replace(right, wrong))
    return headers


def runs(folder, headers, machine="sim", sms=3, ranks=1):
    """The same two tokens' logits, under one schedule after another."""
    backend = open_kernel(folder, machine, sms=sms, ranks=ranks, shared_kb=64, headers=headers, timeout_ns=10**10)
    prompt = random_tokens(backend, 600)
    pages = prefilled(backend, prompt, 2)
    for _ in range(SEEDS):
        yield decode(backend, prompt, pages, 2, Sampling(logprobs=5))[1]


def is_caught(folder, headers, **settings):
    try:
        results = runs(folder, headers, **settings)
        first = next(results)
        return any(not torch.equal(first, logits) for logits in results)
    except (JobError, MonolaneError) as error:
        assert "compile" not in str(error)
        return True


@pytest.mark.parametrize("settings", [{}, RANKS])
def test_the_kernel_as_it_is_passes(settings, folder):
    assert not is_caught(folder, HEADERS, **settings)


@pytest.mark.parametrize("race", RACES)
def test_a_planted_race_is_caught(race, folder, tmp_path):
    assert is_caught(folder, planted(tmp_path, *RACES[race]))


@pytest.mark.parametrize("race", OTHER_RACES)
def test_a_planted_race_between_ranks_or_producers_is_caught(race, folder, tmp_path):
    edit, settings = OTHER_RACES[race]
    assert is_caught(folder, planted(tmp_path, *edit), **settings)


def test_a_deadlock_says_who_waits_for_what(folder, tmp_path):
    headers = planted(tmp_path, "softmax.cuh", "if (dimension > 0) return;", "if (dimension > 0 || head == 1) return;")
    with pytest.raises(MonolaneError, match=r"a pass timed out.*waiting for PARTIALS: SM \d warps"):
        next(runs(folder, headers))


@pytest.mark.slow
def test_a_rank_may_run_through_the_ngram_layer_while_an_sm_of_another_lags(tmp_path):
    """With one hash, each rank's second SM sends nothing for the lookup. The simulator stalls warps more often here."""
    settings = {"num_hidden_layers": 2, "ple_layer_ids": [1], "ngram_size": 2, "heads_per_ngram": 1}
    folder = write_checkpoint(tmp_path / "model", "qwen4_exp", **settings)
    headers = planted(tmp_path, "platform/sim_machine.h", "random(4096) == 0", "random(128) == 0")
    backend = open_kernel(folder, "sim", headers=headers, timeout_ns=10**10, **RANKS)
    tokens, slots = random_tokens(backend, 20), (1, 0)
    first, second = (
        forced(backend, tokens, prefilled(backend, tokens[:2], 18, slots=slots), 18, slots=slots) for _ in range(2)
    )
    assert torch.equal(first, second)
