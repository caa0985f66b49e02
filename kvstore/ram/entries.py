"""The records that are in RAM, and where each stands with the SSD. The RAM tier's lock guards all of it."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum

from sortedcontainers import SortedDict

from kvstore.format.priority import Priority
from kvstore.format.records import PARENT_PREFIX_BYTES, Kind, Record
from kvstore.format.totals import ChangedChains, Totals
from kvstore.ram.arena import Slot

ENTRY_OVERHEAD_BYTES = 1800
"""Python's own memory for one entry, beyond its tokens and info."""


class Durability(Enum):
    """Says where a record in RAM stands with the SSD."""

    QUEUED = "waiting to be written"
    REFUSED = "the SSD has not taken it"
    WRITTEN = "also on the SSD"
    DEFERRED = "to be written before it leaves RAM, unless it is superseded first"
    SPARE = "in RAM alone, and nobody counts on it"
    REMOVED = "gone, but for its leases"

    @property
    def is_pending(self) -> bool:
        """Returns True if a flush that covers such a record must fail."""
        return self in (Durability.QUEUED, Durability.REFUSED)


@dataclass(slots=True, eq=False)
class Entry:
    """Keeps a record in RAM, with its slot, durability and leases.

    Other threads may read `record`, `durability` and `used_at`; and `slot` while they hold a lease.
    """

    record: Record
    path: bytes
    slot: Slot
    used_at: int
    durability: Durability = Durability.SPARE
    priority: Priority = Priority.ONCE
    is_recent_state: bool = False
    """Of a running conversation. Rows can be read again from the SSD, and this cannot, so it is evicted last."""
    is_written_back: bool = False
    """State of an automatic save, which nobody has asked to keep."""
    was_written: bool = False
    """To a drive that has gone away since."""
    leases: int = 0
    place_in_order: int = 0
    """Names its item in the eviction order; 0 while it has none."""

    @property
    def is_superseded(self) -> bool:
        """Returns True for windows and state that their conversation has left behind, and that nobody need write."""
        if self.record.kind <= Kind.BLOCK or self.is_recent_state:
            return False
        if self.durability == Durability.SPARE:
            return self.is_written_back or self.priority == Priority.STALE
        return self.durability == Durability.WRITTEN and self.priority == Priority.STALE

    @property
    def overhead_bytes(self) -> int:
        return ENTRY_OVERHEAD_BYTES + len(self.record.tokens) + len(self.record.info)


class Entries:
    """Indexes entries by key and by path, and keeps the sums that follow from their durability.

    `pending` and `queued` give each entry a number as it enters, so the first of each is also the oldest.
    """

    def __init__(self, changed: ChangedChains) -> None:
        self._changed = changed
        self.by_key: dict[bytes, Entry] = {}
        self.paths: SortedDict[bytes, bytes] = SortedDict()
        self.chains: dict[bytes, Totals] = {}
        """`records` counts every entry; `bytes` and `tokens` only those that the SSD lacks."""
        self.pending: OrderedDict[Entry, int] = OrderedDict()
        self.queued: OrderedDict[Entry, int] = OrderedDict()
        self.last_number = 0
        self.queued_bytes = self.overhead_bytes = self.recent_state_bytes = 0

    def add(self, entry: Entry, durability: Durability) -> None:
        """Enters a new entry in every index and sum."""
        record = entry.record
        self.by_key[record.key], self.paths[entry.path] = entry, record.key
        self.overhead_bytes += entry.overhead_bytes
        chain = self.chains.setdefault(record.root, Totals())
        chain.records += 1
        chain.count_payload(record, +1)
        self.note_use(entry)
        self.set_durability(entry, durability)

    def remove(self, entry: Entry) -> None:
        """Takes an entry out of every index and sum. The caller frees its slot."""
        record = entry.record
        self.set_durability(entry, Durability.REMOVED)
        self.set_recent(entry, False)
        del self.by_key[record.key], self.paths[entry.path]
        self.overhead_bytes -= entry.overhead_bytes
        self.chains[record.root].records -= 1
        if not self.chains[record.root].records:
            del self.chains[record.root]

    def note_use(self, entry: Entry) -> None:
        """Passes an entry's last use on to its chain's totals."""
        chain = self.chains[entry.record.root]
        chain.used_at = max(chain.used_at, entry.used_at)
        self._changed.add([entry.record.root])

    def set_recent(self, entry: Entry, is_recent: bool) -> None:
        """Sets whether an entry is recent state. The caller offers it to the eviction order again."""
        if is_recent != entry.is_recent_state:
            self.recent_state_bytes += entry.record.size if is_recent else -entry.record.size
            entry.is_recent_state, entry.place_in_order = is_recent, 0

    def set_durability(self, entry: Entry, durability: Durability) -> None:
        """Changes an entry's durability, and the queues and sums with it. A removed entry stays removed."""
        before, record = entry.durability, entry.record
        if before in (durability, Durability.REMOVED):
            return
        entry.durability = durability
        self.last_number += 1
        if durability.is_pending:
            self.pending.setdefault(entry, self.last_number)
        else:
            self.pending.pop(entry, None)
        if before == Durability.QUEUED:
            del self.queued[entry]
            self.queued_bytes -= record.size
        if durability == Durability.QUEUED:
            self.set_recent(entry, False)
            self.queued[entry] = self.last_number
            self.queued_bytes += record.size
        if before != Durability.WRITTEN:
            self.chains[record.root].count_payload(record, -1)
        if durability not in (Durability.WRITTEN, Durability.REMOVED):
            self.chains[record.root].count_payload(record, +1)
        self._changed.add([record.root])

    def children(self, key: bytes) -> Iterator[bytes]:
        """Yields the keys of the entries that hang from a record."""
        prefix = key[:PARENT_PREFIX_BYTES]
        return (self.paths[path] for path in self.paths.irange(prefix, prefix + b"\xff"))

    def audit(self) -> list[str]:
        """Returns a problem for each index or sum that disagrees with the entries."""
        entries, problems = self.by_key.values(), []
        if sorted(entry.path for entry in entries) != list(self.paths):
            problems.append("the RAM index disagrees with its entries")
        if sum(entry.record.size for entry in entries if entry.is_recent_state) != self.recent_state_bytes:
            problems.append("the sum of recent state disagrees with the entries")
        if {entry for entry in entries if entry.durability.is_pending} != self.pending.keys():
            problems.append("the list of what is not durable disagrees with the entries")
        return problems
