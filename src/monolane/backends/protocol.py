"""What the engine asks of a backend. All calls come from the engine's one thread."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch

from monolane.backends.batched import BatchedRun
from monolane.errors import DeviceLostError
from monolane.jobs import Chunk, Job, PageTables, Run, Slots, Token
from monolane.memory.sizes import Capacity
from monolane.models.model import Model
from monolane.peers import Peers
from monolane.prefill.network import Network
from monolane.weights.parameters import Weights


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
    max_batch: int = 0  # how many a run of `decode_batch` takes; 0 unless the user has asked for throughput
    prefill_tokens: int  # the most that one call of `prefill` takes, in all its chunks together
    prefill_chunks: int = 1  # how many chunks such a call computes together, at about the cost of one as long as all
    snapshots_within: bool = False  # it takes a `Chunk.snapshot`, which saves the call for the few tokens after one
    drafter: str | None = None  # "lookup", or the kind of a learned drafter. None if it makes no drafts

    @property
    def speculates(self) -> bool:
        return self.drafter is not None

    @property
    def max_positions(self) -> int:
        return self.capacity.max_positions

    def __str__(self) -> str:
        table_gb = self.ranks * self.capacity.offloadable_bytes / 1e9
        place = "in host memory" if self.capacity.offloaded else "on the GPU"
        table = f", with its lookup table of {table_gb:,.1f} GB {place}" if table_gb else ""
        return f"{self.name} on {self.device_name}{table}" + (f" ({self.note})" if self.note else "")


class Backend(ABC):
    """Backends differ in how they decode. All prefill with the PyTorch forward, on this process's shards."""

    info: BackendInfo
    dtype: torch.dtype
    device: torch.device
    network: Network

    def prefill(self, chunks: Sequence[Chunk]) -> None:
        """Computes their KV and state. No run may be under way. On a GPU it may return before the work is done."""
        self.network.prefill_chunks(chunks)

    def synchronize(self) -> None:
        """Waits until the device has done what it has been given."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def score(
        self, tokens: Sequence[int], start: int, pages: PageTables, top: int, slots: Slots | None = None
    ) -> list[Token]:
        """Prefills all of `tokens` but the last, and returns all but the first with their logprobs."""
        return self.network.score(tokens, start, pages, top, slots)

    def copy_state(self, source_slot: int, target_slot: int) -> None:
        """No run may be under way."""
        self.network.copy_state(source_slot, target_slot)

    @abstractmethod
    def decode(self, jobs: Sequence[Job]) -> Run: ...

    def decode_batch(self, jobs: Sequence[Job]) -> Run:
        """As `decode`, for more jobs and without drafts. A token's bits then depend on the other jobs."""
        return BatchedRun(self.network, jobs)

    def _set_network(
        self, model: Model, weights: Sequence[Sequence[Weights]], capacity: Capacity, peers: Peers, max_batch: int
    ) -> None:
        pools = model.cache_sizes(self.dtype, processes=peers.count).allocate(capacity, self.device)
        self.network = Network(model, weights, pools, capacity.max_positions, peers)
        self.network.warm(max_batch)


@runtime_checkable
class Distributed(Protocol):
    """What else a backend offers if it runs in several processes."""

    def watch(self, on_loss: Callable[[DeviceLostError], None]) -> None:
        """A process may be lost between calls too. `on_loss` then hears of it, on any thread."""

    def close(self) -> None:
        """Ends the other processes."""
