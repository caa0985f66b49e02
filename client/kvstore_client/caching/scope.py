"""What the daemon holds for one model, under one salt and one set of cache settings."""

import copy
import dataclasses
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput, Unavailable
from kvstore.wire.images import ends_inside_image
from kvstore_client.caching.cold_run import ColdRun
from kvstore_client.caching.parking import Parkable, WaitingFor, off_thread
from kvstore_client.codecs import load_engine_codecs
from kvstore_client.codecs.builtin import STACKED, PlainCodec
from kvstore_client.codecs.registry import BY_KIND, is_served_by
from kvstore_client.ranks import Ranks
from kvstore_client.results import Match, Reason, Saved
from kvstore_client.tensors import device, transfer
from kvstore_client.tensors.from_files import Stalled
from kvstore_client.tensors.layers import evaluate, is_ring, leaves, rewound
from kvstore_client.tensors.snapshot import Description, Snapshot
from kvstore_client.tokens import Tokens
from kvstore_client.transport.evictions import now
from kvstore_client.transport.link import Link
from kvstore_client.transport.live_ids import LiveId

log = logging.getLogger("kvstore_client")

TOKENS_TO_MEASURE = 64
_TOKENS_TO_REPORT = 16  # A shorter step is mostly overhead, and would make the model seem slow.
_START_OF_A_PROMPT = 4096
_RESTORE_ATTEMPTS = 3
_SEND_ATTEMPTS = 8
_REWINDABLE_KINDS = ("KVCache", "QuantizedKVCache", "RotatingKVCache", "CacheList")
_QUANTIZED_KIND = "QuantizedKVCache"
_COLD_RUN_MARK = "of_a_cold_run"
"""A parameter of a layout's first layer, which keeps the runtime's quantized rows apart from those that callers put."""


def _is_quantized(layout: pb.Layout) -> bool:
    return any(layer.kind.endswith(_QUANTIZED_KIND) for layer in layout.layers)


class Quantizing(NamedTuple):
    """Says which prompts a cache's quantized rows serve."""

    shortest: int
    """The shortest prefix."""
    is_a_cold_runs: bool = False
    """The runtime quantized them at just that length, so they serve only prompts whose steps would too."""


@dataclass(frozen=True)
class Restored:
    """Holds what a Get brought."""

    reason: Reason
    matched: int = 0
    length: int = 0
    cache: Any = None
    tier: str | None = None
    first_row: int = 0
    """The layers that keep every row begin here, since the caller said that it holds the rows before."""
    quantizing: Quantizing | None = None
    """None if its rows are float."""


class HeldRows(NamedTuple):
    """Says what a worker has of a prompt already."""

    length: int = 0
    """It can resume from here."""
    lengths: range = range(0)
    """The lengths for which it has the rows of the layers that keep every row."""
    can_append: bool = False
    """Whether a longer hit can come without those too."""


class Scope:
    """Reads and writes the daemon's caches of one model, salt and settings.

    It holds no reference to the model, so neither a waiting save nor an idle cache keeps weights alive.
    """

    def __init__(self, link: Link, model: pb.Model, ranks: Ranks, quantized_from: int) -> None:
        self.link, self.model, self.ranks = link, model, ranks
        self.quantized_from = quantized_from
        """Quantized rows serve no shorter prompt, since a model would have kept those rows float."""
        self.float_end = quantized_from
        """Where a long prompt's cache is quantized. The end of a prefill step may put that later."""
        self.grid = 1
        """Hits end at multiples of this."""
        self.is_ahead = False
        """Nobody has asked for what goes through it, so that counts as no prompt, hit or use."""
        self.live_id: LiveId | None = None
        """Names the one cache that goes through it, if the worker is going to keep that."""
        self.begun_at = now()
        """What goes through it is from this stamp on, so a later eviction may cover that."""
        self.may_write = True
        """If not, its request leaves nothing in the worker or in the daemon."""
        self._keeps_to_cold_run = False
        self._get_turn: Callable[[], pb.Turn | None] = lambda: None

    @property
    def key(self) -> tuple[str, str, str, int]:
        """Caches in the worker share rows only if this is the same."""
        return self.model.id, self.model.salt, self.model.settings, self.float_end

    def for_steps(self, cold: ColdRun) -> "Scope":
        """Returns the scope whose hits are what this cold run computes."""
        scope = copy.copy(self)
        scope.float_end, scope.grid, scope._keeps_to_cold_run = cold.usual_float_end or self.float_end, cold.grid, True
        if cold.is_past_threshold:
            scope.model = copy.copy(self.model)
            scope.model.settings = f"{self.model.settings} prefill_step_size={cold.step_size}".strip()
        return scope

    def for_work_ahead(self) -> "Scope":
        """Returns the same scope, for work ahead."""
        scope = copy.copy(self)
        scope.is_ahead = True
        return scope

    def for_live_cache(self, live_id: LiveId | None) -> "Scope":
        """Returns the same scope, for one cache. The daemon keeps no copy of its rows in RAM while the id lives."""
        scope = copy.copy(self)
        scope.live_id = live_id
        return scope

    def for_turn(self, get_turn: Callable[[], pb.Turn]) -> "Scope":
        """Returns the same scope, whose puts say which request they come from."""
        scope = copy.copy(self)
        scope._get_turn = get_turn
        return scope

    def for_request(self, begun_at: int, may_write: bool = True) -> "Scope":
        """Returns the same scope, for a request that began at a stamp."""
        scope = copy.copy(self)
        scope.begun_at, scope.may_write = min(begun_at, now()), may_write  # Another rank's clock may be ahead.
        return scope

    # ---- Evictions ----

    def hear_of_evictions(self) -> Parkable[None]:
        """Parks until the worker knows of every eviction from before the request, if the daemon is there to say."""
        evictions = self.link.evictions
        if self.ranks.any(evictions.checked_at < self.begun_at):
            yield from off_thread(WaitingFor.RESTORE, evictions.refresh)

    def is_evicted(self, ids: Callable[[], Tokens], idle_since: int | None = None) -> bool:
        """Returns True if the worker has heard of an eviction of these tokens, since the request began."""
        return self.link.evictions.cover(self.model, lambda: ids().tobytes(), self.begun_at, idle_since or now())

    # ---- Reading ----

    def query(self, ids: Tokens, max_length: int, like: Any = None) -> pb.Query:
        """Returns a query for up to `max_length` of these tokens, in the classes that this process can build."""
        query = pb.Query(model=self.model, tokens=ids.tobytes(), max_length=max(max_length, 0), is_ahead=self.is_ahead)
        query.leaves_no_excerpt = not self.may_write or self.is_evicted(lambda: ids)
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
        """Returns the lengths that a Get could restore. Any thread may call it."""
        try:
            found = self.link.lookup(query)
        except Unavailable as error:
            return Match(0, (), Reason(str(error), "daemon_away"))
        lengths = [range(each.start, each.end) for each in found.lengths]
        if self.grid > 1:
            lengths = [range(at, at + 1) for each in lengths for at in each[-each.start % self.grid :: self.grid]]
        return Match(found.matched, tuple(lengths), Reason.of(found.reason))

    def restore(self, query: pb.Query, room_after: Callable[[int], int], like: Any = None) -> Parkable[Restored]:
        """Restores one length on every rank, or on none. `room_after` gives the spare rows for a length."""
        if self.ranks.size == 1 and self.grid == 1:
            return (yield from off_thread(WaitingFor.RESTORE, lambda: self._get(query, room_after, like)))
        match = yield from off_thread(WaitingFor.RESTORE, lambda: self.lookup(query))
        length, matched = self.ranks.longest_common(match), self.ranks.least(match.matched)
        reason = match.reason
        if length < match.longest:
            reason = Reason(f"matched to token {matched}, but the ranks share only {length}", "no_checkpoint")
        if not length:
            return Restored(reason, matched)
        query.min_length = query.max_length = length
        restored = yield from off_thread(WaitingFor.RESTORE, lambda: self._get(query, room_after, like))
        if not self.ranks.all(restored.length == length):
            return Restored(Reason("what was stored was lost during the restore", "damaged"), matched)
        return dataclasses.replace(restored, reason=reason, matched=matched)

    def _get(self, query: pb.Query, room_after: Callable[[int], int], like: Any) -> Restored:
        damage = None
        for _ in range(_RESTORE_ATTEMPTS):
            try:
                plan, cache, tier = transfer.restore(self.link, query, room_after, like, self.live_id)
            except Unavailable as error:
                self.link.unreported_misses += not self.is_ahead
                return Restored(Reason(str(error), "daemon_away"))
            except Stalled as error:  # The next attempt has the daemon read, which gives what it can in time.
                damage = Reason(str(error), "busy")
                continue
            except transfer.Unusable as error:
                damage, query.max_length = Reason(str(error), "damaged"), max(error.length - 1, 0)
                continue
            tier_name = pb.Tier.Name(tier).lower() if plan.length else None
            reason = damage if damage and damage.kind == "damaged" else Reason.of(plan.reason)
            quantizing = None
            if _is_quantized(plan.layout):
                quantizing = Quantizing(plan.layout.min_length, _COLD_RUN_MARK in plan.layout.layers[0].params)
            return Restored(reason, plan.matched, plan.length, cache, tier_name, plan.first_row, quantizing)
        assert damage
        return Restored(damage)

    def restore_prompt(
        self, ids: Tokens, room_after: Callable[[int], int], held: HeldRows | None = None
    ) -> Parkable[Restored]:
        """Restores as much as can be had of all but the last token, which the model needs for its first logits.

        A caller that gives `held` counts the prompt itself, through the link's reporter.
        """
        query = self.query(ids, len(ids) - 1)
        if held:
            query.held.start, query.held.end, query.can_append = held.lengths.start, held.lengths.stop, held.can_append
            query.is_reported, query.live_length = True, held.length
        restored = yield from self.restore(query, room_after)
        if self.ranks.any(self._was_quantized_elsewhere(restored)):
            del restored
            query.min_length, query.max_length = 0, min(len(ids) - 1, self.float_end)
            query.kinds[:] = [kind for kind in query.kinds if not kind.endswith(_QUANTIZED_KIND)]
            return (yield from self.restore(query, room_after))
        lacks_window = restored.reason.kind == "no_checkpoint" and restored.matched == len(ids)
        if not (lacks_window and self.ranks.size == 1 and self.grid == 1):
            return restored
        longer = yield from off_thread(WaitingFor.RESTORE, lambda: self._step_back_from_the_end(ids, room_after))
        if longer and not held:  # The first get has been counted.
            self.link.reporter.note_prompt(self.model, 0, longer.length - restored.length, False, 0)
        return longer or restored

    def _was_quantized_elsewhere(self, restored: Restored) -> bool:
        """Returns whether the rows come from prefill steps of another size. What a caller has put is taken as it is."""
        if not (self._keeps_to_cold_run and self.float_end and restored.length):
            return False
        if restored.quantizing is None:
            return restored.length > self.float_end and any(is_served_by(each, PlainCodec) for each in restored.cache)
        return restored.quantizing.is_a_cold_runs and restored.quantizing.shortest != self.float_end

    def _step_back_from_the_end(self, ids: Tokens, room_after: Callable[[int], int]) -> Restored | None:
        """Restores a window that ends at the last token, less that token. It holds all that this attends to."""
        length = len(ids) - 1
        if not length or ends_inside_image(ids, length):
            return None
        query = pb.Query(model=self.model, tokens=ids.tobytes(), min_length=len(ids), kinds=_REWINDABLE_KINDS)
        if not self.lookup(query).lengths:
            return None
        query.is_reported, query.is_ahead = True, self.is_ahead
        whole = self._get(query, room_after, None)
        if (
            not whole.length
            or (whole.quantizing and length < whole.quantizing.shortest)
            or self._was_quantized_elsewhere(whole)
        ):
            return None
        cache = rewound(whole.cache, 1)
        evaluate([layer for layer in leaves(cache) if is_ring(layer)])
        device.synchronize()
        return dataclasses.replace(whole, reason=Reason.hit(length), length=length, cache=cache)

    def report(self, asked: int, length: int, source: str | None, seconds: float, reason: Reason, level: int) -> None:
        """Counts a miss, and logs one line: at INFO for a miss, and otherwise at `level`."""
        if self.is_ahead:
            return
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
        """Records the speed of a step. It bounds the wait for another worker, and prices what is reused."""
        if self.is_ahead:  # Its short steps would make the model seem slow.
            self.link.reporter.note_work_ahead(self.model, computed=end - start)
            return
        is_early = start < _START_OF_A_PROMPT
        if is_early and end - start >= TOKENS_TO_MEASURE:
            self.link.prefill_speeds[self.model.id] = (end - start) / seconds
        if end - start >= _TOKENS_TO_REPORT and self.ranks.rank == 0:
            self.link.reporter.note_prefill(self.model, end - start, seconds, is_early)

    # ---- Writing ----

    def describe(self, cache: Any, length: int, quantizing: Quantizing | None = None) -> Description:
        """Takes a cache apart for sending. Raises InvalidInput for one that cannot be stored."""
        description = Description(cache, length)
        shortest, is_a_cold_runs = quantizing or Quantizing(self.quantized_from)
        if _is_quantized(description.layout) and length >= shortest:
            description.layout.min_length = shortest
            if is_a_cold_runs:
                description.layout.layers[0].params[_COLD_RUN_MARK] = 1
        return description

    def send(self, ids: Tokens, snapshot: Snapshot) -> Saved:
        """Puts a snapshot, on any thread. Raises RowsMissing if the daemon lacks rows that the snapshot left out."""
        return self._put(ids, snapshot, evictions_version=b"")[0]

    def send_unless_evicted(self, ids: Tokens, snapshot: Snapshot) -> Saved:
        """Puts a snapshot that nobody asked to store, unless it has been evicted since its request began."""
        evictions = self.link.evictions
        for _ in range(_SEND_ATTEMPTS):
            version = evictions.version  # Read first: the daemon takes the put only while there is no later one.
            if self.is_evicted(lambda: ids):
                return Saved(0, 0, "it was evicted while it was being computed")
            saved, is_stale = self._put(ids, snapshot, version)
            if not is_stale:
                break
            evictions.refresh()
        return saved

    def _put(self, ids: Tokens, snapshot: Snapshot, evictions_version: bytes) -> tuple[Saved, bool]:
        """Returns the outcome, and whether the daemon has an eviction that this version lacks."""
        start = pb.PutStart(
            model=self.model,
            tokens=ids.tobytes(),
            is_ahead=self.is_ahead,
            evictions_version=evictions_version,
            turn=self._get_turn(),
        )
        try:
            result = transfer.save(self.link, start, snapshot, self.live_id)
        except Unavailable as error:
            return Saved(0, 0, str(error)), False
        if result.problem and not result.is_stale:
            log.info("stored %d of %d tokens: %s", result.length, len(ids), result.problem)
        return Saved(result.length, result.sent_bytes, result.problem or None), result.is_stale
