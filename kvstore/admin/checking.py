"""Verifies a store from end to end, and repairs it."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from kvstore.engine.disk_thread import Job, as_job
from kvstore.engine.parts import Parts
from kvstore.ssd.directory import contains_store
from kvstore.ssd.tier import SsdTier
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput, KVStoreError
from kvstore.wire.limits import MIN_BUDGET_BYTES


def check(parts: Parts) -> Iterator[pb.CheckProgress]:
    """Each step is a job, so the disk thread repairs what it found before the next."""
    tiers = parts.tiers

    def run(job: Job[Any]) -> Any:
        return parts.disk_thread.submit_job(job).result()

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
    """For a store whose daemon is stopped. No budget applies, so nothing is evicted and no pin is released."""
    if not contains_store(path):
        raise InvalidInput(f"{path} holds no store")
    parts = Parts(path, MIN_BUDGET_BYTES, None, None)
    parts.ssd_manager.turn_on(2**62)
    parts.disk_thread.start()
    try:
        for progress in check(parts):
            if progress.done and parts.ssd_counters.damaged and not progress.problems:
                progress.problems.append("damage was found while opening the store")
            yield progress
    finally:
        if parts.disk_thread.stop(timeout=60) and (ssd := parts.tiers.ssd):
            ssd.close(is_unused=True)
