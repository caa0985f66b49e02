"""A shared-memory session: the daemon's segments, mapped for as long as the daemon keeps them."""

import ctypes
import mmap
import os
import socket
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from kvstore.wire.errors import Unavailable
from kvstore.wire.notices import NOTICE, PAGE_BYTES, Notice, pack_notice

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_MAP_FAILED = ctypes.c_void_p(-1).value


def _map(descriptor: int, size: int) -> memoryview:
    """Mapped until the last view of it is gone.

    Python's own mmap keeps a descriptor open for each mapping, and macOS allows a process 256.
    """
    address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, 0)
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False  # A save may still be copying at exit.
    return memoryview(memory)


def _touch(segment: memoryview | None, first_page: int, num_pages: int) -> None:
    """A process pays a fault for its first look at each shared page, which would double the time of its first hit."""
    import numpy as np  # The command line never gets here, and starts without NumPy.

    if segment is not None:
        np.frombuffer(segment, np.uint8)[
            first_page * PAGE_BYTES : (first_page + num_pages) * PAGE_BYTES : PAGE_BYTES
        ].max(initial=0)


class SharedMemorySession:
    """Maps the daemon's shared-memory segments, and receives the files that it lends.

    Raises OSError if there is no session to be had.
    """

    def __init__(self, path: Path, timeout: float) -> None:
        self._timeout = timeout
        self._segments: dict[int, memoryview] = {}
        self._files: dict[int, int] = {}
        self._changed = threading.Condition()
        self._users = 0
        self.usable, self._ended = True, False
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            self._socket.settimeout(timeout)
            self._socket.connect(str(path))
            self.id = self._receive()[0][8:]
            self._socket.settimeout(None)
        except OSError:
            self._socket.close()
            raise
        threading.Thread(target=self._listen, name="kvstore-mappings", daemon=True).start()

    def _receive(self) -> tuple[bytes, list[int]]:
        notice, descriptors = b"", list[int]()
        while len(notice) < NOTICE.size:
            data, received, _, _ = socket.recv_fds(self._socket, NOTICE.size - len(notice), 1)
            if not data:
                raise ConnectionResetError("the session has ended")
            notice, descriptors = notice + data, descriptors + received
        return notice, descriptors

    def _listen(self) -> None:
        """Its own thread, so that an idle worker lets go of memory too."""
        with suppress(OSError, IndexError):
            while True:
                notice, descriptors = self._receive()
                kind, number, size = NOTICE.unpack(notice)
                try:
                    with self._changed:
                        if kind == Notice.MAP:
                            self._segments[number] = _map(descriptors[0], size)
                            self._changed.notify_all()
                        elif kind == Notice.FILE:
                            self._files[number] = descriptors.pop()
                            self._changed.notify_all()
                        elif kind == Notice.UNMAP:
                            self._segments.pop(number, None)
                finally:
                    for descriptor in descriptors:
                        os.close(descriptor)
                if kind == Notice.TOUCH and not self._users:  # A transfer may be waiting for the next notice.
                    _touch(self._segments.get(number), size >> 32, size & 0xFFFFFFFF)
        with self._changed:
            self.usable, self._ended = False, True
            self._let_go()
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._users)
            self._socket.close()

    def _let_go(self) -> None:
        self._segments.clear()
        while self._files:
            os.close(self._files.popitem()[1])

    def segment(self, number: int) -> memoryview:
        """Returns a segment once it is mapped, or raises Unavailable if it does not arrive."""
        with self._changed:
            self._changed.wait_for(lambda: number in self._segments or self._ended, self._timeout)
            if number not in self._segments:
                raise Unavailable("the shared-memory session has ended")
            return self._segments[number]

    def take_file(self, number: int) -> BinaryIO:
        """Returns a file of the store that the daemon has lent, once it arrives. The caller closes it."""
        with self._changed:
            self._changed.wait_for(lambda: number in self._files or self._ended, self._timeout)
            if number not in self._files:
                raise Unavailable("the shared-memory session has ended")
            return open(self._files.pop(number), "rb", buffering=0)

    def release_live_cache(self, live_id: int) -> None:
        """Tells the daemon that a live cache is gone. It never waits for the daemon, so a finalizer may call it."""
        if self._ended:
            return
        with self._changed, suppress(OSError):
            self._socket.send(pack_notice(Notice.RELEASE, live_id, 0), socket.MSG_DONTWAIT)

    def acquire(self) -> bool:
        """Counts one more user and returns True, or returns False if the session can no longer be used."""
        with self._changed:
            self._users += self.usable
            return self.usable

    def release(self, retire: bool) -> None:
        """Counts one user fewer, and with `retire` closes the session.

        Ending the session frees the slots of a broken put, so it waits for every copy to finish.
        """
        with self._changed:
            self._users -= 1
            self._changed.notify_all()
            if retire or not self.usable:
                self.close()

    def close(self) -> None:
        """Refuses new users, and ends the session once the last has released it."""
        with self._changed:
            self.usable = False
            if not self._users:
                with suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)

    def forget(self) -> None:
        """Drops the session in a forked child, whose copy of the socket would keep its parent's session alive."""
        self._ended = True
        self._socket.close()
        self._let_go()
