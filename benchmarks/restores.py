"""Hits from RAM and from SSD, beside the peers."""

import contextlib

import mlx.core as mx
from mlx_lm.models import cache as lm

from chart import bar_chart
from common import (
    GIB,
    MIB,
    OUTPUT,
    WARM_POOL_BYTES,
    build,
    drop_page_cache,
    getter,
    interleave,
    noise_rows,
    real_rows,
    restoring,
    table,
    tokens_for,
)
from harness import Daemon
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


def ram(default_pool_bytes):
    warm, rows = {"warm": WARM_POOL_BYTES}, []
    cases = [("plain", size) for size in (GIB, 16 * MIB, 128 * MIB, 4 * GIB)]
    cases += [(layout, size) for layout in ("4-bit", "window", "hybrid") for size in (GIB, 16 * MIB, 4 * GIB)]
    for layout, nominal in cases:
        pools = {"default": default_pool_bytes} | warm if nominal == GIB else warm
        for pool, size, times in _ram_hits(layout, nominal, pools):
            ours = times["kvstore"].median
            peers = [
                f"{times[name]}, {times[name].median / ours:.2f}x" if name in times else "-"
                for name in ("mlx-vlm", "load_prompt_cache", "memcpy")
            ]
            rows.append([layout, format_size(size), pool, times["kvstore"], f"{ours * 1e3 * GIB / size:.0f}", *peers])
            if (layout, nominal, pool) == ("plain", GIB, "warm"):
                bar_chart(OUTPUT / "restore.svg", "Restore 1 GiB of KV and append one token (ms)", times, "kvstore")
    header = ["Layout", "Size", "Pool", "kvstore", "ms per GiB", "mlx-vlm", "load_prompt_cache", "memcpy"]
    table("RAM hit, in ms; and each peer's time over ours", header, rows)


def _ssd_hits(source):
    cache, length = build("plain", GIB, source)
    tokens, other = tokens_for(length), tokens_for(length, 1)
    with Daemon("--budget", "1100M", "--disk-budget", "8G") as daemon:
        store = daemon.store()
        for each in (tokens, other):
            assert store.put(each, cache)
            assert daemon.flush()
        vlm = VlmDiskCache(daemon.folder / "vlm", tokens, cache)
        ours, theirs = restoring(getter(store, tokens, "ssd"), cache), restoring(vlm.restore, cache)

        def cold(contender, in_use=False):
            if contender is ours:
                daemon.restart()  # Pages that it maps cannot be dropped.
                if in_use:
                    getter(store, other, "ssd")()
            drop_page_cache(daemon.folder)
            return contender()

        contenders = {"mlx-vlm": lambda: cold(theirs), "in use": lambda: cold(ours, True), "new": lambda: cold(ours)}
        with contextlib.closing(vlm):
            return interleave(contenders, warmups=1).values()


def ssd(_):
    rows = []
    for stored, source in (("raw", noise_rows), ("compressed", real_rows)):
        peer, *ours = _ssd_hits(source)
        rows.append([stored, peer, *(f"{times}, {times.median / peer.median:.2f}x" for times in ours)])
    header = ["Blocks", "mlx-vlm", "kvstore, RAM tier in use", "kvstore, just started"]
    table("SSD hit of 1 GiB with the page cache dropped, in ms; and our time over mlx-vlm's", header, rows)
