"""Applies the rules to the tree: what goes with some checkpoints, and which a conversation has outgrown."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from kvstore.format.records import Kind, Record, cell_of, common_tokens
from kvstore.matching.prompt import Prompt, prompt_of
from kvstore.matching.tree import Tree
from kvstore.retention import rules
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.images import is_shortly_before_image
from kvstore.wire.limits import BLOCK_TOKENS, TOKEN_BYTES


def point_of(checkpoint: Record) -> rules.Point:
    """Returns what the rules need to know of a checkpoint."""
    return rules.Point(checkpoint.end, checkpoint.checkpoint().role, checkpoint.created, checkpoint.key)


def _branch(prompt: Prompt, fork: int, child: Record) -> rules.Branch:
    dead_ends: list[rules.Point] = []

    def points() -> Iterator[rules.Point]:
        parents = set()
        for record in prompt.tree.descendants(child):
            if record.kind == Kind.CHECKPOINT:
                yield point_of(record)
            elif record.kind == Kind.BLOCK and prompt.chain.geometry.has_state and record.key not in parents:
                dead_ends.append(rules.Point(record.end, pb.Checkpoint.REPLY, record.created, record.key))
            if record.kind == Kind.BLOCK:
                parents.add(record.parent)

    return rules.Branch(fork, points(), dead_ends)


def branches_of(prompt: Prompt, start: int, end: int) -> Iterator[rules.Branch]:
    """Yields the branches that fork between two positions.

    It visits only what leaves the prompt from `start` to `end`, however many siblings leave elsewhere.
    """
    if start > end:
        return
    for cell in range(start // BLOCK_TOKENS, min(end // BLOCK_TOKENS, len(prompt.blocks)) + 1):
        tokens, first = prompt.cell_tokens(cell), cell * BLOCK_TOKENS
        shared, too_much = tokens[: max(start - first, 0) * TOKEN_BYTES], (end + 1 - first) * TOKEN_BYTES
        but_not = tokens[:too_much] if too_much <= len(tokens) else None
        for kind in (Kind.CHECKPOINT, Kind.BLOCK):
            for child in prompt.tree.sharing(prompt.anchor(cell), kind, shared, but_not):
                fork = first + common_tokens(child.tokens, tokens)
                if fork < child.end and fork <= end:
                    yield _branch(prompt, fork, child)


class Removal:
    """Collects the records that are to go, children first, and sees the tree as it will be without them."""

    def __init__(self, tree: Tree, made_by: float = math.inf) -> None:
        """Starts with nothing to go. Rows made after `made_by` stay, since their checkpoint may be on its way."""
        self._tree, self._made_by = tree, made_by
        self.gone: dict[bytes, Record] = {}
        self.last_cells: set[tuple[bytes, bytes]] = set()
        """Where the removal of a prompt's rows has stopped: the cell's parent, and the prompt's tokens in it."""

    def add_checkpoints(self, points: Iterable[rules.Point]) -> None:
        """Adds checkpoints, and the rows that only they need."""
        ends = [record for point in points if (record := self._tree.find(point.key))]
        self.gone |= {record.key: record for record in ends if record.kind == Kind.CHECKPOINT}
        for record in ends:
            if prompt := prompt_of(self._tree, record):
                self.add_unneeded_rows(prompt)

    def any_left(self, records: Iterable[Record], but: bytes = b"") -> bool:
        """Returns True if any of the records stays."""
        return any(record.key not in self.gone and record.key != but for record in records)

    def has_block(self, parent: bytes, tokens: bytes, but: bytes = b"") -> bool:
        """Returns True if a block stays that begins with those tokens."""
        return self.any_left(self._tree.sharing(parent, Kind.BLOCK, tokens), but)

    def _is_needed(self, block: Record) -> bool:
        if block.created > self._made_by or self.any_left(self._tree.children(block.key)):
            return True
        checkpoints = self._tree.along(block.parent, block.tokens, Kind.CHECKPOINT)
        left = (checkpoint for checkpoint in checkpoints if checkpoint.key not in self.gone)
        # One that ends with a checkpoint holds just that prompt's own rows, and a longer one may yet have to go.
        return any(each.end == block.end or not self.has_block(block.parent, each.tokens, block.key) for each in left)

    def add_unneeded_rows(self, prompt: Prompt) -> None:
        """Adds the rows along the prompt that nothing needs any more, from its tail upwards."""
        tree = self._tree
        for cell in range(min(cell_of(prompt.length), len(prompt.blocks)), -1, -1):
            parent, tokens = prompt.anchor(cell), prompt.cell_tokens(cell)
            blocks = {*tree.sharing(parent, Kind.BLOCK, tokens), *tree.along(parent, tokens, Kind.BLOCK)}
            for block in sorted(blocks, key=lambda block: (-block.end, block.key)):
                if block.key not in self.gone and not self._is_needed(block):
                    self.gone[block.key] = block
                    self._add_windows_beside(block, prompt.chain.geometry.windows)
            if self.has_block(parent, b""):
                self.last_cells.add((parent, tokens))
                return
            self.gone |= {run.key: run for run in tree.children(parent, Kind.WINDOW)}
        if not self.any_left(tree.children(prompt.chain.root.key)):
            self.gone[prompt.chain.root.key] = prompt.chain.root

    def _add_windows_beside(self, block: Record, tracks: Iterable[int]) -> None:
        for track in tracks:
            for run in self._tree.along(block.parent, block.tokens, Kind.WINDOW, track):
                if not self.has_block(block.parent, run.path_tokens):
                    self.gone[run.key] = run


class Line:
    """Lists the checkpoints along a prompt, latest first, in the form that the rules take."""

    def __init__(self, prompt: Prompt, is_durable: Callable[[bytes], bool], is_stale: Callable[[bytes], bool]) -> None:
        self.prompt = prompt
        self.records = {checkpoint.key: checkpoint for checkpoint in prompt.checkpoints(0, prompt.length)}
        ids = np.frombuffer(prompt.tokens, "<i8")
        self.points = [
            point_of(checkpoint)._replace(
                is_durable=is_durable(key),
                is_stale=is_stale(key),
                is_before_image=is_shortly_before_image(ids, checkpoint.end),
            )
            for key, checkpoint in self.records.items()
        ]
        self.points = [
            self._dated(point, point.length) if point.role == pb.Checkpoint.REPLY else point for point in self.points
        ]

    def branches(self, start: int, end: int) -> Iterator[rules.Branch]:
        """Yields the branches whose forks lie between two positions, both included."""
        for branch in branches_of(self.prompt, start, end):
            yield branch._replace(points=map(self._dated, branch.points, itertools.repeat(branch.fork)))

    def _stored_at(self, position: int) -> float:
        """Returns the earliest stamp at which the line is known to have had its token at that position."""
        # RAM lets old checkpoints go, and a short block gives way to a longer one, so either alone may be too late.
        block = self.prompt.block_at(position)
        stamps = (point.created for point in self.points if point.length > position)
        return min([block.created if block else math.inf, *stamps])

    def _dated(self, point: rules.Point, fork: int) -> rules.Point:
        """Returns the point with `is_regenerated` set, for one that leaves the line or ends on it at `fork`."""
        if point.created <= self._stored_at(fork):
            return point
        # A replay regenerates every turn in order. Each supersedes the last, or the state of all would be written.
        latest, turn = self.points[0], rules.tips(self.points)[-1]
        has_replied_since = latest.role == pb.Checkpoint.REPLY and latest.created > point.created
        is_replayed = has_replied_since and self._stored_at(turn.length - 1) < point.created
        return point._replace(is_regenerated=not is_replayed)

    def state_keys(self, points: Iterable[rules.Point]) -> set[bytes]:
        """Returns the keys of those checkpoints and of their window rows."""
        return {key for point in points for key in self.prompt.state_keys(self.records[point.key])}

    def outgrown_records(self) -> list[Record]:
        """Returns what its newest checkpoint makes dispensable, children first."""
        removal = Removal(
            self.prompt.tree, made_by=min(point.created for point in self.points[: rules.RECENT_CHECKPOINTS])
        )
        removal.add_checkpoints(rules.outgrown(self.points, self.branches))
        return list(removal.gone.values())
