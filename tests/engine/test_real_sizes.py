"""The engine's accounts at the real sizes of the models that have several short windows. Nothing is computed."""

from contextlib import closing
from functools import cache

import pytest
import torch

from monolane.backends.protocol import BackendInfo
from monolane.engine import Engine
from monolane.jobs import Token
from monolane.memory.sizes import MAX_PREFILL_TOKENS
from tests.engine.rig import VOCAB, ask, ask_together, text
from tests.support.shapes import model_of

shapes = pytest.mark.parametrize("shape", ["Qwen4-35B-A3B", "DeepSeek-V4-Flash"])
described = cache(model_of)


class Idle:
    """A backend that answers with ones."""

    def __init__(self, shape, context, max_batch=0):
        sizes = described(shape).cache_sizes(torch.bfloat16, context).for_batches(max_batch)
        self.info = BackendInfo(
            name="idle",
            device_name="none",
            bandwidth_bytes_per_s=None,
            vocab=VOCAB,
            capacity=sizes.capacity(*sizes.split(sizes.default_bytes, sizes.context_pages)),
            max_jobs=8,
            max_batch=max_batch,
            prefill_tokens=MAX_PREFILL_TOKENS,
            prefill_chunks=8,
            snapshots_within=True,
        )
        self.widest_run = 0

    def decode(self, jobs):
        self.widest_run = max(self.widest_run, len(jobs))
        return OneBurst(jobs)

    decode_batch = decode
    prefill = synchronize = copy_state = lambda *arguments: None


class OneBurst:
    def __init__(self, jobs):
        self.jobs, self.over = jobs, False

    def read(self):
        self.over = True
        return [[Token(1)] * min(16, job.max_tokens) for job in self.jobs]


@shapes
def test_long_conversations_that_take_turns_each_resume_at_their_end_and_in_their_middle(shape):
    prompts = [text(100_000, first) for first in range(3)]
    with closing(Engine(Idle(shape, 131_072))) as engine:
        cached = [ask(engine, prompt + text(more), 4).last.cached_tokens for more in (0, 3000) for prompt in prompts]
        assert cached == [0] * 3 + [100_000 // 128 * 128] * 3
        edited = prompts[0][:70_000] + text(50, 9)
        assert 70_000 - MAX_PREFILL_TOKENS < ask(engine, edited, 4).last.cached_tokens <= 70_000


@shapes
def test_a_whole_batch_has_room_for_its_windows(shape):
    with closing(Engine(Idle(shape, 32_768, max_batch=64))) as engine:
        for answer in ask_together(engine, [text(600, first) for first in range(64)], 1000):
            answer.wait()
        assert (engine.backend.widest_run, engine.status().preemptions) == (64, 0)


@shapes
def test_a_batch_takes_nothing_from_a_cache_that_holds_only_one_context(shape):
    sizes = described(shape).cache_sizes(torch.bfloat16, 131_072)
    assert sizes.for_batches(64).size_bytes(sizes.context_pages, 0) == sizes.size_bytes(sizes.context_pages, 0)
