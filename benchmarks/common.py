"""Timing, test data and reporting, for every benchmark."""

import ctypes
import functools
import gc
import mmap
import os
import statistics
import sys
import time
from pathlib import Path

import mlx.core as mx
import numpy as np
import xxhash
from mlx_lm import load
from mlx_lm.models import cache as lm

MIB, GIB = 1 << 20, 1 << 30
OUTPUT = Path(__file__).parent.parent / "build" / "bench"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, HEADS, WIDTH = 32, 8, 128
TOKEN_BYTES = LAYERS * 2 * HEADS * WIDTH * 2
WARM_POOL_BYTES = 8 * GIB


class Times(list):
    """Seconds."""

    @property
    def median(self):
        return statistics.median(self)

    def __str__(self):
        digits = 1 if self.median < 0.1 else 0
        return "{1:,.{0}f} ({2:,.{0}f}-{3:,.{0}f})".format(
            digits, *(s * 1e3 for s in (self.median, min(self), max(self)))
        )


def timed(work):
    """The seconds that it took, and its result."""
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def interleave(contenders, rounds=7, warmups=2):
    """Each contender is a function that returns its own seconds. They take turns, so drift hits all alike."""
    times = {name: Times() for name in contenders}
    for number in range(warmups + rounds):
        for name, contender in contenders.items():
            gc.collect()
            seconds = contender()
            if number >= warmups:
                times[name].append(seconds)
    return times


def table(title, header, rows):
    lines = [header, ["---"] * len(header), *rows]
    text = f"\n### {title}\n\n" + "".join("| " + " | ".join(map(str, line)) + " |\n" for line in lines)
    print(text, flush=True)
    with open(OUTPUT / "results.md", "a") as results:
        results.write(text)


def tokens_for(length, seed=0):
    return np.random.default_rng(seed).integers(0, 150_000, length)


@functools.cache
def real_cache():
    """What a trained model computes for 512 tokens of this project's licence and protocol."""
    path = OUTPUT / "real.safetensors"
    if not path.exists():
        model, tokenizer = load(MODEL)
        root, cache = OUTPUT.parent.parent, lm.make_prompt_cache(model)
        text = (root / "LICENSE").read_text() + (root / "proto/kvstore/v1/kvstore.proto").read_text()
        model(mx.array([tokenizer.encode(text)[:512]]), cache=cache)
        lm.save_prompt_cache(str(path), cache)
    cache = lm.load_prompt_cache(str(path))
    mx.eval([layer.state for layer in cache])
    return cache


def real_rows(index, length, heads=HEADS, width=WIDTH):
    """Real bf16 values, repeated at a distance that the compressor's window does not span."""
    layers = real_cache()
    source = [getattr(layers[(index // 2 + n) % len(layers)], ("keys", "values")[index % 2]) for n in range(3)]
    pool = np.concatenate([np.asarray(array.view(mx.uint16)).ravel() for array in source])[index:]
    array = mx.array(np.resize(pool, (1, heads, length, width))).view(mx.bfloat16)
    mx.eval(array)
    return array


def noise_rows(index, length, heads=HEADS, width=WIDTH):
    array = mx.array(np.random.default_rng(index).integers(0, 65536, (1, heads, length, width), np.uint16))
    return array.view(mx.bfloat16)


def plain_layer(index, length, rows=real_rows, **shape):
    layer = lm.KVCache()
    layer.keys, layer.values, layer.offset = (
        rows(2 * index, length, **shape),
        rows(2 * index + 1, length, **shape),
        length,
    )
    mx.eval(layer.keys, layer.values)
    return layer


def build(layout, num_bytes, rows=real_rows):
    """A cache of about that size, and its number of tokens."""
    length = num_bytes // TOKEN_BYTES
    if layout == "plain":
        return [plain_layer(index, length, rows) for index in range(LAYERS)], length
    cache = []
    if layout == "4-bit":
        length = length * 32 // 9
        for index in range(LAYERS):
            cache.append(plain_layer(index, length).to_quantized(64, 4))
            mx.eval(cache[-1].state)
        return cache, length
    # Three layers in four are rings that hold half the bytes, or recurrent state that holds an eighth.
    window, length = (length * 2 // 3, length * 2) if layout == "window" else (length // 6, length * 7 // 2)
    for index in range(LAYERS):
        layer = plain_layer(index, length if index % 4 == 3 else window)
        if index % 4 != 3:
            keys, values = layer.keys, layer.values
            if layout == "window":
                layer = lm.RotatingKVCache(window)
                layer.keys, layer.values, layer.offset, layer._idx = keys, values, length, window // 3
            else:
                layer = lm.ArraysCache(2)
                layer.cache = [keys, values]
        cache.append(layer)
    return cache, length


def arrays_of(layer):
    if isinstance(layer, lm.ArraysCache):
        return layer.cache
    return [*layer.keys, *layer.values] if isinstance(layer, lm.QuantizedKVCache) else [layer.keys, layer.values]


def append_one(cache, heads=HEADS, widths=(WIDTH, WIDTH)):
    """A restore is not over until the model could take a step."""
    keys, values = (mx.zeros((1, heads, 1, width), mx.bfloat16) for width in widths)
    for layer in cache:
        if not isinstance(layer, lm.ArraysCache):
            layer.update_and_fetch(keys, values)
    mx.eval([arrays_of(layer) for layer in cache])
    return cache


def check_restored(restored, original):
    """Every byte, but for the row that `append_one` wrote."""
    for ours, theirs in zip(restored, original, strict=True):
        for got, expected in zip(arrays_of(ours), arrays_of(theirs), strict=True):
            got, expected = (np.asarray(array.view(mx.uint16)) for array in (got, expected))
            rows = expected.shape[2]
            written = theirs._idx if isinstance(theirs, lm.RotatingKVCache) else rows
            for part in (slice(0, written), slice(written + 1, rows)):
                if not np.array_equal(got[:, :, part], expected[:, :, part]):
                    raise AssertionError("a restore gave the wrong bytes")


def digest(cache, length):
    """Of a plain cache's rows, to check a restore in another process."""
    hasher = xxhash.xxh3_64()
    for array in (array for layer in cache for array in arrays_of(layer)):
        for head in np.asarray(array.view(mx.uint16))[0]:
            hasher.update(head[:length])
    return hasher.hexdigest()


def restoring(restore, original):
    def contender():
        seconds, cache = timed(lambda: append_one(restore()))
        check_restored(cache, original)
        return seconds

    return contender


def getter(store, tokens, tier):
    asked = np.append(tokens, 1)

    def get():
        hit = store.get(asked)
        assert (hit.length, hit.tier) == (len(tokens), tier), (hit.length, hit.tier, hit.reason)
        return hit.cache

    return get


def drop_page_cache(folder):
    for path in Path(folder).rglob("*"):
        if path.is_file() and path.stat().st_size:
            with open(path, "rb") as file:
                os.fsync(file.fileno())
                if sys.platform == "linux":
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                else:
                    pages = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
                    ms_invalidate = 2
                    ctypes.CDLL(None).msync(
                        ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(len(pages)), ms_invalidate
                    )
