"""Shared memory through which a record passes when the RAM tier has no room for it."""

import threading
from collections.abc import Callable

from kvstore.ram.arena import Segment, Span
from kvstore.wire.limits import CHUNK_BYTES, SKEW_BYTES

STAGING_BUFFER_BYTES = 4 * CHUNK_BYTES
_BUFFERS = 4


class Staging:
    """Lends a few small buffers, made when first needed and then reused. A transfer has one for one record."""

    def __init__(self, new_segment: Callable[[int], Segment], retire: Callable[[Segment], None]) -> None:
        self._new_segment, self._retire = new_segment, retire
        self._available = threading.Semaphore(_BUFFERS)
        self._idle: list[Segment] = []

    def take(self, timeout: float) -> Span | None:
        """Returns a buffer, or None if none comes free in time or the system has no memory for one."""
        if not self._available.acquire(timeout=timeout):
            return None
        try:
            return Span(self._idle.pop(), SKEW_BYTES, STAGING_BUFFER_BYTES)
        except IndexError:
            pass
        try:
            return Span(self._new_segment(STAGING_BUFFER_BYTES), SKEW_BYTES, STAGING_BUFFER_BYTES)
        except OSError:
            self._available.release()
            return None

    def give_back(self, buffer: Span, is_reusable: bool = True) -> None:
        """Ends the use of a buffer. One that a client may still be writing to is not reusable, and is replaced."""
        if is_reusable:
            self._idle.append(buffer.segment)
        else:
            self._retire(buffer.segment)
        self._available.release()
