"""Gets and puts as sequences of windows, so that a cache larger than the budget passes through.

A window is a list of parts, each with the slot that holds it. An empty window means "still waiting".
"""

import time
from collections import deque
from collections.abc import Callable, Collection, Generator, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import Protocol

from kvstore.engine.tiers import LocalTiers
from kvstore.format.payload import Bytes
from kvstore.format.records import Record
from kvstore.matching.prompt import Use
from kvstore.ram.arena import Slot, chunks
from kvstore.ram.tier import Entry, RamTier
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.limits import MIB

Window = list[tuple[int, Slot]]

_BEAT_SECONDS = 0.5
_PATIENCE_SECONDS = 5.0
_SLOWEST_DISK_BYTES_PER_SECOND = 20 * MIB
_SLOWEST_READ_BYTES_PER_SECOND = MIB
_MAX_WINDOW_BYTES = 256 * MIB


class Source(Protocol):
    """A remote tier that payloads can be loaded from."""

    def find(self, key: bytes) -> Record | None: ...

    def load(self, record: Record, chunks: Sequence[Bytes]) -> bool: ...

    def too_slow(self) -> None:
        """A load was given up."""


class Interrupted(Exception):
    """A record of the plan could not be had."""

    def __init__(self, record: Record, busy: bool) -> None:
        self.record, self.busy = record, busy


def _window_bytes(ram: RamTier) -> int:
    return min(ram.allowed_bytes // 4, _MAX_WINDOW_BYTES)


def _await_slot(
    ram: RamTier, size: int, own: Collection[bytes], for_write: bool, seconds: float
) -> Generator[Window, None, Slot | None]:
    if (slot := ram.reserve(size, own, for_write)) is not None:
        return slot
    deadline = time.monotonic() + seconds
    with ram.waiting_for_room():
        while True:
            beat = min(time.monotonic() + _BEAT_SECONDS, deadline)
            with ram.changed:
                while (slot := ram.reserve(size, own, for_write)) is None and ram.room_may_come(size):
                    if (remaining := beat - time.monotonic()) <= 0:
                        break
                    ram.changed.wait(remaining)
                else:
                    return slot
            if beat == deadline:
                return None
            yield []


@dataclass
class _Load:
    slot: Slot
    done: "futures.Future[bool]"
    from_ssd: bool


class Reading:
    """Leases a plan's records, loading ahead those that are not in RAM."""

    def __init__(
        self, tiers: LocalTiers, uses: Sequence[Use], pool: futures.Executor, remote: Source | None = None
    ) -> None:
        self._tiers, self._ram, self._pool, self._remote = tiers, tiers.ram, pool, remote
        self._todo = deque(use.record for use in uses)
        self._own = dict.fromkeys(use.record.key for use in uses)
        self._ahead: deque[tuple[Record, Entry | _Load]] = deque()
        self._loading_bytes = 0
        self.tier = pb.RAM

    def windows(self) -> Generator[Window, None, None]:
        """Each window's slots are leased until the next is asked for. Raises Interrupted."""
        self._ram.touch(list(self._own))
        held: list[Entry] = []
        part = 0
        try:
            while self._todo or self._ahead:
                yield from self._look_ahead()
                yield from self._await_first()
                while self._ahead and (isinstance(step := self._ahead[0][1], Entry) or step.done.done()):
                    held.append(self._take())
                if self._ahead:
                    yield from self._look_ahead()  # Keep the disk busy while the client copies.
                window = list(enumerate((entry.slot for entry in held if entry.record.size), part))
                part += len(window)
                if window:
                    yield window
                self._ram.release(held)
                held = []
        finally:
            self._ram.release(held)
            for _, step in self._ahead:
                self._abandon(step)
            self._ram.touch(list(self._own))

    def _abandon(self, step: Entry | _Load) -> None:
        if isinstance(step, Entry):
            self._ram.release([step])
        else:
            step.done.cancel()
            step.done.add_done_callback(lambda _: self._ram.free(step.slot))

    def _look_ahead(self) -> Generator[Window, None, None]:
        ssd = self._tiers.ssd
        while self._todo:
            record = self._todo[0]
            if entry := self._ram.lease(record.key):
                self._ahead.append((self._todo.popleft(), entry))
                if record.size and not entry.record.describes_same_payload(record):
                    raise Interrupted(record, busy=False)
                continue
            remote = self._remote if self._remote and self._remote.find(record.key) else None
            if remote and ssd and (stored := ssd.find(record.key)) and not stored.lost:
                remote = None
            source = remote or ssd
            if source is None:
                raise Interrupted(record, busy=False)
            if not record.size and not remote:
                self._todo.popleft()
                continue
            if self._ahead and self._loading_bytes + record.size > _window_bytes(self._ram):
                return
            if self._ahead:
                slot = self._ram.reserve(record.size, self._own, for_write=bool(remote))
                if slot is None:
                    return
            else:
                slot = yield from _await_slot(self._ram, record.size, self._own, bool(remote), _PATIENCE_SECONDS)
                if slot is None:
                    raise Interrupted(record, busy=True)
            done = self._pool.submit(source.load, record, list(chunks(slot)))
            self._ahead.append((self._todo.popleft(), _Load(slot, done, from_ssd=not remote)))
            self._loading_bytes += record.size
            self.tier = max(self.tier, pb.SHARED if remote else pb.SSD)

    def _await_first(self) -> Generator[Window, None, None]:
        if self._ahead and isinstance(step := self._ahead[0][1], _Load):
            record = self._ahead[0][0]
            deadline = time.monotonic() + _PATIENCE_SECONDS + record.size / _SLOWEST_READ_BYTES_PER_SECOND
            while futures.wait([step.done], _BEAT_SECONDS).not_done:
                if time.monotonic() > deadline:
                    if self._remote and not step.from_ssd:
                        self._remote.too_slow()
                    raise Interrupted(record, busy=True)
                yield []

    def _take(self) -> Entry:
        record, step = self._ahead[0]
        if isinstance(step, Entry):
            self._ahead.popleft()
            return step
        if not step.done.result():
            raise Interrupted(record, busy=False)
        self._ahead.popleft()
        self._loading_bytes -= record.size
        entry = self._tiers.admit(record, step.slot, step.from_ssd)
        if entry and entry.record.describes_same_payload(record):
            return entry
        self._ram.release([entry] if entry else [])
        raise Interrupted(record, busy=False)


class Writing:
    """Reserves slots for the records that a put brings, and publishes them in order as they are filled."""

    def __init__(self, tiers: LocalTiers, items: Sequence[tuple[Use, bool]]) -> None:
        self._tiers, self._ram = tiers, tiers.ram
        self._own = dict.fromkeys(use.record.key for use, _ in items)
        self._todo = deque(use.record for use, stored in items if not stored)
        self._reserved: deque[tuple[Record, Slot]] = deque()
        self.wanted = [use.part() for use, stored in items if not stored and use.record.size]
        self.received_bytes = 0
        self.problem = ""

    @property
    def first_missing(self) -> Record | None:
        """The first record that has not been stored."""
        return self._reserved[0][0] if self._reserved else next(iter(self._todo), None)

    def windows(self, one_by_one: bool) -> Generator[Window, None, None]:
        """The caller fills each window before it asks for the next, and calls `close` in any case."""
        self._ram.touch(list(self._own))
        self._tiers.requeue(self._own)
        patience = _PATIENCE_SECONDS + sum(part.size for part in self.wanted) / _SLOWEST_DISK_BYTES_PER_SECOND
        part = 0
        while self._todo:
            started, size = time.monotonic(), self._todo[0].size
            slot = yield from _await_slot(self._ram, size, self._own, True, min(patience, _PATIENCE_SECONDS))
            patience -= time.monotonic() - started
            if slot is None:
                behind = self._ram.room_may_come(size)
                self.problem = "the SSD is too far behind" if behind else "it does not fit the RAM budget"
                return
            room = 0 if one_by_one else _window_bytes(self._ram)
            while slot is not None:
                record = self._todo.popleft()
                self._reserved.append((record, slot))
                room -= record.size
                fits = self._todo and self._todo[0].size <= room
                slot = self._ram.reserve(self._todo[0].size, self._own, for_write=True) if fits else None
            window = list(enumerate((slot for record, slot in self._reserved if record.size), part))
            part += len(window)
            if window:
                yield window
            if not self._publish():
                self.problem = "its beginning was evicted while it was being stored"
                return

    def _publish(self) -> bool:
        while self._reserved:
            record, slot = self._reserved[0]
            entry = self._tiers.admit(record, slot)
            if entry is None:
                self._reserved[0] = (record, ())
                return False
            self._reserved.popleft()
            self._ram.release([entry])
            self.received_bytes += record.size
        return True

    def close(self, free: Callable[[Slot], None]) -> None:
        """Hands `free` the slots that were not published: a client may still be writing to them."""
        for _, slot in self._reserved:
            free(slot)
        self._ram.touch(list(self._own))
