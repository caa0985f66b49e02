"""Verifying and mending the files. Each job is a generator, and the disk thread may write between its slices."""

import time
from collections.abc import Generator, Iterator

from kvstore.format import payload
from kvstore.format.payload import Bytes
from kvstore.format.totals import Totals
from kvstore.ssd import database
from kvstore.ssd.files import Files
from kvstore.ssd.rebuild import Rebuild, as_lost
from kvstore.ssd.volume import Placed, Volume
from kvstore.wire.errors import Damage
from kvstore.wire.limits import MIB

_SLICE_SECONDS = 0.1
_SLICE_BYTES = 128 * MIB
_SLICE_RECORDS = 1000


def _is_intact(files: Files, volume: Volume, placed: Placed) -> bool:
    try:
        with volume.read(placed) as pieces:
            payload.verify(placed.record.key, pieces, placed.record.size)
    except Damage as error:
        files.report_damaged_payload(placed, error)
        return False
    return True


def _slices(files: Files, volume: Volume) -> Iterator[tuple[list[Placed], list[Placed]]]:
    """Yields the records that the index has in a volume, some at a time: the intact ones, and the damaged."""
    try:
        keys = volume.keys()
    except Damage as error:
        files.suspect(volume, error)
        return
    while keys and files.volumes.get(volume.number) is volume:
        intact, damaged, num_bytes = list[Placed](), list[Placed](), 0
        deadline = time.monotonic() + _SLICE_SECONDS
        while keys and len(intact) < _SLICE_RECORDS and num_bytes < _SLICE_BYTES and time.monotonic() < deadline:
            key = keys.pop()
            try:
                placed = volume.placed(key)
            except Damage as error:
                files.suspect(volume, error)
                continue
            if placed and placed == files.sound_index.placed(key):
                (intact if _is_intact(files, volume, placed) else damaged).append(placed)
                num_bytes += placed.stored_bytes
            elif placed and volume.moved_bytes is None:
                files.suspect(volume, "it disagrees with the index")
        yield intact, damaged


def verify_volume(files: Files, volume: Volume) -> Iterator[None]:
    """Reads all of a volume, and makes it suspect if anything is wrong."""
    try:
        volume.verify_structure()
        if volume.moved_bytes is None and volume.count() != files.live.get(volume.number, Totals()).records:
            files.suspect(volume, "it has other records than the index names")
    except Damage as error:
        files.suspect(volume, error)
        return
    for _ in _slices(files, volume):
        yield


def verify_index(files: Files) -> Generator[None, None, list[str]]:
    """Checks the index's pages and tables, returns the problems, and asks for a rebuild if there are any."""
    try:
        index = files.sound_index
        index.db.check_size()
        try:
            database.verify_structure(index.db.path)
        except Damage:
            files.index = None  # Not even a rebuild may read it.
            raise
        problems = yield from index.audit()
    except Damage as error:
        problems = [str(error)]
    problems += [f"volume {number} is missing" for number in files.live if number and number not in files.volumes]
    if problems:
        files.index_is_damaged(problems[0])
    return problems


def evacuate(files: Files, volume: Volume) -> Iterator[None]:
    """Moves what is intact to a new volume, and gives the file back to the system."""

    def stored_form(placed: Placed) -> Iterator[Bytes]:
        with volume.read(placed) as pieces:
            yield from pieces

    target: Volume | None = None
    volume.moved_bytes = volume.moved_bytes or 0
    try:
        for intact, damaged in _slices(files, volume):
            if intact:
                if target is None or target.suspect or target.number not in files.volumes:
                    target = files.new_volume()
                with files.writing_to(target):
                    moved = target.write((placed.record, stored_form(placed)) for placed in intact)
                files.commit(moved, {})
                volume.moved_bytes += sum(placed.stored_bytes for placed in moved)
            if damaged:
                files.commit([as_lost(placed) for placed in damaged], {})
                files.listener.lost([placed.record.key for placed in damaged])
            if volume.number not in files.live:
                break
            yield
    except BaseException:
        volume.suspect = True  # Some of its records are now in two volumes. A repair finishes the move.
        raise
    files.drop_volume(volume)
    if volume.number in files.live:
        files.needs_rebuild = True  # Only the index knows what else was there.


def rebuild_index(files: Files) -> Iterator[None]:
    """Replaces the index with one made from the volumes.

    `needs_rebuild` stays set until the end, and while it is, the disk thread runs nothing else.
    """
    files.needs_rebuild = True
    files.check_index_size()
    number, volumes = files.index_number + 1, list(files.volumes.values())
    rebuild = Rebuild(files.directory.database("index", number), volumes, files.index, files.clock.now())
    yield from rebuild.run()
    files.directory.sync()
    files.open_index(number)
    files.needs_rebuild = False
    files.remove_old_indexes(keep=number)
    if rebuild.lost:
        files.report(f"{rebuild.lost} payloads are lost with their volume")
    for volume in volumes:
        if volume.number not in files.live:
            files.drop_volume(volume)
    files.listener.rebuilt()


def repair(files: Files) -> Generator[None, None, None]:
    """Rebuilds the index and empties suspect volumes until nothing needs a repair."""
    while files.needs_repair:
        if files.needs_rebuild:
            yield from rebuild_index(files)
        elif volume := next((volume for volume in files.volumes.values() if volume.suspect), None):
            for _ in evacuate(files, volume):
                yield
                if files.needs_rebuild:
                    break
