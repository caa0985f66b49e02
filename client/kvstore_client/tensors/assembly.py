"""The cache that a plan describes, while its bytes arrive."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import Damage
from kvstore_client.codecs.base import Codec, Run, Stored
from kvstore_client.codecs.builtin import STACKED
from kvstore_client.codecs.registry import BY_KIND
from kvstore_client.tensors.arrays import DTYPES, Bytes, from_bytes, writable_bytes
from kvstore_client.tensors.copying import STATE, Tensor, Tracks, check_parts, threads
from kvstore_client.tensors.unfilled import Spec, can_fill_in_place, is_left_unfilled, unfilled


@dataclass
class _Buffer:
    """One new array. Where that cannot be filled in place, `array` is NumPy's until the end."""

    spec: Spec
    outer: int
    row_bytes: int
    runs: Sequence[Run]
    array: Any = None
    view: Bytes | None = None

    def matrix(self) -> Bytes:
        if self.view is None:
            self.view = writable_bytes(self.array).reshape(self.outer, -1)
        return self.view

    def finish(self) -> Any:
        self.view = None  # One that outlived the restore would make MLX copy the buffer at its first update.
        return from_bytes(self.array, *self.spec) if isinstance(self.array, np.ndarray) else self.array

    def spare_rows(self) -> Iterator[Bytes]:
        """The plan's parts fill all the others, or the restore fails."""
        matrix, filled_to = self.matrix(), 0
        for run in sorted(self.runs, key=lambda run: run.row):
            if run.row * self.row_bytes > filled_to:
                yield matrix[:, filled_to : run.row * self.row_bytes]
            filled_to = max(filled_to, (run.row + run.length) * self.row_bytes)
        if filled_to < matrix.shape[1]:
            yield matrix[:, filled_to:]


def _clear(views: list[Bytes]) -> None:
    while views:  # The list may outlive the restore, and its views must not.
        views.pop()[...] = 0


class _PendingLayer(NamedTuple):
    codec: Codec
    stored: Stored
    buffers: dict[str, _Buffer]
    num_children: int


class CacheAssembler:
    """Allocates the buffers that a plan describes, and builds the cache once they are filled.

    Raises Damage for a plan that does not describe a cache.

    The layers of track 0 come back with the rows from the plan's `first_row` on, as if those were all.
    """

    def __init__(self, plan: pb.Plan, room: int, like: Any) -> None:
        self._plan, self._like = plan, like
        self.parts = list(plan.parts)
        self.tracks: Tracks = {}
        self._layers: list[_PendingLayer] = []
        try:
            states = plan.checkpoint.layers or [pb.LayerState()] * len(plan.layout.layers)
            for layer, state in zip(plan.layout.layers, states, strict=True):
                self._add(layer, state, room)
        except (ValueError, KeyError, IndexError) as error:
            raise Damage(f"a stored layer is inconsistent: {error}") from error
        check_parts(self.tracks, self.parts, complete=True)
        buffers = [buffer for layer in self._layers for buffer in layer.buffers.values()]
        specs = [buffer.spec for buffer in buffers]
        arrays: Sequence[Any] = (
            unfilled(specs)
            if specs and can_fill_in_place()
            else [np.zeros(math.prod(shape) * dtype.size, np.uint8) for shape, dtype in specs]
        )
        for buffer, array in zip(buffers, arrays, strict=True):
            buffer.array = array
        spare = [view for buffer in buffers if is_left_unfilled(buffer.spec) for view in buffer.spare_rows()]
        self._clearing = threads().submit(_clear, spare) if spare else None

    def _first_row(self, track: int) -> int:
        if not track:
            return 0
        plan, window = self._plan, self._plan.layout.windows[track - 1]
        if plan.HasField("checkpoint"):
            return plan.checkpoint.first_rows[track - 1]
        return plan.length - (window.size - window.keep) if plan.length > window.size else 0

    def _add(self, layer: pb.Layer, state: pb.LayerState, room: int) -> None:
        codec = BY_KIND[layer.kind] if self._like is None else STACKED
        left_out = self._plan.first_row if layer.rows and layer.track == 0 else 0
        length, first_row = self._plan.length - left_out, self._first_row(layer.track)
        stored = Stored(length, dict(layer.params), dict(state.scalars), first_row, 0 if left_out else room, self._like)
        buffers = {}
        if layer.rows and length > 0:
            capacity, runs = codec.place(stored)
            runs = [run._replace(position=run.position + left_out) for run in runs]
            for rows in layer.rows:
                shape, outer = (*rows.outer, capacity, *rows.inner), math.prod(rows.outer)
                buffers[rows.name] = self._allocate(layer.track, shape, rows.dtype, outer, math.prod(rows.inner), runs)
        for array in state.arrays:
            shape = tuple(array.shape)
            buffers[array.name] = self._allocate(STATE, shape, array.dtype, 1, math.prod(shape), [Run(0, 0, 1)])
        self._layers.append(_PendingLayer(codec, stored, buffers, layer.num_children))

    def _allocate(
        self, track: int, shape: Sequence[int], dtype: Any, outer: int, row_items: int, runs: list[Run]
    ) -> _Buffer:
        row_bytes = row_items * DTYPES[dtype].size
        buffer = _Buffer((shape, DTYPES[dtype]), outer, row_bytes, runs)
        self.tracks.setdefault(track, []).append(Tensor(outer, row_bytes, runs, buffer.matrix))
        return buffer

    def discard(self) -> None:
        """Frees the buffers."""
        if self._clearing:
            self._clearing.result()
        self.tracks.clear()
        self._layers.clear()

    def finish(self) -> Any:
        """Builds and returns the cache. Call it only once every byte of the parts has been copied."""
        if self._clearing:
            self._clearing.result()
        self.tracks.clear()
        layers = iter(self._layers)
        try:
            cache = [self._build(layer, layers) for layer in layers]
        except (ValueError, KeyError, IndexError) as error:
            raise Damage(f"a stored layer is inconsistent: {error}") from error
        return cache if self._like is None else cache[0]

    def _build(self, layer: _PendingLayer, rest: Iterator[_PendingLayer]) -> Any:
        arrays = {name: buffer.finish() for name, buffer in layer.buffers.items()}
        return layer.codec.build(
            layer.stored, arrays, [self._build(next(rest), rest) for _ in range(layer.num_children)]
        )
