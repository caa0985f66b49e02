"""The sequences that are decoding, and which of them share a batch."""

import logging
from typing import NamedTuple

from kvstore_client.caching.checkpoints import state_of
from kvstore_client.runtime.batching import Batch, can_batch
from kvstore_client.runtime.decoding import Outcome, decode_alone
from kvstore_client.runtime.prefill import quantize_if_due
from kvstore_client.runtime.sequence import Sequence

log = logging.getLogger("kvstore_client")

_TOKENS_BETWEEN_REPLY_CHECKPOINTS = 64


class BatchFailure(NamedTuple):
    """Says that a sequence has lost its cache with its batch. Nothing tells which sequence was at fault."""

    error: Exception


def _is_due_for_a_checkpoint(seq: Sequence) -> bool:
    is_wanted = seq.options is not None and seq.options.may_miss_tokens and not (seq.draft or seq.own_decoding)
    return is_wanted and bool(seq.reply) and len(seq.reply) % _TOKENS_BETWEEN_REPLY_CHECKPOINTS == 0


class Decoder:
    """Decodes a lone sequence in place, on its own cache, and several in a batch for as long as they are several."""

    def __init__(self) -> None:
        self._batch_of: dict[Sequence, Batch | None] = {}
        self._batches: list[Batch] = []
        self._failed: dict[Sequence, BatchFailure] = {}
        self._is_arranged = True

    @property
    def batch_bytes(self) -> int:
        return sum(batch.nbytes for batch in self._batches)

    def add(self, seq: Sequence) -> None:
        """Takes a sequence whose prefill has ended."""
        seq.life.conversation.is_decoding = True
        self._batch_of[seq] = None
        self._is_arranged = False

    def remove(self, seqs: list[Sequence]) -> None:
        """Lets sequences go. Each gets its own cache back, or none if its batch has failed."""
        self._leave_batches([seq for seq in seqs if seq in self._batch_of])
        for seq in seqs:
            self._batch_of.pop(seq, None)
            self._failed.pop(seq, None)

    def _leave_batches(self, seqs: list[Sequence]) -> None:
        for batch in list(self._batches):
            leaving = [seq for seq in batch.seqs if seq in seqs]
            if len(leaving) == len(batch.seqs) - 1:
                leaving = list(batch.seqs)
            if not leaving:
                continue
            self._is_arranged = False
            try:
                batch.leave(leaving)
            except Exception as error:
                self._drop(batch, error)
                continue
            self._batch_of |= dict.fromkeys(leaving)
            if not batch.seqs:
                self._batches.remove(batch)

    def _drop(self, batch: Batch, error: Exception) -> None:
        log.exception("a batch failed; its %d requests go on one by one", len(batch.seqs))
        self._batches.remove(batch)
        for seq in batch.seqs:
            seq.life.conversation.cache, self._batch_of[seq] = [], None
            self._failed[seq] = BatchFailure(error.with_traceback(None))

    def _arrange(self) -> None:
        """Puts each sequence that can be batched into the first batch that will have it."""
        self._is_arranged = True
        if len(self._batch_of) < 2:
            return
        joining: dict[Batch, list[Sequence]] = {batch: [] for batch in self._batches}
        for seq, its_batch in self._batch_of.items():
            if its_batch or seq in self._failed or not can_batch(seq):
                continue
            batch = next((batch for batch, others in joining.items() if batch.accepts(seq, others)), None)
            joining.setdefault(batch or Batch(seq), []).append(seq)
        for batch, seqs in joining.items():
            if not seqs or len(batch.seqs) + len(seqs) < 2:
                continue
            if batch not in self._batches:
                self._batches.append(batch)
            self._batch_of |= dict.fromkeys(seqs, batch)
            try:
                batch.join(seqs)
            except Exception as error:
                self._drop(batch, error)

    def step(self) -> dict[Sequence, Outcome | BatchFailure]:
        """Takes every sequence a step further. The caller removes those that end or fail."""
        outcomes: dict[Sequence, Outcome | BatchFailure] = dict(self._quantize_batched())
        if not self._is_arranged:
            self._arrange()
        for batch in list(self._batches):
            num_sent = [len(seq.reply) for seq in batch.seqs]
            try:
                stepped = batch.step()
                for seq in filter(_is_due_for_a_checkpoint, batch.seqs):
                    seq.life.keep_reply_checkpoint(seq.length, batch.state_of(seq), batch.nbytes // len(batch.seqs))
                outcomes.update(zip(batch.seqs, stepped, strict=True))
            except Exception as error:
                for seq, count in zip(batch.seqs, num_sent, strict=True):
                    del seq.reply[count:]
                self._drop(batch, error)
        for seq, its_batch in self._batch_of.items():
            if not (its_batch or seq in self._failed or seq in outcomes):
                outcomes[seq] = self._step_alone(seq)
        return outcomes | self._failed

    def _step_alone(self, seq: Sequence) -> Outcome:
        was_float, is_first_step = seq.life.is_float, seq.drawn is None
        seq.is_in_step = True
        try:
            tokens = decode_alone(seq)
            if _is_due_for_a_checkpoint(seq):
                seq.life.keep_reply_checkpoint(seq.length, state_of(seq.cache), seq.life.conversation.nbytes)
        except Exception as error:
            return error
        seq.is_in_step = False
        if (is_first_step and not (seq.draft or seq.own_decoding)) or was_float != seq.life.is_float:
            self._is_arranged = False
        return tokens

    def _quantize_batched(self) -> dict[Sequence, Exception]:
        """Moves sequences that have grown long enough out of their float batch, and quantizes them. Returns errors."""
        due = [seq for batch in self._batches for seq in batch.seqs if seq.life.is_due_for_quantizing(seq.length)]
        errors = {}
        if due:
            self._leave_batches(due)
        for seq in due:
            try:
                if seq not in self._failed:
                    quantize_if_due(seq)
            except Exception as error:
                errors[seq], seq.may_batch, seq.is_in_step = error, False, True
        return errors
