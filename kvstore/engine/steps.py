"""A get or a put is a sequence of steps, so that a cache of any size passes any budget."""

import time
from collections.abc import Callable, Generator, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvstore.format.payload import Bytes
from kvstore.ram.allocator import SlotRequest
from kvstore.ram.arena import Slot, Span, chunks
from kvstore.ram.staging import STAGING_BUFFER_BYTES
from kvstore.ram.tier import RamTier
from kvstore.ssd.lending import Located
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.limits import MIB

PATIENCE_SECONDS = 5.0
BEAT_SECONDS = 0.5
_MAX_WINDOW_BYTES = 256 * MIB


class PartRange(NamedTuple):
    """Says where some bytes of one part lie."""

    part: int
    offset: int
    slot: Slot

    def chunks(self) -> list[Bytes]:
        """Returns views of its memory, a chunk each."""
        return list(chunks(self.slot))


@dataclass(frozen=True)
class Transfer:
    """Lends the client memory to read or to fill, until the next step is asked for."""

    ranges: Sequence[PartRange]


@dataclass
class FileTransfer:
    """Lends the client payloads to read from the SSD itself: those of the parts from `first_part` on."""

    first_part: int
    located: Sequence[Located]
    was_read: bool = False
    """The client's answer, set before the next step is asked for."""


class Heartbeat:
    """Tells the client that the daemon is still at work."""


@dataclass(frozen=True)
class Done:
    """Ends a get that has delivered its whole plan."""

    tier: "pb.Tier"
    """The slowest that was read."""


def transfer_bytes(ram: RamTier) -> int:
    """Returns how much of the RAM tier one transfer takes at a time."""
    return min(ram.usage().allowed_bytes // 4, _MAX_WINDOW_BYTES)


def staged_ranges(buffer: Span, part: int, size: int) -> list[PartRange]:
    """Returns the ranges in which a record of that size passes through a staging buffer."""
    return [
        PartRange(part, at, (buffer._replace(size=min(STAGING_BUFFER_BYTES, size - at)),))
        for at in range(0, size, STAGING_BUFFER_BYTES)
    ]


def await_slot(
    ram: RamTier, request: SlotRequest, seconds: float, hurry: Callable[[], None]
) -> Generator[Heartbeat, None, Slot | None]:
    """Waits in the queue for as long as that can help, and returns a slot or None.

    `hurry` asks the writer not to delay.
    """
    if (slot := ram.reserve(request)) is not None:
        return slot
    deadline = beat = time.monotonic()
    deadline += seconds
    with ram.in_queue(request):
        hurry()
        while (slot := ram.reserve(request, BEAT_SECONDS / 2)) is None:
            if time.monotonic() > deadline or not ram.room_may_come(request):
                return ram.reserve(request)
            if time.monotonic() > beat + BEAT_SECONDS:
                beat = time.monotonic()
                yield Heartbeat()
        return slot


def await_staging_buffer(ram: RamTier) -> Generator[Heartbeat, None, Span | None]:
    """Waits for a staging buffer, and returns it, or None if none comes free in time."""
    for _ in range(int(2 * PATIENCE_SECONDS / BEAT_SECONDS) + 1):
        if buffer := ram.staging.take(BEAT_SECONDS):
            return buffer
        yield Heartbeat()
    return None


def await_future(future: "futures.Future[Any]", seconds: float) -> Generator[Heartbeat, None, bool]:
    """Yields heartbeats until the future is done, and returns False if it was not in time."""
    deadline = time.monotonic() + seconds
    while futures.wait([future], BEAT_SECONDS).not_done:
        if time.monotonic() > deadline:
            return False
        yield Heartbeat()
    return True
