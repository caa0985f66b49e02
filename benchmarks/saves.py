"""Puts, bytes on disk, and the worker's own memory."""

import os
import shutil
import threading

import mlx.core as mx
import psutil
from mlx_lm.models import cache as lm

from common import (
    GIB,
    LAYERS,
    MIB,
    WARM_POOL_BYTES,
    build,
    getter,
    interleave,
    plain_layer,
    real_cache,
    table,
    timed,
    tokens_for,
)
from harness import Daemon
from kvstore.wire.text import format_size
from peers import memcpy_into_new_pages


def _put(daemon, store, tokens, cache):
    seconds, saved = timed(lambda: store.put(tokens, cache))
    assert saved
    assert daemon.flush()
    return seconds


def first():
    cache, length = build("plain", GIB)
    seeds = iter(range(1000))
    with (
        Daemon("--budget", "2G", "--disk-budget", "4G") as daemon,
        Daemon("--budget", "2G", "--disk-budget", "4G") as new,
    ):
        store, file = daemon.store(), daemon.folder / "cache.safetensors"

        def save():
            file.unlink(missing_ok=True)
            seconds, _ = timed(lambda: lm.save_prompt_cache(str(file), cache))
            os.sync()
            return seconds

        def into_new_memory():
            new.restart()
            return _put(new, new.store(), tokens_for(length, next(seeds)), cache)

        times = interleave(
            {
                "save_prompt_cache": save,
                "kvstore, RAM tier in use": lambda: _put(daemon, store, tokens_for(length, next(seeds)), cache),
                "kvstore, just started": into_new_memory,
                "memcpy into new shared memory": memcpy_into_new_pages(GIB),
            }
        )
    base = times["save_prompt_cache"].median
    rows = [[name, each, f"{each.median / base:.2f}"] for name, each in times.items()]
    table("First put of 1 GiB: the caller's wait", ["", "ms", "Of save_prompt_cache's"], rows)


def next_turn():
    """The longer context holds 4 GiB; the new block is 32 MiB in every case."""
    cache = [plain_layer(index, 33_024) for index in range(LAYERS)]
    seeds = iter(range(1, 1000))
    with Daemon("--budget", "6G", "--disk-budget", "8G") as daemon:
        store, history = daemon.store(), tokens_for(33_024)

        def put(known, length):
            tokens = history[:length].copy()
            tokens[known:] = tokens_for(length - known, next(seeds))
            for layer in cache:
                layer.offset = length
            return _put(daemon, store, tokens, cache)

        for _ in range(2):
            put(0, 8192)  # So that the tier is in use, as it is for the first put.
        put(32_768, 32_768)
        contenders = {f"256 more after {known:,}": lambda k=known: put(k, k + 256) for known in (3328, 8192, 32_768)}
        times = interleave(contenders, rounds=15) | interleave({"first put of 8,192": lambda: put(0, 8192)})
    base = times["first put of 8,192"].median
    table(
        "Next turn's put",
        ["Tokens", "ms", "Of the first put"],
        [[n, t, f"1/{base / t.median:.0f}"] for n, t in times.items()],
    )


def files():
    """Whole commands, their start included. Each ends with its bytes on the disk."""
    rows = []
    for size in (16 * MIB, GIB):
        cache, length = build("plain", size)
        with Daemon("--budget", "2G", "--disk-budget", "4G") as daemon:
            assert daemon.store().put(tokens_for(length), cache) and daemon.flush()
            times = interleave(file_commands(daemon), rounds=3, warmups=0)
        rows.append([format_size(size), *times.values()])
    table("Moving prompts in a file, in ms", ["Size", *times], rows)


def file_commands(daemon):
    file, copy = daemon.folder / "saved", daemon.folder / "copy"

    def run(*arguments):
        seconds, done = timed(lambda: daemon.cli(*arguments))
        assert done.returncode == 0, done.stderr
        return seconds

    def save():
        file.unlink(missing_ok=True)
        return run("save", "model", file)

    def load():
        run("evict", "model")
        return run("load", file)

    return {
        "save": save,
        "load": load,
        "Copying that file": lambda: timed(lambda: (shutil.copyfile(file, copy), os.sync()))[0],
        "stats": lambda: run("stats"),
    }


def disk():
    cache = real_cache()
    with Daemon("--disk-budget", "8G") as daemon:
        for seed in range(40):
            daemon.store().put(tokens_for(512, seed), cache)
        daemon.flush()
        raw, allocated = daemon.stats()["bytes_received"], daemon.disk_bytes()
    row = [format_size(raw), format_size(allocated), f"{allocated / raw:.3f}"]
    table("Real bf16 KV on disk", ["Raw", "Allocated, whole directory", "Ratio"], [row])


def _private_bytes():
    """Without the daemon's segments, which the worker maps and does not own."""
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def _extra_memory(work):
    done, base = threading.Event(), _private_bytes()
    samples, active = [], mx.get_active_memory()
    mx.reset_peak_memory()

    def sample():
        while not done.wait(0.001):
            samples.append(_private_bytes())

    sampler = threading.Thread(target=sample)
    sampler.start()
    result = work()
    samples.append(_private_bytes())
    done.set()
    sampler.join()
    del result
    return max(max(samples) - base, mx.get_peak_memory() - active, 0)  # The heap may reuse what it had.


def memory():
    rows = []
    mx.set_cache_limit(0)
    with Daemon("--budget", "2G", "--disk-budget", "0") as daemon:
        for layout in ("plain", "window"):
            cache, length = build(layout, GIB)
            size = sum(layer.nbytes for layer in cache)
            for seed, way in enumerate(("shared memory", "streaming")):
                store, tokens = daemon.store(layout, shared_memory=not seed), tokens_for(length, seed)
                mx.clear_cache()
                put = _extra_memory(lambda: store.put(tokens, cache))  # noqa: B023
                get = _extra_memory(getter(store, tokens, "ram"))
                rows.append([layout, way, f"{put / MIB:.0f} MiB", f"{get / size:.2f}"])
    mx.set_cache_limit(WARM_POOL_BYTES)
    table("The worker's extra memory, for 1 GiB", ["Layout", "Way", "During a put", "During a get, of the cache"], rows)
