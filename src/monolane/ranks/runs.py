"""A kernel's run in one of several processes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from monolane.jobs import Job, JobError, Token
from monolane.peers import Peers

if TYPE_CHECKING:
    from monolane.backends.kernel import KernelBackend


class RankRun:
    """Each process's kernel writes its own columns of `Job.logits`. When the run is over, this makes them whole."""

    def __init__(self, backend: "KernelBackend", jobs: Sequence[Job], peers: Peers) -> None:
        self.kernel = backend.decode(jobs)
        self._columns = backend.local_vocab
        self._jobs = jobs
        self._peers = peers
        self._counts = [0] * len(jobs)

    def read(self) -> list[list[Token]]:
        if self.kernel.over:
            return [[] for _ in self._jobs]
        try:
            fresh = self.kernel.read()
        except JobError:
            self._join_logits()
            raise
        for index, tokens in enumerate(fresh):
            self._counts[index] += len(tokens)
        if self.kernel.over:
            self._join_logits()
        return fresh

    def _join_logits(self) -> None:
        own = slice(self._columns.start, self._columns.stop)
        for job, count in zip(self._jobs, self._counts, strict=True):
            if job.logits is not None and count:
                with torch.inference_mode():
                    padded = torch.zeros_like(job.logits[:count])
                    padded[:, own] = job.logits[:count, own]
                    job.logits[:count] = self._peers.add(padded)
