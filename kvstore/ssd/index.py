"""The index: where each record lies, what hangs from what, and what is to be evicted first.

Only records without children stand in the eviction order, and a parent inherits the last use and priority of
each child that leaves. So tails go first, and a hit needs to stamp only the tip of its prompt.
"""

import functools
import itertools
import struct
from collections import Counter
from collections.abc import Callable, Container, Generator, Iterator
from contextlib import contextmanager
from dataclasses import astuple
from pathlib import Path

from kvstore.format.priority import NEVER_USED, LastUse, Priority, Probation
from kvstore.format.records import CELL_BYTES, PARENT_PREFIX_BYTES, Kind, Record, seal, unseal
from kvstore.format.totals import Totals
from kvstore.ssd.database import Database, Transaction
from kvstore.ssd.volume import Placed
from kvstore.wire.errors import Damage
from kvstore.wire.limits import GIB

_TABLES = ("records", "paths", "uses", "order", "totals")
_MAP_BYTES = 256 * GIB
_RECORDS_PER_SLICE = 1000
_PRIORITY_SHIFT = 62
_PRIORITY_BITS = {Priority.ONCE: 0, Priority.REUSED: 1, Priority.STALE: 2}
_PRIORITIES = {bits: priority for priority, bits in _PRIORITY_BITS.items()}
_STAMP = struct.Struct(">Q")
_ORDER = struct.Struct(">QIB32s")


def _packed(use: LastUse) -> int:
    """Packs a use into 64 bits.

    The priority takes the top two, so that each has its own stretch of the eviction order.
    """
    return _PRIORITY_BITS[use.priority] << _PRIORITY_SHIFT | use.stamp


def _unpacked(data: bytes | None) -> LastUse:
    if data is None:
        return NEVER_USED
    bits, stamp = divmod(int.from_bytes(data[:8]), 1 << _PRIORITY_SHIFT)
    if bits not in _PRIORITIES:
        raise Damage("a record's last use is malformed")
    return LastUse(stamp, _PRIORITIES[bits])


def _order_key(record: Record, use: LastUse) -> bytes:
    # Of records used together the furthest goes first, and a checkpoint before the rows beside it.
    return _ORDER.pack(_packed(use), 0xFFFFFFFF - record.end, Kind.CHECKPOINT - record.kind, record.key)


# Each turn of a conversation reads the same records, and unpacking one takes ten times as long as finding it.
_unpack_small = functools.lru_cache(maxsize=2048)(Placed.unpack)


def _placed(key: bytes, sealed: bytes | None) -> Placed | None:
    if sealed is None:
        return None
    return (_unpack_small if len(sealed) < 2 * CELL_BYTES else Placed.unpack)(key, sealed)


def _volume_key(number: int) -> bytes:
    return b"v" + _STAMP.pack(number)


class Index:
    """Finds records by key, by path and in eviction order. Any thread may read. docs/format.md lists the tables."""

    def __init__(self, path: Path, create: bool, syncs_commits: bool = True) -> None:
        self.db = Database(path, _TABLES, _MAP_BYTES, create, syncs_commits)
        self.first_unpinned: dict[Priority, bytes] = {}
        """Within a priority, all that comes before this is pinned, so no search need pass over it again."""
        self.forget_pinned()
        self.records, self.paths, self.uses, self.order, self.totals = self.db.tables

    def reopen(self) -> None:
        """Closes the file and opens it again. Nobody may be reading it."""
        self.db.close()
        self.db = Database(self.db.path, _TABLES, _MAP_BYTES, False, self.db.syncs_commits)
        self.records, self.paths, self.uses, self.order, self.totals = self.db.tables

    def placed(self, key: bytes) -> Placed | None:
        """Returns a record with its place, or None."""
        return _placed(key, self.db.get(self.records, key))

    def has(self, key: bytes) -> bool:
        """Returns True if the record is there, without unpacking it."""
        return self.db.get(self.uses, key) is not None

    def last_use(self, key: bytes) -> LastUse:
        """Returns a record's stamp and priority, or NEVER_USED if it is not there."""
        return _unpacked(self.db.get(self.uses, key))

    def neighbour(self, path: bytes, reverse: bool) -> tuple[bytes, bytes] | None:
        """Returns the path and key that sort next after `path`, or next before it."""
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
        """Returns one chain's totals, which are empty if it is not there."""
        sealed = self.db.get(self.totals, b"c" + root)
        return Totals() if sealed is None else Totals(*unseal(b"c" + root, sealed))

    def block_paths(self) -> dict[bytes, bytes]:
        """Returns the path of every block, by its key. It unpacks no record."""
        return {key: path for path, key in self.db.scan(self.paths) if path[PARENT_PREFIX_BYTES] == Kind.BLOCK}

    def latest_leaves(self, count: int) -> list[tuple[bytes, LastUse]]:
        """Returns the keys and uses of childless records that are not stale, the latest used first."""
        found = []
        with self.db.read() as txn:
            cursor = txn.cursor(self.order)
            for priority in (Priority.ONCE, Priority.REUSED):
                has_later = cursor.set_range(_STAMP.pack(_PRIORITY_BITS[priority] + 1 << _PRIORITY_SHIFT))
                if cursor.prev() if has_later else cursor.last():
                    keys = itertools.islice(cursor.iterprev(values=False), count)
                    found += [(key[-32:], use) for key in keys if (use := _unpacked(key)).priority == priority]
        return sorted(found, key=lambda leaf: -leaf[1].stamp)

    def forget_pinned(self) -> None:
        """Makes the next search for victims start from the beginning, as it must once a pin has ended."""
        self.first_unpinned = {priority: _STAMP.pack(_packed(LastUse(0, priority))) for priority in Priority}

    def volumes(self) -> dict[int, Totals]:
        """Returns each volume's totals, by number."""
        return {int.from_bytes(key): totals for key, totals in self._totals(b"v")}

    def chains(self) -> dict[bytes, Totals]:
        """Returns each chain's totals, by root."""
        return dict(self._totals(b"c"))

    def day(self) -> Totals:
        """Returns the bytes written on the last day that had any, with that day in `used_at`."""
        return dict(self._totals(b"d")).get(b"", Totals())

    @contextmanager
    def edit(self) -> Iterator["Edit"]:
        """Yields a write transaction, and commits it with its totals unless the body raises."""
        try:
            with self.db.write() as txn:
                edit = Edit(self, txn)
                yield edit
                edit.save_totals()
        except BaseException:
            self.forget_pinned()  # What the edit removed is back.
            raise

    def audit(self) -> Generator[None, None, list[str]]:
        """Compares the tables with each other, in slices. It reads one snapshot, so edits may come between them."""
        problems, volumes, count, leaves = set(), Counter[int](), 0, 0
        self.chains(), self.day()  # They raise if they are damaged.
        expected = {number: totals.bytes for number, totals in self.volumes().items()}
        with self.db.read() as txn:
            view = Edit(self, txn)
            for count, (key, sealed) in enumerate(txn.cursor(self.records), 1):
                placed = Placed.unpack(key, sealed)
                record, is_leaf = placed.record, view.first_child(key) is None
                volumes[placed.volume] += placed.cost_bytes(self.db.page_bytes)
                leaves += is_leaf
                if record.kind != Kind.ROOT and txn.get(record.parent, db=self.uses) is None:
                    problems.add("a record has lost its parent")
                if txn.get(record.path, db=self.paths) != key:
                    problems.add("a record cannot be found by its tokens")
                order_key = _order_key(record, _unpacked(txn.get(key, db=self.uses)))
                if is_leaf != (txn.get(order_key, db=self.order) is not None):
                    problems.add("the eviction order is wrong")
                if count % _RECORDS_PER_SLICE == 0:
                    yield
                    self.db.check_size()
            sizes = [txn.stat(table)["entries"] for table in (self.paths, self.uses, self.order)]
        if sizes != [count, count, leaves]:
            problems.add("the index has stray entries")
        if volumes != expected:
            problems.add("the index's totals are wrong")
        return sorted(problems)


class Edit:
    """Changes the index in one write transaction, and keeps its tables consistent."""

    def __init__(self, index: Index, txn: Transaction) -> None:
        self._index, self._txn = index, txn
        self._totals: dict[bytes, Totals] = {}

    def placed(self, key: bytes) -> Placed | None:
        """Returns a record with its place as this transaction sees it, or None."""
        return _placed(key, self._txn.get(key, db=self._index.records))

    def _last_use(self, key: bytes) -> LastUse:
        return _unpacked(self._txn.get(key, db=self._index.uses))

    def first_child(self, key: bytes) -> bytes | None:
        """Returns the key of one record that hangs from this one, or None for a leaf."""
        cursor = self._txn.cursor(self._index.paths)
        prefix = key[:PARENT_PREFIX_BYTES]
        return cursor.value() if cursor.set_range(prefix) and cursor.key().startswith(prefix) else None

    def totals(self, key: bytes) -> Totals:
        """Returns the totals under a key, to be changed in place."""
        if key not in self._totals:
            sealed = self._txn.get(key, db=self._index.totals)
            self._totals[key] = Totals() if sealed is None else Totals(*unseal(key, sealed))
        return self._totals[key]

    def save_totals(self) -> None:
        """Writes the totals that were touched, and deletes those that have no records left."""
        for key, totals in self._totals.items():
            if totals.records:
                self._txn.put(key, seal(key, *astuple(totals)), db=self._index.totals)
            else:
                self._txn.delete(key, db=self._index.totals)

    @property
    def changed_chains(self) -> list[bytes]:
        return [key[1:] for key in self._totals if key.startswith(b"c")]

    def note_day(self, day: int, num_bytes: int) -> None:
        """Records the bytes written on a day, for the daily cap."""
        self._totals[b"d"] = Totals(records=1, bytes=num_bytes, used_at=day)

    def note_use(self, root: bytes, hits: int, used_at: int) -> None:
        """Adds hits to a chain's totals, and moves its last use forward."""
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

    def add(self, placed: Placed, use: LastUse = NEVER_USED) -> None:
        """Adds a record or replaces it. Parents and children may come in any order."""
        record, txn, index = placed.record, self._txn, self._index
        previous = self.placed(record.key)
        txn.put(record.key, placed.pack(), db=index.records)
        self._count(placed, +1)
        if previous:
            self._count(previous, -1)
            self.touch(record, use)
            return
        if not self.first_child(record.parent) and (parent := self.placed(record.parent)):
            txn.delete(_order_key(parent.record, self._last_use(record.parent)), db=index.order)
        txn.put(record.path, record.key, db=index.paths)
        self._enter(record, use)
        self.note_use(record.root, 0, use.stamp)

    def _enter(self, record: Record, use: LastUse) -> None:
        self._txn.put(record.key, _STAMP.pack(_packed(use)), db=self._index.uses)
        if not self.first_child(record.key):
            order_key, first_unpinned = _order_key(record, use), self._index.first_unpinned
            self._txn.put(order_key, b"", db=self._index.order)
            first_unpinned[use.priority] = min(first_unpinned[use.priority], order_key)

    def _change_use(self, record: Record, change: Callable[[LastUse], LastUse]) -> None:
        previous = self._last_use(record.key)
        self._txn.delete(_order_key(record, previous), db=self._index.order)
        self._enter(record, change(previous))

    def touch(self, record: Record, use: LastUse) -> None:
        """Raises a record's stamp and priority to those of a use, and never lowers either."""
        self._change_use(record, use.joined)

    def set_stale(self, record: Record) -> None:
        """Gives a record the lowest priority, and keeps its stamp."""
        self._change_use(record, lambda use: use._replace(priority=Priority.STALE))

    def remove(self, placed: Placed) -> None:
        """Removes a record that has no children."""
        record, txn, index = placed.record, self._txn, self._index
        use = self._last_use(record.key)
        txn.delete(record.key, db=index.records)
        txn.delete(record.path, db=index.paths)
        txn.delete(record.key, db=index.uses)
        txn.delete(_order_key(record, use), db=index.order)
        self._count(placed, -1)
        if parent := self.placed(record.parent):
            self.touch(parent.record, use)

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

    def _next_unpinned(self, priority: Priority, start: bytes, pinned: Container[bytes]) -> bytes | None:
        """Returns the next key of the eviction order within one priority that is not pinned, or None."""
        index, cursor = self._index, self._txn.cursor(self._index.order)
        is_first = start <= index.first_unpinned[priority]
        found = cursor.set_range(max(start, index.first_unpinned[priority]))
        while found and _unpacked(order_key := cursor.key()).priority == priority:
            if order_key[-32:] not in pinned:
                return bytes(order_key)
            if is_first:
                index.first_unpinned[priority] = order_key + b"\0"
            found = cursor.next()
        return None

    def victims(
        self, pinned: Container[bytes], probation: Probation, may_go: Callable[[Record], bool], before: int
    ) -> Iterator[Placed]:
        """Yields childless records that were last used before a stamp, in eviction order. The caller removes each.

        If any is stale, it ends with those. A caller that evicts more than it must should not pay with conversations.
        """
        starts, only_stale = dict.fromkeys(Priority, b""), False
        while True:
            firsts = {
                priority: key
                for priority in Priority
                if (key := self._next_unpinned(priority, starts[priority], pinned))
            }
            stamps = {priority: stamp for priority, key in firsts.items() if (stamp := _unpacked(key).stamp) < before}
            if not stamps or (only_stale and Priority.STALE not in stamps):
                return
            priority = probation.first_to_go(stamps)
            placed = self.placed(key := firsts[priority][-32:])
            if placed is None or firsts[priority] != _order_key(placed.record, self._last_use(key)):
                raise Damage("the eviction order names a record that the index does not have")
            if not may_go(placed.record):
                starts[priority] = firsts[priority] + b"\0"
                continue
            only_stale = priority == Priority.STALE
            yield placed
            if parent := self.placed(placed.record.parent):  # It may now be childless, and older than some passed.
                use = self._last_use(parent.record.key)
                starts[use.priority] = min(starts[use.priority], _order_key(parent.record, use))
