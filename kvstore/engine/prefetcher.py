"""Brings records from the SSD into RAM while no request is running."""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from kvstore.engine.active_requests import ActiveRequests
from kvstore.engine.live_rows import LiveCache, LiveRows
from kvstore.engine.tiers import LocalTiers
from kvstore.format.priority import LastUse
from kvstore.format.records import Record, scope_key
from kvstore.matching.planner import chains_of
from kvstore.matching.prompt import prompt_of
from kvstore.ram import memory
from kvstore.ram.allocator import SlotRequest
from kvstore.ram.arena import Slot, chunks
from kvstore.v1 import kvstore_pb2 as pb

log = logging.getLogger(__name__)

_DELAY_SECONDS = 0.5
"""It leaves the cores to a worker that asks at once, and to the first tokens after a hit."""
_PAUSE_SECONDS = 0.02
_CONVERSATIONS = 8
_MAX_WAITING = 16
_THREADS = 2
_SHARE_FOR_ONE_HIT = 0.95
_SHARE_OF_MEMORY_LEFT = 0.1


Announce = Callable[[Slot], None]


class _RecordToLoad(NamedTuple):
    record: Record
    use: LastUse
    announce: Announce | None = None
    """Is told where the record lies in RAM."""


@dataclass
class Prefetch:
    """Lists the records that one request would have loaded into RAM, and says when to begin."""

    records: Iterator[_RecordToLoad]
    not_before: float
    may_evict: bool = False
    has_begun: bool = False


class Prefetcher:
    """Loads records from the SSD into RAM while no request is running.

    It guesses only with free budget, does nothing under memory pressure, and passes over the rows that are live in
    a worker. `_changed` guards the prefetches.
    """

    def __init__(self, tiers: LocalTiers, requests: ActiveRequests, live_rows: LiveRows) -> None:
        self._tiers, self._requests, self._live_rows = tiers, requests, live_rows
        self._changed = threading.Condition()
        self._prefetches: OrderedDict[bytes, Prefetch] = OrderedDict()
        self._choosing = threading.Lock()
        self._loading: set[bytes] = set()
        self._is_stopping = False
        self._threads = [
            threading.Thread(target=self._run, name="kvstore-prefetch", daemon=True) for _ in range(_THREADS)
        ]

    def start(self) -> None:
        """Starts the threads, which sleep until a prefetch is queued."""
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """Tells the threads to end, and does not wait for them."""
        with self._changed:
            self._is_stopping = True
            self._changed.notify_all()

    def join(self, timeout: float) -> bool:
        """Waits for the threads to end, and returns False if one is stuck on the disk."""
        for thread in self._threads:
            thread.join(timeout / _THREADS)
        return not any(thread.is_alive() for thread in self._threads)

    def _enqueue(self, name: bytes, prefetch: Prefetch) -> None:
        with self._changed:
            self._prefetches.setdefault(name, prefetch)
            if len(self._prefetches) > _MAX_WAITING:
                self._prefetches.popitem(last=False)
            self._changed.notify_all()

    def for_model(self, model: pb.Model, announce: Announce | None) -> None:
        """Queues a prefetch of a model's latest conversations. `announce` is told where the latest one lies."""
        self._enqueue(scope_key(model), Prefetch(self._latest_of(model, announce), time.monotonic() + _DELAY_SECONDS))

    def note_get(self, model: pb.Model) -> None:
        """Cancels a model's prefetch unless it has begun, since its worker now says for itself what it needs."""
        with self._changed:
            prefetch = self._prefetches.get(name := scope_key(model))
            if prefetch and not prefetch.has_begun:
                del self._prefetches[name]

    def promote(self, records: Sequence[Record], uses: dict[bytes, LastUse], hit_bytes: int) -> None:
        """Queues a prefetch of a hit that did not pass through RAM. As with any hit, older records make room for it."""
        resident_bytes = hit_bytes - sum(record.size for record in records)
        room, pairs = self._tiers.ram.usage().limit_bytes * _SHARE_FOR_ONE_HIT - resident_bytes, []
        for record in records:
            room -= record.size
            if room < 0:
                break
            pairs.append(_RecordToLoad(record, uses[record.key]))
        if pairs:
            self._enqueue(
                pairs[-1].record.key, Prefetch(iter(pairs), time.monotonic() + _DELAY_SECONDS, may_evict=True)
            )

    def for_released(self, caches: Sequence[LiveCache]) -> None:
        """Queues a prefetch of the caches that a worker has let go, in that order."""
        if caches and caches[0].keys:
            self._enqueue(caches[0].keys[-1], Prefetch(self._records_of(caches), time.monotonic() + _DELAY_SECONDS))

    def _records_of(self, caches: Sequence[LiveCache]) -> Iterator[_RecordToLoad]:
        ram, ssd = self._tiers.ram, self._tiers.ssd
        if ssd is None:
            return
        for cache in caches:
            lacking = (key for key in cache.keys if not (ram.entry(key) or self._live_rows.keeps_out(key)))
            records = [record for key in lacking if (record := ssd.find(key))]
            needed_bytes = sum(record.size for record in records)
            # The worker may have let it go to make room for a long prompt.
            if records and memory.available_bytes() - needed_bytes < memory.total_bytes() * _SHARE_OF_MEMORY_LEFT:
                return
            priority = (ram.entry(cache.keys[-1]) or ssd.last_use(cache.keys[-1])).priority
            for index, record in enumerate(records):
                yield _RecordToLoad(record, LastUse(cache.stamp - index, priority))

    def forget_all(self) -> None:
        """Cancels every prefetch, whether or not it has begun."""
        with self._changed:
            self._prefetches.clear()

    def _latest_of(self, model: pb.Model, announce: Announce | None) -> Iterator[_RecordToLoad]:
        """Yields what would restore each of its latest conversations. Their last uses stay as they are."""
        ssd, tree = self._tiers.ssd, self._tiers.tree()
        roots = {chain.root.key for chain in chains_of(tree, model) if chain.settings == model.settings}
        conversations: set[bytes] = set()
        for end, use in ssd.latest_ends(roots) if ssd and roots else ():
            conversations.add(end.parent)
            if len(conversations) > _CONVERSATIONS:
                return
            prompt = prompt_of(tree, end)
            if prompt and (length := prompt.longest(1, prompt.length)):
                # As after a get, the head has the latest stamp.
                for index, each in enumerate(prompt.uses(length)[0]):
                    yield _RecordToLoad(each.record, use._replace(stamp=use.stamp - index), announce)
                announce = None

    def _run(self) -> None:
        while not self._is_stopping:
            with self._changed:
                name, prefetch = next(iter(self._prefetches.items()), (b"", None))
                if prefetch is None or self._requests.count or time.monotonic() < prefetch.not_before:
                    if not self._is_stopping:
                        self._changed.wait(_PAUSE_SECONDS if prefetch else None)
                    continue
                prefetch.has_begun = True
            try:
                goes_on = self._load_next(prefetch)
            except Exception:
                log.exception("prefetching failed")
                goes_on = False
            with self._changed:
                if not goes_on and self._prefetches.get(name) is prefetch:
                    del self._prefetches[name]

    def _load_next(self, prefetch: Prefetch) -> bool:
        """Loads one record, and returns True if the prefetch should go on."""
        ram = self._tiers.ram
        with self._choosing:
            wanted = next(prefetch.records, None)
            if wanted is None:
                return False
            record, slot = wanted.record, None
            if record.size and not (
                ram.entry(record.key) or record.key in self._loading or self._live_rows.keeps_out(record.key)
            ):
                slot = ram.reserve_free(record.size)
                if slot is None and prefetch.may_evict and not ram.usage().is_under_pressure:
                    slot = ram.reserve(SlotRequest(record.size, wanted.use.stamp, will_be_queued=False))
                if slot is None:
                    return False
                self._loading.add(record.key)
        if slot is not None and not self._load(wanted, slot):
            return False
        if wanted.announce and (entry := ram.lease(record.key)):
            try:
                wanted.announce(entry.slot)
            finally:
                ram.release([entry])
        return True

    def _load(self, wanted: _RecordToLoad, slot: Slot) -> bool:
        ram, ssd, entry = self._tiers.ram, self._tiers.ssd, None
        try:
            if ssd:
                with closing(ssd.open(wanted.record)) as reader:
                    if reader.read(list(chunks(slot))):
                        entry = self._tiers.admit_loaded(wanted.record, slot, wanted.use)
        finally:
            self._loading.discard(wanted.record.key)
            if entry:
                ram.release([entry])
            else:
                ram.free(slot)
        return entry is not None
