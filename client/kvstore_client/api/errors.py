"""Errors in each API's own words, and the log lines that may be written about a request."""

import logging
import re
import traceback
from typing import Any, NamedTuple

from starlette.responses import JSONResponse

from kvstore_client.chat.events import ErrorKind, PromptTooLong, RequestError

log = logging.getLogger("kvstore_client")

_MOST_WARNINGS = 256
_warned: set[tuple[str, str]] = set()


class _Wording(NamedTuple):
    status: int
    openai_type: str
    openai_code: str
    anthropic_type: str


_WORDINGS = {
    ErrorKind.INVALID: _Wording(400, "invalid_request_error", "invalid_request", "invalid_request_error"),
    ErrorKind.UNAUTHORIZED: _Wording(401, "invalid_request_error", "invalid_api_key", "authentication_error"),
    ErrorKind.FORBIDDEN: _Wording(403, "invalid_request_error", "forbidden", "permission_error"),
    ErrorKind.NOT_FOUND: _Wording(404, "invalid_request_error", "not_found", "not_found_error"),
    ErrorKind.TOO_LARGE: _Wording(413, "invalid_request_error", "request_too_large", "request_too_large"),
    ErrorKind.TOO_LONG: _Wording(400, "invalid_request_error", "context_length_exceeded", "invalid_request_error"),
    ErrorKind.INTERNAL: _Wording(500, "server_error", "server_error", "api_error"),
    ErrorKind.UNAVAILABLE: _Wording(503, "server_error", "service_unavailable", "overloaded_error"),
}


def invalid(message: str) -> RequestError:
    """Returns the error for a request that is at fault."""
    return RequestError(ErrorKind.INVALID, message)


def as_request_error(error: Exception) -> RequestError:
    """Returns what to tell the client. An unexpected error is logged without its message, which may quote a prompt."""
    if isinstance(error, RequestError):
        return error
    name = type(error).__name__
    log.error("a request failed with %s at:\n%s", name, "".join(traceback.format_tb(error.__traceback__)).rstrip())
    return RequestError(ErrorKind.INTERNAL, f"{name}: {error}")


def warn_ignored(what: str, name: str) -> None:
    """Logs once that something is not served, such as the "tool type" named "web_search"."""
    # The name comes from the request, and the log takes it only if it looks like a keyword.
    key = what, name if re.fullmatch(r"[a-z][a-z0-9_.]{0,63}", name) else "(malformed)"
    if key not in _warned and len(_warned) < _MOST_WARNINGS:
        _warned.add(key)
        log.warning("the %s %s is not supported, and is ignored", *key)


def _message(error: RequestError) -> str:
    if isinstance(error, PromptTooLong):  # Claude Code and OpenCode compact when they read these words.
        return f"prompt is too long: {error.num_tokens} tokens > {error.most_tokens} maximum; {error}"
    return str(error).encode(errors="replace").decode()


def openai_error(error: RequestError) -> dict[str, Any]:
    """Returns an error's body on OpenAI's APIs."""
    wording = _WORDINGS[error.kind]
    details = {"message": _message(error), "type": wording.openai_type, "param": None, "code": wording.openai_code}
    return {"error": details}


def anthropic_error(error: RequestError) -> dict[str, Any]:
    """Returns an error's body on Anthropic's API."""
    return {"type": "error", "error": {"type": _WORDINGS[error.kind].anthropic_type, "message": _message(error)}}


def error_response(error: RequestError, path: str) -> JSONResponse:
    """Returns an error's status and body, for the API that a path belongs to."""
    body = anthropic_error(error) if path.removeprefix("/v1").startswith("/messages") else openai_error(error)
    headers = {"WWW-Authenticate": "Bearer"} if error.kind is ErrorKind.UNAUTHORIZED else None
    return JSONResponse(body, _WORDINGS[error.kind].status, headers)
