"""Builds the store's components, and runs them from start to stop."""

import functools
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from kvstore.engine.active_requests import ActiveRequests
from kvstore.engine.activity import Activity
from kvstore.engine.budgets import Budgets, affordable, check_disk_budget
from kvstore.engine.claims import Claims
from kvstore.engine.deferred_state import DeferredState
from kvstore.engine.disk_thread import DiskThread, MaintenanceStep
from kvstore.engine.eviction_log import EvictionLog
from kvstore.engine.flushing import STALL_SECONDS, Flusher
from kvstore.engine.get_accounting import GetAccounting
from kvstore.engine.getting import Getter
from kvstore.engine.leftovers import clear_leftovers
from kvstore.engine.live_rows import LiveRows
from kvstore.engine.misses import Misses
from kvstore.engine.model_registry import ModelRegistry
from kvstore.engine.prefetcher import Prefetcher
from kvstore.engine.pruner import Pruner
from kvstore.engine.putting import Putter
from kvstore.engine.quota_enforcer import QuotaEnforcer
from kvstore.engine.recency import Recency
from kvstore.engine.role_changes import RoleChanges
from kvstore.engine.scrubber import Scrubber
from kvstore.engine.ssd_manager import SsdManager
from kvstore.engine.ssd_writer import SsdWriter
from kvstore.engine.tiers import LocalTiers
from kvstore.engine.usage_by_model import UsageByModel
from kvstore.format.clock import Clock
from kvstore.format.totals import ChangedChains
from kvstore.matching.ghosts import Ghosts
from kvstore.ram import memory
from kvstore.ram.pressure import PressureGovernor
from kvstore.ram.tier import RamTier
from kvstore.retention.pins import Pins
from kvstore.retention.put_guards import PutGuards
from kvstore.retention.quotas import Quotas
from kvstore.shared.prefix import SharedConfig
from kvstore.shared.tier import SharedTier
from kvstore.ssd.files import SsdCounters
from kvstore.ssd.tier import SsdTier

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
_LAST_STALL_SECONDS = 240.0  # The service allows five minutes for a stop.


@dataclass(frozen=True)
class Config:
    """Says where a store lives and what it may use. A budget of None takes its default."""

    directory: Path
    budget_bytes: int | None = None
    disk_budget_bytes: int | None = None
    daily_write_bytes: int | None = None
    shared: SharedConfig | None = None


class Store:
    """Builds every component with the collaborators that it needs, starts their threads, and stops them.

    No component is given the store. Only the daemon's start-up reads its attributes, to connect them to the service.
    """

    def __init__(self, config: Config, under_pressure: Callable[[], bool] = memory.under_pressure) -> None:
        check_disk_budget(config.disk_budget_bytes)
        budget_bytes = affordable(config.budget_bytes)
        self._build_tiers(config, budget_bytes)
        self._build_background_work()
        self._build_verbs()
        self.budgets.set_ram_budget(budget_bytes)
        self.ssd_manager.start(config.disk_budget_bytes)
        self._under_pressure, self._stopping = under_pressure, threading.Event()
        self._ticker = threading.Thread(target=self._keep_ticking, name="kvstore-tick", daemon=True)
        self._ticker.start()
        self.disk_thread.start()
        self.prefetcher.start()
        if self.shared:
            self.shared.start()
        self.disk_thread.submit_job(self.budgets.fit_ssd(None))

    def _build_tiers(self, config: Config, budget_bytes: int) -> None:
        changed_chains = ChangedChains()
        self.clock, self.pins, self.ghosts, self.quotas = Clock(), Pins(), Ghosts(), Quotas()
        self.ssd_counters, self.registry = SsdCounters(), ModelRegistry()
        self.ram = RamTier(budget_bytes, self.pins, changed_chains, self.ghosts)
        self.tiers = LocalTiers(self.ram)
        self.shared = SharedTier(config.shared, self.tiers) if config.shared else None
        self.upload: Callable[[bytes], None] = self.shared.offer if self.shared else lambda key: None
        self.recency = Recency(self.tiers, self.clock, changed_chains)
        self.usage_by_model = UsageByModel(self.tiers, self.recency, changed_chains)
        open_tier = functools.partial(
            SsdTier,
            daily_write_bytes=config.daily_write_bytes,
            clock=self.clock,
            counters=self.ssd_counters,
            changed_chains=changed_chains,
            listener=self.tiers,
            pinned=self.pins,
            ghosts=self.ghosts,
            save_uses=functools.partial(self.recency.save, now=True),
        )
        self.evictions = EvictionLog(self.clock)
        self.ssd_manager = SsdManager(
            config.directory,
            open_tier,
            self.tiers,
            self.ghosts,
            self.pins,
            self.quotas,
            self.registry,
            self.evictions,
            self.shared,
        )

    def _build_background_work(self) -> None:
        self.guards = PutGuards()
        self.requests = ActiveRequests(self.ram, lambda: self.disk_thread.wake())
        self.role_changes = RoleChanges(self.tiers, self.ssd_manager, self.guards)
        self.deferred_state = DeferredState(self.ram, self.upload)
        self.pruner = Pruner(self.tiers, self.pins, self.guards, self.deferred_state, self.recency)
        self.ssd_writer = SsdWriter(self.tiers, self.pruner, self.requests)
        self.live_rows = LiveRows(self.ram, self.pins, self.clock, lambda caches: self.prefetcher.for_released(caches))
        self.prefetcher: Prefetcher = Prefetcher(self.tiers, self.requests, self.live_rows)
        self.quota_enforcer = QuotaEnforcer(
            self.tiers, self.usage_by_model, self.pruner, self.quotas, self.pins, self.ghosts
        )
        maintenance: list[MaintenanceStep] = [
            self.role_changes.write,
            self.pruner.prune,
            functools.partial(clear_leftovers, self.tiers, self.pins, self.guards),
            self.live_rows.sweep,
            self.quota_enforcer.enforce,
        ]
        self.disk_thread: DiskThread = DiskThread(
            self.tiers, self.ssd_manager, self.ssd_writer, self.recency, maintenance
        )
        self.scrubber = Scrubber(self.tiers, self.disk_thread, self.evictions)
        self._governor = PressureGovernor(self.ram)

    def _build_verbs(self) -> None:
        self.activity, self.misses, self.claims = Activity(), Misses(), Claims(self.tiers.tree)
        self.accounting = GetAccounting(self.tiers, self.registry, self.activity, self.misses)
        # More threads than cores, since each waits for the disk part of the time.
        self._loaders = ThreadPoolExecutor(min(6 + (os.cpu_count() or 1), 14), "kvstore-load")
        self.budgets = Budgets(self.tiers, self.ssd_manager, self.disk_thread, self.pins, self._governor)
        self.getter = Getter(
            tiers=self.tiers,
            shared=self.shared,
            ghosts=self.ghosts,
            recency=self.recency,
            prefetcher=self.prefetcher,
            requests=self.requests,
            loaders=self._loaders,
            accounting=self.accounting,
            model_ids=self.registry.ids,
            hurry=self.disk_thread.wake,
        )
        self.putter = Putter(
            tiers=self.tiers,
            ghosts=self.ghosts,
            recency=self.recency,
            guards=self.guards,
            evictions=self.evictions,
            role_changes=self.role_changes,
            deferred_state=self.deferred_state,
            pruner=self.pruner,
            disk_thread=self.disk_thread,
            ssd_writer=self.ssd_writer,
            requests=self.requests,
            registry=self.registry,
            activity=self.activity,
            upload=self.upload,
        )
        self.flusher = Flusher(
            ram=self.ram,
            shared=self.shared,
            disk_thread=self.disk_thread,
            ssd_manager=self.ssd_manager,
            ssd_writer=self.ssd_writer,
            pruner=self.pruner,
            deferred_state=self.deferred_state,
            role_changes=self.role_changes,
            quotas=self.quotas,
            recency=self.recency,
            registry=self.registry,
        )

    def close(self) -> str | None:
        """Flushes, stops every thread and closes the directory. Returns why, if something that was put is lost."""
        self.disk_thread.end_jobs()
        self.prefetcher.stop()
        problem = self.flusher.flush_to_ssd(_LAST_STALL_SECONDS)
        self.deferred_state.write_all()  # The flush may not have got so far.
        has_lost_some = not self.ssd_manager.is_off and (self.ram.queue.has_unwritten() or self.role_changes.pending)
        lost = problem if has_lost_some else None
        if self.shared:
            not_uploaded = self.shared.flush()
            self.shared.close()
            if self.ssd_manager.is_off:
                lost = not_uploaded
            elif not_uploaded:
                log.warning("%s; the uploads go on after the next start", not_uploaded)
        self._stopping.set()
        self._ticker.join()
        self._loaders.shutdown(cancel_futures=True)
        if self.disk_thread.stop(STALL_SECONDS) and self.prefetcher.join(STALL_SECONDS):
            self.ssd_manager.close()
        return lost

    def _keep_ticking(self) -> None:
        while not self._stopping.wait(_TICK_SECONDS):
            try:
                self._tick()
            except Exception:
                log.exception("housekeeping failed, and goes on")

    def _tick(self) -> None:
        self._governor.tick(self._under_pressure())
        self.ram.fit()
        if self.budgets.expire_pins():
            self.disk_thread.submit_task(self.pins.save)
        if self.registry.take_turn_to_save():
            self.disk_thread.submit_task(self.registry.save)
        self.scrubber.resume()
        self.deferred_state.write_idle()
        self.usage_by_model.refresh()
