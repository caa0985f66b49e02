"""Last uses and hits on their way to the index. They go in batches, so that hits cost the SSD next to nothing."""

import threading
import time
from collections import Counter
from collections.abc import Collection, Sequence

from kvstore.engine.tiers import LocalTiers
from kvstore.format.clock import Clock
from kvstore.format.priority import NEVER_USED, LastUse, Priority
from kvstore.format.records import Kind
from kvstore.format.totals import ChangedChains
from kvstore.matching.prompt import Use

_SAVE_SECONDS = 5.0
_MAX_PENDING = 20_000


class Recency:
    """Collects uses, hits and stale keys, and writes them to the index in batches.

    `_lock` guards the three tables. Only the disk thread saves them.
    """

    def __init__(self, tiers: LocalTiers, clock: Clock, changed_chains: ChangedChains) -> None:
        self._tiers, self._clock, self._changed_chains = tiers, clock, changed_chains
        self._lock = threading.Lock()
        self._uses: dict[bytes, LastUse] = {}
        self._stale: set[bytes] = set()
        self._hits: Counter[bytes] = Counter()
        self._saved_at = time.monotonic()

    def touch(self, uses: Sequence[Use], priority: Priority) -> dict[bytes, LastUse]:
        """Gives a prompt's records new stamps in RAM. The head gets the latest, so it outlives what depends on it."""
        stamps = zip(reversed(uses), self._clock.stamps(len(uses)), strict=True)
        last_uses = {use.record.key: LastUse(stamp, priority) for use, stamp in stamps}
        self._tiers.ram.touch(last_uses)
        return last_uses

    def note_use(self, uses: Sequence[Use], priority: Priority) -> None:
        """Records a prompt's use for the index, which infers the last use of a block from its children's."""
        rows = [use.record.key for use in uses if use.record.kind <= Kind.BLOCK]
        keys = [*rows[-1:], *(use.record.key for use in uses if use.record.kind > Kind.BLOCK)]
        self._note(keys, LastUse(self._clock.now(), priority))

    def _note(self, keys: Collection[bytes], use: LastUse) -> None:
        with self._lock:
            self._stale.difference_update(keys)
            if self._tiers.ssd and len(self._uses) < _MAX_PENDING:
                self._uses |= {key: use.joined(self._uses.get(key, NEVER_USED)) for key in keys}

    def note_reuse(self, uses: Sequence[Use], state_keys: Collection[bytes]) -> None:
        """Raises the priority of a prompt, and of more state along it. Their stamps stay."""
        use = LastUse(0, Priority.REUSED)
        self._tiers.ram.touch(dict.fromkeys([*(each.record.key for each in uses), *state_keys], use))
        last_block = [each.record.key for each in uses if each.record.kind == Kind.BLOCK][-1:]
        self._note([*last_block, *state_keys], use)

    def now(self) -> int:
        """Returns a stamp that is no earlier than any use so far."""
        return self._clock.now()

    def keep_in_step(self, block: bytes, state_keys: Collection[bytes], use: LastUse) -> None:
        """Has a checkpoint evicted when its conversation has lost the rows after it, and no sooner.

        The SSD takes what was used together from its far end, so there the checkpoint gets the conversation's last
        use. In RAM each block has a stamp of its own, and the checkpoint gets that of the block beside it.
        """
        if self._tiers.ssd:
            self._note([block, *state_keys], use)
        elif entry := self._tiers.ram.entry(block):
            self._tiers.ram.touch(dict.fromkeys(state_keys, use._replace(stamp=entry.used_at)))

    def note_needed(self, keys: Collection[bytes]) -> None:
        """Takes back `note_stale`, and leaves the stamps as they are."""
        use = LastUse(0, Priority.ONCE)
        self._tiers.ram.touch(dict.fromkeys(keys, use))
        self._note(keys, use)

    def note_stale(self, keys: Collection[bytes]) -> None:
        """Gives records the lowest priority: in RAM now, and in the index at the next save."""
        self._tiers.ram.set_stale(keys)
        with self._lock:
            if self._tiers.ssd and len(self._stale) < _MAX_PENDING:
                self._stale.update(keys)

    def is_stale(self, key: bytes) -> bool:
        """Returns True if the record has the lowest priority, by RAM's entry or else by the SSD's."""
        entry, ssd = self._tiers.ram.entry(key), self._tiers.ssd
        if entry:
            return entry.priority == Priority.STALE
        return key in self._stale or (ssd is not None and ssd.last_use(key).priority == Priority.STALE)

    def note_hit(self, root: bytes) -> None:
        """Counts a hit on a chain."""
        with self._lock:
            if root in self._hits or len(self._hits) < _MAX_PENDING:
                self._hits[root] += 1
        self._changed_chains.add([root])

    def unsaved_hits(self, root: bytes) -> int:
        """Returns the hits on a chain that the index does not have yet."""
        return self._hits[root]

    def forget_hits(self, root: bytes) -> None:
        """Drops the unsaved hits of a chain that has gone."""
        with self._lock:
            del self._hits[root]

    def save(self, now: bool = False) -> None:
        """Writes what has been collected to the index: every few seconds, or `now`."""
        ssd, ram = self._tiers.ssd, self._tiers.ram
        if not ((self._uses or self._stale) and ssd and (now or time.monotonic() > self._saved_at + _SAVE_SECONDS)):
            return
        if ssd.needs_rebuild or not ssd.has_room_for_uses():
            return
        with self._lock:
            uses, self._uses = self._uses, {}
            stale, self._stale = self._stale, set()
            hits, self._hits = self._hits, Counter()
        self._saved_at, on_ssd = time.monotonic(), dict[bytes, LastUse]()
        for key, use in uses.items():
            # The use of something that is in RAM alone counts for its nearest ancestor on the SSD.
            while (resident := ram.find(key)) and not ssd.has(key):
                key = resident.parent
            on_ssd[key] = use.joined(on_ssd.get(key, NEVER_USED))
        ssd.note_uses(on_ssd, stale, hits)
        with self._lock:
            self._hits.update(hits)
        self._changed_chains.add(hits)
