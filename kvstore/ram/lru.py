"""Which entry leaves RAM next. The RAM tier's lock guards it."""

import heapq
import itertools
from collections.abc import Callable, Mapping

from kvstore.format.priority import Priority, Probation
from kvstore.ram.entries import Entry

_SLACK_ITEMS = 1024
_SHARE_FOR_RECENT_STATE = 0.5

_HeapItem = tuple[int, int, bytes]
"""An entry's stamp, place and key."""


class EvictionOrder:
    """Orders entries by last use, in heaps that are kept up lazily: one for each priority, and one for recent state.

    A use only changes the entry's stamp; its item is put right when it comes to the top. An entry that cannot
    be evicted leaves its heap when it is met, and is offered again when that changes. So no search passes
    over the same leased, queued or pinned entry twice.
    """

    def __init__(self, entries: Mapping[bytes, Entry], is_evictable: Callable[[Entry], bool]) -> None:
        self._entries, self._is_evictable = entries, is_evictable
        self._heaps: dict[Priority, list[_HeapItem]] = {priority: [] for priority in Priority}
        self._recent_state: list[_HeapItem] = []
        self._places = itertools.count(1)
        self.probation = Probation()

    def offer(self, entry: Entry) -> None:
        """Puts an entry in its heap, unless it is there."""
        if entry.place_in_order:
            return
        entry.place_in_order = next(self._places)
        heap = self._recent_state if entry.is_recent_state else self._heaps[entry.priority]
        heapq.heappush(heap, (entry.used_at, entry.place_in_order, entry.record.key))
        if len(heap) > 2 * len(self._entries) + _SLACK_ITEMS:
            heap[:] = filter(self._entry_of, heap)
            heapq.heapify(heap)

    def set_priority(self, entry: Entry, priority: Priority) -> None:
        """Moves an entry to the heap of that priority."""
        if priority != entry.priority:
            entry.priority, entry.place_in_order = priority, 0
        self.offer(entry)

    def _entry_of(self, item: _HeapItem) -> Entry | None:
        """Returns an item's entry, or None if that has been removed or has moved to another heap."""
        _, place, key = item
        entry = self._entries.get(key)
        return entry if entry and entry.place_in_order == place else None

    def _oldest_in(self, heap: list[_HeapItem]) -> Entry | None:
        while heap:
            stamp, place, key = heap[0]
            entry = self._entry_of(heap[0])
            if entry is None:
                heapq.heappop(heap)
            elif not self._is_evictable(entry):
                heapq.heappop(heap)
                entry.place_in_order = 0
            elif stamp != entry.used_at:
                heapq.heapreplace(heap, (entry.used_at, place, key))
            else:
                return entry
        return None

    def first(self, may_go: Callable[[Entry], bool], share_of_state: float) -> Entry | None:
        """Returns the next entry to evict, or None. Recent state goes last, unless it is past its share of the tier."""
        firsts = {priority: self._oldest_in(heap) for priority, heap in self._heaps.items()}
        oldest = {priority: entry for priority, entry in firsts.items() if entry and may_go(entry)}
        if Priority.STALE not in oldest and (state := self._oldest_in(self._recent_state)) and may_go(state):
            share = _SHARE_FOR_RECENT_STATE if state.priority == Priority.REUSED else _SHARE_FOR_RECENT_STATE / 2
            if share_of_state > share or not oldest:
                return state
        if not oldest:
            return None
        return oldest[self.probation.first_to_go({priority: entry.used_at for priority, entry in oldest.items()})]
