"""Budgets hold as the operating system measures them."""

import errno
import mmap
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import grpc
import numpy as np
import pytest

from caches import assert_hit, heavy, noise, plain, prompt, reach
from harness import EVERYTHING, MIB, python, until
from kvstore.ram import memory
from kvstore.ssd.directory import Directory
from kvstore.ssd.volume import Volume
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.v1 import kvstore_pb2_grpc as rpc
from kvstore.wire.limits import SKEW_BYTES

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


class Peak:
    """Samples a measurement on a thread, and keeps the highest."""

    def __init__(self, measure):
        self.value, self._done = 0, threading.Event()
        self._thread = threading.Thread(target=self._sample, args=(measure,))

    def _sample(self, measure):
        while not self._done.wait(0.003):
            self.value = max(self.value, measure())

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()


def test_the_directory_stays_within_its_budget_and_shrinks_with_it(start_daemon):
    daemon = start_daemon("--budget", "16M", "--disk-budget", "40M")
    stores, sizes = [daemon.store("a"), daemon.store("b")], np.random.default_rng(0).integers(1, 1500, 140).tolist()
    assert sum(sizes) * 4096 > 10 * 40 * MIB
    with Peak(daemon.disk_bytes) as peak:
        for seed, length in enumerate(sizes):
            assert stores[seed % 2].put(prompt(length, seed), noise(length))
            if seed == 70:
                daemon.restart()
        assert daemon.flush()
    assert 24 * MIB < peak.value <= 40 * MIB
    assert daemon.stats()["bytes_written"] < 1.3 * sum(sizes[71:]) * 4096
    daemon.restart("--disk-budget", "20M")
    until(lambda: daemon.disk_bytes() <= 20 * MIB)
    assert_hit(stores[1], prompt(sizes[-1], 139), noise(sizes[-1]), "ssd")


def test_evicting_a_model_gives_its_space_back(daemon):
    kept, evicted = daemon.store("kept"), daemon.store("evicted")
    for seed in range(10):
        kept.put(prompt(256, seed), noise(256))
        evicted.put(prompt(2048, seed), noise(2048))
    daemon.flush()
    assert daemon.disk_bytes() > 90 * MIB
    assert evicted.evict().bytes == 80 * MIB
    assert daemon.disk_bytes() < 14 * MIB
    daemon.restart()
    assert_hit(kept, prompt(256, 4), noise(256), "ssd")
    daemon.evict(EVERYTHING)
    assert daemon.disk_bytes() < MIB


def test_a_prompt_larger_than_the_disk_keeps_its_head(start_daemon):
    daemon = start_daemon("--disk-budget", "16M")
    store, tokens = daemon.store(), prompt(30 * 256)
    store.put(tokens, heavy(tokens))
    assert not daemon.flush()
    assert reach(store, tokens, heavy) == len(tokens)
    daemon.restart(status=1)
    assert 8 * 256 <= reach(store, tokens, heavy) < len(tokens)


@pytest.mark.parametrize("sudden", [False, True])
def test_a_full_file_system_stops_writes_and_nothing_else(in_process, monkeypatch, caplog, sudden):
    site = in_process(budget=8 * MIB)
    store, before = site.store(), prompt(512)
    store.put(before, heavy(before))
    assert site.flush()

    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        if sudden:
            patch.setattr(
                Volume, "write", lambda *_: (patch.setattr(Directory, "free_bytes", lambda _: (0, 1)), no_space())
            )
        else:
            patch.setattr(Directory, "free_bytes", lambda _: (0, 1))
        for seed in range(1, 12):
            assert store.put(prompt(512, seed), heavy(prompt(512, seed)))
            assert reach(store, prompt(512, seed), heavy) == 512
        assert not site.flush()
        assert_hit(store, before, heavy(before), "ssd")
        assert site.stats()["ssd"]["problem"]
    assert site.flush()
    assert len([r for r in caplog.records if r.levelname == "WARNING" and r.name.startswith("kvstore.")]) == 1
    site.stop()
    site.start()
    assert [reach(store, tokens, heavy) for tokens in (before, prompt(512, 11))] == [512, 512]


def test_ram_only_and_gets_write_no_payload(start_daemon):
    tokens = prompt(600)
    volatile = start_daemon("--disk-budget", "0")
    volatile.store().put(tokens, plain(tokens))
    assert reach(volatile.store(), tokens) == 600
    assert not volatile.dir.exists()
    daemon = start_daemon()
    store = daemon.store()
    store.put(tokens, plain(tokens))
    daemon.restart()
    volumes = {path: path.stat().st_mtime_ns for path in daemon.dir.glob("volume-*.mdb")}
    assert [store.get(tokens).tier for _ in range(100)] == ["ssd"] + ["ram"] * 99
    daemon.flush()
    assert volumes == {path: path.stat().st_mtime_ns for path in daemon.dir.glob("volume-*.mdb")} != {}
    assert daemon.stats()["models"][0]["hits"] == 100


def test_the_daily_cap_holds_across_a_restart(start_daemon):
    daemon = start_daemon("--daily-write-cap", "5M")
    store = daemon.store()
    for seed in range(8):
        store.put(prompt(256, seed), noise(256))
        assert daemon.flush() == (seed < 4)
        assert_hit(store, prompt(256, seed), noise(256))
        if seed == 5:
            daemon.restart(status=1)
    stats = daemon.stats()
    assert 4 * MIB <= stats["bytes_written_today"] <= 5 * MIB
    assert "cap" in stats["ssd"]["problem"]


@linux_only
def test_memory_holds_under_eight_clients_and_a_cache_twice_the_budget(start_daemon):
    daemon = start_daemon("--budget", "32M", "--disk-budget", "2G")
    cache, large = noise(2048), noise(16384)

    def work(number):
        store, whole = daemon.store(shared_memory=number % 2 == 0, timeout=30), 0
        for seed in range(number * 10, number * 10 + 10):
            saved = store.put(prompt(2048, seed), cache)
            hit = store.get(prompt(2048, seed), allow_full=True)
            assert not hit or np.array_equal(hit.cache[0].keys[:, :, : hit.length], cache[0].keys[:, :, : hit.length])
            whole += saved.length == hit.length == 2048
        return whole

    with Peak(daemon.memory_bytes) as peak:
        with ThreadPoolExecutor(8) as pool:
            assert sum(pool.map(work, range(8))) >= 72
        for shared_memory in (True, False):
            store = daemon.store(f"large {shared_memory}", shared_memory=shared_memory)
            assert store.put(prompt(16384), large)
            assert_hit(store, prompt(16384), large, "ssd")
    assert 32 * MIB < peak.value <= (32 + 150) * MIB


@linux_only
def test_memory_holds_under_many_streams_of_the_largest_pieces(start_daemon, monkeypatch):
    monkeypatch.setattr("kvstore_client.tensors.transfer.CHUNK_BYTES", 4 * MIB)
    daemon, caches = start_daemon("--budget", "128M"), {length: noise(length, 32768) for length in (256, 1024)}
    stores = [daemon.store(shared_memory=False, timeout=30) for _ in range(100)]

    def put(seed):
        """Every connection carries such pieces. The long streams come last, on top of whatever those have left."""
        length = 256 if seed < 76 else 1024
        return stores[seed].put(prompt(length, seed), caches[length]).problem

    with Peak(daemon.memory_bytes) as peak, ThreadPoolExecutor(12) as pool:
        assert set(pool.map(put, range(100))) == {None}
    assert 128 * MIB < peak.value <= (128 + 150) * MIB


@linux_only
def test_memory_is_taken_as_needed_and_given_back_when_the_budget_falls(start_daemon):
    daemon = start_daemon("--budget", "4G")
    idle, tokens, cache = daemon.memory_bytes(), prompt(4096), noise(4096, 32768)
    assert idle < 100 * MIB
    store = daemon.store()
    store.put(tokens, cache)
    daemon.flush()
    full = daemon.memory_bytes()
    assert full > idle + 128 * MIB
    daemon.resize(budget_bytes=32 * MIB)
    until(lambda: daemon.memory_bytes() < full - 90 * MIB)
    assert store.get(tokens[:257]).tier == "ram"  # The head stayed.
    assert_hit(store, tokens, cache, "ssd")
    daemon.resize(budget_bytes=512 * MIB)
    assert [store.get(tokens).tier for _ in range(2)] == ["ssd", "ram"]


def test_pressure_shrinks_the_tier_even_under_an_idle_client(in_process):
    pressure = threading.Event()
    site = in_process(budget=128 * MIB, under_pressure=pressure.is_set)
    client, tokens, cache = site.client(), prompt(6144), noise(6144, 16384)
    store = client.for_id("model")
    store.put(tokens, cache)
    mapped = client.connection._mappings._segments
    assert sum(map(len, mapped.values())) >= 96 * MIB
    pressure.set()
    until(
        lambda: (
            sum(len(each) - SKEW_BYTES for each in list(mapped.values()))
            <= 32 * MIB
            >= site.core.ram.usage().mapped_bytes
        )
    )
    assert "pressure" in site.stats()["ram"]["problem"]
    assert_hit(store, tokens, cache, "ssd")
    pressure.clear()
    until(lambda: not site.stats()["ram"]["problem"])
    assert [store.get(tokens).tier for _ in range(2)] == ["ssd", "ram"]


def shrink(site, num_bytes):
    with grpc.insecure_channel(site.address) as channel:
        return rpc.KVStoreStub(channel).Shrink(pb.ShrinkRequest(bytes=num_bytes), timeout=120).freed_bytes


@linux_only
def test_a_worker_gets_the_memory_it_asks_for_before_the_answer(daemon):
    store, cache = daemon.store(), noise(2048, 32768)
    for seed in range(3):
        assert store.put(prompt(2048, seed), cache)
    assert daemon.flush()
    full = daemon.memory_bytes()
    assert shrink(daemon, 0) == 0
    assert not daemon.stats()["ram"]["problem"]
    freed = shrink(daemon, 80 * MIB)
    assert 80 * MIB <= freed <= 100 * MIB
    assert daemon.memory_bytes() <= full - freed + 4 * MIB  # The call itself takes a little of the heap.
    shrink(daemon, 2**64 - 1)
    ram = daemon.stats()["ram"]
    assert 32 * MIB < ram["used_bytes"] <= 64 * MIB
    assert ram["budget_bytes"] == 256 * MIB
    for seed in range(3):
        assert_hit(store, prompt(2048, seed), cache)


def test_a_shrink_waits_for_writes_but_not_for_long_and_then_wears_off(in_process, monkeypatch):
    site, write, disk_works = in_process(budget=128 * MIB), Volume.write, threading.Event()
    store, tokens, cache = site.store(), prompt(5120), noise(5120, 16384)
    monkeypatch.setattr(Volume, "write", lambda *args: (disk_works.wait(60), write(*args))[1])
    assert store.put(tokens, cache)
    clock = Mock(**{"monotonic.return_value": 0})
    monkeypatch.setattr("kvstore.ram.pressure.time", clock)
    with monkeypatch.context() as patch:
        patch.setattr("kvstore.engine.budgets._SHRINK_WAIT_SECONDS", 0.3)
        assert shrink(site, 40 * MIB) == 0  # Nothing is written yet, so nothing may go.
    threading.Timer(0.3, disk_works.set).start()
    monkeypatch.setattr("kvstore.ram.pressure._CALM_TICKS", 1)
    assert shrink(site, 40 * MIB) >= 40 * MIB
    time.sleep(1)
    assert_hit(store, tokens, cache, "ssd")
    assert site.core.ram.usage().mapped_bytes <= 40 * MIB
    clock.monotonic.return_value = 31
    until(lambda: not site.stats()["ram"]["problem"])
    assert [store.get(tokens).tier for _ in range(2)] == ["ssd", "ram"]


def test_the_ssd_tier_can_be_switched_on_and_off_while_running(start_daemon):
    daemon = start_daemon("--disk-budget", "0")
    store, tokens = daemon.store(), prompt(2048)
    store.put(tokens[:512], heavy(tokens[:512]))
    daemon.resize(disk_budget_bytes=64 * MIB)
    store.put(tokens, heavy(tokens))
    assert daemon.flush()
    assert daemon.disk_bytes() > 4 * MIB
    daemon.resize(disk_budget_bytes=0)
    assert daemon.disk_bytes() < MIB
    assert reach(store, tokens, heavy) == 2048


def test_a_budget_past_the_machine_is_lowered_with_one_line(start_daemon):
    daemon = start_daemon("--budget", "900T")
    assert daemon.stats()["ram"]["budget_bytes"] < memory.total_bytes()
    assert daemon.log.count("lowered to") == 1


def test_control_group_limits_are_read(tmp_path):
    for folder, files in {
        "a": {"memory.max": "1000", "memory.current": "900", "memory.stat": "active_file 30\ninactive_file 20"},
        "a/b": {"memory.max": "max", "memory.current": "5", "memory.stat": ""},
        "memory/c": {
            "memory.limit_in_bytes": "500",
            "memory.usage_in_bytes": "400",
            "memory.stat": "total_active_file 7",
        },
    }.items():
        (tmp_path / folder).mkdir(parents=True)
        for name, text in files.items():
            (tmp_path / folder / name).write_text(text + "\n" * bool(text))
    assert memory.cgroup_memory("0::/a/b\n4:memory:/c\n3:cpu:/a\n", tmp_path) == [(1000, 150), (500, 107)]


def test_the_store_works_on_the_shared_memory_of_macos(in_process, monkeypatch):
    monkeypatch.setattr(memory, "open_segment", memory.open_posix_segment)
    monkeypatch.setattr(memory, "discard_pages", lambda mapping: None)
    site, tokens = in_process(), prompt(600)
    site.store().put(tokens, heavy(tokens))
    assert_hit(site.store(), tokens, heavy(tokens), "ram")
    (segment,) = site.core.ram._allocator.arena.segments.values()
    assert isinstance(segment.mapping, mmap.mmap)
    assert os.fstat(segment.descriptor).st_nlink == 0


def test_a_flood_of_puts_does_not_push_out_a_prompt_that_is_in_use(in_process, monkeypatch):
    site, write = in_process(budget=16 * MIB), Volume.write
    store, hot = site.store(), prompt(6 * 256)
    store.put(hot, noise(len(hot)))
    assert site.flush()
    monkeypatch.setattr(Volume, "write", lambda *args: (time.sleep(0.3), write(*args))[1])
    for seed in range(1, 12):
        assert store.put(prompt(512, seed), noise(512))
        assert store.get(hot).tier == "ram"


MANY_CLIENTS = """
import resource, sys
import mlx.core as mx
from caches import prompt
from kvstore_client import Client
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
mx.set_cache_limit(1 << 30)  # As on Metal, each hit gets the last one's buffers.
clients = [Client(sys.argv[1]) for _ in range(20)]
print([client.for_id("model").get(prompt(60_001)).length for client in clients].count(60_000))
"""


def test_twenty_clients_fit_the_open_files_that_macos_allows(daemon):
    tokens = prompt(60_001)[:-1]
    assert daemon.store().put(tokens, noise(len(tokens)))
    assert python(MANY_CLIENTS, daemon.address).communicate()[0] == "20\n"
