"""The checkpoints of a prefill: where they cut its steps short, taking them, and sending them as it goes."""

import time
from collections.abc import Collection

import mlx.core as mx

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.limits import KIB
from kvstore_client.caching.checkpoints import LARGE_STATE_BYTES, Checkpoint, LayerState, state_bytes, state_of
from kvstore_client.caching.claim import Claim
from kvstore_client.caching.cold_run import ColdRun
from kvstore_client.caching.conversation import Conversation
from kvstore_client.caching.parking import Parkable, WaitingFor, off_thread
from kvstore_client.caching.planning import (
    TOKENS_WORTH_A_BRANCH,
    TOKENS_WORTH_A_WRITE,
    CheckpointPlan,
    PlannedCheckpoint,
    Prompt,
    plan_checkpoints,
)
from kvstore_client.caching.save_queue import CacheCheck
from kvstore_client.tensors import device, layers
from kvstore_client.tensors.layers import Cache

_SHARE_OF_PREFILL_FOR_SAVES = 0.1
_SHARE_FOR_THE_OPENERS_STATE = 1 / 8  # Of the cache beside which it stays in the worker.
_LARGE_RING_BYTES = 256 * KIB
_SECONDS_FOR_A_RARELY_USED_CHECKPOINT = 1.0
_SECONDS_FOR_AN_AWAITED_CHECKPOINT = 30.0


def _evaluate_step(cache: Cache, states: list[list[LayerState]]) -> None:
    """Computes a step and its checkpoints, ring by ring. All at once, MLX would hold each ring's whole step."""
    copies = [[state[index] for state in states if state[index]] for index, _ in enumerate(layers.leaves(cache))]
    for layer, earlier in zip(layers.leaves(cache), copies, strict=True):
        if layers.is_ring(layer) and layer.nbytes >= _LARGE_RING_BYTES:
            mx.async_eval([each.state for each in (layer, *earlier)])
    layers.evaluate([*cache, *(each for earlier in copies for each in earlier)])
    device.synchronize()


class PrefillCheckpoints:
    """Takes the checkpoints of one prefill, both its own and those that other requests and workers wait for."""

    def __init__(
        self, conversation: Conversation, prompt: Prompt, cold: ColdRun, claim: Claim, check: CacheCheck
    ) -> None:
        self._conversation, self._prompt, self._cold, self._claim, self._check = (
            conversation,
            prompt,
            cold,
            claim,
            check,
        )
        ranks = conversation.scope.ranks  # In a pipeline each has other layers, and all must take the same steps.
        self.cuts_anywhere = ranks.all(layers.cuts_anywhere(conversation.cache))
        self._rewinds = ranks.all(layers.rewinds(conversation.cache))
        self.planned: CheckpointPlan = {}
        """Those that are still ahead."""
        self._just_taken: CheckpointPlan = {}
        self._saved_for_others = 0
        self._last_lasting = len(conversation.ids)

    @property
    def _length(self) -> int:
        return len(self._conversation.ids)

    def plan(self, matched: int, wanted_by_others: Collection[int]) -> Parkable[None]:
        """Chooses the checkpoints, for a prompt that shares `matched` tokens with a stored one."""
        prompt, start, of_messages = self._prompt, self._length, {}
        find = prompt.message_checkpoints
        if find and not self.cuts_anywhere and start + TOKENS_WORTH_A_BRANCH < prompt.opener:
            of_messages = yield from off_thread(WaitingFor.TOKENS, lambda: find(start))
        self.planned = plan_checkpoints(prompt, self._cold, start, matched, self.cuts_anywhere, of_messages)
        for length in wanted_by_others:
            self.add(length)
        if start in prompt.named_checkpoints:  # What it resumed from may be an automatic one, which does not last.
            self._conversation.saves.add(Checkpoint(start, pb.Checkpoint.PUT, state_of(self._conversation.cache)))
        yield from self._report_to_other_workers()

    def add(self, length: int) -> None:
        """Plans a checkpoint from which another prompt will start."""
        length = self._cold.last_boundary(self._prompt.ids, length)
        if length > self._length:
            self.planned[length] = PlannedCheckpoint(self.planned.get(length, PlannedCheckpoint()).role)

    def step_end(self, furthest: int) -> int:
        """Returns where the next step ends. Windows can be rewound, but recurrent state cannot."""
        cuts = (at for at, each in self.planned.items() if each.is_rarely_used or not self._rewinds)
        return min([furthest, *cuts])

    def complete_step(self, end: int) -> None:
        """Computes the step that the model has just traced, and takes the checkpoints within it."""
        conversation = self._conversation
        self._just_taken = {at: self.planned.pop(at) for at in sorted(self.planned) if at <= end}
        states = {at: state_of(conversation.cache, end - at) for at in self._just_taken}
        layers.drop_fronts(conversation.cache)
        if states:  # Large ones that few prompts would start from are not worth the memory beside these.
            conversation.saves.drop(lambda each: each.is_optional and each.nbytes > LARGE_STATE_BYTES)
        _evaluate_step(conversation.cache, list(states.values()))
        conversation.ids = self._prompt.ids[:end]
        for at, planned in self._just_taken.items():
            if at <= conversation.reusable_length:
                role = self._role_that_pays(at, planned.role, states[at])
                is_optional = role != pb.Checkpoint.BRANCH and (planned.is_interval or planned.is_rarely_used)
                conversation.saves.add(Checkpoint(at, role, states[at], is_optional))
                most_bytes = layers.size_of(conversation.cache) * _SHARE_FOR_THE_OPENERS_STATE
                if at == self._prompt.opener and 0 < state_bytes(states[at]) <= most_bytes:
                    conversation.at_opener = Checkpoint(at, role, states[at])

    def _role_that_pays(self, length: int, role: pb.Checkpoint.Role, state: list[LayerState]) -> pb.Checkpoint.Role:
        """Returns the planned role, unless that would have a large state written at once to spare a few tokens."""
        if role != pb.Checkpoint.BRANCH:
            return role
        if length - self._last_lasting < TOKENS_WORTH_A_WRITE and state_bytes(state) > LARGE_STATE_BYTES:
            return pb.Checkpoint.TURN
        self._last_lasting = length
        return role

    def send(self, step_seconds: float, is_nearly_done: bool, will_quantize: bool) -> Parkable[None]:
        """Lets the daemon keep up after a step, for a small share of its time or for as long as someone waits."""
        conversation, taken = self._conversation, self._just_taken.values()
        if not is_nearly_done:
            rows_ahead = not will_quantize and self._length <= conversation.reusable_length
            yield from self._send_slices(step_seconds * _SHARE_OF_PREFILL_FOR_SAVES, rows_ahead)
        if any(each.role == pb.Checkpoint.PUT for each in taken):
            yield from self._send_slices(_SECONDS_FOR_AN_AWAITED_CHECKPOINT)
        elif any(each.is_rarely_used for each in taken) and conversation.saves.holds_large_state:
            yield from self._send_slices(_SECONDS_FOR_A_RARELY_USED_CHECKPOINT)
        yield from self._serve_other_workers()

    def _send_slices(self, patience: float, rows_ahead: bool = False) -> Parkable[None]:
        """Sends until the daemon has all the checkpoints, or for that many seconds."""
        conversation, deadline = self._conversation, time.monotonic() + patience
        saves = conversation.saves
        while saves.sender.is_busy or saves.send_slice(conversation.ids, conversation.cache, self._check, rows_ahead):
            if time.monotonic() >= deadline:
                return
            yield from off_thread(WaitingFor.SAVES, lambda: saves.sender.wait(deadline - time.monotonic()))

    def _report_to_other_workers(self) -> Parkable[None]:
        if not self._claim.is_open:
            return
        self._plan_for_other_workers()
        furthest = min(self._length + self._cold.step_size, self._cold.prefill_end)
        earliest = 0 if self.cuts_anywhere else self.step_end(furthest)
        yield from self._claim.report(
            self._length, self._saved_for_others, earliest, [*self._just_taken, *self.planned]
        )
        self._plan_for_other_workers()

    def _plan_for_other_workers(self) -> None:
        for length in self._claim.wanted_checkpoints:
            self.add(length)

    def _serve_other_workers(self) -> Parkable[None]:
        """Sends without delay what other workers are waiting for."""
        conversation, length = self._conversation, self._length
        if conversation.saves.is_paused or length > conversation.reusable_length:
            self._claim.close_after(conversation.scope.link.saver.latest)
        yield from self._report_to_other_workers()
        due = [at for at in self._claim.wanted_checkpoints if at <= length]
        if not due or length > conversation.reusable_length:
            return
        # They may have come while the step was running.
        if (self.cuts_anywhere or length in due) and length not in self._just_taken:
            conversation.saves.add(Checkpoint(length, pb.Checkpoint.TURN, state_of(conversation.cache)))
        yield from self._send_slices(_SECONDS_FOR_AN_AWAITED_CHECKPOINT)
        if not conversation.saves.unsent:
            self._saved_for_others = length
            yield from self._report_to_other_workers()
