"""Counts what the store has been asked to do since it started."""

import threading
import time
from collections import Counter, deque

import numpy as np

from kvstore.v1 import kvstore_pb2 as pb


class Activity:
    """Safe for threads: `_lock` guards every counter."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._started = time.monotonic()
        self._totals = pb.StatsResponse()
        self._served: Counter[int] = Counter()
        self._seconds: deque[float] = deque(maxlen=1024)
        self._misses: deque[pb.StatsResponse.Miss] = deque(maxlen=100)

    def note_get(self, length: int, tier: int, seconds: float) -> None:
        with self._lock:
            self._totals.gets += 1
            self._served[tier] += length
            if length:
                self._seconds.append(seconds)

    def note_miss(self, miss: pb.StatsResponse.Miss) -> None:
        with self._lock:
            self._totals.misses[miss.kind] += 1
            self._misses.append(miss)

    def note_live_hits(self, num_tokens: int) -> None:
        with self._lock:
            self._totals.tokens_served_live += num_tokens

    def note_misses_while_away(self, count: int) -> None:
        if count:
            with self._lock:
                self._totals.misses["daemon_away"] += count

    def note_put(self, received_bytes: int, known_bytes: int) -> None:
        with self._lock:
            self._totals.puts += 1
            self._totals.bytes_received += received_bytes
            self._totals.bytes_saved_by_dedup += known_bytes

    def report(self, has_shared: bool) -> pb.StatsResponse:
        stats = pb.StatsResponse(uptime_seconds=time.monotonic() - self._started)
        with self._lock:
            stats.MergeFrom(self._totals)
            stats.recent_misses.extend(self._misses)
            stats.ram.tokens_served, stats.ssd.tokens_served = self._served[pb.RAM], self._served[pb.SSD]
            if has_shared:
                stats.shared.tokens_served = self._served[pb.SHARED]
            if self._seconds:
                stats.restore_p50_seconds, stats.restore_p99_seconds = np.percentile(self._seconds, (50, 99))
        return stats
