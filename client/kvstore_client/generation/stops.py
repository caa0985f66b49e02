"""Where in a prompt to take checkpoints, so that the next turn, a sibling or a second attempt can start there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.images import before_image
from kvstore.wire.limits import BLOCK_TOKENS
from kvstore_client.tokens import Tokens

TOKENS_WORTH_A_BRANCH = 16
"""Fewer are only a template's own words."""

_USUAL_OPENER_TOKENS = 4
_LONGEST_OPENER_TOKENS = 11
_STEPS_BETWEEN_SAVES = 4
_REWRITTEN_TOKENS = 256


class Stop(NamedTuple):
    role: pb.Checkpoint.Role = pb.Checkpoint.TURN
    is_interval: bool = False
    """It is there so that a long prefill that is killed resumes, and not because prompts part there."""
    is_spare: bool = False
    """Few prompts part there. It is sent before the next is taken, so that it costs the worker no memory."""


Stops = dict[int, Stop]
"""The lengths at which a prefill takes a checkpoint."""


@dataclass(frozen=True)
class Prompt:
    tokens: Tokens
    """As the model takes them."""
    ids: Tokens
    """As the store knows them, with images as negative ids."""
    opener: int
    """Where the last tokens begin, which a chat template will drop from the history."""
    system_end: int = 0
    embed_from: Callable[[int], mx.array | None] | None = None
    """Gives the input embeddings from a position on; None if the tokens will do from there."""
    asked: Sequence[int] = ()
    """The caller's own checkpoints."""
    ends_with_user: bool = False
    message_stops: Callable[[int], Stops] | None = None
    """Gives those that a chat's messages call for, past a position."""


def opener_start(tokenizer: Any, tokens: Sequence[int] | Tokens) -> int:
    if getattr(tokenizer, "has_thinking", False):
        tail = list(tokens[-_LONGEST_OPENER_TOKENS:])
        if (found := tokenizer.rfind_think_start(tail)) >= 0:
            return len(tokens) - len(tail) + int(found)
    return len(tokens) - _USUAL_OPENER_TOKENS


def plan_stops(prompt: Prompt, start: int, matched: int, step_size: int, cuts_anywhere: bool) -> Stops:
    """For a prefill from `start`, of a prompt that shares `matched` tokens with a stored one."""
    ids, opener = prompt.ids, prompt.opener
    interval = step_size * _STEPS_BETWEEN_SAVES
    stops = dict.fromkeys(range(start + interval, opener - step_size, interval), Stop(is_interval=True))
    stops[opener] = Stop(pb.Checkpoint.USER if prompt.ends_with_user else pb.Checkpoint.TURN)
    if not cuts_anywhere:
        last_image = np.flatnonzero((ids[1:] < 0) & (ids[:-1] >= 0))[-1:] + 1
        # A prompt often parts from its own last reply, so the daemon judges whether that fork is one to keep.
        # Agents rewrite the last lines of a prompt. On a block's edge, the checkpoint adds no rows of its own.
        forks = {(opener - _REWRITTEN_TOKENS) // BLOCK_TOKENS * BLOCK_TOKENS: Stop(is_spare=True)}
        if prompt.message_stops and start + TOKENS_WORTH_A_BRANCH < opener:
            forks |= prompt.message_stops(start)
        forks |= {at: Stop(forks.get(at, Stop()).role) for at in (*last_image.tolist(), matched)}
        forks[prompt.system_end] = Stop(pb.Checkpoint.BRANCH)
        stops |= {at: stop for at, stop in forks.items() if start + TOKENS_WORTH_A_BRANCH <= at < opener}
    stops = {before_image(ids, at): stop for at, stop in stops.items()}
    stops |= dict.fromkeys(prompt.asked, Stop(pb.Checkpoint.PUT))
    return {at: stop for at, stop in stops.items() if at > start}
