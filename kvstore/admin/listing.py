"""List: the stored prompts of one model."""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

from kvstore.admin.catalog import chains_at
from kvstore.admin.names import ModelNames
from kvstore.engine.model_registry import ModelRegistry
from kvstore.engine.tiers import LocalTiers
from kvstore.engine.usage_by_model import UsageByModel
from kvstore.format.clock import Clock
from kvstore.format.records import ID_BYTES, Chain, Kind, Record, common_tokens
from kvstore.matching.tree import MemoizedTier, Tree
from kvstore.retention.pins import Pins
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.limits import TOKEN_BYTES

_MAX_PROMPTS = 1000
_MAX_PROMPTS_WITH_FORKS = 100
_SHOWN_BYTES = 64 * TOKEN_BYTES


class _ListedPrompt(NamedTuple):
    row: pb.ListResponse.Prompt
    tip: Record


def _tips(tree: Tree, chain: Chain) -> Iterator[Record]:
    """Yields the last block of each prompt that no other continues."""
    parents: set[bytes] = set()
    for record in tree.descendants(chain.root):
        if record.kind == Kind.BLOCK:
            if record.key not in parents:
                yield record
            parents.discard(record.key)
            parents.add(record.parent)


def _ending(tree: Tree, tip: Record) -> bytes:
    parent = tree.find(tip.parent) if len(tip.tokens) < _SHOWN_BYTES else None
    return ((parent.tokens if parent else b"") + tip.tokens)[-_SHOWN_BYTES:]


def _shared_tokens(ours: list[Record], theirs: list[Record]) -> int:
    """Returns how many leading tokens two prompts share, each given as its root and its blocks."""
    for block, other in zip(ours, theirs, strict=False):
        if block.key != other.key:
            return block.start + common_tokens(block.tokens, other.tokens)
    return min(ours[-1].end, theirs[-1].end)


def _add_forks(tree: Tree, listed: list[_ListedPrompt]) -> None:
    tree = Tree(*map(MemoizedTier, tree.tiers))
    lines: dict[str, list[Record]] = {}
    for row, tip in listed:
        if (line := tree.lineage(tip)) is None:
            continue  # It has just been evicted.
        for other, its_line in lines.items():
            if (shared := _shared_tokens(line, its_line)) > row.fork.shared:
                row.fork.parent, row.fork.shared = other, shared
        blocks = [block for block in line if block.end > row.fork.shared][:2]
        skipped = (row.fork.shared - blocks[0].start) * TOKEN_BYTES if blocks else 0
        row.fork.opening = b"".join(block.tokens for block in blocks)[skipped : skipped + _SHOWN_BYTES]
        lines[row.id] = line


def prompts(
    request: pb.ListRequest,
    *,
    tiers: LocalTiers,
    names: ModelNames,
    usage_by_model: UsageByModel,
    registry: ModelRegistry,
    clock: Clock,
    pins: Pins,
) -> pb.ListResponse:
    """Lists one model's stored prompts, the latest used first."""
    model, tree, response = names.model_named(request.name), tiers.tree(), pb.ListResponse()

    def rows() -> Iterator[_ListedPrompt]:
        for chain in chains_at(tree, usage_by_model.roots(model)):
            for tip in _tips(tree, chain):
                response.total += 1
                row = pb.ListResponse.Prompt(
                    id=tip.key[:ID_BYTES].hex(),
                    tokens=tip.end,
                    bytes=tip.end * chain.geometry.token_bytes[0],
                    last_used=clock.unix_seconds(tiers.last_use(tip.key)),
                    pinned=tip.key in pins,
                    settings=chain.settings,
                )
                yield _ListedPrompt(row, tip)

    count = min(request.with_forks, _MAX_PROMPTS_WITH_FORKS) or _MAX_PROMPTS
    listed = heapq.nlargest(count, rows(), key=lambda each: each.row.last_used)
    if request.with_endings:
        for row, tip in listed:
            row.ending = _ending(tree, tip)
    if request.with_forks:
        _add_forks(tree, listed)
    if request.with_endings or request.with_forks:
        response.tokenizers.extend(registry.known(model).tokenizers)
    response.prompts.extend(each.row for each in listed)
    return response
