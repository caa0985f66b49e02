"""What to call a model that its user has not named. A loaded model does not know where it came from."""

import functools
import os
import re
from pathlib import Path
from typing import Any

import mlx.nn as nn
import xxhash

from kvstore.wire.limits import MAX_TEXT_CHARS

_VOCABULARY_FILES = ("tokenizer.json", "*.model", "*.tiktoken", "vocab.*", "merges.txt")
_IN_THE_HUB_CACHE = re.compile(r"/models--([^/]+)/snapshots/[^/]+$")


def _num_weights(module: Any) -> int:
    """Of the module itself. A quantized matrix packs several into each of its items."""
    weight = module.get("weight")
    if "scales" in module and weight is not None and hasattr(module, "bits"):
        return int(weight.size * weight.dtype.size * 8 // module.bits)
    return sum(value.size for value in module.values() if hasattr(value, "dtype"))


def guess_name(model: nn.Module) -> str:
    """Returns a name from the model's type, size and bits, such as llama-135M or qwen3-8.2B-4bit."""
    described = model if hasattr(model, "model_type") else getattr(model, "config", None)
    modules = model.modules()
    count = sum(map(_num_weights, modules))
    size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M" if count >= 1e6 else f"{count / 1e3:.0f}K"
    bits = min((module.bits for module in modules if "scales" in module and hasattr(module, "bits")), default=None)
    return f"{getattr(described, 'model_type', type(model).__name__)}-{size}{f'-{bits}bit' if bits else ''}"


def folder_of(tokenizer: Any) -> str:
    """Returns where the tokenizer was loaded from, or an empty string if it does not say."""
    place = str(getattr(tokenizer, "name_or_path", ""))
    place = os.path.abspath(place) if os.path.isdir(place) else place
    return place if place.isprintable() and len(place) < MAX_TEXT_CHARS // 2 else ""


@functools.lru_cache(maxsize=16)
def digest_of_tokenizer(folder: str) -> str:
    """Returns a hash of the files that give a tokenizer its vocabulary, or an empty string if they cannot be read."""
    paths = [path for pattern in _VOCABULARY_FILES for path in sorted(Path(folder).glob(pattern))] if folder else []
    try:
        return xxhash.xxh3_128_hexdigest(b"".join(path.read_bytes() for path in paths)) if paths else ""
    except OSError:
        return ""


def name_of_folder(folder: str) -> str:
    """Returns what a person would have given to load the folder: its repository, if it was downloaded."""
    found = _IN_THE_HUB_CACHE.search(folder)
    return found[1].replace("--", "/") if found else folder
