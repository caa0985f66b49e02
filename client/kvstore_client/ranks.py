"""Agreement among the ranks of a distributed launch. Every rank must make the same calls, in the same order."""

import pickle
from collections.abc import Sequence
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from kvstore_client.results import Match

T = TypeVar("T")

_RANGES = 64


class Ranks:
    """Exchanges values among the processes that one model is sharded over. With one process, nothing is exchanged."""

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.size: int = 1 if group is None else group.size()
        self.rank: int = 0 if group is None else group.rank()

    def gather(self, numbers: Sequence[int]) -> NDArray[np.int32]:
        """Returns each rank's numbers, one row per rank."""
        if self.size == 1:
            return np.array([numbers], np.int32)
        return np.array(mx.distributed.all_gather(mx.array([list(numbers)], mx.int32), group=self._group))

    def least(self, number: int) -> int:
        """Returns the smallest number that any rank gave."""
        return int(self.gather([number]).min())

    def all(self, condition: bool) -> bool:
        """Returns True if the condition holds on every rank."""
        return bool(self.least(condition))

    def any(self, condition: bool) -> bool:
        """Returns True if the condition holds on at least one rank."""
        return not self.all(not condition)

    def same_or_zero(self, number: int) -> int:
        """Returns the number if every rank gave the same, and 0 otherwise."""
        return number if (self.gather([number]) == number).all() else 0

    def from_first(self, value: T) -> T:
        """Returns the value that rank 0 gave."""
        if self.size == 1:
            return value
        data = pickle.dumps(value) if self.rank == 0 else b""
        size = int(self.gather([len(data)])[0, 0])
        shared = mx.distributed.all_sum(mx.array(np.frombuffer(data.ljust(size, b"\0"), np.uint8)), group=self._group)
        result: T = pickle.loads(np.array(shared).tobytes())
        return result

    def longest_common(self, match: Match) -> int:
        """Returns the longest length that every rank can restore."""
        mine = [bound for lengths in match.lengths[-_RANGES:] for bound in (lengths.start, lengths.stop)]
        rows = self.gather([*mine, *[0] * (2 * _RANGES - len(mine))])
        starts, stops = rows[:, 0::2], rows[:, 1::2]
        # The top of an intersection of ranges is the top of one of them.
        tops = (int(stop) - 1 for stop in stops.ravel() if stop)
        return max((top for top in tops if ((starts <= top) & (top < stops)).any(axis=1).all()), default=0)
