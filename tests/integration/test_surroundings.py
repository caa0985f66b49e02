"""The SSD tier through a full disk, a clock that steps, and a folder that comes and goes."""

import errno
import shutil
import subprocess
import sys
import time

import mlx.core as mx
import pytest
from mlx_lm.models import cache as lm

from caches import assert_hit, heavy, noise, prompt, reach, to_ssd
from harness import EVERYTHING, MIB, Daemon, until
from kvstore.ssd.directory import Directory, DriveAbsent
from kvstore.v1 import kvstore_pb2 as pb
from remains import marked, remains


@pytest.mark.parametrize("restart", [False, True])
def test_a_clock_that_steps_back_changes_neither_order_nor_ages(in_process, monkeypatch, restart):
    now_ns = time.time_ns
    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: now_ns() + 3600 * 10**9)
        site = in_process(disk_budget=16 * MIB)
        store = site.store()
        for seed in range(8):
            store.put(prompt(512, seed), noise(512))
        assert site.flush()
        if restart:
            site.stop()
    if restart:
        site.start()
    for seed in range(8, 12):
        assert store.put(prompt(512, seed), noise(512))
    to_ssd(site.client())
    assert [store.lookup(prompt(512, seed)).longest for seed in (0, 8, 11)] == [0, 512, 512]
    assert abs(site.stats()["models"][0]["last_used"] - time.time()) < 600
    time.sleep(1.1)
    site.evict(pb.EvictRequest(everything=True, idle_seconds=1))
    assert site.stats()["models"] == []


@pytest.fixture
def on_a_drive():
    """A daemon whose store is on a small file system of its own, and the functions that attach and detach that."""
    daemon = Daemon("--disk-budget", "1G")
    drive = daemon.folder / "drive"
    drive.mkdir()
    daemon.dir = drive / "store"
    if sys.platform != "linux" or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=128M", "kvs", drive]).returncode:
        daemon.remove()
        pytest.skip("it needs to mount a tmpfs, which takes root on Linux")
    yield daemon, drive
    if daemon.running:
        daemon.kill()
    for path in (drive, daemon.folder / "elsewhere"):
        subprocess.run(["umount", "-l", path], capture_output=True)
    daemon.remove()


def fill(drive):
    with open(drive / "other", "ab", buffering=0) as file, pytest.raises(OSError) as failure:
        while True:
            file.write(bytes(MIB // 16))
    assert failure.value.errno == errno.ENOSPC


@pytest.mark.parametrize("way", ["model", "everything", "resize"])
def test_space_comes_back_on_a_full_file_system(on_a_drive, way):
    daemon, drive = on_a_drive
    kept, evicted = daemon.start().store("kept"), daemon.store("evicted")
    for seed in range(60):  # Every volume holds some of each.
        kept.put(prompt(64, seed), noise(64))
        evicted.put(prompt(192, seed), noise(192))
    kept.pin(prompt(64, 0))
    to_ssd(daemon.client())
    fill(drive)
    if way == "model":
        assert evicted.evict().bytes == 45 * MIB
        assert_hit(kept, prompt(64, 30), noise(64), "ssd")
    elif way == "everything":
        assert daemon.evict(EVERYTHING).bytes == 60 * MIB
    else:
        daemon.resize(disk_budget_bytes=0)
    assert shutil.disk_usage(drive).free > (38 if way == "model" else 58) * MIB
    assert daemon.check() == []
    daemon.kill()
    assert daemon.start().store("evicted").lookup(prompt(192, 0)).matched == 0


def test_small_prompts_are_erased_on_a_full_file_system(on_a_drive):
    daemon, drive = on_a_drive
    store, start = daemon.start().store(), prompt(100)
    secrets = [start + prompt(60, seed) for seed in range(1, 4)]
    for tokens in (*secrets, start):
        assert store.put(tokens, marked(tokens)) and store.pin(tokens)
    to_ssd(daemon.client())
    for tokens in secrets:
        fill(drive)
        assert store.evict(tokens).problem is None
        assert remains(daemon.dir, tokens, len(start)) == set()
    assert_hit(store, start, marked(start))


def test_a_drive_that_goes_and_returns(on_a_drive):
    daemon, drive = on_a_drive
    store, before, during = daemon.start().store(), prompt(512), prompt(512, 1)
    store.put(before, heavy(before))
    to_ssd(daemon.client())
    elsewhere = daemon.folder / "elsewhere"
    elsewhere.mkdir()
    subprocess.run(["mount", "--bind", drive, elsewhere], check=True)
    subprocess.run(["umount", "-l", drive], check=True)
    assert store.put(during, heavy(during))
    assert not daemon.flush()
    assert "drive" in daemon.stats()["ssd"]["problem"]
    assert (reach(store, during, heavy), list(drive.iterdir())) == (512, [])  # Nothing is made in its place.
    subprocess.run(["mount", "--bind", elsewhere, drive], check=True)
    until(lambda: not daemon.stats()["ssd"]["problem"])
    assert daemon.flush()
    daemon.restart()
    assert [reach(store, tokens, heavy) for tokens in (before, during)] == [512, 512]


def test_a_deleted_folder_is_made_again(daemon):
    store, tokens = daemon.store(), prompt(700)
    store.put(tokens, heavy(tokens))
    assert daemon.flush()
    shutil.rmtree(daemon.dir)
    until(lambda: daemon.flush() and daemon.dir.exists())
    daemon.kill()
    daemon.start()
    assert_hit(store, tokens, heavy(tokens), "ssd")  # From the copy that was in RAM.


def test_it_starts_without_its_drive_and_takes_it_up_later():
    daemon = Daemon()
    drive = daemon.folder / "drive"
    daemon.dir.symlink_to(drive / "kvstore")
    with daemon:
        store, tokens = daemon.store(), prompt(700)
        store.put(tokens, heavy(tokens))
        assert (daemon.flush(), reach(store, tokens, heavy), drive.exists()) == (False, 700, False)
        assert "drive" in daemon.stats()["ssd"]["problem"]
        (drive / "kvstore").mkdir(parents=True)
        until(lambda: not daemon.stats()["ssd"]["problem"])
        daemon.restart()
        assert_hit(store, tokens, heavy(tokens), "ssd")


def test_a_disk_budget_of_0_empties_the_tier_of_pinned_records_too(daemon):
    store, tokens = daemon.store(), prompt(2048)
    store.put(tokens, noise(2048))
    store.pin(tokens)
    to_ssd(daemon.client())
    daemon.resize(disk_budget_bytes=0)
    stats = daemon.stats()
    assert (daemon.disk_bytes() < MIB, stats["ssd"]["records"], stats["pinned_bytes"]) == (True, 0, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_huge_layouts_leave_nothing_in_the_heap(start_daemon):
    from kvstore_client import Codec, register_codec
    from kvstore_client.codecs import Parts

    class Many(lm.KVCache):
        pass

    class ManyCodec(Codec):
        kind, fields = "Many", frozenset({"keys", "values", "offset"})

        def take_apart(self, cache, length):
            return Parts(rows={f"tensor {index}": cache.keys for index in range(65_536)})

        def build(self, stored, arrays, children):
            raise NotImplementedError

    register_codec(Many, ManyCodec())
    daemon, layer = start_daemon("--budget", "128M"), Many()
    layer.keys = mx.zeros((1, 1, 1, 1))
    client = daemon.client(timeout=30)
    for number in range(8):
        assert client.for_id(f"model {number}").put([1], [layer])
        assert client.for_id(f"model {number}").lookup([1]).longest == 1
    assert len(daemon.stats()["models"]) == 8
    daemon.evict(EVERYTHING)
    until(lambda: daemon.memory_bytes() < 150 * MIB)


def test_space_comes_back_each_time_that_the_file_system_fills(on_a_drive):
    daemon, drive = on_a_drive
    kept, evicted = daemon.start().store("kept"), daemon.store("evicted")
    for count in (1, 60):
        for seed in range(count):
            kept.put(prompt(64, seed), noise(64))
            evicted.put(prompt(192, seed), noise(192))
        to_ssd(daemon.client())
        fill(drive)
        assert kept.evict(prompt(64, 0)).records
        fill(drive)
        assert evicted.evict().bytes == count * 192 * 4096
        (drive / "other").unlink()


def test_nothing_is_said_to_be_removed_from_a_drive_that_is_away(on_a_drive):
    daemon, drive = on_a_drive
    store, tokens = daemon.start().store(), prompt(512)
    assert store.put(tokens, heavy(tokens)) and store.pin(tokens) and daemon.flush()
    subprocess.run(["umount", "-l", drive], check=True)
    until(lambda: daemon.stats()["ssd"]["problem"])
    for command in ("evict --all --yes", "evict model", "unpin model", "resize --disk-budget 0"):
        done = daemon.cli(*command.split())
        assert done.returncode == 1 and "nothing has changed" in done.stderr
    daemon.stop(status=0)  # All that was put had been written.


@pytest.mark.parametrize("path", ["SSD", "SSD/kv", "empty", "empty/kv", "me/SSD/kv", "me/empty/kv"])
def test_no_store_is_made_where_a_drive_would_be_mounted(tmp_path, monkeypatch, path):
    monkeypatch.setattr("kvstore.ssd.directory._MOUNT_ROOTS", (str(tmp_path),))
    for folder in ("empty", "me/empty"):
        (tmp_path / folder).mkdir(parents=True)
    before = set(tmp_path.rglob("*"))
    with pytest.raises(DriveAbsent):
        Directory(tmp_path / path)
    assert set(tmp_path.rglob("*")) == before
