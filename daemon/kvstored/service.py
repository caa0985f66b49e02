"""The gRPC service: each verb of the store, with its errors as status codes."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import grpc

from kvstore.errors import InvalidInput, KVStoreError, Unavailable
from kvstore.store import Store
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.v1 import kvstore_pb2_grpc as rpc
from kvstored.sessions import Sessions
from kvstored.streams import Exhausted, Streams

log = logging.getLogger(__name__)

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


class Service(rpc.KVStoreServicer):
    def __init__(self, store: Store, sessions: Sessions) -> None:
        self._store, self._streams = store, Streams(store, sessions)

    def Get(self, requests: Iterator[pb.GetRequest], context: Any) -> Iterator[pb.GetResponse]:
        with _reporting(context), closing(self._streams.get(requests, context)) as responses:
            yield from responses

    def Put(self, requests: Iterator[pb.PutRequest], context: Any) -> Iterator[pb.PutResponse]:
        with _reporting(context), closing(self._streams.put(requests, context)) as responses:
            yield from responses

    def Lookup(self, request: pb.Query, context: Any) -> pb.LookupResponse:
        with _reporting(context):
            return self._store.lookup(request)

    def Evict(self, request: pb.EvictRequest, context: Any) -> pb.EvictResponse:
        with _reporting(context):
            return self._store.evict(request)

    def Flush(self, request: pb.FlushRequest, context: Any) -> pb.FlushResponse:
        with _reporting(context):
            return pb.FlushResponse(problem=self._store.flush())

    def Stats(self, request: pb.StatsRequest, context: Any) -> pb.StatsResponse:
        with _reporting(context):
            return self._store.stats()

    def List(self, request: pb.ListRequest, context: Any) -> pb.ListResponse:
        with _reporting(context):
            return self._store.prompts(request.name)

    def Pin(self, request: pb.PinRequest, context: Any) -> pb.PinResponse:
        with _reporting(context):
            return pb.PinResponse(bytes=self._store.pin(request))

    def Resize(self, request: pb.ResizeRequest, context: Any) -> pb.ResizeResponse:
        with _reporting(context):
            return self._store.resize(
                request.budget_bytes if request.HasField("budget_bytes") else None,
                request.disk_budget_bytes if request.HasField("disk_budget_bytes") else None,
            )

    def Check(self, request: pb.CheckRequest, context: Any) -> Iterator[pb.CheckProgress]:
        with _reporting(context):
            yield from self._store.check()
