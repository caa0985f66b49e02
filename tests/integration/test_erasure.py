"""When an evict returns, no file in the folder holds the tokens or rows that it removed."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest

import caches
from caches import assert_hit, noise, prompt, to_ssd
from harness import EVERYTHING, MIB, until
from kvstore.format.records import Kind
from kvstore.ssd import scrub
from kvstore.ssd.rebuild import Rebuild
from kvstore.ssd.volume import Volume
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import Unavailable
from kvstore_client import StorePromptCache
from remains import marked, remains

ALL_FORMS = {"tokens in index", "tokens in volume", "fingerprints in index", "rows in volume"}
MAKERS = {"plain": marked, "hybrid": partial(marked, has_state=True), "windowed": partial(marked, window=512)}
reach = partial(caches.reach, make=marked)


def tenant(salt, name=""):
    return pb.EvictRequest(tenant=pb.EvictRequest.Tenant(salt=salt, name=name))


@pytest.fixture
def site(common_site):
    common_site.evict(EVERYTHING)
    yield common_site
    assert common_site.check() == []


def grow(site, store, tokens, make, lengths):
    """Each step leaves a shorter block in free pages."""
    for length in lengths:
        assert store.put(tokens[:length], make(tokens[:length])) and site.flush()


@pytest.mark.parametrize("what", ["prompt", "salt", "model", "age", "everything"])
def test_no_file_holds_what_was_evicted(site, what):
    client, secret, other = site.client(), prompt(600, 1), prompt(600, 2)
    store, kept = client.for_id("model", salt="alice"), client.for_id("other" if what == "model" else "model")
    cache = StorePromptCache(lambda _: store, max_size=0)
    for length in (100, 200, 400, 600):
        cache.insert_cache("model", secret[:length], marked(secret[:length]), salt="alice", cache_type="user")
        assert client.flush()
    time.sleep(1.1 * (what == "age"))
    grow(site, kept, other, marked, [300, 600])
    assert remains(site.dir, secret) == ALL_FORMS
    if what == "age":
        assert kept.pin(other)
    requests = {
        "prompt": pb.EvictRequest(target=store._target(secret)),
        "salt": tenant("alice"),
        "model": pb.EvictRequest(target=pb.Target(name="model")),
        "age": pb.EvictRequest(everything=True, idle_seconds=1),
        "everything": EVERYTHING,
    }
    assert site.evict(requests[what]).records
    assert remains(site.dir, secret) == set()
    grow(site, kept, prompt(600, 3), marked, [10, 300])  # LMDB writes old page buffers into new pages.
    assert remains(site.dir, secret) == set()
    if what != "everything":
        assert_hit(kept, other, marked(other))


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize("other_goes_on", [False, True])
def test_a_record_that_another_prompt_shares_in_part_is_cut(site, kind, other_goes_on):
    store, make, start = site.store(), MAKERS[kind], prompt(300)
    secret, other = start + prompt(150, 1), start + prompt(100, 2) * other_goes_on
    assert store.put(secret, make(secret)) and store.put(other, make(other)) and store.pin(other)
    to_ssd(site.client())
    assert store.evict(secret).records
    assert remains(site.dir, secret, start=300) == set()
    assert store.lookup(secret).matched == 300
    to_ssd(site.client())
    assert_hit(store, other, make(other), "ssd")
    assert [(each.tokens, each.pinned) for each in site.client().link.list("model").prompts] == [(len(other), True)]


def test_copies_that_were_dropped_to_make_room_go_too(in_process):
    site, secret = in_process(budget=MIB, disk_budget=8 * MIB), prompt(200, 1)
    store = site.store()
    assert store.put(secret, marked(secret)) and store.put(prompt(9), marked(prompt(9))) and store.pin(prompt(9))
    to_ssd(site.client())
    site.core.disk_thread.call(lambda: site.core.tiers.ssd.evict(lambda record: True))
    assert reach(store, secret) == 0 and remains(site.dir, secret)
    assert store.evict(secret).records == 0
    assert remains(site.dir, secret) == set()


def test_a_scrub_that_was_cut_short_is_finished_by_the_next_start(in_process, monkeypatch):
    site, secret = in_process(), prompt(300, 1)
    assert site.store().put(secret, marked(secret)) and site.store("kept").put([1], marked([1])) and site.flush()
    with monkeypatch.context() as patch:
        patch.setattr(scrub, "find_leftovers", lambda *_: open("/"))  # noqa: SIM115
        assert "SSD tier failed" in site.store().evict().problem
        site.stop()
    assert remains(site.dir, secret) == ALL_FORMS
    site.start()
    until(lambda: not site.core.evictions.to_scrub())
    assert remains(site.dir, secret) == set()


def test_a_volume_that_takes_no_deletes_is_replaced_or_the_evict_fails(in_process, monkeypatch):
    site, secret = in_process(), prompt(300, 1)
    assert site.store().put(secret, marked(secret)) and site.store("kept").put([1], marked([1])) and site.flush()
    ssd, store = site.core.tiers.ssd, site.store()
    monkeypatch.setattr(Volume, "delete", lambda *_: open("/"))  # noqa: SIM115
    with monkeypatch.context() as patch:
        patch.setattr(ssd, "can_repair", lambda: False)
        assert "free some space" in store.evict().problem
        ssd._files.needs_rebuild = True  # A new index is made from the volumes, which still have the records.
    assert store.evict().problem is None
    assert remains(site.dir, secret) == set()
    assert (reach(store, secret), reach(site.store("kept"), [1])) == (0, 1)


def test_an_evict_waits_for_a_client_that_reads_the_files(site):
    store, secret = site.store(), prompt(300, 1)
    assert store.put(secret, marked(secret)) and store.put([1], marked([1])) and site.flush()
    records = [entry.record for entry in site.core.ram.entries() if entry.record.size]
    with ThreadPoolExecutor(1) as pool:
        with site.core.tiers.ssd.lend(records) as located:
            assert len(located) == len(records)
            evicting = pool.submit(store.evict, secret)
            until(lambda: reach(store, secret) == 0)
            assert site.store().put([2], marked([2])) and site.flush() and not evicting.done()
        assert evicting.result().records
    assert remains(site.dir, secret) == set()


def test_evicting_a_small_prompt_moves_no_other(site):
    store, secret = site.store(), prompt(100, 99)
    for seed in range(8):
        assert store.put(prompt(256, seed), noise(256))
    assert store.put(secret, noise(100)) and site.flush()
    written, used = site.stats()["bytes_written"], site.disk_bytes()
    num_bytes = store.evict(secret).bytes
    assert site.stats()["bytes_written"] == written
    assert site.disk_bytes() <= used - num_bytes * 0.9


def test_a_tenant_goes_with_all_of_its_cache_salts(site):
    client, salts = site.client(), ["alice", "alice\nchat", "bob\nalice", "alice2\nchat", None]
    stores = [client.for_id(name, salt=salt) for salt in salts for name in ("one", "two")]
    for store in stores:
        assert store.put([1], marked([1]))

    def left():
        return "".join(str(reach(store, [1])) for store in stores)

    assert site.evict(tenant("alice\nchat", "one")).records and left() == "1101111111"
    done = site.evict(tenant("alice"))
    assert left() == "0000111111" and not (done.unmatched or done.unlabelled)


def test_a_store_under_a_tier_that_is_off_is_emptied_or_the_evict_fails(in_process):
    site, secret = in_process(), prompt(300, 1)
    assert site.client().for_id("model", salt="alice").put(secret, marked(secret))
    site.stop()
    site.disk_budget = 0
    site.start()
    with pytest.raises(Unavailable, match="earlier store"):
        site.evict(tenant("alice"))
    site.evict(EVERYTHING)
    assert remains(site.dir, secret) == set()
    assert site.stats()["ssd"]["budget_bytes"] == 0 and site.evict(tenant("alice")).records == 0


@pytest.mark.parametrize("kind", MAKERS)
def test_evicting_a_chat_leaves_its_pinned_sibling(site, kind):
    client, make, first = site.client(), MAKERS[kind], prompt(300)
    cache, store = StorePromptCache(client.for_id, max_size=0), client.for_id("model")
    pinned, evicted = first + prompt(40, 1), first + prompt(40, 2)
    for tokens, role in ((first, "user"), (pinned, "assistant"), (evicted, "assistant")):
        cache.insert_cache("model", tokens, make(tokens), cache_type=role)
    assert store.pin(pinned) and client.flush()
    assert store.evict(evicted).records
    assert_hit(store, pinned, make(pinned))
    assert remains(site.dir, evicted, start=300) == set()
    assert store.pin() and store.evict(pinned).records  # A pin on the whole model spares nothing.
    assert site.stats()["models"] == []


def beside_another(site, make):
    """Stores a secret in the first cell of another prompt, and returns it with the keys of its own blocks."""
    store, other = site.store(), prompt(100)
    secret = other + prompt(100, 1)
    assert store.put(other, make(other)) and site.flush()
    before = {entry.record.key for entry in site.core.ram.entries()}
    assert store.put(secret, make(secret)) and store.put([*other, 1], make([*other, 1])) and site.flush()
    records = [entry.record for entry in site.core.ram.entries() if entry.record.key not in before]
    return secret, [each.key for each in records if each.kind == Kind.BLOCK and each.end == len(secret)]


@pytest.mark.parametrize("kind", ["hybrid", "windowed"])
def test_state_that_has_outlived_its_block_goes_too(site, kind):
    secret, blocks = beside_another(site, MAKERS[kind])
    site.core.disk_thread.call(lambda: site.core.tiers.ssd.remove(blocks))
    site.core.ram.drop(blocks)
    assert site.store().lookup(secret).matched == 100 and remains(site.dir, secret, start=100)
    assert site.store().evict(secret).problem is None
    assert remains(site.dir, secret, start=100) == set()


def test_state_leaves_its_volumes_before_the_rows_by_which_it_is_listed(site, monkeypatch):
    secret, _ = beside_another(site, MAKERS["windowed"])
    order, delete = [], Volume.delete
    monkeypatch.setattr(Volume, "delete", lambda each, items: (order.append(each.is_for_state()), delete(each, items)))
    assert site.store().evict(secret).records
    assert order == [True, False]


def test_an_evict_right_after_a_crash_finds_what_only_the_volumes_had(site, monkeypatch):
    store, secret, ssd, run = site.store(), prompt(300, 1), site.core.tiers.ssd, Rebuild.run
    assert store.put(secret, marked(secret)) and site.flush()

    def crash_in_an_evict():
        with ssd._files.edit() as edit:
            assert list(edit.remove_subtree(*ssd.chain_roots()))
        site.core.ram.drop([entry.record.key for entry in site.core.ram.entries()])
        ssd._files.needs_rebuild = True

    monkeypatch.setattr(Rebuild, "run", lambda rebuild: (time.sleep(0.3), run(rebuild))[1])
    site.core.disk_thread.call(crash_in_an_evict)
    assert reach(store, secret) == 0
    assert store.evict(secret).problem is None
    assert remains(site.dir, secret) == set()


def test_two_evictions_at_once_do_not_count_on_each_others_rows(site, monkeypatch):
    store, start, make = site.store(), prompt(100), MAKERS["windowed"]
    secrets = [start + prompt(200, seed) for seed in (1, 2)]
    assert all(store.put(tokens, make(tokens)) for tokens in (*secrets, start)) and site.flush()
    both_have_planned, save_log = threading.Barrier(2), site.core.scrubber.save_log

    def save_log_together():
        with suppress(threading.BrokenBarrierError):
            both_have_planned.wait(0.5)
        save_log()

    monkeypatch.setattr(site.core.scrubber, "save_log", save_log_together)
    with ThreadPoolExecutor(2) as pool:
        assert all(done.records for done in pool.map(lambda tokens: site.store().evict(tokens), secrets))
    assert [remains(site.dir, secret, start=110) for secret in secrets] == [set(), set()]
    assert_hit(store, start, make(start))


def test_rows_whose_record_a_crash_kept_from_being_written_go_too(site):
    store, secret, ssd = site.store(), prompt(100, 1), site.core.tiers.ssd
    assert store.put(secret, marked(secret)) and store.put([1], marked([1])) and site.flush()
    (key,) = (
        each.record.key for each in site.core.ram.entries() if (each.record.kind, each.record.end) == (Kind.BLOCK, 100)
    )

    def crash_between_two_commits():
        with ssd._files.edit() as edit:
            (placed,) = edit.remove_subtree(key)
        with ssd._files.volumes[placed.volume]._open(writing=True) as db, db.write() as txn:
            assert txn.delete(key, db=db.tables[0])
        site.core.ram.drop([key])
        ssd._files.needs_rebuild = True

    site.core.disk_thread.call(crash_between_two_commits)
    assert store.evict(secret).problem is None
    assert remains(site.dir, secret) == set()
    assert reach(store, [1]) == 1
