"""A request, the way to the scheduler, and what the scheduler needs of an engine."""

import dataclasses
import itertools
import queue
import threading
from collections.abc import Hashable
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, NamedTuple, Protocol

from kvstore.wire.errors import InvalidInput
from kvstore.wire.limits import MAX_TEXT_CHARS
from kvstore_client.generation.sampling import Sampler, Token
from kvstore_client.generation.stops import Prompt
from kvstore_client.ranks import Ranks
from kvstore_client.store import ModelStore

_numbers = itertools.count()


class Progress(NamedTuple):
    done: int
    total: int


class Failure(NamedTuple):
    """It holds no exception, whose traceback would keep a model alive."""

    status: HTTPStatus
    message: str

    @classmethod
    def of(cls, status: HTTPStatus, error: Exception) -> "Failure":
        return cls(status, str(error).strip() or type(error).__name__)


class End:
    """The reply is complete."""


@dataclass(eq=False)
class Request:
    """Made by the thread that serves the connection, which then reads `events` up to an End or a Failure."""

    model: Hashable
    """Requests run side by side only if this is equal."""
    body: Any
    """For the engine."""
    salt: str | None
    is_streamed: bool
    number: int = field(default_factory=lambda: next(_numbers))
    events: "queue.SimpleQueue[Any] | None" = field(default_factory=queue.SimpleQueue)
    """None on the ranks that have no connection."""

    def send(self, event: Any) -> None:
        if self.events is not None:
            self.events.put(event)


class Reply(Protocol):
    """Turns tokens into the engine's own events for one request."""

    def begin(self, cached_tokens: int) -> None: ...

    def add(self, token: Token) -> bool:
        """Whether that was the last."""


@dataclass(frozen=True)
class Task:
    """A request as the engine has understood it."""

    prompt: Prompt
    sampler: Sampler
    reply: Reply
    max_tokens: int
    num_draft_tokens: int


class Engine(Protocol):
    """Called only on the scheduler's thread."""

    def load(self, model: Any) -> ModelStore:
        """Frees the model that is loaded, and loads this one."""

    def prepare(self, request: Request) -> Task:
        """For the model that is loaded."""


class News(NamedTuple):
    requests: list[Request]
    cancelled: set[int]
    """The numbers of requests whose clients have gone."""
    stop: bool


class Inbox:
    """From the connections' threads to the scheduler's, and from rank 0 to the other ranks."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._changed = threading.Condition()
        self._requests: list[Request] = []
        self._cancelled: set[int] = set()
        self.is_stopping = False
        """A signal handler may set it."""

    def submit(self, request: Request) -> None:
        with self._changed:
            self._requests.append(request)
            self._changed.notify()

    def cancel(self, request: Request) -> None:
        with self._changed:
            self._cancelled.add(request.number)

    def receive(self, timeout: float) -> News:
        """Waits that long for a request. Every rank gets the same news."""
        with self._changed:
            if timeout and not self._requests and self._ranks.rank == 0:
                self._changed.wait(timeout)
            requests, self._requests = self._requests, []
            cancelled, self._cancelled = self._cancelled, set()
        if self._ranks.size == 1:
            return News(requests, cancelled, self.is_stopping)
        stop = self._ranks.any(self.is_stopping)
        if self._ranks.any(bool(requests or cancelled)):
            copies = [dataclasses.replace(request, events=None) for request in requests]
            copies, cancelled = self._ranks.from_first((copies, cancelled))
            requests = requests if self._ranks.rank == 0 else copies
        return News(requests, cancelled, stop)


def check_salt(salt: object, field: str = "cache_salt") -> None:
    if salt is not None and not (isinstance(salt, str) and 0 < len(salt) <= MAX_TEXT_CHARS):
        raise InvalidInput(f"{field} must be text of 1 to {MAX_TEXT_CHARS} characters")
