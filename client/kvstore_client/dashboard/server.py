"""The dashboard's HTTP server. Only a browser on this machine that has its link can use it.

The token is a part of every path, and no cookie, which a browser would also send to every other port of the host.
"""

import hmac
import json
import secrets
import socketserver
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib import resources
from typing import Any

from kvstore.wire.errors import InvalidInput, KVStoreError, Unavailable
from kvstore_client.client import Client
from kvstore_client.dashboard.api import CALLS

_HOST = "127.0.0.1"
_MAX_REQUEST_BYTES = 65536
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_FILES = {file.name: file for file in resources.files("kvstore_client.dashboard").joinpath("page").iterdir()}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Dashboard(socketserver.ThreadingTCPServer):
    """Serves the dashboard's page and calls on loopback, under a secret link.

    It is not `http.server`'s own server, which looks its host's name up as it starts. On a Mac that can take seconds.
    """

    daemon_threads = allow_reuse_address = True
    request_queue_size = 64  # A browser asks for all the page's files at once, and macOS resets what does not fit.

    def __init__(self, client: Client, port: int) -> None:
        try:
            super().__init__((_HOST, port), _DashboardHandler)
        except OSError as error:
            raise KVStoreError(f"cannot listen on port {port}: {error.strerror}") from None
        self.client, self.token = client, secrets.token_urlsafe(24)
        self.hosts = [f"{name}:{self.server_address[1]}" for name in (_HOST, "localhost")]
        self.link = f"http://{self.hosts[0]}/{self.token}/"
        self.unused_codes: list[str] = []

    def one_time_link(self) -> str:
        """Returns a link that works once, for a browser's command line, which other users can read."""
        self.unused_codes.append(code := secrets.token_urlsafe(24))
        return f"http://{self.hosts[0]}/{code}"


def _is_same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(), secret.encode())


class _DashboardHandler(BaseHTTPRequestHandler):
    server: Dashboard
    timeout = 30

    def log_message(self, *_: Any) -> None:
        """Logs nothing, since every path holds the token."""

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def _reply(self, status: HTTPStatus, body: bytes, media_type: str = "text/plain", **headers: str) -> None:
        self.send_response(status)
        headers |= {"Content-Type": f"{media_type}; charset=utf-8", "Content-Length": str(len(body))}
        for name, value in (_HEADERS | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def _admit(self, needs_origin: bool) -> str | None:
        """The path after the token; None if the request has been answered."""
        # A foreign Host is a name that was made to point here. A foreign Origin is another site's page.
        host, origin = self.headers.get("Host"), self.headers.get("Origin")
        is_ours = host in self.server.hosts and (origin == f"http://{host}" or not (origin or needs_origin))
        given, slash, rest = self.path.removeprefix("/").partition("?")[0].partition("/")
        if is_ours and _is_same(given, self.server.token) and slash:
            return rest
        code = next((code for code in self.server.unused_codes if _is_same(given, code)), None)
        if is_ours and (code or _is_same(given, self.server.token)):
            self.server.unused_codes = [each for each in self.server.unused_codes if each != code]
            self._reply(HTTPStatus.SEE_OTHER, b"", Location=f"/{self.server.token}/")
        else:
            self._reply(HTTPStatus.FORBIDDEN, b"Open the link that `kvstore-cli dashboard` printed.\n")
        return None

    def do_GET(self) -> None:
        if (path := self._admit(needs_origin=False)) is None:
            return
        name = path or "index.html"
        media_type = _MEDIA_TYPES.get(name.rpartition(".")[2])
        if name not in _FILES or media_type is None:
            self._reply(HTTPStatus.NOT_FOUND, b"There is no such page.\n")
            return
        self._reply(HTTPStatus.OK, _FILES[name].read_bytes(), media_type)

    def _read_request(self) -> dict[str, Any]:
        with suppress(ValueError, RecursionError):
            size = int(self.headers.get("Content-Length", 0))
            if 0 <= size <= _MAX_REQUEST_BYTES and isinstance(request := json.loads(self.rfile.read(size)), dict):
                return request
        raise InvalidInput("the request must be a JSON object of at most 64 KiB")

    def do_POST(self) -> None:
        if (path := self._admit(needs_origin=True)) is None:
            return
        try:
            if path not in CALLS:
                raise InvalidInput("there is no such call")
            status, reply = HTTPStatus.OK, CALLS[path](self.server.client, self._read_request())
        except Unavailable as error:
            status, reply = HTTPStatus.SERVICE_UNAVAILABLE, {"error": str(error)}
        except (KVStoreError, UnicodeError) as error:
            status, reply = HTTPStatus.BAD_REQUEST, {"error": str(error)}
        self._reply(status, json.dumps(reply).encode(), "application/json")
