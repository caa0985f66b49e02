"""The quick check, on each call, that a model's code is still what was reached."""

import enum
import operator
import os
import types
from collections.abc import Mapping
from typing import Any

import mlx.core as mx

from kvstore_client.identity.members import WRAPPERS, is_kernel, is_native, members_of
from kvstore_client.identity.reach import Namespace, Reach
from kvstore_client.identity.survey import PLAIN_TYPES, Place, Survey

_PARTS_OF_A_FUNCTION = [operator.attrgetter(name) for name in ("__code__", "__defaults__", "__kwdefaults__")]
_UNCHANGING = (type, types.ModuleType, enum.Enum, mx.Dtype)


def _functions_in(value: Any) -> list[types.FunctionType] | None:
    """Returns the functions in a value that holds nothing else which could change in place. Otherwise None."""
    if type(value) in PLAIN_TYPES or isinstance(value, _UNCHANGING) or is_native(value) or is_kernel(value):
        return []
    if isinstance(value, types.FunctionType):
        if any(not name.startswith("__") for name in vars(value)):
            return None
        parts, found = [part for name, part in members_of(value).items() if name != "code"], [value]
    elif isinstance(value, WRAPPERS):
        parts, found = list(members_of(value).values()), []
    elif isinstance(value, tuple | frozenset):
        parts, found = list(value), []
    else:
        return None
    for part in parts:
        if (inner := _functions_in(part)) is None:
            return None
        found += inner
    return found


class Watch:
    """Remembers what each reached name stood for. Most stand for plain functions, for which `is` tells."""

    def __init__(self, reach: Reach) -> None:
        self._namespaces = [each for each in reach.namespaces.values() if each.members is not os.environ]
        self._names = reach.names
        self._defined = self._defined_now()
        self._sizes = [len(each.members) for each in self._namespaces]
        self._data: dict[Place, Mapping[str, Any]] = {}
        """The names whose values have to be walked, each with its namespace."""
        self._fixed: list[tuple[Namespace, list[str]]] = []
        self._functions: dict[types.FunctionType, Place] = {}
        for namespace in reach.namespaces.values():
            names = namespace.wanted if namespace.members is os.environ else namespace.seen
            self._add(namespace, [name for name in sorted(names) if not reach.leaves_out(namespace, name)])
        self._values = self._values_now()

    def _add(self, namespace: Namespace, names: list[str]) -> None:
        members, fixed = namespace.members, []
        for name in names:
            functions = _functions_in(members.get(name)) if name in namespace.records else []
            if functions is None or members is os.environ:
                self._data[namespace.id, name] = members
            else:
                fixed.append(name)
                self._functions |= dict.fromkeys(functions, (namespace.id, name))
        if fixed:
            self._fixed.append((namespace, fixed))

    def _values_now(self) -> list[Any]:
        values: list[Any] = []
        for namespace, names in self._fixed:
            values += map(namespace.members.get, names)
        for part in _PARTS_OF_A_FUNCTION:
            values += map(part, self._functions)
        return values

    def _defined_now(self) -> list[set[str]]:
        """Returns, for each namespace, the members that might count if the code were followed again."""
        return [
            set(each.members) - {"__slotnames__"}  # `copy` adds that to a class.
            if each.cls
            else (each.wanted & each.members.keys()) | (self._names & each.members.keys() if each.is_open else set())
            for each in self._namespaces
        ]

    def record_data(self, survey: Survey) -> dict[Place, Any]:
        """Walks the globals and class members that can change in place, and returns their records."""
        return {place: survey.record(members.get(place[1])) for place, members in self._data.items()}

    def has_new_names(self) -> bool:
        """Returns True if a name that the code uses has been defined or deleted, as for a method that overrides."""
        sizes = [len(each.members) for each in self._namespaces]
        if sizes != self._sizes and self._defined_now() != self._defined:
            return True
        self._sizes = sizes
        return False

    def rebound(self) -> set[Place]:
        """Returns the names that stand for something else now."""
        now = self._values_now()
        if all(map(operator.is_, now, self._values)):
            return set()
        places = [(namespace.id, name) for namespace, names in self._fixed for name in names]
        places += list(self._functions.values()) * len(_PARTS_OF_A_FUNCTION)
        return {place for place, new, old in zip(places, now, self._values, strict=True) if new is not old}
