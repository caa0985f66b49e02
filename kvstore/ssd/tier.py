"""The SSD tier: the index and the volumes, kept in step.

Any thread may read. Only the writer's thread calls the methods that change anything. Payloads are
committed before the index names them and deleted after it forgets them, so the index is right after
a crash, and at worst a volume holds something that it does not know of.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import date
from typing import TypeVar

from kvstore.format import payload
from kvstore.format.payload import Bytes
from kvstore.format.records import Record
from kvstore.ssd import database
from kvstore.ssd.directory import Directory
from kvstore.ssd.index import Index, Totals
from kvstore.ssd.rebuild import as_lost, batches, rebuild
from kvstore.ssd.volume import OpenVolumes, Placed, Volume
from kvstore.wire.errors import Damage

log = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass
class Counters:
    bytes_written: int = 0
    bytes_saved_by_compression: int = 0
    evictions: int = 0
    damaged: int = 0


class SsdTier:
    def __init__(self, directory: Directory) -> None:
        self.directory = directory
        self.counters = Counters()
        self.on_gone: Callable[[Sequence[bytes]], None] = lambda keys: None
        """Told of records that have left the SSD or lost their payload."""
        self._open_volumes = OpenVolumes()
        clean = directory.take_clean_mark()
        self.volumes = {
            n: Volume(directory.database("volume", n), n, self._open_volumes, clean)
            for n in directory.numbers("volume")
        }
        self.index: Index | None = None
        self.live: dict[int, Totals] = {}
        self.needs_rebuild = not clean
        self._damaged: set[bytes] = set()
        self._day, self._bytes_today = 0, 0
        self._index_number = max(directory.numbers("index"), default=0)
        try:
            self._open_index(clean)
        except (Damage, OSError) as error:
            self.index, self.needs_rebuild = None, True
            if self.volumes:
                self.report(f"the index is unusable ({error})")
        self._last_volume = max([*self.volumes, *self.live], default=0)

    def _open_index(self, clean: bool) -> None:
        path = self.directory.database("index", self._index_number)
        if not clean:
            database.verify_structure(path)
        self.index = Index(path, create=False)
        self.live = self.index.volumes()
        day = self.index.day()
        self._day, self._bytes_today = day.used_at, day.bytes

    def close(self) -> None:
        for volume in self.volumes.values():
            volume.close()
        if self.index:
            self.index.db.close()
        if not self.needs_repair:
            with suppress(OSError):
                self.directory.mark_clean()

    def report(self, problem: str) -> None:
        self.counters.damaged += 1
        log.warning("%s; repairing the store", problem)

    # ---- Reading ----

    def ask(self, question: Callable[[Index], T]) -> T | None:
        """An answer from the index; None if that is damaged, in which case the writer rebuilds it."""
        index = self.index
        try:
            return question(index) if index else None
        except Damage as error:
            if index is self.index:
                self.index_is_damaged(error)
        except OSError:
            pass
        return None

    def index_is_damaged(self, error: Damage) -> None:
        if not self.needs_rebuild:
            self.report(f"the index is damaged ({error})")
        self.needs_rebuild = True

    def check_index_size(self) -> None:
        """Call before a round of searches: a truncated index must not be read at all."""
        if index := self.index:
            try:
                index.db.check_size()
            except Damage as error:
                if index is self.index:
                    self.index = None
                    self.index_is_damaged(error)

    def placed(self, key: bytes) -> Placed | None:
        placed = self.ask(lambda index: index.placed(key))
        return as_lost(placed) if placed and key in self._damaged else placed

    def has(self, key: bytes) -> bool:
        return bool(self.ask(lambda index: index.has(key)))

    def find(self, key: bytes) -> Record | None:
        placed = self.placed(key)
        return placed.record if placed else None

    def neighbour(self, path: bytes, reverse: bool) -> tuple[bytes, bytes] | None:
        return self.ask(lambda index: index.neighbour(path, reverse))

    @contextmanager
    def _payload(self, placed: Placed) -> Iterator[Iterator[Bytes]]:
        volume = self.volumes.get(placed.volume)
        if volume is None:
            raise Damage(f"volume {placed.volume} is missing")
        with volume.read(placed) as pieces:
            yield pieces

    def load(self, record: Record, chunks: Sequence[Bytes]) -> bool:
        """Fills the chunks with a payload. False if it was evicted meanwhile, or is damaged."""
        failed, problem = None, ""
        while (placed := self.placed(record.key)) and placed.volume:
            if not placed.record.describes_same_payload(record):
                break
            if placed == failed:  # Twice in the same place, so it was not just being moved.
                self._condemn(placed, problem)
                break
            try:
                with self._payload(placed) as pieces:
                    payload.decode(record.key, payload.Reader(pieces), chunks)
                return True
            except Damage as error:
                failed, problem = placed, str(error)
            except OSError:
                break
        return False

    def _condemn(self, placed: Placed, problem: str) -> None:
        self._damaged.add(placed.record.key)
        if volume := self.volumes.get(placed.volume):
            self._suspect(volume, problem)
        else:
            self.index_is_damaged(Damage(problem))

    def _suspect(self, volume: Volume, problem: str) -> None:
        if not volume.suspect:
            self.report(f"{volume.path.name} is damaged ({problem})")
        volume.suspect = True

    @property
    def needs_repair(self) -> bool:
        return self.needs_rebuild or any(volume.suspect for volume in list(self.volumes.values()))

    @property
    def bytes_today(self) -> int:
        return self._bytes_today if self._day == date.today().toordinal() else 0

    # ---- Changing ----

    @property
    def sound_index(self) -> Index:
        if self.index is None:
            raise Damage("there is no index")
        return self.index

    def new_volume(self) -> Volume:
        self._last_volume += 1
        path = self.directory.database("volume", self._last_volume)
        database.unlink(path)
        volume = Volume(path, self._last_volume, self._open_volumes, trusted=True, new=True)
        self.volumes[volume.number] = volume
        return volume

    def _commit(self, placed: list[Placed], stamps: dict[bytes, int]) -> None:
        written = sum(item.stored_bytes for item in placed)
        self.counters.bytes_written += written
        self._day, self._bytes_today = date.today().toordinal(), self.bytes_today + written
        index = self.sound_index
        self.directory.sync()
        for batch in batches(placed):
            with index.edit() as edit:
                edit.note_day(self._day, self._bytes_today)
                for item in batch:
                    edit.add(item, stamps.get(item.record.key, 0))
        index.db.sync()
        self._damaged.difference_update(item.record.key for item in placed)
        self.live = index.volumes()

    def write(self, volume: Volume, items: Sequence[tuple[Record, Iterable[Bytes], int]]) -> None:
        """Stores records with their raw chunks and their last use."""
        try:
            placed = volume.write((record, payload.encode(record.key, chunks)) for record, chunks, _ in items)
        except Damage as error:
            self._suspect(volume, str(error))
            raise
        except OSError:
            volume.suspect = True  # It may hold pieces that nothing names.
            raise
        self._commit(placed, {record.key: stamp for record, _, stamp in items})
        self.counters.bytes_saved_by_compression += sum(max(p.record.size - p.stored_bytes, 0) for p in placed)

    def discard(self, removed: list[Placed]) -> None:
        """Deletes from the volumes what the index has just forgotten."""
        self.sound_index.db.sync()
        self.live = self.sound_index.volumes()
        keys = [placed.record.key for placed in removed]
        self._damaged.difference_update(keys)
        self.on_gone(keys)
        by_volume = defaultdict(list)
        for placed in removed:
            by_volume[placed.volume].append(placed)
        for number, items in by_volume.items():
            volume = self.volumes.get(number)
            if volume and number not in self.live:
                self._drop(volume)
            elif volume and not volume.suspect:
                try:
                    volume.delete(items)
                except Damage as error:
                    self._suspect(volume, str(error))
                except OSError:
                    volume.suspect = True

    def remove(self, keys: Iterable[bytes]) -> None:
        """Removes records, and all that hangs from them."""
        if present := [key for key in keys if self.has(key)]:
            with self.sound_index.edit() as edit:
                removed = [placed for key in present for placed in edit.remove_subtree(key)]
            self.discard(removed)

    def _drop(self, volume: Volume) -> None:
        self.volumes.pop(volume.number).drop()

    def _contents(self, volume: Volume) -> Iterator[tuple[Placed, bool]]:
        """The records that the index has in a volume, and whether each payload is intact."""
        try:
            for found in volume.records():
                if found is None or self.sound_index.placed(found.record.key) != found:
                    self._suspect(volume, "it disagrees with the index")
                    continue
                try:
                    with volume.read(found) as pieces:
                        payload.verify(found.record.key, pieces, found.record.size)
                except Damage as error:
                    self._condemn(found, str(error))
                    yield found, False
                else:
                    yield found, True
        except Damage as error:
            self._suspect(volume, str(error))

    def verify(self, volume: Volume) -> None:
        """Reads all of a volume, and marks it suspect if anything is wrong."""
        try:
            volume.verify_structure()
        except Damage as error:
            self._suspect(volume, str(error))
            return
        if sum(1 for _ in self._contents(volume)) != self.live.get(volume.number, Totals()).records:
            self._suspect(volume, "it lacks records that the index names")

    def evacuate(self, volume: Volume) -> None:
        """Moves what is intact to a new volume, and gives the file back to the system."""

        def stored_form(placed: Placed) -> Iterator[Bytes]:
            with volume.read(placed) as pieces:
                yield from pieces

        target = None
        for batch in batches(self._contents(volume)):
            if intact := [placed for placed, is_intact in batch if is_intact]:
                target = target or self.new_volume()
                self._commit(target.write((placed.record, stored_form(placed)) for placed in intact), {})
            if lost := [as_lost(placed) for placed, is_intact in batch if not is_intact]:
                self._commit(lost, {})
                self.on_gone([placed.record.key for placed in lost])
        self._drop(volume)
        if volume.number in self.live:
            self.needs_rebuild = True  # Only the index knows what else was there.

    def repair(self) -> None:
        """Call only if `needs_repair`."""
        while self.needs_repair:
            if self.needs_rebuild:
                self.rebuild_index()
            for volume in [volume for volume in self.volumes.values() if volume.suspect]:
                self.evacuate(volume)

    def rebuild_index(self) -> None:
        self.check_index_size()
        path = self.directory.database("index", self._index_number + 1)
        volumes = list(self.volumes.values())
        index, lost = rebuild(path, volumes, self.index, time.time_ns())
        self.directory.sync()
        self._index_number += 1
        self.index, self.live, self.needs_rebuild = index, index.volumes(), False
        self._damaged = {key for key in self._damaged if (p := index.placed(key)) and p.volume}
        for number in self.directory.numbers("index")[:-1]:
            database.unlink(self.directory.database("index", number))
        if lost:
            self.report(f"{lost} payloads are lost with their volume")
        for volume in volumes:
            if volume.number not in self.live:
                self._drop(volume)
