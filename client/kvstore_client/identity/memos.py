"""Changes of which this process keeps a trace that no digest can see.

`mx.compile` and `functools.cache` keep what a function gave when it was first called. If what it calls has since
been patched, or a patch undone, it may run either version. Nor is it known what a file held when such a function
read it. A Metal kernel that replaces another looks just like it. A model that reaches such a function or kernel
shares no rows with any other process.
"""

import threading
import types
import uuid
import weakref
from typing import Any

import mlx.core as mx

from kvstore_client.identity import source
from kvstore_client.identity.members import MEMOIZED, TRANSFORMED, members_of
from kvstore_client.identity.packages import is_custom
from kvstore_client.identity.reach import Reach
from kvstore_client.identity.survey import Place

_THIS_PROCESS = uuid.uuid4().hex
_READS_A_FILE = frozenset({"fromfile", "load", "load_file", "loadtxt", "read", "read_bytes", "read_text", "safe_open"})
_lock = threading.Lock()
_called: "weakref.WeakKeyDictionary[types.FunctionType, set[frozenset[tuple[Place, str]]]]" = (
    weakref.WeakKeyDictionary()
)
"""By memoized function: each version that has been seen of what it calls."""
_kernels: dict[Place, list[Any]] = {}
"""By global: each kernel that has been seen in it. They are kept, so that their ids stay their own."""


def _function_in(value: Any) -> types.FunctionType | None:
    if isinstance(value, TRANSFORMED):
        return next(filter(None, map(_function_in, members_of(value)["held"])), None)
    if isinstance(value, MEMOIZED):
        return _function_in(value.__wrapped__)  # type: ignore[attr-defined]
    return value if isinstance(value, types.FunctionType) else None


def _calls(function: types.FunctionType, reach: Reach, digests: dict[str, str]) -> frozenset[tuple[Place, str]]:
    """Returns the digest of each global that a function names, directly or through others."""
    found: dict[Place, str] = {}
    functions = [function]
    for each in functions:
        names = source.read(each.__code__).names
        owners = [id(each.__globals__), id(mx.array)]
        for namespace in filter(None, map(reach.namespaces.get, owners)):
            for name in names & namespace.records.keys():
                value = namespace.members.get(name)
                if isinstance(value, types.ModuleType) and id(vars(value)) not in owners:
                    owners.append(id(vars(value)))
                if (inner := _function_in(value)) and inner not in functions:
                    functions.append(inner)
                found[namespace.id, name] = digests[f"{namespace.label}.{name}"]
    return frozenset(found.items())


def _reads_a_file(function: types.FunctionType) -> bool:
    is_the_users = is_custom(function.__globals__.get("__name__"))
    return is_the_users and not _READS_A_FILE.isdisjoint(source.read(function.__code__).names)


def doubts(reach: Reach, digests: dict[str, str]) -> dict[str, str]:
    """Returns a mark of this process for each memoized function or kernel that has changed under it, by name."""
    found = {}
    with _lock:
        for namespace in reach.namespaces.values():
            for name in namespace.records:
                value = namespace.members.get(name)
                if isinstance(value, TRANSFORMED | MEMOIZED) and (function := _function_in(value)):
                    versions = _called.setdefault(function, set())
                    versions.add(_calls(function, reach, digests))
                    if len(versions) > 1 or _reads_a_file(function):
                        found[f"what {namespace.label}.{name} remembers"] = f"{_THIS_PROCESS} {id(function)}"
        for place, kernels in reach.kernels.items():
            seen, numbers = _kernels.setdefault(place, [kernels]), list(map(id, kernels))
            if numbers != list(map(id, seen[0])):
                seen.append(kernels)
                found[f"the kernel {place[1]}"] = f"{_THIS_PROCESS} {numbers}"
    return found
