"""The kernel with keys and values in FP8, against oracles that round them too."""

import ctypes
import math
import os
import random
import subprocess
from contextlib import closing
from functools import partial

import pytest
import torch

from monolane.backends.startup_check import StartupCheck
from monolane.check.compare_drafts import check_drafts, two_turns
from monolane.checkpoint.drafter import DraftCheckpoint
from monolane.checkpoint.folder import Checkpoint
from monolane.engine import Engine
from monolane.jobs import JobError
from monolane.kernel import HEADERS
from tests.support.cache_scales import add_cache_scales
from tests.support.checkpoints import write_checkpoint
from tests.support.drafters import add_mtp, write_drafter
from tests.support.kernel import (
    MACHINES,
    assert_within_the_bound,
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
from tests.support.laneformer import write_laneformer

pytestmark = pytest.mark.slow
FIVE_QUERIES = {"head_dim": 128, "num_attention_heads": 10, "hidden_size": 80}  # with drafts, it goes by query

# The ranks, and the checkpoint.
CASES = {
    "scaled": (1, lambda at: add_cache_scales(write_checkpoint(at, "qwen3", **FIVE_QUERIES))),
    "windows_and_sinks_in_fp16": (1, lambda at: write_checkpoint(at, "gpt_oss", head_dim=48, dtype=torch.float16)),
    "gates_on_two_ranks": (2, lambda at: add_cache_scales(write_checkpoint(at, "qwen3_5", head_dim=256))),
    "lanes": (1, write_laneformer),
}


@pytest.fixture(scope="module", params=MACHINES)
def machine(request):
    return request.param


@pytest.fixture(scope="module", params=CASES.values(), ids=CASES)
def opened(request, machine, tmp_path_factory):
    ranks, write = request.param
    checkpoint = Checkpoint.open(write(tmp_path_factory.mktemp("model"))).with_fp8_cache()
    return checkpoint, open_kernel(checkpoint, machine, ranks=ranks, sms=8)


def cached(backend, start, end, pages):
    """The codes of these positions in the first layer, which no earlier rounding has reached."""
    kind, span = next(iter(backend.network.spans(start, end, pages).items()))
    return torch.stack([part.float() for part in span.load(backend.network.pools[kind][0], start)])


def test_it_is_within_the_bound_from_one_split_to_several(opened):
    assert_within_the_bound(*opened, 500, 24, slots=(0, 1))


def test_the_kernel_stores_the_codes_that_prefill_does(opened):
    _, backend = opened
    tokens = random_tokens(backend, 24)
    expected = cached(backend, 12, 23, prefilled(backend, tokens, 1, slots=(0, 1)))
    poison(backend)
    pages = prefilled(backend, tokens[:13], 12, slots=(0, 1))
    forced(backend, tokens, pages, 11, slots=(0, 1))
    assert (cached(backend, 12, 23, pages) == expected).float().mean() > 0.8  # the others lie near a tie


def test_neither_drafts_nor_neighbours_nor_a_new_launch_change_a_bit(opened):
    _, backend = opened
    tokens, free = (random_tokens(backend, 100) * 6)[:522], free_pages(backend)
    prompt, other = tokens[:502], random_tokens(backend, 30, seed=1)

    def fresh(text, slots):
        return prefilled(backend, text, 20, {pool: list(pages) for pool, pages in free.items()}, slots)

    poison(backend)
    pages = fresh(prompt, (0, 1))
    plain = torch.cat([forced(backend, tokens[:end], pages, 10, slots=(0, 1)) for end in (512, 522)])
    poison(backend)
    made, drafted = decode(
        backend, prompt, fresh(prompt, (0, 1)), 20, forced=tokens[502:], slots=(0, 1), speculate=True
    )
    assert any(token.accepted for token in made)
    assert torch.equal(drafted, plain)

    poison(backend)
    jobs = [
        new_job(backend, text, prefilled(backend, text, 4, free, slots), 4, forced=tokens[502:506], slots=slots)
        for text, slots in ((other, (2, 3)), (prompt, (0, 1)))
    ]
    finish_all(backend.decode(jobs))
    assert torch.equal(jobs[1].logits, plain[:4])


def test_the_start_up_check_finds_no_fault(opened):
    _, backend = opened
    assert (
        StartupCheck(backend.network, backend.dtype, partial(backend.kernel.launch, backend._weights)).fault() is None
    )


def test_a_damaged_token_fails_its_request(opened):
    _, backend = opened
    pages = prefilled(backend, [1, 2, 3], 1, slots=(0, 1))
    table = backend.network.weights[0][0].matrices["table"]
    row = torch.tensor([3], device=backend.device)
    before = table.read(row)
    table.write(row, torch.full_like(before, math.nan))
    try:
        with pytest.raises(JobError, match="NaN"):
            decode(backend, [1, 2, 3], pages, 1, slots=(0, 1))
    finally:
        table.write(row, before)


@pytest.mark.parametrize("kind", ["mtp", "dflash2"])
def test_a_drafter_has_an_fp8_cache_too_and_is_within_the_bound(kind, machine, tmp_path):
    folder = write_checkpoint(tmp_path, "qwen3_5")
    add_cache_scales(add_mtp(folder) if kind == "mtp" else folder)
    draft = None if kind == "mtp" else DraftCheckpoint.open(write_drafter(folder, kind, taps=(2, 1)))
    checkpoint = Checkpoint.open(folder).with_fp8_cache()
    tokens = random.Random(0).choices(range(320), k=108 if machine.startswith("sim") else 400)
    with closing(Engine(open_kernel(checkpoint, machine, drafter=draft or "mtp"))) as engine:
        network = engine.backend.network
        assert {network.pools[each].dtype for each in network.paged} == {torch.float8_e4m3fn}
        results = check_drafts(checkpoint, draft, engine, two_turns(tokens, 12, 3))
    assert all(result.passed for result in results), results


CONVERSIONS = """
using namespace monolane;
extern "C" void convert(int count, const float (*values)[4], u32* codes, Pack<u32, 2>* pairs, bool alternate) {
  for (int i = 0; i < count; ++i) pairs[i] = widen_fp8(codes[i] = pack_fp8(values[i]), alternate);
}
"""


@pytest.mark.parametrize("platform", ["sim_nvidia.h", "sim_cdna3.h"])
def test_the_conversions_without_an_instruction_are_pytorchs(platform, tmp_path):
    """Every finite FP16 number, with its two neighbours in FP32, which decide a tie."""
    command = [
        os.environ.get("CXX", "g++"),
        "-std=c++20",
        "-O1",
        "-w",
        "-shared",
        "-fPIC",
        f"-I{HEADERS}",
        "-xc++",
        "-",
    ]
    source = f'#include "platform/{platform}"\n{CONVERSIONS}'
    subprocess.run([*command, "-o", tmp_path / "fp8.so"], input=source, text=True, check=True)
    halves = torch.arange(1 << 16).to(torch.int16).view(torch.float16).float().nan_to_num(nan=1)
    values = torch.cat((halves, halves.nextafter(2 * halves), halves.nextafter(halves / 2)))
    expected = values.clamp(-448, 448).to(torch.float8_e4m3fn).view(-1, 4)
    codes, widened = torch.empty_like(expected), torch.empty_like(expected, dtype=torch.float16)
    for alternate, order in ((False, [0, 1, 2, 3]), (True, [0, 2, 1, 3])):
        pointers = (ctypes.c_void_p(each.data_ptr()) for each in (values, codes, widened))
        ctypes.CDLL(tmp_path / "fp8.so").convert(len(codes), *pointers, alternate)
        assert torch.equal(codes.view(torch.uint8), expected.view(torch.uint8))
        assert torch.equal(widened, expected.half()[:, order])
