"""Lets a prompt start only once its cache fits into memory. A failed allocation would take others along."""

import functools
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import mlx.core as mx

from kvstore.wire.addresses import UnixAddress
from kvstore.wire.errors import InvalidInput, Unavailable
from kvstore.wire.text import format_size
from kvstore_client.caching.conversation import Conversation
from kvstore_client.caching.live import LiveCaches
from kvstore_client.caching.parking import Parkable, Pause, WaitingFor, off_thread
from kvstore_client.runtime import memory
from kvstore_client.runtime.memory import LEAST_BYTES_TO_CHECK, SLACK_BYTES, Footprint, Supply
from kvstore_client.runtime.prefill import trace
from kvstore_client.runtime.sequence import Sequence


class InsufficientMemory(InvalidInput):
    """Refuses one prompt, whose cache does not fit."""

    def __init__(self, message: str, most_tokens: int) -> None:
        super().__init__(message)
        self.most_tokens = most_tokens
        """About how many tokens would have fitted."""


def _num_heads(module: Any) -> int:
    settings = getattr(module, "args", None) or getattr(module, "config", None)
    text = getattr(settings, "text_config", None) or settings
    count = text.get("num_attention_heads") if isinstance(text, dict) else getattr(text, "num_attention_heads", None)
    return count if isinstance(count, int) else 0


def footprint_of(seq: Sequence) -> Footprint:
    """Returns the footprint of a sequence's models, for which their Python runs once, on one token."""
    known, key = seq.spec.scope.link.footprints, (seq.spec.scope.model.id, seq.spec.scope.model.settings)
    if key not in known:
        cache = seq.spec.new_cache()
        num_layers = len(seq.model.new_cache()) if seq.draft else len(cache)
        trace(seq.model, cache[:num_layers], 1)
        if seq.draft:
            trace(seq.draft, cache[num_layers:], 1)
        known[key] = Footprint.of(cache, _num_heads(seq.model.module))
    footprint: Footprint = known[key]
    return footprint


class Admission:
    """Makes room for one sequence: idle caches go, the daemon shrinks, and then running requests are waited for."""

    def __init__(
        self, seq: Sequence, live: LiveCaches, others: Callable[[], list[Sequence]], running_bytes: Callable[[], int]
    ) -> None:
        """`others` returns the sequences that have been admitted, and `running_bytes` what their caches take."""
        self._seq, self._live, self._others, self._running_bytes = seq, live, others, running_bytes
        self._scope, self._footprint = seq.life.scope, footprint_of(seq)
        self._cache_bytes = self._footprint.cache_bytes(len(seq.prompt.ids), seq.cold, seq.spec.settings)
        self._num_known = live.shared_with(self._scope, seq.prompt.ids)
        """The tokens that it will not have to compute."""

    def wait(self) -> Parkable[None]:
        """Parks until the sequence fits, and reserves its bytes. Raises InsufficientMemory if waiting cannot help."""
        scope, ids = self._scope, self._seq.prompt.ids
        if scope.ranks.any(bool(self._deficits())):
            query = scope.query(ids, len(ids) - 1)
            match = yield from off_thread(WaitingFor.RESTORE, lambda: scope.lookup(query))
            self._num_known = max(self._num_known, match.longest)
            if self._seq.ahead and self._deficits():  # Nobody loses anything for it.
                raise InsufficientMemory("there is no memory to spare for work ahead", 0)
            yield from self._make_room()
        own = self._own_cache()
        self._seq.counts_on = weakref.ref(own) if own else None
        self._seq.reserved_bytes = max(self._cache_bytes - self._own_bytes(), 0)

    def _make_room(self) -> Parkable[None]:
        ranks, link = self._scope.ranks, self._scope.link
        # Nobody else should lose anything for a prompt that would not fit even then.
        freeable = self._live.nbytes + self._running_bytes() + link.saver.held_bytes
        self._refuse_unless({each.name: each.most_bytes + freeable for each in memory.supplies()})
        while ranks.any(bool(deficits := self._drop_idle_caches())):
            shortfall = max((lack for supply, lack in deficits.items() if supply.is_shared_with_daemon), default=0)
            yield from off_thread(WaitingFor.MEMORY, functools.partial(self._ask_daemon, shortfall))
            being_saved = link.saver.held_bytes  # Read first: a save that ends in between has freed its buffers.
            if not ranks.any(bool(self._drop_idle_caches())):
                return
            company = self._others()
            freeable = self._running_bytes() + being_saved + self._own_bytes()
            self._refuse_unless({each.name: each.free_bytes + freeable for each in memory.supplies()})
            yield Pause(WaitingFor.MEMORY)
            while company and all(each in self._others() for each in company):
                yield Pause(WaitingFor.MEMORY)

    def _own_cache(self) -> Conversation | None:
        """Returns the idle conversation that the sequence will take over, unless another already counts on that."""
        ids, taken = self._seq.prompt.ids, [each.counts_on() for each in self._others() if each.counts_on]
        with self._live.looking_at_best(self._scope, ids) as source:
            is_own = source and source not in taken and self._scope.may_write and source.is_continued_by(ids)
            return source if is_own else None

    def _own_bytes(self) -> int:
        own = self._own_cache()
        return own.nbytes if own else 0

    @property
    def _needed_bytes(self) -> int:
        seq, length = self._seq, len(self._seq.prompt.ids)
        step = min(seq.cold.step_size, length - self._num_known)
        return self._cache_bytes + self._footprint.step_bytes(step, length, seq.spec.settings)

    def _deficits(self) -> dict[Supply, int]:
        """Returns the supplies that are too short now, with the bytes that each lacks."""
        new_bytes = self._needed_bytes - self._own_bytes()
        if new_bytes < LEAST_BYTES_TO_CHECK:
            return {}
        wanted = new_bytes + sum(each.reserved_bytes for each in self._others()) + SLACK_BYTES
        return {each: wanted - each.free_bytes for each in memory.supplies() if each.free_bytes < wanted}

    def _drop_idle_caches(self) -> dict[Supply, int]:
        """Lets the oldest go until the sequence fits, and returns the deficits that are left."""
        while (deficits := self._deficits()) and self._live.drop_oldest(but=self._own_cache()):
            mx.clear_cache()
        return deficits

    def _ask_daemon(self, num_bytes: int) -> None:
        """Waits for saves, which hold buffers, and has a daemon on this machine give up what the machine lacks."""
        link = self._scope.link
        link.saver.drain(link.saver.patience)
        if num_bytes and isinstance(link.connection.address, UnixAddress):
            with suppress(Unavailable):
                link.shrink(num_bytes)

    def _refuse_unless(self, room_by_name: dict[str, int]) -> None:
        """Raises InsufficientMemory unless each supply, on every rank, has that much room for the whole prompt."""
        needed, num_tokens = self._needed_bytes, len(self._seq.prompt.ids)
        name, room = min(room_by_name.items(), key=lambda item: item[1])
        is_short = room < needed + SLACK_BYTES and bool(self._deficits())
        if self._scope.ranks.any(is_short):
            needs = f"a prompt of {num_tokens:,} tokens needs {format_size(needed + SLACK_BYTES)}"
            has = f"{name} has room for {format_size(max(room, 0))}" if is_short else "another rank has less"
            most_tokens = min(num_tokens * max(room - SLACK_BYTES, 0) // max(needed, 1), num_tokens - 1)
            raise InsufficientMemory(f"not enough memory: {needs}, and {has}", most_tokens)
