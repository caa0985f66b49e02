"""Streaming, lookups, contention and start-up."""

import os
import subprocess
import time

import grpc
import numpy as np

from common import GIB, MIB, build, getter, interleave, plain_layer, restoring, table, timed, tokens_for
from harness import Daemon, python

BARE_SERVER = """
import sys, grpc
from concurrent.futures import ThreadPoolExecutor
piece = bytes(int(sys.argv[2]))
send = grpc.unary_stream_rpc_method_handler(lambda request, context: (piece for _ in range(2**30 // len(piece))))
take = grpc.stream_unary_rpc_method_handler(lambda requests, context: b"%d" % sum(map(len, requests)))
server = grpc.server(ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler("Bare", {"Get": send, "Put": take})])
server.add_insecure_port(sys.argv[1])
server.start()
print(flush=True)
sys.stdin.read()
"""


def streaming():
    cache, length = build("plain", GIB)
    tokens, seeds, size = tokens_for(length), iter(range(1, 100)), 4 * MIB - 1024
    with Daemon("--budget", "3G", "--disk-budget", "0") as daemon:
        store, address, piece = daemon.store(shared_memory=False), f"unix:{daemon.folder}/bare", bytes(size)
        store.put(tokens, cache)
        with python(BARE_SERVER, address, size) as server:
            server.stdout.readline()
            bare = grpc.insecure_channel(address)
            times = interleave(
                {
                    "Get": restoring(getter(store, tokens, "ram"), cache),
                    "bare Get": lambda: timed(lambda: sum(map(len, bare.unary_stream("/Bare/Get")(b""))))[0],
                    "Put": lambda: timed(lambda: store.put(tokens_for(length, next(seeds)), cache))[0],
                    "bare Put": lambda: timed(lambda: bare.stream_unary("/Bare/Put")(piece for _ in range(256)))[0],
                },
                rounds=15,
                warmups=3,
            )
            bare.close()
    rows = [
        [v, times[v], times[f"bare {v}"], f"{times[f'bare {v}'].median / times[v].median:.0%}"] for v in ("Get", "Put")
    ]
    table("1 GiB streamed over a unix socket, in ms", ["", "kvstore", "Bare grpcio, 4 MiB messages", "Speed"], rows)


def _narrow(length):
    return [plain_layer(0, length, heads=1, width=2)]


def lookup():
    tokens, rows = tokens_for(100_000), []
    asked, short, sibling = np.append(tokens[:-50], tokens_for(50, 1)), _narrow(300), _narrow(100_000)
    for shape in ("unrelated", "sharing its last parent"):
        with Daemon() as few, Daemon() as many:
            stores = [daemon.store() for daemon in (few, many)]
            for store, count in zip(stores, (300, 3000), strict=True):
                store.put(tokens, sibling)
                for seed in range(2, count + 2):
                    if shape == "unrelated":
                        store.put(tokens_for(300, seed), short)
                    else:
                        store.put(np.append(tokens[:-100], tokens_for(100, seed)), sibling)
            for place in ("RAM", "SSD"):
                assert [store.lookup(asked).longest for store in stores] == [99_950] * 2
                times = interleave({s: lambda s=s: timed(lambda: s.lookup(asked))[0] for s in stores}, rounds=31)
                small, large = times.values()
                rows.append([shape, place, small, large, f"{large.median / small.median:.2f}"])
                for daemon in (few, many):
                    daemon.restart()
    table("Lookup of 100,000 tokens, in ms", ["Other prompts", "Records in", "300 of them", "3,000", "Ratio"], rows)


WRITER = """
import select, sys
sys.path.insert(0, "benchmarks")
from common import *
from kvstore_client import Client
store, (cache, length) = Client(sys.argv[1]).for_id("writer"), build("plain", 256 * MIB)
print(flush=True)
for seed in range(int(sys.argv[2]), 10**6, 2):
    if select.select([sys.stdin], [], [], 0)[0]:
        break
    store.put(tokens_for(length, seed), cache)
"""


def contention():
    cache, length = build("plain", GIB)
    tokens, samples = tokens_for(length), {"idle": [], "busy": []}
    with Daemon("--budget", "4G", "--disk-budget", "8G") as daemon:
        store = daemon.store()
        store.put(tokens, cache)
        get = restoring(getter(store, tokens, "ram"), cache)
        for turn in range(2):
            daemon.flush()
            samples["idle"] += [get() for _ in range(52)][2:]
            with python(WRITER, daemon.address, turn) as writer:
                writer.stdout.readline()
                samples["busy"] += [get() for _ in range(50)]
        written = daemon.stats()["bytes_received"]
    idle, busy = (np.percentile(each, (50, 99)) * 1e3 for each in samples.values())
    rows = [
        [name, f"{a:.0f}", f"{b:.0f}", f"{b / a:.2f}"] for name, a, b in zip(("p50", "p99"), idle, busy, strict=True)
    ]
    table(
        f"RAM hit of 1 GiB while another client puts {written / GIB:.0f} GiB, in ms",
        ["", "Idle", "Busy", "Ratio"],
        rows,
    )


def start():
    def started(daemon):
        client, began = daemon.client(), time.perf_counter()
        daemon.process = subprocess.Popen(daemon.command(), stderr=subprocess.DEVNULL)
        assert client.wait_ready(60)
        found = client.for_id("model").lookup(tokens_for(256_000, 0)[:1000]).longest
        seconds = time.perf_counter() - began
        assert found == (1000 if daemon is full else 0)
        daemon.stop()
        return seconds

    with Daemon("--budget", "32M") as empty, Daemon("--budget", "32M", "--disk-budget", "8G") as full:
        cache, store, peak = _narrow(256_000), full.store(), 0
        for seed in range(100):
            assert store.put(tokens_for(256_000, seed), cache)
            peak = max(peak, full.memory_bytes()) if hasattr(os, "memfd_create") else 0
        full.flush()
        records = full.stats()["ssd"]["records"]
        empty.stop()
        full.stop()
        times = interleave({"empty": lambda: started(empty), "full": lambda: started(full)})
    row = [
        times["empty"],
        times["full"],
        f"{times['full'].median / times['empty'].median:.2f}",
        f"{peak / MIB:.0f} MiB",
    ]
    header = ["Empty store", f"{records:,} records", "Ratio", "Daemon's memory while filling, --budget 32M"]
    table("From launch to the first lookup, in ms", header, [row])
