"""Where in a prompt to save, so that the next turn, a sibling or a second attempt finds a state to start from."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from mlx_lm.models import cache as lm

from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.layers import leaves
from kvstore_client.tokens import Tokens, ends_inside_image

_USUAL_OPENER_TOKENS = 4
_LONGEST_OPENER_TOKENS = 11
_STEPS_BETWEEN_SAVES = 4
_TOKENS_WORTH_A_BRANCH = 16  # Fewer are only a template's own words.


class Stop(NamedTuple):
    role: Any
    length: int


Stops = dict[int, list[Stop]]
"""The saves of a prefill, by the position at which they are made."""


def cuts_anywhere(cache: Sequence[Any]) -> bool:
    """Whether every layer keeps all its rows and nothing else."""
    return all(isinstance(layer, lm.KVCache | lm.QuantizedKVCache) for layer in leaves(cache))


def _holds_only_rows(cache: Sequence[Any]) -> bool:
    kinds = lm.KVCache | lm.QuantizedKVCache | lm.RotatingKVCache | lm.ChunkedKVCache
    return all(isinstance(layer, kinds) for layer in leaves(cache))


def opener_start(tokenizer: Any, prompt: Sequence[int] | Tokens) -> int:
    """Where the prompt's last tokens begin, which a chat template will drop from the history."""
    if getattr(tokenizer, "has_thinking", False):
        tail = list(prompt[-_LONGEST_OPENER_TOKENS:])
        if (found := tokenizer.rfind_think_start(tail)) >= 0:
            return len(prompt) - len(tail) + int(found)
    return len(prompt) - _USUAL_OPENER_TOKENS


def interval_stops(start: int, end: int, step: int) -> Stops:
    """So that a long prefill that is killed resumes."""
    interval = step * _STEPS_BETWEEN_SAVES
    return {at: [Stop(pb.Checkpoint.TURN, at)] for at in range(start + interval, end - step, interval)}


def plan_stops(
    ids: Tokens, cache: Sequence[Any], start: int, matched: int, opener: int, step: int, system_end: int = 0
) -> Stops:
    """For a prefill from `start` to the last token but one.

    Recurrent state must be saved where it stands, which cuts a step short. Rows can be rewound from the
    end of the step, so those models are computed in just the steps that mlx-lm would take.
    """
    roles = dict.fromkeys([*interval_stops(start, opener, step), opener], pb.Checkpoint.TURN)
    if not cuts_anywhere(cache):
        # A prompt often parts from its own last reply, so the daemon judges whether that fork is one to keep.
        forks = {matched: pb.Checkpoint.TURN, system_end: pb.Checkpoint.BRANCH}
        images = np.flatnonzero((ids[1:] < 0) & (ids[:-1] >= 0)) + 1
        forks = dict.fromkeys(images[-1:].tolist(), pb.Checkpoint.TURN) | forks
        roles |= {at: role for at, role in forks.items() if start + _TOKENS_WORTH_A_BRANCH <= at < opener}
    stops: Stops = {}
    for length, role in sorted(roles.items()):
        while ends_inside_image(ids, length):
            length -= 1
        if length > start:
            step_end = min(length + (start - length) % step, len(ids) - 1)
            stops.setdefault(step_end if _holds_only_rows(cache) else length, []).append(Stop(role, length))
    return stops
