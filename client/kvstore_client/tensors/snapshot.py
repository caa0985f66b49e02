"""A cache at one moment: its description, and views of its bytes that any thread can send."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
from numpy.typing import NDArray

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput
from kvstore.wire.limits import MAX_LAYERS, MAX_NESTING
from kvstore_client.codecs import load_engine_codecs
from kvstore_client.codecs.base import Parts, Run
from kvstore_client.codecs.builtin import STACKED
from kvstore_client.codecs.registry import codec_for
from kvstore_client.tensors import device
from kvstore_client.tensors.arrays import Bytes, as_matrix, dtype_number, raw_views
from kvstore_client.tensors.copying import STATE, Tensor, Tracks


def _walk(cache: Any, length: int, where: str, depth: int) -> Iterator[tuple[str, Parts, str]]:
    if depth > MAX_NESTING:
        raise InvalidInput(f"{where} is nested more than {MAX_NESTING} deep")
    try:
        codec = codec_for(cache)
        parts = codec.take_apart(cache, length)
    except InvalidInput as error:
        raise InvalidInput(f"{where}: {error}") from None
    unused = depth > 1 and parts.offset == 0 and not parts.rows  # Models leave some members of a list alone.
    if parts.offset not in (None, length) and not unused:
        raise InvalidInput(f"{length} tokens were given, but {where} ({codec.kind}) is at offset {parts.offset}")
    yield codec.kind, parts, where
    for index, child in enumerate(parts.children):
        yield from _walk(child, length, f"{where}.{index}", depth + 1)


def _take_apart(cache: Any, length: int) -> list[tuple[str, Parts, str]]:
    if STACKED.serves(cache):
        return [(STACKED.kind, STACKED.take_apart(cache, length), "the cache")]
    if not isinstance(cache, list | tuple):
        raise InvalidInput(f"a prompt cache is a list with one object per layer, not a {type(cache).__name__}")
    if len(cache) > MAX_LAYERS:
        raise InvalidInput(f"{len(cache)} layers, over the limit of {MAX_LAYERS}")
    return [found for index, layer in enumerate(cache) for found in _walk(layer, length, f"layer {index}", 1)]


class ArrayDescriptor(NamedTuple):
    """Describes one array of a cache, and where each token's row lies in it."""

    track: int
    array: mx.array
    outer: int
    row_bytes: int
    runs: list[Run]


class Description:
    """Works out the layout and checkpoint of a cache of `length` tokens, and lists the arrays that they name."""

    def __init__(self, cache: Any, length: int) -> None:
        load_engine_codecs()
        self.layout, self.checkpoint = pb.Layout(), pb.Checkpoint()
        self.arrays: list[ArrayDescriptor] = []
        self._length = length
        self._tracks: dict[tuple[int, int, int], int] = {}
        for kind, parts, where in _take_apart(cache, length):
            for name, array in (parts.rows | parts.arrays | parts.extras).items():
                if not isinstance(array, mx.array):
                    raise InvalidInput(f"{where}: {name} is a {type(array).__name__}, not an MLX array")
            try:
                self._add(kind, parts, where)
            except (TypeError, ValueError) as error:
                raise (error if isinstance(error, InvalidInput) else InvalidInput(f"{where}: {error}")) from None
        if not self.arrays:
            raise InvalidInput(f"{length} tokens were given, but the cache is empty, at offset 0")
        if not self._tracks and not any(layer.stateful for layer in self.layout.layers):
            self.checkpoint.ClearField("layers")

    @property
    def token_bytes(self) -> int:
        """Returns the bytes of one token's rows in the layers that keep every row."""
        return sum(each.outer * each.row_bytes for each in self.arrays if each.track == 0)

    def _track(self, parts: Parts, runs: list[Run]) -> int:
        if parts.window is None or not parts.rows:
            return 0
        size, keep = parts.window
        first_row = self._length - sum(run.length for run in runs) + keep
        window = (size, keep, first_row if first_row > keep else 0)
        if window not in self._tracks:
            self._tracks[window] = len(self._tracks) + 1
            self.layout.windows.add(size=size, keep=keep)
            self.checkpoint.first_rows.append(window[2])
        return self._tracks[window]

    def _add(self, kind: str, parts: Parts, where: str) -> None:
        runs = [Run(0, 0, self._length)] if parts.runs is None else parts.runs
        track = self._track(parts, runs)
        stateful = parts.stateful or bool(parts.arrays)
        layer = self.layout.layers.add(
            kind=kind, params=parts.params, track=track, stateful=stateful, num_children=len(parts.children)
        )
        needed = max(run.row + run.length for run in runs)
        for name, array in parts.rows.items():
            outer, inner = array.shape[: parts.axis], array.shape[parts.axis + 1 :]
            rows = array.shape[parts.axis] if array.ndim > parts.axis else 0
            if rows < needed:
                raise InvalidInput(f"{self._length} tokens were given, but {name} of {where} has {rows} rows")
            layer.rows.add(name=name, dtype=dtype_number(array.dtype), outer=outer, inner=inner)
            self.arrays.append(
                ArrayDescriptor(track, array, math.prod(outer), math.prod(inner) * array.dtype.size, runs)
            )
        state = self.checkpoint.layers.add(scalars=parts.scalars)
        for name, array in (parts.arrays | parts.extras).items():
            state.arrays.add(name=name, dtype=dtype_number(array.dtype), shape=array.shape)
            self.arrays.append(ArrayDescriptor(STATE, array, 1, array.nbytes, [Run(0, 0, 1)]))


@dataclass
class _LazyMatrix:
    """Calls `as_matrix` once, on first use: it may copy the array, and the daemon may want none of its rows.

    `functools.cache` would do the same, but making one for each tensor slows every put.
    """

    view: NDArray[Any]
    outer: int
    _matrix: Bytes | None = None

    def __call__(self) -> Bytes:
        if self._matrix is None:
            self._matrix = as_matrix(self.view, self.outer)
        return self._matrix


def _copy_rows(tensor: Tensor, rows: range) -> Tensor:
    """A tensor that owns a copy of these positions, and has no others."""
    if len(tensor.runs) != 1 or tensor.runs[0][:2] != (0, 0):
        return tensor  # A user's codec has its own order of rows. The view keeps them as they are.
    copied = tensor.matrix()[:, rows.start * tensor.row_bytes : rows.stop * tensor.row_bytes].copy()
    return Tensor(tensor.outer, tensor.row_bytes, [Run(rows.start, 0, len(rows))], lambda: copied)


class Snapshot:
    """Captures the bytes of a cache, for any thread to send. Take it on the thread that made the cache.

    It holds views, which cost nothing until the cache is next updated: MLX then copies each whole buffer.
    For a cache that goes on, give `rows`. Just those rows of track 0 are copied, and no view is held on it.
    With `rows_only` there is nothing else: no checkpoint, and no window.
    """

    def __init__(self, description: Description, rows: range | None = None, rows_only: bool = False) -> None:
        self.layout, self.checkpoint = description.layout, description.checkpoint
        self.rows_only = rows_only
        self.first_row = rows.start if rows is not None else 0
        self.tracks: Tracks = {}
        self.held_bytes = 0
        arrays = [each for each in description.arrays if each.track == 0 or not rows_only]
        views = raw_views([each.array for each in arrays])
        device.synchronize()
        for view, each in zip(views, arrays, strict=True):
            matrix = _LazyMatrix(view, each.outer)
            tensor, num_bytes = Tensor(each.outer, each.row_bytes, each.runs, matrix), view.nbytes
            if each.track == 0 and rows is not None:
                tensor, num_bytes = _copy_rows(tensor, rows), len(rows) * each.outer * each.row_bytes
            self.tracks.setdefault(each.track, []).append(tensor)
            self.held_bytes += num_bytes
