"""How many pages and slots a number of bytes buys, and the pools that hold them."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from monolane.memory.kinds import Memory, Paged

# In one chunk: enough to hide the unpacking of the weights, and an 8B model's activations stay under 1 GB.
MAX_PREFILL_TOKENS = 4096
_DEFAULT_CONTEXTS = 4  # an agent's conversation, its side requests, and what the prefix cache keeps of others
LEAST_SLOTS = 3  # one running sequence, and the snapshot that its next turn starts from
_MOST_SLOTS = 49  # eight running sequences, and 33 snapshots
_SLOTS_SHARE = 3  # of scarce memory the slots get one part in so many: without pages a request cannot run at all
# Layers with a window get room for a chunk, for so many running sequences, and for one position in so many of the
# cache: the windows from which later prompts resume.
_WINDOW_SEQUENCES = 8
WINDOW_SHARE = 32
_BATCH_SHARE = 4  # the windows of a larger batch get at most one position in so many of the cache beyond one context


@dataclass(frozen=True, kw_only=True)
class TableShape:
    """One of a sequence's page tables, and the pool that it draws on."""

    page_tokens: int
    window: int | None = None
    lookahead: int = 0  # the most of any kind of memory, so that all tables agree on what the prefix cache has
    pool: int = 0  # tables whose pages have the same shape and layers share a pool, so that neither runs short alone
    pool_pages: int


@dataclass(frozen=True, kw_only=True)
class Capacity:
    max_positions: int  # the longest sequence, prompt and answer together; the cache holds at least one such
    page_count: int  # the cache's size, in pages of `page_tokens`
    tables: tuple[TableShape, ...]
    state_slots: int = 0  # none for a model without recurrent state, else at least two
    offloadable_bytes: int = 0  # of each process's parameters that may stay in host memory,
    offloaded: bool = False  # and whether they do

    @property
    def page_tokens(self) -> int:
        """Of the longest page, which is a multiple of the others. The prefix cache shares whole ones."""
        return max(table.page_tokens for table in self.tables)

    def lone_pages(self, positions: int) -> list[list[int]]:
        """Page tables for a sequence that has the pools to itself. They run backwards, to differ from the positions."""
        unused = {table.pool: list(range(table.pool_pages)) for table in self.tables}
        return [[unused[each.pool].pop() for _ in range(0, positions, each.page_tokens)] for each in self.tables]


class CacheSizes:
    """The memory that `kv_cache_gb` stands for: pages, and slots if the model has recurrent state."""

    def __init__(self, layers: Mapping[Memory, int], dtype: torch.dtype, context: int) -> None:
        """`layers` counts those of all the shards in one process."""
        self._layers = layers
        self._dtype = dtype
        self._context = context
        self._most_slots = _MOST_SLOTS
        self._sequences = _WINDOW_SEQUENCES
        self._paged = [kind for kind in layers if isinstance(kind, Paged)]
        self._page_tokens = max(kind.page_tokens for kind in self._paged)
        self.context_pages = -(-context // self._page_tokens)
        self.slot_bytes = sum(self._bytes_of_one(kind) for kind in layers if kind not in self._paged)

    @property
    def default_bytes(self) -> int:
        return self.size_bytes(_DEFAULT_CONTEXTS * self.context_pages, self._most_slots)

    def for_batches(self, sequences: int) -> Self:
        """Allows enough slots and windows for so many running sequences, each with a snapshot."""
        sizes = copy(self)
        sizes._most_slots = max(_MOST_SLOTS, LEAST_SLOTS * sequences)
        sizes._sequences = max(_WINDOW_SEQUENCES, sequences)
        return sizes

    def size_bytes(self, pages: int, slots: int) -> int:
        paged_bytes = sum(self._pages_of(kind, pages) * self._bytes_of_one(kind) for kind in self._paged)
        return paged_bytes + slots * self.slot_bytes

    def split(self, budget_bytes: int, least_pages: int) -> tuple[int, int]:
        """The pages and the slots that a budget buys. Slots get their share, and what short contexts leave over."""
        slots = 0
        if self.slot_bytes:
            default_bytes = self.size_bytes(_DEFAULT_CONTEXTS * self.context_pages, 0)
            kept_bytes = min(budget_bytes - budget_bytes // _SLOTS_SHARE, default_bytes)
            spare_bytes = budget_bytes - max(kept_bytes, self.size_bytes(least_pages, 0))
            slots = min(max(spare_bytes // self.slot_bytes, LEAST_SLOTS), self._most_slots)
        return bisect_right(range(1, budget_bytes), budget_bytes, key=lambda n: self.size_bytes(n, slots)), slots

    def budget_bytes(self, pages: int, slots: int) -> int:
        """A budget, close to the smallest, that buys these pages, and these slots as far as any does."""
        slots = min(max(slots, LEAST_SLOTS), self._most_slots) if self.slot_bytes else 0
        budget_bytes = self.size_bytes(pages, slots)
        while (bought := self.split(budget_bytes, self.context_pages))[0] < pages or bought[1] < slots:
            budget_bytes += self.slot_bytes
        return budget_bytes

    def capacity(self, pages: int, slots: int) -> Capacity:
        shapes = [(self._layers[kind], kind.shape) for kind in self._paged]
        pools = {kind: shapes.index(shape) for kind, shape in zip(self._paged, shapes, strict=True)}
        tables = tuple(
            TableShape(
                page_tokens=kind.page_tokens,
                window=kind.window,
                lookahead=max(other.lookahead for other in pools),
                pool=pool,
                pool_pages=sum(self._pages_of(other, pages) for other in pools if pools[other] == pool),
            )
            for kind, pool in pools.items()
        )
        positions = min(self._context, pages * self._page_tokens)
        return Capacity(max_positions=positions, page_count=pages, tables=tables, state_slots=slots)

    def allocate(self, capacity: Capacity, device: torch.device) -> dict[Memory, Tensor]:
        """[layer and shard, page or slot, ...], uninitialised: nothing that was never written reaches a result."""
        pools: dict[Memory, Tensor] = {}
        tables: Mapping[Memory, TableShape] = dict(zip(self._paged, capacity.tables, strict=True))
        for kind, layers in self._layers.items():
            table = tables.get(kind)
            if table and self._paged[table.pool] != kind:
                pools[kind] = pools[self._paged[table.pool]]
            else:
                shape = (layers, table.pool_pages if table else capacity.state_slots, *kind.shape)
                pools[kind] = torch.empty(shape, dtype=kind.stored_as(self._dtype), device=device)
        return pools

    def _bytes_of_one(self, kind: Memory) -> int:
        """Page or slot, over all its layers."""
        return self._layers[kind] * math.prod(kind.shape) * kind.stored_as(self._dtype).itemsize

    def _pages_of(self, kind: Paged, pages: int) -> int:
        """In a cache of so many `pages`. Where every layer has a window, there is no other to give their room to."""
        tokens = pages * self._page_tokens
        if kind.window and not all(other.window for other in self._paged):
            each, spare = kind.window + 2 * self._page_tokens, max(0, pages - self.context_pages) * self._page_tokens
            running = min(self._sequences * each, _WINDOW_SEQUENCES * each + spare // _BATCH_SHARE)
            tokens = min(tokens, MAX_PREFILL_TOKENS + running + tokens // WINDOW_SHARE)
        return tokens // kind.page_tokens
