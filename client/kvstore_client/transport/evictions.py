"""What the daemon has evicted on request, which this worker must neither serve nor store again."""

import atexit
import inspect
import math
import os
import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

from kvstore.format import evictions
from kvstore.format.clock import Clock
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import Unavailable
from kvstore_client.transport.connection import BRIEF_SECONDS, Connection
from kvstore_client.transport.errors import TimedOut

_POLL_SECONDS = 1.0
_clock = Clock()
_all: "weakref.WeakSet[Evictions]" = weakref.WeakSet()


def now() -> int:
    """Returns a stamp, by which a request is known to have begun before or after an eviction."""
    return _clock.now()


class _Known(NamedTuple):
    eviction: pb.Eviction
    ended_at: float
    """Infinite while it is seen to be running."""
    is_final: bool

    def applies_to(self, begun_at: int, used_at: int) -> bool:
        if self.eviction.idle_seconds:
            return used_at <= min(self.ended_at, now()) - self.eviction.idle_seconds * 10**9
        return begun_at <= self.ended_at


class Evictions:
    """Keeps a copy of the daemon's log of evictions.

    What holds prompts calls `refresh` before it uses them, so a worker that was stopped or cut off needs no telling.
    A thread also polls, so that memory is freed without a request. `_lock` orders the updates, and is held while the
    listeners run. Readers take no lock.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._known: dict[int, _Known] = {}
        self._listeners: list[Callable[[], Callable[[], None] | None]] = []
        self.version = evictions.EMPTY_LOG
        self.checked_at = 0
        """Every eviction from before this stamp is known."""
        self._reset()
        _all.add(self)

    def _reset(self) -> None:
        self._lock, self._starting = threading.RLock(), threading.Lock()
        self._poller: tuple[threading.Thread, threading.Event] | None = None

    # ---- Asking ----

    def any_since(self, stamp: float) -> bool:
        """Returns True if any eviction is known to have ended after a stamp."""
        return any(known.ended_at >= stamp for known in self._known.values())

    def cover(self, model: pb.Model, tokens: Callable[[], bytes], begun_at: int, used_at: int) -> bool:
        """Returns True if a prompt has been evicted since its request began, or since it fell idle."""
        return any(
            known.applies_to(begun_at, used_at) and evictions.covers(known.eviction, model, tokens)
            for known in self._known.values()
        )

    # ---- Hearing ----

    def refresh(self, in_background: bool = False) -> None:
        """Asks the daemon for news, and returns once the listeners have had them. Without a daemon there are none."""
        asked_at, version = now(), self.version
        response = self._ask(pb.EvictionsRequest(version=version), in_background)
        with self._lock:
            if response is None:  # An eviction whose daemon has gone removes no more.
                if self.any_since(math.inf):
                    self._known, self.version = self._ended_by(asked_at), b"unknown"
                return
            if response.version not in (version, self.version):
                self._take(response, asked_at)
            self.checked_at = max(self.checked_at, asked_at)

    def _ask(self, request: pb.EvictionsRequest, in_background: bool) -> pb.EvictionsResponse | None:
        """Returns the daemon's log, or None if it cannot say."""
        connection, timeout = self._connection, BRIEF_SECONDS if in_background else None
        for _ in range(2):  # A channel may have lost its daemon since its last call, and a new one reaches the next.
            try:
                response: pb.EvictionsResponse = connection.call_quietly(lambda stub: stub.Evictions, request, timeout)
                return response
            except TimedOut:
                if not in_background:  # A poll also times out if this process was stopped meanwhile.
                    connection.fall_silent()
                break
            except Unavailable:
                continue
        return None

    def _ended_by(self, stamp: int) -> dict[int, _Known]:
        return {key: each._replace(ended_at=min(each.ended_at, stamp)) for key, each in self._known.items()}

    def _take(self, response: pb.EvictionsResponse, asked_at: int) -> None:
        # One that the daemon no longer lists has ended. It stays for the requests that are still running.
        known, has_news = self._ended_by(asked_at), False
        for eviction in response.evictions:
            if eviction.id in self._known and self._known[eviction.id].is_final:
                continue
            is_final, has_news = eviction.HasField("seconds_since_end"), True
            # It had not ended at the last check, however long this answer took.
            ended_at = max(asked_at - int(eviction.seconds_since_end * 1e9), self.checked_at)
            known[eviction.id] = _Known(eviction, ended_at if is_final else math.inf, is_final)
        self._known = dict([*known.items()][-2 * evictions.MAX_LOGGED :])
        self.version = response.version
        for reference in self._listeners if has_news else ():
            if listener := reference():
                listener()

    def listen(self, listener: Callable[[], None]) -> None:
        """Has a function called after each eviction, on any thread. A method does not keep its object alive."""
        reference = weakref.WeakMethod(listener) if inspect.ismethod(listener) else weakref.ref(listener)
        with self._starting:
            self._listeners = [*(each for each in self._listeners if each() not in (None, listener)), reference]
            if self._poller is None:
                stopping = threading.Event()
                arguments = weakref.ref(self), stopping
                self._poller = threading.Thread(None, _poll, "kvstore-evictions", arguments, daemon=True), stopping
                self._poller[0].start()

    def stop_polling(self) -> None:
        """Ends the thread, until the next `listen`."""
        with self._starting:
            poller, self._poller = self._poller, None
        if poller:
            poller[1].set()
            poller[0].join()


def _poll(reference: "weakref.ref[Evictions]", stopping: threading.Event) -> None:
    """Holds its object only weakly, so that a client which is dropped ends it."""
    while not stopping.wait(_POLL_SECONDS) and (log := reference()):
        log.refresh(in_background=True)
        del log


def _stop_all() -> None:
    for log in list(_all):
        log.stop_polling()  # A listener that frees MLX arrays while the interpreter exits would abort it.


def _after_fork() -> None:
    for log in _all:
        log._reset()


atexit.register(_stop_all)
os.register_at_fork(after_in_child=_after_fork)
