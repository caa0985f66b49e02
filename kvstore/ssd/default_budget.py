"""The budget of a store that was given none. It follows the free space, and never asks for less than what fits."""

import time
from collections import Counter
from contextlib import suppress

from kvstore.ssd.directory import Directory
from kvstore.wire.limits import GIB, MIB, MIN_DISK_BUDGET_BYTES
from kvstore.wire.text import format_size

_MAX_BYTES = 200 * GIB
_MEASURE_SECONDS = 1.0
_SNAPSHOT_HOURS = 25
_LEAST_HIDDEN_BYTES = MIB // 4


def floor_bytes(total_bytes: int) -> int:
    """Returns the free space that is left to the rest of the machine, on a disk of that size."""
    return min(total_bytes // 20, 10 * GIB)


class FreeSpace:
    """Measures the disk's free space, and counts what the store has deleted as part of it.

    A snapshot keeps a deleted file's blocks, on a Mac for about a day. A store that went by the file system's own
    figure would see nothing come of deleting, and go on until it was empty.
    """

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._hidden = Counter[int](dict(directory.read_metadata("deleted") or ()))
        """By the hour, the bytes that were deleted and did not become free."""
        self._saved = self._hidden.copy()
        self._free_bytes, self.total_bytes = directory.free_bytes()
        self.store_bytes = directory.allocated_bytes()
        self._measured_at = time.monotonic()

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._measured_at + _MEASURE_SECONDS

    @property
    def free_bytes(self) -> int:
        return self._free_bytes + self.hidden_bytes

    @property
    def hidden_bytes(self) -> int:
        return self._hidden.total()

    @property
    def lacking_bytes(self) -> int:
        """Returns how far the free space is below what is left to the rest of the machine."""
        return max(floor_bytes(self.total_bytes) - self.free_bytes, 0)

    def measure(self) -> None:
        """Brings the figures up to date."""
        (free, self.total_bytes), store = self._directory.free_bytes(), self._directory.allocated_bytes()
        hour = int(time.time() // 3600)
        hidden = self.store_bytes - store - max(free - self._free_bytes, 0)
        if hidden >= _LEAST_HIDDEN_BYTES:
            self._hidden[hour] += hidden
        if free >= floor_bytes(self.total_bytes):  # Until then, the snapshots may be of a kind that lasts.
            self._hidden = Counter({at: size for at, size in self._hidden.items() if at > hour - _SNAPSHOT_HOURS})
        self._free_bytes, self.store_bytes, self._measured_at = free, store, time.monotonic()
        if self._hidden != self._saved:  # Or each start would delete the same amount again.
            with suppress(OSError):
                self._directory.write_metadata("deleted", list(self._hidden.items()))
                self._saved = self._hidden.copy()


class DefaultBudget:
    """Chooses a third of the space that is free or the store's, or more if the store holds more already."""

    def __init__(self, directory: Directory, free_space: FreeSpace) -> None:
        self._free_space = free_space
        self._last_given_bytes: int = directory.read_metadata("budget") or 0
        self._latest_bytes: int | None = None
        self._most_held_bytes = 0

    def choose(self, held_bytes: int) -> tuple[int, str]:
        """Returns the budget and the reason for it. `held_bytes` is the least budget that would evict nothing."""
        space = self._free_space
        # An eviction takes a little more than it must. A budget that followed that down would wear the store away.
        if space.lacking_bytes or not self._most_held_bytes // 2 < held_bytes < self._most_held_bytes:
            self._most_held_bytes = held_bytes
        usable = space.free_bytes + space.store_bytes
        third = f"a third of the {format_size(usable)} that is free or the store's"
        choices = [
            min((usable // 3, third), (_MAX_BYTES, "the default at its most")),
            (self._last_given_bytes, "as an earlier start was given"),
            (
                min(self._latest_bytes or held_bytes, self._most_held_bytes),
                f"room for what the store holds already, which is more than {third}",
            ),
            (MIN_DISK_BUDGET_BYTES, "the least that works"),
        ]
        self._latest_bytes, reason = max(choices, key=lambda choice: choice[0])
        if space.lacking_bytes:
            floor = format_size(floor_bytes(space.total_bytes))
            reason = f"since the disk is nearly full: all but pins give way until {floor} is free"
            return max(held_bytes - space.lacking_bytes, MIN_DISK_BUDGET_BYTES), reason
        return self._latest_bytes, reason
