"""A job in the kernel's terms."""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from monolane.backends.kernel_run import Channel
from monolane.backends.protocol import Job
from monolane.kernel import abi


class Uploads:
    """Copies arrays to the device, and keeps them there for as long as it lives."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._tensors: list[torch.Tensor] = []

    def add(self, values: NDArray[np.int32] | NDArray[np.float32]) -> int:
        """Their address."""
        self._tensors.append(torch.from_numpy(values).to(self._device, non_blocking=True))
        return self._tensors[-1].data_ptr()


def describe_job(job: Job, channel: Channel, uploads: Uploads, states: torch.Tensor | None, drafts: bool) -> abi.Job:
    sampling, vocab = job.sampling, channel.vocab
    forced = np.array(job.forced[: channel.max_tokens], dtype=np.int32)
    speculates = drafts and not job.masked  # a draft would need its mask before the token ahead of it is known
    return abi.Job(
        sampling=abi.Sampling(
            seed=sampling.seed,
            bias=uploads.add(_bias(job, vocab)) if sampling.logit_bias else None,
            seen=uploads.add(_seen(job, vocab)) if sampling.penalises else None,
            repetition_penalty=sampling.repetition_penalty,
            frequency_penalty=sampling.frequency_penalty,
            presence_penalty=sampling.presence_penalty,
            temperature=sampling.temperature,
            log_min_p=math.log(sampling.min_p) if sampling.min_p > 0 else -math.inf,
            top_p=sampling.top_p,
            top_k=sampling.top_k if sampling.top_k < vocab else 0,
            logprobs=-1 if channel.logprobs is None else channel.logprobs,
            vocab_limit=sampling.vocab_limit or vocab,
        ),
        pages=uploads.add(np.array(job.pages, dtype=np.int32)),
        states=() if states is None else tuple(states[slot].data_ptr() for slot in job.slots or ()),
        history=uploads.add(_history(job, channel.max_tokens)) if speculates else None,
        forced=uploads.add(forced) if len(forced) else None,
        mask=channel.mask_address,
        records=channel.records.ctypes.data,
        logits=None if job.logits is None else job.logits.data_ptr(),
        token=job.tokens[-1],
        position=len(job.tokens) - 1,
        max_tokens=channel.max_tokens,
        forced_count=len(forced),
        stop_count=len(job.stop_ids),
        stop_ids=tuple(job.stop_ids),
    )


def _bias(job: Job, vocab: int) -> NDArray[np.float32]:
    bias = np.zeros(vocab, dtype=np.float32)
    bias[list(job.sampling.logit_bias)] = list(job.sampling.logit_bias.values())
    return bias


def _seen(job: Job, vocab: int) -> NDArray[np.int32]:
    tokens = np.asarray(job.tokens, dtype=np.int64)
    seen = np.bincount(tokens[job.prompt_tokens :], minlength=vocab).astype(np.int32)
    seen[tokens[: job.prompt_tokens]] |= abi.IN_PROMPT
    return seen


def _history(job: Job, room: int) -> NDArray[np.int32]:
    history = np.zeros(len(job.tokens) + room, dtype=np.int32)
    history[: len(job.tokens)] = job.tokens
    return history
