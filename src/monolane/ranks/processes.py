"""The leader's handle on a follower's process, and how each side sees that the other has ended."""

import logging
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

STALL_S = 20  # for a follower that runs but does not keep up. Ranks do equal work, so none waits long for another
_GRACE_S = 2.0  # for a follower of torchrun's to exit with status 0
_REAP_S = 30.0  # the driver takes seconds to free a GPU
_LINE_CHARACTERS = 2000  # a longer line of a follower's output is logged in pieces

_log = logging.getLogger(__name__)


class Process:
    """A follower that torchrun started. `Child` is one that we did."""

    def __init__(self, rank: int, pid: int, connection: Connection) -> None:
        self.rank = rank
        self.pid = pid
        self.connection = connection
        with socket_of(connection) as end:
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", STALL_S, 0))

    def __str__(self) -> str:
        return f"rank {self.rank} (process {self.pid})"

    def exit_reason(self) -> str:
        """What became of a process whose connection has closed."""
        return "has died"

    def terminate(self) -> None:
        """Torchrun kills the leader when any process fails, so this one gets the chance to exit by itself."""
        with suppress(OSError), socket_of(self.connection) as end:
            end.shutdown(socket.SHUT_WR)
        self._signal(signal.SIGCONT)

    def reap(self) -> None:
        if not peer_closed(self.connection, _GRACE_S):
            self._signal(signal.SIGKILL)

    def _signal(self, number: signal.Signals) -> None:
        if not peer_closed(self.connection, 0):  # or else the pid may be another's by now
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


class Child(Process):
    def __init__(self, rank: int) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            for end in (ours, theirs):
                end.setblocking(True)  # whatever default timeout the program has set
            self._process = subprocess.Popen(
                [sys.executable, "-uP", "-m", "monolane.ranks", str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,  # NCCL_DEBUG writes here, and our own standard output is for results
                stderr=subprocess.STDOUT,
                errors="replace",
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                # Ctrl-C does not reach another group. In our session, one that is stopped gets SIGHUP when we die.
                process_group=0,
            )
            super().__init__(rank, self._process.pid, Connection(ours.detach()))
        self._last_output = ""
        self._relay = threading.Thread(target=self._log_output, name="monolane-rank-output", daemon=True)
        self._relay.start()

    def exit_reason(self) -> str:
        try:
            status = self._process.wait(_GRACE_S)
        except subprocess.TimeoutExpired:
            return super().exit_reason()
        if status < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        self._await_output()
        return f"exited with status {status}" + (f": {self._last_output}" if self._last_output else "")

    def terminate(self) -> None:
        """It holds nothing that the system does not take back."""
        if self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)

    def reap(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_REAP_S)
        self._await_output()

    def _await_output(self) -> None:
        if self._relay is not threading.current_thread():  # any thread may collect a dropped model, and so get here
            self._relay.join(_GRACE_S)

    def _log_output(self) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            while line := output.readline(_LINE_CHARACTERS):
                if line := line.rstrip():
                    self._last_output = line
                    _log.warning("rank %d: %s", self.rank, line)


def socket_of(connection: Connection) -> socket.socket:
    end = socket.socket(fileno=os.dup(connection.fileno()))
    end.setblocking(True)  # the copy shares its mode with the connection
    return end


def peer_closed(connection: Connection, wait_s: float) -> bool:
    """Whether the other side has closed its end, though there may be more to read."""
    poller = select.poll()
    poller.register(connection, select.POLLRDHUP)
    return bool(poller.poll(wait_s * 1000))


def is_dead(pid: int) -> bool:
    """A connection alone would not tell if its process has forked."""
    return _state(pid) in ("Z", "X")


def is_stopped(pid: int) -> bool:
    return _state(pid) in ("T", "t")


def _state(pid: int) -> str | None:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1].decode()
    except (FileNotFoundError, ProcessLookupError):
        return "X"
    except OSError:  # no descriptor is free, say
        return None
