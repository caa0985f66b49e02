"""mlx-vlm's caches for one prompt, beside those of its batches."""

from typing import Any

import mlx.core as mx
from mlx_vlm.apc_adapters import merge_cache_entries
from mlx_vlm.models import cache as vlm
from mlx_vlm.turboquant import BatchTurboQuantKVCache, TurboQuantKVCache

from kvstore_client.codecs.registry import has_codec
from kvstore_client.engines import new_cache
from kvstore_client.tensors.layers import Cache, leaves, map_leaves

_ROW_BATCHES = (vlm.BatchKVCache, vlm.BatchQuantizedKVCache, BatchTurboQuantKVCache)
_ROW_CLASSES = (vlm.KVCache, vlm.QuantizedKVCache, TurboQuantKVCache)
# By name, since most are a model's own. The batches of Llama 4's, MiniMax M3's and Qwen 4's give other logits.
_OTHERS_THAT_MERGE = ("PoolingCache", "LatentCache", "DeepseekV41Cache")


def unknown_classes(model: Any) -> list[str]:
    """Returns the names of the model's cache classes that have no codec."""
    return sorted({type(layer).__name__ for layer in leaves(new_cache(model)) if not has_codec(type(layer))})


def single_cache(model: Any, cold: Cache) -> Cache:
    """Returns an empty cache for one prompt, quantized as mlx-vlm's `cold` cache for it is."""
    theirs = leaves(cold)

    def single(usual: Any) -> Any:
        layer = next(theirs)
        if isinstance(layer, vlm.BatchQuantizedKVCache):
            return vlm.QuantizedKVCache(layer.group_size, layer.bits)
        if isinstance(layer, BatchTurboQuantKVCache):
            return TurboQuantKVCache(layer.bits, layer.seed, layer.key_bits, layer.value_bits)
        return usual

    return map_leaves(single, new_cache(model))


def settings_text(cache: Cache) -> str:
    """Returns the settings of a cache that is quantized from its first token, which `generate`'s never is."""
    for layer in leaves(cache):
        if isinstance(layer, vlm.QuantizedKVCache):
            return f"kv_bits={layer.bits} kv_group_size={layer.group_size}"
        if isinstance(layer, TurboQuantKVCache):
            return f"kv_quant_scheme=turboquant kv_key_bits={layer.key_bits:g} kv_value_bits={layer.value_bits:g}"
    return ""


def as_batch_of_one(cache: Cache, cold: Cache, length: int) -> Cache:
    """Returns the cache in the classes of mlx-vlm's `cold` one, which it uses up. Rows are not copied."""
    theirs = leaves(cold)

    def batched(layer: Any) -> Any:
        empty = next(theirs)
        if type(empty) in _ROW_BATCHES and type(layer) in _ROW_CLASSES:
            if layer.keys is not None:
                empty.keys, empty.values, empty._idx, empty.offset = (
                    layer.keys,
                    layer.values,
                    length,
                    mx.array([length]),
                )
            return empty
        return merge_cache_entries([layer], [length]) or layer

    return map_leaves(batched, cache)


def can_merge(layer: Any) -> bool:
    """Returns whether a batch gives this layer back as it took it."""
    if type(layer) is vlm.ArraysCache:
        return all(slot is not None for slot in layer.cache)
    if type(layer).__name__ in _OTHERS_THAT_MERGE:
        return True
    is_ring = type(layer) is vlm.RotatingKVCache and not layer.keep
    return (is_ring or type(layer) in (*_ROW_CLASSES, vlm.RaggedKVCache)) and layer.keys is not None


def drop_projections(cache: Cache) -> None:
    """Empties the last member of each of GLM-5's layers, a copy of its keys and values that speeds up a prefill.

    Short steps and long prompts leave it behind the other members, and the store would refuse such a cache.
    """
    for layer in cache:
        if isinstance(layer, vlm.CacheList):
            copy = layer.caches[-1]
            copy.keys, copy.values, copy.offset = None, None, 0
