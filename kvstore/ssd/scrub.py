"""Clears what has been deleted out of the index and the volumes, in place.

Free pages become holes, which costs no writes and gives their space back. Of live pages, only those that were written
since the last scrub can hold anything to clear.
"""

import ctypes
import errno
import fcntl
import os
import struct
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from kvstore.ssd.directory import full_sync
from kvstore.ssd.files import Files
from kvstore.ssd.gate import ReaderGate
from kvstore.ssd.pages import Span, find_leftovers
from kvstore.ssd.volume import Volume
from kvstore.wire.errors import Damage
from kvstore.wire.limits import KIB, MIB

_F_PUNCHHOLE = 99
_FALLOC_FL_PUNCH_HOLE_AND_KEEP_SIZE = 3
_NO_HOLES = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOTTY)  # As on HFS+ and exFAT.
_QUICKER_TO_READ_BYTES = 64 * KIB
_libc = ctypes.CDLL(None, use_errno=True)


def _punch_hole(descriptor: int, span: Span) -> None:
    if sys.platform == "darwin":
        fcntl.fcntl(descriptor, _F_PUNCHHOLE, struct.pack("IIqq", 0, 0, *span))
    elif _libc.fallocate(descriptor, _FALLOC_FL_PUNCH_HOLE_AND_KEEP_SIZE, *map(ctypes.c_int64, span)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _is_zeros(descriptor: int, span: Span) -> bool:
    return bytes(span.size).startswith(os.pread(descriptor, span.size, span.offset))


def _write(descriptor: int, data: bytes, offset: int) -> None:
    if os.pwrite(descriptor, data, offset) < len(data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _clear_pages(descriptor: int, span: Span) -> None:
    if span.size <= _QUICKER_TO_READ_BYTES and _is_zeros(descriptor, span):
        return
    try:
        _punch_hole(descriptor, span)
    except OSError as error:
        if error.errno not in _NO_HOLES:
            raise
        end = span.offset + span.size
        for piece in (Span(at, min(MIB, end - at)) for at in range(span.offset, end, MIB)):
            if not _is_zeros(descriptor, piece):
                _write(descriptor, bytes(piece.size), piece.offset)


def scrub_file(path: Path, gate: ReaderGate, reopen: Callable[[], object]) -> bool:
    """Clears a file's leftovers, and returns False if it could not because a reader stayed."""
    with gate.shut() as is_alone:
        # A reader of an earlier commit needs the pages that were freed since. Later readers see the latest.
        if not is_alone:
            return False
        reopen()  # LMDB recycles its page buffers uncleared, and would write their old contents into new pages.
    with open(path, "r+b", buffering=0) as file:
        descriptor = file.fileno()
        leftovers = find_leftovers(descriptor, path.name)
        full_sync(descriptor)  # Or a power cut could bring back the commit before, whose pages are cleared here.
        for span in leftovers.free:  # First, since overwriting takes space on APFS.
            _clear_pages(descriptor, span)
        for span in leftovers.unused:
            _write(descriptor, bytes(span.size), span.offset)
        if leftovers.separators:
            with gate.shut() as is_alone:  # A search that met half a key would take a wrong turn.
                if not is_alone:
                    return False
                for offset, key in leftovers.separators:
                    _write(descriptor, key, offset)
        full_sync(descriptor)
    return True


def _scrub_volume(files: Files, volume: Volume) -> Iterator[None]:
    volume.is_being_scrubbed = True
    try:
        while volume.number in files.volumes and not (volume.is_scrubbed or volume.suspect):
            try:
                volume.is_scrubbed = scrub_file(volume.path, volume.gate, volume.close)
            except (Damage, FileNotFoundError) as error:
                files.suspect(volume, error)
            volume.measure()
            yield
    finally:
        volume.is_being_scrubbed = False


def _scrub_index(files: Files) -> Iterator[None]:
    while files.index and not files.needs_rebuild:
        try:
            if scrub_file(files.index.db.path, files.index_gate, files.reopen_index):
                return
        except Damage as error:
            files.index = None  # Not even a rebuild may read it.
            files.index_is_damaged(error)
        yield


def scrub(files: Files) -> Iterator[None]:
    """Clears all that was deleted before the call, one file in each slice.

    A damaged file is left to the repair, which copies what is live and deletes the file.
    """
    for volume in list(files.volumes.values()):
        yield from _scrub_volume(files, volume)
    yield from _scrub_index(files)
    files.directory.sync()
