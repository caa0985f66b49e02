"""The gRPC service: each verb of the store, with its errors as status codes."""

import functools
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from kvstore.admin import checking, listing, pinning, quotas, stats
from kvstore.admin.eviction import evict
from kvstore.engine.store import Store
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import Exhausted, InvalidInput, KVStoreError, Unavailable
from kvstore.wire.pieces import serialize
from kvstored import logs
from kvstored.sessions import Sessions
from kvstored.status import Status
from kvstored.streams import Streams

SERVICE_NAME = "kvstore.v1.KVStore"

_CODES: dict[type, grpc.StatusCode] = {
    InvalidInput: grpc.StatusCode.INVALID_ARGUMENT,
    Exhausted: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Unavailable: grpc.StatusCode.FAILED_PRECONDITION,
}


@contextmanager
def _reporting(context: Any) -> Iterator[None]:
    try:
        yield
    except (KVStoreError, OSError) as error:
        context.abort(_CODES.get(type(error), grpc.StatusCode.INTERNAL), str(error))


def _parse(message_type: Any, wire: bytes) -> Any:
    """Done here, since gRPC would report the sender's mistake as an internal error."""
    try:
        return message_type.FromString(wire)
    except DecodeError:
        raise InvalidInput(f"the request is not a well-formed {message_type.__name__}") from None


def _unary(message_type: Any, answer: Callable[[Any], Any]) -> Any:
    def handle(wire: bytes, context: Any) -> Any:
        with _reporting(context):
            return answer(_parse(message_type, wire)).SerializeToString()

    return grpc.unary_unary_rpc_method_handler(handle)


def _streaming(message_type: Any, answer: Callable[[Iterator[Any], Any], Any]) -> Any:
    def handle(wires: Iterator[bytes], context: Any) -> Iterator[bytes]:
        requests = map(functools.partial(_parse, message_type), wires)
        with _reporting(context), closing(answer(requests, context)) as responses:
            yield from map(serialize, responses)

    return grpc.stream_stream_rpc_method_handler(handle)


def service(store: Store, sessions: Sessions, status: Status) -> grpc.GenericRpcHandler:
    streams = Streams(store, sessions, status.note_worker)

    def read_ahead(request: pb.ReadAheadRequest) -> pb.ReadAheadResponse:
        status.note_worker(request.worker, request.model)
        session = sessions.get(request.session)
        return store.read_ahead(request.model, session.announce if session else None)

    def report(request: pb.ReportRequest) -> pb.ReportResponse:
        status.note_worker(request.worker, request.model)
        return store.report(request)

    def read_log(request: pb.LogsRequest) -> pb.LogsResponse:
        lines, count = logs.RECENT.since(request.first)
        return pb.LogsResponse(lines=lines, next=count)

    def resize(request: pb.ResizeRequest) -> pb.ResizeResponse:
        return store.resize(
            request.budget_bytes if request.HasField("budget_bytes") else None,
            request.disk_budget_bytes if request.HasField("disk_budget_bytes") else None,
        )

    methods = {
        "Get": _streaming(pb.GetRequest, streams.get),
        "Put": _streaming(pb.PutRequest, streams.put),
        "Lookup": _unary(pb.Query, store.lookup),
        "Claim": _streaming(pb.ClaimRequest, streams.claim),
        "ReadAhead": _unary(pb.ReadAheadRequest, read_ahead),
        "Report": _unary(pb.ReportRequest, report),
        "Shrink": _unary(pb.ShrinkRequest, lambda request: pb.ShrinkResponse(freed_bytes=store.shrink(request.bytes))),
        "Evict": _unary(pb.EvictRequest, lambda request: evict(store, request, is_preview=False)),
        "PreviewEvict": _unary(pb.EvictRequest, lambda request: evict(store, request, is_preview=True)),
        "Flush": _unary(pb.FlushRequest, lambda _: pb.FlushResponse(problem=store.flush())),
        "Stats": _unary(pb.StatsRequest, lambda request: stats.stats(store.parts, request.with_history)),
        "Status": _unary(pb.StatusRequest, lambda _: status.describe()),
        "Logs": _unary(pb.LogsRequest, read_log),
        "Misses": _unary(pb.MissesRequest, lambda _: stats.misses(store.parts)),
        "List": _unary(pb.ListRequest, lambda request: listing.prompts(store.parts, request)),
        "Pin": _unary(pb.PinRequest, lambda request: pinning.pin(store, request)),
        "Quota": _unary(pb.QuotaRequest, lambda request: quotas.quota(store.parts, request)),
        "Resize": _unary(pb.ResizeRequest, resize),
        "Save": _streaming(pb.Target, streams.save),
        "Load": _streaming(pb.FilePiece, streams.load),
        "Check": _streaming(pb.CheckRequest, lambda requests, context: checking.check(store.parts)),
    }
    return grpc.method_handlers_generic_handler(SERVICE_NAME, methods)
