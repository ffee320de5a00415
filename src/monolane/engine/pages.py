"""Who holds which KV page, and the prefix cache: full pages that later sequences with the same start use again."""

from array import array
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

# A full page is known by the page before it and its own token ids. A first page has its sequence's salt for a parent.
# Whole keys are compared, so a hit is never false.
_Key = tuple[int | bytes, bytes]


@dataclass
class PageTable:
    """One sequence's pages, in order."""

    pages: list[int] = field(default_factory=list)
    shared: int = 0  # so many at the start are in the prefix cache, and must not be written
    salt: bytes = b""  # sequences with different salts share no page


class PagePool:
    """Each page is in use, cached (nobody holds it, but its KV is kept) or free.

    Whoever holds a page holds all before it, and lets go from the back. So a page is evicted only after those that
    follow it, and no key ever names a parent whose number has been given out again.
    """

    def __init__(self, page_count: int, page_tokens: int, *, prefix_cache: bool) -> None:
        self.prefix_cache = prefix_cache
        self._page_tokens = page_tokens
        self._holders = [0] * page_count
        self._free = list(reversed(range(page_count)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # the cached pages, least recently used first
        self._page_of: dict[_Key, int] = {}
        self._key_of: dict[int, _Key] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def cached(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> int:
        return self.free + self.cached

    @property
    def in_use(self) -> int:
        return len(self._holders) - self.available

    def pages_for(self, positions: int) -> int:
        return -(-positions // self._page_tokens)

    def reuse(self, table: PageTable, tokens: "array[int]", positions: int) -> int:
        """Extends the table's shared start from the cache, to at most `positions`. Returns the positions it covers."""
        self._share(table, self.following(table, tokens, positions))
        return table.shared * self._page_tokens

    def following(self, table: PageTable, tokens: "array[int]", positions: int) -> list[int]:
        """The cached pages that continue the table's shared start, to at most `positions`."""
        found: list[int] = []
        parent = self._parent(table)
        for content in self._contents(table, tokens, positions):  # a thousand pages, before an agent's first token
            if (page := self._page_of.get((parent, content))) is None:
                break
            found.append(parent := page)
        return found

    def publish(self, table: PageTable, tokens: "array[int]", positions: int) -> None:
        """Enters the full pages among the first `positions`. A page that the cache already has replaces the table's."""
        for content in self._contents(table, tokens, positions) if self.prefix_cache else ():
            key, own = (self._parent(table), content), table.pages[table.shared]
            page = self._page_of.setdefault(key, own)
            if page == own:
                self._key_of[own] = key
                table.shared += 1
            else:
                self._share(table, [page])

    def grow(self, table: PageTable, page_count: int) -> bool:
        """Lengthens the table to `page_count`, evicting once nothing is free. Does nothing if too few are available."""
        missing = page_count - len(table.pages)
        if missing > self.available:
            return False
        for _ in range(missing):
            if self._free:
                page = self._free.pop()
            else:
                page, _ = self._idle.popitem(last=False)
                del self._page_of[self._key_of.pop(page)]
            self._holders[page] = 1
            table.pages.append(page)
        return True

    def shrink(self, table: PageTable, page_count: int) -> None:
        self._drop(table.pages[page_count:])
        del table.pages[page_count:]
        table.shared = min(table.shared, page_count)

    def _last_shared(self, table: PageTable) -> int:
        return table.pages[table.shared - 1]

    def _parent(self, table: PageTable) -> int | bytes:
        """The parent in the key of the page that follows the table's shared start."""
        return self._last_shared(table) if table.shared else table.salt

    def _contents(self, table: PageTable, tokens: "array[int]", positions: int) -> Iterator[bytes]:
        """The ids in each full page from the table's shared start up to `positions`."""
        data = tokens[table.shared * self._page_tokens : positions].tobytes()
        size = self._page_tokens * tokens.itemsize
        return (data[end - size : end] for end in range(size, len(data) + 1, size))

    def _share(self, table: PageTable, pages: list[int]) -> None:
        """These cached pages follow the table's shared start, in place of any of its own."""
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] += 1
        place = slice(table.shared, table.shared + len(pages))
        self._drop(table.pages[place])
        table.pages[place] = pages
        table.shared += len(pages)

    def _drop(self, pages: list[int]) -> None:
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._free.append(page)
