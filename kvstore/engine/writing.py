"""Takes in the records that a put brings."""

import dataclasses
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from typing import Any

from kvstore.engine import steps
from kvstore.engine.steps import Loan, Transfer, Waiting
from kvstore.engine.tiers import LocalTiers
from kvstore.engine.worker import Worker
from kvstore.engine.write_behind import WriteBehind
from kvstore.format.records import Kind, Record
from kvstore.format.worth import LastUse
from kvstore.ram.arena import Slot
from kvstore.ram.entries import State
from kvstore.ram.room import SlotRequest
from kvstore.ssd.tier import SsdTier
from kvstore.ssd.volume import Placed, Spill
from kvstore.wire.errors import KVStoreError
from kvstore.wire.limits import MIB

_SLOWEST_DISK_BYTES_PER_SECOND = 20 * MIB
_BEHIND = "the SSD is too far behind"


class Incomplete(Exception):
    """The put ends here, for the reason given. What came before is stored."""


class Writing:
    """Reserves slots for the records, and publishes them in order as the client fills them.

    A record for which RAM cannot make room is *spilled*: it passes through a lane of the staging area into a
    volume of its own, and is on the SSD when the put returns.
    """

    def __init__(
        self,
        tiers: LocalTiers,
        worker: Worker,
        behind: WriteBehind,
        records: Sequence[Record],
        uses: dict[bytes, LastUse],
        defers_state: bool,
    ) -> None:
        self._tiers, self._ram, self._worker, self._behind = tiers, tiers.ram, worker, behind
        self._uses, self._since = uses, min(use.stamp for use in uses.values())
        self._defers_state = defers_state
        self._todo = deque(records)
        self._reserved: deque[tuple[Record, Slot]] = deque()
        self._next_part = 0
        self._patience = steps.PATIENCE_SECONDS + sum(each.size for each in records) / _SLOWEST_DISK_BYTES_PER_SECOND
        self.received_bytes = 0

    def steps(self, one_by_one: bool) -> Generator[Transfer | Waiting, None, None]:
        """Raises Incomplete. The caller calls `close` in any case."""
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
                yield Transfer([Loan(part, 0, slot) for part, slot in enumerate(slots, self._next_part)])
            self._next_part += len(slots)
            self._publish()

    def _state_of(self, record: Record) -> State:
        return State.DEFERRED if self._defers_state and record.kind > Kind.BLOCK else State.QUEUED

    def _request_for(self, record: Record) -> SlotRequest:
        return SlotRequest(record.size, self._since, will_be_queued=True)

    def _await_slot(self, record: Record) -> Generator[Waiting, None, Slot | None]:
        started, request = time.monotonic(), self._request_for(record)
        seconds = min(self._patience, steps.PATIENCE_SECONDS)
        slot = yield from steps.await_slot(self._ram, request, seconds, self._worker.wake)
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
            entry = self._tiers.admit_new(record, slot, self._uses[record.key], self._state_of(record))
            if entry is None:
                raise Incomplete("its beginning was evicted while it was being stored")
            self._reserved.popleft()
            self._ram.release([entry])
            self.received_bytes += record.size
        self._worker.wake()

    def close(self, free: Callable[[Slot], None]) -> None:
        """Hands `free` the slots that were not published: a client may still be writing to them."""
        for _, slot in self._reserved:
            free(slot)

    # ---- Spilling ----

    def _await_worker(self, errand: "Future[Any]") -> Generator[Waiting, None, None]:
        if not (yield from steps.await_future(errand, max(self._patience, steps.PATIENCE_SECONDS))):
            raise Incomplete(_BEHIND)

    def _spill(self, record: Record) -> Generator[Transfer | Waiting, None, None]:
        ssd, stamp = self._tiers.ssd, self._uses[record.key].stamp
        if ssd is None or not record.size:
            raise Incomplete("it does not fit the RAM budget")
        record = dataclasses.replace(record, created=stamp)
        begun = self._worker.errand(lambda: self._behind.begin_spill(ssd, record, stamp), after_writes=True)
        placed = None
        try:
            yield from self._await_worker(begun)
            placed = yield from self._fill(begun.result())
        except (OSError, KVStoreError) as error:
            raise Incomplete(f"it does not fit the RAM budget, and {error}") from None
        finally:
            ended = self._worker.errand(lambda: self._end_spill(ssd, begun, placed), after_writes=True)
        yield from self._await_worker(ended)
        if ended.exception() or not ended.result():
            raise Incomplete("it does not fit the RAM budget, and the SSD did not take it")
        self._next_part += 1
        self.received_bytes += record.size

    def _end_spill(self, ssd: SsdTier, begun: "Future[Spill]", placed: Placed | None) -> bool:
        """Errands run in order, so `begun` is done."""
        if begun.exception():
            return False
        spill = begun.result()
        return self._behind.end_spill(ssd, spill, placed, self._uses[spill.record.key])

    def _fill(self, spill: Spill) -> Generator[Transfer | Waiting, None, Placed]:
        lane = yield from steps.await_lane(self._ram)
        if lane is None:
            raise Incomplete("too many large records are on their way at once")
        is_lent = False
        try:
            for loan in steps.lane_loans(lane, self._next_part, spill.record.size):
                is_lent = True
                yield Transfer([loan])
                is_lent = False
                spill.add(loan.chunks())
            return spill.finish()
        finally:
            self._ram.staging.give_back(lane, is_reusable=not is_lent)
