"""Writes queued records to the SSD. Only the disk thread calls the methods that write."""

import logging
import time
from collections.abc import Sequence

from kvstore.engine.active_requests import ActiveRequests
from kvstore.engine.pruner import Pruner
from kvstore.engine.tiers import LocalTiers
from kvstore.format.priority import LastUse
from kvstore.format.records import Kind, Record
from kvstore.ram.arena import chunks
from kvstore.ram.entries import Durability, Entry
from kvstore.ssd.files import ToWrite
from kvstore.ssd.tier import SsdTier
from kvstore.ssd.volume import Placed, Spill
from kvstore.wire.errors import Damage, KVStoreError
from kvstore.wire.limits import GIB

log = logging.getLogger(__name__)

_MAX_BATCH_RECORDS = 256
_MAX_DELAY_SECONDS = 1.0
_RETRY_SECONDS = 2.0


class SsdWriter:
    """Writes RAM's queued records to the SSD in batches.

    Each queued entry ends up WRITTEN or REFUSED. A refused one can be evicted, so RAM works on without the SSD.
    """

    def __init__(self, tiers: LocalTiers, pruner: Pruner, requests: ActiveRequests) -> None:
        self._tiers, self._ram, self._pruner, self._requests = tiers, tiers.ram, pruner, requests
        self.problem: str | None = None
        """Why the SSD takes no writes."""
        self._blocked_bytes = 1
        """The last write that met an obstacle. The problem lasts until one of that size could be made."""
        self._retry_at = 0.0
        self._empty_at = time.monotonic()

    def is_due(self, is_awaited: bool) -> bool:
        """Returns True if a batch should be written now. Running requests delay it by up to a second."""
        usage, now = self._ram.usage(), time.monotonic()
        if not usage.queued_records:
            self._empty_at = now
            return False
        is_short_of_room = usage.waiting_requests > 0 or usage.queued_bytes > usage.limit_bytes // 2
        return is_awaited or is_short_of_room or not self._requests.count or now > self._empty_at + _MAX_DELAY_SECONDS

    def retry(self, now: bool = False) -> None:
        """Queues again what was refused: `now`, or if a problem has lasted a while and may be over."""
        ssd = self._tiers.ssd
        if not (ssd and (now or (self.problem and time.monotonic() >= self._retry_at))):
            return
        self._retry_at = time.monotonic() + _RETRY_SECONDS
        if not self._ram.queue.has_unwritten():
            self._blocked_bytes = 1
        if now or not ssd.obstacle(self._blocked_bytes):
            self._ram.queue.requeue()
            if not self._ram.usage().queued_records:
                self._set_problem(self.problem and ssd.obstacle(1))

    def _set_problem(self, problem: str | None) -> None:
        if problem and not self.problem:
            log.warning("%s; new caches stay in RAM alone until that changes", problem)
        elif self.problem and not problem:
            log.info("writing to the SSD again")
        self.problem, self._retry_at = problem, time.monotonic() + _RETRY_SECONDS

    def write_batch(self) -> None:
        """Writes the first of the queued records, and hands those that were stored to the pruner."""
        ssd = self._tiers.ssd
        batch = self._ram.queue.lease_queued(ssd.batch_bytes if ssd else GIB, _MAX_BATCH_RECORDS)
        stored = [] if ssd else batch  # Without an SSD, RAM is where records stay, and they are pruned there.
        stays_queued = False
        try:
            if ssd:
                stored = self._write(ssd, batch)
        except (Damage, OSError) as error:
            stays_queued = isinstance(error, Damage) and ssd is not None and ssd.needs_repair
            if not stays_queued:
                self._set_problem(f"writing failed: {error}")
        finally:
            if not stays_queued:
                self._ram.queue.set_durability(
                    [entry for entry in batch if entry.durability == Durability.QUEUED], Durability.REFUSED
                )
            self._ram.release(batch)
        self._pruner.after_writing([entry.record for entry in stored if entry.durability != Durability.REMOVED])

    def _write(self, ssd: SsdTier, batch: Sequence[Entry]) -> list[Entry]:
        """Writes the entries that the SSD lacks and can take, and returns those."""
        num_bytes = sum(entry.record.size for entry in batch)
        if (obstacle := ssd.obstacle(num_bytes)) or ssd.needs_rebuild:
            self._blocked_bytes = max(num_bytes, 1)
            self._set_problem(obstacle or "the index needs a repair")
            return []
        fresh: dict[bytes, Entry] = {}
        for entry in batch:
            record = entry.record
            if ssd.has_whole(record.key):  # From an earlier writer, whose bits are the ones to keep.
                self._ram.queue.set_durability([entry], Durability.WRITTEN)
                self._ram.demote([record.key])
            elif record.kind == Kind.ROOT or record.parent in fresh or ssd.has(record.parent):
                fresh[record.key] = entry
        entries = list(fresh.values())
        if entries and not ssd.write(
            [ToWrite(each.record, chunks(each.slot), LastUse(each.used_at, each.priority)) for each in entries]
        ):
            entries = []
        self._ram.queue.set_durability(entries, Durability.WRITTEN)
        if ssd.has_evicted and num_bytes <= ssd.budget_bytes // 4:
            # State that is written late may be older than all that a full SSD still has. It counts as evicted.
            self._ram.queue.set_durability(
                [e for e in batch if e.is_written_back and e.durability == Durability.QUEUED], Durability.SPARE
            )
        self._set_problem(self.problem and ssd.obstacle(self._blocked_bytes))
        return entries

    def begin_spill(self, ssd: SsdTier, record: Record, stamp: int) -> Spill:
        """Makes room on the SSD for a record that RAM cannot take.

        Raises KVStoreError with the end of a sentence that says why not.
        """
        if ssd is not self._tiers.ssd or ssd.needs_rebuild:
            raise KVStoreError("the SSD tier is not ready")
        if obstacle := ssd.obstacle(record.size):
            raise KVStoreError(obstacle)
        spill = ssd.begin_spill(record, stamp)
        if spill is None:
            raise KVStoreError("the SSD has no room for it")
        return spill

    def end_spill(self, ssd: SsdTier, spill: Spill, placed: Placed | None, use: LastUse) -> bool:
        """Commits a spill that was finished, and discards any other. Returns True if the SSD has the record."""
        if ssd is not self._tiers.ssd:
            spill.discard()
            return False
        is_stored = ssd.end_spill(spill, placed, use)
        if is_stored:
            self._pruner.after_writing([spill.record])
        return is_stored
