"""Stands between an agent and a server, and notes each request for a reply."""

import select
import socket
import socketserver
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.client import parse_headers

_ASKS_FOR_A_REPLY = (b"/messages", b"/responses", b"/chat/completions")


@dataclass
class Exchange:
    body: bytes
    started: float = field(default_factory=time.time)
    ended: float | None = None
    response: bytearray = field(default_factory=bytearray)

    @property
    def has_overflowed(self):
        return b"prompt is too long" in self.response


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        """Passes on one request, and ends the connection with its response. A hang-up is passed on too."""
        if not (first_line := self.rfile.readline()):
            return
        self.server.on_request()
        headers = parse_headers(self.rfile)
        exchange = Exchange(self.rfile.read(int(headers.get("Content-Length", 0))))
        if first_line.split()[1].partition(b"?")[0].endswith(_ASKS_FOR_A_REPLY):
            self.server.exchanges.append(exchange)
        del headers["Connection"]
        head = "".join(f"{name}: {value}\r\n" for name, value in [*headers.items(), ("Connection", "close")])
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", self.server.target_port)) as server:
            server.sendall(first_line + head.encode("latin-1") + b"\r\n" + exchange.body)
            while server in select.select([server, self.request], [], [])[0] and (data := server.recv(1 << 16)):
                exchange.response += data
                self.request.sendall(data)
        exchange.ended = time.time()


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, target_port, on_request):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port, self.target_port, self.exchanges = self.server_address[1], target_port, []
        self.on_request = on_request
        threading.Thread(target=self.serve_forever, daemon=True).start()
