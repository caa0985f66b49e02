"""The disk budget of a store that was given none, on a disk that others fill."""

import pytest

from caches import assert_hit, noise, prompt, to_ssd
from harness import MIB, until
from kvstore.ssd import default_budget
from kvstore.ssd.directory import Directory

GIB = 1024 * MIB
PROMPTS = [prompt(512, seed) for seed in range(16)]  # 2 MiB each.


class Disk:
    """Reports the free space of a disk that holds the real store, and `other` bytes besides."""

    def __init__(self):
        self.total, self.other, self.has_snapshots = 200 * MIB, 0, False
        self._ever = {}

    def free_bytes(self, directory):
        if self.has_snapshots:  # They keep every file that there has been.
            for path in directory.path.glob("volume-*.mdb"):
                self._ever[path] = max(self._ever.get(path, 0), path.stat().st_blocks * 512 if path.exists() else 0)
        deleted = sum(size for path, size in list(self._ever.items()) if not path.exists())
        return max(self.total - self.other - directory.allocated_bytes() - deleted, 0), self.total

    def leave_free(self, site, num_bytes):
        self.other = self.total - site.disk_bytes() - num_bytes


@pytest.fixture
def disk(monkeypatch):
    disk = Disk()
    monkeypatch.setattr(Directory, "free_bytes", lambda directory: disk.free_bytes(directory))
    monkeypatch.setattr(default_budget, "_MEASURE_SECONDS", 0)
    return disk


def fill(site, pinned=4):
    store = site.store()
    for tokens in PROMPTS:
        assert store.put(tokens, noise(512))
    for tokens in PROMPTS[:pinned]:
        store.pin(tokens)
    to_ssd(site.client())
    return store


def settle(site):
    """Lets the disk thread see the free space, and end whatever it then begins."""
    for _ in range(3):
        site.core.disk_thread.call(lambda: None)


def restart(site):
    site.stop()
    site.start()
    settle(site)


def stored(site):
    store = site.store()
    return [store.lookup(tokens).longest == 512 for tokens in PROMPTS]


def test_the_default_is_a_third_of_what_is_free_or_ours_and_follows_it(in_process, disk):
    disk.total, disk.other = 1000 * GIB, 790 * GIB
    site = in_process(disk_budget=None)
    for other, budget, why in ((790, 70, "a third of the 210.0 GiB"), (940, 20, "a third"), (100, 200, "at its most")):
        disk.other = other * GIB
        settle(site)
        ssd = site.stats()["ssd"]
        assert abs(ssd["budget_bytes"] - budget * GIB) < MIB and why in ssd["budget_reason"]
    assert "at its most" in " ".join(site.cli("status").stdout.split())
    site.resize(disk_budget_bytes=GIB)
    disk.other = 940 * GIB
    settle(site)
    assert (site.stats()["ssd"]["budget_bytes"], site.stats()["ssd"]["budget_reason"]) == (GIB, "as it was given")


@pytest.mark.parametrize("was_resized", [False, True])
def test_no_default_deletes_what_fits(in_process, disk, was_resized):
    site = in_process(disk_budget=None)
    if was_resized:
        site.resize(disk_budget_bytes=150 * MIB)
    fill(site, pinned=8)
    pinned_bytes = site.stats()["pinned_bytes"]
    for free in (disk.total // 3, disk.total // 20 + 2 * MIB):
        disk.leave_free(site, free)
        settle(site)
        restart(site)
        assert all(stored(site)) and site.stats()["pinned_bytes"] == pinned_bytes
    assert "holds already" in site.stats()["ssd"]["budget_reason"]


def test_a_store_that_is_over_its_share_neither_grows_nor_dwindles(in_process, disk):
    site = in_process(disk_budget=None)
    store = fill(site)
    disk.leave_free(site, 30 * MIB)
    restart(site)
    budget = site.stats()["ssd"]["budget_bytes"]
    for seed in range(100, 124):
        assert store.put(prompt(128, seed), noise(128)) and site.flush()
    assert site.stats()["ssd"]["evictions"] and site.stats()["ssd"]["budget_bytes"] == budget
    assert site.disk_bytes() <= budget


def test_a_start_without_its_index_still_has_room_for_what_is_held(in_process, disk):
    site = in_process(disk_budget=None)
    fill(site, pinned=0)
    disk.leave_free(site, 30 * MIB)
    site.stop()
    for path in site.dir.glob("index-*"):
        path.unlink()
    site.start()
    assert site.store().put([1], noise(1)) and site.flush()
    assert sum(stored(site)) >= len(PROMPTS) - 1


def test_a_write_near_the_end_of_the_disk_evicts_nothing_while_it_fits(in_process, disk):
    site = in_process(disk_budget=150 * MIB)
    store = fill(site)
    disk.leave_free(site, disk.total // 20 + 2 * MIB)
    assert store.put(prompt(64, 100), noise(64)) and site.flush()
    assert all(stored(site))


@pytest.mark.parametrize("has_snapshots", [False, True])
def test_it_gives_a_full_disk_what_that_lacks_once_and_keeps_its_pins(in_process, disk, has_snapshots):
    site = in_process(disk_budget=None)
    store = fill(site)
    before, disk.has_snapshots = site.disk_bytes(), has_snapshots
    disk.leave_free(site, disk.total // 20 - 4 * MIB)
    until(lambda: site.disk_bytes() <= before - 4 * MIB)
    settle(site)
    kept = stored(site)
    assert all(kept[:4]) and kept[-1] and 11 <= sum(kept) < 16
    restart(site)
    assert stored(site) == kept

    disk.total, disk.other = 100 * GIB, 99 * GIB  # It lacks more than the store has.
    until(lambda: sum(stored(site)) == 4)
    restart(site)
    assert "nearly full" in site.stats()["ssd"]["budget_reason"] and site.stats()["pinned_bytes"] >= 8 * MIB
    for tokens in PROMPTS[:4]:
        assert_hit(store, tokens, noise(512))


def test_a_budget_that_was_given_does_not_give_way(in_process, disk):
    site = in_process(disk_budget=150 * MIB)
    fill(site)
    disk.leave_free(site, MIB)
    restart(site)
    assert all(stored(site))
