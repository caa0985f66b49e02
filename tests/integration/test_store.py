"""Matching, checkpoints, deduplication and eviction, through a real daemon."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest
from mlx_lm.models import cache as lm

from caches import assert_hit, assert_same, essence, feed, heavy, hybrid, plain, prompt, reach, to_ssd, windowed
from harness import MIB, python, until
from kvstore.ssd.volume import Volume
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client import Image, InvalidInput, with_images


@pytest.mark.parametrize("other", [lm.KVCache, lambda: lm.RotatingKVCache(64)])
def test_a_hybrid_falls_back_to_its_last_checkpoint(daemon, other):
    def make(tokens):
        return feed([lm.ArraysCache(2), other()], tokens)

    tokens, store = prompt(700), daemon.store()
    for length in (400, 700):
        store.put(tokens[:length], make(tokens[:length]))
    for tier in ("ram", "ssd"):
        hit = store.get([*tokens[:600], 0, 0])
        assert (hit.length, hit.matched, hit.tier, hit.reason.kind) == (400, 600, tier, "no_checkpoint")
        assert hit.reason == "matched to token 600, but the last checkpoint is at 400"
        assert_same(hit.cache, make(tokens[:400]))
        daemon.restart()


def test_evicting_the_newest_checkpoint_leaves_the_one_before(store):
    tokens = prompt(700)
    for length in (400, 700):
        store.put(tokens[:length], hybrid(tokens[:length]))
    assert store.evict(tokens).records > 0
    assert reach(store, tokens, hybrid) == 400
    assert store.evict(tokens).records == 0
    store.evict(tokens[:400])
    assert store.get(tokens).reason.kind == "nothing_stored"


def test_evict_takes_only_a_prompts_own_blocks(client, store):
    first = prompt(900)
    second, longer = first[:600] + prompt(300, 1), first + prompt(200, 2)
    for tokens in (first, second, longer):
        store.put(tokens, windowed(tokens))
    client.flush()
    store.evict(first)
    assert_hit(store, longer, windowed(longer))
    store.evict(longer)
    assert store.lookup(longer).matched == 600
    assert_hit(store, second, windowed(second))
    with pytest.raises(InvalidInput, match="empty"):
        store.evict([])
    store.evict()
    assert store.lookup(second).matched == 0


def test_hits_end_on_any_token(client, store):
    tokens = prompt(434)
    store.put(tokens[:100], plain(tokens[:100]))
    assert reach(store, tokens) == 100
    assert store.get(tokens).reason.kind == "new_tokens"
    store.put(tokens, plain(tokens))
    assert [reach(store, [*tokens[:n], 0]) for n in (1, 100, 255, 256, 257, 434)] == [1, 100, 255, 256, 257, 434]
    client.flush()
    assert client.stats()["models"][0]["tokens"] == 434  # The block of 100 was replaced.


def test_the_first_writer_is_kept_and_blocks_are_not_blended(client, store):
    tokens = prompt(200)
    store.put(tokens[:100], plain(tokens[:100], salt=1))
    store.put(tokens, plain(tokens, salt=2))
    assert store.put(tokens, plain(tokens, salt=3)).sent_bytes == 0
    to_ssd(client)
    assert_hit(store, tokens[:100], plain(tokens[:100], salt=1))
    assert_hit(store, tokens, plain(tokens, salt=2))


def test_racing_writers_leave_whole_blocks(store):
    tokens = prompt(256)
    caches = [plain(tokens, salt=salt) for salt in range(4)]
    candidates = [essence(cache) for cache in caches]  # This evaluates them, on the thread that made them.
    writers = [threading.Thread(target=store.put, args=(tokens, cache)) for cache in caches]
    for step in (threading.Thread.start, threading.Thread.join):
        for writer in writers:
            step(writer)
    restored = essence(store.get(tokens, allow_full=True).cache)
    assert candidates.count(restored) == 1


def test_the_reason_names_the_token_that_differs(client, store, caplog):
    tokens = prompt(300)
    assert store.get(tokens).reason == "nothing is stored for this model"
    store.put(tokens, plain(tokens))
    before = client.stats()["misses"].get("diverged", 0)
    with caplog.at_level(logging.INFO, "kvstore_client"):
        hit = store.get([*tokens[:40], 0, *tokens[41:]])
    assert (hit.length, hit.reason.kind) == (40, "diverged")
    assert "diverged at token 40" in hit.reason
    assert "diverged at token 40" in caplog.text
    assert client.stats()["misses"]["diverged"] == before + 1
    assert client.misses == {"nothing_stored": 1, "diverged": 1}


def test_the_best_of_many_siblings_is_found(client, store):
    common = prompt(30)
    prompts = [common + prompt(60, seed) for seed in range(1, 120)]
    for index, tokens in enumerate(prompts):
        store.put(tokens, plain(tokens, layers=1, width=2))
        if index == 60:
            to_ssd(client)
    assert [store.lookup([*tokens[:77], 0]).longest for tokens in prompts] == [77] * len(prompts)
    assert store.lookup([*common, 0]).matched == 30


def test_lookup_and_a_get_held_to_one_length(store):
    tokens = prompt(700)
    for length in (256, 300, 301, 700):
        store.put(tokens[:length], hybrid(tokens[:length]))
    match = store.lookup([*tokens[:650], 0])
    assert (match.matched, match.lengths, match.longest) == (650, (range(256, 257), range(300, 302)), 301)
    assert 300 in match
    assert_same(store.get(tokens, length=256).cache, hybrid(tokens[:256]))
    assert store.get(tokens, length=400).cache is None
    with pytest.raises(InvalidInput, match="701"):
        store.get(tokens, length=701)


def test_a_hit_stops_where_another_image_starts_and_never_inside_one(store):
    text = prompt(100) + [5] * 300 + prompt(100, 1)
    cat, dog = (with_images(text, [Image(name, 100, 300)]) for name in ("cat", b"dog"))
    store.put(cat, plain(cat))
    assert reach(store, cat) == 500
    assert reach(store, dog) == 100
    assert store.get(cat[:400]).length == 100  # All but one token would end inside it.
    assert store.lookup(cat).lengths == (range(1, 101), range(400, 501))
    servers = text[:100] + [-(2**59) - 7] * 300 + text[400:]
    store.put(servers[:300], plain(servers[:300]))
    assert reach(store, servers) == 100
    with pytest.raises(InvalidInput, match="overlaps"):
        with_images(text, [Image("a", 100, 300), Image("b", 399, 5)])


def test_salts_see_nothing_of_each_other(client):
    tokens = prompt(300)
    mine = client.for_id("model", salt="mine")
    mine.put(tokens, plain(tokens))
    for other in (client.for_id("model", salt="yours"), client.for_id("model")):
        assert (other.lookup(tokens).matched, other.get(tokens).reason.kind) == (0, "nothing_stored")
        assert other.evict(tokens).records == other.evict().records == other.pin(tokens) == 0
    assert reach(mine, tokens) == 300


def test_forty_turns_grow_linearly_and_a_repeat_costs_nothing(daemon):
    def make(tokens):
        return feed([lm.CacheList(lm.KVCache(), lm.ArraysCache(2))], tokens)

    client = daemon.client()
    store, tokens, stored = client.for_id("model"), prompt(4000), []
    for turn in range(1, 41):
        store.put(tokens[: turn * 100], make(tokens[: turn * 100]))
        client.flush()
        stored.append(client.stats()["models"][0]["bytes"])
    assert stored == [turn * (100 * 512 + 256 + 480) for turn in range(1, 41)]
    before = client.stats()
    assert store.put(tokens, make(tokens)).sent_bytes == 0
    client.flush()
    after = client.stats()
    assert after["bytes_written"] == before["bytes_written"] > 0
    assert after["bytes_saved_by_dedup"] - before["bytes_saved_by_dedup"] == 4000 * 512 + 736


@pytest.mark.parametrize("size", [128, 32768])
def test_window_rows_are_stored_once(store, size):
    tokens, cache, sent = prompt(1000), [lm.RotatingKVCache(size), lm.ArraysCache(2)], 0
    for end in range(50, 1001, 50):
        feed(cache, tokens[:end], [40] + [1] * 10, start=end - 50)
        sent += store.put(tokens[:end], cache).sent_bytes
        assert_hit(store, tokens[:end], cache)
    assert sent == 1000 * 512 + 20 * 736


@pytest.mark.parametrize(
    "flags", [("--budget", "8M", "--disk-budget", "0"), ("--budget", "4M", "--disk-budget", "16M")]
)
def test_a_head_outlives_its_tail(start_daemon, flags):
    daemon = start_daemon(*flags)
    client = daemon.client()
    store, tokens, left = client.for_id("model"), prompt(6 * 256), []
    for length in (512, 1024, 1536):
        store.put(tokens[:length], heavy(tokens[:length]))
    for seed in range(1, 24):
        other = prompt(256, seed)
        assert store.put(other, heavy(other)) and store.get(other)
        client.flush()
        left.append(store.lookup(tokens).longest)
    assert left == sorted(left, reverse=True)
    assert (left[0], left[-1]) == (1536, 0)
    assert len(set(left)) > 3  # It went a block at a time.


def test_a_hit_saves_a_prompt_from_eviction_across_a_restart(start_daemon):
    daemon = start_daemon("--disk-budget", "19M")
    store, prompts = daemon.store(), [prompt(1024, seed) for seed in range(8)]
    for tokens in prompts[:4]:
        store.put(tokens, heavy(tokens))
    assert reach(store, prompts[0], heavy) == 1024
    daemon.restart()
    for tokens in prompts[4:]:
        store.put(tokens, heavy(tokens))
    daemon.restart()
    assert [reach(store, tokens, heavy) for tokens in prompts[:2]] == [1024, 0]


GETTER = """
import sys
from caches import plain, prompt, reach
from kvstore_client import Client
store = Client(sys.argv[1]).for_id("model")
for seed in sys.stdin:
    print(reach(store, prompt(300, int(seed))), flush=True)
"""


@pytest.fixture
def stalled_disk(monkeypatch):
    """Writes to volumes wait until the event is set."""
    go_on, write = threading.Event(), Volume.write
    monkeypatch.setattr(Volume, "write", lambda *args: go_on.wait() and write(*args))
    yield go_on
    go_on.set()


def test_another_process_sees_a_put_at_once_while_the_disk_is_stalled(in_process, stalled_disk):
    site = in_process(budget=128 * MIB)
    store = site.store()
    with python(GETTER, site.address) as getter:
        for seed in range(200):
            store.put(prompt(300, seed), plain(prompt(300, seed)))
            print(seed, file=getter.stdin, flush=True)
            assert getter.stdout.readline() == "300\n"
    assert site.stats()["bytes_written"] == 0
    stalled_disk.set()
    assert site.flush()


@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_put_that_outruns_the_disk_keeps_a_prefix_and_says_so(in_process, stalled_disk, monkeypatch, shared_memory):
    site = in_process(budget=8 * MIB)
    store, tokens = site.store(shared_memory=shared_memory), prompt(20 * 256)
    with monkeypatch.context() as patch:
        patch.setattr("kvstore.engine.steps.PATIENCE_SECONDS", 0.6)
        saved = store.put(tokens, heavy(tokens))
    assert 0 < saved.length < len(tokens)
    assert saved.problem == "the SSD is too far behind"
    assert site.core.ram.usage().mapped_bytes <= 8 * MIB
    assert reach(store, tokens, heavy) == saved.length
    stalled_disk.set()
    assert store.put(tokens, heavy(tokens)).sent_bytes == (len(tokens) - saved.length) * 4096
    assert reach(store, tokens, heavy) == len(tokens)


def test_pins_hold_in_both_tiers_survive_a_restart_and_expire(start_daemon):
    daemon = start_daemon("--budget", "8M", "--disk-budget", "16M")
    store, kept, large = daemon.store(), prompt(512), prompt(1280, 99)

    def flood(first_seed):
        for seed in range(first_seed, first_seed + 8):
            store.put(prompt(768, seed), heavy(prompt(768, seed)))
            store.get(prompt(768, seed))  # Prompts that nobody reads would push out only each other.
        daemon.flush()

    store.put(kept, heavy(kept))
    assert store.pin(kept, expires="1h") >= 2 * MIB
    store.put(large, heavy(large))
    with pytest.raises(InvalidInput, match=r"pins may hold 4\.0 MiB"):
        store.pin(large)
    flood(1)
    assert_hit(store, kept, heavy(kept), "ram")
    daemon.restart()
    flood(20)
    assert_hit(store, kept, heavy(kept), "ssd")
    assert store.unpin(kept) >= 2 * MIB
    store.pin(kept, expires=1)
    until(lambda: daemon.stats()["pinned_bytes"] == 0)
    flood(40)
    assert reach(store, kept, heavy) == 0


@pytest.mark.parametrize("disk_budget", [0, 64 * MIB])
def test_evict_by_age(in_process, disk_budget):
    site = in_process(disk_budget=disk_budget)
    store, old = site.store(), prompt(900)
    fresh = old[:600] + prompt(100, 1)
    store.put(old, hybrid(old))
    site.core.clock.resume_after(site.core.clock.now() + 7200 * 10**9)
    store.put(fresh, hybrid(fresh))
    site.evict(pb.EvictRequest(everything=True, idle_seconds=3600))
    assert store.lookup(old).matched == 600
    assert reach(store, fresh, hybrid) == 700


def test_another_threads_lazy_array_gets_a_clear_error(store):
    tokens = prompt(300)
    cache = plain(tokens)
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(InvalidInput, match="lazy and belongs to another thread"):
            pool.submit(store.put, tokens, cache).result()
        mx.eval([layer.state for layer in cache])
        assert pool.submit(store.put, tokens, cache).result()
    assert_hit(store, tokens, cache)
