"""The daemon's verbs, with their types."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from typing import Any

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import KVStoreError
from kvstore_client.transport.connection import BRIEF_SECONDS, Connection, this_worker
from kvstore_client.transport.evictions import Evictions
from kvstore_client.transport.reporter import Reporter
from kvstore_client.transport.saver import Saver
from kvstore_client.transport.streams import BidiStream

_SECONDS_BETWEEN_HINTS = 60.0
_REMEMBERED_STORES = 64


class Link:
    """Gives typed access to the daemon's verbs, and holds all that one client's stores share.

    Each verb raises Unavailable if the daemon cannot serve it.
    """

    def __init__(self, connection: Connection, shared_memory: bool) -> None:
        self.connection = connection
        self.shared_memory = shared_memory
        self.saver, self.reporter = Saver(), Reporter(connection)
        self.evictions = Evictions(connection)
        self._opened_at: dict[tuple[str, ...], float] = {}
        self.misses: Counter[str] = Counter()
        self.unreported_misses = 0
        """Gets that did not reach the daemon. The next one that does reports them."""
        self.prefill_speeds: dict[str, float] = {}
        """Tokens a second at the start of a prompt, by model id, as last measured."""
        self.footprints: dict[tuple[str, str], Any] = {}
        """How a cache grows with its tokens, by model id and settings."""

    def get(self) -> AbstractContextManager[BidiStream[pb.GetResponse]]:
        """Opens the stream over which a cache is restored."""
        return self.connection.exchange("/kvstore.v1.KVStore/Get", pb.GetResponse, self.shared_memory)

    def put(self) -> AbstractContextManager[BidiStream[pb.PutResponse]]:
        """Opens the stream over which a cache is saved."""
        return self.connection.exchange("/kvstore.v1.KVStore/Put", pb.PutResponse, self.shared_memory)

    def claim(self) -> AbstractContextManager[BidiStream[pb.ClaimResponse]]:
        """Opens the stream over which a worker claims a prefill, so that others need not repeat it."""
        return self.connection.exchange("/kvstore.v1.KVStore/Claim", pb.ClaimResponse, shared_memory=False)

    def read_ahead(self, model: pb.Model) -> None:
        """Hints that the daemon should read this model's caches ahead, unless its store was opened a moment ago.

        It waits only briefly, and ignores the outcome.
        """
        name, now = (model.id, model.salt, model.settings, model.name), time.monotonic()
        if now > self._opened_at.get(name, -math.inf) + _SECONDS_BETWEEN_HINTS:
            self._opened_at = dict([*self._opened_at.items()][-_REMEMBERED_STORES:]) | {name: now}
            with suppress(KVStoreError):
                self.connection.ping_quietly()  # Opening a session would wait longer for a daemon that hangs.
                session = self.connection.session_id() if self.shared_memory else b""
                request = pb.ReadAheadRequest(model=model, worker=this_worker(), session=session)
                self.connection.call_quietly(lambda stub: stub.ReadAhead, request, BRIEF_SECONDS)

    def identify(self, request: pb.IdentifyRequest) -> pb.IdentifyResponse | None:
        """Asks under which id the daemon keeps a model. Returns None, soon and without a log line, if it cannot say."""
        with suppress(KVStoreError):
            self.connection.ping_quietly()  # The call itself may have to wait for a bucket.
            response: pb.IdentifyResponse = self.connection.call_quietly(lambda stub: stub.Identify, request)
            return response
        return None

    def lookup(self, query: pb.Query) -> pb.LookupResponse:
        """Returns how far the query's tokens match, and which lengths can be restored."""
        response: pb.LookupResponse = self.connection.call(lambda stub: stub.Lookup, query)
        return response

    def outdated(self, model: pb.Model) -> pb.OutdatedResponse:
        """Returns the prompts that the model had before an upgrade, and that are worth computing again."""
        response: pb.OutdatedResponse = self.connection.call_patiently(lambda stub: stub.Outdated, model)
        return response

    def latest(self, model: pb.Model) -> pb.LatestResponse:
        """Returns the tokens of the model's latest conversation."""
        response: pb.LatestResponse = self.connection.call(lambda stub: stub.Latest, model)
        return response

    def leave_prediction(self, request: pb.LeavePredictionRequest) -> None:
        """Leaves the daemon a predicted prompt, for the model's next worker to compute."""
        self.connection.call(lambda stub: stub.LeavePrediction, request)

    def evict(self, request: pb.EvictRequest) -> pb.EvictResponse:
        """Removes what the request selects, and returns how much that was."""
        response: pb.EvictResponse = self.connection.call_patiently(lambda stub: stub.Evict, request)
        return response

    def preview_evict(self, request: pb.EvictRequest) -> pb.EvictResponse:
        """Returns how much `evict` would remove, and removes nothing."""
        response: pb.EvictResponse = self.connection.call_patiently(lambda stub: stub.PreviewEvict, request)
        return response

    def flush(self, timeout: float = 3600) -> pb.FlushResponse:
        """Waits until all that was put is durable; the response's `problem` says why it cannot be."""
        response: pb.FlushResponse = self.connection.call_patiently(lambda stub: stub.Flush, pb.FlushRequest(), timeout)
        return response

    def stats(self, with_history: bool = False) -> pb.StatsResponse:
        """Returns the daemon's counters, in total, by tier and by model."""
        request = pb.StatsRequest(with_history=with_history)
        response: pb.StatsResponse = self.connection.call_patiently(lambda stub: stub.Stats, request)
        return response

    def status(self) -> pb.StatusResponse:
        """Returns the daemon's pid, version, paths and workers."""
        response: pb.StatusResponse = self.connection.call(lambda stub: stub.Status, pb.StatusRequest())
        return response

    def logs(self, first: int) -> pb.LogsResponse:
        """Returns the log lines that the daemon still keeps, from number `first` on."""
        response: pb.LogsResponse = self.connection.call(lambda stub: stub.Logs, pb.LogsRequest(first=first))
        return response

    def miss_groups(self) -> pb.MissesResponse:
        """Returns the recent misses in groups, those that lost most tokens first."""
        response: pb.MissesResponse = self.connection.call(lambda stub: stub.Misses, pb.MissesRequest())
        return response

    def read_tokens(self, request: pb.ReadTokensRequest) -> Iterator[pb.ReadTokensResponse]:
        """Yields the blocks of a model's conversations."""
        return self.connection.stream(lambda stub: stub.ReadTokens, request)

    def list(self, name: str, **fields: Any) -> pb.ListResponse:
        """Returns a page of the conversations of the model that `name` refers to. The fields are ListRequest's."""
        request = pb.ListRequest(name=name, **fields)
        response: pb.ListResponse = self.connection.call_patiently(lambda stub: stub.List, request)
        return response

    def pin(self, request: pb.PinRequest) -> pb.PinResponse:
        """Keeps the target from eviction for the request's seconds; 0 releases it."""
        response: pb.PinResponse = self.connection.call_patiently(lambda stub: stub.Pin, request)
        return response

    def quota(self, request: pb.QuotaRequest) -> pb.QuotaResponse:
        """Sets or lifts the named model's quota, if one is named, and returns the quotas."""
        response: pb.QuotaResponse = self.connection.call_patiently(lambda stub: stub.Quota, request)
        return response

    def resize(self, request: pb.ResizeRequest) -> pb.ResizeResponse:
        """Changes the RAM and SSD budgets until the daemon stops, and returns both."""
        response: pb.ResizeResponse = self.connection.call_patiently(lambda stub: stub.Resize, request)
        return response

    def shrink(self, num_bytes: int) -> pb.ShrinkResponse:
        """Asks the daemon to give up `num_bytes` of RAM."""
        response: pb.ShrinkResponse = self.connection.call_patiently(
            lambda stub: stub.Shrink, pb.ShrinkRequest(bytes=num_bytes)
        )
        return response

    def save(self, target: pb.Target) -> Iterator[pb.FilePiece]:
        """Yields the pieces of a file that holds the target's stored prompts."""
        return self.connection.stream(lambda stub: stub.Save, target)

    def load(self, pieces: Iterator[Any]) -> pb.LoadResponse:
        """Streams the pieces of a file from `save` into the store, and returns the final response."""
        responses: Iterator[pb.LoadResponse] = self.connection.stream(lambda stub: stub.Load, pieces)
        (result,) = (response for response in responses if response.done)
        return result

    def check(self) -> Iterator[pb.CheckProgress]:
        """Has the daemon read and repair the whole store, and yields its progress."""
        return self.connection.stream(lambda stub: stub.Check, pb.CheckRequest())
