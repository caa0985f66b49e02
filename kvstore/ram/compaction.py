"""Gives the RAM tier's memory back to the system.

On macOS a shared page is sure to be freed only when every process has unmapped its whole segment. So what is
left in a segment is moved out, and the segment is retired.
"""

import threading
from collections.abc import Callable

from kvstore.ram import memory
from kvstore.ram.allocator import SlotAllocator
from kvstore.ram.arena import Segment, Span, chunks
from kvstore.ram.entries import Entries, Entry

_ENTRIES_PER_LOCK = 256


class Compactor:
    """Evicts down to the limit, empties the segments that are too many or too sparse, and retires them.

    `changed` is the RAM tier's lock. `_running` is taken before it, and is held until the pages have been given back.
    """

    def __init__(self, changed: threading.Condition, entries: Entries, allocator: SlotAllocator) -> None:
        self._changed, self._entries, self._allocator, self._arena = changed, entries, allocator, allocator.arena
        self._running = threading.Lock()
        self.on_retire: list[Callable[[int], None]] = []

    def run(self, idle_seconds: float) -> None:
        """Does all that leases and the writer allow. Within the limit, it touches only segments that have lain idle."""
        with self._running:
            while self._evict_some():
                pass
            for entry in self._entries_to_move(idle_seconds):
                self._move(entry)
                self._retire_empty(idle_seconds)
            self._retire_empty(idle_seconds)

    def retire_all_empty(self) -> None:
        """Retires the segments that hold nothing, however recently they were used."""
        with self._running:
            self._retire_empty(idle_seconds=0)

    def _evict_some(self) -> bool:
        with self._changed:
            return self._allocator.evict_to_limit(_ENTRIES_PER_LOCK)

    def _entries_to_move(self, idle_seconds: float) -> list[Entry]:
        """Chooses the segments to drain, and returns the entries in them, the latest used first."""
        with self._changed:
            self._arena.drain_sparse(self._allocator.limit_bytes, idle_seconds)
            is_draining = self._arena.drain_to(self._allocator.limit_bytes)
            entries = list(self._entries.by_key.values()) if is_draining else []
        to_move = [entry for entry in entries if any(span.segment.draining for span in entry.slot)]
        return sorted(to_move, key=lambda entry: -entry.used_at)

    def _move(self, entry: Entry) -> None:
        """Copies those of an entry's spans that lie in draining segments. Moving the others would leave new holes."""
        for span in [span for span in entry.slot if span.segment.draining]:
            if not self._move_span(entry, span):
                return

    def _move_span(self, entry: Entry, span: Span) -> bool:
        with self._changed:
            target = self._allocator.lease_for_moving(entry, span.size)
        if target is None:
            return False
        for into, source in zip(chunks(target), chunks((span,)), strict=True):
            into[:] = source
        with self._changed:
            has_moved = entry.leases == 1  # Or else a reader has come, and the next tick tries again.
            if has_moved:
                index = entry.slot.index(span)
                entry.slot = (*entry.slot[:index], *target, *entry.slot[index + 1 :])
            self._arena.free((span,) if has_moved else target)
            self._allocator.release(entry)
            self._changed.notify_all()
        return has_moved

    def _retire_empty(self, idle_seconds: float) -> None:
        with self._changed:
            retired = self._arena.retire_empty(idle_seconds)
            if retired:
                self._changed.notify_all()
        for segment in retired:
            self.retire(segment)

    def retire(self, segment: Segment) -> None:
        """Has every client unmap a segment. The daemon's own mapping goes with the last reference to it."""
        memory.discard_pages(segment.mapping)
        for listener in self.on_retire:
            listener(segment.number)
