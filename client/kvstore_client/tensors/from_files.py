"""Reads lent payloads from the store's files.

Each frame is read, checked, decoded and scattered while it is in the processor's cache. The client never opens LMDB:
the daemon has said where the bytes lie, and keeps them there.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import BinaryIO

import numpy as np

from kvstore.format import payload
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import Damage, Unavailable
from kvstore.wire.limits import CHUNK_BYTES
from kvstore_client.tensors.arrays import Bytes
from kvstore_client.tensors.copying import Stretch, Tracks, copy

_THREADS = min((os.cpu_count() or 1) + 4, 14)  # Each waits for the disk part of the time.
_STALL_SECONDS = 10.0


class _ExtentReader(payload.Reader):
    def __init__(self, file: BinaryIO, extents: Sequence[pb.FileLease.Extent]) -> None:
        self._file, self._extents = file, deque((each.offset, each.size, each.data) for each in extents)

    def read_into(self, target: Bytes) -> Bytes:
        rest = target
        while len(rest):
            if not self._extents:
                raise Damage("a payload is cut short")
            offset, size, data = self._extents.popleft()
            count = min(size, len(rest))
            if data:
                rest[:count] = np.frombuffer(data, np.uint8, count)
            elif os.preadv(self._file.fileno(), [rest[:count].data], offset) != count:
                raise Damage("a file is cut short")
            if count < size:
                self._extents.appendleft((offset + count, size - count, data[count:]))
            rest = rest[count:]
        return target


class _Reading:
    def __init__(self, tracks: Tracks) -> None:
        self._tracks, self._buffers = tracks, threading.local()
        self.frames = 0
        self.is_given_up = False

    def read_part(self, part: pb.Part, key: bytes, reader: payload.Reader) -> None:
        if not hasattr(self._buffers, "chunk"):
            self._buffers.chunk = np.empty(CHUNK_BYTES, np.uint8)
        for index, size in enumerate(payload.chunk_sizes(part.size)):
            if self.is_given_up:
                return
            chunk = self._buffers.chunk[:size]
            payload.decode(key, reader, [chunk], index)
            copy(self._tracks, [Stretch.of(part, index * CHUNK_BYTES, chunk)], into_cache=True)
            self.frames += 1


def read_files(
    tracks: Tracks, parts: Sequence[pb.Part], lease: pb.FileLease, take_file: Callable[[int], BinaryIO]
) -> bool:
    """False if any part could not be read whole. Raises Unavailable if the disk stalls."""
    for tensor in (tensor for tensors in tracks.values() for tensor in tensors if tensor.outer * tensor.row_bytes):
        tensor.matrix()  # Views are made on the thread that made the arrays.
    reading, threads = _Reading(tracks), ThreadPoolExecutor(_THREADS, "kvstore-read")
    with ExitStack() as stack:
        files = {number: stack.enter_context(take_file(number)) for number in {each.file for each in lease.parts}}
        stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        stack.callback(setattr, reading, "is_given_up", True)
        reads = [
            threads.submit(reading.read_part, parts[each.part], each.key, _ExtentReader(files[each.file], each.extents))
            for each in sorted(lease.parts, key=lambda each: -parts[each.part].size)
        ]
        frames = None
        while wait(reads, _STALL_SECONDS).not_done:
            if frames == reading.frames:
                raise Unavailable("the store's disk has stopped answering")
            frames = reading.frames
        threads.shutdown()
    try:
        for read in reads:
            read.result()
    except (Damage, OSError):
        return False
    return True
