"""One walk over values: their arrays, their settings, and the functions and classes that they refer to."""

import array
import dataclasses
import enum
import hashlib
import operator
import os
import re
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from decimal import Decimal
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import xxhash

from kvstore_client.identity import source
from kvstore_client.identity.members import file_stamp, is_native, members_of
from kvstore_client.identity.packages import is_followed, package_of
from kvstore_client.identity.weights import Weight, Weights

Place = tuple[int, str]
"""The id of an object or a namespace, and the name of one of its members."""

IGNORED = frozenset({"_no_grad", "_name_or_path", "name_or_path", "model_path", "_model_path", "transformers_version"})
"""Where a model came from, and which of its weights are frozen, do not change what it computes."""
PLAIN_TYPES = frozenset({type(None), bool, int, float, str, bytes})
SCALARS = (bool, int, float, str, bytes, enum.Enum, mx.Dtype, np.generic)
_GETTERS = (operator.attrgetter, operator.itemgetter)
_NUMBERS = (complex, Decimal, range, slice, bytearray, array.array)
_TOLD_BY_REPR = (*SCALARS, *_GETTERS, *_NUMBERS, re.Pattern, np.dtype, mx.Device)


class _Text(NamedTuple):
    """A value that a line of text stands for."""

    text: str


_Object = tuple[type, dict[str, Any]]
"""An object's class, and the record of each of its members."""


def name_of(code: Any) -> str:
    """Returns the full name of a class, a module or a native function."""
    if isinstance(code, types.ModuleType):
        return code.__name__
    module = getattr(code, "__module__", None)
    # The standard library moves things between its private modules.
    return f"{module if is_followed(module) else package_of(module)}.{getattr(code, '__qualname__', code.__name__)}"


def numpy_text(array: Any) -> str:
    """Returns the text that stands for a NumPy array's type, shape and bits."""
    return f"numpy {array.dtype}{array.shape} {xxhash.xxh3_128_hexdigest(array.tobytes())}"


def _foreign_array_text(value: Any) -> str:
    """Returns the text for a library's array, such as PyTorch's, which keeps its numbers in no attribute."""
    try:
        return numpy_text(np.asarray(value))
    except Exception:  # It may be on a GPU, or of a type that NumPy lacks.
        return f"an unreadable array {os.urandom(16).hex()}"


class Survey:
    """Records values as they are at one moment. Once it is finished, it keeps no array or instance alive.

    A record is a plain value, a Weight, a _Text, a list of records, a tuple with the id of one of `objects`, or code.
    Comparing two surveys is quick, and an array is read only if the `earlier` weights did not have it.
    """

    def __init__(
        self,
        skipped: Collection[Place],
        is_scratch: Callable[[type], Callable[[str], bool] | None],
        earlier: Weights | None,
    ) -> None:
        self._skipped, self._is_scratch = skipped, is_scratch
        self.weights: Weights = Weights(earlier)
        self.objects: dict[int, _Object] = {}
        self.met: list[Any] = []
        """Each object, class, module and native function, in order. They are held so that no id is used twice."""

    def record(self, value: Any) -> Any:
        """Walks a value, and returns its record."""
        cls = type(value)
        if cls is mx.array:
            return self.weights.of(value)
        if isinstance(value, nn.Module):
            return self._record_object(value)
        if cls in PLAIN_TYPES or cls is types.CodeType:
            return value
        if cls is list or cls is tuple:  # A subclass may have methods, so it is an object.
            return [item if type(item) in PLAIN_TYPES else self.record(item) for item in value]
        if cls is dict or cls is types.FunctionType or id(value) in self.objects:
            return self._record_object(value)
        return self._record_rarer(value)

    def _record_rarer(self, value: Any) -> Any:
        if isinstance(value, enum.Enum) and is_followed(type(value).__module__):  # It may have methods.
            return [self.record(type(value)), _Text(repr(value))]
        if isinstance(value, _TOLD_BY_REPR):
            return _Text(repr(value))
        if value is dataclasses.MISSING:
            return _Text("missing")
        if package_of(type(value).__module__) == "typing" or isinstance(value, types.UnionType | types.GenericAlias):
            return _Text("an annotation")
        if isinstance(value, np.memmap) and value.filename:
            return _Text(f"{value.dtype}{value.shape} at {value.offset} of {file_stamp(value.filename)}")
        if isinstance(value, np.ndarray):
            return _Text(numpy_text(value))
        if isinstance(value, mx.array):
            return self.weights.of(value)
        if hasattr(type(value), "__array__") and not is_followed(type(value).__module__):
            return _Text(_foreign_array_text(value))
        if isinstance(value, os.PathLike):
            return _Text("a path")
        if isinstance(value, set | frozenset):
            return [self.record(item) for item in sorted(value, key=repr)]
        if isinstance(value, type | types.ModuleType) or is_native(value):
            self.met.append(value)
            return value
        return self._record_object(value)

    def _record_object(self, value: Any) -> tuple[int]:
        """This runs for every layer on every call, so the usual cases come first."""
        number = id(value)
        if number in self.objects:
            return (number,)
        self.met.append(value)
        cls = type(value)
        members = {**value, **vars(value)} if isinstance(value, nn.Module) else members_of(value)
        self.objects[number] = cls, members
        members.pop("_no_grad", None)
        is_scratch = self._is_scratch(cls)
        if is_scratch or self._skipped or not IGNORED.isdisjoint(members):
            for key in list(members):
                if key in IGNORED or (is_scratch and is_scratch(key)) or (number, key) in self._skipped:
                    del members[key]
        for key, member in members.items():
            kind = type(member)
            if kind is mx.array:
                members[key] = self.weights.of(member)
            elif kind not in PLAIN_TYPES:
                members[key] = self._record_object(member) if isinstance(member, nn.Module) else self.record(member)
        return (number,)

    def pass_over(self, layers: Iterable[nn.Module]) -> None:
        """Has the walk stop at these layers, and record nothing of them."""
        self.objects |= {id(layer): (nn.Module, {}) for layer in layers}

    def finish(self) -> None:
        """Hashes the arrays that are new, and lets go of all that it met."""
        self.weights.hash_new()
        self.met.clear()

    def differences(self, other: "Survey") -> set[Place]:
        """Returns the members that differ, of the objects that both surveys have."""
        absent = object()
        return {
            (number, key)
            for number in self.objects.keys() & other.objects.keys()
            for mine, theirs in [(self.objects[number][1], other.objects[number][1])]
            if mine != theirs
            for key in mine.keys() | theirs.keys()
            if mine.get(key, absent) != theirs.get(key, absent)
        }

    def _facts(self, record: Any, told: dict[int, int], label: Callable[[Any], str]) -> Iterator[str]:
        """Yields all that a record says, in a fixed order. Changing this loses all that users have stored."""
        cls = type(record)
        if cls in PLAIN_TYPES:
            yield ascii(record)
        elif cls is Weight:
            yield f"{record.kind} {record.hashes.hex()}"
        elif cls is _Text:
            yield ascii(f"text {record.text}")
        elif cls is list:
            yield f"{len(record)} items"
            for item in record:
                yield from self._facts(item, told, label)
        elif cls is types.CodeType:
            yield source.read(record).digest
        elif cls is not tuple:
            yield label(record)
        elif record[0] in told:
            yield f"object {told[record[0]]} again"
        else:
            told[record[0]] = len(told)
            kind, members = self.objects[record[0]]
            yield f"{label(kind)} with {len(members)} members"
            # A loop may go through a dictionary in its order. That of attributes means nothing.
            is_ordered = issubclass(kind, dict) and not issubclass(kind, nn.Module)
            for key in members if is_ordered else sorted(members, key=str):
                yield ascii(key)
                yield from self._facts(members[key], told, label)

    def digest(self, record: Any, label: Callable[[Any], str]) -> str:
        """Returns the SHA-256, in hex, of a record. `label` names classes, modules and native functions."""
        return hashlib.sha256("\n".join(self._facts(record, {}, label)).encode()).hexdigest()
