"""Which entry leaves RAM next. The RAM tier's lock guards it."""

import heapq
import itertools
from collections.abc import Callable, Mapping

from kvstore.ram.entries import Entry

_SLACK_ITEMS = 1024


class EvictionOrder:
    """A heap by last use, kept up lazily.

    A use only changes the entry's stamp; its item is put right when it comes to the top. An entry that cannot
    be evicted leaves the heap when it is met, and is offered again when that changes. So no search passes
    over the same leased, queued or pinned entry twice.
    """

    def __init__(self, entries: Mapping[bytes, Entry], is_evictable: Callable[[Entry], bool]) -> None:
        self._entries, self._is_evictable = entries, is_evictable
        self._heap: list[tuple[int, int, bytes]] = []
        self._places = itertools.count(1)

    def offer(self, entry: Entry) -> None:
        if entry.place_in_order:
            return
        entry.place_in_order = next(self._places)
        heapq.heappush(self._heap, (entry.used_at, entry.place_in_order, entry.record.key))
        if len(self._heap) > 2 * len(self._entries) + _SLACK_ITEMS:
            self._heap = [item for item in self._heap if self._entry_of(item)]
            heapq.heapify(self._heap)

    def _entry_of(self, item: tuple[int, int, bytes]) -> Entry | None:
        """None if the entry has been removed."""
        _, place, key = item
        entry = self._entries.get(key)
        return entry if entry and entry.place_in_order == place else None

    def oldest(self) -> Entry | None:
        while self._heap:
            stamp, place, key = self._heap[0]
            entry = self._entry_of(self._heap[0])
            if entry is None:
                heapq.heappop(self._heap)
            elif not self._is_evictable(entry):
                heapq.heappop(self._heap)
                entry.place_in_order = 0
            elif stamp != entry.used_at:
                heapq.heapreplace(self._heap, (entry.used_at, place, key))
            else:
                return entry
        return None
