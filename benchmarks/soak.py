"""Kills the daemon under four clients, then corrupts its files, and checks every hit and erasure."""

import argparse
import ast
import contextlib
import logging
import os
import random
import statistics
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import psutil
from mlx_lm.models import cache as lm

from caches import bits, essence, feed, heavy, hybrid, prompt, windowed
from harness import MIB, Daemon, python
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client import Client, StorePromptCache, Unavailable
from remains import marked, remains

logging.getLogger("kvstore_client").setLevel(logging.ERROR)  # The daemon is away on purpose.

HANG_SECONDS = 60
SEEDS = 10**6
"""Prompts that stay take the seeds below this, and secrets those above, so that they share no run of tokens."""
RAM_ONLY = pb.EvictRequest(everything=True, ram_only=True)


def mixed(tokens):
    return feed([lm.KVCache(), lm.RotatingKVCache(4096), lm.ArraysCache(2)], tokens)


MAKERS = (heavy, mixed, hybrid, windowed)


def tokens_of(seed):
    """Prompts share heads, and part in the middle of blocks."""
    return prompt(300, seed % 5) + prompt(1 + seed * 37 % 500, seed)


def is_exact(hit, make, tokens):
    expected = make(tokens[: hit.length])
    if make is not windowed or hit.cache[0].keys.shape == expected[0].keys.shape:
        return essence(hit.cache) == essence(expected)
    # Without its checkpoint, a ring comes back as its window, and not with the front that no model reads.
    ours, theirs = ([bits(rows[:, :, -63:]) for rows in (ring.keys, ring.values)] for ring, _ in (hit.cache, expected))
    return ours == theirs and essence(hit.cache[1]) == essence(expected[1])


class Checker:
    def __init__(self, client):
        self.client, self.counts = client, Counter()
        self.secrets = []

    def call(self, verb, *args, **options):
        started = time.monotonic()
        result = verb(*args, **options)
        self.counts["hangs"] += time.monotonic() - started > HANG_SECONDS
        return result

    def store(self, name, seed):
        return self.client.for_id(f"{name}{seed % len(MAKERS)}")

    def get(self, name, seed):
        """Whether all came back; None if the daemon was away."""
        tokens, make = tokens_of(seed), MAKERS[seed % len(MAKERS)]
        hit = self.call(self.store(name, seed).get, tokens, allow_full=True)
        self.counts["hits"] += bool(hit)
        self.counts["wrong hits"] += bool(hit) and not is_exact(hit, make, tokens)
        return None if hit.reason.kind == "daemon_away" else hit.length == len(tokens)

    def put(self, name, seed):
        tokens = tokens_of(seed)
        return self.call(self.store(name, seed).put, tokens, MAKERS[seed % len(MAKERS)](tokens))

    def fork(self, name, seed, position):
        """Another conversation leaves that prompt, and takes enough turns for its automatic saves to be thinned."""
        store, make, history = self.store(name, seed), MAKERS[seed % len(MAKERS)], tokens_of(seed)[:position]
        cache = StorePromptCache(lambda _: store, max_size=0)
        for turn in range(5):
            history = [*history, 121, *prompt(9, turn)]
            for tokens, kind in ((history, "user"), ([*history, 122], "assistant")):
                cache.insert_cache(name, tokens, make(tokens), cache_type=kind)
        self.call(self.client.flush)
        self.call(store.evict, history)
        self.counts["forks"] += 1

    def erase(self, folder, seed):
        """A secret shares a block with a prompt that stays. After an evict that returns, no file may hold it."""
        store, start, self.secrets = self.client.for_id("secrets"), prompt(100), [*self.secrets, seed]
        self.call(store.put, [*start, *prompt(300, seed)], marked([*start, *prompt(300, seed)], window=512))
        self.call(store.put, start, marked(start, window=512))
        self.call(self.client.flush)
        for each in list(self.secrets):  # Those whose evict a kill cut short are evicted again.
            secret = [*start, *prompt(300, each)]
            if self.call(store.evict, secret).problem is None:
                self.secrets.remove(each)
                self.counts["erasures"] += 1
                left = remains(folder, secret, len(start) + 10)
                if store.lookup(secret).matched > len(start) + 10:
                    left.add("a match")
                self.counts["not erased"] += bool(left)
                self.counts.update(f"left: {each}" for each in left)


def one_daemon_since(client, moment):
    """A flush vouches for a put only if the same daemon took both."""
    try:
        return client.stats()["uptime_seconds"] > time.monotonic() - moment
    except Unavailable:
        return False


def worker(address, number, folder):
    """Puts, flushes, forks, resizes, reads back and evicts, until its standard input closes."""
    done = threading.Event()
    threading.Thread(target=lambda: (sys.stdin.read(), done.set()), daemon=True).start()
    client, chance = Client(address, shared_memory=number != 3), random.Random(number)
    checker, flushed, name = Checker(client), [], f"worker {number} "
    for seed in range(number, SEEDS, 5):
        if done.is_set() or not client.wait_ready(HANG_SECONDS):
            break
        started = time.monotonic()
        if checker.put(name, seed) and checker.call(client.flush) and one_daemon_since(client, started):
            flushed.append(seed)
            checker.counts["flushed"] += 1
        if flushed and chance.random() < 0.1:
            checker.fork(name, chance.choice(flushed), chance.randint(1, 400))
        if chance.random() < 0.05:
            budgets = pb.ResizeRequest(
                budget_bytes=chance.choice([4, 16, 32]) * MIB, disk_budget_bytes=chance.choice([512, 2048]) * MIB
            )
            with contextlib.suppress(Unavailable):
                checker.call(client.link.resize, budgets)
                checker.counts["resizes"] += 1
        for old in chance.sample(flushed, min(len(flushed), 2)):
            checker.counts["flushed and lost"] += checker.get(name, old) is False
        if len(flushed) > 12:
            old = flushed.pop(0)
            checker.call(checker.store(name, old).evict, tokens_of(old))
        if chance.random() < 0.1:
            checker.put("scratch", seed)
            checker.call(checker.store("scratch", seed).evict)
        if chance.random() < 0.1:
            checker.erase(Path(folder), SEEDS + seed)
    print(dict(checker.counts))


def usage(daemon):
    process = psutil.Process(daemon.process.pid)
    return (daemon.memory_bytes() if sys.platform == "linux" else process.memory_info().rss) / MIB, process.num_fds()


def trend(samples):
    quarter = max(len(samples) // 4, 1)
    return [
        f"{what} {statistics.median(s[i] for s in samples[quarter : 2 * quarter]):.0f} in the second quarter, "
        f"{statistics.median(s[i] for s in samples[-quarter:]):.0f} in the last"
        for i, what in enumerate(("MiB", "descriptors"))
    ]


def kills(count, calm_seconds):
    chance, totals = random.Random(0), Counter()
    with Daemon("--budget", "32M", "--disk-budget", "2G") as daemon:
        code = f"import runpy, sys; runpy.run_path({__file__!r})['worker'](sys.argv[1], int(sys.argv[2]), sys.argv[3])"
        workers, of_worker, of_daemon = (
            [python(code, daemon.address, number, daemon.dir) for number in range(4)],
            [],
            [],
        )
        time.sleep(10)
        for _ in range(count):
            time.sleep(chance.uniform(0.05, 1.0))
            daemon.kill()
            daemon.start()
            process = psutil.Process(workers[0].pid)
            of_worker.append((process.memory_info().rss / MIB, process.num_fds()))
        for _ in range(calm_seconds):
            time.sleep(1)
            of_daemon.append(usage(daemon))
        for process in workers:
            totals.update(ast.literal_eval(process.communicate(timeout=2 * HANG_SECONDS)[0]))
        totals["problems at the end"] = len(daemon.check()) + daemon.log.count("Traceback")
    print(f"{count} kills: {dict(totals)}\n  a worker: {trend(of_worker)}\n  the daemon, unharmed: {trend(of_daemon)}")
    return totals


def corrupt(daemon, chance):
    path = chance.choice([path for path in daemon.dir.iterdir() if path.suffix in (".mdb", ".kvs")])
    status, how = path.stat(), chance.choice(["bit"] * 4 + ["header"] * 4 + ["page", "truncate", "delete"])
    if how == "delete":
        path.unlink()
    elif how == "truncate" or not status.st_size:
        os.truncate(path, chance.randint(0, status.st_size))
    else:
        with open(path, "r+b") as file:
            offset = chance.randrange(status.st_size if how == "bit" else min(status.st_size, 64 * 1024))
            offset = offset if how == "bit" else offset // 4096 * 4096 + (how == "header") * chance.randrange(48)
            file.seek(offset)
            byte = file.read(1) or b"\0"
            file.seek(offset)
            file.write(chance.randbytes(4096) if how == "page" else bytes([byte[0] ^ 1 << chance.randrange(8)]))
        if chance.random() < 0.5:  # As the medium's own decay would be: with no trace in the file's times.
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def corruptions(count, at_once):
    chance, seeds = random.Random(1), range(10)
    with Daemon("--budget", "32M", "--disk-budget", "128M") as daemon:
        checker = Checker(daemon.client())
        counts = checker.counts

        def revive():
            """What a service manager does."""
            while not daemon.running or not checker.client.wait_ready(0):
                counts["daemon crashes"] += daemon.process.wait(HANG_SECONDS) != 0
                with contextlib.suppress(AssertionError):
                    daemon.start()

        def repaired():
            revive()
            for seed in seeds:
                checker.put("", seed)
            with contextlib.suppress(Unavailable):
                daemon.evict(RAM_ONLY)
            counts["rounds of puts"] += 1
            return all(checker.get("", seed) for seed in seeds)

        for number in range(count // at_once):
            # A hit ends at the first damage, so more behind it can show only after that is repaired.
            counts["not repaired"] += not any(repaired() for _ in range(at_once + 1))
            revive()
            daemon.stop()
            for _ in range(at_once):
                corrupt(daemon, chance)
            for seed in seeds:
                revive()
                counts["shortened"] += checker.get("", seed) is False
            if number % 2:  # A scrub walks every file, damaged or not.
                revive()
                checker.erase(daemon.dir, SEEDS + number)
        revive()
        daemon.check()
        counts["problems at the end"] = len(daemon.check()) + daemon.log.count("Traceback")
        if counts["problems at the end"]:
            print(*(line for line in daemon.log.splitlines() if "Traceback" in line), sep="\n")
    print(f"{count} corruptions: {dict(counts)}")
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--calm-seconds", type=int, default=120, help="How long the last daemon runs unharmed.")
    parser.add_argument("--corruptions", type=int, default=1000)
    parser.add_argument("--at-once", type=int, default=4, help="Corruptions between two starts.")
    given = parser.parse_args()
    results = Counter()
    results.update(kills(given.kills, given.calm_seconds) if given.kills else {})
    results.update(corruptions(given.corruptions, given.at_once) if given.corruptions else {})
    failures = ("wrong hits", "flushed and lost", "hangs", "not erased", "not repaired", "problems at the end")
    sys.exit(any(results[name] for name in failures) or not results["hits"])
