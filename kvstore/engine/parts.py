"""The parts of a running store, wired together."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from kvstore.engine.activity import Activity
from kvstore.engine.capping import Capping
from kvstore.engine.claims import Claims
from kvstore.engine.disk import Disk
from kvstore.engine.ledger import Ledger
from kvstore.engine.misses import Misses
from kvstore.engine.read_ahead import ReadAhead
from kvstore.engine.recency import Recency
from kvstore.engine.register import Register
from kvstore.engine.roles import Roles
from kvstore.engine.tidying import Tidying
from kvstore.engine.tiers import LocalTiers
from kvstore.engine.worker import Worker
from kvstore.engine.write_back import WriteBack
from kvstore.engine.write_behind import WriteBehind
from kvstore.format.clock import Clock
from kvstore.format.totals import ChangedChains
from kvstore.matching.ghosts import Ghosts
from kvstore.ram.tier import RamTier
from kvstore.retention.holds import Holds
from kvstore.retention.pins import Pins
from kvstore.retention.quotas import Quotas
from kvstore.shared.tier import SharedTier
from kvstore.ssd.files import Counters, Wiring


class Parts:
    """What gets, puts and the administrator's verbs work with. It starts no thread of the worker's."""

    def __init__(
        self, directory: Path, budget_bytes: int, daily_write_bytes: int | None, shared_url: str | None
    ) -> None:
        changed_chains = ChangedChains()
        self.clock, self.pins, self.holds = Clock(), Pins(), Holds()
        self.ghosts, self.quotas, self.claims = Ghosts(), Quotas(), Claims()
        self.activity, self.ssd_counters = Activity(), Counters()
        self.register, self.misses = Register(), Misses()
        self.tiers = LocalTiers(RamTier(budget_bytes, self.pins, changed_chains, self.ghosts))
        # More threads than cores, since each waits for the disk part of the time.
        self.loaders = ThreadPoolExecutor(min(6 + (os.cpu_count() or 1), 14), "kvstore-load")
        self.shared = SharedTier(shared_url, self.tiers) if shared_url else None
        wiring = Wiring(
            self.clock, self.ssd_counters, changed_chains, self.ghosts, self.tiers, lambda: self.recency.save(now=True)
        )
        self.disk = Disk(
            directory, daily_write_bytes, self.tiers, wiring, self.pins, self.quotas, self.register, self.shared
        )
        self.recency = Recency(self.tiers, self.clock, changed_chains)
        self.ledger = Ledger(self.tiers, self.recency, changed_chains)
        self.roles = Roles(self.tiers, self.disk, self.holds)
        self.back = WriteBack(self.tiers.ram, self.upload)
        self.tidying = Tidying(self.tiers, self.pins, self.holds, self.back, self.recency)
        self.behind = WriteBehind(self.tiers, self.tidying)
        self.ahead = ReadAhead(self.tiers, lambda: self.behind.transfers > 0)
        self.capping = Capping(self.tiers, self.ledger, self.quotas, self.pins, self.ghosts)
        self.worker = Worker(
            self.tiers,
            self.disk,
            self.behind,
            self.recency,
            chores=[self.roles.write, self.tidying.tidy, self.capping.enforce],
        )

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Wraps a request."""
        try:
            with self.behind.giving_way():
                yield
        finally:
            if self.tiers.ram.has_queued(self.tiers.ram.mark()):
                self.worker.wake()

    def upload(self, checkpoint: bytes) -> None:
        if self.shared:
            self.shared.offer(checkpoint)
