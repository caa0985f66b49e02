"""What a get leaves in the figures and in the list of misses."""

import time

from kvstore.engine.activity import Activity
from kvstore.engine.misses import Divergence, Misses, is_miss
from kvstore.engine.model_registry import KnownModel, ModelRegistry
from kvstore.engine.tiers import LocalTiers
from kvstore.format.records import model_id
from kvstore.matching.planner import Plan, Search, chains_of
from kvstore.matching.prompt import Prompt
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.limits import TOKEN_BYTES


class GetAccounting:
    """Counts gets and their misses, and explains those that a model's namesake accounts for."""

    def __init__(self, tiers: LocalTiers, registry: ModelRegistry, activity: Activity, misses: Misses) -> None:
        self._tiers = tiers
        self._registry = registry
        self._activity = activity
        self._misses = misses

    def _namesake(self, model: pb.Model) -> KnownModel | None:
        """Returns another model of its weights, or else of its name, that has something stored.

        Other salts are none of this worker's business.
        """
        registry = self._registry
        alike = [registry.known(model_id(pb.Model(id=each))) for each, _ in registry.ids.of_same_weights(model.id)]
        for other in (*alike, *registry.namesakes(model)):
            if next(chains_of(self._tiers.tree(), pb.Model(id=other.full_id, salt=model.salt)), None):
                return other
        return None

    def _matched_by_namesake(self, query: pb.Query) -> int:
        tree, other = self._tiers.tree(), self._namesake(query.model)
        chains = chains_of(tree, pb.Model(id=other.full_id, salt=query.model.salt)) if other else ()
        return max((Prompt(tree, chain, query.tokens).matched for chain in chains), default=0)

    def blame_namesake(self, model: pb.Model, reason: pb.Reason) -> None:
        """Adds to a reason of NOTHING_STORED that a namesake has something stored, if so, and how that differs."""
        other = self._namesake(model) if reason.kind == pb.Reason.NOTHING_STORED else None
        if other and (changed := self._registry.ids.difference(model.id, other.full_id)):
            since = f" since {other.engine}" if other.engine != model.engine else ""
            reason.text += f"; its weights have prompts stored, but this has changed{since}: {changed}"
        elif other and model.engine and other.engine and model.engine != other.engine:
            reason.text += f" under {model.engine}; what is stored by its name came from {other.engine}"
        elif other:
            reason.text += "; what is stored by its name came from other weights or code"

    def count(self, query: pb.Query, search: Search, plan: Plan, tier: int, seconds: float) -> None:
        """Records a finished get in the savings, the counters and the misses. An export is not counted."""
        model, asked = query.model, len(query.tokens) // TOKEN_BYTES
        self._registry.note_model(model)
        if query.is_export:
            return
        self._activity.note_get(plan.length, tier, seconds)
        if not query.is_reported:
            self._registry.count(model, asked, plan.length, seconds)
        if not is_miss(plan, query.live_length):
            return
        miss = pb.StatsResponse.Miss(
            time=time.time(),
            model=model.name or model.id,
            asked=asked,
            restored=min(max(plan.length, query.live_length), asked),
            kind=pb.Reason.Kind.Name(plan.reason.kind).lower(),
            text=plan.reason.text,
        )
        self._activity.note_miss(miss)
        divergence = Divergence.of(search.furthest)
        computed = max(search.once_stored(), divergence.matched + divergence.num_repeated)
        if plan.reason.kind == pb.Reason.NOTHING_STORED:
            computed = self._matched_by_namesake(query)
        lost = max(min(computed, asked) - miss.restored, 0)
        shown = Divergence() if query.leaves_no_excerpt else divergence
        self._misses.add(model_id(model), miss, shown, lost, takes_checkpoints=query.is_reported)

    def count_not_ready(self, report: pb.ReportRequest) -> None:
        """Records as misses the prompts that came while a worker was computing them ahead."""
        for each in report.not_ready:
            miss = pb.StatsResponse.Miss(
                time=time.time(),
                model=report.model.name or report.model.id,
                asked=each.asked,
                restored=each.restored,
                kind="not_ready",
                text="the request came before work ahead had finished",
            )
            self._activity.note_miss(miss)
            self._misses.add(model_id(report.model), miss, Divergence(), each.lost, takes_checkpoints=True)
