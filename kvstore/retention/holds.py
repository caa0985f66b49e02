"""Keeps thinning away from a checkpoint while a put is making it permanent."""

import threading
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager


class Holds:
    """A put takes a hold before it looks at the tree. So it finds the checkpoint either gone, or safe."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._held: Counter[bytes] = Counter()
        self._being_removed: Collection[bytes] = ()

    def take(self, key: bytes) -> None:
        with self._changed:
            self._changed.wait_for(lambda: key not in self._being_removed)
            self._held[key] += 1

    def release(self, key: bytes) -> None:
        with self._changed:
            self._held[key] -= 1
            if not self._held[key]:
                del self._held[key]

    @contextmanager
    def removing(self, keys: Collection[bytes]) -> Iterator[bool]:
        """Yields whether all of them may go. For the worker's thread, which also releases holds on stored records."""
        with self._changed:
            may_go = not any(key in self._held for key in keys)
            self._being_removed = keys if may_go else ()
        try:
            yield may_go
        finally:
            with self._changed:
                self._being_removed = ()
                self._changed.notify_all()
