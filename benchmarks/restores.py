"""Hits from RAM and from SSD, beside the peers."""

import contextlib
import functools

import mlx.core as mx
from mlx_lm.models import cache as lm

from common import (
    GIB,
    MIB,
    WARM_POOL_BYTES,
    build,
    digest,
    drop_page_cache,
    getter,
    interleave,
    noise_rows,
    real_rows,
    restoring,
    table,
    tokens_for,
)
from harness import Daemon, python
from kvstore.wire.text import format_size
from peers import VlmDiskCache, memcpy


def _ram_hits(layout, size, pools):
    cache, length = build(layout, size)
    tokens, size = tokens_for(length), sum(layer.nbytes for layer in cache)
    with Daemon("--budget", "6G", "--disk-budget", "0") as daemon, contextlib.ExitStack() as stack:
        store, file = daemon.store(), str(daemon.folder / "cache.safetensors")
        assert store.put(tokens, cache)
        contenders = {"kvstore": restoring(getter(store, tokens, "ram"), cache)}
        if size <= 2 * GIB:  # Beyond that, their copies do not fit the machine beside ours.
            lm.save_prompt_cache(file, cache)
            contenders["load_prompt_cache"] = restoring(lambda: lm.load_prompt_cache(file), cache)
            if layout == "plain" and length >= 256:  # It stores whole blocks of plain caches.
                vlm = stack.enter_context(contextlib.closing(VlmDiskCache(daemon.folder / "vlm", tokens, cache)))
                contenders["mlx-vlm"] = restoring(vlm.restore, cache)
        contenders["memcpy"] = memcpy(size) if size <= 2 * GIB else None
        for pool, limit in pools.items():
            mx.clear_cache()
            mx.set_cache_limit(limit)
            yield pool, size, interleave({name: run for name, run in contenders.items() if run})
    mx.clear_cache()


def ram():
    warm, rows = {"warm": WARM_POOL_BYTES}, []
    cases = [("plain", size) for size in (GIB, 16 * MIB, 32 * MIB, 128 * MIB, 4 * GIB)]
    cases += [(layout, size) for layout in ("4-bit", "window", "hybrid") for size in (GIB, 16 * MIB)]
    for layout, nominal in cases:
        pools = {"empty": 0} | warm if (layout, nominal) == ("plain", GIB) else warm
        for pool, size, times in _ram_hits(layout, nominal, pools):
            ours = times["kvstore"].median
            peers = [
                f"{times[name]}, {times[name].median / ours:.2f}x" if name in times else "-"
                for name in ("mlx-vlm", "load_prompt_cache", "memcpy")
            ]
            rows.append([layout, format_size(size), pool, times["kvstore"], f"{ours * 1e3 * GIB / size:.0f}", *peers])
    header = ["Layout", "Size", "Pool", "kvstore", "ms per GiB", "mlx-vlm", "load_prompt_cache", "memcpy"]
    table("RAM hit, in ms; and each peer's time over ours", header, rows)


FIRST_HIT = """
import sys, time
sys.path.insert(0, "benchmarks")
from common import *
from kvstore_client import Client
from peers import VlmDiskCache, apc
who, where, length, pause = sys.argv[1], sys.argv[2], int(sys.argv[3]), float(sys.argv[4])
if who != "kvstore":
    apc()
mx.set_cache_limit(WARM_POOL_BYTES)
if sys.argv[5] == "warm":
    mx.eval([mx.zeros((1, HEADS, rows, WIDTH), mx.bfloat16) for rows in [length + 256] * 2 * LAYERS])
tokens = tokens_for(length)
time.sleep(4 - pause)  # Memory that was freed a moment ago is quicker to touch, which would favour some turns.
if who == "kvstore":
    restore = getter(Client(where).for_id("model"), tokens, "ram" if pause else "ssd")
else:
    restore = VlmDiskCache(where, tokens).restore
time.sleep(pause)
seconds, cache = timed(lambda: append_one(restore()))
print(seconds, digest(cache, length))
"""


def _first_hits(source):
    """Each in a new process, after a restart of the daemon."""
    cache, length = build("plain", GIB, source)
    tokens, expected = tokens_for(length), digest(cache, length)
    with Daemon("--budget", "4G", "--disk-budget", "100G") as daemon:
        assert daemon.store().put(tokens, cache)
        VlmDiskCache(daemon.folder / "vlm", tokens, cache).close()

        def first_hit(who, pause, pool):
            daemon.restart()  # Pages that it maps cannot be dropped.
            drop_page_cache(daemon.folder)
            where = daemon.address if who == "kvstore" else daemon.folder / "vlm"
            with python(FIRST_HIT, who, where, length, pause, pool) as worker:
                seconds, restored = worker.stdout.readline().split()
            assert restored == expected
            return float(seconds)

        for pool in ("empty", "warm"):
            ways = [("mlx-vlm", 0), ("kvstore", 0), ("kvstore", 4)]
            contenders = {way: functools.partial(first_hit, *way, pool) for way in ways}
            yield pool, interleave(contenders, rounds=3, warmups=0).values()


def ssd():
    rows = []
    for stored, source in (("raw", noise_rows), ("compressed", real_rows)):
        for pool, (peer, *ours) in _first_hits(source):
            rows.append([stored, pool, peer, *(f"{times}, {times.median / peer.median:.2f}x" for times in ours)])
    header = ["Blocks", "Pool", "mlx-vlm", "kvstore", "kvstore, opened 4 s before"]
    table("First hit of 1 GiB in a new daemon and worker, in ms; and our time over mlx-vlm's", header, rows)


# Layers; then heads and width of the keys, and of the values.
