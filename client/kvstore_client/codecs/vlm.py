"""The codecs of mlx-vlm's classes. Most of those have the shape of one of mlx-lm's, and share its codec."""

import json
import sys
from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import numpy as np

from kvstore.wire.errors import InvalidInput
from kvstore_client.codecs import builtin
from kvstore_client.codecs.base import Parts, Run, Stored, check_single
from kvstore_client.codecs.builtin import KV_FIELDS, ClassCodec, filled, pair
from kvstore_client.codecs.registry import has_codec, register_codec


class SimpleCodec(builtin.ConcatenateCodec):
    """Stores a SimpleKVCache, which keeps its offset in `cache_length`."""

    fields = frozenset({"keys", "values", "cache_length"})

    def take_apart(self, cache: Any, length: int) -> Parts:
        return Parts(cache.cache_length, rows=pair(cache))

    def build(self, stored: Stored, arrays: Mapping[str, mx.array], children: list[Any]) -> Any:
        cache = self.cls()
        if arrays:
            cache.update(arrays["keys"], arrays["values"])
        return cache


class SinkCodec(ClassCodec):
    """Stores an AttentionSinkKVCache, whose rows lie in order of position up to `_end`.

    The row after those must be zero, as every spare row is.
    """

    fields = KV_FIELDS | {"max_size", "_end", "_written"}

    def take_apart(self, cache: Any, length: int) -> Parts:
        rows = cache.size()
        parts = Parts(cache.offset, {"max_size": cache.max_size or 0}, pair(cache))
        parts.runs = [Run(cache.offset - rows, cache._end - rows, rows)]
        parts.window = (cache.max_size, 0) if cache.max_size else None
        return parts

    def place(self, stored: Stored) -> tuple[int, list[Run]]:
        if not stored.params["max_size"]:
            return super().place(stored)
        rows = stored.length - stored.first_row
        return rows + 1, [Run(stored.first_row, 0, rows)]

    def build(self, stored: Stored, arrays: Mapping[str, mx.array], children: list[Any]) -> Any:
        cache = filled(self.cls(stored.params["max_size"] or None), stored, arrays)
        cache._end = cache._written = cache.offset - stored.first_row
        return cache


class TurboQuantCodec(ClassCodec):
    """Stores a TurboQuantKVCache's quantized rows, without its quantizers.

    Its quantizers follow from the bits and the seed, and its next update makes them again.
    """

    fields = KV_FIELDS | {"bits", "key_bits", "value_bits", "seed", "key_codec", "value_codec"}
    _BITS = ("bits", "key_bits", "value_bits")

    def take_apart(self, cache: Any, length: int) -> Parts:
        if cache.key_bits % 1 or cache.value_bits % 1:
            raise InvalidInput(
                "with fractional bits for its keys or values, TurboQuant depends on the first step's rows"
            )
        rows = {
            f"{side}.{name}": array
            for side in ("keys", "values")
            if cache.keys is not None
            for name, array in getattr(cache, side)._asdict().items()
        }
        check_single(cache, list(rows.values()))
        half_bits = {f"half_{name}": int(getattr(cache, name) * 2) for name in self._BITS}
        return Parts(cache.offset, {"seed": cache.seed, **half_bits}, rows)

    def build(self, stored: Stored, arrays: Mapping[str, mx.array], children: list[Any]) -> Any:
        cache = self.cls(seed=stored.params["seed"], **{name: stored.params[f"half_{name}"] / 2 for name in self._BITS})
        if arrays:
            state = sys.modules[self.cls.__module__].TurboQuantMSEState
            cache.keys, cache.values = (
                state(*(arrays[f"{side}.{name}"] for name in state._fields)) for side in ("keys", "values")
            )
            cache.offset = stored.length
        return cache


class WholeCodec(ClassCodec):
    """Stores every attribute at each length that is put, so it needs to know nothing of the class.

    The array `attributes` holds them as JSON, in which arrays, tuples and inner caches are objects of one key.
    """

    def unknown_fields(self, cache: Any) -> set[str]:
        return set()

    def take_apart(self, cache: Any, length: int) -> Parts:
        arrays: dict[str, mx.array] = {}
        children: list[Any] = []

        def encoded(value: Any) -> Any:
            if value is None or type(value) in (bool, int, float, str):
                return value
            if type(value) is list:
                return [encoded(item) for item in value]
            if type(value) is tuple:
                return {"tuple": [encoded(item) for item in value]}
            if isinstance(value, mx.array):
                arrays[name := str(len(arrays))] = value
                return {"array": name}
            if has_codec(type(value)):
                children.append(value)
                return {"child": len(children) - 1}
            raise InvalidInput(f"this {type(cache).__name__} holds a {type(value).__name__}, which cannot be stored")

        text = json.dumps({name: encoded(value) for name, value in vars(cache).items()})
        arrays["attributes"] = mx.array(np.frombuffer(text.encode(), np.uint8))
        offset = vars(cache).get("offset")
        return Parts(offset if type(offset) is int else None, arrays=arrays, stateful=True, children=children)

    def build(self, stored: Stored, arrays: Mapping[str, mx.array], children: list[Any]) -> Any:
        def decoded(value: Any) -> Any:
            if isinstance(value, list):
                return [decoded(item) for item in value]
            if not isinstance(value, dict):
                return value
            if "tuple" in value:
                return tuple(decoded(value["tuple"]))
            return arrays[value["array"]] if "array" in value else children[value["child"]]

        cache = object.__new__(self.cls)
        attributes = json.loads(np.asarray(arrays["attributes"]).tobytes())
        vars(cache).update({name: decoded(value) for name, value in attributes.items()})
        return cache


CODECS: dict[str, type[ClassCodec]] = {
    "models.cache.KVCache": builtin.PlainCodec,
    "models.cache.RaggedKVCache": builtin.PlainCodec,
    "models.cache.ConcatenateKVCache": builtin.ConcatenateCodec,
    "models.cache.QuantizedKVCache": builtin.QuantizedCodec,
    "models.cache.RotatingKVCache": builtin.RotatingCodec,
    "models.cache.ChunkedKVCache": builtin.ChunkedCodec,
    "models.cache.ArraysCache": builtin.ArraysCodec,
    "models.cache.CacheList": builtin.ListCodec,
    "models.cache.SimpleKVCache": SimpleCodec,
    "models.cache.AttentionSinkKVCache": SinkCodec,
    "models.cache.BufferedRotatingKVCache": WholeCodec,
    "models.cache.PoolingCache": WholeCodec,
    "models.cache.StaticPrefixKVCache": WholeCodec,
    "turboquant.TurboQuantKVCache": TurboQuantCodec,
    "models.hy_v4.cache.HyV4KVCache": builtin.PlainCodec,
    "models.ricursive.cache.KVCache": builtin.PlainCodec,
    "models.ricursive.cache.RotatingKVCache": builtin.RotatingCodec,
    "models.deepseek_v41.language.DeepseekV41Cache": WholeCodec,
    "models.minimax_m3_vl.language.MiniMaxM3KVCache": WholeCodec,
    "models.mistral_large4.language.LatentCache": WholeCodec,
    "models.qwen4_exp.language.QSAKVCache": WholeCodec,
    "models.qwen4_exp.language.QSAQuantizedKVCache": WholeCodec,
    "models.z1t.language.Z1TCache": WholeCodec,
}
"""By the class's path in the package."""

# Batches, drafts and Qwen 3.5's masks leave these behind. Each codec refuses a cache in which they still matter.
_MEMO_PREFIXES: tuple[str, ...] = (
    "_left_padding",
    "_lengths",
    "_speculation",
    "metadata_revision",
    "_qwen3_5_",
    "_cached_",
    "_shadow_",
)
# A copy of what the prompt's embedding gives again, and what other architectures keep on the model.
_MEMO_PREFIXES += ("_paddleocr_rope_deltas",)


def register_loaded_classes() -> None:
    """Registers a codec for each of mlx-vlm's classes in `CODECS` that has been imported.

    A model's own classes are registered once its module has been imported, and never by a name from the store.
    """
    for path, codec in CODECS.items():
        module, _, name = f"mlx_vlm.{path}".rpartition(".")
        cls = getattr(sys.modules.get(module), name, None)
        if cls is not None and not has_codec(cls):
            kind = "mlx_vlm." + path.removeprefix("models.").removeprefix("cache.")
            register_codec(cls, codec().for_class(cls, kind, _MEMO_PREFIXES))  # type: ignore[abstract, unused-ignore]
