"""Flush."""

from concurrent import futures

from kvstore.engine.deferred_state import DeferredState
from kvstore.engine.disk_thread import DiskThread
from kvstore.engine.model_registry import ModelRegistry
from kvstore.engine.pruner import Pruner
from kvstore.engine.recency import Recency
from kvstore.engine.role_changes import RoleChanges
from kvstore.engine.ssd_manager import SsdManager
from kvstore.engine.ssd_writer import SsdWriter
from kvstore.ram.tier import RamTier
from kvstore.retention.quotas import Quotas
from kvstore.shared.tier import SharedTier

STALL_SECONDS = 30.0


class Flusher:
    """Has all that was put written and uploaded, and says truthfully whether it was."""

    def __init__(
        self,
        *,
        ram: RamTier,
        shared: SharedTier | None,
        disk_thread: DiskThread,
        ssd_manager: SsdManager,
        ssd_writer: SsdWriter,
        pruner: Pruner,
        deferred_state: DeferredState,
        role_changes: RoleChanges,
        quotas: Quotas,
        recency: Recency,
        registry: ModelRegistry,
    ) -> None:
        self._ram = ram
        self._shared = shared
        self._disk_thread = disk_thread
        self._ssd_manager = ssd_manager
        self._ssd_writer = ssd_writer
        self._pruner = pruner
        self._deferred_state = deferred_state
        self._role_changes = role_changes
        self._quotas = quotas
        self._recency = recency
        self._registry = registry

    def flush(self) -> str | None:
        """Waits until all that was put so far is durable. Returns None if it is, and else why not."""
        problem = self.flush_to_ssd()
        if self._shared is None:
            return problem
        return self._shared.flush() or (None if self._ssd_manager.is_off else problem)

    def flush_to_ssd(self, stall_seconds: float = STALL_SECONDS) -> str | None:
        """Writes all that was put so far to the SSD.

        Returns None if it is there, and else why not. The answer comes from each record's durability, so it is the same
        however often it is asked.
        """
        disk_thread = self._disk_thread

        def retry() -> None:
            disk_thread.poll_ssd(now=True)
            self._ssd_writer.retry(now=True)

        def write_back() -> None:
            try:
                for _ in range(self._pruner.backlog):  # So that nothing is written that has been superseded.
                    disk_thread.run_maintenance()
            finally:
                self._deferred_state.write_all()

        def finish() -> None:
            while disk_thread.run_maintenance() and self._quotas.by_id:
                pass
            self._recency.save(now=True)
            self._registry.save()

        for stage in (retry, write_back, finish):
            sequence = self._ram.queue.last_sequence()
            if not self._await(disk_thread.submit_task(stage, after_writes=stage is not retry), stall_seconds):
                return f"the disk has made no progress in {stall_seconds:.0f} seconds"
        if self._ssd_manager.is_off:
            return "there is no SSD tier"
        if self._ssd_manager.problem:
            return self._ssd_manager.problem
        if pending := self._ram.queue.count_pending(sequence):
            return self._ssd_writer.problem or f"{pending} records are in RAM alone, since the SSD has no room for them"
        if self._role_changes.pending:
            return "the SSD has not taken the note that makes a checkpoint permanent"
        return None

    def _await(self, task: "futures.Future[None]", stall_seconds: float) -> bool:
        """Returns True once the task is done, or False if the disk thread stalls for that long."""
        rounds = None
        while rounds != self._disk_thread.rounds:
            rounds = self._disk_thread.rounds
            if futures.wait([task], stall_seconds).done:
                return True
        return False
