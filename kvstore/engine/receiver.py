"""Takes in the records that a put brings."""

import dataclasses
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from kvstore.engine import steps
from kvstore.engine.disk_thread import DiskThread
from kvstore.engine.ssd_writer import SsdWriter
from kvstore.engine.steps import Heartbeat, PartRange, Transfer
from kvstore.engine.tiers import LocalTiers
from kvstore.format.priority import LastUse
from kvstore.format.records import Kind, Record
from kvstore.ram.allocator import SlotRequest
from kvstore.ram.arena import Slot
from kvstore.ram.entries import Durability
from kvstore.ssd.tier import SsdTier
from kvstore.ssd.volume import Placed, Spill
from kvstore.wire.errors import KVStoreError
from kvstore.wire.limits import MIB

_SLOWEST_DISK_BYTES_PER_SECOND = 20 * MIB
_BEHIND = "the SSD is too far behind"


class Incomplete(Exception):
    """Ends a put early, for the reason given. What came before is stored."""


class RecordReceiver:
    """Reserves slots for the records, and publishes them in order as the client fills them.

    A record for which RAM cannot make room is *spilled*: it passes through a staging buffer into a
    volume of its own, and is on the SSD when the put returns.
    """

    def __init__(
        self,
        tiers: LocalTiers,
        disk_thread: DiskThread,
        ssd_writer: SsdWriter,
        records: Sequence[Record],
        uses: dict[bytes, LastUse],
        defers_state: bool,
        publishing: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """Each record becomes visible inside `publishing`, which may refuse it by raising Incomplete."""
        self._tiers, self._ram, self._disk_thread, self._ssd_writer = tiers, tiers.ram, disk_thread, ssd_writer
        self._uses, self._since = uses, min(use.stamp for use in uses.values())
        self._defers_state, self._publishing = defers_state, publishing
        self._todo = deque(records)
        self._reserved: deque[tuple[Record, Slot]] = deque()
        self._next_part = 0
        self._patience = steps.PATIENCE_SECONDS + sum(each.size for each in records) / _SLOWEST_DISK_BYTES_PER_SECOND
        self.received_bytes = 0

    def steps(self, one_by_one: bool) -> Generator[Transfer | Heartbeat, None, None]:
        """Yields the transfers for the client to fill, and heartbeats while it waits for room.

        Raises Incomplete. The caller calls `close` in any case.
        """
        while self._todo:
            slot = yield from self._await_slot(self._todo[0])
            if slot is None:
                yield from self._spill(self._todo[0])
                self._todo.popleft()
                continue
            self._reserved.append((self._todo.popleft(), slot))
            if not one_by_one:
                self._reserve_more(steps.transfer_bytes(self._ram) - self._reserved[0][0].size)
            slots = [slot for record, slot in self._reserved if record.size]
            if slots:
                yield Transfer([PartRange(part, 0, slot) for part, slot in enumerate(slots, self._next_part)])
            self._next_part += len(slots)
            self._publish()

    def _durability_of(self, record: Record) -> Durability:
        return Durability.DEFERRED if self._defers_state and record.kind > Kind.BLOCK else Durability.QUEUED

    def _request_for(self, record: Record) -> SlotRequest:
        return SlotRequest(record.size, self._since, will_be_queued=True)

    def _await_slot(self, record: Record) -> Generator[Heartbeat, None, Slot | None]:
        started, request = time.monotonic(), self._request_for(record)
        seconds = min(self._patience, steps.PATIENCE_SECONDS)
        slot = yield from steps.await_slot(self._ram, request, seconds, self._disk_thread.wake)
        self._patience -= time.monotonic() - started
        if slot is None and self._ram.room_may_come(request) and self._ram.usage().queued_records:
            raise Incomplete(_BEHIND)
        return slot

    def _reserve_more(self, num_bytes: int) -> None:
        while self._todo and self._todo[0].size <= num_bytes:
            slot = self._ram.reserve(self._request_for(self._todo[0]))
            if slot is None:
                return
            num_bytes -= self._todo[0].size
            self._reserved.append((self._todo.popleft(), slot))

    def _publish(self) -> None:
        while self._reserved:
            record, slot = self._reserved[0]
            with self._publishing():
                entry = self._tiers.admit_new(record, slot, self._uses[record.key], self._durability_of(record))
            if entry is None:
                raise Incomplete("its beginning was evicted while it was being stored")
            self._reserved.popleft()
            self._ram.release([entry])
            self.received_bytes += record.size
        self._disk_thread.wake()

    def close(self, free: Callable[[Slot], None]) -> None:
        """Hands `free` the slots that were not published: a client may still be writing to them."""
        for _, slot in self._reserved:
            free(slot)

    # ---- Spilling ----

    def _await_task(self, task: "Future[Any]") -> Generator[Heartbeat, None, None]:
        if not (yield from steps.await_future(task, max(self._patience, steps.PATIENCE_SECONDS))):
            raise Incomplete(_BEHIND)

    def _spill(self, record: Record) -> Generator[Transfer | Heartbeat, None, None]:
        ssd, stamp = self._tiers.ssd, self._uses[record.key].stamp
        if ssd is None or not record.size:
            raise Incomplete("it does not fit the RAM budget")
        record = dataclasses.replace(record, created=stamp)
        begun = self._disk_thread.submit_task(
            lambda: self._ssd_writer.begin_spill(ssd, record, stamp), after_writes=True
        )
        placed = None
        try:
            yield from self._await_task(begun)
            placed = yield from self._fill(begun.result())
        except (OSError, KVStoreError) as error:
            raise Incomplete(f"it does not fit the RAM budget, and {error}") from None
        finally:
            ended = self._disk_thread.submit_task(lambda: self._end_spill(ssd, begun, placed), after_writes=True)
        yield from self._await_task(ended)
        if isinstance(refusal := ended.exception(), Incomplete):
            raise refusal
        if ended.exception() or not ended.result():
            raise Incomplete("it does not fit the RAM budget, and the SSD did not take it")
        self._next_part += 1
        self.received_bytes += record.size

    def _end_spill(self, ssd: SsdTier, begun: "Future[Spill]", placed: Placed | None) -> bool:
        """Commits or discards a spill, and returns True if the SSD has it. Tasks run in order, so `begun` is done."""
        if begun.exception():
            return False
        spill = begun.result()
        use = self._uses[spill.record.key]
        try:
            with self._publishing():
                return self._ssd_writer.end_spill(ssd, spill, placed, use)
        except Incomplete:
            self._ssd_writer.end_spill(ssd, spill, None, use)
            raise

    def _fill(self, spill: Spill) -> Generator[Transfer | Heartbeat, None, Placed]:
        buffer = yield from steps.await_staging_buffer(self._ram)
        if buffer is None:
            raise Incomplete("too many large records are on their way at once")
        is_lent = False
        try:
            for part_range in steps.staged_ranges(buffer, self._next_part, spill.record.size):
                is_lent = True
                yield Transfer([part_range])
                is_lent = False
                spill.add(part_range.chunks())
            return spill.finish()
        finally:
            self._ram.staging.give_back(buffer, is_reusable=not is_lent)
