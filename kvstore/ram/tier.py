"""The RAM tier, as the rest of the store sees it."""

import dataclasses
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from kvstore.format.interfaces import Pinned
from kvstore.format.priority import LastUse, Priority
from kvstore.format.records import Kind, Record
from kvstore.format.totals import ChangedChains, Totals
from kvstore.matching.ghosts import Ghosts
from kvstore.matching.tree import neighbour_in
from kvstore.ram.allocator import SlotAllocator, SlotRequest
from kvstore.ram.arena import Slot
from kvstore.ram.compaction import Compactor
from kvstore.ram.entries import Durability, Entries, Entry
from kvstore.ram.staging import Staging
from kvstore.ram.write_queue import WriteQueue

_IDLE_SEGMENT_SECONDS = 2.0


class RamUsage(NamedTuple):
    """Gives the RAM tier's limits, fill and queues at one moment."""

    budget_bytes: int
    allowed_bytes: int
    """Less than the budget under memory pressure."""
    limit_bytes: int
    """What is left of that for payloads."""
    used_bytes: int
    mapped_bytes: int
    queued_bytes: int
    records: int
    queued_records: int
    waiting_requests: int
    evictions: int
    is_under_pressure: bool


class RamTier:
    """Keeps records in shared memory, and evicts them by priority and last use. Each has its parent here or on the SSD.

    `_changed` guards the entries and the room, and is signalled when a slot may have become free. Nothing is
    read, written or copied under it, and no lock of another tier is taken. A leased entry's slot is never
    reused or moved.
    """

    def __init__(self, budget_bytes: int, pinned: Pinned, changed_chains: ChangedChains, ghosts: Ghosts) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._entries = Entries(changed_chains)
        self._allocator = SlotAllocator(self._entries, pinned, ghosts, budget_bytes)
        self._compactor = Compactor(self._changed, self._entries, self._allocator)
        self._superseded: set[bytes] = set()
        self.queue = WriteQueue(self._changed, self._entries, self._allocator)
        self.staging = Staging(self._allocator.arena.new_segment, self._compactor.retire)
        self.ssd_removals = 0
        """How often the SSD has reported removals. See `insert`."""

    @property
    def removals(self) -> int:
        """Returns a count that goes up whenever either tier may have lost a record."""
        return self.ssd_removals + self._allocator.drops

    def on_retire(self, listener: Callable[[int], None]) -> None:
        """Adds a listener, which gets the number of each segment that clients must unmap."""
        self._compactor.on_retire.append(listener)

    # ---- Looking ----

    def entry(self, key: bytes) -> Entry | None:
        """Returns the entry of that key, or None. It takes no lock and no lease."""
        return self._entries.by_key.get(key)

    def entries(self) -> list[Entry]:
        """Returns a snapshot of all entries, and takes no lease on them."""
        with self._changed:
            return list(self._entries.by_key.values())

    def find(self, key: bytes) -> Record | None:
        """Returns the record of that key, or None."""
        entry = self._entries.by_key.get(key)
        return entry.record if entry else None

    def neighbour(self, path: bytes, reverse: bool) -> tuple[bytes, bytes] | None:
        """Returns the path and key that sort next after `path`, or next before it."""
        with self._changed:
            return neighbour_in(self._entries.paths, path, reverse)

    def chain_totals(self, root: bytes) -> Totals:
        """Returns a copy of one chain's totals. `bytes` and `tokens` are those that the SSD lacks."""
        with self._changed:
            return dataclasses.replace(self._entries.chains.get(root, Totals()))

    def usage(self) -> RamUsage:
        """Returns the limits, the fill and the queues, all read under one lock."""
        with self._changed:
            allocator, entries = self._allocator, self._entries
            return RamUsage(
                budget_bytes=allocator.budget_bytes,
                allowed_bytes=allocator.allowed_bytes,
                limit_bytes=allocator.limit_bytes,
                used_bytes=allocator.arena.used_bytes,
                mapped_bytes=allocator.arena.mapped_bytes,
                queued_bytes=entries.queued_bytes,
                records=len(entries.by_key),
                queued_records=len(entries.queued),
                waiting_requests=len(allocator.waiting),
                evictions=allocator.evictions,
                is_under_pressure=allocator.pressure_cap_bytes is not None,
            )

    # ---- Slots ----

    def reserve(self, request: SlotRequest, timeout: float = 0) -> Slot | None:
        """Returns a slot, evicting for it if need be, or None.

        The caller gives the slot to `insert` or to `free`. To wait, the request must be `in_queue`.
        """
        with self._changed:
            slot = self._allocator.reserve(request)
            if slot is None and timeout and self._allocator.may_come(request):
                self._changed.wait(timeout)
                slot = self._allocator.reserve(request)
            return slot

    def reserve_free(self, size: int) -> Slot | None:
        """Returns a slot from the free space, or None.

        It evicts nothing, and takes nothing under memory pressure or ahead of a request.
        """
        with self._changed:
            allocator = self._allocator
            slot = None if allocator.waiting or allocator.pressure_cap_bytes else allocator.allocate(size)
            allocator.busy_bytes += size if slot else 0
            return slot

    def room_may_come(self, request: SlotRequest) -> bool:
        """Returns True if waiting could get the request a slot."""
        with self._changed:
            return self._allocator.may_come(request)

    @contextmanager
    def in_queue(self, request: SlotRequest) -> Iterator[None]:
        """Keeps a request's place among those that wait for a slot, until the body ends."""
        with self._changed:
            self._allocator.waiting.append(request)
        try:
            yield
        finally:
            with self._changed:
                self._allocator.waiting.remove(request)
                self._changed.notify_all()

    def free(self, slot: Slot) -> None:
        """Gives back a slot that was reserved and not inserted."""
        with self._changed:
            self._allocator.arena.free(slot)
            self._allocator.busy_bytes -= sum(span.size for span in slot)
            self._changed.notify_all()

    def insert(
        self, record: Record, slot: Slot, durability: Durability, use: LastUse, vouched_at: int | None
    ) -> Entry | None:
        """Adds a record in a reserved slot, and returns its entry, leased.

        If the key is here already, that entry is kept.

        A WRITTEN record must be on the SSD, and any other must have its parent there or here. The SSD is not asked
        under this lock. The caller reads `ssd_removals`, asks, and gives that count as `vouched_at`. The result
        is None, and the slot still the caller's, if the count has moved on or nothing vouches for the record.
        """
        with self._changed:
            entries, allocator = self._entries, self._allocator
            entry = entries.by_key.get(record.key)
            has_parent = record.kind == Kind.ROOT or record.parent in entries.by_key
            if (
                entry is None
                and vouched_at != self.ssd_removals
                and (durability == Durability.WRITTEN or not has_parent)
            ):
                return None
            allocator.busy_bytes -= record.size
            if entry:
                allocator.arena.free(slot)
            else:
                entry = Entry(
                    record,
                    record.path,
                    slot,
                    use.stamp,
                    priority=use.priority,
                    is_written_back=durability == Durability.DEFERRED,
                )
                entries.add(entry, durability)
                entries.set_recent(entry, durability == Durability.DEFERRED)
                allocator.order.probation.note_arrival(
                    use.stamp, record.size + entry.overhead_bytes, allocator.limit_bytes
                )
            return self._allocator.lease(entry)

    def lease(self, key: bytes) -> Entry | None:
        """Returns the entry of that key, or None. Its slot stays as it is until `release`."""
        with self._changed:
            entry = self._entries.by_key.get(key)
            return self._allocator.lease(entry) if entry else None

    def release(self, entries: Iterable[Entry]) -> None:
        """Ends one lease on each entry, and wakes the requests that wait for room."""
        with self._changed:
            for entry in entries:
                self._allocator.release(entry)
            self._changed.notify_all()

    def touch(self, uses: Mapping[bytes, LastUse]) -> None:
        """Records a use of some records of one chain. It never lowers their priority."""
        with self._changed:
            latest = None
            for key, (stamp, priority) in uses.items():
                if entry := self._entries.by_key.get(key):
                    entry.used_at = max(entry.used_at, stamp)
                    self._allocator.order.set_priority(entry, max(entry.priority, priority))
                    latest = entry if latest is None or entry.used_at > latest.used_at else latest
            if latest:
                self._entries.note_use(latest)

    def update_record(self, record: Record) -> None:
        """Replaces the description of a checkpoint that has been given another role."""
        with self._changed:
            if (entry := self._entries.by_key.get(record.key)) and entry.record.describes_same_payload(record):
                self._entries.overhead_bytes += len(record.info) - len(entry.record.info)
                entry.record = dataclasses.replace(entry.record, info=record.info)

    def renew(self, key: bytes, stamp: int) -> None:
        """Makes a record that has been put again count as created at that stamp."""
        with self._changed:
            if entry := self._entries.by_key.get(key):
                entry.record = dataclasses.replace(entry.record, created=stamp)

    # ---- Windows and state that are written back ----

    def _resident(self, keys: Iterable[bytes]) -> list[Entry]:
        return [entry for key in keys if (entry := self._entries.by_key.get(key))]

    def defer(self, keys: Iterable[bytes], is_needed: bool) -> None:
        """Sets whether those of the records that are in RAM alone must be written before they leave."""
        with self._changed:
            for entry in self._resident(keys):
                if entry.durability in (Durability.SPARE, Durability.DEFERRED):
                    self._allocator.set_durability(entry, Durability.DEFERRED if is_needed else Durability.SPARE)

    def write_back(self, keys: Iterable[bytes]) -> None:
        """Queues those that are in RAM alone. Unlike `requeue`, it brings back no rows that the SSD has evicted."""
        with self._changed:
            for entry in self._resident(keys):
                if entry.durability in (Durability.DEFERRED, Durability.SPARE):
                    self._allocator.set_durability(entry, Durability.QUEUED)

    def set_recent(self, keys: Iterable[bytes], is_recent: bool) -> None:
        """Sets whether records are a running conversation's state, which goes last while only RAM has it."""
        with self._changed:
            for entry in self._resident(keys):
                self._entries.set_recent(
                    entry, is_recent and entry.durability in (Durability.SPARE, Durability.DEFERRED)
                )
                self._allocator.order.offer(entry)
                if not is_recent and entry.is_superseded:
                    self._superseded.add(entry.record.key)

    def set_stale(self, keys: Iterable[bytes]) -> None:
        """Gives records the lowest priority, so that they are evicted first."""
        with self._changed:
            for entry in self._resident(keys):
                self._entries.set_recent(entry, False)
                self._allocator.order.set_priority(entry, Priority.STALE)
                if entry.is_superseded:
                    self._superseded.add(entry.record.key)

    def superseded(self, only_stale: bool) -> list[Record]:
        """Returns the windows and state that their conversations have left behind."""
        with self._changed:
            entries = (entry for entry in self._resident(self._superseded) if entry.is_superseded)
            records = [entry.record for entry in entries if entry.priority == Priority.STALE or not only_stale]
            self._superseded = {record.key for record in records}
            return records

    def remove_superseded(self, keys: Iterable[bytes]) -> None:
        """Removes those of the records that are still superseded. Nothing hangs from them."""
        with self._changed:
            for entry in self._resident(keys):
                if entry.is_superseded:
                    self._allocator.remove(entry)
            self._changed.notify_all()

    # ---- Removing ----

    def left_the_ssd(self, keys: Iterable[bytes], durability: Durability, may_return: bool = False) -> None:
        """Gives that durability to the copies here of records that the SSD no longer has.

        What hangs from any other of the records is dropped.
        """
        with self._changed:
            self.ssd_removals += 1
            for key in keys:
                entry = self._entries.by_key.get(key)
                if entry is None:
                    self._allocator.drop([key])
                elif entry.durability == Durability.WRITTEN:
                    entry.was_written = may_return
                    self._allocator.set_durability(entry, durability)
            self._changed.notify_all()

    def drop(self, keys: Iterable[bytes]) -> list[Record]:
        """Removes records that no tier keeps, with all that hangs from them. Returns those that were here."""
        with self._changed:
            dropped = self._allocator.drop(keys)
            self._changed.notify_all()
            return dropped

    def demote(self, keys: Iterable[bytes]) -> list[Record]:
        """Removes those of the records that the SSD has."""
        with self._changed:
            entries = [
                e for key in set(keys) if (e := self._entries.by_key.get(key)) and e.durability == Durability.WRITTEN
            ]
            for entry in entries:
                self._allocator.remove(entry)
            self._changed.notify_all()
        return [entry.record for entry in entries]

    # ---- The budget ----

    def set_budget(self, budget_bytes: int, external_bytes: int) -> None:
        """Sets the budget, and how much of it is used outside the tier. `fit` evicts down to it."""
        with self._changed:
            self._allocator.budget_bytes, self._allocator.external_bytes = budget_bytes, external_bytes
            self._changed.notify_all()

    def set_pressure_cap(self, cap_bytes: int | None) -> None:
        """Sets a cap below the budget, or lifts it with None. `fit` evicts down to it."""
        with self._changed:
            self._allocator.pressure_cap_bytes = cap_bytes

    def fit(self, idle_seconds: float = _IDLE_SEGMENT_SECONDS) -> int:
        """Shrinks towards the limit as far as leases and the writer allow, and returns the bytes still mapped.

        Memory that has been unused for `idle_seconds` goes back to the system even within the limit.
        """
        self._compactor.run(idle_seconds)
        return self.usage().mapped_bytes

    def give_back_empty_segments(self) -> None:
        """Returns the segments that hold nothing to the system, and moves nothing to empty any."""
        self._compactor.retire_all_empty()

    def audit(self) -> Sequence[str]:
        """Returns the inconsistencies in the tier's bookkeeping."""
        with self._changed:
            return self._allocator.audit()
