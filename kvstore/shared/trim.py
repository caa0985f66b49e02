"""Trims the bucket's prefix to an age or a size, tails first."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from kvstore.format.records import PARENT_PREFIX_BYTES, Kind, cell_of
from kvstore.shared import names
from kvstore.shared.bucket import Bucket, ListedObject


@dataclass(frozen=True)
class Trimmed:
    """Counts what a trim deleted and what it left."""

    objects: int
    bytes: int
    kept_objects: int
    kept_bytes: int


def _by_age(listing: Sequence[ListedObject]) -> list[tuple[float, ListedObject]]:
    """Returns the objects with their times, oldest first. An object is as young as the youngest that depends on it."""
    youngest: dict[bytes, float] = defaultdict(float)  # By parent, and by parent and hint.
    times: dict[bytes, float] = {}
    # Furthest cell first. In a cell, checkpoints and blocks come before the window rows beside them.
    order = (Kind.CHECKPOINT, Kind.BLOCK, Kind.WINDOW, Kind.ROOT)
    for item in sorted(listing, key=lambda i: (-cell_of(i.name.end), order.index(i.name.kind))):
        name = item.name
        if name.parent is None:
            continue
        when = max(item.modified, youngest.get(name.record_id[:PARENT_PREFIX_BYTES], 0))
        if name.kind in (Kind.BLOCK, Kind.WINDOW):
            when = max(when, youngest.get(name.parent + b"/" + name.hint.encode(), 0))
        times[name.record_id] = when
        youngest[name.parent] = max(youngest[name.parent], when)
        for size in range(0, len(name.hint) + 1, 2):
            along = name.parent + b"/" + name.hint[:size].encode()
            youngest[along] = max(youngest[along], when)
    timed = [(times.get(item.name.record_id, 0), item) for item in listing]
    return sorted(timed, key=lambda t: (t[0], -t[1].name.end, -t[1].name.kind, t[1].name.parent is not None))


def trim(bucket: Bucket, before: float | None, max_bytes: int | None, dry_run: bool = False) -> Trimmed:
    """Deletes what is older than `before`, then the oldest down to `max_bytes`.

    It touches only objects that kvstore named, and goes by their names alone, so it needs no key.
    """
    listing = [item for top in (names.TOP, names.ENCRYPTED_TOP) for item in bucket.listing(top)]
    total = left = sum(item.size for item in listing)
    doomed = []
    for when, item in _by_age(listing):
        if not ((before is not None and when < before) or (max_bytes is not None and left > max_bytes)):
            break
        doomed.append(item.name.path)
        left -= item.size
    if not dry_run:
        bucket.delete(doomed)
    return Trimmed(len(doomed), total - left, len(listing) - len(doomed), left)
