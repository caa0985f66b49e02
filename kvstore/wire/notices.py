"""The messages that the daemon sends on the shared-memory socket."""

import struct
from enum import IntEnum

NOTICE = struct.Struct("<QQQ")


class Notice(IntEnum):
    HELLO = 1  # The next 16 bytes are the session's id.
    MAP = 2  # A segment's number and size; its descriptor is attached.
    UNMAP = 3  # A segment's number.
    FILE = 4  # A number for a file of the next FileLease; its descriptor is attached.


def pack_notice(kind: Notice, first: int, second: int) -> bytes:
    return NOTICE.pack(kind, first, second)
