"""Last uses and hits on their way to the index. They go in batches, so that hits cost the SSD next to nothing."""

import threading
import time
from collections import Counter
from collections.abc import Sequence

from kvstore.engine.tiers import LocalTiers
from kvstore.format.clock import Clock
from kvstore.format.totals import ChangedChains

_SAVE_SECONDS = 5.0
_MAX_PENDING = 20_000


class Recency:
    """`_lock` guards the two tables. Only the worker's thread saves them."""

    def __init__(self, tiers: LocalTiers, clock: Clock, changed_chains: ChangedChains) -> None:
        self._tiers, self._clock, self._changed_chains = tiers, clock, changed_chains
        self._lock = threading.Lock()
        self._stamps: dict[bytes, int] = {}
        self._hits: Counter[bytes] = Counter()
        self._saved_at = time.monotonic()

    def note_use(self, keys: Sequence[bytes], hit_on: bytes | None = None) -> None:
        now = self._clock.now()
        with self._lock:
            if self._tiers.ssd and len(self._stamps) < _MAX_PENDING:
                self._stamps.update(dict.fromkeys(keys, now))
            if hit_on and (hit_on in self._hits or len(self._hits) < _MAX_PENDING):
                self._hits[hit_on] += 1
        self._changed_chains.add([hit_on] if hit_on else [])

    def unsaved_hits(self, root: bytes) -> int:
        return self._hits[root]

    def forget_hits(self, root: bytes) -> None:
        with self._lock:
            del self._hits[root]

    def save(self, now: bool = False) -> None:
        ssd, ram = self._tiers.ssd, self._tiers.ram
        if not (self._stamps and ssd and (now or time.monotonic() > self._saved_at + _SAVE_SECONDS)):
            return
        if ssd.needs_rebuild or not ssd.has_room_for_notes():
            return
        with self._lock:
            stamps, self._stamps = self._stamps, {}
            hits, self._hits = self._hits, Counter()
        self._saved_at, on_ssd = time.monotonic(), dict[bytes, int]()
        for key, stamp in stamps.items():
            # The use of something that is in RAM alone counts for its nearest ancestor on the SSD.
            while (resident := ram.find(key)) and not ssd.has(key):
                key = resident.parent
            on_ssd[key] = max(stamp, on_ssd.get(key, 0))
        ssd.note_uses(on_ssd, hits)
        with self._lock:
            self._hits.update(hits)
        self._changed_chains.add(hits)
