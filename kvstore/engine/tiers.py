"""RAM over SSD, and the rule that binds them: no record is held without its parent."""

from collections.abc import Iterable, Sequence

from kvstore.format.records import Kind, Record
from kvstore.matching.tree import Tier, Tree
from kvstore.ram.arena import Slot
from kvstore.ram.tier import Entry, RamTier, State
from kvstore.ssd.tier import SsdTier


class LocalTiers:
    def __init__(self, ram: RamTier) -> None:
        self.ram = ram
        self.ssd: SsdTier | None = None

    def attach(self, ssd: SsdTier) -> None:
        ssd.on_gone = self._left_the_ssd
        self.ssd = ssd

    def tree(self, *remote: Tier) -> Tree:
        if self.ssd is None:
            return Tree(self.ram, *remote)
        self.ssd.check_index_size()
        return Tree(self.ram, self.ssd, *remote)

    def has(self, key: bytes) -> bool:
        return self.ram.entry(key) is not None or (self.ssd is not None and self.ssd.has(key))

    def admit(self, record: Record, slot: Slot, from_ssd: bool = False) -> Entry | None:
        """Makes a filled slot visible, and leases it. None, and the slot freed, if an eviction came first."""
        with self.ram.changed:
            if from_ssd:
                attached = self.ssd is not None and self.ssd.has(record.key)
            else:
                attached = record.kind == Kind.ROOT or self.has(record.parent)
            if not attached:
                self.ram.free(slot)
                return None
            self.ram.insert(record, slot, State.WRITTEN if from_ssd else State.UNWRITTEN)
            return self.ram.lease(record.key)

    def requeue(self, keys: Iterable[bytes]) -> None:
        """Queues for the SSD those of a prompt's records that it has evicted or refused."""
        with self.ram.changed:
            for key in keys if self.ssd else ():
                if (entry := self.ram.entry(key)) and entry.state == State.VOLATILE:
                    self.ram.set_state(entry, State.UNWRITTEN)

    def _left_the_ssd(self, keys: Sequence[bytes]) -> None:
        with self.ram.changed:
            for key in keys:
                entry = self.ram.entry(key)
                if entry and entry.state == State.WRITTEN:
                    self.ram.set_state(entry, State.VOLATILE)
            self.ram.drop(key for key in keys if not self.has(key))

    def reconcile(self) -> None:
        """After a repair: brings RAM into line with what the SSD still has."""
        if self.ssd:
            entries = self.ram.entries()
            missing = [e.record for e in entries if not ((r := self.ssd.find(e.record.key)) and not r.lost)]
            self._left_the_ssd([record.key for record in missing])
            self._left_the_ssd([record.parent for record in missing if record.kind != Kind.ROOT])

    def remove(self, records: Sequence[Record]) -> None:
        """From both tiers, with all that hangs from them. Only the writer's thread may call it."""
        keys = [record.key for record in records]
        if self.ssd:
            self.ssd.remove(keys)
        self.ram.drop(keys)

    def audit(self) -> list[str]:
        problems = self.ram.audit()
        with self.ram.changed:
            for entry in self.ram.entries():
                if entry.record.kind != Kind.ROOT and not self.has(entry.record.parent):
                    problems.append("a record in RAM has lost its parent")
                if entry.state == State.WRITTEN and not (self.ssd and self.ssd.has(entry.record.key)):
                    problems.append("a record that counts as written is not on the SSD")
        return sorted(set(problems))
