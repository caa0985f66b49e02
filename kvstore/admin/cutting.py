"""Stores the first rows of a record as a record of their own, so that the whole one can be erased."""

from collections.abc import Generator, Sequence
from contextlib import closing, suppress

import numpy as np

from kvstore.engine.disk_thread import DiskThread
from kvstore.engine.receiver import Incomplete, RecordReceiver
from kvstore.engine.ssd_writer import SsdWriter
from kvstore.engine.steps import Transfer
from kvstore.engine.tiers import LocalTiers
from kvstore.format import payload
from kvstore.format.clock import Clock
from kvstore.format.payload import Bytes
from kvstore.format.priority import LastUse
from kvstore.retention.erasure import Cut
from kvstore.retention.pins import Pins
from kvstore.wire.errors import Damage


def _kept_bytes(tiers: LocalTiers, cut: Cut) -> Generator[Bytes, None, None]:
    rows, kept_rows = cut.whole.end - cut.whole.start, cut.kept.end - cut.kept.start
    with tiers.payload(cut.whole) as chunks:
        reader = payload.Reader(chunks)
        for outer, row_bytes in cut.chain.geometry.tensors[cut.whole.track]:
            buffer = np.empty(rows * row_bytes, np.uint8)
            for _ in range(outer):
                yield reader.read_into(buffer)[: kept_rows * row_bytes]


def _store(cut: Cut, tiers: LocalTiers, receiver: RecordReceiver) -> None:
    try:
        with closing(receiver.steps(one_by_one=True)) as steps, closing(_kept_bytes(tiers, cut)) as fragments:
            reader = payload.Reader(fragments)
            for step in steps:
                for part_range in step.ranges if isinstance(step, Transfer) else ():
                    for chunk in part_range.chunks():
                        reader.read_into(chunk)
    finally:
        receiver.close(tiers.ram.free)


def store_cuts(
    cuts: Sequence[Cut], *, tiers: LocalTiers, disk_thread: DiskThread, ssd_writer: SsdWriter, pins: Pins, clock: Clock
) -> None:
    """Stores what the cuts keep, and returns once the SSD has taken or refused it.

    A cut that cannot be stored is left out. Its rows are computed again when they are next needed.
    """
    for cut in cuts:
        pins.extend(cut.whole.key, cut.kept)
        stored = tiers.tree().find(cut.kept.key)
        if stored is None or stored.lost:
            uses = {cut.kept.key: LastUse(clock.now())}
            with suppress(Incomplete, Damage):
                _store(cut, tiers, RecordReceiver(tiers, disk_thread, ssd_writer, [cut.kept], uses, defers_state=False))
    if cuts:
        disk_thread.await_writes()
