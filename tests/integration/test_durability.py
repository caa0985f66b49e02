"""What a flush, a stop and `saved.length` say is true."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from caches import assert_hit, assert_same, heavy, hybrid, noise, plain, prompt, reach, with_state
from harness import MIB, until
from kvstore.engine.tiers import LocalTiers
from kvstore.ssd.volume import Volume
from kvstore_client import StorePromptCache


def test_every_flush_is_false_for_as_long_as_a_put_is_in_ram_alone(start_daemon):
    daemon = start_daemon("--disk-budget", "4M")
    store, tokens = daemon.store(), prompt(1920)
    store.put(tokens, noise(1920))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: daemon.flush(), range(6))) == [False] * 6
    daemon.resize(disk_budget_bytes=64 * MIB)
    assert daemon.flush()
    daemon.kill()
    daemon.start("--disk-budget", "64M")
    assert_hit(store, tokens, noise(1920), "ssd")


def test_what_was_put_before_there_was_an_ssd_tier_is_flushed(start_daemon):
    daemon = start_daemon("--disk-budget", "0")
    store, tokens = daemon.store(), prompt(700)
    store.put(tokens, hybrid(tokens))
    assert not daemon.flush()
    daemon.resize(disk_budget_bytes=64 * MIB)
    assert daemon.flush()
    daemon.kill()
    daemon.start("--disk-budget", "64M")
    assert_hit(store, tokens, hybrid(tokens), "ssd")


def test_a_stop_that_loses_a_put_says_so_and_fails(start_daemon):
    daemon = start_daemon("--daily-write-cap", "1M")
    daemon.store().put(prompt(1024), noise(1024))
    daemon.stop(status=1)
    assert "not all is durable: today's cap" in daemon.log.splitlines()[-1]


@pytest.mark.parametrize("ending", ["flush", "stop"])
def test_a_long_job_holds_up_neither_a_flush_nor_a_stop(in_process, monkeypatch, ending):
    site, read, reads = in_process(), Volume.read, []
    store, late = site.store(), prompt(512, 99)
    for seed in range(100):
        store.put(prompt(20, seed), heavy(prompt(20, seed)))
    assert site.flush()
    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr(Volume, "read", lambda *args: (reads.append(1), time.sleep(0.03), read(*args))[2])
        check = pool.submit(site.check)
        until(lambda: reads)
        store.put(late, heavy(late))
        if ending == "flush":
            assert site.flush()
        else:
            patch.setattr("kvstored.listeners._GRACE_SECONDS", 0.1)
            site.stop()
        assert len(reads) < 150  # The check reads 201 records.
        patch.setattr(Volume, "read", read)
        assert check.result() == [] if ending == "flush" else check.exception()
    if ending == "stop":
        site.start()
        assert_hit(store, late, heavy(late), "ssd")


def test_saved_length_is_what_a_get_restores(start_daemon):
    store, tokens = start_daemon("--budget", "8M", "--disk-budget", "0").store(), prompt(2000)
    saved = store.put(tokens, with_state(tokens, 16 * MIB))
    assert (saved.length, store.get(tokens).length, bool(saved)) == (0, 0, False)
    assert store.put(tokens[:300], with_state(tokens[:300], MIB))
    assert store.put(tokens, with_state(tokens, 16 * MIB)).length == store.get(tokens).length == 300


def test_a_prompt_past_both_budgets_gives_its_head(start_daemon):
    daemon = start_daemon("--budget", "8M", "--disk-budget", "32M")
    store, tokens, cache = daemon.store(), prompt(60 * 256), noise(60 * 256)
    saved = store.put(tokens, cache)
    hit = store.get(tokens)
    assert 20 * 256 < hit.length == saved.length < len(tokens)
    assert_same(hit.cache, cache, hit.length)


@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_record_larger_than_the_ram_budget_passes_through(start_daemon, shared_memory):
    daemon, tokens = start_daemon("--budget", "4M"), prompt(700)
    store, cache = daemon.store(shared_memory=shared_memory), with_state(tokens, 30 * MIB + 24)
    wide = noise(300, 32768)  # Each block takes 8 MiB.
    assert store.put(tokens, cache) and store.put(prompt(300, 1), wide)
    assert daemon.flush()
    for _ in range(2):
        assert_hit(store, tokens, cache, "ssd")
        assert_hit(store, prompt(300, 1), wide, "ssd")
        daemon.kill()
        daemon.start()


def test_large_checkpoints_are_served_under_memory_pressure(in_process):
    pressure = threading.Event()
    site, tokens = in_process(budget=32 * MIB, under_pressure=pressure.is_set), prompt(900)
    store = site.store()
    for length in (300, 600, 900):
        assert store.put(tokens[:length], with_state(tokens[:length], 10 * MIB))
    pressure.set()
    until(lambda: site.stats()["ram"]["used_bytes"] <= 8 * MIB)
    assert_hit(store, tokens, with_state(tokens, 10 * MIB), "ssd")


def test_a_large_checkpoint_is_not_starved_by_a_flood(in_process, monkeypatch):
    site, write, done = in_process(budget=32 * MIB, disk_budget=2048 * MIB), Volume.write, threading.Event()
    monkeypatch.setattr(Volume, "write", lambda *args: (time.sleep(0.1), write(*args))[1])
    monkeypatch.setattr("kvstore.ssd.space._MAX_BATCH_BYTES", 3 * MIB)
    cache, tokens = noise(16 * 256), prompt(300)

    def flood(first):
        store, seeds = site.store(f"flood {first}"), iter(range(1000))
        return all(store.put(prompt(16 * 256, next(seeds)), cache) for _ in iter(done.is_set, True))

    with ThreadPoolExecutor(2) as pool:
        floods = [pool.submit(flood, number) for number in range(2)]
        try:
            until(lambda: site.stats()["unwritten_bytes"] > 16 * MIB)
            saved = site.store().put(tokens, with_state(tokens, 20 * MIB))
        finally:
            done.set()
        assert saved and all(each.result() for each in floods)
    assert_hit(site.store(), tokens, with_state(tokens, 20 * MIB))


def take_turns(cache, history, count, seed=0):
    """As mlx-lm's server inserts them: the prompt less its opener, and a reply that the next turn drops."""
    for turn in range(count):
        history = [*history, 121, *prompt(29, seed + turn)]
        cache.insert_cache("model", history, hybrid(history), cache_type="user")
        cache.insert_cache("model", [*history, 122, 123], hybrid([*history, 122, 123]))
    return history


def test_a_conversation_that_forks_from_another_never_thins_it(daemon):
    client, first = daemon.client(), prompt(3000)
    cache, store = StorePromptCache(client.for_id, max_size=0), client.for_id("model")
    cache.insert_cache("model", first, hybrid(first))
    for length in (420, 435, 450):
        cache.insert_cache("model", first[:length], hybrid(first[:length]), cache_type="user")
    second = take_turns(cache, first[:450], 12)
    assert client.flush()
    assert reach(store, first, hybrid) == 3000
    store.evict(second)
    assert reach(store, first, hybrid) == 3000


@pytest.mark.parametrize("restart", [False, True])
def test_a_put_that_meets_an_automatic_checkpoint_is_never_thinned(daemon, restart):
    client = daemon.client()
    cache, store = StorePromptCache(client.for_id, max_size=0), client.for_id("model")
    marked = take_turns(cache, prompt(20), 4)
    client.flush()
    if restart:
        daemon.restart()
    assert store.put(marked, hybrid(marked)).sent_bytes == 0
    assert client.flush()
    daemon.kill()
    daemon.start()
    history = take_turns(cache, marked, 30, seed=10)
    assert client.flush()
    kept = [length for lengths in store.lookup(history).lengths for length in lengths]
    assert len(marked) in kept
    assert len(kept) < 15


def test_a_lookup_of_millions_of_tokens_costs_the_ram_tier_nothing(start_daemon):
    daemon = start_daemon("--budget", "32M", "--disk-budget", "0")
    store, tokens = daemon.store(timeout=30), prompt(4096)
    store.put(tokens, heavy(tokens))
    assert store.lookup(prompt(2_000_000, 1)).reason.kind == "diverged"
    assert_hit(store, tokens, heavy(tokens), "ram")


def test_a_record_that_passes_ram_by_does_not_evict_the_rows_of_its_own_put(start_daemon):
    daemon, tokens = start_daemon("--budget", "4M", "--disk-budget", "32M"), prompt(700)
    store = daemon.store()
    assert store.put(tokens, with_state(tokens, 64)) and daemon.flush()
    for seed in range(1, 10):
        daemon.store("other").put(prompt(512, seed), noise(512))
    assert daemon.flush()
    assert store.put(tokens[:650], with_state(tokens[:650], 8 * MIB))
    assert_hit(store, tokens[:650], with_state(tokens[:650], 8 * MIB))


def test_a_put_beside_the_eviction_of_a_prompt_that_it_shares_rows_with(in_process, monkeypatch):
    site, remove, evicted = in_process(), LocalTiers.remove, prompt(2000)
    store, kept, saved = site.store(), [*evicted[:600], 0], []
    assert store.put(evicted, plain(evicted)) and site.flush()

    def put_first(*args):
        saved or saved.append(pool.submit(lambda: store.put(kept, plain(kept))))
        time.sleep(0.2)
        remove(*args)

    monkeypatch.setattr("kvstore.admin.removing._RECORDS_PER_SLICE", 1)
    monkeypatch.setattr(LocalTiers, "remove", put_first)
    with ThreadPoolExecutor(1) as pool:
        assert store.evict(evicted).records
    assert saved[0].result()
    assert (reach(store, kept), reach(store, evicted)) == (601, 600)


def test_a_pin_writes_what_only_ram_has(start_daemon):
    daemon = start_daemon("--disk-budget", "8M")
    store = daemon.store()
    for seed in range(6):
        assert store.put(prompt(512, seed), noise(512)) and daemon.flush()
    assert store.pin(prompt(512)) and daemon.flush()
    daemon.restart()
    assert_hit(store, prompt(512), noise(512), "ssd")


def test_the_daily_cap_stays_a_problem_while_it_holds_anything_back(start_daemon):
    daemon = start_daemon("--disk-budget", "32M", "--daily-write-cap", "5M")
    daemon.store().put(prompt(2560), noise(2560))
    assert "cap" in daemon.cli("flush").stderr
    assert "cap" in daemon.stats()["ssd"]["problem"] and "again" not in daemon.log


def test_a_change_of_role_that_fails_fails_the_flush_until_it_is_written(in_process, monkeypatch):
    site, tokens = in_process(), prompt(50)
    client = site.client()
    StorePromptCache(client.for_id, max_size=0).insert_cache("model", tokens, hybrid(tokens))
    assert client.flush()
    with monkeypatch.context() as patch:
        patch.setattr(Volume, "update_record", Mock(side_effect=OSError("no space")))
        assert site.store().put(tokens, hybrid(tokens))
        assert not site.flush()
    assert site.flush()
