"""Prefill, decoding and cancelling: in PyTorch, or by the kernel on a GPU or the simulator."""

import logging
import threading
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Self

import torch

from monolane.backends.capacity import plan_capacity
from monolane.backends.choice import choose
from monolane.backends.kernel import KernelBackend
from monolane.backends.options import BackendOptions
from monolane.backends.protocol import Backend
from monolane.backends.pytorch import TorchBackend, default_device
from monolane.checkpoint.drafter import DraftCheckpoint
from monolane.checkpoint.folder import Checkpoint
from monolane.errors import MonolaneError
from monolane.fused import is_hopper
from monolane.kernel.gpu import Gpu
from monolane.kernel.sim import Simulator
from monolane.memory.sizes import Capacity
from monolane.models import Model, describe
from monolane.models.drafters import WithDraftTensors, find_mtp, require_mtp, with_draft_model, with_mtp
from monolane.models.sharding import split
from monolane.peers import ALONE, Alone, Peers
from monolane.prefill.fp8 import require_fp8
from monolane.progress import Progress, silent
from monolane.ranks.devices import devices_for, require_support

__all__ = ["BackendOptions", "follow_under_torchrun", "open_backend", "refuse_before_download", "with_drafter"]

_log = logging.getLogger("monolane")

# A load waits for the whole GPU now and then, which would spoil a graph that another thread's load is capturing.
_LOADING_ON_GPU = threading.Lock()


@dataclass(frozen=True)
class BackendSpec:
    """What to load, and on which backend. Every rank gets the same."""

    name: str
    checkpoint: Checkpoint
    model: Model
    options: BackendOptions
    note: str | None  # why a GPU that is present goes unused
    draft: DraftCheckpoint | None = None

    def for_another_process(self) -> Self:
        draft = self.draft and self.draft.for_another_process()
        return replace(self, checkpoint=self.checkpoint.for_another_process(), draft=draft)

    def load(self, progress: Progress, peers: Peers) -> Backend:
        """This process's part of the model."""
        model, checkpoint, options = self.model, self.checkpoint, self.options
        dtype = options.dtype_for(checkpoint.stored_dtype)
        if options.prefill_dtype == "fp8":
            require_fp8(model, self.name == "cuda" and is_hopper(default_device()))
        try:
            if self.name == "torch":
                return TorchBackend(model, checkpoint.tensors, dtype, options, progress, self.note, peers)
            dtype = torch.bfloat16 if dtype == torch.float32 else dtype  # BF16 keeps FP32's range
            machine = Simulator() if self.name == "sim" else Gpu()
            source = WithDraftTensors(checkpoint.tensors, self.draft.tensors) if self.draft else checkpoint.tensors
            return KernelBackend(machine, model, source, dtype, options, progress, peers)
        except (torch.OutOfMemoryError, MemoryError) as error:  # another process took what the plan counted on
            raise MonolaneError(f"the model does not fit: memory ran out while loading {checkpoint.name}") from error


def open_backend(
    checkpoint: Checkpoint,
    model: Model,
    options: BackendOptions,
    progress: Progress = silent,
    draft: DraftCheckpoint | None = None,
) -> Backend:
    """Loads the model, with the drafter that the options ask for. `draft` is their `draft_model`, opened."""
    name, note = choose(options)
    model = with_drafter(checkpoint, model, options, draft)
    spec = BackendSpec(name, checkpoint, model, options, note, draft if model.drafter else None)
    if options.tensor_parallel_size == 1:
        with _LOADING_ON_GPU if _device(name).type == "cuda" else nullcontext():
            return spec.load(progress, ALONE)
    split(model, options.tensor_parallel_size)  # its refusal comes before any process starts
    devices = devices_for(options.tensor_parallel_size, _device(name))
    from monolane.ranks.leader import start_ranks  # not every PyTorch has torch.distributed

    return start_ranks(spec, devices, progress)


def with_drafter(
    checkpoint: Checkpoint, model: Model, options: BackendOptions, draft: DraftCheckpoint | None = None
) -> Model:
    """The model as it will be loaded. The torch backend makes no drafts, but refuses the same drafters."""
    name, _ = choose(options)
    drafted = model
    if draft:
        drafted = with_draft_model(model, checkpoint, draft)
    elif options.speculate == "mtp":
        drafted = with_mtp(model, checkpoint)
    elif options.speculate == "auto" and name != "torch" and find_mtp(checkpoint):
        drafted = _with_mtp_if_it_fits(checkpoint, model, options, name)
    return model if name == "torch" else drafted


def _with_mtp_if_it_fits(checkpoint: Checkpoint, model: Model, options: BackendOptions, name: str) -> Model:
    """Nobody asked for the head, so it must neither stop the model from loading nor shorten its context."""
    try:
        drafted = with_mtp(model, checkpoint)
        without, with_head = (_least_capacity(each, options, name).max_positions for each in (model, drafted))
    except MonolaneError as error:
        _log.info("the MTP head goes unused: %s", error)
        return model
    if with_head < without:
        _log.info("the MTP head goes unused: it would shorten the context from %d to %d", without, with_head)
    return drafted if with_head >= without else model


def follow_under_torchrun(options: BackendOptions) -> None:
    """In torchrun's ranks above 0 it never returns. It must come before anything is read, fetched, bound or printed."""
    if options.tensor_parallel_size > 1:
        require_support()
        from monolane.ranks.torchrun import join_torchrun

        join_torchrun(options.tensor_parallel_size)


def refuse_before_download(
    checkpoint: Checkpoint, options: BackendOptions, draft: DraftCheckpoint | None = None
) -> None:
    """Raises what `open_backend` is sure to raise, as far as the config tells, to spare a download of gigabytes."""
    if draft:
        draft.check_against(checkpoint)
    if options.speculate == "mtp":
        require_mtp(checkpoint)
    if not checkpoint.needs_download:
        return
    name, _ = choose(options)
    model = describe(replace(checkpoint, random_weights=True))
    drafted = with_draft_model(model, checkpoint, replace(draft, random_weights=True)) if draft else model
    _least_capacity(model if name == "torch" else drafted, options, name)


def _least_capacity(whole: Model, options: BackendOptions, name: str) -> Capacity:
    """For the least that the files may need, which is 16 bits: the config's word on their type is often stale."""
    ranks, dtype = options.tensor_parallel_size, options.dtype_for(torch.bfloat16)
    model = split(whole, ranks)
    if ranks > 1:
        devices_for(ranks, _device(name))
    weight_bytes = model.local_weight_bytes(dtype, ranks)
    return plan_capacity(model, dtype, options, _device(name), weight_bytes, _Unstarted(ranks))


class _Unstarted(Alone):
    """Ranks to plan for before they exist. None of them is taken to have less room than this one."""

    def __init__(self, count: int) -> None:
        self.count = count


def _device(name: str) -> torch.device:
    return torch.device("cpu") if name == "sim" else default_device()
