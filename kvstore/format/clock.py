"""Stamps: the order in which records were made and used."""

import threading
import time


class Clock:
    """A counter of nanoseconds that never goes back, so that ages can be read from it too.

    It runs with the wall clock. Where that falls behind, as after a correction, the counter goes on from
    where it was, and the difference is kept in `_ahead_ns`.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest = self._ahead_ns = 0

    def stamps(self, count: int) -> range:
        """Later than all before."""
        with self._lock:
            first = time.time_ns() + self._ahead_ns
            if first <= self._latest:
                self._ahead_ns += self._latest + 1 - first
                first = self._latest + 1
            self._latest = first + count - 1
        return range(first, first + count)

    def now(self) -> int:
        return self.stamps(1)[0]

    def resume_after(self, stamp: int) -> None:
        """For the latest stamp in a store that has been opened."""
        with self._lock:
            self._latest = max(self._latest, stamp)
        self.now()

    def unix_seconds(self, stamp: int) -> float:
        return max(stamp - self._ahead_ns, 0) / 1e9
