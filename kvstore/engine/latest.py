"""Latest: the stored conversation that a starting worker is most likely to be asked to go on with."""

import heapq
import itertools
from typing import NamedTuple

from kvstore.engine.eviction_log import EvictionLog
from kvstore.engine.tiers import LocalTiers
from kvstore.format.clock import Clock
from kvstore.format.layout import check_model, check_tokens
from kvstore.format.records import Kind, common_tokens, scope_key
from kvstore.matching.planner import chains_of
from kvstore.matching.prompt import prompt_of
from kvstore.matching.tree import Tree
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.limits import TOKEN_BYTES

_CANDIDATES = 12
_MOST_PREDICTIONS = 8
_LEAST_SHARE_OF_THE_LONGEST = 0.25


class _Latest(NamedTuple):
    tokens: bytes = b""
    created: int = 0
    """The stamp at which its last record was stored."""


def _latest(model: pb.Model, tiers: LocalTiers) -> _Latest:
    """Returns a model's latest conversation that can be restored.

    One that is far shorter than another of the latest is passed over, as agents send small requests on the side.
    """
    check_model(model)
    tree, ram, ssd = tiers.tree(), Tree(tiers.ram), tiers.ssd
    roots = [chain.root for chain in chains_of(tree, model)]
    ends = {each.key: each for root in roots for each in ram.descendants(root) if each.kind == Kind.CHECKPOINT}
    if ssd and roots:
        on_ssd = itertools.islice(ssd.latest_ends({root.key for root in roots}), _CANDIDATES)
        ends |= {end.key: end for end, _ in on_ssd}
    latest = heapq.nlargest(_CANDIDATES, ends.values(), key=lambda end: tiers.last_use(end.key))
    shortest = max((end.end for end in latest), default=0) * _LEAST_SHARE_OF_THE_LONGEST
    for end in latest:
        prompt = prompt_of(tree, end) if end.end >= shortest else None
        if prompt and (length := prompt.longest(1, prompt.length)):
            return _Latest(prompt.tokens[: length * TOKEN_BYTES], end.created)
    return _Latest()


class LatestConversations:
    """Answers Latest, and keeps the predictions that stopping workers leave. The log's `steady` guards those."""

    def __init__(self, tiers: LocalTiers, log: EvictionLog, clock: Clock) -> None:
        self._tiers, self._log, self._clock = tiers, log, clock
        self._predictions: dict[bytes, tuple[int, bytes]] = {}
        """By scope: the stamp at which a prediction was left, and its tokens."""

    def latest(self, model: pb.Model) -> pb.LatestResponse:
        """Returns the latest conversation, and any prediction that was left after that was stored."""
        latest = _latest(model, self._tiers)
        left_at, predicted = self._predictions.get(scope_key(model), (0, b""))
        return pb.LatestResponse(tokens=latest.tokens, predicted=predicted if latest.created <= left_at else b"")

    def leave_prediction(self, request: pb.LeavePredictionRequest) -> pb.LeavePredictionResponse:
        """Keeps a prediction, if it shares anything with the latest conversation."""
        check_tokens(request.tokens)
        tokens = _latest(request.model, self._tiers).tokens
        with self._log.steady() as version:
            if version == request.evictions_version and common_tokens(tokens, request.tokens):
                kept = [*self._predictions.items(), (scope_key(request.model), (self._clock.now(), request.tokens))]
                self._predictions = dict(kept[-_MOST_PREDICTIONS:])
        return pb.LeavePredictionResponse()

    def forget_predictions(self) -> None:
        """Drops them all, since any may hold what an eviction has removed."""
        with self._log.steady():
            self._predictions = {}
