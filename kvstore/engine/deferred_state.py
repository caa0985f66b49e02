"""The windows and state of automatic saves stay in RAM, where the next turn supersedes them.

A conversation's latest are written when it falls idle, when RAM must drop them, at a flush or a stop, and often
enough that a crash costs a bounded number of tokens.
"""

import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from kvstore.ram.entries import Durability
from kvstore.ram.tier import RamTier

IDLE_SECONDS = 300.0


@dataclass(eq=False)
class _Kept:
    keys: Sequence[bytes]
    """A checkpoint's window rows, which others may share; and last its own."""
    used_at: float
    is_needed: bool = True
    """It is to be written. Otherwise it is only recent: a prompt may part there, and RAM keeps it if it can."""


class DeferredState:
    """Keeps the checkpoints of running conversations in RAM, and queues them for the SSD when they are due.

    `_lock` guards the tables, and is held over calls to the RAM tier. `on_written` is told of each checkpoint
    that has been queued for the SSD.
    """

    def __init__(self, ram: RamTier, on_written: Callable[[bytes], None]) -> None:
        self._ram, self._on_written = ram, on_written
        self._lock = threading.Lock()
        self._kept: OrderedDict[bytes, _Kept] = OrderedDict()
        self._references: Counter[bytes] = Counter()
        self._needs: Counter[bytes] = Counter()

    def is_needed(self, checkpoint: bytes) -> bool:
        """Returns True if the checkpoint is kept, and must be written before it leaves RAM."""
        kept = self._kept.get(checkpoint)
        return kept is not None and kept.is_needed

    def __contains__(self, checkpoint: bytes) -> bool:
        return checkpoint in self._kept

    def keep(self, keys: Sequence[bytes], is_needed: bool = True) -> None:
        """Keeps a checkpoint's records, and starts its idle time again. They may still be on their way."""
        with self._lock:
            earlier = self._kept.pop(keys[-1], None)
            self._kept[keys[-1]] = _Kept(keys, time.monotonic(), is_needed)
            self._references.update(keys)
            self._ram.set_recent(keys, True)
            if is_needed:
                self._needs.update(keys)
                self._ram.defer(keys, True)
            if earlier:
                self._let_go(earlier)

    def release(self, checkpoint: bytes) -> None:
        """Stops keeping a checkpoint, so that RAM may drop it unwritten."""
        with self._lock:
            if kept := self._kept.pop(checkpoint, None):
                self._let_go(kept)

    def _let_go(self, kept: _Kept) -> None:
        if kept.is_needed:
            entry = self._ram.entry(kept.keys[-1])
            if not (entry and entry.durability in (Durability.DEFERRED, Durability.SPARE)):
                # RAM may have had the checkpoint written. It then counts as durable, so its windows must be too.
                self._ram.write_back(kept.keys)
            self._ram.defer(_count_down(self._needs, kept.keys), False)
        self._ram.set_recent(_count_down(self._references, kept.keys), False)

    def write(self, keys: Sequence[bytes]) -> None:
        """Queues a checkpoint for the SSD."""
        self._ram.write_back(keys)
        self.release(keys[-1])
        self._on_written(keys[-1])

    def write_all(self) -> None:
        """Queues every checkpoint that is needed, as for a flush."""
        with self._lock:
            needed = [kept.keys for kept in self._kept.values() if kept.is_needed]
        for keys in needed:
            self.write(keys)

    def write_idle(self) -> None:
        """Queues the needed checkpoints of idle conversations, and releases their others."""
        while True:
            with self._lock:
                kept = next(iter(self._kept.values()), None)
            if kept is None or time.monotonic() < kept.used_at + IDLE_SECONDS:
                return
            if kept.is_needed:
                self.write(kept.keys)
            else:
                self.release(kept.keys[-1])

    def not_kept(self, keys: Iterable[bytes]) -> list[bytes]:
        """Returns those of the keys that belong to no kept checkpoint."""
        return [key for key in keys if key not in self._references]


def _count_down(counts: Counter[bytes], keys: Sequence[bytes]) -> list[bytes]:
    """Subtracts one for each key, and returns those that reach 0."""
    counts.subtract(keys)
    done = [key for key in set(keys) if not counts[key]]
    for key in done:
        del counts[key]
    return done
