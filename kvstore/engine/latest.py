"""Latest: the stored conversation that a starting worker is most likely to be asked to go on with."""

import heapq
import itertools

from kvstore.engine.tiers import LocalTiers
from kvstore.format.layout import check_model
from kvstore.format.records import Kind
from kvstore.matching.planner import chains_of
from kvstore.matching.prompt import prompt_of
from kvstore.matching.tree import Tree
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.limits import TOKEN_BYTES

_CANDIDATES = 12
_LEAST_SHARE_OF_THE_LONGEST = 0.25


def latest_conversation(model: pb.Model, tiers: LocalTiers) -> pb.LatestResponse:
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
            return pb.LatestResponse(tokens=prompt.tokens[: length * TOKEN_BYTES])
    return pb.LatestResponse()
