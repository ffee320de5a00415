"""Starting the kernel: the memory that its launches share, and each job in its terms."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from monolane.jobs import Job
from monolane.kernel import abi
from monolane.kernel.drafts import DraftCosts, DraftPolicy
from monolane.kernel.machine import Machine
from monolane.kernel.pace import pace_launch
from monolane.kernel.plan import Plan
from monolane.kernel.run import Channel, HostMemory, KernelRun
from monolane.kernel.source import generate
from monolane.memory.kinds import Recurrent
from monolane.peers import Peers
from monolane.prefill.network import Network
from monolane.progress import Progress, silent

# Waiting this long for a late mask is cheaper than leaving, launching again and repeating the pass.
_MASK_PATIENCE_NS = 3_000_000


@dataclass(frozen=True)
class PhaseTime:
    """Per pass, averaged over the SMs. Waiting for weights counts as work: it is the stream doing its job."""

    name: str
    wait_us: float
    work_us: float


@dataclass
class Profile:
    phases: list[PhaseTime] = field(default_factory=list)


class Kernel:
    """A plan's compiled kernel. With peers, making one and launching it are collective."""

    def __init__(
        self,
        machine: Machine,
        plan: Plan,
        source: str,
        peers: Peers,
        progress: Progress = silent,
        policy: DraftPolicy | None = None,
        offloadable: Tensor | None = None,
    ) -> None:
        """`offloadable` is uint8 [local shard, byte]: the memory of such parameters."""
        self._offloadable = offloadable
        self.launches = 0
        self.launcher = machine.load(source, plan.grid, progress)
        self._machine = machine
        self._plan = plan
        self._first_shard = peers.index * plan.local_shards
        self._policy = policy or DraftPolicy()
        device, drafter = machine.info.device, plan.model.drafter
        ids = drafter.token_ids if drafter else None
        self._draft_ids = torch.tensor(ids, dtype=torch.int32, device=device) if ids else None
        self._host = HostMemory(plan, device, peers)
        mail_bytes, inbox_bytes, candidates_bytes = self._ask_for_sizes()
        self._mail = torch.empty(mail_bytes, dtype=torch.uint8, device=device)
        self._candidates = torch.full((candidates_bytes // 4,), -math.inf, dtype=torch.float32, device=device)
        self._inboxes = _Inboxes(plan.ranks, inbox_bytes, device, peers) if plan.model.shards > 1 else None
        self._phase_ns = torch.zeros((plan.grid, len(abi.Phase), 2), dtype=torch.int64, device=device)
        self._journals = {
            kind: torch.empty(
                (layers, plan.local_shards, abi.COLUMNS, kind.journal_values), dtype=torch.float32, device=device
            )
            for kind, layers in plan.model.memories.items()
            if isinstance(kind, Recurrent)
        }

    def next_arguments(self) -> abi.Launch:
        """Those that do not depend on the jobs or the model's memory."""
        self.launches += 1
        self._host.signals[:] = 0
        return abi.Launch(
            mail=self._mail.zero_().data_ptr(),
            candidates=self._candidates.data_ptr(),
            signals=self._host.signals.ctypes.data,
            profile=self._phase_ns.data_ptr(),
            timeout_ns=self._machine.info.timeout_ns,
            mask_patience_ns=_MASK_PATIENCE_NS,
            record_tag=self.launches,
            inboxes=self._inboxes.for_next_launch() if self._inboxes else (),
            first_shard=self._first_shard,
        )

    def launch(self, weights: Tensor, network: Network, jobs: Sequence[Job], longest_s: float = math.inf) -> KernelRun:
        """`weights` is the one allocation that holds the network's."""
        arguments, uploads = self.next_arguments(), _Uploads(network.device)
        arguments.weights = weights.data_ptr()
        if self._offloadable is not None:
            arguments.offloadable, arguments.offloadable_bytes = (
                self._offloadable.data_ptr(),
                self._offloadable.shape[1],
            )
        for index, (kind, pool) in enumerate(network.pools.items()):
            journals = self._journals[kind].data_ptr() if kind in self._journals else None
            arguments.pools[index] = abi.Pool(pool.data_ptr(), pool.stride(0) * pool.itemsize, journals)
        arguments.ropes = tuple(table.data_ptr() for table in network.rope_tables.values())
        if routes := network.routes:
            arguments.routes, arguments.route_starts = routes.table.data_ptr(), routes.device_starts.data_ptr()
        arguments.pace, paced_tokens = pace_launch(self._plan, self._machine.info.bandwidth_bytes_per_s, jobs)
        arguments.job_count = len(jobs)
        arguments.column_bits = (abi.COLUMNS // len(jobs)).bit_length() - 1
        can_draft = all(kind.journal_values for kind in self._journals)
        most = min(self._policy.most, (1 << arguments.column_bits) - 1) if can_draft else 0
        costs, lookups = DraftCosts(self._plan, jobs, most), most if self._policy.lookups else 0
        arguments.drafts = costs.describe(lookups, _address(self._draft_ids))
        channels = [Channel(self._host, index, job, self.launches) for index, job in enumerate(jobs)]
        arguments.jobs = tuple(
            _describe(*each, uploads, costs, lookups > 0) for each in zip(jobs, channels, strict=True)
        )
        keep = (self, weights, network, jobs, uploads)
        return KernelRun(channels, self._host, self.launcher(arguments), keep, longest_s, paced_tokens)

    @contextmanager
    def profile(self) -> Iterator[Profile]:
        """Requests made inside the block run on a build of the kernel that reads its clock between phases."""
        profile, usual, passes_before = Profile(), self.launcher, self._host.passes_read
        self._phase_ns.zero_()
        self.launcher = self._machine.load(generate(self._plan, profiled=True), self._plan.grid, silent)
        try:
            yield profile
        finally:
            self.launcher = usual
        passes = max(1, self._host.passes_read - passes_before)
        times_us = self._phase_ns.double().mean(dim=0) / 1e3 / passes
        profile.phases = [PhaseTime(phase.name.lower(), *times_us[phase].tolist()) for phase in abi.Phase]

    def _ask_for_sizes(self) -> list[int]:
        """A launch with no jobs tells them, and does nothing else."""
        ended = self.launcher(abi.Launch(signals=self._host.signals.ctypes.data))
        while not ended():
            time.sleep(0)
        return list(map(int, self._host.signals[abi.Signal.MAIL_BYTES : abi.Signal.STUCK]))


class _Inboxes:
    """The memory into which shards write each other's outputs. Each rank has two, which launches use in turn.

    A launch needs its inbox zeroed, and other ranks may write to it before this one has started. So a rank zeroes the
    inbox of the next launch ahead of this one: no other rank gets that far without words from this launch, and every
    word that they sent in the last one was read then.
    """

    def __init__(self, ranks: int, inbox_bytes: int, device: torch.device, peers: Peers) -> None:
        local = ranks // peers.count
        memory, addresses = peers.share(2 * local * inbox_bytes, device)
        self._memory = memory.view(2, local, inbox_bytes)
        self._addresses = [
            tuple(first + (turn * local + rank) * inbox_bytes for first in addresses for rank in range(local))
            for turn in range(2)
        ]
        self._turn = 0

    def for_next_launch(self) -> tuple[int, ...]:
        """Each rank's address."""
        self._memory[self._turn].zero_()
        self._turn = 1 - self._turn
        return self._addresses[self._turn]


class _Uploads:
    """Copies arrays to the device, and keeps them there for as long as it lives."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._tensors: list[torch.Tensor] = []

    def add(self, values: NDArray[np.int32] | NDArray[np.float32]) -> int:
        """Their address."""
        self._tensors.append(torch.from_numpy(values).to(self._device, non_blocking=True))
        return self._tensors[-1].data_ptr()


def _describe(job: Job, channel: Channel, uploads: _Uploads, costs: DraftCosts, lookups: bool) -> abi.Job:
    sampling, vocab = job.sampling, channel.vocab
    forced = np.array(job.forced[: channel.max_tokens], dtype=np.int32)
    looks_up = lookups and job.speculate and not job.dictated_acceptance
    pages = np.zeros((len(job.pages), max(map(len, job.pages))), dtype=np.int32)
    for row, table in zip(pages, job.pages, strict=True):
        row[: len(table)] = table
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
        speculation=abi.Speculation(
            logits=_address(job.draft_logits),
            tokens=_address(job.draft_tokens),
            worth=costs.worth(job),
            rate=job.acceptance.rate,
            weight=job.acceptance.weight,
            dictated=job.dictated_acceptance or 0,
        ),
        pages=uploads.add(pages),
        history=uploads.add(_history(job, channel.max_tokens)) if looks_up else None,
        forced=uploads.add(forced) if len(forced) else None,
        mask=channel.mask_address,
        records=channel.records.ctypes.data,
        logits=_address(job.logits),
        table_length=pages.shape[1],
        slots=job.slots or (),
        token=job.tokens[-1],
        position=len(job.tokens) - 1,
        max_tokens=channel.max_tokens,
        forced_count=len(forced),
        stop_count=len(job.stop_ids),
        stop_ids=tuple(job.stop_ids),
    )


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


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
