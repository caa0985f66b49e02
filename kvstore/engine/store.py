"""The store as the daemon sees it: the workers' verbs, and its life from start to stop."""

import logging
import threading
import time
from collections.abc import Callable, Generator
from concurrent import futures
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from kvstore.engine import getting, putting
from kvstore.engine.claims import Claim
from kvstore.engine.disk_thread import Job
from kvstore.engine.parts import Parts
from kvstore.format.layout import check_model
from kvstore.ram import memory
from kvstore.ram.arena import Slot
from kvstore.ram.pressure import PressureGovernor
from kvstore.ssd.volume import LEAST_COMMIT_BYTES
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput
from kvstore.wire.limits import GIB, MIB, MIN_BUDGET_BYTES, MIN_DISK_BUDGET_BYTES
from kvstore.wire.text import format_size

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
_STALL_SECONDS = 30.0
_LAST_STALL_SECONDS = 240.0  # The service allows five minutes for a stop.
_SHRINK_WAIT_SECONDS = 3.0
_SHRINK_POLL_SECONDS = 0.02
_MAX_COMMIT_BYTES = 128 * MIB


@dataclass(frozen=True)
class Config:
    directory: Path
    budget_bytes: int | None = None
    disk_budget_bytes: int | None = None
    daily_write_bytes: int | None = None
    shared_url: str | None = None


def _affordable(budget_bytes: int | None) -> int:
    total = memory.total_bytes()
    if budget_bytes is None:
        return total // 4
    if budget_bytes < MIN_BUDGET_BYTES:
        raise InvalidInput(f"a budget of {format_size(budget_bytes)} is too small; did you leave out the unit?")
    spare = max(total * 3 // 4, total - 16 * GIB) // MIB * MIB
    if budget_bytes > spare:
        log.warning(
            "the budget of %s is more than this machine can spare; lowered to %s",
            format_size(budget_bytes),
            format_size(spare),
        )
    return min(budget_bytes, spare)


def _check_disk_budget(num_bytes: int | None) -> None:
    if num_bytes and num_bytes < MIN_DISK_BUDGET_BYTES:
        raise InvalidInput(f"a disk budget of {format_size(num_bytes)} is too small; give 4M or more, or 0")


class Store:
    """Safe for threads. It runs two of its own: the worker, and a ticker that never waits for the disk's writes."""

    def __init__(self, config: Config, under_pressure: Callable[[], bool] = memory.under_pressure) -> None:
        _check_disk_budget(config.disk_budget_bytes)
        budget_bytes = _affordable(config.budget_bytes)
        self.parts = parts = Parts(config.directory, budget_bytes, config.daily_write_bytes, config.shared_url)
        self.ram = parts.tiers.ram
        self._set_budget(budget_bytes)
        parts.ssd_manager.start(config.disk_budget_bytes)
        self._under_pressure, self._governor = under_pressure, PressureGovernor(self.ram)
        self._stopping = threading.Event()
        self._ticker = threading.Thread(target=self._keep_ticking, name="kvstore-tick", daemon=True)
        self._ticker.start()
        parts.disk_thread.start()
        parts.prefetcher.start()
        parts.disk_thread.submit_job(self._fit_disk(None))

    def get(self, query: pb.Query, client_reads_files: bool) -> Generator[getting.GetStep, None, None]:
        return getting.get(self.parts, query, client_reads_files)

    def lookup(self, query: pb.Query) -> pb.LookupResponse:
        return getting.lookup(self.parts, query)

    def read_ahead(self, model: pb.Model, announce: Callable[[Slot], None] | None) -> pb.ReadAheadResponse:
        check_model(model)
        self.parts.registry.note_model(model)
        self.parts.prefetcher.for_model(model, announce)
        return pb.ReadAheadResponse()

    def report(self, report: pb.ReportRequest) -> pb.ReportResponse:
        check_model(report.model)
        self.parts.registry.take_report(report)
        self.parts.activity.note_live_hits(report.tokens_live)
        return pb.ReportResponse()

    def claim(self, request: pb.ClaimRequest) -> AbstractContextManager[Claim]:
        return self.parts.claims.open(request, self.parts.tiers.tree)

    def put(
        self, start: pb.PutStart, leased: bool, free: Callable[[Slot], None]
    ) -> Generator[putting.PutStep, None, None]:
        return putting.put(self.parts, start, leased, free)

    # ---- Durability ----

    def flush(self) -> str | None:
        """Why not all that was put so far is durable; None if it is."""
        parts = self.parts
        problem = self.flush_to_ssd(_STALL_SECONDS)
        if parts.shared is None:
            return problem
        return parts.shared.flush() or (None if parts.ssd_manager.is_off else problem)

    def flush_to_ssd(self, stall_seconds: float = _STALL_SECONDS) -> str | None:
        """The answer comes from the state of the records, so it is the same however often it is asked."""
        parts, disk_thread = self.parts, self.parts.disk_thread

        def retry() -> None:
            disk_thread.poll_ssd(now=True)
            parts.ssd_writer.retry(now=True)

        def write_back() -> None:
            try:
                for _ in range(parts.pruner.backlog):  # So that nothing is written that has been superseded.
                    disk_thread.run_maintenance()
            finally:
                parts.deferred_state.write_all()

        def finish() -> None:
            while disk_thread.run_maintenance() and parts.quotas.by_id:
                pass
            parts.recency.save(now=True)
            parts.registry.save()

        for stage in (retry, write_back, finish):
            sequence = self.ram.last_sequence()
            if not self._await(disk_thread.submit_task(stage, after_writes=stage is not retry), stall_seconds):
                return f"the disk has made no progress in {stall_seconds:.0f} seconds"
        if parts.ssd_manager.is_off:
            return "there is no SSD tier"
        if parts.ssd_manager.problem:
            return parts.ssd_manager.problem
        if pending := self.ram.count_pending(sequence):
            return parts.ssd_writer.problem or f"{pending} records are in RAM alone, since the SSD has no room for them"
        if parts.role_changes.pending:
            return "the SSD has not taken the note that makes a checkpoint permanent"
        return None

    def _await(self, task: "futures.Future[None]", stall_seconds: float) -> bool:
        """For as long as the disk thread gets on."""
        rounds = None
        while rounds != self.parts.disk_thread.rounds:
            rounds = self.parts.disk_thread.rounds
            if futures.wait([task], stall_seconds).done:
                return True
        return False

    def close(self) -> str | None:
        """Flushes, and marks the directory as sound for the next start. Says why, if something that was put is lost."""
        parts = self.parts
        parts.disk_thread.end_jobs()
        parts.prefetcher.stop()
        problem = self.flush_to_ssd(_LAST_STALL_SECONDS)
        parts.deferred_state.write_all()  # The flush may not have got so far.
        lost = (
            problem
            if not parts.ssd_manager.is_off and (self.ram.has_unwritten() or parts.role_changes.pending)
            else None
        )
        if parts.shared:
            not_uploaded = parts.shared.flush()
            parts.shared.close()
            if parts.ssd_manager.is_off:
                lost = not_uploaded
            elif not_uploaded:
                log.warning("%s; the uploads go on after the next start", not_uploaded)
        self._stopping.set()
        self._ticker.join()
        parts.loaders.shutdown(cancel_futures=True)
        if parts.disk_thread.stop(_STALL_SECONDS) and parts.prefetcher.join(_STALL_SECONDS):
            parts.ssd_manager.close()
        return lost

    # ---- Budgets ----

    @property
    def pin_limit_bytes(self) -> int:
        budget_bytes = self.ram.usage().budget_bytes
        return min(budget_bytes, self.parts.ssd_manager.budget_bytes or budget_bytes) // 2

    def _set_budget(self, budget_bytes: int) -> None:
        """A large budget pays for larger commits, of which the SSD then needs fewer."""
        commit_bytes = min(max(budget_bytes // 64 // MIB * MIB, LEAST_COMMIT_BYTES), _MAX_COMMIT_BYTES)
        self.ram.set_budget(budget_bytes, external_bytes=commit_bytes - LEAST_COMMIT_BYTES)
        self.parts.ssd_manager.set_commit_bytes(commit_bytes)

    def _fit_disk(self, budget_bytes: int | None) -> Job[None]:
        parts = self.parts
        if budget_bytes == 0:
            parts.ssd_manager.turn_off()
        elif budget_bytes:
            parts.ssd_manager.turn_on(budget_bytes)
        parts.pins.expire(self.pin_limit_bytes)
        if ssd := parts.tiers.ssd:
            yield from ssd.fit(budget_bytes or ssd.budget_bytes)

    def resize(self, budget_bytes: int | None, disk_budget_bytes: int | None) -> pb.ResizeResponse:
        _check_disk_budget(disk_budget_bytes)
        if disk_budget_bytes == 0:
            self.parts.ssd_manager.check_present()
        if budget_bytes is not None:
            self._set_budget(_affordable(budget_bytes))
        self.parts.disk_thread.submit_job(self._fit_disk(disk_budget_bytes)).result()
        self.ram.fit()
        return pb.ResizeResponse(
            budget_bytes=self.ram.usage().budget_bytes, disk_budget_bytes=self.parts.ssd_manager.budget_bytes
        )

    def shrink(self, num_bytes: int) -> int:
        """Gives that much of the RAM tier back to the system for a while, and returns the bytes that have gone.

        It waits a few seconds for records that are leased or not yet written. The ticker frees those that take longer.
        """
        if not num_bytes:
            return 0
        used_bytes, deadline = self.ram.usage().used_bytes, time.monotonic() + _SHRINK_WAIT_SECONDS
        self._governor.shrink(num_bytes)
        while True:
            mapped_bytes = self.ram.fit(idle_seconds=0)
            if mapped_bytes <= self.ram.usage().limit_bytes or time.monotonic() > deadline:
                # A free range in a segment that is still mapped keeps its pages, so it does not count.
                return max(used_bytes - mapped_bytes, 0)
            self.parts.disk_thread.submit_task(
                lambda: None, after_writes=True
            )  # Writes that are awaited are not delayed.
            time.sleep(_SHRINK_POLL_SECONDS)

    def _keep_ticking(self) -> None:
        while not self._stopping.wait(_TICK_SECONDS):
            try:
                self._tick()
            except Exception:
                log.exception("housekeeping failed, and goes on")

    def _tick(self) -> None:
        parts = self.parts
        self._governor.tick(self._under_pressure())
        self.ram.fit()
        if parts.pins.expire(self.pin_limit_bytes):
            parts.disk_thread.submit_task(parts.pins.save)
        if parts.registry.take_turn_to_save():
            parts.disk_thread.submit_task(parts.registry.save)
        parts.deferred_state.write_idle()
        parts.usage_by_model.refresh()
