"""Verifies a store from end to end, and repairs it."""

import functools
from collections.abc import Iterator
from pathlib import Path

from kvstore.engine.tiers import LocalTiers
from kvstore.engine.writer import Writer
from kvstore.ram.tier import RamTier
from kvstore.ssd import database
from kvstore.ssd.directory import Directory, holds_store
from kvstore.ssd.space import Space
from kvstore.ssd.tier import SsdTier
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import Damage, InvalidInput, KVStoreError
from kvstore.wire.limits import MIN_BUDGET_BYTES


def _check_index(ssd: SsdTier) -> list[str]:
    try:
        index = ssd.sound_index
        index.db.check_size()
        try:
            database.verify_structure(index.db.path)
        except Damage:
            ssd.index = None  # Not even a rebuild may read it.
            raise
        problems = index.audit()
    except Damage as error:
        problems = [str(error)]
    problems += [f"volume {number} is missing" for number in ssd.live if number and number not in ssd.volumes]
    if problems:
        ssd.index_is_damaged(Damage(problems[0]))
    return problems


def _check_volume(ssd: SsdTier, number: int) -> list[str]:
    volume = ssd.volumes.get(number)
    if volume is None:
        return []
    ssd.verify(volume)
    return [f"{volume.path.name} is damaged"] if volume.suspect else []


def check(tiers: LocalTiers, writer: Writer) -> Iterator[pb.CheckProgress]:
    """One volume at a time, so that puts go on. The writer repairs before each step."""
    problems: list[str] = []
    progress = pb.CheckProgress()
    if ssd := tiers.ssd:
        problems += writer.call(lambda: _check_index(ssd))
        sizes = writer.call(lambda: {number: volume.disk_bytes for number, volume in ssd.volumes.items()})
        progress.total_bytes = sum(sizes.values())
        for number, size in sizes.items():
            yield progress
            problems += writer.call(functools.partial(_check_volume, ssd, number))
            progress.checked_bytes += size
    progress.problems.extend(problems + writer.call(tiers.audit))
    if ssd and ssd.needs_repair and writer.space and not writer.space.can_repair():
        raise KVStoreError("the store needs a repair, and the file system has no room for it")
    progress.done = True
    yield progress


def check_directory(path: Path) -> Iterator[pb.CheckProgress]:
    """For a store whose daemon is stopped. No budget applies, so nothing is evicted."""
    if not holds_store(path):
        raise InvalidInput(f"{path} holds no store")
    tiers, ssd = LocalTiers(RamTier(MIN_BUDGET_BYTES)), SsdTier(Directory(path))
    tiers.attach(ssd)
    writer = Writer(tiers, pinned=())
    writer.space = Space(ssd, budget_bytes=2**62, daily_write_bytes=None)
    writer.start()
    try:
        for progress in check(tiers, writer):
            if progress.done and ssd.counters.damaged and not progress.problems:
                progress.problems.append("damage was found while opening the store")
            yield progress
    finally:
        if writer.stop():
            ssd.close()
            ssd.directory.close()
