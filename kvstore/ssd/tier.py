"""The SSD tier, as the rest of the store sees it."""

from collections import Counter
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from kvstore.format.clock import Clock
from kvstore.format.interfaces import Metadata, PayloadReader, Pinned
from kvstore.format.priority import NEVER_USED, LastUse
from kvstore.format.records import Kind, Record
from kvstore.format.totals import ChangedChains, Totals
from kvstore.matching.ghosts import Ghosts
from kvstore.ssd import lending, repair
from kvstore.ssd.directory import Directory
from kvstore.ssd.files import Files, Listener, SsdCounters, ToWrite, VolumeReader
from kvstore.ssd.scrub import scrub
from kvstore.ssd.space import NEVER, Space
from kvstore.ssd.volume import Placed, Spill, is_state
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.limits import MIB

_USES_BYTES = 4 * MIB
_RECENT_LEAVES = 5000


class SsdUsage(NamedTuple):
    """Gives the SSD tier's budget, fill and today's writes at one moment."""

    budget_bytes: int
    used_bytes: int
    records: int
    bytes_today: int


class SsdTier:
    """Keeps records in LMDB volumes, under one index, within a budget.

    Any thread may call the methods under "Reading". The rest belong to the disk thread, and those that yield are
    jobs in slices. They raise OSError or Damage once they have noted what needs a repair.
    """

    def __init__(
        self,
        directory: Directory,
        budget_bytes: int | None,
        daily_write_bytes: int | None,
        *,
        clock: Clock,
        counters: SsdCounters,
        changed_chains: ChangedChains,
        listener: Listener,
        pinned: Pinned,
        ghosts: Ghosts,
        save_uses: Callable[[], None],
    ) -> None:
        """Opens the tier. `save_uses` brings the index up to date with the latest uses, before an eviction."""
        self._files = Files(directory, clock, counters, changed_chains, listener)
        self._space = Space(self._files, pinned, ghosts, save_uses, budget_bytes, daily_write_bytes)
        self.metadata: Metadata = directory

    def remember_budget(self, budget_bytes: int) -> None:
        """Saves a budget, so that a later start that gives none gets at least this one."""
        self._space.remember_budget(budget_bytes)

    # ---- Reading ----

    def check_index_size(self) -> None:
        """Sets a truncated index aside, since it must not be read at all. Call it before a round of searches."""
        self._files.check_index_size()

    def has(self, key: bytes) -> bool:
        """Returns True if the record is here, even with its payload lost."""
        return self._files.has(key)

    def has_whole(self, key: bytes) -> bool:
        """Returns True if the record is here with its payload."""
        record = self.find(key)
        return record is not None and not record.lost

    def find(self, key: bytes) -> Record | None:
        """Returns the record of that key, which may be lost, or None."""
        placed = self._files.placed(key)
        return placed.record if placed else None

    def neighbour(self, path: bytes, reverse: bool) -> tuple[bytes, bytes] | None:
        """Returns the path and key that sort next after `path`, or next before it."""
        return self._files.ask(lambda index: index.neighbour(path, reverse))

    def block_paths(self) -> dict[bytes, bytes]:
        """Returns the path of every block, by its key."""
        return self._files.ask(lambda index: index.block_paths()) or {}

    def last_use(self, key: bytes) -> LastUse:
        """Returns a record's stamp and priority, or NEVER_USED if it is not here."""
        return self._files.ask(lambda index: index.last_use(key)) or NEVER_USED

    def chain_totals(self, root: bytes) -> Totals:
        """Returns one chain's totals, which are empty if it is not here."""
        return self._files.ask(lambda index: index.chain(root)) or Totals()

    def chain_roots(self) -> list[bytes]:
        """Returns the root key of every chain."""
        return list(self._files.ask(lambda index: index.chains()) or ())

    def latest_ends(self, roots: Container[bytes]) -> Iterator[tuple[Record, LastUse]]:
        """Yields the last records of the prompts in those chains, the latest used first."""
        for key, use in self._files.ask(lambda index: index.latest_leaves(_RECENT_LEAVES)) or ():
            record = self.find(key)
            if record and record.root in roots and record.kind in (Kind.BLOCK, Kind.CHECKPOINT):
                yield record, use

    def lend(self, records: Iterable[Record]) -> AbstractContextManager[list[lending.Located]]:
        """Returns a context that says where the first of the payloads lie, and keeps them there."""
        return lending.lend(self._files, records)

    def open(self, record: Record) -> PayloadReader:
        """Returns a reader of the record's payload. A payload that is gone shows at the first read."""
        return VolumeReader(self._files, record)

    @property
    def budget_bytes(self) -> int:
        return self._space.budget_bytes

    @property
    def budget_reason(self) -> str:
        return self._space.budget_reason

    @property
    def has_evicted(self) -> bool:
        return self._files.counters.evictions > 0

    def usage(self) -> SsdUsage:
        """Returns the budget and the fill, which is measured as the file system counts it."""
        files = self._files
        records = sum(totals.records for totals in files.live.values())
        return SsdUsage(self.budget_bytes, files.directory.allocated_bytes(), records, files.bytes_today)

    def is_in_place(self) -> bool:
        """Returns False once the directory has been deleted, emptied, moved, or unmounted."""
        return self._files.directory.is_in_place()

    # ---- Writing ----

    @property
    def batch_bytes(self) -> int:
        return self._space.batch_bytes

    def set_commit_bytes(self, num_bytes: int) -> None:
        """Sets how much a volume takes in one transaction, all of which LMDB keeps in the heap."""
        self._files.open_volumes.commit_bytes = num_bytes

    def obstacle(self, next_bytes: int) -> str | None:
        """Returns why that much cannot be written now, or None if it can."""
        return self._space.obstacle(next_bytes)

    def _make_room(self, need: int, before: int, own: Container[bytes]) -> bool:
        slices = self._space.make_room(need, before, own)
        while True:
            try:
                next(slices)
            except StopIteration as end:
                return bool(end.value)
            if self._files.needs_rebuild:
                self.rebuild_now()

    def write(self, items: Sequence[ToWrite]) -> bool:
        """Stores records durably, and returns False if nothing older can be evicted to make room.

        Parents come first, or are here.
        """
        need = self._space.cost_bytes(item.record for item in items)
        own = {key for item in items for key in (item.record.key, item.record.parent)}
        if not self._make_room(need, max(item.use.stamp for item in items), own):
            return False
        for kind in (False, True):  # Rows first, since state hangs from them.
            if group := [item for item in items if is_state(item.record) == kind]:
                volume = self._space.volume_for(self._space.cost_bytes(item.record for item in group), kind)
                self._files.write(volume, group)
        self._space.note_arrival(min(item.use.stamp for item in items), need)
        self._space.keep_reserve()
        return True

    def begin_spill(self, record: Record, used_at: int) -> Spill | None:
        """Returns a draft volume for one record, or None if there is no room.

        Any thread may then fill it, and must hand it to `end_spill`.
        """
        need = self._space.cost_bytes([record])
        if not (self.has(record.parent) and self._make_room(need, used_at, {record.parent})):
            return None
        number = self._files.next_volume_number()
        spill = Spill(self._files.directory.database("volume", number), number, record, need)
        self._space.promised_bytes += need
        return spill

    def end_spill(self, spill: Spill, placed: Placed | None, use: LastUse) -> bool:
        """Takes in a spill that was finished, and discards any other. Returns True if the SSD now has the record."""
        self._space.promised_bytes -= spill.reserved_bytes
        record = spill.record
        try:
            if placed and self.has(record.parent) and not self.has_whole(record.key):
                spill.rename()
                self._files.add_volume(spill.number, new=False)
                self._files.commit_new([placed], {record.key: use})
                self._space.note_arrival(use.stamp, spill.reserved_bytes)
        finally:
            spill.discard()
        return self.has_whole(record.key)

    def set_role(self, key: bytes, role: pb.Checkpoint.Role) -> None:
        """Changes a stored checkpoint's role, durably."""
        placed = self._files.placed(key)
        if placed and not placed.record.lost and placed.record.checkpoint().role != role:
            self._files.update_record(Placed(placed.record.with_role(role), placed.volume, placed.stored_bytes))

    def has_room_for_uses(self) -> bool:
        """Returns True if the file system has room for `note_uses` to write."""
        return self._files.directory.free_bytes()[0] > _USES_BYTES

    def note_uses(self, uses: Mapping[bytes, LastUse], stale: Iterable[bytes], hits: Counter[bytes]) -> None:
        """Writes last uses, stale keys and hits to the index.

        Takes out of `hits`, which is by root, those that it has recorded.
        """
        with self._files.edit() as edit:
            for key, use in uses.items():
                if placed := edit.placed(key):
                    edit.touch(placed.record, use)
                    edit.note_use(placed.record.root, hits.pop(placed.record.root, 0), use.stamp)
            for placed in filter(None, map(edit.placed, stale)):
                edit.set_stale(placed.record)

    # ---- Removing ----

    def remove(self, keys: Iterable[bytes]) -> None:
        """Removes records, with all that hangs from them."""
        self._space.make_way_for_deletes()
        self._files.remove(keys)
        self._space.keep_reserve()

    def evict(
        self,
        may_go: Callable[[Record], bool],
        before: int = NEVER,
        num_bytes: int = NEVER,
        also_freed: Mapping[bytes, int] | None = None,
    ) -> list[Record]:
        """Evicts one slice, in eviction order, of what was last used before a stamp, and returns it.

        `also_freed` counts towards `num_bytes`: by key, the bytes elsewhere that go with a record.
        """
        return self._space.evict(num_bytes, before, may_go, also_freed)

    def wipe(self) -> None:
        """Removes everything. The listener is not told."""
        self._space.reserve.release()
        self._files.wipe()

    def make_way_for_deletes(self) -> None:
        """Gives up the reserved space if the file system is nearly full."""
        self._space.make_way_for_deletes()

    def scrub(self) -> Iterator[None]:
        """Clears the files of all that has been deleted, but for those that need a repair."""
        self._space.make_way_for_deletes()
        yield from scrub(self._files)

    def give_back(self, waste: float = 0) -> Iterator[None]:
        """Returns holes to the file system, where they are more than that share of a volume."""
        return self._space.give_back(waste)

    def keep_reserve(self) -> None:
        """Takes back the space that `make_way_for_deletes` gave up."""
        self._space.keep_reserve()

    def fit(self, budget_bytes: int | None = None) -> Generator[None, None, None]:
        """Sets the budget if one is given, and evicts and compacts in slices until the directory is within it."""
        if budget_bytes:
            self._space.set_budget(budget_bytes)
        yield from self._space.fit()

    def follow_free_space(self) -> bool:
        """Keeps a default budget up to date, and returns True if it has fallen so far that `fit` has work to do."""
        return self._space.follow_free_space()

    # ---- Checking and repairing ----

    @property
    def has_index(self) -> bool:
        return self._files.index is not None

    @property
    def needs_rebuild(self) -> bool:
        """Returns True until a damaged or bloated index has been replaced.

        Nothing may be written or removed between the slices of a rebuild.
        """
        return self._files.needs_rebuild

    @property
    def needs_repair(self) -> bool:
        return self._files.needs_repair

    def can_repair(self) -> bool:
        """Returns True if the file system has room for the repair that is needed."""
        return self._space.can_repair()

    def repair(self) -> Generator[None, None, None]:
        """Rebuilds the index and empties suspect volumes in slices, until nothing needs a repair."""
        if not self._files.needs_rebuild or self._space.obstacle(0):
            self._space.reserve.release()
        yield from repair.repair(self._files)
        self._space.keep_reserve()

    def rebuild_now(self) -> None:
        """Rebuilds the index from the volumes without a pause."""
        for _ in repair.rebuild_index(self._files):
            pass

    def verify_index(self) -> Generator[None, None, list[str]]:
        """Checks the index in slices, returns the problems, and asks for a rebuild if there are any."""
        return repair.verify_index(self._files)

    def volume_sizes(self) -> dict[int, int]:
        """Returns the space that each volume takes, by number."""
        return {number: volume.disk_bytes for number, volume in self._files.volumes.items()}

    def verify_volume(self, number: int) -> Generator[None, None, list[str]]:
        """Reads all of a volume in slices, and returns a problem if it is damaged."""
        volume = self._files.volumes.get(number)
        if volume is None:
            return []
        yield from repair.verify_volume(self._files, volume)
        return [f"{volume.path.name} is damaged"] if volume.suspect else []

    def close(self, is_unused: bool = False) -> None:
        """Closes the tier, and records a clean stop if it is sound. Unless `is_unused`, gets may still be reading."""
        self._files.close(self.is_in_place(), is_unused)
