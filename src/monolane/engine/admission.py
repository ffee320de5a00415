"""Which tasks hold memory and which wait for it.

A task is admitted with pages for the tokens that it has, so it can always make one more. When memory is short, tasks
take turns at it: one that has decoded for a while is preempted, and later recomputes what was evicted.
"""

import time

from monolane.backends.protocol import Backend
from monolane.engine.task import Task
from monolane.memory.manager import Allocation, MemoryManager
from monolane.memory.states import StatePool

# A run that must evict for its pages, or shares the device, gets room for so many tokens: one restart in a second or
# so. The share keeps it from emptying a small cache for an answer that may well be short.
_LOOKAHEAD_TOKENS = 2048
_LOOKAHEAD_SHARE = 8
# A task cannot be preempted until it has decoded so many tokens, and one more for every so many that it would have to
# prefill again. Prefill is that much faster at least, so recomputing takes less time than decoding.
_PROTECTED_TOKENS = 32
_PREFILL_SPEEDUP = 16
_MAX_OVERTAKES = 32  # so many newcomers may pass a task that waits for pages; the rest queue, or it could starve


class Admission:
    def __init__(self, backend: Backend, *, prefix_cache: bool, max_running: int | None = None) -> None:
        self.running: list[Task] = []  # whose turn is next comes first
        self.waiting: list[Task] = []
        self.preemptions = 0
        self._backend = backend
        self._prefix_cache = prefix_cache
        self._max_running = max_running
        self._overtakes = 0
        self.reset()

    def reset(self) -> None:
        """Forgets every page, for when the accounts cannot be trusted. All tasks wait again."""
        backend, info = self._backend, self._backend.info
        states = StatePool(info.capacity.state_slots, lambda *slots: backend.copy_state(*slots))
        self.memory = MemoryManager(info.capacity, info.prefill_tokens, states, prefix_cache=self._prefix_cache)
        self.running, self.waiting = [], self.running + self.waiting
        for task in self.waiting:
            task.memory = Allocation(self.memory, task.tokens, task.request.cache_salt)

    def add(self, task: Task) -> None:
        """A newcomer that fits starts at once, even if a larger task is waiting."""
        task.memory = Allocation(self.memory, task.tokens, task.request.cache_salt)
        self.waiting.append(task)
        if len(self.waiting) == 1:
            self.admit_waiting()
        elif self._overtakes < _MAX_OVERTAKES and self._admit(task):
            self._overtakes += 1

    def admit_waiting(self) -> None:
        while self.waiting and self._admit(self.waiting[0]):
            self._overtakes = 0

    def remove(self, task: Task) -> None:
        """Releases the task's memory, and leaves its full pages in the prefix cache unless it failed."""
        task.memory.release(cache=not (task.last_update and task.last_update.error))
        (self.running if task in self.running else self.waiting).remove(task)

    def take_turn(self, task: Task) -> None:
        self.running.remove(task)
        self.running.append(task)

    def reserve(self, task: Task) -> bool:
        """Gives the task room for its next chunk or token, or sends it to wait for that."""
        if not (reserved := task.memory.reserve()):
            self._preempt(task)
        return reserved

    def look_ahead(self, tasks: list[Task]) -> None:
        """Adds room for one run: for a lone task's whole answer if free pages allow, and otherwise for a part."""
        alone = len(self.running) == 1 and not self.waiting
        most_pages = {}
        for pool in self.memory.pools.values():
            wanted = sum(table.pages_for(_LOOKAHEAD_TOKENS) for table in tasks[0].memory.tables if table.pool is pool)
            most = max(min(wanted, pool.page_count // _LOOKAHEAD_SHARE), pool.free if alone else 0)
            most_pages[pool] = min(most, pool.available // len(tasks))
        for task in tasks:
            task.memory.extend(task.memory.computed + task.remaining, most_pages)

    def _admit(self, task: Task) -> bool:
        if len(self.running) == self._max_running:
            return False
        task.reuse_cached()
        while not task.memory.reserve():
            victim = self._victim(task.memory.missing_tokens)
            if victim is None:
                task.memory.release()
                if not task.generated:
                    task.cached_tokens = 0
                return False
            self._preempt(victim)
        task.admitted_tokens = len(task.tokens)
        if task.queued_s is None:
            task.queued_s = time.perf_counter() - task.submitted_s
        self.waiting.remove(task)
        self.running.append(task)
        return True

    def _victim(self, wanted_tokens: int) -> Task | None:
        """The task that is furthest past its protection.

        It loses only the pages that are taken if the prefix cache keeps the rest, and it has no state to lose as well.
        """

        def unprotected_tokens(task: Task) -> int:
            computed = task.memory.computed
            lost = min(computed, wanted_tokens) if self._prefix_cache and not task.memory.slots else computed
            return len(task.tokens) - task.admitted_tokens - _PROTECTED_TOKENS - lost // _PREFILL_SPEEDUP

        unprotected = (task for task in self.running if unprotected_tokens(task) >= 0)
        return max(unprotected, key=unprotected_tokens, default=None)

    def _preempt(self, task: Task) -> None:
        self.preemptions += 1
        self.remove(task)
        self.waiting.append(task)
