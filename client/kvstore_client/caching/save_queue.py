"""Gets one conversation to the daemon without ever holding a second copy of it.

While the conversation runs, new rows are copied out a slice at a time, and a checkpoint goes with the last slice
before it. Once the conversation rests, all that is left is sent from the cache's own buffers.
"""

import logging
from collections.abc import Callable
from concurrent.futures import Future

from kvstore.wire.errors import InvalidInput
from kvstore.wire.limits import BLOCK_TOKENS, MIB
from kvstore_client.caching.checkpoints import LARGE_STATE_BYTES, Checkpoint, cache_at, within_bounds
from kvstore_client.caching.scope import Quantizing, Scope
from kvstore_client.caching.sending import Save, Sender
from kvstore_client.results import Saved
from kvstore_client.tensors.layers import Cache
from kvstore_client.tensors.snapshot import Description, Snapshot
from kvstore_client.tokens import Tokens

log = logging.getLogger("kvstore_client")

_SLICE_BYTES = 32 * MIB

CacheCheck = Callable[[Cache, int], None]
"""Raises InvalidInput if this cache, of this length, must not be stored. It knows the model, so no queue keeps it."""


def _whole_blocks(length: int) -> int:
    return length // BLOCK_TOKENS * BLOCK_TOKENS


class SaveQueue:
    """Holds the checkpoints that the daemon lacks, and turns them into saves. Only the cache's owner calls it."""

    def __init__(self, scope: Scope, stored_rows: int = 0, quantizing: Quantizing | None = None) -> None:
        self._scope, self.sender = scope, Sender(scope, stored_rows)
        self.quantizing = quantizing or Quantizing(scope.quantized_from)
        """It counts only if the rows are quantized."""
        self._checkpoints: list[Checkpoint] = []
        self._token_bytes = 0
        self.was_refused = False

    @property
    def unsent(self) -> list[Checkpoint]:
        """The checkpoints that the daemon lacks, in the order in which they were taken."""
        return [checkpoint for checkpoint in self._checkpoints if checkpoint.state is not None]

    @property
    def is_paused(self) -> bool:
        """Whether a slice has failed or was refused, so that no more are sent."""
        return self.was_refused or self.sender.has_failed

    @property
    def has_failed(self) -> bool:
        """Whether the daemon did not get a conversation that has come to rest."""
        return not self.sender.is_busy and bool(self.unsent)

    @property
    def holds_large_state(self) -> bool:
        return any(checkpoint.nbytes > LARGE_STATE_BYTES for checkpoint in self.unsent)

    def add(self, checkpoint: Checkpoint) -> None:
        """Queues a checkpoint, and drops older ones if too many are waiting."""
        self._checkpoints = within_bounds([*self.unsent, checkpoint], may_drop_puts=self.is_paused)

    def drop(self, condition: Callable[[Checkpoint], bool]) -> list[Checkpoint]:
        """Takes checkpoints out of the queue, and returns them."""
        dropped = list(filter(condition, self.unsent))
        self._checkpoints = [each for each in self._checkpoints if each not in dropped]
        return dropped

    def send_slice(self, ids: Tokens, cache: Cache, check: CacheCheck, rows_ahead: bool = False) -> bool:
        """Copies out and sends the next slice of a running cache, and returns whether there was one to send.

        With `rows_ahead`, for a cache that holds just `ids`, rows go ahead of the checkpoints that will need them.
        """
        if self.is_paused or self.sender.is_busy:
            return False
        try:
            save = self._next_slice(ids, cache, check, rows_ahead)
        except InvalidInput as error:
            self._refuse(error)
            return False
        if save:
            self.sender.submit([save])
        return save is not None

    def _next_slice(self, ids: Tokens, cache: Cache, check: CacheCheck, rows_ahead: bool) -> Save | None:
        checkpoint = next(iter(self.unsent), None)
        first = _whole_blocks(self.sender.stored_rows)
        if checkpoint and checkpoint.state is not None:
            length, cache = checkpoint.length, cache_at(checkpoint.length, checkpoint.state, cache)
        elif rows_ahead and (_whole_blocks(len(ids)) - first) * (self._token_bytes or _SLICE_BYTES) >= _SLICE_BYTES:
            length = len(ids)
        else:
            return None
        description = self._describe(cache, length, check)
        self._token_bytes = max(description.token_bytes, 1)
        end = first + max(_whole_blocks(_SLICE_BYTES // self._token_bytes), BLOCK_TOKENS)
        if checkpoint and length <= end + BLOCK_TOKENS:
            description.checkpoint.role = checkpoint.role
            rows = range(min(first, _whole_blocks(length - 1)), length)
            return Save(ids[:length], Snapshot(description, rows), checkpoint)
        if end > length:
            return None
        return Save(ids[:end], Snapshot(description, range(first, end), rows_only=True), None)

    def save_without_copy(self, ids: Tokens, cache: Cache, check: CacheCheck) -> Future[Saved] | None:
        """Sends the unsent checkpoints, and whatever rows the daemon lacks, from the cache's own buffers.

        Until the result is done, an update to the cache makes MLX copy all of it.
        """
        saves = []
        for checkpoint in [] if self.was_refused else self.unsent:
            state, length = checkpoint.state, checkpoint.length
            if state is None:
                continue
            try:
                description = self._describe(cache_at(length, state, cache), length, check)
            except InvalidInput as error:
                self._refuse(error)
                break
            description.checkpoint.role = checkpoint.role
            saves.append(Save(ids[:length], Snapshot(description), checkpoint))
        return self.sender.submit(saves) if saves else None

    def _describe(self, cache: Cache, length: int, check: CacheCheck) -> Description:
        description = self._scope.describe(cache, length, self.quantizing)
        check(cache, length)
        return description

    def _refuse(self, error: InvalidInput) -> None:
        log.warning("this cache cannot be saved: %s", error)
        self.was_refused = True
