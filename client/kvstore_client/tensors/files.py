"""Prompt-cache files: mlx-lm's, and mlx-ruby-lm's."""

import hashlib
import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.models import cache as lm

from kvstore.wire.errors import InvalidInput
from kvstore.wire.text import format_size, printable
from kvstore_client.tensors.layers import Cache, leaves
from kvstore_client.tokens import Tokens, as_tokens

log = logging.getLogger("kvstore_client")

_RUBY_OFFSETS = "_meta_offsets"


def _stamp(ids: Tokens) -> dict[str, str]:
    return {"kvstore_length": str(len(ids)), "kvstore_tokens": hashlib.sha256(ids.tobytes()).hexdigest()}


def _ruby_layers(arrays: dict[str, mx.array]) -> Cache:
    offsets: Any = arrays[_RUBY_OFFSETS].tolist()
    cache = [lm.KVCache() for _ in offsets]
    for index, (layer, offset) in enumerate(zip(cache, offsets, strict=True)):
        layer.keys, layer.values, layer.offset = arrays[f"layer.{index}.keys"], arrays[f"layer.{index}.values"], offset
        if layer.keys.ndim != 4 or layer.values.ndim != 4 or layer.keys.shape[2] < offset:
            raise ValueError(f"layer {index} does not have a row for each of its {offset} tokens")
    return cache


class CacheFile:
    """Reads a prompt-cache file, whose arrays stay on the disk until `cache` is called."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = path
        self.metadata: dict[str, str] = {}
        try:
            arrays: Any = mx.load(os.path.expanduser(path), format="safetensors")
            self._is_ruby = _RUBY_OFFSETS in arrays
            if self._is_ruby:
                self._layers = _ruby_layers(arrays)
            else:
                self._layers, self.metadata = lm.load_prompt_cache(os.path.expanduser(path), return_metadata=True)
        except Exception as error:  # What the loaders raise depends on where the file is wrong.
            raise self._unreadable(error) from error

    def _unreadable(self, error: Exception) -> InvalidInput:
        return InvalidInput(f"{self.path} is not a whole prompt-cache file of this mlx-lm, or of mlx-ruby-lm: {error}")

    @property
    def length(self) -> int | None:
        """Returns how many tokens the file holds; None if it has recurrent state alone, and we did not export it."""
        if self.metadata.get("kvstore_length", "").isdecimal():
            return int(self.metadata["kvstore_length"])
        return max((layer.offset for layer in leaves(self._layers) if hasattr(layer, "offset")), default=None)

    def tokens_of(self, ids: Tokens) -> Tokens:
        """Returns the leading `ids` that the file is for, or raises InvalidInput if it was exported for others.

        An export may hold only the start of the prompt that was asked for, and knows which.
        """
        if "kvstore_length" not in self.metadata:
            return ids
        if self.length is None or self.length > len(ids):
            raise InvalidInput(f"{self.path} holds {self.metadata['kvstore_length']} tokens, and {len(ids)} were given")
        if not _stamp(ids[: self.length]).items() <= self.metadata.items():
            raise InvalidInput(f"{self.path} was exported for other tokens")
        return ids[: self.length]

    def is_for(self, tokens: Any) -> bool:
        """Returns True if the file is for these tokens, as far as the file itself can tell."""
        try:
            return len(self.tokens_of(as_tokens(tokens))) == self.length
        except InvalidInput:
            return False

    def cache(self, example: Callable[[], Cache] | None) -> Cache:
        """Reads the file's arrays, and returns them as a prompt cache.

        mlx-ruby-lm's files have neither classes nor types, so those come from an `example` of the model's.
        """
        cache = list(self._layers)
        if self._is_ruby:
            if example is None:
                raise InvalidInput(f"{self.path} is mlx-ruby-lm's, and only the store of for_model knows its types")
            cache = self._like(example())
        try:
            mx.eval([layer.state for layer in cache])
        except RuntimeError as error:
            raise self._unreadable(error) from error
        return cache

    def _like(self, example: Cache) -> Cache:
        if len(example) != len(self._layers):
            raise InvalidInput(f"{self.path} has {len(self._layers)} layers, and the model {len(example)}")
        for layer, given in zip(example, self._layers, strict=True):
            if type(layer) not in (lm.KVCache, lm.RotatingKVCache):
                raise InvalidInput(f"{self.path} has plain rows alone, and the model a {type(layer).__name__}")
            layer.keys = given.keys[:, :, : given.offset].astype(layer.keys.dtype)
            layer.values = given.values[:, :, : given.offset].astype(layer.values.dtype)
            layer.offset = given.offset
            if type(layer) is lm.RotatingKVCache:
                layer._idx = given.offset
        return example


def write(path: str | os.PathLike[str], ids: Tokens, cache: Cache, metadata: dict[str, str]) -> None:
    """Writes the cache atomically to a private file in mlx-lm's format, with the tokens' count and hash."""
    target = Path(path).expanduser()
    if target.suffix != ".safetensors":
        raise InvalidInput(f"{path} must end in .safetensors, or mlx-lm cannot load it")
    if foreign := [type(layer) for layer in cache if type(layer).__module__ != lm.__name__]:
        raise InvalidInput(f"mlx-lm's files cannot hold a {foreign[0].__module__}.{foreign[0].__name__}")
    try:
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            draft = Path(folder, target.name)
            lm.save_prompt_cache(str(draft), cache, metadata | _stamp(ids))
            draft.chmod(0o600)
            earlier = target.lstat() if os.path.lexists(target) else None
            draft.replace(target)
    except (OSError, RuntimeError) as error:
        raise InvalidInput(f"cannot write {path}: {getattr(error, 'strerror', error)}") from error
    if earlier:
        log.warning("the export replaced %s, a file of %s", printable(str(target)), format_size(earlier.st_size))
