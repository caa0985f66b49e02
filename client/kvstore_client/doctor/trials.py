"""Checks that put caches into a private daemon and get them back, on MLX's default device."""

import itertools
import time
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models import cache as lm

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput, KVStoreError
from kvstore.wire.limits import GIB, MIB
from kvstore.wire.text import format_size
from kvstore_client.client import Client
from kvstore_client.doctor.findings import Doubt
from kvstore_client.engines import check_mlx_lm_for_serving
from kvstore_client.store import ModelStore
from kvstore_client.tensors.layers import Cache, leaves
from kvstore_client.tensors.unfilled import can_fill_in_place

_TOKENS = list(range(1, 301))
_LARGE_TOKENS = list(range(1, 1025))
_LARGE_LAYERS = 16
_LARGE_BYTES = 64 * MIB

FAMILIES: dict[str, Callable[[], Any]] = {
    "Plain": lm.KVCache,
    "Rotating": lambda: lm.RotatingKVCache(128, keep=4),
    "Quantized": lambda: lm.QuantizedKVCache(group_size=64, bits=4),
    "Chunked": lambda: lm.ChunkedKVCache(512),
    "Mamba": lambda: lm.ArraysCache(2),
    "Hybrid": lambda: lm.CacheList(lm.ArraysCache(2), lm.KVCache()),
}


def device() -> str:
    about = mx.device_info()
    text = " ".join(filter(None, (mx.default_device().type.name.upper(), str(about.get("device_name", "")))))
    if not can_fill_in_place():
        raise Doubt(f"{text}; arrays cannot be filled in place here, so restores take a second copy")
    return f"{text}; arrays are filled in place"


def server() -> str:
    try:
        check_mlx_lm_for_serving()
    except InvalidInput as error:
        raise Doubt(str(error)) from None
    return "fits this version of mlx-lm"


def _random(*shape: int, seed: int) -> mx.array:
    return mx.array(np.random.default_rng(seed).standard_normal(shape, np.float32)).astype(mx.bfloat16)


def _step(cache: Cache, rows: mx.array) -> list[mx.array]:
    """Feeds the rows to each layer. Returns what a model would read."""
    read = []
    for layer in leaves(cache):
        if isinstance(layer, lm.ArraysCache):
            read.append(list(layer.cache))
            layer[0], layer[1] = rows[:, 0, -3:], rows.astype(mx.float32).sum(axis=2)
        else:
            read.append(layer.update_and_fetch(rows, -rows))
    flat: Any = tree_flatten(read)
    return [array for _, array in flat if array is not None]


def _get(store: ModelStore, tokens: list[int], tier: str) -> Cache:
    hit = store.get(tokens, allow_full=True)
    if (hit.length, hit.tier) != (len(tokens), tier):
        raise KVStoreError(f"{hit.length} of {len(tokens)} tokens came back from {tier.upper()}: {hit.reason}")
    return list(hit.cache)


def _expect_equal(ours: list[mx.array], wanted: list[mx.array], way: str) -> None:
    """The device compares them, so it is its own view of the memory that counts."""
    if not all(mx.array_equal(a, b).item() for a, b in zip(ours, wanted, strict=True)):
        raise KVStoreError(f"other values came back through {way}")


class Trials:
    def __init__(self, shared: Client, streaming: Client) -> None:
        self._shared, self._streaming = shared, streaming

    def _put(self, store: ModelStore, tokens: list[int], cache: Cache) -> None:
        if problem := store.put(tokens, cache).problem:
            raise KVStoreError(f"the put failed: {problem}")

    def _flush(self) -> None:
        if problem := self._shared.link.flush().problem:
            raise KVStoreError(f"the flush failed: {problem}")

    def _empty_ram(self) -> None:
        self._shared.link.evict(pb.EvictRequest(everything=True, ram_only=True))

    def round_trip(self, family: str) -> str:
        """Each restored cache takes one more token, and must then read as the original does."""
        cache, token = [FAMILIES[family]()], _random(1, 2, 1, 64, seed=1)
        _step(cache, _random(1, 2, len(_TOKENS), 64, seed=0))
        ways = {"shared memory": self._shared.for_id(f"{family} 1"), "streaming": self._streaming.for_id(f"{family} 2")}
        restored = []
        for way, store in ways.items():
            self._put(store, _TOKENS, cache)
            restored.append((way, _get(store, _TOKENS, "ram")))
        if not self._shared.connection.has_shared_memory:
            raise KVStoreError("no shared memory could be set up")
        self._empty_ram()
        restored += [("the SSD", _get(store, _TOKENS, "ssd")) for store in ways.values()]
        wanted = _step(cache, token)
        for way, copy in restored:
            _expect_equal(_step(copy, token), wanted, way)
        return "exact through shared memory, streaming and the SSD"

    def speed(self) -> str:
        store, cache = self._shared.for_id("large"), [lm.KVCache() for _ in range(_LARGE_LAYERS)]
        _step(cache, _random(1, 8, len(_LARGE_TOKENS), 128, seed=2))
        wanted = list(itertools.chain.from_iterable(layer.state[:2] for layer in cache))
        mx.eval(wanted)

        def timed_get(tier: str) -> float:
            started = time.perf_counter()
            restored = _get(store, _LARGE_TOKENS, tier)
            seconds = time.perf_counter() - started
            rows = [
                array[..., : len(_LARGE_TOKENS), :]
                for layer in restored[:: _LARGE_LAYERS - 1]
                for array in layer.state[:2]
            ]
            _expect_equal(rows, [*wanted[:2], *wanted[-2:]], tier.upper())
            return seconds

        started = time.perf_counter()
        self._put(store, _LARGE_TOKENS, cache)
        self._flush()
        times = {"a put and its flush": time.perf_counter() - started}
        times["a restore from RAM"] = min(timed_get("ram") for _ in range(3))
        self._empty_ram()
        times["one from the SSD, whose pages the system may still hold"] = timed_get("ssd")
        speeds = (f"{_LARGE_BYTES / GIB / seconds:.2f} GiB/s for {name}" for name, seconds in times.items())
        return f"on {format_size(_LARGE_BYTES)}: {'; '.join(speeds)}"
