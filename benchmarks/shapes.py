"""Shapes that nothing was tuned on, small and large, through each interface."""

import itertools

from mlx_lm.models import cache as lm

from common import (
    MIB,
    append_one,
    arrays_of,
    digest,
    getter,
    interleave,
    plain_layer,
    real_rows,
    table,
    timed,
    tokens_for,
)
from harness import Daemon
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.text import format_size
from peers import memcpy
from saves import file_commands

SHAPES = {"2 heads of 512": (12, 2, 512, 512), "latent attention": (61, 1, 512, 64), "80 layers": (80, 4, 64, 64)}


def caches():
    """On lengths that are no multiple of a block."""
    for (name, (layers, heads, *widths)), size in itertools.product(SHAPES.items(), (24 * MIB, 512 * MIB)):
        length = size // (layers * heads * sum(widths) * 2) | 1
        cache = [plain_layer(index, length, heads=heads, width=widths[0]) for index in range(layers)]
        for index, layer in enumerate(cache):
            layer.values = real_rows(index, length, heads, widths[1])
        yield [name, format_size(size)], tokens_for(length), cache


def checker(tokens, cache):
    """Gives a function that times a restore, and checks its bytes."""
    expected = digest(cache, len(tokens))
    heads, widths = cache[0].keys.shape[1], [array.shape[3] for array in arrays_of(cache[0])]

    def checked(restore):
        seconds, restored = timed(lambda: append_one(restore(), heads, widths))
        assert digest(restored, len(tokens)) == expected
        return seconds

    return checked


def local():
    rows = []
    with Daemon("--budget", "2G", "--disk-budget", "8G") as daemon:
        for label, tokens, cache in caches():
            times = _through_each_interface(daemon, tokens, cache)
            rows.append([*label, *times.values()])
    table("Other shapes, in ms", ["Shape", "Size", *times], rows)


def _through_each_interface(daemon, tokens, cache):
    file, checked = str(daemon.folder / "cache.safetensors"), checker(tokens, cache)
    store, streaming = daemon.store(), daemon.store(shared_memory=False)
    lm.save_prompt_cache(file, cache)

    def put():
        store.evict()
        seconds, saved = timed(lambda: store.put(tokens, cache))
        assert saved and daemon.flush()
        return seconds

    def from_ssd():
        daemon.evict(pb.EvictRequest(everything=True, ram_only=True))
        return checked(getter(store, tokens, "ssd"))

    contenders = {
        "Put": put,
        "RAM hit": lambda: checked(getter(store, tokens, "ram")),
        "Streamed": lambda: checked(getter(streaming, tokens, "ram")),
        "SSD hit, page cache warm": from_ssd,
        "load_prompt_cache": lambda: checked(lambda: lm.load_prompt_cache(file)),
        "memcpy": memcpy(sum(layer.nbytes for layer in cache)),
    }
    return interleave(contenders, rounds=3, warmups=1)


def through_files():
    rows = []
    for label, tokens, cache in caches():
        with Daemon("--budget", "2G", "--disk-budget", "4G") as daemon:
            assert daemon.store().put(tokens, cache) and daemon.flush()
            times = interleave(file_commands(daemon), rounds=3, warmups=0)
        rows.append([*label, *times.values()])
    table("Other shapes through files, in ms", ["Shape", "Size", *times], rows)
