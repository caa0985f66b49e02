"""A worker's claim on a long prompt, so that workers that share it compute it once."""

import os
import secrets
import threading
import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import Unavailable
from kvstore_client.caching.parking import POLL_SECONDS, Parkable, Pause, WaitingFor, off_thread
from kvstore_client.caching.scope import Scope
from kvstore_client.results import Saved
from kvstore_client.tokens import Tokens
from kvstore_client.transport.link import Link

TOKENS_WORTH_A_CLAIM = 512
_SECONDS_BEFORE_MEASURING = 2.0
_MACHINE = secrets.token_hex(8)
_open: set["Claim"] = set()
"""Keeps open claims from the garbage collector, which may run while the locks that ending a call needs are held."""


def _call(link: Link, request: pb.ClaimRequest) -> Generator[pb.ClaimResponse, pb.ClaimRequest, None]:
    """Yields the answer to each request that is sent in."""
    with link.claim() as exchange:
        while True:
            exchange.send([request])
            response = exchange.receive(len(request.tokens))
            if response is None:
                return
            request = yield response


class Claim:
    """Waits for another worker that is computing a prompt's prefix, and then reports this one's steps to others.

    Without a daemon nobody waits. `_lock` is held during each exchange, and any thread may `close`.
    """

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._lock = threading.Lock()
        self._call: Generator[pb.ClaimResponse, pb.ClaimRequest, None] | None = None
        self._answer = pb.ClaimResponse()
        self._is_closed = False

    @property
    def is_open(self) -> bool:
        return self._call is not None and not self._is_closed

    @property
    def wanted_checkpoints(self) -> list[int]:
        """The lengths at which other workers' prompts part from this one, as of the last answer."""
        return list(self._answer.stops)

    def acquire(
        self, ids: Tokens, computed: int, on_progress: Callable[[int], None], measure_speed: Callable[[], None]
    ) -> Parkable[None]:
        """Parks until this worker may compute `ids`, of which it has the first `computed`.

        The daemon bounds the wait by this worker's own speed, so that is measured if it is not known.
        """
        scope, opened_at = self._scope, time.monotonic()
        # Ranks would have to agree on each answer, and each has a model id of its own.
        if len(ids) - computed < TOKENS_WORTH_A_CLAIM or scope.ranks.size > 1:
            return
        worker = f"{_MACHINE} {os.getpid()} {threading.get_ident()}".encode()
        first = pb.ClaimRequest(model=scope.model, tokens=ids.tobytes(), worker=worker, computed=computed)
        self._call = _call(scope.link, first)
        _open.add(self)
        yield from self._ask(None)
        speeds, reported = scope.link.prefill_speeds, None
        while self._answer.wait:
            if self._answer.progress != reported:
                on_progress(reported := self._answer.progress)
            ask_at = time.monotonic() + POLL_SECONDS
            while time.monotonic() < ask_at:
                yield Pause(WaitingFor.CLAIM)
            if scope.model.id not in speeds and ask_at > opened_at + _SECONDS_BEFORE_MEASURING:
                measure_speed()
            yield from self._ask(pb.ClaimRequest(tokens_per_second=speeds.get(scope.model.id, 0)))

    def report(self, computed: int, saved: int, earliest: int, planned: Iterable[int]) -> Parkable[None]:
        """Tells the daemon how far the prefill is, and the `earliest` length that can still get a checkpoint."""
        yield from self._ask(pb.ClaimRequest(computed=computed, saved=saved, earliest_stop=earliest, planned=planned))

    def _ask(self, request: pb.ClaimRequest | None) -> Parkable[None]:
        self._answer = pb.ClaimResponse()
        if self.is_open:
            self._answer = yield from off_thread(WaitingFor.CLAIM, lambda: self._exchange(request))

    def _exchange(self, request: pb.ClaimRequest | None) -> pb.ClaimResponse:
        answer = pb.ClaimResponse()
        with self._lock:
            try:
                if self._call:
                    answer = next(self._call) if request is None else self._call.send(request)
            except (Unavailable, StopIteration):
                self._is_closed = True
        if self._is_closed:
            self.close()
        return answer

    def close(self) -> None:
        """Gives the claim up, without blocking: an exchange that is under way ends the call when it returns."""
        self._is_closed = True
        if self._lock.acquire(blocking=False):
            call, self._call = self._call, None
            self._lock.release()
            _open.discard(self)
            if call:
                call.close()

    def close_after(self, saving: Future[Saved] | None) -> None:
        """Gives the claim up once the daemon has what the other workers are waiting for."""
        if saving:
            saving.add_done_callback(lambda _: self.close())
        else:
            self.close()
