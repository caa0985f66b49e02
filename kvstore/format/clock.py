"""Stamps: the order in which records were made and used."""

import threading
import time


class Clock:
    """Gives out stamps: nanoseconds that never go back, so that ages can be read from them too.

    It runs with the wall clock. Where that falls behind, as after a correction, the counter goes on from
    where it was, and the difference is kept in `_ahead_ns`.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest = self._ahead_ns = 0

    def stamps(self, count: int) -> range:
        """Returns that many consecutive stamps, later than all before."""
        with self._lock:
            first = time.time_ns() + self._ahead_ns
            if first <= self._latest:
                self._ahead_ns += self._latest + 1 - first
                first = self._latest + 1
            self._latest = first + count - 1
        return range(first, first + count)

    def now(self) -> int:
        """Returns one stamp, later than all before."""
        return self.stamps(1)[0]

    def resume_after(self, stamp: int) -> None:
        """Makes all further stamps later than that one, the latest in a store that has been opened."""
        with self._lock:
            self._latest = max(self._latest, stamp)
        self.now()

    def unix_seconds(self, stamp: int) -> float:
        """Returns the wall-clock time of a stamp."""
        return max(stamp - self._ahead_ns, 0) / 1e9
