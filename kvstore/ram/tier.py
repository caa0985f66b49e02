"""The LRU of resident records."""

import itertools
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum

from sortedcontainers import SortedDict

from kvstore.format.records import PARENT_PREFIX_BYTES, Record
from kvstore.matching.tree import neighbour_in
from kvstore.ram import memory
from kvstore.ram.arena import Arena, Slot, chunks
from kvstore.wire.limits import MIB

# Python's own memory for one entry, beyond its tokens and info.
_ENTRY_OVERHEAD_BYTES = 1600
# Bookkeeping up to this much comes out of the daemon's fixed allowance; the rest, out of the budget.
_FREE_OVERHEAD_BYTES = 16 * MIB
_IDLE_SEGMENT_SECONDS = 30.0


class State(Enum):
    UNWRITTEN = "queued for the SSD"
    WRITTEN = "also on the SSD"
    VOLATILE = "in RAM alone, and not queued"
    REMOVED = "gone, but for its leases"


@dataclass(slots=True, eq=False)
class Entry:
    record: Record
    path: bytes
    slot: Slot
    state: State
    used_at: int
    ticket: int = 0
    """Its place in the queue for the SSD."""
    leases: int = 0

    @property
    def overhead_bytes(self) -> int:
        return _ENTRY_OVERHEAD_BYTES + len(self.record.tokens) + len(self.record.info)


class RamTier:
    """A slot is never reused or moved while its entry is leased. Every method takes the lock."""

    def __init__(self, budget_bytes: int) -> None:
        self.changed = threading.Condition()
        self.budget_bytes = budget_bytes
        self.pressure_cap_bytes: int | None = None
        self.pinned: Container[bytes] = ()
        self.can_drop_unwritten = False
        """Set while the SSD takes no writes, so that RAM goes on working."""
        self.on_retire: Callable[[int], None] = lambda number: None
        self.arena = Arena()
        self.unwritten: dict[bytes, Entry] = {}
        self.unwritten_bytes = 0
        self.last_ticket = 0
        self.evictions = 0
        self.waiting = 0
        """Transfers that wait for room."""
        self._entries: OrderedDict[bytes, Entry] = OrderedDict()
        self._paths: SortedDict[bytes, bytes] = SortedDict()
        self._overhead_bytes = 0

    def __len__(self) -> int:
        return len(self._entries)

    def entry(self, key: bytes) -> Entry | None:
        return self._entries.get(key)

    def entries(self) -> list[Entry]:
        with self.changed:
            return list(self._entries.values())

    def find(self, key: bytes) -> Record | None:
        entry = self._entries.get(key)
        return entry.record if entry else None

    def neighbour(self, path: bytes, reverse: bool) -> tuple[bytes, bytes] | None:
        with self.changed:
            return neighbour_in(self._paths, path, reverse)

    @property
    def allowed_bytes(self) -> int:
        return min(self.budget_bytes, self.pressure_cap_bytes or self.budget_bytes)

    @property
    def limit_bytes(self) -> int:
        """What is left for payloads. It moves in steps, since memory goes back a segment at a time."""
        step = max(self.allowed_bytes // 16, 1)
        charged = -(-max(self._overhead_bytes - _FREE_OVERHEAD_BYTES, 0) // step) * step
        return self.allowed_bytes - charged

    def charge(self, num_bytes: int) -> None:
        """Counts memory that is held outside the tier, or stops counting it if negative."""
        with self.changed:
            self._overhead_bytes += num_bytes

    def reserve(self, size: int, own: Collection[bytes], for_write: bool) -> Slot | None:
        """A slot, evicting to make room. `own` are the keys of the prompt that it is for, in order."""
        with self.changed:
            if size > self.allowed_bytes:
                return None
            if for_write and self.unwritten and not self.can_drop_unwritten:
                # A quarter stays open to reads, however far the SSD is behind.
                queued = self.unwritten_bytes + max(len(self.unwritten) - 1000, 0) * _ENTRY_OVERHEAD_BYTES
                if queued + size > self.limit_bytes * 3 // 4:
                    return None
            return self._allocate(size, self._victims(own, patient=for_write))

    def room_may_come(self, size: int) -> bool:
        """Whether waiting can help a reservation: only leases and the writer free anything."""
        with self.changed:
            if size > self.allowed_bytes:
                return False
            if self.unwritten and not self.can_drop_unwritten:
                return True
            return (
                sum(entry.record.size for entry in self._entries.values() if not entry.leases) < self.arena.used_bytes
            )

    @contextmanager
    def waiting_for_room(self) -> Iterator[None]:
        with self.changed:
            self.waiting += 1
            self.changed.notify_all()
        try:
            yield
        finally:
            with self.changed:
                self.waiting -= 1

    def _allocate(self, size: int, victims: Iterator[Entry]) -> Slot | None:
        while True:
            if self.arena.used_bytes + size <= self.limit_bytes:
                slot = self.arena.allocate(size, self.limit_bytes)
                if slot is not None:
                    return slot
            if not self._evict_next(victims):
                return None

    def _evict_next(self, victims: Iterator[Entry]) -> bool:
        victim = next(victims, None)
        if victim and victim.state == State.WRITTEN:
            self._remove(victim)
            self.evictions += 1
        elif victim:
            self.evictions += len(self.drop([victim.record.key]))
        return victim is not None

    def _victims(self, own: Collection[bytes], patient: bool = False) -> Iterator[Entry]:
        """Least recently used first; then the prompt's own tail, if the SSD has it.

        If `patient`, it ends at a record that awaits the SSD: better to wait for that one than to evict
        what was used since. Otherwise a flood of puts would push out every prompt that is in use.
        """
        skipped = 0
        while batch := list(itertools.islice(self._entries.values(), skipped, skipped + 64)):
            for entry in batch:
                if entry.record.key not in own:
                    if self._is_evictable(entry):
                        yield entry
                    elif patient and entry.state == State.UNWRITTEN and not self.can_drop_unwritten:
                        return
                skipped += entry.state != State.REMOVED
        for key in reversed(list(own)):
            mine = self._entries.get(key)
            if mine and mine.state == State.WRITTEN and self._is_evictable(mine):
                yield mine

    def _is_evictable(self, entry: Entry) -> bool:
        if entry.leases or entry.state == State.REMOVED:
            return False
        if entry.record.key in self.pinned:
            return entry.state == State.WRITTEN and self.pressure_cap_bytes is not None
        return entry.state != State.UNWRITTEN or self.can_drop_unwritten

    def free(self, slot: Slot) -> None:
        with self.changed:
            self.arena.free(slot)
            self.changed.notify_all()

    def insert(self, record: Record, slot: Slot, state: State) -> Entry:
        """Takes over the slot. If the record is already resident, that one is kept and returned."""
        with self.changed:
            if entry := self._entries.get(record.key):
                self.free(slot)
                return entry
            entry = Entry(record, record.path, slot, State.VOLATILE, time.time_ns())
            self._entries[record.key] = entry
            self._paths[entry.path] = record.key
            self._overhead_bytes += entry.overhead_bytes
            self.set_state(entry, state)
            return entry

    def set_state(self, entry: Entry, state: State) -> None:
        with self.changed:
            if entry.state in (state, State.REMOVED):
                return
            if entry.state == State.UNWRITTEN:
                del self.unwritten[entry.record.key]
                self.unwritten_bytes -= entry.record.size
            if state == State.UNWRITTEN:
                self.last_ticket = entry.ticket = self.last_ticket + 1
                self.unwritten[entry.record.key] = entry
                self.unwritten_bytes += entry.record.size
            entry.state = state
            self.changed.notify_all()

    def lease(self, key: bytes) -> Entry | None:
        with self.changed:
            if entry := self._entries.get(key):
                entry.leases += 1
            return entry

    def release(self, entries: Iterable[Entry]) -> None:
        with self.changed:
            for entry in entries:
                entry.leases -= 1
                if not entry.leases and entry.state == State.REMOVED:
                    self.arena.free(entry.slot)
            self.changed.notify_all()

    def touch(self, keys: Sequence[bytes]) -> None:
        """Marks a prompt's records as used, tail first, so that each outlives what depends on it."""
        now = time.time_ns()
        with self.changed:
            for key in reversed(keys):
                if entry := self._entries.get(key):
                    self._entries.move_to_end(key)
                    entry.used_at = now

    def _remove(self, entry: Entry) -> None:
        del self._entries[entry.record.key], self._paths[entry.path]
        self._overhead_bytes -= entry.overhead_bytes
        self.set_state(entry, State.REMOVED)
        if not entry.leases:
            self.arena.free(entry.slot)

    def drop(self, keys: Iterable[bytes]) -> list[Record]:
        """Removes records that no tier keeps, with all that hangs from them. Returns those it held."""
        dropped = []
        pending = list(keys)
        with self.changed:
            while pending:
                key = pending.pop()
                prefix = key[:PARENT_PREFIX_BYTES]
                pending += [self._paths[path] for path in self._paths.irange(prefix, prefix + b"\xff")]
                if entry := self._entries.get(key):
                    self._remove(entry)
                    dropped.append(entry.record)
        return dropped

    def demote(self, keys: Iterable[bytes]) -> list[Record]:
        """Removes those of the records that the SSD has."""
        with self.changed:
            entries = [e for key in keys if (e := self._entries.get(key)) and e.state == State.WRITTEN]
            for entry in entries:
                self._remove(entry)
        return [entry.record for entry in entries]

    def demote_duplicate(self, entry: Entry) -> None:
        """Removes an entry whose key the SSD turns out to have from an earlier writer."""
        with self.changed:
            if entry.state != State.REMOVED:
                self._remove(entry)

    def fit(self, idle_seconds: float = _IDLE_SEGMENT_SECONDS) -> None:
        """Shrinks towards the limit as far as leases and the writer allow, and gives memory back."""
        with self.changed:
            victims = self._victims(())
            while self.arena.used_bytes > self.limit_bytes and self._evict_next(victims):
                pass
            draining = self.arena.drain_to(self.limit_bytes)
        for entry in reversed(self.entries()) if draining else ():
            if any(span.segment.draining for span in entry.slot):
                self._move(entry)
                self._retire(idle_seconds)
        self._retire(idle_seconds)

    def _move(self, entry: Entry) -> None:
        with self.changed:
            victims = self._victims(())
            while not entry.leases and entry.state != State.REMOVED:
                # Under pressure a copy would take memory just when there is none.
                if self.pressure_cap_bytes and self.demote([entry.record.key]):
                    return
                slot = self.arena.allocate(entry.record.size, self.limit_bytes, replacing=True)
                if slot is not None:
                    for target, source in zip(chunks(slot), chunks(entry.slot), strict=True):
                        target[:] = source
                    self.free(entry.slot)
                    entry.slot = slot
                    return
                if not self._evict_next(victims):
                    return

    def _retire(self, idle_seconds: float) -> None:
        with self.changed:
            retired = self.arena.retire_empty(idle_seconds)
            if retired:
                self.changed.notify_all()
        for segment in retired:
            memory.discard_pages(segment.mapping)
            self.on_retire(segment.number)

    def audit(self) -> list[str]:
        with self.changed:
            problems = []
            if sorted(entry.path for entry in self._entries.values()) != list(self._paths):
                problems.append("the RAM index disagrees with its entries")
            if sum(entry.record.size for entry in self._entries.values()) > self.arena.used_bytes:
                problems.append("RAM entries hold more than is allocated")
            for segment in self.arena.segments.values():
                if segment.used + sum(end - start for start, end in segment.holes) != segment.size:
                    problems.append(f"segment {segment.number} has lost track of its free space")
            return problems
