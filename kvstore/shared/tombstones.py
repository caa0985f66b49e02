"""What was evicted here on purpose, and so must not come back from the bucket until it is put again."""

import time

from kvstore.format.interfaces import Metadata
from kvstore.format.records import Kind, Record
from kvstore.shared import names
from kvstore.shared.names import ObjectName

_MAX_CELLS = 50_000


class Tombstones:
    """Hides objects by folder, or by cell, kind and hint; only those written before the eviction."""

    def __init__(self) -> None:
        self._folders: dict[str, float] = {}
        self._cells: dict[str, dict[str, float]] = {}

    def load(self, metadata: Metadata) -> None:
        """Adds the tombstones that were saved to those in memory."""
        folders, cells = metadata.read_metadata("evicted") or ({}, {})
        self._folders, self._cells = folders | self._folders, cells | self._cells

    def save(self, metadata: Metadata | None) -> None:
        """Drops the oldest cells past the limit, and writes the rest if there is an SSD tier."""
        while len(self._cells) > _MAX_CELLS:
            del self._cells[next(iter(self._cells))]
        if metadata:
            metadata.write_metadata("evicted", [self._folders, self._cells])

    def add_folder(self, folder: str) -> None:
        """Hides all that has been written below a folder so far."""
        self._folders[folder] = time.time()

    def add_record(self, folder: str, record: Record) -> None:
        """Hides a block or a checkpoint, and the shorter ones along it."""
        if record.kind in (Kind.BLOCK, Kind.CHECKPOINT):  # Window rows are of no use without their block.
            cell = f"{names.cell_folder(folder, record.parent)}/{record.kind:d}"
            self._cells[cell] = self._cells.get(cell, {}) | {names.hint(record.tokens): time.time()}

    def hides(self, path: str, modified: float) -> bool:
        """Returns True if an object that was written at that time has been evicted here since."""
        steps = path.split("/")
        times = [self._folders.get("/".join(steps[:depth]), 0) for depth in (1, 2, 3)]
        if self._cells and (name := ObjectName.parse(path)):
            # The shorter blocks that an evicted one once replaced are still in the bucket too.
            hints = self._cells.get("/".join([*steps[:-1], f"{name.kind:d}"]), {})
            times += [when for hint, when in hints.items() if hint.startswith(name.hint)]
        return modified <= max(times)
