"""Finds what the bucket has for one prompt, and shows it to the planner as one more tier."""

import functools
import logging
from collections.abc import Generator, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from sortedcontainers import SortedDict

from kvstore.format import payload
from kvstore.format.interfaces import PayloadReader
from kvstore.format.payload import Bytes
from kvstore.format.records import PARENT_PREFIX_BYTES, Chain, Kind, Record, cell_of, common_bytes, record_key
from kvstore.matching.planner import ValidatedQuery, chains_of
from kvstore.matching.prompt import Prompt
from kvstore.matching.tree import neighbour_in
from kvstore.shared import names
from kvstore.shared.bucket import read_header
from kvstore.shared.connection import BucketConnection, LocalStore
from kvstore.shared.names import ObjectName
from kvstore.shared.tombstones import Tombstones
from kvstore.wire.errors import Damage, Unavailable
from kvstore.wire.limits import BLOCK_TOKENS, KIB, MIB

log = logging.getLogger(__name__)

_PROBES_PER_ROUND = 8
_CHECKPOINTS_TRIED = 3
_SIBLINGS_TRIED = 8
_SIBLINGS_EXPLORED = 256


class Discovery:
    """Finds what the bucket has for one prompt, and serves it as a tier.

    Its searches raise Unavailable; its readers do not.
    """

    def __init__(self, connection: BucketConnection, tombstones: Tombstones, tiers: LocalStore, folder: str) -> None:
        self._connection, self._tombstones, self._folder = connection, tombstones, folder
        self.tree = tiers.tree(self)
        self._local = tiers.tree()
        self._records: dict[bytes, Record] = {}
        self._paths: SortedDict[bytes, bytes] = SortedDict()
        self._listed: set[bytes] = set()

    # ---- As a tier ----

    def find(self, key: bytes) -> Record | None:
        """Returns a record that has been discovered, or None. It sends no request."""
        return self._records.get(key)

    def neighbour(self, path: bytes, reverse: bool) -> tuple[bytes, bytes] | None:
        """Returns the discovered path and key that sort next after `path`, or next before it."""
        return neighbour_in(self._paths, path, reverse)

    def open(self, record: Record) -> PayloadReader:
        """Returns a reader that downloads the record's payload."""
        return _Download(self, record)

    def download(self, record: Record) -> Generator[bool, Sequence[Bytes], None]:
        """Fills each batch of chunks that it is sent. It yields True after each, and ends if it fails."""
        path = names.record_path(self._folder, record)
        chunks, frames = (yield True), 0
        with suppress(FileNotFoundError):
            try:
                with self._connection.bucket.read(path, MIB) as (reader, modified):
                    stored = read_header(record.key, reader)
                    while stored.describes_same_payload(record) and not self._tombstones.hides(path, modified):
                        payload.decode(record.key, reader, chunks, frames)
                        self._connection.bytes_downloaded += sum(map(len, chunks))
                        frames += len(chunks)
                        chunks = yield True
            except Damage as error:
                self._discard(path, error)
            except Unavailable as error:
                self._connection.failed(str(error))
                for key in list(self._records):  # Do not wait for it again in this get.
                    self._records[key] = replace(self._records[key], lost=True)
        self._connection.forget_all()
        self._records[record.key] = replace(record, lost=True)

    def too_slow(self) -> None:
        """Counts a download that the get gave up on as a failure of the bucket."""
        self._connection.failed("an object was arriving too slowly")

    def _discard(self, path: str, error: Damage) -> None:
        """Deletes a damaged object, so that the next put uploads it again."""
        log.warning("an object in the shared tier is damaged (%s); deleting it", error)
        self._connection.damaged += 1
        self._connection.forget_all()
        with suppress(Unavailable):
            self._connection.bucket.delete([path])

    # ---- Asking the bucket ----

    def _add(self, record: Record) -> None:
        self._records[record.key] = record
        self._paths[record.path] = record.key

    def _list(self, folder: str) -> list[ObjectName]:
        listing = self._connection.bucket.listing(folder)
        return [item.name for item in listing if not self._tombstones.hides(item.name.path, item.modified)]

    def _header(self, path_and_key: tuple[str, bytes]) -> Record | None:
        path, key = path_and_key
        try:
            with self._connection.bucket.read(path, 4 * KIB) as (reader, modified):
                record = read_header(key, reader)
            if record.kind == Kind.ROOT:
                Chain.of(record)
            return None if self._tombstones.hides(path, modified) else record
        except Damage as error:
            self._discard(path, error)
        except FileNotFoundError:
            self._connection.forget_all()
        return None

    def _add_headers(self, wanted: Iterable[tuple[str, bytes]]) -> None:
        unknown = [(path, key) for path, key in wanted if not ((r := self.tree.find(key)) and not r.lost)]
        for record in self._connection.requests.map(self._header, unknown):
            if record:
                self._add(record)

    def add_roots(self, scope: bytes) -> None:
        """Discovers the chains that the bucket has for one model and salt."""
        self._add_headers((n.path, n.key) for n in self._list(names.cell_folder(self._folder, scope)))

    def search(self, query: ValidatedQuery, scope: bytes) -> "Discovery":
        """Discovers the roots, rows and checkpoints that could serve a query, and returns itself."""
        self.add_roots(scope)
        for chain in list(chains_of(self.tree, query.model)):
            if query.admits(chain):
                self.add_blocks(chain, query.tokens)
                if chain.geometry.stateful or chain.geometry.windows:
                    self._add_checkpoints(Prompt(self.tree, chain, query.tokens), query.max_length)
        return self

    def add_blocks(self, chain: Chain, tokens: bytes) -> None:
        """Discovers how far the bucket's blocks go along the tokens, in a few rounds of probes."""
        prompt = Prompt(self._local, chain, tokens)

        def block(cell: int) -> Record:
            start = cell * BLOCK_TOKENS
            return chain.rows(prompt.anchor(cell), prompt.cell_tokens(cell), 0, start, start + BLOCK_TOKENS)

        def exists(path: str) -> bool:
            modified = self._connection.bucket.modified(path)
            return modified is not None and not self._tombstones.hides(path, modified)

        # Blocks are uploaded head first, so those that exist form a prefix.
        low, high = len(prompt.blocks), prompt.length // BLOCK_TOKENS
        while low < high:
            step = -(-(high - low) // _PROBES_PER_ROUND)
            cells = range(high - 1, low - 1, -step)
            paths = [names.record_path(self._folder, block(cell)) for cell in cells]
            found = [
                cell for cell, there in zip(cells, self._connection.requests.map(exists, paths), strict=True) if there
            ]
            low = max(found, default=low - 1) + 1
            high = min((cell for cell in cells if cell >= low), default=low)
        for cell in range(low):
            if cell >= len(prompt.blocks) or prompt.blocks[cell].lost:
                self._add(block(cell))
        self._add_cells(prompt, [low])

    def _add_cells(self, prompt: Prompt, cells: Iterable[int]) -> None:
        """Adds the rows of each cell that lie along the prompt, and those that come closest."""
        cells = [c for c in cells if prompt.cell_tokens(c) and prompt.anchor(c) not in self._listed]
        self._listed.update(map(prompt.anchor, cells))
        folders = [names.cell_folder(self._folder, prompt.anchor(cell)) for cell in cells]
        wanted: list[ObjectName] = []
        for cell, listing in zip(cells, self._connection.requests.map(self._list, folders), strict=True):
            parent, hint = prompt.anchor(cell), names.hint(prompt.cell_tokens(cell))
            others: dict[int, list[ObjectName]] = {}
            for name in listing:
                if name.kind == Kind.CHECKPOINT or name.track >= len(prompt.chain.geometry.token_bytes):
                    continue
                if self._lies_along(prompt, name):
                    tokens = prompt.cell_tokens(cell, name.end)
                    self._add(prompt.chain.rows(parent, tokens, name.track, name.start, name.end))
                else:
                    others.setdefault(name.track, []).append(name)
            for siblings in others.values():
                siblings.sort(key=lambda name: -common_bytes(name.hint.encode(), hint.encode()))
                wanted += siblings[:_SIBLINGS_TRIED]
        self._add_headers((name.path, name.key) for name in wanted)

    @staticmethod
    def _lies_along(prompt: Prompt, name: ObjectName) -> bool:
        if not 0 <= name.start < name.end <= prompt.length:
            return False
        cell = cell_of(name.end)
        tokens = prompt.cell_tokens(cell, name.end)
        return name.key == record_key(prompt.anchor(cell), tokens, name.kind, name.track, name.start)

    def _add_checkpoints(self, prompt: Prompt, max_length: int) -> None:
        reach, geometry = min(prompt.matched, max_length), prompt.chain.geometry
        if not reach:
            return
        marks: list[ObjectName] = []
        cell = cell_of(reach)
        for level, folder in enumerate(names.mark_folders(self._folder, prompt.anchor, cell)):
            marks = [n for n in self._list(folder) if n.end <= reach and self._lies_along(prompt, n)]
            if len(marks) > 1 or cell < names.MARK_LEVELS[::-1][min(level, 2)]:
                break  # There is one to fall back on, or this folder reaches back to the start.
        marks = sorted(marks, key=lambda name: -name.end)[:_CHECKPOINTS_TRIED]
        in_cell = functools.partial(names.cell_folder, self._folder)
        self._add_headers(
            (f"{in_cell(prompt.anchor(cell_of(n.end)))}/{n.path.rpartition('/')[2]}", n.key) for n in marks
        )
        stops = [(r.end, r.checkpoint()) for n in marks if (r := self.tree.find(n.key)) and prompt.chain.is_sound(r)]
        cells = {
            cell
            for length, message in [*stops, *([] if geometry.stateful else [(reach, None)])]
            for track in geometry.windows
            for start, end in geometry.window_rows(track, length, message)
            for cell in range(start // BLOCK_TOKENS, cell_of(end) + 1)
        }
        self._add_cells(prompt, sorted(cells))


class _Download:
    def __init__(self, discovery: Discovery, record: Record) -> None:
        self._steps = discovery.download(record)
        next(self._steps)

    def read(self, chunks: Sequence[Bytes]) -> bool:
        try:
            return not chunks or self._steps.send(chunks)
        except StopIteration:
            return False

    def close(self) -> None:
        self._steps.close()


class Exploration(Discovery):
    """Lists each cell in full when it is first searched. Slow, but an eviction must see every sibling."""

    def neighbour(self, path: bytes, reverse: bool) -> tuple[bytes, bytes] | None:
        """Lists the path's cell if that has not been done, and returns the next path and key."""
        parent = path[:PARENT_PREFIX_BYTES]
        if parent not in self._listed:
            self._listed.add(parent)
            listing = self._list(names.cell_folder(self._folder, parent))
            self._add_headers((name.path, name.key) for name in listing[:_SIBLINGS_EXPLORED])
        return super().neighbour(path, reverse)
