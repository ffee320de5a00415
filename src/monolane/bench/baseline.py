"""What else the same card does with the same weights: transformers, and a loop that only reads."""

import ctypes
import gc
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_int, c_uint64, c_void_p
from dataclasses import replace
from itertools import pairwise
from statistics import median
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.generation.streamers import BaseStreamer

from monolane.bench.measure import REPEATS, Speed, random_prompt
from monolane.check.reference import load_model, memory_for_transformers
from monolane.kernel.driver import GpuKernel, binary_for, target_of
from monolane.llm.pipeline import Pipeline
from monolane.models import describe

_CPU_READ_BYTES = 512 << 20  # several times the largest last-level caches
_GPU_READ_BYTES = 4 << 30  # far more than any cache, and over a millisecond of reading
_SHARED_BYTES = 65 << 10  # for the ring of kernel/device/read_loop.cuh
_PLAIN_THREADS = 1024  # of kernel/device/read_loop_plain.cuh
_GPU_READ_REPEATS = 9


def baselines(pipeline: Pipeline, ours: Sequence[Speed], tokens: int) -> Iterator[Speed]:
    """The others' speeds at each of our contexts, the quickest to measure first.

    With several ranks, the read loop counts for each one's card, and transformers has the first card alone.
    """
    backend, model = pipeline.engine.backend, pipeline.model
    cards = backend.network.peers.count if backend.device.type == "cuda" else 1
    bytes_per_s = cards * read_bytes_per_s(backend.device)
    for speed in ours:
        pass_bytes = model.bytes_per_token(backend.dtype, speed.context + tokens // 2)
        yield speed.at("read loop", bytes_per_s / pass_bytes, None, pass_bytes)
    if pipeline.checkpoint.fp8_cache:  # transformers keeps 16 bits
        model = describe(replace(pipeline.checkpoint, fp8_cache=False))
    dequantised = replace(model, stages=tuple(replace(stage, formats={}) for stage in model.stages))
    with memory_for_transformers():
        rival = Transformers(pipeline)
        for speed in ours:
            prompt = random_prompt(speed.context, pipeline.info.vocab)
            ttft_ms = rival.prefill_ms(prompt)
            pass_bytes = dequantised.bytes_per_token(backend.dtype, speed.context + tokens // 2)
            theirs = speed.at("transformers", rival.decode_tokens_per_s(prompt, tokens), ttft_ms, pass_bytes)
            yield replace(theirs, mbu=theirs.mbu and theirs.mbu * cards)


class Transformers:
    """Transformers' model class on a second copy of a pipeline's weights, dequantised if they are quantised."""

    def __init__(self, pipeline: Pipeline) -> None:
        backend = pipeline.engine.backend
        self._device = backend.device
        self._cache = "dynamic" if pipeline.model.lanes else "static"  # Laneformer's class takes no other
        self._model = load_model(pipeline.checkpoint, backend.dtype, backend.device)
        self._model.generation_config = GenerationConfig()  # no end-of-text token, so answers have a fixed length

    @torch.no_grad()
    def prefill_ms(self, prompt: Sequence[int], repeats: int = REPEATS) -> float:
        """From token ids to the first token, both on the host: SDPA, uncompiled, and logits for one position only."""

        def first_token() -> None:
            ids = torch.tensor([prompt], device=self._device)
            self._model(input_ids=ids, use_cache=True, logits_to_keep=1).logits.argmax().item()

        return 1e3 * _median_s(first_token, repeats)

    def decode_tokens_per_s(self, prompt: Sequence[int], tokens: int) -> float:
        """Greedy `generate` on a static cache, for which transformers compiles the forward pass if it is on a GPU.

        The speed is that of the median step, which leaves out compiling and the recording of CUDA graphs.
        Laneformer runs uncompiled.
        """
        torch.compiler.reset()  # a second cache length would otherwise be compiled with slower, dynamic shapes
        ids = torch.tensor([prompt], device=self._device)
        clock = _Clock()
        config = GenerationConfig(max_new_tokens=tokens, do_sample=False, cache_implementation=self._cache)
        self._model.generate(ids, attention_mask=torch.ones_like(ids), generation_config=config, streamer=clock)
        return 1 / median(later - earlier for earlier, later in pairwise(clock.times_s[1:]))


class _Clock(BaseStreamer):
    """Notes when the prompt, and then each token, reaches the host."""

    def __init__(self) -> None:
        self.times_s: list[float] = []

    def put(self, value: Any) -> None:
        self.times_s.append(time.perf_counter())

    def end(self) -> None:
        pass


def _median_s(work: Callable[[], object], repeats: int) -> float:
    """After one run to warm up. The garbage collector stays on, as it is when ours is timed."""
    return median(timeit.repeat(work, setup=gc.enable, repeat=1 + repeats, number=1)[1:])


class _Range(ctypes.Structure):
    """Only the plain loop has the last field."""

    _fields_ = (("start", c_void_p), ("bytes", c_uint64), ("sms", c_int), ("digests", c_void_p))


def read_bytes_per_s(device: torch.device) -> float:
    """How fast the device's memory can be read when nothing else is done: the ceiling beneath the datasheet's."""
    if device.type != "cuda":
        values = torch.ones(_CPU_READ_BYTES // 4)
        return values.nbytes / _median_s(values.sum, REPEATS)
    target = target_of(device)
    header, threads, shared_bytes = (
        ("read_loop.cuh", 1, _SHARED_BYTES) if target.bulk_copies else ("read_loop_plain.cuh", _PLAIN_THREADS, 0)
    )
    binary = binary_for(f'#include "{header}"', target)
    kernel = GpuKernel(binary, device, blocks=target.sms, threads=threads, shared_bytes=shared_bytes)
    digests = torch.empty(target.sms * threads, dtype=torch.int32, device=device)
    words = torch.empty(
        min(_GPU_READ_BYTES, torch.cuda.mem_get_info(device)[0] >> 21 << 20) // 4, device=device
    ).normal_()
    whole = _Range(words.data_ptr(), words.nbytes, target.sms, digests.data_ptr())
    times_s = []
    for _ in range(_GPU_READ_REPEATS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        kernel.launch(whole)  # keeps the GPU busy while the next is queued
        start.record()
        kernel.launch(whole)
        end.record()
        end.synchronize()
        times_s.append(start.elapsed_time(end) / 1e3)
    return words.nbytes / float(median(times_s))
