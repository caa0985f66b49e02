"""The index and the volumes, kept in step.

Payloads are committed before the index names them and deleted after it forgets them. So the index is right after
a crash, and at worst a volume holds something that it does not know of.
"""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import date
from typing import NamedTuple, Protocol, TypeVar

from kvstore.format import payload
from kvstore.format.clock import Clock
from kvstore.format.payload import Bytes
from kvstore.format.priority import NEVER_USED, LastUse
from kvstore.format.records import Record
from kvstore.format.totals import ChangedChains, Totals
from kvstore.ssd import database
from kvstore.ssd.directory import Directory
from kvstore.ssd.gate import ReaderGate
from kvstore.ssd.index import Edit, Index
from kvstore.ssd.rebuild import as_lost, batches
from kvstore.ssd.volume import OpenVolumes, Placed, Volume, is_state
from kvstore.wire.errors import Damage

log = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass
class SsdCounters:
    """Counts the SSD's work since the daemon started, also across a tier that is closed and opened again."""

    bytes_written: int = 0
    bytes_saved_by_compression: int = 0
    evictions: int = 0
    damaged: int = 0


class Listener(Protocol):
    """Hears, on the disk thread, what the SSD no longer has."""

    def removed(self, keys: Sequence[bytes]) -> None:
        """Reports that the records have left the index."""

    def lost(self, keys: Sequence[bytes]) -> None:
        """Reports that the payloads are gone. The records stay, so that what hangs from them does."""

    def rebuilt(self) -> None:
        """Reports that the index is new, so that anything may have changed."""


class ToWrite(NamedTuple):
    """Gives the SSD one record to store, with its payload and last use."""

    record: Record
    chunks: Iterable[Bytes]
    use: LastUse


class Files:
    """Keeps the index and the volumes in step. Any thread may read. Only the disk thread changes the files.

    Readers that meet damage only note it, for the disk thread to repair. `_noting` guards those notes: the damaged
    keys, `needs_rebuild`, each volume's `suspect`, and the count of damage.
    """

    def __init__(
        self,
        directory: Directory,
        clock: Clock,
        counters: SsdCounters,
        changed_chains: ChangedChains,
        listener: Listener,
    ) -> None:
        self.directory, self.clock, self.counters, self.listener = directory, clock, counters, listener
        self._changed_chains = changed_chains
        self.open_volumes = OpenVolumes(directory.has_full_sync)
        is_clean = directory.take_clean_stop()
        self.volumes = {
            number: Volume(directory.database("volume", number), number, self.open_volumes, is_clean)
            for number in directory.numbers("volume")
        }
        self.index: Index | None = None
        self.index_gate = ReaderGate()
        self.live: dict[int, Totals] = {}
        """By volume. Volume 0 stands for the records whose payloads are lost."""
        self.needs_rebuild = not is_clean
        self._damaged: set[bytes] = set()
        self._noting = threading.Lock()
        self._day = self._bytes_today = 0
        self._last_volume = max(self.volumes, default=0)
        self.index_number = max(directory.numbers("index"), default=0)
        try:
            if not is_clean:
                database.verify_structure(directory.database("index", self.index_number))
            self.open_index(self.index_number)
            day = self.sound_index.day()
            self._day, self._bytes_today = day.used_at, day.bytes
        except (Damage, OSError) as error:
            self.index, self.needs_rebuild = None, True
            if self.volumes:
                self.report(f"the index is unusable ({error})")

    def open_index(self, number: int, create: bool = False) -> None:
        """Switches to the index of that number.

        Readers may still have the last one, which closes when they are done.
        """
        index = Index(self.directory.database("index", number), create, self.directory.has_full_sync)
        chains, live = index.chains(), index.volumes()
        self.clock.resume_after(max((totals.used_at for totals in chains.values()), default=0))
        with self._noting:
            self.index, self.index_number, self.live = index, number, live
            self._damaged = {key for key in self._damaged if (placed := index.placed(key)) and placed.volume}
        self._last_volume = max([self._last_volume, *live])
        self._changed_chains.add(chains)

    def reopen_index(self) -> None:
        """Closes the index and opens it again, while `index_gate` is shut."""
        try:
            self.sound_index.reopen()
        except (Damage, OSError):
            self.index, self.needs_rebuild = None, True
            raise

    def close(self, is_in_place: bool, is_unused: bool) -> None:
        """Closes the files and the directory, and records a clean stop if nothing needs a repair.

        Unless it `is_unused`, each file closes only when its last reader is done.
        """
        if self.index and is_unused:
            self.index.db.close()
        for volume in self.volumes.values():
            volume.retire()
        self.index = None
        if is_in_place and not self.needs_repair:
            with suppress(OSError):
                self.directory.record_clean_stop()
        self.directory.close()

    # ---- Damage ----

    @property
    def needs_repair(self) -> bool:
        return self.needs_rebuild or any(volume.suspect for volume in list(self.volumes.values()))

    def report(self, problem: str) -> None:
        """Counts and logs damage, unless the whole directory has gone."""
        if self.directory.is_in_place():  # A folder that has gone is reported as that.
            with self._noting:
                self.counters.damaged += 1
            log.warning("%s; repairing the store", problem)

    def index_is_damaged(self, problem: object) -> None:
        """Asks for a rebuild of the index, and reports it the first time."""
        with self._noting:
            is_news, self.needs_rebuild = not self.needs_rebuild, True
        if is_news:
            self.report(f"the index is damaged ({problem})")

    def suspect(self, volume: Volume, problem: object) -> None:
        """Asks for a volume's records to be moved out, and reports it the first time."""
        with self._noting:
            is_news, volume.suspect = not volume.suspect, True
        if is_news:
            self.report(f"{volume.path.name} is damaged ({problem})")

    def report_damaged_payload(self, placed: Placed, problem: object) -> None:
        """Makes a record count as lost, and its volume as suspect."""
        with self._noting:
            self._damaged.add(placed.record.key)
        if volume := self.volumes.get(placed.volume):
            self.suspect(volume, problem)
        else:
            self.index_is_damaged(problem)

    def _forget_damage(self, keys: Iterable[bytes]) -> None:
        with self._noting:
            self._damaged.difference_update(keys)

    # ---- Reading ----

    def ask(self, question: Callable[[Index], T]) -> T | None:
        """Returns an answer from the index, or None if that is damaged, in which case the disk thread rebuilds it."""
        try:
            with self.index_gate:
                index = self.index
                return question(index) if index else None
        except Damage as error:
            if index is self.index:
                self.index_is_damaged(error)
        except OSError:
            pass
        return None

    def check_index_size(self) -> None:
        """Sets a truncated index aside, since it must not be read at all. Call it before a round of searches."""
        if index := self.index:
            try:
                index.db.check_size()
            except Damage as error:
                if index is self.index:
                    self.index = None
                    self.index_is_damaged(error)

    def placed(self, key: bytes) -> Placed | None:
        """Returns a record with its place, or None. One whose payload was found damaged is shown as lost."""
        placed = self.ask(lambda index: index.placed(key))
        return as_lost(placed) if placed and key in self._damaged else placed

    def has(self, key: bytes) -> bool:
        """Returns True if the index names the record, even with its payload lost."""
        return bool(self.ask(lambda index: index.has(key)))

    @property
    def bytes_today(self) -> int:
        return self._bytes_today if self._day == date.today().toordinal() else 0

    # ---- Changing ----

    @property
    def sound_index(self) -> Index:
        if self.index is None:
            raise Damage("there is no index")
        return self.index

    @contextmanager
    def edit(self) -> Iterator[Edit]:
        """Yields a write transaction on the index.

        A failure may leave a volume ahead of the index, so it calls for a rebuild.
        """
        try:
            with self.sound_index.edit() as edit:
                yield edit
            self.live = self.sound_index.volumes()
        except Damage as error:
            self.index_is_damaged(error)
            raise
        except OSError:
            self.needs_rebuild = True
            raise
        self._changed_chains.add(edit.changed_chains)

    @contextmanager
    def writing_to(self, volume: Volume) -> Iterator[None]:
        """Makes the volume suspect if the body fails."""
        try:
            yield
        except Damage as error:
            self.suspect(volume, error)
            raise
        except OSError:
            volume.suspect = True  # It may hold pieces that nothing names.
            raise

    def next_volume_number(self) -> int:
        """Returns an unused number, and deletes any file that was left under it."""
        self._last_volume += 1
        database.unlink(self.directory.database("volume", self._last_volume))
        return self._last_volume

    def add_volume(self, number: int, new: bool) -> Volume:
        """Takes in a volume that this daemon has written, or with `new` one that is yet to be created."""
        path = self.directory.database("volume", number)
        self.volumes[number] = Volume(path, number, self.open_volumes, trusted=True, new=new)
        return self.volumes[number]

    def new_volume(self) -> Volume:
        """Returns an empty volume, whose file is created at its first use."""
        return self.add_volume(self.next_volume_number(), new=True)

    def drop_volume(self, volume: Volume) -> None:
        """Forgets a volume and deletes its file."""
        self.volumes.pop(volume.number, None)
        volume.drop()

    def commit(self, placed: Sequence[Placed], uses: dict[bytes, LastUse]) -> None:
        """Names in the index what has just been written to volumes."""
        written = sum(item.stored_bytes for item in placed)
        self.counters.bytes_written += written
        self._day, self._bytes_today = date.today().toordinal(), self.bytes_today + written
        self.directory.sync()
        for batch in batches(placed):
            with self.edit() as edit:
                edit.note_day(self._day, self._bytes_today)
                for item in batch:
                    edit.add(item, uses.get(item.record.key, NEVER_USED))
        self.sound_index.db.sync()
        self._forget_damage(item.record.key for item in placed)

    def commit_new(self, placed: Sequence[Placed], uses: dict[bytes, LastUse]) -> None:
        """Commits records that were not just moved, and counts what compression saved on them."""
        self.commit(placed, uses)
        saved = sum(max(item.record.size - item.stored_bytes, 0) for item in placed)
        self.counters.bytes_saved_by_compression += saved

    def write(self, volume: Volume, items: Sequence[ToWrite]) -> None:
        """Writes records to a volume, and then names them in the index."""
        with self.writing_to(volume):
            placed = volume.write((item.record, payload.encode(item.record.key, item.chunks)) for item in items)
        self.commit_new(placed, {item.record.key: item.use for item in items})

    def update_record(self, placed: Placed) -> None:
        """Replaces a record's description in its volume and in the index, and keeps its payload."""
        if volume := self.volumes.get(placed.volume):
            with self.writing_to(volume):
                volume.update_record(placed)
        with self.edit() as edit:
            edit.add(placed)
        self.sound_index.db.sync()

    def remove(self, keys: Iterable[bytes]) -> None:
        """Removes records, and all that hangs from them."""
        if present := [key for key in keys if self.has(key)]:
            with self.edit() as edit:
                removed = [placed for key in present for placed in edit.remove_subtree(key)]
            self.discard(removed)

    def discard(self, removed: Sequence[Placed]) -> None:
        """Deletes from the volumes what the index has just forgotten."""
        keys = [placed.record.key for placed in removed]
        self._forget_damage(keys)
        self.listener.removed(keys)
        self.sound_index.db.sync()
        by_volume = defaultdict(list)
        for placed in removed:
            by_volume[placed.volume].append(placed)
        # State goes before rows. After a crash between the two, a rebuild would find state that no listing shows.
        # Otherwise whole volumes go first: on a full file system, that makes room for the deletes in the others.
        with_rows = {placed.volume for placed in removed if not is_state(placed.record)}
        for number in sorted(by_volume.keys() & self.volumes.keys(), key=lambda n: (n in with_rows, n in self.live)):
            volume = self.volumes[number]
            if number not in self.live:
                self.drop_volume(volume)
            elif not volume.suspect:
                with suppress(Damage, OSError), self.writing_to(volume):
                    volume.delete(by_volume[number])
            if volume.suspect:
                volume.undeleted.update(placed.record.key for placed in by_volume[number])

    def wipe(self) -> None:
        """Deletes every file before it writes any, so it needs no free space."""
        self.index, self.live, self.needs_rebuild = None, {}, True
        self.remove_old_indexes(keep=0)
        for volume in list(self.volumes.values()):
            self.drop_volume(volume)
        self.directory.sync()
        self.open_index(self.index_number + 1, create=True)
        self.needs_rebuild = False
        with self.edit() as edit:
            edit.note_day(self._day, self._bytes_today)

    def remove_old_indexes(self, keep: int) -> None:
        """Deletes every index file but that of one number."""
        for number in self.directory.numbers("index"):
            if number != keep:
                database.unlink(self.directory.database("index", number))


class VolumeReader:
    """Reads one payload, which may be moved to another volume between two reads."""

    def __init__(self, files: Files, record: Record) -> None:
        self._files, self._record = files, record
        self._created: int | None = None
        self._frames = self._offset = 0

    def _locate(self) -> Placed | None:
        placed = self._files.placed(self._record.key)
        if not (placed and placed.volume and placed.record.describes_same_payload(self._record)):
            return None
        if self._frames and placed.record.created != self._created:
            return None  # It was evicted and put again, perhaps with other bits.
        self._created = placed.record.created
        return placed

    def read(self, chunks: Sequence[Bytes]) -> bool:
        """Fills the next chunks. Returns False if the payload is gone or damaged, and reports damage."""
        failed = None
        while placed := self._locate():
            try:
                self._read(placed, chunks)
                return True
            except Damage as error:
                if placed == failed:  # Twice in the same place, so it was not just being moved.
                    self._files.report_damaged_payload(placed, error)
                    break
                failed = placed
            except OSError:
                break
        return False

    def _read(self, placed: Placed, chunks: Sequence[Bytes]) -> None:
        volume = self._files.volumes.get(placed.volume)
        if volume is None:
            raise Damage(f"volume {placed.volume} is missing")
        with volume.read(placed, self._offset) as pieces:
            reader = payload.Reader(pieces)
            payload.decode(self._record.key, reader, chunks, self._frames)
        self._frames, self._offset = self._frames + len(chunks), self._offset + reader.bytes_read

    def close(self) -> None:
        """Does nothing, since nothing stays open between reads."""
