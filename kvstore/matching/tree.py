"""The tiers seen as one tree of records, and the searches in it."""

import functools
from collections.abc import Iterator
from typing import Protocol

from sortedcontainers import SortedDict

from kvstore.format.records import (
    PARENT_PREFIX_BYTES,
    Kind,
    Record,
    common_bytes,
    common_tokens,
    fingerprint,
    path_prefix,
    record_key,
)
from kvstore.wire.limits import TOKEN_BYTES

# Among blocks that match equally far the oldest is used, but a crowd of them is not searched.
_MAX_TIES = 8
_AFTER_ANY_PATH = b"\xff" * 32


class Tier(Protocol):
    """Gives a search the records of one tier, by key and in the order of their paths."""

    def find(self, key: bytes) -> Record | None:
        """Returns the record of that key, or None."""

    def neighbour(self, path: bytes, reverse: bool) -> tuple[bytes, bytes] | None:
        """Returns the path and key that sort next after `path`, or next before it."""


def neighbour_in(paths: "SortedDict[bytes, bytes]", path: bytes, reverse: bool) -> tuple[bytes, bytes] | None:
    """Implements `Tier.neighbour` for a tier that keeps its paths in memory."""
    low, high = (None, path) if reverse else (path, None)
    found = next(paths.irange(low, high, (False, False), reverse), None)
    return (found, paths[found]) if found else None


class Tree:
    """Searches several tiers as one tree. It takes no lock, so whatever it returns may have been evicted since."""

    def __init__(self, *tiers: Tier) -> None:
        # Fastest first. A record reaches the SSD before it leaves RAM, so asking in this order misses none.
        self.tiers = tiers

    def find(self, key: bytes) -> Record | None:
        """Returns the record from the fastest tier that has its payload; else a lost one, or None."""
        lost = None
        for tier in self.tiers:
            record = tier.find(key)
            if record and not record.lost:
                return record
            lost = lost or record
        return lost

    def _step(self, prefix: bytes, path: bytes, reverse: bool = False) -> tuple[bytes, bytes] | None:
        found = [n for tier in self.tiers if (n := tier.neighbour(path, reverse)) and n[0].startswith(prefix)]
        return (max if reverse else min)(found, default=None)

    def _scan(self, prefix: bytes, path: bytes, reverse: bool = False) -> Iterator[tuple[bytes, bytes]]:
        while step := self._step(prefix, path, reverse):
            yield step
            path = step[0]

    def children(self, parent: bytes, kind: Kind | None = None) -> Iterator[Record]:
        """Yields the records that hang from a parent, or those of one kind, in the order of their paths."""
        prefix = parent[:PARENT_PREFIX_BYTES] + (b"" if kind is None else bytes((kind,)))
        for _, key in self._scan(prefix, prefix):
            if (record := self.find(key)) and record.parent == parent:
                yield record

    def has_children(self, parent: bytes) -> bool:
        """Returns True if any tier has a record that hangs from the parent."""
        return next(self.children(parent), None) is not None

    def sharing(
        self, parent: bytes, kind: Kind, tokens: bytes, but_not: bytes | None = None, track: int = 0
    ) -> Iterator[Record]:
        """Yields the records of a cell that begin with `tokens`, and skips at once all that begin with `but_not`.

        The skip goes by fingerprints. So one in 255 of those that part from `but_not` at its last token is skipped too.
        """
        cell = path_prefix(parent, kind, track)
        prefix = cell + fingerprint(tokens)
        skipped = None if but_not is None else cell + fingerprint(but_not)
        path = prefix
        while step := self._step(prefix, path):
            path, key = step
            if skipped and path.startswith(skipped):
                path = skipped + _AFTER_ANY_PATH
            elif (record := self.find(key)) and record.parent == parent and record.tokens.startswith(tokens):
                yield record

    def descendants(self, record: Record) -> Iterator[Record]:
        """Yields the record and all below it, children first. They may be removed while this runs."""
        stack = [(record, self.children(record.key))]
        while stack:
            child = next(stack[-1][1], None)
            if child is None:
                yield stack.pop()[0]
            elif child.is_anchor:
                stack.append((child, self.children(child.key)))
            else:
                yield child

    def lineage(self, record: Record) -> list[Record] | None:
        """Returns the records from the root down to this one, or None if one of them is gone."""
        line = [record]
        while line[-1].kind != Kind.ROOT:
            parent = self.find(line[-1].parent)
            if parent is None:
                return None
            line.append(parent)
        return line[::-1]

    def along(self, parent: bytes, tokens: bytes, kind: Kind, track: int = 0) -> Iterator[Record]:
        """Yields the records of a cell that end within `tokens` (window rows: that begin there), longest first."""
        prefix = path_prefix(parent, kind, track)
        if not self._step(prefix, prefix):
            return
        target = prefix + fingerprint(tokens)
        cursor = target + b"\1"
        while step := self._step(prefix, cursor, reverse=True):
            path, key = step
            shared = common_bytes(path, target)
            if path[shared]:
                # It turns off here, so the next that could lie along the tokens ends here at the latest.
                cursor = min(path, target[:shared] + b"\1")
                continue
            cursor = path
            record = self.find(key)
            size = (shared - len(prefix)) * TOKEN_BYTES
            if record and record.parent == parent and record.tokens[:size] == tokens[:size]:
                yield record

    def nearest_block(self, parent: bytes, tokens: bytes, whole: bool = False) -> tuple[Record | None, int]:
        """Returns the block that shares most of `tokens`, and how many. With `whole`, lost blocks do not count."""
        exact = self.find(record_key(parent, tokens))
        if exact and not (whole and exact.lost):
            return exact, len(tokens) // TOKEN_BYTES
        prefix = path_prefix(parent, Kind.BLOCK)
        target = prefix + fingerprint(tokens)
        best: Record | None = None
        best_count = 0
        for reverse in (True, False):
            ties = 0
            for path, key in self._scan(prefix, target, reverse):
                # Fingerprints may agree for longer than the tokens do, never for shorter.
                bound = common_bytes(path, target) - len(prefix)
                ties += bound == best_count
                if bound < max(best_count, 1) or ties > _MAX_TIES:
                    break
                block = self.find(key)
                if not block or block.parent != parent or (whole and block.lost):
                    continue
                count = common_tokens(block.tokens, tokens)
                if count > best_count or (best and count == best_count and block.created < best.created):
                    best, best_count = block, count
        return best, best_count


class MemoizedTier:
    """Asks a tier each question once. For one piece of work that searches the same places many times."""

    def __init__(self, tier: Tier) -> None:
        self._find, self._neighbour = functools.cache(tier.find), functools.cache(tier.neighbour)

    def find(self, key: bytes) -> Record | None:
        """Returns what the tier first answered for that key."""
        return self._find(key)

    def neighbour(self, path: bytes, reverse: bool) -> tuple[bytes, bytes] | None:
        """Returns what the tier first answered for that path."""
        return self._neighbour(path, reverse)
