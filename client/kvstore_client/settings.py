"""The cache settings that a store was opened with, and whether a cache agrees with them."""

import functools
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mlx_lm.generate import generate_step
from mlx_lm.models import cache as lm

from kvstore.errors import InvalidInput
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.identity import REVISION, digest

_DEFAULT_QUANTIZED_KV_START: int = inspect.signature(generate_step).parameters["quantized_kv_start"].default


def _flattened(cache: Sequence[Any]) -> Iterator[Any]:
    for layer in cache:
        yield layer
        yield from _flattened(layer.caches if isinstance(layer, lm.CacheList) else ())


@dataclass(frozen=True, eq=False)
class Settings:
    draft_model: Any = None
    max_kv_size: int | None = None
    kv_bits: int | None = None
    kv_group_size: int = 64
    quantized_kv_start: int | None = None
    """None: mlx-lm's default, and a cache that the caller quantized earlier is accepted too."""

    def __post_init__(self) -> None:
        for name, least in (
            ("max_kv_size", 1),
            ("kv_bits", 1),
            ("kv_group_size", 1),
            ("quantized_kv_start", 0),
        ):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < least):
                raise InvalidInput(f"{name} must be an integer of {least} or more, not {value!r}")

    @property
    def start(self) -> int:
        return _DEFAULT_QUANTIZED_KV_START if self.quantized_kv_start is None else self.quantized_kv_start

    @functools.cached_property
    def text(self) -> str:
        words = [f"max_kv_size={self.max_kv_size}", REVISION] if self.max_kv_size else []
        if self.kv_bits:
            words += [f"kv_bits={self.kv_bits} kv_group_size={self.kv_group_size} quantized_kv_start={self.start}"]
        if self.draft_model is not None:
            words += [f"draft_model={digest(self.draft_model)[:32]}"]
        return " ".join(words)

    def new_cache(self, model: Any) -> list[Any]:
        """As mlx-lm would make it: the draft model's layers follow the model's, and have no max_kv_size."""
        if self.draft_model is None:
            return list(lm.make_prompt_cache(model, self.max_kv_size))
        return [*lm.make_prompt_cache(model), *lm.make_prompt_cache(self.draft_model)]

    def quantize(self, cache: list[Any]) -> None:
        """As mlx-lm does, but rings stay float, where mlx-lm would raise."""
        for index, layer in enumerate(cache if self.kv_bits else ()):
            if type(layer) is lm.KVCache and layer.offset >= self.start:
                cache[index] = layer.to_quantized(group_size=self.kv_group_size, bits=self.kv_bits)

    def check(self, model: Any, cache: Any, layout: pb.Layout, length: int) -> None:
        """Refuses a cache that the model would not have under these settings, and sets `min_length`."""
        if isinstance(cache, list):
            self._check_layers(self.new_cache(model), cache)
        quantized = [layer.params for layer in layout.layers if layer.kind == "QuantizedKVCache"]
        for params in quantized:
            for name, stored in (("kv_bits", "bits"), ("kv_group_size", "group_size")):
                if params[stored] != getattr(self, name):
                    raise InvalidInput(
                        f"the cache has {name}={params[stored]}, and the store {name}={getattr(self, name)}"
                    )
        early = bool(quantized) and length < self.start
        late = not quantized and length >= self.start and any(type(layer) is lm.KVCache for layer in cache)
        if self.kv_bits and ((early and self.quantized_kv_start is not None) or late):
            raise InvalidInput(
                f"a {'quantized' if early else 'float'} cache of {length} tokens contradicts "
                f"kv_bits={self.kv_bits} with quantized_kv_start={self.start}"
            )
        if quantized and not early:
            layout.min_length = self.start

    def _check_layers(self, expected: list[Any], cache: list[Any]) -> None:
        if len(cache) != len(expected):
            whose = "the model makes" if self.draft_model is None else "the model and its draft_model make"
            raise InvalidInput(f"the cache has {len(cache)} layers, and {whose} {len(expected)}")
        for usual, layer in zip(_flattened(expected), _flattened(cache), strict=False):
            usual_size = usual.max_size if isinstance(usual, lm.RotatingKVCache) else self.max_kv_size
            if isinstance(layer, lm.RotatingKVCache) and layer.max_size != usual_size:
                raise InvalidInput(
                    f"the cache has a ring of {layer.max_size}, and the store max_kv_size={self.max_kv_size}"
                )
