"""What a new record makes redundant. It is removed only once that record is safe."""

from collections.abc import Sequence

import numpy as np

from kvstore.engine.tiers import LocalTiers
from kvstore.format.records import Chain, Kind, Record
from kvstore.ram.arena import Slot, byte_range
from kvstore.retention.holds import Holds
from kvstore.retention.pins import Pins
from kvstore.retention.pruning import outgrown_records
from kvstore.v1 import kvstore_pb2 as pb


def _begins_with(tensors: list[tuple[int, int]], long: Slot, long_rows: int, short: Slot, rows: int) -> bool:
    offset = 0
    for outer, row_bytes in tensors:
        end = offset + outer * row_bytes
        if end > offset:
            whole = byte_range(long, offset * long_rows, end * long_rows).reshape(outer, -1)
            start = byte_range(short, offset * rows, end * rows).reshape(outer, -1)
            if not np.array_equal(whole[:, : rows * row_bytes], start):
                return False
        offset = end
    return True


def _superseded(tiers: LocalTiers, block: Record) -> list[Record]:
    """The shorter blocks whose rows this one repeats bit for bit. Any that differ were first, and stay."""
    tree = tiers.tree()
    shorter = [b for b in tree.along(block.parent, block.tokens, Kind.BLOCK) if b.key != block.key]
    root = tree.find(block.root) if shorter else None
    if root is None:
        return []
    redundant = []
    for other in shorter:
        entries = [entry for key in (block.key, other.key) if (entry := tiers.ram.lease(key))]
        try:
            if other.lost or not other.size:
                redundant.append(other)
            elif len(entries) == 2:
                long, short = ((entry.slot, entry.record.end - entry.record.start) for entry in entries)
                if _begins_with(Chain.of(root).geometry.tensors[0], *long, *short):
                    redundant.append(other)
        finally:
            tiers.ram.release(entries)
    return redundant


class Tidying:
    """For the worker's thread."""

    def __init__(self, tiers: LocalTiers, pins: Pins, holds: Holds) -> None:
        self._tiers, self._pins, self._holds = tiers, pins, holds

    def _made_redundant(self, record: Record) -> list[Record]:
        if record.kind == Kind.BLOCK:
            return _superseded(self._tiers, record)
        if record.kind == Kind.CHECKPOINT and record.checkpoint().role == pb.Checkpoint.REPLY:
            return outgrown_records(self._tiers.tree(), record)
        return []

    def after(self, stored: Sequence[Record]) -> None:
        for record in stored:
            redundant = [each for each in self._made_redundant(record) if each.key not in self._pins]
            with self._holds.removing({each.key for each in redundant}) as may_go:
                if redundant and may_go:
                    self._tiers.remove(redundant)
