"""One walk over all that can be reached from a model: its arrays, its settings and its own code."""

import dataclasses
import enum
import functools
import hashlib
import os
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import xxhash

from kvstore_client.identity import code
from kvstore_client.identity.weights import Weight, Weights

Place = tuple[int, str]
"""The id of an object, and the name of one of its members."""

# Where a model came from, and whether it is being trained, do not change what it computes.
_IGNORED = frozenset({"_no_grad", "_training", "_name_or_path", "name_or_path", "model_path", "transformers_version"})
_PLAIN_TYPES = frozenset({type(None), bool, int, float, str, bytes})
_SCALARS = (bool, int, float, str, bytes, enum.Enum, mx.Dtype, np.generic)
_DATA = (*_SCALARS, type(None), mx.array, np.ndarray, list, tuple, set, frozenset, dict, functools.partial)


class _Text(NamedTuple):
    """A value that a line of text stands for."""

    text: str


class _Items(NamedTuple):
    values: list[Any]


class _Reference(NamedTuple):
    """To an object of the survey."""

    id: int


class _Object(NamedTuple):
    name: str
    members: dict[str, Any]
    """Each is a plain value, a Weight, or one of the three above."""


def _name(value: Any) -> str:
    is_named = not isinstance(value, nn.Module) and callable(value) and hasattr(value, "__qualname__")
    thing = value if is_named else type(value)
    return f"{getattr(thing, '__module__', '')}.{thing.__qualname__}"


def _is_part_of_the_computation(value: Any) -> bool:
    """Of the globals that code names, these count in full. A logger or a tokenizer counts by its type alone."""
    is_code = isinstance(value, type) or code.is_custom_function(value)
    return is_code or isinstance(value, (*_DATA, nn.Module)) or dataclasses.is_dataclass(value)


def _function_members(function: Any) -> dict[str, Any]:
    names = code.names_used(function.__code__)
    used = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for name, module in list(used.items()):
        if isinstance(module, types.ModuleType) and code.is_custom_module(module):
            used |= {f"{name}.{each}": value for each, value in vars(module).items() if each in names}
    members = {
        f"global {name}": value if _is_part_of_the_computation(value) else _name(value)
        for name, value in used.items()
        if not name.endswith("__")  # Such as __file__.
    }
    return members | {
        "code": code.fingerprint(function.__code__),
        "defaults": function.__defaults__,
        "keyword defaults": function.__kwdefaults__,
        "closure": function.__closure__,
        "self": getattr(function, "__self__", None),
    }


def _class_members(cls: type) -> dict[str, Any]:
    members: dict[str, Any] = {"bases": cls.__bases__}
    for name, value in vars(cls).items():
        if isinstance(value, property):
            members[name] = value.fget
        elif isinstance(value, staticmethod | classmethod):
            members[name] = value.__func__
        elif callable(value) or not name.startswith("__"):
            members[name] = value
    return members


def _without_scratch(members: dict[str, Any]) -> dict[str, Any]:
    """mlx-vlm's models keep the last prompt's positions, and what they derive from their config, in private members."""
    kept = {key: value for key, value in members.items() if not key.startswith("_") and key != "no_chunked_prefill"}
    if "_paths" in members and "num_experts" in members:  # Experts that stay on disk are too large to read.
        stats = (os.stat(path) for _, path in sorted(members["_paths"].items()))
        kept["files"] = [(each.st_size, each.st_mtime_ns) for each in stats]
    return kept


def _members(value: Any) -> dict[str, Any]:
    if isinstance(value, type):
        return _class_members(value) if code.is_custom_class(value) else {}
    is_mapping = isinstance(value, dict | Mapping)
    if not is_mapping and code.is_custom_function(value):
        return _function_members(value)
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


class Survey:
    """Records a model's arrays, settings and custom code at one moment. It keeps none of the model alive.

    Comparing two surveys is quick, and an array is read only if an `earlier` survey did not have it.
    """

    def __init__(
        self, model: Any, patches: Mapping[str, Any], skipped: Collection[Place] = (), earlier: "Survey | None" = None
    ) -> None:
        self._skipped = skipped
        self._weights: Weights = Weights(earlier._weights if earlier else None)
        self._objects: dict[int, _Object] = {}
        self._visited: list[Any] = []  # Held during the walk, so that no id is used twice.
        self._roots = [self._record(model), *(self._record([name, patches[name]]) for name in sorted(patches))]
        self._weights.hash_new()
        self._visited.clear()

    def _record(self, value: Any) -> Any:
        if type(value) in _PLAIN_TYPES:
            return value
        if isinstance(value, mx.array):
            return self._weights.of(value)
        if isinstance(value, nn.Module):  # The usual case, before the slower tests.
            return self._record_object(value)
        if isinstance(value, _SCALARS):
            return _Text(repr(value))
        if isinstance(value, np.ndarray):
            return _Text(f"numpy {value.dtype}{value.shape} {xxhash.xxh3_128_hexdigest(value.tobytes())}")
        if isinstance(value, os.PathLike):
            return _Text("skipped")
        if isinstance(value, list | tuple):
            return _Items([self._record(item) for item in value])
        if isinstance(value, set | frozenset):
            return _Items([self._record(item) for item in sorted(value, key=repr)])
        return self._record_object(value)

    def _record_object(self, value: Any) -> _Reference:
        number = id(value)
        if number not in self._objects:
            self._visited.append(value)
            members: dict[str, Any] = {}
            self._objects[number] = _Object(_name(value), members)
            found = {**value, **vars(value)} if isinstance(value, nn.Module) else _members(value)
            if code.is_custom_class(type(value)):
                found["class"] = type(value)
            elif type(value).__module__.startswith("mlx_vlm."):
                found = _without_scratch(found)
            for key, member in found.items():
                if key not in _IGNORED and not (self._skipped and (number, key) in self._skipped):
                    members[key] = member if type(member) in _PLAIN_TYPES else self._record(member)
        return _Reference(number)

    def is_same_as(self, other: "Survey") -> bool:
        """Returns True if both surveys found the same objects with the same members.

        If not, the digests may still be equal: an object may have been replaced by its like.
        """
        return self._roots == other._roots and self._objects == other._objects

    def differences(self, other: "Survey") -> set[Place]:
        """Returns the members that differ, of the objects that both surveys have."""
        absent = object()
        return {
            (number, key)
            for number in self._objects.keys() & other._objects.keys()
            for mine, theirs in [(self._objects[number].members, other._objects[number].members)]
            for key in mine.keys() | theirs.keys()
            if mine.get(key, absent) != theirs.get(key, absent)
        }

    def _facts(self, value: Any, enclosing: tuple[int, ...], told: set[int]) -> Iterator[str | Weight]:
        """In a fixed order. Changing what this yields for a stock model would lose all that it has stored."""
        if isinstance(value, Weight):
            yield value.kind
            yield value
        elif isinstance(value, _Text):
            yield value.text
        elif isinstance(value, _Items):
            yield f"{len(value.values)} items"
            for item in value.values:
                yield from self._facts(item, enclosing, told)
        elif not isinstance(value, _Reference):
            yield repr(value)
        elif value.id in enclosing:
            yield "skipped"
        elif value.id in told:
            yield self._objects[value.id].name
        else:
            name, members = self._objects[value.id]
            if "code" in members or "bases" in members:
                told.add(value.id)  # Code refers to other code by many paths.
            yield f"{name} {len(members)}"
            for key in sorted(members):
                yield key
                yield from self._facts(members[key], (*enclosing, value.id), told)

    def digest(self, version: str) -> str:
        """Returns the SHA-256, in hex, of the engine's `version` and of all that the survey recorded."""
        told: set[int] = set()
        facts = [fact for root in self._roots for fact in self._facts(root, (), told)]
        total = hashlib.sha256(repr([version, *(fact for fact in facts if isinstance(fact, str))]).encode())
        for fact in facts:
            if isinstance(fact, Weight):
                total.update(fact.hashes)
        return total.hexdigest()
