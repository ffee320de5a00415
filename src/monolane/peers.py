"""The other processes that run a model with this one. Every call is collective: all make it, in the same order."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor


class Peers(Protocol):
    index: int  # of this process. Process 0 leads: it has the engine, and the others repeat what it asks of its backend
    count: int

    def add(self, values: Tensor) -> Tensor:
        """The sum over the processes, with the same bits in each. `values` may be overwritten."""

    def gather(self, values: Tensor) -> Sequence[Tensor]:
        """Each process's values, which have one shape."""

    def least(self, value: int) -> int: ...

    def share(self, size_bytes: int, device: torch.device) -> tuple[Tensor, Sequence[int]]:
        """Zeroed bytes on this process's device, and the addresses at which its kernel reaches each process's."""

    def share_host(self, size_bytes: int, device: torch.device) -> tuple[Tensor, int]:
        """Zeroed bytes of host memory, the same ones in every process, and their address for a kernel on `device`."""


class Alone:
    index = 0
    count = 1

    def add(self, values: Tensor) -> Tensor:
        return values

    def gather(self, values: Tensor) -> Sequence[Tensor]:
        return [values]

    def least(self, value: int) -> int:
        return value

    def share(self, size_bytes: int, device: torch.device) -> tuple[Tensor, Sequence[int]]:
        memory = torch.zeros(size_bytes, dtype=torch.uint8, device=device)
        return memory, [memory.data_ptr()]

    def share_host(self, size_bytes: int, device: torch.device) -> tuple[Tensor, int]:
        """That address is the host's own."""
        memory = torch.zeros(size_bytes, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
        return memory, memory.data_ptr()


ALONE: Peers = Alone()
