"""What the engine asks of a backend. All calls come from the engine's one thread."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch

from monolane.errors import DeviceLostError
from monolane.jobs import Job, PageTables, Run, Slots, Token
from monolane.memory.sizes import Capacity
from monolane.prefill.network import Network


@dataclass(frozen=True, kw_only=True)
class BackendInfo:
    name: str  # "cuda", "hip", "torch" or "sim"
    ranks: int = 1  # processes, each with a device; the next two are of all together
    device_name: str
    bandwidth_bytes_per_s: float | None  # by the datasheet, where there is one
    note: str | None = None  # why a GPU that is present goes unused, or that the kernel has never run on its kind
    vocab: int
    capacity: Capacity
    max_jobs: int  # how many sequences one run takes
    prefill_tokens: int  # the most that one call of `prefill` takes
    speculates: bool = False  # it can, and was not told otherwise

    @property
    def max_positions(self) -> int:
        return self.capacity.max_positions

    def __str__(self) -> str:
        return f"{self.name} on {self.device_name}" + (f" ({self.note})" if self.note else "")


class Backend(Protocol):
    @property
    def info(self) -> BackendInfo: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def network(self) -> Network: ...

    def prefill(self, tokens: Sequence[int], start: int, pages: PageTables, slots: Slots | None = None) -> None:
        """Computes the KV of `tokens`, which stand at `start` onwards. No run may be under way."""

    def score(
        self, tokens: Sequence[int], start: int, pages: PageTables, top: int, slots: Slots | None = None
    ) -> list[Token]:
        """Prefills all of `tokens` but the last, and returns all but the first with their logprobs."""

    def copy_state(self, source_slot: int, target_slot: int) -> None:
        """No run may be under way."""

    def decode(self, jobs: Sequence[Job]) -> Run: ...


@runtime_checkable
class Distributed(Protocol):
    """What else a backend offers if it runs in several processes."""

    def watch(self, on_loss: Callable[[DeviceLostError], None]) -> None:
        """A process may be lost between calls too. `on_loss` then hears of it, on any thread."""

    def close(self) -> None:
        """Ends the other processes."""
