"""Starts and stops the server. The model gets the main thread, and HTTP another."""

import argparse
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import mlx.core as mx
import uvicorn
from mlx_lm.utils import maybe_set_recommended_wired_limit
from starlette.types import ASGIApp

from kvstore.wire.errors import InvalidInput, KVStoreError
from kvstore_client.api.access import AllowedOrigins, is_loopback
from kvstore_client.api.app import ApiOptions, create_app
from kvstore_client.api.backend.engine import ChatEngine
from kvstore_client.api.backend.flags import MLX_LM
from kvstore_client.api.backend.local import LocalService
from kvstore_client.caching.live import LiveCaches
from kvstore_client.client import Client
from kvstore_client.models.loaded import ModelPaths
from kvstore_client.ranks import Ranks
from kvstore_client.runtime.inbox import Inbox
from kvstore_client.runtime.scheduler import Limits
from kvstore_client.runtime.serving import ServingLoop
from kvstore_client.transport.heartbeat import reporting_requests

log = logging.getLogger("kvstore_client")

_BACKLOG = 128
_SECONDS_FOR_LAST_ANSWERS = 2


def _number(variable: str, default: float) -> float:
    try:
        value = float(os.environ.get(variable) or default)
    except ValueError:
        raise InvalidInput(f"{variable} must be a number") from None
    return value if value >= 0 else default


def _api_options(flags: argparse.Namespace) -> ApiOptions:
    if not (flags.api_key or is_loopback(flags.host)):
        raise InvalidInput(f"anyone who can reach {flags.host or 'this machine'} could use the server; give --api-key")
    return ApiOptions(
        AllowedOrigins(flags.allowed_origins or ""),
        flags.api_key,
        is_loopback(flags.host),
        flags.default_tenant,
        int(_number("MLX_VLM_RESPONSE_STORE_LIMIT", 0)) or ApiOptions.max_stored_responses,
        _number("MLX_VLM_STREAM_KEEPALIVE_INTERVAL", ApiOptions.keepalive_seconds),
    )


def _listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, *_, address = found[0]
        listener = socket.create_server(address[:2], family=family, backlog=_BACKLOG)
    except OSError as error:
        raise KVStoreError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    # Its connections inherit this, and tokens go at once.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def _serving_http(flags: argparse.Namespace, app: ASGIApp) -> Iterator[None]:
    """Listens at once, so that a request which comes while the model loads waits for it."""
    listener = _listen(flags.host, flags.port)
    config = uvicorn.Config(
        app,
        log_config=None,
        log_level="error",  # Its warnings quote what a client has sent.
        access_log=False,
        server_header=False,
        proxy_headers=False,
        lifespan="off",
        timeout_graceful_shutdown=_SECONDS_FOR_LAST_ANSWERS,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=[[listener]], name="kvstore-http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


def serve(client: Client, flags: argparse.Namespace, find_daemon: Callable[[], None]) -> None:
    """Serves until SIGINT or SIGTERM, and returns once the daemon has what was computed."""
    options = _api_options(flags)
    logging.basicConfig(level=flags.log_level, format="%(asctime)s - %(levelname)s - %(message)s")
    # They log the hub's requests, and the addresses of a request's images. Newer releases of the hub use httpx2.
    for name in ("httpx", "httpcore", "httpx2", "httpcore2", "PIL"):
        logging.getLogger(name).setLevel(max(logging.WARNING, logging.getLogger().level))
    maybe_set_recommended_wired_limit()
    ranks = Ranks(mx.distributed.init() if flags.engine == MLX_LM else None)
    inbox, live = Inbox(ranks), LiveCaches(flags.prompt_cache_size, flags.prompt_cache_bytes)
    # Ranks would have to agree on when they are idle, and on the length of each step.
    engine = ChatEngine(flags, client, live, works_ahead=not flags.no_work_ahead and ranks.size == 1)
    limits = Limits(flags.prefill_step_size, flags.prompt_concurrency, flags.prompt_cache_bytes)
    loop = ServingLoop(engine, inbox, live, limits, flags.max_requests, ranks)
    service = LocalService(flags, engine, inbox)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # Until the loop runs, there is nothing to finish.
    try:
        with ExitStack() as stack:
            if ranks.rank == 0:
                stack.enter_context(_serving_http(flags, create_app(service, options, client.link.evictions)))
                connection = client.link.connection
                stack.enter_context(reporting_requests(connection, loop.describe_requests, lambda: loop.model_name))
            stack.callback(loop.refuse_all)
            if flags.model:
                loop.load(ModelPaths(flags.model, flags.adapter_path, flags.draft_model))
                if flags.kv_bits:
                    engine.check_quantizing()
            find_daemon()
            if ranks.size > 1:  # Each rank samples for itself, and all must draw the same tokens.
                mx.random.seed(ranks.from_first(int(mx.random.randint(0, 2**31 - 1))))
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: setattr(inbox, "is_stopping", True))
            log.info("Serving at http://%s:%d", flags.host, flags.port)
            loop.run()
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # Another Ctrl-C gives up on the saves.
            engine.end_work_ahead()
    finally:
        client.link.saver.drain()
        live.save_again()
        client.close()
