"""The ASGI app: which path does what."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from kvstore_client.api import chat_completions, completions
from kvstore_client.api.access import AllowedOrigins
from kvstore_client.api.bodies import parse_body, read_body
from kvstore_client.api.guard import Guard, has_key
from kvstore_client.api.media import MediaLoader
from kvstore_client.api.reply import Json, Reply
from kvstore_client.api.salts import tenant_of
from kvstore_client.api.sending import ReplyResponse
from kvstore_client.api.service import ModelInfo, Service
from kvstore_client.chat.events import ErrorKind, RequestError

_Result = TypeVar("_Result")

_ONLY_ON_MLX_VLM = (
    *("/audio", "/realtime", "/embeddings", "/rerank", "/decisions", "/images", "/meshes", "/responses/compact"),
    *("/cache", "/cluster", "/internal", "/metrics", "/moe-offload", "/settings", "/unload"),
)


@dataclass(frozen=True)
class ApiOptions:
    """Says who may use the server, and how its HTTP side behaves."""

    origins: AllowedOrigins
    api_key: str | None = None
    is_loopback: bool = True
    """If not, no file or URL is opened for a request."""
    default_tenant: str | None = None
    max_stored_responses: int = 1024
    keepalive_seconds: float = 5.0
    """The longest silence in a stream, and so the time in which an error still gets an HTTP status. 0 for no limit."""


class _Endpoints:
    def __init__(self, service: Service, options: ApiOptions) -> None:
        self._service, self._options, self._started_at = service, options, int(time.time())

    async def _translate(
        self, http: Request, translate: Callable[[bytearray, str | None, MediaLoader], _Result]
    ) -> _Result:
        """Runs on a thread, since a body can be large and its media far away."""
        body, tenant = await read_body(http), tenant_of(http.headers, self._options.default_tenant)
        return await run_in_threadpool(translate, body, tenant, MediaLoader(self._options.is_loopback))

    def _send(self, reply: Reply) -> Response:
        return ReplyResponse(self._service, reply, self._options.keepalive_seconds)

    async def chat_completion(self, http: Request) -> Response:
        def translate(raw: bytearray, tenant: str | None, media: MediaLoader) -> Reply:
            body = parse_body(chat_completions.ChatBody, raw)
            request = chat_completions.to_chat_request(body, tenant, media)
            return chat_completions.ChatReply(request, body.stream_options)

        return self._send(await self._translate(http, translate))

    async def completion(self, http: Request) -> Response:
        def translate(raw: bytearray, tenant: str | None, _: MediaLoader) -> Reply:
            body = parse_body(completions.CompletionBody, raw)
            return completions.CompletionReply(completions.to_chat_request(body, tenant), body.stream_options)

        return self._send(await self._translate(http, translate))

    def _model_json(self, model: ModelInfo) -> Json:
        """One object serves the SDKs of both OpenAI and Anthropic."""
        return {
            "id": model.name,
            "object": "model",
            "created": self._started_at,
            "owned_by": "kvstore",
            "context_length": model.context_length,
            "type": "model",
            "display_name": model.name,
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._started_at)),
            "lifecycle": "active",
            "max_input_tokens": model.context_length,
        }

    async def models(self, http: Request) -> Response:
        models = [self._model_json(model) for model in await run_in_threadpool(self._service.models)]
        if not (name := http.path_params.get("name")):
            return JSONResponse({"object": "list", "data": models, "has_more": False})
        for model in models:
            if model["id"] == name:
                return JSONResponse(model)
        raise RequestError(ErrorKind.NOT_FOUND, f"there is no model {name}")

    async def health(self, http: Request) -> Response:
        is_stopping = self._service.is_stopping
        health: Json = {"status": "unavailable" if is_stopping else "ok"}
        if has_key(http.headers, self._options.api_key):  # A model's name is often a path on this machine.
            health["loaded_model"] = self._service.loaded_model
        return JSONResponse(health, 503 if is_stopping else 200)


async def _unknown_path(scope: Scope, receive: Receive, send: Send) -> None:
    path = scope["path"]
    if path.removeprefix("/v1").startswith(_ONLY_ON_MLX_VLM):
        raise RequestError(ErrorKind.NOT_FOUND, f"{path} is not served here; run `mlx_vlm.server` for it")
    raise RequestError(ErrorKind.NOT_FOUND, f"there is no endpoint {scope['method']} {path}")


def create_app(service: Service, options: ApiOptions) -> ASGIApp:
    """Returns the app that serves every API from one service."""
    endpoints = _Endpoints(service, options)
    table = [
        ("POST", "/chat/completions", endpoints.chat_completion),
        ("POST", "/completions", endpoints.completion),
        ("GET", "/models", endpoints.models),
        ("GET", "/models/{name:path}", endpoints.models),
        ("GET", "/health", endpoints.health),
    ]
    routes = [Route(base + path, run, methods=[method]) for method, path, run in table for base in ("/v1", "")]
    # A bare router: Starlette's own middleware would wrap each token's write, and log errors with their messages.
    return Guard(Router(routes, redirect_slashes=False, default=_unknown_path), options.origins, options.api_key)
