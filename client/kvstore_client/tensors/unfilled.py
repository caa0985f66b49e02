"""Arrays whose memory has not been written to. MLX has no call for that: `mx.empty` fills with zeros.

`mx.load` takes a buffer from the device's own allocator and asks a file to read into it. Ours reads nothing. On
Metal that is an ordinary shared buffer, which MLX can later update in place; one adopted from NumPy it could not.
"""

import io
import json
import math
import struct
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

Spec = tuple[Sequence[int], mx.Dtype]

_NAMES = {mx.bfloat16: "BF16", mx.float16: "F16", mx.float32: "F32", mx.uint32: "U32", mx.uint8: "U8"}
# Below this, filling an array with zeros takes less time.
_LEAST_BYTES = 1536 * 1024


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
    shape, dtype = spec
    return dtype in _NAMES and math.prod(shape) * dtype.size >= _LEAST_BYTES


def unfilled(specs: Sequence[Spec]) -> list[mx.array]:
    """They are evaluated. Of one that `is_left_unfilled` the caller must write every byte; any other holds zeros."""
    header, end = {}, 0
    for index, (shape, dtype) in enumerate(specs):
        size = math.prod(shape) * dtype.size
        if is_left_unfilled((shape, dtype)):
            header[str(index)] = {"dtype": _NAMES[dtype], "shape": list(shape), "data_offsets": [end, end + size]}
            end += size
    loaded: Any = mx.load(_HeaderOnly(json.dumps(header).encode(), end), format="safetensors") if header else {}
    arrays = [loaded[str(index)] if str(index) in loaded else mx.zeros(*spec) for index, spec in enumerate(specs)]
    mx.eval(arrays)
    return arrays
