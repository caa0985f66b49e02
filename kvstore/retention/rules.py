"""Which checkpoints a conversation has outgrown. These functions see only numbers, and touch nothing.

A conversation's *line* is the checkpoints along its tokens, latest first. A *branch* is whatever leaves those
tokens at one position, its *fork*: a reply that the next turn dropped, or another conversation.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from kvstore.v1 import kvstore_pb2 as pb

_RECENT_CHECKPOINTS = 3
_REPLY_SPREAD_TOKENS = 256  # A reply that was cancelled has a few checkpoints near its end.


class Point(NamedTuple):
    """A checkpoint."""

    length: int
    role: pb.Checkpoint.Role
    created: int
    key: bytes = b""


class Branch(NamedTuple):
    fork: int
    points: Iterable[Point]
    """It is read once, and no further than is needed."""


Branches = Callable[[int, int], Iterable[Branch]]
"""Gives those whose forks lie between two positions, both included."""


def is_automatic(role: pb.Checkpoint.Role) -> bool:
    return role in (pb.Checkpoint.TURN, pb.Checkpoint.REPLY)


def role_after_put(stored: pb.Checkpoint.Role, put: pb.Checkpoint.Role) -> pb.Checkpoint.Role:
    """A put at a length that has a checkpoint keeps that one's state. But what was asked for is never thinned."""
    if put == pb.Checkpoint.PUT or (is_automatic(stored) and not is_automatic(put)):
        return put
    return stored


def _as_dropped_reply(line: Sequence[Point], branch: Branch) -> list[Point] | None:
    """The branch's checkpoints, if it is a reply of this conversation; None if it may be another conversation.

    Such a reply has no prompt of its own, and was computed from a turn on this line that is older than it. If the
    line itself has a reply between that turn and the fork, the branch came after that reply, as a prompt does.
    """
    points = []
    for point in branch.points:
        points.append(point)
        if point.role != pb.Checkpoint.REPLY or abs(point.length - points[0].length) > _REPLY_SPREAD_TOKENS:
            return None
    if not points:
        return []
    for earlier in (point for point in line if point.length <= branch.fork):
        if earlier.role == pb.Checkpoint.REPLY:
            return None
        if earlier.role == pb.Checkpoint.TURN and earlier.created < min(point.created for point in points):
            return points
    return None


def dropped_replies(line: Sequence[Point], branches: Iterable[Branch]) -> list[Point] | None:
    """The checkpoints of all the branches; None if any may be another conversation."""
    replies = []
    for branch in branches:
        points = _as_dropped_reply(line, branch)
        if points is None:
            return None
        replies += points
    return replies


def outgrown(line: Sequence[Point], branches: Branches) -> list[Point]:
    """What the first of the line makes dispensable. The spacing of the rest grows with the distance from it.

    A checkpoint stays if it is among the latest, was asked for, or is where another conversation starts from.
    """
    thinned: list[Point] = []
    for index in range(_RECENT_CHECKPOINTS, len(line) - 1):
        later, point, earlier = line[index - 1 : index + 2]
        # Aligned stretches merge as the distance grows, and each keeps its first checkpoint.
        stretch = 1 << max((line[0].length - point.length).bit_length() - 2, 0)
        if is_automatic(point.role) and earlier.length // stretch == point.length // stretch:
            replies = dropped_replies(line, branches(point.length, later.length - 1))
            if replies is not None:
                thinned += [point, *replies]
    return thinned


def owned(line: Sequence[Point], length: int, matched: int, branches: Branches) -> list[Point]:
    """The checkpoints that go with a prompt that is evicted: back to an earlier put, or to another conversation."""
    points = [point for point in line[:1] if point.length == length]
    end = length
    for point in line:
        replies = dropped_replies(line, branches(point.length, end))
        if replies is None:
            return points
        points += replies
        if point.length < length:
            if point.role == pb.Checkpoint.PUT:
                return points
            points.append(point)
        end = point.length - 1
    return points + (dropped_replies(line, branches(matched, end)) or [])
