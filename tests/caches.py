"""Real mlx-lm caches whose rows are a function of their tokens, and what "exact" means for them."""

import mlx.core as mx
import numpy as np
from mlx_lm.models import cache as lm

from kvstore.v1 import kvstore_pb2 as pb


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(3, 120, length).tolist()


def rows(tokens, salt=0, heads=2, width=64, dtype=mx.bfloat16):
    """Each row depends on every token up to its own, as in a model, and differs by head and column."""
    mixed = np.cumsum((np.array(tokens, np.int64) % 9973 + 1) * (np.arange(len(tokens)) % 977 + 1)).astype(np.uint32)
    columns = (np.arange(heads * width, dtype=np.uint32) * 2 + 1).reshape(heads, 1, width)
    noise = (mixed[:, None] + np.uint32(salt * 7919)) * (columns * np.uint32(2654435761))
    noise >>= 20
    return mx.array(np.multiply(noise.view(np.int32), 1 / 16, dtype=np.float32)[None]).astype(dtype)


def feed(cache, tokens, steps=None, start=0, salt=0, **shape):
    """Feeds tokens[start:] in steps of the given sizes; by default in one."""
    for index, layer in enumerate(cache):
        seed = salt * 100 + index * 10
        if isinstance(layer, lm.CacheList):
            feed(layer.caches, tokens, steps, start, seed + 1, **shape)
        elif isinstance(layer, lm.ArraysCache):
            layer[0] = rows(tokens, seed, **shape)[:, :, -1]
            layer[1] = rows(tokens, seed + 1, 3, 40, mx.float32)[:, :, -1]
        else:
            keys, values, at = rows(tokens, seed, **shape), rows(tokens, seed + 1, **shape), start
            for step in steps or [len(tokens) - start]:
                if isinstance(layer, lm.ChunkedKVCache):
                    drop_front(layer)
                layer.update_and_fetch(keys[:, :, at : at + step], values[:, :, at : at + step])
                at += step
    return cache


def drop_front(layer):
    """What llama4 does before each step. mlx-lm 0.31 counts the padding, so take that off first."""
    if layer.keys is not None:
        held = layer.offset - layer.start_position
        layer.keys, layer.values = layer.keys[:, :, :held], layer.values[:, :, :held]
    layer.maybe_trim_front()


def plain(tokens, layers=2, **options):
    return feed([lm.KVCache() for _ in range(layers)], tokens, **options)


def hybrid(tokens, **options):
    return feed([lm.ArraysCache(2), lm.KVCache()], tokens, **options)


def windowed(tokens, size=64, **options):
    return feed([lm.RotatingKVCache(size), lm.KVCache()], tokens, **options)


def quantized(tokens, **options):
    return [layer.to_quantized(group_size=32, bits=4) for layer in plain(tokens, **options)]


def heavy(tokens):
    """4 KiB a token, so 1 MiB a block."""
    return plain(tokens, layers=1, heads=8, width=128)


def noise(length, row_bytes=4096):
    """It does not compress, and is quick to make."""
    layer = lm.KVCache()
    data = np.random.default_rng(length).integers(0, 2**63, (2, 1, 2, length, row_bytes // 32))
    layer.keys, layer.values, layer.offset = mx.array(data[0]), mx.array(data[1]), length
    return [layer]


def with_state(tokens, num_bytes):
    """A hybrid whose checkpoint has that size."""
    state = lm.ArraysCache(1)
    state[0] = mx.array(np.random.default_rng(len(tokens)).integers(0, 2**63, (1, num_bytes // 8)))
    return [state, *plain(tokens, layers=1)]


def bits(array):
    if array is None:
        return None
    raw = memoryview(mx.contiguous(array).reshape(-1).view(mx.uint8)).tobytes() if array.size else b""
    return str(array.dtype), array.shape, raw


def essence(layer, length=None):
    """The class, scalars and live rows of a layer; of a plain one, its first `length` rows."""
    if isinstance(layer, list):
        return [essence(each, length) for each in layer]
    if isinstance(layer, lm.CacheList):
        return type(layer), essence(list(layer.caches), length)
    if isinstance(layer, lm.ArraysCache):
        return type(layer), [bits(array) for array in layer.cache]
    fields = {name: bits(value) if isinstance(value, mx.array) else value for name, value in vars(layer).items()}
    if getattr(layer, "keys", None) is not None:
        fields["offset"] = length or layer.offset
        live = fields["offset"] - getattr(layer, "start_position", 0)
        for name in ("keys", "values"):
            arrays = getattr(layer, name)
            fields[name] = [bits(a[:, :, :live]) for a in ([arrays] if isinstance(arrays, mx.array) else arrays)]
    return type(layer), fields


def assert_same(restored, original, length=None):
    assert restored is not None
    same = essence(restored) == essence(original, length)  # Not in the assert: pytest would diff megabytes.
    assert same


def assert_hit(store, tokens, original, tier=None):
    hit = store.get(tokens, allow_full=True)
    assert hit.length == len(tokens), hit.reason
    assert tier in (None, hit.tier)
    assert_same(hit.cache, original)
    return hit


def reach(store, tokens, make=plain):
    """How much of the prompt comes back; whatever does must be right."""
    hit = store.get(tokens, allow_full=True)
    if hit.length:
        assert_same(hit.cache, make(tokens[: hit.length]))
    return hit.length


def to_ssd(client):
    """Leaves what was put on the SSD alone."""
    assert client.flush()
    client.link.evict(pb.EvictRequest(everything=True, ram_only=True))
