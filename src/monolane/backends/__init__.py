"""Prefill, decoding and cancelling: in PyTorch, or by the kernel on a GPU or the simulator."""

from dataclasses import dataclass, replace

import torch

from monolane.backends.capacity import plan_capacity
from monolane.backends.choice import choose
from monolane.backends.kernel import KernelBackend
from monolane.backends.options import BackendOptions
from monolane.backends.protocol import Backend
from monolane.backends.pytorch import TorchBackend, default_device
from monolane.checkpoint.folder import Checkpoint
from monolane.errors import MonolaneError
from monolane.kernel.gpu import Gpu
from monolane.kernel.sim import Simulator
from monolane.models import Model, describe
from monolane.models.sharding import split
from monolane.peers import ALONE, Alone, Peers
from monolane.progress import Progress, silent
from monolane.ranks.devices import devices_for, require_support

__all__ = ["BackendOptions", "follow_under_torchrun", "open_backend", "refuse_before_download"]


@dataclass(frozen=True)
class BackendSpec:
    """What to load, and on which backend. Every rank gets the same."""

    name: str
    checkpoint: Checkpoint
    model: Model
    options: BackendOptions
    note: str | None  # why a GPU that is present goes unused

    def load(self, progress: Progress, peers: Peers) -> Backend:
        """This process's part of the model."""
        model, checkpoint, options = self.model, self.checkpoint, self.options
        dtype = options.dtype_for(checkpoint.stored_dtype)
        try:
            if self.name == "torch":
                return TorchBackend(model, checkpoint.tensors, dtype, options, progress, self.note, peers)
            dtype = torch.bfloat16 if dtype == torch.float32 else dtype  # BF16 keeps FP32's range
            machine = Simulator() if self.name == "sim" else Gpu()
            return KernelBackend(machine, model, checkpoint.tensors, dtype, options, progress, peers)
        except (torch.OutOfMemoryError, MemoryError) as error:  # another process took what the plan counted on
            raise MonolaneError(f"the model does not fit: memory ran out while loading {checkpoint.name}") from error


def open_backend(checkpoint: Checkpoint, model: Model, options: BackendOptions, progress: Progress = silent) -> Backend:
    """Loads the model."""
    name, note = choose(options)
    spec = BackendSpec(name, checkpoint, model, options, note)
    if options.tensor_parallel_size == 1:
        return spec.load(progress, ALONE)
    split(model, options.tensor_parallel_size)  # its refusal comes before any process starts
    devices = devices_for(options.tensor_parallel_size, _device(name))
    from monolane.ranks.leader import start_ranks  # not every PyTorch has torch.distributed

    return start_ranks(spec, devices, progress)


def follow_under_torchrun(options: BackendOptions) -> None:
    """In torchrun's ranks above 0 it never returns. It must come before anything is read, fetched, bound or printed."""
    if options.tensor_parallel_size > 1:
        require_support()
        from monolane.ranks.torchrun import join_torchrun

        join_torchrun(options.tensor_parallel_size)


def refuse_before_download(checkpoint: Checkpoint, options: BackendOptions) -> None:
    """Raises what `open_backend` is sure to raise, as far as the config tells, to spare a download of gigabytes."""
    if not checkpoint.needs_download:
        return
    name, _ = choose(options)
    ranks = options.tensor_parallel_size
    model = split(describe(replace(checkpoint, random_weights=True)), ranks)
    dtype = options.dtype_for(torch.bfloat16)  # the least that the files may need: the config's word is often stale
    if ranks > 1:
        devices_for(ranks, _device(name))
    weight_bytes = model.local_weight_bytes(dtype, ranks)
    plan_capacity(model, dtype, options, _device(name), weight_bytes, _Unstarted(ranks))


class _Unstarted(Alone):
    """Ranks to plan for before they exist. None of them is taken to have less room than this one."""

    def __init__(self, count: int) -> None:
        self.count = count


def _device(name: str) -> torch.device:
    return torch.device("cpu") if name == "sim" else default_device()
