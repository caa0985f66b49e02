"""Clears the files of what evictions have removed, and finishes that if a crash has cut it short."""

from contextlib import suppress

from kvstore.engine.disk_thread import DiskThread, Job
from kvstore.engine.eviction_log import EvictionLog
from kvstore.engine.tiers import LocalTiers
from kvstore.ssd.tier import SsdTier
from kvstore.wire.errors import Unavailable


class Scrubber:
    """Runs the scrubs that the log of evictions calls for, and keeps that log on the SSD."""

    def __init__(self, tiers: LocalTiers, disk_thread: DiskThread, log: EvictionLog) -> None:
        self._tiers, self._disk_thread, self._log = tiers, disk_thread, log
        self._resumed: SsdTier | None = None

    def save_log(self) -> None:
        """Saves the log before a removal, so that the next start knows of it. A full disk does not stop the removal."""

        def save() -> None:
            if ssd := self._tiers.ssd:
                ssd.make_way_for_deletes()
                with suppress(OSError):
                    self._log.save()

        self._disk_thread.call(save)

    def scrub(self) -> Job[None]:
        """Clears the files of all that has been deleted. Raises Unavailable if one of them cannot be cleared."""
        evictions = self._log.to_scrub()
        if ssd := self._tiers.ssd:
            yield from ssd.scrub()
            yield  # A damaged file cannot be scrubbed. The disk thread now replaces it, if it can.
            if ssd.needs_repair:
                raise Unavailable(
                    "a damaged file may still hold what was evicted, and the file system has no room for a repair; "
                    "free some space and evict again"
                )
        self._log.note_scrubbed(evictions)
        self._log.save()

    def resume(self) -> None:
        """Starts the scrub that is still owed when a store has just been opened. It does not wait."""
        ssd = self._tiers.ssd
        if ssd is not self._resumed:
            self._resumed = ssd
            if ssd and self._log.to_scrub():
                self._disk_thread.submit_job(self.scrub())
