"""MLX arrays as raw bytes."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput

Bytes = NDArray[np.uint8]

DTYPES: dict[Any, mx.Dtype] = {
    number: getattr(mx, "bool_" if name == "BOOL" else name.lower()) for name, number in pb.Dtype.items() if number
}
_NUMBERS = {dtype: number for number, dtype in DTYPES.items()}
_UNSIGNED = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32, 8: mx.uint64}


def dtype_number(dtype: mx.Dtype) -> Any:
    """Returns the protocol's number for an MLX dtype, or raises InvalidInput if it has none."""
    if dtype not in _NUMBERS:
        raise InvalidInput(f"arrays of {dtype} cannot be stored")
    return _NUMBERS[dtype]


def device_for(dtype: mx.Dtype) -> Any:
    """Returns the `stream=` for arrays of this dtype: the CPU for float64, and otherwise None.

    Metal has no float64, and raises even where it would only be copied.
    """
    return mx.cpu if dtype == mx.float64 else None


def raw_views(arrays: Sequence[mx.array]) -> list[NDArray[Any]]:
    """Evaluates the arrays, on this thread, and returns their bits as NumPy views that any thread may read.

    Each view holds an MLX array of its own on the buffer. MLX updates a buffer in place only when nothing
    else holds it, so the views keep these values whatever is done to the originals.
    """
    views = [
        array.view(_UNSIGNED[array.dtype.size], stream=device_for(array.dtype)) if array.size else array
        for array in arrays
    ]
    try:
        mx.eval(arrays, views)
    except RuntimeError as error:
        if "in current thread" not in str(error):  # MLX has no other way to tell this error by.
            raise
        raise InvalidInput(
            "an array is still lazy and belongs to another thread; call mx.eval on it there before handing it over"
        ) from None
    return [np.asarray(view) if view.size else np.empty(view.shape, f"u{view.dtype.size}") for view in views]


def digest_of(value: Any) -> bytes:
    """Returns a hash of an array, a plain value, or any nesting of those, such as a processor's output."""
    if isinstance(value, Mapping):
        return digest_of(sorted(value.items()))
    if isinstance(value, list | tuple):
        return hashlib.sha256(b"".join(map(digest_of, value))).digest()
    if isinstance(value, mx.array | np.ndarray):
        bits: NDArray[Any] = raw_views([value])[0] if isinstance(value, mx.array) else value
        total = hashlib.sha256(f"{value.dtype}{value.shape}".encode())
        total.update(np.ascontiguousarray(bits).ravel().data)
        return total.digest()
    return hashlib.sha256(repr(value).encode()).digest()


def as_matrix(view: NDArray[Any], outer: int) -> Bytes:
    """Returns the view as bytes of shape (outer, rest), contiguous along the rest.

    Copies only what is laid out otherwise.
    """
    matrix = view.reshape(outer, view.size // max(outer, 1))
    if matrix.strides[1] != matrix.itemsize:
        matrix = np.ascontiguousarray(matrix)
    return matrix.view(np.uint8)


def writable_bytes(fresh: mx.array) -> Bytes:
    """Returns a writable view of an array that was just made and evaluated, and that nothing else uses yet."""
    return np.frombuffer(fresh, np.uint8)  # type: ignore[call-overload, no-any-return]


def from_bytes(data: Bytes, shape: Sequence[int], dtype: mx.Dtype) -> mx.array:
    """Returns an evaluated MLX array that holds a copy of the bytes."""
    device = device_for(dtype)
    if data.size:
        array = mx.array(data.view(f"u{dtype.size}").reshape(shape)).view(dtype, stream=device)
    else:
        array = mx.zeros(shape, dtype, stream=device)
    mx.eval(array)
    return array
