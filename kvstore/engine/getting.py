"""Get and Lookup."""

import time
from collections.abc import Generator

from kvstore.engine.misses import Divergence, is_miss
from kvstore.engine.model_registry import KnownModel
from kvstore.engine.parts import Parts
from kvstore.engine.sender import Interrupted, RecordSender
from kvstore.engine.steps import Done, FileTransfer, Heartbeat, Transfer
from kvstore.format.priority import Priority
from kvstore.format.records import Kind, model_id
from kvstore.matching.planner import Plan, Search, ValidatedQuery, chains_of
from kvstore.shared.discovery import Discovery
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.limits import TOKEN_BYTES

_MAX_PLANS = 16
# A round trip to the bucket takes longer than computing this few tokens.
_TOKENS_NOT_WORTH_FETCHING = 16

GetStep = Plan | Transfer | FileTransfer | Heartbeat | Done


def _search(parts: Parts, question: ValidatedQuery) -> tuple[Search, Discovery | None]:
    search = Search(parts.tiers.tree(), question, parts.ghosts)
    lacking = question.max_length - search.length
    is_worth_asking = lacking > (_TOKENS_NOT_WORTH_FETCHING if search.length else 0)
    if parts.shared and is_worth_asking and (remote := parts.shared.discover(question)):
        wider = Search(parts.tiers.tree(remote), question, parts.ghosts)
        if wider.length > search.length or not search.length:
            return wider, remote
    return search, None


def _namesake(parts: Parts, model: pb.Model) -> KnownModel | None:
    """Another model of its name that has something stored. Other salts are none of this worker's business."""
    for other in parts.registry.namesakes(model):
        if next(chains_of(parts.tiers.tree(), pb.Model(id=other.full_id, salt=model.salt)), None):
            return other
    return None


def _blame_namesake(parts: Parts, model: pb.Model, reason: pb.Reason) -> None:
    other = _namesake(parts, model) if reason.kind == pb.Reason.NOTHING_STORED else None
    if other and model.engine and other.engine and model.engine != other.engine:
        reason.text += f" under {model.engine}; what is stored by its name came from {other.engine}"
    elif other:
        reason.text += "; what is stored by its name came from other weights or code"


def lookup(parts: Parts, query: pb.Query) -> pb.LookupResponse:
    with parts.serving():
        response = _search(parts, ValidatedQuery(query))[0].lookup()
    _blame_namesake(parts, query.model, response.reason)
    return response


def _count(parts: Parts, query: pb.Query, search: Search, plan: Plan, seconds: float) -> None:
    model, asked = query.model, len(query.tokens) // TOKEN_BYTES
    if not query.is_reported:
        parts.registry.count(model, asked, plan.length, seconds)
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
    parts.activity.note_miss(miss)
    # A first prompt has lost nothing: there was nothing to reuse.
    is_first = plan.reason.kind == pb.Reason.NOTHING_STORED and _namesake(parts, model) is None
    parts.misses.add(model_id(model), miss, Divergence.of(search.furthest), 0 if is_first else asked - miss.restored)


def _give_up_on(stop: Interrupted, question: ValidatedQuery, is_last_try: bool) -> pb.Reason:
    """Shortens the question so that no plan needs the record."""
    record = stop.record
    length = record.end - 1 if record.kind == Kind.CHECKPOINT else record.start
    question.max_length = 0 if is_last_try else length
    if stop.is_late:
        return pb.Reason(kind=pb.Reason.BUSY, text=f"what is stored past token {length} could not be read in time")
    return pb.Reason(kind=pb.Reason.DAMAGED, text=f"reading what is stored past token {length} failed")


def get(parts: Parts, query: pb.Query, client_reads_files: bool) -> Generator[GetStep, None, None]:
    """Yields a plan and its transfers; a shorter plan if part of it fails; and last, Done."""
    started, question, tiers = time.monotonic(), ValidatedQuery(query), parts.tiers
    parts.prefetcher.note_get(question.model)
    with parts.serving():
        search, remote = _search(parts, question)
        failed: list[bytes] = []
        reason = None
        while True:
            plan = search.plan()
            plan.reason = reason or plan.reason
            _blame_namesake(parts, query.model, plan.reason)
            plan.first_row = question.rows_client_has(plan.length)
            left_out = (use.record for use in plan.uses if use.record.kind == Kind.BLOCK and use.end <= plan.first_row)
            if remote and not all(tiers.tree().find(block.key) for block in left_out):
                plan.first_row = 0  # What comes from the bucket is kept only below its blocks, so those are needed.
            records = [use.record for use in plan.to_send]
            plan.is_loading = not all(tiers.ram.entry(record.key) for record in records if record.size)
            uses = parts.recency.touch(plan.uses, Priority.REUSED)
            yield plan
            sender = RecordSender(
                tiers, records, uses, parts.loaders, remote, parts.disk_thread.wake, client_reads_files
            )
            try:
                yield from sender.steps()
                break
            except Interrupted as stop:
                # Damage and evictions show in the next search. Anything else would only happen again.
                if stop.is_late or stop.record.key in failed or len(failed) >= _MAX_PLANS:
                    reason = _give_up_on(stop, question, is_last_try=len(failed) >= _MAX_PLANS)
                failed.append(stop.record.key)
                search = Search(tiers.tree(remote) if remote else tiers.tree(), question, parts.ghosts)
    tier = sender.tier if plan.length else pb.TIER_NONE
    parts.prefetcher.promote(sender.read_by_client, uses, sum(record.size for record in records))
    if plan.chain:
        parts.recency.note_use(plan.uses, Priority.REUSED)
        parts.recency.note_hit(plan.chain.root.key)
    parts.registry.note_model(query.model)
    if not query.is_export:
        seconds = time.monotonic() - started
        parts.activity.note_get(plan.length, tier, seconds)
        _count(parts, query, search, plan, seconds)
    yield Done(tier)
