"""What a cache must keep of one moment, besides the rows that it keeps anyway."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.tensors.layers import Cache, cut_to, keeps_all_rows, leaves, map_leaves, rewound_layer, size_of

State = list[Any]
"""For each of a cache's leaves: a copy of a window or of recurrent state, or None where it keeps all rows."""


def state_of(cache: Sequence[Any], tokens_ago: int = 0) -> State:
    """The copies are lazy. Only windows can be taken from some tokens ago, and only within the last step."""
    return [None if keeps_all_rows(layer) else rewound_layer(layer, tokens_ago) for layer in leaves(cache)]


def state_bytes(state: State) -> int:
    return size_of([layer for layer in state if layer is not None])


def cache_at(length: int, state: State, later: Sequence[Any]) -> Cache:
    """The cache of `length` tokens, from its state and the rows of a `later` cache. It shares their buffers."""
    states = iter(state)

    def earlier(layer: Any) -> Any:
        then = next(states)
        return cut_to(layer, length) if then is None else copy.deepcopy(then)

    return map_leaves(earlier, later)


@dataclass(eq=False)
class Checkpoint:
    length: int
    role: pb.Checkpoint.Role
    state: State | None
    """None once the daemon has it. The saver's thread sets that, so read it once."""
    is_optional: bool = False

    @property
    def nbytes(self) -> int:
        return state_bytes(self.state or [])
