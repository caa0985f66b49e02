"""`kvstore-cli serve` beside the stock server, and the shared tier beside bare reads."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import seaweed
from common import (
    GIB,
    MODEL,
    Times,
    build,
    getter,
    interleave,
    noise_rows,
    real_rows,
    restoring,
    table,
    timed,
    tokens_for,
)
from harness import Daemon
from servers import Server


def serve(_):
    first, per_token = ({"stock": Times(), "kvstore": Times()} for _ in range(2))
    with Daemon() as daemon, Server(MODEL, stock=True) as stock, Server(MODEL, address=daemon.address) as ours:
        for number in range(12):
            system = f"{number} is today's number. " + "Count on from it, in words, for as long as you can. " * 4
            messages = [{"role": "system", "content": system}, {"role": "user", "content": "Write a long story."}]
            for name, server in [("stock", stock), ("kvstore", ours)][:: (-1) ** number]:
                started = time.perf_counter()
                chunks = server.create(messages, max_tokens=24, stream=True)
                arrivals = [time.perf_counter() for chunk in chunks if chunk.choices and chunk.choices[0].delta.content]
                if number:
                    first[name].append(arrivals[0] - started)
                    per_token[name].append((arrivals[-1] - arrivals[0]) / (len(arrivals) - 1))
                time.sleep(1)
    rows = [
        [name, times["stock"], times["kvstore"], f"{times['kvstore'].median / times['stock'].median:.3f}"]
        for name, times in (("First token on a miss", first), ("Each further token", per_token))
    ]
    table("Serving SmolLM2-135M, in ms", ["", "mlx_lm.server", "kvstore-cli serve", "Ratio"], rows)


def _shared_hits(weed, source):
    cache, length = build("plain", GIB, source)
    tokens, other, flags = tokens_for(length), tokens_for(length, 1), ("--budget", "1100M", "--disk-budget", "0")
    url = weed.new_url()
    with Daemon(*flags, "--shared", url, env=weed.env) as on, Daemon(*flags) as off, ThreadPoolExecutor(8) as pool:
        raw, store = weed.raw(url), on.store()
        assert store.put(tokens, cache)
        assert on.flush()
        paths = [item["path"] for item in raw.list().collect()]
        assert store.put(other, cache)
        assert on.flush()
        hit = restoring(getter(store, tokens, "shared"), cache)

        def fetched():
            seconds = hit()
            getter(store, other, "shared")()  # It pushes the first out of RAM.
            return seconds

        def bare():
            return timed(lambda: sum(pool.map(lambda path: len(raw.get(path).bytes()), paths)))[0]

        remote = interleave({"ours": fetched, "bare": bare})
        store.get(tokens, allow_full=True)
        off.store().put(tokens, cache)
        local = interleave({d: restoring(getter(d.store(), tokens, "ram"), cache) for d in (on, off)}, rounds=15)
        turn = np.append(tokens, tokens_for(2000, 2))
        asking = interleave({d: restoring(lambda s=d.store(): s.get(turn).cache, cache) for d in (on, off)}, rounds=15)  # noqa: B008
    return remote.values(), local.values(), asking.values()


def shared(_):
    if not seaweed.AVAILABLE:
        print("Skipped the shared tier: SeaweedFS (`weed`) is not on the PATH.")
        return
    with seaweed.Seaweed() as weed:
        (raw, *_), (compressed, local, asking) = (_shared_hits(weed, source) for source in (noise_rows, real_rows))
    cases = {
        "Shared hit of raw blocks, beside obstore's parallel reads of the same objects": raw,
        "The same, of compressed blocks": compressed,
        "RAM hit with the tier on, beside off": local,
        "The same, with 2,000 new tokens to look for in the bucket": asking,
    }
    rows = [[name, ours, other, f"{other.median / ours.median:.0%}"] for name, (ours, other) in cases.items()]
    table("The shared tier on loopback, 1 GiB, in ms", ["", "kvstore", "Beside", "Speed"], rows)
