"""Counts the requests that are running, so that work in the background can leave them the cores."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kvstore.ram.tier import RamTier


class ActiveRequests:
    """Counts the gets, lookups and puts that are running. `_lock` guards the count."""

    def __init__(self, ram: RamTier, wake_disk_thread: Callable[[], None]) -> None:
        self._ram, self._wake_disk_thread = ram, wake_disk_thread
        self._lock = threading.Lock()
        self.count = 0

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Delays prefetches and the writes that are not urgent until the body has ended."""
        with self._lock:
            self.count += 1
        try:
            yield
        finally:
            with self._lock:
                self.count -= 1
            if self._ram.queue.has_queued(self._ram.queue.last_sequence()):
                self._wake_disk_thread()
