"""The one copy of a conversation that a worker holds."""

from concurrent.futures import Future
from dataclasses import dataclass

from kvstore.wire.limits import MAX_TOKENS
from kvstore_client.caching.checkpoints import Checkpoint, LayerState
from kvstore_client.caching.save_queue import CacheCheck, SaveQueue
from kvstore_client.caching.scope import Scope
from kvstore_client.results import Saved
from kvstore_client.tensors.layers import Cache, cuts_anywhere, is_quantized, keeps_all_rows, leaves, size_of
from kvstore_client.tokens import Tokens, common_length, hit_boundary


@dataclass(eq=False)
class Conversation:
    """Holds a cache and its tokens. It belongs to one request at a time, and to the live caches between requests."""

    scope: Scope
    ids: Tokens
    cache: Cache
    """Empty while its rows are in a batch."""
    saves: SaveQueue
    reusable_length: int = MAX_TOKENS
    """Rows past this are right for this prompt alone."""
    is_decoding: bool = False
    """The cache is ahead of `ids`, which catch up when the request ends."""
    kept_by_next_turn: int | None = None
    """A prompt that shares this many tokens is the conversation's next turn. Default: all of them."""
    at_opener: Checkpoint | None = None
    """Serves a next turn that drops the reply, even if the daemon has had to evict the conversation."""
    kind: str = "assistant"
    """As mlx-lm's server counts caches."""
    idle_since: int = 0

    @property
    def _checkpoints(self) -> list[Checkpoint]:
        """Those whose state is in the worker, one for each length."""
        held = [*self.saves.unsent, *filter(None, [self.at_opener])]
        return list({checkpoint.length: checkpoint for checkpoint in held}.values())

    @property
    def nbytes(self) -> int:
        earlier = [checkpoint for checkpoint in self._checkpoints if checkpoint.length < len(self.ids)]
        return size_of(self.cache) + sum(each.nbytes for each in earlier)

    def is_evicted(self, idle_since: int | None = None) -> bool:
        """Returns True if the worker has heard of an eviction that covers it."""
        return self.scope.is_evicted(lambda: self.ids, idle_since)

    def save_without_copy(self, check: CacheCheck) -> Future[Saved] | None:
        """Sends what the daemon lacks from the cache's own buffers."""
        return self.saves.save_without_copy(self.ids, self.cache, check)

    def row_lengths(self, prompt: Tokens) -> range:
        """Returns the prefixes of a prompt for which the layers that keep every row can be cut from this cache."""
        if not self.cache:
            return range(0)
        shared = min(common_length(self.ids, prompt), len(prompt) - 1, self.reusable_length)
        shortest = self.saves.quantizing.shortest if is_quantized(self.cache) else 1
        return range(max(shortest, 1), hit_boundary(prompt, shared, self.scope.grid) + 1)

    def reach(self, prompt: Tokens) -> int:
        """Returns how much of a prompt it serves with no help from the daemon."""
        rows = self.row_lengths(prompt)
        if rows and cuts_anywhere(self.cache):
            return rows[-1]
        with_state = [checkpoint.length for checkpoint in self._checkpoints]
        if not self.is_decoding:
            with_state.append(len(self.ids))
        usable = (at for at in with_state if at in rows and hit_boundary(prompt, at, self.scope.grid) == at)
        return max(usable, default=0)

    def state_at(self, length: int) -> list[LayerState] | None:
        """Returns the state for a length that `reach` gave, or None if that checkpoint has since gone to the daemon."""
        if cuts_anywhere(self.cache) or (length == len(self.ids) and not self.is_decoding):
            return [None if keeps_all_rows(layer) else layer for layer in leaves(self.cache)]
        return next((each.state for each in self._checkpoints if each.length == length), None)

    def is_continued_by(self, prompt: Tokens) -> bool:
        """Returns whether the prompt should get this cache itself, and not a copy of the part that they share."""
        shared = common_length(self.ids, prompt)
        is_next_turn = shared >= (len(self.ids) if self.kept_by_next_turn is None else self.kept_by_next_turn)
        # After an edit near the end, the daemon still has what is cut off.
        return is_next_turn or (shared >= len(self.ids) * 3 // 4 and not self.saves.has_failed)
