"""RAM over SSD, and the rule that binds them: no record is kept without its parent."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

import numpy as np

from kvstore.format.payload import Bytes, chunk_sizes
from kvstore.format.priority import LastUse
from kvstore.format.records import Kind, Record
from kvstore.matching.tree import Tier, Tree
from kvstore.ram.arena import Slot, chunks
from kvstore.ram.entries import Durability, Entry
from kvstore.ram.tier import RamTier
from kvstore.ssd.tier import SsdTier
from kvstore.wire.errors import Damage
from kvstore.wire.limits import CHUNK_BYTES


class LocalTiers:
    """Joins RAM and the SSD, so that no record is kept without its parent.

    It has no lock of its own. `ssd` is None while there is no SSD tier, and may become so at any time.
    """

    def __init__(self, ram: RamTier) -> None:
        self.ram = ram
        self.ssd: SsdTier | None = None

    def tree(self, *remote: Tier) -> Tree:
        """Returns a view of RAM, the SSD and any remote tiers as one tree."""
        ssd = self.ssd
        if ssd is None:
            return Tree(self.ram, *remote)
        ssd.check_index_size()
        return Tree(self.ram, ssd, *remote)

    def last_use(self, key: bytes) -> int:
        """Returns the later of the two tiers' stamps."""
        entry, ssd = self.ram.entry(key), self.ssd
        return max(entry.used_at if entry else 0, ssd.last_use(key).stamp if ssd else 0)

    def block_paths(self) -> dict[bytes, bytes]:
        """Returns the path of every block in either tier, by its key."""
        # RAM first, since a record reaches the SSD before it leaves RAM.
        in_ram = {entry.record.key: entry.path for entry in self.ram.entries() if entry.record.kind == Kind.BLOCK}
        ssd = self.ssd
        return (ssd.block_paths() if ssd else {}) | in_ram

    def _ssd_has(self, key: bytes) -> bool:
        ssd = self.ssd
        return ssd is not None and ssd.has(key)

    def admit_new(
        self, record: Record, slot: Slot, use: LastUse, durability: Durability = Durability.QUEUED
    ) -> Entry | None:
        """Makes a filled slot visible, and leases it.

        None if its parent has been evicted. The slot is then still the caller's.
        """
        record = dataclasses.replace(record, created=use.stamp)
        entry = self.ram.insert(record, slot, durability, use, None)
        while entry is None:
            removals = self.ram.ssd_removals
            if not self._ssd_has(record.parent):
                return None
            entry = self.ram.insert(record, slot, durability, use, removals)
        return entry

    def admit_loaded(self, record: Record, slot: Slot, use: LastUse) -> Entry | None:
        """Makes a slot that was filled from the SSD visible, and leases it.

        Returns None if the SSD has evicted the record since.
        """
        while True:
            removals, ssd = self.ram.ssd_removals, self.ssd
            stored = ssd.find(record.key) if ssd else None
            if stored is None or stored.lost or not stored.describes_same_payload(record):
                return None
            if entry := self.ram.insert(stored, slot, Durability.WRITTEN, use, removals):
                return entry

    @contextmanager
    def payload(self, record: Record) -> Iterator[Iterator[Bytes]]:
        """Yields a record's chunks, each valid until the next.

        It takes no room in RAM. Raises Damage if they are gone.
        """
        entry = self.ram.lease(record.key)
        try:
            yield chunks(entry.slot) if entry and entry.record.describes_same_payload(record) else self._read(record)
        finally:
            self.ram.release([entry] if entry else [])

    def _read(self, record: Record) -> Iterator[Bytes]:
        if not record.size:
            return
        ssd, buffer = self.ssd, np.empty(CHUNK_BYTES, np.uint8)
        if ssd is None:
            raise Damage("a record has been evicted")
        with closing(ssd.open(record)) as reader:
            for size in chunk_sizes(record.size):
                if not reader.read([buffer[:size]]):
                    raise Damage("a record has been evicted, or is damaged")
                yield buffer[:size]

    def remove(self, records: Sequence[Record]) -> None:
        """Removes records from both tiers, with all that hangs from them. Only the disk thread may call it."""
        keys = [record.key for record in records]
        if self.ssd:
            self.ssd.remove(keys)
        self.ram.drop(keys)

    # ---- What the SSD tier reports ----

    def removed(self, keys: Sequence[bytes]) -> None:
        """Makes RAM's copies of records that the SSD has removed spare, and drops what hung from the others."""
        self.ram.left_the_ssd(keys, Durability.SPARE)

    def lost(self, keys: Sequence[bytes]) -> None:
        """Queues RAM's copies of payloads that the SSD has lost, which repairs them."""
        resident = [key for key in keys if self.ram.entry(key)]
        self.ram.left_the_ssd(resident, Durability.REFUSED)
        self.ram.queue.requeue(resident)

    def rebuilt(self) -> None:
        """Brings RAM into line with what the SSD has now, which may be nothing. What only RAM has becomes pending."""
        ssd = self.ssd
        self.ram.left_the_ssd([], Durability.REFUSED)  # A record that is being admitted must ask again.
        lacking = [e.record for e in self.ram.entries() if not (ssd and ssd.has_whole(e.record.key))]
        self.ram.left_the_ssd(
            [record.key for record in lacking if self.ram.entry(record.key)], Durability.REFUSED, may_return=ssd is None
        )
        parents = {record.parent for record in lacking if record.kind != Kind.ROOT}
        self.ram.drop([key for key in parents if not (self.ram.entry(key) or self._ssd_has(key))])
        if ssd:
            self.ram.queue.requeue()

    def audit(self) -> list[str]:
        """Returns the inconsistencies in RAM and between the tiers.

        Call it on the disk thread, so that the SSD stands still.
        """
        problems = set(self.ram.audit())
        for entry in self.ram.entries():
            record, was_written = entry.record, entry.durability == Durability.WRITTEN
            has_parent = record.kind == Kind.ROOT or self.ram.entry(record.parent) or self._ssd_has(record.parent)
            if not has_parent and entry.durability != Durability.REMOVED:
                problems.add("a record in RAM has lost its parent")
            if was_written and not self._ssd_has(record.key):
                problems.add("a record that counts as written is not on the SSD")
        return sorted(problems)
