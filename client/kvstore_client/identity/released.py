"""The id that release 0.2.0.dev0 gave a model, under which a store, a bucket or a file may still hold its prompts.

Nothing here may change what it yields. It had the engine's version in place of the engine's code, and missed some
changes to a model, so `installed.py` has to vouch for the model before this id is used.
"""

import dataclasses
import enum
import functools
import hashlib
import os
import sys
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models import cache as lm
from mlx_lm.models.base import BaseModelArgs

from kvstore_client.engines import MLX_LM, engine_of
from kvstore_client.identity import source
from kvstore_client.identity.packages import package_of, release_of
from kvstore_client.identity.survey import Place, numpy_text
from kvstore_client.identity.weights import Weight, Weights
from kvstore_client.tensors.layers import leaves

REVISION = "revision=2"
"""Marks the models for which stores and buckets may hold padding from mlx-lm's batches, so that those rows miss."""

_IGNORED = frozenset({"_no_grad", "_training", "_name_or_path", "name_or_path", "model_path", "transformers_version"})
_SCALARS = (bool, int, float, str, bytes, enum.Enum, mx.Dtype, np.generic, type(None))
_DATA = (*_SCALARS, mx.array, np.ndarray, list, tuple, set, frozenset, dict, functools.partial, nn.Module, type)


def _is_stock(module: str | None) -> bool:
    return package_of(module) in ("mlx", "mlx_lm", "mlx_vlm")


def _is_custom(module: str | None) -> bool:
    return not _is_stock(module) and package_of(module) not in sys.stdlib_module_names


def _is_custom_function(value: Any) -> bool:
    scope = getattr(value, "__globals__", None) if callable(value) and not isinstance(value, type) else None
    return isinstance(scope, dict) and _is_custom(scope.get("__name__"))


def _name(value: Any) -> str:
    is_named = not isinstance(value, nn.Module) and callable(value) and hasattr(value, "__qualname__")
    thing = value if is_named else type(value)
    return f"{getattr(thing, '__module__', '')}.{thing.__qualname__}"


def _foreign_functions(model: Any) -> list[list[Any]]:
    """Returns the partials and the other packages' functions in the model's stock classes and their modules."""
    engine = engine_of(model)
    classes = {type(module) for module in model.modules()} | ({BaseModelArgs} if engine == MLX_LM else set())
    classes |= {value for value in vars(sys.modules[f"{engine}.models.cache"]).values() if isinstance(value, type)}
    stock = {base for each in classes for base in each.__mro__ if _is_stock(base.__module__)}
    owners: set[Any] = {*stock, *(sys.modules[cls.__module__] for cls in stock if cls.__module__ in sys.modules)}
    found = {
        f"{owner.__name__}.{name}": value
        for owner in owners
        for name, value in vars(owner).items()
        if _is_custom_function(value) or isinstance(value, functools.partial)
    }
    return [[name, found[name]] for name in sorted(found)]


class ReleasedDigest:
    """Computes the release's digest of a model, and notes what of the model's own code went into it."""

    def __init__(self, model: Any, restless: Collection[Place], earlier: Weights) -> None:
        self._restless, self._weights = restless, Weights(earlier)
        self._told: dict[int, Any] = {}
        self.counted: set[Place] = set()
        """The globals and class members of custom code that count in full."""
        facts = [fact for root in (model, *_foreign_functions(model)) for fact in self._facts(root, ())]
        self._weights.hash_new()
        texts = [release_of(engine_of(model)), *(fact for fact in facts if isinstance(fact, str))]
        hashes = b"".join(fact.hashes for fact in facts if isinstance(fact, Weight))
        self.value = hashlib.sha256(repr(texts).encode() + hashes).hexdigest()

    def _function_members(self, function: Any) -> dict[str, Any]:
        names, scope = source.read(function.__code__).names, function.__globals__
        used = {name: (scope, name) for name in names & scope.keys()}
        for name in list(used):
            if isinstance(module := scope[name], types.ModuleType) and _is_custom(module.__name__):
                used |= {f"{name}.{each}": (vars(module), each) for each in names & vars(module).keys()}
        members = {}
        for label, (owner, name) in used.items():
            value = owner[name]
            is_whole = isinstance(value, _DATA) or _is_custom_function(value) or dataclasses.is_dataclass(value)
            if not label.endswith("__") and (id(owner), name) not in self._restless:
                members[f"global {label}"] = value if is_whole else _name(value)
                self.counted |= {(id(owner), name)} if is_whole else set()
        return members | {
            "code": source.bytecode_digest(function.__code__),
            "defaults": function.__defaults__,
            "keyword defaults": function.__kwdefaults__,
            "closure": function.__closure__,
            "self": getattr(function, "__self__", None),
        }

    def _class_members(self, cls: type) -> dict[str, Any]:
        members: dict[str, Any] = {"bases": cls.__bases__}
        for name, value in vars(cls).items():
            if isinstance(value, property):
                members[name] = value.fget
            elif isinstance(value, staticmethod | classmethod):
                members[name] = value.__func__
            elif callable(value) or not name.startswith("__"):
                members[name] = value
        self.counted |= {(id(cls), name) for name in members}
        return members

    def _own_members(self, value: Any) -> dict[str, Any]:
        if isinstance(value, type):
            return self._class_members(value) if _is_custom(value.__module__) else {}
        is_mapping = isinstance(value, Mapping)
        if not is_mapping and _is_custom_function(value):
            return self._function_members(value)
        members = {str(key): item for key, item in value.items()} if is_mapping else {}
        if isinstance(value, functools.partial):
            members |= {"func": value.func, "args": value.args, "keywords": value.keywords}
        elif isinstance(value, types.FunctionType):
            members |= {"defaults": value.__defaults__, "closure": value.__closure__}
        elif isinstance(value, types.CellType):
            members |= {"contents": value.cell_contents}
        elif not isinstance(value, types.ModuleType | types.MethodType):
            members |= getattr(value, "__dict__", {})
        return members

    def _members(self, value: Any) -> dict[str, Any]:
        members = self._own_members(value)
        if _is_custom(type(value).__module__):
            members["class"] = type(value)
        elif hides_private_members(value):
            members = {key: each for key, each in members.items() if key[:1] != "_" and key != "no_chunked_prefill"}
        skipped = _IGNORED | {key for key in members if (id(value), key) in self._restless}
        return {key: each for key, each in members.items() if key not in skipped}

    def _facts(self, value: Any, enclosing: tuple[int, ...]) -> Iterator[str | Weight]:
        if isinstance(value, mx.array):
            weight = self._weights.of(value)
            yield from (weight.kind, weight)
        elif isinstance(value, _SCALARS):
            yield repr(value)
        elif isinstance(value, np.ndarray):
            yield numpy_text(value)
        elif isinstance(value, os.PathLike) or id(value) in enclosing:
            yield "skipped"
        elif isinstance(value, list | tuple | set | frozenset):
            yield f"{len(value)} items"
            for item in value if isinstance(value, list | tuple) else sorted(value, key=repr):
                yield from self._facts(item, enclosing)
        elif id(value) in self._told:
            yield _name(value)
        else:
            members = self._members(value)
            if "code" in members or "bases" in members:
                self._told[id(value)] = value  # Code refers to other code by many paths.
            yield f"{_name(value)} {len(members)}"
            for key in sorted(members):
                yield key
                yield from self._facts(members[key], (*enclosing, id(value)))


def hides_private_members(value: Any) -> bool:
    """Returns True for an object whose private members the release left out."""
    return type(value).__module__.startswith("mlx_vlm.")


def released_id(model: Any, digest: str) -> str:
    """Returns the id for a digest. Models with rings, or with recurrent state alone, had it revised."""
    if engine_of(model) != MLX_LM or not hasattr(model, "make_cache"):
        return digest
    layers = list(leaves(model.make_cache()))
    has_rings = any(isinstance(layer, lm.RotatingKVCache) for layer in layers)
    if has_rings or all(isinstance(layer, lm.ArraysCache) for layer in layers):
        return hashlib.sha256(f"{digest} {REVISION}".encode()).hexdigest()
    return digest
