"""Tells a local client where payloads lie, so that it reads and decodes them straight into its own arrays."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from kvstore.format.records import Record
from kvstore.ssd.database import Extent
from kvstore.ssd.files import Files
from kvstore.ssd.volume import Placed
from kvstore.wire.errors import Damage

_MAX_VOLUMES = 8  # Each takes one of the client's descriptors.


class Located(NamedTuple):
    """Says where in an open volume a record's payload lies."""

    record: Record
    descriptor: int
    extents: list[Extent]


@contextmanager
def lend(files: Files, records: Iterable[Record]) -> Iterator[list[Located]]:
    """Yields the places of as many of the first records as can be found.

    Whatever is wrong with the next is for an ordinary read to find.
    """
    located: list[Located] = []
    volumes: dict[int, tuple[int, Callable[[Placed], list[Extent]]]] = {}
    with ExitStack() as stack:
        with suppress(Damage, OSError):
            for record in records:
                placed = files.placed(record.key)
                volume = files.volumes.get(placed.volume) if placed else None
                if not (placed and volume and placed.record.describes_same_payload(record)):
                    break
                if volume.number not in volumes:
                    # A scrub waits for a moment without readers, which overlapping loans would never leave.
                    if len(volumes) == _MAX_VOLUMES or volume.is_being_scrubbed:
                        break
                    volumes[volume.number] = stack.enter_context(volume.lending())
                descriptor, locate = volumes[volume.number]
                located.append(Located(record, descriptor, locate(placed)))
        yield located
