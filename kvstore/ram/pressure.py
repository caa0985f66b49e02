"""How far the RAM tier shrinks while the system is short of memory, and how it grows again."""

import logging
import threading
import time

from kvstore.ram.tier import RamTier
from kvstore.wire.limits import MIB
from kvstore.wire.text import format_size

log = logging.getLogger(__name__)

_FLOOR_BYTES = 256 * MIB
_CALM_TICKS = 5
_SHRINK_SECONDS = 30.0
"""How long a worker has to allocate what it asked for. After that the system's own figures show it."""


def _floor(budget_bytes: int) -> int:
    return min(_FLOOR_BYTES, budget_bytes // 4)


class PressureGovernor:
    """Caps the RAM tier below its budget while the system or a worker needs the memory.

    `_lock` guards the cap, and is held over calls to the tier.
    """

    def __init__(self, ram: RamTier) -> None:
        self._ram = ram
        self._lock = threading.Lock()
        self._cap_bytes: int | None = None
        self._calm_ticks = 0
        self._grow_at = 0.0

    def tick(self, under_pressure: bool) -> None:
        """Halves the cap under pressure, and doubles it once that has been over for a few ticks."""
        with self._lock:
            usage = self._ram.usage()
            if under_pressure:
                if self._cap_bytes is None:
                    log.warning("the system is short of memory; shrinking the RAM tier")
                self._calm_ticks = 0
                self._cap_bytes = max(min(usage.used_bytes, usage.allowed_bytes) // 2, _floor(usage.budget_bytes))
            elif self._cap_bytes is not None and time.monotonic() >= self._grow_at:
                self._calm_ticks += 1
                if self._calm_ticks >= _CALM_TICKS:
                    self._cap_bytes *= 2
                if self._cap_bytes >= usage.budget_bytes:
                    self._cap_bytes = None
                    log.info("memory pressure is over; the RAM tier may use %s", format_size(usage.budget_bytes))
            self._ram.set_pressure_cap(self._cap_bytes)

    def shrink(self, num_bytes: int) -> None:
        """Lowers the cap to that many bytes below what the tier uses, and keeps it from growing for a while."""
        with self._lock:
            usage = self._ram.usage()
            bookkeeping = usage.allowed_bytes - usage.limit_bytes  # The cap covers this too.
            wanted = max(usage.used_bytes + bookkeeping - num_bytes, _floor(usage.budget_bytes))
            self._cap_bytes = min(wanted, usage.allowed_bytes)
            self._calm_ticks, self._grow_at = 0, time.monotonic() + _SHRINK_SECONDS
            self._ram.set_pressure_cap(self._cap_bytes)
            log.info("a worker needs memory; the RAM tier is held to %s", format_size(self._cap_bytes))
