"""Makes a new index from the volumes, keeping what can still be read of the old one."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from kvstore.format.records import Kind
from kvstore.ssd import database
from kvstore.ssd.index import Index
from kvstore.ssd.volume import Placed, Volume
from kvstore.wire.errors import Damage

T = TypeVar("T")

_RECORDS_PER_COMMIT = 1000


def batches(items: Iterable[T], size: int = _RECORDS_PER_COMMIT) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, size)):
        yield batch


def as_lost(placed: Placed) -> Placed:
    """A record without its volume. One that has no payload has lost nothing."""
    return Placed(replace(placed.record, lost=placed.record.size > 0), 0, 0)


def _readable(volume: Volume) -> Iterator[Placed]:
    try:
        for placed in volume.records():
            if placed:
                yield placed
            else:
                volume.suspect = True
    except Damage:
        volume.suspect = True


def _salvage(old: Index) -> Iterator[Placed]:
    with suppress(Damage):
        for key, sealed in old.db.scan(old.records):
            with suppress(Damage):
                yield Placed.unpack(key, sealed)


def _last_use(old: Index | None, placed: Placed, now: int) -> int:
    with suppress(Damage):
        if old and 0 < (stamp := old.stamp(placed.record.key)) <= now:
            return stamp
    return placed.record.created


def rebuild(path: Path, volumes: list[Volume], old: Index | None, now: int) -> tuple[Index, int]:
    """The new index, and the number of payloads that the old one had and no volume has.

    Volumes that turn out to be damaged, or to hold what the index has no use for, are marked suspect.
    """
    draft = Path(f"{path}.new")
    database.unlink(draft)
    index = Index(draft, create=True)
    try:
        _copy_volumes(index, volumes, old, now)
        lost = _copy_old(index, old, now) if old else 0
        _remove_orphans(index, volumes)
        index.db.sync()
        index.db.close()
        draft.replace(path)
    finally:
        index.db.close()
        database.unlink(draft)
    return Index(path, create=False), lost


def _copy_volumes(index: Index, volumes: list[Volume], old: Index | None, now: int) -> None:
    # A record is in two volumes if a move was cut short. The newer volume has the copy to keep.
    for volume in sorted(volumes, key=lambda volume: -volume.number):
        for batch in batches(_readable(volume)):
            with index.edit() as edit:
                for placed in batch:
                    if edit.placed(placed.record.key):
                        volume.suspect = True
                    else:
                        edit.add(placed, _last_use(old, placed, now))


def _copy_old(index: Index, old: Index, now: int) -> int:
    lost = 0
    for batch in batches(p for p in _salvage(old) if not index.has(p.record.key)):
        with index.edit() as edit:
            for placed in batch:
                edit.add(as_lost(placed), _last_use(old, placed, now))
                lost += placed.stored_bytes > 0
    with suppress(Damage):
        chains, day = old.chains(), old.day()
        with index.edit() as edit:
            edit.note_day(day.used_at, day.bytes)
            for root, totals in chains.items():
                edit.note_use(root, totals.hits, totals.used_at)
    return lost


def _remove_orphans(index: Index, volumes: list[Volume]) -> None:
    by_number = {volume.number: volume for volume in volumes}
    for record in (placed.record for placed in _salvage(index)):
        if record.kind != Kind.ROOT and not index.has(record.parent):
            with index.edit() as edit:
                for placed in edit.remove_subtree(record.key):
                    if placed.volume:
                        by_number[placed.volume].suspect = True
