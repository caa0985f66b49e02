"""A record's priority. Both local tiers evict the lowest first, and within one priority by last use."""

from collections import deque
from enum import IntEnum
from typing import NamedTuple

PROBATION_SHARE = 1 / 3


class Priority(IntEnum):
    """Ranks records for eviction, which takes the lowest first."""

    STALE = -1
    """Windows and state that their conversation has left behind. They save little for their bytes, and go first."""
    ONCE = 0
    """Put, and not asked for since."""
    REUSED = 1
    """Hit, or part of a conversation that has taken another turn."""


class LastUse(NamedTuple):
    """Places a record in the eviction order, by its latest stamp and its priority."""

    stamp: int
    priority: Priority = Priority.ONCE

    def joined(self, other: "LastUse") -> "LastUse":
        """Returns the later stamp with the higher priority."""
        return LastUse(max(self.stamp, other.stamp), max(self.priority, other.priority))


NEVER_USED = LastUse(0, Priority.STALE)


class Probation:
    """Tracks the latest third of what a tier has taken in, which has yet to show whether it will be reused.

    Past that, what was never reused goes before anything that was, so a scan pushes out only itself. Within it,
    the older of the two goes, so finished conversations do not squat on their past hits.
    """

    def __init__(self) -> None:
        self._arrivals: deque[tuple[int, int]] = deque()
        self._bytes = 0

    def note_arrival(self, stamp: int, num_bytes: int, capacity_bytes: int) -> None:
        """Adds an arrival, and ends the probation of the oldest past a third of the capacity."""
        arrivals = self._arrivals
        self._bytes += num_bytes
        if arrivals and arrivals[-1][1] < capacity_bytes // 1024:  # Joined, so that the list stays short.
            earlier, earlier_bytes = arrivals.pop()
            stamp, num_bytes = min(stamp, earlier), num_bytes + earlier_bytes
        arrivals.append((stamp, num_bytes))
        while len(arrivals) > 1 and self._bytes > capacity_bytes * PROBATION_SHARE:
            self._bytes -= arrivals.popleft()[1]

    def first_to_go(self, oldest: dict[Priority, int]) -> Priority:
        """Returns the priority to evict from, given the oldest stamp of each that has anything to evict."""
        priority = min(oldest)
        is_on_probation = priority == Priority.ONCE and self._arrivals and oldest[priority] >= self._arrivals[0][0]
        if is_on_probation and oldest.get(Priority.REUSED, oldest[priority]) < oldest[priority]:
            return Priority.REUSED
        return priority
