"""The backend that decodes inside the persistent kernel, and prefills in PyTorch on the same weights."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from monolane.backends.capacity import plan_capacity
from monolane.backends.cuda import Gpu
from monolane.backends.inboxes import Inboxes
from monolane.backends.kernel_job import Uploads, describe_job
from monolane.backends.kernel_run import Channel, HostMemory, KernelRun
from monolane.backends.limits import limited
from monolane.backends.loading import load_weights, local_shards
from monolane.backends.machine import UNTRIED, WAY_OUT, Machine
from monolane.backends.network import Network
from monolane.backends.options import BackendOptions
from monolane.backends.pace import pace_launch
from monolane.backends.peers import ALONE, Peers
from monolane.backends.protocol import BackendInfo, Job, Slots, Token
from monolane.backends.sim import Simulator
from monolane.backends.startup_check import StartupCheck
from monolane.blocks.weights import Parameter, Weights
from monolane.checkpoint.matrix import Matrix
from monolane.checkpoint.source import TensorSource
from monolane.checkpoint.tiles import tiled
from monolane.errors import MonolaneError
from monolane.kernel import abi
from monolane.kernel.plan import Plan
from monolane.kernel.source import generate
from monolane.models.model import Identity, Model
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


class KernelBackend:
    @classmethod
    def open(
        cls,
        name: str,
        model: Model,
        source: TensorSource,
        dtype: torch.dtype,
        options: BackendOptions,
        progress: Progress,
        peers: Peers = ALONE,
    ) -> "KernelBackend":
        machine = Simulator(target=limited(Simulator().target)) if name == "sim" else Gpu()
        return cls(machine, model, source, dtype, options, progress, peers)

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
        self.local_vocab = range(model.vocab)[shards.start * plan.head.vocab : shards.stop * plan.head.vocab]
        self.speculates = options.speculate == "lookup"
        self.launches = 0
        capacity = plan_capacity(model, dtype, options, device, len(shards) * plan.weight_bytes, peers)
        self._launcher = machine.load(generate(plan), plan.blocks, progress)
        self._weights = torch.zeros((len(shards), plan.weight_bytes), dtype=torch.uint8, device=device)
        weights = self._load(source, progress)
        self.network = Network.ready(model, weights, capacity, dtype, device, peers)
        self._mail = torch.empty(len(shards) * plan.mail_bytes, dtype=torch.uint8, device=device)
        self._inboxes = Inboxes(plan, device, peers) if model.shards > 1 else None
        self._candidates = torch.full((plan.candidate_values,), -math.inf, dtype=torch.float32, device=device)
        self._phase_ns = torch.zeros((plan.blocks, len(abi.Phase), 2), dtype=torch.int64, device=device)
        self._host = HostMemory(plan, device, peers)
        pool = self.network.pool
        if machine.info.untried and (fault := StartupCheck(model, weights, pool, peers, self._launch).fault()):
            raise MonolaneError(f"the kernel failed its start-up check on the {machine.info.name}: {fault}; {WAY_OUT}")
        self.info = BackendInfo(
            name="sim" if device.type == "cpu" else "hip" if plan.target.is_amd else "cuda",
            device_name=machine.info.name,
            bandwidth_bytes_per_s=machine.info.bandwidth_bytes_per_s,
            note=UNTRIED if machine.info.untried else None,
            vocab=model.vocab,
            max_positions=capacity.max_positions,
            page_tokens=model.cache_shape.page_tokens,
            page_count=capacity.page_count,
            state_slots=capacity.state_slots,
            max_jobs=abi.COLUMNS,
            prefill_tokens=machine.info.prefill_tokens,
        )

    def prefill(self, tokens: Sequence[int], start: int, pages: Sequence[int], slots: Slots | None = None) -> None:
        self.network.prefill(tokens, start, pages, slots)

    def score(
        self, tokens: Sequence[int], start: int, pages: Sequence[int], top: int, slots: Slots | None = None
    ) -> list[Token]:
        return self.network.score(tokens, start, pages, top, slots)

    def copy_state(self, source_slot: int, target_slot: int) -> None:
        self.network.copy_state(source_slot, target_slot)

    def decode(self, jobs: Sequence[Job]) -> KernelRun:
        return self._launch(self.network, jobs, self.speculates, self.machine.info.longest_run_s)

    def _launch(self, network: Network, jobs: Sequence[Job], drafts: bool, longest_s: float = math.inf) -> KernelRun:
        self.launches += 1
        self._host.signals[:] = 0
        channels = [Channel(self._host, index, job, self.launches) for index, job in enumerate(jobs)]
        column_bits = (abi.COLUMNS // len(jobs)).bit_length() - 1
        uploads = Uploads(self.device)
        states = network.states
        drafts = drafts and column_bits > 0 and states is None
        pace, paced_tokens = pace_launch(self.plan, self.machine.info.bandwidth_bytes_per_s, jobs)
        arguments = abi.Launch(
            weights=self._weights.data_ptr(),
            cache=network.pool.data_ptr(),
            cache_layer_bytes=network.pool.stride(0) * self.dtype.itemsize,
            rope=network.rope_table.data_ptr(),
            mail=self._mail.zero_().data_ptr(),
            candidates=self._candidates.data_ptr(),
            signals=self._host.signals.ctypes.data,
            profile=self._phase_ns.data_ptr(),
            routes=None if network.routes is None else network.routes.data_ptr(),
            timeout_ns=self.machine.info.timeout_ns,
            mask_patience_ns=_MASK_PATIENCE_NS,
            record_tag=self.launches,
            pace=pace,
            job_count=len(jobs),
            column_bits=column_bits,
            jobs=tuple(
                describe_job(job, channel, uploads, states, drafts) for job, channel in zip(jobs, channels, strict=True)
            ),
            inboxes=self._inboxes.for_next_launch() if self._inboxes else (),
            first_shard=self._shards.start,
        )
        return KernelRun(
            channels, self._host, self._launcher(arguments), (self, jobs, uploads), longest_s, paced_tokens
        )

    @contextmanager
    def profile(self) -> Iterator[Profile]:
        """Requests made inside the block run on a build of the kernel that reads its clock between phases."""
        profile, usual, passes_before = Profile(), self._launcher, self._host.passes_read
        self._phase_ns.zero_()
        self._launcher = self.machine.load(generate(self.plan, profiled=True), self.plan.blocks, silent)
        try:
            yield profile
        finally:
            self._launcher = usual
        passes = max(1, self._host.passes_read - passes_before)
        times_us = self._phase_ns.double().mean(dim=0) / 1e3 / passes
        profile.phases = [PhaseTime(phase.name.lower(), *times_us[phase].tolist()) for phase in abi.Phase]

    def _load(self, source: TensorSource, progress: Progress) -> list[list[Weights]]:
        places = {
            stage.identity(role): (planned.start_bytes + placement.offset_bytes, placement.tile_rows)
            for stage, planned in zip(self.plan.model.stages, self.plan.stages, strict=True)
            for role, placement in planned.placements.items()
        }

        def allocate(shard: int, identity: Identity, parameter: Parameter) -> Matrix | Tensor:
            start_bytes, tile_rows = places[identity]
            memory = self._weights[self._shards.index(shard), start_bytes:]
            if parameter.columns is None:
                return memory.view(self.dtype)[: parameter.rows]
            return tiled(memory, parameter.rows, parameter.columns, tile_rows, identity[1], self.dtype)

        return load_weights(self.plan.model, self._shards, source, allocate, self.dtype, self.device, progress)
