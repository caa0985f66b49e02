"""The one loop that runs models, for `serve`, `stream_generate`, `prefill` and `warm`.

Each `step` lets parked sequences go on, prefills one step's worth of tokens, and decodes one step of every reply.
So a stream never waits for more than one prefill step.

Under a distributed launch every rank runs it, and must take the same turns. Nothing here may depend on one rank's
clock, memory or daemon unless it goes through `Ranks`.
"""

import copy
import dataclasses
import logging
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future, wait
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.caching.lifecycle import CacheLifecycle
from kvstore_client.caching.live import LiveCaches
from kvstore_client.caching.parking import Task, run_blocking
from kvstore_client.ranks import Ranks
from kvstore_client.runtime.decoder import BatchFailure, Decoder
from kvstore_client.runtime.opening import Opener
from kvstore_client.runtime.prefill import catch_draft_up, next_step_end, plan_steps, prefill_step
from kvstore_client.runtime.sampling import Token
from kvstore_client.runtime.sequence import Sequence, Stage
from kvstore_client.runtime.speculation import take_back_to
from kvstore_client.tensors import device

log = logging.getLogger("kvstore_client")

DEFAULT_STEP_SIZE = 2048
_MOST_STEPS_IN_A_ROUND = 32
# Most work on other threads takes a millisecond. Were the model to go on, each piece would cost its request a step.
_SHARE_OF_A_STEP_FOR_WAITING = 0.1
_MOST_SECONDS_OF_WAITING = 0.05


@dataclass(frozen=True)
class Limits:
    """Bounds how much the scheduler takes on at once."""

    step_size: int = DEFAULT_STEP_SIZE
    prefills: int = 1
    """Prompts that take turns at prefilling."""
    cache_bytes: int | None = None
    """For the running and the idle caches together. Only the idle ones give way."""


def _tell_of_end(seq: Sequence, error: Exception | None) -> None:
    try:
        seq.listener.on_end(error)
    except Exception:
        log.exception("a request could not be told of its end")


class Scheduler:
    """Runs sequences of one model on the thread that calls it. An error fails the sequence that met it, and no other.

    With `threads`, whatever would block runs there while its sequence is parked, and `wake` is called when it is done.
    """

    def __init__(
        self,
        live: LiveCaches,
        limits: Limits,
        ranks: Ranks,
        threads: Executor | None = None,
        wake: Callable[[], None] = lambda: None,
    ) -> None:
        self._live, self._limits, self._ranks, self._threads, self._wake = live, limits, ranks, threads, wake
        self.seqs: list[Sequence] = []
        self._decoder = Decoder()
        self._opener = Opener(self.seqs, live, limits.prefills, self._decoder, log_hits=threads is not None)
        self._just_submitted: list[Future[Any]] = []
        self._patience = 0.0
        self._has_sent_unchecked_tokens = False
        self._handled_failure = device.latest_certain_failure()

    @property
    def _certain_failure(self) -> Exception | None:
        """A failure of the device that has yet to be dealt with. Any call on this thread may have met it."""
        failure = device.latest_certain_failure()
        return None if failure is self._handled_failure else copy.copy(failure)

    @property
    def can_compute(self) -> bool:
        """Whether any sequence is ready for the model. If none is, the caller may sleep until it is woken."""
        return any(not seq.is_waiting for seq in self.seqs)

    def add(self, seq: Sequence) -> None:
        """Queues a sequence."""
        plan_steps(seq, self._limits.step_size)
        self._queue(seq)
        self.seqs.append(seq)

    def _queue(self, seq: Sequence) -> None:
        seq.stage, seq.life = Stage.QUEUED, CacheLifecycle(seq.spec, self._live, seq.prompt, seq.cold)
        seq.task = Task(self._opener.open(seq), self.submit if self._threads else None, self._ranks)

    def submit(self, work: Callable[[], Any]) -> Future[Any]:
        """Starts work on another thread."""
        assert self._threads
        future = self._threads.submit(work)
        future.add_done_callback(lambda _: self._wake())
        self._just_submitted.append(future)
        return future

    def step(self) -> None:
        """Takes every sequence as far as it can go in one round of the model."""
        self._restart_untrusted()
        self._advance_parked()
        started = time.monotonic()
        self._prefill()
        self._advance_parked()  # A follower copies from its leader now, before that may move into a batch.
        self._decode()
        self._patience = min((time.monotonic() - started) * _SHARE_OF_A_STEP_FOR_WAITING, _MOST_SECONDS_OF_WAITING)

    # ---- Waiting ----

    def _advance_parked(self) -> None:
        while True:
            for seq in [seq for seq in self.seqs if seq.task]:
                self._advance(seq)
            if not self.await_quick_work():
                return

    def await_quick_work(self) -> bool:
        """Gives work that was just submitted a small share of a step's time. Returns whether any of it is done."""
        submitted, self._just_submitted = self._just_submitted, []
        if not submitted or self._ranks.size > 1:
            return False
        started = time.monotonic()
        done = wait(submitted, max(self._patience, 0)).done
        self._patience -= time.monotonic() - started
        return bool(done) and self._patience > 0

    def _advance(self, seq: Sequence) -> None:
        assert seq.task
        try:
            if not seq.task.advance():
                return
        except Exception as error:
            self._fail(seq, error)
            return
        seq.task = None
        self._fit_live_caches()

    def _fit_live_caches(self) -> None:
        if self._limits.cache_bytes is not None:
            self._live.trim_to(n_bytes=self._limits.cache_bytes - self._opener.running_bytes())

    # ---- Steps ----

    def _prefill(self) -> None:
        """Lets the prompts take turns. Short steps share a round, so that prompts that came together join one batch."""
        budget = self._limits.step_size
        while seq := next((each for each in self.seqs if self._is_ready_to_prefill(each)), None):
            size = max(next_step_end(seq) - seq.length, self._limits.step_size // _MOST_STEPS_IN_A_ROUND)
            if size > budget and budget < self._limits.step_size:
                return
            budget -= size
            self.seqs.remove(seq)
            self.seqs.append(seq)
            self._take_prefill_step(seq)
            self._restart_untrusted()
            if seq.ahead:  # A request may have come.
                return

    def _is_ready_to_prefill(self, seq: Sequence) -> bool:
        return seq.stage == Stage.PREFILLING and not seq.is_waiting and seq.length < seq.prefill_end

    def _take_prefill_step(self, seq: Sequence) -> None:
        if not self._check_replies():
            return
        try:
            seq.is_in_step = True
            sending = prefill_step(seq)
            seq.is_in_step = False
            if not seq.life.is_due_for_quantizing(seq.prefill_end):
                seq.reserved_bytes = 0
            if self._threads and self._ranks.size == 1:
                seq.task = Task(sending, self.submit)
            else:
                run_blocking(sending)  # Each rank has its own saves to wait for, so they could not pause alike.
            seq.listener.on_progress(seq.length)
        except Exception as error:
            self._fail(seq, error)
            return
        if seq.task:
            self._advance(seq)

    def _check_replies(self) -> bool:
        """Waits for the decoding so far, so that a later failure casts no doubt on the tokens that were sent."""
        try:
            if self._has_sent_unchecked_tokens:
                device.synchronize()
        except device.DeviceFailure:
            return False
        self._has_sent_unchecked_tokens = False
        return True

    def _decode(self) -> None:
        for seq in list(self.seqs):
            if seq.stage == Stage.PREFILLING and seq.task is None and seq.length >= seq.prefill_end:
                self._begin_reply(seq)
        self._restart_untrusted()
        if not any(seq.stage == Stage.DECODING for seq in self.seqs):
            return
        self._has_sent_unchecked_tokens = True
        outcomes, ended = self._decoder.step(), {}
        # Errors come first: after one of the device's, no cache of this step is saved.
        for outcome in outcomes.values():
            if not isinstance(outcome, list):
                device.note_error(outcome.error if isinstance(outcome, BatchFailure) else outcome)
        for seq, outcome in outcomes.items():
            if isinstance(outcome, BatchFailure):
                seq.may_batch = False
                self._restart(seq)
            elif isinstance(outcome, Exception):
                self._fail(seq, outcome)
            elif not self._certain_failure and (unread := self._deliver(seq, outcome)) is not None:
                ended[seq] = unread
        if ended:
            self._finish(ended)
        self._restart_untrusted()

    def _begin_reply(self, seq: Sequence) -> None:
        seq.reserved_bytes = 0
        if seq.options:
            seq.stage = Stage.DECODING
            self._decoder.add(seq)
        elif seq.ahead and seq.ahead.has_given_way:
            self.cancel([seq])
        else:
            self._finish({seq: 0})

    def _deliver(self, seq: Sequence, tokens: list[Token]) -> int | None:
        """Gives the listener the tokens. If that ends the reply, returns how many were left over."""
        try:
            for count, token in enumerate(tokens, 1):
                if seq.listener.on_token(token):
                    return len(tokens) - count
        except Exception as error:
            self._fail(seq, error)
        return None

    # ---- Endings ----

    def cancel(self, seqs: list[Sequence], unread: int = 0) -> None:
        """Ends sequences where they stand, and keeps what they computed. `unread` tokens never reached the caller."""
        seqs = [seq for seq in seqs if seq.stage != Stage.ENDED]
        self._decoder.remove(seqs)
        for seq in seqs:
            self._end(seq, unread, was_cancelled=True)

    def _finish(self, unread: dict[Sequence, int]) -> None:
        """Ends sequences that are complete. Their listeners hear of it before the caches are put away."""
        self._check_replies()
        for seq in unread:
            _tell_of_end(seq, self._certain_failure)
        self._decoder.remove(list(unread))
        for seq, count in unread.items():
            self._end(seq, count)

    def _fail(self, seq: Sequence, error: Exception) -> None:
        if seq.is_in_step or device.is_certain_failure(error):
            device.note_error(error)
        self._decoder.remove([seq])
        self._end(seq, was_cancelled=True)
        _tell_of_end(seq, error)
        mx.clear_cache()

    def _end(self, seq: Sequence, unread: int = 0, was_cancelled: bool = False) -> None:
        """Saves and keeps a sequence's cache if that is whole and trusted."""
        was_running = seq.stage in (Stage.PREFILLING, Stage.DECODING)
        self.seqs.remove(seq)
        if seq.task:
            seq.task.cancel()
        seq.stage, seq.task = Stage.ENDED, None
        if seq.life.is_open and not was_running:  # It has a cache, and has yet to be readied for it.
            seq.length = seq.draft_length = len(seq.life.conversation.ids)
        if not (seq.life.is_open and seq.length and seq.cache and seq.life.is_trusted) or seq.is_in_step:
            seq.life.abandon()
            return
        try:
            if seq.reply and seq.speculates:
                take_back_to(seq, min(seq.length, len(seq.prompt.ids) + len(seq.reply) - unread))
            catch_draft_up(seq)
            role = pb.Checkpoint.REPLY if seq.reply or seq.ahead else pb.Checkpoint.TURN
            if seq.ahead and seq.length == seq.ahead.length:
                role = seq.ahead.role
            elif not (seq.options or seq.ahead or was_cancelled):
                role = pb.Checkpoint.PUT
            cache = seq.life.finish(seq.ids(), role, was_cancelled, keeps_live=seq.returned_cache is None)
            if seq.returned_cache is not None:
                seq.returned_cache[:] = cache
        except Exception as error:
            log.exception("a cache could not be kept")
            device.note_error(error)
        finally:
            seq.life.abandon(saves_checkpoints=False)  # It does nothing after a finish.
        self._fit_live_caches()

    # ---- After a failure ----

    def _restart_untrusted(self) -> None:
        """Drops every cache that was running when the device may have failed, and computes those sequences again."""
        if self._certain_failure and self._ranks.size > 1:
            raise self._certain_failure  # The other ranks know nothing of it, and would go on with their steps.
        for seq in list(self.seqs):
            if not seq.life.is_trusted:
                self._restart(seq)
        if self._certain_failure:
            self._handled_failure, self._has_sent_unchecked_tokens = device.latest_certain_failure(), False

    def _restart(self, seq: Sequence) -> None:
        """Queues a sequence again, with its reply so far as part of its prompt."""
        if self._certain_failure and self._has_sent_unchecked_tokens and seq.stage == Stage.DECODING:
            self._decoder.remove([seq])
            self._end(seq)
            _tell_of_end(seq, self._certain_failure)  # What it has sent may be wrong, and cannot be taken back.
            return
        self._decoder.remove([seq])
        if seq.task:
            seq.task.cancel()
        seq.life.abandon(saves_checkpoints=False)
        if seq.drawn:
            seq.sampler.undo_draw()
        sent, prompt = np.array(seq.reply, np.int64), seq.prompt
        tokens, ids = np.append(prompt.tokens, sent), np.append(prompt.ids, sent)
        seq.prompt = dataclasses.replace(prompt, tokens=tokens, ids=ids, message_checkpoints=None)
        seq.num_replied_before += len(sent)
        seq.reply, seq.drawn, seq.context, seq.is_in_step = [], None, None, False
        seq.length = seq.draft_length = seq.reserved_bytes = 0
        self._queue(seq)
