"""Lets a request wait without holding up the model's thread.

Code that may have to wait is a generator, and yields a `Pause` where it would block. A `Task` runs such code, and
the scheduler goes on with other requests for as long as that is parked.
"""

import enum
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from kvstore_client.ranks import Ranks

T = TypeVar("T")

POLL_SECONDS = 0.02


class WaitingFor(enum.Enum):
    """Names what a parked request waits for."""

    SLOT = "its turn to prefill"
    LEADER = "another request, which is computing its prefix"
    MEMORY = "memory"
    SAVES = "saves to reach the daemon"
    CLAIM = "another worker, which is computing its prefix"
    RESTORE = "a restore"
    TOKENS = "its tokens"


class Pause(NamedTuple):
    """Parks a request until `work` has run on another thread; without work, until the scheduler's next step."""

    reason: WaitingFor
    work: Callable[[], Any] | None = None


Parkable = Generator[Pause, Any, T]
Submit = Callable[[Callable[[], Any]], Future[Any]]
"""Starts work on another thread."""


def off_thread(reason: WaitingFor, work: Callable[[], T]) -> Parkable[T]:
    """Parks until the work is done, and returns its result. The work must not use the model or other ranks."""
    result: T = yield Pause(reason, work)
    return result


def run_blocking(code: Parkable[T]) -> T:
    """Runs parkable code to its end on this thread."""
    task = Task(code)
    while not task.advance():
        time.sleep(POLL_SECONDS)
    result: T = task.result
    return result


class Task:
    """Runs parkable code as far as it can go. Without `submit`, work is done on the spot.

    Under a distributed launch a task goes on only when every rank's work is done, so all must pause alike.
    """

    def __init__(self, code: Parkable[Any], submit: Submit | None = None, ranks: Ranks | None = None) -> None:
        self._code, self._submit, self._ranks = code, submit, ranks or Ranks()
        self._work: Future[Any] | None = None
        self.waiting_for: WaitingFor | None = None
        self.result: Any = None

    @property
    def has_finished_work(self) -> bool:
        """Whether its work on another thread is done, so that it only waits to be advanced."""
        work = self._work
        return work is not None and work.done()

    def advance(self) -> bool:
        """Returns True once the code has ended. Raises what the code or its work raises."""
        value = None
        while True:
            if self._work:
                if not self._ranks.all(self._work.done()):
                    return False
                value, self._work = self._work.result(), None
            try:
                self.waiting_for, work = self._code.send(value)
            except StopIteration as end:
                self.waiting_for, self.result = None, end.value
                return True
            value = None
            if work is None:
                return False
            if self._submit:
                self._work = self._submit(work)
            else:
                value = work()

    def cancel(self) -> None:
        """Ends the code where it is parked. Work that has begun runs on, and its result is dropped."""
        self._code.close()
        if self._work:
            self._work.cancel()
        self._work = None
