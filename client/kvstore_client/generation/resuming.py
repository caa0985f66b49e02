"""Finds the cache that a prompt starts from: in the worker, in the daemon, or part in each."""

import dataclasses
import logging
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvstore_client.generation.backup import Backup
from kvstore_client.generation.checkpoints import cache_at
from kvstore_client.generation.conversation import Conversation
from kvstore_client.generation.live import LiveCaches
from kvstore_client.results import Reason
from kvstore_client.scope import Live, Restored, Scope
from kvstore_client.tensors.layers import Cache, is_quantized, keeps_all_rows, leaves, only_known_layers
from kvstore_client.tensors.room import append_rows, capacity_for, fits, move_to_new_buffers
from kvstore_client.tokens import Tokens, common_length


@dataclass(frozen=True)
class Start:
    """Where a prompt starts, and why no further on."""

    length: int
    matched: int
    tier: str | None
    reason: Reason


class _Found(NamedTuple):
    restored: Restored
    shares_buffers: bool
    """With the conversation that it was cut from."""
    rest: Sequence[Any] = ()
    """A cache with the rows that are still to be appended to those."""


class _Search:
    """Under a distributed launch every branch here is taken on numbers that the ranks have agreed on."""

    def __init__(self, live: LiveCaches, scope: Scope, prompt: Tokens, running: Collection[Conversation]) -> None:
        self._live, self._scope, self._prompt = live, scope, prompt
        self.source = live.take(scope, prompt, running)
        self.is_idle = self.source is not None and self.source not in running
        reach = self.source.reach(prompt) if self.source else 0
        self._state = self.source.state_at(reach) if self.source and reach else None
        self._reach = scope.ranks.same_or_zero(0 if self._state is None else reach)
        self._shared = scope.ranks.least(common_length(self.source.ids, prompt) if self.source else 0)

    def room_after(self, length: int) -> int:
        if length < self._scope.quantized_from <= len(self._prompt):
            return 0  # These float rows are about to be quantized.
        return capacity_for(len(self._prompt)) - length

    def run(self) -> _Found:
        return self._live_hit() or self._ask_the_daemon()

    def _live_hit(self) -> _Found | None:
        """For a prompt that loses nothing of its source, and of which the daemon has no more."""
        scope, prompt, reach = self._scope, self._prompt, self._reach
        if reach and reach == len(prompt) - 1:
            return self._from_the_worker(Reason.hit(reach), self._shared)
        if not (reach and scope.ranks.all(self.source is not None and reach == len(self.source.ids))):
            return None
        match = scope.lookup(scope.query(prompt, len(prompt) - 1))
        if scope.ranks.least(match.longest) > reach:
            # Another worker has taken the conversation further. If ours cannot be added to, let it go first.
            if not scope.ranks.all(self._can_be_added_to()):
                self.source, self._state, self._reach = None, None, 0
            return None
        reason = Reason(f"the stored prompt ends at token {reach}; the rest is new", "new_tokens")
        return self._from_the_worker(reason, scope.ranks.least(match.matched))

    def _can_be_added_to(self) -> bool:
        """Whether a longer hit can go into the source's own buffers. Quantized rows cannot follow float ones."""
        if not (self.source and only_known_layers(self.source.cache)):
            return False
        return is_quantized(self.source.cache) or not 0 < self._scope.quantized_from < len(self._prompt)

    def _ask_the_daemon(self) -> _Found:
        """It sends none of the rows that the source has."""
        scope, prompt, source = self._scope, self._prompt, self.source
        held = source.row_lengths(prompt) if source and only_known_layers(source.cache) else range(0)
        restored = scope.restore_prompt(prompt, self.room_after, Live(self._reach, held, self._can_be_added_to()))
        if scope.ranks.any(restored.first_row > 0 and not (source and fits(source.cache, restored.cache))):
            del restored
            restored = scope.restore_prompt(prompt, self.room_after, Live(self._reach))
        matched = max(restored.matched, self._shared)
        if restored.length < self._reach:
            return self._from_the_worker(self._why_no_further(), matched)
        if not (source and restored.first_row):
            return _Found(dataclasses.replace(restored, matched=matched), shares_buffers=False)
        state = [None if keeps_all_rows(layer) else layer for layer in leaves(restored.cache)]
        cache = cache_at(restored.first_row, state, source.cache)
        whole = Restored(restored.reason, matched, restored.length, cache, restored.tier)
        return _Found(whole, shares_buffers=True, rest=restored.cache)

    def _from_the_worker(self, reason: Reason, matched: int) -> _Found:
        assert self.source and self._state is not None
        cache = cache_at(self._reach, self._state, self.source.cache)
        return _Found(Restored(reason, max(matched, self._shared), self._reach, cache), shares_buffers=True)

    def _why_no_further(self) -> Reason:
        if self._reach < self._shared:
            text = f"matched to token {self._shared}, but the last checkpoint is at {self._reach}"
            return Reason(text, "no_checkpoint")
        return Reason(f"diverged at token {self._shared} from what is stored", "diverged")


def resume(
    live: LiveCaches,
    scope: Scope,
    prompt: Tokens,
    new_cache: Callable[[], Cache],
    *,
    running: Collection[Conversation] = (),
    may_not_return: bool = False,
    hit_log_level: int = logging.DEBUG,
    num_asked: int | None = None,
) -> tuple[Conversation, Start]:
    """A conversation of the caller's own, which holds as much of the prompt as can be had but for its last token.

    An idle conversation that the prompt continues is handed over. Of any other, idle or `running`, the part
    that they share is copied. If the caller `may_not_return` the cache, one that the daemon lacks is only copied.
    `num_asked` is the length of the whole prompt, if `prompt` is not that.
    """
    started = time.perf_counter()
    search = _Search(live, scope, prompt, running)
    found, shares_buffers, rest = search.run()
    source, length = search.source, found.length
    backup = Backup(scope, length if found.tier else 0)
    if source and shares_buffers and not found.tier:
        backup.stored_rows = min(source.backup.stored_rows, length)
    is_handed_over = False
    if source and search.is_idle:
        is_handed_over = source.is_continued_by(prompt) and not (may_not_return and source.backup.has_failed)
        if not is_handed_over:
            live.keep(source)
    if source and is_handed_over:
        # The hit may go on past where the two part, and a checkpoint from there on is of other tokens.
        shared = min(length, common_length(source.ids, prompt))
        for checkpoint in source.backup.waiting:
            if shares_buffers and checkpoint.length <= shared:
                backup.add(checkpoint)
        source.cache = []
    elif shares_buffers:
        move_to_new_buffers(found.cache, length + search.room_after(length))
    if rest:
        append_rows(found.cache, rest, len(prompt))
    where = found.tier.upper() if found.tier else "live in this worker" if length else None
    asked, seconds = num_asked or len(prompt), time.perf_counter() - started
    scope.report(asked, length, where, seconds, found.reason, hit_log_level)
    if scope.ranks.rank == 0:  # All ranks save the same wait.
        scope.link.reporter.note_prompt(scope.model, asked, length, not found.tier, seconds)
    conversation = Conversation(scope, prompt[:length], found.cache if length else new_cache(), backup)
    return conversation, Start(length, found.matched, found.tier or ("ram" if length else None), found.reason)
