"""Runs a request for as long as its client stays, and sends the reply."""

import asyncio
import time
from contextlib import aclosing

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvstore_client.api.errors import as_request_error, error_response
from kvstore_client.api.reply import Reply, to_json
from kvstore_client.api.service import Service
from kvstore_client.chat.events import ErrorKind, Finished, RequestError

_POLL_SECONDS = 0.25
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


async def _hangs_up(receive: Receive) -> bool:
    """Waits a moment for the client to hang up.

    uvicorn stops reading a connection at any byte after the body, such as a stray CRLF, and so misses its end.
    Each new call of `receive` makes it read again.
    """
    try:
        async with asyncio.timeout(_POLL_SECONDS):
            return bool((await receive())["type"] == "http.disconnect")
    except TimeoutError:
        return False


class _Stream:
    """Sends server-sent events. The status waits for the first, so that an early error can have its own."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.has_started = False
        self.last_event_at = time.monotonic()

    async def write(self, text: str, is_last: bool = False) -> None:
        if not self.has_started:
            self.has_started = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        if "data:" in text:
            self.last_event_at = time.monotonic()
        await self._send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})


class ReplyResponse(Response):
    """Generates a reply and sends it, streamed or whole. A client that hangs up cancels it."""

    def __init__(self, service: Service, reply: Reply, keepalive_seconds: float) -> None:
        super().__init__()
        self._service, self._reply, self._keepalive_seconds = service, reply, keepalive_seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream = _Stream(send)
        generating = asyncio.create_task(self._generate(stream))
        watching = asyncio.create_task(self._watch(receive, stream))
        try:
            await asyncio.wait((generating, watching), return_when=asyncio.FIRST_COMPLETED)
        finally:
            watching.cancel()
            generating.cancel()
            await asyncio.gather(generating, watching, return_exceptions=True)
        if generating.cancelled():
            watching.result()  # It has seen the client leave, or else it raises.
            return
        try:
            finished, last_events = generating.result()
        except Exception as cause:
            error = as_request_error(cause)
            if stream.has_started or self._reply.streams_error(error):
                await stream.write(self._reply.fail(error), is_last=True)
            else:
                await error_response(error, scope["path"])(scope, receive, send)
            return
        if self._reply.request.is_streamed:
            await stream.write(last_events, is_last=True)
        else:
            await Response(to_json(self._reply.body(finished)), media_type="application/json")(scope, receive, send)

    async def _generate(self, stream: _Stream) -> tuple[Finished, str]:
        """Streams all but the last events, which it returns."""
        reply = self._reply
        async with aclosing(self._service.generate(reply.request)) as batches:
            async for batch in batches:
                text = reply.add(batch)
                if reply.finished:
                    return reply.finished, text
                if text:
                    await stream.write(text)
        raise RequestError(ErrorKind.INTERNAL, "the reply ended before it was finished")

    async def _watch(self, receive: Receive, stream: _Stream) -> None:
        """Returns when the client hangs up, and until then keeps a silent stream alive."""
        reply = self._reply
        while not await _hangs_up(receive):
            is_due = 0 < self._keepalive_seconds <= time.monotonic() - stream.last_event_at
            if is_due and reply.request.is_streamed and not reply.finished:
                await stream.write(reply.keepalive())
