"""Calls to the daemon, with a deadline on every step, and what happens while it is away."""

import logging
import os
import queue
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import grpc

from kvstore.addresses import Address, TcpAddress, UnixAddress, grpc_target
from kvstore.errors import InvalidInput, Unavailable
from kvstore.limits import MAX_MESSAGE_BYTES, MIB
from kvstore.pieces import serialize
from kvstore.text import printable
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.v1 import kvstore_pb2_grpc as rpc
from kvstore.watchdog import Watchdog
from kvstore_client.mappings import Mappings

log = logging.getLogger("kvstore_client")

_SLOWEST_BYTES_PER_SECOND = 2 * MIB
_PING = "/grpc.health.v1.Health/Check"
_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.http2.max_frame_size", MIB),
]
_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()


class _Late(Unavailable):
    """The daemon took the call and did not answer."""


class _Refused(Unavailable):
    """The daemon answered with an error that is not the caller's fault."""


class Exchange:
    """One streaming call."""

    def __init__(self, method: Any, metadata: Any, watchdog: Watchdog, timeout: float) -> None:
        self._outbox: queue.SimpleQueue[Iterable[Any] | None] = queue.SimpleQueue()
        self._watchdog, self._timeout, self._late = watchdog, timeout, False
        self._call = method((m for batch in iter(self._outbox.get, None) for m in batch), metadata=metadata)

    def send(self, messages: Iterable[Any]) -> None:
        """gRPC's own thread draws on the iterable, as fast as the daemon reads."""
        self._outbox.put(messages)

    def _expire(self) -> None:
        self._late = True
        self._call.cancel()

    def receive(self, num_bytes: int = 0) -> Any:
        """The next message; None at the end. The deadline allows for `num_bytes` to move first."""
        try:
            with self._watchdog.limit(self._timeout + num_bytes / _SLOWEST_BYTES_PER_SECOND, self._expire):
                return next(self._call, None)
        except grpc.RpcError:
            if self._late:
                raise _Late("it did not answer in time") from None
            raise

    def close(self) -> None:
        self._outbox.put(None)
        self._call.cancel()


class Connection:
    """Safe for threads. Raises InvalidInput for the caller's mistakes and Unavailable for all else."""

    def __init__(self, address: Address, token: str | None, tls_ca: Path | None, timeout: float) -> None:
        self.address, self._timeout = address, timeout
        self._metadata = [("authorization", f"Bearer {token}")] if token and isinstance(address, TcpAddress) else []
        self._tls = None
        if isinstance(address, TcpAddress) and (tls_ca or not address.is_loopback):
            try:
                self._tls = grpc.ssl_channel_credentials(tls_ca.read_bytes() if tls_ca else None)
            except OSError as error:
                raise InvalidInput(f"cannot read the certificate {tls_ca}: {error.strerror}") from error
        self._reset()
        self._inherited: list[Any] = []
        _connections.add(self)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._watchdog = Watchdog()
        self._channel: tuple[grpc.Channel, Any] | None = None
        self._mappings: Mappings | None = None
        self._silent = self._reported = False

    def _after_fork(self) -> None:
        self._inherited.append(self._channel)  # Closing the parent's channel here could hang.
        if self._mappings:
            self._mappings.forget()
        self._reset()

    def close(self) -> None:
        with self._lock:
            channel, self._channel, self._silent = self._channel, None, False
            mappings, self._mappings = self._mappings, None
        if channel:
            channel[0].close()
        if mappings:
            mappings.close()

    def _connect(self) -> tuple[grpc.Channel, Any]:
        with self._lock:
            if self._channel is None:
                if isinstance(self.address, UnixAddress):
                    self._check_socket(self.address.path)
                target = grpc_target(self.address)
                if self._tls:
                    channel = grpc.secure_channel(target, self._tls, _OPTIONS)
                else:
                    channel = grpc.insecure_channel(target, _OPTIONS)
                self._channel = channel, rpc.KVStoreStub(channel)
            return self._channel

    @staticmethod
    def _check_socket(path: Path) -> None:
        try:
            owner = path.stat().st_uid
        except OSError as error:
            raise Unavailable(error.strerror) from None
        if owner not in (os.geteuid(), 0) and os.geteuid() != 0:
            raise Unavailable("the socket belongs to another user, who would see the prompts")

    def _ping(self, channel: Any, timeout: float) -> None:
        channel.unary_unary(_PING)(b"", timeout=timeout, metadata=self._metadata)

    def problem(self, timeout: float | None = None) -> str:
        """Asks now, whatever happened before. Why the daemon does not answer; empty if it does."""
        try:
            self._ping(self._connect()[0], timeout or self._timeout)
        except grpc.RpcError as error:
            return str(self._translate(error))
        except Unavailable as error:
            return str(error)
        self._silent = False
        return ""

    def _await_return(self) -> None:
        """Calls fail at once until the daemon answers here, or is gone, which fails at once too."""
        while self._silent:
            try:
                self._ping(self._connect()[0], self._timeout)
                self._silent = False
            except grpc.RpcError as error:
                self._silent &= isinstance(self._translate(error), _Late)
            except (Unavailable, ValueError):
                self._silent = False

    def _translate(self, error: Any) -> Unavailable:
        code, details = error.code(), printable(error.details() or "")
        if code == grpc.StatusCode.INVALID_ARGUMENT:
            raise InvalidInput(details) from None
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return _Late("it did not answer in time")
        if code == grpc.StatusCode.UNAVAILABLE:
            self._channel = None  # A new channel connects at once, where this one would back off.
            if "onnection refused" in details:
                return Unavailable("nothing is listening there")
            return Unavailable(details)
        return _Refused(details or code.name)

    @contextmanager
    def _attempt(self) -> Iterator[tuple[grpc.Channel, Any]]:
        try:
            if self._silent:
                raise Unavailable("it has stopped answering")
            try:
                yield self._connect()
            except grpc.RpcError as error:
                raise self._translate(error) from None
        except Unavailable as error:
            if isinstance(error, _Late) and not self._silent:
                self._silent = True
                threading.Thread(target=self._await_return, name="kvstore-probe", daemon=True).start()
            state = "could not do that" if isinstance(error, _Refused) else "is away"
            message = f"the daemon at {self.address} {state}: {error}"
            if not self._reported:
                log.warning("%s; carrying on without it", message)
            self._reported = True
            raise Unavailable(message) from None
        if self._reported:
            log.info("the daemon at %s is back", self.address)
        self._reported = False

    def call(self, name: str, request: Any) -> Any:
        with self._attempt() as (_, stub):
            timeout = self._timeout + request.ByteSize() / _SLOWEST_BYTES_PER_SECOND
            return getattr(stub, name)(request, timeout=timeout, metadata=self._metadata)

    def call_patiently(self, name: str, request: Any, timeout: float = 3600) -> Any:
        """For work of unknown length. It waits only for as long as the daemon answers pings."""
        with self._attempt() as (channel, stub):
            future = getattr(stub, name).future(request, timeout=timeout, metadata=self._metadata)
            try:
                while True:
                    with suppress(grpc.FutureTimeoutError):
                        return future.result(0.5)
                    self._ping(channel, self._timeout)
            finally:
                future.cancel()

    def stream(self, name: str, request: Any) -> Iterator[Any]:
        with self._attempt() as (channel, stub):
            self._ping(channel, self._timeout)
            yield from getattr(stub, name)(request, metadata=self._metadata)

    def _acquire_mappings(self) -> Mappings | None:
        if not isinstance(self.address, UnixAddress):
            return None
        with self._lock:
            if self._mappings and self._mappings.acquire():
                return self._mappings
            try:
                self._mappings = Mappings(self.address.memory_path, self._timeout)
            except TimeoutError:
                raise _Late("it did not answer in time") from None
            except OSError:
                return None  # A forwarded socket has no shared memory behind it.
            return self._mappings if self._mappings.acquire() else None

    @contextmanager
    def exchange(self, name: str, shared_memory: bool) -> Iterator[tuple[Exchange, Mappings | None]]:
        with self._attempt() as (channel, _):
            parse = getattr(pb, f"{name}Response").FromString
            method: Any = channel.stream_stream(f"/kvstore.v1.KVStore/{name}", serialize, parse)
            mappings = self._acquire_mappings() if shared_memory else None
            exchange, broken = None, True
            try:
                exchange = Exchange(method, self._metadata, self._watchdog, self._timeout)
                yield exchange, mappings
                broken = False
            finally:
                if exchange:
                    exchange.close()
                if mappings:
                    mappings.release(retire=broken)

    def wait_ready(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while self.problem(max(deadline - time.monotonic(), 0.5)):
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.01)
        return True


def _after_fork() -> None:
    for connection in _connections:
        connection._after_fork()


os.register_at_fork(after_in_child=_after_fork)
