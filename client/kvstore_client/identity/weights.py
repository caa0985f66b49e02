"""Hashes of arrays, each computed once for as long as the array stays the same."""

import copy
import ctypes
import weakref
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import numpy as np
import xxhash

from kvstore.wire.limits import GIB, MIB
from kvstore_client.tensors.arrays import raw_views
from kvstore_client.tensors.copying import threads

_SLICE_BYTES = 32 * MIB
# Weights may still be on disk. A GPU that waits too long for them in one evaluation trips Metal's watchdog.
_EVALUATION_BYTES = GIB
_SAMPLES = 8


def _address(array: mx.array) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (BufferError, TypeError, ValueError):  # It is strided, or empty.
        return int(raw_views([array])[0].ctypes.data) if array.size else 0


def _slices(view: Any) -> Iterator[Any]:
    rows = np.atleast_1d(view)
    step = max(_SLICE_BYTES * len(rows) // max(view.nbytes, 1), 1)
    return (rows[start : start + step] for start in range(0, len(rows), step))


def _sample(view: Any) -> Any:
    """Returns a view of a few of an array's items, spread evenly over it."""
    if not view.flags.c_contiguous:
        return view[tuple(slice(None, None, max(size // 3, 1)) for size in view.shape)]
    # An odd step keeps them from all lying in one column.
    return view.reshape(-1)[:: view.size // _SAMPLES | 1]


def _hash(rows: Any) -> bytes:
    return xxhash.xxh3_128_digest(np.ascontiguousarray(rows).ravel().data)


class Weight:
    """Stands for the value of one array, by its hashes. Two are equal if their arrays' types, shapes and bits are.

    `weight[3] = 0` changes an array and leaves the Python object the same. To notice that, this holds a
    second handle on the buffer, which makes MLX write the result elsewhere. The handle goes with the array.

    A write through NumPy stays in the buffer. A sample of the items shows one that changes most of them.
    """

    def __init__(self, array: mx.array) -> None:
        self.kind = f"array {array.dtype}{array.shape}"
        self.hashes = b""
        self.address = 0
        self.handle: mx.array | None = copy.copy(array)
        self.sample: Any = None
        self.sampled = b""
        self._original = weakref.ref(array, self._let_go)

    def _let_go(self, _: object) -> None:
        self.handle = self.sample = None

    def describes(self, array: mx.array) -> bool:
        """Returns True if this was hashed from that very array, which has not been written to since."""
        return self._original() is array and self.address == _address(array) and self.sample.tobytes() == self.sampled

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Weight) and (self.kind, self.hashes) == (other.kind, other.hashes)


class Weights:
    """Collects the arrays met in one walk over a model, and reuses an earlier walk's hashes of unchanged ones."""

    def __init__(self, earlier: "Weights | None" = None) -> None:
        self._earlier = earlier._by_id if earlier else {}
        self._by_id: dict[int, Weight] = {}
        self._new: list[tuple[Weight, mx.array]] = []

    def of(self, array: mx.array) -> Weight:
        """Returns the array's Weight, which has its hashes only after `hash_new` if it is new."""
        weight = self._by_id.get(id(array))
        if weight is None:
            weight = self._earlier.get(id(array))
            if weight is None or not weight.describes(array):
                weight = Weight(array)
                self._new.append((weight, array))
            self._by_id[id(array)] = weight
        return weight

    def hash_new(self) -> None:
        """Hashes the arrays that are new or changed, evaluating about a GiB of them at a time."""
        group: list[tuple[Weight, mx.array]] = []
        group_bytes = 0
        for weight, array in self._new:
            group.append((weight, array))
            group_bytes += array.nbytes
            if group_bytes >= _EVALUATION_BYTES:
                self._hash_group(group)
                group, group_bytes = [], 0
        if group:
            self._hash_group(group)
        self._new, self._earlier = [], {}

    @staticmethod
    def _hash_group(group: list[tuple[Weight, mx.array]]) -> None:
        arrays = [array for _, array in group]
        mx.eval(arrays)
        views = raw_views(arrays)
        hashes = [threads().map(_hash, _slices(view)) for view in views]
        for (weight, array), view, parts in zip(group, views, hashes, strict=True):
            weight.sample = _sample(np.atleast_1d(view))
            weight.sampled = weight.sample.tobytes()
            weight.hashes, weight.address = b"".join(parts), _address(array)
