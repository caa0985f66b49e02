"""The model's thread of a server: it swaps models, has requests tokenized, and steps the scheduler."""

import functools
import logging
import time
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import Unavailable
from kvstore_client.caching.live import LiveCaches
from kvstore_client.caching.parking import POLL_SECONDS
from kvstore_client.ranks import Ranks
from kvstore_client.runtime import progress
from kvstore_client.runtime.ahead import IdleWorker, Preparation
from kvstore_client.runtime.inbox import STOPPING, Inbox, Request
from kvstore_client.runtime.scheduler import Limits, Scheduler
from kvstore_client.runtime.sequence import Sequence, Stage

log = logging.getLogger("kvstore_client")

_IDLE_SECONDS = 0.1
_RANKS_POLL_SECONDS = 0.001  # Rank 0 is not woken when another rank's work is done.
# Ranks must stop their work to look into the inbox, so while they only decode they do that now and then.
_STEPS_BETWEEN_RANKS_INBOX = 8


class Engine(Protocol):
    """Loads models, and turns requests into sequences for the one that is loaded."""

    def load(self, model: Hashable) -> None:
        """Frees the model that is loaded, and loads this one."""

    def name_of(self, model: Hashable) -> str:
        """Returns what a model is called, on any thread."""

    def prepare(self, request: Request) -> Callable[[], Sequence | None]:
        """Renders and tokenizes a request, on any thread. The model's thread calls the result, for what is to run."""

    def refuse(self, request: Request, error: Exception) -> None:
        """Tells a request that it could not be started, or was ended by a stop."""

    def next_job_ahead(self) -> Preparation | None:
        """Returns what is worth doing while no request is there."""


class ServingLoop:
    """Runs requests from an inbox, at most `max_requests` at a time, until it is told to stop."""

    def __init__(
        self, engine: Engine, inbox: Inbox, live: LiveCaches, limits: Limits, max_requests: int, ranks: Ranks
    ) -> None:
        self._engine, self._inbox, self._live, self._max_requests, self._ranks = (
            engine,
            inbox,
            live,
            max_requests,
            ranks,
        )
        # Each request has one piece of work at a time, and that of a cancelled one may run on.
        self._threads = ThreadPoolExecutor(2 * max_requests, "kvstore-parked")
        self._scheduler = Scheduler(live, limits, ranks, self._threads, inbox.wake)
        self._idle_worker = IdleWorker(self._scheduler, engine.next_job_ahead)
        self._model: Hashable | None = None
        self._queued: deque[Request] = deque()
        self._tokenizing: dict[Request, Future[Callable[[], Sequence | None]]] = {}
        self._running: dict[Request, Sequence] = {}

    def load(self, model: Hashable) -> None:
        """Swaps the model, once the daemon has been offered the old one's live caches."""
        self._model = None
        self._idle_worker.let_go_of_model()
        self._live.save_again()
        self._live.trim_to(n_sequences=0)
        self._engine.load(model)
        self._model = model

    def run(self) -> None:
        """Returns when the inbox says so, with all that was computed on its way to the daemon."""
        num_steps = 0
        while self._skips_inbox(num_steps := num_steps + 1) or self._read_inbox():
            self._tokenize_queued()
            self._add_tokenized()
            self._idle_worker.before_step(is_idle=not (self._queued or self._tokenizing or self._running))
            self._scheduler.step()
            self._running = {request: seq for request, seq in self._running.items() if seq.stage != Stage.ENDED}
        running = list(self._running.values())
        self.refuse_all()
        self._scheduler.cancel(running)
        self._idle_worker.cancel()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def refuse_all(self) -> None:
        """Tells every request, and any that comes later, that the server is stopping."""
        for request in [*self._inbox.close(), *self._queued, *self._tokenizing, *self._running]:
            self._engine.refuse(request, Unavailable(STOPPING))
        self._queued, self._tokenizing, self._running = deque(), {}, {}

    @property
    def model_name(self) -> str:
        """The name of the model that is loaded; empty if none is."""
        model = self._model
        return "" if model is None else self._engine.name_of(model)

    def describe_requests(self) -> list[pb.RunningRequest]:
        """Returns where each request stands, oldest first, and then any work ahead. Any thread may call it."""
        # A request enters its next place before it leaves the last, so copies taken in this order miss none.
        inbox, queued = self._inbox.peek(), self._queued.copy()
        tokenizing, running, loaded = self._tokenizing.copy(), self._running.copy(), self._model
        is_full, awaits_swap, rows = len(tokenizing) + len(running) >= self._max_requests, False, []
        for request in sorted({*inbox.requests, *queued, *tokenizing, *running}, key=lambda each: each.number):
            seq = running.get(request)
            # A step goes on to its end, though its client has gone.
            if (seq and seq.stage == Stage.ENDED) or (
                request.number in inbox.cancelled and not (seq and seq.is_in_step)
            ):
                continue
            row = progress.describe(seq) if seq else pb.RunningRequest(state=pb.RunningRequest.QUEUED)
            if seq is None and request in tokenizing:
                if not tokenizing[request].done():
                    row.state = pb.RunningRequest.TOKENIZING
            elif seq is None:
                awaits_swap |= request.model != loaded
                if loaded is None:
                    row.state = pb.RunningRequest.LOADING
                elif awaits_swap:
                    row.state = pb.RunningRequest.SWAP
                elif is_full:
                    row.state = pb.RunningRequest.SLOT
            row.model, row.seconds = self._engine.name_of(request.model), time.monotonic() - request.arrived_at
            rows.append(row)
        if (job := self._idle_worker.seq) and job.stage != Stage.ENDED:
            rows.append(progress.describe(job))
            rows[-1].model = self.model_name
        return rows

    def _skips_inbox(self, num_steps: int) -> bool:
        only_decodes = bool(self._running) and all(seq.stage == Stage.DECODING for seq in self._running.values())
        return self._ranks.size > 1 and only_decodes and num_steps % _STEPS_BETWEEN_RANKS_INBOX > 0

    def _read_inbox(self) -> bool:
        """Takes in new and cancelled requests, and returns whether to go on."""
        if self._scheduler.can_compute or (self._queued and not (self._running or self._tokenizing)):
            timeout = 0.0
        elif self._running or self._tokenizing or self._idle_worker.has_job:
            timeout = POLL_SECONDS if self._ranks.size == 1 else _RANKS_POLL_SECONDS
        else:
            timeout = _IDLE_SECONDS
        requests, cancelled, stop = self._inbox.receive(timeout)
        self._queued += requests
        if cancelled:
            self._queued = deque(request for request in self._queued if request.number not in cancelled)
            for request in [each for each in self._tokenizing if each.number in cancelled]:
                self._tokenizing.pop(request).cancel()
            self._scheduler.cancel(
                [self._running.pop(each) for each in list(self._running) if each.number in cancelled]
            )
        return not stop

    def _tokenize_queued(self) -> None:
        while self._queued and len(self._running) + len(self._tokenizing) < self._max_requests:
            if self._queued[0].model != self._model and (self._running or self._tokenizing):
                return  # It needs a swap. Later requests stay behind it, or it might wait for ever.
            request = self._queued[0]
            try:
                if request.model != self._model:
                    self.load(request.model)
            except Exception as error:
                log.warning("%s", error)
                self._engine.refuse(request, error)
            else:
                self._tokenizing[request] = self._scheduler.submit(functools.partial(self._engine.prepare, request))
            self._queued.popleft()
        self._scheduler.await_quick_work()

    def _add_tokenized(self) -> None:
        for request, work in list(self._tokenizing.items()):
            if not self._ranks.all(work.done()):
                continue
            try:
                if seq := work.result()():
                    self._idle_worker.give_way()
                    self._scheduler.add(seq)
                    self._running[request] = seq
            except Exception as error:  # Templates and image decoders raise what they like.
                self._engine.refuse(request, error)
            del self._tokenizing[request]
