"""Looks into a prompt cache, and copies its layers as they were at an earlier token."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mlx.core as mx
from mlx_lm.models import cache as lm

from kvstore_client.batching import ShortRotatingKVCache

Cache = list[Any]
"""mlx-lm's prompt cache: one object for each layer."""

_RINGS = (lm.RotatingKVCache, ShortRotatingKVCache)


def leaves(cache: Sequence[Any]) -> Iterator[Any]:
    """The layers, with each CacheList replaced by its members."""
    for layer in cache:
        if type(layer) is lm.CacheList:
            yield from leaves(layer.caches)
        else:
            yield layer


def map_leaves(change: Callable[[Any], Any], cache: Sequence[Any]) -> Cache:
    """A cache of the same structure, with `change` applied in the order of `leaves`."""
    return [
        lm.CacheList(*map_leaves(change, layer.caches)) if type(layer) is lm.CacheList else change(layer)
        for layer in cache
    ]


def is_ring(layer: Any) -> bool:
    return type(layer) in _RINGS and layer.keys is not None


def front_bytes(cache: Sequence[Any]) -> int:
    """The bytes that rings hold before their last window, as they do after a step of several tokens."""
    return sum(
        ring.nbytes * max(ring.keys.shape[2] - ring.max_size, 0) // ring.keys.shape[2]
        for ring in filter(is_ring, leaves(cache))
    )


def _last_window(ring: Any, num_dropped: int) -> Any:
    """A copy of a ring, without its newest `num_dropped` rows and with one window at most."""
    held = min(ring.offset, ring.keys.shape[2])
    if not num_dropped and held <= ring.max_size:
        return copy.deepcopy(ring)
    end = held - num_dropped
    start = max(end - (ring.max_size - ring.keep), ring.keep)

    def window(rows: mx.array) -> mx.array:
        if ring._idx < held:  # It has wrapped, so the oldest row lies at _idx.
            parts = [rows[:, :, : ring.keep], rows[:, :, ring._idx :], rows[:, :, ring.keep : ring._idx]]
            rows = mx.concatenate(parts, axis=2)
        return mx.concatenate([rows[:, :, : min(ring.keep, end)], rows[:, :, start:end]], axis=2)

    keys, values, offset = window(ring.keys), window(ring.values), ring.offset - num_dropped
    is_short = keys.shape[2] < min(offset, ring.max_size)
    result = (ShortRotatingKVCache if is_short else lm.RotatingKVCache)(ring.max_size, ring.keep)
    result.keys, result.values, result.offset, result._idx = keys, values, offset, keys.shape[2]
    return result


def rewound_layer(layer: Any, num_tokens: int) -> Any:
    """A copy of a layer as it was `num_tokens` ago, which must lie within its last step.

    A ring keeps one window. The copy of any other layer shares its buffers. Recurrent state cannot go back.
    """
    if is_ring(layer):
        return _last_window(layer, num_tokens)
    result = copy.deepcopy(layer)
    if num_tokens and result.keys is not None:
        result.offset -= num_tokens
    return result


def rewound(cache: Sequence[Any], num_tokens: int) -> Cache:
    return map_leaves(lambda layer: rewound_layer(layer, num_tokens), cache)
