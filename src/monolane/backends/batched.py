"""Decoding many jobs at once by the batched PyTorch forward, a token of each in every step.

The products round differently with the batch's size, so here a token's bits depend on its neighbours.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from monolane.jobs import Chunk, Job, JobError, Mask, Token
from monolane.prefill.batch_sampler import INVALID_LOGITS, NOTHING_ALLOWED, BatchSampler
from monolane.prefill.network import Network, top_logprobs
from monolane.prefill.sampler import INVALID_LOGITS_CAUSE, NOTHING_ALLOWED_CAUSE

_CAUSES = {INVALID_LOGITS: INVALID_LOGITS_CAUSE, NOTHING_ALLOWED: NOTHING_ALLOWED_CAUSE}


class _Download:
    """Tokens on their way to the host. Waiting for them does not wait for work that was queued after them."""

    def __init__(self, tokens: Tensor) -> None:
        self._tokens = tokens.to("cpu", non_blocking=True)
        self._arrived = torch.cuda.current_stream(tokens.device).record_event() if tokens.is_cuda else None

    def wait(self) -> list[int]:
        if self._arrived:
            self._arrived.synchronize()
        return self._tokens.tolist()


class BatchedRun:
    """Each `read` samples one step and starts the next, which a GPU computes while the host passes the tokens on.

    Unless the host has a say in the tokens or needs the logits, the next step is queued before the tokens have reached
    it, so that the GPU never waits. If one of them then ends the run, a later run computes that step again.
    """

    @torch.inference_mode()
    def __init__(self, network: Network, jobs: Sequence[Job]) -> None:
        self._network = network
        self._jobs = jobs
        self._steps = 0
        self._masks: dict[int, Mask] = {}
        self._stopping = False
        self._error: JobError | None = None  # held back until the step's other tokens have been read
        self._runs_ahead = not any(
            job.masked or job.forced or job.logits is not None or job.sampling.logprobs is not None for job in jobs
        )
        self._logits: Tensor | None = self._forward(self._upload([job.tokens[-1] for job in jobs]))
        self._sampler = BatchSampler(jobs, network.model.vocab, network.device)

    @property
    def over(self) -> bool:
        return self._logits is None and self._error is None

    @torch.inference_mode()
    def read(self) -> list[list[Token]]:
        if self._error:
            error, self._error = self._error, None
            raise error
        logits, self._logits = self._logits, None
        if logits is None:
            return [[] for _ in self._jobs]
        masks, self._masks = self._masks, {}
        sampled = self._sampler.sample(logits, [len(job.tokens) + self._steps for job in self._jobs], masks)
        arriving = _Download(sampled)
        self._steps += 1
        self._stopping |= any(self._steps == job.max_tokens for job in self._jobs)
        ahead = self._advance(sampled.clamp(min=0)) if self._runs_ahead and not self._stopping else None
        chosen = self._choose(arriving.wait(), masks)
        tokens = self._with_logprobs(logits, chosen)
        for row, token in chosen.items():
            job = self._jobs[row]
            self._stopping |= token in job.stop_ids
            if job.logits is not None:
                job.logits[self._steps - 1] = logits[row]
        if len(chosen) == len(self._jobs) and not self._stopping:
            self._logits = self._advance(self._upload(list(chosen.values()))) if ahead is None else ahead
        return [[tokens[row]] if row in tokens else [] for row in range(len(self._jobs))]

    def send_mask(self, job: int, mask: Mask) -> None:
        self._masks[job] = mask.copy()

    def stop(self) -> None:
        self._stopping = True

    def _upload(self, tokens: Sequence[int]) -> Tensor:
        return torch.tensor(tokens, device="cpu").to(self._network.device, non_blocking=True)

    def _advance(self, tokens: Tensor) -> Tensor:
        self._sampler.accept(tokens)
        return self._forward(tokens)

    def _forward(self, tokens: Tensor) -> Tensor:
        """The tokens that follow are not known yet. That spoils only an MTP head's keys, and so its later drafts."""
        chunks = [Chunk([0], len(job.tokens) - 1 + self._steps, job.pages, job.slots) for job in self._jobs]
        return self._network.last_logits(chunks, tokens)

    def _choose(self, sampled: Sequence[int], masks: Mapping[int, Mask]) -> dict[int, int]:
        """Each row's token. A job whose mask is late gets none, and a later run computes its step again."""
        chosen = {}
        for row, (job, token) in enumerate(zip(self._jobs, sampled, strict=True)):
            if job.masked and row not in masks:
                continue
            if self._steps <= len(job.forced) and token != INVALID_LOGITS:
                chosen[row] = job.forced[self._steps - 1]
            elif token in _CAUSES:
                self._error = JobError(row, _CAUSES[token])
            else:
                chosen[row] = token
        return chosen

    def _with_logprobs(self, logits: Tensor, chosen: dict[int, int]) -> dict[int, Token]:
        tokens = {row: Token(token) for row, token in chosen.items()}
        rows_by_top = defaultdict(list)
        for row in chosen:
            if (top := self._jobs[row].sampling.logprobs) is not None:
                rows_by_top[top].append(row)
        for top, rows in rows_by_top.items():
            tokens.update(zip(rows, top_logprobs(logits[rows], [chosen[row] for row in rows], top), strict=True))
        return tokens
