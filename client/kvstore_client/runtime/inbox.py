"""The way from a server's connections to the model's thread, and from rank 0 to the other ranks."""

import dataclasses
import itertools
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvstore.wire.errors import Unavailable
from kvstore_client.ranks import Ranks

STOPPING = "the server is stopping"

_numbers = itertools.count()


@dataclass(eq=False)
class Request:
    """Carries what a connection asks for, and the events that answer it."""

    model: Hashable
    """Requests run side by side only if this is equal."""
    body: Any
    """For the engine."""
    number: int = field(default_factory=lambda: next(_numbers))
    deliver: Callable[[Any], None] | None = None
    """None on the ranks that have no connection."""
    arrived_at: float = field(default_factory=time.monotonic)

    def send(self, event: Any) -> None:
        """Passes an event to the connection."""
        if self.deliver:
            self.deliver(event)


class InboxBatch(NamedTuple):
    """Holds all that has come in since the model's thread last looked."""

    requests: list[Request]
    cancelled: set[int]
    """The numbers of requests whose clients have gone."""
    stop: bool


class Inbox:
    """Collects requests and cancellations from any thread."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._changed = threading.Condition()
        self._requests: list[Request] = []
        self._cancelled: set[int] = set()
        self._is_woken = False
        self.is_stopping = False
        """A signal handler may set it."""

    def submit(self, request: Request) -> None:
        """Adds a request, or raises Unavailable if the server is stopping."""
        with self._changed:
            if self.is_stopping:
                raise Unavailable(STOPPING)
            self._requests.append(request)
            self.wake()

    def close(self) -> list[Request]:
        """Takes no more requests, and returns those that were never received."""
        with self._changed:
            self.is_stopping = True
            requests, self._requests = self._requests, []
        return requests

    def cancel(self, request: Request) -> None:
        """Asks for a request to be ended."""
        with self._changed:
            self._cancelled.add(request.number)
            self.wake()

    def wake(self) -> None:
        """Makes the present or the next `receive` return at once."""
        with self._changed:
            self._is_woken = True
            self._changed.notify()

    def peek(self) -> InboxBatch:
        """Returns what has come in, and leaves it there."""
        with self._changed:
            return InboxBatch(self._requests.copy(), self._cancelled.copy(), self.is_stopping)

    def receive(self, timeout: float) -> InboxBatch:
        """Returns what has come in, after waiting up to `timeout` to be woken. Every rank gets the same."""
        with self._changed:
            if timeout and not self._is_woken and self._ranks.rank == 0:
                self._changed.wait(timeout)
            requests, self._requests, self._is_woken = self._requests, [], False
            cancelled, self._cancelled = self._cancelled, set()
        if self._ranks.size == 1:
            return InboxBatch(requests, cancelled, self.is_stopping)
        stop = self._ranks.any(self.is_stopping)
        if self._ranks.any(bool(requests or cancelled)):
            copies = [dataclasses.replace(request, deliver=None) for request in requests]
            copies, cancelled = self._ranks.from_first((copies, cancelled))
            requests = requests if self._ranks.rank == 0 else copies
        return InboxBatch(requests, cancelled, stop)
