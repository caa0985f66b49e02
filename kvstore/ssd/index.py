"""The index: where each record lies, what hangs from what, and what was used least recently.

Only records without children stand in the eviction order, and a parent inherits the last use of each
child that leaves. So tails go first, and a hit needs to stamp only the tip of its prompt.
"""

import struct
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import astuple
from pathlib import Path

from kvstore.format.records import PARENT_PREFIX_BYTES, Kind, Record, seal, unseal
from kvstore.format.totals import Totals
from kvstore.ssd.database import Database, Transaction
from kvstore.ssd.volume import Placed
from kvstore.wire.errors import Damage
from kvstore.wire.limits import GIB

_TABLES = ("records", "paths", "uses", "order", "totals")
_MAP_BYTES = 256 * GIB
_START = b"\0"
_STAMP = struct.Struct(">Q")
_ORDER = struct.Struct(">QIB32s")


def _order_key(record: Record, stamp: int) -> bytes:
    # Of records used together the furthest goes first, and a checkpoint before the rows beside it.
    return _ORDER.pack(stamp, 0xFFFFFFFF - record.end, Kind.CHECKPOINT - record.kind, record.key)


def _volume_key(number: int) -> bytes:
    return b"v" + _STAMP.pack(number)


class Index:
    """Any thread may read. docs/format.md lists the tables."""

    def __init__(self, path: Path, create: bool, syncs_commits: bool = True) -> None:
        self.db = Database(path, _TABLES, _MAP_BYTES, create, syncs_commits)
        self.first_unpinned = _START
        """All that comes before this in the eviction order is pinned, so no search need pass over it again."""
        self.records, self.paths, self.uses, self.order, self.totals = self.db.tables

    def placed(self, key: bytes) -> Placed | None:
        sealed = self.db.get(self.records, key)
        return None if sealed is None else Placed.unpack(key, sealed)

    def has(self, key: bytes) -> bool:
        return self.db.get(self.uses, key) is not None

    def stamp(self, key: bytes) -> int:
        return int.from_bytes((self.db.get(self.uses, key) or b"")[:8])

    def neighbour(self, path: bytes, reverse: bool) -> tuple[bytes, bytes] | None:
        with self.db.read() as txn:
            cursor = txn.cursor(self.paths)
            found = cursor.set_range(path)
            if reverse:
                found = cursor.prev() if found else cursor.last()
            elif found and cursor.key() == path:
                found = cursor.next()
            item: tuple[bytes, bytes] | None = cursor.item() if found else None
            return item

    def _totals(self, kind: bytes) -> Iterator[tuple[bytes, Totals]]:
        return ((key[1:], Totals(*unseal(key, sealed))) for key, sealed in self.db.scan(self.totals, kind))

    def chain(self, root: bytes) -> Totals:
        sealed = self.db.get(self.totals, b"c" + root)
        return Totals() if sealed is None else Totals(*unseal(b"c" + root, sealed))

    def with_key_prefix(self, prefix: bytes) -> list[Record]:
        return [Placed.unpack(key, sealed).record for key, sealed in self.db.scan(self.records, prefix)]

    def forget_pinned(self) -> None:
        self.first_unpinned = _START

    def volumes(self) -> dict[int, Totals]:
        return {int.from_bytes(key): totals for key, totals in self._totals(b"v")}

    def chains(self) -> dict[bytes, Totals]:
        return dict(self._totals(b"c"))

    def day(self) -> Totals:
        """Bytes written, and the day on which."""
        return dict(self._totals(b"d")).get(b"", Totals())

    @contextmanager
    def edit(self) -> Iterator["Edit"]:
        try:
            with self.db.write() as txn:
                edit = Edit(self, txn)
                yield edit
                edit.save_totals()
        except BaseException:
            self.forget_pinned()  # What the edit removed is back.
            raise

    def audit(self) -> list[str]:
        """Compares the tables with each other. Nothing may change the index meanwhile."""
        problems = set()
        self.chains(), self.day()  # They raise if they are damaged.
        volumes: dict[int, int] = {}
        count = leaves = 0
        for key, sealed in self.db.scan(self.records):
            placed = Placed.unpack(key, sealed)
            record = placed.record
            count += 1
            volumes[placed.volume] = volumes.get(placed.volume, 0) + placed.cost_bytes(self.db.page_bytes)
            if record.kind != Kind.ROOT and not self.has(record.parent):
                problems.add("a record has lost its parent")
            if self.db.get(self.paths, record.path) != key:
                problems.add("a record cannot be found by its tokens")
            below = self.neighbour(key[:PARENT_PREFIX_BYTES], reverse=False)
            is_leaf = not (below and below[0].startswith(key[:PARENT_PREFIX_BYTES]))
            leaves += is_leaf
            if is_leaf != (self.db.get(self.order, _order_key(record, self.stamp(key))) is not None):
                problems.add("the eviction order is wrong")
        with self.db.read() as txn:
            sizes = [txn.stat(table)["entries"] for table in (self.paths, self.uses, self.order)]
        if sizes != [count, count, leaves]:
            problems.add("the index has stray entries")
        if volumes != {number: totals.bytes for number, totals in self.volumes().items()}:
            problems.add("the index's totals are wrong")
        return sorted(problems)


class Edit:
    """One write transaction on the index."""

    def __init__(self, index: Index, txn: Transaction) -> None:
        self._index, self._txn = index, txn
        self._totals: dict[bytes, Totals] = {}

    def placed(self, key: bytes) -> Placed | None:
        sealed = self._txn.get(key, db=self._index.records)
        return None if sealed is None else Placed.unpack(key, sealed)

    def _stamp(self, key: bytes) -> int:
        return int.from_bytes(self._txn.get(key, b"", db=self._index.uses)[:8])

    def first_child(self, key: bytes) -> bytes | None:
        cursor = self._txn.cursor(self._index.paths)
        prefix = key[:PARENT_PREFIX_BYTES]
        return cursor.value() if cursor.set_range(prefix) and cursor.key().startswith(prefix) else None

    def totals(self, key: bytes) -> Totals:
        if key not in self._totals:
            sealed = self._txn.get(key, db=self._index.totals)
            self._totals[key] = Totals() if sealed is None else Totals(*unseal(key, sealed))
        return self._totals[key]

    def save_totals(self) -> None:
        for key, totals in self._totals.items():
            if totals.records:
                self._txn.put(key, seal(key, *astuple(totals)), db=self._index.totals)
            else:
                self._txn.delete(key, db=self._index.totals)

    @property
    def changed_chains(self) -> list[bytes]:
        return [key[1:] for key in self._totals if key.startswith(b"c")]

    def note_day(self, day: int, num_bytes: int) -> None:
        self._totals[b"d"] = Totals(records=1, bytes=num_bytes, used_at=day)

    def note_use(self, root: bytes, hits: int, used_at: int) -> None:
        chain = self.totals(b"c" + root)
        chain.hits += hits
        chain.used_at = max(chain.used_at, used_at)

    def _count(self, placed: Placed, sign: int) -> None:
        record = placed.record
        volume, chain = self.totals(_volume_key(placed.volume)), self.totals(b"c" + record.root)
        volume.records += sign
        volume.bytes += sign * placed.cost_bytes(self._index.db.page_bytes)
        chain.records += sign
        if not record.lost:
            chain.count_payload(record, sign)

    def add(self, placed: Placed, stamp: int) -> None:
        """Adds a record or replaces it. Parents and children may come in any order."""
        record, txn, index = placed.record, self._txn, self._index
        previous = self.placed(record.key)
        txn.put(record.key, placed.pack(), db=index.records)
        self._count(placed, +1)
        if previous:
            self._count(previous, -1)
            self.touch(record, stamp)
            return
        if not self.first_child(record.parent) and (parent := self.placed(record.parent)):
            txn.delete(_order_key(parent.record, self._stamp(record.parent)), db=index.order)
        txn.put(record.path, record.key, db=index.paths)
        self._enter(record, stamp)
        self.note_use(record.root, 0, stamp)

    def _enter(self, record: Record, stamp: int) -> None:
        self._txn.put(record.key, _STAMP.pack(stamp), db=self._index.uses)
        if not self.first_child(record.key):
            order_key = _order_key(record, stamp)
            self._txn.put(order_key, b"", db=self._index.order)
            self._index.first_unpinned = min(self._index.first_unpinned, order_key)

    def touch(self, record: Record, stamp: int) -> None:
        previous = self._stamp(record.key)
        self._txn.delete(_order_key(record, previous), db=self._index.order)
        self._enter(record, max(stamp, previous))

    def remove(self, placed: Placed) -> None:
        """Removes a record that has no children."""
        record, txn, index = placed.record, self._txn, self._index
        stamp = self._stamp(record.key)
        txn.delete(record.key, db=index.records)
        txn.delete(record.path, db=index.paths)
        txn.delete(record.key, db=index.uses)
        txn.delete(_order_key(record, stamp), db=index.order)
        self._count(placed, -1)
        if parent := self.placed(record.parent):
            self.touch(parent.record, stamp)

    def remove_subtree(self, key: bytes) -> Iterator[Placed]:
        """Removes a record and all below it, children first, yielding each."""
        stack = [key] if self.placed(key) else []
        while stack:
            if child := self.first_child(stack[-1]):
                stack.append(child)
                continue
            placed = self.placed(stack.pop())
            if placed is None or (stack and placed.record.parent != stack[-1]):
                raise Damage("the index lists a child that it does not have")
            self.remove(placed)
            yield placed

    def oldest(self, pinned: Container[bytes]) -> Iterator[tuple[int, Placed]]:
        """Childless records that are not pinned, with their last use, in eviction order. Each may be removed."""
        index = self._index
        passed, only_pinned_so_far = index.first_unpinned, True
        while (cursor := self._txn.cursor(index.order)).set_range(passed):
            order_key, key = cursor.key(), cursor.key()[-32:]
            # A parent that is left childless sorts after the child, since it inherits its stamp.
            passed = order_key + b"\0"
            if key in pinned:
                if only_pinned_so_far:
                    index.first_unpinned = passed
                continue
            placed = self.placed(key)
            if placed is None or order_key != _order_key(placed.record, stamp := self._stamp(key)):
                raise Damage("the eviction order names a record that the index does not have")
            yield stamp, placed
            only_pinned_so_far = only_pinned_so_far and self._txn.get(key, db=index.uses) is None
