"""Runs saves off the generation loop."""

import atexit
import logging
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import NamedTuple

from kvstore.wire.limits import GIB, MIB
from kvstore_client.results import Saved

log = logging.getLogger("kvstore_client")

_MAX_WAITING_BYTES = 2 * GIB
_PATIENCE_SECONDS = 2.0
_SLOWEST_BYTES_PER_SECOND = 200 * MIB
_savers: "weakref.WeakSet[Saver]" = weakref.WeakSet()


class _SaveJob(NamedTuple):
    save: Callable[[], Saved]
    held_bytes: int
    done: Future[Saved]


class Saver:
    """Runs saves in order, on one background thread.

    A save keeps its buffers alive while it waits. Past a bound on those bytes the oldest are skipped.
    """

    def __init__(self) -> None:
        self._reset()
        _savers.add(self)

    def _reset(self) -> None:
        self._waiting: deque[_SaveJob] = deque()
        self._lock = threading.Lock()
        self._running = False
        self._running_bytes = 0
        self.latest: Future[Saved] | None = None
        """When this is done, so is every save that was submitted before it."""
        self.latest_of_a_request: Future[Saved] | None = None

    def submit(self, save: Callable[[], Saved], held_bytes: int, is_ahead: bool = False) -> Future[Saved]:
        """Queues a save that keeps `held_bytes` alive, and returns the future of its result.

        The future never raises, and is done only when the save has let go of its buffers.
        """
        done: Future[Saved] = Future()
        skipped = []
        with self._lock:
            self._waiting.append(_SaveJob(save, held_bytes, done))
            self.latest = done
            if not is_ahead:
                self.latest_of_a_request = done
            while len(self._waiting) > 1 and sum(job.held_bytes for job in self._waiting) > _MAX_WAITING_BYTES:
                skipped.append(self._waiting.popleft().done)
            if not self._running:
                self._running = True
                threading.Thread(target=self._run, name="kvstore-saver", daemon=True).start()
        for future in skipped:
            log.info("skipped a save: the store is behind")
            future.set_result(Saved(0, 0, "the store is behind"))
        return done

    @property
    def is_busy(self) -> bool:
        return self.latest is not None and not self.latest.done()

    @property
    def held_bytes(self) -> int:
        """Returns the bytes of the buffers that running and waiting saves keep alive."""
        with self._lock:
            return self._running_bytes + sum(job.held_bytes for job in self._waiting)

    @property
    def patience(self) -> float:
        """Returns how many seconds a prompt should wait for the saves so far.

        The prompt may hit what they store, or take over their buffers.
        """
        return _PATIENCE_SECONDS + self.held_bytes / _SLOWEST_BYTES_PER_SECOND

    def drain(self, timeout: float | None = None) -> None:
        """Waits for the saves that have been submitted so far."""
        if self.latest:
            wait([self.latest], timeout)

    def _run(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._running, self._running_bytes = False, 0
                    return
                save, self._running_bytes, done = self._waiting.popleft()
            try:
                saved = save()
            except Exception as error:
                log.warning("a cache was not saved: %s", error)
                saved = Saved(0, 0, str(error))
            del save  # Also before a drain returns: freeing MLX arrays while the interpreter exits aborts it.
            done.set_result(saved)


def _drain_all() -> None:
    for saver in list(_savers):
        saver.drain()


def _after_fork() -> None:
    for saver in _savers:
        saver._reset()


atexit.register(_drain_all)
os.register_at_fork(after_in_child=_after_fork)
