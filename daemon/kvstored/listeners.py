"""The sockets that the daemon listens on, and who may use them."""

import fcntl
import hmac
import os
import socket
import ssl
import stat
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvstore.engine.store import Store
from kvstore.wire import limits, occupant
from kvstore.wire.addresses import SOCKET_LOCK, TcpAddress, UnixAddress, grpc_target, read_token
from kvstore.wire.errors import InvalidInput
from kvstore.wire.options import Options
from kvstored.service import SERVICE_NAME, service
from kvstored.sessions import Sessions
from kvstored.status import Status

_MIN_TOKEN_CHARS = 16
_GRACE_SECONDS = 3.0
_GRPC_OPTIONS = [
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", limits.MAX_MESSAGE_BYTES),
    ("grpc.max_allowed_incoming_connections", limits.MAX_CONNECTIONS),
    # A fixed window bounds what a fast sender can pile up in the heap.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 2 * limits.MIB),
    ("grpc.http2.max_frame_size", limits.MIB),
    # Each connection keeps its read buffer, which would grow past a MiB.
    ("grpc.experimental.tcp_max_read_buffer_size", 128 * limits.KIB),
]


class _TokenCheck(grpc.ServerInterceptor):
    def __init__(self, token: str) -> None:
        self._expected = f"Bearer {token}".encode()

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        given = dict(details.invocation_metadata).get("authorization", "")
        if hmac.compare_digest(given.encode(errors="replace"), self._expected):
            return continuation(details)

        def refuse(requests: Any, context: Any) -> Any:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is missing or wrong")

        return grpc.stream_stream_rpc_method_handler(refuse)


def _tls_credentials(certificate: Path | None, key: Path | None) -> grpc.ServerCredentials | None:
    if certificate is None and key is None:
        return None
    if certificate is None or key is None:
        raise InvalidInput("TLS needs both --tls-cert and --tls-key")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise InvalidInput(f"cannot use {certificate} and {key} for TLS: {error.strerror}") from error
    return grpc.ssl_server_credentials([(key.read_bytes(), certificate.read_bytes())])


def _lock_socket(address: UnixAddress, stack: ExitStack) -> None:
    """Takes the lock file beside a socket, and refuses one that is in use.

    gRPC would take a live socket over without a word.
    """
    path = address.path
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(f"{path}{SOCKET_LOCK}", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except OSError as error:
        raise InvalidInput(f"cannot listen on {address}: {error.strerror}") from error
    stack.callback(os.close, lock)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InvalidInput(f"another kvstored is listening on {address}") from None
    for each in (path, address.memory_path):
        if os.path.lexists(each) and not stat.S_ISSOCK(each.lstat().st_mode):
            raise InvalidInput(f"cannot listen on {address}: {each} exists and is not a socket")
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(str(each)) == 0:
                raise InvalidInput(f"another program is listening on {each}")
    for each in (path, address.memory_path):
        stack.callback(each.unlink, missing_ok=True)


class Listeners:
    """Binds the daemon's sockets and runs its gRPC servers.

    It takes every address before the store is opened, so that a refusal has touched nothing.
    """

    def __init__(self, options: Options, stack: ExitStack) -> None:
        self._unix = [address for address in options.listen if isinstance(address, UnixAddress)]
        tcp = [address for address in options.listen if isinstance(address, TcpAddress)]
        self._threads = ThreadPoolExecutor(2 * limits.MAX_CALLS, "kvstored-call")
        self._servers: list[grpc.Server] = []
        if tcp:
            self._bind_tcp(tcp, options)
        for address in self._unix:
            _lock_socket(address, stack)
        self._status = Status(options)
        self.sign(restart_with=None)

    def sign(self, restart_with: list[str] | None) -> None:
        """Says beside each socket which process has it, and how to start another if that one dies."""
        for address in self._unix:
            occupant.write(address, occupant.Occupant(os.getpid(), restart_with))

    def _new_server(self, *interceptors: grpc.ServerInterceptor) -> grpc.Server:
        server = grpc.server(self._threads, None, list(interceptors), _GRPC_OPTIONS, limits.MAX_CALLS)
        self._servers.append(server)
        return server

    def _bind_tcp(self, addresses: list[TcpAddress], options: Options) -> None:
        token = read_token(options.token_file)
        if token is None or len(token) < _MIN_TOKEN_CHARS:
            raise InvalidInput(
                f"listening on {addresses[0]} needs a token of {_MIN_TOKEN_CHARS} characters or more, "
                "in --token-file or $KVSTORE_TOKEN"
            )
        tls = _tls_credentials(options.tls_cert, options.tls_key)
        if tls is None and (exposed := [address for address in addresses if not address.is_loopback]):
            raise InvalidInput(f"listening on {exposed[0]}, beyond loopback, needs TLS: --tls-cert and --tls-key")
        server = self._new_server(_TokenCheck(token))
        for address in addresses:
            try:
                # gRPC settles for one of a name's addresses, and does not say why a port is refused.
                for family, _, _, _, where in socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM):
                    if family == socket.AF_INET or ":" in address.host:
                        socket.create_server(where[:2], family=family).close()
                server.add_secure_port(str(address), tls) if tls else server.add_insecure_port(str(address))
            except (OSError, RuntimeError) as error:
                raise InvalidInput(f"cannot listen on {address}: {error}") from error

    def start(self, store: Store) -> None:
        """Starts to answer calls, health checks and reflection on every address."""
        sessions = Sessions(store.ram, store.live_rows)
        if self._unix:
            server = self._new_server()
            for address in self._unix:
                sessions.listen(address.memory_path)
                server.add_insecure_port(grpc_target(address))
            sessions.start()
        handler, healthy = service(store, sessions, self._status), health.HealthServicer()
        healthy.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
        for server in self._servers:
            server.add_generic_rpc_handlers([handler])
            health_pb2_grpc.add_HealthServicer_to_server(healthy, server)
            reflection.enable_server_reflection((SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME), server)
            server.start()

    def stop(self) -> None:
        """Refuses new calls, and cancels those that are still running after a few seconds."""
        for stopped in [server.stop(_GRACE_SECONDS) for server in self._servers]:
            stopped.wait(2 * _GRACE_SECONDS)
