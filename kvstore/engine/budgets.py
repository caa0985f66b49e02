"""The budgets of RAM and SSD: which are allowed, and how they change while the daemon runs."""

import logging
import time

from kvstore.engine.disk_thread import DiskThread, Job
from kvstore.engine.ssd_manager import SsdManager
from kvstore.engine.tiers import LocalTiers
from kvstore.ram import memory
from kvstore.ram.pressure import PressureGovernor
from kvstore.retention.pins import Pins
from kvstore.ssd.volume import LEAST_COMMIT_BYTES
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput
from kvstore.wire.limits import GIB, MIB, MIN_BUDGET_BYTES, MIN_DISK_BUDGET_BYTES
from kvstore.wire.text import format_size

log = logging.getLogger(__name__)

_SHRINK_WAIT_SECONDS = 3.0
_SHRINK_POLL_SECONDS = 0.02
_MAX_COMMIT_BYTES = 128 * MIB


def affordable(budget_bytes: int | None) -> int:
    """Returns the RAM budget to use: the default for None, and never more than the machine can spare."""
    total = memory.total_bytes()
    if budget_bytes is None:
        return total // 4
    if budget_bytes < MIN_BUDGET_BYTES:
        raise InvalidInput(f"a budget of {format_size(budget_bytes)} is too small; did you leave out the unit?")
    spare = max(total * 3 // 4, total - 16 * GIB) // MIB * MIB
    if budget_bytes > spare:
        log.warning(
            "the budget of %s is more than this machine can spare; lowered to %s",
            format_size(budget_bytes),
            format_size(spare),
        )
    return min(budget_bytes, spare)


def check_disk_budget(num_bytes: int | None) -> None:
    """Raises InvalidInput for a disk budget that is too small to work. 0 and None pass."""
    if num_bytes and num_bytes < MIN_DISK_BUDGET_BYTES:
        raise InvalidInput(f"a disk budget of {format_size(num_bytes)} is too small; give 4M or more, or 0")


class Budgets:
    """Applies the budgets to the tiers, and changes them while the daemon runs."""

    def __init__(
        self,
        tiers: LocalTiers,
        ssd_manager: SsdManager,
        disk_thread: DiskThread,
        pins: Pins,
        governor: PressureGovernor,
    ) -> None:
        self._tiers = tiers
        self._ssd_manager = ssd_manager
        self._disk_thread = disk_thread
        self._pins = pins
        self._governor = governor
        self._ram = tiers.ram

    @property
    def pin_limit_bytes(self) -> int:
        """Returns how much may be pinned: half the smaller budget."""
        return self._half_the_smaller(self._ssd_manager.budget_bytes)

    def _half_the_smaller(self, disk_budget_bytes: int | None) -> int:
        budget_bytes = self._ram.usage().budget_bytes
        return min(budget_bytes, disk_budget_bytes or budget_bytes) // 2

    def expire_pins(self) -> bool:
        """Releases the pins that are due or past the limit, and returns True if the pins need saving.

        A default disk budget that falls releases none.
        """
        return self._pins.expire(self._half_the_smaller(self._ssd_manager.given_budget_bytes))

    def set_ram_budget(self, budget_bytes: int) -> None:
        """Splits the budget between the RAM tier and the SSD's commits.

        A large budget pays for larger commits, of which the SSD then needs fewer.
        """
        commit_bytes = min(max(budget_bytes // 64 // MIB * MIB, LEAST_COMMIT_BYTES), _MAX_COMMIT_BYTES)
        self._ram.set_budget(budget_bytes, external_bytes=commit_bytes - LEAST_COMMIT_BYTES)
        self._ssd_manager.set_commit_bytes(commit_bytes)

    def fit_ssd(self, budget_bytes: int | None) -> Job[None]:
        """Evicts until the SSD tier fits a new budget, or its own for None. 0 turns the tier off."""
        if budget_bytes == 0:
            self._ssd_manager.turn_off()
        elif budget_bytes:
            self._ssd_manager.turn_on(budget_bytes)
        self.expire_pins()
        yield from self._ssd_manager.fit()

    def resize(self, budget_bytes: int | None, disk_budget_bytes: int | None) -> pb.ResizeResponse:
        """Changes the budgets that are given, evicts to fit them, and returns both."""
        check_disk_budget(disk_budget_bytes)
        if disk_budget_bytes == 0:
            self._ssd_manager.check_present()
        if budget_bytes is not None:
            self.set_ram_budget(affordable(budget_bytes))
        self._disk_thread.submit_job(self.fit_ssd(disk_budget_bytes)).result()
        self._ram.fit()
        return pb.ResizeResponse(
            budget_bytes=self._ram.usage().budget_bytes, disk_budget_bytes=self._ssd_manager.budget_bytes
        )

    def shrink(self, num_bytes: int) -> int:
        """Gives that much of the RAM tier back to the system for a while, and returns the bytes that have gone.

        It waits a few seconds for records that are leased or not yet written. The ticker frees those that take longer.
        """
        if not num_bytes:
            return 0
        used_bytes, deadline = self._ram.usage().used_bytes, time.monotonic() + _SHRINK_WAIT_SECONDS
        self._governor.shrink(num_bytes)
        while True:
            mapped_bytes = self._ram.fit(idle_seconds=0)
            if mapped_bytes <= self._ram.usage().limit_bytes or time.monotonic() > deadline:
                # A free range in a segment that is still mapped keeps its pages, so it does not count.
                return max(used_bytes - mapped_bytes, 0)
            # A write that a task waits for is not delayed.
            self._disk_thread.submit_task(lambda: None, after_writes=True)
            time.sleep(_SHRINK_POLL_SECONDS)
