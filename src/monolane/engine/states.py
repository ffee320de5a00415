"""Recurrent state: the slots of running tasks, and the snapshots that let the prefix cache serve a model that has it.

State cannot be rewound as KV can, so cached pages are of use only up to one at whose end the state was kept.
"""

from array import array
from collections import OrderedDict

from monolane.backends.protocol import Backend, Slots
from monolane.engine.pages import PagePool, PageTable
from monolane.engine.roster import Roster
from monolane.engine.task import Task

# The next turn may rewrite a prompt's last tokens, such as the "<think>\n\n</think>\n\n" that opens an answer.
_UNSETTLED_TOKENS = 8
# A prompt's first chunks hold what others share, so their snapshots may evict others: at most one slot in so many.
_OPENING_SHARE = 8


class StatePool(PagePool):
    """Each slot is a running task's, a snapshot or free. A snapshot belongs to a cached page, and goes with it."""

    def __init__(self, backend: Backend, *, prefix_cache: bool) -> None:
        super().__init__(backend.info.page_count, backend.info.page_tokens, prefix_cache=prefix_cache)
        self.free_slots = list(range(backend.info.state_slots))
        self.snapshots: OrderedDict[int, int] = OrderedDict()  # the slot of a page, least recently used first
        self._backend = backend

    @property
    def available_slots(self) -> int:
        return len(self.free_slots) + len(self.snapshots)

    def reuse(self, table: PageTable, tokens: "array[int]", positions: int) -> int:
        found = self.following(table, tokens, positions)
        while found and found[-1] not in self.snapshots:
            found.pop()
        self._share(table, found)
        return table.shared * self._page_tokens

    def grow(self, table: PageTable, page_count: int) -> bool:
        before = len(table.pages)
        grown = super().grow(table, page_count)
        self.free_slots += [self.snapshots.pop(page) for page in table.pages[before:] if page in self.snapshots]
        return grown

    def restore(self, table: PageTable, slots: Slots | None) -> Slots:
        """Puts the state at the end of the table's shared start into these slots, or into two that it takes."""
        if not table.shared:
            return slots or (self._take_slot(), self._take_slot())
        self.snapshots.move_to_end(page := self._last_shared(table))
        source = self.snapshots[page]
        slots = slots or (self._take_slot(), self._take_slot())  # the snapshot's own, if there are no others
        if source != (target := self._slot_at_shared(table, slots)):
            self._backend.copy_state(source, target)
        return slots

    def keep(self, table: PageTable, slots: Slots, *, evict: bool) -> None:
        """Snapshots a state at the end of the table's shared start. One that may not evict is the first to go."""
        page = self._last_shared(table)
        if page not in self.snapshots:
            if not (self.available_slots if evict else self.free_slots):
                return
            self.free_slots.append(self._take_slot())  # where it stays if the copy fails
            self._backend.copy_state(self._slot_at_shared(table, slots), self.free_slots[-1])
            self.snapshots[page] = self.free_slots.pop()
            self.snapshots.move_to_end(page, last=False)
        if evict:
            self.snapshots.move_to_end(page)

    def _slot_at_shared(self, table: PageTable, slots: Slots) -> int:
        return slots[table.shared * self._page_tokens % 2]

    def _take_slot(self) -> int:
        return self.free_slots.pop() if self.free_slots else self.snapshots.popitem(last=False)[1]


class StateRoster(Roster):
    """A running task holds two slots beside its pages, and tasks take turns at those as they do at pages."""

    pool: StatePool

    def __init__(self, backend: Backend, *, prefix_cache: bool, max_running: int | None = None) -> None:
        super().__init__(backend.info, prefix_cache=prefix_cache, max_running=max_running)
        self.pool = StatePool(backend, prefix_cache=prefix_cache)
        self._backend = backend
        self._opening_tokens = backend.info.state_slots // _OPENING_SHARE * backend.info.prefill_tokens

    def remove(self, task: Task) -> None:
        self.pool.free_slots += task.slots or ()
        task.slots, task.computed = None, 0  # the answer's pages have no snapshot, so they are not worth caching
        super().remove(task)

    def reset(self) -> None:
        super().reset()
        self.pool = StatePool(self._backend, prefix_cache=self.pool.prefix_cache)
        for task in self.waiting:
            task.slots = None

    def reuse_cached(self, task: Task) -> None:
        before = task.computed
        super().reuse_cached(task)
        if task.slots and task.computed > before:
            self.pool.restore(task.table, task.slots)

    def stops(self, task: Task) -> list[int]:
        """Chunks end where later prompts will start: where this one leaves the cached pages, and near its end."""
        last = (len(task.tokens) - _UNSETTLED_TOKENS) // self._page_tokens * self._page_tokens
        if last <= task.computed or not self.pool.prefix_cache:
            return []
        fork = (task.table.shared + len(self.pool.following(task.table, task.tokens, last))) * self._page_tokens
        return [fork, last] if fork > task.computed else [last]

    def publish(self, task: Task, stops: list[int]) -> None:
        """Caches a chunk that was prefilled on the way to these stops. What follows the last is of no use to others."""
        if stops and task.slots:
            self.pool.publish(task.table, task.tokens, task.computed)
            if task.computed % self._page_tokens == 0:
                evict = task.computed in stops or task.computed <= self._opening_tokens
                self.pool.keep(task.table, task.slots, evict=evict)

    def _admit(self, task: Task) -> bool:
        if self.pool.available_slots < 2:
            if (victim := self._victim(0)) is None:
                return False
            self._preempt(victim)
        if admitted := super()._admit(task):
            task.slots = self.pool.restore(task.table, None)
        return admitted

    def _victim(self, wanted_pages: int) -> Task | None:
        """However little is wanted of it, it may have to recompute everything."""
        return super()._victim(self._page_count)
