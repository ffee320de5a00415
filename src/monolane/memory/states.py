"""The slots of recurrent state: those of running sequences, and the snapshots from which later prompts resume."""

from collections import OrderedDict
from collections.abc import Callable

from monolane.jobs import Slots


class StatePool:
    """Each slot is a running sequence's, a snapshot or free. A snapshot has the key of the page that it ends."""

    def __init__(self, slot_count: int, copy: Callable[[int, int], None]) -> None:
        self.free_slots = list(range(slot_count))
        self.snapshots: OrderedDict[bytes, int] = OrderedDict()  # least recently used first
        self._copy = copy

    @property
    def available(self) -> int:
        return len(self.free_slots) + len(self.snapshots)

    def take(self) -> int:
        return self.free_slots.pop() if self.free_slots else self.snapshots.popitem(last=False)[1]

    def restore(self, key: bytes, position: int, slots: Slots | None) -> Slots:
        """Puts the snapshot of the state at this position into these slots, or into two that it takes."""
        self.snapshots.move_to_end(key)
        source = self.snapshots[key]
        slots = slots or (self.take(), self.take())  # the snapshot's own, if there are no others
        if source != slots[position % 2]:
            self._copy(source, slots[position % 2])
        return slots

    def keep(self, key: bytes, slot: int, *, evict: bool) -> None:
        """Takes a snapshot of this slot. One that may not evict another is also the first to go."""
        if key not in self.snapshots:
            if not (self.available if evict else self.free_slots):
                return
            self.free_slots.append(self.take())  # where it stays if the copy fails
            self._copy(slot, self.free_slots[-1])
            self.snapshots[key] = self.free_slots.pop()
            self.snapshots.move_to_end(key, last=False)
        if evict:
            self.snapshots.move_to_end(key)

    def forget(self, key: bytes) -> None:
        """A snapshot is of no use without its page."""
        if key in self.snapshots:
            self.free_slots.append(self.snapshots.pop(key))
