"""What an object of each kind consists of, as far as that can change what a model computes."""

import contextvars
import functools
import gc
import io
import logging
import os
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import xxhash

from kvstore_client.identity.packages import is_followed, is_stock, package_of

TRANSFORMED: type = type(mx.vmap(lambda x: x))
"""The type of what `mx.compile`, `mx.vmap` and the like return."""
MEMOIZED: type = type(functools.cache(lambda: None))
WRAPPERS = (TRANSFORMED, MEMOIZED, mx.custom_function, property, staticmethod, classmethod, functools.cached_property)

_SAMPLES, _SAMPLE_BYTES = 16, 4096


def is_native(value: Any) -> bool:
    """Returns True for a function in machine code that has a name, such as `mx.add`."""
    if isinstance(value, (types.FunctionType, types.MethodType, type, *WRAPPERS)) or not callable(value):
        return False
    is_bound = not isinstance(getattr(value, "__self__", None), types.NoneType | types.ModuleType | type)
    return not is_bound and not _is_callable_object(value) and bool(getattr(value, "__name__", ""))


def _is_callable_object(value: Any) -> bool:
    """Returns True for an object that Python code makes callable."""
    return isinstance(value, functools.partial) or isinstance(type(value).__call__, types.FunctionType)


def is_kernel(value: Any) -> bool:
    """Returns True for a function that MLX made at run time and that shows nothing of itself: a Metal kernel."""
    return type(value).__name__ == "nb_func" and not value.__name__


def is_opaque(value: Any) -> bool:
    """Returns True for something that can be called, and of which nothing says what it does."""
    is_understood = isinstance(value, (types.MethodType, types.BuiltinMethodType, weakref.ref, *WRAPPERS))
    return callable(value) and not (is_understood or _is_callable_object(value))


def is_bystander(value: Any) -> bool:
    """Returns True for an object that counts by its type alone, since it has no part in the arithmetic."""
    cls = type(value)
    is_ours = package_of(cls.__module__) in ("kvstore", "kvstore_client")
    prepares_input = ("Tokenizer" in cls.__name__ or "Processor" in cls.__name__) and hasattr(value, "decode")
    return is_ours or prepares_input or isinstance(value, logging.Logger | io.IOBase)


@functools.lru_cache(maxsize=1024)
def _sampled(path: str, stamp: tuple[int, ...]) -> str:
    with open(path, "rb") as file:
        parts = [os.pread(file.fileno(), _SAMPLE_BYTES, stamp[0] * index // _SAMPLES) for index in range(_SAMPLES)]
    return f"file {stamp} {xxhash.xxh3_128_hexdigest(b''.join(parts))}"


def file_stamp(path: str | os.PathLike[str]) -> str:
    """Returns what stands for weights that stay on disk, which are too large to read at each start.

    A tool can set a file's time of modification, but not its inode or the time at which that last changed.
    """
    try:
        stat = os.stat(path)
        return _sampled(os.fspath(path), (stat.st_size, stat.st_mtime_ns, stat.st_ino, stat.st_ctime_ns))
    except OSError:
        return f"missing file {os.urandom(16).hex()}"  # The model may still have it open.


def keeps_experts_on_disk(attributes: Mapping[str, Any]) -> bool:
    """Returns True for the attributes of mlx-vlm's `ExpertStore`."""
    return "_paths" in attributes and "num_experts" in attributes


def _default(value: Any, module: str | None) -> Any:
    """Models share a layer that is a default of the engine's, so loading any of them changes its training mode."""
    return type(value) if isinstance(value, nn.Module) and is_stock(module) else value


def _function_members(function: types.FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    members: dict[str, Any] = {f"closure {name}": cell for name, cell in cells if name != "__class__"}
    if not is_followed(module := function.__globals__.get("__name__")):
        return members | {"name": f"{package_of(module)}.{function.__code__.co_name}"}
    members |= {f"default {name}": _default(value, module) for name, value in (function.__kwdefaults__ or {}).items()}
    defaults = function.__defaults__ and tuple(_default(value, module) for value in function.__defaults__)
    members |= {name: value for name, value in vars(function).items() if not name.startswith("__")}
    return members | {"code": function.__code__, "module": module, "defaults": defaults}


def _wrapped(wrapper: Any) -> dict[str, Any]:
    if isinstance(wrapper, property):
        return {"get": wrapper.fget, "set": wrapper.fset}
    if isinstance(wrapper, TRANSFORMED | mx.custom_function):  # Only the garbage collector is told what these hold.
        return {"held": tuple(each for each in gc.get_referents(wrapper) if each is not type(wrapper))}
    return {"function": wrapper.func if isinstance(wrapper, functools.cached_property) else wrapper.__wrapped__}


@functools.lru_cache(maxsize=1024)
def _slots(cls: type) -> list[str]:
    slotted = (vars(base) for base in cls.__mro__ if "__slots__" in vars(base))
    return [name for each in slotted for name, member in each.items() if isinstance(member, types.MemberDescriptorType)]


def _attributes(value: Any) -> dict[str, Any]:
    cls: type = type(value)
    found = {**{name: getattr(value, name, None) for name in _slots(cls)}, **getattr(value, "__dict__", {})}
    if keeps_experts_on_disk(found):  # The rest is its cache of them.
        return {"files": [file_stamp(path) for _, path in sorted(found["_paths"].items())]}
    return found


def members_of(value: Any) -> dict[str, Any]:
    """Returns the parts of a function, a wrapper, a container or an instance, by name."""
    if type(value) is types.FunctionType:
        return _function_members(value)
    if isinstance(value, WRAPPERS):
        return _wrapped(value)
    if isinstance(value, types.CellType):
        return {"contents": value.cell_contents} if value != types.CellType() else {}
    if isinstance(value, types.MethodType):
        return {"function": value.__func__, "self": value.__self__}
    if isinstance(value, types.BuiltinMethodType):
        return {"name": value.__name__, "self": value.__self__}
    if isinstance(value, weakref.ref):
        return {"target": value()}
    if isinstance(value, contextvars.ContextVar):
        return {"value": value.get(None)}
    if value is os.environ or is_bystander(value):
        return {}
    members = _attributes(value)
    if isinstance(value, functools.partial | functools.partialmethod):
        members |= {"func": value.func, "args": value.args, "keywords": value.keywords}
    elif isinstance(value, Mapping):
        members |= {key if type(key) is str else f"key {key!r}": item for key, item in value.items()}
        if isinstance(value, defaultdict):
            members["default factory"] = value.default_factory
    elif isinstance(value, list | tuple | deque):
        members["items"] = list(value)
    return members
