"""A volume: payloads in pieces of one size, and a copy of their records from which to rebuild the index."""

import itertools
import struct
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kvstore.format.payload import Bytes
from kvstore.format.records import Record, seal, unseal
from kvstore.ssd import database
from kvstore.ssd.database import Database
from kvstore.wire.errors import Damage
from kvstore.wire.limits import GIB, MIB

PIECE_BYTES = MIB - 16  # With LMDB's page header, a whole number of pages.
_PIECES_PER_COMMIT = 16  # LMDB holds a transaction's pages in the heap.
_MAP_BYTES = 8 * GIB
_MAX_OPEN = 4
_TICK_KEY = b"tick"


@dataclass(frozen=True, slots=True)
class Placed:
    """A record on the SSD."""

    record: Record
    volume: int
    """0 if the payload is lost."""
    stored_bytes: int

    def pack(self) -> bytes:
        return seal(self.record.key, self.record.fields(), self.volume, self.stored_bytes)

    @classmethod
    def unpack(cls, key: bytes, sealed: bytes) -> "Placed":
        values = unseal(key, sealed)
        if len(values) != 3 or not all(type(value) is int and value >= 0 for value in values[1:]):
            raise Damage("a record's location is malformed")
        return cls(Record.from_fields(key, values[0]), values[1], values[2])

    def cost_bytes(self, page_bytes: int) -> int:
        """Roughly what it takes of its volume."""
        pieces, tail = divmod(self.stored_bytes, PIECE_BYTES)
        tail = 2 * tail if tail < page_bytes // 2 else -(-(tail + 16) // page_bytes) * page_bytes
        return pieces * (MIB + 128) + tail + 2 * len(self.record.info) + len(self.record.tokens) + 512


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


class OpenVolumes:
    """Closes the volumes that were used least recently. LMDB takes 3 MiB of heap for each open file."""

    def __init__(self) -> None:
        self._recent: dict[Volume, None] = {}
        self._lock = threading.Lock()

    def note_use(self, volume: "Volume") -> None:
        with self._lock:
            self._recent.pop(volume, None)
            self._recent[volume] = None
            for old in list(self._recent)[:-_MAX_OPEN]:
                if old.close():
                    del self._recent[old]


class Volume:
    """Any thread may read. Only the writer's changes it."""

    def __init__(self, path: Path, number: int, others: OpenVolumes, trusted: bool, new: bool = False) -> None:
        self.path, self.number, self._others = path, number, others
        self.disk_bytes = database.disk_bytes(path)
        self.suspect = False
        """Damage was seen in it. It takes no more writes, and its records will be moved out."""
        self._trusted, self._verified, self._new = trusted, new, new
        self._database: Database | None = None
        self._users = 0
        self._dropped = False
        self._lock = threading.Lock()

    @contextmanager
    def _open(self, writing: bool = False) -> Iterator[Database]:
        with self._lock:
            # Reads after an orderly stop skip the walk, which would delay the first hit.
            if not self._verified and (writing or not self._trusted):
                database.verify_structure(self.path)
                self._verified = True
            if self._database is None:
                self._database = Database(self.path, ("records", "pieces"), _MAP_BYTES, self._new)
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
        database.verify_structure(self.path)
        self._verified = True

    def close(self) -> bool:
        """False if it is in use. The next use opens it again."""
        with self._lock:
            if self._database and not self._users:
                self._database.close()
                self._database = None
            return self._database is None

    def drop(self) -> None:
        """The file system gets the space back when the last reader is done."""
        self._dropped = True
        database.unlink(self.path)
        self.close()

    @contextmanager
    def read(self, placed: Placed) -> Iterator[Iterator[Bytes]]:
        """The stored form of a payload, as views that are valid only inside the `with`."""
        with self._open() as db, db.read(buffers=True) as txn:

            def pieces() -> Iterator[Bytes]:
                for index in range(-(-placed.stored_bytes // PIECE_BYTES)):
                    piece = txn.get(_piece_key(placed.record.key, index), db=db.tables[1])
                    if piece is None:
                        raise Damage(f"{self.path.name} lacks part of a payload")
                    yield np.frombuffer(piece, np.uint8)

            yield pieces()

    def records(self) -> Iterator[Placed | None]:
        """None stands for a record that is damaged."""
        with self._open() as db:
            for key, sealed in db.scan(db.tables[0]):
                try:
                    placed = Placed.unpack(key, sealed)
                    yield placed if placed.volume == self.number else None
                except Damage:
                    yield None

    def write(self, items: Iterable[tuple[Record, Iterable[Bytes]]]) -> list[Placed]:
        """Stores records with the stored form of their payloads. They are durable when this returns."""
        with self._open(writing=True) as db:
            return self._write(db, items)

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
                    held = 0
                    for key, value, table in itertools.chain([first], pending):
                        txn.put(key, value, db=table)
                        held += len(value)
                        if held >= _PIECES_PER_COMMIT * PIECE_BYTES:
                            break
            db.sync()
        finally:
            self.disk_bytes = database.disk_bytes(self.path)
        return written

    def delete(self, items: Iterable[Placed]) -> None:
        with self._open(writing=True) as db:
            records, pieces = db.tables
            with db.write() as txn:
                for placed in items:
                    txn.delete(placed.record.key, db=records)
                    for index in range(-(-placed.stored_bytes // PIECE_BYTES)):
                        txn.delete(_piece_key(placed.record.key, index), db=pieces)
            # LMDB reuses freed pages only after a further commit.
            with db.write() as txn:
                txn.put(_TICK_KEY, b"", db=pieces)
            db.sync()
            self.disk_bytes = database.disk_bytes(self.path)
