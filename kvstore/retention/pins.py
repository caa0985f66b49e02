"""Records that eviction leaves alone until a time."""

import threading
import time
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

from kvstore.format.interfaces import Metadata
from kvstore.format.records import Record
from kvstore.wire.errors import InvalidInput
from kvstore.wire.text import format_size

_MIN_RECORD_BYTES = 16384  # So that the share of the budget bounds their number too.
MAX_SECONDS = 366 * 86400


class Pin(NamedTuple):
    """Holds the keys of some records, with their sizes, until a Unix time."""

    until: float
    sizes: dict[bytes, int]


def _union(pins: Iterable[Pin]) -> dict[bytes, int]:
    return {key: size for pin in pins for key, size in pin.sizes.items()}


class Pins:
    """Keeps named sets of keys from eviction. A change replaces the whole table, so readers take no lock.

    `_lock` orders the changes. `_saving` orders the writes to the file, which happen outside `_lock`.
    """

    def __init__(self) -> None:
        self._pins: dict[bytes, Pin] = {}
        self._sizes: dict[bytes, int] = {}
        self.pinned_bytes = self.releases = self.changes = 0
        self._metadata: Metadata | None = None
        self._is_saved = True
        self._lock, self._saving = threading.Lock(), threading.Lock()

    def __contains__(self, key: object) -> bool:
        return key in self._sizes

    def items(self) -> Iterable[tuple[bytes, Pin]]:
        """Returns the pins as they are now, each with its name."""
        return self._pins.items()

    def attach(self, metadata: Metadata | None) -> None:
        """Takes in the pins of a store that has been opened. None, when it is closed."""
        stored = {name: Pin(until, sizes) for name, until, sizes in (metadata and metadata.read_metadata("pins")) or ()}
        with self._lock:
            self._metadata = metadata
            self._replace(stored | self._pins)
            self._is_saved = self._pins == stored

    def _replace(self, pins: dict[bytes, Pin]) -> None:
        earlier, self._pins, self._sizes = self._sizes, pins, _union(pins.values())
        self.pinned_bytes, self._is_saved = sum(self._sizes.values()), False
        self.changes += 1
        if not earlier.keys() <= self._sizes.keys():
            self.releases += 1

    def save(self) -> None:
        """Writes the pins if they have changed. Raises OSError, and the next call tries again."""
        with self._saving:
            with self._lock:
                metadata, pins, was_saved, self._is_saved = self._metadata, self._pins, self._is_saved, True
            if metadata and not was_saved:
                try:
                    metadata.write_metadata("pins", [[name, *pin] for name, pin in pins.items()])
                except OSError:
                    self._is_saved = False
                    raise

    def pin(self, name: bytes, records: Iterable[Record], seconds: int, limit_bytes: int) -> int:
        """Sets or replaces the pin of that name. Returns its size."""
        if seconds > MAX_SECONDS:
            raise InvalidInput("a pin lasts at most 366 days")
        sizes: dict[bytes, int] = {}
        own_bytes = 0
        for record in records:
            if record.key not in sizes:
                sizes[record.key] = max(record.size, _MIN_RECORD_BYTES)
                own_bytes += sizes[record.key]
            if own_bytes > limit_bytes:
                break
        with self._lock:
            others = _union(pin for other, pin in self._pins.items() if other != name)
            if sum((others | sizes).values()) > limit_bytes:
                raise InvalidInput(
                    f"pins may hold {format_size(limit_bytes)}, half the smaller budget, and this one would "
                    f"pass that ({format_size(sum(others.values()))} is pinned already)"
                )
            self._replace(self._pins | {name: Pin(time.time() + seconds, sizes)})
        self.save()
        return own_bytes

    def release(self, keys: Iterable[bytes]) -> int:
        """Releases every pin that is named by, or holds, one of the keys. Returns the bytes released."""
        gone = set(keys)
        with self._lock:
            before = self.pinned_bytes
            self._replace({n: pin for n, pin in self._pins.items() if n not in gone and gone.isdisjoint(pin.sizes)})
            released = before - self.pinned_bytes
        self.save()
        return released

    def drop(self, names: Container[bytes]) -> None:
        """Releases the pins of those names. The caller saves."""
        with self._lock:
            if any(name in names for name in self._pins):
                self._replace({name: pin for name, pin in self._pins.items() if name not in names})

    def narrow(self, name: bytes, kept: Container[bytes]) -> None:
        """Takes all other keys out of one pin. The caller saves."""
        with self._lock:
            pins = dict(self._pins)
            if (pin := pins.pop(name, None)) and (sizes := {k: size for k, size in pin.sizes.items() if k in kept}):
                pins[name] = Pin(pin.until, sizes)
            self._replace(pins)

    def forget(self, keys: Iterable[bytes]) -> None:
        """Takes records that were evicted on purpose out of their pins.

        The rest of each pin stays. The caller saves.
        """
        if gone := {key for key in keys if key in self._sizes}:
            self.keep_only(lambda key: key not in gone)

    def until(self, key: bytes) -> float:
        """Returns the Unix time until which a key is pinned; 0 if it is not."""
        return max((pin.until for pin in self._pins.values() if key in pin.sizes), default=0)

    def extend(self, key: bytes, successor: Record) -> None:
        """Adds a record to every pin that holds the key. The caller saves."""
        if key in self:
            added = {successor.key: max(successor.size, _MIN_RECORD_BYTES)}
            with self._lock:
                self._replace(
                    {n: Pin(p.until, p.sizes | added) if key in p.sizes else p for n, p in self._pins.items()}
                )

    def keep_only(self, stays: Callable[[bytes], bool]) -> None:
        """Takes every key that fails the test out of its pins, and drops the pins that are left empty."""
        with self._lock:
            pins = {n: Pin(p.until, {k: s for k, s in p.sizes.items() if stays(k)}) for n, p in self._pins.items()}
            self._replace({name: pin for name, pin in pins.items() if pin.sizes})

    def expire(self, limit_bytes: int) -> bool:
        """Releases pins that are due; and, after a budget was lowered, those that are due first.

        Returns whether there is anything to save.
        """
        with self._lock:
            for name, pin in sorted(self._pins.items(), key=lambda item: item[1].until):
                if pin.until > time.time() and self.pinned_bytes <= limit_bytes:
                    break
                self._replace({other: each for other, each in self._pins.items() if other != name})
            return not self._is_saved
