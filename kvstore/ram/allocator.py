"""The RAM tier's budget: who gets a slot, and what is evicted for it. The tier's lock guards it."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from kvstore.format.interfaces import Pinned
from kvstore.format.priority import PROBATION_SHARE, Priority
from kvstore.format.records import Record
from kvstore.matching.ghosts import Ghosts
from kvstore.ram.arena import Arena, Slot
from kvstore.ram.entries import ENTRY_OVERHEAD_BYTES, Durability, Entries, Entry
from kvstore.ram.lru import EvictionOrder
from kvstore.wire.limits import CHUNK_BYTES, MIB

# Bookkeeping up to this much comes out of the daemon's fixed allowance; the rest, out of the budget.
_FREE_OVERHEAD_BYTES = 16 * MIB
_FREE_QUEUED_RECORDS = 1000


@dataclass(eq=False)
class SlotRequest:
    """Asks for a slot, and says what may be evicted for it."""

    size: int
    since: int
    """The earliest stamp of the get or put that it is for. It evicts nothing newer that the SSD lacks."""
    will_be_queued: bool


class SlotAllocator:
    """Hands out slots within the RAM budget, and evicts to make room for them."""

    def __init__(self, entries: Entries, pinned: Pinned, ghosts: Ghosts, budget_bytes: int) -> None:
        self._entries, self._pinned, self._ghosts = entries, pinned, ghosts
        self.arena = Arena()
        self.budget_bytes = budget_bytes
        self.external_bytes = 0
        """Of the budget, for memory that is used outside the tier."""
        self.pressure_cap_bytes: int | None = None
        self.evictions = self.drops = 0
        self.busy_bytes = 0
        """In slots that are reserved or leased."""
        self.waiting: deque[SlotRequest] = deque()
        self.order = EvictionOrder(entries.by_key, self._is_evictable)
        self._passed_over: set[bytes] = set()
        """Pinned keys that have left the eviction order."""
        self._pin_version = (pinned.releases, False)

    @property
    def allowed_bytes(self) -> int:
        return min(self.budget_bytes, self.pressure_cap_bytes or self.budget_bytes)

    @property
    def limit_bytes(self) -> int:
        """Returns what is left for payloads. It moves in steps, since memory goes back a segment at a time."""
        step = max(self.allowed_bytes // 16, 1)
        charged = max(self._entries.overhead_bytes - _FREE_OVERHEAD_BYTES, 0)
        return max(self.allowed_bytes - self.external_bytes - -(-charged // step) * step, 0)

    # ---- Slots ----

    def _write_limit_bytes(self) -> int:
        """Returns how much may be queued for the SSD. A quarter stays open to reads, however far the SSD is behind."""
        return self.limit_bytes * 3 // 4

    def reserve(self, request: SlotRequest) -> Slot | None:
        """Returns a slot, evicting for it if need be, or None.

        Requests that wait are served in order, and before any other.
        """
        entries = self._entries
        if request.size > self.limit_bytes or (request.size and self.waiting and self.waiting[0] is not request):
            return None
        if request.will_be_queued and entries.queued:
            bookkeeping = max(len(entries.queued) - _FREE_QUEUED_RECORDS, 0) * ENTRY_OVERHEAD_BYTES
            if entries.queued_bytes + bookkeeping + request.size > self._write_limit_bytes():
                return None
        while (slot := self.allocate(request.size)) is None:
            victim = self.victim(request.since)
            if victim is None or self._should_wait(request, victim):
                return None
            self.evict(victim)
        self.busy_bytes += request.size
        return slot

    def allocate(self, size: int) -> Slot | None:
        """Returns a slot from the free space within the limit, or None. It evicts nothing."""
        fits = self.arena.used_bytes + size <= self.limit_bytes
        return self.arena.allocate(size, self.limit_bytes) if fits else None

    def may_come(self, request: SlotRequest) -> bool:
        """Returns True if waiting can help: only other transfers and the writer free anything."""
        could_fit = request.size <= self.limit_bytes // CHUNK_BYTES * CHUNK_BYTES
        is_behind_another = bool(self.waiting) and self.waiting[0] is not request
        return could_fit and bool(self._entries.queued or self.busy_bytes or is_behind_another)

    def _should_wait(self, request: SlotRequest, victim: Entry) -> bool:
        """Returns True if the request should wait for a queued record to be written and go in the victim's place.

        Otherwise a flood of puts would push out every prompt that is in use.
        """
        first_queued = next(iter(self._entries.queued), None)
        if (
            not (request.will_be_queued and first_queued)
            or victim.priority == Priority.STALE
            or victim.durability == Durability.DEFERRED
        ):
            return False
        if victim.priority > first_queued.priority and self._entries.queued_bytes > self.limit_bytes * PROBATION_SHARE:
            return True
        return first_queued.used_at < min(victim.used_at, request.since)

    # ---- Leases ----

    def lease(self, entry: Entry) -> Entry:
        """Keeps an entry's slot from being moved or reused until `release`, and returns the entry."""
        if not entry.leases:
            self.busy_bytes += entry.record.size
        entry.leases += 1
        return entry

    def release(self, entry: Entry) -> None:
        """Ends one lease. After the last the entry can be evicted, or is freed if it has been removed."""
        entry.leases -= 1
        if entry.leases:
            return
        self.busy_bytes -= entry.record.size
        if entry.durability == Durability.REMOVED:
            self.arena.free(entry.slot)
        else:
            self.order.offer(entry)

    def lease_for_moving(self, entry: Entry, size: int) -> Slot | None:
        """Leases an entry whose segment is being given back, and returns a slot to copy that much of it to."""
        while not entry.leases and entry.durability != Durability.REMOVED:
            if self.pressure_cap_bytes and entry.durability == Durability.WRITTEN:
                self.remove(entry)  # A copy would take memory just when there is none.
                return None
            target = self.arena.allocate(size, self.limit_bytes, replacing=True)
            if target is not None:
                self.lease(entry)
                return target
            if (victim := self.victim()) is None:
                return None
            self.evict(victim)
        return None

    # ---- Eviction ----

    def set_durability(self, entry: Entry, durability: Durability) -> None:
        """Changes an entry's durability, which may make it one that can be evicted."""
        self._entries.set_durability(entry, durability)
        if entry.durability != Durability.REMOVED:
            self.order.offer(entry)

    def _is_evictable(self, entry: Entry) -> bool:
        if entry.leases or entry.durability == Durability.QUEUED:
            return False
        if entry.record.key not in self._pinned:
            return True
        self._passed_over.add(entry.record.key)
        return entry.durability == Durability.WRITTEN and self.pressure_cap_bytes is not None

    def victim(self, since: float = math.inf) -> Entry | None:
        """Returns the next entry to evict, or None.

        It spares any that would be lost and was used since that stamp, which may be the head of the request's own
        prompt.
        """
        pin_version = (self._pinned.releases, self.pressure_cap_bytes is not None)
        if pin_version != self._pin_version:
            self._pin_version, passed_over, self._passed_over = pin_version, self._passed_over, set()
            for key in passed_over & self._entries.by_key.keys():
                self.order.offer(self._entries.by_key[key])
        return self.order.first(
            lambda entry: entry.used_at < since or entry.durability in (Durability.WRITTEN, Durability.DEFERRED),
            share_of_state=self._entries.recent_state_bytes / max(self.limit_bytes, 1),
        )

    def evict(self, entry: Entry) -> None:
        """Removes an entry to make room.

        One that is deferred and not stale is only queued, and can go once it is written.
        """
        if entry.durability == Durability.DEFERRED and entry.priority != Priority.STALE:
            self._entries.set_durability(entry, Durability.QUEUED)
        elif entry.durability == Durability.WRITTEN:
            self.remove(entry)
            self.evictions += 1
        else:
            dropped = self.drop([entry.record.key])
            self._ghosts.add(dropped)
            self.evictions += len(dropped)

    def evict_to_limit(self, max_entries: int) -> bool:
        """Evicts up to that many entries while the tier is over its limit, and returns True if there may be more."""
        for _ in range(max_entries):
            victim = self.victim() if self.arena.used_bytes > self.limit_bytes else None
            if victim is None:
                return False
            self.evict(victim)
        return True

    def remove(self, entry: Entry) -> None:
        """Removes one entry and none of its children. A leased slot is freed at its last release."""
        self._entries.remove(entry)
        self._passed_over.discard(entry.record.key)
        if not entry.leases:
            self.arena.free(entry.slot)

    def drop(self, keys: Iterable[bytes]) -> list[Record]:
        """Removes records that no tier keeps, with all that hangs from them. Returns those that were here."""
        self.drops += 1
        dropped = []
        pending = list(keys)
        while pending:
            key = pending.pop()
            pending += self._entries.children(key)
            if entry := self._entries.by_key.get(key):
                self.remove(entry)
                dropped.append(entry.record)
        return dropped

    def audit(self) -> list[str]:
        """Returns the inconsistencies in and between the arena and the entries."""
        problems = [*self.arena.audit(), *self._entries.audit()]
        if sum(entry.record.size for entry in self._entries.by_key.values()) > self.arena.used_bytes:
            problems.append("RAM entries hold more than is allocated")
        return problems
