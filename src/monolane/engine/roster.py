"""Which tasks hold pages and which wait for them.

A task is admitted with pages for the tokens that it has, so it can always make one more. When the pool is short, tasks
take turns at memory: one that has decoded for a while gives its pages up, and later recomputes what was evicted.
"""

import time

from monolane.backends.protocol import BackendInfo
from monolane.engine.pages import PagePool, PageTable
from monolane.engine.task import Task

# A run that must evict for its pages, or shares the device, gets room for so many tokens: one restart in a second or
# so. The share keeps it from emptying a small cache for an answer that may well be short.
_INSTALMENT_TOKENS = 2048
_INSTALMENT_SHARE = 8
# A task keeps its pages until it has decoded so many tokens, and one more for every so many that it would have to
# prefill again. Prefill is that much faster at least, so recomputing takes less time than decoding.
_TENURE_TOKENS = 32
_PREFILL_SPEEDUP = 16
_MAX_OVERTAKES = 32  # so many newcomers may pass a task that waits for pages; the rest queue, or it could starve


class Roster:
    def __init__(self, info: BackendInfo, *, prefix_cache: bool, max_running: int | None = None) -> None:
        self.pool = PagePool(info.page_count, info.page_tokens, prefix_cache=prefix_cache)
        self.running: list[Task] = []  # whose turn is next comes first
        self.waiting: list[Task] = []
        self.preemptions = 0
        self._max_running = max_running
        self._page_count = info.page_count
        self._page_tokens = info.page_tokens
        self._instalment_pages = min(self.pool.pages_for(_INSTALMENT_TOKENS), info.page_count // _INSTALMENT_SHARE)
        self._overtakes = 0

    def add(self, task: Task) -> None:
        """A newcomer that fits starts at once, even if a larger task is waiting."""
        self.waiting.append(task)
        if len(self.waiting) == 1:
            self.admit_waiting()
        elif self._overtakes < _MAX_OVERTAKES and not self._full and self._admit(task):
            self._overtakes += 1

    def admit_waiting(self) -> None:
        while self.waiting and not self._full and self._admit(self.waiting[0]):
            self._overtakes = 0

    def remove(self, task: Task) -> None:
        """Releases the task's pages, and leaves the full ones in the prefix cache unless it failed."""
        if not (task.last_update and task.last_update.error):
            self.pool.publish(task.table, task.tokens, task.computed)
        self.pool.shrink(task.table, 0)
        task.computed = 0
        (self.running if task in self.running else self.waiting).remove(task)

    def reset(self) -> None:
        """Forgets every page, for when the accounts cannot be trusted. All tasks wait again."""
        self.pool = PagePool(self._page_count, self._page_tokens, prefix_cache=self.pool.prefix_cache)
        self.running, self.waiting = [], self.running + self.waiting
        for task in self.waiting:
            task.table, task.computed = PageTable(salt=task.table.salt), 0

    def take_turn(self, task: Task) -> None:
        self.running.remove(task)
        self.running.append(task)

    def reuse_cached(self, task: Task) -> None:
        """Skips what the prefix cache has, unless those positions are still to be scored."""
        if task.scores is None:
            skipped = max(0, self.pool.reuse(task.table, task.tokens, len(task.tokens) - 1) - task.computed)
            task.computed += skipped
            if not task.generated:
                task.cached_tokens += skipped

    def secure_next_token(self, task: Task) -> bool:
        """Gives the task room for one more token, or sends it to wait for that."""
        if self.pool.grow(task.table, self.pool.pages_for(len(task.tokens))):
            return True
        self._preempt(task)
        return False

    def lend(self, tasks: list[Task]) -> None:
        """Adds room for one run: to a lone task for its whole answer if free pages allow, else an instalment."""
        alone = len(self.running) == 1 and not self.waiting
        most = max(self._instalment_pages, self.pool.free if alone else 0)
        most = min(most, self.pool.available // len(tasks))
        for task in tasks:
            whole = self.pool.pages_for(task.computed + task.remaining)
            self.pool.grow(task.table, min(whole, len(task.table.pages) + most))

    def take_back(self, task: Task) -> None:
        """Between runs nobody holds spare pages, so a newcomer never evicts or waits while some lie unused."""
        self.pool.shrink(task.table, self.pool.pages_for(len(task.tokens)))

    @property
    def _full(self) -> bool:
        return len(self.running) == self._max_running

    def _admit(self, task: Task) -> bool:
        self.reuse_cached(task)
        needed = self.pool.pages_for(len(task.tokens))
        while not self.pool.grow(task.table, needed):
            victim = self._victim(needed - len(task.table.pages))
            if victim is None:
                self.pool.shrink(task.table, 0)
                task.computed = 0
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

    def _victim(self, wanted_pages: int) -> Task | None:
        """The task that is furthest past its tenure. With the prefix cache, it loses only the pages that are taken."""

        def overstay_tokens(task: Task) -> int:
            lost = min(task.computed, wanted_pages * self._page_tokens) if self.pool.prefix_cache else task.computed
            return len(task.tokens) - task.admitted_tokens - _TENURE_TOKENS - lost // _PREFILL_SPEEDUP

        return max((task for task in self.running if overstay_tokens(task) >= 0), key=overstay_tokens, default=None)

    def _preempt(self, task: Task) -> None:
        self.preemptions += 1
        self.remove(task)
        self.waiting.append(task)
