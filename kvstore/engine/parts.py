"""The parts of a running store, wired together."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from kvstore.engine.activity import Activity
from kvstore.engine.claims import Claims
from kvstore.engine.deferred_state import DeferredState
from kvstore.engine.disk_thread import DiskThread
from kvstore.engine.misses import Misses
from kvstore.engine.model_registry import ModelRegistry
from kvstore.engine.prefetcher import Prefetcher
from kvstore.engine.pruner import Pruner
from kvstore.engine.quota_enforcer import QuotaEnforcer
from kvstore.engine.recency import Recency
from kvstore.engine.role_changes import RoleChanges
from kvstore.engine.ssd_manager import SsdManager
from kvstore.engine.ssd_writer import SsdWriter
from kvstore.engine.tiers import LocalTiers
from kvstore.engine.usage_by_model import UsageByModel
from kvstore.format.clock import Clock
from kvstore.format.totals import ChangedChains
from kvstore.matching.ghosts import Ghosts
from kvstore.ram.tier import RamTier
from kvstore.retention.pins import Pins
from kvstore.retention.put_guards import PutGuards
from kvstore.retention.quotas import Quotas
from kvstore.shared.tier import SharedTier
from kvstore.ssd.files import Counters, Wiring


class Parts:
    """What gets, puts and the administrator's verbs work with. It starts no thread of the worker's."""

    def __init__(
        self, directory: Path, budget_bytes: int, daily_write_bytes: int | None, shared_url: str | None
    ) -> None:
        changed_chains = ChangedChains()
        self.clock, self.pins, self.guards = Clock(), Pins(), PutGuards()
        self.ghosts, self.quotas, self.claims = Ghosts(), Quotas(), Claims()
        self.activity, self.ssd_counters = Activity(), Counters()
        self.registry, self.misses = ModelRegistry(), Misses()
        self.tiers = LocalTiers(RamTier(budget_bytes, self.pins, changed_chains, self.ghosts))
        # More threads than cores, since each waits for the disk part of the time.
        self.loaders = ThreadPoolExecutor(min(6 + (os.cpu_count() or 1), 14), "kvstore-load")
        self.shared = SharedTier(shared_url, self.tiers) if shared_url else None
        wiring = Wiring(
            self.clock, self.ssd_counters, changed_chains, self.ghosts, self.tiers, lambda: self.recency.save(now=True)
        )
        self.ssd_manager = SsdManager(
            directory, daily_write_bytes, self.tiers, wiring, self.pins, self.quotas, self.registry, self.shared
        )
        self.recency = Recency(self.tiers, self.clock, changed_chains)
        self.usage_by_model = UsageByModel(self.tiers, self.recency, changed_chains)
        self.role_changes = RoleChanges(self.tiers, self.ssd_manager, self.guards)
        self.deferred_state = DeferredState(self.tiers.ram, self.upload)
        self.pruner = Pruner(self.tiers, self.pins, self.guards, self.deferred_state, self.recency)
        self.ssd_writer = SsdWriter(self.tiers, self.pruner)
        self.prefetcher = Prefetcher(self.tiers, lambda: self.ssd_writer.transfers > 0)
        self.quota_enforcer = QuotaEnforcer(self.tiers, self.usage_by_model, self.quotas, self.pins, self.ghosts)
        self.disk_thread = DiskThread(
            self.tiers,
            self.ssd_manager,
            self.ssd_writer,
            self.recency,
            maintenance=[self.role_changes.write, self.pruner.prune, self.quota_enforcer.enforce],
        )

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Wraps a request."""
        try:
            with self.ssd_writer.giving_way():
                yield
        finally:
            if self.tiers.ram.has_queued(self.tiers.ram.last_sequence()):
                self.disk_thread.wake()

    def upload(self, checkpoint: bytes) -> None:
        if self.shared:
            self.shared.offer(checkpoint)
