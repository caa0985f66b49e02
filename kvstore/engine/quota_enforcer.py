"""Keeps each model within its quota."""

from collections import Counter

from kvstore.engine.pruner import Pruner
from kvstore.engine.tiers import LocalTiers
from kvstore.engine.usage_by_model import UsageByModel
from kvstore.format.priority import Priority
from kvstore.format.records import Kind, Record
from kvstore.matching.ghosts import Ghosts
from kvstore.ram.entries import Durability, Entry
from kvstore.retention.pins import Pins
from kvstore.retention.quotas import Quota, Quotas

# Finding one model's victims passes over the other models', so it evicts a little more and is needed less often.
_SHARE_LEFT = 0.95


class QuotaEnforcer:
    """Evicts from the models that are over their quotas, on the disk thread.

    A model loses what the tiers would evict first. What is pinned stays.
    """

    def __init__(
        self,
        tiers: LocalTiers,
        usage_by_model: UsageByModel,
        pruner: Pruner,
        quotas: Quotas,
        pins: Pins,
        ghosts: Ghosts,
    ) -> None:
        self._tiers, self._usage_by_model, self._pruner = tiers, usage_by_model, pruner
        self._quotas, self._pins, self._ghosts = quotas, pins, ghosts
        self._stuck_at: dict[str, tuple[int, int]] = {}
        """By model: its size and the pins' releases, when nothing of it could be evicted."""
        self._over_since: dict[str, int] = {}
        """By model: the write queue's last sequence number when it was found over its quota."""

    def enforce(self, awaits_writes: bool = True) -> bool:
        """Evicts one slice, and returns True if it found anything to evict.

        The latest turns may supersede enough state to make room, which shows only once they are written and pruned.
        So a model is left alone until then, unless the caller has waited for the writes itself.
        """
        queue = self._tiers.ram.queue
        for model_id, quota in self._quotas.by_id.items():
            if not self._is_over(model_id, quota):
                self._over_since.pop(model_id, None)
                continue
            if awaits_writes and queue.has_queued(self._over_since.setdefault(model_id, queue.last_sequence())):
                continue
            for _ in range(self._pruner.backlog):
                self._pruner.prune()
            if self._is_over(model_id, quota) and self._evict_towards(model_id, quota):
                return True
        return False

    def _is_over(self, model_id: str, quota: Quota) -> bool:
        used_bytes = self._usage_by_model.bytes_of(model_id)
        return used_bytes > quota.bytes and self._stuck_at.get(model_id) != (used_bytes, self._pins.releases)

    def _evict_towards(self, model_id: str, quota: Quota) -> bool:
        used_bytes, roots = self._usage_by_model.bytes_of(model_id), set(self._usage_by_model.roots(model_id))
        evicted = self._evict(roots, used_bytes - int(quota.bytes * _SHARE_LEFT))
        self._ghosts.add(evicted)
        if not evicted:
            self._stuck_at[model_id] = used_bytes, self._pins.releases
        return bool(evicted)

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
