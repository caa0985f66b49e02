"""Reads lent payloads from the store's files.

Each frame is read, checked, decoded and scattered while it is in the processor's cache. The client never opens LMDB:
the daemon has said where the bytes lie, and keeps them there.
"""

import mmap
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import BinaryIO

import numpy as np

from kvstore.format import payload
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import Damage, KVStoreError
from kvstore.wire.limits import CHUNK_BYTES, SKEW_BYTES
from kvstore_client.tensors.arrays import Bytes
from kvstore_client.tensors.copying import Stretch, Tracks, copy

_THREADS = min((os.cpu_count() or 1) + 4, 14)  # Each waits for the disk part of the time.
_STALL_SECONDS = 5.0
_stuck: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()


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


class Stalled(KVStoreError):
    """Signals that a read from the disk has not returned. The arrays that it was for must not be used."""


class _ParallelReader:
    """Its threads are daemons, so that one that is stuck on the disk does not hold up the process's exit."""

    def __init__(self, tracks: Tracks, todo: Iterable[tuple[pb.Part, bytes, payload.Reader]]) -> None:
        self._tracks, self._todo = tracks, deque(todo)
        self._frames = 0
        self._error: Exception | None = None

    def _read_parts(self) -> None:
        buffer = np.frombuffer(mmap.mmap(-1, SKEW_BYTES + CHUNK_BYTES, mmap.MAP_PRIVATE), np.uint8)[SKEW_BYTES:]
        try:
            for part, key, reader in self._take_turns():
                for index, size in enumerate(payload.chunk_sizes(part.size)):
                    if self._error:
                        return
                    payload.decode(key, reader, [buffer[:size]], index)
                    copy(self._tracks, [Stretch.of(part, index * CHUNK_BYTES, buffer[:size])], into_cache=True)
                    self._frames += 1
        except Exception as error:
            self._error = self._error or error

    def _take_turns(self) -> Iterator[tuple[pb.Part, bytes, payload.Reader]]:
        with suppress(IndexError):
            while True:
                yield self._todo.popleft()

    def run(self) -> None:
        """Reads every part on several threads, and raises the first error of any."""
        threads = [threading.Thread(target=self._read_parts, name="kvstore-read", daemon=True) for _ in range(_THREADS)]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                while thread.is_alive():
                    frames = self._frames
                    thread.join(_STALL_SECONDS)
                    if thread.is_alive() and frames == self._frames:
                        _stuck.update(threads)
                        raise Stalled("the store's disk has stopped answering")
            error = self._error
        finally:
            self._error = self._error or Stalled()  # Ends any thread that is left.
        if error:
            raise error


def may_read_files() -> bool:
    """Returns False while an earlier read is stuck on the disk."""
    return not any(thread.is_alive() for thread in list(_stuck))


def read_files(
    tracks: Tracks, parts: Sequence[pb.Part], lease: pb.FileLease, take_file: Callable[[int], BinaryIO]
) -> bool:
    """Reads the leased parts into the cache's tensors, and returns False if any could not be read whole.

    Raises Stalled.
    """
    for tensor in (tensor for tensors in tracks.values() for tensor in tensors if tensor.outer * tensor.row_bytes):
        tensor.matrix()  # Views are made on the thread that made the arrays.
    with ExitStack() as stack:
        files = {number: stack.enter_context(take_file(number)) for number in {each.file for each in lease.parts}}
        largest_first = sorted(lease.parts, key=lambda each: -parts[each.part].size)
        todo = ((parts[each.part], each.key, _ExtentReader(files[each.file], each.extents)) for each in largest_first)
        try:
            _ParallelReader(tracks, todo).run()
        except (Damage, OSError):
            return False
    return True
