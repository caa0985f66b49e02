"""The LRU, the line of waiting requests, and what a flush is owed."""

import itertools
import threading
import time

import pytest

from harness import MIB
from kvstore.format.priority import LastUse
from kvstore.format.totals import ChangedChains
from kvstore.matching.ghosts import Ghosts
from kvstore.ram.allocator import SlotRequest
from kvstore.ram.arena import chunks
from kvstore.ram.entries import Durability
from kvstore.ram.tier import RamTier
from records import ROOT, Pinned, blocks


class Ram(RamTier):
    def __init__(self):
        self.pinned, self.stamps = Pinned(), itertools.count(1)
        super().__init__(4 * MIB, self.pinned, ChangedChains(), Ghosts())
        self.add(ROOT, stamp=10**9)

    def add(self, record, durability=Durability.WRITTEN, stamp=None):
        stamp = stamp or next(self.stamps)
        slot = self.reserve(SlotRequest(record.size, stamp, will_be_queued=False))
        if slot is not None:
            self.release([self.insert(record, slot, durability, LastUse(stamp), self.ssd_removals)])
        return self.entry(record.key)

    def holds(self, records):
        return [self.find(record.key) is not None for record in records]


@pytest.fixture
def ram():
    tier = Ram()
    yield tier
    assert tier.audit() == []


def singles(count, size=MIB):
    return [blocks(1, seed, size)[0] for seed in range(count)]


def test_the_least_recently_used_goes_first(ram):
    records = singles(6)
    for record in records[:4]:
        ram.add(record)
    ram.touch({records[0].key: LastUse(next(ram.stamps))})
    for record in records[4:]:
        ram.add(record)
    assert ram.holds(records) == [True, False, False, True, True, True]


def test_leased_queued_and_pinned_entries_stay_until_that_ends(ram):
    records = singles(8)
    entries = [
        ram.add(record, Durability.QUEUED if index == 1 else Durability.WRITTEN)
        for index, record in enumerate(records[:4])
    ]
    ram.lease(records[0].key)
    ram.pinned.add(records[2].key)
    ram.add(records[4])
    assert ram.holds(records[:5]) == [True, True, True, False, True]
    ram.release(entries[:1])
    ram.queue.set_durability(entries[1:2], Durability.WRITTEN)
    ram.pinned.release()
    for record in records[5:]:
        ram.add(record)
    assert ram.holds(records) == [False] * 4 + [True] * 4


def test_no_search_for_a_victim_passes_the_pinned_twice(ram):
    records = singles(1200, 4096)
    ram.pinned.update(record.key for record in records[:1000])
    for record in records[:1100]:
        ram.add(record)
    asked = ram.pinned.asked
    for record in records[1100:]:
        ram.add(record)
    assert all(ram.holds(records[:1000])) and ram.pinned.asked - asked <= 300


def test_what_hangs_from_a_record_that_no_tier_keeps_goes_with_it(ram):
    line = blocks(3, 0)
    for record in line:
        ram.add(record, Durability.REFUSED)
    ram.drop([line[1].key])
    assert ram.holds(line) == [True, False, False]


def test_requests_that_wait_are_served_in_order(ram):
    slots = [ram.reserve(SlotRequest(MIB, 0, False)) for _ in range(4)]
    large, small = SlotRequest(2 * MIB, 0, False), SlotRequest(MIB, 0, False)
    with ram.in_queue(large):
        ram.free(slots.pop())
        assert (ram.reserve(large), ram.reserve(small)) == (None, None)
        ram.free(slots.pop())
        assert ram.reserve(large)


def test_a_flush_is_pending_until_its_records_are_written_however_often_they_are_retried(ram):
    early, late = singles(2)
    entry = ram.add(early, Durability.QUEUED)
    sequence = ram.queue.last_sequence()
    ram.add(late, Durability.QUEUED)
    for _ in range(2):
        ram.queue.set_durability([entry], Durability.REFUSED)
        assert ram.queue.count_pending(sequence) == 1
        ram.queue.requeue()
        assert ram.queue.count_pending(sequence) == 1
    ram.queue.set_durability([entry], Durability.WRITTEN)
    assert (ram.queue.count_pending(sequence), ram.queue.count_pending(ram.queue.last_sequence())) == (0, 1)


def test_usage_can_be_read_while_segments_come_and_go(ram):
    ram.set_budget(64 * MIB, 0)

    def churn():
        for count in itertools.count():
            if count >= 200 and (len(seen) > 1 or time.monotonic() > deadline):  # The reader may have had no turn.
                return
            ram.free(ram.reserve(SlotRequest(32 * MIB, 0, False)))
            ram.fit(idle_seconds=0)

    thread, seen, deadline = threading.Thread(target=churn), set(), time.monotonic() + 60
    thread.start()
    while thread.is_alive():
        usage = ram.usage()
        assert usage.used_bytes <= usage.mapped_bytes
        seen.add(usage.mapped_bytes)
    assert seen == {0, 32 * MIB}


def test_sparse_segments_are_emptied_and_retired_and_no_payload_changes(ram):
    ram.set_budget(1024 * MIB, 0)
    retired, records = [], [blocks(1, seed, 3 * MIB + 17)[0] for seed in range(60)]
    ram.on_retire(retired.append)
    for mark, record in enumerate(records):
        for index, chunk in enumerate(chunks(ram.add(record).slot)):
            chunk[:] = mark + index
    kept = dict(list(enumerate(records))[::10])
    ram.demote(record.key for record in records if record not in kept.values())
    assert ram.fit(idle_seconds=60) > 180 * MIB and not retired  # The next put may want those pages.

    held = ram.lease(records[0].key)
    slot = held.slot
    ram.fit(idle_seconds=0)
    assert held.slot == slot and slot[0].segment.number not in retired
    ram.release([held])
    assert ram.fit(idle_seconds=0) <= 48 * MIB and slot[0].segment.number in retired
    for mark, record in kept.items():
        payload = list(chunks(ram.entry(record.key).slot))
        assert [(len(chunk), chunk.min(), chunk.max()) for chunk in payload] == [
            (size, mark + index, mark + index) for index, size in enumerate([MIB, MIB, MIB, 17])
        ]
    ram.fit(idle_seconds=0)
    count = len(retired)
    for _ in range(3):
        ram.fit(idle_seconds=0)
    assert len(retired) == count  # It comes to rest.
