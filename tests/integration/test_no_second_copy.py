"""The daemon spends no RAM on rows that a worker holds live and the SSD has, nor on state that is superseded."""

import os
import sys
from pathlib import Path

import mlx.core as mx
import pytest

import filler
import tiny
from caches import assert_hit, assert_same, noise, prompt
from harness import EVERYTHING, MIB, python, until
from kvstore.engine import live_rows, prefetcher, sender
from kvstore.ram import memory
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client import StorePromptCache
from kvstore_client.tensors import transfer

OPENER = [1, 2, 3, 4]
LENGTH = 3000
BLOCK_BYTES = 4 * MIB  # Of these models.
SHAPES = {
    "plain": {},
    "window": {"ring_layers": 8, "window": 256},
    "hybrid": {"recurrent_layers": 8, "state_bytes": MIB // 2},
}


def make_model(layout="plain"):
    mx.random.seed(0)
    model = filler.Model(filler.ModelArgs(plain_layers=8, heads=4, **SHAPES[layout]))
    mx.eval(model.parameters())
    return model


def cached_tokens(store, tokens):
    first, *_ = store.stream_generate(tiny.tokenizer(), tokens, 2)
    return first.cached_tokens


def used_bytes(site):
    return site.core.ram.usage().used_bytes


def settle(site, client):
    """Waits until the daemon has written the rows, and done what follows from that. It is no flush."""
    client.link.saver.drain()
    site.core.disk_thread.submit_task(lambda: None, after_writes=True).result()
    until(lambda: not site.core.pruner.backlog)
    for _ in range(2):
        site.core.disk_thread.call(lambda: None)


@pytest.fixture
def site(in_process, monkeypatch):
    monkeypatch.setattr(prefetcher, "_DELAY_SECONDS", 0.05)
    return in_process(budget=512 * MIB, disk_budget=1024 * MIB)


@pytest.mark.parametrize("layout", SHAPES)
def test_a_live_chat_leaves_only_its_latest_state_in_ram_and_never_reads_the_ssd(site, layout):
    model, client, history, previous = make_model(layout), site.client(), prompt(LENGTH), 0
    store, state_bytes = client.for_model(model), model.args.kv_bytes(256) - BLOCK_BYTES
    for turn in range(8):
        assert cached_tokens(store, history + OPENER) == previous
        previous, history = len(history), [*history, 127, *prompt(300, turn)]
        settle(site, client)
        assert used_bytes(site) <= 3 * BLOCK_BYTES + 4 * state_bytes  # The short blocks of the latest replies.
    assert site.stats()["ssd"]["tokens_served"] == 0


def test_a_second_worker_gets_the_rows_and_they_return_when_the_last_lets_go(site):
    model, tokens, first, second = make_model("hybrid"), prompt(LENGTH), site.client(), site.client()
    cached_tokens(first.for_model(model), tokens + OPENER)
    settle(site, first)
    assert cached_tokens(second.for_model(model), [*tokens, 127, *OPENER]) == LENGTH
    first.close()
    settle(site, second)
    assert used_bytes(site) < 8 * BLOCK_BYTES
    before = used_bytes(site)
    second.close()
    until(lambda: used_bytes(site) >= before + LENGTH // 256 * BLOCK_BYTES)
    cold = model.make_cache()
    model(mx.array([tokens]), cold)
    assert_hit(site.client().for_model(model), tokens, cold, "ram")


def read_back(site, model, tokens, monkeypatch):
    """Leaves a chat in RAM as its worker's end does, and has it count as a large hit. Returns its cold cache."""
    monkeypatch.setattr(sender, "_LARGE_HIT_BYTES", 8 * BLOCK_BYTES)
    monkeypatch.setattr(sender, "_LEAST_HANDOVER_BYTES", 4 * BLOCK_BYTES)
    client, cold = site.client(), model.make_cache()
    cached_tokens(client.for_model(model), tokens + OPENER)
    settle(site, client)
    site.evict(pb.EvictRequest(everything=True, ram_only=True))  # So that the segments are filled in order.
    client.close()
    until(lambda: used_bytes(site) >= len(tokens) // 256 * BLOCK_BYTES and not site.core.prefetcher._prefetches)
    model(mx.array([tokens]), cold)
    return cold


def test_a_restarted_worker_is_handed_the_rows_and_they_are_never_in_memory_twice(site, monkeypatch):
    model, tokens, copy, copied = make_model(), prompt(2 * LENGTH), transfer.copy, []
    cold = read_back(site, model, tokens, monkeypatch)
    store = site.client().for_model(model)
    most_bytes = site.core.ram.usage().mapped_bytes + 4 * BLOCK_BYTES  # One segment may be left in part.
    monkeypatch.setattr(site.core.ram, "fit", lambda: None)  # The ticker would give the memory back later.

    def copy_when_there_is_room(tracks, stretches, into_cache):
        if into_cache:
            until(lambda: site.core.ram.usage().mapped_bytes + sum(copied) <= most_bytes, 10)
            copied.append(sum(each.data.size for each in stretches))
        copy(tracks, stretches, into_cache)

    monkeypatch.setattr(transfer, "copy", copy_when_there_is_room)
    fetched, rest = StorePromptCache(lambda _: store).fetch_nearest_cache("model", [*tokens, 5])
    assert_same(fetched, cold)
    assert rest == [5] and max(copied) <= 5 * BLOCK_BYTES < sum(copied) / 4
    assert site.stats()["ssd"]["tokens_served"] == 0


@pytest.mark.parametrize("why", ["pin", "a plain get"])
def test_rows_are_not_handed_over_after(site, monkeypatch, why):
    model, tokens, client = make_model(), prompt(LENGTH), site.client()
    cold, store = read_back(site, model, tokens, monkeypatch), client.for_model(model)
    assert store.pin(tokens) if why == "pin" else store.get(tokens).tier == "ram"
    assert cached_tokens(store, [*tokens, 127, *OPENER]) == LENGTH
    settle(site, client)
    assert_hit(store, tokens, cold, "ram")


def test_a_cache_that_the_worker_drops_is_read_ahead_but_only_into_free_memory(site, monkeypatch):
    model, client = make_model(), site.client(live_bytes=80 * MIB)  # Room for one.
    store = client.for_model(model)
    for seed in range(2):
        cached_tokens(store, prompt(LENGTH, seed))
        settle(site, client)
    until(lambda: used_bytes(site) > LENGTH // 256 * BLOCK_BYTES)
    until(lambda: not site.core.prefetcher._prefetches)
    assert used_bytes(site) < (LENGTH // 256 + 3) * BLOCK_BYTES
    monkeypatch.setattr(memory, "available_bytes", lambda: memory.total_bytes() // 10 + BLOCK_BYTES)
    before = used_bytes(site)
    client.close()
    until(lambda: not site.core.live_rows._holders and not site.core.prefetcher._prefetches)
    assert used_bytes(site) == before
    assert [store.get(prompt(LENGTH, seed)).tier for seed in range(2)] == ["ram", "ssd"]


@pytest.mark.parametrize("why", ["put", "pin", "no live caches", "no SSD"])
def test_rows_stay_in_ram_if_somebody_needs_them_there(site, why):
    model, tokens, client = make_model(), prompt(LENGTH), site.client(live_bytes=0 if why == "no live caches" else None)
    store = client.for_model(model)
    if why == "no SSD":
        site.resize(disk_budget_bytes=0)
    if why in ("put", "pin"):
        cache = model.make_cache()
        model(mx.array([tokens]), cache)
        assert store.put(tokens, cache) and site.flush()
    if why == "pin":
        site.core.live_rows._wanted_until.clear()
        store.pin(tokens)
    cached_tokens(store, tokens + OPENER)
    settle(site, client)
    assert store.get(tokens).tier == "ram"


def test_rows_that_a_plain_get_asks_for_stay_for_a_while(site, monkeypatch):
    model, tokens, client = make_model(), prompt(LENGTH), site.client()
    store, other = client.for_model(model), site.client().for_model(model)
    cached_tokens(store, tokens)
    tiers = []
    for _ in range(2):
        settle(site, client)
        tiers.append(other.get(tokens).tier)
    assert tiers == ["ssd", "ram"]
    later = live_rows.time.monotonic() + 61
    monkeypatch.setattr(live_rows, "time", type("Later", (), {"monotonic": lambda: later}))
    until(lambda: used_bytes(site) <= BLOCK_BYTES)


def test_another_engines_cache_is_not_read_back_while_that_engine_has_it(site):
    client, tokens = site.client(), prompt(LENGTH)
    store = client.for_model(model := make_model())
    caches, cache = StorePromptCache(lambda _: store), model.make_cache()
    model(mx.array([tokens]), cache)
    caches.insert_cache("model", tokens, cache)
    settle(site, client)
    fetched, rest = caches.fetch_nearest_cache("model", [*tokens, 5])
    assert_same(fetched, cache)
    settle(site, client)
    assert (rest, len(caches), len(site.core.live_rows._holders)) == ([5], 0, LENGTH // 256)
    assert used_bytes(site) <= BLOCK_BYTES


def test_what_was_evicted_is_not_read_back(site):
    client = site.client()
    cached_tokens(client.for_model(make_model()), prompt(LENGTH))
    settle(site, client)
    site.evict(EVERYTHING)
    client.close()
    until(lambda: not site.core.live_rows._holders and not site.core.prefetcher._prefetches)
    assert site.stats()["ram"]["records"] == 0


WORKER = """
import sys, tiny, mlx.core as mx
from caches import prompt
from kvstore_client import Client
sys.path.append(sys.argv[2])
import filler
model = filler.Model(filler.ModelArgs(plain_layers=8, heads=4))
mx.eval(model.parameters())
client = Client(sys.argv[1])
list(client.for_model(model).stream_generate(tiny.tokenizer(), prompt(9000), 2))
print(client.flush(), flush=True)
input()
"""


def mapped_bytes(*pids):
    """The size of every segment that any of the processes maps. macOS frees the pages of no such segment."""
    segments = {}
    for pid in pids:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            if "memfd:kvstore" in line:
                start, end = (int(address, 16) for address in line.split()[0].split("-"))
                segments[line.split()[4]] = end - start
    return sum(segments.values())


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_every_process_unmaps_the_memory_and_a_workers_death_brings_the_rows_back(start_daemon):
    daemon, plain = start_daemon("--budget", "4G"), prompt(64)
    rows_bytes, before = 9000 // 256 * BLOCK_BYTES, mapped_bytes(os.getpid())
    with python(WORKER, daemon.address, Path(filler.__file__).parent) as worker:
        assert worker.stdout.readline() == "True\n"
        assert daemon.store().put(plain, noise(64))
        until(lambda: mapped_bytes(daemon.process.pid, worker.pid, os.getpid()) - before < 17 * MIB)
        worker.kill()
    until(lambda: daemon.stats()["ram"]["used_bytes"] >= rows_bytes)
    assert_hit(daemon.store(), plain, noise(64), "ram")
