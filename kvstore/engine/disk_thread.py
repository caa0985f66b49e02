"""The one thread that changes the SSD, or removes records on purpose."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from kvstore.engine.recency import Recency
from kvstore.engine.ssd_manager import SsdManager
from kvstore.engine.ssd_writer import SsdWriter
from kvstore.engine.tiers import LocalTiers
from kvstore.wire.errors import Damage, KVStoreError, Unavailable

log = logging.getLogger(__name__)
T = TypeVar("T")

Job = Generator[None, None, T]
"""Long work. It yields between slices, and must expect the store to have changed when it goes on."""

MaintenanceStep = Callable[[], bool]
"""Does one slice of some standing work, and says whether there was any."""

_TICK_SECONDS = 0.25
_REPAIR_PAUSE_SECONDS = 2.0


@dataclass(eq=False)
class _Work:
    slices: Job[Any]
    result: "Future[Any]"
    after_sequence: int = 0
    """It waits until the records that were queued by this sequence number have been written or refused."""


def as_job(task: Callable[[], T]) -> Job[T]:
    """Wraps a function as a job of one slice."""
    yield from ()
    return task()


class DiskThread:
    """Runs all that changes the SSD, on one thread.

    Each round runs the tasks, writes one batch, and runs one slice of each maintenance step and of a repair or a job.

    A *task* is short, and a *job* long, so no job holds up a write or a flush. Only a rebuild of the index has
    the thread to itself. `_changed` guards the two queues; no other lock is taken under it.
    """

    def __init__(
        self,
        tiers: LocalTiers,
        ssd_manager: SsdManager,
        ssd_writer: SsdWriter,
        recency: Recency,
        maintenance: Sequence[MaintenanceStep],
    ) -> None:
        self._maintenance = maintenance
        self._tiers, self._ssd_manager, self._ssd_writer, self._recency = tiers, ssd_manager, ssd_writer, recency
        self._changed = threading.Condition()
        self._tasks: deque[_Work] = deque()
        self._jobs: deque[_Work] = deque()
        self._repair: Job[None] | None = None
        self._repair_at = 0.0
        self._is_woken = self._takes_no_jobs = self._is_stopping = False
        self.rounds = 0
        self._thread = threading.Thread(target=self._run, name="kvstore-disk", daemon=True)

    def start(self) -> None:
        """Starts the rounds. Work that was submitted earlier runs then."""
        self._thread.start()

    def wake(self) -> None:
        """Starts the next round without waiting for the tick."""
        with self._changed:
            self._is_woken = True
            self._changed.notify()

    def _enqueue(self, queue: deque[_Work], work: _Work) -> "Future[Any]":
        with self._changed:
            if self._is_stopping:
                work.result.set_exception(Unavailable("the daemon is stopping"))
            else:
                queue.append(work)
        self.wake()
        return work.result

    def submit_task(self, task: Callable[[], T], after_writes: bool = False) -> "Future[T]":
        """Queues a short function for the next round, and returns its future.

        With `after_writes`, it runs once all that is queued now has been written or refused.
        """
        sequence = self._tiers.ram.queue.last_sequence() if after_writes else 0
        return self._enqueue(self._tasks, _Work(as_job(task), Future(), sequence))

    def await_writes(self) -> None:
        """Returns once all that is queued now has been written or refused."""
        self.submit_task(lambda: None, after_writes=True).result()

    def submit_job(self, job: Job[T]) -> "Future[T]":
        """Queues long work, and returns its future.

        Jobs run one at a time, on a store that has been repaired if it can be.
        """
        return self._enqueue(self._jobs, _Work(job, Future()))

    def call(self, function: Callable[[], T]) -> T:
        """Runs a function as a job of one slice, and returns its result."""
        return self.submit_job(as_job(function)).result()

    def end_jobs(self) -> None:
        """Fails the jobs that are under way or still to come, so that none delays the last flush."""
        self._takes_no_jobs = True
        self.wake()

    def stop(self, timeout: float) -> bool:
        """Ends the thread, and returns False if it is stuck on the disk."""
        with self._changed:
            self._is_stopping = True
            self._changed.notify()
        self._thread.join(timeout)
        return not self._thread.is_alive()

    # ---- The thread ----

    def _run(self) -> None:
        while not self._is_stopping:
            try:
                is_busy = self._round()
            except (Damage, OSError) as error:  # The tier has noted what it needs.
                log.debug("the SSD tier failed: %s", error)
                is_busy = False
            except Exception:
                log.exception("the disk thread failed, and goes on")
                is_busy = False
            self.rounds += 1
            with self._changed:
                if not (is_busy or self._is_woken or self._is_stopping):
                    self._changed.wait(_TICK_SECONDS)
                self._is_woken = False
        self._drop_repair()
        for queue in (self._tasks, self._jobs):
            self._fail(queue, "the daemon is stopping")

    def _round(self) -> bool:
        """Runs one round, and returns True if there may be more to do at once."""
        if self._takes_no_jobs:
            self._fail(self._jobs, "the daemon is stopping")
        self.poll_ssd()
        self._start_repair()
        ssd = self._tiers.ssd
        if self._repair and ssd and ssd.needs_rebuild:
            self._repair_slice()
            return True
        did_tasks = self._run_tasks()
        self._ssd_writer.retry()
        will_write = self._ssd_writer.is_due(is_awaited=bool(self._tasks))
        self._recency.save()
        if will_write:
            self._ssd_writer.write_batch()
        did_maintenance = self.run_maintenance()
        if self._repair and not self._takes_no_jobs:
            self._repair_slice()
            return True
        has_job = bool(self._jobs)
        if has_job and not self._start_repair():
            self._recency.save(now=True)
            self._slice(self._jobs, self._jobs[0])
        return did_tasks or will_write or did_maintenance or has_job

    def run_maintenance(self) -> bool:
        """Runs one slice of each maintenance step, and returns True if there may be more. For this thread only."""
        ssd = self._tiers.ssd
        if ssd and ssd.needs_rebuild:
            return False
        done = [step() for step in self._maintenance]
        return any(done)

    def poll_ssd(self, now: bool = False) -> None:
        """Has the SSD tier follow its directory, which may go and return, and the free space. For this thread only."""
        ssd = self._tiers.ssd
        if ssd and not ssd.is_in_place():
            self._drop_repair()
            self._fail(self._jobs, "the store's directory has gone")
        has_changed = self._ssd_manager.poll(now)
        if (ssd := self._tiers.ssd) and (has_changed or ssd.follow_free_space()):
            self.submit_job(self._ssd_manager.fit())

    def _start_repair(self) -> bool:
        """Starts a repair if one is needed and possible, and returns True if one is under way."""
        ssd = self._tiers.ssd
        if ssd and self._repair is None and time.monotonic() >= self._repair_at:
            ssd.check_index_size()
            if ssd.needs_repair and ssd.can_repair():
                self._repair = ssd.repair()
        return self._repair is not None

    def _repair_slice(self) -> None:
        assert self._repair
        try:
            next(self._repair)
        except StopIteration:
            self._repair = None
        except Damage:
            self._repair = None  # It has met more damage, and starts again with that.
        except Exception:
            self._repair, self._repair_at = None, time.monotonic() + _REPAIR_PAUSE_SECONDS
            raise

    def _drop_repair(self) -> None:
        if self._repair:
            self._repair.close()
        self._repair = None

    def _run_tasks(self) -> bool:
        with self._changed:
            waiting = list(self._tasks)
        settled = self._tiers.ram.queue.settled_sequence()  # Read once, so that tasks keep their order.
        ready = [work for work in waiting if work.after_sequence <= settled]
        for work in ready:
            self._slice(self._tasks, work)
        return bool(ready)

    def _slice(self, queue: deque[_Work], work: _Work) -> None:
        try:
            next(work.slices)
            return
        except StopIteration as end:
            work.result.set_result(end.value)
        except (Damage, OSError) as error:
            work.result.set_exception(KVStoreError(f"the SSD tier failed: {error}"))
        except Exception as error:
            work.result.set_exception(error)
        with self._changed:
            queue.remove(work)

    def _fail(self, queue: deque[_Work], reason: str) -> None:
        with self._changed:
            tasks = list(queue)
            queue.clear()
        for work in tasks:
            work.slices.close()
            work.result.set_exception(Unavailable(reason))
