"""Keeps the directory within its budget: what to evict, where to write, which volume to give back."""

from collections.abc import Callable, Container, Iterable

from kvstore.format.records import Record
from kvstore.ssd import database
from kvstore.ssd.index import Totals
from kvstore.ssd.tier import SsdTier
from kvstore.ssd.volume import Placed, Volume
from kvstore.wire.limits import GIB, KIB, MIB
from kvstore.wire.text import format_size

# Live records fill this share of the room. The rest takes up holes, a batch, and one volume's move.
_FILL = 0.8
_WASTE_WORTH_A_MOVE = 0.15
_SLACK_BYTES = 256 * KIB
_MAX_BATCH_BYTES = 128 * MIB
_MAX_DEFAULT_BUDGET_BYTES = 100 * GIB
_RECORDS_PER_EVICTION = 1000


def default_budget_bytes(tier: SsdTier) -> int:
    """A tenth of the space that would be free without the store."""
    free, _ = tier.directory.free_bytes()
    return min((free + tier.directory.allocated_bytes()) // 10, _MAX_DEFAULT_BUDGET_BYTES)


class Space:
    """Only the writer's thread may call the methods that change the tier."""

    def __init__(self, tier: SsdTier, budget_bytes: int, daily_write_bytes: int | None) -> None:
        self._tier, self._file_system_bytes = tier, tier.directory.free_bytes()[1]
        self.budget_bytes, self.daily_write_bytes = budget_bytes, daily_write_bytes
        self.pinned: Container[bytes] = ()

    def _spare_bytes(self) -> int:
        """Free space beyond the reserve that is always left to the rest of the machine."""
        free, total = self._tier.directory.free_bytes()
        return free - min(total // 20, 10 * GIB)

    def obstacle(self, next_bytes: int = 0) -> str:
        """Why nothing can be written now; empty if it can."""
        if self._spare_bytes() <= 0:
            return "the file system is nearly full"
        if self._tier.needs_repair and not self.can_repair():
            return "the file system has no room for a repair"
        if self.daily_write_bytes is not None and self._tier.bytes_today + next_bytes > self.daily_write_bytes:
            return f"today's cap of {format_size(self.daily_write_bytes)} written is reached"
        return ""

    def can_repair(self) -> bool:
        """Housekeeping may dip into the reserve, but not run the file system dry."""
        return self._tier.directory.free_bytes()[0] > self._index_bytes() + 2 * self._usual_volume_bytes + MIB

    def _index_bytes(self) -> int:
        return database.disk_bytes(self._tier.index.db.path) if self._tier.index else 0

    def _volume_bytes(self) -> int:
        return sum(volume.disk_bytes for volume in self._tier.volumes.values())

    def _room_bytes(self, to_grow: bool = True) -> int:
        """What the volumes may take. The index counts twice, since a rebuild holds two."""
        room = self.budget_bytes - 2 * self._index_bytes() - self._tier.directory.allocated_bytes("*.kvs")
        if to_grow:
            room = min(room, self._volume_bytes() + self._spare_bytes())
        return max(room - _SLACK_BYTES, 0)

    @property
    def _usual_volume_bytes(self) -> int:
        return min(self.budget_bytes // 32, self._file_system_bytes // 64, GIB)

    @property
    def batch_bytes(self) -> int:
        return min(self._usual_volume_bytes, _MAX_BATCH_BYTES)

    def cost_bytes(self, records: Iterable[Record]) -> int:
        """The most that the records can take, if none of them compresses."""
        page_bytes = self._tier.sound_index.db.page_bytes
        return sum(Placed(r, 0, r.size + r.size // 65536 + 12).cost_bytes(page_bytes) for r in records)

    def _live_bytes(self, volume: Volume) -> int:
        return self._tier.live.get(volume.number, Totals()).bytes

    def _waste_bytes(self, volume: Volume) -> int:
        return volume.disk_bytes - self._live_bytes(volume) - _SLACK_BYTES // 2

    def evict(self, num_bytes: int, before: int, spare: Callable[[Record], bool]) -> list[Record]:
        """Evicts about that much, or one batch, of what was last used before a time."""
        index, removed = self._tier.sound_index, list[Placed]()
        with index.edit() as edit:
            for stamp, placed in edit.oldest():
                if num_bytes <= 0 or stamp >= before or len(removed) == _RECORDS_PER_EVICTION:
                    break
                if placed.record.key not in self.pinned and not spare(placed.record):
                    edit.remove(placed)
                    removed.append(placed)
                    num_bytes -= placed.cost_bytes(index.db.page_bytes)
        if removed:
            self._tier.discard(removed)
        return [placed.record for placed in removed]

    def make_room(self, need: int, before: int, own: Container[bytes] = ()) -> bool:
        """Makes room for `need` more bytes at the cost of records used before a time, other than `own`."""
        tier, usual = self._tier, self._usual_volume_bytes
        movable = set(tier.volumes)  # A volume that this call makes is as dense as it can be.
        while True:
            room, taken = self._room_bytes(to_grow=need > 0), self._volume_bytes()
            if need + usual > room * _FILL and need:
                return False
            excess = sum(totals.bytes for totals in tier.live.values()) + need - int(room * _FILL)
            if excess <= 0 and taken + need + usual <= max(room, usual):
                return True
            volumes = [tier.volumes[number] for number in movable if number in tier.volumes]
            emptiest = max(volumes, key=lambda v: self._waste_bytes(v) / max(v.disk_bytes, 1), default=None)
            if self._index_is_bloated():
                tier.rebuild_index()
            elif excess <= 0 and emptiest and self._is_worth_moving(emptiest, _WASTE_WORTH_A_MOVE):
                tier.evacuate(emptiest)
            elif evicted := self.evict(max(excess, 0) + self.batch_bytes // 2, before, lambda r: r.key in own):
                tier.counters.evictions += len(evicted)
            else:
                return False

    def _is_worth_moving(self, volume: Volume, waste: float) -> bool:
        room, taken, live = self._room_bytes(to_grow=False), self._volume_bytes(), self._live_bytes(volume)
        fits = taken + live <= room or taken > room  # After the budget was lowered, there is no way but through.
        return fits and live < self._spare_bytes() and self._waste_bytes(volume) > volume.disk_bytes * waste

    def _index_is_bloated(self) -> bool:
        """An LMDB file never shrinks."""
        size = self._index_bytes()
        used = self._tier.sound_index.db.used_bytes()
        return size > 4 * used + min(4 * MIB, max(self.budget_bytes // 8, MIB)) and used < self._spare_bytes()

    def give_back(self, waste: float) -> None:
        """Returns holes to the file system, where they are more than that share of a volume."""
        for volume in sorted(self._tier.volumes.values(), key=self._live_bytes):
            if self._is_worth_moving(volume, max(waste, _WASTE_WORTH_A_MOVE)):
                self._tier.evacuate(volume)
        if self._index_is_bloated():
            self._tier.rebuild_index()

    def volume_for(self, need: int) -> Volume:
        """The volume that will grow least, among those that have room."""
        usual = self._usual_volume_bytes
        fitting = [
            volume
            for volume in self._tier.volumes.values()
            if not volume.suspect and self._live_bytes(volume) + need <= usual and volume.disk_bytes <= usual * 1.25
        ]
        return max(fitting, key=self._waste_bytes, default=None) or self._tier.new_volume()
