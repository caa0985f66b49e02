"""mlx-lm's flags and HTTP handler, over our scheduler."""

import argparse
import functools
import io
import json
import logging
import queue
import selectors
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from http import HTTPStatus
from http.server import ThreadingHTTPServer
from typing import Any

import mlx.core as mx
from huggingface_hub.errors import CacheNotFound
from mlx_lm import server

from kvstore.wire.errors import InvalidInput, KVStoreError
from kvstore.wire.limits import MIB
from kvstore_client.api.access import AllowedOrigins
from kvstore_client.api.aliases import DEFAULT_MODEL
from kvstore_client.api.help import reword_help
from kvstore_client.api.mlx_lm_engine import Body, End, MlxLmEngine, ModelNotFound, Progress, check_files, resolve_model
from kvstore_client.api.salts import check_salt
from kvstore_client.caching.live import DEFAULT_SIZE, LiveCaches
from kvstore_client.client import Client
from kvstore_client.ranks import Ranks
from kvstore_client.runtime.inbox import Inbox, Request
from kvstore_client.runtime.scheduler import Limits
from kvstore_client.runtime.serving import Failure, ServingLoop
from kvstore_client.runtime.speculation import MAX_DRAFT_TOKENS

log = logging.getLogger("kvstore_client")

_HANG_UP_CHECK_SECONDS = 0.05
_MAX_XTC_THRESHOLD = 0.5
_MOST_UNREAD_BYTES = 64 * MIB
_OTHER_ENGINE = (
    "mlx-lm's server has neither the Messages nor the Responses API; "
    "start `kvstore-cli serve --engine mlx-vlm` for them"
)
_LEAST = {
    "prefill_step_size": 1,
    "prompt_concurrency": 1,
    "decode_concurrency": 1,
    "prompt_cache_size": 0,
    "num_draft_tokens": 0,
    "max_tokens": 1,
    "temp": 0,
    "top_p": 0,
    "top_k": 0,
    "min_p": 0,
    "kv_bits": 1,
    "kv_group_size": 1,
    "quantized_kv_start": 0,
    "port": 0,
}
_MOST = {"top_p": 1, "min_p": 1, "num_draft_tokens": MAX_DRAFT_TOKENS, "port": 65535}
# Where the stock help does not hold for our scheduler.
_HELP = {
    "allowed_origins": argparse.SUPPRESS,
    "prompt_cache_size": f"Idle conversations that stay live; the daemon has the rest (default: {DEFAULT_SIZE})",
    "prompt_cache_bytes": "The most bytes that those may take",
    "kv_bits": "Bits to quantize the KV cache to, such as 4 or 8 (default: not quantized)",
    "prompt_concurrency": "Prompts that take turns at their prefill, each on its own cache (default: 8)",
    "decode_concurrency": "Requests that run at once (default: 32)",
}


class _Failed(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.status = failure.status


class _Generator:
    """What mlx-lm's handler takes for its ResponseGenerator. Each connection has its own."""

    def __init__(self, engine: MlxLmEngine, inbox: Inbox, connection: socket.socket) -> None:
        self.cli_args, self._engine, self._inbox, self._connection = engine.flags, engine, inbox, connection
        self.salt: str | None = None
        self.is_streamed = False
        self.failure_status: HTTPStatus | None = None
        self._request: Request | None = None

    @property
    def is_healthy(self) -> bool:
        return not self._inbox.is_stopping

    def generate(self, request: Any, generation_args: Any, progress_callback: Any = None) -> tuple[Any, Any]:
        """The handler answers with an error only if this raises, so a reply that is not streamed is awaited here."""
        wanted = generation_args.model
        try:
            model = resolve_model(self.cli_args, wanted.model, wanted.adapter, wanted.draft)
            if model != self._engine.loaded:  # A swap would stop all admissions, and drop every live cache.
                check_files(model)
            self._request = Request(model, Body(request, generation_args, self.salt, self.is_streamed))
            self._inbox.submit(self._request)
            events = self._events(self._request, progress_callback)
            context = next(events)
            return context, events if self.is_streamed else list(events)
        except ModelNotFound:
            self.failure_status = HTTPStatus.NOT_FOUND
            raise
        except (_Failed, InvalidInput) as error:
            self.failure_status = error.status if isinstance(error, _Failed) else HTTPStatus.BAD_REQUEST
            raise

    def _events(self, request: Request, report: Callable[[int, int], None]) -> Iterator[Any]:
        assert request.events
        with selectors.PollSelector() as selector:
            selector.register(self._connection, selectors.EVENT_READ)
            while True:
                # A client that is not being written to would otherwise go unnoticed until its reply was complete.
                if selector.select(0) and not self._connection.recv(1, socket.MSG_PEEK):
                    raise ConnectionResetError("the client has hung up")
                try:
                    event = request.events.get(timeout=_HANG_UP_CHECK_SECONDS)
                except queue.Empty:
                    continue
                if isinstance(event, End):
                    self._request = None
                    return
                if isinstance(event, Failure):
                    raise _Failed(event)
                if isinstance(event, Progress):
                    report(*event)
                else:
                    yield event

    def close(self) -> None:
        if self._request:
            self._inbox.cancel(self._request)


class _Handler(server.APIHandler):  # type: ignore[misc]
    _is_forbidden = False

    def __init__(
        self, engine: MlxLmEngine, inbox: Inbox, fingerprint: str, connection: socket.socket, *rest: Any
    ) -> None:
        super().__init__(_Generator(engine, inbox, connection), connection, *rest, system_fingerprint=fingerprint)

    def parse_request(self) -> bool:
        """Refuses other sites' requests, whatever their method, before the body is read."""
        if not super().parse_request():
            return False
        origins, local_address = self.response_generator.cli_args.origins, self.connection.getsockname()[0]
        refusal = origins.refusal(self.headers.get("Origin"), self.headers.get("Host"), local_address)
        if refusal:
            self._refuse(HTTPStatus.FORBIDDEN, {"error": refusal})
        return not refusal

    def _set_cors_headers(self) -> None:
        origin = self.headers.get("Origin")
        if origin and not self._is_forbidden:
            self.send_header("Access-Control-Allow-Origin", origin)
            self.send_header("Access-Control-Allow-Methods", "*")
            self.send_header("Access-Control-Allow-Headers", "*")
            self.send_header("Vary", "Origin")

    def _refuse(self, status: HTTPStatus, body: dict[str, Any]) -> None:
        with suppress(ValueError):  # A client that is still sending would miss the answer.
            self.rfile.read(min(max(int(self.headers.get("Content-Length", 0)), 0), _MOST_UNREAD_BYTES))
        self._is_forbidden = status == HTTPStatus.FORBIDDEN
        self._set_completion_headers(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_POST(self) -> None:
        path = self.path.partition("?")[0]
        if not path.removeprefix("/v1").startswith(("/messages", "/responses")):
            super().do_POST()
            return
        # Not 404, which coding agents report as a missing model, without its text.
        error = {"type": "invalid_request_error", "message": _OTHER_ENGINE}
        self._refuse(HTTPStatus.BAD_REQUEST, {"type": "error", "error": error})

    def handle_models_request(self) -> None:
        """mlx-lm lists what it could load, and writes that straight out. The names of --model go first."""
        flags, output = self.response_generator.cli_args, self.wfile  # type: ignore[has-type]
        self.wfile = io.BytesIO()
        with suppress(CacheNotFound):
            super().handle_models_request()
        head, _, body = self.wfile.getvalue().partition(b"\r\n\r\n")
        self.wfile = output
        stock = [each["id"] for each in json.loads(body)["data"]] if body else []
        wanted = self.path.partition("?")[0].removeprefix("/v1/models").strip("/")
        ours = [DEFAULT_MODEL, *flags.aliases, flags.model] if flags.model else []
        names = dict.fromkeys([*(name for name in ours if wanted in ("", name)), *stock])
        models = [{"id": name, "object": "model", "created": self.created} for name in names]
        output.write(head + b"\r\n\r\n" + json.dumps({"object": "list", "data": models}).encode())

    def validate_model_parameters(self) -> None:
        try:
            super().validate_model_parameters()
        except TypeError:
            raise ValueError("logit_bias must be a dict of int to float") from None
        if self.xtc_probability and self.xtc_threshold > _MAX_XTC_THRESHOLD:
            raise ValueError(f"xtc_threshold must be at most {_MAX_XTC_THRESHOLD}")
        if self.num_draft_tokens > MAX_DRAFT_TOKENS:
            raise ValueError(f"num_draft_tokens must be at most {MAX_DRAFT_TOKENS}")
        check_salt(self.body.get("cache_salt"))
        if self.body.get("n") not in (None, 1):
            raise ValueError("n must be 1: send the request once for each answer, and its prompt is computed once")
        stop = self.body.get("stop") or []
        if not (isinstance(stop, str | list) and all(isinstance(word, str) for word in stop)):
            raise ValueError("stop must be text, or a list of texts")
        if not isinstance(self.requested_draft_model, str | None):
            raise ValueError("draft_model must be of type str")

    def send_response(self, code: int, message: str | None = None) -> None:
        """mlx-lm answers 404 to every request that fails."""
        super().send_response(self.response_generator.failure_status or code, message)

    def handle_completion(self, request: Any, stop_words: list[str]) -> None:
        generator = self.response_generator
        generator.salt, generator.is_streamed = self.body.get("cache_salt"), self.stream
        try:
            with suppress(ConnectionError):
                try:
                    super().handle_completion(request, stop_words)
                except _Failed as failure:  # The stream's status is out already. OpenAI's clients raise on this event.
                    error = {"message": str(failure), "code": int(failure.status)}
                    self.wfile.write(f"data: {json.dumps({'error': error})}\n\n".encode())
        finally:
            generator.close()


class _HttpServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, engine: MlxLmEngine, inbox: Inbox) -> None:
        """It takes its port at once, and listens only when it is started."""
        flags = engine.flags
        handler = functools.partial(_Handler, engine, inbox, server.get_system_fingerprint())
        try:
            found = socket.getaddrinfo(flags.host, flags.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
            self.address_family, address = found[0][0], found[0][4]
            super().__init__(address, handler, bind_and_activate=False)  # type: ignore[arg-type]
            self.server_bind()
        except OSError as error:
            raise KVStoreError(f"cannot listen on {flags.host} port {flags.port}: {error.strerror}") from None

    def start(self) -> None:
        self.server_activate()
        log.info("Starting httpd at %s on port %d...", *self.server_address[:2])
        threading.Thread(target=self.serve_forever, name="kvstore-http", daemon=True).start()


def _check_flags(flags: argparse.Namespace) -> None:
    for name, least in _LEAST.items():
        value, most = getattr(flags, name), _MOST.get(name)
        if value is not None and not (least <= value and (most is None or value <= most)):
            allowed = f"{least} or more" if most is None else f"{least} to {most}"
            raise InvalidInput(f"--{name.replace('_', '-')} must be {allowed}, not {value}")
    if flags.adapter_path and not flags.model:
        raise InvalidInput("--adapter-path needs --model")
    if flags.aliases and not flags.model:
        raise InvalidInput("--alias needs --model")
    if not isinstance(flags.chat_template_args, dict):
        raise InvalidInput("--chat-template-args must be a JSON object")


def _load_default(loop: ServingLoop, engine: MlxLmEngine, flags: argparse.Namespace) -> None:
    loop.load(resolve_model(flags, DEFAULT_MODEL, None, DEFAULT_MODEL))
    if flags.kv_bits:
        engine.check_quantizing()


def _run(
    client: Client, aliases: list[str], origins: AllowedOrigins, find_daemon: Callable[[], None], provider: Any
) -> None:
    """The scheduler gets the main thread, and the connections get the others."""
    flags, ranks = provider.cli_args, Ranks(mx.distributed.init())
    flags.aliases, flags.origins = aliases, origins
    _check_flags(flags)
    logging.getLogger("httpx").setLevel(max(logging.WARNING, logging.getLogger().level))  # The hub's requests.
    inbox, engine = Inbox(ranks), MlxLmEngine(provider, client)
    live = LiveCaches(flags.prompt_cache_size, flags.prompt_cache_bytes)
    limits = Limits(flags.prefill_step_size, flags.prompt_concurrency, flags.prompt_cache_bytes)
    loop = ServingLoop(engine, inbox, live, limits, max(flags.decode_concurrency, flags.prompt_concurrency), ranks)
    http = _HttpServer(engine, inbox) if ranks.rank == 0 else None
    if flags.model:
        _load_default(loop, engine, flags)
    find_daemon()
    if ranks.size > 1:  # Each rank samples for itself, and all must draw the same tokens.
        mx.random.seed(ranks.from_first(int(mx.random.randint(0, 2**31 - 1))))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: setattr(inbox, "is_stopping", True))
    if http:
        http.start()
    try:
        loop.run()
    finally:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Another Ctrl-C gives up on the saves.
        client.link.saver.drain()
        live.save_again()
        client.close()


def serve(
    client: Client, arguments: list[str], aliases: list[str], origins: AllowedOrigins, find_daemon: Callable[[], None]
) -> None:
    """Takes the stock server's arguments, and returns after SIGINT or SIGTERM."""
    # mlx-lm's `main` is the only way to its flags. It parses them, and calls this.
    server.run = lambda host, port, provider: _run(client, aliases, origins, find_daemon, provider)
    # The daemon holds the older caches, so fewer need stay live than the stock ten.
    sys.argv = ["kvstore-cli serve", "--prompt-cache-size", str(DEFAULT_SIZE), *arguments]
    reword_help(server, "mlx-lm", _HELP)
    server.main()
