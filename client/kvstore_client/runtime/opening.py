"""All that a sequence waits for before its first step."""

import functools
import logging

from kvstore_client.caching.conversation import Conversation
from kvstore_client.caching.live import LiveCaches
from kvstore_client.caching.parking import Parkable, Pause, WaitingFor, off_thread
from kvstore_client.caching.planning import TOKENS_WORTH_A_BRANCH
from kvstore_client.runtime.admission import Admission
from kvstore_client.runtime.decoder import Decoder
from kvstore_client.runtime.prefill import attach_models, measure_speed
from kvstore_client.runtime.sequence import Sequence, Stage
from kvstore_client.tokens import common_length

_BEFORE_DECODING = (Stage.OPENING, Stage.PREFILLING)


def _computed_for_both(seq: Sequence, other: Sequence) -> int:
    """Returns how many leading tokens `other` is going to compute for both, or 0 if those are too few to wait for."""
    if other.ahead or other.stage not in _BEFORE_DECODING or other.life.scope.key != seq.life.scope.key:
        return 0
    if not other.life.scope.may_write:
        return 0
    mine, theirs = seq.prompt.ids, other.prompt.ids
    shared = min(common_length(mine, theirs), len(mine) - 1, len(theirs) - 1)
    shared = other.cold.last_boundary(theirs, seq.cold.last_boundary(mine, shared))
    return shared if shared >= other.length + TOKENS_WORTH_A_BRANCH else 0


def _is_restoring_for(seq: Sequence, other: Sequence) -> bool:
    """Returns whether `other` is work ahead that will end with a cache which the sequence can take over."""
    if seq.ahead or not other.ahead or other.life.scope.key != seq.life.scope.key:
        return False
    return 2 * common_length(seq.prompt.ids, other.prompt.ids) >= len(other.prompt.ids)


def _note_progress_of_other(seq: Sequence, done: int) -> None:
    seq.progress.done_by_other = done
    seq.listener.on_progress(done)


class Opener:
    """Takes sequences from the queue to their first step, beside the scheduler's other sequences."""

    def __init__(
        self, seqs: list[Sequence], live: LiveCaches, max_prefills: int, decoder: Decoder, log_hits: bool
    ) -> None:
        """`seqs` is the scheduler's own list."""
        self._seqs, self._live, self._max_prefills, self._decoder = seqs, live, max_prefills, decoder
        self._log_level = logging.INFO if log_hits else logging.DEBUG

    def running(self) -> list[Conversation]:
        """Returns the conversations that sequences own and that others may copy from."""
        return [seq.life.conversation for seq in self._seqs if seq.life.is_open and seq.life.is_trusted]

    def running_bytes(self) -> int:
        """Returns the memory that their caches take, those in batches and those being restored included."""
        restoring = sum(seq.reserved_bytes for seq in self._admitted() if not seq.life.is_open)
        return sum(conversation.nbytes for conversation in self.running()) + self._decoder.batch_bytes + restoring

    def open(self, seq: Sequence) -> Parkable[None]:
        """Waits for a slot, for a leader that shares the prompt's prefix, for memory, and for the cache."""
        while any(_is_restoring_for(seq, other) for other in self._seqs):
            yield Pause(WaitingFor.LEADER)
        led_to = 0
        while True:
            while self._num_prefilling() >= self._max_prefills or self._must_wait_for_all(seq):
                yield Pause(WaitingFor.SLOT)
            if not (shared := (yield from self._follow(seq))):
                break
            led_to = shared
        yield from Admission(seq, self._live, self._admitted, self.running_bytes).wait()
        while self._must_wait_for_all(seq):  # Another may have passed it meanwhile.
            yield Pause(WaitingFor.SLOT)
        seq.stage, seq.progress.done_by_other = Stage.OPENING, None
        # What it has waited for comes straight from its leader, before that can move into a batch.
        has_it_here = bool(led_to) and seq.life.scope.ranks.all(self._reach(seq) >= led_to)
        reuse = yield from seq.life.open(
            seq.prefill_end,
            self.running,
            functools.partial(_note_progress_of_other, seq),
            lambda: measure_speed(seq),
            asks_daemon=not has_it_here,
            log_level=self._log_level,
        )
        attach_models(seq)
        seq.progress.reused = seq.progress.done = seq.progress.step_end = seq.length
        seq.stage = Stage.PREFILLING
        if not seq.has_started:
            seq.has_started = True
            seq.listener.on_start(reuse)

    def _admitted(self) -> list[Sequence]:
        return [seq for seq in self._seqs if seq.stage != Stage.QUEUED]

    def _must_wait_for_all(self, seq: Sequence) -> bool:
        return seq.model.runs_alone and bool(self._admitted())

    def _num_prefilling(self) -> int:
        """Counts the slots in use. A sequence that waits for another worker leaves its slot to others."""
        return sum(
            seq.stage == Stage.PREFILLING
            or (seq.stage == Stage.OPENING and not (seq.task and seq.task.waiting_for == WaitingFor.CLAIM))
            for seq in self._seqs
            if not seq.ahead
        )

    def _reach(self, seq: Sequence) -> int:
        return self._live.reach(seq.life.scope, seq.prompt.ids, self.running())

    def _follow(self, seq: Sequence) -> Parkable[int]:
        """Waits while another sequence computes a prefix that cannot be had sooner. Returns its length, or 0."""
        scope = seq.life.scope
        leader = max(self._seqs, key=lambda other: _computed_for_both(seq, other))
        shared = _computed_for_both(seq, leader)
        if not shared or scope.ranks.least(max(self._reach(seq), self._reach(leader))) + TOKENS_WORTH_A_BRANCH > shared:
            return 0
        life = leader.life
        life.keep_checkpoint_for_another(shared)  # At once, since its next step may pass that length.
        queries = [scope.query(each.prompt.ids, len(each.prompt.ids) - 1) for each in (seq, leader)]
        if leader.stage == Stage.PREFILLING:
            queries.pop()  # It has restored what it could.
        stored = yield from off_thread(WaitingFor.RESTORE, lambda: max(scope.lookup(each).longest for each in queries))
        if scope.ranks.least(stored) + TOKENS_WORTH_A_BRANCH > shared:
            return 0
        reported = 0
        while leader.life is life and leader.stage in _BEFORE_DECODING and leader.length < shared:
            if leader.length > reported:
                _note_progress_of_other(seq, reported := leader.length)
            yield Pause(WaitingFor.LEADER)
        return shared
