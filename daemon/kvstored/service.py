"""The gRPC service: connects each method to the components that answer it."""

from functools import partial

import grpc

from kvstore.admin import checking, cutting, eviction, listing, loading, pinning, saving, stats
from kvstore.admin.catalog import Catalog
from kvstore.admin.conversations import Conversations
from kvstore.admin.identifying import Identifier
from kvstore.admin.names import ModelNames
from kvstore.admin.outdated import Outdated
from kvstore.admin.quotas import QuotaSetter
from kvstore.engine.latest import LatestConversations
from kvstore.engine.store import Store
from kvstore.format.layout import check_model
from kvstore.v1 import kvstore_pb2 as pb
from kvstored import logs
from kvstored.handlers import streaming, unary
from kvstored.sessions import Sessions
from kvstored.status import Status
from kvstored.streams import Streams

SERVICE_NAME = "kvstore.v1.KVStore"


def stats_reader(store: Store) -> "partial[pb.StatsResponse]":
    """Returns a function that gathers the stats, for the service and for the metrics."""
    return partial(
        stats.stats,
        tiers=store.tiers,
        shared=store.shared,
        activity=store.activity,
        counters=store.ssd_counters,
        pins=store.pins,
        ssd_manager=store.ssd_manager,
        ssd_writer=store.ssd_writer,
        registry=store.registry,
        usage_by_model=store.usage_by_model,
        clock=store.clock,
    )


def service(store: Store, sessions: Sessions, status: Status) -> grpc.GenericRpcHandler:
    """Returns the handler of all the service's methods, with each verb bound to the components that it needs."""
    names = ModelNames(store.usage_by_model, store.registry)
    conversations = Conversations(store.tiers, store.usage_by_model, store.pins, store.evictions)
    catalog = Catalog(store.tiers, store.shared, store.usage_by_model, names, conversations)
    save = partial(saving.save, catalog=catalog, tiers=store.tiers)
    load = partial(
        loading.load,
        clock=store.clock,
        tiers=store.tiers,
        disk_thread=store.disk_thread,
        ssd_writer=store.ssd_writer,
        upload=store.upload,
    )
    streams = Streams(
        getter=store.getter,
        putter=store.putter,
        claims=store.claims,
        save=save,
        load=load,
        ram=store.ram,
        activity=store.activity,
        sessions=sessions,
        note_worker=status.note_worker,
    )
    store_cuts = partial(
        cutting.store_cuts,
        tiers=store.tiers,
        disk_thread=store.disk_thread,
        ssd_writer=store.ssd_writer,
        pins=store.pins,
        clock=store.clock,
    )
    evictor = eviction.Evictor(
        catalog=catalog,
        tiers=store.tiers,
        shared=store.shared,
        ssd_manager=store.ssd_manager,
        disk_thread=store.disk_thread,
        prefetcher=store.prefetcher,
        flusher=store.flusher,
        usage_by_model=store.usage_by_model,
        guards=store.guards,
        pins=store.pins,
        misses=store.misses,
        log=store.evictions,
        scrubber=store.scrubber,
        store_cuts=store_cuts,
        clock=store.clock,
    )
    lister = listing.Lister(catalog, conversations, store.tiers, store.registry, store.clock)
    pin = partial(
        pinning.pin,
        catalog=catalog,
        tiers=store.tiers,
        pins=store.pins,
        budgets=store.budgets,
        ssd_manager=store.ssd_manager,
        clock=store.clock,
    )
    quota_setter = QuotaSetter(
        quotas=store.quotas,
        quota_enforcer=store.quota_enforcer,
        model_names=names,
        usage_by_model=store.usage_by_model,
        registry=store.registry,
        tiers=store.tiers,
        ssd_manager=store.ssd_manager,
        disk_thread=store.disk_thread,
    )
    identifier = Identifier(
        registry=store.registry,
        names=names,
        usage_by_model=store.usage_by_model,
        quotas=store.quotas,
        tiers=store.tiers,
        shared=store.shared,
        recency=store.recency,
        disk_thread=store.disk_thread,
    )
    read_stats, latest = stats_reader(store), LatestConversations(store.tiers, store.evictions, store.clock)

    def evict(request: pb.EvictRequest) -> pb.EvictResponse:
        try:
            return evictor.evict(request)
        finally:
            latest.forget_predictions()

    def read_ahead(request: pb.ReadAheadRequest) -> pb.ReadAheadResponse:
        status.note_worker(request.worker, request.model)
        session = sessions.get(request.session)
        check_model(request.model)
        store.registry.note_model(request.model)
        store.prefetcher.for_model(request.model, session.announce if session else None)
        return pb.ReadAheadResponse()

    def report(request: pb.ReportRequest) -> pb.ReportResponse:
        status.note_worker(request.worker, request.model)
        if request.HasField("running"):
            status.note_requests(request.worker, request.running)
            return pb.ReportResponse()
        check_model(request.model)
        store.registry.take_report(request)
        store.activity.note_report(request)
        store.accounting.count_not_ready(request)
        return pb.ReportResponse()

    def shrink(request: pb.ShrinkRequest) -> pb.ShrinkResponse:
        return pb.ShrinkResponse(freed_bytes=store.budgets.shrink(request.bytes))

    def read_log(request: pb.LogsRequest) -> pb.LogsResponse:
        lines, count = logs.RECENT.since(request.first)
        return pb.LogsResponse(lines=lines, next=count)

    def resize(request: pb.ResizeRequest) -> pb.ResizeResponse:
        return store.budgets.resize(
            request.budget_bytes if request.HasField("budget_bytes") else None,
            request.disk_budget_bytes if request.HasField("disk_budget_bytes") else None,
        )

    methods = {
        "Get": streaming(pb.GetRequest, streams.get),
        "Put": streaming(pb.PutRequest, streams.put),
        "Lookup": unary(pb.Query, store.getter.lookup),
        "Claim": streaming(pb.ClaimRequest, streams.claim),
        "Identify": unary(pb.IdentifyRequest, identifier.identify),
        "Outdated": unary(pb.Model, Outdated(store.registry.ids, store.tiers, store.pins, pin).prompts),
        "ReadAhead": unary(pb.ReadAheadRequest, read_ahead),
        "Latest": unary(pb.Model, latest.latest),
        "LeavePrediction": unary(pb.LeavePredictionRequest, latest.leave_prediction),
        "Report": unary(pb.ReportRequest, report),
        "Shrink": unary(pb.ShrinkRequest, shrink),
        "Evict": unary(pb.EvictRequest, partial(identifier.under_each_id, evict)),
        "PreviewEvict": unary(pb.EvictRequest, partial(identifier.under_each_id, evictor.preview)),
        "Evictions": unary(pb.EvictionsRequest, store.evictions.describe),
        "Flush": unary(pb.FlushRequest, lambda _: pb.FlushResponse(problem=store.flusher.flush())),
        "Stats": unary(pb.StatsRequest, lambda request: read_stats(request.with_history)),
        "Status": unary(pb.StatusRequest, lambda _: status.describe()),
        "Logs": unary(pb.LogsRequest, read_log),
        "Misses": unary(pb.MissesRequest, lambda _: stats.list_misses(store.misses, store.registry)),
        "List": unary(pb.ListRequest, lister.list),
        "ReadTokens": streaming(
            pb.ReadTokensRequest, lambda requests, _: lister.read_tokens(next(requests, pb.ReadTokensRequest()))
        ),
        "Pin": unary(pb.PinRequest, partial(identifier.under_each_id, pin)),
        "Quota": unary(pb.QuotaRequest, quota_setter.quota),
        "Resize": unary(pb.ResizeRequest, resize),
        "Save": streaming(pb.Target, streams.save),
        "Load": streaming(pb.FilePiece, streams.load),
        "Check": streaming(pb.CheckRequest, lambda requests, context: checking.check(store.tiers, store.disk_thread)),
    }
    return grpc.method_handlers_generic_handler(SERVICE_NAME, methods)
