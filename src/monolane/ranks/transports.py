"""Gloo and NCCL. Their groups are built directly, so torch.distributed's default group stays the program's own."""

import os
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

# Ranks may wait for a slow disk for any time, and a timeout could not say which is at fault. The crew's watch can.
NO_TIMEOUT = timedelta(days=7)
MEETING_TIMEOUT = timedelta(minutes=5)  # all processes are ready by then, and this only frees an abandoned thread

_ABORT_S = 10.0
_TALLY_S = 0.25
# PyTorch would answer a fault by aborting the process, which for the leader is the user's.
_NCCL_LEAVES_FAULTS_TO_US = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
}


class Transport(Protocol):
    device: torch.device  # where a collective's tensors must be
    group: Any
    finished: int  # how many collectives are known to be complete

    def finish(self, work: Any) -> None:
        """After this, the collective's result may be used."""

    def close(self) -> None:
        """From any thread, once the other processes have been ended. It frees whatever still waits for them."""


class Gloo:
    def __init__(self, store: Any, index: int, count: int) -> None:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname="127.0.0.1")]
        options._timeout = MEETING_TIMEOUT
        self.device = torch.device("cpu")
        self.group = gloo(store, index, count, options)
        self.finished = 0

    def finish(self, work: Any) -> None:
        work.wait()  # it raises when another process ends
        self.finished += 1

    def close(self) -> None:
        self.group = None


class Nccl:
    def __init__(self, store: Any, index: int, count: int, device: torch.device) -> None:
        nccl: Any = dist.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = NO_TIMEOUT
        # NCCL picks its interface once for the process, so a program with a group of its own keeps that choice.
        loopback = {} if dist.is_initialized() else {"NCCL_SOCKET_IFNAME": os.environ.get("NCCL_SOCKET_IFNAME", "lo")}
        with _environment(_NCCL_LEAVES_FAULTS_TO_US | loopback), torch.cuda.device(device):
            self.group = nccl(store, index, count, options)
            self.group.eager_connect_single_device(device)
        self.device = device
        self.finished = 0
        self._pending: deque[torch.cuda.Event] = deque()
        self._closed = threading.Event()
        self._tallying = threading.Thread(target=self._tally, name="monolane-nccl", daemon=True)
        self._tallying.start()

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
                self._tallying.join(_TALLY_S)

    def _abort(self) -> None:
        with suppress(RuntimeError):  # the CUDA context may be lost
            self.group.abort()

    def _tally(self) -> None:
        """It has its own thread because any call to the driver may block behind a collective that is stuck."""
        with suppress(RuntimeError), torch.cuda.device(self.device):
            while not self._closed.wait(_TALLY_S):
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
