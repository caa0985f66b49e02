"""What each model has stored, kept up to date chain by chain."""

import threading
from contextlib import suppress
from dataclasses import dataclass, field, replace

from kvstore.engine.recency import Recency
from kvstore.engine.tiers import LocalTiers
from kvstore.format.records import ModelName
from kvstore.format.totals import ChangedChains, Totals
from kvstore.ssd.tier import SsdTier
from kvstore.wire.errors import Damage


@dataclass
class StoredModel:
    """Sums up what one model has stored, under every salt."""

    id: str
    name: str
    """That of its chain that was used last."""
    totals: Totals = field(default_factory=Totals)


class UsageByModel:
    """Keeps the totals of what each model has stored.

    It reads only the chains that have changed, so `stats` costs the same however many salts there are.

    `_lock` guards its tables, and is held while it asks the tiers.
    """

    def __init__(self, tiers: LocalTiers, recency: Recency, changed: ChangedChains) -> None:
        self._tiers, self._recency, self._changed = tiers, recency, changed
        self._lock = threading.Lock()
        self._ssd: SsdTier | None = None
        self._models: dict[str, StoredModel] = {}
        self._roots: dict[str, set[bytes]] = {}
        self._chains: dict[bytes, tuple[ModelName, Totals]] = {}

    def models(self) -> list[StoredModel]:
        """Returns a copy of each model's totals, the latest used first."""
        self.refresh()
        with self._lock:
            models = [replace(model, totals=replace(model.totals)) for model in self._models.values()]
        return sorted(models, key=lambda model: -model.totals.used_at)

    def bytes_of(self, model_id: str) -> int:
        """Returns the size of a model's payloads before compression, counting each record once."""
        self.refresh()
        model = self._models.get(model_id)
        return model.totals.bytes if model else 0

    def names(self) -> set[ModelName]:
        """Returns the id and name of every chain. Each has the name that its first put gave."""
        self.refresh()
        with self._lock:
            return {name for name, _ in self._chains.values()}

    def roots(self, model_id: str | None = None) -> list[bytes]:
        """Returns the root keys of one model's chains, or of all."""
        self.refresh()
        with self._lock:
            return list(self._chains if model_id is None else self._roots.get(model_id, ()))

    def recount(self) -> None:
        """Has every chain counted again, after a change that the tiers do not report chain by chain."""
        with self._lock:
            self._changed.add(self._chains)

    def refresh(self) -> None:
        """Counts again the chains that have changed since the last call."""
        with self._lock:
            ssd = self._tiers.ssd
            roots = self._changed.take()
            if ssd is not self._ssd:
                self._ssd, roots = ssd, roots | self._chains.keys() | set(ssd.chain_roots() if ssd else ())
            if roots and ssd:
                ssd.check_index_size()
            for root in roots:
                self._update(root, ssd)

    def _totals(self, root: bytes, ssd: SsdTier | None) -> Totals:
        in_ram, on_ssd = self._tiers.ram.chain_totals(root), ssd.chain_totals(root) if ssd else Totals()
        return Totals(
            records=in_ram.records + on_ssd.records,
            bytes=in_ram.bytes + on_ssd.bytes,
            tokens=in_ram.tokens + on_ssd.tokens,
            hits=on_ssd.hits + self._recency.unsaved_hits(root),
            used_at=max(in_ram.used_at, on_ssd.used_at),
        )

    def _name(self, root: bytes) -> ModelName | None:
        with suppress(Damage):
            if record := self._tiers.tree().find(root):
                return ModelName.of(record)
        return None

    def _update(self, root: bytes, ssd: SsdTier | None) -> None:
        name, before = self._chains.pop(root, (None, Totals()))
        after = self._totals(root, ssd)
        if name is None and after.records:
            name = self._name(root)
        if name is None:
            return
        if not after.records:
            after = Totals()
            self._recency.forget_hits(root)
        model = self._models.setdefault(name.id, StoredModel(*name))
        roots, totals = self._roots.setdefault(name.id, set()), model.totals
        totals.bytes += after.bytes - before.bytes
        totals.tokens += after.tokens - before.tokens
        totals.hits += after.hits - before.hits
        if after.used_at > totals.used_at:
            model.name, totals.used_at = name.name, after.used_at
        if after.records:
            self._chains[root] = name, after
            roots.add(root)
        else:
            roots.discard(root)
        if not roots:
            del self._models[name.id], self._roots[name.id]
