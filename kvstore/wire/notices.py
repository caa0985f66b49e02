"""The messages on the shared-memory socket."""

import struct
from enum import IntEnum

NOTICE = struct.Struct("<QQQ")


class Notice(IntEnum):
    """Says what the two numbers of a message on the side socket mean."""

    HELLO = 1  # The next 16 bytes are the session's id.
    MAP = 2  # A segment's number and size; its descriptor is attached.
    UNMAP = 3  # A segment's number.
    FILE = 4  # A number for a file of the next FileLease; its descriptor is attached.
    TOUCH = 5  # A segment's number, and a range of its pages that will soon be lent: the first << 32 | their count.
    RELEASE = 6  # The only one that a client sends: the `live_id` of a cache that it no longer holds.


PAGE_BYTES = 4096
"""Of the pages in a TOUCH, whatever the system's are."""


def pack_notice(kind: Notice, first: int, second: int) -> bytes:
    """Returns the 24 bytes of one message."""
    return NOTICE.pack(kind, first, second)
