"""Counts what the store has been asked to do since it started."""

import threading
import time
from collections import Counter, deque

import numpy as np

from kvstore.matching.planner import Plan, Question
from kvstore.v1 import kvstore_pb2 as pb

_NOT_MISSES = (pb.Reason.HIT, pb.Reason.NEW_TOKENS)


class Activity:
    """Safe for threads: `_lock` guards every counter."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._started = time.monotonic()
        self._totals = pb.StatsResponse()
        self._served: Counter[int] = Counter()
        self._seconds: deque[float] = deque(maxlen=1024)
        self._misses: deque[pb.StatsResponse.Miss] = deque(maxlen=100)

    def note_get(self, question: Question, plan: Plan, tier: int, seconds: float) -> None:
        with self._lock:
            self._totals.gets += 1
            self._totals.tokens_asked += question.num_tokens
            self._served[tier] += plan.length
            if plan.length:
                self._seconds.append(seconds)
            if plan.reason.kind not in _NOT_MISSES:
                kind = pb.Reason.Kind.Name(plan.reason.kind).lower()
                self._totals.misses[kind] += 1
                miss = pb.StatsResponse.Miss(
                    time=time.time(),
                    model=question.model.name or question.model.id,
                    asked=question.num_tokens,
                    restored=plan.length,
                    kind=kind,
                    text=plan.reason.text,
                )
                self._misses.append(miss)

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
