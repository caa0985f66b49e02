"""Applies the rules to the tree: which records go with one prompt, and which a conversation has outgrown."""

import functools
from collections.abc import Iterable, Iterator

from kvstore.format.records import Kind, Record, cell_of, common_tokens
from kvstore.matching.prompt import Prompt, prompt_of
from kvstore.matching.tree import Tree
from kvstore.retention import rules
from kvstore.wire.limits import BLOCK_TOKENS, TOKEN_BYTES


def _points(records: Iterable[Record]) -> Iterator[rules.Point]:
    checkpoints = (record for record in records if record.kind == Kind.CHECKPOINT)
    return (rules.Point(each.end, each.checkpoint().role, each.created, each.key) for each in checkpoints)


def _branches(prompt: Prompt, start: int, end: int) -> Iterator[rules.Branch]:
    """It visits only what leaves the prompt from `start` to `end`, however many siblings leave elsewhere."""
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
                    yield rules.Branch(fork, _points(prompt.tree.descendants(child)))


class _Removal:
    """Records that are to go, children first, and the tree as it will be without them."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self.gone: dict[bytes, Record] = {}

    def add_checkpoints(self, points: Iterable[rules.Point]) -> None:
        checkpoints = [record for point in points if (record := self._tree.find(point.key))]
        self.gone |= {checkpoint.key: checkpoint for checkpoint in checkpoints}
        for checkpoint in checkpoints:
            if prompt := prompt_of(self._tree, checkpoint):
                self.add_unneeded_rows(prompt)

    def _any_left(self, records: Iterable[Record], but: bytes = b"") -> bool:
        return any(record.key not in self.gone and record.key != but for record in records)

    def _has_block(self, parent: bytes, tokens: bytes, but: bytes = b"") -> bool:
        return self._any_left(self._tree.sharing(parent, Kind.BLOCK, tokens), but)

    def _is_needed(self, block: Record) -> bool:
        if self._any_left(self._tree.children(block.key)):
            return True
        checkpoints = self._tree.along(block.parent, block.tokens, Kind.CHECKPOINT)
        left = (checkpoint for checkpoint in checkpoints if checkpoint.key not in self.gone)
        return any(not self._has_block(block.parent, checkpoint.tokens, but=block.key) for checkpoint in left)

    def add_unneeded_rows(self, prompt: Prompt) -> None:
        """The rows along the prompt that nothing needs any more, from its tail upwards."""
        tree = self._tree
        for cell in range(min(cell_of(prompt.length), len(prompt.blocks)), -1, -1):
            parent, tokens = prompt.anchor(cell), prompt.cell_tokens(cell)
            blocks = {*tree.sharing(parent, Kind.BLOCK, tokens), *tree.along(parent, tokens, Kind.BLOCK)}
            for block in sorted(blocks, key=lambda block: (-block.end, block.key)):
                if block.key not in self.gone and not self._is_needed(block):
                    self.gone[block.key] = block
                    self._add_windows_beside(block, prompt.chain.geometry.windows)
            if self._has_block(parent, b""):
                return
            self.gone |= {run.key: run for run in tree.children(parent, Kind.WINDOW)}
        if not self._any_left(tree.children(prompt.chain.root.key)):
            self.gone[prompt.chain.root.key] = prompt.chain.root

    def _add_windows_beside(self, block: Record, tracks: Iterable[int]) -> None:
        for track in tracks:
            for run in self._tree.along(block.parent, block.tokens, Kind.WINDOW, track):
                first_row = run.tokens[: (run.start - run.cell_start + 1) * TOKEN_BYTES]
                if not self._has_block(block.parent, first_row):
                    self.gone[run.key] = run


def own_records(prompt: Prompt) -> list[Record]:
    """What evicting the prompt removes, children first: all that no other stored prompt needs."""
    line = list(_points(prompt.checkpoints(0, prompt.matched)))
    removal = _Removal(prompt.tree)
    removal.add_checkpoints(rules.owned(line, prompt.length, prompt.matched, functools.partial(_branches, prompt)))
    removal.add_unneeded_rows(prompt)
    return list(removal.gone.values())


def outgrown_records(tree: Tree, newest: Record) -> list[Record]:
    """What a new automatic checkpoint makes dispensable, children first."""
    prompt = prompt_of(tree, newest)
    if prompt is None:
        return []
    line = list(_points(prompt.checkpoints(0, prompt.length)))
    removal = _Removal(tree)
    removal.add_checkpoints(rules.outgrown(line, functools.partial(_branches, prompt)))
    return list(removal.gone.values())
