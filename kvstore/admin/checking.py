"""Verifies a store from end to end, and repairs it."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from kvstore.engine.active_requests import ActiveRequests
from kvstore.engine.deferred_state import DeferredState
from kvstore.engine.disk_thread import DiskThread, Job, as_job
from kvstore.engine.eviction_log import EvictionLog
from kvstore.engine.model_registry import ModelRegistry
from kvstore.engine.pruner import Pruner
from kvstore.engine.recency import Recency
from kvstore.engine.ssd_manager import SsdManager
from kvstore.engine.ssd_writer import SsdWriter
from kvstore.engine.tiers import LocalTiers
from kvstore.format.clock import Clock
from kvstore.format.totals import ChangedChains
from kvstore.matching.ghosts import Ghosts
from kvstore.ram.tier import RamTier
from kvstore.retention.pins import Pins
from kvstore.retention.put_guards import PutGuards
from kvstore.retention.quotas import Quotas
from kvstore.ssd.directory import contains_store
from kvstore.ssd.files import SsdCounters
from kvstore.ssd.tier import SsdTier
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput, KVStoreError
from kvstore.wire.limits import MIN_BUDGET_BYTES


def check(tiers: LocalTiers, disk_thread: DiskThread) -> Iterator[pb.CheckProgress]:
    """Verifies the index, each volume and RAM, and yields its progress.

    Each step is a job, so the disk thread repairs what it found before the next.
    """

    def run(job: Job[Any]) -> Any:
        return disk_thread.submit_job(job).result()

    def on_ssd(job: Callable[[SsdTier], Job[Any]]) -> Job[Any]:
        return (yield from job(tiers.ssd)) if tiers.ssd else []

    progress = pb.CheckProgress()
    problems = run(on_ssd(SsdTier.verify_index))
    sizes = dict(run(on_ssd(lambda ssd: as_job(ssd.volume_sizes))))
    progress.total_bytes = sum(sizes.values())
    for number, size in sizes.items():
        yield progress
        problems += run(on_ssd(lambda ssd, number=number: ssd.verify_volume(number)))  # type: ignore[misc]
        progress.checked_bytes += size
    progress.problems.extend(problems + run(as_job(tiers.audit)))
    if (ssd := tiers.ssd) and ssd.needs_repair and not ssd.can_repair():
        raise KVStoreError("the store needs a repair, and the file system has no room for it")
    progress.done = True
    yield progress


def check_directory(path: Path) -> Iterator[pb.CheckProgress]:
    """Checks and repairs a store whose daemon is stopped, and yields its progress.

    No budget applies, so nothing is evicted and no pin is released.
    """
    if not contains_store(path):
        raise InvalidInput(f"{path} holds no store")
    clock, changed_chains, pins, ghosts, counters = Clock(), ChangedChains(), Pins(), Ghosts(), SsdCounters()
    tiers = LocalTiers(RamTier(MIN_BUDGET_BYTES, pins, changed_chains, ghosts))
    recency = Recency(tiers, clock, changed_chains)
    open_tier = functools.partial(
        SsdTier,
        daily_write_bytes=None,
        clock=clock,
        counters=counters,
        changed_chains=changed_chains,
        listener=tiers,
        pinned=pins,
        ghosts=ghosts,
        save_uses=recency.save,
    )
    ssd_manager = SsdManager(path, open_tier, tiers, ghosts, pins, Quotas(), ModelRegistry(), EvictionLog(clock), None)
    pruner = Pruner(tiers, pins, PutGuards(), DeferredState(tiers.ram, lambda key: None), recency)
    ssd_writer = SsdWriter(tiers, pruner, ActiveRequests(tiers.ram, lambda: None))
    disk_thread = DiskThread(tiers, ssd_manager, ssd_writer, recency, maintenance=[])
    ssd_manager.turn_on(2**62)
    disk_thread.start()
    try:
        for progress in check(tiers, disk_thread):
            if progress.done and counters.damaged and not progress.problems:
                progress.problems.append("damage was found while opening the store")
            yield progress
    finally:
        if disk_thread.stop(timeout=60) and (ssd := tiers.ssd):
            ssd.close(is_unused=True)
