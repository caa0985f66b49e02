"""The daemon's verbs, with their types."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.transport.connection import Connection, Exchange
from kvstore_client.transport.reporter import Reporter
from kvstore_client.transport.saver import Saver

_SECONDS_BETWEEN_HINTS = 60.0
_REMEMBERED_STORES = 64


class Link:
    """All that one client's stores share. Each verb raises Unavailable if the daemon cannot serve it."""

    def __init__(self, connection: Connection, shared_memory: bool) -> None:
        self.connection = connection
        self.shared_memory = shared_memory
        self.saver, self.reporter = Saver(), Reporter(connection)
        self._opened_at: dict[tuple[str, ...], float] = {}
        self.misses: Counter[str] = Counter()
        self.unreported_misses = 0
        """Gets that did not reach the daemon. The next one that does reports them."""
        self.prefill_speeds: dict[str, float] = {}
        """Tokens a second at the start of a prompt, by model id, as last measured."""
        self.footprints: dict[tuple[str, str], Any] = {}
        """How a cache grows with its tokens, by model id and settings."""

    def get(self) -> AbstractContextManager[Exchange[pb.GetResponse]]:
        return self.connection.exchange("/kvstore.v1.KVStore/Get", pb.GetResponse, self.shared_memory)

    def put(self) -> AbstractContextManager[Exchange[pb.PutResponse]]:
        return self.connection.exchange("/kvstore.v1.KVStore/Put", pb.PutResponse, self.shared_memory)

    def claim(self) -> AbstractContextManager[Exchange[pb.ClaimResponse]]:
        return self.connection.exchange("/kvstore.v1.KVStore/Claim", pb.ClaimResponse, shared_memory=False)

    def read_ahead(self, model: pb.Model) -> None:
        """It does nothing for a store that was opened a moment ago."""
        name, now = (model.id, model.salt, model.settings, model.name), time.monotonic()
        if now > self._opened_at.get(name, -math.inf) + _SECONDS_BETWEEN_HINTS:
            self._opened_at = dict([*self._opened_at.items()][-_REMEMBERED_STORES:]) | {name: now}
            self.connection.read_ahead(model, self.shared_memory)

    def lookup(self, query: pb.Query) -> pb.LookupResponse:
        response: pb.LookupResponse = self.connection.call(lambda stub: stub.Lookup, query)
        return response

    def evict(self, request: pb.EvictRequest) -> pb.EvictResponse:
        response: pb.EvictResponse = self.connection.call_patiently(lambda stub: stub.Evict, request)
        return response

    def preview_evict(self, request: pb.EvictRequest) -> pb.EvictResponse:
        response: pb.EvictResponse = self.connection.call_patiently(lambda stub: stub.PreviewEvict, request)
        return response

    def flush(self, timeout: float = 3600) -> pb.FlushResponse:
        response: pb.FlushResponse = self.connection.call_patiently(lambda stub: stub.Flush, pb.FlushRequest(), timeout)
        return response

    def stats(self, with_history: bool = False) -> pb.StatsResponse:
        request = pb.StatsRequest(with_history=with_history)
        response: pb.StatsResponse = self.connection.call_patiently(lambda stub: stub.Stats, request)
        return response

    def status(self) -> pb.StatusResponse:
        response: pb.StatusResponse = self.connection.call(lambda stub: stub.Status, pb.StatusRequest())
        return response

    def logs(self, first: int) -> pb.LogsResponse:
        response: pb.LogsResponse = self.connection.call(lambda stub: stub.Logs, pb.LogsRequest(first=first))
        return response

    def miss_groups(self) -> pb.MissesResponse:
        response: pb.MissesResponse = self.connection.call(lambda stub: stub.Misses, pb.MissesRequest())
        return response

    def list(self, name: str, with_endings: bool = False, with_forks: int = 0) -> pb.ListResponse:
        request = pb.ListRequest(name=name, with_endings=with_endings, with_forks=with_forks)
        response: pb.ListResponse = self.connection.call_patiently(lambda stub: stub.List, request)
        return response

    def pin(self, request: pb.PinRequest) -> pb.PinResponse:
        response: pb.PinResponse = self.connection.call_patiently(lambda stub: stub.Pin, request)
        return response

    def quota(self, request: pb.QuotaRequest) -> pb.QuotaResponse:
        response: pb.QuotaResponse = self.connection.call_patiently(lambda stub: stub.Quota, request)
        return response

    def resize(self, request: pb.ResizeRequest) -> pb.ResizeResponse:
        response: pb.ResizeResponse = self.connection.call_patiently(lambda stub: stub.Resize, request)
        return response

    def shrink(self, num_bytes: int) -> pb.ShrinkResponse:
        response: pb.ShrinkResponse = self.connection.call_patiently(
            lambda stub: stub.Shrink, pb.ShrinkRequest(bytes=num_bytes)
        )
        return response

    def save(self, target: pb.Target) -> Iterator[pb.FilePiece]:
        return self.connection.stream(lambda stub: stub.Save, target)

    def load(self, pieces: Iterator[Any]) -> pb.LoadResponse:
        responses: Iterator[pb.LoadResponse] = self.connection.stream(lambda stub: stub.Load, pieces)
        (result,) = (response for response in responses if response.done)
        return result

    def check(self) -> Iterator[pb.CheckProgress]:
        return self.connection.stream(lambda stub: stub.Check, pb.CheckRequest())
