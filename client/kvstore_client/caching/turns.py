"""Describes a request to the daemon, which tells by that whose conversation it goes on with."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import xxhash

from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.caching.planning import Prompt
from kvstore_client.tokens import Tokens

_MOST_MESSAGES = 16  # An agent may add several messages of its own to each of the user's.


def _places(ids: Tokens, run: Tokens) -> list[int]:
    if not 0 < len(run) <= len(ids):
        return []
    starts = np.flatnonzero(ids[: len(ids) - len(run) + 1] == run[0])
    places: list[int] = starts[(ids[starts[:, None] + np.arange(len(run))] == run).all(axis=1)].tolist()
    return places


def _without_headers(prompt: Prompt, opener: int, length: int) -> pb.Turn:
    """Its last tokens may be a template's or a question's. If the next prompt ends in them too, they are the first."""
    if not 0 < opener < length:
        return pb.Turn(prompt_end=length)
    return pb.Turn(prompt_end=opener, messages=[xxhash.xxh32_intdigest(prompt.ids[opener:length].data)])


def _describe(prompt: Prompt, length: int) -> pb.Turn:
    headers = prompt.get_headers() if prompt.get_headers else None
    opener = min(prompt.opener, length)  # The next turn may drop it, and still goes on from this one.
    if headers is None:
        return _without_headers(prompt, opener, length)
    # A header begins with the end of the message before it. So it counts even if a prediction stops within it.
    users, replies = (
        [at for at in _places(prompt.ids, run) if at <= length] for run in (headers.user, headers.assistant)
    )
    if prompt.ends_in_transient and users:
        opener = users.pop()
        replies = [*(at for at in replies if at < opener), opener]
    if not replies:
        return _without_headers(prompt, opener, length)
    starts, ends = {0, *users}, sorted({*users, *replies})  # The first message has none before it, and no header.
    messages = [(start, end) for start, end in zip([0, *ends], ends, strict=False) if start in starts and start < end]
    numbered = list(enumerate(messages))[-_MOST_MESSAGES:]
    return pb.Turn(
        prompt_end=max([opener, *(end for _, end in messages)]),
        question_end=replies[0],
        own_words_end=prompt.own_words_end,
        messages=[xxhash.xxh32_intdigest(prompt.ids[start:end].data, seed=number) for number, (start, end) in numbered],
    )


def describe_turn(prompt: Prompt, length: int) -> Callable[[], pb.Turn]:
    """Returns a function that describes a prompt's first tokens: all of a request's, or those of a prediction.

    The saver's thread calls it, so that no reply waits for that.
    """
    # It lasts as long as the live cache, so it keeps neither the prompt's media nor its model.
    bare = dataclasses.replace(prompt, tokens=prompt.ids, media=None, message_checkpoints=None)
    return functools.cache(functools.partial(_describe, bare, length))
