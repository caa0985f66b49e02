"""Describes a request to the daemon, which tells by that whose conversation it goes on with."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import xxhash

from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.tokens import Tokens

_MOST_MESSAGES = 16  # An agent may add several messages of its own to each of the user's.


class Headers(NamedTuple):
    """Holds the tokens that a template writes between the parts of a chat. Each is empty if it writes none."""

    user: Tokens
    assistant: Tokens
    after_tools: Tokens
    """Only if the tools come before the system prompt."""


def _places(ids: Tokens, run: Tokens) -> list[int]:
    if not 0 < len(run) <= len(ids):
        return []
    starts = np.flatnonzero(ids[: len(ids) - len(run) + 1] == run[0])
    places: list[int] = starts[(ids[starts[:, None] + np.arange(len(run))] == run).all(axis=1)].tolist()
    return places


def _describe(ids: Tokens, opener: int, get_headers: Callable[[], Headers] | None, ends_in_transient: bool) -> pb.Turn:
    headers = get_headers() if get_headers else None
    users, replies = (_places(ids, headers.user), _places(ids, headers.assistant)) if headers else ([], [])
    if ends_in_transient and users:
        opener = users[-1]
        users, replies = users[:-1], [*(at for at in replies if at < opener), opener]
    if not replies:
        return pb.Turn(prompt_end=len(ids))
    # A header begins with the end of the message before it, so the first message may have none.
    starts, ends = {0, *users}, sorted({*users, *replies})
    messages = [(start, end) for start, end in zip([0, *ends], ends, strict=False) if start in starts and start < end]
    numbered = list(enumerate(messages))[-_MOST_MESSAGES:]
    return pb.Turn(
        prompt_end=max([opener, *(end for _, end in messages)]),
        question_end=replies[0],
        messages=[xxhash.xxh32_intdigest(ids[start:end].data, seed=number) for number, (start, end) in numbered],
    )


def describe_turn(
    ids: Tokens, opener: int, get_headers: Callable[[], Headers] | None, ends_in_transient: bool
) -> Callable[[], pb.Turn]:
    """Returns a function that describes a prompt. The saver's thread calls it, so that no reply waits for that."""
    return functools.cache(functools.partial(_describe, ids, opener, get_headers, ends_in_transient))
