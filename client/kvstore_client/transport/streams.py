"""A call that streams both ways, with a deadline on each message."""

import queue
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

import grpc

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.limits import MIB
from kvstore.wire.watchdog import Watchdog
from kvstore_client.transport.errors import TimedOut
from kvstore_client.transport.mappings import SharedMemorySession

Response = TypeVar("Response", pb.GetResponse, pb.PutResponse, pb.ClaimResponse)

SLOWEST_BYTES_PER_SECOND = 2 * MIB


class BidiStream(Generic[Response]):
    """Carries the messages of one Get, Put or Claim, with the shared-memory session that it may use."""

    def __init__(
        self, method: Any, metadata: Any, mappings: SharedMemorySession | None, watchdog: Watchdog, timeout: float
    ) -> None:
        self.mappings = mappings
        self._outbox: queue.SimpleQueue[Iterable[Any] | None] = queue.SimpleQueue()
        self._watchdog, self._timeout, self._late = watchdog, timeout, False
        self._call = method((m for batch in iter(self._outbox.get, None) for m in batch), metadata=metadata)

    def send(self, messages: Iterable[Any]) -> None:
        """Queues the messages and returns. gRPC's own thread draws on the iterable, as fast as the daemon reads."""
        self._outbox.put(messages)

    def _expire(self) -> None:
        self._late = True
        self._call.cancel()

    def receive(self, num_bytes: int = 0) -> Response | None:
        """Returns the next message, or None at the end. The deadline allows for `num_bytes` to move first."""
        try:
            with self._watchdog.limit(self._timeout + num_bytes / SLOWEST_BYTES_PER_SECOND, self._expire):
                return next(self._call, None)
        except grpc.RpcError:
            if self._late:
                raise TimedOut("it did not answer in time") from None
            raise

    def close(self) -> None:
        """Ends the outgoing messages, and cancels the call."""
        self._outbox.put(None)
        self._call.cancel()
