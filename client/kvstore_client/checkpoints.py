"""Where in a prompt to save, so that the next turn, a sibling or a second attempt finds a state to start from."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from mlx_lm.models import cache as lm

from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.tokens import Tokens, ends_inside_image

_USUAL_OPENER_TOKENS = 4
_LONGEST_OPENER_TOKENS = 11
_STEPS_BETWEEN_SAVES = 4
_SHORTEST_BRANCH_TOKENS = 16  # Prompts that share less share only the template's first words.


class Stop(NamedTuple):
    role: Any
    length: int
    """The tokens to store: fewer than the cache has, if it can be cut."""


def cuts_anywhere(cache: Sequence[Any]) -> bool:
    """Whether every layer keeps all its rows and nothing else."""
    return all(
        cuts_anywhere(layer.caches)
        if isinstance(layer, lm.CacheList)
        else isinstance(layer, lm.KVCache | lm.QuantizedKVCache)
        for layer in cache
    )


def opener_start(tokenizer: Any, prompt: Sequence[int] | Tokens) -> int:
    """Where the prompt's last tokens begin, which a chat template will drop from the history."""
    if getattr(tokenizer, "has_thinking", False):
        tail = list(prompt[-_LONGEST_OPENER_TOKENS:])
        if (found := tokenizer.rfind_think_start(tail)) >= 0:
            return len(prompt) - len(tail) + int(found)
    return len(prompt) - _USUAL_OPENER_TOKENS


def interval_stops(start: int, end: int, step: int) -> dict[int, Stop]:
    """So that a long prefill that is killed resumes."""
    interval = step * _STEPS_BETWEEN_SAVES
    return {at: Stop(pb.Checkpoint.TURN, at) for at in range(start + interval, end - step, interval)}


def plan_stops(
    ids: Tokens, start: int, branches: Sequence[int], opener: int, step: int, plain: bool
) -> dict[int, Stop]:
    """The saves of a prefill from `start` to the last token but one, by the position at which each is made."""
    last = len(ids) - 1
    stops = interval_stops(start, opener, step)
    if opener > start:
        stops[last if plain else opener] = Stop(pb.Checkpoint.TURN, opener)
    for at in () if plain else branches:
        while ends_inside_image(ids, at):
            at -= 1
        if max(start + 1, _SHORTEST_BRANCH_TOKENS) <= at < opener:
            stops[at] = Stop(pb.Checkpoint.BRANCH, at)
    return {at: stop for at, stop in sorted(stops.items()) if plain or not ends_inside_image(ids, at)}
