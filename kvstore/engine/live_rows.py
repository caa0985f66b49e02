"""Rows that a worker on this machine holds in its own memory. The daemon keeps no second copy of them in RAM."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvstore.format.clock import Clock
from kvstore.format.interfaces import Pinned
from kvstore.format.records import Kind, Record
from kvstore.matching.prompt import Use
from kvstore.ram.tier import RamTier

_MAX_CACHES = 1024
_WANTED_SECONDS = 60.0
_SWEEP_SECONDS = 5.0
_SLACK_KEYS = 1024


class LiveCache(NamedTuple):
    """Names the records that would restore one of a worker's caches."""

    keys: Sequence[bytes]
    held: Sequence[bytes]
    """Those that leave RAM: its full blocks. The next turn may ask for the state, and replaces the last block."""
    stamp: int


@dataclass(eq=False)
class LocalWorker:
    """Holds one worker's live caches by their ids, the latest last."""

    caches: dict[int, LiveCache] = field(default_factory=dict)
    has_left: bool = False


def _is_full_block(record: Record) -> bool:
    return record.kind == Kind.BLOCK and record.is_anchor


def _full_blocks(uses: Iterable[Use]) -> list[bytes]:
    return [use.record.key for use in uses if _is_full_block(use.record)]


class LiveRows:
    """Takes the rows that workers hold out of RAM once the SSD has them, and has them read back when they let go.

    Rows stay if they are pinned, or if someone who keeps no live cache has put them or has just asked for them.
    `_lock` guards the tables and the workers' caches, and no other lock is taken under it.
    """

    def __init__(
        self, ram: RamTier, pinned: Pinned, clock: Clock, read_ahead: Callable[[Sequence[LiveCache]], None]
    ) -> None:
        self._ram, self._pinned, self._clock, self._read_ahead = ram, pinned, clock, read_ahead
        self._lock = threading.Lock()
        self._holders: Counter[bytes] = Counter()
        self._wanted_until: dict[bytes, float] = {}
        self._swept_sequence, self._sweep_at = 0, 0.0

    def keeps_out(self, key: bytes) -> bool:
        """Returns True for a block that is not to be in RAM, since a worker has it."""
        return key in self._holders and not self._is_wanted(key)

    def _is_wanted(self, key: bytes) -> bool:
        return key in self._pinned or self._wanted_until.get(key, 0) >= time.monotonic()

    def hand_over(self, records: Sequence[Record]) -> None:
        """Gives back at once the memory of rows that a worker has just copied into a live cache."""
        keys = [record.key for record in records if _is_full_block(record) and not self._is_wanted(record.key)]
        if self._ram.demote(keys):
            self._ram.give_back_empty_segments()

    def hold(self, worker: LocalWorker, live_id: int, uses: Sequence[Use]) -> None:
        """Notes what one of a worker's caches holds now."""
        cache = LiveCache([use.record.key for use in uses], _full_blocks(uses), self._clock.now())
        with self._lock:
            if worker.has_left:
                return
            self._remove(worker, live_id)
            if len(worker.caches) == _MAX_CACHES:
                self._remove(worker, next(iter(worker.caches)))
            worker.caches[live_id] = cache
            self._holders.update(cache.held)
            self._sweep_at = 0.0

    def _remove(self, worker: LocalWorker, live_id: int) -> list[LiveCache]:
        cache = worker.caches.pop(live_id, None)
        for key in cache.held if cache else ():
            self._holders[key] -= 1
            if not self._holders[key]:
                del self._holders[key]
        return [cache] if cache else []

    def release(self, worker: LocalWorker, live_id: int) -> None:
        """Notes that a worker has let a cache go."""
        with self._lock:
            released = self._remove(worker, live_id)
        self._read_ahead(released)

    def release_all(self, worker: LocalWorker) -> None:
        """Notes that a worker has ended."""
        with self._lock:
            worker.has_left = True
            released = [cache for live_id in list(worker.caches)[::-1] for cache in self._remove(worker, live_id)]
        self._read_ahead(released)

    def note_plain_put(self, uses: Sequence[Use]) -> None:
        """Leaves these rows in RAM until they are evicted, whoever holds them."""
        self._want(uses, math.inf)

    def note_plain_get(self, uses: Sequence[Use]) -> None:
        """Leaves these rows in RAM for a while, since whoever asked has no live cache to find them in next time."""
        self._want(uses, time.monotonic() + _WANTED_SECONDS)

    def _want(self, uses: Sequence[Use], until: float) -> None:
        keys, most_keys = _full_blocks(uses), 2 * self._ram.usage().records + len(uses) + _SLACK_KEYS
        with self._lock:
            if len(self._wanted_until) > most_keys:
                self._wanted_until = {key: at for key, at in self._wanted_until.items() if self._ram.entry(key)}
            for key in keys:
                self._wanted_until[key] = max(until, self._wanted_until.get(key, 0))

    def sweep(self) -> bool:
        """Takes the held rows that the SSD has out of RAM. It leaves nothing more to do, so it returns False.

        For the disk thread, which by then has compared each new block with the shorter ones that it replaces.
        """
        sequence, now = self._ram.queue.last_sequence(), time.monotonic()
        if sequence == self._swept_sequence and now < self._sweep_at:
            return False
        with self._lock:
            self._swept_sequence, self._sweep_at = sequence, now + _SWEEP_SECONDS
            resident = [key for key in self._holders if self._ram.entry(key)]
        self._ram.demote([key for key in resident if self.keeps_out(key)])
        return False
