"""The one thread that changes the SSD, or removes records on purpose."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from kvstore.engine.disk import Disk
from kvstore.engine.recency import Recency
from kvstore.engine.tiers import LocalTiers
from kvstore.engine.write_behind import WriteBehind
from kvstore.wire.errors import Damage, KVStoreError, Unavailable

log = logging.getLogger(__name__)
T = TypeVar("T")

Job = Generator[None, None, T]
"""Long work. It yields between slices, and must expect the store to have changed when it goes on."""

Chore = Callable[[], bool]
"""Does one slice of some standing work, and says whether there was any."""

_TICK_SECONDS = 0.25
_REPAIR_PAUSE_SECONDS = 2.0


@dataclass(eq=False)
class _Task:
    slices: Job[Any]
    result: "Future[Any]"
    after_mark: int = 0
    """It waits until the records that were queued by this mark have been written or refused."""


def as_job(errand: Callable[[], T]) -> Job[T]:
    yield from ()
    return errand()


class Worker:
    """Each round runs the errands, writes one batch, and runs one slice of each chore and of a repair or a job.

    An *errand* is short, and a *job* long, so no job holds up a write or a flush. Only a rebuild of the index has
    the thread to itself. `_changed` guards the two queues; no other lock is taken under it.
    """

    def __init__(
        self, tiers: LocalTiers, disk: Disk, behind: WriteBehind, recency: Recency, chores: Sequence[Chore]
    ) -> None:
        self._chores = chores
        self._tiers, self._disk, self._behind, self._recency = tiers, disk, behind, recency
        self._changed = threading.Condition()
        self._errands: deque[_Task] = deque()
        self._jobs: deque[_Task] = deque()
        self._repair: Job[None] | None = None
        self._repair_at = 0.0
        self._is_woken = self._takes_no_jobs = self._is_stopping = False
        self.rounds = 0
        self._thread = threading.Thread(target=self._run, name="kvstore-worker", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        with self._changed:
            self._is_woken = True
            self._changed.notify()

    def _enqueue(self, queue: deque[_Task], task: _Task) -> "Future[Any]":
        with self._changed:
            if self._is_stopping:
                task.result.set_exception(Unavailable("the daemon is stopping"))
            else:
                queue.append(task)
        self.wake()
        return task.result

    def errand(self, errand: Callable[[], T], after_writes: bool = False) -> "Future[T]":
        """With `after_writes`, it runs once all that is queued now has been written or refused."""
        mark = self._tiers.ram.mark() if after_writes else 0
        return self._enqueue(self._errands, _Task(as_job(errand), Future(), mark))

    def submit(self, job: Job[T]) -> "Future[T]":
        """Jobs run one at a time, on a store that has been repaired if it can be."""
        return self._enqueue(self._jobs, _Task(job, Future()))

    def call(self, work: Callable[[], T]) -> T:
        """A job of one slice."""
        return self.submit(as_job(work)).result()

    def end_jobs(self) -> None:
        """Before the last flush. Jobs that are under way or still to come fail."""
        self._takes_no_jobs = True
        self.wake()

    def stop(self, timeout: float) -> bool:
        """False if the thread is stuck on the disk."""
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
                log.exception("the worker failed, and goes on")
                is_busy = False
            self.rounds += 1
            with self._changed:
                if not (is_busy or self._is_woken or self._is_stopping):
                    self._changed.wait(_TICK_SECONDS)
                self._is_woken = False
        self._drop_repair()
        for queue in (self._errands, self._jobs):
            self._fail(queue, "the daemon is stopping")

    def _round(self) -> bool:
        """Whether there may be more to do at once."""
        if self._takes_no_jobs:
            self._fail(self._jobs, "the daemon is stopping")
        self.look_after_disk()
        self._start_repair()
        ssd = self._tiers.ssd
        if self._repair and ssd and ssd.needs_rebuild:
            self._repair_slice()
            return True
        did_errands = self._run_errands()
        self._behind.retry()
        will_write = self._behind.is_due(is_awaited=bool(self._errands))
        self._recency.save()
        if will_write:
            self._behind.write_batch()
        did_chores = self.do_chores()
        if self._repair and not self._takes_no_jobs:
            self._repair_slice()
            return True
        has_job = bool(self._jobs)
        if has_job and not self._start_repair():
            self._recency.save(now=True)
            self._slice(self._jobs, self._jobs[0])
        return did_errands or will_write or did_chores or has_job

    def do_chores(self) -> bool:
        """For the worker's thread. One slice of each; whether there may be more."""
        ssd = self._tiers.ssd
        if ssd and ssd.needs_rebuild:
            return False
        done = [chore() for chore in self._chores]
        return any(done)

    def look_after_disk(self, now: bool = False) -> None:
        """For the worker's thread."""
        ssd = self._tiers.ssd
        if ssd and not ssd.is_in_place():
            self._drop_repair()
            self._fail(self._jobs, "the store's directory has gone")
        if self._disk.look_after(now) and (ssd := self._tiers.ssd):
            self.submit(ssd.fit(ssd.budget_bytes))

    def _start_repair(self) -> bool:
        """Whether one is under way."""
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

    def _run_errands(self) -> bool:
        with self._changed:
            waiting = list(self._errands)
        settled = self._tiers.ram.settled_mark()  # Read once, so that errands keep their order.
        ready = [task for task in waiting if task.after_mark <= settled]
        for task in ready:
            self._slice(self._errands, task)
        return bool(ready)

    def _slice(self, queue: deque[_Task], task: _Task) -> None:
        try:
            next(task.slices)
            return
        except StopIteration as end:
            task.result.set_result(end.value)
        except (Damage, OSError) as error:
            task.result.set_exception(KVStoreError(f"the SSD tier failed: {error}"))
        except Exception as error:
            task.result.set_exception(error)
        with self._changed:
            queue.remove(task)

    def _fail(self, queue: deque[_Task], reason: str) -> None:
        with self._changed:
            tasks = list(queue)
            queue.clear()
        for task in tasks:
            task.slices.close()
            task.result.set_exception(Unavailable(reason))
