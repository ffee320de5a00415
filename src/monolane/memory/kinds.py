"""The kinds of memory that a block can ask for, in the one layout that prefill and the kernel share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from monolane import fused

BLOCK_TOKENS = 16  # the positions that one tensor-core product covers
VEC_VALUES = 8  # 16 bytes: what one lane hands to the tensor core's loader. In FP8 that is twice as many
SEGMENT_TOKENS = 64  # prefill advances recurrent state by so many at once, at a cost that grows with their square
_COPY_VALUES = 8192  # one head's page is one bulk copy, and those are most efficient near 16 KB
_MAX_PAGE_TOKENS = 64  # the prefix cache shares whole pages, so small heads do not get longer ones
_STRIDED_PAGE_TOKENS = 128  # or there would be next to nothing in a page


@dataclass(frozen=True)
class Paged:
    """Vectors for each position, in the model's type or in FP8. All layers with equal memory share one page table.

    A layer's page is [head, block, part, head_dim / 8, position in block, 8]. A block holds the same 8 dimensions of
    its 16 positions side by side, which the kernel reads from shared memory without bank conflicts. In FP8, 16
    dimensions take the place of 8.
    """

    heads: int
    head_dim: int
    window: int | None = None  # how many positions a query sees, its own included. Older pages are freed
    parts: tuple[str, ...] = ("keys", "values")
    stride: int = 1  # it has one entry for so many positions, a power of two. The last of them makes it
    gathered: bool = False  # its entries are read one by one, so each is a block of its own
    shared: bool = False  # in the kernel, other SMs read an entry than the one that wrote it
    drafter: bool = False  # a drafter's layers run in passes of their own, so they share no table with the model's
    lookahead: int = 0  # what a position holds depends on so many tokens after it
    fp8: bool = False  # the values are E4M3

    @property
    def _packing(self) -> int:
        """Values in 16 bits."""
        return 2 if self.fp8 else 1

    @property
    def block_entries(self) -> int:
        return 1 if self.gathered else BLOCK_TOKENS

    @property
    def page_entries(self) -> int:
        return self.page_tokens // self.stride

    @property
    def page_tokens(self) -> int:
        if self.stride > 1:
            return max(_STRIDED_PAGE_TOKENS, self.stride * self.block_entries)
        fitting = min(_COPY_VALUES * self._packing // (len(self.parts) * self.head_dim), _MAX_PAGE_TOKENS)
        return 1 << (max(fitting, BLOCK_TOKENS).bit_length() - 1)

    @property
    def shape(self) -> tuple[int, ...]:
        blocks, vec_values = self.page_entries // self.block_entries, VEC_VALUES * self._packing
        return self.heads, blocks, len(self.parts), self.head_dim // vec_values, self.block_entries, vec_values

    def stored_as(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float8_e4m3fn if self.fp8 else dtype


@dataclass(frozen=True)
class Recurrent:
    """A state of so many FP32 values for the whole sequence. It has a slot where other memory has pages."""

    values: int
    # State cannot be rewound. So a draft only notes, in so many values, what it would change, and the kernel applies
    # that once the draft is accepted. With none, the model goes without drafts.
    journal_values: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.values,)

    def stored_as(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32


Memory = Paged | Recurrent


def first_visible(position: int, window: int | None) -> int:
    return 0 if window is None else max(0, position + 1 - window)


class Span:
    """Consecutive positions of one sequence, and their place in one kind of paged memory."""

    def __init__(self, start: int, end: int, pages: Tensor, page_tokens: int) -> None:
        self.start = start
        self.end = end
        self.pages = pages
        self._page_tokens = page_tokens

    def entries(self, stride: int) -> "Span":
        """In memory with this stride: the entries that these positions complete, as if each were one position."""
        return Span(self.start // stride, self.end // stride, self.pages, self._page_tokens // stride)

    @cached_property
    def _places(self) -> tuple[Tensor, Tensor]:
        """Each position's page, and its place there."""
        positions = torch.arange(self.start, self.end, device=self.pages.device)
        return self.pages[positions // self._page_tokens], positions % self._page_tokens

    def store(self, layer: Tensor, *parts: Tensor) -> None:
        """Writes the span's parts, each [tokens, heads, head_dim], to one layer of the pool."""
        fresh = torch.stack(parts, dim=2).unflatten(3, (-1, layer.shape[-1]))
        (page, place), block_entries = self._places, layer.shape[-2]
        _wide(layer)[page, :, place // block_entries, :, :, place % block_entries] = _wide(fresh)

    def load(self, layer: Tensor, first: int) -> tuple[Tensor, ...]:
        """The parts from position `first` to the span's end, each [1, positions, heads, head_dim]."""
        if fused.takes(layer) and layer.shape[3] == 2 and layer.shape[-2] == BLOCK_TOKENS:
            return fused.pages.gather(layer, self.pages, first, self.end)
        first_page, skipped = divmod(first, self._page_tokens)
        pages = _wide(layer).index_select(0, self.pages[first_page : -(-self.end // self._page_tokens)])
        rows = pages.permute(3, 1, 0, 2, 5, 4, 6).contiguous().view(layer.dtype).flatten(5).flatten(2, 4)
        return rows[:, None, :, skipped : skipped + self.end - first].transpose(2, 3).unbind()


@dataclass(frozen=True)
class Spans:
    """Those of a batch's chunks in one kind of paged memory: for PyTorch, and again as int32 tables for the kernels."""

    each: Sequence[Span]
    table: Tensor  # [chunk, 4]: its first row in the batch, its tokens, its first position, and where its pages start
    pages: Tensor
    places: Tensor  # [token]: its page times the tokens of a page, plus its place in the page

    @property
    def counts(self) -> list[int]:
        return [span.end - span.start for span in self.each]

    @cached_property
    def first_pages(self) -> Tensor:
        """[token]: where its chunk's pages start. Like the next two, it reads only the tables, and so suits a graph."""
        first_rows, counts, _, starts = self.table.unbind(1)
        rows = torch.arange(len(self.places), device=self.places.device)[:, None]
        return (((rows >= first_rows) & (rows < first_rows + counts)) * starts).sum(dim=1)

    def places_before(self, positions: Tensor, age: int, page_tokens: int) -> Tensor:
        """As `places`, for the position so far before each token's, or else for position 0. Padding gets place 0."""
        earlier = (positions - age).clamp_(min=0)
        pages = self.pages[self.first_pages + earlier // page_tokens].masked_fill_(positions < 0, 0)
        return pages * page_tokens + earlier % page_tokens

    def scatter(self, entries: Tensor, positions: Tensor, rows: Tensor) -> None:
        """Writes each token's row to its place in `entries`. Padding repeats the first token's."""
        tokens = torch.arange(len(rows), device=rows.device).masked_fill_(positions < 0, 0)
        entries[self.places[tokens]] = rows[tokens]


@dataclass(frozen=True)
class States:
    """How a batch's chunks move recurrent state: for PyTorch, and again as an int32 table for the kernels."""

    # A move is so many tokens, the slot that they read or -1 for zeros, and the slot that they write. A chunk makes
    # one, or two if it has a snapshot.
    moves: Sequence[tuple[int, int, int]]
    # [segment, 8]: its first row in the batch, its tokens, and its chunk's earlier tokens; the chunk's tokens, first
    # slot and last slot; and the tokens and last slot of the chunk's first move. Chunks' first segments come first.
    segments: Tensor
    segment_tokens: int  # the most
    chunks: int  # the most

    def of_chunks(self, layer: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Each move's rows, and its state in this layer of the pool, to be advanced in place."""
        end = 0
        for count, source, target in self.moves:
            state, end = layer[target], end + count
            yield slice(end - count, end), state.zero_() if source < 0 else state.copy_(layer[source])


def _wide(vecs: Tensor) -> Tensor:
    """The same bytes as 64-bit elements, which PyTorch moves several times faster than 16-bit ones."""
    return vecs.view(torch.int64)
