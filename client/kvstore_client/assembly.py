"""The cache that a plan describes, while its bytes arrive."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx

from kvstore.errors import Damage
from kvstore.limits import MIB
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.arrays import DTYPES, Bytes, writable_bytes
from kvstore_client.codecs.base import Codec, Run, Stored
from kvstore_client.codecs.builtin import STACKED
from kvstore_client.codecs.registry import BY_KIND
from kvstore_client.copying import STATE, Tensor, Tracks, check_parts

_ALLOCATION_BYTES = 8 * MIB


class Assembly:
    """Raises Damage for a plan that does not describe a cache."""

    def __init__(self, plan: pb.Plan, room: int, like: Any) -> None:
        self._plan, self._like = plan, like
        self.parts = list(plan.parts)
        self.tracks: Tracks = {}
        self._buffers: dict[int, list[mx.array]] = {}
        self._layers: list[tuple[Codec, Stored, dict[str, mx.array], int]] = []
        try:
            states = plan.checkpoint.layers or [pb.LayerState()] * len(plan.layout.layers)
            for layer, state in zip(plan.layout.layers, states, strict=True):
                self._add(layer, state, room)
        except (ValueError, KeyError, IndexError) as error:
            raise Damage(f"a stored layer is inconsistent: {error}") from error
        check_parts(self.tracks, self.parts, complete=True)

    def _first_row(self, track: int) -> int:
        if not track:
            return 0
        plan, window = self._plan, self._plan.layout.windows[track - 1]
        if plan.HasField("checkpoint"):
            return plan.checkpoint.first_rows[track - 1]
        return plan.length - (window.size - window.keep) if plan.length > window.size else 0

    def _add(self, layer: pb.Layer, state: pb.LayerState, room: int) -> None:
        codec = BY_KIND[layer.kind] if self._like is None else STACKED
        first_row = self._first_row(layer.track)
        stored = Stored(self._plan.length, dict(layer.params), dict(state.scalars), first_row, room, self._like)
        arrays = {}
        capacity, runs = codec.place(stored) if layer.rows else (0, [])
        for rows in layer.rows:
            shape, outer = (*rows.outer, capacity, *rows.inner), math.prod(rows.outer)
            arrays[rows.name] = self._allocate(layer.track, shape, rows.dtype, outer, math.prod(rows.inner), runs)
        for array in state.arrays:
            shape = tuple(array.shape)
            arrays[array.name] = self._allocate(STATE, shape, array.dtype, 1, math.prod(shape), [Run(0, 0, 1)])
        self._layers.append((codec, stored, arrays, layer.num_children))

    def _allocate(
        self, track: int, shape: Sequence[int], dtype: Any, outer: int, row_items: int, runs: list[Run]
    ) -> mx.array:
        array = mx.zeros(shape, DTYPES[dtype])  # Lazy: it takes memory when its turn comes.
        buffers = self._buffers.setdefault(track, [])
        index, matrices = len(buffers), list[Bytes]()
        buffers.append(array)

        def matrix() -> Bytes:
            if not matrices:
                _start_allocating(buffers, index)
                matrices.append(writable_bytes(array).reshape(outer, -1))
            return matrices[0]

        self.tracks.setdefault(track, []).append(Tensor(outer, row_items * array.dtype.size, runs, matrix))
        return array

    def finish(self) -> Any:
        mx.eval(list(self._buffers.values()))
        self.tracks.clear()
        layers = iter(self._layers)
        try:
            cache = [self._build(layer, layers) for layer in layers]
        except (ValueError, KeyError, IndexError) as error:
            raise Damage(f"a stored layer is inconsistent: {error}") from error
        return cache if self._like is None else cache[0]

    def _build(self, layer: tuple[Codec, Stored, dict[str, mx.array], int], rest: Iterator[Any]) -> Any:
        codec, stored, arrays, num_children = layer
        return codec.build(stored, arrays, [self._build(next(rest), rest) for _ in range(num_children)])


def _start_allocating(buffers: list[mx.array], index: int) -> None:
    """Evaluates several small arrays at once: each evaluation has a fixed cost, on Metal above all."""
    end, size = index, 0
    while end < len(buffers) and size < _ALLOCATION_BYTES:
        size += buffers[end].nbytes
        end += 1
    mx.eval(buffers[index:end])
