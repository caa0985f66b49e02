"""The client of kvstored. Start with `Client`; docs/api.md describes the rest."""

import importlib
from typing import TYPE_CHECKING, Any

from kvstore.wire.errors import InvalidInput, KVStoreError, Unavailable

if TYPE_CHECKING:
    from kvstore_client.adapters.prompt_cache import StorePromptCache
    from kvstore_client.client import Client
    from kvstore_client.codecs import AttributeCodec, Codec, register_codec
    from kvstore_client.codecs.classes import BatchQuantizedKVCache, ShortRotatingKVCache
    from kvstore_client.models.mlx_lm import make_batchable
    from kvstore_client.results import Evicted, Hit, Match, Reason, Saved
    from kvstore_client.store import ModelStore
    from kvstore_client.tokens import Image, with_images

__all__ = [
    "AttributeCodec",
    "BatchQuantizedKVCache",
    "Client",
    "Codec",
    "Evicted",
    "Hit",
    "Image",
    "InvalidInput",
    "KVStoreError",
    "Match",
    "ModelStore",
    "Reason",
    "Saved",
    "ShortRotatingKVCache",
    "StorePromptCache",
    "Unavailable",
    "make_batchable",
    "register_codec",
    "with_images",
]

# Loaded on first use, so that the command line starts without MLX.
_MODULES = {
    "codecs.classes": ("BatchQuantizedKVCache", "ShortRotatingKVCache"),
    "models.mlx_lm": ("make_batchable",),
    "client": ("Client",),
    "codecs": ("AttributeCodec", "Codec", "register_codec"),
    "adapters.prompt_cache": ("StorePromptCache",),
    "results": ("Evicted", "Hit", "Match", "Reason", "Saved"),
    "store": ("ModelStore",),
    "tokens": ("Image", "with_images"),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
