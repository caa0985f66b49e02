"""Brings the records of a plan to the client."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import closing
from dataclasses import dataclass

from kvstore.engine import steps
from kvstore.engine.steps import FileTransfer, Heartbeat, PartRange, Transfer
from kvstore.engine.tiers import LocalTiers
from kvstore.format.interfaces import PayloadReader
from kvstore.format.priority import LastUse
from kvstore.format.records import Record
from kvstore.ram.allocator import SlotRequest
from kvstore.ram.arena import Slot, chunks
from kvstore.ram.entries import Entry
from kvstore.shared.discovery import Discovery
from kvstore.ssd.tier import SsdTier
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.limits import GIB, MIB

_SLOWEST_READ_BYTES_PER_SECOND = MIB
_LARGE_HIT_BYTES = 128 * MIB
_LEAST_HANDOVER_BYTES = 64 * MIB
_MOST_HANDOVERS = 16
_FILE_LEASE_BYTES = GIB
_FILE_LEASE_RECORDS = 2000

Source = SsdTier | Discovery
HandOver = Callable[[Sequence[Record]], None]
"""Is told of records that a client has copied into a cache which it keeps."""


class Interrupted(Exception):
    """Says that a record of the plan could not be had: not in time, or because it is gone or damaged."""

    def __init__(self, record: Record, is_late: bool) -> None:
        self.record, self.is_late = record, is_late


@dataclass
class _RecordInSlot:
    """Pairs a record with its slot: a leased entry's, or one of the sender's own that is being loaded."""

    record: Record
    slot: Slot
    entry: Entry | None = None
    load: "Future[bool] | None" = None
    source: Source | None = None

    @property
    def is_ready(self) -> bool:
        return self.load is None or self.load.done()


def _load(reader: PayloadReader, slot: Slot) -> bool:
    with closing(reader):
        return reader.read(list(chunks(slot)))


class RecordSender:
    """Brings a plan's records to the client, in order.

    Records that are in RAM are lent from there. Others are loaded ahead, into slots that RAM then keeps.

    A large hit would touch each byte twice more that way, so a local client reads it from the files itself. A record
    for which RAM has no room at once goes through a staging buffer, and is not kept.

    With `hand_over`, a large hit is lent a part at a time, and each part can leave RAM while the next is copied.
    Otherwise the machine would need room for the hit twice.
    """

    def __init__(
        self,
        tiers: LocalTiers,
        records: Sequence[Record],
        uses: dict[bytes, LastUse],
        loaders: Executor,
        remote: Discovery | None,
        hurry: Callable[[], None],
        client_reads_files: bool,
        hand_over: HandOver | None,
    ) -> None:
        self._tiers, self._ram, self._loaders, self._remote, self._hurry = tiers, tiers.ram, loaders, remote, hurry
        self._uses, self._since = uses, min((use.stamp for use in uses.values()), default=0)
        self._todo = deque(records)
        self._upcoming: deque[_RecordInSlot] = deque()
        self._lent: list[_RecordInSlot] = []
        self._loading_bytes = self._next_part = 0
        self._most_loading_bytes = steps.transfer_bytes(self._ram)
        self.tier = pb.RAM
        self.read_by_client: list[Record] = []
        to_load = sum(record.size for record in records if not self._ram.entry(record.key))
        self._lends_files = client_reads_files and remote is None and to_load >= _LARGE_HIT_BYTES
        hit_bytes = sum(record.size for record in records)
        self._hand_over = hand_over if hit_bytes >= _LARGE_HIT_BYTES else None
        self._most_lent_bytes = hit_bytes + 1
        if self._hand_over:
            self._most_lent_bytes = max(hit_bytes // _MOST_HANDOVERS, _LEAST_HANDOVER_BYTES)

    def steps(self) -> Generator[Transfer | FileTransfer | Heartbeat, None, None]:
        """Yields the transfers for the client to read, and heartbeats while it loads. Raises Interrupted."""
        try:
            while self._todo or self._upcoming:
                self._look_ahead()
                if self._upcoming:
                    yield from self._lend_what_is_ready()
                elif self._todo and self._lends_files:
                    yield from self._lend_files()
                elif self._todo:
                    yield from self._without_room()
        finally:
            self._let_go([*self._lent, *self._upcoming])

    def _next_on_the_ssd(self) -> Iterator[Record]:
        num_bytes = 0
        for record in itertools.islice((each for each in self._todo if each.size), _FILE_LEASE_RECORDS):
            if num_bytes >= _FILE_LEASE_BYTES or (num_bytes and self._ram.entry(record.key)):
                return
            num_bytes += record.size
            yield record

    def _lend_files(self) -> Generator[FileTransfer, None, None]:
        """Lets the client read the next records from the volumes.

        After any failure the daemon reads the rest itself, and so finds what is damaged.
        """
        ssd, self._lends_files = self._tiers.ssd, False
        if ssd is None:
            return
        with ssd.lend(self._next_on_the_ssd()) as located:
            transfer = FileTransfer(self._next_part, located)
            if located:
                yield transfer
        if transfer.was_read:
            self._lends_files, self.tier = True, pb.SSD
            self._next_part += len(located)
            self.read_by_client += [each.record for each in located]
            for _ in located:
                while not self._todo.popleft().size:  # Records without a payload lie between them.
                    pass

    def _let_go(self, items: Sequence[_RecordInSlot]) -> None:
        self._ram.release([item.entry for item in items if item.entry])
        for item in items:
            if item.load and not item.entry:
                item.load.cancel()
                item.load.add_done_callback(lambda _, slot=item.slot: self._ram.free(slot))  # type: ignore[misc]

    def _source_of(self, record: Record) -> Source:
        ssd, remote = self._tiers.ssd, self._remote
        if remote and remote.find(record.key) and not (ssd and ssd.has_whole(record.key)):
            return remote
        if ssd is None:
            raise Interrupted(record, is_late=False)
        return ssd

    def _request_for(self, record: Record, source: Source) -> SlotRequest:
        return SlotRequest(record.size, self._since, will_be_queued=source is self._remote)

    def _look_ahead(self) -> None:
        """Leases or starts to load the next records, up to one for which there is no room."""
        while self._todo:
            record = self._todo[0]
            if entry := self._ram.lease(record.key):
                self._upcoming.append(_RecordInSlot(self._todo.popleft(), entry.slot, entry))
                if record.size and not entry.record.describes_same_payload(record):
                    raise Interrupted(record, is_late=False)
                continue
            source = self._source_of(record)
            if not record.size and source is not self._remote:
                self._todo.popleft()
                continue
            if self._lends_files:
                return
            if self._upcoming and self._loading_bytes + record.size > self._most_loading_bytes:
                return
            slot = self._ram.reserve(self._request_for(record, source))
            if slot is None:
                return
            self._start_load(source, slot)

    def _start_load(self, source: Source, slot: Slot) -> None:
        record = self._todo.popleft()
        load = self._loaders.submit(_load, self._open(source, record), slot)
        self._upcoming.append(_RecordInSlot(record, slot, load=load, source=source))
        self._loading_bytes += record.size

    def _open(self, source: Source, record: Record) -> PayloadReader:
        self.tier = max(self.tier, pb.SHARED if source is self._remote else pb.SSD)
        return source.open(record)

    def _await(self, load: "Future[bool]", record: Record, source: Source | None) -> Generator[Heartbeat, None, None]:
        seconds = steps.PATIENCE_SECONDS + record.size / _SLOWEST_READ_BYTES_PER_SECOND
        if not (yield from steps.await_future(load, seconds)):
            if isinstance(source, Discovery):
                source.too_slow()
            raise Interrupted(record, is_late=True)

    def _lend_what_is_ready(self) -> Generator[Transfer | Heartbeat, None, None]:
        first = self._upcoming[0]
        if first.load:
            yield from self._await(first.load, first.record, first.source)
        lent_bytes = 0
        while self._upcoming and self._upcoming[0].is_ready and lent_bytes < self._most_lent_bytes:
            self._lent.append(self._upcoming.popleft())
            lent_bytes += self._lent[-1].record.size
            self._keep(self._lent[-1])
        if self._upcoming:
            self._look_ahead()  # Keep the disk busy while the client copies.
        slots = [item.slot for item in self._lent if item.record.size]
        if slots:
            yield Transfer([PartRange(part, 0, slot) for part, slot in enumerate(slots, self._next_part)])
        self._next_part += len(slots)
        lent, self._lent = self._lent, []
        self._let_go(lent)
        if self._hand_over and (self._todo or self._upcoming):
            self._loaders.submit(self._hand_over, [item.record for item in lent])

    def _keep(self, item: _RecordInSlot) -> None:
        """Hands a slot that has been loaded to the RAM tier. If that cannot take it, the client still gets it."""
        if item.load is None:
            return
        record = item.record
        self._loading_bytes -= record.size
        if not item.load.result():
            raise Interrupted(record, is_late=False)
        if isinstance(item.source, Discovery):
            item.entry = self._tiers.admit_new(item.source.with_its_tag(record), item.slot, self._uses[record.key])
        else:
            item.entry = self._tiers.admit_loaded(record, item.slot, self._uses[record.key])
        if item.entry:
            item.slot = item.entry.slot
            if not item.entry.record.describes_same_payload(record):
                raise Interrupted(record, is_late=False)

    def _without_room(self) -> Generator[Transfer | Heartbeat, None, None]:
        record = self._todo[0]
        source = self._source_of(record)
        if source is self._remote:  # It is worth a wait, since only what passes through RAM is kept on the SSD.
            request = self._request_for(record, source)
            slot = yield from steps.await_slot(self._ram, request, steps.PATIENCE_SECONDS, self._hurry)
            if slot is not None:
                self._start_load(source, slot)
                return
        self._todo.popleft()
        if record.size:
            yield from self._stage(record, source)

    def _stage(self, record: Record, source: Source) -> Generator[Transfer | Heartbeat, None, None]:
        buffer = yield from steps.await_staging_buffer(self._ram)
        if buffer is None:
            raise Interrupted(record, is_late=True)
        reader = self._open(source, record)
        load: Future[bool] = Future()
        load.set_result(True)
        try:
            for part_range in steps.staged_ranges(buffer, self._next_part, record.size):
                load = self._loaders.submit(reader.read, part_range.chunks())
                yield from self._await(load, record, source)
                if not load.result():
                    raise Interrupted(record, is_late=False)
                yield Transfer([part_range])
            self._next_part += 1
        finally:
            load.add_done_callback(lambda _: reader.close())
            load.add_done_callback(lambda _: self._ram.staging.give_back(buffer))
