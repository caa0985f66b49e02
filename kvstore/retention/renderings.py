"""Finds the tool loops of a conversation that are also stored in another rendering.

Many templates drop a loop's reasoning once the user speaks again. The calls and their results are then stored twice,
on two branches that part just after the user's message.
"""

import itertools
from collections.abc import Container, Iterator, Sequence

from kvstore.matching.prompt import Prompt, prompt_of
from kvstore.retention import rules
from kvstore.retention.pruning import branches_of, point_of
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.limits import TOKEN_BYTES

_HEADER_TOKENS = 16  # The two part within the template's own words that open a reply.
_PASSAGE_BYTES = 8 * TOKEN_BYTES
_OPENING_BYTES = 96 * TOKEN_BYTES  # Most of it lies past the syntax that any two calls have in common.
_MOST_SORTED = 8


def _opening_recurs(tokens: bytes, other: bytes) -> bool:
    """Returns True if the other tokens have the start of these, and most of what follows it."""
    starts = range(0, min(len(tokens), _OPENING_BYTES) - _PASSAGE_BYTES + 1, TOKEN_BYTES)
    found = [tokens[at : at + _PASSAGE_BYTES] in other for at in starts]
    # The very first token may have merged with the one before it.
    return any(found[:2]) and 2 * sum(found) >= len(found)


def _latest_forks_first(prompt: Prompt, start: int, end: int) -> Iterator[rules.Branch]:
    """Yields the branches between two positions. It reads few ahead, since many chats may leave at one of them."""
    some = list(itertools.islice(branches_of(prompt, start, end), _MOST_SORTED + 1))
    if len(some) <= _MOST_SORTED:
        yield from sorted(some, key=lambda branch: -branch.fork)
    elif start == end:
        yield from branches_of(prompt, start, end)
    else:
        middle = (start + end) // 2
        yield from _latest_forks_first(prompt, middle + 1, end)
        yield from _latest_forks_first(prompt, start, middle)


def _loop_points(branch: rules.Branch, others: Container[bytes]) -> list[rules.Point] | None:
    """Returns the branch's checkpoints and dead ends, or None if the user spoke in it or asked to keep it."""
    points = []
    for point in branch.points:
        if point.role not in (pb.Checkpoint.TURN, pb.Checkpoint.REPLY) or point.key in others:
            return None
        points.append(point)
    return None if any(point.key in others for point in branch.dead_ends) else [*points, *branch.dead_ends]


def _loops(
    prompt: Prompt, line: Sequence[rules.Point], others: Container[bytes]
) -> Iterator[tuple[int, list[rules.Point]]]:
    """Yields the fork and the points of each branch that may be one of its tool loops, some of them twice."""
    messages = [point.length for point in line if point.role == pb.Checkpoint.USER]
    if not messages:
        return  # Its worker does not say where the user speaks, so any branch may be a chat of its own.
    for at in messages:
        for branch in branches_of(prompt, at, min(at + _HEADER_TOKENS, prompt.matched)):
            if points := _loop_points(branch, others):
                yield branch.fork, points
    # The checkpoints of earlier messages may be gone, so look everywhere back to the preamble or another conversation.
    preamble = [point.length for point in line if point.role == pb.Checkpoint.BRANCH][:1]
    for branch in _latest_forks_first(prompt, min(messages + preamble), prompt.matched):
        if (points := _loop_points(branch, others)) is None:
            return
        if points:
            yield branch.fork, points


def other_renderings(prompt: Prompt, line: Sequence[rules.Point], others: Container[bytes]) -> Iterator[rules.Point]:
    """Yields the points of the branches that answer one of the line's messages with the same calls and results.

    The keys in `others` are of other prompts.
    """
    for fork, points in _loops(prompt, line, others):
        end = prompt.tree.find(max(points, key=lambda point: point.length).key)
        if not (end and (loop := prompt_of(prompt.tree, end))):
            continue
        ours, theirs = (each.tokens[fork * TOKEN_BYTES :] for each in (prompt, loop))
        if _opening_recurs(ours, theirs) or _opening_recurs(theirs, ours):
            # Its checkpoints in the fork's own cell lie beside the branch, and not below it.
            along = _loop_points(rules.Branch(fork, map(point_of, loop.checkpoints(fork, loop.length))), others)
            if along is not None:
                yield from points + along
