"""The ASGI app: which path does what."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp

from kvstore_client.api import chat_completions, completions
from kvstore_client.api.access import AllowedOrigins
from kvstore_client.api.bodies import parse_body, read_body
from kvstore_client.api.guard import Guard, has_key
from kvstore_client.api.media import MediaLoader
from kvstore_client.api.messages import request as messages
from kvstore_client.api.messages.reply import MessagesReply
from kvstore_client.api.reply import Json, Reply
from kvstore_client.api.responses.endpoints import StoredResponses
from kvstore_client.api.responses.request import ResponsesBody
from kvstore_client.api.responses.store import ResponseStore
from kvstore_client.api.salts import tenant_of
from kvstore_client.api.sending import ReplyResponse
from kvstore_client.api.service import ModelInfo, Service
from kvstore_client.chat.events import ErrorKind, RequestError
from kvstore_client.transport.evictions import Evictions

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


def _chat_reply(raw: bytearray, tenant: str | None, media: MediaLoader) -> Reply:
    body = parse_body(chat_completions.ChatBody, raw)
    return chat_completions.ChatReply(chat_completions.to_chat_request(body, tenant, media), body.stream_options)


def _completion_reply(raw: bytearray, tenant: str | None, _: MediaLoader) -> Reply:
    body = parse_body(completions.CompletionBody, raw)
    return completions.CompletionReply(completions.to_chat_request(body, tenant), body.stream_options)


def _message_reply(raw: bytearray, tenant: str | None, media: MediaLoader) -> Reply:
    body = parse_body(messages.MessagesBody, raw)
    return MessagesReply(messages.to_chat_request(body, tenant, media), body.thinking.display == "omitted")


class _Endpoints:
    def __init__(self, service: Service, options: ApiOptions, evictions: Evictions | None) -> None:
        self._service, self._options, self._started_at = service, options, int(time.time())
        responses = ResponseStore(options.max_stored_responses, evictions=evictions)
        self.stored = StoredResponses(responses, options.default_tenant)

    async def _translate(
        self, http: Request, translate: Callable[[bytearray, str | None, MediaLoader], Reply]
    ) -> Reply:
        """Runs on a thread, since a body can be large and its media far away."""
        body, tenant = await read_body(http), tenant_of(http.headers, self._options.default_tenant)
        reply = await run_in_threadpool(translate, body, tenant, MediaLoader(self._options.is_loopback))
        reply.request = replace(reply.request, user_agent=http.headers.get("user-agent", ""))
        return reply

    def _send(self, reply: Reply) -> Response:
        return ReplyResponse(self._service, reply, self._options.keepalive_seconds)

    async def chat_completion(self, http: Request) -> Response:
        return self._send(await self._translate(http, _chat_reply))

    async def completion(self, http: Request) -> Response:
        return self._send(await self._translate(http, _completion_reply))

    async def message(self, http: Request) -> Response:
        return self._send(await self._translate(http, _message_reply))

    async def response(self, http: Request) -> Response:
        return self._send(await self._translate(http, self._response_reply))

    def _response_reply(self, raw: bytearray, tenant: str | None, media: MediaLoader) -> Reply:
        return self.stored.begin(parse_body(ResponsesBody, raw), tenant, media)

    async def count_message_tokens(self, http: Request) -> Response:
        reply = await self._translate(http, _message_reply)
        return JSONResponse({"input_tokens": await self._service.count_tokens(reply.request)})

    async def count_response_tokens(self, http: Request) -> Response:
        reply = await self._translate(http, self._response_reply)
        count = await self._service.count_tokens(reply.request)
        return JSONResponse({"object": "response.input_tokens", "input_tokens": count})

    def _model_json(self, model: ModelInfo) -> Json:
        """One object serves the SDKs of both OpenAI and Anthropic."""
        return {
            "id": model.name,
            "object": "model",
            "created": self._started_at,
            "owned_by": "kvstore",
            "root": model.root,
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
        health: Json = {"status": "unavailable" if is_stopping else "ok", "server": "kvstore"}
        if has_key(http.headers, self._options.api_key):  # A model's name is often a path on this machine.
            health["loaded_model"] = self._service.loaded_model
        return JSONResponse(health, 503 if is_stopping else 200)


async def _unknown_endpoint(http: Request) -> Response:
    path = http.scope["path"]
    if path.removeprefix("/v1").startswith(_ONLY_ON_MLX_VLM):
        raise RequestError(ErrorKind.NOT_FOUND, f"{path} is not served here; run `mlx_vlm.server` for it")
    raise RequestError(ErrorKind.NOT_FOUND, f"there is no endpoint {http.method} {path}")


def create_app(service: Service, options: ApiOptions, evictions: Evictions | None = None) -> ASGIApp:
    """Returns the app that serves every API from one service."""
    endpoints = _Endpoints(service, options, evictions)
    table: list[tuple[str, str, Callable[[Request], object]]] = [
        ("POST", "/chat/completions", endpoints.chat_completion),
        ("POST", "/completions", endpoints.completion),
        ("POST", "/messages", endpoints.message),
        ("POST", "/messages/count_tokens", endpoints.count_message_tokens),
        ("POST", "/responses", endpoints.response),
        ("POST", "/responses/input_tokens", endpoints.count_response_tokens),
        ("GET", "/responses/{id}", endpoints.stored.get),
        ("DELETE", "/responses/{id}", endpoints.stored.delete),
        ("POST", "/responses/{id}/cancel", endpoints.stored.get),  # Only finished responses are stored.
        ("GET", "/responses/{id}/input_items", endpoints.stored.input_items),
        ("GET", "/models", endpoints.models),
        ("GET", "/models/{name:path}", endpoints.models),
        ("GET", "/health", endpoints.health),
    ]
    routes = [Route(base + path, run, methods=[method]) for method, path, run in table for base in ("/v1", "")]
    # It takes the wrong methods too, for which Starlette's own answer is not JSON.
    routes.append(Route("/{path:path}", _unknown_endpoint, methods=["GET", "POST", "PUT", "PATCH", "DELETE"]))
    # A bare router: Starlette's own middleware would wrap each token's write, and log errors with their messages.
    return Guard(Router(routes, redirect_slashes=False), options.origins, options.api_key)
