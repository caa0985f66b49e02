"""Deadlines for the steps of a gRPC stream, which itself has only one for the whole call."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_TICK_SECONDS = 0.1


class Watchdog:
    """Ends the waits that last too long, on one thread that runs only while there are any."""

    def __init__(self) -> None:
        self._waits: dict[object, tuple[float, Callable[[], object]]] = {}
        self._lock = threading.Lock()
        self._running = False

    @contextmanager
    def limit(self, seconds: float, cancel: Callable[[], object]) -> Iterator[None]:
        """Calls `cancel`, from another thread, if the body takes longer than `seconds`."""
        handle = object()
        with self._lock:
            self._waits[handle] = (time.monotonic() + seconds, cancel)
            if not self._running:
                self._running = True
                threading.Thread(target=self._watch, name="kvstore-watchdog", daemon=True).start()
        try:
            yield
        finally:
            with self._lock:
                self._waits.pop(handle, None)

    def _watch(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            with self._lock:
                if not self._waits:
                    self._running = False
                    return
                now = time.monotonic()
                late = [handle for handle, (deadline, _) in self._waits.items() if deadline < now]
                cancels = [self._waits.pop(handle)[1] for handle in late]
            for cancel in cancels:
                cancel()
