"""The turns that are decoding, and which of them share a batch."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvstore_client.generation.batching import Batch, can_batch
from kvstore_client.generation.checkpoints import state_of
from kvstore_client.generation.decoding import Outcome, decode_alone
from kvstore_client.generation.turn import Turn

log = logging.getLogger("kvstore_client")

_TOKENS_BETWEEN_MARKS = 64


@dataclass
class Seat:
    """How one turn is to be decoded."""

    max_tokens: int
    num_draft_tokens: int
    is_streamed: bool
    may_batch: bool
    batch: Batch | None = None


class Lost(NamedTuple):
    """The turn's batch failed, and its cache with it. `sent` is the reply as far as the caller has seen it."""

    sent: list[int]


class Decoder:
    """A lone turn decodes in place, on its own cache. Several share a batch, for as long as they are several."""

    def __init__(self) -> None:
        self._seats: dict[Turn, Seat] = {}
        self._batches: list[Batch] = []
        self._lost: dict[Turn, Lost] = {}
        self._is_arranged = True

    @property
    def batch_bytes(self) -> int:
        return sum(batch.nbytes for batch in self._batches)

    def add(self, turn: Turn, seat: Seat) -> None:
        self._seats[turn] = seat
        self._is_arranged = False

    def remove(self, turns: Sequence[Turn]) -> None:
        """Each gets its own cache back, or none if its batch has failed."""
        self._leave_batches([turn for turn in turns if turn in self._seats])
        for turn in turns:
            self._seats.pop(turn, None)
            self._lost.pop(turn, None)

    def _leave_batches(self, turns: Sequence[Turn]) -> None:
        for batch in list(self._batches):
            leaving = [turn for turn in batch.turns if turn in turns]
            if len(leaving) == len(batch.turns) - 1:
                leaving = list(batch.turns)
            if not leaving:
                continue
            self._is_arranged = False
            try:
                batch.leave(leaving)
            except Exception:
                self._lose(batch)
                continue
            for turn in leaving:
                self._seats[turn].batch = None
            if not batch.turns:
                self._batches.remove(batch)

    def _lose(self, batch: Batch) -> None:
        """Nothing says which turn was at fault, so each is to be computed again on its own."""
        log.exception("a batch failed; its %d requests go on one by one", len(batch.turns))
        self._batches.remove(batch)
        for turn in batch.turns:
            self._lose_turn(turn)

    def _lose_turn(self, turn: Turn) -> None:
        turn.conversation.cache, self._seats[turn].batch = [], None
        self._lost[turn] = Lost(list(turn.reply))

    def _arrange(self) -> None:
        """Puts each turn that can be batched into the first batch that will have it."""
        joining: dict[Batch, list[Turn]] = {batch: [] for batch in self._batches}
        for turn, seat in self._seats.items():
            if seat.batch or not seat.may_batch or turn in self._lost or not can_batch(turn):
                continue
            batch = next((batch for batch, others in joining.items() if batch.accepts(turn, others)), None)
            batch = batch or Batch(turn.runner.model, turn.is_quantized)
            joining.setdefault(batch, []).append(turn)
        for batch, turns in joining.items():
            if not turns or len(batch.turns) + len(turns) < 2:
                continue
            if batch not in self._batches:
                self._batches.append(batch)
            for turn in turns:
                self._seats[turn].batch = batch
            try:
                batch.join(turns)
            except Exception:
                self._lose(batch)
        self._is_arranged = True

    def step(self) -> dict[Turn, Outcome | Lost]:
        """Takes every turn a step further. The caller removes those that end, fail or are lost."""
        self._requantize()
        if not self._is_arranged:
            self._arrange()
        outcomes: dict[Turn, Outcome | Lost] = {}
        for batch in list(self._batches):
            sent = [len(turn.reply) for turn in batch.turns]
            try:
                stepped = batch.step()
                for turn in filter(self._is_due_for_a_mark, batch.turns):
                    turn.mark(batch.state_of(turn), batch.nbytes // len(batch.turns))
                outcomes.update(zip(batch.turns, stepped, strict=True))
            except Exception:
                for turn, count in zip(batch.turns, sent, strict=True):
                    del turn.reply[count:]
                self._lose(batch)
        for turn, seat in self._seats.items():
            if not seat.batch and turn not in self._lost:
                outcomes[turn] = self._step_alone(turn, seat)
        return outcomes | self._lost

    def _step_alone(self, turn: Turn, seat: Seat) -> Outcome:
        could_batch, was_quantized = turn.may_join_a_batch, turn.is_quantized
        try:
            tokens = decode_alone(turn, seat.max_tokens, seat.num_draft_tokens)
            if self._is_due_for_a_mark(turn):
                turn.mark(state_of(turn.conversation.cache), turn.conversation.nbytes)
        except Exception as error:
            return error
        if (could_batch, was_quantized) != (turn.may_join_a_batch, turn.is_quantized):
            self._is_arranged = False
        return tokens

    def _is_due_for_a_mark(self, turn: Turn) -> bool:
        return self._seats[turn].is_streamed and bool(turn.reply) and len(turn.reply) % _TOKENS_BETWEEN_MARKS == 0

    def _requantize(self) -> None:
        """A float batch cannot hold quantized rows, so a turn that has grown long enough moves out first."""
        due = [turn for batch in self._batches for turn in batch.turns if turn.is_due_for_quantizing]
        if not due:
            return
        self._leave_batches(due)
        for turn in due:
            try:
                if turn not in self._lost:
                    turn.quantize_if_due()
            except Exception:
                self._lose_turn(turn)
