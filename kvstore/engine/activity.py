"""Counts what the store has been asked to do since it started."""

import threading
import time
from collections import Counter, deque

import numpy as np

from kvstore.v1 import kvstore_pb2 as pb


class Activity:
    """Counts gets, puts and misses since the daemon started. `_lock` guards every counter."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._started = time.monotonic()
        self._totals = pb.StatsResponse()
        self._served: Counter[int] = Counter()
        self._seconds: deque[float] = deque(maxlen=1024)
        self._misses: deque[pb.StatsResponse.Miss] = deque(maxlen=100)

    def note_get(self, length: int, tier: int, seconds: float) -> None:
        """Counts a get, the tokens that a tier served for it, and the time of a hit."""
        with self._lock:
            self._totals.gets += 1
            self._served[tier] += length
            if length:
                self._seconds.append(seconds)

    def note_miss(self, miss: pb.StatsResponse.Miss) -> None:
        """Counts a miss under its reason, and keeps it among the latest hundred."""
        with self._lock:
            self._totals.misses[miss.kind] += 1
            self._misses.append(miss)

    def note_report(self, report: pb.ReportRequest) -> None:
        """Counts the tokens that a worker served from its own caches, and those of its work ahead."""
        with self._lock:
            self._totals.tokens_served_live += report.tokens_live
            self._totals.tokens_ahead += report.tokens_ahead
            self._totals.tokens_ahead_used += report.tokens_ahead_used

    def note_misses_while_away(self, count: int) -> None:
        """Counts the gets that a worker gave up on while no daemon answered."""
        if count:
            with self._lock:
                self._totals.misses["daemon_away"] += count

    def note_put(self, received_bytes: int, known_bytes: int) -> None:
        """Counts a put, with the bytes that it sent and those that were stored already."""
        with self._lock:
            self._totals.puts += 1
            self._totals.bytes_received += received_bytes
            self._totals.bytes_saved_by_dedup += known_bytes

    def report(self, has_shared: bool) -> pb.StatsResponse:
        """Returns new stats with these counters filled in."""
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
