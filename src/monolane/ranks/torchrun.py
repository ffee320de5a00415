"""Under torchrun the processes exist already, and all run the user's program until it asks for a model."""

import functools
import hashlib
import os
import socket
import struct
import time
from multiprocessing.connection import Connection

from monolane.errors import MonolaneError
from monolane.ranks.follower import follow
from monolane.ranks.processes import Process

_TIMEOUT_S = 1800  # torch.distributed's own, for programs whose ranks do different work first
_RETRY_S = 0.05
_JOB = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")


def join_torchrun(ranks: int) -> list[Process]:
    """Rank 0 gets the followers that torchrun started and that no model has taken yet. They never return from here."""
    if not all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")):
        return []
    rank, world = _number("RANK"), _number("WORLD_SIZE")
    if rank != _number("LOCAL_RANK") or _number("LOCAL_WORLD_SIZE", world) != world:
        raise MonolaneError("tensor parallelism runs on one node, but torchrun has processes on several")
    if world != ranks or not 0 <= rank < world:
        raise MonolaneError(
            f"tensor_parallel_size is {ranks}, but this is RANK {rank} of torchrun's WORLD_SIZE {world}"
        )
    job = hashlib.sha256(repr([os.getuid(), *map(os.environ.get, _JOB)]).encode()).hexdigest()[:32]
    address = f"\0monolane-{job}"  # an abstract socket has no file to leave behind
    try:
        if rank > 0:
            connection = _connect_to_leader(address)
            connection.send((rank, os.getpid()))
            follow(connection, leader_pid=connection.recv())
        return _accept_followers(address, ranks)
    except (OSError, EOFError) as error:
        raise MonolaneError(f"rank {rank} could not meet torchrun's other processes: {error}") from error


def _number(name: str, default: int | None = None) -> int:
    text = os.environ.get(name, str(default))
    try:
        return int(text)
    except ValueError:
        raise MonolaneError(f"the environment's {name} must be a whole number, not {text!r}") from None


@functools.cache
def _accept_followers(address: str, ranks: int) -> list[Process]:
    processes: list[Process] = []
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen(ranks)
        listener.settimeout(_TIMEOUT_S)
        while len(processes) < ranks - 1:
            with listener.accept()[0] as end:
                if connection := _from_same_user(end):
                    rank, pid = connection.recv()
                    connection.send(os.getpid())
                    processes.append(Process(rank, pid, connection))
    return sorted(processes, key=lambda process: process.rank)


def _connect_to_leader(address: str) -> Connection:
    deadline_s = time.monotonic() + _TIMEOUT_S
    while time.monotonic() < deadline_s:
        with socket.socket(socket.AF_UNIX) as end:
            if end.connect_ex(address) == 0 and (connection := _from_same_user(end)):
                return connection
        time.sleep(_RETRY_S)
    raise TimeoutError("rank 0 did not come")


def _from_same_user(end: socket.socket) -> Connection | None:
    """Any user can reach an abstract socket, and a connection carries pickles."""
    credentials = struct.Struct("iII")
    _, user, _ = credentials.unpack(end.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size))
    end.setblocking(True)
    return Connection(end.detach()) if user == os.geteuid() else None
