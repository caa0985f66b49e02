"""The codecs of mlx-lm's classes, and of other engines' classes of the same shape.

They use attributes, since `state` differs between releases.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

import mlx.core as mx
from mlx_lm.models import cache as lm

from kvstore.wire.errors import InvalidInput
from kvstore_client.codecs.base import AttributeCodec, Codec, Parts, Run, Stored, check_single
from kvstore_client.codecs.classes import BatchableQuantizedKVCache, ShortRotatingKVCache
from kvstore_client.codecs.registry import register_codec

KV_FIELDS = frozenset({"keys", "values", "offset", "step"})
_QUANTIZED_NAMES = ("packed", "scales", "biases")


def pair(cache: Any) -> dict[str, mx.array]:
    """Returns the cache's keys and values by name, or nothing if it is empty. Raises InvalidInput for a batch."""
    if cache.keys is None:
        return {}
    check_single(cache, [cache.keys, cache.values])
    return {"keys": cache.keys, "values": cache.values}


def filled(cache: Any, stored: Stored, arrays: Mapping[str, mx.array]) -> Any:
    """Sets the cache's keys, values and offset from a restore, and returns the cache."""
    if arrays:  # Or else it is a member of a CacheList that the model never uses.
        cache.keys, cache.values, cache.offset = arrays["keys"], arrays["values"], stored.length
    return cache


class ClassCodec(Codec):
    """Builds objects of the class `cls`. Another engine gives its own class, and a kind to tell it by."""

    cls: Any
    memo_prefixes: tuple[str, ...] = ()
    """Of the attributes in which a model keeps what it can work out again."""

    def for_class(self, cls: type, kind: str, memo_prefixes: tuple[str, ...]) -> Self:
        """Binds this codec to another engine's class and kind, and returns the codec."""
        self.cls, self.kind, self.memo_prefixes = cls, kind, memo_prefixes
        return self

    def unknown_fields(self, cache: Any) -> set[str]:
        return {name for name in super().unknown_fields(cache) if not name.startswith(self.memo_prefixes)}


class PlainCodec(ClassCodec):
    """Stores a KVCache as one row of keys and one of values for each token."""

    cls, kind, fields = lm.KVCache, "KVCache", KV_FIELDS

    def take_apart(self, cache: Any, length: int) -> Parts:
        return Parts(cache.offset, rows=pair(cache))

    def build(self, stored: Stored, arrays: Mapping[str, mx.array], children: list[Any]) -> Any:
        return filled(self.cls(), stored, arrays)


class ConcatenateCodec(PlainCodec):
    """Stores a ConcatenateKVCache, and restores it with no spare rows."""

    cls, kind = lm.ConcatenateKVCache, "ConcatenateKVCache"

    def place(self, stored: Stored) -> tuple[int, list[Run]]:
        return stored.length, [Run(0, 0, stored.length)]  # It takes its offset from its buffer.


class QuantizedCodec(ClassCodec):
    """Stores a QuantizedKVCache's packed rows, scales and biases without dequantizing them."""

    cls, kind, fields = lm.QuantizedKVCache, "QuantizedKVCache", KV_FIELDS | {"bits", "group_size"}

    def take_apart(self, cache: Any, length: int) -> Parts:
        rows = {
            f"{side}.{name}": array
            for side in ("keys", "values")
            if cache.keys is not None
            for name, array in zip(_QUANTIZED_NAMES, getattr(cache, side), strict=True)
        }
        check_single(cache, list(rows.values()))
        return Parts(cache.offset, {"bits": cache.bits, "group_size": cache.group_size}, rows)

    def build(self, stored: Stored, arrays: Mapping[str, mx.array], children: list[Any]) -> Any:
        cache = self.cls(stored.params["group_size"], stored.params["bits"])
        if arrays:
            cache.keys, cache.values = (
                tuple(arrays[f"{side}.{name}"] for name in _QUANTIZED_NAMES) for side in ("keys", "values")
            )
            cache.offset = stored.length
        return cache


def _ring_runs(offset: int, rows: int, index: int, size: int, keep: int) -> list[Run]:
    """Where a ring of `rows` rows that will next write at `index` has each position."""
    if index == offset <= rows and (offset == rows or rows <= size):
        return [Run(0, 0, offset)]
    if not (keep < rows < offset and (index == rows or keep <= index < rows == size)):
        raise ValueError(f"no ring of {size} has {rows} rows, offset {offset} and _idx {index}")
    newest = index - keep
    runs = [
        Run(0, 0, keep),
        Run(offset - (rows - keep), index, rows - index),
        Run(offset - newest, keep, newest),
    ]
    return [run for run in runs if run.length]


class RotatingCodec(ClassCodec):
    """Stores a RotatingKVCache's ring buffer by token position.

    After a step of several tokens a ring is longer than its window. Nothing reads that front again, and mlx-lm's
    batches leave padding in it. So it is stored as state, which serves this length and no other.
    """

    cls, kind, fields = lm.RotatingKVCache, "RotatingKVCache", KV_FIELDS | {"keep", "max_size", "_idx"}

    def take_apart(self, cache: Any, length: int) -> Parts:
        parts = Parts(cache.offset, {"max_size": cache.max_size, "keep": cache.keep}, pair(cache))
        if parts.rows:
            parts.window, parts.scalars = (cache.max_size, cache.keep), {"_idx": cache._idx}
            try:
                parts.runs = _ring_runs(cache.offset, cache.keys.shape[2], cache._idx, *parts.window)
            except ValueError as error:
                raise InvalidInput(f"{error}; was it trimmed after it wrapped?") from None
            if (extra := cache.keys.shape[2] - cache.max_size) > 0:
                self._set_front_apart(parts, cache.keep, extra)
        return parts

    @staticmethod
    def _set_front_apart(parts: Parts, keep: int, num_rows: int) -> None:
        assert parts.window and parts.offset
        size = parts.window[0]
        parts.extras = {f"{name}.front": rows[:, :, keep : keep + num_rows] for name, rows in parts.rows.items()}
        runs = [Run(0, 0, keep), Run(parts.offset - (size - keep), keep + num_rows, size - keep)]
        parts.runs, parts.scalars = [run for run in runs if run.length], {"_idx": size}

    def place(self, stored: Stored) -> tuple[int, list[Run]]:
        size, keep = stored.params["max_size"], stored.params["keep"]
        rows = stored.length - max(stored.first_row - keep, 0)
        return rows, _ring_runs(stored.length, rows, stored.scalars.get("_idx", rows), size, keep)

    def build(self, stored: Stored, arrays: Mapping[str, mx.array], children: list[Any]) -> Any:
        size, rows = stored.params["max_size"], arrays["keys"].shape[2] if arrays else 0
        is_short = 0 < rows < min(stored.length, size)
        if is_short and self.cls is not lm.RotatingKVCache:
            raise ValueError(f"a {self.kind} cannot hold less than its window")
        cache = filled((ShortRotatingKVCache if is_short else self.cls)(size, stored.params["keep"]), stored, arrays)
        cache._idx = stored.scalars.get("_idx", rows)
        if "keys.front" in arrays:
            keep = cache.keep
            cache.keys, cache.values = (
                mx.concatenate([arrays[name][:, :, :keep], arrays[f"{name}.front"], arrays[name][:, :, keep:]], axis=2)
                for name in ("keys", "values")
            )
            mx.eval(cache.keys, cache.values)
            cache._idx = cache.keys.shape[2]
        return cache


class ChunkedCodec(ClassCodec):
    """Stores the rows that a ChunkedKVCache still holds, as a window of its chunk size."""

    cls, kind, fields = lm.ChunkedKVCache, "ChunkedKVCache", KV_FIELDS | {"chunk_size", "start_position"}

    def take_apart(self, cache: Any, length: int) -> Parts:
        runs = [Run(cache.start_position, 0, cache.offset - cache.start_position)]
        params = {"chunk_size": cache.chunk_size}
        return Parts(cache.offset, params, pair(cache), runs=runs, window=(cache.chunk_size, 0))

    def place(self, stored: Stored) -> tuple[int, list[Run]]:
        rows = stored.length - stored.first_row
        return rows, [Run(stored.first_row, 0, rows)]

    def build(self, stored: Stored, arrays: Mapping[str, mx.array], children: list[Any]) -> Any:
        cache = filled(self.cls(stored.params["chunk_size"]), stored, arrays)
        cache.start_position = stored.first_row
        return cache


class ArraysCodec(ClassCodec):
    """Stores an ArraysCache's recurrent state whole, at each length that is put."""

    cls, kind, fields = lm.ArraysCache, "ArraysCache", frozenset({"cache", "left_padding", "lengths"})

    def take_apart(self, cache: Any, length: int) -> Parts:
        if cache.left_padding is not None or cache.lengths is not None:
            raise InvalidInput("this ArraysCache is part of a batch; put each prompt's own, from its extract(index)")
        if getattr(cache, "is_speculating", False):
            raise InvalidInput("this ArraysCache holds a draft that has been neither accepted nor taken back")
        arrays = {str(slot): array for slot, array in enumerate(cache.cache) if array is not None}
        check_single(cache, [array for array in arrays.values() if isinstance(array, mx.array)][:1])
        return Parts(params={"size": len(cache.cache)}, arrays=arrays, stateful=True)

    def build(self, stored: Stored, arrays: Mapping[str, mx.array], children: list[Any]) -> Any:
        cache = self.cls(stored.params["size"])
        for slot, array in arrays.items():
            cache[int(slot)] = array
        return cache


class ListCodec(ClassCodec):
    """Stores a CacheList by passing each member to its own codec."""

    cls, kind, fields = lm.CacheList, "CacheList", frozenset({"caches"})

    def take_apart(self, cache: Any, length: int) -> Parts:
        return Parts(children=cache.caches)

    def build(self, stored: Stored, arrays: Mapping[str, mx.array], children: list[Any]) -> Any:
        return self.cls(*children)


class StackedCodec(Codec):
    """Stores a NamedTuple of `k` and `v` that holds every layer, and no position.

    Each has the shape (layers, batch, max_seq_len, kv_heads, head_dim).
    """

    kind, fields = "StackedKV", frozenset[str]()

    @staticmethod
    def serves(cache: Any) -> bool:
        """Returns True for any NamedTuple; `take_apart` checks its fields."""
        return isinstance(cache, tuple) and hasattr(cache, "_fields")

    def take_apart(self, cache: Any, length: int) -> Parts:
        if sorted(cache._fields) != ["k", "v"]:
            raise InvalidInput(f"a stacked cache has the fields k and v; this one has {', '.join(cache._fields)}")
        if not all(isinstance(array, mx.array) and array.ndim == 5 for array in cache):
            raise InvalidInput("k and v must have the shape (layers, batch, max_seq_len, kv_heads, head_dim)")
        if cache.k.shape[1] != 1:
            raise InvalidInput(f"this cache holds a batch of {cache.k.shape[1]}; put k[:, i : i + 1] and v alike")
        return Parts(rows={"k": cache.k, "v": cache.v})

    def place(self, stored: Stored) -> tuple[int, list[Run]]:
        return stored.like.k.shape[2], [Run(0, 0, stored.length)]

    def build(self, stored: Stored, arrays: Mapping[str, mx.array], children: list[Any]) -> Any:
        return type(stored.like)(**arrays)


STACKED = StackedCodec()

for _codec, _classes in (
    (PlainCodec(), [lm.KVCache]),
    (ConcatenateCodec(), [lm.ConcatenateKVCache]),
    (QuantizedCodec(), [lm.QuantizedKVCache, BatchableQuantizedKVCache]),
    (RotatingCodec(), [lm.RotatingKVCache, ShortRotatingKVCache]),
    (ChunkedCodec(), [lm.ChunkedKVCache]),
    (ArraysCodec(), [lm.ArraysCache]),
    (ListCodec(), [lm.CacheList]),
):
    for _cls in _classes:
        register_codec(_cls, _codec)

with suppress(ImportError):  # mlx-lm 0.31 does not have this model.
    from mlx_lm.models.deepseek_v41 import LayerCache

    register_codec(
        LayerCache,
        AttributeCodec(
            LayerCache,
            arrays=("window", "compress_kv", "index_k", "pending_kv", "pending_gate"),
            integers=("window_size", "offset"),
            kind="deepseek_v41.LayerCache",
        ),
    )
