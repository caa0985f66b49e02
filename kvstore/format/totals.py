"""Sums over records."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass

from kvstore.format.records import Kind, Record


@dataclass
class Totals:
    """Sums the records of one chain, or of one volume. The index stores the fields in this order."""

    records: int = 0
    bytes: int = 0
    tokens: int = 0
    hits: int = 0
    used_at: int = 0

    def count_payload(self, record: Record, sign: int) -> None:
        """Adds a record's bytes and tokens, or with a sign of -1 takes them off."""
        self.bytes += sign * record.size
        if record.kind == Kind.BLOCK:
            self.tokens += sign * (record.end - record.start)


class ChangedChains:
    """Collects the roots of the chains whose totals have changed, so that `stats` need look at no others."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # No other lock is taken under it.
        self._roots: set[bytes] = set()

    def add(self, roots: Iterable[bytes]) -> None:
        """Has those chains counted again at the next `take`."""
        with self._lock:
            self._roots.update(roots)

    def take(self) -> set[bytes]:
        """Returns the roots that were added since the last call."""
        with self._lock:
            roots, self._roots = self._roots, set()
        return roots
