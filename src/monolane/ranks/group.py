"""`Peers` over Gloo or NCCL. The groups are built directly, so torch.distributed's default one stays the program's."""

import functools
import os
import secrets
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions, AllreduceOptions, FileStore, PrefixStore

from monolane.ranks.memory import GpuMemory, anonymous_file, mapped, path_of

# Ranks may wait for a slow disk for any time, and a timeout could not say which is at fault. The supervisor can.
_NO_TIMEOUT = timedelta(days=7)
_RENDEZVOUS_TIMEOUT = timedelta(minutes=5)  # all processes are ready by then, and this only frees an abandoned thread

_ABORT_S = 10.0
_POLL_S = 0.25
# PyTorch would answer a fault by aborting the process, which for the leader is the user's.
_NCCL_LEAVES_FAULTS_TO_US = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
}


@dataclass(frozen=True)
class Rendezvous:
    """Where the ranks of one model find each other."""

    devices: Sequence[torch.device]
    store_path: str
    store_prefix: str
    direct: bool  # whether they will store into each other's memory, as the kernel does

    @classmethod
    def hosted(cls, devices: Sequence[torch.device], *, direct: bool = False) -> "Rendezvous":
        return cls(devices, path_of(os.getpid(), _store_descriptor()), secrets.token_hex(8), direct)


@functools.cache
def _store_descriptor() -> int:
    """Never closed: a store opens its path again for as long as it lives, and must not find another file there."""
    return os.memfd_create("monolane-store")


class Group:
    def __init__(self, rendezvous: Rendezvous, index: int) -> None:
        """Returns when all have come."""
        self.index, self.count = index, len(rendezvous.devices)
        device, file = rendezvous.devices[index], FileStore(rendezvous.store_path, -1)
        file.set_timeout(_RENDEZVOUS_TIMEOUT)
        store = PrefixStore(rendezvous.store_prefix, file)
        own_gpus = len(set(rendezvous.devices)) == self.count  # NCCL refuses two ranks on one
        self._transport = Nccl(store, index, self.count, device) if own_gpus else Gloo(store, index, self.count)
        self._sum, self._all = AllreduceOptions(), AllgatherOptions()
        self._sum.timeout = self._all.timeout = _NO_TIMEOUT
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
            with anonymous_file(size_bytes) as own:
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
        with anonymous_file(size_bytes) as own:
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
    def stragglers(self) -> Sequence[int]:
        """The processes that have not begun that collective."""
        return [index for index, begun in enumerate(self._begun) if begun <= self._transport.finished]

    def close(self) -> None:
        """From any thread, once the other processes have been ended. It frees whatever still waits for them."""
        self._transport.close()

    def _begin(self, values: Tensor) -> Tensor:
        values = values.to(self._transport.device).contiguous()
        self._begun[self.index] += 1
        return values

    def _swap(self, numbers: Sequence[int]) -> list[list[int]]:
        return [part.tolist() for part in self.gather(torch.tensor(numbers, dtype=torch.int64, device="cpu"))]


class Gloo:
    """Collectives on the CPU. `finished` counts those that are known to be complete."""

    def __init__(self, store: Any, index: int, count: int) -> None:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname="127.0.0.1")]
        options._timeout = _RENDEZVOUS_TIMEOUT
        self.device = torch.device("cpu")
        self.group = gloo(store, index, count, options)
        self.finished = 0

    def finish(self, work: Any) -> None:
        """After this, the collective's result may be used."""
        work.wait()  # it raises when another process ends
        self.finished += 1

    def close(self) -> None:
        self.group = None


class Nccl:
    """The same on GPUs."""

    def __init__(self, store: Any, index: int, count: int, device: torch.device) -> None:
        nccl: Any = dist.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = _NO_TIMEOUT
        # NCCL picks its interface once for the process, so a program with a group of its own keeps that choice.
        loopback = {} if dist.is_initialized() else {"NCCL_SOCKET_IFNAME": os.environ.get("NCCL_SOCKET_IFNAME", "lo")}
        with _environment(_NCCL_LEAVES_FAULTS_TO_US | loopback), torch.cuda.device(device):
            self.group = nccl(store, index, count, options)
            self.group.eager_connect_single_device(device)
        self.device = device
        self.finished = 0
        self._pending: deque[torch.cuda.Event] = deque()
        self._closed = threading.Event()
        self._counter = threading.Thread(target=self._count_finished, name="monolane-nccl", daemon=True)
        self._counter.start()

    def finish(self, work: Any) -> None:
        with torch.cuda.device(self.device):
            work.wait()  # only the stream waits, and it does not notice when another process ends
            self._pending.append(torch.cuda.current_stream().record_event())

    def close(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            aborting = threading.Thread(target=self._abort, name="monolane-nccl", daemon=True)
            with suppress(RuntimeError):  # some versions of Python start no thread at exit
                aborting.start()
                aborting.join(_ABORT_S)
                self._counter.join(_POLL_S)

    def _abort(self) -> None:
        with suppress(RuntimeError):  # the CUDA context may be lost
            self.group.abort()

    def _count_finished(self) -> None:
        """It has its own thread because any call to the driver may block behind a collective that is stuck."""
        with suppress(RuntimeError), torch.cuda.device(self.device):
            while not self._closed.wait(_POLL_S):
                while self._pending and self._pending[0].query():
                    self._pending.popleft()
                    self.finished += 1


@contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            os.environ.pop(name, None)
        os.environ.update(before)
