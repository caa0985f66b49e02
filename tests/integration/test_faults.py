"""Crashes, damage, and clients or daemons that stop answering: never a wrong hit, never a hang."""

import logging
import os
import random
import signal
import subprocess
import sys
import threading

import mlx_lm
import psutil
import pytest

import tiny
from caches import assert_hit, heavy, hybrid, plain, prompt, reach, to_ssd
from harness import MIB, Daemon, python, until
from kvstore.ssd.volume import Volume
from kvstore_client.tensors import transfer


def test_all_that_was_flushed_survives_kills_among_puts_and_evictions(start_daemon):
    daemon = start_daemon("--budget", "8M", "--disk-budget", "160M")
    client, chance, flushed, seeds = daemon.client(), random.Random(0), [], iter(range(1000))
    store, scratch = client.for_id("kept"), client.for_id("scratch")
    for num_kills in range(60):
        if num_kills >= 10 and len(flushed) > 5:  # A slow machine gets less done between two kills.
            break
        killer = threading.Timer(chance.uniform(0.05, 0.4), daemon.kill)
        killer.start()
        offered = []
        while killer.is_alive() and len(offered) < 6:
            offered.append(prompt(chance.randint(1, 600), next(seeds)))
            whole = store.put(offered[-1], heavy(offered[-1]))
            scratch.put(offered[-1], heavy(offered[-1]))
            if chance.random() < 0.5 and client.flush() and whole:
                flushed.append(offered[-1])
            scratch.evict()
        killer.join()
        daemon.start()
        assert [reach(store, tokens, heavy) for tokens in flushed] == list(map(len, flushed))
        for tokens in offered:  # A put is published a block at a time, and `reach` checks the rows.
            assert reach(store, tokens, heavy) in (0, 1, 2, 256, 512, len(tokens))  # Seeds may share a first token.
    assert len(flushed) > 5


def flip(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 0x10]))


def rot(path, offset):
    """A flipped bit that leaves no trace in the file's times."""
    before = path.stat()
    flip(path, offset)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def largest_volume(daemon):
    return max(daemon.dir.glob("volume-*.mdb"), key=lambda path: path.stat().st_size)


def index(daemon):
    return max(daemon.dir.glob("index-*.mdb"))


DAMAGE = {
    "rotten payload": lambda d: rot(largest_volume(d), largest_volume(d).stat().st_size // 2 + 100_000),
    "truncated volume": lambda d: os.truncate(largest_volume(d), 300_000),
    "emptied volume": lambda d: os.truncate(largest_volume(d), 0),
    "deleted volume": lambda d: largest_volume(d).unlink(),
    "overwritten volume": lambda d: largest_volume(d).write_bytes(random.Random(0).randbytes(MIB)),
    "deleted index": lambda d: index(d).unlink(),
    "truncated index": lambda d: os.truncate(index(d), 9000),
    "overwritten index": lambda d: index(d).write_bytes(random.Random(0).randbytes(200_000)),
}
LIVE_DAMAGE = ["rotten payload", "truncated volume", "deleted volume", "deleted index", "truncated index"]


@pytest.mark.parametrize(("name", "running"), [(n, False) for n in DAMAGE] + [(n, True) for n in LIVE_DAMAGE])
def test_damage_costs_only_the_damaged_part(start_daemon, name, running):
    daemon = start_daemon("--disk-budget", "64M")
    client, prompts = daemon.client(), [prompt(700, seed) for seed in range(4)]
    store = client.for_id("model")
    for tokens in prompts:
        store.put(tokens, heavy(tokens))
        to_ssd(client)
    if running:
        DAMAGE[name](daemon)
    else:
        daemon.stop()
        DAMAGE[name](daemon)
        daemon.start()
    for tokens in prompts:
        reach(store, tokens, heavy)
    assert client.flush()
    lost = [tokens for tokens in prompts if reach(store, tokens, heavy) < 700]
    assert len(lost) == 0 if "index" in name else 1 <= len(lost) <= 2
    assert all(store.get(tokens).reason.kind == "damaged" for tokens in lost)
    assert client.stats()["damaged"] > 0
    sent = sum(store.put(tokens, heavy(tokens)).sent_bytes for tokens in prompts)
    assert sent <= (MIB if name == "rotten payload" else 700 * 4096)  # One block, or one volume's worth.
    daemon.restart()
    for tokens in prompts:
        assert_hit(store, tokens, heavy(tokens), "ssd")


def test_a_lost_late_block_leaves_the_earlier_checkpoint(start_daemon):
    daemon = start_daemon("--disk-budget", "8M")
    client, tokens = daemon.client(), prompt(1400)
    store = client.for_id("model")
    for length in (400, 1400):
        store.put(tokens[:length], hybrid(tokens[:length]))
        client.flush()
    daemon.stop()
    max(daemon.dir.glob("volume-*.mdb")).unlink()
    daemon.start()
    assert reach(store, tokens, hybrid) == 400


def test_check_finds_and_repairs_damage_with_or_without_a_daemon(daemon):
    client, tokens = daemon.client(), prompt(1024)
    store = client.for_id("model")
    for offline in (False, True):
        store.put(tokens, heavy(tokens))
        to_ssd(client)
        if offline:
            daemon.stop()
        DAMAGE["rotten payload"](daemon)
        arguments = ("check", "--dir", daemon.dir) if offline else ("check",)
        assert "Repaired" in daemon.cli(*arguments).stdout
        assert "sound" in daemon.cli(*arguments).stdout
        if offline:
            daemon.start()
        assert reach(store, tokens, heavy) < 1024
        assert store.put(tokens, heavy(tokens)).sent_bytes == MIB
    assert "another kvstored is using" in daemon.cli("check", "--dir", daemon.dir).stderr


def test_a_start_reads_no_payload_and_a_crash_keeps_the_order(in_process, monkeypatch):
    site = in_process(disk_budget=19 * MIB)
    store, prompts = site.store(), [prompt(1024, seed) for seed in range(8)]
    for tokens in prompts[:4]:
        store.put(tokens, heavy(tokens))
    store.get(prompts[0])
    site.stop()
    (site.dir / "clean.kvs").unlink()
    with monkeypatch.context() as patch:
        reads = []
        patch.setattr(Volume, "read", lambda *args: reads.append(args))
        site.start()
        assert site.flush()
    assert reads == []
    for tokens in prompts[4:]:
        store.put(tokens, heavy(tokens))
    to_ssd(site.client())
    assert [reach(store, tokens, heavy) for tokens in prompts[:2]] == [1024, 0]


def test_generation_finishes_whatever_the_daemon_does(caplog, monkeypatch):
    model, tokenizer, tokens = tiny.model("llama"), tiny.tokenizer(), prompt(60)
    expected = [response.token for response in mlx_lm.stream_generate(model, tokenizer, tokens, 5)]
    daemon = Daemon()
    client = daemon.client(live_bytes=0)  # Each turn depends on the daemon.
    store = client.for_model(model)

    def reason():
        responses = list(store.stream_generate(tokenizer, tokens, 5))
        assert [response.token for response in responses] == expected
        return responses[0].reason.kind

    try:
        assert [reason(), reason()] == ["daemon_away"] * 2
        assert (client.flush(), store.evict().records, store.pin(), client.wait_ready(0)) == (False, 0, 0, False)
        assert [record.levelno for record in caplog.records] == [logging.WARNING]
        daemon.start()
        assert [reason(), reason()] == ["nothing_stored", "hit"]
        assert client.stats()["misses"]["daemon_away"] == 2
        daemon.flush()

        daemon.process.send_signal(signal.SIGSTOP)
        until(lambda: psutil.Process(daemon.process.pid).status() == psutil.STATUS_STOPPED)
        with monkeypatch.context() as patch:
            patch.setattr(client.connection, "_timeout", 0.5)
            assert "in time" in store.get(tokens).reason
            assert "stopped answering" in store.get(tokens).reason  # Without a second wait.
            assert reason() == "daemon_away"
        daemon.process.send_signal(signal.SIGCONT)
        until(lambda: store.get(tokens))

        copy = transfer.copy
        with monkeypatch.context() as patch:
            patch.setattr(transfer, "copy", lambda *args, **kwargs: (daemon.kill(), copy(*args, **kwargs)))
            assert reason() == "daemon_away"
        daemon.start()
        assert reason() == "hit"
        assert daemon.check() == []
    finally:
        daemon.remove()


STOPS_MIDWAY = """
import os, signal, sys
from caches import heavy, prompt, reach
from kvstore_client import Client
from kvstore_client.tensors import transfer
store, tokens, copy = Client(sys.argv[1], timeout=60).for_id("model"), prompt(512), transfer.copy
cache = heavy(tokens)

def stop_first(*args, **kwargs):
    transfer.copy = copy
    print("leased", flush=True)
    os.kill(os.getpid(), signal.SIGSTOP)
    copy(*args, **kwargs)

transfer.copy = stop_first
print(store.put(tokens, cache).length if sys.argv[2] == "put" else reach(store, tokens, heavy), flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("fate", [signal.SIGCONT, signal.SIGKILL])
@pytest.mark.parametrize("verb", ["put", "get"])
def test_a_client_that_stops_midway_harms_nobody(in_process, monkeypatch, verb, fate):
    site = in_process(budget=8 * MIB, disk_budget=0)
    store, ram, tokens = site.store(), site.core.ram, prompt(512)
    if verb == "get":
        store.put(tokens, heavy(tokens))
    monkeypatch.setattr("kvstored.streams.LEASE_SECONDS", 3.0)
    with python(STOPS_MIDWAY, site.address, verb) as worker:
        try:
            assert worker.stdout.readline() == "leased\n"
            until(lambda: not site.core.requests.count)  # Its lease has run out.
            monkeypatch.undo()
            others = [prompt(512, seed) for seed in range(1, 9)]
            for other in others:
                assert store.put(other, heavy(other)) and store.get(other)
            assert reach(store, tokens, heavy) == 0
            worker.send_signal(fate)
            if fate == signal.SIGCONT:
                assert worker.stdout.readline() == "0\n"
            assert sum(reach(store, other, heavy) for other in others) >= 1024
            until(lambda: ram.usage().used_bytes == sum(entry.record.size for entry in ram.entries()))
        finally:
            worker.kill()


@pytest.mark.parametrize("shared_memory", [True, False])
def test_an_interrupted_get_gives_its_leases_back(in_process, monkeypatch, shared_memory):
    site, tokens = in_process(), prompt(40 * 256)
    store = site.store(shared_memory=shared_memory)
    store.put(tokens, heavy(tokens))

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(transfer, "copy", interrupt)
        store.get(tokens)
    until(lambda: not any(entry.leases for entry in site.core.ram.entries()))
    assert reach(store, tokens, heavy) == len(tokens)


FORKS = """
import os, sys
from caches import prompt
from kvstore_client import Client
store = Client(sys.argv[1]).for_id("model")
before = store.lookup(prompt(300)).longest
if os.fork() == 0:
    print(store.get(prompt(300)).length, flush=True)
    os._exit(0)
os.wait()
print(before, store.get(prompt(300)).length)
"""


@pytest.mark.skipif(sys.platform == "darwin", reason="Metal does not survive a fork")
def test_a_client_works_on_both_sides_of_a_fork(daemon):
    daemon.store().put(prompt(300), plain(prompt(300)))
    with python(FORKS, daemon.address) as worker:
        assert worker.communicate(timeout=100)[0].split() == ["299", "300", "299"]


def test_sigterm_flushes(daemon):
    store, tokens = daemon.store(), prompt(40 * 256)
    store.put(tokens, heavy(tokens))
    daemon.restart()
    assert_hit(store, tokens, heavy(tokens), "ssd")
    until(lambda: daemon.log.count("listening on") == 2)
    assert len(daemon.log.splitlines()) == 3  # Started, stopped, started.


def refusal(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, **options)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1), done.stderr
    return done.stderr


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mode) for path in folder.iterdir()}, folder.stat().st_mode


@pytest.mark.parametrize(("name", "message"), [("thesis.tex", "not kvstore's"), ("kvstore-format-2", "format 2")])
def test_a_directory_that_is_not_ours_to_use_is_refused_untouched(name, message):
    daemon = Daemon()
    try:
        daemon.dir.mkdir(0o755)
        (daemon.dir / name).write_text("precious")
        before = contents(daemon.dir)
        assert message in refusal(daemon.command())
        assert contents(daemon.dir) == before
    finally:
        daemon.remove()
