"""The conversations that stay in the worker between their turns."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import mlx.core as mx

from kvstore.ram import memory
from kvstore_client.caching.conversation import Conversation
from kvstore_client.caching.scope import Scope
from kvstore_client.tensors.layers import cuts_anywhere
from kvstore_client.tokens import Tokens, common_length
from kvstore_client.transport.evictions import now
from kvstore_client.transport.live_ids import LiveId

DEFAULT_SIZE = 4
_PRESSURE_CHECK_SECONDS = 1.0
_all: "weakref.WeakSet[LiveCaches]" = weakref.WeakSet()


def _best_source(conversations: Iterable[Conversation], scope: Scope, prompt: Tokens) -> Conversation | None:
    """Returns the one that is of most use to a prompt. Of equals, the first."""

    def worth(conversation: Conversation) -> tuple[int, int, int]:
        reach, rows = conversation.reach(prompt), conversation.row_lengths(prompt)
        # Rows past its reach are of use only if the daemon has the state to go with them.
        hoped = reach if conversation.saves.has_failed or not rows else rows[-1]
        return hoped, reach, common_length(conversation.ids, prompt)

    alike = (each for each in conversations if each.scope.key == scope.key and each.cache)
    return max(alike, key=worth, default=None)


class LiveCaches:
    """Keeps idle conversations, least recently used first. Safe for threads: `_lock` guards the list.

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

    def new_id(self) -> LiveId | None:
        """Returns an id for a cache that is to be kept here, or None if none is ever kept."""
        return LiveId() if self.max_size and self.max_bytes != 0 else None

    def idle(self) -> list[Conversation]:
        """Returns the conversations, the latest first."""
        with self._lock:
            return self._idle[::-1]

    @property
    def nbytes(self) -> int:
        return sum(conversation.nbytes for conversation in self.idle())

    @contextmanager
    def looking_at_best(
        self, scope: Scope, prompt: Tokens, running: Iterable[Conversation] = ()
    ) -> Iterator[Conversation | None]:
        """Yields the best source for a prompt, which no other thread can take meanwhile."""
        usable = [each for each in running if each.scope.may_write and not each.is_evicted()]
        with self._lock:
            yield _best_source([*self.idle(), *usable], scope, prompt)

    def shared_with(self, scope: Scope, prompt: Tokens, running: Iterable[Conversation] = ()) -> int:
        """Returns how many of a prompt's leading tokens the best source has."""
        with self.looking_at_best(scope, prompt, running) as source:
            return common_length(source.ids, prompt) if source else 0

    def reach(self, scope: Scope, prompt: Tokens, running: Iterable[Conversation] = ()) -> int:
        """Returns how much of a prompt the best source serves with no help from the daemon."""
        with self.looking_at_best(scope, prompt, running) as source:
            return source.reach(prompt) if source else 0

    def take(self, scope: Scope, prompt: Tokens, running: Iterable[Conversation] = ()) -> Conversation | None:
        """Returns the best source for a prompt. An idle one leaves the list, and is the caller's until `keep`."""
        with self.looking_at_best(scope, prompt, running) as source:
            if source in self._idle:
                self._idle.remove(source)
            return source

    def keep(self, conversation: Conversation) -> None:
        """Adds an idle conversation, in place of those that it supersedes, and lets the oldest go if it must."""

        def is_superseded(older: Conversation) -> bool:
            if older.scope.key != conversation.scope.key or common_length(older.ids, conversation.ids) < len(older.ids):
                return False
            can_be_had = cuts_anywhere(conversation.cache) or not older.saves.has_failed
            return can_be_had or len(older.ids) == len(conversation.ids)

        conversation.scope.link.evictions.listen(self._forget_evicted)
        with self._lock:
            if conversation.is_evicted():
                return
            conversation.idle_since = now()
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

    def drop_oldest(self, but: Conversation | None) -> bool:
        """Lets the oldest go, unless that is `but`. Returns False if there was none."""
        with self._lock:
            oldest = next((each for each in self._idle if each is not but), None)
            self.forget(lambda each: each is oldest)
            return oldest is not None

    def forget(self, condition: Callable[[Conversation], bool]) -> None:
        """Lets the conversations go that meet the condition."""
        with self._lock:
            self._idle = [conversation for conversation in self._idle if not condition(conversation)]

    def _forget_evicted(self) -> None:
        self.forget(lambda each: each.is_evicted(each.idle_since))

    def save_again(self) -> None:
        """Offers the daemon the conversations that it missed while it was away or behind."""
        with self._lock:
            for conversation in self._idle:
                if conversation.saves.has_failed:
                    conversation.save_without_copy(lambda cache, length: None)

    def _goes_on_after_pressure_check(self) -> bool:
        if memory.under_pressure():
            self.trim_to(n_sequences=0)
            mx.clear_cache()
        with self._lock:
            self._is_watched = bool(self._idle)
            return self._is_watched


def _watch(reference: "weakref.ref[LiveCaches]") -> None:
    """Lets the caches go under memory pressure. It holds them only weakly, so that a dropped client frees them."""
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
