"""The backend that the engine sees: rank 0's own, whose every call the followers repeat."""

import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from monolane.backends.protocol import Backend
from monolane.errors import DeviceLostError, MonolaneError
from monolane.jobs import Job, JobError, Mask, PageTables, Run, Slots, Token
from monolane.peers import Peers
from monolane.ranks.crew import Crew
from monolane.ranks.messages import Histories
from monolane.ranks.runs import RankRun

if TYPE_CHECKING:
    from monolane.backends.kernel import KernelBackend
    from monolane.kernel.launch import Profile

_ABORT_S = 10.0
_UNTRIED = "not yet run on several GPUs"


class Leader:
    def __init__(self, own: Backend, crew: Crew, peers: Peers) -> None:
        self.crew = crew
        self.dtype, self.device, self.network = own.dtype, own.device, own.network
        bandwidth = own.info.bandwidth_bytes_per_s
        notes = (own.info.note, _UNTRIED if own.device.type == "cuda" else None)
        self.info = replace(
            own.info,
            note="; ".join(filter(None, notes)) or None,
            ranks=peers.count,
            device_name=f"{peers.count} x {own.info.device_name}",
            bandwidth_bytes_per_s=bandwidth and peers.count * bandwidth,
        )
        self._own = own
        self._peers = peers
        self._histories = Histories()
        self._dismiss = weakref.finalize(self, crew.close)

    def prefill(self, tokens: Sequence[int], start: int, pages: PageTables, slots: Slots | None = None) -> None:
        with self.crew.together("prefill", tokens, start, pages, slots):
            self._own.prefill(tokens, start, pages, slots)

    def score(
        self, tokens: Sequence[int], start: int, pages: PageTables, top: int, slots: Slots | None = None
    ) -> list[Token]:
        with self.crew.together("score", tokens, start, pages, top, slots):
            return self._own.score(tokens, start, pages, top, slots)

    def copy_state(self, source_slot: int, target_slot: int) -> None:
        with self.crew.together("copy_state", source_slot, target_slot):
            self._own.copy_state(source_slot, target_slot)

    def watch(self, on_loss: Callable[[DeviceLostError], None]) -> None:
        self.crew.on_loss = on_loss
        if loss := self.crew.loss:
            on_loss(loss)

    def close(self) -> None:
        self._dismiss()


class TorchLeader(Leader):
    def decode(self, jobs: Sequence[Job]) -> Run:
        with self.crew.together("decode", [self._histories.pack(job) for job in jobs]):
            return _TorchRun(self._own.decode(jobs), self.crew)


class _TorchRun:
    """Every rank gathers the same logits and samples the same token, so all stay in step on these calls alone."""

    def __init__(self, own: Run, crew: Crew) -> None:
        self._own = own
        self._crew = crew

    @property
    def over(self) -> bool:
        return self._own.over

    def read(self) -> list[list[Token]]:
        with self._crew.together("read"):
            return self._own.read()

    def send_mask(self, job: int, mask: Mask) -> None:
        with self._crew.together("send_mask", job, mask):
            self._own.send_mask(job, mask)

    def stop(self) -> None:
        with self._crew.together("stop"):
            self._own.stop()


class KernelLeader(Leader):
    _own: "KernelBackend"

    def __getattr__(self, name: str) -> Any:
        """`kernel`, `plan` and whatever else a measurement reads."""
        return getattr(self._own, name)

    def decode(self, jobs: Sequence[Job]) -> Run:
        run = None
        try:
            with self.crew.together("launch", [self._histories.pack(job) for job in jobs]):
                run = _KernelRun(RankRun(self._own, jobs, self._peers), self.crew)
        except DeviceLostError:
            if run:
                run.abort()
            raise
        return run

    @contextmanager
    def profile(self) -> Iterator["Profile"]:
        """Rank 0's clocks. All ranks run the same build, and none may still be compiling it when another launches."""
        with ExitStack() as stack:
            with self.crew.together("profile", True):
                profile = stack.enter_context(self._own.profile())
                self.crew.await_ready()
            try:
                yield profile
            finally:
                with self.crew.together("profile", False):
                    self.crew.await_ready()


class _KernelRun:
    def __init__(self, run: RankRun, crew: Crew) -> None:
        self._run = run
        self._crew = crew
        self.send_mask = run.kernel.send_mask
        self.stop = run.kernel.stop

    @property
    def over(self) -> bool:
        return self._run.kernel.over

    def read(self) -> list[list[Token]]:
        try:
            with self._crew.together():
                return self._run.read()
        except DeviceLostError:
            self.abort()
            raise

    def abort(self) -> None:
        kernel, deadline_s = self._run.kernel, time.monotonic() + _ABORT_S
        kernel.abort()
        with suppress(MonolaneError, JobError):
            while not kernel.over and time.monotonic() < deadline_s:
                kernel.read()
