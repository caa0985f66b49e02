"""A volume: payloads in pieces of one size, and a copy of their records from which to rebuild the index."""

import ctypes
import itertools
import mmap
import struct
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kvstore.format import payload
from kvstore.format.payload import Bytes
from kvstore.format.records import Kind, Record, seal, unseal
from kvstore.ssd import database
from kvstore.ssd.database import Database, Extent
from kvstore.ssd.gate import ReaderGate
from kvstore.wire.errors import Damage
from kvstore.wire.limits import GIB, MIB

PIECE_BYTES = MIB - 16  # With LMDB's page header, a whole number of pages.
LEAST_COMMIT_BYTES = 8 * MIB
_TABLES = ("records", "pieces")
_READ_AHEAD_BYTES = 8 * MIB
_MAP_BYTES = 8 * GIB
_MAX_OPEN = 8
_TICK_KEY = b"tick"
_libc = ctypes.CDLL(None)


@dataclass(frozen=True, slots=True)
class Placed:
    """Pairs a record on the SSD with its volume and its size there."""

    record: Record
    volume: int
    """0 if the payload is lost."""
    stored_bytes: int

    def pack(self) -> bytes:
        """Returns the sealed form that both the index and the volume store."""
        return seal(self.record.key, self.record.fields(), self.volume, self.stored_bytes)

    @classmethod
    def unpack(cls, key: bytes, sealed: bytes) -> "Placed":
        """Rebuilds one from what `pack` returned. Raises Damage."""
        values = unseal(key, sealed)
        if len(values) != 3 or not all(type(value) is int and value >= 0 for value in values[1:]):
            raise Damage("a record's location is malformed")
        return cls(Record.from_fields(key, values[0]), values[1], values[2])

    @property
    def num_pieces(self) -> int:
        return -(-self.stored_bytes // PIECE_BYTES)

    def cost_bytes(self, page_bytes: int) -> int:
        """Returns roughly what it takes of its volume."""
        pieces, tail = divmod(self.stored_bytes, PIECE_BYTES)
        tail = 2 * tail if tail < page_bytes // 2 else -(-(tail + 16) // page_bytes) * page_bytes
        return pieces * (MIB + 128) + tail + 2 * len(self.record.info) + len(self.record.tokens) + 512


def is_state(record: Record) -> bool:
    """Returns True for window rows and checkpoints with a payload, which have volumes of their own."""
    return record.kind > Kind.BLOCK and record.size > 0


def _piece_key(key: bytes, index: int) -> bytes:
    return key + struct.pack(">I", index)


def _pieces(fragments: Iterable[Bytes]) -> Iterator[Bytes]:
    """Regroups the fragments. Each piece is valid until the next is asked for."""
    piece, filled = np.empty(PIECE_BYTES, np.uint8), 0
    for fragment in fragments:
        while len(fragment):
            count = min(len(fragment), PIECE_BYTES - filled)
            piece[filled : filled + count] = fragment[:count]
            fragment, filled = fragment[count:], filled + count
            if filled == PIECE_BYTES:
                yield piece
                filled = 0
    if filled:
        yield piece[:filled]


def _read_ahead(piece: Bytes, num_bytes: int) -> None:
    """Asks the system to read on past a piece.

    The next pieces usually follow this one in the file. Unasked, macOS reads a mapping 128 KiB at a time.
    """
    start = (piece.ctypes.data + len(piece)) // mmap.PAGESIZE * mmap.PAGESIZE
    _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(min(num_bytes, _READ_AHEAD_BYTES)), mmap.MADV_WILLNEED)


class OpenVolumes:
    """Closes the volumes that were used least recently, since each takes 3 MiB of LMDB's heap.

    It also has the settings that they share.
    """

    def __init__(self, syncs_commits: bool) -> None:
        self.syncs_commits = syncs_commits
        self.commit_bytes = LEAST_COMMIT_BYTES
        """LMDB holds a transaction's pages in the heap. But on macOS each commit flushes the whole drive."""
        self._recent: dict[Volume, None] = {}
        self._lock = threading.Lock()

    def note_use(self, volume: "Volume") -> None:
        """Makes a volume the latest used, and closes the oldest idle ones past the limit."""
        with self._lock:
            self._recent.pop(volume, None)
            self._recent[volume] = None
            for old in list(self._recent)[:-_MAX_OPEN]:
                if old.close():
                    del self._recent[old]


class Volume:
    """Stores payloads and their records in one LMDB file. Any thread may read. Only the disk thread changes it.

    `_lock` guards opening and closing, and `_verifying` lets one thread walk the file while the others wait.
    """

    def __init__(self, path: Path, number: int, others: OpenVolumes, trusted: bool, new: bool = False) -> None:
        self.path, self.number, self._others = path, number, others
        self.disk_bytes = database.disk_bytes(path)
        self.suspect = False
        """Damage was seen in it. It takes no more writes, and its records will be moved out."""
        self.moved_bytes: int | None = None
        """While its records are being moved out: how much of it is in another volume already."""
        self.undeleted: set[bytes] = set()
        """Keys that the index has forgotten, and that a suspect volume could not."""
        self.gate = ReaderGate()
        self.is_scrubbed = new
        """It is known to hold nothing that was deleted."""
        self.is_being_scrubbed = False
        self._is_for_state: bool | None = None
        self._trusted, self._verified, self._new = trusted, new, new
        self._database: Database | None = None
        self._users = 0
        self._dropped = False
        self._lock, self._verifying = threading.Lock(), threading.Lock()

    @contextmanager
    def _open(self, writing: bool = False) -> Iterator[Database]:
        # Reads after an orderly stop skip the walk, which would delay the first hit.
        if not self._verified and (writing or not self._trusted):
            with self._verifying:
                if not self._verified:
                    self.verify_structure()
        if writing:
            self.is_scrubbed = False
        with self.gate, self._using() as db:
            yield db

    @contextmanager
    def _using(self) -> Iterator[Database]:
        with self._lock:
            if self._database is None:
                if self._dropped:
                    raise Damage(f"{self.path.name} is no longer part of the store")
                self._database = Database(self.path, _TABLES, _MAP_BYTES, self._new, self._others.syncs_commits)
            db, self._new = self._database, False
            self._users += 1
        try:
            self._others.note_use(self)
            db.check_size()
            yield db
        finally:
            with self._lock:
                self._users -= 1
            if self._dropped:
                self.close()

    def verify_structure(self) -> None:
        """Walks the file's pages, and raises Damage if LMDB could not safely read them."""
        database.verify_structure(self.path)
        self._verified = True

    def measure(self) -> None:
        """Brings `disk_bytes` up to date."""
        self.disk_bytes = database.disk_bytes(self.path)

    def close(self) -> bool:
        """Closes the file until its next use, and returns False if it is in use now."""
        with self._lock:
            if self._database and not self._users:
                self._database.close()
                self._database = None
            return self._database is None

    def drop(self) -> None:
        """Deletes the file. The file system gets the space back when the last reader is done."""
        database.unlink(self.path)
        self.retire()

    def retire(self) -> None:
        """Closes it for good, when the last reader is done."""
        self._dropped = True
        self.close()

    @contextmanager
    def read(self, placed: Placed, offset: int = 0) -> Iterator[Iterator[Bytes]]:
        """Yields the stored form of a payload from an offset on, as views that are valid only inside the `with`."""
        with self._open() as db, db.read(buffers=True) as txn:

            def pieces() -> Iterator[Bytes]:
                for index in range(offset // PIECE_BYTES, placed.num_pieces):
                    found = txn.get(_piece_key(placed.record.key, index), db=db.tables[1])
                    if found is None:
                        raise Damage(f"{self.path.name} lacks part of a payload")
                    piece, left = np.frombuffer(found, np.uint8), placed.stored_bytes - (index + 1) * PIECE_BYTES
                    if left > 0 and index % (_READ_AHEAD_BYTES // MIB // 2) == 0:
                        _read_ahead(piece, left)
                    yield piece[max(offset - index * PIECE_BYTES, 0) :]

            yield pieces()

    @contextmanager
    def lending(self) -> Iterator[tuple[int, Callable[[Placed], list[Extent]]]]:
        """Yields a read-only descriptor, and a way to locate payloads.

        No write reuses their pages inside the `with`.
        """
        with self._open() as db, db.read(buffers=True) as txn, open(self.path, "rb", buffering=0) as file:
            cursor, known = txn.cursor(db.tables[1]), dict[bytes, Extent]()

            def locate(placed: Placed) -> list[Extent]:
                keys = (_piece_key(placed.record.key, index) for index in range(placed.num_pieces))
                extents = []
                for key in keys:
                    if key not in known:
                        known.update(db.locate(cursor, key))
                    extents.append(known.get(key, Extent(0, 0)))
                sealed = txn.get(placed.record.key, db=db.tables[0])
                is_the_same = sealed is not None and Placed.unpack(placed.record.key, bytes(sealed)) == placed
                if not is_the_same or sum(extent.size for extent in extents) != placed.stored_bytes:
                    raise Damage(f"{self.path.name} lacks part of a payload")
                return extents

            yield file.fileno(), locate

    def is_for_state(self) -> bool:
        """Returns True if it is for windows and checkpoints' state, and not for blocks."""
        if self._is_for_state is None:
            with self._open() as db:
                sample = [Placed.unpack(*item) for item in itertools.islice(db.scan(db.tables[0], batch=8), 8)]
            if not sample:
                return False
            self._is_for_state = any(is_state(placed.record) for placed in sample)
        return self._is_for_state

    def keys(self) -> list[bytes]:
        """Returns the keys of all its records, whether or not the index names them."""
        with self._open() as db:
            return [key for key, _ in db.scan(db.tables[0])]

    def count(self) -> int:
        """Returns the number of its records."""
        with self._open() as db:
            return db.count(db.tables[0])

    def count_pieces(self) -> int:
        """Returns the number of its payloads' pieces, whether or not a record names them."""
        with self._open() as db, db.read() as txn:
            has_tick = txn.get(_TICK_KEY, db=db.tables[1]) is not None
            return int(txn.stat(db.tables[1])["entries"]) - has_tick

    def placed(self, key: bytes) -> Placed | None:
        """Returns its own copy of a record, or None. Raises Damage if that is damaged."""
        with self._open() as db:
            sealed = db.get(db.tables[0], key)
        placed = None if sealed is None else Placed.unpack(key, sealed)
        if placed and placed.volume != self.number:
            raise Damage("a record belongs to another volume")
        return placed

    def write(self, items: Iterable[tuple[Record, Iterable[Bytes]]]) -> list[Placed]:
        """Stores records with the stored form of their payloads. They are durable when this returns."""
        was_scrubbed = self.is_scrubbed
        with self._open(writing=True) as db:
            written = self._write(db, items)
        self.is_scrubbed = was_scrubbed  # What LMDB has left lying about are only copies of what is live.
        return written

    def _write(self, db: Database, items: Iterable[tuple[Record, Iterable[Bytes]]]) -> list[Placed]:
        records, pieces = db.tables
        written: list[Placed] = []

        def puts() -> Iterator[tuple[bytes, bytes | memoryview, object]]:
            for record, fragments in items:
                size = 0
                for index, piece in enumerate(_pieces(fragments)):
                    size += len(piece)
                    yield _piece_key(record.key, index), piece.data, pieces
                # After its pieces, so that no commit has a record without them.
                written.append(Placed(record, self.number, size))
                yield record.key, written[-1].pack(), records

        pending = puts()
        try:
            for first in pending:
                with db.write() as txn:
                    uncommitted = 0
                    for key, value, table in itertools.chain([first], pending):
                        db.put(txn, table, key, value)
                        uncommitted += len(value)
                        if uncommitted + PIECE_BYTES > self._others.commit_bytes:
                            break
            db.sync()
        finally:
            self.measure()
        return written

    def update_record(self, placed: Placed) -> None:
        """Replaces a record, and keeps its payload."""
        with self._open(writing=True) as db:
            with db.write() as txn:
                txn.put(placed.record.key, placed.pack(), db=db.tables[0])
            db.sync()

    def delete(self, items: Iterable[Placed]) -> None:
        """Deletes records and their payloads. Their pages can be used again, and the file does not shrink."""
        with self._open(writing=True) as db:
            records, pieces = db.tables
            with db.write() as txn:
                for placed in items:
                    txn.delete(placed.record.key, db=records)
                    for index in range(placed.num_pieces):
                        txn.delete(_piece_key(placed.record.key, index), db=pieces)
            # LMDB reuses freed pages only after a further commit.
            with db.write() as txn:
                txn.put(_TICK_KEY, b"", db=pieces)
            db.sync()
            self.measure()


class Spill:
    """Writes one record into a new volume, on a put's own thread, as the chunks come.

    Until `finish` it is a draft, which the store does not know of and the next start would delete.
    """

    def __init__(self, path: Path, number: int, record: Record, reserved_bytes: int) -> None:
        self.path, self.number, self.record, self.reserved_bytes = path, number, record, reserved_bytes
        self._draft = Path(f"{path}.new")
        self._db = Database(self._draft, _TABLES, _MAP_BYTES, create=True, syncs_commits=False)
        self._rest = bytearray()
        self._frames = self._pieces = self._stored_bytes = 0

    def add(self, chunks: Sequence[Bytes]) -> None:
        """Encodes the next chunks, and writes the whole pieces that they make."""
        for fragment in payload.encode(self.record.key, chunks, self._frames):
            self._rest += fragment.data
        self._frames += len(chunks)
        self._write(len(self._rest) // PIECE_BYTES * PIECE_BYTES)

    def _write(self, num_bytes: int) -> None:
        with self._db.write() as txn:
            for start in range(0, num_bytes, PIECE_BYTES):
                piece = self._rest[start : min(start + PIECE_BYTES, num_bytes)]
                txn.put(_piece_key(self.record.key, self._pieces), piece, db=self._db.tables[1])
                self._pieces += 1
        del self._rest[:num_bytes]
        self._stored_bytes += num_bytes

    def finish(self) -> Placed:
        """Makes the draft durable."""
        self._write(len(self._rest))
        placed = Placed(self.record, self.number, self._stored_bytes)
        with self._db.write() as txn:
            txn.put(self.record.key, placed.pack(), db=self._db.tables[0])
        self._db.sync()
        self._db.close()
        return placed

    def rename(self) -> None:
        """Gives the finished draft its name as a volume."""
        self._draft.replace(self.path)

    def discard(self) -> None:
        """Closes the draft and deletes it, unless it has been renamed."""
        self._db.close()
        database.unlink(self._draft)
