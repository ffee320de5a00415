"""The backend that decodes inside the persistent kernel, and prefills in PyTorch on the same weights."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor

from monolane.backends.capacity import plan_capacity
from monolane.backends.offload import OffloadableMemory
from monolane.backends.options import BackendOptions
from monolane.backends.protocol import Backend, BackendInfo
from monolane.backends.startup_check import StartupCheck
from monolane.checkpoint.source import TensorSource
from monolane.errors import MonolaneError
from monolane.jobs import Job, JobError, Token
from monolane.kernel import abi
from monolane.kernel.drafts import DraftPolicy
from monolane.kernel.launch import Kernel, Profile
from monolane.kernel.machine import UNTRIED, WAY_OUT, Machine
from monolane.kernel.plan import Plan
from monolane.kernel.run import KernelRun
from monolane.kernel.source import generate
from monolane.models.loading import load_weights, local_shards
from monolane.models.model import Identity, Model
from monolane.peers import ALONE, Peers
from monolane.prefill.fp8 import with_fp8_inputs
from monolane.progress import Progress, silent
from monolane.weights.matrix import Matrix
from monolane.weights.parameters import Parameter, Weights
from monolane.weights.tiles import tiled


class KernelBackend(Backend):
    def __init__(
        self,
        machine: Machine,
        model: Model,
        source: TensorSource,
        dtype: torch.dtype,
        options: BackendOptions,
        progress: Progress = silent,
        peers: Peers = ALONE,
    ) -> None:
        """With fewer `peers` than ranks, a process runs several ranks side by side, each on its share of the SMs."""
        self.machine = machine
        self.dtype = dtype
        self.device = device = machine.info.device
        self.plan = plan = Plan.of(model, dtype, machine.info.target, options.tensor_parallel_size, peers.count)
        model = plan.model
        self._shards = shards = local_shards(model, peers)
        self.local_vocab = range(model.vocab)[shards.start * model.head.vocab : shards.stop * model.head.vocab]
        capacity = plan_capacity(model, dtype, options, device, len(shards) * plan.weight_bytes, peers)
        policy = DraftPolicy(options.max_drafts, lookups=options.speculate != "mtp")
        self._offloadable = OffloadableMemory(model, shards, dtype, device, capacity.offloaded)
        self.kernel = Kernel(machine, plan, generate(plan), peers, progress, policy, self._offloadable.by_shard)
        self._weights = torch.zeros((len(shards), plan.weight_bytes), dtype=torch.uint8, device=device)
        weights = self._load(source, progress)
        if options.prefill_dtype == "fp8":
            for shard in weights:
                shard[1 : len(model.stages) - 1] = map(with_fp8_inputs, shard[1 : len(model.stages) - 1])
        self._set_network(model, weights, capacity, peers, options.max_batch)
        launch = partial(self.kernel.launch, self._weights)
        untried = machine.info.untried or (peers.count > 1 and device.type == "cuda")
        if untried and (fault := StartupCheck(self.network, dtype, launch).fault()):
            raise MonolaneError(f"the kernel failed its start-up check on the {machine.info.name}: {fault}; {WAY_OUT}")
        self.info = BackendInfo(
            name="sim" if device.type == "cpu" else "hip" if plan.target.is_amd else "cuda",
            device_name=machine.info.name,
            bandwidth_bytes_per_s=machine.info.bandwidth_bytes_per_s,
            note=UNTRIED if machine.info.untried else None,
            vocab=model.vocab,
            capacity=capacity,
            max_jobs=abi.COLUMNS,
            max_batch=options.max_batch,
            prefill_tokens=machine.info.prefill_tokens // self.network.token_cost,
            snapshots_within=True,
            prefill_chunks=self.network.batched_chunks,
            drafter=model.drafter.kind if model.drafter else None if options.speculate == "off" else "lookup",
        )

    def decode(self, jobs: Sequence[Job]) -> KernelRun:
        return self.kernel.launch(self._weights, self.network, jobs, self.machine.info.longest_run_s)

    def profile(self) -> AbstractContextManager[Profile]:
        return self.kernel.profile()

    def _load(self, source: TensorSource, progress: Progress) -> list[list[Weights]]:
        places = {
            stage.identity(role): (planned.start_bytes + placement.offset_bytes, placement.tile_rows)
            for stage, planned in zip(self.plan.model.all_stages, self.plan.stages, strict=True)
            for role, placement in planned.placements.items()
        }

        def allocate(shard: int, identity: Identity, parameter: Parameter) -> Matrix | Tensor:
            if parameter.offloadable:
                return self._offloadable.allocate(shard, identity, parameter)
            start_bytes, tile_rows = places[identity]
            memory = self._weights[self._shards.index(shard), start_bytes:]
            if parameter.columns is None:
                return memory.view(parameter.dtype or self.dtype)[: parameter.rows]
            return tiled(memory, parameter.rows, parameter.columns, tile_rows, identity[1], self.dtype)

        return load_weights(self.plan.model, self._shards, source, allocate, self.dtype, self.device, progress)


class RankRun:
    """A run in one of several processes. Each writes its own part of a job's logits, which are joined at the end."""

    def __init__(self, backend: KernelBackend, jobs: Sequence[Job], peers: Peers) -> None:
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
            if job.draft_logits is not None and count:
                with torch.inference_mode():
                    for theirs in self._peers.gather(job.draft_logits[:count].clone()):
                        job.draft_logits[:count] = theirs.where(~theirs.isnan(), job.draft_logits[:count])
