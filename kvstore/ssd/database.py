"""One LMDB file, with the guards that LMDB lacks."""

import ctypes
import itertools
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import lmdb
import lmdb.verify
import numpy as np

from kvstore.ssd.directory import allocated_bytes, full_sync
from kvstore.wire.errors import Damage
from kvstore.wire.limits import MAX_CALLS

Transaction = Any

# A leaf page of LMDB 0.9: a header, then the offsets of its nodes. A node is a header, a key and a value.
_PAGE_HEADER = struct.Struct("<12xH2x")  # Where the offsets end.
_NODE = struct.Struct("<IHH")  # The value's size, flags, the key's size.
_HAS_OWN_PAGES = 1  # The value is then the number of the first of them.
_MAX_OFFSET = 2**62


def verify_structure(path: Path) -> None:
    """Walks the pages with plain reads. LMDB trusts them, and a bad one can crash it."""
    try:
        problems = lmdb.verify.verify(str(path), subdir=False)  # type: ignore[no-untyped-call]
    except Exception as error:  # On arbitrary bytes the walk itself can fail in many ways.
        raise Damage(f"{path.name} cannot be read: {error}") from error
    if problems:
        raise Damage(f"{path.name} is corrupt: {problems[0]}")


def unlink(path: Path) -> None:
    """Deletes an LMDB file and its lock file, if they exist."""
    path.unlink(missing_ok=True)
    Path(f"{path}-lock").unlink(missing_ok=True)


def disk_bytes(path: Path) -> int:
    """Returns the space that an LMDB file and its lock file take."""
    return allocated_bytes(path) + allocated_bytes(Path(f"{path}-lock"))


class Extent(NamedTuple):
    """Says where a value lies in its file."""

    offset: int
    size: int
    data: bytes = b""
    """A small value shares its page with others, and is given as it is."""


class Database:
    """Wraps one LMDB file. Its methods raise OSError for the machine's faults, and Damage for the file's."""

    def __init__(
        self, path: Path, tables: tuple[str, ...], map_bytes: int, create: bool, syncs_commits: bool = True
    ) -> None:
        """Opens the file. Without `syncs_commits`, a power cut before `sync` can damage the whole file."""
        self.path, self.syncs_commits = path, syncs_commits
        if not create and not (path.exists() and path.stat().st_size):
            raise Damage(f"{path.name} is missing")
        with self._translated():
            # metasync=False keeps the file sound through a power cut at one flush a commit; sync() does the rest.
            self._env: Any = lmdb.open(
                str(path),
                map_size=map_bytes,
                subdir=False,
                metasync=False,
                sync=syncs_commits,
                mode=0o600,
                max_readers=4 * MAX_CALLS,
                max_dbs=len(tables),
                lib_version=0,
            )
            self.page_bytes: int = self._env.stat()["psize"]
            self._size = self._needed_size()
            try:
                self.check_size()
                self.tables = [self._env.open_db(name.encode(), create=create) for name in tables]
            except BaseException:
                self.close()  # Or the traceback would keep it open, and a second attempt be refused.
                raise

    def _needed_size(self) -> int:
        return int(self._env.info()["last_pgno"] + 1) * self.page_bytes

    def check_size(self) -> None:
        """Raises Damage if the file is missing or truncated.

        Reading a mapped page past its end would kill the process.
        """
        try:
            needed = self._size
            if self.path.stat().st_size < needed:
                raise Damage(f"{self.path.name} is truncated")
        except FileNotFoundError:
            raise Damage(f"{self.path.name} is missing") from None

    @contextmanager
    def _translated(self) -> Iterator[None]:
        """Turns LMDB's errors into OSError for the machine's faults, and Damage for the file's."""
        try:
            yield
        except lmdb.Error as error:
            of_machine = (lmdb.Error, lmdb.DiskError, lmdb.MemoryError, lmdb.LockError, lmdb.ReadonlyError)
            if type(error) in (*of_machine, lmdb.ReadersFullError):
                raise OSError(str(error)) from error
            raise Damage(f"{self.path.name}: {error}") from error

    @contextmanager
    def read(self, buffers: bool = False) -> Iterator[Transaction]:
        """Yields a read transaction. With `buffers`, its values are views that are valid only inside the `with`."""
        with self._translated(), self._env.begin(buffers=buffers) as txn:
            yield txn

    def get(self, table: Any, key: bytes) -> bytes | None:
        """Returns one value, without the cost of read()'s two context managers."""
        try:
            with self._env.begin(table) as txn:
                value: bytes | None = txn.get(key)
                return value
        except lmdb.Error:
            with self._translated():
                raise

    def locate(self, cursor: Any, key: bytes) -> dict[bytes, Extent]:
        """Returns where that key's value lies, and those of its neighbours.

        The cursor's transaction must have `buffers`.

        LMDB goes to the disk for each value that it finds, so the neighbours are read from the key's page.
        """
        if not cursor.set_key(key):
            return {}
        address = np.frombuffer(cursor.key(), np.uint8).ctypes.data
        page = ctypes.string_at(address - address % self.page_bytes, self.page_bytes)
        extents = {}
        try:
            (pointers_end,) = _PAGE_HEADER.unpack_from(page)
            for (node,) in struct.iter_unpack("<H", page[_PAGE_HEADER.size : pointers_end]):
                size, flags, key_size = _NODE.unpack_from(page, node)
                value = node + _NODE.size + key_size
                extent = Extent(0, size, page[value : value + size])
                if flags & _HAS_OWN_PAGES:
                    first_page = int.from_bytes(page[value : value + 8], "little")
                    extent = Extent((first_page * self.page_bytes + _PAGE_HEADER.size) % _MAX_OFFSET, size)
                extents[page[value - key_size : value]] = extent
        except struct.error as error:
            raise Damage(f"{self.path.name} has a malformed page") from error
        return extents

    @contextmanager
    def write(self) -> Iterator[Transaction]:
        """Yields a write transaction, and commits it unless the body raises."""
        self.check_size()
        with self._translated(), self._env.begin(write=True) as txn:
            yield txn
        # LMDB does not write pages that a transaction took and freed again, even at the file's end.
        size = self._needed_size()
        if self.path.stat().st_size < size:
            os.truncate(self.path, size)
        self._size = size

    def put(self, txn: Transaction, table: Any, key: bytes, value: bytes | memoryview) -> None:
        """Puts a value. If it gets one page to itself, the rest of that page is zeros.

        LMDB would leave there what its buffer held before, which a scrub would have to clear with a write of its own.
        """
        room = self.page_bytes - _PAGE_HEADER.size
        if _NODE.size + len(key) + len(value) >= room // 2 and len(value) < room:
            txn.put(key, bytes(room), db=table)  # The value then takes the same page.
        txn.put(key, value, db=table)

    def used_bytes(self) -> int:
        """Returns the size of the pages that the tables use, which leaves out free ones."""
        with self.read() as txn:
            stats = [txn.stat(table) for table in self.tables]
        pages: int = sum(s["branch_pages"] + s["leaf_pages"] + s["overflow_pages"] for s in stats)
        return pages * self.page_bytes

    def sync(self) -> None:
        """Makes all commits so far outlast a power cut."""
        if self.syncs_commits:
            with self._translated():
                self._env.sync(True)
        else:
            with self.path.open("rb") as file:
                full_sync(file.fileno())

    def close(self) -> None:
        """Unmaps the file. No transaction may be open."""
        self._env.close()

    def count(self, table: Any) -> int:
        """Returns the number of items in a table."""
        with self.read() as txn:
            return int(txn.stat(table)["entries"])

    def scan(self, table: Any, prefix: bytes = b"", batch: int = 1000) -> Iterator[tuple[bytes, bytes]]:
        """Yields the items whose keys have the prefix, in short transactions: an open reader stops page reuse."""
        start = prefix
        while True:
            with self.read() as txn:
                cursor = txn.cursor(table)
                found = cursor.set_range(start) if start else cursor.first()
                within = itertools.takewhile(lambda item: item[0].startswith(prefix), cursor if found else ())
                items = list(itertools.islice(within, batch))
            yield from items
            if len(items) < batch:
                return
            start = items[-1][0] + b"\0"
