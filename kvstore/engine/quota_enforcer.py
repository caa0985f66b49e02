"""Keeps each model within its quota."""

from collections import Counter

from kvstore.engine.tiers import LocalTiers
from kvstore.engine.usage_by_model import UsageByModel
from kvstore.format.priority import Priority
from kvstore.format.records import Kind, Record
from kvstore.matching.ghosts import Ghosts
from kvstore.ram.entries import Durability, Entry
from kvstore.retention.pins import Pins
from kvstore.retention.quotas import Quotas

# Finding one model's victims passes over the other models', so it evicts a little more and is needed less often.
_SHARE_LEFT = 0.95


class QuotaEnforcer:
    """Evicts from the models that are over their quotas, on the disk thread.

    A model loses what the tiers would evict first. What is pinned stays.
    """

    def __init__(
        self, tiers: LocalTiers, usage_by_model: UsageByModel, quotas: Quotas, pins: Pins, ghosts: Ghosts
    ) -> None:
        self._tiers, self._usage_by_model, self._quotas, self._pins, self._ghosts = (
            tiers,
            usage_by_model,
            quotas,
            pins,
            ghosts,
        )
        self._stuck_at: dict[str, tuple[int, int]] = {}
        """By model: its size and the pins' releases, when nothing of it could be evicted."""

    def enforce(self) -> bool:
        """Evicts one slice, and returns True if it found anything to evict."""
        for model_id, quota in self._quotas.by_id.items():
            used_bytes = self._usage_by_model.bytes_of(model_id)
            if used_bytes <= quota.bytes or self._stuck_at.get(model_id) == (used_bytes, self._pins.releases):
                continue
            evicted = self._evict(
                set(self._usage_by_model.roots(model_id)), used_bytes - int(quota.bytes * _SHARE_LEFT)
            )
            self._ghosts.add(evicted)
            if evicted:
                return True
            self._stuck_at[model_id] = used_bytes, self._pins.releases
        return False

    def _evict(self, roots: set[bytes], num_bytes: int) -> list[Record]:
        ram, ssd = self._tiers.ram, self._tiers.ssd
        alone = [
            entry for entry in ram.entries() if entry.record.root in roots and entry.durability != Durability.WRITTEN
        ]
        spare = [entry for entry in alone if entry.durability == Durability.SPARE and entry.record.kind > Kind.BLOCK]
        if evicted := self._drop([entry for entry in alone if entry.priority == Priority.STALE] or spare, num_bytes):
            return evicted
        hanging = Counter[bytes]()  # A block takes with it the state that only RAM has.
        for entry in alone:
            hanging[entry.record.parent] += entry.record.size
        if ssd and (evicted := ssd.evict(lambda record: record.root in roots, num_bytes=num_bytes, also_freed=hanging)):
            return [*evicted, *ram.drop([record.key for record in evicted])]
        return self._drop(alone, num_bytes)

    def _drop(self, entries: list[Entry], num_bytes: int) -> list[Record]:
        dropped: list[Record] = []
        for entry in sorted(entries, key=lambda entry: (entry.priority, entry.used_at)):
            if num_bytes > 0 and entry.record.key not in self._pins:
                records = self._tiers.ram.drop([entry.record.key])
                num_bytes -= sum(record.size for record in records)
                dropped += records
        return dropped
