"""All of a model's pools, and each sequence's share of them.

A prompt can resume from the cache at a position only if every kind of memory has what a query there needs: all the
pages before it, the pages of its window, or a snapshot of the state. The last two are kept for some positions only,
the resume points: where the prompt left the cached text, where it ends, and at intervals. All kinds keep the same
points, since one is of no use without the others.
"""

from array import array
from collections import Counter
from collections.abc import Mapping

from monolane.jobs import Slots
from monolane.memory.pages import PagePool, PageTable
from monolane.memory.sizes import WINDOW_SHARE, Capacity
from monolane.memory.states import StatePool

# The next turn may rewrite a prompt's last tokens, such as the "<think>\n\n</think>\n\n" that opens an answer.
_UNSETTLED_TOKENS = 8
# A prompt's first chunks hold what others share, so their snapshots may evict others: at most one slot in so many.
_OPENING_SHARE = 8
# A prompt of less than one part in so many of a chunk gets no snapshot. Its tokens add little to the next turn's
# prefill, and its snapshot would evict a longer text's.
_SHORT_SHARE = 16


class MemoryManager:
    def __init__(self, capacity: Capacity, prefill_tokens: int, states: StatePool, *, prefix_cache: bool) -> None:
        self.capacity = capacity
        self.prefill_tokens = prefill_tokens
        self.prefix_cache = prefix_cache
        self.states = states
        sizes = {table.pool: table.pool_pages for table in capacity.tables}
        self.pools = {index: PagePool(count, self.states.forget) for index, count in sizes.items()}
        # Windows at this distance from each other just fill their pools' share of the cache. A short one takes a page.
        windows = (max(table.window, table.page_tokens) for table in capacity.tables if table.window)
        interval = WINDOW_SHARE * max(windows, default=0)
        self.resume_interval = max(interval - interval % capacity.page_tokens, capacity.page_tokens)


class Allocation:
    """One sequence's pages and slots."""

    def __init__(self, manager: MemoryManager, tokens: "array[int]", salt: bytes = b"") -> None:
        """`tokens` is the prompt, and grows with the answer. Only sequences with the same salt share memory."""
        self.computed = 0  # the positions that the memory holds
        self.slots: Slots | None = None
        self.tables = [
            PageTable(shape, manager.pools[shape.pool], tokens, bytes([index]) + salt)
            for index, shape in enumerate(manager.capacity.tables)
        ]
        self._manager = manager
        self._states = manager.states if manager.capacity.state_slots else None
        self._tokens = tokens
        self._snapshot_at = 0  # where its state was last restored, or offered to the cache
        self._page_tokens = manager.capacity.page_tokens
        self._resume_points = {self._whole(len(tokens) - unsettled) for unsettled in (1, _UNSETTLED_TOKENS)}

    @property
    def room(self) -> int:
        """The position up to which the tables have pages."""
        return min(len(table.pages) * table.page_tokens for table in self.tables)

    def pages_until(self, end: int) -> Counter[PagePool]:
        """The most that it must yet take from each pool, at any one time, to get to this position."""
        needed = Counter[PagePool]()
        for table in self.tables:
            count = table.pages_for(end) - len(table.pages)
            if table.window:  # pages leave it as others enter, but those that it shares may stay in use
                moving = table.pages_for(table.window + 2 * self._page_tokens) - (len(table.pages) - table.shared)
                count = min(count, max(moving, self._missing(table)))
            needed[table.pool] += max(0, count)
        return needed

    def next_page_is_in(self, other: "Allocation", other_end: int) -> bool:
        """Whether another sequence computes this one's next page on its way to `other_end`, and will then cache it."""
        position = self._whole(self.computed) + self._page_tokens
        covered = other.computed < position <= min(other_end, len(self._tokens) - 1)
        return self._manager.prefix_cache and covered and self._key_at(position) == other._key_at(position)

    def reuse(self) -> int:
        """Skips what the prefix cache has of all tokens but the last. Returns how many positions that was."""
        if not self._manager.prefix_cache:
            return 0
        before, fork = self.computed, self._cached_until(len(self._tokens) - 1)
        position = next(filter(self._can_resume, range(fork, before, -self._page_tokens)), before)
        if fork > before:
            self._resume_points |= {fork, self._whole(position)}
        if position > before:
            for table in self.tables:
                table.resume(position)
            self.computed = self._snapshot_at = position
            self.trim()
            if self._states and self.slots:
                self._states.restore(self._key_at(position), position, self.slots)
        return position - before

    def reserve(self) -> bool:
        """Takes what the next chunk or the next token needs. Does nothing if too little is available."""
        missing = Counter[PagePool]()
        for table in self.tables:
            missing[table.pool] += self._missing(table)
        states = None if self.slots else self._states
        if any(count > pool.available for pool, count in missing.items()) or (states and states.available < 2):
            return False
        for table in self.tables:
            table.grow(len(table.pages) + self._missing(table))
        if states and self.computed:
            self.slots = states.restore(self._key_at(self.computed), self.computed, None)
        elif states:
            self.slots = states.take(), states.take()
        return True

    def extend(self, end: int, most_pages: Mapping[PagePool, int]) -> None:
        """Adds room towards this position, with at most so many pages of each pool."""
        for table in self.tables:
            share = most_pages[table.pool] // sum(other.pool is table.pool for other in self.tables)
            table.grow(min(table.pages_for(end), len(table.pages) + share))

    def trim(self) -> None:
        """Gives back the room beyond the tokens, and the pages that have left their window."""
        for table in self.tables:
            table.shrink(table.pages_for(len(self._tokens)))
            if table.window:
                first = table.seen_from(self._whole(self.computed)).start
                if self._manager.prefix_cache:
                    table.publish(first * table.page_tokens)
                table.slide(first, [*self._resume_points, *self._intervals()])

    def stops(self) -> list[int]:
        """Where it needs snapshots, since state cannot be rewound: at the fork from cached text, and near the end."""
        last = self._whole(len(self._tokens) - _UNSETTLED_TOKENS)
        if last <= self.computed or not (self._states and self._manager.prefix_cache):
            return []
        if last < self._manager.prefill_tokens // _SHORT_SHARE:
            return []
        fork = self._cached_until(last)
        return [fork, last] if fork > self.computed else [last]

    def prefilled_to(self, end: int, stops: list[int], snapshot: int | None = None) -> None:
        """Caches a chunk. With recurrent state, what follows the last of its stops is of no use to others.

        `snapshot` is that stop, if the chunk went on past it. See `Chunk.snapshot`.
        """
        if snapshot is not None:
            self._reach(snapshot, stops, 1 - end % 2)
        self._reach(end, stops if snapshot is None else [], end % 2)

    def _reach(self, end: int, stops: list[int], own_slot: int) -> None:
        self.computed = end
        if stops or not self._states:
            self._publish()
        # Short chunks, as beside streams, must not make more snapshots than the longest would.
        due = end in stops or end - self._snapshot_at >= self._manager.prefill_tokens
        if stops and due and self._states and self.slots and end == self._whole(end):
            interval = self._manager.resume_interval
            if end in stops or end // interval > self._snapshot_at // interval:
                self._resume_points.add(end)
            self._snapshot_at = end
            opening_tokens = self._manager.capacity.state_slots // _OPENING_SHARE * self._manager.prefill_tokens
            self._states.keep(self._key_at(end), self.slots[own_slot], evict=end in stops or end <= opening_tokens)
        self.trim()

    def release(self, *, cache: bool = True) -> None:
        """Gives everything back. The answer's full pages are cached too, unless they would need a snapshot."""
        if cache and not self._states:
            self._publish()
        for table in sorted(self.tables, key=lambda table: table.window is not None):  # windows are evicted last
            if table.window:
                table.slide(len(table.pages), [*self._resume_points, self._whole(self.computed)])
                for position in reversed(self._intervals()):
                    table.refresh(position)
            table.shrink(0)
        self._manager.states.free_slots += self.slots or ()
        self.slots, self.computed, self._snapshot_at = None, 0, 0

    def _missing(self, table: PageTable) -> int:
        """A window's table holds as many pages all through a prefill, so that one that has started can also end."""
        end = len(self._tokens)
        if table.window:
            start = table.seen_from(self._whole(self.computed)).start * table.page_tokens
            end = min(end, start + table.window + 2 * self._page_tokens + self._manager.prefill_tokens)
        return max(0, table.pages_for(end) - len(table.pages))

    def _publish(self) -> None:
        for table in self.tables if self._manager.prefix_cache else ():
            table.publish(self.computed)

    def _cached_until(self, limit: int) -> int:
        return self._whole(min([limit, *(table.cached_until(limit) for table in self.tables if not table.window)]))

    def _can_resume(self, position: int) -> bool:
        has_state = not self._states or self._key_at(position) in self._states.snapshots
        return has_state and all(table.can_resume(position) for table in self.tables if table.window)

    def _intervals(self) -> range:
        """With recurrent state there are none: the first snapshot in each interval is a resume point instead."""
        step = self._manager.resume_interval
        return range(0) if self._states else range(step, self.computed + 1, step)

    def _key_at(self, position: int) -> bytes:
        pages = self.tables[0].pages_for(position)
        return self.tables[0].keys(range(pages - 1, pages))[0]

    def _whole(self, position: int) -> int:
        """Rounded down to where a page of every table ends."""
        return position - position % self._page_tokens
