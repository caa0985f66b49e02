"""The shared tier, encrypted and plain, beside obstore's bare reads from the same SeaweedFS."""

import functools
from collections import defaultdict
from contextlib import ExitStack

import numpy as np
import psutil

import seaweed
from common import GIB, build, getter, interleave, noise_rows, real_rows, restoring, table, tokens_for
from harness import Daemon
from peers import bare_reads, bare_reads_into_new_pages
from shapes import caches, checker

FORMATS = ("Encrypted", "Plain")


def _with_seaweed(benchmark):
    @functools.wraps(benchmark)
    def run():
        if not seaweed.AVAILABLE:
            print("Skipped the shared tier: SeaweedFS (`weed`) is not on the PATH.")
            return
        with seaweed.Seaweed() as weed:
            benchmark(weed)

    return run


def _daemon(weed, url, form, budget):
    daemon = Daemon(env=weed.env)
    config = daemon.folder / "kvstored.toml"  # The key goes beside it, and not among the user's own.
    config.write_text('shared_key = "none"' if form == "Plain" else "")
    daemon.flags = ("--budget", budget, "--disk-budget", "0", "--shared", url, "--config", config)
    return daemon


def _speed(ours, other):
    return f"{other.median / ours.median:.0%}"


def _fetches(daemon, tokens, other, cache):
    hit = restoring(getter(daemon.store(), tokens, "shared"), cache)

    def contender():
        seconds = hit()
        getter(daemon.store(), other, "shared")()  # It pushes the first out of RAM.
        return seconds

    return contender


def _hits_in_use(weed, source):
    cache, length = build("plain", GIB, source)
    tokens, other, contenders = tokens_for(length), tokens_for(length, 1), {}
    with ExitStack() as stack:
        for form in FORMATS:
            url = weed.new_url()
            daemon = stack.enter_context(_daemon(weed, url, form, "1100M"))
            assert daemon.store().put(tokens, cache) and daemon.flush()
            bare = bare_reads(weed.raw(url))
            assert daemon.store().put(other, cache) and daemon.flush()
            contenders[form] = _fetches(daemon, tokens, other, cache)
        return interleave(contenders | {"Bare reads": bare}, rounds=5, warmups=1).values()


@_with_seaweed
def hits(weed):
    rows = []
    for name, source in (("Raw", noise_rows), ("Compressed", real_rows)):
        encrypted, plain, bare = _hits_in_use(weed, source)
        rows.append([name, encrypted, plain, bare, _speed(encrypted, plain), _speed(encrypted, bare)])
    header = ["Blocks", *FORMATS, "Bare reads", "Speed beside plain", "Beside bare reads"]
    table("A shared hit of 1 GiB on loopback, by a daemon in use, in ms", header, rows)


@_with_seaweed
def local_hits(weed):
    cache, length = build("plain", GIB)
    tokens = tokens_for(length)
    turn = np.append(tokens, tokens_for(2000, 2))
    off = Daemon("--budget", "1100M", "--disk-budget", "0")
    with _daemon(weed, weed.new_url(), "Encrypted", "1100M") as on, off:
        assert on.store().put(tokens, cache) and on.flush() and off.store().put(tokens, cache)
        cases = {
            "Of the whole prompt": lambda store: getter(store, tokens, "ram"),
            "With 2,000 new tokens to look for in the bucket": lambda store: lambda: store.get(turn).cache,
        }
        rows = []
        for name, get in cases.items():
            times = interleave({daemon: restoring(get(daemon.store()), cache) for daemon in (on, off)}, rounds=15)
            rows.append([name, *times.values(), _speed(*times.values())])
    table("A RAM hit of 1 GiB with the shared tier on and off, in ms", ["", "On", "Off", "Speed"], rows)


class _CoreSeconds:
    """Adds up the CPU time that each party spends on each contender."""

    def __init__(self, weed):
        self._weed = weed
        self.spent = defaultdict(lambda: np.zeros(4))

    def _now(self, daemon):
        servers = [psutil.Process(process.pid).cpu_times() for process in self._weed.processes]
        ours = psutil.Process(daemon.process.pid).cpu_times()[:2] if daemon else (0, 0)
        return np.array([sum(sum(each[:2]) for each in servers), *ours, sum(psutil.Process().cpu_times()[:2])])

    def of(self, name, work, daemon=None):
        def counted():
            before, result = self._now(daemon), work()
            self.spent[name] += self._now(daemon) - before
            return result

        return counted


def _first_hits(weed, tokens, cache, rounds, cpu):
    checked, contenders = checker(tokens, cache), {}

    def first_hit(form, daemon):
        daemon.start()
        seconds = checked(cpu.of(form, getter(daemon.store(), tokens, "shared"), daemon))
        daemon.stop()
        return seconds

    with ExitStack() as stack:
        for form in FORMATS:
            url = weed.new_url()
            daemon = stack.enter_context(_daemon(weed, url, form, "2G"))
            assert daemon.store().put(tokens, cache) and daemon.flush()
            checked(getter(daemon.store(), tokens, "ram"))  # Or the first contender would pay for filling MLX's pool.
            daemon.stop()
            contenders[form] = functools.partial(first_hit, form, daemon)
        num_bytes = sum(layer.nbytes for layer in cache)
        peers = {
            "Bare reads": bare_reads(weed.raw(url)),
            "Into new pages": bare_reads_into_new_pages(weed.raw(url), num_bytes),
        }
        contenders |= {name: cpu.of(name, peer) for name, peer in peers.items()}
        return interleave(contenders, rounds, warmups=0)


@_with_seaweed
def first_hits(weed):
    rows, cpu, rounds, num_gib = [], _CoreSeconds(weed), 3, 0
    for label, tokens, cache in caches():
        size = sum(layer.nbytes for layer in cache) / GIB
        is_large = size > 0.25  # The system counts CPU time in hundredths of a second.
        times = _first_hits(weed, tokens, cache, rounds, cpu if is_large else _CoreSeconds(weed))
        num_gib += rounds * size * is_large
        encrypted, *others = times.values()
        rows.append([*label, *times.values(), *(_speed(encrypted, other) for other in others)])
    header = ["Shape", "Size", *times, "Speed beside plain", "Beside bare reads", "Beside those into new pages"]
    table("A new daemon's first shared hit, in ms", header, rows)
    rows = [[name, *(f"{each / num_gib:.2f}" for each in (*spent, sum(spent)))] for name, spent in cpu.spent.items()]
    header = ["", "SeaweedFS", "Daemon", "Daemon's system calls and faults", "Worker or reader", "All"]
    table("The larger of those, in core-seconds a GiB", header, rows)
