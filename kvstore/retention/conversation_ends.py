"""Which checkpoints and tips go when a conversation is evicted: all that no other conversation goes on from."""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from kvstore.format.records import Kind, Record, cell_of
from kvstore.matching.conversations import is_covered, tag_of, tips_below
from kvstore.matching.prompt import Prompt, prompt_of
from kvstore.retention import rules
from kvstore.retention.pruning import point_of
from kvstore.v1 import kvstore_pb2 as pb


class Evicted(NamedTuple):
    """Names the conversations that are to go."""

    starts: Mapping[bytes, int]
    """By id: how many tokens were stored already when each began."""
    tips: Sequence[bytes]
    """The keys of their tips, as they were when they were looked up."""


class ConversationEnds:
    """Walks back from each tip of the conversations, as far as another conversation or a prompt that is to stay."""

    def __init__(self, prompt: Prompt, evicted: Evicted, others: Container[bytes]) -> None:
        """The keys in `others` are pinned for other prompts."""
        self._prompt, self._tree, self._starts, self._others = prompt, prompt.tree, evicted.starts, others
        tips = filter(None, map(self._tree.find, evicted.tips))
        self._pending = [tip for tip in tips if tip.root == prompt.chain.root.key]
        self._own_tips = {tip.key for tip in self._pending}
        self._own_subtrees: set[bytes] = set()

    def points(self) -> Iterator[rules.Point]:
        """Yields the checkpoints that go, and the tips, whose checkpoints may never have been written."""
        yield from self._along(self._prompt, min(self._starts.values()))
        while self._pending:
            tip = self._pending.pop()
            yield rules.Point(tip.end, pb.Checkpoint.REPLY, tip.created, tip.key)
            if prompt := prompt_of(self._tree, tip):
                yield from self._along(prompt, tag_of(tip).start)

    def _along(self, prompt: Prompt, start: int) -> Iterator[rules.Point]:
        # The conversation may have gone on since it was looked up, and this finds its new tips.
        last_cell = cell_of(prompt.length)
        self._leads_to_another(prompt.anchor(last_cell), prompt.cell_tokens(last_cell))
        is_made_of_puts = False
        for checkpoint in prompt.checkpoints(0, prompt.matched):
            point = point_of(checkpoint)
            if point.length == prompt.length:
                is_made_of_puts = point.role == pb.Checkpoint.PUT
            elif self._leads_to_another(checkpoint.parent, checkpoint.tokens):
                return
            elif point.role == pb.Checkpoint.PUT:
                is_an_earlier_turn = is_made_of_puts and point.length > start and point.key not in self._others
                if not is_an_earlier_turn:
                    return  # It was stored for its own sake, as by `warm`.
            yield point

    def _leads_to_another(self, parent: bytes, tokens: bytes) -> bool:
        """Returns True if another conversation has those tokens of a cell. It notes any own tips that it meets."""
        for block in self._tree.sharing(parent, Kind.BLOCK, tokens):
            if any(map(self._is_anothers, tips_below(self._tree, block, self._own_subtrees))):
                return True
            self._own_subtrees.add(block.key)
        return False

    def _is_anothers(self, tip: Record) -> bool:
        if tip.key in self._own_tips:
            return False
        if tag_of(tip).conversation not in self._starts:
            return tip.key in self._others or not is_covered(self._tree, tip)
        if not is_covered(self._tree, tip):
            self._own_tips.add(tip.key)
            self._pending.append(tip)
        return False
