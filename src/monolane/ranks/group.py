"""`Peers` over torch.distributed."""

import functools
import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions, AllreduceOptions, FileStore, PrefixStore

from monolane.ranks.memory import GpuMemory, mapped, nameless_file, path_of
from monolane.ranks.transports import MEETING_TIMEOUT, NO_TIMEOUT, Gloo, Nccl, Transport


@dataclass(frozen=True)
class Meeting:
    """Where the ranks of one model find each other."""

    devices: Sequence[torch.device]
    store_path: str
    store_prefix: str
    direct: bool  # whether they will store into each other's memory, as the kernel does

    @classmethod
    def hosted(cls, devices: Sequence[torch.device], *, direct: bool = False) -> "Meeting":
        return cls(devices, path_of(os.getpid(), _store_descriptor()), secrets.token_hex(8), direct)


@functools.cache
def _store_descriptor() -> int:
    """Never closed: a store opens its path again for as long as it lives, and must not find another file there."""
    return os.memfd_create("monolane-store")


class Group:
    def __init__(self, meeting: Meeting, index: int) -> None:
        """Returns when all have come."""
        self.index, self.count = index, len(meeting.devices)
        device, file = meeting.devices[index], FileStore(meeting.store_path, -1)
        file.set_timeout(MEETING_TIMEOUT)
        store = PrefixStore(meeting.store_prefix, file)
        own_gpus = len(set(meeting.devices)) == self.count  # NCCL refuses two ranks on one
        self._transport: Transport = (
            Nccl(store, index, self.count, device) if own_gpus else Gloo(store, index, self.count)
        )
        self._sum, self._all = AllreduceOptions(), AllgatherOptions()
        self._sum.timeout = self._all.timeout = NO_TIMEOUT
        self._kept: list[object] = []  # whatever a kernel has been given the address of
        # How many collectives each process has begun. It takes some to share the counts.
        self._begun = np.zeros(self.count, dtype=np.int64)
        shared = self.share_host(self._begun.nbytes, torch.device("cpu"))[0].numpy().view(np.int64)
        shared[index] = self._begun[index]
        self._begun = shared

    def add(self, values: Tensor) -> Tensor:
        total = self._begin(values)
        self._transport.finish(self._transport.group.allreduce([total], self._sum))
        return total.to(values.device)

    def gather(self, values: Tensor) -> Sequence[Tensor]:
        own = self._begin(values)
        with torch.inference_mode(False):  # gloo's own threads write to these
            parts = [torch.empty_like(own) for _ in range(self.count)]
        self._transport.finish(self._transport.group.allgather([parts], [own], self._all))
        return [part.to(values.device) for part in parts]

    def least(self, value: int) -> int:
        return min(each for (each,) in self._swap([value]))

    def share(self, size_bytes: int, device: torch.device) -> tuple[Tensor, Sequence[int]]:
        if device.type == "cpu":
            with nameless_file(size_bytes) as own:
                parts = [mapped(*file) for file in self._swap(own)]
                self.least(0)  # all have mapped it
            self._kept += parts
            return parts[self.index], [part.data_ptr() for part in parts]
        gpu = GpuMemory(device)
        self._kept.append(gpu)
        memory, handle = gpu.allocate(size_bytes)
        handles = enumerate(self._swap(list(handle)))
        return memory, [memory.data_ptr() if index == self.index else gpu.open(bytes(each)) for index, each in handles]

    def share_host(self, size_bytes: int, device: torch.device) -> tuple[Tensor, int]:
        with nameless_file(size_bytes) as own:
            memory = mapped(*self._swap(own)[0])
            self.least(0)  # all have mapped the leader's
        if device.type == "cpu":
            return memory, memory.data_ptr()
        gpu = GpuMemory(device)
        self._kept.append(gpu)
        return memory, gpu.register(memory)

    @property
    def awaited(self) -> int | None:
        """The number of the collective that this process or its GPU waits for, if any. Any thread may ask."""
        finished = self._transport.finished
        return finished if self._begun[self.index] > finished else None

    @property
    def laggards(self) -> Sequence[int]:
        """The processes that have not begun that collective."""
        return [index for index, begun in enumerate(self._begun) if begun <= self._transport.finished]

    def close(self) -> None:
        self._transport.close()

    def _begin(self, values: Tensor) -> Tensor:
        values = values.to(self._transport.device).contiguous()
        self._begun[self.index] += 1
        return values

    def _swap(self, numbers: Sequence[int]) -> list[list[int]]:
        return [part.tolist() for part in self.gather(torch.tensor(numbers, dtype=torch.int64, device="cpu"))]
