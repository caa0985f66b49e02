"""No worker serves or stores again what was evicted, and a request without cache_write leaves nothing."""

import threading

import pytest

import tiny
from caches import plain, prompt, reach
from harness import EVERYTHING, until
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client import InvalidInput, StorePromptCache, tokenizing
from kvstore_client.tensors import transfer
from kvstore_client.transport import evictions

SECRET, OTHER = prompt(20) + prompt(20, 1), prompt(20) + prompt(20, 2)


@pytest.fixture
def site(common_site, monkeypatch):
    """Its workers do not poll, like one that is stopped."""
    monkeypatch.setattr(evictions, "_POLL_SECONDS", 3600)
    common_site.evict(EVERYTHING)
    yield common_site
    assert common_site.check() == []


class Worker:
    """Holds live caches, under the salt "alice" unless it is told another."""

    def __init__(self, site):
        self.client = site.client()
        self.cache = StorePromptCache(self.client.for_id, max_size=8)

    def keep(self, tokens, model="model", salt="alice"):
        self.cache.insert_cache(model, tokens, plain(tokens), salt=salt)
        self.client.link.saver.drain()

    def reused(self, tokens, model="model", salt="alice"):
        return len(tokens) + 1 - len(self.cache.fetch_nearest_cache(model, [*tokens, 1], salt=salt)[1])


def evict_prompt(site, tokens):
    assert site.client().for_id("model", salt="alice").evict(tokens).problem is None


@pytest.mark.parametrize(
    ("request_", "left"),
    [
        (pb.EvictRequest(tenant={"salt": "alice"}), [0, 0, 0, 40]),
        (pb.EvictRequest(tenant={"salt": "alice", "name": "other"}), [40, 40, 0, 40]),
        (pb.EvictRequest(target={"model": {"id": "model", "salt": "alice"}}), [0, 40, 40, 40]),
        (pb.EvictRequest(target={"name": "model"}), [0, 0, 40, 0]),
        (pb.EvictRequest(everything=True, idle_seconds=3600), [40, 40, 40, 40]),
        (pb.EvictRequest(everything=True, ram_only=True), [40, 40, 40, 40]),
        (EVERYTHING, [0, 0, 0, 0]),
    ],
)
def test_live_caches_go_with_what_covers_them_and_no_others(site, request_, left):
    worker, owners = Worker(site), [("model", "alice"), ("model", "alice\nchat"), ("other", "alice"), ("model", "bob")]
    for owner in owners:
        worker.keep(SECRET, *owner)
    site.evict(request_)
    worker.client.link.evictions.refresh()
    assert len(worker.cache) == sum(map(bool, left))
    assert [worker.reused(SECRET, *owner) for owner in owners] == left


def test_one_prompt_takes_no_other_live_cache_along_and_can_be_stored_anew(site):
    worker = Worker(site)
    worker.keep(SECRET)
    worker.keep(OTHER)
    evict_prompt(site, SECRET)
    assert (worker.reused(SECRET), [each.ids.tolist() for each in worker.cache.idle()]) == (20, [OTHER])
    worker.keep(SECRET)
    assert reach(site.client().for_id("model", salt="alice"), SECRET) == 40


def test_an_idle_worker_frees_what_has_been_idle_without_being_asked(site, monkeypatch):
    monkeypatch.setattr(evictions, "_POLL_SECONDS", 0.01)
    worker = Worker(site)
    worker.keep(SECRET)
    worker.keep(OTHER)
    worker.cache.idle()[-1].idle_since -= 61 * 10**9
    site.evict(pb.EvictRequest(everything=True, idle_seconds=60))
    until(lambda: [each.ids.tolist() for each in worker.cache.idle()] == [OTHER])
    worker.client.close()


@pytest.mark.parametrize("waits_in", ["save", "copy"])
def test_a_save_that_is_waiting_or_under_way_stores_nothing(site, monkeypatch, waits_in):
    worker, is_waiting, go_on, usual = Worker(site), threading.Event(), threading.Event(), getattr(transfer, waits_in)
    worker.keep(SECRET[:10])
    monkeypatch.setattr(transfer, waits_in, lambda *a, **k: (is_waiting.set(), go_on.wait(60), usual(*a, **k))[-1])
    for salt in ("alice", "bob"):
        worker.cache.insert_cache("model", SECRET, plain(SECRET), salt=salt)
    assert is_waiting.wait(60)
    site.evict(pb.EvictRequest(tenant={"salt": "alice"}))
    go_on.set()
    assert worker.client.flush()
    assert [reach(site.client().for_id("model", salt=salt), SECRET) for salt in ("alice", "bob")] == [0, 40]


def test_a_worker_that_was_away_hits_without_a_daemon_and_learns_before_its_next_hit(site):
    worker = Worker(site)
    worker.keep(SECRET)
    evict_prompt(site, SECRET)
    site.stop()
    try:
        assert worker.reused(SECRET) == 40
        worker.keep([*SECRET, 1, 2])  # Its next turn has the same rows.
    finally:
        site.start()
    assert worker.reused(SECRET) == 0
    assert worker.client.flush() and site.stats()["models"] == []


def test_an_old_eviction_costs_nothing_that_was_computed_since(site):
    site.stop()
    try:
        worker = Worker(site)
        worker.keep(SECRET)
    finally:
        site.start()
    assert worker.client.flush() and worker.reused(SECRET) == 40


def test_a_worker_that_has_missed_more_than_the_log_holds_drops_all(site, monkeypatch):
    monkeypatch.setattr("kvstore.engine.eviction_log.MAX_LOGGED", 2)
    worker = Worker(site)
    worker.keep(SECRET)
    for salt in ("alice", "bob", "carol", "dave"):
        site.evict(pb.EvictRequest(tenant={"salt": salt}))
    assert worker.reused(SECRET) == 0


def generate(store, tokens, **options):
    responses = list(store.stream_generate(tiny.tokenizer(), tokens, 3, **options))
    return [each.token for each in responses], responses[0].cached_tokens


def test_a_running_request_ends_its_reply_and_is_not_kept(site):
    store = site.client().for_model(tiny.model("llama"))
    cold, _ = generate(store, SECRET)
    running = store.stream_generate(tiny.tokenizer(), SECRET, 3)
    reply = [next(running).token]
    site.evict(EVERYTHING)
    assert reply + [each.token for each in running] == cold
    assert site.stats()["models"] == [] and generate(store, SECRET, cache_write=False) == (cold, 0)


@pytest.mark.parametrize("family", ["llama", "mamba"])
def test_without_cache_write_a_request_hits_and_leaves_nothing(site, family):
    client, model = site.client(), tiny.model(family)
    store, turn = client.for_model(model), [*SECRET, *generate(client.for_model(model), SECRET)[0], 9, 9]
    live, stats = client._live.idle(), site.stats()
    private = [generate(store, tokens, cache_write=False) for tokens in (turn, OTHER, turn)]
    assert private[0] == private[2] and private[0][1] == 43
    assert client._live.idle() == live and live[0].cache and site.stats()["puts"] == stats["puts"]
    assert not any(group.before or group.asked or group.ending for group in client.link.miss_groups().groups)
    assert [generate(store, tokens) for tokens in (turn, OTHER)] == private[:2]
    assert any(group.asked for group in client.link.miss_groups().groups)
    with pytest.raises(InvalidInput, match="cache_write"):
        generate(store, turn, cache_write=False, checkpoints=[5])


def test_tokenized_text_is_forgotten_and_without_cache_write_not_remembered(site):
    client, tokenizer = site.client(), tiny.tokenizer()
    store = client.for_model(tiny.model("llama"))

    def remembered():
        return [each.text for recent in tokenizing._recent.values() for each in recent._prompts]

    client.link.evictions.refresh()
    tokenizing.forget()
    for text, cache_write in (("kept", True), ("private", False)):
        generate(store, text + tokenizer.eos_token + "Go on.", cache_write=cache_write)
    assert [text[:4] for text in remembered()] == ["kept"]
    store.evict()
    client.link.evictions.refresh()
    assert remembered() == []
