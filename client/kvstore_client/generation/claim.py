"""A worker's claim on a long prompt, so that workers that share it compute it once."""

import os
import secrets
import threading
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import Unavailable
from kvstore_client.results import Saved
from kvstore_client.scope import Scope
from kvstore_client.tokens import Tokens
from kvstore_client.transport.link import Link

TOKENS_WORTH_A_CLAIM = 512
POLL_SECONDS = 0.02
_SECONDS_BEFORE_MEASURING = 2.0
_MACHINE = secrets.token_hex(8)


def _call(link: Link, request: pb.ClaimRequest) -> Generator[pb.ClaimResponse, pb.ClaimRequest, None]:
    """Gives the answer to each request that is sent in."""
    with link.claim() as exchange:
        while True:
            exchange.send([request])
            response = exchange.receive(len(request.tokens))
            if response is None:
                return
            request = yield response


class Claim:
    """It asks `must_wait` until that is False, and `report`s each step. Without a daemon nobody waits.

    `_lock` is there for `close`, which the saver's thread may call.
    """

    def __init__(self, scope: Scope, ids: Tokens, computed: int) -> None:
        """`ids` are those that the prefill will end with, and the worker already has the rows of some."""
        self._scope = scope
        self._lock = threading.Lock()
        self._call: Generator[pb.ClaimResponse, pb.ClaimRequest, None] | None = None
        self._answer = pb.ClaimResponse()
        self._opened_at = self._asked_at = time.monotonic()
        # Ranks would have to agree on each answer, and each has a model id of its own.
        if len(ids) - computed >= TOKENS_WORTH_A_CLAIM and scope.ranks.size == 1:
            worker = f"{_MACHINE} {os.getpid()} {threading.get_ident()}".encode()
            self._call = _call(
                scope.link, pb.ClaimRequest(model=scope.model, tokens=ids.tobytes(), worker=worker, computed=computed)
            )
            self._ask(None)

    def _ask(self, request: pb.ClaimRequest | None) -> None:
        with self._lock:
            self._answer, self._asked_at = pb.ClaimResponse(), time.monotonic()
            try:
                if self._call:
                    self._answer = next(self._call) if request is None else self._call.send(request)
            except (Unavailable, StopIteration):
                self._call = None

    @property
    def progress(self) -> int:
        """How much of the prompt the worker that this one waits for has computed."""
        return self._answer.progress

    def must_wait(self, measure_speed: Callable[[], None]) -> bool:
        """It never blocks for long. The daemon bounds the wait by this worker's own speed, so that is measured."""
        speeds, now = self._scope.link.prefill_speeds, time.monotonic()
        if self._answer.wait and now >= self._asked_at + POLL_SECONDS:
            if self._scope.model.id not in speeds and now > self._opened_at + _SECONDS_BEFORE_MEASURING:
                measure_speed()
            self._ask(pb.ClaimRequest(tokens_per_second=speeds.get(self._scope.model.id, 0)))
        return self._answer.wait

    @property
    def stops(self) -> Sequence[int]:
        """The lengths at which other workers' prompts part from this one, as of the last answer."""
        return list(self._answer.stops)

    def report(self, computed: int, saved: int, earliest_stop: int, planned: Iterable[int]) -> None:
        self._ask(pb.ClaimRequest(computed=computed, saved=saved, earliest_stop=earliest_stop, planned=planned))

    def close(self) -> None:
        with self._lock:
            call, self._call = self._call, None
        if call:
            call.close()

    def close_after(self, saving: Future[Saved] | None) -> None:
        if saving:
            saving.add_done_callback(lambda _: self.close())
        else:
            self.close()
