"""Agreement among the ranks of a distributed launch. Every rank must make the same calls."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from kvstore_client.results import Match

_RANGES = 64


def gather(group: Any, numbers: Sequence[int]) -> NDArray[np.int32]:
    """Each rank's numbers, one row per rank."""
    return np.array(mx.distributed.all_gather(mx.array([list(numbers)], mx.int32), group=group))


def common_length(group: Any, match: Match) -> tuple[int, int]:
    """The longest length that every rank can restore, and how far all of them match."""
    mine = [bound for lengths in match.lengths[-_RANGES:] for bound in (lengths.start, lengths.stop)]
    rows = gather(group, [match.matched, *mine, *[0] * (2 * _RANGES - len(mine))])
    starts, stops = rows[:, 1::2], rows[:, 2::2]
    # The top of an intersection of ranges is the top of one of them.
    tops = (int(stop) - 1 for stop in stops.ravel() if stop)
    common = [top for top in tops if ((starts <= top) & (top < stops)).any(axis=1).all()]
    return max(common, default=0), int(rows[:, 0].min())
