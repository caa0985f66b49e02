"""Takes in a file that `saving` wrote. A record becomes visible only once all of it has passed its checksums."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress

import numpy as np

from kvstore.engine.disk_thread import DiskThread
from kvstore.engine.receiver import Incomplete, RecordReceiver
from kvstore.engine.ssd_writer import SsdWriter
from kvstore.engine.steps import Transfer
from kvstore.engine.tiers import LocalTiers
from kvstore.format import archive, payload
from kvstore.format.clock import Clock
from kvstore.format.priority import LastUse, Priority
from kvstore.format.records import Chain, Kind, Record
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import Damage, InvalidInput
from kvstore.wire.limits import CHUNK_BYTES

_MOST_NAMES = 100


class _Loading:
    def __init__(
        self,
        reader: payload.Reader,
        stamp: int,
        tiers: LocalTiers,
        disk_thread: DiskThread,
        ssd_writer: SsdWriter,
        upload: Callable[[bytes], None],
    ) -> None:
        self._reader, self._stamp, self._upload = reader, stamp, upload
        self._tiers, self._disk_thread, self._ssd_writer = tiers, disk_thread, ssd_writer
        self._chain: Chain | None = None
        self.result = pb.LoadResponse(done=True)

    def _is_known(self, record: Record) -> bool:
        """Returns True if the store has the record. Raises Damage for one that does not fit its parent."""
        tree = self._tiers.tree()
        if record.kind == Kind.ROOT:
            self._chain = Chain.parse(record)
            if self._chain.name not in self.result.models and len(self.result.models) < _MOST_NAMES:
                self.result.models.append(self._chain.name)
            return tree.find(record.key) is not None
        if not (self._chain and record.root == self._chain.root.key and self._chain.is_sound(record)):
            raise Damage("a record does not fit its model's layout")
        parent = tree.find(record.parent)
        if parent is None:
            raise Incomplete("its beginning was evicted to make room for the rest")
        if not (parent.is_anchor and (parent.root, parent.end) == (record.root, record.cell_start)):
            raise Damage("a record does not follow from its parent")
        stored = tree.find(record.key)
        return stored is not None and self._chain.is_sound(stored)

    def add(self, record: Record) -> Generator[None, None, None]:
        """Stores a record, or skips it if it is known. Yields while it waits for room."""
        if self._is_known(record):
            scratch = np.empty(CHUNK_BYTES, np.uint8)
            payload.decode(record.key, self._reader, (scratch[:size] for size in payload.chunk_sizes(record.size)))
            self.result.known_bytes += record.size
            return
        self._stamp -= 1  # As in a put, the head has the latest stamp, so that it outlives what depends on it.
        uses = {record.key: LastUse(self._stamp, Priority.ONCE)}
        receiver = RecordReceiver(self._tiers, self._disk_thread, self._ssd_writer, [record], uses, defers_state=False)
        try:
            with closing(receiver.steps(one_by_one=True)) as steps:
                for step in steps:
                    if isinstance(step, Transfer):
                        for part_range in step.ranges:
                            payload.decode(
                                record.key, self._reader, part_range.chunks(), part_range.offset // CHUNK_BYTES
                            )
                    else:
                        yield
        finally:
            receiver.close(self._tiers.ram.free)
        self.result.new_bytes += record.size
        if record.kind == Kind.CHECKPOINT:
            self._upload(record.key)


def load(
    pieces: Iterable[bytes],
    *,
    clock: Clock,
    tiers: LocalTiers,
    disk_thread: DiskThread,
    ssd_writer: SsdWriter,
    upload: Callable[[bytes], None],
) -> Iterator[pb.LoadResponse]:
    """Stores the records of an archive, and yields empty responses while it waits and the result at the end."""
    reader, magic = payload.Reader(np.frombuffer(piece, np.uint8) for piece in pieces), b""
    with suppress(Damage):
        magic = reader.read(len(archive.MAGIC))
    if magic != archive.MAGIC:
        raise InvalidInput("this is not a file from `kvstore-cli save`; for a prompt-cache file, use `import`")
    loading = _Loading(reader, clock.now(), tiers, disk_thread, ssd_writer, upload)
    try:
        for record in archive.read_records(reader):
            for _ in loading.add(record):
                yield pb.LoadResponse()
        with suppress(Damage):
            reader.read(1)
            loading.result.problem = f"the file goes on after its end, at byte {reader.bytes_read - 1:,}"
    except Damage as error:
        loading.result.problem = f"the file is cut or damaged near byte {reader.bytes_read:,}: {error}"
    except Incomplete as error:
        loading.result.problem = f"the store has no room for all of it: {error}"
    yield loading.result
