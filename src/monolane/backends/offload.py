"""The memory of a model's offloadable parameters: on the GPU, or in pinned host memory that its kernels read."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

from monolane.models.model import Identity, Model
from monolane.ranks.memory import GpuMemory
from monolane.weights.parameters import Parameter


class OffloadableMemory:
    def __init__(self, model: Model, shards: range, dtype: torch.dtype, device: torch.device, on_host: bool) -> None:
        self._starts, size_bytes = model.offloadable_places(dtype)
        self._shards = shards
        self._dtype = dtype
        if on_host and device.type == "cuda":
            memory = _pinned(len(shards) * size_bytes, device)
        else:
            memory = torch.zeros(len(shards) * size_bytes, dtype=torch.uint8, device=device)
        self.by_shard = memory.view(len(shards), size_bytes)

    def allocate(self, shard: int, identity: Identity, parameter: Parameter) -> Tensor:
        """[row, column], with each row's padding."""
        row_bytes = parameter.padded_row_bytes(self._dtype)
        memory = self.by_shard[self._shards.index(shard), self._starts[identity] :][: parameter.rows * row_bytes]
        return memory.view(parameter.rows, row_bytes).view(parameter.dtype or self._dtype)


def _pinned(size_bytes: int, device: torch.device) -> Tensor:
    """Zeros, as a tensor of the GPU's. PyTorch's own pinned memory would be rounded up to a power of two."""
    pages = mmap.mmap(-1, size_bytes, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # not every system has huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)  # the GPU then needs fewer translations
    host = torch.frombuffer(pages, dtype=torch.uint8)
    host[:: mmap.PAGESIZE].zero_()  # PyTorch's threads fault the pages in together, where the driver would use one
    return GpuMemory(device).lend(host)
