"""What a cache must keep of one moment, besides the rows that it keeps anyway."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.limits import MIB
from kvstore_client.tensors.layers import Cache, cut_to, keeps_all_rows, leaves, map_leaves, rewound_layer, size_of

LayerState = Any
"""A copy of a layer's window or recurrent state; or None, for a layer that keeps all rows."""

LARGE_STATE_BYTES = 32 * MIB
# Checkpoints wait while the daemon is slow or away. This many always may, and more as long as they are small.
_UNSENT_CHECKPOINTS = 3
_UNSENT_BYTES = 256 * MIB
_MAX_UNSENT_CHECKPOINTS = 16
_STAYING_POWER = {pb.Checkpoint.USER: 1, pb.Checkpoint.BRANCH: 2, pb.Checkpoint.PUT: 3}


def state_of(cache: Sequence[Any], tokens_ago: int = 0) -> list[LayerState]:
    """Copies each leaf's state, lazily. Only windows can be taken from some tokens ago, within the last step."""
    return [None if keeps_all_rows(layer) else rewound_layer(layer, tokens_ago) for layer in leaves(cache)]


def state_bytes(state: list[LayerState]) -> int:
    """Returns the memory that those copies take."""
    return size_of([layer for layer in state if layer is not None])


def cache_at(length: int, state: list[LayerState], later: Sequence[Any]) -> Cache:
    """Returns the cache of `length` tokens, from its state and the rows of a `later` cache, whose buffers it shares."""
    states = iter(state)

    def earlier(layer: Any) -> Any:
        then = next(states)
        return cut_to(layer, length) if then is None else copy.deepcopy(then)

    return map_leaves(earlier, later)


@dataclass(eq=False)
class Checkpoint:
    """Holds a cache's state at one length, until the daemon has it."""

    length: int
    role: pb.Checkpoint.Role
    state: list[LayerState] | None
    """None once the daemon has it. The saver's thread sets that, so read it once."""
    is_optional: bool = False

    @property
    def nbytes(self) -> int:
        return state_bytes(self.state or [])


def within_bounds(unsent: list[Checkpoint], may_drop_puts: bool) -> list[Checkpoint]:
    """Returns as many checkpoints as may wait in the worker. The newest always stays."""
    kept = list(unsent)
    while len(kept) > _UNSENT_CHECKPOINTS and (
        len(kept) > _MAX_UNSENT_CHECKPOINTS or sum(each.nbytes for each in kept) > _UNSENT_BYTES
    ):
        # The oldest goes, but one that other conversations will start from goes last.
        first = min(kept[:-1], key=lambda each: _STAYING_POWER.get(each.role, 0))
        if first.role == pb.Checkpoint.PUT and not may_drop_puts:
            break
        kept.remove(first)
    return kept
