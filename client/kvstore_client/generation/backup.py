"""Gets one conversation to the daemon without ever holding a second copy of it.

While the conversation runs, `advance` copies out a slice of new rows at a time, and a checkpoint goes with
the last slice before it. Once the conversation rests, `lend` sends all that is left from the cache's own buffers.
"""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import NamedTuple

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput
from kvstore.wire.limits import BLOCK_TOKENS, MIB
from kvstore_client.generation.checkpoints import Checkpoint, cache_at
from kvstore_client.results import Saved
from kvstore_client.scope import Scope
from kvstore_client.tensors.layers import Cache
from kvstore_client.tensors.snapshot import Description, Snapshot
from kvstore_client.tensors.transfer import RowsMissing
from kvstore_client.tokens import Tokens

log = logging.getLogger("kvstore_client")

_SLICE_BYTES = 32 * MIB
# Checkpoints wait while the daemon is slow or away. This many always may, and more as long as they are small.
_WAITING_CHECKPOINTS = 3
_WAITING_BYTES = 256 * MIB
_MAX_CHECKPOINTS = 16
_STAYING_POWER = {pb.Checkpoint.USER: 1, pb.Checkpoint.BRANCH: 2, pb.Checkpoint.PUT: 3}

Check = Callable[[Cache, int], None]
"""Raises InvalidInput if this cache, of this length, must not be stored."""


class _Save(NamedTuple):
    ids: Tokens
    snapshot: Snapshot
    checkpoint: Checkpoint | None


def _whole_blocks(length: int) -> int:
    return length // BLOCK_TOKENS * BLOCK_TOKENS


class Backup:
    """Only the conversation's owner calls it. The saver's thread records results, while `_sending` is not done."""

    def __init__(self, scope: Scope, stored_rows: int = 0) -> None:
        self._scope = scope
        self.stored_rows = stored_rows
        """Leading tokens whose rows the daemon had when it was last heard from."""
        self._checkpoints: list[Checkpoint] = []
        self._sending: Future[Saved] | None = None
        self._token_bytes = self._sent_bytes = 0
        self._paused = False
        """A save failed. The next attempt is `lend`."""
        self.was_refused = False
        self._went_back = False

    @property
    def waiting(self) -> list[Checkpoint]:
        """The checkpoints that the daemon lacks, in the order in which they were taken."""
        return [checkpoint for checkpoint in self._checkpoints if checkpoint.state is not None]

    @property
    def is_paused(self) -> bool:
        return self._paused

    @property
    def is_busy(self) -> bool:
        return self._sending is not None and not self._sending.done()

    @property
    def has_failed(self) -> bool:
        """For a conversation that was lent: whether the daemon did not get it."""
        return not self.is_busy and bool(self.waiting)

    def wait(self, timeout: float | None = None) -> bool:
        """Whether nothing is being sent any more."""
        if self._sending and timeout != 0:
            wait([self._sending], timeout)
        return not self.is_busy

    def add(self, checkpoint: Checkpoint) -> None:
        waiting = [*self.waiting, checkpoint]
        while len(waiting) > _WAITING_CHECKPOINTS and (
            len(waiting) > _MAX_CHECKPOINTS or sum(each.nbytes for each in waiting) > _WAITING_BYTES
        ):
            # The oldest goes, but one that other conversations will start from goes last.
            first = min(waiting[:-1], key=lambda each: _STAYING_POWER.get(each.role, 0))
            if first.role == pb.Checkpoint.PUT and not self._paused:
                break
            waiting.remove(first)
        self._checkpoints = waiting

    def skip_optional(self) -> None:
        """Before another checkpoint is taken. Large ones that few prompts would start from are not worth the memory."""
        self._checkpoints = [each for each in self.waiting if not (each.is_optional and each.nbytes > _SLICE_BYTES)]

    @property
    def holds_large_state(self) -> bool:
        return any(checkpoint.nbytes > _SLICE_BYTES for checkpoint in self.waiting)

    def catch_up(self, ids: Tokens, cache: Cache, check: Check, patience: float) -> None:
        """Waits until the daemon has the checkpoints so far, or for that many seconds."""
        deadline = time.monotonic() + patience
        self.advance(ids, cache, check, patience)
        self.wait(max(deadline - time.monotonic(), 0))

    def advance(self, ids: Tokens, cache: Cache, check: Check, patience: float = 0, in_prefill: bool = False) -> None:
        """Sends the next slice if the last has arrived, and goes on for up to `patience` seconds.

        In a prefill, where the cache holds just `ids`, rows go ahead of the checkpoints that will need them.
        """
        deadline = time.monotonic() + patience
        while not self._paused and (in_prefill or self.waiting) and self.wait(max(deadline - time.monotonic(), 0)):
            try:
                save = None if self._paused else self._next_slice(ids, cache, check, in_prefill)
            except InvalidInput as error:
                self._refuse(error)
                return
            if save is None:
                return
            self._submit([save], save.snapshot.held_bytes)
            del save
            if time.monotonic() >= deadline:
                return

    def _next_slice(self, ids: Tokens, cache: Cache, check: Check, in_prefill: bool) -> _Save | None:
        checkpoint = next(iter(self.waiting), None)
        first = _whole_blocks(self.stored_rows)
        if checkpoint and checkpoint.state is not None:
            length, cache = checkpoint.length, cache_at(checkpoint.length, checkpoint.state, cache)
        elif in_prefill and (_whole_blocks(len(ids)) - first) * (self._token_bytes or _SLICE_BYTES) >= _SLICE_BYTES:
            length = len(ids)
        else:
            return None
        description = self._describe(cache, length, check)
        self._token_bytes = max(description.token_bytes, 1)
        end = first + max(_whole_blocks(_SLICE_BYTES // self._token_bytes), BLOCK_TOKENS)
        if checkpoint and length <= end + BLOCK_TOKENS:
            description.checkpoint.role = checkpoint.role
            rows = range(min(first, _whole_blocks(length - 1)), length)
            return _Save(ids[:length], Snapshot(description, rows), checkpoint)
        if end > length:
            return None
        return _Save(ids[:end], Snapshot(description, range(first, end), rows_only=True), None)

    def lend(self, ids: Tokens, cache: Cache, check: Check, shorter_than: int | None = None) -> Future[Saved] | None:
        """Sends the waiting checkpoints and whatever rows the daemon lacks, with no copy.

        Until the result is done, an update to the cache makes MLX copy all of it.
        """
        saves = []
        for checkpoint in self.waiting:
            state, length = checkpoint.state, checkpoint.length
            if state is None or self.was_refused or (shorter_than is not None and length >= shorter_than):
                continue
            try:
                description = self._describe(cache_at(length, state, cache), length, check)
            except InvalidInput as error:
                self._refuse(error)
                break
            description.checkpoint.role = checkpoint.role
            saves.append(_Save(ids[:length], Snapshot(description), checkpoint))
        if not saves:
            return None
        self._submit(saves, max(save.snapshot.held_bytes for save in saves))
        return self._sending

    def _describe(self, cache: Cache, length: int, check: Check) -> Description:
        description = self._scope.describe(cache, length)
        check(cache, length)
        return description

    def _refuse(self, error: InvalidInput) -> None:
        log.warning("this cache cannot be saved: %s", error)
        self.was_refused = self._paused = True

    def _submit(self, saves: list[_Save], held_bytes: int) -> None:
        self._sending = self._scope.link.saver.submit(lambda: self._send(saves), held_bytes)

    def _send(self, saves: list[_Save]) -> Saved:
        """On the saver's thread."""
        saved = Saved(self.stored_rows, 0, None)
        for ids, snapshot, checkpoint in saves:
            if checkpoint and checkpoint.state is None:
                continue  # It was on its way already when the cache was lent.
            try:
                saved = self._scope.send(ids, snapshot)
            except RowsMissing as missing:
                # The daemon has restarted or evicted. Go back once: it may have no room to keep what it is sent.
                self.stored_rows, self._paused, self._went_back = missing.length, self._went_back, True
                return Saved(missing.length, 0, str(missing))
            except Exception:
                self._paused = True
                raise
            if not saved:
                self._paused = True
                return saved
            self.stored_rows = max(self.stored_rows, saved.length)
            self._sent_bytes += saved.sent_bytes
            if checkpoint:
                checkpoint.state = None
        return Saved(saved.length, self._sent_bytes, None)
