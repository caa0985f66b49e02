"""What the daemon holds for one model, under one salt and one set of cache settings."""

import dataclasses
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput, Unavailable
from kvstore.wire.images import ends_inside_image
from kvstore_client.codecs import load_engine_codecs
from kvstore_client.codecs.builtin import STACKED
from kvstore_client.codecs.registry import BY_KIND
from kvstore_client.ranks import Ranks
from kvstore_client.results import Match, Reason, Saved
from kvstore_client.tensors import transfer
from kvstore_client.tensors.from_files import Stalled
from kvstore_client.tensors.layers import evaluate, is_ring, leaves, rewound
from kvstore_client.tensors.snapshot import Description, Snapshot
from kvstore_client.tokens import Tokens
from kvstore_client.transport.link import Link

log = logging.getLogger("kvstore_client")

TOKENS_TO_MEASURE = 64
_TOKENS_TO_REPORT = 16  # A shorter step is mostly overhead, and would make the model seem slow.
_START_OF_A_PROMPT = 4096
_RESTORE_ATTEMPTS = 3
_REWINDABLE_KINDS = ("KVCache", "QuantizedKVCache", "RotatingKVCache", "CacheList")


@dataclass(frozen=True)
class Restored:
    """What a Get brought."""

    reason: Reason
    matched: int = 0
    length: int = 0
    cache: Any = None
    tier: str | None = None
    first_row: int = 0
    """The layers that keep every row begin here, since the caller said that it holds the rows before."""


@dataclass(frozen=True)
class Live:
    """What a worker has of a prompt already."""

    length: int = 0
    """It can resume from here."""
    held: range = range(0)
    """The lengths for which it has the rows of the layers that keep every row."""
    can_append: bool = False
    """Whether a longer hit can come without those too."""


class Scope:
    """It holds no reference to the model, so neither a waiting save nor an idle cache keeps weights alive."""

    def __init__(self, link: Link, model: pb.Model, ranks: Ranks, quantized_from: int) -> None:
        self.link, self.model, self.ranks = link, model, ranks
        self.quantized_from = quantized_from
        """Quantized rows serve no shorter prompt, since a model would have kept those rows float."""
        self.key = (model.id, model.salt, model.settings)

    # ---- Reading ----

    def query(self, ids: Tokens, max_length: int, like: Any = None) -> pb.Query:
        query = pb.Query(model=self.model, tokens=ids.tobytes(), max_length=max(max_length, 0))
        if like is None:
            load_engine_codecs()
            query.kinds.extend(list(BY_KIND))
        elif STACKED.serves(like):
            query.layout.CopyFrom(Description(like, 0).layout)
            query.max_length = min(query.max_length, like.k.shape[2])
        else:
            raise InvalidInput(f"like= takes a NamedTuple of k and v, not a {type(like).__name__}")
        return query

    def lookup(self, query: pb.Query) -> Match:
        try:
            found = self.link.lookup(query)
        except Unavailable as error:
            return Match(0, (), Reason(str(error), "daemon_away"))
        return Match(found.matched, tuple(range(r.start, r.end) for r in found.lengths), Reason.of(found.reason))

    def restore(self, query: pb.Query, room_after: Callable[[int], int], like: Any = None) -> Restored:
        """Every rank restores one length, or none does. `room_after` gives the spare rows for a length."""
        if self.ranks.size == 1:
            return self._restore_alone(query, room_after, like)
        match = self.lookup(query)
        length, matched = self.ranks.longest_common(match), self.ranks.least(match.matched)
        reason = match.reason
        if length < match.longest:
            reason = Reason(f"matched to token {matched}, but the ranks share only {length}", "no_checkpoint")
        if not length:
            return Restored(reason, matched)
        query.min_length = query.max_length = length
        restored = self._restore_alone(query, room_after, like)
        if not self.ranks.all(restored.length == length):
            return Restored(Reason("a rank lost its shard during the restore", "damaged"), matched)
        return dataclasses.replace(restored, reason=reason, matched=matched)

    def _restore_alone(self, query: pb.Query, room_after: Callable[[int], int], like: Any) -> Restored:
        damage = None
        for _ in range(_RESTORE_ATTEMPTS):
            try:
                plan, cache, tier = transfer.restore(self.link, query, room_after, like)
            except Unavailable as error:
                self.link.unreported_misses += 1
                return Restored(Reason(str(error), "daemon_away"))
            except Stalled as error:  # The next attempt has the daemon read, which gives what it can in time.
                damage = Reason(str(error), "busy")
                continue
            except transfer.Unusable as error:
                damage, query.max_length = Reason(str(error), "damaged"), max(error.length - 1, 0)
                continue
            tier_name = pb.Tier.Name(tier).lower() if plan.length else None
            reason = damage if damage and damage.kind == "damaged" else Reason.of(plan.reason)
            return Restored(reason, plan.matched, plan.length, cache, tier_name, plan.first_row)
        assert damage
        return Restored(damage)

    def restore_prompt(self, ids: Tokens, room_after: Callable[[int], int], live: Live | None = None) -> Restored:
        """As much as can be had of all but the last token, which the model needs for its first logits.

        A caller that gives `live` counts the prompt itself, through the link's reporter.
        """
        query = self.query(ids, len(ids) - 1)
        if live:
            query.held.start, query.held.end, query.can_append = live.held.start, live.held.stop, live.can_append
            query.is_reported, query.live_length = True, live.length
        restored = self.restore(query, room_after)
        lacks_window = restored.reason.kind == "no_checkpoint" and restored.matched == len(ids)
        if not (lacks_window and self.ranks.size == 1 and (longer := self._step_back_from_the_end(ids, room_after))):
            return restored
        if not live:  # The first get has been counted.
            self.link.reporter.note_prompt(self.model, 0, longer.length - restored.length, False, 0)
        return longer

    def _step_back_from_the_end(self, ids: Tokens, room_after: Callable[[int], int]) -> Restored | None:
        """A window that ends at the last token also holds all the rows that this token attends to."""
        length = len(ids) - 1
        if not length or len(ids) == self.quantized_from or ends_inside_image(ids, length):
            return None
        query = pb.Query(model=self.model, tokens=ids.tobytes(), min_length=len(ids), kinds=_REWINDABLE_KINDS)
        if not self.lookup(query).lengths:
            return None
        query.is_reported = True
        whole = self._restore_alone(query, room_after, None)
        if not whole.length:
            return None
        cache = rewound(whole.cache, 1)
        evaluate([layer for layer in leaves(cache) if is_ring(layer)])
        return Restored(Reason.hit(length), whole.matched, length, cache, whole.tier)

    def report(self, asked: int, length: int, source: str | None, seconds: float, reason: Reason, level: int) -> None:
        """Counts a miss, and logs one line: at INFO for a miss, and otherwise at `level`."""
        if reason.is_miss:
            self.link.misses[reason.kind] += 1
        line = f"reused {length:,} of {asked:,} tokens"
        if source:
            line += f" ({source}, {seconds * 1000:.0f} ms)"
        if reason.is_miss:
            log.info("%s: %s", line, reason)
        else:
            log.log(level, "%s", line)

    def note_prefill(self, start: int, end: int, seconds: float) -> None:
        """A step that was computed. Its speed bounds the wait for another worker, and prices what is reused."""
        is_early = start < _START_OF_A_PROMPT
        if is_early and end - start >= TOKENS_TO_MEASURE:
            self.link.prefill_speeds[self.model.id] = (end - start) / seconds
        if end - start >= _TOKENS_TO_REPORT and self.ranks.rank == 0:
            self.link.reporter.note_prefill(self.model, end - start, seconds, is_early)

    # ---- Writing ----

    def describe(self, cache: Any, length: int) -> Description:
        """Raises InvalidInput for a cache that cannot be stored."""
        description = Description(cache, length)
        is_quantized = any(layer.kind.endswith("QuantizedKVCache") for layer in description.layout.layers)
        if is_quantized and length >= self.quantized_from:
            description.layout.min_length = self.quantized_from
        return description

    def send(self, ids: Tokens, snapshot: Snapshot) -> Saved:
        """On any thread. Raises RowsMissing if the daemon lacks rows that the snapshot left out."""
        try:
            result = transfer.save(self.link, self.model, ids.tobytes(), snapshot)
        except Unavailable as error:
            return Saved(0, 0, str(error))
        if result.problem:
            log.info("stored %d of %d tokens: %s", result.length, len(ids), result.problem)
        return Saved(result.length, result.sent_bytes, result.problem or None)
