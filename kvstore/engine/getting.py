"""Get and Lookup."""

import copy
import time
from collections.abc import Callable, Generator
from concurrent.futures import Executor

from kvstore.engine.active_requests import ActiveRequests
from kvstore.engine.get_accounting import GetAccounting
from kvstore.engine.model_ids import ModelIds
from kvstore.engine.prefetcher import Prefetcher
from kvstore.engine.recency import Recency
from kvstore.engine.sender import HandOver, Interrupted, RecordSender
from kvstore.engine.steps import Done, FileTransfer, Heartbeat, Transfer
from kvstore.engine.tiers import LocalTiers
from kvstore.format.priority import Priority
from kvstore.format.records import Kind
from kvstore.matching.ghosts import Ghosts
from kvstore.matching.planner import Plan, Search, ValidatedQuery
from kvstore.shared.discovery import Discovery
from kvstore.shared.tier import SharedTier
from kvstore.v1 import kvstore_pb2 as pb

_MAX_PLANS = 16
# A round trip to the bucket takes longer than computing this few tokens.
_TOKENS_NOT_WORTH_FETCHING = 16

GetStep = Plan | Transfer | FileTransfer | Heartbeat | Done


def _give_up_on(stop: Interrupted, validated: ValidatedQuery, is_last_try: bool) -> pb.Reason:
    """Shortens the query so that no plan needs the record."""
    record = stop.record
    length = record.end - 1 if record.kind == Kind.CHECKPOINT else record.start
    validated.max_length = 0 if is_last_try else length
    if stop.is_late:
        return pb.Reason(kind=pb.Reason.BUSY, text=f"what is stored past token {length} could not be read in time")
    return pb.Reason(kind=pb.Reason.DAMAGED, text=f"reading what is stored past token {length} failed")


class Getter:
    """Answers gets and lookups from RAM, the SSD and the bucket."""

    def __init__(
        self,
        *,
        tiers: LocalTiers,
        shared: SharedTier | None,
        ghosts: Ghosts,
        recency: Recency,
        prefetcher: Prefetcher,
        loaders: Executor,
        requests: ActiveRequests,
        accounting: GetAccounting,
        model_ids: ModelIds,
        hurry: Callable[[], None],
    ) -> None:
        self._tiers = tiers
        self._shared = shared
        self._ghosts = ghosts
        self._recency = recency
        self._prefetcher = prefetcher
        self._loaders = loaders
        self._requests = requests
        self._accounting = accounting
        self._model_ids = model_ids
        self._hurry = hurry

    def _search(self, validated: ValidatedQuery) -> tuple[Search, Discovery | None]:
        """Searches under the model's id, and under its other one if it has prompts under two."""
        found = self._search_one_id(validated)
        if found[0].length >= validated.max_length or not (twin := self._model_ids.twin_of(validated.model)):
            return found
        of_twin = copy.copy(validated)
        of_twin.model = twin
        return max(found, self._search_one_id(of_twin), key=lambda each: each[0].length)

    def _search_one_id(self, validated: ValidatedQuery) -> tuple[Search, Discovery | None]:
        search = Search(self._tiers.tree(), validated, self._ghosts)
        lacking = validated.max_length - search.length
        is_worth_asking = lacking > (_TOKENS_NOT_WORTH_FETCHING if search.length else 0)
        if self._shared and is_worth_asking and (remote := self._shared.discover(validated)):
            wider = Search(self._tiers.tree(remote), validated, self._ghosts)
            if wider.length > search.length or not search.length:
                return wider, remote
        return search, None

    def lookup(self, query: pb.Query) -> pb.LookupResponse:
        """Returns the lengths that a get could restore, and moves no rows."""
        with self._requests.serving():
            response = self._search(ValidatedQuery(query))[0].lookup()
        self._accounting.blame_namesake(query.model, response.reason)
        return response

    def get(
        self, query: pb.Query, client_reads_files: bool, hand_over: HandOver | None
    ) -> Generator[GetStep, None, None]:
        """Yields a plan and its transfers; a shorter plan if part of it fails; and last, Done."""
        started, validated, tiers = time.monotonic(), ValidatedQuery(query), self._tiers
        if not query.is_ahead:
            self._prefetcher.note_get(validated.model)
        with self._requests.serving():
            search, remote = self._search(validated)
            failed: list[bytes] = []
            reason = None
            while True:
                plan = search.plan()
                plan.reason = reason or plan.reason
                self._accounting.blame_namesake(query.model, plan.reason)
                plan.first_row = validated.rows_client_has(plan.length)
                left_out = (
                    use.record for use in plan.uses if use.record.kind == Kind.BLOCK and use.end <= plan.first_row
                )
                if remote and not all(tiers.tree().find(block.key) for block in left_out):
                    plan.first_row = 0  # What comes from the bucket is kept only below its blocks, so those are needed.
                records = [use.record for use in plan.to_send]
                plan.is_loading = not all(tiers.ram.entry(record.key) for record in records if record.size)
                uses = self._recency.touch(plan.uses, Priority.ONCE if query.is_ahead else Priority.REUSED)
                yield plan
                sender = RecordSender(
                    tiers, records, uses, self._loaders, remote, self._hurry, client_reads_files, hand_over
                )
                try:
                    yield from sender.steps()
                    break
                except Interrupted as stop:
                    # Damage and evictions show in the next search. Anything else would only happen again.
                    if stop.is_late or stop.record.key in failed or len(failed) >= _MAX_PLANS:
                        reason = _give_up_on(stop, validated, is_last_try=len(failed) >= _MAX_PLANS)
                    failed.append(stop.record.key)
                    search = Search(tiers.tree(remote) if remote else tiers.tree(), validated, self._ghosts)
        tier = sender.tier if plan.length else pb.TIER_NONE
        self._prefetcher.promote(sender.read_by_client, uses, sum(record.size for record in records))
        if plan.chain and not query.is_ahead:
            self._recency.note_use(plan.uses, Priority.REUSED)
            self._recency.note_hit(plan.chain.root.key)
        if not query.is_ahead:
            self._accounting.count(query, search, plan, tier, time.monotonic() - started)
        yield Done(tier)
