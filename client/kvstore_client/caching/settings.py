"""The cache settings that a store was opened with, and whether a cache agrees with them."""

import copy
import dataclasses
import inspect
from dataclasses import dataclass
from typing import Any

from mlx_lm.generate import generate_step
from mlx_lm.models import cache as lm

from kvstore.wire.errors import InvalidInput
from kvstore_client.codecs.builtin import PlainCodec, RotatingCodec
from kvstore_client.codecs.registry import is_served_by
from kvstore_client.engines import new_cache
from kvstore_client.identity.released import REVISION
from kvstore_client.tensors.layers import Cache, leaves, quantized_layers
from kvstore_client.tensors.room import settle

_DEFAULT_QUANTIZED_KV_START: int = inspect.signature(generate_step).parameters["quantized_kv_start"].default
_QUANTIZED_REVISION = "revision=3"
"""Retires stored rows that were quantized at another length than a cold run would."""


def _is_rotating(layer: Any) -> bool:
    return isinstance(layer, lm.RotatingKVCache) or is_served_by(layer, RotatingCodec)


@dataclass(frozen=True, eq=False)
class Settings:
    """Holds the options of mlx-lm's that change what a cache holds."""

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
        """The length at which rows are quantized, if there are `kv_bits`."""
        return _DEFAULT_QUANTIZED_KV_START if self.quantized_kv_start is None else self.quantized_kv_start

    def text(self, draft_digest: str | None) -> str:
        """Returns the settings as the daemon knows them. Caches share rows only if this is the same."""
        words = [f"max_kv_size={self.max_kv_size}", REVISION] if self.max_kv_size else []
        if self.kv_bits:
            words += [f"kv_bits={self.kv_bits} kv_group_size={self.kv_group_size} quantized_kv_start={self.start}"]
            words += [_QUANTIZED_REVISION]
        if draft_digest:
            words += [f"draft_model={draft_digest}"]
        return " ".join(words)

    def new_cache(self, model: Any) -> Cache:
        """Returns an empty cache. As in mlx-lm, a draft model's layers follow the model's, and have no max_kv_size."""
        if self.draft_model is None:
            return new_cache(model, self.max_kv_size)
        return [*new_cache(model), *new_cache(self.draft_model)]

    def will_quantize(self, cache: Cache) -> bool:
        """Returns whether the cache has float layers that are to be quantized once they are long enough."""
        return bool(self.kv_bits) and any(is_served_by(layer, PlainCodec) for layer in cache)

    def quantized(self, layer: Any) -> Any:
        """Returns a plain layer as mlx-lm would quantize it. Rings stay float, where mlx-lm would raise."""
        if type(layer) is not lm.KVCache:
            return layer
        filled = copy.copy(layer)
        if layer.keys is not None:
            filled.keys, filled.values = layer.keys[:, :, : layer.offset], layer.values[:, :, : layer.offset]
        return filled.to_quantized(group_size=self.kv_group_size, bits=self.kv_bits)

    def quantize(self, cache: Cache) -> None:
        """Quantizes the layers in the list, and frees each float one before the next."""
        for index in range(len(cache)):
            if type(cache[index]) is lm.KVCache:
                cache[index] = self.quantized(cache[index])
                settle(cache[index])

    def check(self, model: Any, cache: Cache, length: int, in_prefill: bool = False) -> None:
        """Refuses a cache of `length` tokens that the model would not have under these settings.

        `in_prefill`, rows stay float past the start, up to the end of the step that reaches it.
        """
        self._check_layers(self.new_cache(model), cache)
        quantized = quantized_layers(cache)
        for layer in quantized:
            for name, value in (("kv_bits", layer.bits), ("kv_group_size", layer.group_size)):
                if value != getattr(self, name):
                    raise InvalidInput(f"the cache has {name}={value}, and the store {name}={getattr(self, name)}")
        if any(hasattr(layer, "key_codec") for layer in leaves(cache)):
            raise InvalidInput("for_model has no setting for TurboQuant; store such a cache under for_id")
        too_early = bool(quantized) and length < self.start and self.quantized_kv_start is not None
        too_late = not (quantized or in_prefill) and length >= self.start and self.will_quantize(cache)
        if too_early or too_late:
            raise InvalidInput(
                f"a {'quantized' if quantized else 'float'} cache of {length} tokens contradicts "
                f"kv_bits={self.kv_bits} with quantized_kv_start={self.start}"
            )

    def _check_layers(self, expected: Cache, cache: Cache) -> None:
        if len(cache) != len(expected):
            whose = "the model makes" if self.draft_model is None else "the model and its draft_model make"
            raise InvalidInput(f"the cache has {len(cache)} layers, and {whose} {len(expected)}")
        for usual, layer in zip(leaves(expected), leaves(cache), strict=False):
            usual_size = usual.max_size if _is_rotating(usual) else self.max_kv_size
            if _is_rotating(layer) and layer.max_size != usual_size:
                raise InvalidInput(
                    f"the cache has a ring of {layer.max_size}, and the store max_kv_size={self.max_kv_size}"
                )


SETTING_NAMES = tuple(field.name for field in dataclasses.fields(Settings))
