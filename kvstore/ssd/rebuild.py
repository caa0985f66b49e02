"""Makes a new index from the volumes, keeping what can still be read of the old one."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from kvstore.format.priority import LastUse
from kvstore.format.records import Kind
from kvstore.ssd import database
from kvstore.ssd.index import Index
from kvstore.ssd.volume import Placed, Volume
from kvstore.wire.errors import Damage

T = TypeVar("T")

_RECORDS_PER_COMMIT = 1000


def batches(items: Iterable[T], size: int = _RECORDS_PER_COMMIT) -> Iterator[list[T]]:
    """Yields the items in lists of that size, of which the last may be shorter."""
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, size)):
        yield batch


def as_lost(placed: Placed) -> Placed:
    """Returns a record without its volume. One that has no payload has lost nothing."""
    return Placed(replace(placed.record, lost=placed.record.size > 0), 0, 0)


def _readable(volume: Volume) -> Iterator[Placed]:
    try:
        keys = [key for key in volume.keys() if key not in volume.undeleted]  # noqa: SIM118
        unnamed_pieces = volume.count_pieces()
    except Damage:
        volume.suspect = True
        return
    for key in keys:
        try:
            if placed := volume.placed(key):
                unnamed_pieces -= placed.num_pieces
                yield placed
        except Damage:
            volume.suspect = True
    if unnamed_pieces:  # A crash came between a payload and its record. No eviction could ever find those rows.
        volume.suspect = True


def _salvage(old: Index) -> Iterator[Placed]:
    with suppress(Damage):
        for key, sealed in old.db.scan(old.records):
            with suppress(Damage):
                yield Placed.unpack(key, sealed)


class Rebuild:
    """Makes a new index from the volumes in slices, during which nothing else may change the store.

    Volumes that turn out to be damaged, or to hold what the index has no use for, become suspect.
    """

    def __init__(self, path: Path, volumes: list[Volume], old: Index | None, now: int) -> None:
        self._path, self._volumes, self._old, self._now = path, volumes, old, now
        self.lost = 0
        """Payloads that the old index had, and no volume has."""

    def run(self) -> Iterator[None]:
        """Writes the index as a draft, yielding between slices, and renames it into place once it is whole."""
        draft = Path(f"{self._path}.new")
        database.unlink(draft)
        index = Index(draft, create=True, syncs_commits=False)
        try:
            yield from self._copy_volumes(index)
            if self._old:
                yield from self._copy_old(index, self._old)
            yield from self._remove_orphans(index)
            index.db.sync()
            index.db.close()
            draft.replace(self._path)
        finally:
            index.db.close()
            database.unlink(draft)

    def _last_use(self, placed: Placed) -> LastUse:
        with suppress(Damage):
            if self._old and 0 < (use := self._old.last_use(placed.record.key)).stamp <= self._now:
                return use
        return LastUse(placed.record.created)

    def _copy_volumes(self, index: Index) -> Iterator[None]:
        # A record is in two volumes if a move was cut short. The newer volume has the copy to keep.
        for volume in sorted(self._volumes, key=lambda volume: -volume.number):
            for batch in batches(_readable(volume)):
                with index.edit() as edit:
                    for placed in batch:
                        if edit.placed(placed.record.key):
                            volume.suspect = True
                        else:
                            edit.add(placed, self._last_use(placed))
                yield

    def _copy_old(self, index: Index, old: Index) -> Iterator[None]:
        for batch in batches(_salvage(old)):
            with index.edit() as edit:
                for placed in batch:
                    if not edit.placed(placed.record.key):
                        edit.add(as_lost(placed), self._last_use(placed))
                        if placed.stored_bytes:
                            self.lost += 1
            yield
        with suppress(Damage):
            chains, day = old.chains(), old.day()
            with index.edit() as edit:
                edit.note_day(day.used_at, day.bytes)
                for root, totals in chains.items():
                    edit.note_use(root, totals.hits, totals.used_at)

    def _remove_orphans(self, index: Index) -> Iterator[None]:
        by_number = {volume.number: volume for volume in self._volumes}
        for batch in batches(placed.record for placed in _salvage(index)):
            with index.edit() as edit:
                orphans = [each for each in batch if each.kind != Kind.ROOT and not edit.placed(each.parent)]
                for placed in (placed for record in orphans for placed in edit.remove_subtree(record.key)):
                    if placed.volume:
                        by_number[placed.volume].suspect = True
            yield
