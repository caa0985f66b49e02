"""The records in RAM that are waiting for the SSD."""

import threading
from collections.abc import Iterable

from kvstore.format.records import dependency_order
from kvstore.ram.allocator import SlotAllocator
from kvstore.ram.entries import Durability, Entries, Entry


class WriteQueue:
    """Hands the disk thread what it is to write, and tells a flush what is still owed. It uses the RAM tier's lock.

    A record gets a sequence number when it becomes pending, so one number covers all that was pending at one moment.
    """

    def __init__(self, changed: threading.Condition, entries: Entries, allocator: SlotAllocator) -> None:
        self._changed, self._entries, self._allocator = changed, entries, allocator

    def last_sequence(self) -> int:
        """Returns a sequence number that covers all that is pending now."""
        return self._entries.last_number

    def settled_sequence(self) -> int:
        """Returns the latest sequence number up to which nothing is still queued."""
        with self._changed:
            return next(iter(self._entries.queued.values()), self._entries.last_number + 1) - 1

    def has_queued(self, sequence: int) -> bool:
        """Returns True if a record that the sequence number covers is still queued."""
        return self.settled_sequence() < sequence

    def has_unwritten(self) -> bool:
        """Returns True if anything is pending that no SSD ever had. The rest is on a drive that is away."""
        with self._changed:
            return not all(entry.was_written for entry in self._entries.pending)

    def count_pending(self, sequence: int) -> int:
        """Returns how many of the records that the sequence number covers are queued or refused."""
        with self._changed:
            pending = self._entries.pending.values()
            return sum(number <= sequence for number in pending) if next(iter(pending), sequence + 1) <= sequence else 0

    def lease_queued(self, max_bytes: int, max_records: int) -> list[Entry]:
        """Leases the first entries in the queue, up to the limits; but at least one, if there is any."""
        batch: list[Entry] = []
        with self._changed:
            for entry in self._entries.queued:
                max_bytes -= entry.record.size + len(entry.record.tokens) + len(entry.record.info)
                if batch and (max_bytes < 0 or len(batch) == max_records):
                    break
                batch.append(self._allocator.lease(entry))
        return batch

    def set_durability(self, entries: Iterable[Entry], durability: Durability) -> None:
        """Changes the durability of entries, and wakes the requests that wait for room."""
        with self._changed:
            for entry in entries:
                self._allocator.set_durability(entry, durability)
            self._changed.notify_all()

    def requeue(self, keys: Iterable[bytes] | None = None) -> None:
        """Queues these records if the SSD lacks them; by default, all that it has refused. Parents go first."""
        with self._changed:
            by_key = self._entries.by_key
            chosen = self._entries.pending if keys is None else (by_key[key] for key in keys if key in by_key)
            lacking = [
                entry
                for entry in chosen
                if entry.durability in (Durability.REFUSED, Durability.DEFERRED, Durability.SPARE)
            ]
            for entry in sorted(lacking, key=lambda entry: dependency_order(entry.record)):
                entry.is_written_back &= keys is None
                line = [entry]
                while (parent := by_key.get(line[-1].record.parent)) and parent.durability in (
                    Durability.REFUSED,
                    Durability.SPARE,
                ):
                    line.append(parent)
                for each in reversed(line):
                    self._allocator.set_durability(each, Durability.QUEUED)
