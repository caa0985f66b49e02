"""Room in the buffers of the layers that keep every row, so that steps update them in place.

Left alone, mlx-lm grows such a buffer by one step at a time, and copies all of it each time.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from kvstore.wire.limits import BLOCK_TOKENS, MIB
from kvstore_client.codecs.builtin import PlainCodec, QuantizedCodec
from kvstore_client.codecs.registry import is_served_by
from kvstore_client.tensors.layers import keeps_all_rows, leaves

_RESIZABLE = (PlainCodec, QuantizedCodec)
_LARGE_LAYER_BYTES = 8 * MIB


def capacity_for(length: int) -> int:
    """An eighth to spare: over a whole conversation, each row is then moved about eight times."""
    rows = length + max(length // 8, BLOCK_TOKENS)
    return -(-rows // BLOCK_TOKENS) * BLOCK_TOKENS


def _resizable(cache: Sequence[Any]) -> list[Any]:
    return [layer for layer in leaves(cache) if is_served_by(layer, *_RESIZABLE)]


def _capacity(layer: Any) -> int:
    rows: int = (layer.keys if isinstance(layer.keys, mx.array) else layer.keys[0]).shape[2]
    return rows


def settle(layer: Any) -> None:
    """Evaluates a layer's new buffers and frees the old ones, so that only one layer is ever held twice."""
    mx.eval(layer.keys, layer.values)
    if layer.keys is not None and layer.nbytes >= _LARGE_LAYER_BYTES:
        mx.clear_cache()  # MLX would keep the old buffers in its pool, where no new one is small enough to fit.


def _move(layer: Any, capacity: int) -> None:
    def moved(buffer: mx.array) -> mx.array:
        spare = mx.zeros((*buffer.shape[:2], capacity - layer.offset, buffer.shape[3]), buffer.dtype)
        return mx.concatenate([buffer[:, :, : layer.offset], spare], axis=2)

    layer.keys, layer.values = tree_map(moved, (layer.keys, layer.values))
    settle(layer)


def move_to_new_buffers(cache: Sequence[Any], capacity: int) -> None:
    """For a copy of a cache that still shares its buffers with the original."""
    for layer in _resizable(cache):
        if layer.keys is not None:
            _move(layer, max(capacity, layer.offset))


def make_room(cache: Sequence[Any], length: int) -> None:
    """Moves the layers whose buffers cannot hold `length` rows to larger ones."""
    for layer in _resizable(cache):
        if layer.keys is not None and _capacity(layer) < length:
            _move(layer, capacity_for(length))


def give_back_room(cache: Sequence[Any]) -> None:
    """Moves layers to smaller buffers if far more room was made than they use, as for a prompt that was cancelled."""
    for layer in _resizable(cache):
        if layer.keys is not None and _capacity(layer) > capacity_for(capacity_for(layer.offset)):
            _move(layer, capacity_for(layer.offset))


def _buffers(layer: Any) -> list[mx.array]:
    if layer.keys is None:
        return []
    return [layer.keys, layer.values] if isinstance(layer.keys, mx.array) else [*layer.keys, *layer.values]


def _row_form(layer: Any) -> list[Any]:
    return [(buffer.dtype, buffer.shape[:2], buffer.shape[3:]) for buffer in _buffers(layer)]


def fits(cache: Sequence[Any], rest: Sequence[Any]) -> bool:
    """Whether `append_rows` can join the two."""
    ours, theirs = list(leaves(cache)), list(leaves(rest))
    if list(map(keeps_all_rows, ours)) != list(map(keeps_all_rows, theirs)):
        return False
    pairs = [(a, b) for a, b in zip(ours, theirs, strict=True) if keeps_all_rows(b) and b.keys is not None]
    return all(is_served_by(a, *_RESIZABLE) and _row_form(a) == _row_form(b) for a, b in pairs)


def append_rows(cache: Sequence[Any], rest: Sequence[Any], room: int) -> None:
    """Moves the rows of `rest` to the end of the layers that keep every row, one layer at a time."""
    for layer, more in zip(leaves(cache), leaves(rest), strict=True):
        if keeps_all_rows(more) and more.keys is not None:
            start, end = layer.offset, layer.offset + more.offset
            make_room([layer], max(room, end))
            for buffer, rows in zip(_buffers(layer), _buffers(more), strict=True):
                buffer[:, :, start:end] = rows[:, :, : more.offset]
            layer.offset, more.keys, more.values = end, None, None
            mx.eval(layer.keys, layer.values)


@contextmanager
def room_for(cache: Sequence[Any], length: int) -> Iterator[None]:
    """Wraps a step, after which each buffer has room for `length` rows."""
    make_room(cache, length)
    unallocated = [layer for layer in _resizable(cache) if layer.keys is None]
    for layer in unallocated:
        layer.step = capacity_for(length)  # Only the model knows the shapes, so its first update allocates.
    try:
        yield
    finally:
        for layer in unallocated:
            del layer.step
