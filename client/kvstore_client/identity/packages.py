"""Whose code is followed into its source, and what stands for the code that is not."""

import base64
import functools
import hashlib
import importlib.metadata
import importlib.util
import sys
from pathlib import Path

import mlx.core as mx
import xxhash

_STOCK = frozenset({"mlx", "mlx_lm", "mlx_vlm", "mlx_audio"})
# These are large and partly compiled, and a model's own arithmetic is not in them.
_LIBRARIES = frozenset({"numpy", "scipy", "torch", "transformers", "tokenizers", "huggingface_hub", "PIL", "cv2"})
# Our own steps are meant to give the rows that the engine's would. A release that mends them retires the old rows.
_UNCOUNTED = sys.stdlib_module_names | {"kvstore", "kvstore_client", "nanobind"}  # The last has MLX's native types.
_LARGE_PACKAGE_BYTES = 100_000


def package_of(module: str | None) -> str:
    """Returns the top-level package of a module's name."""
    return str(module).partition(".")[0]


def is_stock(module: str | None) -> bool:
    """Returns True for a module of MLX, of an engine, or of mlx-audio, which mlx-vlm uses."""
    return package_of(module) in _STOCK


def _installed_sources(package: str) -> list[Path]:
    """Returns the Python files of a package, without importing it. There are none unless an installer put it there."""
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):  # A script, or a module that a program made.
        return []
    places = [Path(each) for each in spec.submodule_search_locations or [spec.origin or ""]] if spec else []
    installed = [each for each in places if each.parent.name in ("site-packages", "dist-packages")]
    return [path for each in installed for path in (sorted(each.rglob("*.py")) if each.is_dir() else [each])]


@functools.cache
def _hash_of_library(package: str) -> str:
    """Returns a hash of a large installed package that does not use MLX, such as pandas. It is empty for any other.

    A patch may log or draw through one, and following that takes many seconds.
    """
    total, size = xxhash.xxh3_128(), 0
    for path in filter(Path.is_file, [] if package in _STOCK else _installed_sources(package)):
        text = path.read_bytes()
        if b"import mlx" in text or b"from mlx" in text:
            return ""
        total.update(text)
        size += len(text)
    return total.hexdigest() if size > _LARGE_PACKAGE_BYTES else ""


@functools.cache
def is_followed(module: str | None) -> bool:
    """Returns True if the module's Python code counts by its source."""
    package = package_of(module)
    return not (package in _UNCOUNTED or package in _LIBRARIES or _hash_of_library(package))


def is_custom(module: str | None) -> bool:
    """Returns True for a module of the user's, such as a `model_file` or a patch."""
    return is_followed(module) and not is_stock(module)


@functools.cache
def version_behind(module: str) -> str:
    """Returns what stands for a module's code where that is compiled or not followed. It is empty for Python's own."""
    package = package_of(module)
    if package in _UNCOUNTED:
        return ""
    if package == "mlx":
        return str(mx.__version__)  # type: ignore[attr-defined]
    if package in _LIBRARIES:
        return str(getattr(sys.modules.get(package), "__version__", ""))
    if library := _hash_of_library(package):
        return library
    # An extension of the user's may be rebuilt under one version.
    while module and not getattr(sys.modules.get(module), "__file__", None):
        module = module.rpartition(".")[0]
    return _hash_of(Path(str(sys.modules[module].__file__))) if module else ""


def release_of(engine: str) -> str:
    """Returns the engine's name and version, such as "mlx-lm 0.32.2"."""
    return f"{engine.replace('_', '-')} {sys.modules[engine].__version__}"


def libraries_under(engine: str) -> str:
    """Returns the versions of which a change is an upgrade: the engine's, MLX's and NumPy's."""
    return f"{release_of(engine)}, mlx {version_behind('mlx')}, numpy {version_behind('numpy')}"


def _hash_of(path: Path) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(path.read_bytes()).digest()).rstrip(b"=").decode()


def hash_of_file(path: str | None) -> str:
    """Returns a hash of a module's file. It is empty if there is none, as in a REPL."""
    return _hash_of(Path(path)) if path and Path(path).is_file() else ""


@functools.cache
def _installed_hashes(package: str) -> dict[str, str]:
    """Returns the hash that the installer recorded for each file, by its path."""
    files = importlib.metadata.files(package.replace("_", "-")) or ()
    return {str(file.locate()): file.hash.value for file in files if file.hash}


def is_unedited(package: str, path: str) -> bool:
    """Returns True if one of a package's files is as the installer wrote it."""
    return Path(path).is_file() and _installed_hashes(package).get(path) == _hash_of(Path(path))


@functools.cache
def release_with_edits(engine: str) -> str:
    """Returns the engine's release, with a digest of the files that are not as they were installed."""
    folder = Path(str(sys.modules[engine].__file__)).parent
    edited = [path for path in sorted(folder.rglob("*.py")) if not is_unedited(engine, str(path))]
    edits = [(path.relative_to(folder).as_posix(), _hash_of(path)) for path in edited]
    return f"{release_of(engine)} {hashlib.sha256(repr(edits).encode()).hexdigest()}"
