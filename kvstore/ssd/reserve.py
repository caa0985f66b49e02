"""Space that the store holds without using it. Deleting takes some, and the file system may fill at any time."""

import fcntl
import os
import struct
import sys
from contextlib import suppress
from pathlib import Path

from kvstore.ssd.directory import allocated_bytes

_F_PREALLOCATE, _F_ALLOCATEALL, _F_PEOFPOSMODE = 42, 4, 3


def _allocate(descriptor: int, num_bytes: int) -> None:
    """Takes the blocks, and writes none of them."""
    if sys.platform == "darwin":
        more = num_bytes - os.fstat(descriptor).st_size
        fcntl.fcntl(descriptor, _F_PREALLOCATE, struct.pack("Iiqqq", _F_ALLOCATEALL, _F_PEOFPOSMODE, 0, more, 0))
        os.ftruncate(descriptor, num_bytes)
    else:
        os.posix_fallocate(descriptor, 0, num_bytes)


class Reserve:
    """Sets disk space aside in an unused file, so that deletes work on a full file system."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "reserve.kvs"
        self.size_bytes, self.released_bytes = allocated_bytes(self._path), 0

    def resize(self, num_bytes: int) -> None:
        """Sets the file's size. It gets less if the file system refuses."""
        with suppress(OSError):
            descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                if num_bytes > os.fstat(descriptor).st_size:
                    _allocate(descriptor, num_bytes)
                else:
                    os.ftruncate(descriptor, num_bytes)
            finally:
                os.close(descriptor)
        self.size_bytes, self.released_bytes = allocated_bytes(self._path), 0

    def release(self) -> None:
        """Deletes the file, and remembers how much that gave back."""
        if self.size_bytes:
            self._path.unlink(missing_ok=True)
            self.size_bytes, self.released_bytes = 0, self.size_bytes
