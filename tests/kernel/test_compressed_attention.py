"""DeepSeek-V4 in the kernel: against transformers, and bit for bit between narrow and wide passes."""

import math
from contextlib import closing
from functools import partial

import pytest
import torch

from monolane.backends.startup_check import StartupCheck
from monolane.bench.shapes import shape_folder
from monolane.check.compare import Reference, dictate
from monolane.checkpoint.folder import Checkpoint
from monolane.checkpoint.options import CheckpointOptions
from monolane.engine import Engine
from monolane.engine.request import Request
from tests.support.deepseek_v4 import write_deepseek_v4
from tests.support.kernel import (
    BACKENDS,
    GREEDY,
    MACHINES,
    decode,
    finish_all,
    forced,
    free_pages,
    new_job,
    open_kernel,
    poison,
    prefilled,
    random_tokens,
)

pytestmark = pytest.mark.slow
# The config's changes, the ranks, and the simulator's SMs.
CASES = {
    "published_formats_on_eight_ranks": ({"packed": True, "o_groups": 8}, 8, 16),
    "one_layer_on_four_ranks": ({"num_hidden_layers": 1, "compress_ratios": [4], "o_groups": 4}, 4, 8),
    "real_entries_in_fp16_on_two_ranks": (
        {"torch_dtype": "float16", "head_dim": 512, "qk_rope_head_dim": 64, "index_head_dim": 128}
        | {"num_hidden_layers": 1, "compress_ratios": [4], "num_attention_heads": 4},
        2,
        12,  # some hold no rows of the residual
    ),
}


@pytest.fixture(scope="module", params=MACHINES)
def v4(request, tmp_path_factory):
    """Its last eight of heads is ragged."""
    folder = write_deepseek_v4(tmp_path_factory.mktemp("v4"), num_attention_heads=10)
    checkpoint = Checkpoint.open(folder)
    return checkpoint, open_kernel(checkpoint, request.param, sms=4)


def compared(checkpoint, backend, context, positions, damage=lambda _: None):
    tokens = random_tokens(backend, context + positions)
    poison(backend)
    with backend.network.recording_routes() as routes:
        pages = prefilled(backend, tokens[:context], positions)
        damage(backend.network)
        logits = forced(backend, tokens, pages, positions)
    return Reference.compute(checkpoint, tokens, positions, backend.dtype, backend.device, routes).compare(logits)


@pytest.mark.parametrize(("context", "positions"), [(1, 40), (1010, 16)])
def test_the_logits_are_within_the_bound(v4, context, positions):
    """From the first token until the window is full and the indexer chooses; and with two levels to its selection."""
    comparison = compared(*v4, context, positions)
    assert comparison.passed, comparison


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("case", CASES)
def test_each_layout_is_within_the_bound(case, machine, tmp_path):
    settings, ranks, sms = CASES[case]
    checkpoint = Checkpoint.open(write_deepseek_v4(tmp_path, **settings))
    comparison = compared(checkpoint, open_kernel(checkpoint, machine, ranks=ranks, sms=sms), 60, 8)
    assert comparison.passed, comparison


@pytest.mark.parametrize("machine", BACKENDS)
def test_a_list_of_more_entries_than_are_located_at_once(machine, tmp_path):
    settings = {"num_hidden_layers": 1, "compress_ratios": [128], "compress_rate_hca": 2, "num_attention_heads": 40}
    checkpoint = Checkpoint.open(write_deepseek_v4(tmp_path, **settings))
    comparison = compared(checkpoint, open_kernel(checkpoint, machine, sms=2), 700, 6)
    assert comparison.passed, comparison


def real_widths():
    """A layer of each kind. With fewer experts, the oracle has room for a long context."""
    with shape_folder("DeepSeek-V4-Flash", 33_000, max_layers=4) as folder:
        return Checkpoint.open(folder, CheckpointOptions(hf_overrides={"n_routed_experts": 16}), random_weights=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "longest"), [(1, 32_750), (4, 8000)])
def test_the_real_widths_are_within_the_bound_up_to_32k(ranks, longest):
    checkpoint = real_widths()
    backend = open_kernel(checkpoint, "cuda", max_model_len=33_000, ranks=ranks)
    for context in (100, 2040, longest):
        comparison = compared(checkpoint, backend, context, 40)
        assert comparison.passed, (context, comparison)


def one_rope_for_all_layers(network):
    first, second = network.rope_tables.values()
    second.copy_(first)


def leave_new_entries_unrotated(network):
    for table in network.rope_tables.values():
        table.copy_(table[:1].clone())


def lose_the_compressed_entries(network):
    for kind, pool in network.pools.items():
        if kind.parts == ("compressed",):
            pool.zero_()


@pytest.mark.parametrize("damage", [one_rope_for_all_layers, leave_new_entries_unrotated, lose_the_compressed_entries])
def test_the_bound_catches(damage, v4):
    tables = [(table, table.clone()) for table in v4[1].network.rope_tables.values()]
    try:
        assert compared(*v4, 140, 6, damage).ratio > 3
    finally:
        for table, before in tables:
            table.copy_(before)


@pytest.mark.parametrize("length", [18, 150])
def test_drafts_change_no_bit_of_the_logits_or_of_the_cache(v4, length):
    """The answer repeats the prompt and then leaves it, so that drafts are accepted and rejected."""
    _, backend = v4
    prompt = random_tokens(backend, length)
    prompt, answer = prompt + prompt[:15], [*(prompt * 2)[15:33], 301, 302]
    poison(backend)
    pages = prefilled(backend, prompt, 30)
    made, drafted = decode(backend, prompt, pages, len(answer), forced=answer, speculate=True)
    _, after = decode(backend, prompt + answer, pages, 1)
    assert sum(token.drafted for token in made) > sum(token.accepted for token in made) > 10
    assert torch.equal(decode(backend, prompt, pages, len(answer) + 1, forced=answer)[1], torch.cat((drafted, after)))


@pytest.mark.parametrize("count", [2, 8])
def test_a_request_does_not_depend_on_its_neighbours(count, v4):
    _, backend = v4
    free = free_pages(backend)
    poison(backend)
    prompts = [random_tokens(backend, length, length) for length in (34, 5, 300, 16, 1, 100, 31, 47)[:count]]
    jobs = [(prompt, prefilled(backend, prompt, 4, free), 3) for prompt in prompts]
    together = [new_job(backend, *job) for job in jobs]
    made = finish_all(backend.decode(together))
    for job, own, tokens in zip(jobs, together, made, strict=True):
        _, alone = decode(backend, *job, forced=[token.id for token in tokens])
        assert tokens
        assert torch.equal(own.logits[: len(tokens)], alone[: len(tokens)])


def test_a_turn_that_resumes_from_the_kernels_own_entries_is_within_the_bound(v4):
    checkpoint, backend = v4
    tokens = random_tokens(backend, 156)
    logits = torch.full((8, backend.info.vocab), math.nan, device=backend.device)
    poison(backend)
    with closing(Engine(backend)) as engine, backend.network.recording_routes() as routes:
        for end in (132, 156):
            request = Request(
                prompt=tokens[: end - 8], sampling=GREEDY, max_tokens=8, forced=tokens[end - 8 : end], logits=logits
            )
            cached_tokens = dictate(engine, request)
    comparison = Reference.compute(checkpoint, tokens, 8, backend.dtype, backend.device, routes).compare(logits)
    assert (cached_tokens, comparison.passed) == (128, True), comparison


def test_it_passes_the_start_up_check_that_several_gpus_get(v4):
    _, backend = v4
    assert (
        StartupCheck(backend.network, backend.dtype, partial(backend.kernel.launch, backend._weights)).fault() is None
    )
