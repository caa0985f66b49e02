"""How far the RAM tier shrinks while the system is short of memory, and how it grows again."""

import logging

from kvstore.wire.limits import MIB
from kvstore.wire.text import format_size

log = logging.getLogger(__name__)

_FLOOR_BYTES = 256 * MIB
_CALM_TICKS = 5


class PressureGovernor:
    def __init__(self) -> None:
        self._cap_bytes: int | None = None
        self._calm_ticks = 0

    def next_cap(self, under_pressure: bool, used_bytes: int, budget_bytes: int) -> int | None:
        """Call it at each tick. None means the whole budget."""
        if under_pressure:
            if self._cap_bytes is None:
                log.warning("the system is short of memory; shrinking the RAM tier")
            self._calm_ticks = 0
            held = min(used_bytes, self._cap_bytes or budget_bytes)
            self._cap_bytes = max(held // 2, min(_FLOOR_BYTES, budget_bytes // 4))
        elif self._cap_bytes is not None:
            self._calm_ticks += 1
            if self._calm_ticks >= _CALM_TICKS:
                self._cap_bytes *= 2
            if self._cap_bytes >= budget_bytes:
                self._cap_bytes = None
                log.info("memory pressure is over; the RAM tier may use %s", format_size(budget_bytes))
        return self._cap_bytes
