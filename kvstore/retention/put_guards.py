"""Keeps thinning and the eviction of one prompt away from the records that a put counts on."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kvstore.format.records import Kind, Record, cell_of
from kvstore.matching.prompt import Prompt


class PutGuard:
    """Covers all that a put of some tokens may find stored. It is worked out without a look at the tree."""

    def __init__(self, prompt: Prompt) -> None:
        cell = cell_of(prompt.length)
        self._parent, self._tail = prompt.anchor(cell), prompt.cell_tokens(cell)
        self._keys = {*map(prompt.anchor, range(cell + 1)), prompt.checkpoint_key(prompt.length)}

    def covers(self, record: Record) -> bool:
        """Returns True if the put may count on that record."""
        if record.kind == Kind.WINDOW:
            return record.parent in self._keys
        is_last_block = record.kind == Kind.BLOCK and record.parent == self._parent
        return record.key in self._keys or (is_last_block and record.tokens.startswith(self._tail))


class PutGuards:
    """Keeps removals away from the records that running puts count on.

    A put takes its guard before it looks at the tree, so it finds each record either gone or safe.

    A removal `watches` from before it chooses its records, and spares those of every put that has run since.
    `_changed` guards the three lists, and no other lock is taken under it.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._running: set[PutGuard] = set()
        self._watches: dict[object, list[PutGuard]] = {}
        self._being_removed: Sequence[Record] = ()

    def take(self, guard: PutGuard) -> None:
        """Puts a guard in force, after any removal that it covers has ended."""
        with self._changed:
            self._changed.wait_for(lambda: not any(map(guard.covers, self._being_removed)))
            self._running.add(guard)
            for seen in self._watches.values():
                seen.append(guard)

    def release(self, guard: PutGuard) -> None:
        """Ends a guard. Removals that have seen it still respect it."""
        with self._changed:
            self._running.discard(guard)
            self._changed.notify_all()

    def await_end(self, guards: Sequence[PutGuard], timeout: float) -> None:
        """Returns once none of those guards is in force, or after the timeout."""
        with self._changed:
            self._changed.wait_for(lambda: self._running.isdisjoint(guards), timeout)

    @contextmanager
    def watching(self) -> Iterator[list[PutGuard]]:
        """Yields a list of the guards in force, to which each is added that is taken until the body ends."""
        watch = object()
        with self._changed:
            self._watches[watch] = seen = list(self._running)
        try:
            yield seen
        finally:
            with self._changed:
                del self._watches[watch]

    @contextmanager
    def removing(self, records: Sequence[Record], seen: Sequence[PutGuard]) -> Iterator[list[Record]]:
        """Yields the records that none of those guards covers, and makes puts that need them wait.

        For the disk thread.
        """
        with self._changed:
            self._being_removed = unguarded = [
                each for each in records if not any(guard.covers(each) for guard in seen)
            ]
        try:
            yield unguarded
        finally:
            with self._changed:
                self._being_removed = ()
                self._changed.notify_all()
