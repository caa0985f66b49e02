"""The one copy of a conversation that a worker holds."""

from dataclasses import dataclass

from kvstore.wire.images import before_image
from kvstore_client.generation.backup import Backup
from kvstore_client.generation.checkpoints import State
from kvstore_client.scope import Scope
from kvstore_client.tensors.layers import Cache, cuts_anywhere, is_quantized, keeps_all_rows, leaves, size_of
from kvstore_client.tokens import Tokens, common_length


@dataclass(eq=False)
class Conversation:
    """A cache and its tokens. It belongs to one turn at a time, and to the live caches between turns."""

    scope: Scope
    ids: Tokens
    cache: Cache
    """Empty while its rows are in a batch."""
    backup: Backup
    is_decoding: bool = False
    """The cache is ahead of `ids`, which catch up when the turn ends."""
    kept_by_next_turn: int | None = None
    """A prompt that shares this many tokens is the conversation's next turn. Default: all of them."""
    kind: str = "assistant"
    """As mlx-lm's server counts caches."""

    @property
    def nbytes(self) -> int:
        earlier = [checkpoint for checkpoint in self.backup.waiting if checkpoint.length < len(self.ids)]
        return size_of(self.cache) + sum(each.nbytes for each in earlier)

    def row_lengths(self, prompt: Tokens) -> range:
        """The prefixes of a prompt for which the layers that keep every row can be cut from this cache."""
        if not self.cache:
            return range(0)
        longest = before_image(prompt, min(common_length(self.ids, prompt), len(prompt) - 1))
        shortest = min(self.scope.quantized_from, len(self.ids)) if is_quantized(self.cache) else 1
        return range(max(shortest, 1), longest + 1)

    def _state_lengths(self) -> list[int]:
        lengths = [checkpoint.length for checkpoint in self.backup.waiting]
        return lengths if self.is_decoding else [*lengths, len(self.ids)]

    def reach(self, prompt: Tokens) -> int:
        """How much of a prompt it serves with no help from the daemon."""
        rows = self.row_lengths(prompt)
        if rows and cuts_anywhere(self.cache):
            return rows[-1]
        lengths = (length for length in self._state_lengths() if length in rows)
        return max((length for length in lengths if before_image(prompt, length) == length), default=0)

    def state_at(self, length: int) -> State | None:
        """For a length that `reach` gave. None if that checkpoint has since gone to the daemon."""
        if cuts_anywhere(self.cache) or (length == len(self.ids) and not self.is_decoding):
            return [None if keeps_all_rows(layer) else layer for layer in leaves(self.cache)]
        return next((each.state for each in self.backup.waiting if each.length == length), None)

    def is_continued_by(self, prompt: Tokens) -> bool:
        """Whether the prompt should get this cache itself, and not a copy of the part that they share."""
        shared = common_length(self.ids, prompt)
        is_next_turn = shared >= (len(self.ids) if self.kept_by_next_turn is None else self.kept_by_next_turn)
        # After an edit near the end, the daemon still has what is cut off.
        return is_next_turn or (shared >= len(self.ids) * 3 // 4 and not self.backup.has_failed)
