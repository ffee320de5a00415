"""The kernel backend on either machine, driven directly so that a test controls pages, launches and masks."""

import math
import os
import random

import numpy as np
import pytest
import torch

from benchmarks.other_cards import RTX_4090, Limits, imposed
from monolane.backends import BackendOptions
from monolane.backends.kernel import KernelBackend
from monolane.check.compare import Reference, yardstick_dtype
from monolane.checkpoint.drafter import DraftCheckpoint
from monolane.checkpoint.folder import Checkpoint
from monolane.jobs import Chunk, Job
from monolane.kernel.gpu import Gpu
from monolane.kernel.sim import Simulator
from monolane.kernel.target import Target
from monolane.models import describe
from monolane.models.drafters import WithDraftTensors, with_draft_model, with_mtp
from monolane.prefill.sampler import sample
from monolane.sampling import Sampling
from tests.support.checkpoints import reference_logits

BACKENDS = ["sim", pytest.param("cuda", marks=pytest.mark.gpu)]
SIMULATORS = os.environ.get("MONOLANE_TEST_SIMULATORS", "sim").split()  # `make test-cards` names the others
MACHINES = [*SIMULATORS, *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "cuda_as_rtx4090"))]
GREEDY = Sampling()


LIMITS = {"": Limits(), "rtx4090": RTX_4090, "mi300x": Limits(shared_bytes=64 << 10, bulk_copies=False)}


def open_machine(machine, sms=4, shared_kb=227, **settings):
    """The settings are the simulator's."""
    name, _, card = machine.partition("_as_")
    if name == "sim":
        target = Target(sms, shared_kb << 10, "gfx942" if card == "mi300x" else "sm_90a")
        return Simulator(target=LIMITS[card].on(target), **settings)
    with imposed(LIMITS[card]):
        return Gpu()


def open_kernel(source, machine, *, max_model_len=None, ranks=1, drafter=None, **sim_settings):
    """The pool starts as NaNs, so that reading a position that was never written shows. Ranks share the machine.

    `drafter` is "mtp", or a drafter's folder or `DraftCheckpoint`.
    """
    checkpoint = source if isinstance(source, Checkpoint) else Checkpoint.open(source)
    options = BackendOptions(
        max_model_len=max_model_len,
        kv_cache_gb=0.05 if machine.startswith("sim") else 1.0,
        speculate="off",
        tensor_parallel_size=ranks,
    )
    runner = open_machine(machine, **sim_settings)
    model, tensors = describe(checkpoint), checkpoint.tensors
    if drafter == "mtp":
        model = with_mtp(model, checkpoint)
    elif drafter:
        draft = drafter if isinstance(drafter, DraftCheckpoint) else DraftCheckpoint.open(drafter)
        model, tensors = with_draft_model(model, checkpoint, draft), WithDraftTensors(tensors, draft.tensors)
    backend = KernelBackend(runner, model, tensors, yardstick_dtype(torch.float32, checkpoint.stored_dtype), options)
    poison(backend)
    return backend


def poison(backend):
    for pool in backend.network.pools.values():
        pool.fill_(math.nan)


def free_pages(backend):
    """Those of each pool, in no particular order."""
    shuffled = random.Random(1).sample
    return {table.pool: shuffled(range(table.pool_pages), table.pool_pages) for table in backend.info.capacity.tables}


def random_tokens(backend, count, seed=0):
    return random.Random(seed).choices(range(backend.info.vocab), k=count)


def prefilled(backend, prompt, room, free=None, slots=None):
    """Page tables, taken out of `free`, that hold the prompt and have room for so many more tokens."""
    free, end = free or free_pages(backend), len(prompt) + room + 1
    pages = [[free[each.pool].pop() for _ in range(0, end, each.page_tokens)] for each in backend.info.capacity.tables]
    for start in range(0, len(prompt) - 1, backend.info.prefill_tokens):
        stop = min(start + backend.info.prefill_tokens, len(prompt) - 1)
        backend.prefill([Chunk(prompt[start:stop], start, pages, slots, prompt[stop])])
    return pages


def finish_all(run):
    """Each job's tokens."""
    made = run.read()
    while not run.over:
        made = [old + new for old, new in zip(made, run.read(), strict=True)]
    return made


def finish(run):
    return finish_all(run)[0]


def new_job(backend, tokens, pages, count, sampling=GREEDY, *, prompt_tokens=None, **options):
    logits = torch.full((count, backend.info.vocab), math.nan, device=backend.device)
    return Job(
        tokens=tokens,
        prompt_tokens=prompt_tokens or len(tokens),
        pages=pages,
        max_tokens=count,
        sampling=sampling,
        logits=logits,
        **options,
    )


def decode(backend, tokens, pages, count, sampling=GREEDY, **options):
    """One launch's tokens and raw logits."""
    job = new_job(backend, tokens, pages, count, sampling, **options)
    made = finish(backend.decode([job]))
    return made, job.logits[: len(made)]


def forced(backend, tokens, pages, count, **options):
    """The kernel's logits for the last `count` tokens."""
    made, logits = decode(backend, tokens[:-count], pages, count, forced=tokens[-count:], **options)
    assert [token.id for token in made] == tokens[-count:]
    return logits


def twin(prompt, made, logits, sampling, masks=None):
    """The tokens that the host's sampler picks from the kernel's logits."""
    ids = [token.id for token in made]
    return [sample(row, sampling, prompt + ids[:i], len(prompt), masks and masks[i]) for i, row in enumerate(logits)]


def mask_of(backend, allowed):
    bits = np.zeros(-(-backend.info.vocab // 32) * 32, dtype=np.uint8)
    bits[list(allowed)] = 1
    return np.packbits(bits, bitorder="little").view(np.int32)


def assert_within_the_bound(checkpoint, backend, context, positions, **options):
    """Compares `positions` that go through the kernel with transformers, on the same dequantised weights."""
    tokens = random_tokens(backend, context + positions)
    with backend.network.recording_routes() as routes:
        pages = prefilled(backend, tokens[:context], positions, slots=options.get("slots"))
        logits = forced(backend, tokens, pages, positions, **options)
    assert all((last[context - 1 : len(tokens) - 1] >= 0).all() for last in routes.of_choosers()[-1:])
    comparison = Reference.compute(checkpoint, tokens, positions, backend.dtype, backend.device, routes).compare(logits)
    assert comparison.passed, comparison


def reference(folder, backend, tokens, count):
    """What transformers gives for those same positions, in FP32 and in the backend's type."""
    runs = (reference_logits(folder, tokens[:-1], dtype, backend.device) for dtype in (torch.float32, backend.dtype))
    return Reference(*(logits[-count:] for logits in runs))
