"""The state of the connection to the bucket: its counters, and the back-off after a failure."""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Protocol

from kvstore.format.payload import Bytes
from kvstore.format.records import Record
from kvstore.matching.tree import Tier, Tree
from kvstore.shared.objects import Objects
from kvstore.shared.prefix import Prefix
from kvstore.wire.text import printable

log = logging.getLogger(__name__)

_FIRST_PAUSE_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 30.0
_REMEMBER_SECONDS = 600.0
_MAX_REMEMBERED = 20_000


class LocalStore(Protocol):
    """Gives the shared tier this machine's records and payloads."""

    def tree(self, *remote: Tier) -> Tree:
        """Returns a view of the local tiers and any remote ones as one tree."""

    def payload(self, record: Record) -> AbstractContextManager[Iterator[Bytes]]:
        """Returns a context that gives a record's chunks, and raises Damage if they are gone."""


class BucketConnection:
    """Tracks the bucket's health and traffic.

    `_lock` guards the back-off, and the keys that the bucket is known to have.
    """

    def __init__(self, prefix: Prefix) -> None:
        self.prefix = prefix
        self.requests = ThreadPoolExecutor(16, "kvstore-shared")
        self.problem = ""
        self.errors = self.damaged = self.bytes_uploaded = self.bytes_downloaded = 0
        self._pause_seconds = self._retry_at = 0.0
        self._seen: OrderedDict[bytes, float] = OrderedDict()
        self._lock = threading.Lock()

    @property
    def objects(self) -> Objects:
        """Returns the prefix's objects, and opens it first if need be. Raises Unavailable."""
        return self.prefix.objects or self.prefix.open()

    @property
    def is_backing_off(self) -> bool:
        return time.monotonic() < self._retry_at

    def failed(self, problem: str) -> None:
        """Counts a failure, and backs off for twice as long as the last time."""
        with self._lock:
            if not self.problem:
                log.warning("the shared tier is away (%s); carrying on without it", printable(problem))
            self.problem = problem
            self.errors += 1
            if not self.is_backing_off:
                self._pause_seconds = min(2 * self._pause_seconds or _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
                self._retry_at = time.monotonic() + self._pause_seconds

    def worked(self) -> None:
        """Ends the outage, if there was one, and its back-off."""
        if self.prefix.objects is None:
            return  # Whatever worked, it did not need the bucket.
        with self._lock:
            if self.problem:
                log.info("the shared tier is back")
            self.problem, self._pause_seconds, self._retry_at = "", 0.0, 0.0

    def remember(self, key: bytes) -> None:
        """Notes that the bucket has a record, so that the next turns need not ask again."""
        with self._lock:
            self._seen[key] = time.monotonic()
            self._seen.move_to_end(key)
            if len(self._seen) > _MAX_REMEMBERED:
                self._seen.popitem(last=False)

    def remembers(self, key: bytes) -> bool:
        """Returns True if the bucket was seen to have the record in the last ten minutes."""
        return self._seen.get(key, -_REMEMBER_SECONDS) > time.monotonic() - _REMEMBER_SECONDS

    def forget_all(self) -> None:
        """Forgets which records the bucket has, since some may have been deleted."""
        with self._lock:
            self._seen.clear()
