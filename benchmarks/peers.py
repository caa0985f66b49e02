"""What kvstore is measured against."""

import importlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from common import timed
from kvstore.ram.arena import Segment
from kvstore.wire.limits import SKEW_BYTES


def memcpy(num_bytes):
    """Between buffers that are already touched, on two threads."""
    source, target = (np.full((16, num_bytes // 16), fill, np.uint8) for fill in (1, 2))
    pool = ThreadPoolExecutor(2)
    return lambda: timed(lambda: list(pool.map(np.copyto, target, source)))[0]


def memcpy_into_new_pages(num_bytes):
    """The least that a put into memory which the daemon has yet to touch can take."""
    source, pool = np.ones((16, num_bytes // 16), np.uint8), ThreadPoolExecutor(2)

    def contender():
        target = Segment(0, num_bytes).bytes[SKEW_BYTES:].reshape(source.shape)
        return timed(lambda: list(pool.map(np.copyto, target, source)))[0]

    return contender


def bare_reads(bucket):
    """Of the objects that the bucket has now, on eight threads."""
    paths, pool = [item["path"] for item in bucket.list().collect()], ThreadPoolExecutor(8)
    return lambda: timed(lambda: sum(pool.map(lambda path: len(bucket.get(path).bytes()), paths)))[0]


def bare_reads_into_new_pages(bucket, num_bytes):
    """The least that a new daemon can do: read the objects, and fill new shared memory of their uncompressed size."""
    listing, pool = bucket.list().collect(), ThreadPoolExecutor(8)
    ends = np.cumsum([item["size"] for item in listing])

    def read(item, target):
        data = np.frombuffer(bucket.get(item["path"]).bytes(), np.uint8)
        for start in range(0, len(target), len(data) or 1):
            target[start : start + len(data)] = data[: len(target) - start]

    def contender():
        targets = np.split(Segment(0, num_bytes).bytes[SKEW_BYTES:], ends[:-1] * num_bytes // ends[-1])
        return timed(lambda: list(pool.map(read, listing, targets)))[0]

    return contender


def apc():
    os.environ["APC_DISK_RESTORE_CLEAR_EVERY"] = "0"  # Or it empties MLX's pool, for itself and for the others.
    return importlib.import_module("mlx_vlm.apc")


class VlmDiskCache:
    """With blocks of 256 tokens, which restore several times faster than its default of 16."""

    def __init__(self, folder, tokens, cache=None):
        """Without a cache, the folder has it already."""
        self._tokens = tokens.tolist()
        if cache:
            writer = self._open(folder)
            keys, values = [layer.keys for layer in cache], [layer.values for layer in cache]
            writer.release(writer.store_kv_blocks(self._tokens, keys, values))
            writer.disk.flush()
            writer.close()
        self._manager = self._open(folder)

    @staticmethod
    def _open(folder):
        return apc().APCManager(block_size=256, disk=apc().DiskBlockStore(Path(folder)))

    def restore(self):
        cache, length = self._manager.lookup_prefix_disk_cache([*self._tokens, 1])
        assert length == len(self._tokens)
        return cache

    def close(self):
        self._manager.close()
