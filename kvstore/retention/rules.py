"""Which of a conversation's checkpoints to write, and which it has outgrown. The functions here are pure.

A conversation's *line* is the checkpoints along its tokens, latest first. A *branch* is whatever leaves those
tokens at one position, its *fork*: a reply that the next turn dropped, or another conversation.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from kvstore.v1 import kvstore_pb2 as pb

UNSAVED_TOKENS = 16_000
"""A conversation's state is written once it has gone this far past the last that was."""
RECENT_CHECKPOINTS = 4  # One turn's: at its last message, near its end, at its opener, and after its reply.
_RECENT_IMAGES = 2  # That of the last message, and the oldest of a few screenshots.
_REWRITTEN_TOKENS = 512  # How much of a prompt's end an agent may rewrite.
_LONG_TOKENS = 8192  # Before this, a short branch is more likely a new chat on the same system prompt.
_MOST_REPLACED_TURNS = 2
_CLOSEST_WAYPOINTS_TOKENS = 4096
_SHORTEST_DOCUMENT_TOKENS, _LONG_DOCUMENT_TOKENS = 256, 2048
_REPLY_SPREAD_TOKENS = 256  # A reply that was cancelled has a few checkpoints near its end.


class Point(NamedTuple):
    """Describes a checkpoint by the few facts that the rules need."""

    length: int
    role: pb.Checkpoint.Role
    created: int
    key: bytes = b""
    is_durable: bool = True
    """It is on the SSD, or on its way there."""
    is_stale: bool = False
    is_regenerated: bool = False
    """It was saved when the line had already gone past it, or past its fork. So the line cannot have superseded it."""
    is_before_image: bool = False
    """An image begins a few tokens later. The next turn may have dropped it."""
    is_waypoint: bool = False
    """It stays for as long as the rows before it, so that a conversation that loses its tail goes on from there."""


class Branch(NamedTuple):
    """Describes what leaves a line at one position."""

    fork: int
    points: Iterable[Point]
    """It is read once, and no further than is needed."""
    dead_ends: Sequence[Point] = ()
    """Once no points were found: the ends of rows that nothing can be restored from, since their state is gone."""


Branches = Callable[[int, int], Iterable[Branch]]
"""Gives those whose forks lie between two positions, both included."""


def is_automatic(role: pb.Checkpoint.Role) -> bool:
    """Returns True for the roles that nobody asked to keep, which may be deferred and thinned."""
    return role == pb.Checkpoint.REPLY or _is_turn(role)


def _is_turn(role: pb.Checkpoint.Role) -> bool:
    return role in (pb.Checkpoint.TURN, pb.Checkpoint.USER)


def role_after_put(stored: pb.Checkpoint.Role, put: pb.Checkpoint.Role) -> pb.Checkpoint.Role:
    """Returns the role that a stored checkpoint has after another put at its length.

    It keeps its state, but what was asked for is never thinned.
    """
    if put == pb.Checkpoint.PUT or (is_automatic(stored) and put in (pb.Checkpoint.BRANCH, pb.Checkpoint.USER)):
        return put
    return stored


def _as_dropped_reply(line: Sequence[Point], branch: Branch) -> list[Point] | None:
    """Returns the branch's checkpoints if it is a reply of this conversation, or None if it may be another one.

    Such a reply has no prompt of its own, and was computed from a turn on this line that is older than it. If the
    line itself has a reply between that turn and the fork, the branch came after that reply, as a prompt does.
    """
    points = []
    for point in branch.points:
        points.append(point)
        is_near = abs(point.length - points[0].length) <= _REPLY_SPREAD_TOKENS
        if point.role != pb.Checkpoint.REPLY or point.is_regenerated or not is_near:
            return None
    if not points:
        return list(branch.dead_ends)
    for earlier in (point for point in line if point.length <= branch.fork):
        if earlier.role == pb.Checkpoint.REPLY:
            return None
        if _is_turn(earlier.role) and earlier.created < min(point.created for point in points):
            return points
    return None


def dropped_replies(line: Sequence[Point], branches: Iterable[Branch]) -> list[Point] | None:
    """Returns the checkpoints of all the branches, or None if any may be another conversation."""
    replies = []
    for branch in branches:
        points = _as_dropped_reply(line, branch)
        if points is None:
            return None
        replies += points
    return replies


def _as_replaced_turn(line: Sequence[Point], branch: Branch) -> list[Point] | None:
    """Returns the branch's checkpoints if it looks like a turn whose last lines this conversation has rewritten.

    It may yet be another conversation. So it is never thinned, but its state is the first to be evicted.
    """
    line_has_moved_on = tips(line)[-1].length >= branch.fork + _REWRITTEN_TOKENS
    if branch.fork < _LONG_TOKENS or not line_has_moved_on:
        return None
    asked_for = (point for point in line if not is_automatic(point.role))
    if any(0 <= branch.fork - point.length <= _REWRITTEN_TOKENS for point in asked_for):
        return None  # It follows a system prompt or a document, where conversations are expected to part.
    points = []
    for point in branch.points:
        points.append(point)
        is_near = point.role == pb.Checkpoint.REPLY or (
            _is_turn(point.role) and point.length - branch.fork <= _REWRITTEN_TOKENS
        )
        if not is_near or point.is_regenerated or point.created > line[0].created or len(points) > RECENT_CHECKPOINTS:
            return None
    return points


def _replaced_turns(line: Sequence[Point], branches: Iterable[Branch]) -> list[Point] | None:
    """Returns the checkpoints of the branches that are not dropped replies; None if any may be another conversation."""
    turns = []
    for branch in branches:
        first, second = (branch._replace(points=points) for points in itertools.tee(branch.points))
        points = _as_replaced_turn(line, second) if _as_dropped_reply(line, first) is None else []
        if points is None:
            return None
        turns += points
        if sum(point.role != pb.Checkpoint.REPLY for point in turns) > _MOST_REPLACED_TURNS:
            return None  # So many are questions on one document.
    return turns


def replaced_turns(line: Sequence[Point], branches: Branches) -> Iterator[Point]:
    """Yields the checkpoints of the turns whose last lines the latest turns have rewritten."""
    for later, point in itertools.pairwise(line[: 2 * RECENT_CHECKPOINTS]):
        yield from _replaced_turns(line, branches(point.length, later.length - 1)) or ()


def _ends_regenerated_turn(line: Sequence[Point], index: int) -> bool:
    """Returns True for a reply that was regenerated word for word, and for the turn that it answers."""
    later, point = line[index - 1 : index + 1]
    return point.is_regenerated or (later.is_regenerated and _is_turn(point.role))


def is_shared(line: Sequence[Point], index: int, branches: Branches) -> bool:
    """Returns True if another conversation starts from that checkpoint, which is not the first of the line."""
    later, point = line[index - 1 : index + 1]
    if _ends_regenerated_turn(line, index):
        return True
    if point.created > later.created and point.role != pb.Checkpoint.REPLY:
        return True  # Another prompt put it here, and the rest of that prompt may still be on its way.
    return _replaced_turns(line, branches(point.length, later.length - 1)) is None


def tips(line: Sequence[Point]) -> Sequence[Point]:
    """Returns where the next turn will start: the latest checkpoint in a prompt, and the reply's after it."""
    return line[: next((index + 1 for index, point in enumerate(line) if point.role != pb.Checkpoint.REPLY), None)]


def last_user_turn(line: Sequence[Point]) -> list[Point]:
    """Returns the latest USER checkpoint, if any, as a list.

    Templates drop a tool loop's reasoning once the user speaks again, and the prompt then parts there.
    """
    return [point for point in line if point.role == pb.Checkpoint.USER][:1]


def recent(line: Sequence[Point]) -> list[Point]:
    """Returns where the next turn may start, if it changes the end of this one or drops an image."""
    before_images = [point for point in line if point.is_before_image][:_RECENT_IMAGES]
    return [*line[:RECENT_CHECKPOINTS], *last_user_turn(line), *before_images]


def before_the_question(line: Sequence[Point], state_tokens: float) -> Point | None:
    """Returns the checkpoint from which another question on a first, long message would start, if it pays to write.

    `state_tokens` is a checkpoint's size, in the tokens whose rows take as many bytes.
    """
    distances = ((tips(line)[-1].length - point.length, point) for point in line)
    near = [point for distance, point in distances if _REWRITTEN_TOKENS // 2 <= distance <= _REWRITTEN_TOKENS]
    if not near:
        return None
    durable = next((point.length for point in line if point.is_durable and point.length <= near[0].length), 0)
    worth_it = min(max(state_tokens, _SHORTEST_DOCUMENT_TOKENS), _LONG_DOCUMENT_TOKENS)
    return near[0] if near[0].length - durable >= worth_it else None


def with_waypoints(line: Sequence[Point], state_tokens: float, tier_tokens: float, needs_durable: bool) -> list[Point]:
    """Returns the line with its waypoints marked, for a tier that holds the rows of `tier_tokens`.

    Without them a conversation's rows are worth nothing once its latest state has been evicted. They take room from
    all conversations, and spare the one that is being evicted half their spacing on average. This spacing makes the sum
    of the two losses least. Where chats part, a checkpoint has more uses, and need only spare twice its own size.
    """
    spacing, marked, last = max(math.sqrt(2 * state_tokens * tier_tokens), _CLOSEST_WAYPOINTS_TOKENS), [], 0
    for point in reversed(line):
        is_there = not point.is_stale and (point.is_durable or not needs_durable)
        least_tokens = 2 * state_tokens if point.role == pb.Checkpoint.BRANCH else spacing
        if is_waypoint := is_there and point.length - last >= least_tokens:
            last = point.length
        marked.append(point._replace(is_waypoint=is_waypoint))
    return marked[::-1]


def restarts(line: Sequence[Point], state_tokens: float) -> list[Point]:
    """Returns where a running conversation will start again once it is compacted, if they spare half their size."""
    points = [point for point in reversed(line) if point.role == pb.Checkpoint.BRANCH]
    lengths = itertools.pairwise([0, *(point.length for point in points)])
    return [point for point, (last, end) in zip(points, lengths, strict=True) if end - last >= state_tokens / 2]


def _fallbacks(line: Sequence[Point]) -> Sequence[Point]:
    """Returns where the conversation would go on after a crash."""
    return tips([point for point in line if point.is_durable])


def due(line: Sequence[Point]) -> Point | None:
    """Returns the checkpoint to write now so that a crash costs a bounded number of tokens, or None."""
    # The next turn may drop the reply, so a turn's checkpoint is the better one if it is near enough.
    near = [point for point in tips(line) if line[0].length - point.length < UNSAVED_TOKENS // 2]
    durable = next((point.length for point in line if point.is_durable), 0)
    return near[-1] if line[0].length - durable >= UNSAVED_TOKENS else None


def stale(line: Sequence[Point], branches: Branches) -> list[Point]:
    """Returns the checkpoints that no prompt is expected to start from any more, and that are not stale yet."""
    # Where RAM has let the others go, one on the SSD may be among the latest and yet far behind.
    near = [
        point for point in recent(line) if not point.is_durable or line[0].length - point.length < 2 * _REWRITTEN_TOKENS
    ]
    kept = {
        *near,
        *tips(line),
        *last_user_turn(line),
        *_fallbacks(line),
        *(point for point in line if point.is_waypoint),
    }
    return [
        point
        for index, point in enumerate(line)
        if is_automatic(point.role) and not (point.is_stale or point in kept or is_shared(line, index, branches))
    ]


def recently_dropped(line: Sequence[Point], branches: Branches) -> Iterator[Point]:
    """Yields the replies that the latest turns have left out of the history."""
    for later, point in itertools.pairwise(line[: 2 * RECENT_CHECKPOINTS]):
        yield from dropped_replies(line, branches(point.length, later.length - 1)) or ()


def has_taken_another_turn(line: Sequence[Point], branches: Branches) -> bool:
    """Returns True if the line goes on from a reply or a put that no other conversation goes on from."""
    for later, point in itertools.pairwise(line):
        replies = dropped_replies(line, branches(point.length, later.length - 1))
        if point.role == pb.Checkpoint.BRANCH:
            return False
        if replies is None:
            return _replaced_turns(line, branches(point.length, later.length - 1)) is not None
        is_past_the_turn = later.role != pb.Checkpoint.REPLY
        if is_past_the_turn and (replies or not _is_turn(point.role)):
            return True
    return False


def outgrown(line: Sequence[Point], branches: Branches) -> list[Point]:
    """Returns what the first of the line makes dispensable. The spacing of the rest grows with the distance from it.

    A checkpoint stays if it is recent or a waypoint, was asked for, or is where another conversation starts from. One
    that is durable gives way only to others that are.
    """
    thinned: list[Point] = []
    kept = {*recent(line), *_fallbacks(line), *(point for point in line if point.is_waypoint)}
    kept.update(line[index] for index in range(1, len(line)) if _ends_regenerated_turn(line, index))
    for index in range(RECENT_CHECKPOINTS, len(line)):
        later, point = line[index - 1 : index + 1]
        earlier = next((each for each in line[index + 1 :] if each.is_durable or not point.is_durable), None)
        # Aligned stretches merge as the distance grows, and each keeps its first checkpoint.
        stretch = 1 << max((line[0].length - point.length).bit_length() - 2, 0)
        is_crowded = earlier is not None and earlier.length // stretch == point.length // stretch
        is_thinned = is_crowded and is_automatic(point.role) and point not in kept
        # Dropped replies go even if this checkpoint stays: once RAM has evicted it, they could not be recognized.
        if is_thinned or index < 2 * RECENT_CHECKPOINTS:
            replies = dropped_replies(line, branches(point.length, later.length - 1))
            if replies is not None:
                thinned += [point, *replies] if is_thinned else replies
    return thinned


def owned(line: Sequence[Point], length: int, matched: int, branches: Branches) -> list[Point]:
    """Returns the checkpoints that go with an evicted prompt: back to an earlier put, or to another conversation."""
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
