"""Which library a model belongs to, and the empty cache that this library gives it."""

import importlib.metadata
import os
import re
import sys
from typing import Any

from kvstore.wire.errors import InvalidInput
from kvstore_client.codecs import load_engine_codecs

MLX_LM, MLX_VLM = "mlx_lm", "mlx_vlm"
MLX_VLM_VERSION = "0.8.6"
"""We lean on private parts of its generation loop, where a change could give wrong answers and no error."""


def check_mlx_lm_for_serving() -> None:
    """Raises InvalidInput if mlx-lm is too old for `serve`, though the rest works with it."""
    version = importlib.metadata.version("mlx-lm")
    if tuple(map(int, re.findall(r"\d+", version)[:3])) < (0, 32, 1):
        raise InvalidInput(f"`serve` needs mlx-lm 0.32.1 or later, and this is {version}: pip install -U mlx-lm")


def check_mlx_vlm() -> None:
    """Raises InvalidInput unless the version of mlx-vlm that we have tested is installed."""
    advice = "install the extra, with `pip install '.[vlm]'` in kvstore's folder"
    try:
        version = importlib.metadata.version("mlx-vlm")
    except importlib.metadata.PackageNotFoundError:
        raise InvalidInput(f"mlx-vlm is not installed: {advice}") from None
    if version != MLX_VLM_VERSION and not os.environ.get("ALLOW_UNTESTED_MLX_VLM"):  # `make test-newest` sets it.
        raise InvalidInput(f"kvstore is written for mlx-vlm {MLX_VLM_VERSION}, and this is {version}: {advice}")


def engine_of(model: Any) -> str:
    """Returns the name of a model's package. A model from a `model_file` goes by the members that mlx-vlm demands."""
    if any(cls.__module__.partition(".")[0] == MLX_VLM for cls in type(model).__mro__):
        return MLX_VLM
    has_its_members = all(hasattr(model, name) for name in ("language_model", "get_input_embeddings", "config"))
    return MLX_VLM if has_its_members and MLX_VLM in sys.modules else MLX_LM


def new_cache(model: Any, max_kv_size: int | None = None) -> list[Any]:
    """Returns the empty cache that the model's library would give it."""
    engine = engine_of(model)
    if engine == MLX_VLM:
        model = getattr(model, "language_model", model)
        load_engine_codecs()
    return list(importlib.import_module(f"{engine}.models.cache").make_prompt_cache(model, max_kv_size))
