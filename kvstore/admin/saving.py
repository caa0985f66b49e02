"""Turns a stored model, or one of its conversations, into the bytes of a file."""

import itertools
from collections.abc import Generator, Iterable, Iterator

from kvstore.admin.catalog import Catalog, Selection
from kvstore.engine.tiers import LocalTiers
from kvstore.format import archive, payload
from kvstore.format.records import Chain, Kind, Record, dependency_order
from kvstore.matching.prompt import Prompt
from kvstore.matching.tree import Tree
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import Damage, Unavailable
from kvstore.wire.limits import CHUNK_BYTES


def _all_of(tree: Tree, root: Record) -> Iterator[Record]:
    """Yields a chain's records: each after its parent, and a checkpoint after the rows that it needs."""
    anchors = [root.key]
    yield root
    while anchors:
        parent = anchors.pop()
        for kind in (Kind.BLOCK, Kind.WINDOW, Kind.CHECKPOINT):
            for record in tree.children(parent, kind):
                yield record
                if record.is_anchor:
                    anchors.append(record.key)


def _along(prompts: Iterable[Prompt]) -> list[Record]:
    """Returns the rows of some prompts in one chain, and every checkpoint on the way with its windows."""
    records: dict[bytes, Record] = {}
    for prompt in prompts:
        records |= {item.use.record.key: item.use.record for item in prompt.rows_to_store() if item.is_stored}
        for checkpoint in prompt.checkpoints(0, prompt.length):
            records |= {key: record for key in prompt.state_keys(checkpoint) if (record := prompt.tree.find(key))}
    return sorted(records.values(), key=dependency_order)


def _records(tree: Tree, selection: Selection) -> Iterator[tuple[Chain, Record]]:
    for chain in selection.chains():
        prompts = (each for each in selection.all_prompts() if each.chain.root.key == chain.root.key)
        records = _along(prompts) if selection.tokens else _all_of(tree, chain.root)
        yield from ((chain, record) for record in records)


def _stored_form(tiers: LocalTiers, record: Record) -> Iterator[bytes]:
    """Yields a record's entry and frames, or nothing if it has gone since it was found."""
    with tiers.payload(record) as chunks:
        try:
            first = list(itertools.islice(chunks, 1))
        except Damage:
            return
        yield archive.entry_of(record)
        try:
            yield from (fragment.tobytes() for fragment in payload.encode(record.key, itertools.chain(first, chunks)))
        except Damage as error:
            raise Unavailable(f"{error}; save again") from None


def save(target: pb.Target, *, catalog: Catalog, tiers: LocalTiers) -> Generator[pb.FilePiece, None, None]:
    """Yields a target as the pieces of an archive. What is damaged or evicted meanwhile is left out, and counted."""
    selection, tree = catalog.select(target), tiers.tree()
    total_bytes, done_bytes = sum(record.size for _, record in _records(tree, selection)), 0
    left_out: set[bytes] = set()
    buffer = bytearray(archive.MAGIC)
    for chain, record in _records(tree, selection):
        is_written = False
        if record.parent not in left_out and (record.kind == Kind.ROOT or chain.is_sound(record)):
            for fragment in _stored_form(tiers, record):
                is_written = True
                buffer += fragment
                if len(buffer) >= CHUNK_BYTES:
                    yield pb.FilePiece(data=bytes(buffer), done_bytes=done_bytes, total_bytes=total_bytes)
                    buffer.clear()
        if not is_written:
            left_out.add(record.key)
        done_bytes += record.size
    yield pb.FilePiece(
        data=bytes(buffer + archive.END), done_bytes=total_bytes, total_bytes=total_bytes, left_out=len(left_out)
    )
