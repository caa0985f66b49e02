"""Keeps the directory within its budget: what to evict, where to write, which volume to give back."""

import time
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Mapping
from contextlib import suppress

from kvstore.format.interfaces import Pinned
from kvstore.format.priority import Probation
from kvstore.format.records import Record
from kvstore.format.totals import Totals
from kvstore.matching.ghosts import Ghosts
from kvstore.ssd import database, repair
from kvstore.ssd.default_budget import DefaultBudget, FreeSpace, floor_bytes
from kvstore.ssd.files import Files
from kvstore.ssd.reserve import Reserve
from kvstore.ssd.volume import Placed, Volume
from kvstore.wire.limits import GIB, KIB, MIB
from kvstore.wire.text import format_size

# Live records fill this share of the room. The rest takes up holes, a batch, and one volume's move.
_FILL = 0.8
_WASTE_WORTH_A_MOVE = 0.15
_SLACK_BYTES = 256 * KIB
_MAX_BATCH_BYTES = 128 * MIB
_RECORDS_PER_EVICTION = 1000
_VOLUMES = 32
_GIVE_WAY_PAUSE_SECONDS = 60.0
# The reserve pays for one volume's move, and for the pages that a delete rewrites.
_RESERVE_SHARE_OF_LIVE = 1 / 8
_AS_GIVEN = "as it was given"

NEVER = 2**63


class Space:
    """Keeps the directory within its budget, by evicting records and compacting volumes.

    Only the disk thread may call the methods that change the files. Those that yield are jobs in slices.
    """

    def __init__(
        self,
        files: Files,
        pinned: Pinned,
        ghosts: Ghosts,
        save_uses: Callable[[], None],
        budget_bytes: int | None,
        daily_write_bytes: int | None,
    ) -> None:
        self._files, self._pinned, self._ghosts, self._save_uses = files, pinned, ghosts, save_uses
        self._free_space = FreeSpace(files.directory)
        self._daily_write_bytes = daily_write_bytes
        self.promised_bytes = 0
        """To spills that are being written."""
        self.reserve = Reserve(files.directory.path)
        self._pin_releases = pinned.releases
        self._probation = Probation()
        self._give_way_at = 0.0
        self.budget_bytes, self.budget_reason = budget_bytes or 0, _AS_GIVEN
        self._default = None if budget_bytes else DefaultBudget(files.directory, self._free_space)
        self.measure()

    # ---- The budget ----

    def set_budget(self, budget_bytes: int) -> None:
        """Sets a budget that no longer follows the free space."""
        self._default, self.budget_bytes, self.budget_reason = None, budget_bytes, _AS_GIVEN

    def measure(self) -> None:
        """Measures the free space, and has a default budget follow it."""
        self._free_space.measure()
        if self._default:
            self.budget_bytes, self.budget_reason = self._default.choose(self._held_bytes())

    def follow_free_space(self) -> bool:
        """Measures now and then, and returns True if it is time to call `fit`."""
        if not self._free_space.is_due:
            return False
        self.measure()
        if not (self._default and self._free_space.lacking_bytes) or time.monotonic() < self._give_way_at:
            return False
        self._give_way_at = time.monotonic() + _GIVE_WAY_PAUSE_SECONDS
        return True

    def fit(self) -> Generator[None, None, None]:
        """Evicts and compacts down to a budget that was given. Under the default, only for a disk that is short."""
        self.keep_reserve()
        yield from self._give_way() if self._default else self.make_room(0, NEVER)
        self.keep_reserve()

    def remember_budget(self, budget_bytes: int) -> None:
        """Saves a budget, below which the default of a later start does not go."""
        directory = self._files.directory
        if budget_bytes != directory.read_metadata("budget"):
            with suppress(OSError):
                directory.write_metadata("budget", budget_bytes)

    # ---- Measures ----

    def _free_bytes(self) -> int:
        return self._files.directory.free_bytes()[0] + self.reserve.size_bytes

    def _spare_bytes(self) -> int:
        """Returns the free space beyond what is always left to the rest of the machine."""
        free, total = self._files.directory.free_bytes()
        return free - floor_bytes(total)

    def obstacle(self, next_bytes: int) -> str | None:
        """Returns why that much cannot be written now, or None if it can."""
        if self._spare_bytes() <= 0:
            return "the file system is nearly full"
        if self._files.needs_repair and not self.can_repair():
            return "the file system has no room for a repair"
        if self._daily_write_bytes is not None and self._files.bytes_today + next_bytes > self._daily_write_bytes:
            return f"today's cap of {format_size(self._daily_write_bytes)} written is reached"
        return None

    def can_repair(self) -> bool:
        """Returns True if there is room for the repair that is needed.

        Housekeeping may use what is left to the machine, but not run the file system dry.
        """
        suspects = [volume for volume in self._files.volumes.values() if volume.suspect]
        need = self._index_bytes() if self._files.needs_rebuild else max(map(self._live_bytes, suspects), default=0)
        return self._free_bytes() > need + _SLACK_BYTES

    def _index_bytes(self) -> int:
        return database.disk_bytes(self._files.index.db.path) if self._files.index else 0

    def _volume_bytes(self) -> int:
        return sum(volume.disk_bytes for volume in self._files.volumes.values()) + self.promised_bytes

    def _overhead_bytes(self) -> int:
        """Returns what all but the volumes need. The index counts twice, since a rebuild holds two."""
        return 2 * self._index_bytes() + self._files.directory.metadata_bytes() + _SLACK_BYTES

    def _room_bytes(self) -> int:
        """Returns what the budget leaves for the volumes."""
        return max(self.budget_bytes - self._overhead_bytes(), 0)

    def _held_bytes(self) -> int:
        """Returns the least budget under which nothing would be evicted or moved."""
        overhead = self._overhead_bytes()
        with_a_move = (self._volume_bytes() + overhead) * _VOLUMES // (_VOLUMES - 1)
        live = self._all_live_bytes() if self._files.index else self._volume_bytes()  # Until a rebuild has counted.
        return max(int(live / _FILL) + overhead, with_a_move) + 1

    @property
    def _usual_volume_bytes(self) -> int:
        return min(self.budget_bytes // _VOLUMES, self._free_space.total_bytes // 64, GIB)

    @property
    def batch_bytes(self) -> int:
        return min(self._usual_volume_bytes, _MAX_BATCH_BYTES)

    def cost_bytes(self, records: Iterable[Record]) -> int:
        """Returns the most that the records can take, if none of them compresses."""
        page_bytes = self._files.sound_index.db.page_bytes
        return sum(Placed(r, 0, r.size + r.size // 65536 + 12).cost_bytes(page_bytes) for r in records)

    def _live_bytes(self, volume: Volume) -> int:
        return self._files.live.get(volume.number, Totals()).bytes

    def _all_live_bytes(self) -> int:
        return sum(totals.bytes for totals in self._files.live.values())

    def _waste_bytes(self, volume: Volume) -> int:
        return volume.disk_bytes - self._live_bytes(volume) - _SLACK_BYTES // 2

    def keep_reserve(self) -> None:
        """Sizes the reserve to what is stored.

        It lies in the room that `make_room` leaves for a volume's move, and is released for any move.
        """
        live, reserved = self._all_live_bytes(), self.reserve.size_bytes
        wanted = max(min(self._usual_volume_bytes, int(live * _RESERVE_SHARE_OF_LIVE)), _SLACK_BYTES)
        # On a full file system it takes back what it gave up for the last delete, and no more.
        to_be_had = max(self._spare_bytes(), min(self.reserve.released_bytes, self._files.directory.free_bytes()[0]))
        wanted = min(wanted, self._room_bytes() - self._volume_bytes(), reserved + to_be_had)
        if not live or wanted < _SLACK_BYTES // 4:
            self.reserve.release()
        elif wanted + _SLACK_BYTES // 4 < reserved or wanted > reserved * 1.1:
            self.reserve.resize(wanted)

    def make_way_for_deletes(self) -> None:
        """Releases the reserve if the file system is nearly full."""
        if self._spare_bytes() <= 0:
            self.reserve.release()

    # ---- Making room ----

    def note_arrival(self, stamp: int, num_bytes: int) -> None:
        """Puts what has just been written on probation."""
        self._probation.note_arrival(stamp, num_bytes, int(self.budget_bytes * _FILL))

    def evict(
        self,
        num_bytes: int,
        before: int,
        may_go: Callable[[Record], bool],
        also_freed: Mapping[bytes, int] | None = None,
    ) -> list[Record]:
        """Evicts about that much, or one slice, of what was last used before a stamp."""
        files, removed = self._files, list[Placed]()
        if self._pin_releases != self._pinned.releases:
            self._pin_releases = self._pinned.releases
            files.sound_index.forget_pinned()
        self._save_uses()
        self.make_way_for_deletes()
        with files.edit() as edit:
            for placed in edit.victims(self._pinned, self._probation, may_go, before):
                edit.remove(placed)
                removed.append(placed)
                num_bytes -= placed.cost_bytes(files.sound_index.db.page_bytes)
                num_bytes -= (also_freed or {}).get(placed.record.key, 0)
                if num_bytes <= 0 or len(removed) == _RECORDS_PER_EVICTION:
                    break
        if removed:
            files.discard(removed)
        return [placed.record for placed in removed]

    def make_room(self, need: int, before: int, own: Container[bytes] = ()) -> Generator[None, None, bool]:
        """Makes room for `need` more bytes at the cost of records used before a stamp, other than `own`."""
        files = self._files
        movable = set(files.volumes)  # A volume that this call makes is as dense as it can be.
        while True:
            usual, room = self._usual_volume_bytes, self._room_bytes()
            moved = sum(volume.moved_bytes or 0 for volume in files.volumes.values())
            taken = self._volume_bytes() - moved
            excess = self._all_live_bytes() + self.promised_bytes + need - int(room * _FILL)
            if need:
                spare = self._spare_bytes() + self._free_space.hidden_bytes
                room = min(room, taken + self.reserve.size_bytes + spare)
                if need + usual > room * _FILL:
                    return False
            if excess <= 0 and taken + need + usual <= max(room, usual):
                return True
            emptiest = self._emptiest(movable)
            if self._index_is_bloated():
                files.needs_rebuild = True
            elif excess <= 0 and emptiest and self._is_worth_moving(emptiest, _WASTE_WORTH_A_MOVE):
                yield from self._move(emptiest)
            elif not self._evict_for_room(max(excess, 0) + self.batch_bytes // 2, before, own):
                return False
            self.measure()
            yield

    def _give_way(self) -> Iterator[None]:
        """Evicts and compacts until the rest of the machine has its free space, or only pins are left."""
        movable = set(self._files.volumes)
        self.measure()
        while lacking := self._free_space.lacking_bytes:
            emptiest = self._emptiest(movable)
            has_holes = emptiest is not None and self._has_holes(emptiest, _WASTE_WORTH_A_MOVE)
            if emptiest and has_holes and self._can_move(emptiest):
                yield from self._move(emptiest)
            elif has_holes and sum(map(self._waste_bytes, self._files.volumes.values())) > lacking + self.batch_bytes:
                return  # Enough has been evicted, and there is no room for the move that would free it.
            elif self._evict_for_room(max(lacking // 4, self.batch_bytes // 2), NEVER):
                movable = set(self._files.volumes)
            else:
                return
            self.measure()
            yield
        self._give_way_at = 0.0

    def _evict_for_room(self, num_bytes: int, before: int, own: Container[bytes] = ()) -> bool:
        evicted = self.evict(num_bytes, before, lambda record: record.key not in own)
        self._ghosts.add(evicted)
        self._files.counters.evictions += len(evicted)
        return bool(evicted)

    def _emptiest(self, numbers: Iterable[int]) -> Volume | None:
        volumes = [self._files.volumes[number] for number in numbers if number in self._files.volumes]
        return max(volumes, key=lambda volume: self._waste_bytes(volume) / max(volume.disk_bytes, 1), default=None)

    def _move(self, volume: Volume) -> Iterator[None]:
        self.reserve.release()
        return repair.evacuate(self._files, volume)

    def _is_worth_moving(self, volume: Volume, waste: float) -> bool:
        room, taken, live = self._room_bytes(), self._volume_bytes(), self._live_bytes(volume)
        fits = taken + live <= room or taken > room  # After the budget was lowered, there is no way but through.
        return fits and self._can_move(volume) and self._has_holes(volume, waste)

    def _can_move(self, volume: Volume) -> bool:
        return volume.moved_bytes is None and self._live_bytes(volume) + _SLACK_BYTES < self._free_bytes()

    def _has_holes(self, volume: Volume, waste: float) -> bool:
        return self._waste_bytes(volume) > volume.disk_bytes * waste

    def _index_is_bloated(self) -> bool:
        """Returns True if a rebuild would make the index much smaller. An LMDB file never shrinks."""
        size = self._index_bytes()
        used = self._files.sound_index.db.used_bytes()
        is_bloated = size > 4 * used + min(4 * MIB, max(self.budget_bytes // 8, MIB))
        return is_bloated and not self._files.needs_rebuild and size + _SLACK_BYTES < self._spare_bytes()

    def give_back(self, waste: float) -> Iterator[None]:
        """Returns holes to the file system, where they are more than that share of a volume."""
        for volume in sorted(self._files.volumes.values(), key=self._live_bytes):
            if volume.number in self._files.volumes and self._is_worth_moving(volume, max(waste, _WASTE_WORTH_A_MOVE)):
                yield from self._move(volume)
                yield
        if self._index_is_bloated():
            self._files.needs_rebuild = True
            yield
        self.keep_reserve()

    def volume_for(self, need: int, is_state: bool) -> Volume:
        """Returns the volume that will grow least, among those that have room.

        State lives less long than rows, and has other sizes. Mixed with them it would leave holes that fit nothing.
        """
        usual = self._usual_volume_bytes
        for volume in sorted(self._files.volumes.values(), key=self._waste_bytes, reverse=True):
            is_usable = not volume.suspect and volume.moved_bytes is None
            if is_usable and self._live_bytes(volume) + need <= usual and volume.disk_bytes <= usual * 1.25:
                with self._files.writing_to(volume):
                    if volume.is_for_state() == is_state:
                        return volume
        return self._files.new_volume()
