"""Who is computing which prompt, so that workers that share a long prefix compute it once."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from kvstore.format.records import common_tokens
from kvstore.matching.planner import Search, ValidatedQuery
from kvstore.matching.tree import Tree
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import Exhausted, InvalidInput
from kvstore.wire.images import before_image
from kvstore.wire.limits import BLOCK_TOKENS, MAX_CLAIMS

_GRACE_SECONDS = 3.0
_LAST_SAVES_SECONDS = 1.0
"""After its prefill a holder reports nothing more, and its saves normally follow within this."""
_MAX_PLANNED = 1024
_STEP_TOKENS = 2048
"""How far a holder is expected to go between two reports."""
_SLOWER_AT_MOST = 2.0
_TOKENS_THAT_DOUBLE_THE_COST = 32768  # Attention makes later tokens dearer.
_SILENCE_SECONDS = 60.0
"""The bound for a worker that does not know its own speed."""


@dataclass
class _Wait:
    holder: "Claim"
    length: int
    since: float
    computed_then: int


class Claim:
    """Decides whether one worker computes its prompt or waits.

    It may wait for holders, one after another, and then becomes one itself.

    Only holders are waited for, and a holder never waits again, so there can be no cycle.
    """

    def __init__(self, table: "Claims", request: pb.ClaimRequest, tree: Callable[[], Tree]) -> None:
        self._table, self._tree = table, tree
        self._query = ValidatedQuery(pb.Query(model=request.model, tokens=request.tokens))
        self.owner = (request.model.id, request.model.salt, request.model.settings)
        self.ids = np.frombuffer(self._query.tokens, "<i8")
        self.worker = request.worker
        self.computed = self.saved = self.earliest_stop = 0
        self.planned: list[int] = []
        self.awaited: set[int] = set()
        """The stops that it has been told of."""
        self.advanced_at = time.monotonic()
        self.is_holder = self.has_stalled = self.has_ended = False
        self.wait: _Wait | None = None
        self._waited_for = 0
        self._too_slow: set[Claim] = set()

    def answer(self, request: pb.ClaimRequest) -> pb.ClaimResponse:
        """Takes a worker's progress, and tells it to wait or gives it the lengths that others wait for."""
        if not 0 <= request.tokens_per_second < math.inf:
            raise InvalidInput("tokens_per_second must be a number, and 0 or more")
        if request.computed > self.computed:
            self.advanced_at, self.has_stalled = time.monotonic(), False
        self.computed, self.saved = max(self.computed, request.computed), max(self.saved, request.saved)
        self.earliest_stop, self.planned = request.earliest_stop, request.planned[:_MAX_PLANNED]
        if self.wait and not self._goes_on_waiting(self.wait, request.tokens_per_second):
            self.wait = None
        stops = set() if self.is_holder or self.wait else self._find_holder()
        if wait := self.wait:
            return pb.ClaimResponse(wait=True, progress=min(wait.holder.computed, wait.length))
        waits = (other.wait for other in self._table.alike(self))
        stops |= {wait.length for wait in waits if wait and wait.holder is self and wait.length > self.saved}
        self.awaited = self.awaited | stops  # Replaced whole, since other calls read it.
        return pb.ClaimResponse(stops=sorted(stops))

    def _will_save(self, shared: int) -> int:
        """Returns how much of that many tokens a waiter can still get from this holder."""
        has_ended_prefill = self.computed >= len(self.ids)
        if self.has_stalled or (has_ended_prefill and time.monotonic() > self.advanced_at + _LAST_SAVES_SECONDS):
            return 0
        length = shared
        if shared < self.earliest_stop:  # Too late for a new checkpoint there, so one that it takes anyway must do.
            length = max((at for at in (*self.planned, *self.awaited) if at <= shared), default=0)
        return length if length > self.saved else 0

    def _shared_with(self, other: "Claim") -> int:
        """Returns how many leading tokens two prompts share, short of any image that a hit would end inside."""
        length = common_tokens(self._query.tokens, other._query.tokens)
        return before_image(other.ids, before_image(self.ids, length))

    def _find_holder(self) -> set[int]:
        """Waits for the one that will save the most of its prompt, or becomes one. Two that come at once must not both.

        A new holder is told where it parts from the others, since more such prompts may follow.
        """
        with self._table.choosing:
            others = [each for each in self._table.alike(self) if not (self.worker and each.worker == self.worker)]
            shared = {each: self._shared_with(each) for each in others}
            gains = {
                each: each._will_save(shared[each]) for each in others if each.is_holder and each not in self._too_slow
            }
            least = max(self.computed, self._waited_for) + BLOCK_TOKENS
            if max(shared.values(), default=0) >= least:
                least = max(least, self._stored() + BLOCK_TOKENS)
            holder = max(gains, key=gains.__getitem__, default=None)
            if holder and gains[holder] >= least:
                self.wait = _Wait(holder, gains[holder], time.monotonic(), holder.computed)
                return set()
            self.is_holder, self.advanced_at = True, time.monotonic()
            return {length for length in shared.values() if least <= length < len(self.ids)}

    def _stored(self) -> int:
        return Search(self._tree(), self._query).length

    def _goes_on_waiting(self, wait: _Wait, tokens_per_second: float) -> bool:
        holder, now = wait.holder, time.monotonic()
        if holder.saved >= wait.length:
            self._waited_for = wait.length
            return False
        if (
            holder.has_ended
            or holder.has_stalled
            or (wait.length not in holder.awaited and not holder._will_save(wait.length))
        ):
            return False
        if tokens_per_second:
            # What this worker would have taken to get as far as the holder has, and through one more step.
            reached = min(holder.computed, wait.length)
            step = min(_STEP_TOKENS, len(holder.ids) - reached)
            per_token = _SLOWER_AT_MOST * (1 + reached / _TOKENS_THAT_DOUBLE_THE_COST) / tokens_per_second
            is_behind = now > wait.since + _GRACE_SECONDS + (max(reached - wait.computed_then, 0) + step) * per_token
            is_silent = now > max(holder.advanced_at, wait.since) + _GRACE_SECONDS + step * per_token
        else:
            is_behind, is_silent = False, now > holder.advanced_at + _SILENCE_SECONDS
        holder.has_stalled = is_silent
        if is_behind:
            self._too_slow.add(holder)
        return not (is_behind or is_silent)


class Claims:
    """Keeps the claims that are open.

    `_lock` guards the list. `choosing` is held while a claim looks for a holder, which may search the tiers.
    """

    def __init__(self, tree: Callable[[], Tree]) -> None:
        self._tree = tree
        self._lock, self.choosing = threading.Lock(), threading.Lock()
        self._claims: list[Claim] = []

    def alike(self, claim: Claim) -> list[Claim]:
        """Returns the other claims of the same model, salt and settings."""
        with self._lock:
            return [other for other in self._claims if other.owner == claim.owner and other is not claim]

    @contextmanager
    def open(self, request: pb.ClaimRequest) -> Iterator[Claim]:
        """Yields a new claim, which ends with the `with`. Raises Exhausted if too many are open."""
        claim = Claim(self, request, self._tree)
        with self._lock:
            if len(self._claims) >= MAX_CLAIMS:
                raise Exhausted(f"{MAX_CLAIMS} claims are open already")
            self._claims.append(claim)
        try:
            yield claim
        finally:
            claim.has_ended = True
            with self._lock:
                self._claims.remove(claim)
