"""Finds the cache that a prompt starts from: in the worker, in the daemon, or part in each.

Under a distributed launch every branch here is taken on numbers that the ranks have agreed on.
"""

import dataclasses
import logging
import time
from collections.abc import Callable, Collection
from concurrent.futures import wait
from dataclasses import dataclass
from typing import NamedTuple

from kvstore_client.caching.checkpoints import cache_at
from kvstore_client.caching.conversation import Conversation
from kvstore_client.caching.live import LiveCaches
from kvstore_client.caching.parking import Parkable, WaitingFor, off_thread
from kvstore_client.caching.save_queue import SaveQueue
from kvstore_client.caching.scope import HeldRows, Restored, Scope
from kvstore_client.results import Reason
from kvstore_client.tensors.layers import Cache, is_quantized, keeps_all_rows, leaves, only_known_layers
from kvstore_client.tensors.room import append_rows, capacity_for, fits, move_to_new_buffers
from kvstore_client.tokens import Tokens, common_length

Running = Callable[[], Collection[Conversation]]
"""Returns the conversations that other requests are computing now."""


@dataclass(frozen=True)
class Reuse:
    """Says how much of a prompt was not computed, and why no more."""

    length: int
    matched: int
    tier: str | None
    reason: Reason


class _Offer(NamedTuple):
    """What the best conversation in the worker has of a prompt."""

    held: HeldRows = HeldRows()
    shared: int = 0
    is_whole: bool = False
    """The prompt loses nothing of it."""


def await_earlier_saves(scope: Scope, of_work_ahead_too: bool = True) -> Parkable[None]:
    """Parks until pending saves have finished or timed out. A prompt may hit them, or update buffers that they read."""
    saver = scope.link.saver
    latest = saver.latest if of_work_ahead_too else saver.latest_of_a_request
    pending = [latest] if latest and not latest.done() else []
    if scope.ranks.any(bool(pending)):
        yield from off_thread(WaitingFor.SAVES, lambda: wait(pending, saver.patience))


class Resumption:
    """Gets a prompt a conversation of its own, with as much as can be had of all but its last token.

    An idle conversation that the prompt continues is handed over. Of any other, idle or running, the part that they
    share is copied. Other requests go on while the daemon is asked, so the source is chosen only after it has answered.
    """

    def __init__(
        self, live: LiveCaches, scope: Scope, prompt: Tokens, running: Running = tuple, may_not_return: bool = False
    ) -> None:
        """If the caller `may_not_return` the cache, one that the daemon lacks is only copied."""
        self._live, self._prompt, self._running = live, prompt, running
        self._scope = scope.for_live_cache(live.new_id() if scope.may_write else None)
        self._may_not_return = may_not_return

    def run(
        self, new_cache: Callable[[], Cache], num_asked: int, asks_daemon: bool = True, log_level: int = logging.DEBUG
    ) -> Parkable[tuple[Conversation, Reuse]]:
        """Resumes the prompt, and counts it in the figures as one of `num_asked` tokens."""
        scope, started = self._scope, time.perf_counter()
        yield from scope.hear_of_evictions()
        offer = self._offer()
        if asks_daemon:
            restored = yield from self._fetch(offer)
        else:
            restored = Restored(self._why_no_further(offer.held.length, offer.shared))
        taken = self._take(restored, offer.held.length, new_cache)
        if taken is None:  # The source has moved on, into a batch perhaps, and has sent the daemon what it had.
            del restored
            yield from await_earlier_saves(scope)
            restored = yield from scope.restore_prompt(self._prompt, self._room_after, HeldRows())
            taken = self._take(restored, 0, new_cache)
        assert taken
        conversation, reuse = taken
        where = reuse.tier.upper() if reuse.tier else "live in this worker" if reuse.length else None
        seconds = time.perf_counter() - started
        scope.report(num_asked, reuse.length, where, seconds, reuse.reason, log_level)
        if scope.ranks.rank == 0 and not scope.is_ahead:  # All ranks save the same wait.
            scope.link.reporter.note_prompt(scope.model, num_asked, reuse.length, not reuse.tier, seconds)
        return conversation, dataclasses.replace(reuse, tier=reuse.tier or ("ram" if reuse.length else None))

    def _room_after(self, length: int) -> int:
        if length < self._scope.float_end <= len(self._prompt):
            return 0  # These float rows are about to be quantized.
        return capacity_for(len(self._prompt)) - length

    def _why_no_further(self, reach: int, shared: int) -> Reason:
        if reach < shared:
            return Reason(f"matched to token {shared}, but the last checkpoint is at {reach}", "no_checkpoint")
        return Reason(f"diverged at token {shared} from what is stored", "diverged")

    # ---- Asking the daemon ----

    def _offer(self) -> _Offer:
        prompt, ranks, offer = self._prompt, self._scope.ranks, _Offer()
        with self._live.looking_at_best(self._scope, prompt, self._running()) as source:
            if source:
                reach, is_known = source.reach(prompt), only_known_layers(source.cache)
                # Quantized rows cannot follow float ones.
                can_append = is_known and (is_quantized(source.cache) or not 0 < self._scope.float_end < len(prompt))
                held = HeldRows(reach, source.row_lengths(prompt) if is_known else range(0), can_append)
                offer = _Offer(held, common_length(source.ids, prompt), reach == len(source.ids))
        held = offer.held._replace(length=ranks.same_or_zero(offer.held.length))
        return _Offer(held, ranks.least(offer.shared), ranks.all(offer.is_whole))

    def _fetch(self, offer: _Offer) -> Parkable[Restored]:
        """Returns what the daemon adds to the offer. It sends none of the rows that the worker has."""
        scope, prompt, held = self._scope, self._prompt, offer.held
        if held.length and held.length == len(prompt) - 1:
            return Restored(Reason.hit(held.length))
        if held.length and offer.is_whole:
            query = scope.query(prompt, len(prompt) - 1)
            match = yield from off_thread(WaitingFor.RESTORE, lambda: scope.lookup(query))
            if scope.ranks.least(match.longest) <= held.length:
                reason = Reason(f"the stored prompt ends at token {held.length}; the rest is new", "new_tokens")
                return Restored(reason, scope.ranks.least(match.matched))
            # Another worker has taken the conversation further. If ours cannot be added to, let it go first.
            if not scope.ranks.all(held.can_append):
                self._live.forget(lambda each: each.scope.key == scope.key and each.reach(prompt) == len(each.ids))
                held = HeldRows()
        restored = yield from scope.restore_prompt(prompt, self._room_after, held)
        if restored.length < held.length:
            return Restored(self._why_no_further(held.length, offer.shared), restored.matched)
        return restored

    # ---- Taking a source ----

    def _take(
        self, restored: Restored, least_reach: int, new_cache: Callable[[], Cache]
    ) -> tuple[Conversation, Reuse] | None:
        """Joins the daemon's answer to the best source. Returns None if that lacks what the answer counts on."""
        scope, prompt, running = self._scope, self._prompt, self._running()
        source = self._live.take(scope, prompt, running)
        is_idle = source is not None and source not in running
        reach = source.reach(prompt) if source else 0
        state = source.state_at(reach) if source and reach else None
        reach = scope.ranks.same_or_zero(0 if state is None else reach)
        shared = scope.ranks.least(common_length(source.ids, prompt) if source else 0)
        lacks_rows = restored.length >= reach and scope.ranks.any(not self._has_rows_for(source, restored))
        if lacks_rows or max(reach, restored.length) < least_reach:
            if source and is_idle:
                self._live.keep(source)
            return None

        length, matched = max(reach, restored.length), max(restored.matched, shared)
        is_from_worker, shares_buffers = reach > restored.length, reach > restored.length or restored.first_row > 0
        if source and shares_buffers:  # The source may have been evicted since the daemon was last heard.
            scope.begun_at = min(scope.begun_at, max(source.scope.begun_at, scope.link.evictions.checked_at))
        saves, cache = SaveQueue(scope, length, restored.quantizing), restored.cache
        if source and state and is_from_worker:
            saves = SaveQueue(scope, min(source.saves.sender.stored_rows, length), source.saves.quantizing)
            cache = cache_at(length, state, source.cache)
        elif source and shares_buffers:
            state = [None if keeps_all_rows(layer) else layer for layer in leaves(restored.cache)]
            cache = cache_at(restored.first_row, state, source.cache)
        del state

        if source and is_idle and self._is_handed_over(source):
            # The hit may go on past where the two part, and a checkpoint from there on is of other tokens.
            for checkpoint in source.saves.unsent if shares_buffers else ():
                if checkpoint.length <= min(length, common_length(source.ids, prompt)):
                    saves.add(checkpoint)
            source.cache, scope.live_id = [], source.scope.live_id
        else:
            if source and is_idle:
                self._live.keep(source)
            if shares_buffers:
                move_to_new_buffers(cache, length + self._room_after(length))
        if shares_buffers and not is_from_worker:
            append_rows(cache, restored.cache, len(prompt))
        conversation = Conversation(scope, prompt[:length], cache if length else new_cache(), saves)
        return conversation, Reuse(length, matched, None if is_from_worker else restored.tier, restored.reason)

    def _has_rows_for(self, source: Conversation | None, restored: Restored) -> bool:
        if not restored.first_row:
            return True
        held = source.row_lengths(self._prompt) if source else range(0)
        return bool(source and held and restored.first_row <= held[-1] and fits(source.cache, restored.cache))

    def _is_handed_over(self, source: Conversation) -> bool:
        if not self._scope.may_write:  # It would not give the cache back.
            return False
        return source.is_continued_by(self._prompt) and not (self._may_not_return and source.saves.has_failed)
