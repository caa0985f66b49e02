"""The code that a model runs, where its engine's version does not stand for it."""

import base64
import functools
import hashlib
import importlib.metadata
import sys
import types
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mlx_lm.models.base import BaseModelArgs

_MLX_PACKAGES = frozenset({"mlx", "mlx_lm", "mlx_vlm"})
_STOCK_PACKAGES = sys.stdlib_module_names | _MLX_PACKAGES


@functools.cache
def _is_stock_module(name: str | None) -> bool:
    return str(name).partition(".")[0] in _STOCK_PACKAGES


def is_custom_function(value: Any) -> bool:
    """Returns True for a function from outside the standard library, MLX, mlx-lm and mlx-vlm.

    It goes by where the code was written, since a wrapper often takes the name of what it wraps.

    Methods and the results of `mx.compile` pass for the functions inside them.
    """
    if isinstance(value, type) or not callable(value):
        return False
    scope = getattr(value, "__globals__", None)
    return isinstance(scope, dict) and not _is_stock_module(scope.get("__name__"))


def is_custom_class(cls: type) -> bool:
    """Returns True for a class from outside the standard library, MLX, mlx-lm and mlx-vlm."""
    return not _is_stock_module(cls.__module__)


def is_custom_module(module: types.ModuleType) -> bool:
    """Returns True for a module outside the standard library, MLX, mlx-lm and mlx-vlm."""
    return not _is_stock_module(module.__name__)


def _constant(value: Any) -> str:
    if isinstance(value, types.CodeType):
        return fingerprint(value)
    if isinstance(value, frozenset):  # Its order differs from run to run.
        return repr(sorted(map(repr, value)))
    return repr(value)


@functools.lru_cache(maxsize=4096)
def fingerprint(code: types.CodeType) -> str:
    """Returns a hash of the code's instructions and their constants.

    The file's path, its comments and its layout do not count.
    """
    parts = [code.co_code, code.co_names, code.co_varnames, [_constant(value) for value in code.co_consts]]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@functools.lru_cache(maxsize=4096)
def names_used(code: types.CodeType) -> frozenset[str]:
    """Returns the global and attribute names that the code refers to, nested code included."""
    inner = (names_used(value) for value in code.co_consts if isinstance(value, types.CodeType))
    return frozenset(code.co_names).union(*inner)


def patches(classes: Iterable[type], engine: str) -> dict[str, Any]:
    """Returns the functions patched into these stock classes, the cache classes, or their modules, by name."""
    caches = (value for value in vars(sys.modules[f"{engine}.models.cache"]).values() if isinstance(value, type))
    arguments = [BaseModelArgs] if engine == "mlx_lm" else []
    bases = {base for each in (*classes, *caches, *arguments) for base in each.__mro__}
    stock = [base for base in bases if base.__module__.partition(".")[0] in _MLX_PACKAGES]
    owners: set[Any] = {*stock, *(sys.modules[cls.__module__] for cls in stock if cls.__module__ in sys.modules)}
    return {
        f"{owner.__name__}.{name}": value
        for owner in owners
        for name, value in vars(owner).items()
        if is_custom_function(value) or isinstance(value, functools.partial)
    }


@functools.cache
def version(engine: str) -> str:
    """Returns the engine's name and version, with a digest of any edits.

    The digest covers the files in the engine's models folder that are not as they were installed.
    """
    name, module = engine.replace("_", "-"), sys.modules[engine]
    installed = {str(file): file.hash.value for file in importlib.metadata.files(name) or () if file.hash}
    package = Path(str(module.__file__)).parent
    edited = []
    for path in sorted((package / "models").rglob("*.py")):
        relative = path.relative_to(package.parent).as_posix()
        digest = base64.urlsafe_b64encode(hashlib.sha256(path.read_bytes()).digest()).rstrip(b"=").decode()
        if digest != installed.get(relative):
            edited.append((relative, digest))
    edits = f" {hashlib.sha256(repr(edited).encode()).hexdigest()}" if edited else ""
    return f"{name} {module.__version__}{edits}"
