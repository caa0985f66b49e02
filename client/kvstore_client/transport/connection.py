"""Calls to the daemon, with a deadline on every step, and what happens while it is away."""

import logging
import os
import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import Message

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.v1 import kvstore_pb2_grpc as rpc
from kvstore.wire.addresses import Address, TcpAddress, UnixAddress, grpc_target
from kvstore.wire.errors import InvalidInput, KVStoreError, Unavailable
from kvstore.wire.limits import MAX_MESSAGE_BYTES, MIB
from kvstore.wire.pieces import serialize
from kvstore.wire.text import printable
from kvstore.wire.watchdog import Watchdog
from kvstore_client.transport.errors import Refused, TimedOut
from kvstore_client.transport.mappings import SharedMemorySession
from kvstore_client.transport.streams import SLOWEST_BYTES_PER_SECOND, BidiStream, Response

log = logging.getLogger("kvstore_client")

BRIEF_SECONDS = 0.25
"""The deadline of a call that is not worth waiting for."""
_PING = "/grpc.health.v1.Health/Check"
_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.http2.max_frame_size", MIB),
]
_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()


class _Channel:
    """A gRPC channel that is closed once it has been retired and its last call has ended."""

    def __init__(self, channel: grpc.Channel) -> None:
        self.grpc = channel
        self.stub = rpc.KVStoreStub(channel)
        self.users = 0
        self.retired = False


Method = Callable[[rpc.KVStoreStub], Any]
"""Picks one method of the stub."""


class Connection:
    """Makes gRPC calls to one daemon, and reconnects when it must.

    Safe for threads. Raises InvalidInput for the caller's mistakes and Unavailable for all else.

    `_lock` guards the channel, its count of users, and the shared-memory session.
    """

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
        self._inherited: list[_Channel | None] = []
        _connections.add(self)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._watchdog = Watchdog()
        self._channel: _Channel | None = None
        self._mappings: SharedMemorySession | None = None
        self._silent = False
        """The daemon let a call time out, and has not answered since."""
        self._reported = False

    def _after_fork(self) -> None:
        self._inherited.append(self._channel)  # Closing the parent's channel here could hang.
        if self._mappings:
            self._mappings.forget()
        self._reset()

    def close(self) -> None:
        """Closes the channel and the shared-memory session. A later call opens new ones."""
        with self._lock:
            channel, self._channel, self._silent = self._channel, None, False
            mappings, self._mappings = self._mappings, None
        if channel:
            channel.grpc.close()
        if mappings:
            mappings.close()

    @property
    def has_shared_memory(self) -> bool:
        """Returns True if a call has opened a shared-memory session. Without one, bytes are streamed."""
        return self._mappings is not None

    def _open_channel(self) -> _Channel:
        if isinstance(self.address, UnixAddress):
            _check_owner(self.address.path)
        target = grpc_target(self.address)
        if self._tls:
            return _Channel(grpc.secure_channel(target, self._tls, _OPTIONS))
        return _Channel(grpc.insecure_channel(target, _OPTIONS))

    @contextmanager
    def _using_channel(self) -> Iterator[_Channel]:
        """Turns gRPC's errors into ours."""
        with self._lock:
            channel = self._channel = self._channel or self._open_channel()
            channel.users += 1
        try:
            yield channel
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNAVAILABLE:
                channel.retired = True  # A new channel connects at once, where this one would back off.
            raise self._translate(error) from None
        finally:
            with self._lock:
                channel.users -= 1
                if channel.retired and self._channel is channel:
                    self._channel = None
                is_done = channel.retired and not channel.users
            if is_done:
                channel.grpc.close()

    def _translate(self, error: grpc.RpcError) -> KVStoreError:
        code, details = error.code(), printable(error.details() or "")
        if code == grpc.StatusCode.INVALID_ARGUMENT:
            return InvalidInput(details)
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return TimedOut("it did not answer in time")
        if code == grpc.StatusCode.UNIMPLEMENTED:
            return Refused("it is older than this client; end that process, and run `kvstore-cli start`")
        if code != grpc.StatusCode.UNAVAILABLE:
            return Refused(details or code.name)
        cause = _why_not_connected(self.address.path) if isinstance(self.address, UnixAddress) else None
        return Unavailable(cause or details)

    def _ping(self, channel: _Channel, timeout: float) -> None:
        ping: Any = channel.grpc.unary_unary(_PING)
        ping(b"", timeout=timeout, metadata=self._metadata)

    def problem(self, timeout: float | None = None) -> str | None:
        """Pings the daemon, whatever happened before, and returns why it does not answer; None if it does."""
        try:
            with self._using_channel() as channel:
                self._ping(channel, timeout or self._timeout)
        except Unavailable as error:
            return str(error)
        self._silent = False
        return None

    def _await_return(self) -> None:
        """Calls fail at once until the daemon answers here, or is gone, which fails at once too."""
        while self._silent:
            try:
                with self._using_channel() as channel:
                    self._ping(channel, self._timeout)
            except TimedOut:
                continue
            except (Unavailable, ValueError):  # gRPC raises the second for a channel that was closed.
                pass
            self._silent = False

    def fall_silent(self) -> None:
        """Makes calls fail at once, until the daemon answers a ping again."""
        if not self._silent:
            self._silent = True
            threading.Thread(target=self._await_return, name="kvstore-probe", daemon=True).start()

    @contextmanager
    def _attempt(self) -> Iterator[_Channel]:
        """One call. The first failure in a row is logged."""
        try:
            if self._silent:
                raise Unavailable("it has stopped answering")
            with self._using_channel() as channel:
                yield channel
        except Unavailable as error:
            if isinstance(error, TimedOut):
                self.fall_silent()
            if isinstance(error, Refused):
                message = f"kvstored at {self.address} refused the call: {error}"
            else:
                message = f"cannot reach kvstored at {self.address}: {error}"
            if not self._reported:
                log.warning("%s; carrying on without it", message)
            self._reported = True
            raise Unavailable(message) from None
        if self._reported:
            log.info("kvstored at %s is back", self.address)
        self._reported = False

    def call(self, method: Method, request: Message) -> Any:
        """Makes a unary call, with a deadline that grows with the request's size, and returns the response."""
        with self._attempt() as channel:
            timeout = self._timeout + request.ByteSize() / SLOWEST_BYTES_PER_SECOND
            return method(channel.stub)(request, timeout=timeout, metadata=self._metadata)

    @contextmanager
    def _quiet_attempt(self) -> Iterator[_Channel]:
        """One call that the caller can do without. Its failure is not logged, and holds up no later call."""
        if self._silent:
            raise Unavailable("it has stopped answering")
        try:
            with self._using_channel() as channel:
                yield channel
        except ValueError:  # gRPC raises that for a channel that was closed.
            raise Unavailable("the connection is closed") from None

    def call_quietly(self, method: Method, request: Message, timeout: float | None = None) -> Any:
        """Makes a unary call, and returns the response. If it raises, it logs nothing."""
        with self._quiet_attempt() as channel:
            return method(channel.stub)(request, timeout=timeout or self._timeout, metadata=self._metadata)

    def ping_quietly(self) -> None:
        """Raises Unavailable, and logs nothing, unless the daemon answers at once."""
        with self._quiet_attempt() as channel:
            self._ping(channel, BRIEF_SECONDS)

    def call_patiently(self, method: Method, request: Message, timeout: float = 3600) -> Any:
        """Makes a unary call for work of unknown length, and returns the response.

        It waits only for as long as the daemon answers pings.
        """
        with self._attempt() as channel:
            future = method(channel.stub).future(request, timeout=timeout, metadata=self._metadata)
            try:
                while True:
                    with suppress(grpc.FutureTimeoutError):
                        return future.result(0.5)
                    self._ping(channel, self._timeout)
            finally:
                future.cancel()

    def stream(self, method: Method, request: Message | Iterator[Message]) -> Iterator[Any]:
        """Pings the daemon, then yields the responses of a streaming call that has no deadline."""
        with self._attempt() as channel:
            self._ping(channel, self._timeout)
            yield from method(channel.stub)(request, metadata=self._metadata)

    def _acquire_mappings(self) -> SharedMemorySession | None:
        if not isinstance(self.address, UnixAddress):
            return None
        with self._lock:
            if self._mappings and self._mappings.acquire():
                return self._mappings
            try:
                self._mappings = SharedMemorySession(self.address.memory_path, self._timeout)
            except TimeoutError:
                raise TimedOut("it did not answer in time") from None
            except OSError:
                return None  # A forwarded socket has no shared memory behind it.
            return self._mappings if self._mappings.acquire() else None

    def session_id(self) -> bytes:
        """Returns the id of the shared-memory session, which it opens if need be. Empty if there is none to be had."""
        if mappings := self._acquire_mappings():
            mappings.release(retire=False)
        return mappings.id if mappings else b""

    @contextmanager
    def exchange(self, path: str, response: type[Response], shared_memory: bool) -> Iterator[BidiStream[Response]]:
        """Opens a call that streams both ways, and closes it on exit.

        It does not use the stub, whose serializer would copy each piece.
        """
        with self._attempt() as channel:
            method: Any = channel.grpc.stream_stream(path, serialize, response.FromString)
            mappings = self._acquire_mappings() if shared_memory else None
            exchange: BidiStream[Response] | None = None
            broken = True
            try:
                exchange = BidiStream(method, self._metadata, mappings, self._watchdog, self._timeout)
                yield exchange
                broken = False
            finally:
                if exchange:
                    exchange.close()
                if mappings:
                    mappings.release(retire=broken)

    def wait_ready(self, timeout: float) -> bool:
        """Returns True once the daemon answers, or False after `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while self.problem(max(deadline - time.monotonic(), 0.5)):
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.01)
        return True


def this_worker() -> pb.Worker:
    """Returns this process's pid, host and program name, for the daemon's list of workers.

    The program goes without its arguments, which may hold a prompt or a secret.
    """
    program = os.path.basename(sys.argv[0]) if sys.argv and not sys.argv[0].startswith("-") else ""
    return pb.Worker(pid=os.getpid(), host=printable(socket.gethostname()), program=printable(program or "python"))


def _check_owner(path: Path) -> None:
    try:
        owner = path.stat().st_uid
    except OSError as error:
        raise Unavailable(error.strerror) from None
    if owner not in (os.geteuid(), 0) and os.geteuid() != 0:
        raise Unavailable("the socket belongs to another user, who would see the prompts")


def _why_not_connected(path: Path) -> str | None:
    """The system's own few words, where gRPC's run to several lines."""
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            probe.connect(str(path))
    except OSError as error:
        return (error.strerror or str(error)).lower()
    return None


def _after_fork() -> None:
    for connection in _connections:
        connection._after_fork()


os.register_at_fork(after_in_child=_after_fork)
