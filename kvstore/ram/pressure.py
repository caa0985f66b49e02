"""Shrinks the RAM tier while the system is short of memory, and lets it grow again afterwards."""

import logging
from collections.abc import Callable

from kvstore.ram.tier import RamTier
from kvstore.wire.limits import MIB
from kvstore.wire.text import format_size

log = logging.getLogger(__name__)

# Enough for the largest blocks and checkpoints of real models to pass through from the SSD.
_FLOOR_BYTES = 256 * MIB
_CALM_TICKS = 5


class PressureGovernor:
    def __init__(self, ram: RamTier, under_pressure: Callable[[], bool]) -> None:
        self._ram, self._under_pressure = ram, under_pressure
        self._calm_ticks = 0

    def tick(self) -> None:
        ram, cap = self._ram, self._ram.pressure_cap_bytes
        if self._under_pressure():
            if cap is None:
                log.warning("the system is short of memory; shrinking the RAM tier")
            self._calm_ticks = 0
            floor = min(_FLOOR_BYTES, ram.budget_bytes // 4)
            ram.pressure_cap_bytes = max(min(ram.arena.used_bytes, ram.allowed_bytes) // 2, floor)
        elif cap is not None:
            self._calm_ticks += 1
            if self._calm_ticks >= _CALM_TICKS:
                ram.pressure_cap_bytes = cap * 2 if cap * 2 < ram.budget_bytes else None
                if ram.pressure_cap_bytes is None:
                    log.info("memory pressure is over; the RAM tier may use %s", format_size(ram.budget_bytes))
        ram.fit()
