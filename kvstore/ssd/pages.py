"""Reads the pages of an LMDB 0.9 file, to find the bytes that hold no live data.

LMDB never clears what it deletes. Old data stays in freed pages, in the unused middle of live pages, after the end
of a value that has a page of its own, and in the keys by which branch pages tell their children apart.
"""

import os
import struct
from typing import NamedTuple

import numpy as np

from kvstore.wire.errors import Damage

_HEADER = struct.Struct("<Q2xHHH")  # The page's number, its flags, and where its unused middle begins and ends.
_NODE = struct.Struct("<IHH")  # A leaf's: the value's size, flags, the key's size. A branch's begins with a page.
_TREE = struct.Struct("<I36xQ")  # The page size, in the free list's alone; and its root.
_PAGE_NUMBER = struct.Struct("<Q")
_META = struct.Struct(f"<16xI20x{_TREE.size}s{_TREE.size}sQQ")  # A magic number, two trees, the last page, the commit.
_MAGIC = 0xBEEFC0DE
_META_PAGES = 2
_BRANCH, _LEAF = 1, 2
_HAS_OWN_PAGES, _IS_TABLE = 1, 2
_NO_PAGE = 2**64 - 1
_MAX_DEPTH = 32


class Span(NamedTuple):
    """Names some bytes of a file."""

    offset: int
    size: int


class Leftovers(NamedTuple):
    """Lists where a file may hold deleted data."""

    free: list[Span]
    """Runs of whole pages."""
    unused: list[Span]
    """Parts of live pages that are not all zeros."""
    separators: list[tuple[int, bytes]]
    """Branch keys that outlived their items: each one's offset, and a key that can take its place."""


def _greatest_key_up_to(key: bytes, size: int) -> bytes:
    """Returns the last key of that size that does not sort after `key`."""
    if size <= len(key):
        return key[:size]
    return (int.from_bytes(key.ljust(size, b"\0")) - 1).to_bytes(size)


class _Walk:
    """Visits all that LMDB can reach from the latest commit, with plain reads, and never reads a large value."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        first = _META.unpack(os.pread(descriptor, _META.size, 0))
        self._page_bytes: int = _TREE.unpack(first[1])[0]
        second = _META.unpack(os.pread(descriptor, _META.size, self._page_bytes))
        _, self._free_list, self._tables, last_page, _ = max(first, second, key=lambda meta: meta[-1])
        # A commit that was cut short may have written past the last page.
        num_pages = -(-os.fstat(descriptor).st_size // self._page_bytes)
        if not first[0] == second[0] == _MAGIC or last_page >= num_pages:
            raise ValueError("its first pages are malformed")
        self._is_live = np.zeros(num_pages, bool)
        self._is_live[:_META_PAGES] = True
        self._zeros = bytes(self._page_bytes)
        self._found = Leftovers([], [], [])

    def run(self) -> Leftovers:
        self._visit_tree(self._free_list, is_table=False)
        self._visit_tree(self._tables, is_table=False)
        edges = np.flatnonzero(np.diff(self._is_live, append=True)) + 1
        for first, end in (edges.reshape(-1, 2) * self._page_bytes).tolist():
            self._found.free.append(Span(first, end - first))
        return self._found

    def _take(self, first: int, count: int) -> None:
        if first + count > len(self._is_live) or self._is_live[first]:
            raise ValueError(f"page {first} is out of place")
        self._is_live[first : first + count] = True

    def _read(self, number: int) -> bytes:
        page = os.pread(self._descriptor, self._page_bytes, number * self._page_bytes)
        if _PAGE_NUMBER.unpack_from(page)[0] != number:
            raise ValueError(f"page {number} is another's")
        return page

    def _note_unused(self, number: int, page: bytes, start: int, end: int) -> None:
        if not self._zeros.startswith(page[start:end]):
            self._found.unused.append(Span(number * self._page_bytes + start, end - start))

    def _visit_tree(self, description: bytes, is_table: bool) -> None:
        root = _TREE.unpack(description)[-1]
        if root != _NO_PAGE:
            self._visit(root, is_table, depth=0)

    def _visit(self, number: int, is_table: bool, depth: int) -> bytes:
        """Visits a page and all below it, and returns the first key there."""
        self._take(number, 1)
        page = self._read(number)
        _, flags, lower, upper = _HEADER.unpack_from(page)
        if flags not in (_BRANCH, _LEAF) or not _HEADER.size < lower <= upper <= len(page) or depth > _MAX_DEPTH:
            raise ValueError(f"page {number} is malformed")
        nodes = memoryview(page)[_HEADER.size : lower].cast("H")
        if min(nodes) != upper:
            raise ValueError(f"page {number} has a node in its unused part")
        self._note_unused(number, page, lower, upper)
        if flags == _BRANCH:
            first_keys = [self._visit_child(number, page, node, is_table, depth) for node in nodes]
            return first_keys[0]
        for node in nodes:
            if page[node + 4]:  # The node's flags. Most have none.
                self._visit_value(page, node)
        key = nodes[0] + _NODE.size
        return page[key : key + _NODE.unpack_from(page, nodes[0])[2]]

    def _visit_child(self, number: int, page: bytes, node: int, is_table: bool, depth: int) -> bytes:
        low, high, key_size = _NODE.unpack_from(page, node)
        first_key = self._visit(high << 32 | low, is_table, depth + 1)
        key = node + _NODE.size
        # Any key from this one up to the child's first tells the children apart as well.
        if is_table and (replacement := _greatest_key_up_to(first_key, key_size)) != page[key : key + key_size]:
            self._found.separators.append((number * self._page_bytes + key, replacement))
        return first_key

    def _visit_value(self, page: bytes, node: int) -> None:
        size, flags, key_size = _NODE.unpack_from(page, node)
        value = node + _NODE.size + key_size
        if flags == _IS_TABLE:
            self._visit_tree(page[value : value + size], is_table=True)
        elif flags == _HAS_OWN_PAGES:
            (first,), end = _PAGE_NUMBER.unpack_from(page, value), _HEADER.size + size
            self._take(first, -(-end // self._page_bytes))
            if end < self._page_bytes:  # LMDB clears the last page of a longer value itself.
                self._note_unused(first, self._read(first), end, self._page_bytes)
        else:
            raise ValueError("a node is malformed")


def find_leftovers(descriptor: int, name: str) -> Leftovers:
    """Returns where an LMDB file may hold deleted data. Nothing may write to it meanwhile. Raises Damage."""
    try:
        return _Walk(descriptor).run()
    except (ValueError, IndexError, OverflowError, ZeroDivisionError, struct.error) as error:
        raise Damage(f"{name} is corrupt: {error}") from error
