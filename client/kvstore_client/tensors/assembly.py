"""The cache that a plan describes, while its bytes arrive."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import Damage
from kvstore.wire.limits import MIB
from kvstore_client.codecs.base import Codec, Run, Stored
from kvstore_client.codecs.builtin import STACKED
from kvstore_client.codecs.registry import BY_KIND
from kvstore_client.tensors.arrays import DTYPES, Bytes, writable_bytes
from kvstore_client.tensors.copying import STATE, Tensor, Tracks, check_parts

_ALLOCATION_BYTES = 8 * MIB


class _Buffers:
    """The new arrays of one track. They take memory in groups, each while the one before is being filled."""

    def __init__(self) -> None:
        self.arrays: list[mx.array] = []
        self._bytes: list[Bytes | None] = []
        self._started = 0

    def _start_group(self) -> None:
        """Each evaluation has a fixed cost, so small arrays go together."""
        first, size = self._started, 0
        while self._started < len(self.arrays) and size < _ALLOCATION_BYTES:
            size += self.arrays[self._started].nbytes
            self._started += 1
        mx.async_eval(self.arrays[first : self._started])

    def matrix(self, index: int, outer: int) -> Bytes:
        while index >= len(self._bytes):
            if self._started == len(self._bytes):
                self._start_group()
            group = self.arrays[len(self._bytes) : self._started]
            self._start_group()
            mx.eval(group)
            self._bytes += [writable_bytes(array) if array.size else None for array in group]
        flat = self._bytes[index]
        assert flat is not None
        return flat.reshape(outer, -1)


class Assembly:
    """Raises Damage for a plan that does not describe a cache. A layer whose rows it leaves out comes back empty."""

    def __init__(self, plan: pb.Plan, room: int, like: Any) -> None:
        self._plan, self._like = plan, like
        self.parts = list(plan.parts)
        self.tracks: Tracks = {}
        self._buffers: dict[int, _Buffers] = defaultdict(_Buffers)
        self._layers: list[tuple[Codec, Stored, dict[str, mx.array], int]] = []
        try:
            states = plan.checkpoint.layers or [pb.LayerState()] * len(plan.layout.layers)
            for layer, state in zip(plan.layout.layers, states, strict=True):
                self._add(layer, state, room)
        except (ValueError, KeyError, IndexError) as error:
            raise Damage(f"a stored layer is inconsistent: {error}") from error
        check_parts(self.tracks, self.parts, complete=True)
        if plan.loading:
            mx.async_eval([buffers.arrays for buffers in self._buffers.values()])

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
        sent_rows = [] if self._plan.without_rows and layer.track == 0 else layer.rows
        capacity, runs = codec.place(stored) if sent_rows else (0, [])
        for rows in sent_rows:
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
        buffers = self._buffers[track]
        matrix = functools.partial(buffers.matrix, len(buffers.arrays), outer)
        buffers.arrays.append(array)
        self.tracks.setdefault(track, []).append(Tensor(outer, row_items * array.dtype.size, runs, matrix))
        return array

    def finish(self) -> Any:
        mx.eval([buffers.arrays for buffers in self._buffers.values()])
        self.tracks.clear()
        self._buffers.clear()  # A view that outlived this would make MLX copy the buffer at its first update.
        layers = iter(self._layers)
        try:
            cache = [self._build(layer, layers) for layer in layers]
        except (ValueError, KeyError, IndexError) as error:
            raise Damage(f"a stored layer is inconsistent: {error}") from error
        return cache if self._like is None else cache[0]

    def _build(self, layer: tuple[Codec, Stored, dict[str, mx.array], int], rest: Iterator[Any]) -> Any:
        codec, stored, arrays, num_children = layer
        return codec.build(stored, arrays, [self._build(next(rest), rest) for _ in range(num_children)])
