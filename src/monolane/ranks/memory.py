"""Memory that several processes reach. None of it has a name, so none outlives them."""

import mmap
import os
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import torch
from torch import Tensor

from monolane.kernel.driver import driver_for


@contextmanager
def anonymous_file(size_bytes: int) -> Iterator[tuple[int, int]]:
    """Zeros that any process of this user can map until the block ends, given this pid and descriptor."""
    descriptor = os.memfd_create("monolane")
    try:
        os.ftruncate(descriptor, size_bytes)
        yield os.getpid(), descriptor
    finally:
        os.close(descriptor)


def path_of(pid: int, descriptor: int) -> str:
    return f"/proc/{pid}/fd/{descriptor}"


def mapped(pid: int, descriptor: int) -> Tensor:
    opened = os.open(path_of(pid, descriptor), os.O_RDWR)
    try:
        return torch.frombuffer(mmap.mmap(opened, 0), dtype=torch.uint8)
    finally:
        os.close(opened)


class GpuMemory:
    """What one process allocates, opens and registers through the driver. It lasts as long as this object does."""

    def __init__(self, device: torch.device) -> None:
        self._driver = driver_for(device)
        self._device = device
        self._releases = ExitStack()
        weakref.finalize(self, self._releases.close).atexit = False

    def allocate(self, size_bytes: int) -> tuple[Tensor, bytes]:
        """Zeros, and their handle. PyTorch's allocator would not do: a handle stands for a whole allocation."""
        address = self._driver.allocate(size_bytes)
        self._releases.callback(self._driver.free, address)
        handle = self._driver.export(address)
        with torch.cuda.device(self._device):
            memory = self._tensor_at(address, size_bytes).zero_()
            torch.cuda.synchronize()  # before any other rank may write
        return memory, handle

    def lend(self, host: Tensor) -> Tensor:
        """The bytes of this host memory as a tensor of the GPU's, whose kernels then read and write it in place."""
        with torch.cuda.device(self._device):
            return self._tensor_at(self.register(host), host.nbytes)

    def _tensor_at(self, address: int, size_bytes: int) -> Tensor:
        layout = {"shape": (size_bytes,), "typestr": "|u1", "data": (address, False), "version": 2}
        # PyTorch makes a tensor of this without a copy. The tensor keeps it alive, and so this object too.
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout, owner=self), device=self._device)

    def open(self, exported: bytes) -> int:
        """The address here of what another process has allocated."""
        address = self._driver.open(exported)
        self._releases.callback(self._driver.close, address)
        return address

    def register(self, host: Tensor) -> int:
        """The address at which kernels can read this host memory. On AMD's GPUs it is not the host's."""
        driver = self._driver
        driver.register(host.data_ptr(), host.nbytes)
        self._releases.callback(lambda: driver.unregister(host.data_ptr()))  # and it stays mapped until then
        return driver.seen_at(host.data_ptr())
