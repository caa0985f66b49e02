"""The conversations that stay in the worker between their turns."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable

import mlx.core as mx

from kvstore.ram import memory
from kvstore_client.generation.conversation import Conversation
from kvstore_client.scope import Scope
from kvstore_client.tensors.layers import cuts_anywhere
from kvstore_client.tokens import Tokens, common_length

DEFAULT_SIZE = 4
_PRESSURE_CHECK_SECONDS = 1.0
_all: "weakref.WeakSet[LiveCaches]" = weakref.WeakSet()


def best_source(conversations: Iterable[Conversation], scope: Scope, prompt: Tokens) -> Conversation | None:
    """The one that is of most use to a prompt. Of equals, the first."""

    def worth(conversation: Conversation) -> tuple[int, int, int]:
        reach, rows = conversation.reach(prompt), conversation.row_lengths(prompt)
        # Rows past its reach are of use only if the daemon has the state to go with them.
        hoped = reach if conversation.backup.has_failed or not rows else rows[-1]
        return hoped, reach, common_length(conversation.ids, prompt)

    alike = (each for each in conversations if each.scope.key == scope.key and each.cache)
    return max(alike, key=worth, default=None)


class LiveCaches:
    """Idle conversations, least recently used first. Safe for threads: `_lock` guards the list.

    They are bounded in number and in bytes, and all are let go under memory pressure. Without `max_bytes`
    the bound is an eighth of the machine's memory, or the latest conversation if that is more.
    """

    def __init__(self, max_size: int = DEFAULT_SIZE, max_bytes: int | None = None) -> None:
        self.max_size, self.max_bytes = max_size, max_bytes
        self._usual_bytes = memory.total_bytes() // 8
        self._idle: list[Conversation] = []
        self._after_fork()
        _all.add(self)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        self._is_watched = False

    def __len__(self) -> int:
        return len(self._idle)

    def idle(self) -> list[Conversation]:
        """The latest first."""
        with self._lock:
            return self._idle[::-1]

    @property
    def nbytes(self) -> int:
        return sum(conversation.nbytes for conversation in self.idle())

    def shared_with(self, scope: Scope, prompt: Tokens, running: Iterable[Conversation] = ()) -> int:
        """How many of a prompt's leading tokens the best source has."""
        source = best_source([*self.idle(), *running], scope, prompt)
        return common_length(source.ids, prompt) if source else 0

    def take(self, scope: Scope, prompt: Tokens, running: Iterable[Conversation] = ()) -> Conversation | None:
        """The best source for a prompt. An idle one leaves the list, and is the caller's until `keep`."""
        with self._lock:
            source = best_source([*self.idle(), *running], scope, prompt)
            if source in self._idle:
                self._idle.remove(source)
            return source

    def keep(self, conversation: Conversation) -> None:
        def is_superseded(older: Conversation) -> bool:
            if older.scope.key != conversation.scope.key or common_length(older.ids, conversation.ids) < len(older.ids):
                return False
            can_be_had = cuts_anywhere(conversation.cache) or not older.backup.has_failed
            return can_be_had or len(older.ids) == len(conversation.ids)

        with self._lock:
            self.forget(is_superseded)
            self._idle.append(conversation)
            max_bytes = max(self._usual_bytes, conversation.nbytes) if self.max_bytes is None else self.max_bytes
            self.trim_to(n_sequences=self.max_size, n_bytes=max_bytes)
            if self._idle and not self._is_watched:
                self._is_watched = True
                threading.Thread(target=_watch, args=[weakref.ref(self)], name="kvstore-live", daemon=True).start()

    def trim_to(self, *, n_sequences: int | None = None, n_bytes: int | None = None) -> None:
        """Lets the oldest go. The daemon keeps them."""
        with self._lock:
            while self._idle and (
                (n_sequences is not None and len(self) > n_sequences) or (n_bytes is not None and self.nbytes > n_bytes)
            ):
                del self._idle[0]

    def forget(self, condition: Callable[[Conversation], bool]) -> None:
        with self._lock:
            self._idle = [conversation for conversation in self._idle if not condition(conversation)]

    def save_again(self) -> None:
        """Offers the daemon the conversations that it missed while it was away or behind."""
        with self._lock:
            for conversation in self._idle:
                if conversation.backup.has_failed:
                    conversation.backup.lend(conversation.ids, conversation.cache, lambda cache, length: None)

    def _goes_on_after_pressure_check(self) -> bool:
        if memory.under_pressure():
            self.trim_to(n_sequences=0)
            mx.clear_cache()
        with self._lock:
            self._is_watched = bool(self._idle)
            return self._is_watched


def _watch(reference: "weakref.ref[LiveCaches]") -> None:
    """It holds the caches only weakly, so that a client that is dropped frees them."""
    while True:
        time.sleep(_PRESSURE_CHECK_SECONDS)
        caches = reference()
        if caches is None or not caches._goes_on_after_pressure_check():
            return
        del caches


def _after_fork() -> None:
    for caches in _all:
        caches._after_fork()


os.register_at_fork(after_in_child=_after_fork)
