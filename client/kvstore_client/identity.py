"""What makes two loaded models the same: their weights, their configuration, and mlx-lm's version."""

import enum
import functools
import hashlib
import os
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import numpy as np
import xxhash
from mlx.utils import tree_reduce
from mlx_lm.models import cache as lm

from kvstore.errors import InvalidInput
from kvstore.limits import MIB
from kvstore_client import ranks
from kvstore_client.arrays import raw_views
from kvstore_client.copying import threads
from kvstore_client.layers import leaves

REVISION = "revision=2"
"""Marks the models for which stores and buckets may hold padding from mlx-lm's batches, so that those rows miss."""

_SLICE_BYTES = 32 * MIB
# Where a model came from, and whether it is being trained, do not change what it computes.
_IGNORED = frozenset({"_no_grad", "_training", "_name_or_path", "name_or_path", "model_path", "transformers_version"})


def _name(thing: Any) -> str:
    return f"{getattr(thing, '__module__', '')}.{getattr(thing, '__qualname__', type(thing).__qualname__)}"


def _members(value: Any) -> list[tuple[str, Any]]:
    members = list(value.items()) if isinstance(value, Mapping) else []
    if isinstance(value, functools.partial):
        members += [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    elif isinstance(value, types.FunctionType):
        members += [("defaults", value.__defaults__), ("closure", value.__closure__)]
    elif isinstance(value, types.CellType):
        members += [("contents", value.cell_contents)]
    elif not isinstance(value, type | types.ModuleType | types.MethodType):
        members += getattr(value, "__dict__", {}).items()
    return sorted(((str(key), item) for key, item in members if key not in _IGNORED), key=lambda pair: pair[0])


def _facts(value: Any, enclosing: tuple[int, ...]) -> Iterator[str | mx.array]:
    """Everything that can be reached from a value, in a fixed order."""
    if isinstance(value, np.ndarray):
        yield f"numpy {value.dtype}{value.shape} {xxhash.xxh3_128_hexdigest(value.tobytes())}"
    elif isinstance(value, mx.array):
        yield f"array {value.dtype}{value.shape}"
        yield value
    elif value is None or isinstance(value, bool | int | float | str | bytes | enum.Enum | mx.Dtype | np.generic):
        yield repr(value)
    elif isinstance(value, os.PathLike) or id(value) in enclosing:
        yield "skipped"
    elif isinstance(value, list | tuple | set | frozenset):
        yield f"{len(value)} items"
        for item in value if isinstance(value, list | tuple) else sorted(value, key=repr):
            yield from _facts(item, (*enclosing, id(value)))
    else:
        members = _members(value)
        yield f"{_name(value if callable(value) and hasattr(value, '__qualname__') else type(value))} {len(members)}"
        for key, member in members:
            yield key
            yield from _facts(member, (*enclosing, id(value)))


def digest(model: Any) -> str:
    if not isinstance(model, nn.Module):
        raise InvalidInput(f"for_model takes a loaded MLX model, not a {type(model).__name__}; or use for_id")
    facts = [f"mlx-lm {mlx_lm.__version__}", *_facts(model, ())]
    views = raw_views([fact for fact in facts if isinstance(fact, mx.array)])

    def slices() -> Iterator[Any]:
        for view in views:
            rows = np.atleast_1d(view)
            step = max(_SLICE_BYTES * len(rows) // max(view.nbytes, 1), 1)
            yield from (rows[start : start + step] for start in range(0, len(rows), step))

    total = hashlib.sha256(repr([fact for fact in facts if isinstance(fact, str)]).encode())
    for part in threads().map(lambda rows: xxhash.xxh3_128_digest(np.ascontiguousarray(rows).ravel().data), slices()):
        total.update(part)
    return total.hexdigest()


def _batches_may_have_spoiled(model: Any) -> bool:
    """Whether the model has rings, or recurrent state alone."""
    if not hasattr(model, "make_cache"):
        return False
    layers = list(leaves(model.make_cache()))
    has_rings = any(isinstance(layer, lm.RotatingKVCache) for layer in layers)
    return has_rings or all(isinstance(layer, lm.ArraysCache) for layer in layers)


@dataclass(frozen=True)
class Identity:
    id: str
    name: str
    model: Any = None
    group: Any = None
    """The ranks that the model is sharded over, if more than one."""

    @classmethod
    def of_model(cls, model: Any, name: str | None, group: Any) -> "Identity":
        model_id = digest(model)
        if _batches_may_have_spoiled(model):
            model_id = hashlib.sha256(f"{model_id} {REVISION}".encode()).hexdigest()
        if name is None:
            size = tree_reduce(lambda total, array: total + array.nbytes, model.parameters(), 0)
            name = f"{getattr(model, 'model_type', type(model).__name__)}-{max(size // MIB, 1)}MiB"
        if group is None or group.size() == 1:
            return cls(model_id, name, model)
        # A rank's rows depend on every other rank's weights too.
        everyone = hashlib.sha256(ranks.gather(group, list(bytes.fromhex(model_id))).tobytes()).hexdigest()
        shard = f"rank {group.rank()} of {group.size()}"
        return cls(f"{everyone} {shard}", f"{name} ({shard})", model, group)
