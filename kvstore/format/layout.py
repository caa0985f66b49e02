"""Checks a cache's description, and works out the size of its payloads."""

import math
from collections.abc import Sequence

import msgpack

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire import limits
from kvstore.wire.errors import InvalidInput

ITEM_BYTES: dict[int, int] = {
    **dict.fromkeys((pb.BOOL, pb.UINT8, pb.INT8), 1),
    **dict.fromkeys((pb.UINT16, pb.INT16, pb.FLOAT16, pb.BFLOAT16), 2),
    **dict.fromkeys((pb.UINT32, pb.INT32, pb.FLOAT32), 4),
    **dict.fromkeys((pb.UINT64, pb.INT64, pb.FLOAT64, pb.COMPLEX64), 8),
}


def _at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InvalidInput(f"{count} {what}, over the limit of {limit}")


def _check_tensor(name: str, dtype: int, shape: Sequence[int]) -> None:
    if dtype not in ITEM_BYTES:
        raise InvalidInput(f"tensor {name[:80]!r} has the unknown dtype {dtype}")
    _at_most(len(shape), limits.MAX_DIMENSIONS, "dimensions")
    _at_most(max(shape, default=0), limits.MAX_DIMENSION, "elements along one dimension")


def check_tokens(tokens: bytes) -> int:
    """Returns the number of tokens. Raises InvalidInput if they are cut short or too many."""
    if len(tokens) % limits.TOKEN_BYTES:
        raise InvalidInput(f"tokens are 64-bit integers, but {len(tokens)} bytes were given")
    _at_most(len(tokens) // limits.TOKEN_BYTES, limits.MAX_TOKENS, "tokens")
    return len(tokens) // limits.TOKEN_BYTES


def check_model(model: pb.Model) -> None:
    """Raises InvalidInput if the model has no id, or a field that is too long."""
    if not model.id:
        raise InvalidInput("the model's id is empty")
    for field in ("id", "salt", "settings", "name", "engine", "tokenizer"):
        _at_most(len(getattr(model, field)), limits.MAX_TEXT_CHARS, f"characters in the model's {field}")


def _check_nesting(layers: Sequence[pb.Layer]) -> None:
    awaited: list[int] = []
    for layer in layers:
        if awaited:
            awaited[-1] -= 1
        awaited.append(layer.num_children)
        _at_most(len(awaited), limits.MAX_NESTING, "levels of nesting")
        while awaited and not awaited[-1]:
            awaited.pop()
    if awaited:
        raise InvalidInput("a layer announces more children than follow it")


class Geometry:
    """Checks a layout, and works out the sizes of its rows and state."""

    def __init__(self, layout: pb.Layout) -> None:
        if not layout.layers:
            raise InvalidInput("the cache has no layers")
        _at_most(len(layout.layers), limits.MAX_LAYERS, "layers")
        _at_most(len(layout.windows), limits.MAX_WINDOWS, "kinds of window")
        _at_most(layout.ByteSize(), limits.MAX_DESCRIPTION_BYTES, "bytes of layout")
        _at_most(sum(len(layer.rows) for layer in layout.layers), limits.MAX_TENSORS, "tensors")
        _check_nesting(layout.layers)
        self.layout = layout
        self.windows = {track: (w.size, w.keep) for track, w in enumerate(layout.windows, 1)}
        for size, keep in self.windows.values():
            if keep >= size:
                raise InvalidInput(f"a window of {size} rows cannot keep {keep}")
        self.tensors: list[list[tuple[int, int]]] = [[] for _ in range(len(layout.windows) + 1)]
        """On each track, the outer size and the bytes in a row of each tensor."""
        described = []
        for layer in layout.layers:
            if layer.track > len(layout.windows):
                raise InvalidInput(f"a layer is on track {layer.track}, for which there is no window")
            # Every put comes through here, and a slice reads a repeated field several times faster than a loop.
            rows = [(tensor.name, tensor.dtype, tensor.outer[:], tensor.inner[:]) for tensor in layer.rows]
            on_track = self.tensors[layer.track]
            for name, dtype, outer, inner in rows:
                _check_tensor(name, dtype, outer + inner)
                on_track.append((math.prod(outer), math.prod(inner) * ITEM_BYTES[dtype]))
            params = sorted(layer.params.items())
            described.append([layer.kind, params, rows, layer.track, layer.stateful, layer.num_children])
        self.token_bytes = [sum(outer * row_bytes for outer, row_bytes in track) for track in self.tensors]
        _at_most(max(self.token_bytes) * limits.BLOCK_TOKENS, limits.MAX_RECORD_BYTES, "bytes in one block")
        self.stateful = any(layer.stateful for layer in layout.layers)
        self.kinds = {layer.kind for layer in layout.layers}
        # Protobuf's own bytes may vary with the library, so keys are made from this.
        self.canonical: bytes = msgpack.packb([described, list(self.windows.values()), layout.min_length])

    def state_bytes(self, checkpoint: pb.Checkpoint, length: int) -> int:
        """Checks a checkpoint at `length` against the layout, and returns the size of its payload."""
        _at_most(checkpoint.ByteSize(), limits.MAX_DESCRIPTION_BYTES, "bytes of checkpoint description")
        if (checkpoint.layers or self.stateful) and len(checkpoint.layers) != len(self.layout.layers):
            raise InvalidInput(
                f"the checkpoint has {len(checkpoint.layers)} layers and the layout {len(self.layout.layers)}"
            )
        if len(checkpoint.first_rows) != len(self.windows):
            raise InvalidInput(
                f"the checkpoint has {len(checkpoint.first_rows)} first rows for {len(self.windows)} windows"
            )
        if any(first_row >= length for first_row in checkpoint.first_rows):
            raise InvalidInput(f"a window starts at row {max(checkpoint.first_rows)} of {length} tokens")
        arrays = [array for layer in checkpoint.layers for array in layer.arrays]
        _at_most(len(arrays), limits.MAX_TENSORS, "tensors")
        size = 0
        for array in arrays:
            shape = array.shape[:]
            _check_tensor(array.name, array.dtype, shape)
            size += math.prod(shape) * ITEM_BYTES[array.dtype]
        _at_most(size, limits.MAX_RECORD_BYTES, "bytes of state")
        return size

    @property
    def has_state(self) -> bool:
        """Returns True if a hit needs more than the rows of track 0: windows, or recurrent state."""
        return bool(self.stateful or self.windows)

    @property
    def window_bytes(self) -> int:
        """Returns the size of one full window of every track."""
        return sum(size * self.token_bytes[track] for track, (size, _) in self.windows.items())

    def window_rows(self, track: int, length: int, checkpoint: pb.Checkpoint | None) -> list[tuple[int, int]]:
        """Returns the ranges of rows that a cache of `length` tokens holds on a window's track."""
        size, keep = self.windows[track]
        first = length - (size - keep) if checkpoint is None else checkpoint.first_rows[track - 1]
        if first <= keep:
            return [(0, length)]
        return [(0, keep), (first, length)] if keep else [(first, length)]
