"""Finds what the bucket has for one prompt, and shows it to the planner as one more tier."""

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
from kvstore.shared.bucket import ListedObject
from kvstore.shared.connection import BucketConnection, LocalStore
from kvstore.shared.names import ObjectName
from kvstore.shared.objects import HEADER_PIECE_BYTES, PAYLOAD_PIECE_BYTES
from kvstore.shared.tombstones import Tombstones
from kvstore.wire.errors import Damage, Unavailable
from kvstore.wire.limits import BLOCK_TOKENS, CHUNK_BYTES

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
        self._tags: dict[bytes, bytes] = {}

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

    def with_its_tag(self, record: Record) -> Record:
        """Returns a record that has been downloaded. A block that was found by its name alone had no tag before."""
        return replace(record, info=self._tags.get(record.key, record.info))

    def download(self, record: Record) -> Generator[bool, Sequence[Bytes], None]:
        """Fills each batch of chunks that it is sent. It yields True after each, and ends if it fails."""
        chunks, frames = (yield True), 0
        name = self._connection.objects.name_at(names.record_path(self._folder, record))
        with suppress(FileNotFoundError):
            try:
                with self._connection.objects.open(name, PAYLOAD_PIECE_BYTES) as stored:
                    if record.kind == Kind.BLOCK:
                        self._tags[record.key] = stored.record.info
                    while stored.record.describes_same_payload(record) and not self._hides(record, stored.written):
                        payload.decode(record.key, stored.frames, chunks, frames)
                        self._connection.bytes_downloaded += sum(map(len, chunks))
                        frames += len(chunks)
                        if frames * CHUNK_BYTES >= record.size:
                            stored.frames.skip_rest()  # The padding. Left unread, it would cost the connection.
                        chunks = yield True
            except Damage as error:
                self._discard(name, error)
            except Unavailable as error:
                self._connection.failed(str(error))
                for key in list(self._records):  # Do not wait for it again in this get.
                    self._records[key] = replace(self._records[key], lost=True)
        self._connection.forget_all()
        self._records[record.key] = replace(record, lost=True)

    def too_slow(self) -> None:
        """Counts a download that the get gave up on as a failure of the bucket."""
        self._connection.failed("an object was arriving too slowly")

    def _discard(self, name: ObjectName, error: Damage) -> None:
        """Deletes a damaged object, so that the next put uploads it again."""
        log.warning("an object in the shared tier is damaged (%s); deleting it", error)
        self._connection.damaged += 1
        self._connection.forget_all()
        with suppress(Unavailable):
            self._connection.objects.delete([name])

    # ---- Asking the bucket ----

    def _add(self, record: Record) -> None:
        self._records[record.key] = record
        self._paths[record.path] = record.key

    def _hides(self, record: Record, written: float) -> bool:
        return self._tombstones.hides(names.record_path(self._folder, record), written)

    def _list(self, folder: str) -> list[ListedObject]:
        """Lists a folder, but for what was evicted with its whole model or salt."""
        listing = self._connection.objects.listing(folder)
        return [item for item in listing if not self._tombstones.hides(folder, item.modified)]

    def _header(self, name: ObjectName) -> Record | None:
        try:
            with self._connection.objects.open(name, HEADER_PIECE_BYTES) as stored:
                record = stored.record
            if record.kind == Kind.ROOT:
                Chain.of(record)
            return None if self._hides(record, stored.written) else record
        except Damage as error:
            self._discard(name, error)
        except FileNotFoundError:
            self._connection.forget_all()
        return None

    def _has_whole(self, key: bytes | None) -> bool:
        record = self.tree.find(key) if key else None
        return record is not None and not record.lost

    def _add_headers(self, wanted: Iterable[ObjectName]) -> None:
        unknown = [name for name in wanted if not self._has_whole(self._connection.objects.known_key(name))]
        for record in self._connection.requests.map(self._header, unknown):
            if record:
                self._add(record)

    def add_roots(self, scope: bytes) -> None:
        """Discovers the chains that the bucket has for one model and salt."""
        self._add_headers(item.name for item in self._list(names.cell_folder(self._folder, scope)))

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
            modified = self._connection.objects.modified(path)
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
            others: dict[int, list[ObjectName]] = {}
            for name, _, modified in listing:
                is_rows = name.kind in (Kind.BLOCK, Kind.WINDOW) and name.track < len(prompt.chain.geometry.token_bytes)
                if not is_rows or cell_of(name.end) != cell:
                    continue
                record = self._along(prompt, name)
                if record is None:
                    others.setdefault(name.track, []).append(name)
                elif not self._hides(record, modified):
                    self._add(record)
            for siblings in others.values():
                hint = self._connection.objects.hint(prompt.anchor(cell), prompt.cell_tokens(cell)).encode()
                siblings.sort(key=lambda name: -common_bytes(name.hint.encode(), hint))
                wanted += siblings[:_SIBLINGS_TRIED]
        self._add_headers(wanted)

    def _along(self, prompt: Prompt, name: ObjectName) -> Record | None:
        """Returns the record that a name stands for if it lies along the prompt; a checkpoint, without its message."""
        if not 0 < name.end <= prompt.length:
            return None
        cell = cell_of(name.end)
        parent, tokens = prompt.anchor(cell), prompt.cell_tokens(cell, name.end)
        key = record_key(parent, tokens, name.kind, name.track, name.start)
        if name.record_id != self._connection.objects.record_id(key):
            return None
        return replace(prompt.chain.rows(parent, tokens, name.track, name.start, name.end), key=key, kind=name.kind)

    def _add_checkpoints(self, prompt: Prompt, max_length: int) -> None:
        reach, geometry = min(prompt.matched, max_length), prompt.chain.geometry
        if not reach:
            return
        marks: list[Record] = []
        cell = cell_of(reach)
        for level, folder in enumerate(names.mark_folders(self._folder, prompt.anchor, cell)):
            listed = (item.name for item in self._list(folder) if item.name.kind == Kind.CHECKPOINT)
            marks = [mark for name in listed if name.end <= reach and (mark := self._along(prompt, name))]
            if len(marks) > 1 or cell < names.MARK_LEVELS[::-1][min(level, 2)]:
                break  # There is one to fall back on, or this folder reaches back to the start.
        marks = sorted(marks, key=lambda mark: -mark.end)[:_CHECKPOINTS_TRIED]
        paths = (names.record_path(self._folder, mark) for mark in marks if not self._has_whole(mark.key))
        self._add_headers(map(self._connection.objects.name_at, paths))
        stops = [(r.end, r.checkpoint()) for m in marks if (r := self.tree.find(m.key)) and prompt.chain.is_sound(r)]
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
            self._add_headers(item.name for item in listing[:_SIBLINGS_EXPLORED])
        return super().neighbour(path, reverse)
