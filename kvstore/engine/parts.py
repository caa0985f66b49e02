"""The parts of a running store, wired together."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from kvstore.engine.activity import Activity
from kvstore.engine.disk import Disk
from kvstore.engine.ledger import Ledger
from kvstore.engine.recency import Recency
from kvstore.engine.tidying import Tidying
from kvstore.engine.tiers import LocalTiers
from kvstore.engine.worker import Worker
from kvstore.engine.write_behind import WriteBehind
from kvstore.format.clock import Clock
from kvstore.format.records import Kind
from kvstore.format.totals import ChangedChains
from kvstore.matching.prompt import Use
from kvstore.ram.tier import RamTier
from kvstore.retention.holds import Holds
from kvstore.retention.pins import Pins
from kvstore.shared.tier import SharedTier
from kvstore.ssd.files import Counters, Wiring


class Parts:
    """What gets, puts and the administrator's verbs work with. It starts no thread of the worker's."""

    def __init__(
        self, directory: Path, budget_bytes: int, daily_write_bytes: int | None, shared_url: str | None
    ) -> None:
        changed_chains = ChangedChains()
        self.clock, self.pins, self.holds = Clock(), Pins(), Holds()
        self.activity, self.ssd_counters = Activity(), Counters()
        self.tiers = LocalTiers(RamTier(budget_bytes, self.pins, changed_chains))
        # More threads than cores, since each waits for the disk part of the time.
        self.loaders = ThreadPoolExecutor(min(6 + (os.cpu_count() or 1), 14), "kvstore-load")
        self.shared = SharedTier(shared_url, self.tiers) if shared_url else None
        wiring = Wiring(self.clock, self.ssd_counters, changed_chains, self.tiers)
        self.disk = Disk(directory, daily_write_bytes, self.tiers, wiring, self.pins, self.shared)
        self.recency = Recency(self.tiers, self.clock, changed_chains)
        self.ledger = Ledger(self.tiers, self.recency, changed_chains)
        self.behind = WriteBehind(self.tiers, Tidying(self.tiers, self.pins, self.holds))
        self.worker = Worker(self.tiers, self.disk, self.behind, self.recency)

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Wraps a request."""
        try:
            with self.behind.giving_way():
                yield
        finally:
            if self.tiers.ram.has_queued(self.tiers.ram.mark()):
                self.worker.wake()

    def touch(self, uses: Sequence[Use]) -> dict[bytes, int]:
        """Gives a prompt's records new stamps in RAM. The head gets the latest, so it outlives what depends on it."""
        stamps = dict(zip((use.record.key for use in reversed(uses)), self.clock.stamps(len(uses)), strict=True))
        self.tiers.ram.touch(stamps)
        return stamps

    def note_use(self, uses: Sequence[Use], hit_on: bytes | None = None) -> None:
        """For the index, which infers the last use of a block from its children's."""
        rows = [use.record.key for use in uses if use.record.kind <= Kind.BLOCK]
        self.recency.note_use([*rows[-1:], *(use.record.key for use in uses if use.record.kind > Kind.BLOCK)], hit_on)
