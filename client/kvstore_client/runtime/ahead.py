"""Decides when the model may work ahead, on what nobody has asked for yet."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, wait

import psutil

from kvstore.ram import memory
from kvstore_client.runtime.scheduler import Scheduler
from kvstore_client.runtime.sequence import Sequence, Stage

log = logging.getLogger("kvstore_client")

Preparation = Callable[[], Callable[[], Sequence | None]]
"""Does a job's slow part, on any thread. The model's thread calls the result, for what is to run."""

# An agent whose tool is quick is back before this, and would only have to wait for a step.
_IDLE_SECONDS = 0.2
_SECONDS_BETWEEN_CHECKS = 1.0
_LOW_BATTERY_PERCENT = 20


def machine_is_strained() -> bool:
    """Returns True under memory pressure, and on a battery that is low."""
    try:
        battery = psutil.sensors_battery()
    except (OSError, RuntimeError):  # Linux may have no folder for power supplies, and macOS's query may fail.
        battery = None
    is_low = battery is not None and not battery.power_plugged and battery.percent <= _LOW_BATTERY_PERCENT
    return is_low or memory.under_pressure()


class IdleWorker:
    """Runs one job of work ahead at a time, while no request is there. `next_job` offers a job until it has ended."""

    def __init__(self, scheduler: Scheduler, next_job: Callable[[], Preparation | None]) -> None:
        self._scheduler, self._next_job = scheduler, next_job
        self._preparing: Future[Callable[[], Sequence | None]] | None = None
        self._is_preparation_stale = False
        self._seq: Sequence | None = None
        self._not_before = self._check_at = 0.0
        self._is_strained = self._has_failed = False

    @property
    def has_job(self) -> bool:
        return bool(self._preparing or self._seq)

    @property
    def seq(self) -> Sequence | None:
        """The running job's sequence."""
        return self._seq

    def before_step(self, is_idle: bool) -> None:
        """Starts a job or lets it go on. It is paused while a request is being tokenized."""
        if self._seq and self._seq.stage == Stage.ENDED:
            self._seq = None
        if not is_idle:
            self._not_before = time.monotonic() + _IDLE_SECONDS
        elif not self._has_failed and (self._seq or time.monotonic() >= self._not_before):
            try:
                self._go_on()
            except Exception as error:  # The same job would be offered again, and requests must go on.
                log.error("work ahead has failed, and rests until a model is loaded: %s", type(error).__name__)
                self._has_failed = True
        if self._seq and self._seq.ahead:
            self._seq.ahead.is_paused = not is_idle

    def give_way(self) -> None:
        """Ends the running job where it stands. Its cache stays live, so a request that matches goes on from there."""
        self._is_preparation_stale = True
        if self._seq and self._seq.ahead and self._seq.stage == Stage.OPENING:
            # The request may need what is being restored.
            self._seq.ahead.length, self._seq.ahead.has_given_way = 0, True
        else:
            self.cancel()

    def cancel(self) -> None:
        """Ends the running job at once, and keeps what it has computed."""
        self._scheduler.cancel([self._seq] if self._seq else [])
        self._seq = None

    def let_go_of_model(self) -> None:
        """Cancels the running job, and waits for one that another thread is preparing."""
        self.cancel()
        if self._preparing:
            wait([self._preparing])
        self._preparing, self._has_failed = None, False

    def _must_rest(self) -> bool:
        if time.monotonic() >= self._check_at:
            self._check_at, self._is_strained = time.monotonic() + _SECONDS_BETWEEN_CHECKS, machine_is_strained()
        return self._is_strained

    def _go_on(self) -> None:
        job = None if self.has_job else self._next_job()
        if (job or self._seq) and self._must_rest():
            self.cancel()
        elif job:
            self._preparing, self._is_preparation_stale = self._scheduler.submit(job), False
        elif self._preparing and self._preparing.done():
            prepared, self._preparing = self._preparing, None
            if not self._is_preparation_stale and (seq := prepared.result()()):
                self._start(seq)

    def _start(self, seq: Sequence) -> None:
        try:
            self._scheduler.add(seq)
            self._seq = seq
        except Exception as error:  # A model's own code raises what it likes.
            seq.listener.on_end(error)
