"""What to call a model that its user has not named. A loaded model does not know where it came from."""

import os
import re
from typing import Any

import mlx.nn as nn

from kvstore.wire.limits import MAX_TEXT_CHARS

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


def name_of_folder(folder: str) -> str:
    """Returns what a person would have given to load the folder: its repository, if it was downloaded."""
    found = _IN_THE_HUB_CACHE.search(folder)
    return found[1].replace("--", "/") if found else folder
