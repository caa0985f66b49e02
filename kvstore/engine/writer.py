"""The one thread that changes the SSD. It writes behind the puts, and runs whatever removes records."""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Container, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, TypeVar

from kvstore.engine.tidying import made_redundant
from kvstore.engine.tiers import LocalTiers
from kvstore.format.records import Kind
from kvstore.ram.arena import chunks
from kvstore.ram.tier import Entry, State
from kvstore.ssd.space import Space
from kvstore.wire.errors import Damage, KVStoreError

log = logging.getLogger(__name__)
T = TypeVar("T")

_TICK_SECONDS = 1.0
_TOUCH_SECONDS = 5.0
_MAX_PENDING_TOUCHES = 20_000
_MAX_BATCH_RECORDS = 256
_MAX_YIELD_SECONDS = 1.0
_STALL_SECONDS = 30.0


class Writer:
    def __init__(self, tiers: LocalTiers, pinned: Container[bytes]) -> None:
        self._tiers, self._ram, self._pinned = tiers, tiers.ram, pinned
        self.space: Space | None = None
        self.problem = ""
        """Why the SSD takes no writes; empty when it does."""
        self._jobs: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._touches: dict[bytes, int] = {}
        self._hits: Counter[bytes] = Counter()
        self._touched_at = self._idle_at = time.monotonic()
        self._retry_at = 0.0
        self._transfers = self._flushes = self._rounds = self._refusals = 0
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="kvstore-writer", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> bool:
        """Call after a flush. False if the thread is stuck on the disk."""
        with self._ram.changed:
            self._stopping = True
            self._ram.changed.notify_all()
        self._thread.join(_STALL_SECONDS)
        return not self._thread.is_alive()

    # ---- For other threads ----

    def submit(self, job: Callable[[], T]) -> "Future[T]":
        """Runs a job between two batches, on a store that has been repaired."""
        future: Future[T] = Future()
        with self._ram.changed:
            self._jobs.append((job, future))
            self._ram.changed.notify_all()
        return future

    def call(self, job: Callable[[], T]) -> T:
        return self.submit(job).result()

    def note_use(self, keys: Sequence[bytes], hit_on: bytes | None = None) -> None:
        """Recency reaches the index in batches, so that hits cost the SSD next to nothing."""
        now = time.time_ns()
        with self._ram.changed:
            if self._tiers.ssd and len(self._touches) < _MAX_PENDING_TOUCHES:
                self._touches.update(dict.fromkeys(keys, now))
            if hit_on and (hit_on in self._hits or len(self._hits) < _MAX_PENDING_TOUCHES):
                self._hits[hit_on] += 1

    def unsaved_hits(self) -> Counter[bytes]:
        with self._ram.changed:
            return self._hits.copy()

    @contextmanager
    def yielding(self) -> Iterator[None]:
        """While a worker waits for a transfer, writing that can wait leaves it the cores."""
        with self._ram.changed:
            self._transfers += 1
        try:
            yield
        finally:
            with self._ram.changed:
                self._transfers -= 1
                self._ram.changed.notify_all()

    def flush(self) -> str:
        """Waits for all that is queued now. Returns why not all is durable; empty if it is."""
        ram = self._ram
        with ram.changed:
            ticket, rounds = ram.last_ticket, self._rounds
            self._flushes += 1
            self._retry_at = 0.0
            ram.changed.notify_all()
            try:
                while (first := next(iter(ram.unwritten.values()), None)) and first.ticket <= ticket:
                    if self.problem and self._rounds > rounds + 1:
                        return self.problem
                    if not self._await_round():
                        return f"the disk has made no progress in {_STALL_SECONDS:.0f} seconds"
            finally:
                self._flushes -= 1
            refused, self._refusals = self._refusals, 0
        self.call(lambda: None)  # The last batch's tidying, and the recency order.
        if self.space is None or not self.space.budget_bytes:
            return "there is no SSD tier"
        return f"{refused} records did not reach the SSD, for lack of room" if refused else ""

    def _await_round(self) -> bool:
        seen = self._rounds
        return self._ram.changed.wait_for(lambda: self._rounds != seen, _STALL_SECONDS)

    # ---- The thread ----

    def _has_work(self) -> bool:
        now, ram = time.monotonic(), self._ram
        if self._jobs or self._stopping:
            return True
        if not ram.unwritten:
            self._idle_at = now
            return False
        if self._flushes:
            return True
        urgent = ram.waiting or ram.unwritten_bytes > ram.limit_bytes // 2 or now > self._idle_at + _MAX_YIELD_SECONDS
        return now >= self._retry_at and bool(urgent or not self._transfers)

    def _run(self) -> None:
        while not self._stopping:
            with self._ram.changed:
                has_work = self._ram.changed.wait_for(self._has_work, _TICK_SECONDS)
                job = self._jobs.popleft() if self._jobs else None
            try:
                self._maintain(thoroughly=bool(job))
                if has_work and not job and not self._stopping:
                    self._write_batch()
            except Exception as error:
                self._failed(error)
            with self._ram.changed:
                self._rounds += 1
                self._ram.changed.notify_all()
            if job:
                self._run_job(*job)

    def _run_job(self, job: Callable[[], Any], future: "Future[Any]") -> None:
        try:
            future.set_result(job())
        except (Damage, OSError) as error:
            self._failed(error)
            future.set_exception(KVStoreError(f"the SSD tier failed, and is being repaired: {error}"))
        except Exception as error:
            future.set_exception(error)

    def _failed(self, error: Exception) -> None:
        if not isinstance(error, Damage | OSError):
            log.exception("the writer failed")
        if ssd := self._tiers.ssd:
            if isinstance(error, Damage) and not ssd.needs_repair:
                ssd.index_is_damaged(error)
            ssd.needs_rebuild = True  # The step may have reached a volume and not the index.
        if not isinstance(error, Damage):
            self._set_problem(f"writing failed: {error}")

    def _set_problem(self, problem: str) -> None:
        if problem and not self.problem:
            log.warning("%s; new caches stay in RAM alone until that changes", problem)
        elif self.problem and not problem:
            log.info("writing to the SSD again")
        with self._ram.changed:
            self.problem = problem
            self._ram.can_drop_unwritten = bool(problem) or self.space is None
            self._retry_at = time.monotonic() + _TICK_SECONDS if problem else 0.0

    def _maintain(self, thoroughly: bool) -> None:
        ssd = self._tiers.ssd
        if ssd is None or self.space is None:
            return
        ssd.check_index_size()
        if ssd.needs_repair and (ssd.index is None or self.space.can_repair()):
            ssd.repair()
            self._tiers.reconcile()
        due = time.monotonic() > self._touched_at + _TOUCH_SECONDS or self._ram.unwritten
        if self._touches and (due or thoroughly) and self.space.can_repair():
            self._save_touches()

    def _save_touches(self) -> None:
        assert self._tiers.ssd
        with self._ram.changed:
            touches, self._touches = self._touches, {}
            hits, self._hits = self._hits, Counter()
        self._touched_at = time.monotonic()
        with self._tiers.ssd.sound_index.edit() as edit:
            for key, stamp in touches.items():
                # The use of something that is in RAM alone counts for its nearest ancestor on the SSD.
                while not (placed := edit.placed(key)) and (resident := self._ram.find(key)):
                    key = resident.parent
                if placed:
                    edit.touch(placed.record, stamp)
                    edit.note_use(placed.record.root, hits.pop(placed.record.root, 0), stamp)
        with self._ram.changed:
            self._hits.update({root: count for root, count in hits.items() if self._ram.find(root)})

    def _take_batch(self) -> list[Entry]:
        batch: list[Entry] = []
        room = self.space.batch_bytes if self.space else 0
        with self._ram.changed:
            for entry in self._ram.unwritten.values():
                room -= entry.record.size + len(entry.record.tokens) + len(entry.record.info)
                if batch and (room < 0 or len(batch) == _MAX_BATCH_RECORDS):
                    break
                entry.leases += 1
                batch.append(entry)
        return batch

    def _write_batch(self) -> None:
        batch = self._take_batch()
        try:
            if self.space and self.space.budget_bytes:
                obstacle = self.space.obstacle(sum(entry.record.size for entry in batch))
                if obstacle:
                    self._set_problem(obstacle)
                    return
                safe = self._write(self.space, batch)
                self._set_problem("")
            else:
                safe = batch
            for entry in batch:
                if entry.state == State.UNWRITTEN:
                    self._ram.set_state(entry, State.VOLATILE)
        finally:
            self._ram.release(batch)
        for entry in safe:
            if entry.state != State.REMOVED:
                redundant = made_redundant(self._tiers, entry.record)
                self._tiers.remove([record for record in redundant if record.key not in self._pinned])

    def _write(self, space: Space, batch: list[Entry]) -> list[Entry]:
        """Returns the entries that the SSD took."""
        ssd = self._tiers.ssd
        assert ssd
        keys: set[bytes] = set()
        fresh = []
        for entry in batch:
            record = entry.record
            if (stored := ssd.find(record.key)) and not stored.lost:
                self._ram.demote_duplicate(entry)
            elif record.kind == Kind.ROOT or record.parent in keys or ssd.has(record.parent):
                keys.add(record.key)
                fresh.append(entry)
            else:
                self._refusals += 1
        if not fresh:
            return []
        need = space.cost_bytes(entry.record for entry in fresh)
        own = keys | {entry.record.parent for entry in fresh}
        if not space.make_room(need, max(entry.used_at for entry in fresh), own):
            self._refusals += len(fresh)
            return []
        ssd.write(space.volume_for(need), [(entry.record, chunks(entry.slot), entry.used_at) for entry in fresh])
        for entry in fresh:
            self._ram.set_state(entry, State.WRITTEN)
        return fresh
