"""Latest: the stored conversation that a starting worker is most likely to be asked to go on with."""

import heapq
import itertools

from kvstore.engine.eviction_log import EvictionLog
from kvstore.engine.tiers import LocalTiers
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


def _latest_tokens(model: pb.Model, tiers: LocalTiers) -> bytes:
    """Returns the tokens of a model's latest conversation that can be restored.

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
            return prompt.tokens[: length * TOKEN_BYTES]
    return b""


class LatestConversations:
    """Answers Latest, and keeps the predictions that stopping workers leave. The log's `steady` guards those."""

    def __init__(self, tiers: LocalTiers, log: EvictionLog) -> None:
        self._tiers, self._log = tiers, log
        self._predictions: dict[bytes, tuple[int, bytes]] = {}
        """By scope: a hash of the conversation that was the latest, and the tokens that are predicted to follow it."""

    def latest(self, model: pb.Model) -> pb.LatestResponse:
        """Returns the latest conversation, and its prediction unless the conversation has changed since."""
        tokens = _latest_tokens(model, self._tiers)
        follows, predicted = self._predictions.get(scope_key(model), (None, b""))
        return pb.LatestResponse(tokens=tokens, predicted=predicted if follows == hash(tokens) else b"")

    def leave_prediction(self, request: pb.LeavePredictionRequest) -> pb.LeavePredictionResponse:
        """Keeps a prediction, if it shares anything with the latest conversation."""
        check_tokens(request.tokens)
        tokens = _latest_tokens(request.model, self._tiers)
        with self._log.steady() as version:
            if version == request.evictions_version and common_tokens(tokens, request.tokens):
                kept = [*self._predictions.items(), (scope_key(request.model), (hash(tokens), request.tokens))]
                self._predictions = dict(kept[-_MOST_PREDICTIONS:])
        return pb.LeavePredictionResponse()

    def forget_predictions(self) -> None:
        """Drops them all, since any may hold what an eviction has removed."""
        with self._log.steady():
            self._predictions = {}
