"""Opens and closes the SSD tier: at the start, on a resize, and as its folder or drive goes and returns."""

import logging
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from pathlib import Path

from kvstore.engine.eviction_log import EvictionLog
from kvstore.engine.model_registry import ModelRegistry
from kvstore.engine.tiers import LocalTiers
from kvstore.matching.ghosts import Ghosts
from kvstore.retention.pins import Pins
from kvstore.retention.quotas import Quotas
from kvstore.shared.tier import SharedTier
from kvstore.ssd import backups
from kvstore.ssd.directory import Directory, DriveAbsent, contains_volumes
from kvstore.ssd.tier import SsdTier
from kvstore.wire.errors import Damage, KVStoreError, Unavailable

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
_NO_LIMIT_BYTES = 2**62
_BUDGET_BYTES_PER_GHOST = 8192


class SsdManager:
    """Opens and closes the SSD tier.

    The tier is off, open, or away. After the start, only the disk thread calls these methods.
    """

    def __init__(
        self,
        path: Path,
        open_tier: Callable[[Directory, int | None], SsdTier],
        tiers: LocalTiers,
        ghosts: Ghosts,
        pins: Pins,
        quotas: Quotas,
        registry: ModelRegistry,
        evictions: EvictionLog,
        shared: SharedTier | None,
    ) -> None:
        self._path, self._open_tier = path, open_tier
        self._tiers, self._ghosts, self._pins, self._shared = tiers, ghosts, pins, shared
        self._quotas, self._registry, self._evictions = quotas, registry, evictions
        self.given_budget_bytes: int | None = 0
        """0 while the tier is off, and None for the default."""
        self.problem: str | None = None
        """Why the tier is away."""
        self._budget_at_start: int | None = None
        self._commit_bytes = self._last_budget_bytes = 0
        self._device: int | None = None
        self._retry_at = 0.0

    @property
    def is_off(self) -> bool:
        return self.given_budget_bytes == 0

    @property
    def budget_bytes(self) -> int:
        """Returns the budget as it stands. A default one is 0 until its drive has been there."""
        ssd = self._tiers.ssd
        return ssd.budget_bytes if ssd else self.given_budget_bytes or self._last_budget_bytes

    def check_present(self) -> None:
        """Raises Unavailable if the drive is away.

        Call it before removing anything on purpose, which would come back with the drive.
        """
        ssd = self._tiers.ssd
        if self.problem or (ssd and not ssd.is_in_place()):
            problem = self.problem or f"the store's directory {self._path} has gone"
            raise Unavailable(f"{problem}, so nothing has changed; try again when it is back")

    def set_commit_bytes(self, num_bytes: int) -> None:
        """Sets the size of a volume's commits, for this tier and any that is opened later."""
        self._commit_bytes = num_bytes
        if ssd := self._tiers.ssd:
            ssd.set_commit_bytes(num_bytes)

    def start(self, budget_bytes: int | None) -> None:
        """Opens the tier, unless the budget is 0.

        The store remembers this budget, unlike that of a resize or of a check.
        """
        self._budget_at_start = budget_bytes
        if budget_bytes != 0:
            self.turn_on(budget_bytes)

    def turn_on(self, budget_bytes: int | None) -> None:
        """Opens the tier if it is not open.

        Raises InvalidInput for a directory that cannot be ours. An absent drive is waited for.
        """
        earlier, self.given_budget_bytes = self.given_budget_bytes, budget_bytes
        try:
            if self._tiers.ssd is None:
                self._open()
        except DriveAbsent as error:
            self._set_away(str(error))
        except BaseException:
            self.given_budget_bytes = earlier
            raise

    def _open(self) -> None:
        directory = Directory(self._path, self._device)
        try:
            ssd = self._open_tier(directory, self.given_budget_bytes)
        except BaseException:
            directory.close()
            raise
        self._device = directory.device
        backups.exclude(self._path)
        if self._budget_at_start:
            ssd.remember_budget(self._budget_at_start)
        if self._commit_bytes:
            ssd.set_commit_bytes(self._commit_bytes)
        if not ssd.has_index:
            try:
                ssd.rebuild_now()  # Before the first request, which would otherwise miss.
            except (Damage, OSError) as error:
                log.warning("cannot write an index yet: %s", error)
        self._attach(ssd)
        if self.problem:
            log.info("the SSD tier is back in %s", self._path)
        self.problem = None

    def _attach(self, ssd: SsdTier | None) -> None:
        metadata = ssd.metadata if ssd else None
        self._pins.attach(metadata)
        self._quotas.attach(metadata)
        self._registry.attach(metadata)
        self._evictions.attach(metadata)
        self._ghosts.load((metadata and metadata.read_metadata("ghosts")) or ())
        if self._shared:
            self._shared.attach(metadata)
        self._last_budget_bytes = self.budget_bytes
        self._tiers.ssd = ssd
        self._tiers.rebuilt()

    def _set_away(self, problem: str) -> None:
        if not self.problem:
            log.warning("%s; new caches stay in RAM alone until it is back", problem)
        self.problem, self._retry_at = problem, time.monotonic() + _RETRY_SECONDS

    def poll(self, now: bool = False) -> bool:
        """Closes a tier whose directory has gone, or opens one that is back, and returns True if it did either."""
        ssd = self._tiers.ssd
        if ssd and not ssd.is_in_place():
            self._set_away(f"the store's directory {self._path} has gone")
            self._attach(None)
            ssd.close()
            return True
        if ssd or self.is_off or not (now or time.monotonic() >= self._retry_at):
            return False
        try:
            self._open()
        except (KVStoreError, OSError) as error:
            self._set_away(str(error))
        return self._tiers.ssd is not None

    def fit(self) -> Generator[None, None, None]:
        """Evicts in slices until the tier, if it is open by then, is within its budget."""
        if ssd := self._tiers.ssd:
            yield from ssd.fit(self.given_budget_bytes)

    def _save_ghosts(self, ssd: SsdTier) -> None:
        ghosts = self._ghosts.dump(ssd.budget_bytes // _BUDGET_BYTES_PER_GHOST)
        if ghosts != (ssd.metadata.read_metadata("ghosts") or []):
            with suppress(OSError):  # They only explain misses.
                ssd.metadata.write_metadata("ghosts", ghosts)

    def forget_ghosts(self) -> None:
        """Forgets the keys of evicted records, in memory and on disk."""
        self._ghosts.clear()
        if ssd := self._tiers.ssd:
            self._save_ghosts(ssd)

    def close(self) -> None:
        """Saves the registry and the ghosts, and closes the tier. Nothing may be reading or writing."""
        if ssd := self._tiers.ssd:
            self._registry.save()
            self._save_ghosts(ssd)
            ssd.close(is_unused=True)

    def has_closed_store(self) -> bool:
        """Returns True if the tier is off, and its folder holds what an earlier daemon stored."""
        return self.is_off and contains_volumes(self._path)

    def empty_closed_store(self) -> None:
        """Empties such a folder. Raises InvalidInput if another daemon is using it."""
        if self.has_closed_store():
            self.turn_on(_NO_LIMIT_BYTES)
            self.forget_ghosts()
            self._evictions.save()
            self.turn_off()

    def turn_off(self) -> None:
        """Empties the tier. What is in RAM stays there."""
        ssd, ram = self._tiers.ssd, self._tiers.ram
        if ssd:
            ssd.wipe()
            self._tiers.rebuilt()
            self._pins.keep_only({entry.record.key for entry in ram.entries()}.__contains__)
            self._pins.save()
            self._attach(None)
            ssd.close()
        self.given_budget_bytes, self._last_budget_bytes, self.problem = 0, 0, None
