"""Chooses what to work ahead on: predicted prompts, the latest stored conversation, and what an upgrade outdated."""

import functools
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import numpy as np

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import KVStoreError
from kvstore_client import tokenizing
from kvstore_client.api.backend.clients import Clients, Habits, gist
from kvstore_client.api.backend.jobs import Job, Restore, Turn
from kvstore_client.api.backend.outdated import Recompute
from kvstore_client.caching.conversation import Conversation
from kvstore_client.caching.held import HeldTokens
from kvstore_client.caching.live import LiveCaches
from kvstore_client.caching.planning import TOKENS_WORTH_A_BRANCH, Prompt
from kvstore_client.caching.resuming import Reuse
from kvstore_client.caching.scope import Scope
from kvstore_client.chat import events
from kvstore_client.chat.messages import media_of
from kvstore_client.chat.predicting import Prediction
from kvstore_client.chat.request import ChatRequest, Message
from kvstore_client.runtime.ahead import Preparation
from kvstore_client.runtime.sequence import Ahead, Sequence
from kvstore_client.tokens import Tokens, common_length
from kvstore_client.transport.evictions import now

_MOST_TURNS = 8
_MOST_SALTS = 256
_TOKENS_WORTH_A_MISS = 128
"""A healthy tool loop may come back before its call has been computed as the template lays it out."""


class ServedModel(Protocol):
    """Gives work ahead what it needs of the model that is loaded."""

    def scope(self, salt: str | None) -> Scope:
        """Returns what the daemon holds of the model under a salt."""

    def predict(self, request: ChatRequest, reply: Message | None) -> Prediction:
        """Predicts the prompt that follows a reply, on any thread."""

    def rehearse(self, salt: str | None, ids: Tokens) -> None:
        """Does what is slow about a first request, for one that goes on from these tokens. Any thread may call it."""

    def next_outdated(self, job: Recompute) -> tuple[Prompt, Ahead] | None:
        """Returns the next prompt that a job is to compute again, on any thread."""

    def sequence_ahead(self, prompt: Prompt, ahead: Ahead, job: Job) -> Sequence:
        """Returns a sequence for a job."""


class WorkAhead:
    """Chooses the next job for an idle model, the latest turn's first. Only the model's thread calls it."""

    def __init__(self, model: ServedModel, live: LiveCaches, default_salt: str | None) -> None:
        self._model, self._live, self._clients = model, live, Clients()
        self._turns: deque[Turn] = deque(maxlen=_MOST_TURNS)
        self._restores: dict[str | None, Job] = {default_salt: Restore(default_salt)}
        self._recomputes = [Recompute(default_salt)]
        self._evictions = model.scope(default_salt).link.evictions
        self._has_news_of_evictions = False
        self._evictions.listen(self._note_eviction)

    # ---- Evictions ----

    def _note_eviction(self) -> None:
        self._has_news_of_evictions = True  # Any thread may call this.

    def _drop_evicted_turns(self) -> None:
        if self._has_news_of_evictions:
            self._has_news_of_evictions = False
            for turn in [each for each in self._turns if each.is_evicted]:
                self._turns.remove(turn)
                tokenizing.forget()  # Its prediction may have been tokenized since the eviction.

    # ---- Requests ----

    def note_request(
        self, request: ChatRequest, ids: Tokens, reuse: Reuse, heard: list[events.Event], held: HeldTokens
    ) -> None:
        """Settles the turns that a request follows, and notes its own. `heard` is to get its reply's events."""
        self._drop_evicted_turns()
        turns = [each for each in self._turns if each.salt == request.salt]
        if not reuse.reason.is_miss:
            self._report_unfinished(turns, ids, reuse.length, held.scope)
        for turn in turns:
            came_true, is_followed = self._count_use(turn, ids, reuse.length), turn.is_followed_by(request)
            if is_followed:
                self._learn(turn, request)
            if came_true or is_followed:
                self._turns.remove(turn)
        if any(not each.is_transient for each in request.messages) and not request.continues_last_message:
            self._turns.append(Turn.of_request(request, heard, held))
            self._has_news_of_evictions |= self._evictions.any_since(request.begun_at)
        # Salts are stored only as digests, so a tenant's latest conversation waits for a request that brings its salt.
        if request.salt not in self._restores and len(self._restores) < _MOST_SALTS:
            self._restores[request.salt] = Restore(request.salt)
            self._recomputes.append(Recompute(request.salt))

    def _habits(self, turn: Turn) -> Habits:
        return self._clients.habits(turn.client, turn.reply)

    def _report_unfinished(self, turns: list[Turn], ids: Tokens, reused: int, scope: Scope) -> None:
        """Reports the rest of a job that a prompt takes over. The daemon would take those tokens for new ones."""
        begun = (each.predicted_ids for each in turns if each.is_pending and each.computed)
        lost = max((common_length(each, ids) for each in begun if each is not None), default=0) - reused
        if lost >= _TOKENS_WORTH_A_MISS:
            scope.link.reporter.note_not_ready(scope.model, len(ids), reused, lost)

    def _count_use(self, turn: Turn, ids: Tokens, reused: int) -> bool:
        """Reports the tokens computed ahead that a prompt has reused. Returns whether the prediction came true."""
        if (predicted := turn.predicted_ids) is None:
            return False
        known, shared = common_length(predicted, turn.ids), common_length(predicted, ids)
        if used := turn.use(min(shared, reused)):
            scope = self._model.scope(turn.salt)
            scope.link.reporter.note_work_ahead(scope.model, used=used)
        came_true = shared - known >= (len(predicted) - known) / 2
        if came_true:
            self._habits(turn).num_unused = 0
        return came_true

    def _learn(self, turn: Turn, request: ChatRequest) -> None:
        returned = turn.reply_in(request)
        if returned and (reply := turn.reply) and reply.reasoning and gist(returned) == gist(reply):
            self._habits(turn).returns_reasoning = bool(returned.reasoning)

    # ---- Jobs ----

    def next_job(self) -> Preparation | None:
        """Returns the preparation of the job that is likeliest to be needed next."""
        self._drop_evicted_turns()
        if turn := next((each for each in reversed(self._turns) if each.is_due), None):
            return functools.partial(self._prepare_prediction, turn, self._predictor(turn))
        restore = next((job for job in reversed(self._restores.values()) if job.is_pending), None)
        if restore:
            return functools.partial(self._prepare_restore, restore)
        recompute = next((job for job in self._recomputes if job.is_pending), None)
        return functools.partial(self._prepare_recompute, recompute) if recompute else None

    def leave_to_next_server(self) -> None:
        """Gives the daemon the prediction of the longest conversation that has work left, since users quit at once."""
        turn = max((each for each in self._turns if each.is_due), key=lambda each: len(each.ids), default=None)
        if turn is None or self._habits(turn).rests or (turn.request and media_of(turn.request.messages)):
            return
        scope = self._model.scope(turn.salt)
        scope.link.saver.drain(scope.link.saver.patience)  # The daemon notes which conversation is the latest.
        self._evictions.refresh()
        version = self._evictions.version
        with suppress(Exception):  # Templates raise what they like, and the daemon may be away.
            prompt, length = self._predictor(turn)()
            if not turn.is_evicted:
                tokens = prompt.ids[:length].tobytes()
                scope.link.leave_prediction(
                    pb.LeavePredictionRequest(model=scope.model, tokens=tokens, evictions_version=version)
                )

    def _live_of(self, job: Job) -> list[Conversation]:
        return [each for each in self._live.idle() if each.scope.model.salt == (job.salt or "")]

    def _predictor(self, turn: Turn) -> Callable[[], Prediction]:
        """Returns a function that gives a turn's prediction, on any thread."""
        request, reply, prediction = turn.request, turn.reply, turn.prediction
        if prediction:
            return lambda: prediction
        assert request
        if reply:
            request, reply = self._habits(turn).as_returned(request, reply)
        return functools.partial(self._model.predict, request, reply)

    def _prepare_prediction(self, turn: Turn, predict: Callable[[], Prediction]) -> Callable[[], Sequence | None]:
        self._evictions.refresh()
        if turn.is_evicted:
            return functools.partial(turn.on_end, None)
        try:
            prediction = predict()
        except Exception as error:  # Templates and image decoders raise what they like.
            return functools.partial(turn.on_end, error.with_traceback(None))
        return functools.partial(self._start_prediction, turn, prediction)

    def _start_prediction(self, turn: Turn, prediction: Prediction) -> Sequence | None:
        prompt, length = prediction
        known, conversations = common_length(prompt.ids, turn.ids), self._live_of(turn)
        if length < max([known, *(each.reach(prompt.ids) for each in conversations)]) + TOKENS_WORTH_A_BRANCH:
            turn.on_end(None)
            return None
        if turn.prediction is None:
            turn.prediction, turn.predicted_ids, habits = prediction, prompt.ids[:length], self._habits(turn)
            if habits.rests:
                turn.on_end(None)
                return None
            habits.num_unused += 1
        # However much the template takes back, this is their next turn, and needs no second copy.
        for conversation in conversations:
            if common_length(conversation.ids, turn.ids) == len(turn.ids):
                conversation.kept_by_next_turn = known
        takes_over = any(each.is_continued_by(prompt.ids) and not each.saves.has_failed for each in conversations)
        if not takes_over and 0 < self._live.max_size <= len(self._live):  # It would push another conversation out.
            turn.on_end(None)
            return None
        return self._model.sequence_ahead(prompt, Ahead(length), turn)

    def _prepare_restore(self, job: Job) -> Callable[[], Sequence | None]:
        scope, latest, job.begun_at = self._model.scope(job.salt), pb.LatestResponse(), now()
        self._evictions.refresh()  # Or the first news of old evictions would undo the rehearsal.
        with suppress(KVStoreError):
            latest = scope.link.latest(scope.model)
        ids, predicted = np.frombuffer(latest.tokens, np.int64), np.frombuffer(latest.predicted, np.int64)
        with suppress(Exception):  # A request would meet the same error, and be told of it.
            self._model.rehearse(job.salt, predicted if len(predicted) else ids)
        return functools.partial(self._start_restore, job, ids, predicted)

    def _start_restore(self, job: Job, ids: Tokens, predicted: Tokens) -> Sequence | None:
        job.is_pending = False
        if len(predicted) >= common_length(ids, predicted) + TOKENS_WORTH_A_BRANCH:
            self._turns.append(Turn.of_earlier_server(job, HeldTokens(self._model.scope(job.salt), ids), predicted))
            return None
        is_live = any(2 * common_length(each.ids, ids) >= len(ids) for each in self._live_of(job))
        if not len(ids) or is_live or len(self._live) >= self._live.max_size:
            return None
        return self._model.sequence_ahead(Prompt(ids, ids, len(ids)), Ahead(len(ids), only_restores=True), job)

    def _prepare_recompute(self, job: Recompute) -> Callable[[], Sequence | None]:
        due, job.begun_at = None, now()
        with suppress(Exception):  # Templates raise what they like.
            due = self._model.next_outdated(job)
        return functools.partial(self._start_recompute, job, due)

    def _start_recompute(self, job: Recompute, due: tuple[Prompt, Ahead] | None) -> Sequence | None:
        job.is_pending = due is not None
        return self._model.sequence_ahead(*due, job) if due else None
