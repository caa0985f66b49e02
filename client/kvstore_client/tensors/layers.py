"""Looks into a prompt cache, and copies its layers as they were at an earlier token."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models import cache as lm

from kvstore_client.codecs.builtin import (
    ArraysCodec,
    ChunkedCodec,
    ListCodec,
    PlainCodec,
    QuantizedCodec,
    RotatingCodec,
)
from kvstore_client.codecs.classes import ShortRotatingKVCache
from kvstore_client.codecs.registry import is_served_by

Cache = list[Any]
"""mlx-lm's prompt cache: one object for each layer."""

_REWINDABLE_WINDOWS = (lm.RotatingKVCache, ShortRotatingKVCache, lm.ChunkedKVCache)
"""A ring that is rewound may be short of its window, which other engines' rings cannot be."""


def leaves(cache: Sequence[Any]) -> Iterator[Any]:
    """The layers, with each CacheList replaced by its members."""
    for layer in cache:
        if is_served_by(layer, ListCodec):
            yield from leaves(layer.caches)
        else:
            yield layer


def map_leaves(change: Callable[[Any], Any], cache: Sequence[Any]) -> Cache:
    """A cache of the same structure, with `change` applied in the order of `leaves`."""
    return [
        type(layer)(*map_leaves(change, layer.caches)) if is_served_by(layer, ListCodec) else change(layer)
        for layer in cache
    ]


def is_ring(layer: Any) -> bool:
    return is_served_by(layer, RotatingCodec) and layer.keys is not None


def keeps_all_rows(layer: Any) -> bool:
    """Whether the layer has a row for each token and nothing else, so that it can be cut at any length."""
    is_stock = is_served_by(layer, PlainCodec, QuantizedCodec)
    return (is_stock or isinstance(layer, lm.KVCache | lm.QuantizedKVCache)) and layer.is_trimmable()


def cuts_anywhere(cache: Sequence[Any]) -> bool:
    return all(map(keeps_all_rows, leaves(cache)))


def quantized_layers(cache: Sequence[Any]) -> list[Any]:
    return [
        layer
        for layer in leaves(cache)
        if isinstance(layer, lm.QuantizedKVCache) or is_served_by(layer, QuantizedCodec)
    ]


def is_quantized(cache: Sequence[Any]) -> bool:
    return bool(quantized_layers(cache))


def sink_window(cache: Sequence[Any]) -> int | None:
    """Returns the size of the smallest ring that keeps its first rows, as those of `max_kv_size` do.

    Once such a ring is full, only the first tokens of a step attend to the kept rows.
    """
    rings = (layer for layer in leaves(cache) if is_served_by(layer, RotatingCodec) and layer.keep)
    return min((ring.max_size for ring in rings), default=None)


def rewinds(cache: Sequence[Any]) -> bool:
    """Whether `rewound` works on it: every layer holds rows, and none holds recurrent state."""
    return all(keeps_all_rows(layer) or type(layer) in _REWINDABLE_WINDOWS for layer in leaves(cache))


def only_known_layers(cache: Sequence[Any]) -> bool:
    """Whether the layers that `keeps_all_rows` picks are just those that are stored on track 0."""
    others = (RotatingCodec, ChunkedCodec, ArraysCodec)
    return all(keeps_all_rows(layer) or is_served_by(layer, *others) for layer in leaves(cache))


def cut_to(layer: Any, length: int) -> Any:
    """A copy of a layer that keeps all rows, with `length` at most. It shares the buffers."""
    result = copy.deepcopy(layer)
    result.trim(max(result.offset - length, 0))
    return result


def size_of(cache: Sequence[Any]) -> int:
    """In bytes. mlx-lm's base class raises for a layer that does not say."""
    try:
        return sum(layer.nbytes for layer in cache)
    except (AttributeError, NotImplementedError):
        attributes: Any = tree_flatten([getattr(layer, "__dict__", {}) for layer in leaves(cache)])
        return sum(value.nbytes for _, value in attributes if isinstance(value, mx.array))


def evaluate(cache: Sequence[Any]) -> None:
    mx.eval([layer.state for layer in cache])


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
    whole = lm.RotatingKVCache if type(ring) is ShortRotatingKVCache else type(ring)
    result = (ShortRotatingKVCache if is_short else whole)(ring.max_size, ring.keep)
    result.keys, result.values, result.offset, result._idx = keys, values, offset, keys.shape[2]
    return result


def drop_fronts(cache: Sequence[Any]) -> None:
    """Cuts each ring down to its window now. The next step would too, but until then all of it takes memory."""
    for ring in filter(is_ring, leaves(cache)):
        if ring.keys.shape[2] > ring.max_size:
            window = _last_window(ring, 0)
            ring.keys, ring.values, ring._idx = window.keys, window.values, window._idx


def rewound_layer(layer: Any, num_tokens: int) -> Any:
    """A copy of a layer as it was `num_tokens` ago, which must lie within its last step.

    A ring keeps one window. The copy of any other layer shares its buffers. Recurrent state cannot go back.
    """
    if is_ring(layer):
        return _last_window(layer, num_tokens)
    result = copy.deepcopy(layer)
    if is_served_by(result, ArraysCodec):
        # State is often a slice of a whole step's inputs, or of a batch, and would keep all of that alive.
        result.cache = [mx.contiguous(each) if isinstance(each, mx.array) else each for each in result.cache]
    elif num_tokens and result.keys is not None:
        result.offset -= num_tokens
    return result


def rewound(cache: Sequence[Any], num_tokens: int) -> Cache:
    return map_leaves(lambda layer: rewound_layer(layer, num_tokens), cache)
