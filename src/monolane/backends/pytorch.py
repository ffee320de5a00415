"""The plain PyTorch backend, which runs anywhere."""

from collections.abc import Sequence

import torch
from torch import Tensor

from monolane.backends.capacity import plan_capacity
from monolane.backends.offload import OffloadableMemory
from monolane.backends.options import BackendOptions
from monolane.backends.protocol import Backend, BackendInfo
from monolane.checkpoint.source import TensorSource
from monolane.jobs import Job, JobError, Mask, Run, Token
from monolane.kernel.cards import datasheet_bandwidth
from monolane.models.loading import load_weights, local_shards
from monolane.models.model import Identity, Model
from monolane.models.sharding import split
from monolane.peers import ALONE, Peers
from monolane.prefill.network import Network, top_logprobs
from monolane.prefill.sampler import SamplingError, check_logits, sample
from monolane.progress import Progress
from monolane.weights.formats import TILE_ROWS
from monolane.weights.matrix import Matrix, PlainMatrix
from monolane.weights.parameters import Parameter
from monolane.weights.tiles import tiled

_MAX_JOBS = 8
_PACKED_ON = ("cuda",)  # a CPU would take far longer to unpack a matrix than to multiply by it, so there it is expanded
_PREFILL_TOKENS = {"cuda": 2048, "cpu": 256}  # a chunk is how long other requests, and a cancellation, must wait


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


class TorchBackend(Backend):
    def __init__(
        self,
        model: Model,
        source: TensorSource,
        dtype: torch.dtype,
        options: BackendOptions,
        progress: Progress,
        note: str | None = None,
        peers: Peers = ALONE,
    ) -> None:
        """`model` is whole. This process holds its share of the `options.tensor_parallel_size` ranks."""
        model = split(model, options.tensor_parallel_size)
        shards = local_shards(model, peers)
        self.device = default_device()
        self.dtype = dtype
        capacity = plan_capacity(model, dtype, options, self.device, len(shards) * self._weight_bytes(model), peers)
        self._offloadable = OffloadableMemory(model, shards, dtype, self.device, capacity.offloaded)
        weights = load_weights(model, shards, source, self._allocate, dtype, self.device, progress)
        self._set_network(model, weights, capacity, peers, options.max_batch)
        self.info = BackendInfo(
            name="torch",
            device_name=torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU",
            bandwidth_bytes_per_s=datasheet_bandwidth(self.device),
            note=note,
            vocab=model.vocab,
            capacity=capacity,
            max_jobs=_MAX_JOBS,
            max_batch=options.max_batch,
            prefill_tokens=_PREFILL_TOKENS[self.device.type],
            prefill_chunks=self.network.batched_chunks,
        )

    def _weight_bytes(self, model: Model) -> int:
        parameters = {
            stage.identity(role): parameter
            for stage in model.stages
            for role, parameter in stage.parameters.items()
            if not parameter.offloadable
        }
        return sum(
            self._packed_bytes(key, each) or each.values * (each.dtype or self.dtype).itemsize
            for key, each in parameters.items()
        )

    def _packed_bytes(self, identity: Identity, parameter: Parameter) -> int | None:
        """None if this backend holds the parameter plain."""
        _, format = identity
        if format is None or parameter.columns is None or self.device.type not in _PACKED_ON:
            return None
        return -(-parameter.rows // TILE_ROWS) * TILE_ROWS * format.row_bytes(parameter.columns)

    def _allocate(self, shard: int, identity: Identity, parameter: Parameter) -> Matrix | Tensor:
        if parameter.offloadable:
            return self._offloadable.allocate(shard, identity, parameter)
        if parameter.columns is None:
            return torch.zeros(parameter.rows, dtype=parameter.dtype or self.dtype, device=self.device)
        if size_bytes := self._packed_bytes(identity, parameter):
            memory = torch.zeros(size_bytes, dtype=torch.uint8, device=self.device)
            return tiled(memory, parameter.rows, parameter.columns, TILE_ROWS, identity[1], self.dtype)
        return PlainMatrix(torch.zeros((parameter.rows, parameter.columns), dtype=self.dtype, device=self.device))

    def decode(self, jobs: Sequence[Job]) -> Run:
        return _TorchRun(self.network, jobs)


class _TorchRun:
    """Each `read` is one pass. It takes the jobs one by one, so none's arithmetic depends on its neighbours."""

    def __init__(self, network: Network, jobs: Sequence[Job]) -> None:
        self._network = network
        self._jobs = jobs
        self._tokens = [list(job.tokens) for job in jobs]
        self._masks: dict[int, Mask] = {}
        self._ended = False
        self._error: JobError | None = None  # held back until the pass's other tokens have been read

    @property
    def over(self) -> bool:
        return self._ended and self._error is None

    def read(self) -> list[list[Token]]:
        if self._error:
            error, self._error = self._error, None
            raise error
        fresh: list[list[Token]] = [[] for _ in self._jobs]
        if self._ended:
            return fresh
        for index, job in enumerate(self._jobs):
            if job.masked and index not in self._masks:
                continue
            try:
                fresh[index].append(self._next_token(index))
            except SamplingError as error:
                self._error, self._ended = JobError(index, str(error)), True
                break
        return fresh

    def send_mask(self, job: int, mask: Mask) -> None:
        self._masks[job] = mask.copy()

    def stop(self) -> None:
        self._ended = True

    def _next_token(self, index: int) -> Token:
        job, tokens, mask = self._jobs[index], self._tokens[index], self._masks.pop(index, None)
        step = len(tokens) - len(job.tokens)
        logits = self._network.logits(self._network.advance(tokens[-1:], len(tokens) - 1, job.pages, job.slots))
        if job.logits is not None:
            with torch.inference_mode():
                job.logits[step] = logits[0]
        if step < len(job.forced):
            check_logits(logits)
            chosen = job.forced[step]
        else:
            chosen = sample(logits[0], job.sampling, tokens, job.prompt_tokens, mask)
        tokens.append(chosen)
        self._ended |= chosen in job.stop_ids or step + 1 == job.max_tokens
        top = job.sampling.logprobs
        return Token(chosen) if top is None else top_logprobs(logits, [chosen], top)[0]
