"""Verifies a running store from end to end, and repairs it."""

import functools
from collections.abc import Iterator

from kvstore.errors import Damage
from kvstore.ssd import database
from kvstore.ssd.tier import SsdTier
from kvstore.tiers import LocalTiers
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.writer import Writer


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
    progress.done = True
    yield progress
