"""Decode speed and time to the first token, through the library's own pipeline, and the prompts to measure on."""

import random
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import cycle, islice
from pydoc_data.topics import topics
from statistics import median, median_low
from typing import Any

import torch

from monolane.checkpoint.options import SAMPLING_DEFAULTS
from monolane.errors import MonolaneError
from monolane.kernel.launch import PhaseTime
from monolane.llm.events import Stats
from monolane.llm.output import Output, output_of
from monolane.llm.pipeline import Pipeline
from monolane.llm.request import Completion, Turn
from monolane.sampling import Sampling, SamplingParams

REPEATS = 3
_CHARACTERS_PER_TOKEN = 8  # more than any tokenizer reaches on Python's manual

# A measurement must not depend on a checkpoint's generation_config.json. What is unset is as in plain greedy sampling.
_PLAIN = {name: getattr(Sampling(), name) for name in SAMPLING_DEFAULTS}


@dataclass(frozen=True, kw_only=True)
class Speed:
    backend: str
    context: int
    decode_tokens_per_s: float
    ttft_ms: float | None  # None where no prefill was timed
    bytes_per_token: int
    mbu: float | None
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    def at(self, backend: str, tokens_per_s: float, ttft_ms: float | None, bytes_per_token: int) -> "Speed":
        """The same work on the same card, done by another, which does not speculate."""
        share = tokens_per_s * bytes_per_token / (self.decode_tokens_per_s * self.bytes_per_token)
        return Speed(
            backend=backend,
            context=self.context,
            decode_tokens_per_s=tokens_per_s,
            ttft_ms=ttft_ms,
            bytes_per_token=bytes_per_token,
            mbu=None if self.mbu is None else self.mbu * share,
        )


def generate(pipeline: Pipeline, prompt: str | Sequence[int], params: SamplingParams, **turn: Any) -> Output:
    """As `LLM.generate`, with any other fields of a `Turn`."""
    return output_of(pipeline.start(Turn(input=Completion(prompt=prompt), params=params, **turn)))


def measure(
    pipeline: Pipeline,
    context: int,
    tokens: int = 256,
    params: SamplingParams | None = None,
    repeats: int = REPEATS,
    **turn: Any,
) -> Speed:
    """The medians over `repeats` answers that follow one to warm up. For `ttft_ms`, the prefix cache must be off."""
    prompt = random_prompt(context, pipeline.info.vocab)
    stats = [generate(pipeline, prompt, fixed_length(params, tokens), **turn).stats for _ in range(1 + repeats)]
    return median_speed(stats[1:], context, tokens)


def median_speed(stats: Sequence[Stats], context: int, tokens: int) -> Speed:
    require_length([each.generated_tokens for each in stats], tokens)
    tokens_per_s = median(each.decode_tokens_per_s for each in stats)
    if not tokens_per_s:
        raise MonolaneError(f"all {tokens} tokens arrived at once, so they cannot be timed: ask for more")
    mbus = [each.mbu for each in stats if each.mbu is not None]
    return Speed(
        backend=stats[0].backend,
        context=context,
        decode_tokens_per_s=tokens_per_s,
        ttft_ms=median(each.ttft_ms for each in stats),
        bytes_per_token=median_low(each.bytes_per_token for each in stats),
        mbu=median(mbus) if mbus else None,
        drafted_tokens=median_low(each.drafted_tokens for each in stats),
        accepted_tokens=median_low(each.accepted_tokens for each in stats),
    )


def require_length(lengths: Sequence[int], tokens: int) -> None:
    if min(lengths) < tokens:
        raise MonolaneError(f"an answer ended after {min(lengths)} of the {tokens} tokens that were to be timed")


def profile(
    pipeline: Pipeline, context: int, tokens: int = 256, params: SamplingParams | None = None, **turn: Any
) -> Sequence[PhaseTime]:
    """The kernel's own clocks over one answer. It is not one of the timed ones, since reading clocks takes time."""
    backend: Any = pipeline.engine.backend
    if not hasattr(backend, "profile"):
        raise MonolaneError(f"a profile reads the kernel's clocks, and the {backend.info.name} backend runs no kernel")
    with backend.profile() as recorded:
        generate(pipeline, random_prompt(context, backend.info.vocab), fixed_length(params, tokens), **turn)
    return list(recorded.phases)


def fixed_length(params: SamplingParams | None, tokens: int) -> SamplingParams:
    """Exactly `tokens` tokens, greedy unless `params` says otherwise."""
    given = params or SamplingParams()
    unset = {name: value for name, value in _PLAIN.items() if getattr(given, name) is None}
    return replace(given, **unset, max_tokens=tokens, ignore_eos=True)


def sampling_in_effect(params: SamplingParams) -> dict[str, Any]:
    """The temperature, and whatever else differs from plain sampling."""
    unset = asdict(SamplingParams())
    given = {name: value for name, value in asdict(params).items() if value != unset[name]}
    return {"temperature": 0.0} | {name: value for name, value in given.items() if value != _PLAIN.get(name)}


def extra_memory_bytes(pipeline: Pipeline) -> int | None:
    """The most GPU memory that was held beside the weights and the pools of KV and state. None off a GPU.

    With several ranks it is the first one's.
    Memory outside PyTorch's allocator counts too, as it is now: the CUDA context, and any other process on the card.
    """
    backend = pipeline.engine.backend
    if backend.device.type != "cuda":
        return None
    free_bytes, total_bytes = torch.cuda.mem_get_info(backend.device)
    outside_bytes = total_bytes - free_bytes - torch.cuda.memory_reserved(backend.device)
    peak_bytes = torch.cuda.max_memory_reserved(backend.device) + outside_bytes
    model, processes = backend.network.model, backend.network.peers.count
    weight_bytes = model.local_weight_bytes(backend.dtype, processes)
    weight_bytes += 0 if backend.info.capacity.offloaded else backend.info.capacity.offloadable_bytes
    pool_bytes = sum(pool.nbytes for pool in set(backend.network.pools.values()))
    return int(peak_bytes - weight_bytes - pool_bytes)


def random_prompt(length: int, vocab: int) -> list[int]:
    return random.Random(length).choices(range(vocab), k=length)


def sample_tokens(pipeline: Pipeline, length: int) -> list[int]:
    """Python's own manual, which is prose and code that every machine has. Without a tokenizer, random ids."""
    if pipeline.tokenizer is None:
        return random_prompt(length, pipeline.info.vocab)
    text = "\n".join(topics.values())[: length * _CHARACTERS_PER_TOKEN]
    return list(islice(cycle(pipeline.tokenizer.encode(text)), length))
