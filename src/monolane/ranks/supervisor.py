"""The followers as the leader sees them: it commands them, watches them, and ends them all when one fails."""

import os
import pickle
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from multiprocessing import connection

from monolane.errors import DeviceLostError
from monolane.jobs import JobError
from monolane.ranks.exchange_check import BROKEN_LINK, check_exchange
from monolane.ranks.group import Group, Rendezvous
from monolane.ranks.messages import cause_of
from monolane.ranks.processes import STALL_S, Process, is_dead, is_stopped

# The watchdog counts its ticks and reads no clock, so a leader that Ctrl-Z has suspended blames no follower.
_TICK_S = 0.2
_STOPPED_S = 3  # a profiler stops a process too, but for less
_BLAME_S = 1.0  # the leader's own error may come from a follower's death, which the watchdog sees by then
_JOIN_S = 15.0
_RENDEZVOUS_S = 180  # NCCL takes up to a minute to set up eight GPUs, and waits for ever on a link that is broken


class Supervisor:
    """Ranks that are out of step cannot get back into it, so any failure but a `JobError` is the end of all."""

    def __init__(self, processes: Sequence[Process]) -> None:
        self.processes = processes
        self.loaded = False  # until then, a rank may keep the others waiting for any time
        self.on_loss: Callable[[DeviceLostError], None] | None = None
        self._causes: list[str] = []  # only the first is reported
        self._lost = threading.Event()
        self._readiness = threading.Semaphore(0)
        self._sending = threading.Lock()
        self._group: Group | None = None
        self._pid = os.getpid()
        self._watchdog = threading.Thread(target=self._watch, name="monolane-ranks", daemon=True)
        self._watchdog.start()

    @property
    def loss(self) -> DeviceLostError | None:
        return DeviceLostError(self._causes[0]) if self._causes else None

    def check(self) -> None:
        if loss := self.loss:
            raise loss

    @contextmanager
    def in_lockstep(self, *command: object) -> Iterator[None]:
        """The followers carry out the command, if there is one, while the block runs."""
        self.check()
        try:
            if command:
                self.send(self.processes, command)
            yield
        except JobError:
            self.check()
            raise
        except Exception as error:
            raise self.blame(error) from error
        self.check()  # a collective that was aborted gives no error, but garbage

    def send(self, processes: Sequence[Process], message: object) -> None:
        data = pickle.dumps(message)
        with self._sending:
            for process in processes:
                try:
                    process.connection.send_bytes(data)
                except BlockingIOError:
                    self._end_all(f"{process} has stalled: it took no command for {STALL_S} s")
                    raise

    def await_ready(self) -> None:
        for _ in self.processes:
            while not self._readiness.acquire(timeout=_TICK_S):
                self.check()

    def join_group(self, rendezvous: Rendezvous) -> Group:
        """Joins the group and checks its exchange. Nothing can interrupt that, so it gets a thread to abandon."""
        joined: Future[Group] = Future()

        def join() -> None:
            try:
                self._group = group = Group(rendezvous, 0)
                check_exchange(group, rendezvous.devices[0], direct=rendezvous.direct)
                joined.set_result(group)
            except Exception as error:
                joined.set_exception(error)

        threading.Thread(target=join, name="monolane-rendezvous", daemon=True).start()
        for _ in range(round(_RENDEZVOUS_S / _TICK_S)):
            if wait([joined], _TICK_S).done:
                break
            self.check()
        else:
            self._end_all(f"the ranks' first exchange did not end within {_RENDEZVOUS_S} s: {BROKEN_LINK}")
        self.check()
        return joined.result()

    def blame(self, error: Exception) -> DeviceLostError:
        """Ends all ranks over an error of the leader's, and names the rank that it comes from."""
        if not self._lost.wait(_BLAME_S):
            self._end_all(f"rank 0 failed: {cause_of(error)}")
        return DeviceLostError(self._causes[0])

    def close(self) -> None:
        """From any thread, any number of times."""
        if os.getpid() == self._pid:  # a fork of the leader also gets here when it exits
            self.on_loss = None
            self._end_all("the other ranks have been dismissed")
            if self._watchdog is not threading.current_thread():
                self._watchdog.join(_JOIN_S)  # if Python exited while it destroys the group, the process would abort

    def _end_all(self, cause: str) -> None:
        self._causes.append(cause)
        self._lost.set()
        for process in self.processes:
            process.terminate()
        if on_loss := self.on_loss:
            on_loss(DeviceLostError(self._causes[0]))
        for process in self.processes:
            process.reap()
        if self._group:
            self._group.close()

    def _watch(self) -> None:
        """No heartbeats: they would need the follower's GIL, which an import or a compiler can hold for long."""
        ticks: Counter[tuple[str, int]] = Counter()  # how long each sign of a stall has lasted
        while not self._causes:
            if cause := self._find_failure() or self._find_stall(ticks):
                self._end_all(cause)

    def _find_failure(self) -> str | None:
        readable = connection.wait([process.connection for process in self.processes], _TICK_S)
        for process in self.processes:
            with suppress(EOFError, OSError):
                if process.connection in readable:
                    if failure := process.connection.recv():
                        return f"{process} failed: {failure}"
                    self._readiness.release()
                    continue
                if not is_dead(process.pid):
                    continue
            return f"{process} {process.exit_reason()}"
        return None

    def _find_stall(self, ticks: Counter[tuple[str, int]]) -> str | None:
        group = self._group if self.loaded else None
        awaited = group.awaited if group else None
        signs = [("stopped", process.rank) for process in self.processes if is_stopped(process.pid)]
        signs += [] if awaited is None else [("awaited", awaited)]
        for sign in ticks.keys() - signs:
            del ticks[sign]
        ticks.update(signs)
        for process in self.processes:
            if ticks["stopped", process.rank] * _TICK_S > _STOPPED_S:
                return f"{process} has stalled: it has been stopped for {_STOPPED_S} s"
        if group and awaited is not None and ticks["awaited", awaited] * _TICK_S > STALL_S:
            stragglers = (str(process) for process in self.processes if process.rank in group.stragglers)
            late = next(stragglers, "a rank's GPU")
            return f"{late} has stalled: the others have waited {STALL_S} s for it"
        return None
