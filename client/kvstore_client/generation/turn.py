"""One prompt on its way through a model: its prefill, a step at a time, and its end."""

import logging
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx_lm.models import cache as lm
from mlx_lm.utils import does_model_support_input_embeddings

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput
from kvstore.wire.limits import KIB, MIB
from kvstore_client.generation.backup import Backup, Check
from kvstore_client.generation.checkpoints import Checkpoint, State, cache_at, state_bytes, state_of
from kvstore_client.generation.claim import Claim
from kvstore_client.generation.conversation import Conversation
from kvstore_client.generation.sampling import Sampler
from kvstore_client.generation.settings import Settings
from kvstore_client.generation.stops import Prompt, Stop, plan_stops
from kvstore_client.results import Saved
from kvstore_client.scope import TOKENS_TO_MEASURE, Scope
from kvstore_client.tensors import layers
from kvstore_client.tensors.layers import Cache
from kvstore_client.tensors.room import room_for

log = logging.getLogger("kvstore_client")

DEFAULT_STEP_SIZE = 2048
_SHARE_OF_PREFILL_FOR_SAVES = 0.1
_POOL_BYTES = 64 * MIB
_LARGE_RING_BYTES = 256 * KIB
# A reply that ends sooner is saved from its own buffers, with no copy.
_SECONDS_BEFORE_SAVING_IN_A_REPLY = 0.5
_SECONDS_FOR_A_SPARE_STOP = 1.0
_SECONDS_FOR_AN_AWAITED_STOP = 30.0
_MARKS = 2
_MARK_BYTES = 320 * MIB


@dataclass(frozen=True)
class Runner:
    """A model, and how to run it."""

    model: Any
    settings: Settings
    step_size: int = DEFAULT_STEP_SIZE
    check: Check = field(default=lambda cache, length: None)

    def measure_speed(self, scope: Scope) -> None:
        """Prefills a few tokens on a cache of their own."""
        started, cache = time.monotonic(), lm.make_prompt_cache(self.model)
        self.model(mx.zeros((1, TOKENS_TO_MEASURE), mx.int32), cache=cache)
        layers.evaluate(cache)
        scope.link.prefill_speeds[scope.model.id] = TOKENS_TO_MEASURE / (time.monotonic() - started)


class Drawn(NamedTuple):
    """A token that has been sampled and not yet fed to the model. Both arrays may still be lazy."""

    token: mx.array
    logprobs: mx.array


def _evaluate_step(cache: Cache, states: list[State]) -> None:
    """MLX computes outputs last. Asked for all at once, it would hold each ring's whole step until the end."""
    copies = [[state[index] for state in states if state[index]] for index, _ in enumerate(layers.leaves(cache))]
    for layer, earlier in zip(layers.leaves(cache), copies, strict=True):
        if layers.is_ring(layer) and layer.nbytes >= _LARGE_RING_BYTES:
            mx.async_eval([each.state for each in (layer, *earlier)])
    layers.evaluate([*cache, *(each for earlier in copies for each in earlier)])


class Turn:
    """Its life: `prefill_step` until `is_prefilled`; steps of decoding, alone or in a batch; `finish` or `abandon`.

    Between any two of those calls the cache is whole, so a turn can be paused or ended there. The prefill
    leaves the last token to the first step of decoding, unless the turn has no sampler.
    """

    def __init__(
        self,
        runner: Runner,
        prompt: Prompt,
        conversation: Conversation,
        matched: int,
        sampler: Sampler | None,
        claim: Claim,
    ) -> None:
        self.runner, self.prompt, self.conversation = runner, prompt, conversation
        self.sampler, self.claim = sampler or Sampler(), claim
        self._start = self.length = len(conversation.ids)
        """The tokens that the model's layers hold."""
        self.reply: list[int] = []
        self.drawn: Drawn | None = None
        self._prefill_end = len(prompt.ids) - 1 if sampler else len(prompt.ids)
        cache, settings = conversation.cache, runner.settings
        ranks = conversation.scope.ranks  # In a pipeline each has other layers, and all must take the same steps.
        cuts_anywhere = ranks.all(layers.cuts_anywhere(cache))
        self.stops = plan_stops(prompt, self.length, matched, runner.step_size, cuts_anywhere)
        self._cuts_anywhere, self._saved_for_others = cuts_anywhere, 0
        self._rewinds = ranks.all(layers.rewinds(cache))
        self._is_float = ranks.any(settings.will_quantize(cache))
        self._marks: deque[Checkpoint] = deque(maxlen=_MARKS)
        self._first_token_at: float | None = None
        self._context: mx.array | None = None
        self._embeddings = prompt.embed_from(self.length) if prompt.embed_from else None
        self.draft_length = self.length
        self.has_draft = settings.draft_model is not None
        self._num_layers = len(lm.make_prompt_cache(runner.model)) if self.has_draft else len(cache)
        # A rejected draft is taken back by cutting rows off. Windows and recurrent state would keep it.
        self.speculates = self.has_draft and cuts_anywhere
        if self.has_draft and not self.speculates:
            log.info("generating without the draft model: these caches cannot take back a rejected draft")
        if self._embeddings is not None and self.has_draft:
            raise InvalidInput("speculative decoding does not take images or input_embeddings")
        if self._embeddings is not None and not does_model_support_input_embeddings(runner.model):
            raise InvalidInput("this model does not take input_embeddings")
        if self.length in prompt.asked:  # What it resumed from may be an automatic checkpoint, which does not last.
            conversation.backup.add(Checkpoint(self.length, pb.Checkpoint.PUT, state_of(cache)))

    @property
    def model_cache(self) -> Cache:
        return self.conversation.cache[: self._num_layers]

    @property
    def draft_cache(self) -> Cache:
        return self.conversation.cache[self._num_layers :]

    def inputs(self, start: int, end: int) -> mx.array:
        """The tokens of the prompt and of the reply, between two positions."""
        num_prompt = len(self.prompt.tokens)
        replied = self.reply[max(start - num_prompt, 0) : max(end - num_prompt, 0)]
        return mx.array(np.concatenate([self.prompt.tokens[start:end], replied]).astype(np.int32))

    def forward(self, inputs: mx.array, room: int) -> mx.array:
        """The logits for the next tokens, which the model's layers take in. They get room for `room` tokens."""
        extra = {}
        if self._embeddings is not None and self.length < len(self.prompt.ids):
            first = self.length - self._start
            extra["input_embeddings"] = self._embeddings[None, first : first + len(inputs)]
        cache = self.model_cache
        with room_for(cache, room):
            logits: mx.array = self.runner.model(inputs[None], cache=cache, **extra)
        self.length += len(inputs)
        return logits

    def forward_draft(self, inputs: mx.array, room: int) -> mx.array:
        cache = self.draft_cache
        with room_for(cache, room):
            logits: mx.array = self.runner.settings.draft_model(inputs[None], cache=cache)
        self.draft_length += len(inputs)
        return logits

    # ---- The prefill ----

    @property
    def is_prefilled(self) -> bool:
        return self.length >= self._prefill_end

    @property
    def _float_end(self) -> int:
        """Where a cold run would quantize: at the end of the first step that reaches the start."""
        step_size = self.runner.step_size
        return min(max(-(-self.runner.settings.start // step_size), 1) * step_size, self._prefill_end)

    @property
    def _quantizes_in_prefill(self) -> bool:
        return self._is_float and self.runner.settings.start <= self._prefill_end

    @property
    def next_step_size(self) -> int:
        ends = [self.length + self.runner.step_size, self._prefill_end]
        if self._quantizes_in_prefill and self._float_end > self.length:
            ends.append(self._float_end)
        # Recurrent state can be kept only where it stands, which cuts a step short.
        ends += [at for at, stop in self.stops.items() if at > self.length and (stop.is_spare or not self._rewinds)]
        return min(ends) - self.length

    def prefill_step(self, may_wait: bool = True) -> None:
        """With `may_wait`, a small share of the step's time goes to letting the daemon keep up."""
        if self.length == self._start:
            self._report_to_other_workers()
        started, conversation = time.monotonic(), self.conversation
        start, end = self.length, self.length + self.next_step_size
        room = max(self._float_end, end) if self._quantizes_in_prefill else len(self.prompt.ids)
        inputs = self.inputs(start, end)
        self.forward(inputs, room)
        if self.has_draft:
            self.forward_draft(inputs, room)
        states = {stop: state_of(conversation.cache, end - stop) for stop in sorted(self.stops) if start < stop <= end}
        layers.drop_fronts(conversation.cache)
        if states:
            conversation.backup.skip_optional()
        _evaluate_step(conversation.cache, list(states.values()))
        conversation.ids = self.prompt.ids[:end]
        conversation.scope.note_prefill(start, end, time.monotonic() - started)
        passed = [self.stops[at] for at in states]
        for stop, (at, state) in zip(passed, states.items(), strict=True):
            conversation.backup.add(Checkpoint(at, stop.role, state, stop.is_interval or stop.is_spare))
        del states
        if self._quantizes_in_prefill and end >= self._float_end:
            self.quantize_if_due()
        if mx.get_cache_memory() > _POOL_BYTES:
            mx.clear_cache()  # The next step's buffers have other sizes, so these would only pile up.
        if not (self.is_prefilled or self._quantizes_in_prefill):
            patience = (time.monotonic() - started) * _SHARE_OF_PREFILL_FOR_SAVES if may_wait else 0
            conversation.backup.advance(conversation.ids, conversation.cache, self.runner.check, patience, True)
        if any(stop.role == pb.Checkpoint.PUT for stop in passed):
            self._catch_up(_SECONDS_FOR_AN_AWAITED_STOP)
        elif may_wait and any(stop.is_spare for stop in passed) and conversation.backup.holds_large_state:
            self._catch_up(_SECONDS_FOR_A_SPARE_STOP)
        self._serve_other_workers(may_wait)

    def _catch_up(self, patience: float) -> bool:
        """False if the rows are about to be quantized, and so are not sent yet."""
        if not self._quantizes_in_prefill:
            self.conversation.backup.catch_up(
                self.conversation.ids, self.conversation.cache, self.runner.check, patience
            )
        return not self._quantizes_in_prefill

    def stop_for_another(self, length: int) -> None:
        """Another prompt will start from there."""
        self.stops[length] = Stop(self.stops.get(length, Stop()).role)

    def _report_to_other_workers(self) -> None:
        """Takes up the stops that they ask for."""
        self._add_stops(self.claim.stops)
        step_end = self.length + self.next_step_size
        self.claim.report(self.length, self._saved_for_others, 0 if self._cuts_anywhere else step_end, self.stops)
        self._add_stops(self.claim.stops)

    def _add_stops(self, lengths: Sequence[int]) -> None:
        for length in lengths:
            if length > self.length:
                self.stop_for_another(length)

    def _serve_other_workers(self, may_wait: bool) -> None:
        """After a step: sends without delay what they are waiting for."""
        backup = self.conversation.backup
        if backup.is_paused:
            self.claim.close()
        self._report_to_other_workers()
        due = [length for length in self.claim.stops if length <= self.length]
        if not due:
            return
        # They may have come while the step was running.
        if (self._cuts_anywhere or self.length in due) and self.length not in self.stops:
            backup.add(Checkpoint(self.length, pb.Checkpoint.TURN, state_of(self.conversation.cache)))
        if (
            self._catch_up(_SECONDS_FOR_AN_AWAITED_STOP if may_wait else _SECONDS_FOR_A_SPARE_STOP)
            and not backup.waiting
        ):
            self._saved_for_others = self.length
            self._report_to_other_workers()

    @property
    def is_quantized(self) -> bool:
        return bool(self.runner.settings.kv_bits) and not self._is_float

    @property
    def is_due_for_quantizing(self) -> bool:
        return self._is_float and self.length >= self.runner.settings.start

    def quantize_if_due(self) -> None:
        if not self.is_due_for_quantizing:
            return
        conversation, start = self.conversation, self.runner.settings.start
        # Float and quantized rows are stored apart, and each checkpoint goes with the rows that serve its length.
        earlier, conversation.backup = conversation.backup, Backup(conversation.scope)
        earlier.lend(conversation.ids, conversation.cache, self.runner.check, shorter_than=start)
        for checkpoint in earlier.waiting:
            if checkpoint.length >= start:
                conversation.backup.add(checkpoint)
        self.runner.settings.quantize(conversation.cache)
        self._is_float = False

    # ---- Decoding ----

    @property
    def may_join_a_batch(self) -> bool:
        """A batch changes the last bits, and a seed asks for the same answer each time."""
        return self.length > 0 and not (self.has_draft or self.sampler.is_seeded or self.prompt.embed_from)

    def next_input(self) -> mx.array:
        self.conversation.is_decoding = True
        return self.drawn.token if self.drawn else self.inputs(self.length, self.length + 1)

    def processed(self, fed: mx.array, logits: mx.array) -> mx.array:
        """The logits after the token that was just fed. As on a cold run, processors see the whole prompt."""
        if not self.sampler.processors:
            return logits
        earlier = self.inputs(0, self.length - 1) if self._context is None else self._context
        self._context = mx.concatenate([earlier, fed])
        return self.sampler.process(self._context, logits)

    def after_decoding_alone(self) -> None:
        self.quantize_if_due()
        conversation, num_prompt = self.conversation, len(self.prompt.ids)
        if stop := self.stops.pop(num_prompt, None):  # The prefill left the last token.
            self._bring_draft_to(num_prompt)
            conversation.ids = self.prompt.ids
            conversation.backup.add(Checkpoint(num_prompt, stop.role, state_of(conversation.cache)))
        if not conversation.backup.waiting:
            self.claim.close()
        if self._first_token_at is None:
            self._first_token_at = time.monotonic() if self.reply else None
        elif time.monotonic() > self._first_token_at + _SECONDS_BEFORE_SAVING_IN_A_REPLY:
            conversation.backup.advance(conversation.ids, conversation.cache, self.runner.check)

    def mark(self, state: State, cache_bytes: int) -> None:
        """Keeps the present state for a while, if that takes little memory.

        A client that hangs up has missed the last few tokens, and its next prompt goes on from before them.
        """
        if 0 < _MARKS * state_bytes(state) <= max(_MARK_BYTES, cache_bytes // 4) and not self.has_draft:
            mx.async_eval([layer.state for layer in state if layer])
            self._marks.append(Checkpoint(self.length, pb.Checkpoint.REPLY, state))

    # ---- The end ----

    def _bring_draft_to(self, length: int) -> None:
        while self.has_draft and self.draft_length < length:
            end = min(self.draft_length + self.runner.step_size, length)
            self.forward_draft(self.inputs(self.draft_length, end), length)
            layers.drop_fronts(self.conversation.cache)
            layers.evaluate(self.draft_cache)

    def finish(
        self, unread: int = 0, keep_marks: bool = False, role: pb.Checkpoint.Role | None = None
    ) -> Future[Saved] | None:
        """Ends the turn wherever it stands, and saves it. `unread` tokens of a draft's round were not wanted."""
        conversation, length = self.conversation, self.length
        if self.speculates and self.reply:
            length = min(length, len(self.prompt.ids) + len(self.reply) - unread)
            self.take_back_to(length)
        self._bring_draft_to(length)
        if not length:
            return None
        conversation.ids = np.concatenate([self.prompt.ids, np.array(self.reply, np.int64)])[:length]
        conversation.is_decoding = False
        conversation.kept_by_next_turn = min(self.prompt.opener, length)
        self.quantize_if_due()
        state = state_of(conversation.cache)
        conversation.cache = cache_at(length, state, conversation.cache)
        layers.evaluate(conversation.cache)
        for mark in self._marks if keep_marks else ():
            if not (layers.is_quantized(conversation.cache) and mark.length < self.runner.settings.start):
                conversation.backup.add(mark)
        self._marks.clear()
        if role is None:
            role = pb.Checkpoint.REPLY if self.reply else pb.Checkpoint.TURN
        conversation.backup.add(Checkpoint(length, role, state))
        return conversation.backup.lend(conversation.ids, conversation.cache, self.runner.check)

    def take_back_to(self, length: int) -> None:
        """For a turn that speculates."""
        lm.trim_prompt_cache(self.model_cache, self.length - length)
        lm.trim_prompt_cache(self.draft_cache, max(self.draft_length - length, 0))
        self.length, self.draft_length = length, min(self.draft_length, length)

    def abandon(self) -> Future[Saved] | None:
        """After an error in mid-step. The cache is of no more use, but the rows of its checkpoints are sound."""
        conversation = self.conversation
        try:
            if not conversation.cache:
                return None
            end = self.runner.settings.start if self._is_float else None
            return conversation.backup.lend(conversation.ids, conversation.cache, self.runner.check, end)
        except Exception as error:  # Evaluating the cache may raise again what the step did.
            log.debug("could not save the checkpoints of a failed turn: %r", error)
            return None
        finally:
            conversation.cache = []
