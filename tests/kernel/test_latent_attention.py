"""Latent attention in the kernel: against transformers, and bit for bit between narrow and wide passes."""

import math
import random
from contextlib import closing

import pytest
import torch

from monolane.bench.shapes import shape_folder
from monolane.blocks import latent_attention
from monolane.check.compare import Reference
from monolane.check.compare_drafts import check_drafts, two_turns
from monolane.checkpoint.folder import Checkpoint
from monolane.checkpoint.options import CheckpointOptions
from monolane.engine import Engine
from monolane.jobs import JobError
from tests.backends.test_untried import Untried, load
from tests.support.checkpoints import write_checkpoint
from tests.support.kernel import (
    BACKENDS,
    MACHINES,
    decode,
    finish_all,
    forced,
    free_pages,
    new_job,
    open_kernel,
    open_machine,
    poison,
    prefilled,
    random_tokens,
)
from tests.support.latent import YARN_SETTINGS, add_mtp_layer, write_kimi_k25

pytestmark = pytest.mark.slow
ONE_LAYER = {"num_hidden_layers": 1, "first_k_dense_replace": 1}
# How to write the checkpoint, the ranks, and the simulator's SMs.
CASES = {
    "kimi_on_eight_ranks": (lambda at: write_kimi_k25(at, num_attention_heads=8), 8, 16),
    "one_layer_on_four_ranks": (lambda at: write_checkpoint(at, "glm4_moe_lite", **ONE_LAYER), 4, 8),
    "real_entries_without_a_query_rank_on_two_ranks": (
        lambda at: write_checkpoint(
            at, "deepseek_v3", q_lora_rank=None, kv_lora_rank=512, qk_rope_head_dim=64, dtype=torch.float16, **ONE_LAYER
        ),
        2,
        10,
    ),
}


@pytest.fixture(scope="module", autouse=True)
def short_lead():
    """So that a few SMs and a short context go through every stage of the deal, and both merges."""
    with pytest.MonkeyPatch.context() as patch:
        if not torch.cuda.is_available():
            patch.setattr(latent_attention, "LEAD_SPLITS", 2)
            patch.setattr(latent_attention, "LEAD_BLOCKS", 2)
        yield


@pytest.fixture(scope="module", params=MACHINES)
def glm(request, tmp_path_factory):
    """It has more heads than the simulator has SMs, and its last eight of queries is ragged."""
    settings = {"num_attention_heads": 10, "v_head_dim": 48, "max_position_embeddings": 40_000, **YARN_SETTINGS}
    folder = add_mtp_layer(write_checkpoint(tmp_path_factory.mktemp("glm"), "glm4_moe_lite", **settings))
    checkpoint = Checkpoint.open(folder)
    return checkpoint, open_kernel(checkpoint, request.param, drafter="mtp", sms=6)


def lead_tokens():
    return 16 * latent_attention.LEAD_SPLITS * latent_attention.LEAD_BLOCKS


def contexts(backend):
    """The first token, one just before the merge gets an exchange, and one at which all splits take turns."""
    return 1, lead_tokens() - 9, 32_768 if backend.device.type == "cuda" else 250


def test_the_logits_are_within_the_bound_however_many_splits_there_are(glm):
    for context in contexts(glm[1]):
        comparison = compared(*glm, context, 20)
        assert comparison.passed, (context, comparison)


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("case", CASES)
def test_each_layout_is_within_the_bound(case, machine, tmp_path):
    write, ranks, sms = CASES[case]
    checkpoint = Checkpoint.open(write(tmp_path))
    backend = open_kernel(checkpoint, machine, ranks=ranks, sms=sms)
    assert compared(checkpoint, backend, lead_tokens() - 6, 12).passed


def compared(checkpoint, backend, context, positions, damage=lambda *_: None):
    tokens = random_tokens(backend, context + positions)
    poison(backend)
    with backend.network.recording_routes() as routes:
        pages = prefilled(backend, tokens[:context], positions)
        damage(backend, pages)
        logits = forced(backend, tokens, pages, positions)
    return Reference.compute(checkpoint, tokens, positions, backend.dtype, backend.device, routes).compare(logits)


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "ranks"), [("GLM-4.7-Flash", 1), ("GLM-4.7-Flash", 4), ("Kimi-K2.6", 1)])
def test_the_real_widths_are_within_the_bound_up_to_32k(shape, ranks):
    with shape_folder(shape, 33_000, max_layers=2) as folder:
        fewer = CheckpointOptions(hf_overrides={"n_routed_experts": 32})  # the reference holds them in FP32
        checkpoint = Checkpoint.open(folder, fewer, random_weights=True)
    backend = open_kernel(checkpoint, "cuda", max_model_len=33_000, ranks=ranks)
    for context in (100, *contexts(backend)[1:]):
        comparison = compared(checkpoint, backend, context, 40)
        assert comparison.passed, (context, comparison)


def test_the_start_up_check_passes_with_another_vendors_warps_and_stream(tmp_path):
    folder = write_checkpoint(tmp_path, "deepseek_v3", num_attention_heads=18, **ONE_LAYER)
    backend = load(folder, Untried(open_machine("sim_as_mi300x", sms=6)))
    assert backend.kernel.launches == 3
    assert compared(Checkpoint.open(folder), backend, 20, 8).passed


def lose_the_rotated_dimensions(backend, pages):
    for pool in backend.network.pools.values():
        pool[..., -2:, :, :] = 0


def swap_in_a_wrong_page(backend, pages):
    pages[0][1] = pages[0][0]


def leave_new_entries_and_queries_unrotated(backend, pages):
    (table,) = backend.network.rope_tables.values()
    table.copy_(table[:1].clone())


@pytest.mark.parametrize(
    "damage", [lose_the_rotated_dimensions, swap_in_a_wrong_page, leave_new_entries_and_queries_unrotated]
)
def test_the_bound_catches(damage, glm):
    (table,) = glm[1].network.rope_tables.values()
    before = table.clone()
    try:
        assert compared(*glm, 140, 8, damage).ratio > 3
    finally:
        table.copy_(before)


def test_drafts_change_no_bit_of_the_logits_or_of_the_cache(glm):
    _, backend = glm
    for context in contexts(backend):
        prompt = random_tokens(backend, context)
        poison(backend)
        pages = prefilled(backend, prompt, 20)
        made, drafted = decode(backend, prompt, pages, 16, speculate=True, dictated_acceptance=5.5)
        ids = [token.id for token in made]
        _, after = decode(backend, prompt + ids, pages, 1)
        assert sum(token.accepted for token in made) > 10
        assert torch.equal(decode(backend, prompt, pages, 17, forced=ids)[1], torch.cat((drafted, after)))


@pytest.mark.parametrize("count", [2, 8])
def test_a_request_does_not_depend_on_its_neighbours(count, glm):
    _, backend = glm
    free = free_pages(backend)
    poison(backend)
    lengths = (lead_tokens() - 1, 5, 4 * lead_tokens(), 16, 1, 100, 31, 47)[:count]
    prompts = [random_tokens(backend, length, length) for length in lengths]
    jobs = [(prompt, prefilled(backend, prompt, 4, free), 4) for prompt in prompts]
    together = [new_job(backend, *job, speculate=True, dictated_acceptance=3) for job in jobs]
    made = finish_all(backend.decode(together))
    for job, own, tokens in zip(jobs, together, made, strict=True):
        _, alone = decode(backend, *job, forced=[token.id for token in tokens])
        assert tokens
        assert torch.equal(own.logits[: len(tokens)], alone[: len(tokens)])


def test_a_draft_with_a_damaged_embedding_fails_only_an_answer_that_takes_it(glm):
    _, backend = glm
    prompt = random.Random(0).sample(range(300), 50)
    pages, table = prefilled(backend, prompt, 40), backend.network.weights[0][0].matrices["table"]
    copied = prompt[10:30]
    _, expected = decode(backend, prompt, pages, 23, forced=[*copied, 301, 302, 303])
    before = table.tiles.clone()
    table.write(torch.tensor(prompt[31:32]), torch.full_like(table.read(torch.tensor([0])), math.nan))
    try:
        made, logits = decode(backend, prompt, pages, 23, forced=[*copied, 301, 302, 303], speculate=True)
        with pytest.raises(JobError, match="NaN"):
            decode(backend, prompt, pages, 24, forced=prompt[10:34], speculate=True)
    finally:
        table.tiles.copy_(before)
    assert sum(token.drafted for token in made) - sum(token.accepted for token in made) >= 2
    assert torch.equal(logits, expected)


def assert_drafts_are_within_the_bound(checkpoint, backend):
    with closing(Engine(backend)) as engine:
        cold, cached = check_drafts(checkpoint, None, engine, two_turns(random_tokens(backend, 108), 16, 7))
    assert cold.passed, cold
    assert cached.passed, cached
    assert cold.cached_tokens == 0 < cached.cached_tokens


@pytest.mark.parametrize("machine", BACKENDS)
def test_deepseeks_mtp_layer_is_within_the_bound_on_two_ranks(machine, tmp_path):
    checkpoint = Checkpoint.open(add_mtp_layer(write_checkpoint(tmp_path, "deepseek_v3", n_group=2)))
    assert_drafts_are_within_the_bound(checkpoint, open_kernel(checkpoint, machine, drafter="mtp", ranks=2))


def test_glms_mtp_layer_is_within_the_bound_after_rejections_and_after_a_cache_hit(glm):
    assert_drafts_are_within_the_bound(*glm)
