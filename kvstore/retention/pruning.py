"""Works out which records belong to one prompt alone, and which a conversation has outgrown."""

import itertools
from collections.abc import Iterator

from kvstore.format.records import Chain, Kind, Record, cell_of, common_tokens
from kvstore.matching.prompt import Prompt
from kvstore.matching.tree import Tree
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.limits import BLOCK_TOKENS, TOKEN_BYTES

_RECENT_CHECKPOINTS = 3
_THINNED_ROLES = (pb.Checkpoint.TURN, pb.Checkpoint.REPLY)


def prompt_of(tree: Tree, record: Record) -> Prompt | None:
    """The prompt that ends where the record does; None if part of it is gone."""
    line = tree.lineage(record)
    return Prompt(tree, Chain.of(line[0]), b"".join(r.tokens for r in line)) if line else None


def _old_replies(prompt: Prompt, start: int, end: int) -> list[Record] | None:
    """The checkpoints that leave the prompt at a position from `start` to `end`, both included.

    A reply that the next turn dropped still belongs to this conversation. If anything else leaves
    there, another prompt depends on these rows, and the answer is None.
    """
    replies = []
    for cell in range(start // BLOCK_TOKENS, min(end // BLOCK_TOKENS, len(prompt.blocks)) + 1):
        tokens = prompt.cell_tokens(cell)
        for child in prompt.tree.children(prompt.anchor(cell)):
            fork = child.cell_start + common_tokens(child.tokens, tokens)
            if fork == child.end or not start <= fork <= end:
                continue
            for record in prompt.tree.descendants(child):
                if record.kind == Kind.CHECKPOINT:
                    if record.checkpoint().role != pb.Checkpoint.REPLY:
                        return None
                    replies.append(record)
    return replies


def _unneeded_rows(prompt: Prompt, gone: dict[bytes, Record]) -> None:
    """Adds to `gone` the rows along the prompt that nothing needs any more, from its tail upwards."""
    tree = prompt.tree

    def left(parent: bytes, kind: Kind | None = None) -> Iterator[Record]:
        return (record for record in tree.children(parent, kind) if record.key not in gone)

    def is_needed(block: Record) -> bool:
        return any(left(block.key)) or any(
            not any(b.key != block.key and b.tokens.startswith(c.tokens) for b in left(c.parent, Kind.BLOCK))
            for c in tree.along(block.parent, block.tokens, Kind.CHECKPOINT)
            if c.key not in gone
        )

    for cell in range(min(cell_of(prompt.length), len(prompt.blocks)), -1, -1):
        parent, tokens = prompt.anchor(cell), prompt.cell_tokens(cell)
        for block in sorted(left(parent, Kind.BLOCK), key=lambda block: -block.end):
            if (tokens.startswith(block.tokens) or block.tokens.startswith(tokens)) and not is_needed(block):
                gone[block.key] = block
        blocks = list(left(parent, Kind.BLOCK))
        for run in left(parent, Kind.WINDOW):
            first_row = run.tokens[: (run.start - run.cell_start + 1) * TOKEN_BYTES]
            if not any(block.tokens.startswith(first_row) for block in blocks):
                gone[run.key] = run
        if blocks:
            return
    if not any(left(prompt.chain.root.key)):
        gone[prompt.chain.root.key] = prompt.chain.root


def _with_their_rows(tree: Tree, checkpoints: list[Record]) -> dict[bytes, Record]:
    gone = {checkpoint.key: checkpoint for checkpoint in checkpoints}
    for checkpoint in checkpoints:
        if prompt := prompt_of(tree, checkpoint):
            _unneeded_rows(prompt, gone)
    return gone


def own_records(prompt: Prompt) -> list[Record]:
    """What evicting the prompt removes, children first: all that no other stored prompt needs."""
    checkpoints: list[Record] = []
    end = prompt.length
    for checkpoint in itertools.chain(prompt.checkpoints(0, prompt.matched), [None]):
        start = checkpoint.end if checkpoint else 0
        if checkpoint and start == prompt.length:
            checkpoints.append(checkpoint)
        replies = _old_replies(prompt, start or prompt.matched, end)
        if replies is None:
            break
        checkpoints += replies
        if checkpoint and start < prompt.length:
            if checkpoint.checkpoint().role == pb.Checkpoint.PUT:
                break
            checkpoints.append(checkpoint)
        end = start - 1
    gone = _with_their_rows(prompt.tree, checkpoints)
    _unneeded_rows(prompt, gone)
    return list(gone.values())


def outgrown(tree: Tree, newest: Record) -> list[Record]:
    """What a new automatic checkpoint makes dispensable. Spacing grows with the distance from it."""
    prompt = prompt_of(tree, newest)
    if prompt is None:
        return []
    line = list(prompt.checkpoints(0, prompt.length))
    thinned: list[Record] = []
    for later, checkpoint, earlier in list(zip(line, line[1:], line[2:], strict=False))[_RECENT_CHECKPOINTS - 1 :]:
        # Aligned stretches merge as the distance grows, and each keeps its first checkpoint.
        stretch = 1 << max((newest.end - checkpoint.end).bit_length() - 2, 0)
        if earlier.end // stretch == checkpoint.end // stretch and checkpoint.checkpoint().role in _THINNED_ROLES:
            replies = _old_replies(prompt, checkpoint.end, later.end - 1)
            if replies is not None:
                thinned += [checkpoint, *replies]
    return list(_with_their_rows(tree, thinned).values())
