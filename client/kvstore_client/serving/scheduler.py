"""The generation loop.

A request is queued, then waits for whatever it can reuse, prefills, decodes and ends. Each round of the loop
takes in the news, admits what may start, prefills one step's worth of tokens, and decodes one step of every
reply. So a stream never waits for more than one prefill step.

Under a distributed launch every rank runs this loop, and must take the same turns. Nothing here may depend on
one rank's clock, memory or daemon unless it goes through `Ranks`.
"""

import logging
import time
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from http import HTTPStatus

import mlx.core as mx

from kvstore.wire.errors import InvalidInput
from kvstore_client.generation.claim import Claim
from kvstore_client.generation.conversation import Conversation
from kvstore_client.generation.live import LiveCaches, best_source
from kvstore_client.generation.resuming import resume
from kvstore_client.generation.sampling import Token
from kvstore_client.generation.stops import TOKENS_WORTH_A_BRANCH
from kvstore_client.generation.turn import Runner, Turn
from kvstore_client.ranks import Ranks
from kvstore_client.serving.decoder import Decoder, Lost, Seat
from kvstore_client.serving.jobs import Job
from kvstore_client.serving.requests import End, Engine, Failure, Inbox, Progress, Request
from kvstore_client.store import ModelStore

log = logging.getLogger("kvstore_client")

_IDLE_SECONDS = 0.1
_SAVE_POLL_SECONDS = 0.001
# Ranks must stop their work to exchange news, so while they only decode they do that now and then.
_ROUNDS_BETWEEN_NEWS = 8


@dataclass(frozen=True)
class Limits:
    step_size: int
    prefills: int
    """Prompts that take turns at prefilling."""
    requests: int
    """Requests that prefill or decode at one time."""


class Scheduler:
    """It runs on one thread, which alone touches the model. An error fails the request that met it, and no other."""

    def __init__(self, engine: Engine, inbox: Inbox, live: LiveCaches, limits: Limits, ranks: Ranks) -> None:
        self._engine, self._inbox, self._live, self._limits, self._ranks = engine, inbox, live, limits, ranks
        self._model: Hashable | None = None
        self._store: ModelStore | None = None
        self._queued: deque[Request] = deque()
        self._waiting: list[Job] = []
        self._prefilling: deque[Job] = deque()
        self._decoding: dict[Turn, Job] = {}
        self._decoder = Decoder()

    def load(self, model: Hashable) -> ModelStore:
        self._model = self._store = None
        self._live.save_again()
        self._live.trim_to(n_sequences=0)
        self._store = self._engine.load(model)
        self._model = model
        return self._store

    def run(self) -> None:
        """Returns when the inbox says so, with all that was computed on its way to the daemon."""
        rounds = 0
        while True:
            rounds += 1
            only_decodes = bool(self._decoding) and not (self._prefilling or self._waiting)
            skips_news = self._ranks.size > 1 and only_decodes and rounds % _ROUNDS_BETWEEN_NEWS
            if not skips_news and not self._take_news():
                break
            self._admit()
            self._prefill()
            self._start_waiting()  # A follower copies from its leader now, before that may move into a batch.
            self._decode()
        stopping = Failure(HTTPStatus.SERVICE_UNAVAILABLE, "the server is stopping")
        for request in [*self._queued, *(job.request for job in self._jobs())]:
            request.send(stopping)
        self._cancel({job.request.number for job in self._jobs()})

    def _jobs(self) -> list[Job]:
        return [*self._waiting, *self._prefilling, *self._decoding.values()]

    def _running(self) -> list[Conversation]:
        return [job.turn.conversation for job in self._jobs() if job.turn]

    def _take_news(self) -> bool:
        """Whether to go on."""
        if self._prefilling or self._decoding:
            timeout = 0.0
        else:
            timeout = _SAVE_POLL_SECONDS if self._waiting or self._queued else _IDLE_SECONDS
        news = self._inbox.receive(timeout)
        self._queued += news.requests
        if news.cancelled:
            self._cancel(news.cancelled)
        return not news.stop

    # ---- Admission ----

    def _start_waiting(self) -> None:
        for job in list(self._waiting):
            self._try_to_start(job)

    def _admit(self) -> None:
        while self._queued and len(self._jobs()) < self._limits.requests:
            if self._queued[0].model != self._model and self._jobs():
                return  # It needs a swap. Later requests stay behind it, or it might wait for ever.
            if job := self._prepare(self._queued.popleft()):
                self._waiting.append(job)
                self._try_to_start(job)

    def _prepare(self, request: Request) -> Job | None:
        try:
            store = self._store if self._store and request.model == self._model else self.load(request.model)
        except Exception as error:
            log.warning("%s", error)
            request.send(Failure.of(HTTPStatus.NOT_FOUND, error))
            return None
        try:
            scope = store.with_salt(request.salt).scope
            task = self._engine.prepare(request)
        except Exception as error:  # Templates and image decoders raise what they like.
            request.send(Failure.of(HTTPStatus.BAD_REQUEST, error))
            return None
        return Job(request, task, scope, task.prompt)

    def _try_to_start(self, job: Job) -> None:
        try:
            may_start = len(self._prefilling) < self._limits.prefills and not self._follows(job)
            if not may_start:
                job.end_claim()  # Nobody polls it meanwhile, and it must not be granted and then lie idle.
            elif self._saves_are_in(job) and not self._waits_for_another_worker(job):
                self._start(job)
        except Exception as error:
            self._fail(job, error)

    def _follows(self, job: Job) -> bool:
        """Whether another job is computing a part of this one's prompt that cannot be had any sooner."""
        leader = job.leader
        if leader and leader.turn and leader in self._prefilling and leader.turn.length < job.shared:
            return True
        job.leader, ids = None, job.prompt.ids
        leader = max(self._prefilling, key=job.shared_ahead_of, default=None)
        shared = job.shared_ahead_of(leader) if leader else 0
        if not (leader and leader.turn and shared):
            return False
        stored = job.scope.lookup(job.scope.query(ids, len(ids) - 1)).longest
        if self._ranks.least(max(stored, self._reach(job))) + TOKENS_WORTH_A_BRANCH > shared:
            return False
        job.leader, job.shared, job.save_deadline = leader, shared, None
        leader.turn.stop_for_another(shared)
        return True

    def _reach(self, job: Job) -> int:
        source = best_source([*self._live.idle(), *self._running()], job.scope, job.prompt.ids)
        return source.reach(job.prompt.ids) if source else 0

    def _saves_are_in(self, job: Job) -> bool:
        """The job may hit an earlier save, or take over the buffers that it reads. Other jobs go on meanwhile."""
        if job.shared and self._ranks.all(self._reach(job) >= job.shared):
            return True  # It takes what it waited for straight from its leader.
        if job.save_deadline is None:
            saver = job.scope.link.saver
            job.awaited_save, job.save_deadline = saver.latest, time.monotonic() + saver.patience
        is_done = job.awaited_save is None or job.awaited_save.done()
        return self._ranks.all(is_done or time.monotonic() > job.save_deadline)

    def _runner(self) -> Runner:
        assert self._store
        return Runner(self._store.identity.model, self._store.settings, self._limits.step_size)

    def _waits_for_another_worker(self, job: Job) -> bool:
        ids, reported = job.prompt.ids, job.claim.progress if job.claim else None
        job.claim = job.claim or Claim(job.scope, ids[:-1], self._live.shared_with(job.scope, ids, self._running()))
        if not job.claim.must_wait(lambda: self._runner().measure_speed(job.scope)):
            return False
        if job.claim.progress != reported:
            job.request.send(Progress(job.claim.progress, len(ids)))
        return True

    def _start(self, job: Job) -> None:
        assert job.claim
        runner = self._runner()
        conversation, start = resume(
            self._live,
            job.scope,
            job.prompt.ids,
            lambda: runner.settings.new_cache(runner.model),
            running=self._running(),
            hit_log_level=logging.INFO,
        )
        job.turn = Turn(runner, job.prompt, conversation, start.matched, job.task.sampler, job.claim)
        job.leader = None
        self._waiting.remove(job)
        self._prefilling.append(job)
        if not job.was_restarted:
            job.task.reply.begin(start.length)
        self._fit_live_caches()

    def _fit_live_caches(self) -> None:
        """A bound that the user gave covers the running requests too, as in mlx-lm."""
        if self._live.max_bytes is not None:
            running = sum(conversation.nbytes for conversation in self._running()) + self._decoder.batch_bytes
            self._live.trim_to(n_bytes=self._live.max_bytes - running)

    # ---- Steps ----

    def _prefill(self) -> None:
        """The prompts take turns. Short steps share a round, so that prompts that came together join one batch."""
        budget = self._limits.step_size
        while self._prefilling:
            job = self._prefilling[0]
            assert job.turn
            turn = job.turn
            if not turn.is_prefilled:
                budget -= turn.next_step_size
                if budget < 0:
                    return
                try:
                    turn.prefill_step(may_wait=not self._decoding)
                except Exception as error:
                    self._fail(job, error)
                    continue
                job.request.send(Progress(turn.length, len(job.prompt.ids)))
                for follower in self._waiting:
                    if follower.leader is job:
                        follower.request.send(Progress(min(turn.length, follower.shared), len(follower.prompt.ids)))
            self._prefilling.popleft()
            if turn.is_prefilled:
                self._decoding[turn] = job
                seat = Seat(job.tokens_left, job.task.num_draft_tokens, job.request.is_streamed, not job.was_restarted)
                self._decoder.add(turn, seat)
            else:
                self._prefilling.append(job)

    def _decode(self) -> None:
        if not self._decoding:
            return
        ended: dict[Turn, int] = {}
        for turn, outcome in self._decoder.step().items():
            job = self._decoding[turn]
            if isinstance(outcome, Lost):
                self._release(job)
                job.restart(outcome.sent)
                self._waiting.insert(0, job)
            elif isinstance(outcome, Exception):
                self._fail(job, outcome)
            else:
                try:
                    if (unread := self._deliver(job, outcome)) is not None:
                        ended[turn] = unread
                except Exception as error:
                    self._fail(job, error)
        self._decoder.remove(list(ended))
        for turn, unread in ended.items():
            self._finish(self._decoding[turn], unread)

    def _deliver(self, job: Job, tokens: list[Token]) -> int | None:
        """If the reply has ended, how many of the tokens were left over."""
        for count, token in enumerate(tokens, 1):
            if job.task.reply.add(token):
                job.request.send(End())
                return len(tokens) - count
        return None

    # ---- Endings ----

    def _release(self, job: Job) -> None:
        for stage in (self._waiting, self._prefilling):
            if job in stage:
                stage.remove(job)
        if job.turn:
            self._decoder.remove([job.turn])
            self._decoding.pop(job.turn, None)

    def _finish(self, job: Job, unread: int = 0, was_cancelled: bool = False) -> None:
        """Keeps and saves what the job has computed."""
        self._release(job)
        turn, job.turn, saving = job.turn, None, None
        try:
            if turn and turn.conversation.cache:
                saving = turn.finish(unread, keep_marks=was_cancelled)
                if len(turn.conversation.ids):
                    self._live.keep(turn.conversation)
                    self._fit_live_caches()
        except Exception:
            log.exception("a cache could not be kept")
        job.end_claim(saving)

    def _cancel(self, numbers: set[int]) -> None:
        self._queued = deque(request for request in self._queued if request.number not in numbers)
        jobs = [job for job in self._jobs() if job.request.number in numbers]
        self._decoder.remove([job.turn for job in jobs if job.turn])
        for job in jobs:
            self._finish(job, was_cancelled=True)

    def _fail(self, job: Job, error: Exception) -> None:
        is_the_callers = isinstance(error, InvalidInput)
        log.error("a request failed: %s", error, exc_info=None if is_the_callers else error)
        status = HTTPStatus.BAD_REQUEST if is_the_callers else HTTPStatus.INTERNAL_SERVER_ERROR
        job.request.send(Failure.of(status, error))
        error.__traceback__ = None  # Its frames would keep the cache and the model alive.
        self._release(job)
        turn, job.turn = job.turn, None
        job.end_claim(turn.abandon() if turn else None)
        mx.clear_cache()
