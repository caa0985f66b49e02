"""Gives the disk thread a moment in which nobody reads a file."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_PATIENCE_SECONDS = 0.05


class ReaderGate:
    """Counts a file's readers, which enter it with `with`, and holds new ones up while it is shut."""

    def __init__(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._readers = 0
        self._is_shut = False

    def __enter__(self) -> None:
        with self._changed:
            while self._is_shut:
                self._changed.wait()
            self._readers += 1

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._readers -= 1
            if self._is_shut:
                self._changed.notify_all()

    @contextmanager
    def shut(self) -> Iterator[bool]:
        """Yields whether all readers have left. It waits only briefly, so that a slow one does not stall the others."""
        try:
            with self._changed:
                self._is_shut = True
                is_empty = self._changed.wait_for(lambda: not self._readers, _PATIENCE_SECONDS)
            yield is_empty
        finally:
            with self._changed:
                self._is_shut = False
                self._changed.notify_all()
