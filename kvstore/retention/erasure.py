"""What goes when one prompt is evicted on purpose: all of its tokens and rows that no other stored prompt has."""

import bisect
import itertools
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from kvstore.format.records import Chain, Kind, Record, common_tokens
from kvstore.matching.prompt import Prompt, prompt_of
from kvstore.retention import rules
from kvstore.retention.conversation_ends import ConversationEnds, Evicted
from kvstore.retention.pruning import Removal, branches_of, point_of
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.limits import BLOCK_TOKENS, TOKEN_BYTES


class Cut(NamedTuple):
    """Replaces a block or a run of window rows with its first rows, which another prompt needs."""

    chain: Chain
    whole: Record
    kept: Record


def _points_of_prompt(prompt: Prompt, others: Container[bytes]) -> list[rules.Point]:
    """Returns the checkpoints of tokens that are no conversation's latest request, and the replies to them."""
    line = [point_of(checkpoint) for checkpoint in prompt.checkpoints(0, prompt.matched)]

    def as_asked_for(point: rules.Point) -> rules.Point:
        return point._replace(role=pb.Checkpoint.PUT) if point.key in others else point

    def branches(start: int, end: int) -> Iterator[rules.Branch]:
        for branch in branches_of(prompt, start, end):
            yield branch._replace(points=map(as_asked_for, branch.points))

    def dead_ends() -> Iterator[rules.Point]:
        """Yields the replies whose checkpoints were never written, back to where another conversation leaves."""
        for start in range(prompt.matched // BLOCK_TOKENS * BLOCK_TOKENS, -1, -BLOCK_TOKENS):
            for branch in branches(start, start + BLOCK_TOKENS - 1):
                roles = (point.role for point in branch.points)
                if (role := next(roles, None)) is None:
                    yield from branch.dead_ends
                elif any(each != pb.Checkpoint.REPLY for each in itertools.chain([role], roles)):
                    return

    points = rules.owned(line, prompt.length, prompt.matched, branches)
    if prompt.chain.geometry.has_state:
        points += (point for point in dead_ends() if point.key not in others)
    return points


def _own_removal(prompt: Prompt, evicted: Evicted | None, others: Container[bytes]) -> Removal:
    points = list(ConversationEnds(prompt, evicted, others).points()) if evicted else _points_of_prompt(prompt, others)
    # A checkpoint in the first cell that is lacking may have outlived its block.
    end_of_cell = (prompt.matched // BLOCK_TOKENS + 1) * BLOCK_TOKENS
    points += map(point_of, prompt.checkpoints(prompt.matched, min(prompt.length, end_of_cell)))
    removal = Removal(prompt.tree)
    removal.add_checkpoints(points)
    removal.add_unneeded_rows(prompt)
    return removal


def own_records(prompt: Prompt, evicted: Evicted | None, others: Container[bytes]) -> list[Record]:
    """Returns the records that only this prompt needs, or only the conversations that it ends; children first.

    The keys in `others` are known to be of other prompts, even where they look like replies that this one dropped.
    """
    return list(_own_removal(prompt, evicted, others).gone.values())


def _is_topmost_block(record: Record, gone: Container[bytes]) -> bool:
    return record.kind == Kind.BLOCK and (record.parent == record.root or record.parent not in gone)


class Erasure:
    """Plans a prompt's eviction down to the token: a record that it shares in part is cut back to that part."""

    def __init__(
        self, prompt: Prompt, evicted: Evicted | None, others: Container[bytes], spared: Iterable[Record] = ()
    ) -> None:
        """The first three are as for `own_records`. The `spared` records are left over from an earlier attempt."""
        self._prompt, self._tree, self._chain = prompt, prompt.tree, prompt.chain
        self._removal = _own_removal(prompt, evicted, others)
        self._gone = self._removal.gone
        self.cuts: list[Cut] = []
        for record in spared:
            if record.root == self._chain.root.key and (its_prompt := prompt_of(self._tree, record)):
                self._removal.add_unneeded_rows(its_prompt)
                self._cut_windows(record.parent, record.tokens)
        for parent, tokens in sorted(self._removal.last_cells):
            self._cut_blocks(parent, tokens)
        for block in self.records:
            if _is_topmost_block(block, self._gone):
                self._cut_windows(block.parent, block.tokens)
        for parent, tokens in sorted(self._removal.last_cells):  # Window rows may have outlived their block.
            self._cut_windows(parent, tokens)

    @property
    def records(self) -> list[Record]:
        """Returns what is to go once the cuts have been stored, children first."""
        return list(self._gone.values())

    def _cut(self, record: Record, end: int) -> None:
        self._gone[record.key] = record
        if end > record.start:
            tokens = record.tokens[: (end - record.cell_start) * TOKEN_BYTES]
            kept = self._chain.rows(record.parent, tokens, record.track, record.start, end)
            self.cuts.append(Cut(self._chain, record, kept))

    def _cut_blocks(self, parent: bytes, tokens: bytes) -> None:
        tree = self._tree
        for block in {*tree.sharing(parent, Kind.BLOCK, tokens), *tree.along(parent, tokens, Kind.BLOCK)}:
            if block.key not in self._gone and not self._removal.any_left(tree.children(block.key)):
                checkpoints = tree.along(parent, block.tokens, Kind.CHECKPOINT)
                end = max((each.end for each in checkpoints if each.key not in self._gone), default=0)
                if end < block.end:
                    self._cut(block, end)

    def _cut_windows(self, parent: bytes, tokens: bytes) -> None:
        for track in self._chain.geometry.windows:
            for run in list(self._tree.along(parent, tokens, Kind.WINDOW, track)):
                if run.key not in self._gone and (end := self._end_of_what_stays(run)) < run.end:
                    self._cut(run, end)

    def _end_of_what_stays(self, record: Record) -> int:
        """Returns the position up to which some block that stays has the record's tokens."""

        def is_lacking(count: int) -> bool:
            return not self._removal.has_block(record.parent, record.tokens[: count * TOKEN_BYTES])

        count = bisect.bisect_left(range(1, record.end - record.cell_start + 1), True, key=is_lacking)
        blocks = (cut.kept for cut in self.cuts if (cut.kept.kind, cut.kept.parent) == (Kind.BLOCK, record.parent))
        return record.cell_start + max([count, *(common_tokens(block.tokens, record.tokens) for block in blocks)])

    def prefixes(self) -> set[bytes]:
        """Returns token sequences such that any conversation with a token that goes begins with one of them."""
        prompt = self._prompt
        found = {prompt.tokens} if prompt.matched < prompt.length else set()
        for block in self._gone.values():
            if _is_topmost_block(block, self._gone) and (end := self._end_of_what_stays(block)) < block.end:
                its_prompt = prompt_of(self._tree, block) or prompt
                found.add(its_prompt.tokens[: (end + 1) * TOKEN_BYTES])
        return found
