"""One request's cache, from its claim to its last save."""

import dataclasses
import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput
from kvstore.wire.limits import MIB
from kvstore_client.caching.checkpoints import Checkpoint, LayerState, cache_at, state_bytes, state_of
from kvstore_client.caching.claim import Claim
from kvstore_client.caching.cold_run import ColdRun
from kvstore_client.caching.conversation import Conversation
from kvstore_client.caching.live import LiveCaches
from kvstore_client.caching.parking import Parkable, WaitingFor, off_thread
from kvstore_client.caching.planning import Prompt
from kvstore_client.caching.prefilling import PrefillCheckpoints
from kvstore_client.caching.resuming import Resumption, Reuse, Running, await_earlier_saves
from kvstore_client.caching.save_queue import CacheCheck, SaveQueue
from kvstore_client.caching.scope import Quantizing, Scope
from kvstore_client.caching.settings import Settings
from kvstore_client.caching.turns import describe_turn
from kvstore_client.models.step_rules import StepRule
from kvstore_client.results import Reason, Saved
from kvstore_client.tensors import device, layers
from kvstore_client.tensors.layers import Cache
from kvstore_client.tensors.room import give_back_room
from kvstore_client.tokens import Tokens

log = logging.getLogger("kvstore_client")

# A reply that ends sooner is saved from its own buffers, with no copy.
_SECONDS_BEFORE_SAVING_IN_A_REPLY = 0.5
_REPLY_CHECKPOINTS = 2
_REPLY_CHECKPOINT_BYTES = 320 * MIB


@dataclass(frozen=True)
class CacheSpec:
    """Says how one model's caches are made, checked and stored."""

    scope: Scope
    settings: Settings
    rule: StepRule
    new_cache: Callable[[], Cache]
    check: CacheCheck = lambda cache, length: None

    def for_request(self, begun_at: int, may_write: bool = True) -> "CacheSpec":
        """Returns the same, for a request that began at a stamp."""
        return dataclasses.replace(self, scope=self.scope.for_request(begun_at, may_write))


class CacheLifecycle:
    """Owns a request's cache: claims the prompt, resumes it, takes its checkpoints, quantizes it and saves it.

    It never runs the model. The caller does `open`, takes steps and reports each, and then does `finish` or `abandon`.
    """

    conversation: Conversation
    prefill: PrefillCheckpoints

    def __init__(self, spec: CacheSpec, live: LiveCaches, prompt: Prompt, cold: ColdRun) -> None:
        self._spec, self._live, self.prompt, self.cold = spec, live, prompt, cold
        self.scope = spec.scope.for_steps(cold)
        self.is_open = self.is_float = False
        self._claim = Claim(self.scope)
        self._device_failures = device.failure_count()
        self._saving: Future[Saved] | None = None
        self._reply_checkpoints: deque[Checkpoint] = deque(maxlen=_REPLY_CHECKPOINTS)
        self._save_reply_from: float | None = None
        self._wanted_by_others: set[int] = set()
        self._resumed_at = 0

    @property
    def is_trusted(self) -> bool:
        """Whether no device failure can have spoiled the cache."""
        return not self.is_open or self._device_failures == device.failure_count()

    # ---- Before the first step ----

    def open(
        self,
        prefill_end: int,
        running: Running,
        on_progress: Callable[[int], None],
        measure_speed: Callable[[], None],
        asks_daemon: bool = True,
        log_level: int = logging.DEBUG,
    ) -> Parkable[Reuse]:
        """Gets as much of the first `prefill_end` tokens as can be had without computing them.

        `on_progress` follows another worker that is computing them.
        """
        prompt, cold = self.prompt, self.cold
        scope = self.scope.for_turn(describe_turn(prompt, prefill_end if self.scope.is_ahead else len(prompt.ids)))
        if not cold.is_storable:
            reuse = Reuse(0, 0, None, Reason(f"nothing is stored: {self._spec.rule.unstorable}", "nothing_stored"))
            scope.report(len(prompt.ids), 0, None, 0, reuse.reason, log_level)
            self.conversation = Conversation(scope, prompt.ids[:0], self._spec.new_cache(), SaveQueue(scope))
        else:
            if asks_daemon:
                takes_over = any(each.is_continued_by(prompt.ids) for each in self._live.idle() if each.scope.is_ahead)
                yield from await_earlier_saves(scope, of_work_ahead_too=takes_over)
            # No other worker must wait for the short steps of work ahead, or for what will not be stored.
            if asks_daemon and scope.may_write and not scope.is_ahead:
                held = self._live.shared_with(scope, prompt.ids, running())
                claimed = prompt.ids[: min(prefill_end, cold.reusable_length)]
                yield from self._claim.acquire(claimed, held, on_progress, measure_speed)
            furthest = yield from self._furthest_start(prefill_end)
            # Resuming leaves a last token for the model. One past the prompt's end is never computed.
            resumed = np.append(prompt.ids, 0)[: furthest + 1]
            resumption = Resumption(self._live, scope, resumed, running, may_not_return=scope.is_ahead)
            self.conversation, reuse = yield from resumption.run(
                self._spec.new_cache, len(prompt.ids), asks_daemon, log_level
            )
        self.conversation.reusable_length = cold.reusable_length if scope.may_write else 0
        self.is_float = scope.ranks.any(self._spec.settings.will_quantize(self.conversation.cache))
        self.prefill = PrefillCheckpoints(self.conversation, prompt, cold, self._claim, self._check)
        self.is_open, self._device_failures = True, device.failure_count()
        if scope.may_write:
            yield from self.prefill.plan(reuse.matched if prefill_end < len(prompt.ids) else 0, self._wanted_by_others)
        if scope.is_ahead:  # It ends in a checkpoint. The others that guard a prompt's end are the real request's.
            planned = self.prefill.planned.items()
            self.prefill.planned = {
                at: each for at, each in planned if at < prefill_end and not (each.is_interval or each.is_rarely_used)
            }
        self._resumed_at = len(self.conversation.ids)
        self.quantize_if_due(self.conversation.ids)
        return reuse

    def _furthest_start(self, prefill_end: int) -> Parkable[int]:
        """Returns the longest hit of use. A named checkpoint that is not stored for good has to be computed."""
        scope, prompt = self.scope, self.prompt
        furthest = prefill_end if self.cold.takes_replies_in_steps else min(prefill_end, self.cold.prefill_end)
        if not prompt.named_checkpoints:
            return furthest
        query = scope.query(prompt.ids, len(prompt.ids))
        query.lasting = True
        match = yield from off_thread(WaitingFor.RESTORE, lambda: scope.lookup(query))
        named = (self.cold.last_boundary(prompt.ids, at) for at in prompt.named_checkpoints)
        lacking = [at for at in named if at and at not in match and match.reason.kind != "daemon_away"]
        return scope.ranks.least(min([furthest, *lacking]))

    def keep_checkpoint_for_another(self, length: int) -> None:
        """Plans a checkpoint from which another request of this worker will start."""
        self._wanted_by_others.add(length)
        if self.is_open:
            self.prefill.add(length)

    def _check(self, cache: Cache, length: int) -> None:
        if not self.is_trusted:
            raise InvalidInput("the device has failed while it was being computed")
        self._spec.check(cache, length)

    # ---- Between steps ----

    def is_due_for_quantizing(self, length: int) -> bool:
        """Returns whether a cold run would quantize a cache of this length."""
        return self.is_float and length >= (self.cold.float_end or 0)

    def quantize_if_due(self, ids: Tokens) -> None:
        """Quantizes the cache, which holds `ids`, where a cold run would. Float and quantized rows are stored apart."""
        if not self.is_due_for_quantizing(len(ids)):
            return
        conversation, usual = self.conversation, self.cold.usual_float_end or 0
        later = conversation.saves.drop(lambda checkpoint: checkpoint.length >= usual)
        if len(ids) < usual:  # No longer prompt has these quantized rows, so the float ones are all that is kept.
            self._add_checkpoint(len(ids), pb.Checkpoint.TURN)
            conversation.reusable_length, later = 0, []
        self._saving = conversation.saves.save_without_copy(ids, conversation.cache, self._check) or self._saving
        conversation.saves = SaveQueue(conversation.scope, quantizing=Quantizing(usual, is_a_cold_runs=True))
        for checkpoint in later:
            conversation.saves.add(checkpoint)
        self._reply_checkpoints.clear()
        self._spec.settings.quantize(conversation.cache)
        self.is_float = False

    @property
    def _shortest_reusable(self) -> int:
        """Quantized rows do not serve a length at which a cold run is still float."""
        return self.conversation.saves.quantizing.shortest if self.cold.float_end and not self.is_float else 0

    def _add_checkpoint(self, length: int, role: pb.Checkpoint.Role) -> None:
        """Takes a checkpoint of the cache as it stands; or of less, if it can be cut and the rest is not reusable."""
        conversation = self.conversation
        if length > conversation.reusable_length and layers.cuts_anywhere(conversation.cache):
            length = conversation.reusable_length
        if max(self._shortest_reusable, 1) <= length <= conversation.reusable_length and length % self.scope.grid == 0:
            conversation.saves.add(Checkpoint(length, role, state_of(conversation.cache)))

    def after_decoding_alone(self, length: int) -> None:
        """Takes a checkpoint that was named for the prompt's end, and sends a slice if the reply is a long one."""
        conversation, num_prompt = self.conversation, len(self.prompt.ids)
        if planned := self.prefill.planned.pop(num_prompt, None):  # The prefill left the last token.
            conversation.ids = self.prompt.ids
            self._add_checkpoint(num_prompt, planned.role)
        if not conversation.saves.unsent:
            self._claim.close_after(self._saving)
        elif self._save_reply_from is None:
            if length > num_prompt:
                self._save_reply_from = time.monotonic() + _SECONDS_BEFORE_SAVING_IN_A_REPLY
        elif time.monotonic() > self._save_reply_from:
            conversation.saves.send_slice(conversation.ids, conversation.cache, self._check)

    def keep_reply_checkpoint(self, length: int, state: list[LayerState], cache_bytes: int) -> None:
        """Keeps the state of a reply that is being streamed for a while, if that takes little memory.

        A client that hangs up has missed the last few tokens, and its next prompt goes on from before them.
        """
        is_small = 0 < _REPLY_CHECKPOINTS * state_bytes(state) <= max(_REPLY_CHECKPOINT_BYTES, cache_bytes // 4)
        if is_small and length <= self.conversation.reusable_length:
            mx.async_eval([layer.state for layer in state if layer])
            self._reply_checkpoints.append(Checkpoint(length, pb.Checkpoint.REPLY, state))

    def release(self) -> Cache:
        """Saves what has been computed, and gives the cache up: to a batch, or to a library's own decoding."""
        conversation = self.conversation
        self._claim.close_after(conversation.save_without_copy(self._check))
        cache, conversation.cache = conversation.cache, []
        return cache

    # ---- The end ----

    def finish(self, ids: Tokens, role: pb.Checkpoint.Role, was_cancelled: bool, keeps_live: bool) -> Cache:
        """Saves the cache, which holds `ids`, and returns it. With `keeps_live` it belongs to the live caches."""
        conversation = self.conversation
        if not self.cold.is_storable:
            device.synchronize()
            self._close()
            return conversation.cache
        self.quantize_if_due(ids)
        conversation.ids, conversation.is_decoding = ids, False
        conversation.kept_by_next_turn = min(self.prompt.opener, len(ids))
        if len(ids) < self._shortest_reusable:
            conversation.reusable_length = 0  # A draft's round was taken back after it had been quantized.
        conversation.cache = cache_at(len(ids), state_of(conversation.cache), conversation.cache)
        if not self.scope.is_ahead:  # That will go on, and a request is waiting for it to give way.
            give_back_room(conversation.cache)
        layers.evaluate(conversation.cache)
        device.synchronize()
        for checkpoint in self._reply_checkpoints if was_cancelled else ():
            conversation.saves.add(checkpoint)
        self._reply_checkpoints.clear()
        if not self.scope.is_ahead or len(ids) > self._resumed_at:
            self._add_checkpoint(len(ids), role)
        conversation.save_without_copy(self._check)
        cache = conversation.cache
        if keeps_live and conversation.reusable_length and self._may_stay_live():
            self._live.keep(conversation)
        self._close()
        return cache

    def _may_stay_live(self) -> bool:
        """Returns False if the model has changed or the device has failed. A cache that lacks a codec may stay."""
        try:
            if self.conversation.saves.was_refused or not self.is_trusted:
                self._check(self.conversation.cache, len(self.conversation.ids))
        except InvalidInput:
            return False
        return True

    def abandon(self, saves_checkpoints: bool = True) -> None:
        """Drops a cache that is not whole. The rows of its checkpoints are sound, unless the device has failed."""
        try:
            if self.is_open and self.conversation.cache and self.is_trusted and saves_checkpoints:
                self.conversation.save_without_copy(self._check)
        except Exception as error:  # Evaluating the cache may raise again what the step did.
            device.note_error(error)
            log.debug("could not save the checkpoints of a failed request: %r", error)
        finally:
            if self.is_open:
                self.conversation.cache = []
            self._close()

    def _close(self) -> None:
        if self.is_open:
            self._saving, self.is_open = self.conversation.saves.sender.latest or self._saving, False
            self._reply_checkpoints.clear()
            del self.conversation, self.prefill  # They and this refer to each other, and the cache must not linger.
        self._claim.close_after(self._saving)

    def await_saves(self) -> Saved:
        """Blocks until the daemon has answered this cache's last save, and returns what became of it."""
        if self._saving:
            return self._saving.result()
        return Saved(0, 0, self._spec.rule.unstorable or "this cache cannot be saved")
