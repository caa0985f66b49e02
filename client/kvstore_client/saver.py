"""Runs saves off the generation loop."""

import atexit
import logging
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable

from kvstore.limits import GIB

log = logging.getLogger("kvstore_client")

# A waiting save keeps its cache's buffers alive. Past both bounds the oldest is skipped.
_MAX_WAITING = 3
_MAX_WAITING_BYTES = 2 * GIB
_savers: "weakref.WeakSet[Saver]" = weakref.WeakSet()


class Saver:
    def __init__(self) -> None:
        self._reset()
        _savers.add(self)

    def _reset(self) -> None:
        self._waiting: deque[tuple[Callable[[], object], int]] = deque()
        self._changed = threading.Condition()
        self._running = False

    def submit(self, save: Callable[[], object], held_bytes: int) -> None:
        with self._changed:
            self._waiting.append((save, held_bytes))
            while len(self._waiting) > _MAX_WAITING and sum(n for _, n in self._waiting) > _MAX_WAITING_BYTES:
                self._waiting.popleft()
                log.info("skipped a save: the store is behind")
            if not self._running:
                self._running = True
                threading.Thread(target=self._run, name="kvstore-saver", daemon=True).start()

    def drain(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._running)

    def _run(self) -> None:
        while True:
            with self._changed:
                if not self._waiting:
                    self._running = False
                    self._changed.notify_all()
                    return
                save, _ = self._waiting.popleft()
            try:
                save()
            except Exception as error:
                log.warning("a cache was not saved: %s", error)
            del save  # Before a drain returns: freeing MLX arrays while the interpreter exits aborts it.


def _drain_all() -> None:
    for saver in list(_savers):
        saver.drain()


def _after_fork() -> None:
    for saver in _savers:
        saver._reset()


atexit.register(_drain_all)
os.register_at_fork(after_in_child=_after_fork)
