"""What every request passes before it is routed: the checks of its origin, host and key."""

import hmac

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvstore_client.api.access import AllowedOrigins
from kvstore_client.api.errors import as_request_error, error_response, invalid, openai_error
from kvstore_client.chat.events import ErrorKind, RequestError


def has_key(headers: Headers, api_key: str | None) -> bool:
    """Returns whether either header holds the server's key, or the server has none."""
    if not api_key:
        return True
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return any(hmac.compare_digest(each.encode("latin-1"), api_key.encode()) for each in offered)


def _preflight(headers: Headers) -> Response:
    allowed = {
        "Access-Control-Allow-Methods": "GET, POST, DELETE, OPTIONS",
        # A star would not cover Authorization.
        "Access-Control-Allow-Headers": headers.get("access-control-request-headers", "*"),
        "Access-Control-Max-Age": "600",
    }
    return Response(status_code=204, headers=allowed)


def _no_websockets() -> Response:
    # 426 is the one status at which Codex turns to HTTP without trying again.
    return JSONResponse(openai_error(invalid("this server has no WebSockets; send a POST request")), 426)


def _readable_by(origin: str, send: Send) -> Send:
    added = [(b"access-control-allow-origin", origin.encode("latin-1")), (b"vary", b"Origin")]

    async def send_with_headers(message: Message) -> None:
        if message["type"] == "http.response.start":
            message = {**message, "headers": [*message["headers"], *added]}
        await send(message)

    return send_with_headers


class Guard:
    """Refuses requests that may not be served, and turns whatever the app raises into an error response."""

    def __init__(self, app: ASGIApp, origins: AllowedOrigins, api_key: str | None) -> None:
        self._app, self._origins, self._api_key = app, origins, api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        origin = headers.get("origin")
        try:
            if refusal := self._origins.refusal(origin, headers.get("host"), scope["server"][0]):
                raise RequestError(ErrorKind.FORBIDDEN, refusal)
            if origin:
                send = _readable_by(origin, send)
            await self._handler(scope, headers)(scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:  # uvicorn would log its message.
            await error_response(as_request_error(error), scope["path"])(scope, receive, send)

    def _handler(self, scope: Scope, headers: Headers) -> ASGIApp:
        if scope.get("method") == "OPTIONS":
            return _preflight(headers)
        if scope["path"] != "/health" and not has_key(headers, self._api_key):
            advice = "send the server's key as `Authorization: Bearer KEY` or as `x-api-key: KEY`"
            raise RequestError(ErrorKind.UNAUTHORIZED, f"invalid API key: {advice}")
        if scope["type"] == "websocket" or headers.get("upgrade", "").lower() == "websocket":
            return _no_websockets()
        return self._app
