"""How blocks hand paged memory to the kernels. Importing this needs no Triton."""

from typing import NamedTuple, Protocol

from torch import Tensor


class PageTables(Protocol):
    """Where a batch's tokens lie in one kind of paged memory. `memory.kinds.Spans` is one, and describes the fields."""

    @property
    def table(self) -> Tensor: ...

    @property
    def pages(self) -> Tensor: ...

    @property
    def places(self) -> Tensor: ...

    @property
    def first_pages(self) -> Tensor: ...


class PagedLayer(NamedTuple):
    """One layer of a pool, with a batch's tables in it."""

    rows: Tensor
    tables: PageTables
    page_entries: int
    block_entries: int


class EntryList(NamedTuple):
    """The entries of one kind of memory that each token of a batch sees. All but `rows` is int32."""

    rows: Tensor  # [place, dim]: one layer of the pool
    page_entries: int
    pages: Tensor  # the chunks' page tables, one after another
    first_pages: Tensor  # [token]: where its table starts
    counts: Tensor  # [token]
    firsts: Tensor  # [token]: without `chosen`, its entries are consecutive from this one on
    chosen: Tensor | None  # [token, choice]
    longest: int
