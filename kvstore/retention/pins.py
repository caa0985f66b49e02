"""Records that eviction leaves alone until a time."""

import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass

from kvstore.format.records import Record
from kvstore.ssd.directory import Directory
from kvstore.wire.errors import InvalidInput
from kvstore.wire.text import format_size

_MIN_RECORD_BYTES = 16384  # So that the share of the budget bounds their number too.
MAX_SECONDS = 366 * 86400


@dataclass
class _Pin:
    until: float
    sizes: dict[bytes, int]


class Pins:
    def __init__(self) -> None:
        self._pins: dict[bytes, _Pin] = {}
        self._sizes: dict[bytes, int] = {}
        self._directory: Directory | None = None
        self._lock = threading.Lock()

    def __contains__(self, key: object) -> bool:
        return key in self._sizes

    @property
    def pinned_bytes(self) -> int:
        return sum(self._sizes.values())

    def attach(self, directory: Directory) -> None:
        with self._lock:
            for name, until, sizes in directory.read_note("pins") or ():
                self._pins.setdefault(name, _Pin(until, sizes))
            self._merge()
            self._directory = directory

    def _merge(self) -> None:
        self._sizes = {key: size for pin in self._pins.values() for key, size in pin.sizes.items()}

    def _save(self) -> None:
        self._merge()
        if self._directory:
            self._directory.write_note("pins", [[name, p.until, p.sizes] for name, p in self._pins.items()])

    def pin(self, name: bytes, records: Iterable[Record], seconds: int, limit_bytes: int) -> int:
        """Sets or replaces the pin of that name. Returns its size."""
        if seconds > MAX_SECONDS:
            raise InvalidInput("a pin lasts at most 366 days")
        with self._lock:
            others = {k: size for n, pin in self._pins.items() if n != name for k, size in pin.sizes.items()}
            total, sizes = sum(others.values()), {}
            for record in records:
                if record.key not in sizes:
                    sizes[record.key] = max(record.size, _MIN_RECORD_BYTES)
                    total += 0 if record.key in others else sizes[record.key]
                if total > limit_bytes:
                    raise InvalidInput(
                        f"pins may hold {format_size(limit_bytes)}, half the smaller budget, and this one would "
                        f"pass that ({format_size(sum(others.values()))} is pinned already)"
                    )
            self._pins[name] = _Pin(time.time() + seconds, sizes)
            self._save()
            return sum(sizes.values())

    def release(self, keys: Iterable[bytes]) -> int:
        """Releases every pin that is named by, or holds, one of the keys. Returns the bytes released."""
        with self._lock:
            before, gone = self.pinned_bytes, set(keys)
            kept = {n: pin for n, pin in self._pins.items() if n not in gone and gone.isdisjoint(pin.sizes)}
            if len(kept) < len(self._pins):
                self._pins = kept
                self._save()
            return before - self.pinned_bytes

    def forget(self, keys: Iterable[bytes]) -> None:
        """For records that were evicted on purpose. The rest of each pin stays."""
        with self._lock:
            if gone := self._sizes.keys() & keys:
                for pin in self._pins.values():
                    pin.sizes = {key: size for key, size in pin.sizes.items() if key not in gone}
                self._save()

    def expire(self, limit_bytes: int) -> None:
        """Releases pins that are due; and, after a budget was lowered, those that are due first."""
        with self._lock:
            count = len(self._pins)
            for name, pin in sorted(self._pins.items(), key=lambda item: item[1].until):
                if pin.until > time.time() and self.pinned_bytes <= limit_bytes:
                    break
                del self._pins[name]
                self._merge()
            if len(self._pins) < count:
                self._save()
