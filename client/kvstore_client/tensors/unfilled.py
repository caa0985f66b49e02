"""Arrays whose memory has not been written to. MLX has no call for that: `mx.empty` fills with zeros.

`mx.load` takes a buffer from the device's own allocator and asks a file to read into it. Ours reads nothing. On
Metal that is an ordinary shared buffer, which MLX can later update in place; one adopted from NumPy it could not.
"""

import functools
import io
import json
import logging
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from kvstore_client.tensors.arrays import device_for, writable_bytes

log = logging.getLogger("kvstore_client")

Spec = tuple[Sequence[int], mx.Dtype]

_NAMES = {mx.bfloat16: "BF16", mx.float16: "F16", mx.float32: "F32", mx.uint32: "U32", mx.uint8: "U8"}
# Below this, filling an array with zeros takes less time.
_LEAST_BYTES = 1536 * 1024
_TRIAL_ITEMS = 16384


class _HeaderOnly(io.BytesIO):
    """A safetensors file that claims to have read whatever lies past its header."""

    def __init__(self, header: bytes, data_bytes: int) -> None:
        super().__init__(struct.pack("<Q", len(header)) + header)
        self._size = 8 + len(header) + data_bytes

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return super().seek(self._size + offset) if whence == io.SEEK_END else super().seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        return super().readinto(buffer) or len(buffer)


def is_left_unfilled(spec: Spec) -> bool:
    """Returns True if `unfilled` skips zeroing such an array, as it does for large ones of the usual dtypes."""
    shape, dtype = spec
    return dtype in _NAMES and math.prod(shape) * dtype.size >= _LEAST_BYTES


def _load_nothing(specs: Mapping[int, Spec]) -> dict[int, mx.array]:
    header, end = {}, 0
    for index, (shape, dtype) in specs.items():
        size = math.prod(shape) * dtype.size
        header[index] = {"dtype": _NAMES[dtype], "shape": list(shape), "data_offsets": [end, end + size]}
        end += size
    loaded: Any = mx.load(_HeaderOnly(json.dumps(header).encode(), end), format="safetensors") if header else {}
    return {int(index): array for index, array in loaded.items()}


def unfilled(specs: Sequence[Spec]) -> list[mx.array]:
    """Returns a new, evaluated array for each spec, without zeroing the large ones.

    Of one that `is_left_unfilled` the caller must write every byte; any other holds zeros.
    """
    loaded = _load_nothing({index: spec for index, spec in enumerate(specs) if is_left_unfilled(spec)})
    arrays = [
        loaded[index] if index in loaded else mx.zeros(shape, dtype, stream=device_for(dtype))
        for index, (shape, dtype) in enumerate(specs)
    ]
    mx.eval(arrays)
    return arrays


@functools.cache
def can_fill_in_place() -> bool:
    """Returns True if the default device computes with what NumPy writes into a new array's buffer.

    MLX does not promise it.
    """
    spec = ((_TRIAL_ITEMS,), mx.uint32)
    wanted = np.arange(1, _TRIAL_ITEMS + 1, dtype=np.uint32)
    try:
        arrays = [_load_nothing({0: spec})[0], mx.zeros(*spec)]
        mx.eval(arrays)
        for array in arrays:
            writable_bytes(array)[:] = wanted.view(np.uint8)
        if all(mx.array_equal(array, mx.array(wanted)).item() for array in arrays):
            return True
        cause = "what was written did not arrive"
    except Exception as error:  # Whatever another version of MLX may raise.
        cause = repr(error)
    log.warning("restores take a second copy, since arrays cannot be filled in place on this device: %s", cause)
    return False
