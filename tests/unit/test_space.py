"""The SSD tier's budget, without a daemon."""

from unittest.mock import Mock

import numpy as np
import pytest

from harness import MIB
from kvstore.format.clock import Clock
from kvstore.format.priority import LastUse
from kvstore.format.totals import ChangedChains
from kvstore.ssd.directory import Directory
from kvstore.ssd.files import SsdCounters, ToWrite
from kvstore.ssd.tier import SsdTier
from records import ROOT, Pinned, blocks, run

BUDGET = 16 * MIB
SIZE = 200_000
NOISE = np.random.default_rng(0).integers(0, 256, SIZE, np.uint8)


class Ssd(SsdTier):
    def __init__(self, path, daily_bytes=None):
        self.pinned = Pinned()
        super().__init__(
            Directory(path),
            BUDGET,
            daily_bytes,
            clock=Clock(),
            counters=SsdCounters(),
            changed_chains=ChangedChains(),
            listener=Mock(),
            pinned=self.pinned,
            ghosts=Mock(),
            save_uses=Mock(),
        )
        self.rebuild_now()
        self.write([ToWrite(ROOT, [], LastUse(1))])

    def put(self, seed, stamp):
        (record,) = blocks(1, seed, SIZE)
        return record if self.write([ToWrite(record, [NOISE], LastUse(stamp))]) else None


@pytest.fixture
def ssd(tmp_path):
    tier = Ssd(tmp_path / "store")
    yield tier
    assert run(tier.verify_index()) == []
    tier.close(is_unused=True)


def test_the_oldest_make_room_and_the_budget_holds_at_every_write(ssd):
    records = []
    for seed in range(200):
        records.append(ssd.put(seed, seed + 2))
        assert ssd.usage().used_bytes <= BUDGET
    kept = [ssd.has(record.key) for record in records]
    assert kept == sorted(kept) and sum(kept) * SIZE > 0.65 * BUDGET


def test_nothing_newer_or_pinned_makes_room(ssd):
    first = ssd.put(0, 2)
    ssd.pinned.add(first.key)
    for seed in range(1, 100):
        ssd.put(seed, 1000 + seed)
    assert None in [ssd.put(seed, 500) for seed in range(100, 110)]
    assert ssd.has(first.key)


def test_a_lower_budget_and_holes_give_space_back(ssd):
    records = [ssd.put(seed, seed + 2) for seed in range(50)]
    ssd.remove(record.key for record in records[::2])
    list(ssd.give_back(0))
    assert ssd.usage().used_bytes < 1.5 * 25 * SIZE + MIB
    list(ssd.fit(4 * MIB))
    assert ssd.usage().used_bytes <= 4 * MIB
    restored = np.empty_like(NOISE)
    assert ssd.open(records[-1]).read([restored]) and np.array_equal(restored, NOISE)


def test_the_daily_cap_counts_what_is_about_to_be_written(tmp_path):
    ssd = Ssd(tmp_path / "store", daily_bytes=3 * SIZE)
    ssd.put(0, 2)
    assert ssd.obstacle(SIZE) is None
    assert "cap" in ssd.obstacle(2 * SIZE + 1)
    ssd.close(is_unused=True)
