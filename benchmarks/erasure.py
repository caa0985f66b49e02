"""What an eviction costs: one small prompt out of a large store, and a model under many salts."""

import itertools
import statistics

import psutil

from common import GIB, MIB, Times, plain_layer, table, timed, tokens_for
from harness import Daemon
from kvstore.v1 import kvstore_pb2 as pb
from verbs import narrow, narrow_hybrid, sibling

SALTS = 250
SMALL_TOKENS = 300


def _written_bytes(daemon):
    """What the daemon has passed to write calls. macOS does not say."""
    return psutil.Process(daemon.process.pid).io_counters().write_chars if psutil.LINUX else float("nan")


def _small_prompt(name, cache, length, count):
    with Daemon("--disk-budget", "16G") as daemon:
        store, seeds, small = daemon.store(timeout=60), itertools.count(), [plain_layer(0, SMALL_TOKENS)]
        for seed in itertools.islice(seeds, count):
            assert store.put(tokens_for(length, seed), cache)
        daemon.restart()
        size, records = daemon.disk_bytes(), daemon.stats()["ssd"]["records"]

        def evict():
            tokens = tokens_for(SMALL_TOKENS, next(seeds))
            assert store.put(tokens, small) and daemon.flush()
            before = _written_bytes(daemon)
            seconds, evicted = timed(lambda: store.evict(tokens))
            assert evicted.bytes == small[0].nbytes
            return seconds, (_written_bytes(daemon) - before) / MIB

        (first_seconds, first_written), *later = (evict() for _ in range(12))
    seconds, written = zip(*later, strict=True)
    first = [f"{first_seconds * 1e3:,.0f}", f"{first_written:.1f}"]
    return [
        f"{name}: {size / GIB:.1f} GiB, {records:,} records",
        *first,
        Times(seconds),
        f"{statistics.median(written):.2f}",
    ]


def _salted_model(num_salts):
    with Daemon() as daemon:
        client, process, cache = daemon.client(timeout=60), psutil.Process(daemon.process.pid), narrow_hybrid(400)
        salted, kept = client.for_id("salted"), client.for_id("kept")
        for salt in range(num_salts):
            assert salted.with_salt(str(salt)).put(sibling(0), cache)
            if salt % 10 == 0:  # So that no file can simply be deleted.
                assert kept.put(sibling(salt), cache)
        assert client.flush() and client.stats()
        before = sum(process.cpu_times()[:2]), _written_bytes(daemon)
        assert daemon.evict(pb.EvictRequest(target=pb.Target(name="salted"))).records == 4 * num_salts
        return sum(process.cpu_times()[:2]) - before[0], (_written_bytes(daemon) - before[1]) / MIB


def small_prompt():
    rows = [
        _small_prompt("Blocks of 8 MiB", [plain_layer(index, 8192) for index in range(8)], 8192, 16),
        _small_prompt("Blocks of 2 KiB", narrow(256_000), 256_000, 30),
    ]
    header = ["Store", "The first, ms", "MiB written", "Each later one, ms", "MiB written"]
    table("Evicting a prompt of 1.2 MiB", header, rows)


def salted_model():
    few, many = (_salted_model(count) for count in (SALTS, 10 * SALTS))
    names = ("The daemon's CPU seconds", "MiB written")
    rows = [[name, f"{a:.2f}", f"{b:.2f}", f"{b / a:.1f}"] for name, a, b in zip(names, few, many, strict=True)]
    table("Evicting a model", ["", f"{SALTS:,} salts", f"{10 * SALTS:,}", "Ratio"], rows)
