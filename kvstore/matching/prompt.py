"""One prompt laid over one chain: how far it matches, and which records serve it."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvstore.format.records import CELL_BYTES, Chain, Kind, Record, cell_of, common_tokens, dependency_order, record_key
from kvstore.matching.tree import Tree
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.limits import BLOCK_TOKENS, TOKEN_BYTES

_SIBLINGS_TO_COMPARE = 8


class Use(NamedTuple):
    """Pairs a record with the rows of it that belong to the prompt."""

    record: Record
    start: int
    end: int

    @classmethod
    def whole(cls, record: Record) -> "Use":
        """Returns a use of all the record's rows."""
        return cls(record, record.start, record.end)

    def part(self) -> pb.Part:
        """Returns its description for the wire."""
        record = self.record
        return pb.Part(
            state=record.kind == Kind.CHECKPOINT,
            track=record.track,
            start=record.start,
            end=record.end,
            use_start=self.start,
            use_end=self.end,
            size=record.size,
        )


class PutItem(NamedTuple):
    """Says of one record of a put whether it is stored already."""

    use: Use
    is_stored: bool


class Prompt:
    """Finds the stored records that lie along some tokens.

    It remembers what it has found, so make one for each request.
    """

    def __init__(self, tree: Tree, chain: Chain, tokens: bytes) -> None:
        self.tree, self.chain, self.tokens = tree, chain, tokens
        self.length = len(tokens) // TOKEN_BYTES
        self._anchors = [chain.root.key]
        self._windows: dict[tuple[int, int], list[Use]] = {}
        self.damaged_at: int | None = None
        """The furthest position whose record was met and could not be used."""

    @functools.cached_property
    def blocks(self) -> list[Record]:
        """Returns the stored full blocks that the prompt begins with."""
        blocks: list[Record] = []
        while len(blocks) < self.length // BLOCK_TOKENS and (block := self.tree.find(self.anchor(len(blocks) + 1))):
            blocks.append(block)
        return blocks

    def begins_with(self, blocks: list[Record]) -> None:
        """Sets its full blocks, which spares it the search for them."""
        self.blocks, self._anchors = blocks, [self.chain.root.key, *(block.key for block in blocks)]

    def cell_tokens(self, cell: int, end: int | None = None) -> bytes:
        """Returns its tokens from the start of a cell to the cell's end, or to the position `end`."""
        stop = (cell + 1) * CELL_BYTES if end is None else end * TOKEN_BYTES
        return self.tokens[cell * CELL_BYTES : stop]

    def anchor(self, cell: int) -> bytes:
        """Returns the key that the cell's records hang from, stored or not."""
        while len(self._anchors) <= cell:
            self._anchors.append(record_key(self._anchors[-1], self.cell_tokens(len(self._anchors) - 1)))
        return self._anchors[cell]

    def _usable(self, record: Record) -> bool:
        sound = self.chain.is_sound(record)
        if not sound:
            self.damaged_at = max(self.damaged_at or 0, record.end)
        return sound

    def _nearest(self, cell: int, whole: bool) -> tuple[Record | None, int]:
        tokens = self.cell_tokens(cell)
        block, count = self.tree.nearest_block(self.anchor(cell), tokens, whole) if tokens else (None, 0)
        return block, cell * BLOCK_TOKENS + count

    @functools.cached_property
    def _tip(self) -> tuple[Record | None, int]:
        return self._nearest(len(self.blocks), whole=False)

    @property
    def matched(self) -> int:
        """Returns how many leading tokens some stored prompt shares."""
        return self._tip[1]

    @property
    def diverges(self) -> bool:
        """Returns True if a stored prompt goes on from there with another token."""
        block, matched = self._tip
        if matched == self.length:
            return False
        return block.end > matched if block else self.tree.has_children(self.anchor(len(self.blocks)))

    def blocks_after(self, anchor: bytes) -> list[Record]:
        """Returns some of the stored blocks that follow an anchor, with the latest full one last."""
        # A short block may be the end of an earlier turn, beside the full one that replaced it.
        siblings = itertools.islice(self.tree.children(anchor, Kind.BLOCK), _SIBLINGS_TO_COMPARE)
        return sorted(siblings, key=lambda each: (each.is_anchor, each.created))

    def blocks_at_fork(self) -> list[Record]:
        """Returns the block that matches furthest in the cell of `matched`, and then the latest if that is another.

        The latest may part earlier, as by another minute, and yet lead to more of a growing chat.
        """
        blocks = [self._tip[0], *self.blocks_after(self.anchor(len(self.blocks)))[-1:]]
        return list({block.key: block for block in blocks if block}.values())

    def stored_sequel(self, num_tokens: int) -> bytes:
        """Returns at most that many tokens with which some stored prompt goes on from `matched`."""
        skipped, sequel, blocks = self.matched % BLOCK_TOKENS * TOKEN_BYTES, bytearray(), self.blocks_at_fork()[:1]
        while blocks and len(sequel) < skipped + num_tokens * TOKEN_BYTES:
            sequel += blocks[-1].tokens
            blocks = self.blocks_after(blocks[-1].key) if blocks[-1].is_anchor else []
        return bytes(sequel[skipped : skipped + num_tokens * TOKEN_BYTES])

    @functools.cached_property
    def _rows(self) -> tuple[list[Record], int]:
        """Returns the blocks up to the first damage, and the number of tokens that they serve."""
        cell = next((i for i, block in enumerate(self.blocks) if not self._usable(block)), len(self.blocks))
        block, end = self._tip
        if cell < len(self.blocks) or (block and not self._usable(block)):
            block, end = self._nearest(cell, whole=True)
        if block and self._usable(block):
            return [*self.blocks[:cell], block], end
        return self.blocks[:cell], cell * BLOCK_TOKENS

    def block_at(self, position: int) -> Record | None:
        """Returns the stored block that has the prompt's row at that position, or None."""
        blocks, end = self._rows
        return blocks[position // BLOCK_TOKENS] if position < end else None

    def _window_runs(self, track: int, cell: int) -> list[Use]:
        if (track, cell) not in self._windows:
            tokens = self.cell_tokens(cell)
            self._windows[track, cell] = [
                Use(record, record.start, record.cell_start + common_tokens(record.tokens, tokens))
                for record in self.tree.along(self.anchor(cell), tokens, Kind.WINDOW, track)
                if self._usable(record)
            ]
        return self._windows[track, cell]

    def _cover(self, track: int, start: int, end: int) -> Iterator[tuple[Record | None, int, int]]:
        """Cuts a range of window rows into stored runs and gaps (None), none of which leaves its cell."""
        while start < end:
            cell = start // BLOCK_TOKENS
            runs = self._window_runs(track, cell)
            run = max((r for r in runs if r.start <= start < r.end), key=lambda r: r.end, default=None)
            later = (r.start for r in runs if r.start > start)
            stop = min(end, run.end if run else min(later, default=(cell + 1) * BLOCK_TOKENS))
            yield (run.record if run else None), start, stop
            start = stop

    def _window_cover(
        self, length: int, checkpoint: pb.Checkpoint | None
    ) -> Iterator[tuple[int, Record | None, int, int]]:
        geometry = self.chain.geometry
        for track in geometry.windows:
            for start, end in geometry.window_rows(track, length, checkpoint):
                for run in self._cover(track, start, end):
                    yield track, *run

    def _is_complete(self, checkpoint: Record) -> bool:
        return self._usable(checkpoint) and all(
            record for _, record, _, _ in self._window_cover(checkpoint.end, checkpoint.checkpoint())
        )

    def window_keys(self, start: int, end: int) -> list[bytes]:
        """Returns the keys of the stored window rows between two positions."""
        covers = (self._cover(track, start, end) for track in self.chain.geometry.windows)
        return [record.key for cover in covers for record, _, _ in cover if record]

    def state_keys(self, checkpoint: Record) -> list[bytes]:
        """Returns the keys of the stored window rows that a checkpoint needs, and last its own."""
        cover = self._window_cover(checkpoint.end, checkpoint.checkpoint())
        return [*(record.key for _, record, _, _ in cover if record), checkpoint.key]

    def checkpoints(self, start: int, end: int) -> Iterator[Record]:
        """Yields its stored checkpoints that end in (start, end], last first."""
        for cell in range(cell_of(end), start // BLOCK_TOKENS - 1, -1):
            tokens = self.cell_tokens(cell, min(end, (cell + 1) * BLOCK_TOKENS))
            yield from (c for c in self.tree.along(self.anchor(cell), tokens, Kind.CHECKPOINT) if c.end > start)

    def checkpoint_key(self, length: int) -> bytes:
        """Returns the key of its checkpoint at that length, stored or not."""
        cell = cell_of(length)
        return record_key(self.anchor(cell), self.cell_tokens(cell, length), Kind.CHECKPOINT, 0, cell * BLOCK_TOKENS)

    def checkpoint_at(self, length: int) -> Record | None:
        """Returns its stored checkpoint at exactly that length, or None."""
        return self.tree.find(self.checkpoint_key(length))

    def restorable(self, start: int, end: int) -> NDArray[np.bool_]:
        """Returns which of the lengths `start` to `end`, both included, every layer can serve."""
        geometry = self.chain.geometry
        lengths = np.arange(start, end + 1)
        possible = (lengths >= max(1, geometry.layout.min_length)) & (lengths <= self._rows[1])
        ids = np.frombuffer(self.tokens, "<i8")
        inner = slice(max(start, 1), min(end + 1, self.length))
        in_image = (ids[inner] < 0) & (ids[inner] == ids[inner.start - 1 : inner.stop - 1])
        possible[inner.start - start : inner.stop - start] &= ~in_image
        if not geometry.has_state or not possible.any():
            return possible
        last = min(end, self._rows[1])
        served = np.zeros_like(possible) if geometry.stateful else self._windows_present(lengths, last)
        for checkpoint in self.checkpoints(max(start - 1, 0), last):
            served[checkpoint.end - start] |= self._is_complete(checkpoint)
        return possible & served

    def _windows_present(self, lengths: NDArray[np.int64], last: int) -> NDArray[np.bool_]:
        present = np.ones(len(lengths), bool)
        for track, (size, keep) in self.chain.geometry.windows.items():
            # Element N is the end of the last gap that begins before N.
            gaps = np.zeros(lengths[-1] + 1, np.int64)
            for start, end in ((0, min(keep, last)), (max(keep, int(lengths[0]) - (size - keep)), last)):
                for record, gap_start, gap_end in self._cover(track, start, end):
                    if record is None:
                        gaps[gap_start + 1] = gap_end if gap_start >= keep else np.iinfo(np.int64).max
            present &= np.maximum.accumulate(gaps)[lengths] <= np.maximum(lengths - (size - keep), 0)
        return present

    def longest(self, start: int, end: int) -> int:
        """Returns the longest restorable length from `start` to `end`, or 0."""
        end = min(end, self._rows[1])
        reach = BLOCK_TOKENS
        while end >= start:
            # Nearly always it is close to the end, so look there first and then ever further back.
            low = max(start, end - reach)
            found = np.flatnonzero(self.restorable(low, end))
            if len(found):
                return low + int(found[-1])
            end, reach = low - 1, reach * 4
        return 0

    def uses(self, length: int) -> tuple[list[Use], pb.Checkpoint | None]:
        """Returns what makes up a restorable length, each record after those it depends on; and its checkpoint."""
        cell = cell_of(length)
        blocks = self._rows[0][: cell + 1]
        # A put that ended exactly here gets its own rows back, even if a longer block holds other bits.
        exact = self.tree.find(record_key(self.anchor(cell), self.cell_tokens(cell, length)))
        if exact and self.chain.is_sound(exact):
            blocks = [*blocks[:-1], exact]
        uses = [Use.whole(self.chain.root), *(Use(b, b.start, min(b.end, length)) for b in blocks)]
        message = None
        if (checkpoint := self.checkpoint_at(length)) and self._is_complete(checkpoint):
            uses.append(Use.whole(checkpoint))
            message = checkpoint.checkpoint()
        uses += [Use(record, a, b) for _, record, a, b in self._window_cover(length, message) if record]
        return sorted(uses, key=lambda use: dependency_order(use.record)), message

    def rows_to_store(self) -> list[PutItem]:
        """Returns the root and the blocks of the whole prompt, in order, and whether each is stored."""
        chain = self.chain
        items = [PutItem(Use.whole(chain.root), self.tree.find(chain.root.key) is not None)]
        for cell in range(cell_of(self.length) + 1):
            start, end = cell * BLOCK_TOKENS, min((cell + 1) * BLOCK_TOKENS, self.length)
            block, reach = (self.blocks[cell], end) if cell < len(self.blocks) else (None, 0)
            if cell == len(self.blocks):
                block, reach = self._nearest(cell, whole=True)
            if block and reach == end and chain.is_sound(block):
                items.append(PutItem(Use(block, start, end), True))
            else:
                items.append(
                    PutItem(Use.whole(chain.rows(self.anchor(cell), self.cell_tokens(cell), 0, start, end)), False)
                )
        return items

    def to_store(self, message: pb.Checkpoint) -> list[PutItem]:
        """Returns what a put of the whole prompt consists of, in dependency order, and whether each is stored."""
        chain, last_cell = self.chain, cell_of(self.length)
        tail = self.cell_tokens(last_cell)
        checkpoint = chain.checkpoint(self.anchor(last_cell), tail, self.length, message)
        stored = self.checkpoint_at(self.length)
        if stored and chain.is_sound(stored):
            checkpoint = stored  # The first is kept. This cache may still supply window rows that it lost.
        items = [*self.rows_to_store(), PutItem(Use.whole(checkpoint), checkpoint is stored)]
        for track, record, start, end in self._window_cover(self.length, message):
            cell = cell_of(end)
            run = record or chain.rows(self.anchor(cell), self.cell_tokens(cell, end), track, start, end)
            items.append(PutItem(Use(run, start, end), record is not None))
        return sorted(items, key=lambda item: dependency_order(item.use.record))


def prompt_of(tree: Tree, record: Record) -> Prompt | None:
    """Returns the prompt that ends where the record does; None if part of it is gone."""
    line = tree.lineage(record)
    if line is None:
        return None
    prompt = Prompt(tree, Chain.of(line[0]), b"".join(each.tokens for each in line))
    if record.is_anchor or prompt.length % BLOCK_TOKENS:
        prompt.begins_with([each for each in line[1:] if each.is_anchor])
    return prompt
