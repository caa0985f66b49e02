"""Shared-memory segments, and the slots allocated in them. The RAM tier's lock guards all of it."""

import bisect
import itertools
import mmap
import os
import time
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kvstore.format.payload import Bytes
from kvstore.ram import memory
from kvstore.wire.limits import CHUNK_BYTES, GIB, MIB, SKEW_BYTES

_ALIGNMENT = 64
_FIRST_SEGMENT_BYTES = 16 * MIB
# Freed pages stay with the process until their segment goes. This much of them is not worth a move.
_TOLERATED_WASTE_BYTES = 4 * MIB
_TOLERATED_WASTE_SHARE = 1 / 8


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class Segment:
    """Maps one nameless shared-memory file, and lists its free ranges in `holes`, in order."""

    def __init__(self, number: int, size: int) -> None:
        self.number, self.size = number, size
        self.descriptor = memory.open_segment()
        # Closed with the object, so that whoever holds the segment holds a valid descriptor.
        weakref.finalize(self, os.close, self.descriptor)
        os.ftruncate(self.descriptor, SKEW_BYTES + size)
        self.mapping = mmap.mmap(self.descriptor, SKEW_BYTES + size)
        self.bytes: Bytes = np.frombuffer(self.mapping, np.uint8)
        self.holes = [(SKEW_BYTES, SKEW_BYTES + size)]
        self.used = 0
        self.touched = 0
        """How far it has ever been in use. The system has given it no pages beyond that."""
        self.draining = False
        self.last_freed = time.monotonic()

    @property
    def waste(self) -> int:
        return self.touched - self.used

    def take(self, wanted: int) -> Iterator["Span"]:
        """Allocates as much as fits, in whole chunks but for the last, so that no chunk is ever split."""
        index = 0
        while wanted and index < len(self.holes):
            start, end = self.holes[index]
            size = wanted if wanted <= end - start else (end - start) // CHUNK_BYTES * CHUNK_BYTES
            rest = [(start + _aligned(size), end)] if start + _aligned(size) < end else []
            self.holes[index : index + 1] = rest
            index += len(rest)
            if size:
                self.used += _aligned(size)
                self.touched = max(self.touched, start + _aligned(size) - SKEW_BYTES)
                wanted -= size
                yield Span(self, start, size)

    def give_back(self, start: int, size: int) -> None:
        """Frees a range, and joins it to the holes on either side."""
        self.used -= _aligned(size)
        self.last_freed = time.monotonic()
        end = start + _aligned(size)
        index = bisect.bisect(self.holes, (start, end))
        if index < len(self.holes) and self.holes[index][0] == end:
            end = self.holes.pop(index)[1]
        if index and self.holes[index - 1][1] == start:
            index -= 1
            start = self.holes.pop(index)[0]
        self.holes.insert(index, (start, end))


class Span(NamedTuple):
    """Locates a range of bytes in one segment."""

    segment: Segment
    address: int
    size: int


Slot = tuple[Span, ...]


def chunks(slot: Slot) -> Iterator[Bytes]:
    """Yields writable views of a slot, a chunk each."""
    for segment, address, size in slot:
        for start in range(address, address + size, CHUNK_BYTES):
            yield segment.bytes[start : min(start + CHUNK_BYTES, address + size)]


def byte_range(slot: Slot, start: int, end: int) -> Bytes:
    """Returns a range of a slot's bytes: a view if it lies in one span, else a copy."""
    views = []
    for segment, address, size in slot:
        if start < size and end > 0:
            views.append(segment.bytes[address + max(start, 0) : address + min(end, size)])
        start, end = start - size, end - size
    return views[0] if len(views) == 1 else np.concatenate(views)


class Arena:
    """Allocates slots in segments that it makes as they are needed.

    A slot is made of whole chunks that need not be adjacent.
    """

    def __init__(self) -> None:
        self.segments: dict[int, Segment] = {}
        self.used_bytes = self.mapped_bytes = 0
        self._numbers = itertools.count(1)

    def new_segment(self, size: int) -> Segment:
        """Returns a numbered segment that the arena does not manage. It needs no lock."""
        return Segment(next(self._numbers), size)

    def allocate(self, size: int, limit: int, replacing: bool = False) -> Slot | None:
        """Returns a slot, or None if the segments would pass the limit.

        With `replacing`, draining segments do not count towards the limit: their contents are moving.
        """
        if not size:
            return ()
        spans: list[Span] = []
        wanted = size
        active = [segment for segment in self.segments.values() if not segment.draining]
        room = limit - sum(segment.size for segment in (active if replacing else self.segments.values()))
        for segment in itertools.chain(active, self._grow(room, limit)):
            for span in segment.take(wanted):
                spans.append(span)
                wanted -= span.size
                self.used_bytes += span.size
            if not wanted:
                break
        if wanted:
            self.free(tuple(spans))
            return None
        return tuple(spans)

    def _grow(self, room: int, limit: int) -> Iterator[Segment]:
        # Memory goes back a segment at a time, but each takes one of the daemon's descriptors.
        # So they start small, and grow with the tier.
        largest = max(min(limit // 16, GIB), limit // 96, 4 * CHUNK_BYTES)
        while room >= CHUNK_BYTES:
            size = min(max(self.mapped_bytes // 12, _FIRST_SEGMENT_BYTES), largest, room) // CHUNK_BYTES * CHUNK_BYTES
            try:
                segment = self.new_segment(size)
            except OSError:
                return  # The system has no more to give: carry on with what is mapped.
            self.segments[segment.number] = segment
            self.mapped_bytes += size
            room -= size
            yield segment

    def free(self, slot: Slot) -> None:
        """Gives a slot's ranges back to their segments, which stay mapped."""
        for segment, address, size in slot:
            segment.give_back(address, size)
            self.used_bytes -= size

    def drain_to(self, limit: int) -> bool:
        """Sets the emptiest segments draining until the others fit the limit. Returns True if any is draining."""
        active = sorted((s for s in self.segments.values() if not s.draining), key=lambda s: -s.used)
        while active and sum(segment.size for segment in active) > limit:
            active.pop().draining = True
        return len(active) < len(self.segments)

    def drain_sparse(self, limit: int, idle_seconds: float) -> None:
        """Sets the sparsest of the idle segments draining, until the others have few pages that nothing uses."""
        now = time.monotonic()
        idle = [s for s in self.segments.values() if s.used and not s.draining and now - s.last_freed >= idle_seconds]
        excess = sum(s.waste for s in idle) - max(self.used_bytes * _TOLERATED_WASTE_SHARE, _TOLERATED_WASTE_BYTES)
        room = limit - sum(segment.touched for segment in self.segments.values())
        for segment in sorted(idle, key=lambda s: s.used / s.touched):
            room -= segment.used  # What moves is there twice for a moment.
            if excess <= 0 or room < 0:
                return
            segment.draining = True
            excess -= segment.waste

    def retire_empty(self, idle_seconds: float) -> list[Segment]:
        """Takes out the empty segments that are draining or have lain idle."""
        now = time.monotonic()
        empty = [s for s in self.segments.values() if not s.used]
        retired = [s for s in empty if s.draining or now - s.last_freed >= idle_seconds]
        self.mapped_bytes -= sum(segment.size for segment in retired)
        return [self.segments.pop(segment.number) for segment in retired]

    def audit(self) -> list[str]:
        """Returns a problem for each segment whose used and free bytes do not add up."""
        return [
            f"segment {segment.number} has lost track of its free space"
            for segment in self.segments.values()
            if segment.used + sum(end - start for start, end in segment.holes) != segment.size
        ]
